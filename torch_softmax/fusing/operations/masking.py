"""Rules for the operations that set some logits to one number: `masked_fill`, assignment, `scatter` and the like.

A mask that is the same in every row changes W and b. Any other becomes the expression's `exclude`, and each handler
then checks that the fused loss's exclusion gives the result that the fill value would.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..expression import LogitsExpression, is_plain_tensor
from .arithmetic import add_per_class
from .shapes import is_full_slice, parse_index

MAX_EXCLUDED_FRACTION = 0.5  # of a row's classes; more int64 indices would be larger than the float32 logits


def assign_items(logits: Tensor, index: Any, value: Any) -> Tensor:
    """Run `logits[index] = value` and return `logits`, since a deferred call must return its result."""
    logits[index] = value
    return logits


def _apply_masked_fill(
    expression: LogitsExpression, function: Any, mask: Any = None, value: Any = None
) -> LogitsExpression | None:
    fill_value, shape = _parse_fill_value(expression, value), expression.shape
    if fill_value is None or not is_plain_tensor(mask) or mask.dtype != torch.bool or mask.device != expression.device:
        return None
    if not -expression.class_dim <= mask.ndim <= len(shape) or mask.shape[expression.class_dim] != len(
        expression.weight
    ):
        return None
    if not all(mask_size in (1, size) for mask_size, size in zip(reversed(mask.shape), reversed(shape))):
        return None
    mask = mask.to(expression.x.device)
    if mask.numel() == len(expression.weight):
        filled = _fill_classes(expression, mask.flatten(), fill_value)
        if filled is not None:
            return filled
    if mask.count_nonzero() > MAX_EXCLUDED_FRACTION * mask.numel():
        return None
    mask = expression.move_class_dim_last(mask)
    rows, classes = mask.reshape(-1, mask.shape[-1]).nonzero(as_tuple=True)
    return _exclude_entries(expression, rows, classes, fill_value, row_shape=mask.shape[:-1])


def _apply_setitem(expression: LogitsExpression, function: Any, index: Any, value: Any) -> LogitsExpression | None:
    fill_value, shape, device = _parse_fill_value(expression, value), expression.shape, expression.device
    entries = parse_index(index, len(shape))
    if fill_value is None or entries is None:
        return None
    if type(index) is Tensor and index.dtype == torch.bool and list(index.shape) == shape:
        return _apply_masked_fill(expression, function, index, value)
    class_dim, class_count = expression.class_dim % len(shape), len(expression.weight)
    if len(entries) == len(shape) and all(
        is_full_slice(entry) for dim, entry in enumerate(entries) if dim != class_dim
    ):
        mask = torch.zeros(class_count, dtype=torch.bool, device=device)
        mask[(entries[class_dim],)] = True
        return _apply_masked_fill(expression, function, mask.view(-1, *[1] * (-1 - expression.class_dim)), value)

    # Indexing two broadcast tensors of coordinates gives the assigned entries, for any kind of index.
    row_shape = expression.move_class_dim_last(expression.x).shape[:-1]
    rows = torch.arange(row_shape.numel(), device=device).view(*row_shape, 1)
    classes = torch.arange(class_count, device=device)
    rows, classes = (tensor.movedim(-1, class_dim)[index] for tensor in torch.broadcast_tensors(rows, classes))
    if rows.numel() > MAX_EXCLUDED_FRACTION * math.prod(shape):
        return None
    rows, classes = (tensor.flatten().to(expression.x.device) for tensor in (rows, classes))
    return _exclude_entries(expression, rows, classes, fill_value, row_shape=row_shape)


def _apply_fill_diagonal(
    expression: LogitsExpression, function: Any, fill_value: Any = None, wrap: bool = False
) -> LogitsExpression | None:
    if wrap or expression.x.ndim != 2:
        return None
    diagonal = torch.arange(min(expression.shape), device=expression.device)
    return _apply_setitem(expression, function, (diagonal, diagonal), fill_value)


def _apply_scatter(
    expression: LogitsExpression, function: Any, dim: Any = None, index: Any = None, value: Any = None, **kwargs: Any
) -> LogitsExpression | None:
    fill_value = None if isinstance(value, Tensor) else _parse_fill_value(expression, value)
    if kwargs or fill_value is None or not expression.is_class_dim(dim) or not is_plain_tensor(index):
        return None
    if index.dtype != torch.int64 or index.ndim != expression.x.ndim or index.device != expression.device:
        return None
    classes = expression.move_class_dim_last(index).to(expression.x.device)
    if classes.shape[:-1] != expression.move_class_dim_last(expression.x).shape[:-1]:
        return None
    if ((classes < 0) | (classes >= len(expression.weight))).any():
        return None  # the real operation raises the error
    return _add_exclusions(expression, classes, fill_value)


def _parse_fill_value(expression: LogitsExpression, value: Any) -> float | None:
    """Return `value` rounded to the logits' dtype, or None if it is no constant or `expression` cannot be masked."""
    if is_plain_tensor(value) and value.ndim == 0 and not value.requires_grad:
        value = value.item()
    if not isinstance(value, int | float) or expression.is_log_softmax or 0 in expression.shape:
        return None
    if not (value == -math.inf or abs(value) <= torch.finfo(expression.dtype).max):
        return None
    return torch.tensor(value, dtype=expression.dtype).item()


def _fill_classes(expression: LogitsExpression, mask: Tensor, fill_value: float) -> LogitsExpression | None:
    """Set the classes in the (K) `mask` to `fill_value` in every row, by zeroing their W and replacing their b."""
    if expression.softcap is not None or (expression.exclude is not None and fill_value != -math.inf):
        return None
    bias = None if expression.bias is None else expression.bias.masked_fill(mask, 0)
    zeroed = expression._replace(weight=expression.weight.masked_fill(mask[:, None], 0), bias=bias)
    return add_per_class(zeroed, torch.zeros_like(mask, dtype=expression.dtype).masked_fill_(mask, fill_value))


def _exclude_entries(
    expression: LogitsExpression, rows: Tensor, classes: Tensor, fill_value: float, *, row_shape: torch.Size
) -> LogitsExpression | None:
    """Exclude class `classes[i]` from row `rows[i]` of the flattened `row_shape`, which broadcasts to the logits'."""
    rows, order = rows.sort()
    counts = torch.bincount(rows, minlength=row_shape.numel())
    max_count = int(counts.max())
    if max_count > MAX_EXCLUDED_FRACTION * len(expression.weight):
        return None
    columns = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
    padded_classes = classes.new_full((row_shape.numel(), max_count), -1)
    padded_classes[rows, columns] = classes[order]
    full_row_shape = expression.move_class_dim_last(expression.x).shape[:-1]
    return _add_exclusions(
        expression, padded_classes.view(*row_shape, max_count).expand(*full_row_shape, -1), fill_value
    )


def _add_exclusions(expression: LogitsExpression, classes: Tensor, fill_value: float) -> LogitsExpression | None:
    """Add the (..., M) `classes` to the expression's `exclude`, or return None if that has another fill value."""
    if classes.shape[-1] == 0:
        return expression
    if (previous_classes := expression.get_row_exclusions()) is not None:
        if fill_value != expression.fill_value:
            return None
        classes = torch.cat([previous_classes, classes], -1)
    return expression._replace(exclude=classes.movedim(-1, expression.class_dim), fill_value=fill_value)


MASKING_RULES: dict[str, Callable[..., LogitsExpression | None]] = {
    **dict.fromkeys(["masked_fill", "masked_fill_"], _apply_masked_fill),
    **dict.fromkeys(["scatter", "scatter_"], _apply_scatter),
    "__setitem__": _apply_setitem,
    "fill_diagonal_": _apply_fill_diagonal,
}
