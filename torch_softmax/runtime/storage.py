"""Checks that a kernel may read a tensor through its data pointer.

A tensor's storage may have been freed, as FSDP does; a flag may mark the tensor as negated or zero without changing its
storage; and the tensor that autograd returns in backward need not be the one that forward saved.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .private_api import (
    count_dispatch_modes,
    is_jit_tracing,
    is_lazy_zero,
    is_tracer_active,
    is_transform_active,
    unwrap_escaped_tensor,
)
from .records import LossInputs

PLAIN_TENSOR_TYPES = frozenset({Tensor, nn.Parameter, type(None)})


class TensorMetadata(NamedTuple):
    """The properties of a tensor for which a schedule was prepared."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def get_metadata(tensor: Tensor | None) -> TensorMetadata | None:
    return None if tensor is None else TensorMetadata(tensor.shape, tensor.dtype, tensor.device)


def are_plain_tensors(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether each is a `Tensor`, a `Parameter` or None. A kernel cannot read any other subclass."""
    return PLAIN_TENSOR_TYPES.issuperset(map(type, tensors))


def are_eager_tensors(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether `tensors` are plain, and no compiler, transform or tracer needs to record their operators."""
    return (
        not torch.compiler.is_compiling()
        and PLAIN_TENSOR_TYPES.issuperset(map(type, tensors))
        and not (is_transform_active() or is_jit_tracing())
        and not (count_dispatch_modes() and is_tracer_active())  # the count is cheaper than `is_tracer_active`
    )


def are_readable(tensors: Iterable[Tensor | None], *, allow_negated: bool = False) -> bool:
    """Return whether each storage holds all its tensor's values, and no tensor is flagged as zero or as negated.

    With `allow_negated`, a tensor that is flagged as negated counts as readable.
    """
    for tensor in tensors:
        if tensor is None:
            continue
        required_bytes = tensor.numel() * tensor.itemsize if tensor.is_contiguous() else _get_span_bytes(tensor)
        offset: Any = tensor.storage_offset()
        if offset and required_bytes:
            required_bytes += offset * tensor.itemsize
        if (
            required_bytes > tensor.untyped_storage().nbytes()
            or is_lazy_zero(tensor)
            or (tensor.is_neg() and not allow_negated)
        ):
            return False
    return True


def _get_span_bytes(tensor: Tensor) -> int:
    """Return the number of bytes from the first element of `tensor` to the end of its last."""
    last_index = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last_index + 1) * tensor.itemsize


def make_readable(tensor: Any, name: str) -> Any:
    """Return `tensor`, or a copy that a kernel can read. Raise if its storage has been freed.

    None, tensor subclasses, and tensors on neither the CPU nor CUDA reach no kernel, and are returned unchanged.
    """
    if tensor is None or type(tensor) not in PLAIN_TENSOR_TYPES or not (tensor.is_cpu or tensor.is_cuda):
        return tensor
    tensor = unwrap_escaped_tensor(tensor)
    if are_readable([tensor]):
        return tensor
    if is_lazy_zero(tensor):
        return tensor + torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if not are_readable([tensor], allow_negated=True):
        raise RuntimeError(
            f"{name} has shape {tuple(tensor.shape)}, but its storage has only {tensor.untyped_storage().nbytes()} "
            "bytes: it has been freed or resized, as FSDP does to parameters outside their module's call"
        )
    return tensor.resolve_neg()


def make_inputs_readable(inputs: LossInputs) -> LossInputs:
    return LossInputs._make(map(make_readable, inputs, LossInputs._fields))


def restore_metadata(tensor: Any, metadata: TensorMetadata | None, name: str) -> Any:
    """Return a saved tensor in the dtype and on the device that it had in forward.

    A saved-tensor hook or an assignment to `.data` may have changed them since.
    """
    if metadata is None or (_has_metadata(tensor, metadata) and are_readable([tensor])):
        return tensor
    if tensor.shape != metadata.shape:
        raise RuntimeError(
            f"{name} had shape {tuple(metadata.shape)} in forward, but has shape {tuple(tensor.shape)} in backward"
        )
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return make_readable(tensor, name).to(metadata.device, metadata.dtype)


def restore_input_metadata(inputs: LossInputs, input_metadata: dict[str, TensorMetadata | None]) -> LossInputs:
    """Apply `restore_metadata` to each input, and make the labels and class weights contiguous, as kernels require."""
    matches = [
        _has_metadata(tensor, metadata)
        for tensor, metadata in zip(inputs, input_metadata.values())
        if metadata and tensor is not None
    ]
    if not (all(matches) and are_readable(inputs)):
        inputs = LossInputs._make(map(restore_metadata, inputs, input_metadata.values(), input_metadata.keys()))
    if inputs.target.ndim == 1 and not inputs.target.is_contiguous():
        inputs = inputs._replace(target=inputs.target.contiguous())
    if inputs.class_weight is not None:
        inputs = inputs._replace(class_weight=inputs.class_weight.contiguous())
    return inputs


def _has_metadata(tensor: Tensor, metadata: TensorMetadata) -> bool:
    return (tensor.shape, tensor.dtype, tensor.device) == metadata and tensor.layout == torch.strided
