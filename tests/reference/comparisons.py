"""Assertions that compare a loss and its gradients with the float64 reference, and their tolerances.

z is the logits, ŷ is softmax(z), and t is the target distribution, so the gradient of z is proportional to ŷ − t.
"""

import math

import torch
import torch.nn.functional as F

from .cross_entropy import (
    compute_float64_reference,
    compute_logits,
    compute_loss_and_gradients,
    compute_loss_from_logits,
    requires_grad,
)
from .inputs import LossArguments

# Rounding the logits, ŷ − t and the result can each add an error of half an ulp, for logits of up to about 8.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 8 * 2**-10, torch.bfloat16: 8 * 2**-7}


def assert_backend_matches_reference(backend_config, tensors, grad_output=None, tolerance=1e-5, **options):
    """Compute the loss and its gradients with `backend_config`, and pass them to `assert_close_to_reference`."""
    actual = compute_loss_and_gradients(backend_config.compute_loss, tensors, grad_output, **options)
    assert_close_to_reference(actual, tensors, grad_output, tolerance, **options)


def compute_relative_errors(actual, expected):
    """Return the norm of each tensor's error, divided by the norm of the expected tensor."""
    return [
        float((actual_tensor.double() - expected_tensor).norm() / expected_tensor.norm())
        for actual_tensor, expected_tensor in zip(actual, expected)
    ]


def assert_close(actual, expected, tolerance=1e-5):
    """Assert that no entry's error exceeds `tolerance` times the largest magnitude in its expected tensor.

    `actual` and `expected` are sequences of tensors. A gradient's entries at the labels are far larger than its other
    entries, and would hide their errors. So in a tensor of at least 20 entries, the smallest 90% of the entries must
    also have an error whose norm is at most `tolerance` times their expected norm.
    """
    assert len(actual) == len(expected)
    for actual_tensor, expected_tensor in zip(actual, expected):
        actual_tensor = actual_tensor.detach().cpu().double()
        expected_tensor = expected_tensor.detach().cpu().double()
        magnitudes = _zero_nonfinite(expected_tensor).abs()
        max_magnitude = float(magnitudes.max()) if magnitudes.numel() else 0.0
        atol = tolerance * max_magnitude
        torch.testing.assert_close(actual_tensor, expected_tensor, rtol=0, atol=atol, equal_nan=True)
        if magnitudes.numel() >= 20:
            ninth_decile = magnitudes.flatten().kthvalue(magnitudes.numel() * 9 // 10).values
            is_small = expected_tensor.isfinite() & (magnitudes <= ninth_decile)
            error_norm = (actual_tensor - expected_tensor)[is_small].norm()
            max_error_norm = tolerance * expected_tensor[is_small].norm()
            assert error_norm <= max_error_norm, (
                f"the error of the smallest 90% of entries has norm {error_norm:.3g}, above {max_error_norm:.3g}"
            )


def assert_close_to_reference(actual, tensors, grad_output=None, tolerance=1e-5, **options):
    """Assert that every entry of the `LossAndGradients` `actual` is within a relative `tolerance` of the reference.

    Each entry is a sum whose terms may cancel, so it is also allowed an error of `tolerance` times the terms' L2 norm.
    """
    expected = compute_float64_reference(tensors, grad_output, **options)
    assert len(actual) == len(expected)
    term_norms = _compute_term_norms(LossArguments(*tensors), grad_output, tolerance, **options)
    for actual_tensor, expected_tensor, term_norm in zip(actual, expected, term_norms):
        finfo = torch.finfo(actual_tensor.dtype)
        min_subnormal = finfo.smallest_normal * finfo.eps  # 6e-8 in float16
        actual_tensor = actual_tensor.detach().cpu().double()
        assert actual_tensor.shape == expected_tensor.shape
        max_error = tolerance * (expected_tensor.abs() + term_norm.reshape(expected_tensor.shape)) + min_subnormal
        error = (actual_tensor - expected_tensor).abs()
        is_equal = (actual_tensor == expected_tensor) | (actual_tensor.isnan() & expected_tensor.isnan())
        is_close = is_equal | (error <= max_error)
        error_ratios = (error / max_error)[~is_close]
        assert is_close.all(), (
            f"{len(error_ratios)} entries of a tensor of shape {tuple(actual_tensor.shape)} "
            f"have up to {error_ratios.max():.3g} times the allowed error"
        )


def _compute_term_norms(tensors, grad_output, tolerance, *, logit_scale=1.0, softcap=None, **options):
    """Estimate, for each entry of the loss and of each gradient, the L2 norm of the terms that are summed into it."""
    class_count, feature_count = tensors.weight.shape
    row_count = math.prod(tensors.x.shape[:-1])
    x = tensors.x.detach().double().reshape(row_count, feature_count)
    weight = tensors.weight.detach().double()
    bias = None if tensors.bias is None else tensors.bias.detach().double()
    z = compute_logits(x, weight, bias, logit_scale, softcap)
    is_soft = tensors.target.ndim == tensors.x.ndim
    target = tensors.target.detach().reshape(z.shape if is_soft else -1)

    def compute_abs_grad_logits(z):
        z = z.clone().requires_grad_()
        loss = compute_loss_from_logits(z, target, **options)
        grad_loss = torch.ones_like(loss) if grad_output is None else grad_output.double().reshape(loss.shape)
        (grad_logits,) = torch.autograd.grad(loss, z, grad_loss)
        return _zero_nonfinite(grad_logits.abs())

    def make_confident_logits(predicted_class):
        return 50 * F.one_hot(torch.full((row_count,), predicted_class), class_count).double()

    # Recover each row's weight in the loss from grad_logits = row_weight · (ŷ − t). If ŷ is one-hot at a class other
    # than the label, the row's largest |grad_logits| is row_weight. Try the first and the last class, since at least
    # one of them is not the label.
    if class_count > 1:
        abs_gradients = [compute_abs_grad_logits(make_confident_logits(index)) for index in (0, class_count - 1)]
        row_weight = torch.maximum(*abs_gradients).amax(1, keepdim=True)
    else:
        row_weight = torch.ones_like(z)

    # Rounding a logit changes ŷ in proportion to ŷ(1 − ŷ). ŷ itself is rounded in float32 or float64, which adds a
    # relative error of `rounding_ratio` times `tolerance`.
    rounding_ratio = min(1.0, 2**-20 / tolerance)
    probability = z.softmax(1)
    log_prob_error = row_weight * (1 - probability + rounding_ratio)
    squared_terms = (logit_scale * (compute_abs_grad_logits(z) + probability * log_prob_error)).square()
    if tensors.x.dtype == torch.float16:  # without a loss scale, small entries of ŷ − t round to multiples of 2⁻²⁴
        squared_terms = squared_terms + (2**-24 / tolerance) ** 2
    gradient_term_norms = LossArguments(
        x=(squared_terms @ weight.square()).sqrt(),
        weight=(squared_terms.T @ x.nan_to_num(0).square()).sqrt(),
        target=log_prob_error,
        bias=squared_terms.sum(0).sqrt(),
    )
    summed_row_count = row_count if options.get("reduction") == "sum" else 1
    loss_term_norm = torch.full_like(compute_loss_from_logits(z, target, **options), rounding_ratio * summed_row_count)
    return [loss_term_norm, *(norm for norm, tensor in zip(gradient_term_norms, tensors) if requires_grad(tensor))]


def _zero_nonfinite(tensor):
    return tensor.nan_to_num(nan=0, posinf=0, neginf=0)
