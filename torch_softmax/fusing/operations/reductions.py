"""Handlers for `logsumexp`, `sum` and `mean` over the classes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.records import get_accumulation_dtype
from ..context import HeadCall
from ..expression import LogitsExpression, mark_classes
from .losses import compute_log_probs, compute_soft_target_losses, convert_result, record_auxiliary_loss


def _handle_logsumexp(
    expression: LogitsExpression, head_call: HeadCall, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Tensor | None:
    if kwargs or expression.is_log_softmax or not expression.is_class_dim(dim):
        return None
    logsumexp = _compute_logsumexp(expression, head_call)
    if logsumexp is None:
        return None
    dtype = expression.make_unit_tensor().logsumexp(dim).dtype  # autocast may upcast
    return convert_result(expression, logsumexp, dtype, keepdim=keepdim)


def _compute_logsumexp(expression: LogitsExpression, head_call: HeadCall) -> Tensor | None:
    """Return the (..., 1) logsumexp of the logits, or None if a masked logit may contribute to it."""
    x, exclude = expression.move_class_dim_last(expression.x), expression.get_row_exclusions()
    if exclude is None:
        labels = x.new_zeros(x.shape[:-1], dtype=torch.int64)
    else:
        # The fused loss never excludes a row's label, so choose a class that is not excluded.
        is_excluded = mark_classes(exclude, class_count=min(exclude.shape[-1] + 1, expression.weight.shape[0]))
        are_all_excluded, labels = is_excluded.min(-1)
        if are_all_excluded.any():
            return None
    logsumexp = compute_log_probs(expression, head_call, labels).logsumexp
    if exclude is not None and not expression.is_fill_negligible(logsumexp):
        return None
    record_auxiliary_loss(head_call, logsumexp)
    return logsumexp.unsqueeze(-1)


def _handle_sum_or_mean(
    function: Callable[..., Tensor],
    expression: LogitsExpression,
    head_call: HeadCall,
    dim: Any = None,
    keepdim: bool = False,
    **kwargs: Any,
) -> Tensor | None:
    """Handle a reduction over the classes, or over all elements of a product with soft targets."""
    is_total = dim is None and not keepdim and expression.soft_targets is not None
    if kwargs or not (is_total or expression.is_class_dim(dim)):
        return None
    row_sums = _compute_row_sums(expression, head_call)
    if row_sums is None:
        return None
    values = row_sums if function is torch.sum else row_sums / expression.weight.shape[0]
    dtype = function(expression.make_unit_tensor()).dtype  # autocast may upcast
    if is_total:
        return function(values).to(expression.device, dtype)
    return convert_result(expression, values, dtype, keepdim=keepdim)


def _compute_row_sums(expression: LogitsExpression, head_call: HeadCall) -> Tensor | None:
    """Return the (..., 1) sums over the classes, or None if they need the logits."""
    if expression.soft_targets is not None:
        losses = compute_soft_target_losses(
            expression, head_call, expression.move_class_dim_last(expression.soft_targets)
        )
        record_auxiliary_loss(head_call, losses)
        return -losses.unsqueeze(-1)
    if not (expression.is_log_softmax and expression._replace(is_log_softmax=False).is_affine):
        return None

    # The mean of log ŷ is x·mean(W) + mean(b) − logsumexp, apart from the scale.
    dtype = get_accumulation_dtype(expression.x.dtype)
    x = expression.move_class_dim_last(expression.x).to(dtype)
    mean_logits = (x * expression.weight.mean(0, dtype=dtype)).sum(-1, keepdim=True)
    if expression.bias is not None:
        mean_logits = mean_logits + expression.bias.mean(dtype=dtype)
    logsumexp = _reuse_gathered_loss(expression, head_call)
    if logsumexp is None:
        logsumexp = _compute_logsumexp(expression, head_call)
        assert logsumexp is not None  # there is no masked logit
    return (mean_logits * expression.scale - logsumexp) * expression.weight.shape[0]


def _reuse_gathered_loss(expression: LogitsExpression, head_call: HeadCall) -> Tensor | None:
    """Return the (..., 1) logsumexp as z[label] − log ŷ[label], if `gather` has run on the same log-probabilities."""
    gathered = head_call.gathered_loss
    if gathered is None or gathered.expression is not expression:
        return None
    label_logits = expression.compute_selected_logits(gathered.labels)
    if label_logits.requires_grad != gathered.nll.requires_grad:
        return None
    return label_logits + gathered.nll.unsqueeze(-1).to(label_logits.device)


REDUCTION_HANDLERS: dict[str, Callable[..., Tensor | None]] = {
    "logsumexp": _handle_logsumexp,
    "sum": functools.partial(_handle_sum_or_mean, torch.sum),
    "mean": functools.partial(_handle_sum_or_mean, torch.mean),
}
