"""Handlers for torch's loss functions and for `gather`, which run the fused loss."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...functional import linear_log_probs
from ...module import SoftmaxLinear, compute_observed_loss
from ...ops.autograd import find_loss_node
from ...ops.dispatch import dispatch_loss
from ...runtime.records import LOSS_AND_STATS, LOSS_ONLY, LogProbs, LossInputs, LossOptions, get_accumulation_dtype
from ..context import GatheredLoss, HeadCall, LossPredictions, get_observer
from ..expression import UNFUSED_BUFFER_COUNT, LogitsExpression, is_autocast_enabled, is_plain_tensor

_UNUSED_IGNORE_INDEX = -(2**63)  # matches no label, since `gather` ignores no row


def _handle_cross_entropy(
    expression: LogitsExpression,
    head_call: HeadCall,
    target: Any = None,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    ndim = expression.x.ndim
    is_supported = isinstance(target, Tensor) and size_average is None and reduce is None
    if not is_supported or not expression.is_class_dim(min(1, ndim - 1)):
        return None
    if target.is_floating_point() and target.ndim == ndim:
        target = expression.move_class_dim_last(target)
    elif target.ndim == ndim:  # either 1-D logits with a label of shape (1,), or an invalid target
        return None
    if expression.exclude is not None:
        # Smoothing and soft targets give weight to the masked logits, whereas the fused loss omits excluded classes.
        if label_smoothing != 0 or target.is_floating_point():
            return None
        if not _are_labels_unmasked(expression, target.unsqueeze(-1), ignore_index=ignore_index):
            return None
    options = LossOptions(ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing)
    dtype = get_accumulation_dtype(expression.dtype) if is_autocast_enabled(expression.x) else expression.dtype
    return _compute_expression_loss(expression, head_call, target, weight, options, dtype)


def _handle_nll_loss(
    expression: LogitsExpression, head_call: HeadCall, target: Any = None, *args: Any, **kwargs: Any
) -> Tensor | None:
    if not expression.is_log_softmax or not isinstance(target, Tensor) or target.is_floating_point():
        return None
    return _handle_cross_entropy(expression, head_call, target, *args, **kwargs)


def _handle_gather(
    expression: LogitsExpression, head_call: HeadCall, dim: Any = None, index: Any = None, **kwargs: Any
) -> Tensor | None:
    """Handle a `gather` of the same number of classes from every row."""
    if kwargs or not expression.is_class_dim(dim) or not is_plain_tensor(index) or index.ndim != expression.x.ndim:
        return None
    labels = expression.move_class_dim_last(index)
    if labels.shape[:-1] != expression.move_class_dim_last(expression.x).shape[:-1] or labels.numel() == 0:
        return None
    if labels.dtype != torch.int64 or labels.device != expression.device:
        return None
    gather = _gather_log_probs if expression.is_log_softmax else _gather_logits
    values = gather(expression, head_call, labels.to(expression.x.device))
    return None if values is None else convert_result(expression, values, expression.dtype, keepdim=True)


def _gather_logits(expression: LogitsExpression, head_call: HeadCall, labels: Tensor) -> Tensor | None:
    if not _can_select_logits(expression, labels):
        return None
    logits = expression.compute_selected_logits(labels)
    head_call.record_bypass(logits)
    return logits


def _can_select_logits(expression: LogitsExpression, labels: Tensor) -> bool:
    """Return whether the rows of W for the (..., M) `labels` are no larger than x or an unfused loss's buffers."""
    class_count, feature_count = expression.weight.shape
    return labels.shape[-1] == 1 or labels.shape[-1] * feature_count <= UNFUSED_BUFFER_COUNT * class_count


def _gather_log_probs(expression: LogitsExpression, head_call: HeadCall, labels: Tensor) -> Tensor | None:
    if expression.exclude is not None and not _are_labels_unmasked(expression, labels):
        return None
    if labels.shape[-1] > 1:
        log_probs = compute_log_probs(expression, head_call, labels).log_prob
        record_auxiliary_loss(head_call, log_probs)
        return log_probs
    options = LossOptions(ignore_index=_UNUSED_IGNORE_INDEX, reduction="none")
    dtype = get_accumulation_dtype(expression.x.dtype)
    nll = _compute_expression_loss(expression, head_call, labels.squeeze(-1), None, options, dtype)
    if head_call.forward_context is None:  # otherwise `nll` may include smoothing or a z-loss
        head_call.gathered_loss = GatheredLoss(expression, labels.clone(), nll)
    return -nll.unsqueeze(-1)


def _are_labels_unmasked(
    expression: LogitsExpression, labels: Tensor, *, ignore_index: int = _UNUSED_IGNORE_INDEX
) -> bool:
    """Return whether the fused loss's `exclude` gives the result of masking, for the (..., M) `labels`.

    It does if each label's logit is far above `fill_value`, which also implies that no label is masked.
    """
    row_shape = expression.move_class_dim_last(expression.x).shape[:-1]
    if labels.shape[:-1] != row_shape or not _can_select_logits(expression, labels):
        return False
    labels = labels.to(expression.x.device, torch.int64)
    with torch.no_grad():  # the loss itself reports a label that is out of range
        logits = expression.compute_selected_logits(labels.clamp(0, expression.weight.shape[0] - 1))
    return expression.is_fill_negligible(logits[labels != ignore_index])


def _handle_getitem(expression: LogitsExpression, head_call: HeadCall, index: Any) -> Tensor | None:
    """Handle `logits[row_indices, labels]`."""
    if not (expression.x.ndim == 2 and expression.class_dim == -1 and type(index) is tuple and len(index) == 2):
        return None
    if not all(type(entry) is Tensor and entry.dtype == torch.int64 and entry.ndim == 1 for entry in index):
        return None
    if expression.is_exponentiated:
        return None
    row_indices, labels = index
    if len(row_indices) > len(expression.x) and not expression.is_log_softmax:
        return None  # the selected rows of x and W might be larger than the logits
    labels = torch.where(labels < 0, labels + expression.weight.shape[0], labels).to(expression.device)
    selected_rows = expression.transform_rows(lambda tensor: tensor[row_indices.to(tensor.device)], class_dim=-1)
    values = _handle_gather(selected_rows, head_call, dim=1, index=labels[:, None])
    return None if values is None else values.squeeze(1)


def convert_result(expression: LogitsExpression, values: Tensor, dtype: torch.dtype, *, keepdim: bool) -> Tensor:
    """Return (..., M) `values` as a new tensor on the logits' device, with M in the class dimension or squeezed."""
    values = values.movedim(-1, expression.class_dim) if keepdim else values.squeeze(-1)
    return values.to(expression.device, dtype, copy=True, memory_format=torch.contiguous_format)


def _compute_expression_loss(
    expression: LogitsExpression,
    head_call: HeadCall,
    target: Tensor,
    class_weight: Tensor | None,
    options: LossOptions,
    dtype: torch.dtype,
) -> Tensor:
    """Return the cross-entropy of `expression`, on its device and in `dtype`, as the model's loss."""
    inputs, options = _prepare_loss_arguments(expression, head_call, target, class_weight, options)
    head_call.has_fused_loss = True
    with expression.set_loss_autocast():
        if head_call.forward_context is None:
            loss = _run_fused_loss(head_call, inputs, options)
        else:
            loss = head_call.forward_context.compute_loss(partial(_run_fused_loss, head_call), inputs, options)
    head_call.record_bypass(loss)
    return loss if loss.device == expression.device and loss.dtype == dtype else loss.to(expression.device, dtype)


def compute_soft_target_losses(expression: LogitsExpression, head_call: HeadCall, soft_targets: Tensor) -> Tensor:
    """Return each row's −Σ `soft_targets`·log ŷ, for (..., K) `soft_targets` of any sign and sum."""
    soft_targets = soft_targets if soft_targets.is_floating_point() else soft_targets.to(expression.dtype)
    inputs, options = _prepare_loss_arguments(expression, head_call, soft_targets, None, LossOptions(reduction="none"))
    with expression.set_loss_autocast():
        losses, _ = dispatch_loss(inputs, options, LOSS_ONLY)
    return losses


def compute_log_probs(expression: LogitsExpression, head_call: HeadCall, labels: Tensor) -> LogProbs:
    """Return `linear_log_probs` of the expression's logits, on the device of its x."""
    inputs, options = _prepare_loss_arguments(expression, head_call, labels, None, LossOptions())
    with expression.set_loss_autocast():
        return linear_log_probs(
            inputs.x,
            expression.weight,
            inputs.target,
            inputs.bias,
            exclude=inputs.exclude,
            ignore_index=_UNUSED_IGNORE_INDEX,
            logit_scale=options.logit_scale,
            softcap=options.softcap,
            chunk_size=options.chunk_size,
            backend=options.backend,
        )


def _prepare_loss_arguments(
    expression: LogitsExpression,
    head_call: HeadCall,
    target: Tensor,
    class_weight: Tensor | None,
    options: LossOptions,
) -> tuple[LossInputs, LossOptions]:
    """Return the fused loss's arguments. An `nn.Linear` or `SoftmaxLinear` head may set `chunk_size` and `backend`."""
    x, head = expression.move_class_dim_last(expression.x), head_call.head
    if expression.device != x.device:
        target = target.to(x.device)
        class_weight = None if class_weight is None else class_weight.to(x.device)
    if type(head) is nn.Linear or isinstance(head, SoftmaxLinear):
        options = options._replace(chunk_size=vars(head).get("chunk_size"), backend=vars(head).get("backend"))
    exclude = expression.get_row_exclusions()
    inputs = LossInputs(x, expression.weight, expression.bias, target, class_weight, exclude=exclude)
    return inputs, expression.add_scales_to_options(options)


def _run_fused_loss(head_call: HeadCall, inputs: LossInputs, options: LossOptions) -> Tensor:
    """Return the fused loss, report it to any observer, and record its node and any predictions in `head_call`."""
    observer = get_observer(head_call.head)
    if observer is not None and observer.needs_stats():  # `needs_stats` also advances the observer's step count
        loss = compute_observed_loss(observer, inputs, options)
    else:
        needs_predictions = head_call.fusion.needs_predictions and inputs.exclude is None
        loss, stats = dispatch_loss(inputs, options, LOSS_AND_STATS if needs_predictions else LOSS_ONLY)
        if stats is not None:
            # In a row with a NaN, `stats.prediction` can differ from `torch.max`, which returns the NaN's index.
            # Store −1 there, so that the row's prediction is recomputed.
            head_call.predictions = LossPredictions(inputs, stats.prediction.masked_fill(stats.logsumexp.isnan(), -1))
    _record_loss_node(head_call, loss)
    return loss


def record_auxiliary_loss(head_call: HeadCall, output: Tensor) -> None:
    """Record a fused call whose `output` is not a cross-entropy, and so gets no options from a `ForwardContext`."""
    head_call.has_fused_loss |= head_call.forward_context is None
    head_call.record_bypass(output)
    _record_loss_node(head_call, output)


def _record_loss_node(head_call: HeadCall, loss: Tensor) -> None:
    if (node := find_loss_node(loss)) is not None:
        head_call.loss_nodes.append(weakref.ref(node))
        warner = head_call.fusion.warner
        if not warner.is_training:  # in eval mode, warnings are postponed until backward runs
            node.register_prehook(warner.record_backward)


LOSS_HANDLERS: dict[str, Callable[..., Tensor | None]] = {
    "cross_entropy": _handle_cross_entropy,
    "nll_loss": _handle_nll_loss,
    "gather": _handle_gather,
    "__getitem__": _handle_getitem,
}
