"""Behaviour that is specific to `label_offset`."""

import pytest
import torch
import torch.nn.functional as F
from reference import assert_close, compute_logits, losses, make_inputs
from reference.features import MARGIN
from reference.schedules import select_variants

import torch_softmax as ts


@select_variants("deferred", "long_rows")
@pytest.mark.parametrize("offset", [-200.0, -30.0, 30.0, 200.0])
def test_large_offset_matches_reference(backend_config, offset):
    """Before the offset, the label's logit exceeds the other logits by about 60.

    A kernel that subtracted the label's term from the sum of exponentials would therefore lose the other classes' terms
    to rounding. An offset of ±200 is also outside the range of float32's `exp`.
    """
    arguments = make_inputs(row_count=3)._asdict() | {"label_offset": torch.full((3,), offset, requires_grad=True)}
    arguments["target"].fill_(7)
    arguments["bias"].detach()[7] = 60
    actual = losses.differentiate_call(MARGIN.bind_backend(backend_config), arguments)
    expected = losses.differentiate_call(losses.compute_cross_entropy, losses.to_float64(arguments))
    for actual_tensor, expected_tensor in zip(actual, expected):
        torch.testing.assert_close(actual_tensor.double(), expected_tensor, rtol=1e-4, atol=1e-6)


def test_statistics_include_offset(backend_config):
    tensors, offset = make_inputs(), 2 * torch.randn(8)
    z = compute_logits(tensors.x, tensors.weight, tensors.bias, softcap=3.0) + offset[:, None] * F.one_hot(
        tensors.target, 15
    )
    _, stats = backend_config.compute_loss(
        *tensors, function=ts.linear_cross_entropy_with_stats, label_offset=offset, softcap=3.0
    )
    assert_close([stats.nll, stats.logsumexp], [F.cross_entropy(z, tensors.target, reduction="none"), z.logsumexp(1)])
    assert torch.equal(stats.prediction, z.argmax(1))
    assert torch.equal(stats.target_rank, (z > z.gather(1, tensors.target[:, None])).sum(1))


def test_module_accepts_offset_only_with_target():
    head, (x, _, labels, _), offset = ts.SoftmaxLinear(20, 15), make_inputs(), torch.randn(8)
    expected = ts.linear_cross_entropy(x, head.weight, labels, head.bias, label_offset=offset)
    assert head(x, labels, label_offset=offset) == expected != head(x, labels)
    with pytest.raises(ValueError, match="label_offset needs a target"):
        head(x, label_offset=offset)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"label_offset": -0.3}, TypeError, "label_offset must be a tensor, not float"),
        ({"label_offset": torch.ones(8, 1)}, ValueError, r"must have shape .* = \(8,\), not \(8, 1\)"),
        ({"label_offset": torch.arange(8)}, TypeError, "label_offset must be floating"),
        ({"label_offset": torch.ones(8, device="meta")}, ValueError, "label_offset is on meta"),
        ({"label_offset": torch.ones(8), "target": torch.rand(8, 15)}, ValueError, "None with soft targets"),
    ],
)
def test_invalid_arguments_raise(options, error, message):
    with pytest.raises(error, match=message):
        ts.linear_cross_entropy(**make_inputs()._asdict() | options)
