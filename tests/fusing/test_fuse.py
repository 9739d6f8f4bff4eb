"""`ts.fuse` finds the head of arbitrary models, and leaves their losses and gradients unchanged."""

import copy
import io

import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from reference import FakeSummaryWriter, assert_close
from reference.buffers import LogitsRecorder
from small_gpt import GPT, TOKENS, K, compute_loss_after_forward, compute_loss_in_forward
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_softmax as ts
from torch_softmax.monitor import HeadMonitor

pytestmark = pytest.mark.filterwarnings("error:.*(builds its logits|is not fused)")


def run_step(model, compute_loss):
    torch.manual_seed(1)
    model.zero_grad()
    loss = compute_loss(model)
    loss.backward()
    gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return [loss, torch.cat(gradients)]


def assert_fused_step_matches(original, model, compute_loss, tolerance=1e-5):
    with LogitsRecorder(K) as recorder:
        actual = run_step(model, compute_loss)
    assert recorder.shapes == []
    assert_close(actual, run_step(original, compute_loss), tolerance)


def make_fused_copy(model, **arguments):
    return ts.fuse(copy.deepcopy(model), **arguments)


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


CLASSIFIERS = {
    "resnet18": lambda: torchvision.models.resnet18(num_classes=K),
    "mobilenet_v3_small": lambda: torchvision.models.mobilenet_v3_small(num_classes=K),
    "swin": lambda: torchvision.models.SwinTransformer([4, 4], 16, [1, 1], [2, 2], [4, 4], num_classes=K),
    "timm resnet10t": lambda: timm.create_model("resnet10t", num_classes=K, zero_init_last=False),
    "timm convnext_atto": lambda: timm.create_model("convnext_atto", num_classes=K),
    "timm vit": lambda: timm.create_model("vit_tiny_patch16_224", num_classes=K, img_size=32, depth=2),
    "timm mobilenetv3, with a Linear subclass": lambda: timm.create_model("mobilenetv3_small_050", num_classes=K),
}


@pytest.mark.parametrize("make_classifier", CLASSIFIERS.values(), ids=CLASSIFIERS)
def test_image_classifier_is_fused(make_classifier):
    original = make_classifier().double()
    model = save_and_load(make_fused_copy(original))
    images = torch.rand(3, 3, 32, 32, dtype=torch.float64)
    assert_fused_step_matches(original, model, lambda net: F.cross_entropy(net(images), TOKENS[0, :3]), tolerance=1e-8)
    assert list(model.state_dict()) == list(original.state_dict())
    assert torch.equal(model.eval()(images), original.eval()(images))


@pytest.fixture(params=[compute_loss_in_forward, compute_loss_after_forward])
def compute_loss(request):
    return request.param


@pytest.mark.parametrize(
    "transform",
    [lambda model: model, save_and_load, copy.deepcopy, ts.fuse],
    ids=["unchanged", "pickled", "deepcopy", "fused twice"],
)
def test_gpt_stays_fused_after_copying_or_fusing_again(compute_loss, transform):
    original = GPT()
    assert_fused_step_matches(original, transform(make_fused_copy(original)), compute_loss)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_eval_mode_is_fused_while_gradients_are_enabled(compute_loss, is_compiled):
    torch.compiler.reset()
    original = GPT().eval()
    model = make_fused_copy(original)
    if is_compiled:
        model = torch.compile(model, backend="eager")
        assert_close(run_step(model, compute_loss), run_step(original, compute_loss))
    else:
        assert_fused_step_matches(original, model, compute_loss)
    assert type(model(TOKENS)) is not torch.Tensor


@pytest.mark.parametrize(
    "model, reason",
    [(nn.Linear(4, K), "`softmax`"), (nn.Linear(512, 10000), "far smaller")],
    ids=["materialized", "never lazy"],
)
def test_eval_mode_postpones_warning_until_backward(model, reason):
    model = make_fused_copy(model).eval()
    x = torch.ones(1, 2, model.in_features)
    model(x).softmax(-1).sum()  # inference without no_grad
    loss = model(x).softmax(-1)[..., 0].log().sum()
    with pytest.warns(UserWarning, match=reason):
        loss.backward()


@pytest.mark.parametrize("metric_time", ["before the loss", "after backward"])
def test_metric_that_materializes_logits_warns_when_training_in_eval_mode(metric_time):
    logits = make_fused_copy(GPT()).eval()(TOKENS)
    with pytest.warns(UserWarning, match="builds its logits.*`softmax`"):
        if metric_time == "before the loss":
            logits.detach().softmax(-1).sum()
        F.cross_entropy(logits.mT, TOKENS).backward()
        logits.softmax(-1).sum()


def test_frozen_model_in_eval_mode_returns_real_logits():
    assert type(make_fused_copy(GPT()).eval().requires_grad_(requires_grad=False)(TOKENS)) is torch.Tensor


def test_eval_mode_runs_inside_torch_cond():
    torch.compiler.reset()
    original = nn.Linear(4, K).eval()
    model, x = make_fused_copy(original), torch.ones(2, 3, 4)
    with pytest.warns(UserWarning, match="torch.cond"):
        actual = torch.cond(x.sum() > 0, lambda x: model(x), lambda x: 2 * model(x), (x,))
    assert_close([actual], [original(x)])


def test_model_is_fused_under_autocast(compute_loss):
    original = GPT()
    assert_fused_step_matches(
        original, make_fused_copy(original), torch.autocast("cpu", torch.bfloat16)(compute_loss), tolerance=2**-5
    )


def test_model_is_fused_under_checkpointing(compute_loss):
    def compute_checkpointed_loss(model):
        return compute_loss(lambda *inputs: checkpoint(model, *inputs, use_reentrant=False))

    original = GPT()
    assert_fused_step_matches(original, make_fused_copy(original), compute_checkpointed_loss)


class ScaledLinear(nn.Linear):
    def forward(self, input):
        return F.linear(input, self.weight * 2, bias=self.bias) / 3


def install_subclass_head(model):
    model.lm_head = ScaledLinear(16, K)
    return model


def install_weight_norm_head(model):
    model.lm_head = nn.utils.parametrizations.weight_norm(nn.Linear(16, K))
    return model


def add_head_hook(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + torch.arange(K) / 50)
    return model


def add_lora_to_head(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))


def add_trainable_head_copy(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["projection"], modules_to_save=["lm_head"]))


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    "customize",
    [install_subclass_head, install_weight_norm_head, add_head_hook, add_lora_to_head, add_trainable_head_copy],
)
def test_customized_head_is_fused(customize):
    original = customize(GPT())
    assert_fused_step_matches(original, copy.deepcopy(make_fused_copy(original)), compute_loss_after_forward)


@pytest.mark.parametrize(  # these four cases cover every combination of any two parameters
    "compute_loss, has_subclass_head, is_loss_function_compiled",
    [
        (compute_loss_in_forward, False, False),
        (compute_loss_in_forward, True, True),
        (compute_loss_after_forward, False, True),
        (compute_loss_after_forward, True, False),
    ],
)
@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_compiled_graphs_contain_no_logits(compute_loss, has_subclass_head, is_loss_function_compiled):
    torch.compiler.reset()
    original = install_subclass_head(GPT()) if has_subclass_head else GPT()
    model = make_fused_copy(original)
    last_dim_sizes = []

    def record_and_compile(graph, inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        last_dim_sizes.extend(value.shape[-1] for value in values if torch.is_tensor(value) and value.ndim == 3)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    if is_loss_function_compiled:
        actual = run_step(model, torch.compile(compute_loss, backend=record_and_compile))
    else:
        actual = run_step(torch.compile(model, backend=record_and_compile), compute_loss)
    assert_close(actual, run_step(original, compute_loss))
    assert 16 in last_dim_sizes
    assert K not in last_dim_sizes


def test_fullgraph_raises_in_training_and_warns_in_eval_mode():
    torch.compiler.reset()
    model = torch.compile(make_fused_copy(GPT()), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="fused model returns lazy logits"):
        model(TOKENS)
    with pytest.warns(UserWarning, match="eval mode is not fused under.*fullgraph"):
        assert type(model.eval()(TOKENS)) is torch.Tensor


def test_logits_are_real_under_no_grad_and_export_and_vmap():
    original = GPT()
    model = make_fused_copy(original)
    expected = original(TOKENS)
    with torch.no_grad():
        assert type(model(TOKENS)) is torch.Tensor
    assert torch.equal(torch.export.export(model, (TOKENS,)).module()(TOKENS), expected)
    assert_close([torch.vmap(model.lm_head)(torch.ones(2, 16))], [original.lm_head(torch.ones(2, 16))])


def test_monitor_logs_fused_loss():
    model = make_fused_copy(GPT())
    writer = FakeSummaryWriter()
    with HeadMonitor(model.lm_head, writer):
        loss, _ = run_step(model, compute_loss_after_forward)
    assert writer["loss"][0] == pytest.approx(loss.item())
    assert writer["gradient_norm"][0] > 0


def test_data_parallel_replica_uses_its_own_weight():
    head = ts.fuse(ScaledLinear(4, K))
    replica = head._replicate_for_data_parallel()
    replica.weight = torch.zeros(K, 4)
    replica.bias = torch.zeros(K)
    assert F.cross_entropy(replica(torch.ones(1, 4)), TOKENS[0, :1]).exp() == pytest.approx(K)


def test_warning_names_the_class_of_a_head_that_does_not_call_f_linear():
    class MatmulHead(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    with pytest.warns(UserWarning, match="MatmulHead, does not compute them with F.linear"):
        ts.fuse(MatmulHead(2, 3))(torch.ones(1, 2))


def test_replaced_head_warns():
    model = make_fused_copy(GPT())
    model.lm_head = nn.Linear(16, K)
    with pytest.warns(UserWarning, match="head has been replaced"):
        model(TOKENS)


def test_replaced_head_in_eval_mode_warns_in_first_backward():
    model = make_fused_copy(GPT()).eval()
    model.lm_head = nn.Linear(16, K)
    loss = compute_loss_after_forward(model)
    with pytest.warns(UserWarning, match="head has been replaced"):
        loss.backward()
    compute_loss_after_forward(model).backward()


def returns_lazy_logits(layer):
    return type(layer(torch.ones(1, 1, layer.in_features))) is not torch.Tensor


def make_two_head_model():
    return nn.ModuleDict({"body": nn.Linear(4, 8), "color": nn.Linear(8, 3), "shape": nn.Linear(8, 5)})


def test_ambiguous_head_must_be_named():
    with pytest.raises(ValueError, match=r"ambiguous.*\['color', 'shape'\].*head="):
        ts.fuse(make_two_head_model())
    with pytest.raises(ValueError, match="ambiguous.*'head', 'body'"):
        ts.fuse(nn.ModuleDict({"head": nn.Linear(8, 3), "body": nn.Linear(4, 8)}))
    with pytest.raises(ValueError, match="ambiguous.*'policy', 'value'"):
        ts.fuse(nn.ModuleDict({"policy": nn.Linear(8, 8), "value": nn.Linear(8, 1)}))
    model = make_two_head_model()
    ts.fuse(model, "color")
    assert [returns_lazy_logits(layer) for layer in model.values()] == [False, True, False]
    ts.fuse(model, head=model.shape)
    assert returns_lazy_logits(model.shape)


@pytest.mark.parametrize(
    "model, head, message",
    [
        (len, None, "model must be an nn.Module"),
        (nn.Conv2d(1, 1, 3), None, "no nn.Linear"),
        (make_two_head_model(), "hue", "no module 'hue'.*color"),
        (make_two_head_model(), nn.Linear(8, 3), "not a submodule"),
        (make_two_head_model(), 3, "module or its name"),
        (nn.Sequential(nn.ReLU()), "0", "must be a linear layer"),
        (ts.SoftmaxLinear(2, 2, softcap=3.0), None, "no loss options, but this head sets softcap"),
    ],
    ids=[
        "model is not a module",
        "no linear layer",
        "unknown head name",
        "head of another model",
        "integer head",
        "head is not linear",
        "head with a loss option",
    ],
)
def test_invalid_arguments_raise(model, head, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ts.fuse(model, head)
