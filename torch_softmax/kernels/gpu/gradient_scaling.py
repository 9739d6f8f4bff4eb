"""Multiplies dx, dW and db by `grad_output` in one launch."""

from collections import defaultdict
from collections.abc import Hashable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime import storage
from ...runtime.integers import ceil_div
from ...runtime.records import Gradients, LossInputs
from .common import formula, store_rounded
from .launcher import KernelConfig, KernelLauncher, get_alignment_flags, use_device_of

BLOCK_SIZE = 2048
MAX_PROGRAMS = 2048
# If a gradient needs a cast and has more elements than this, `scale_gradients` returns None, and torch operators scale
# the gradients instead. At that size, the operators' extra launches take a negligible part of the time.
MAX_CAST_ELEMENTS = 2**20


@triton.jit(do_not_specialize=["dx_size", "dw_size", "db_size"])
def scale_gradients_kernel(
    grad_output_ptr: tl.tensor,
    dx_ptr: tl.tensor, dx_out_ptr: tl.tensor, dx_size: tl.int64,
    dw_ptr: tl.tensor, dw_out_ptr: tl.tensor, dw_size: tl.int64,
    db_ptr: tl.tensor, db_out_ptr: tl.tensor, db_size: tl.int64,
    BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Scale each gradient as a flat array, in a grid-stride loop over blocks, so that one grid fits all three sizes."""
    grad_output = tl.load(grad_output_ptr)
    _scale_gradient(dx_ptr, dx_out_ptr, dx_size, grad_output, BLOCK_SIZE)
    _scale_gradient(dw_ptr, dw_out_ptr, dw_size, grad_output, BLOCK_SIZE)
    _scale_gradient(db_ptr, db_out_ptr, db_size, grad_output, BLOCK_SIZE)


@triton.jit
def _scale_gradient(
    gradient_ptr: tl.tensor, out_ptr: tl.tensor, size: tl.tensor, factor: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> None:
    """Multiply by `factor`, in place if `out_ptr` is None. Zeros stay zero even if `factor` is infinite."""
    if gradient_ptr is not None:
        if out_ptr is None:
            size = tl.where(factor == 1, 0, size)  # multiplying by 1 in place changes nothing, so skip the loop
            out_ptr = gradient_ptr
        for block_index in range(tl.program_id(0), tl.cdiv(size, BLOCK_SIZE).to(tl.int32), tl.num_programs(0)):
            start = tl.cast(block_index, tl.int64) * BLOCK_SIZE
            offsets = start + tl.arange(0, BLOCK_SIZE)
            if start + BLOCK_SIZE <= size:  # without a mask, the accesses are vectorised
                store_rounded(out_ptr + offsets, formula.multiply_no_nan(tl.load(gradient_ptr + offsets), factor), None)
            else:
                store_rounded(
                    out_ptr + offsets,
                    formula.multiply_no_nan(tl.load(gradient_ptr + offsets, offsets < size, 0), factor),
                    offsets < size,
                )


_CONFIG = KernelConfig(scale_gradients_kernel, constants={"BLOCK_SIZE": BLOCK_SIZE}, options={"num_warps": 4})
_launchers: dict[Hashable, KernelLauncher] = defaultdict(KernelLauncher)


def scale_gradients(gradients: Gradients, grad_output: Tensor, inputs: LossInputs) -> Gradients | None:
    """Return dx, dW and db times the scalar `grad_output`, in the dtypes of `inputs`.

    A gradient that already has its input's dtype is scaled in place.

    Return None, with nothing scaled, if the kernel cannot read a gradient or a cast exceeds `MAX_CAST_ELEMENTS`.
    """
    if not storage.are_readable(gradients):  # for example, a view with `is_neg()` stores the negated values
        return None
    arguments: dict[str, object] = {}
    device = grad_output.device
    alignment_flags = get_alignment_flags(grad_output, gradients.x, gradients.weight, gradients.bias)
    # Everything that Triton specialises the kernel on. Each distinct value gets its own launcher.
    variant: list[Hashable] = [grad_output.dtype, device, alignment_flags]
    scaled_gradients = {}
    max_size = 1
    for name, gradient, input_tensor in (
        ("dx", gradients.x, inputs.x),
        ("dw", gradients.weight, inputs.weight),
        ("db", gradients.bias, inputs.bias),
    ):
        out = None
        size = 0
        if gradient is not None and input_tensor is not None:
            size = gradient.numel()
            needs_cast = gradient.dtype != input_tensor.dtype
            # A saved-tensor hook may have changed the layout or the device.
            has_supported_layout = gradient.is_contiguous() and gradient.device == device
            if not has_supported_layout or (needs_cast and size > MAX_CAST_ELEMENTS):
                return None
            out = torch.empty_like(gradient, dtype=input_tensor.dtype) if needs_cast else None
            variant += gradient.dtype, input_tensor.dtype
            max_size = max(max_size, size)
        scaled_gradients[name] = gradient if out is None else out
        arguments[f"{name}_ptr"] = gradient
        arguments[f"{name}_out_ptr"] = out
        arguments[f"{name}_size"] = size
    with use_device_of(grad_output):
        program_count = min(ceil_div(max_size, BLOCK_SIZE), MAX_PROGRAMS)
        _launchers[tuple(variant)]("scale", _CONFIG, program_count, grad_output_ptr=grad_output, **arguments)
    return Gradients(x=scaled_gradients["dx"], weight=scaled_gradients["dw"], bias=scaled_gradients["db"])
