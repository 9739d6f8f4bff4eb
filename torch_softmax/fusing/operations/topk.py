"""Handlers for `argmax`, `max` and `topk`, which search one block of logits at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ops.topk import search_top_logits
from ...runtime.records import LossOptions, TopLogits
from ..context import HeadCall
from ..expression import LogitsExpression
from ..recompute import attach_grad_fn
from .losses import convert_result

# The fused loss is asked for its predictions only above this class count. Otherwise, recomputing the logits costs less.
PREDICTION_REUSE_CLASS_THRESHOLD = 32


def _handle_argmax(
    expression: LogitsExpression, head_call: HeadCall, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Tensor | None:
    dim = kwargs.pop("axis", dim)
    keepdim = kwargs.pop("keepdims", keepdim)
    if kwargs or not expression.is_class_dim(dim):
        return None
    top = _compute_top_values(expression._replace(is_log_softmax=False, is_exponentiated=False), head_call, k=1)
    if top is None:
        return None
    _, indices = top
    return convert_result(expression, indices, torch.int64, keepdim=keepdim)


def _handle_max(
    expression: LogitsExpression, head_call: HeadCall, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    dim = kwargs.pop("axis", dim)
    result = _handle_topk(expression, head_call, 1, dim, **kwargs)
    if result is None:
        return None
    values, indices = result
    return torch.return_types.max((values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim)))


def _handle_topk(
    expression: LogitsExpression,
    head_call: HeadCall,
    k: int,
    dim: Any = -1,
    largest: bool = True,
    sorted: bool = True,
    **kwargs: Any,
) -> Any:
    if kwargs or not largest or not expression.is_class_dim(dim) or not 1 <= k <= expression.weight.shape[0]:
        return None
    top = _compute_top_values(expression, head_call, k=k)
    if top is None:
        return None
    values = convert_result(expression, top[0], expression.dtype, keepdim=True)
    indices = convert_result(expression, top[1], torch.int64, keepdim=True)
    values, _ = attach_grad_fn(values, expression, indices=indices)
    head_call.record_bypass(values)
    return torch.return_types.topk((values, indices))


def _compute_top_values(expression: LogitsExpression, head_call: HeadCall, *, k: int) -> tuple[Tensor, Tensor] | None:
    """Return the (..., k) largest values, detached, and their classes; or None if a masked logit may affect them."""
    with torch.no_grad(), expression.set_loss_autocast():
        row_shape = expression.move_class_dim_last(expression.x).shape[:-1]
        matrix = expression.transform_rows(
            lambda tensor: expression.move_class_dim_last(tensor).reshape(-1, tensor.shape[expression.class_dim]),
            class_dim=-1,
        )
        can_reuse = k == 1 and not expression.is_log_softmax and expression.exclude is None
        if can_reuse and (indices := _reuse_loss_predictions(matrix, head_call)) is not None:
            values = matrix.compute_selected_logits(indices)
        else:
            top = _search_top_logits(matrix, k)
            values, indices = top.values, top.indices
            if expression.exclude is not None and not expression.is_fill_negligible(values):
                return None
            values = values - top.logsumexp[:, None] if expression.is_log_softmax else values
            values = values.exp() if expression.is_exponentiated else values
        return values.view(*row_shape, k), indices.view(*row_shape, k)


def _search_top_logits(matrix: LogitsExpression, k: int) -> TopLogits:
    options = matrix.add_scales_to_options(LossOptions())
    return search_top_logits(matrix.x, matrix.weight, matrix.bias, k, exclude=matrix.exclude, options=options)


def _reuse_loss_predictions(matrix: LogitsExpression, head_call: HeadCall) -> Tensor | None:
    """Return the (N, 1) top classes from the predictions of a fused loss on the same 2-D logits, or else None.

    A fused loss computes predictions only after this function has set `FusionState.needs_predictions` in an earlier
    step.
    """
    x, weight, bias = matrix.x, matrix.weight, matrix.bias
    if head_call.has_fused_loss and weight.shape[0] > PREDICTION_REUSE_CLASS_THRESHOLD:
        head_call.fusion.needs_predictions = True
    if head_call.predictions is None:
        return None
    loss_inputs = head_call.predictions.inputs
    loss_tensors = loss_inputs.x.reshape(-1, loss_inputs.x.shape[-1]), loss_inputs.weight, loss_inputs.bias
    if not all(map(_is_same_view, loss_tensors, (x, weight, bias))):
        return None

    class_indices = head_call.predictions.class_indices.flatten().clone()
    missing_rows = (class_indices < 0).nonzero().squeeze(1)  # rows that the loss ignored, or that have a NaN
    if len(missing_rows) > 0:
        class_indices[missing_rows] = _search_top_logits(matrix._replace(x=x[missing_rows]), k=1).indices.squeeze(1)
    return class_indices[:, None]


def _is_same_view(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else first.is_set_to(second)


TOPK_HANDLERS: dict[str, Callable[..., Any]] = {"argmax": _handle_argmax, "max": _handle_max, "topk": _handle_topk}
