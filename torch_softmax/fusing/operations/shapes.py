"""Rules for the operations that cast, rearrange, select, join or resample lazy logits."""

import itertools
import math
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from ..expression import LogitsExpression, disable_autocast

# The autograd nodes of the copies of W and b that a head makes.
_COPY_NODE_NAMES = ("ToCopyBackward0", "torch::autograd::CopyBackwards")


def _apply_identity(expression: LogitsExpression, function: Any, *args: Any, **kwargs: Any) -> LogitsExpression:
    return expression


def _apply_detach(expression: LogitsExpression, function: Any, *args: Any, **kwargs: Any) -> LogitsExpression:
    return expression.detach()


def _apply_cast(expression: LogitsExpression, function: Any, *args: Any, **kwargs: Any) -> LogitsExpression | None:
    if any(isinstance(value, LogitsExpression) for value in [*args, *kwargs.values()]):
        return None
    result = function(expression.make_empty_tensor(), *args, **kwargs)
    if not (isinstance(result, Tensor) and result.is_floating_point()) or result.is_meta:
        return None
    return expression._replace(dtype=result.dtype, device=result.device)


def _apply_reshape(expression: LogitsExpression, function: Any, *args: Any, **kwargs: Any) -> LogitsExpression | None:
    input_shape = expression.shape
    result = function(expression.make_meta_tensor(), *args, **kwargs)
    if result.dtype != expression.dtype:
        return None
    class_count = expression.weight.shape[0]
    shape = list(result.shape)
    # The reshape preserves the class dimension if a dimension of the result has size `class_count`, and the dimensions
    # after that one have as many elements in total as those after `class_dim` in the input.
    trailing_element_count = math.prod(input_shape[expression.class_dim :])
    dims = range(-1, -len(shape) - 1, -1)
    class_dim = next((d for d in dims if shape[d] == class_count and math.prod(shape[d:]) == trailing_element_count), 0)
    if class_dim == 0:
        return None

    def reshape_rows(tensor: Tensor) -> Tensor:
        shape[class_dim] = tensor.shape[expression.class_dim]
        return tensor.reshape(shape)

    return expression.transform_rows(reshape_rows, class_dim=class_dim)


def _apply_transpose(expression: LogitsExpression, function: Any, *args: Any, **kwargs: Any) -> LogitsExpression:
    marker_shape = [1] * expression.x.ndim
    marker_shape[expression.class_dim] = 2  # the only size other than 1, which identifies that dimension afterwards
    result_shape = function(torch.empty(marker_shape, device="meta"), *args, **kwargs).shape
    class_dim = result_shape.index(2) - len(result_shape)
    return expression.transform_rows(lambda tensor: function(tensor, *args, **kwargs), class_dim=class_dim)


def _apply_index(expression: LogitsExpression, function: Any, index: Any) -> LogitsExpression | None:
    entries = parse_index(index, expression.x.ndim)
    if entries is None:
        return None
    if not all(type(entry) is slice for entry in entries[expression.class_dim :]):
        return None  # the class dimension might move or be indexed
    class_entry = entries[expression.class_dim]
    if class_entry != slice(None):  # for example, a slice that removes a vocabulary's padding
        expression = expression.select_classes(class_entry)
        if expression.is_log_softmax or expression.exclude is not None or len(expression.weight) == 0:
            return None
    entries[expression.class_dim] = slice(None)
    entries = [entry.to(expression.x.device) if isinstance(entry, Tensor) else entry for entry in entries]
    return expression.transform_rows(lambda tensor: tensor[tuple(entries)], class_dim=expression.class_dim)


def parse_index(index: Any, ndim: int) -> list[Any] | None:
    """Return the entries of `index`, covering all `ndim` dimensions, or None if one of them is not supported."""
    entries = list(index) if isinstance(index, tuple) else [index]
    return _expand_ellipsis(entries, ndim) if all(map(_is_supported_index_entry, entries)) else None


def _is_supported_index_entry(entry: Any) -> bool:
    if type(entry) is list:
        return all(type(item) is int for item in entry)
    if type(entry) is slice:
        return not any(isinstance(bound, Tensor) for bound in (entry.start, entry.stop, entry.step))
    return entry is None or type(entry) in (int, range, EllipsisType, Tensor)


def _expand_ellipsis(entries: list[Any], ndim: int) -> list[Any]:
    """Return an index that covers all `ndim` dimensions, by replacing the `...` in `entries` with full slices.

    If `entries` has no `...`, the full slices are appended.
    """
    indexed_dim_count = 0
    for entry in entries:
        if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8):
            indexed_dim_count += entry.ndim
        elif entry is not None and entry is not ...:
            indexed_dim_count += 1
    ellipsis_index = next((index for index, entry in enumerate(entries) if entry is ...), len(entries))
    return [*entries[:ellipsis_index], *[slice(None)] * (ndim - indexed_dim_count), *entries[ellipsis_index + 1 :]]


def is_full_slice(entry: Any) -> bool:
    return type(entry) is slice and entry == slice(None)


def _apply_interpolate(expression: LogitsExpression, function: Any, **kwargs: Any) -> LogitsExpression | None:
    """Resample x instead of the logits, which is equivalent since each output's coefficients sum to 1."""
    class_count, feature_count = expression.weight.shape
    # With more features than classes, the resampled x would be larger than the logits that it replaces.
    if not (expression.is_affine and expression.is_class_dim(1)) or feature_count > class_count:
        return None
    unit_kwargs = {**kwargs, "size": 1, "scale_factor": None, "recompute_scale_factor": None}
    dtype = function(expression.make_unit_tensor(), **unit_kwargs).dtype  # autocast may upcast
    with disable_autocast(expression.x):
        return expression._replace(x=function(expression.x, **kwargs), dtype=dtype)


def get_split_indices(
    expression: LogitsExpression, function: Any, *args: Any, **kwargs: Any
) -> list[tuple[slice, ...]]:
    """Return the index that selects each output of `function`, which is `chunk` or `split`."""
    outputs = function(expression.make_meta_tensor(), *args, **kwargs)
    dim = (args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))) % expression.x.ndim
    bounds = itertools.accumulate((output.shape[dim] for output in outputs), initial=0)
    return [(*[slice(None)] * dim, slice(start, stop)) for start, stop in itertools.pairwise(bounds)]


def join_expressions(expressions: list[LogitsExpression], function: Any, dim: Any = 0) -> LogitsExpression | None:
    """Return the result of `torch.stack` or `torch.cat`, or None unless `expressions` differ only in their rows."""
    first = expressions[0]
    if type(dim) is not int or not all(_differ_only_in_rows(first, expression) for expression in expressions):
        return None
    if function is torch.stack:
        is_inserted_after_classes = dim % (first.x.ndim + 1) > first.class_dim % first.x.ndim
        class_dim = first.class_dim - is_inserted_after_classes
    elif first.is_class_dim(dim):
        return None
    else:
        class_dim = first.class_dim
    with disable_autocast(first.x):
        return first._replace(x=function([expression.x for expression in expressions], dim), class_dim=class_dim)


def _differ_only_in_rows(first: LogitsExpression, second: LogitsExpression) -> bool:
    if second.exclude is not None or second.soft_targets is not None:
        return False
    names = ("dtype", "device", "class_dim", "scale", "softcap", "is_log_softmax", "is_exponentiated")
    if first.x.ndim != second.x.ndim or any(getattr(first, name) != getattr(second, name) for name in names):
        return False
    return _are_interchangeable(first.weight, second.weight) and _are_interchangeable(first.bias, second.bias)


def _are_interchangeable(first: Tensor | None, second: Tensor | None) -> bool:
    """Return whether two tensors have the same values, and would send their gradients to the same tensor."""
    if first is second or first is None or second is None:
        return first is second
    if first.requires_grad or second.requires_grad:
        nodes = [tensor.grad_fn for tensor in (first, second)]
        sources = [node.next_functions for node in nodes if node is not None and node.name() in _COPY_NODE_NAMES]
        if len(sources) != 2 or sources[0] != sources[1]:
            return False
    return first.dtype == second.dtype and first.device == second.device and torch.equal(first, second)


CAST_NAMES = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"}
# The operations whose result may share its input's memory.
VIEW_RULES: dict[str, Callable[..., LogitsExpression | None]] = {
    **dict.fromkeys(["detach", "data"], _apply_detach),
    **dict.fromkeys(CAST_NAMES, _apply_cast),
    **dict.fromkeys(["view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"], _apply_reshape),
    **dict.fromkeys(["transpose", "swapaxes", "permute", "movedim", "moveaxis", "t", "T", "mT"], _apply_transpose),
    "contiguous": _apply_identity,
    "__getitem__": _apply_index,
}
SHAPE_RULES = {**VIEW_RULES, "clone": _apply_identity, "interpolate": _apply_interpolate}
