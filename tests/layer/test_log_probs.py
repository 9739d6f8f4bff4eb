"""Behaviour that is specific to `linear_log_probs`, to `temperature`, and to a `logit_scale` that is a tensor."""

import copy
import pickle

import pytest
import torch
from reference import assert_close, compute_logits, losses, make_inputs
from reference.features import LOG_PROBS, compute_stacked_log_probs
from reference.schedules import select_variants
from torch import nn

import torch_softmax as ts
from torch_softmax.ops import planner


@select_variants("long_rows")
def test_log_probs_match_statistics_of_cross_entropy(backend_config):
    tensors = make_inputs()
    tensors.target[2] = -100
    _, stats = backend_config.compute_loss(*tensors, function=ts.linear_cross_entropy_with_stats)
    outputs = ts.linear_log_probs(
        *map(backend_config.to_device, tensors), backend=backend_config.backend, chunk_size=backend_config.chunk_size
    )
    assert_close(outputs, [-stats.nll, stats.entropy, stats.logsumexp, stats.prediction, stats.target_rank])
    assert [field.requires_grad for field in outputs] == [True, True, True, False, False]
    # Comparing strings distinguishes 0.0 from −0.0 in the ignored row.
    assert str([field[2].item() for field in outputs]) == "[0.0, 0.0, 0.0, -1, -1]"


@pytest.mark.parametrize("field_index", range(3), ids=ts.LogProbs._fields[:3])
def test_each_float_output_is_differentiable_after_in_place_update(field_index):
    tensors = make_inputs()
    result = ts.linear_log_probs(*tensors)[field_index]
    result *= 2
    expected = 2 * losses.compute_log_probs(*tensors)[field_index]
    assert_close(torch.autograd.grad(result.sum(), tensors.weight), torch.autograd.grad(expected.sum(), tensors.weight))


@select_variants("long_rows")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("temperature", [0.7, torch.tensor(0.7)], ids=["number", "tensor"])
def test_float32_logits_dtype_avoids_rounding_error(backend_config, dtype, temperature):
    """The logits are near −100, as GPT-2's are. At that magnitude, adjacent bfloat16 values differ by 0.5."""
    arguments = make_inputs(row_count=6, feature_count=32, class_count=40, dtype=dtype)._asdict() | {
        "temperature": temperature
    }
    arguments["x"].detach()[:, 0] = 10
    arguments["weight"].detach()[:, 0] = -10
    actual = losses.differentiate_call(LOG_PROBS.bind_backend(backend_config, logits_dtype=torch.float32), arguments)
    expected = losses.differentiate_call(losses.compute_log_probs, losses.to_float64(arguments))
    torch.testing.assert_close(actual.loss.double(), expected.loss, rtol=0, atol=1e-4)
    losses.assert_within_rounding_error(actual, losses.compute_log_probs, arguments)


def test_module_log_probs_uses_module_options_and_hooks():
    head = ts.SoftmaxLinear(20, 15, ignore_index=3, logit_scale=1.2, softcap=4.0, label_smoothing=0.5)
    calls = []
    head.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    x, labels = torch.randn(8, 20), torch.arange(8)
    options = dict(ignore_index=3, logit_scale=1.2, softcap=4.0, temperature=2.0)
    expected = ts.linear_log_probs(x, head.weight, labels, head.bias, **options)
    assert all(map(torch.equal, head.log_probs(x, labels, temperature=2.0), expected))
    assert len(calls) == 1
    compiled = torch.compile(lambda: head.log_probs(x, labels, temperature=2.0), backend="aot_eager")
    assert_close(compiled(), expected)


@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_module_logit_scale_may_be_a_parameter(shape, softcap):
    head = ts.SoftmaxLinear(20, 15, logit_scale=nn.Parameter(torch.full(shape, 1.5)), softcap=softcap)
    x, labels = torch.randn(8, 20), torch.arange(8)
    assert list(head.state_dict()) == ["weight", "bias", "logit_scale"]
    z = compute_logits(x, head.weight, head.bias, head.logit_scale, softcap)
    expected = torch.autograd.grad(nn.functional.cross_entropy(z, labels), head.logit_scale)
    for loss in head(x, labels), nn.functional.cross_entropy(head(x), labels):
        assert_close(torch.autograd.grad(loss, head.logit_scale), expected)
    for clone in copy.deepcopy(head), pickle.loads(pickle.dumps(head)), ts.SoftmaxLinear.from_linear(head):
        assert isinstance(clone.logit_scale, nn.Parameter)
        assert clone(x, labels) == head(x, labels)
    assert "logit_scale" in repr(head)


def test_module_logit_scale_may_be_a_computed_tensor():
    head, log_scale = ts.SoftmaxLinear(20, 15), torch.zeros((), requires_grad=True)
    head.logit_scale = log_scale.exp()
    head(torch.randn(8, 20), torch.arange(8)).backward()
    assert log_scale.grad != 0


def test_new_scale_value_reuses_cached_schedule():
    tensors = make_inputs()
    for value in 1.0, 2.0, 3.0:
        ts.linear_cross_entropy(*tensors, logit_scale=torch.tensor(value))
    assert len(planner.schedule_cache) == 1


@select_variants("long_rows")
def test_zero_scale_has_a_gradient(backend_config):
    arguments = make_inputs()._asdict() | {"logit_scale": torch.zeros((), requires_grad=True)}
    LOG_PROBS.assert_matches_reference(backend_config, arguments)


def test_tensor_scale_with_trainable_soft_targets_matches_reference(backend_config):
    arguments = make_inputs()._asdict() | {"logit_scale": torch.tensor(1.3, requires_grad=True)}
    arguments["target"] = torch.rand(8, 15, requires_grad=True)
    expected = losses.differentiate_call(losses.compute_cross_entropy, losses.to_float64(arguments))
    assert_close(losses.differentiate_call(backend_config.compute_loss, arguments), expected)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"temperature": 0}, ValueError, "temperature must be positive and finite, not 0"),
        ({"temperature": torch.tensor(-1.0)}, ValueError, "temperature must be positive and finite, not -1"),
        ({"temperature": torch.tensor(torch.nan)}, ValueError, "temperature must be positive"),
        ({"temperature": torch.ones(8)}, ValueError, r"temperature must be a single value, but has shape \(8,\)"),
        ({"temperature": "1"}, TypeError, "temperature must be a number"),
        ({"temperature": torch.ones((), device="meta")}, ValueError, "temperature is on meta but x is on cpu"),
        ({"logit_scale": torch.ones(15)}, ValueError, "logit_scale must be a single value"),
        ({"logit_scale": torch.tensor(1j)}, TypeError, "logit_scale must be real"),
        ({"logits_dtype": torch.int8}, ValueError, "logits_dtype must be torch.float32 or None"),
        ({"target": torch.rand(8, 15)}, ValueError, r"target must be labels of shape \(8,\), not probabilities"),
        ({"target": torch.full((8,), 15)}, IndexError, "label 15 in row 0"),
        ({"weight": None}, TypeError, "weight must be a tensor"),
        ({"x": [1.0], "temperature": torch.ones(())}, TypeError, "x must be a tensor"),
    ],
)
def test_invalid_arguments_raise(options, error, message):
    with pytest.raises(error, match=message):
        ts.linear_log_probs(**make_inputs()._asdict() | options)


@pytest.mark.parametrize("compile_backend", ["aot_eager", "inductor"])
def test_compiled_call_rejects_negative_temperature(compile_backend):
    compiled = torch.compile(compute_stacked_log_probs, fullgraph=True, backend=compile_backend)
    with pytest.raises(RuntimeError, match="temperature must be positive"):
        compiled(**make_inputs()._asdict(), temperature=torch.tensor(-1.0))
