"""Behaviour that is specific to `linear_divergence`.

Despite its name, `FORWARD_KL` is used here only for its function and its reference. Each test sets its own `beta`.
"""

import pytest
import torch
from reference import assert_close, losses
from reference.features import FORWARD_KL, make_teacher_inputs, make_trainable_scalar
from reference.schedules import select_variants

import torch_softmax as ts

parametrize_betas = pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])


def make_arguments(beta, dtype=torch.float32):
    return make_teacher_inputs(row_count=5, feature_count=20, class_count=15, dtype=dtype) | {"beta": beta}


@parametrize_betas
def test_temperature_gradient_includes_both_models(backend_config, beta):
    FORWARD_KL.assert_matches_reference(
        backend_config, make_arguments(beta) | {"temperature": make_trainable_scalar(1.7, torch.float32)}
    )


@parametrize_betas
def test_teacher_gets_no_gradient(beta):
    arguments = make_arguments(beta) | {"teacher_logit_scale": torch.tensor(1.1)}
    teacher_tensors = [value.requires_grad_() for name, value in arguments.items() if name.startswith("teacher")]
    ts.linear_divergence(**arguments).backward()
    assert arguments["weight"].grad.any()
    assert [tensor.grad for tensor in teacher_tensors] == [None] * 4


def test_teacher_tensors_from_inference_mode_are_accepted():
    arguments = make_arguments(0.5)
    with torch.inference_mode():
        teacher = {name: value.clone() for name, value in arguments.items() if name.startswith("teacher")}
    losses.assert_within_rounding_error(
        losses.differentiate_call(ts.linear_divergence, arguments | teacher), losses.compute_divergence, arguments
    )


@pytest.mark.parametrize(
    "student_dtype, teacher_dtype",
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.float16, torch.bfloat16)],
    ids=str,
)
def test_teacher_dtype_may_differ_from_student_dtype(backend_config, student_dtype, teacher_dtype):
    arguments = make_arguments(0.5, student_dtype)
    arguments |= {name: value.to(teacher_dtype) for name, value in arguments.items() if name.startswith("teacher")}
    FORWARD_KL.assert_matches_reference(backend_config, arguments, dtype=torch.bfloat16)


@select_variants()
@parametrize_betas
def test_identical_models_give_zero_loss_and_gradients(backend_config, beta):
    arguments = make_arguments(beta)
    arguments |= {f"teacher_{name}": arguments[name].detach() for name in ("x", "weight", "bias")}
    actual = losses.differentiate_call(FORWARD_KL.bind_backend(backend_config), arguments)
    assert all(tensor.abs().max() < 1e-6 for tensor in actual)


@select_variants()
@pytest.mark.parametrize("beta", [1e-9, 1 - 1e-9])
def test_beta_near_0_or_1_is_still_a_mixture(backend_config, beta):
    arguments = make_arguments(beta)
    assert FORWARD_KL.bind_backend(backend_config)(**arguments).abs() < 1e-6
    assert losses.compute_divergence(**arguments | {"beta": round(beta)}) > 1e-6


@select_variants("deferred")
@parametrize_betas
def test_underflowing_probabilities_match_reference(backend_config, beta):
    arguments = make_arguments(beta) | {"logit_scale": 60.0, "teacher_logit_scale": 60.0}
    actual = losses.differentiate_call(FORWARD_KL.bind_backend(backend_config), arguments)
    expected = losses.differentiate_call(losses.compute_divergence, losses.to_float64(arguments))
    atol = 60 * 2**-16  # logit_scale times a logit's ulp
    for actual_tensor, expected_tensor in zip(actual, expected):
        torch.testing.assert_close(actual_tensor.double(), expected_tensor, rtol=1e-3, atol=atol)


@select_variants("deferred")
@parametrize_betas
@pytest.mark.parametrize("bias_name", ["bias", "teacher_bias"])
def test_class_masked_by_only_one_model_gives_no_nan(backend_config, beta, bias_name):
    """KL(a ‖ b) is infinite if only the distribution b masks a class. The gradients must still be free of NaNs."""
    arguments = make_arguments(beta)
    arguments[bias_name].detach()[3] = -300  # a finite substitute for −inf, which would give NaNs in the reference
    expected = losses.differentiate_call(losses.compute_divergence, losses.to_float64(arguments))
    arguments[bias_name].detach()[3] = -torch.inf
    actual = losses.differentiate_call(FORWARD_KL.bind_backend(backend_config), arguments)
    if (beta, bias_name) == (1, "teacher_bias"):
        assert actual.loss == torch.inf
        assert not any(gradient.any() for gradient in actual.gradients)
        return
    if (beta, bias_name) == (0, "bias"):
        assert actual.loss == torch.inf
    else:
        assert_close([actual.loss], [expected.loss])
    assert_close(actual.gradients, expected.gradients)


def test_integer_mask_equals_boolean_mask():
    arguments = make_arguments(0.0)
    assert ts.linear_divergence(**arguments) == ts.linear_divergence(**arguments | {"mask": arguments["mask"].long()})


def test_module_divergence_uses_module_options():
    arguments = make_arguments(0.5)
    head = ts.SoftmaxLinear(20, 15, reduction="sum", softcap=3.0)
    expected = ts.linear_divergence(
        **arguments | {"weight": head.weight, "bias": head.bias}, reduction="sum", softcap=3.0
    )
    del arguments["weight"], arguments["bias"]
    assert head.divergence(**arguments) == expected


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"beta": 1.5}, ValueError, "beta must be between 0 and 1, not 1.5"),
        ({"beta": torch.nan}, ValueError, "beta must be between"),
        ({"temperature": -1.0}, ValueError, "temperature must be positive"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be"),
        ({"teacher_softcap": 0}, ValueError, "teacher_softcap must be positive"),
        ({"teacher_logit_scale": torch.inf}, ValueError, "teacher_logit_scale must be finite"),
        ({"teacher_x": None}, TypeError, "teacher_x must be a tensor"),
        ({"weight": None}, TypeError, "weight must be a tensor"),
        ({"teacher_x": torch.ones(4, 23)}, ValueError, r"teacher_x has shape \(4, 23\) and x has shape \(5, 20\)"),
        ({"teacher_x": torch.ones(5, 20)}, ValueError, "teacher_x.* must equal teacher_weight.*23 features"),
        ({"teacher_x": torch.ones(5, 23).half()}, TypeError, "teacher_weight is torch.float32 but teacher_x is"),
        ({"teacher_weight": torch.ones(16, 23), "teacher_bias": None}, ValueError, "16 classes and the student has 15"),
        ({"teacher_weight": torch.ones(15, 23, device="meta")}, ValueError, "teacher_weight is on meta"),
        ({"teacher_bias": torch.ones(3)}, ValueError, "teacher_bias must have one value for each of the 15"),
        ({"teacher_x": torch.ones(5, 23).double()}, TypeError, "both or neither must be float64"),
        ({"mask": torch.tensor([3, -100, 0, 1, 1])}, ValueError, "mask must hold only 0 and 1"),
        ({"teacher_logit_scale": torch.ones((), device="meta")}, ValueError, "teacher_logit_scale is on meta"),
        ({"mask": torch.ones(5)}, TypeError, "mask must be boolean or integer"),
        ({"mask": torch.ones(5, 1).bool()}, ValueError, r"mask must have shape .* = \(5,\)"),
    ],
)
def test_invalid_arguments_raise(options, error, message):
    with pytest.raises(error, match=message):
        ts.linear_divergence(**make_arguments(0.0) | options)
