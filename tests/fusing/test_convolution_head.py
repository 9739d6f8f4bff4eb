"""`ts.fuse` on models whose head is a 1x1 convolution leaves their losses and gradients unchanged."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from small_net import assert_same_results
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models import segmentation

import torch_softmax as ts
from torch_softmax.fusing import deferral

pytestmark = pytest.mark.filterwarnings("error:.*(builds its logits|is not fused)")

K = 19


class ConvolutionRecorder(TorchDispatchMode):
    """Appends to `channel_counts` the number of output channels of each convolution."""

    def __init__(self):
        super().__init__()
        self.channel_counts = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.convolution.default:
            self.channel_counts.append(len(args[1]))
        return operator(*args, **kwargs or {})


def make_model_pair(convolution_class=nn.Conv2d, feature_count=8, **head_options):
    head = convolution_class(feature_count, K, 1, **head_options)
    original = nn.Sequential(convolution_class(3, feature_count, 3, padding=1), nn.Tanh(), head).double()
    return original, ts.fuse(copy.deepcopy(original))


def run_step(model, compute_logits=None, shape=(2, 3, 4, 5)):
    torch.manual_seed(1)
    model.zero_grad()
    logits = (compute_logits or model)(torch.rand(shape, dtype=torch.float64))
    labels = torch.randint(K + 1, (len(logits), *logits.shape[2:]))
    loss = F.cross_entropy(logits, labels, ignore_index=K)
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return [loss, logits.argmax(1), *gradients]


def assert_fused_step_matches(original, model, transform=lambda logits: logits, shape=(2, 3, 4, 5)):
    with ConvolutionRecorder() as recorder:
        actual = run_step(model, lambda images: transform(model(images)), shape)
    assert recorder.channel_counts
    assert K not in recorder.channel_counts
    assert_same_results(actual, run_step(original, lambda images: transform(original(images)), shape))


@pytest.mark.parametrize("options", [{}, {"bias": False, "padding": "same"}, {"padding_mode": "reflect"}], ids=str)
@pytest.mark.parametrize("convolution_class, shape", [(nn.Conv1d, (6,)), (nn.Conv2d, (4, 5)), (nn.Conv3d, (2, 3, 4))])
def test_pointwise_convolution_is_fused(convolution_class, shape, options):
    assert_fused_step_matches(*make_model_pair(convolution_class, **options), shape=(2, 3, *shape))


def test_unbatched_input_is_fused():
    assert_fused_step_matches(*make_model_pair(), transform=lambda logits: logits[None], shape=(3, 4, 5))


def test_copies_stay_fused_and_keep_the_state_dict():
    original, model = make_model_pair()
    for model_copy in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_fused_step_matches(original, model_copy)
        assert type(model_copy[2]) is nn.Conv2d
        assert list(model_copy.state_dict()) == list(original.state_dict())


@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("input_format", [torch.contiguous_format, torch.channels_last])
def test_materialized_logits_have_the_original_strides(input_format, weight_format):
    original, model = (net.to(memory_format=weight_format)[2] for net in make_model_pair())
    x = torch.rand(2, 8, 4, 5, dtype=torch.float64).contiguous(memory_format=input_format)
    logits, expected = model(x), original(x)
    with pytest.warns(UserWarning, match="`stride`"):
        assert logits.stride() == expected.stride()
    assert_same_results([logits], [expected])


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "area"])
def test_interpolation_stays_lazy_with_few_features(mode):
    assert_fused_step_matches(*make_model_pair(), transform=lambda logits: F.interpolate(logits / 2, (7, 9), mode=mode))


@pytest.mark.parametrize(
    "feature_count, transform", [(2 * K, lambda logits: logits), (8, torch.tanh)], ids=["many features", "soft cap"]
)
def test_other_interpolation_materializes_and_warns(feature_count, transform):
    def run_interpolated_step(model):
        return run_step(model, lambda images: F.interpolate(transform(model(images)), (7, 9), mode="bilinear"))

    original, model = make_model_pair(feature_count=feature_count)
    with pytest.warns(UserWarning, match="`interpolate`"):
        assert_same_results(run_interpolated_step(model), run_interpolated_step(original))


def test_large_input_with_more_channels_than_classes_is_fused_only_if_channels_last(monkeypatch):
    monkeypatch.setattr(deferral, "SMALL_COPY_MAX_BYTES", 1000)
    original, model = make_model_pair(feature_count=K + 1)
    with pytest.warns(UserWarning, match="channels_last"):
        assert_same_results(run_step(model), run_step(original))
    assert_fused_step_matches(original, model.to(memory_format=torch.channels_last))


def test_compiled_model_is_fused():
    torch.compiler.reset()
    original, model = make_model_pair()
    compiled = torch.compile(model, backend="aot_eager")
    assert_same_results(run_step(model, compiled), run_step(original))
    assert type(compiled(torch.ones(1, 3, 4, 5, dtype=torch.float64))) is not torch.Tensor


def get_head_names(model):
    return [name for name, module in ts.fuse(model).named_modules() if "_fusion" in vars(module)]


def test_head_of_torchvision_model_is_found_unless_there_are_two():
    with torch.device("meta"):
        options = {"weights_backbone": None, "num_classes": K}
        assert get_head_names(segmentation.deeplabv3_mobilenet_v3_large(**options)) == ["classifier.4"]
        with pytest.raises(ValueError, match=r"ambiguous.*\['classifier.4', 'aux_classifier.4'\]"):
            ts.fuse(segmentation.deeplabv3_mobilenet_v3_large(aux_loss=True, **options))


def test_head_that_is_defined_before_the_rest_of_its_branch_is_a_candidate():
    decoder = nn.ModuleDict({"head": nn.Conv2d(8, K, 1), "body": nn.Conv2d(3, 8, 3)})
    with pytest.raises(ValueError, match=r"\['decoder.head', 'auxiliary'\]"):
        ts.fuse(nn.ModuleDict({"decoder": decoder, "auxiliary": nn.Conv2d(8, K, 1)}))


def test_convolution_is_preferred_only_to_a_hidden_linear_layer():
    assert get_head_names(nn.ModuleDict({"mlp": nn.Linear(4, 8), "head": nn.Conv2d(8, K, 1)})) == ["head"]
    assert get_head_names(nn.ModuleDict({"head": nn.Linear(32, K), "body": nn.Conv2d(3, 8, 1)})) == ["head"]
    assert get_head_names(nn.ModuleDict({"body": nn.Conv2d(3, 8, 1), "head": nn.Linear(32, 3)})) == ["head"]


@pytest.mark.parametrize("options", [{"kernel_size": 3}, {"stride": 2}, {"padding": 1}, {"groups": 2}], ids=str)
def test_other_convolution_is_rejected(options):
    with pytest.raises(TypeError, match="1x1 convolution with stride 1"):
        ts.fuse(nn.Sequential(nn.Conv2d(4, 4, **{"kernel_size": 1, **options})), "0")
