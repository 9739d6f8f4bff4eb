"""Rules for arithmetic on lazy logits, and for `softmax` and `log_softmax`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.records import get_accumulation_dtype
from ..expression import LogitsExpression, disable_autocast, is_plain_tensor


def _apply_multiply(
    expression: LogitsExpression, function: Any, factor: Any = None, **kwargs: Any
) -> LogitsExpression | None:
    if kwargs:
        return None
    if expression.is_log_softmax:
        return _multiply_by_soft_targets(expression, factor)
    x, bias, softcap = expression.x, expression.bias, expression.softcap
    if type(factor) in (int, float) and 0 < factor < math.inf:
        expression = expression._replace(fill_value=expression.fill_value * factor)
        if softcap is None:
            return expression._replace(scale=expression.scale * factor)
        return expression._replace(softcap=softcap * factor)
    if not _is_plain_float_tensor(factor) or factor.numel() != 1 or factor.ndim > x.ndim or not expression.is_affine:
        return None
    dtype = torch.result_type(expression.make_empty_tensor(), factor)
    factor = factor.reshape(()).to(x.device)  # `factor` may need a gradient, so it multiplies x and b, not `scale`
    return expression._replace(x=x * factor, bias=None if bias is None else bias * factor, dtype=dtype)


def _multiply_by_soft_targets(log_probs: LogitsExpression, targets: Any) -> LogitsExpression | None:
    if not is_plain_tensor(targets) or targets.requires_grad or targets.is_complex():
        return None
    if list(targets.shape) != log_probs.shape or targets.device != log_probs.device or log_probs.exclude is not None:
        return None
    return log_probs._replace(soft_targets=targets, dtype=torch.promote_types(log_probs.dtype, targets.dtype))


def _apply_divide(
    expression: LogitsExpression, function: Any, divisor: Any = None, **kwargs: Any
) -> LogitsExpression | None:
    if (_is_plain_float_tensor(divisor) and divisor.numel() == 1) or (type(divisor) in (int, float) and divisor > 0):
        return _apply_multiply(expression, function, 1 / divisor, **kwargs)
    return None


def _apply_tanh(expression: LogitsExpression, function: Any, **kwargs: Any) -> LogitsExpression | None:
    return expression._replace(softcap=1.0) if expression.is_affine and not kwargs else None


def _apply_add(
    expression: LogitsExpression, function: Any, other: Any = None, **kwargs: Any
) -> LogitsExpression | None:
    if kwargs:
        return None
    if isinstance(other, LogitsExpression):
        return _add_expressions(expression, other)
    class_count, class_dim = expression.weight.shape[0], expression.class_dim
    if not _is_plain_float_tensor(other) or other.numel() != class_count:
        return None
    is_per_class = -class_dim <= other.ndim <= expression.x.ndim and other.shape[class_dim] == class_count
    if not is_per_class or other.device != expression.device:
        return None
    expression = expression._replace(dtype=torch.promote_types(expression.dtype, other.dtype))
    return add_per_class(expression, other.reshape(class_count))


def _apply_subtract(
    expression: LogitsExpression, function: Any, other: Any = None, **kwargs: Any
) -> LogitsExpression | None:
    is_vector = _is_plain_float_tensor(other) and other.numel() == expression.weight.shape[0]
    return _apply_add(expression, function, -other, **kwargs) if is_vector else None


def add_per_class(expression: LogitsExpression, addend: Tensor) -> LogitsExpression | None:
    """Return `expression` plus the (K) `addend`, or None if a change of the bias cannot express that."""
    if expression.softcap is not None or expression.is_log_softmax or expression.fill_value != -math.inf:
        return None
    if expression.scale != 1:
        # scale·(Wx + b) + addend = scale·(Wx + b + addend / scale). The quotient is clamped so that a finite `addend`
        # stays finite: code often excludes a class by adding `finfo.min` to its logit.
        addend = addend.to(get_accumulation_dtype(torch.promote_types(addend.dtype, expression.x.dtype)))
        limit = torch.finfo(addend.dtype).max / 2 / max(1.0, expression.scale)
        addend = torch.where(addend.isinf(), addend, (addend / expression.scale).clamp(-limit, limit))
    return _add_to_bias(expression, addend)


def _add_expressions(left: LogitsExpression, right: LogitsExpression) -> LogitsExpression | None:
    """Return the sum as one expression, W₁x₁ + W₂x₂ = [W₁ W₂][x₁; x₂], as for a head with a low-rank adapter."""
    are_compatible = left.shape == right.shape and left.class_dim == right.class_dim and left.x.device == right.x.device
    if not (are_compatible and left.is_affine and right.is_affine):
        return None
    scale_ratio = right.scale / left.scale
    with disable_autocast(left.x):
        result = left._replace(
            x=torch.cat([left.x, (right.x * scale_ratio).to(left.x.dtype)], left.class_dim),
            weight=torch.cat([left.weight, right.weight.to(left.x.dtype)], 1),
            dtype=torch.promote_types(left.dtype, right.dtype),
        )
    return result if right.bias is None else _add_to_bias(result, right.bias * scale_ratio)


def _add_to_bias(expression: LogitsExpression, addend: Tensor) -> LogitsExpression:
    x = expression.x
    addend = addend.to(x.device)
    bias = addend if expression.bias is None else expression.bias + addend
    return expression._replace(bias=bias if bias.dtype == x.dtype else bias.to(get_accumulation_dtype(x.dtype)))


def _apply_log_softmax(
    expression: LogitsExpression, function: Any, dim: Any = None, *args: Any, **kwargs: Any
) -> LogitsExpression | None:
    if not expression.is_class_dim(dim):
        return None
    dtype = function(expression.make_empty_tensor(), dim, *args, **kwargs).dtype
    return expression._replace(is_log_softmax=True, dtype=dtype)


def _apply_softmax(expression: LogitsExpression, function: Any, *args: Any, **kwargs: Any) -> LogitsExpression | None:
    log_probs = _apply_log_softmax(expression, function, *args, **kwargs)
    return None if log_probs is None else log_probs._replace(is_exponentiated=True)


def _is_plain_float_tensor(value: Any) -> bool:
    return is_plain_tensor(value) and value.is_floating_point()


ARITHMETIC_RULES: dict[str, Callable[..., LogitsExpression | None]] = {
    **dict.fromkeys(["mul", "mul_", "multiply"], _apply_multiply),
    **dict.fromkeys(["div", "div_", "divide", "true_divide"], _apply_divide),
    **dict.fromkeys(["add", "add_"], _apply_add),
    **dict.fromkeys(["sub", "sub_", "subtract"], _apply_subtract),
    "tanh": _apply_tanh,
    "log_softmax": _apply_log_softmax,
    "softmax": _apply_softmax,
}
