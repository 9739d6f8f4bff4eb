"""Builds the arguments of the Triton kernels, and launches them. Nothing here synchronises with the device."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...runtime.records import LossOptions, RowKernelArgs
from .common import GpuKernelArgs

# Up to this `softcap`, the error of `apply_softcap_approx` is under 3e-5, below the precision of 16-bit logits.
MAX_APPROX_SOFTCAP = 128
FP_FUSION_OPTIONS = {"enable_fp_fusion": True}  # Triton warns unless this is explicit, because its default is changing
_NULL_CONTEXT = nullcontext()
_CONSTEXPR_BOOLS = {False: tl.constexpr(value=False), True: tl.constexpr(value=True)}
_CONSTEXPR_ZERO = tl.constexpr(0.0)
_CONSTEXPR_ONE = tl.constexpr(1.0)


class KernelConfig(NamedTuple):
    """A kernel and its compile-time settings."""

    kernel: Any
    constants: dict[str, Any]  # the values of its constexpr parameters
    options: dict[str, Any]  # compiler options, such as `num_warps`


class KernelLauncher:
    """A launcher that caches compiled kernels by name, because Triton takes 20 µs to look one up by its arguments.

    All launches with the same `name` must therefore have the same specialisation: the same arguments must be None, and
    the dtypes, pointer alignments and integer arguments must be equal.
    """

    def __init__(self) -> None:
        self._compiled_kernels: dict[str, Any] = {}

    def __call__(self, name: str, config: KernelConfig, program_count: int, **arguments: Any) -> None:
        arguments.update(config.constants)
        compiled_kernel = self._compiled_kernels.get(name)
        if compiled_kernel is None:
            self._compiled_kernels[name] = compile_and_launch(config, program_count, arguments | FP_FUSION_OPTIONS)
        else:
            compiled_kernel[program_count, 1, 1](*map(arguments.__getitem__, config.kernel.arg_names))


def compile_and_launch(config: KernelConfig, program_count: int, arguments: dict[str, Any]) -> Any:
    """Launch through Triton's JIT, and return the compiled kernel. Return None in Triton's interpreter."""
    return config.kernel[(program_count,)](**arguments, **config.options)


def use_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which the device of `tensor` is the current device, on which Triton launches."""
    if tensor.is_cuda and tensor.get_device() != torch.cuda.current_device():
        return torch.cuda.device(tensor.device)
    return _NULL_CONTEXT


def get_alignment_flags(*tensors: Tensor | None) -> tuple[bool | None, ...]:
    """Return whether each tensor is 16-byte aligned, or None if it is absent. Triton specialises on this flag."""
    return tuple([None if tensor is None else tensor.data_ptr() % 16 == 0 for tensor in tensors])


def get_vector_alignment(size: int) -> int:
    """Return the largest power of two that divides `size`, up to 8, as a 16-byte vector holds 8 float16 values."""
    return math.gcd(size, 8)


def make_kernel_args(
    row_args: RowKernelArgs,
    options: LossOptions,
    logits_dtype: torch.dtype,
    column_count: int,
    *,
    divisor: Tensor | None = None,
    row_indices: Tensor | None = None,
) -> GpuKernelArgs:
    row_weight, softcap = row_args.row_weight, options.softcap
    is_row_weight_tensor = isinstance(row_weight, Tensor)
    has_weight_per_row = isinstance(row_weight, Tensor) and row_weight.ndim > 0
    allows_approx_softcap = logits_dtype.itemsize == 2 and softcap is not None and softcap <= MAX_APPROX_SOFTCAP
    return GpuKernelArgs(
        column_count=column_count,
        column_alignment=tl.constexpr(get_vector_alignment(column_count)),
        class_count=row_args.class_count,
        first_class=row_args.first_class,
        ignore_index=options.ignore_index,
        label_smoothing=options.label_smoothing or _CONSTEXPR_ZERO,
        logit_scale=_CONSTEXPR_ONE if options.logit_scale == 1 else options.logit_scale,
        softcap=softcap or _CONSTEXPR_ZERO,
        z_loss=options.z_loss or _CONSTEXPR_ZERO,
        has_dense_target=_CONSTEXPR_BOOLS[row_args.soft_targets is not None or options.label_smoothing > 0],
        has_logit_scale=_CONSTEXPR_BOOLS[options.logit_scale != 1 or row_args.scales is not None],
        has_softcap=_CONSTEXPR_BOOLS[softcap is not None],
        has_exclusions=_CONSTEXPR_BOOLS[row_args.exclude is not None],
        allows_approx_softcap=_CONSTEXPR_BOOLS[allows_approx_softcap],
        needs_full_state=_CONSTEXPR_BOOLS[row_args.needs_full_state],
        bias_ptr=row_args.bias,
        class_weight_ptr=row_args.class_weight,
        scales_ptr=row_args.scales,
        row_indices_ptr=row_indices,
        labels_ptr=row_args.labels,
        soft_targets_ptr=row_args.soft_targets,
        label_offset_ptr=row_args.label_offset,
        label_logits_ptr=row_args.label_logits,
        host_weight=1.0 if is_row_weight_tensor else row_weight,
        row_weight_ptr=row_weight if has_weight_per_row else None,
        scalar_weight_ptr=row_weight if is_row_weight_tensor and not has_weight_per_row else None,
        divisor_ptr=divisor,
        grad_outputs_ptr=row_args.grad_outputs,
        saved_state_ptr=row_args.saved_state,
        losses_ptr=row_args.losses,
        outputs_ptr=row_args.outputs,
        state_ptr=row_args.state,
        ranks_ptr=row_args.ranks,
        grad_scales_ptr=row_args.grad_scales,
        grad_label_offset_ptr=row_args.grad_label_offset,
    )
