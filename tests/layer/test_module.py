"""`SoftmaxLinear`, and the properties of the softmax itself."""

import copy
import pickle

import pytest
import torch
from reference import assert_close, compute_float64_loss, compute_logits, make_inputs
from reference.schedules import select_variants
from torch import nn

import torch_softmax as ts


def compute_probabilities(backend_config, z):
    """Return the kernels' softmax of `z`, recovered as the bias gradient plus the one-hot target."""
    bias = z.clone().requires_grad_()
    backend_config.compute_loss(torch.zeros(1, 16), torch.zeros(len(z), 16), torch.tensor([0]), bias).backward()
    return bias.grad + torch.eye(len(z))[0]


@select_variants("long_rows")
def test_softmax_properties(backend_config):
    z = torch.randn(9)
    probabilities = compute_probabilities(backend_config, z)
    assert (probabilities > 0).all()
    assert probabilities.sum().item() == pytest.approx(1, abs=1e-6)
    assert_close([compute_probabilities(backend_config, z + 64)], [probabilities])  # shift invariance
    assert_close([compute_probabilities(backend_config, z * 1e4)], [torch.eye(9)[z.argmax()]])  # the argmax limit
    _, binary_probability = compute_probabilities(backend_config, z[:2])
    assert_close([binary_probability], [torch.sigmoid(z[1] - z[0])])


def test_head_is_interchangeable_with_nn_linear():
    linear = nn.Linear(20, 15)
    head = ts.SoftmaxLinear(20, 15, class_weight=torch.ones(15))
    head.load_state_dict(linear.state_dict())
    linear.load_state_dict(head.state_dict())
    x = torch.randn(3, 20)
    assert isinstance(head, nn.Linear)
    assert torch.equal(head(x), linear(x))


def test_options_affect_logits_probabilities_and_loss_and_can_be_reassigned():
    x, _, labels, _ = make_inputs()
    options = dict(logit_scale=2.0, softcap=1.5, label_smoothing=0.1, class_weight=torch.rand(15))
    head = ts.SoftmaxLinear(20, 15, **options)
    z = compute_logits(x, head.weight, head.bias, logit_scale=2.0, softcap=1.5)
    assert_close([head(x)], [z])
    assert_close([head.predict_proba(x)], [z.softmax(1)])
    assert_close([head(x, labels)], [compute_float64_loss(x, head.weight, labels, head.bias, **options)])
    head.reduction = "none"
    assert head(x, labels).shape == (8,)
    assert "reduction='none'" in repr(head)


def test_from_linear_shares_parameters():
    embedding = nn.Embedding(15, 20)
    linear = nn.Linear(20, 15, bias=False).eval()
    linear.weight = embedding.weight
    head = ts.SoftmaxLinear.from_linear(linear, label_smoothing=0.1, class_weight=torch.ones(15))
    assert head.weight is embedding.weight
    assert head.bias is None
    assert not head.training
    assert head(torch.randn(2, 20), torch.tensor([0, 1])).isfinite()


def test_from_linear_rejects_customized_layers():
    class OverriddenLinear(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked = nn.Linear(3, 2)
    hooked.register_forward_hook(lambda *_: None)
    parametrized = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    for layer in OverriddenLinear(3, 2), hooked, nn.Identity(), parametrized:
        with pytest.raises(TypeError, match="plain nn.Linear"):
            ts.SoftmaxLinear.from_linear(layer)


def test_deepcopy_and_pickle_preserve_loss():
    x, _, labels, _ = make_inputs()
    head = ts.SoftmaxLinear(20, 15, class_weight=torch.rand(15), z_loss=0.1)
    for clone in copy.deepcopy(head), pickle.loads(pickle.dumps(head)):
        assert torch.equal(clone(x, labels), head(x, labels))


def test_meta_device_gives_correct_shapes():
    with torch.device("meta"):
        head = ts.SoftmaxLinear(20, 15, reduction="none")
        loss = head(torch.empty(2, 3, 20), torch.empty(2, 3, dtype=torch.long))
    loss.sum().backward()
    assert loss.shape == (2, 3)
    assert head.weight.grad.shape == (15, 20)


def test_skip_init_and_to_empty_preserve_class_weights():
    values = torch.tensor([1.0, 2.0, 3.0])
    head = nn.utils.skip_init(ts.SoftmaxLinear, 4, 3, device="cpu", class_weight=values)
    assert torch.equal(head.class_weight, values)
    head = head.to("meta").double().to_empty(device="cpu")
    assert torch.equal(head.class_weight, values.double())


@pytest.mark.parametrize(
    "options, message",
    [({"smoothing": 0.1}, "unknown options"), ({"softcap": -1}, "softcap"), ({"class_weight": [1.0]}, "class_weight")],
)
def test_constructor_rejects_invalid_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ts.SoftmaxLinear(3, 2, **options)
