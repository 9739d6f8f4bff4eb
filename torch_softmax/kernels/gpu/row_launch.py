"""Selects, configures and launches the kernels that process rows of logits: short rows, long rows and divergences."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from ...runtime.integers import ceil_div
from ...runtime.records import DivergenceOperand, LossOptions, RowKernelArgs
from ..torch import cross_entropy as torch_cross_entropy
from ..torch import divergence as torch_divergence
from .class_lists import mark_excluded_kernel, target_ranks_kernel
from .common import GpuKernelArgs
from .divergence import GpuModelArgs, divergence_kernel
from .launcher import (
    KernelConfig,
    KernelLauncher,
    get_alignment_flags,
    get_vector_alignment,
    make_kernel_args,
    use_device_of,
)
from .long_rows import long_rows_kernel
from .short_rows import short_rows_kernel

WARP_SIZE = 32
SHORT_ROW_MAX_CLASSES = 8192  # the longest row that is held in registers
LOGITS_PER_THREAD = 32  # in `short_rows_kernel`
MAX_CLASSES = 2**24  # ranks are counted in float32, which represents every integer up to 2**24 exactly
# Maps an upper bound on the class count to the threads per row of `long_rows_kernel` and `divergence_kernel`. With more
# threads per row, fewer rows compete for the L2 cache. With fewer, each amortises its fixed costs over more logits.
THREAD_COUNT_BY_MAX_CLASSES = {8192: WARP_SIZE, 24576: 128, 65536: 256, MAX_CLASSES: 512}
REGISTERS_PER_THREAD = 64  # so that 32 warps fit on a multiprocessor; doubled for a divergence with trainable scales
_MARK_EXCLUDED_CONFIG = KernelConfig(mark_excluded_kernel, {"BLOCK_SIZE": 128}, {"num_warps": 1})
_TARGET_RANKS_CONFIG = KernelConfig(target_ranks_kernel, {"BLOCK_TARGETS": 16, "BLOCK_COLUMNS": 512}, {"num_warps": 8})


def is_supported_class_count(class_count: int) -> bool:
    return 1 < class_count <= MAX_CLASSES  # Triton would specialise an argument of 1 into a constexpr


def compute_cross_entropy_rows(
    logits: Tensor, grad_logits: Tensor | None, row_args: RowKernelArgs, options: LossOptions
) -> None:
    """Launch the short-row or long-row kernel.

    Torch operators handle float64, unsupported class counts, and `exclude` with smoothing or soft targets.
    """
    column_count = logits.shape[1]
    has_dense_target = row_args.soft_targets is not None or options.label_smoothing > 0
    is_supported = is_supported_class_count(column_count) and not (has_dense_target and row_args.exclude is not None)
    if logits.dtype == torch.float64 or not is_supported:
        torch_cross_entropy.compute_cross_entropy_rows(logits, grad_logits, row_args, options)
        return
    aligned_logits = ensure_aligned(logits)
    aligned_grad_logits = None
    if grad_logits is not None:
        aligned_grad_logits = aligned_logits if grad_logits is logits else ensure_aligned(grad_logits)
    with use_device_of(logits):
        args = make_kernel_args(row_args, options, logits.dtype, column_count)
        _launch_class_list_kernels(aligned_logits, row_args, args)
        launch_row_kernel(KernelLauncher(), aligned_logits, aligned_grad_logits, args)
    if grad_logits is not None and aligned_grad_logits is not None and aligned_grad_logits is not grad_logits:
        grad_logits.copy_(aligned_grad_logits)


def _launch_class_list_kernels(logits: Tensor, row_args: RowKernelArgs, args: GpuKernelArgs) -> None:
    """Mark the excluded classes in `logits`, and fill `row_args.target_ranks`, each if `row_args` has that tensor."""
    arguments = dict(logits_ptr=logits, row_stride=logits.stride(0), args=args)
    if row_args.exclude is not None:
        exclude_arguments = dict(exclude_ptr=row_args.exclude, exclude_count=row_args.exclude.shape[1])
        KernelLauncher()("exclude", _MARK_EXCLUDED_CONFIG, len(logits), **arguments, **exclude_arguments)
    if row_args.target_ranks is not None:
        KernelLauncher()(
            "ranks",
            _TARGET_RANKS_CONFIG,
            len(logits),
            classes_ptr=row_args.target_classes,
            target_logits_ptr=row_args.target_logits,
            ranks_ptr=row_args.target_ranks,
            target_count=row_args.target_ranks.shape[1],
            **arguments,
        )


def compute_divergence_rows(student: DivergenceOperand, teacher: DivergenceOperand, grad_logits: Tensor | None) -> None:
    """Launch `divergence_kernel`. Float64 and unsupported class counts use torch operators.

    The rows of both operands' logits must be 16-byte aligned.
    """
    row_count, column_count = student.pre_bias_logits.shape
    if student.pre_bias_logits.dtype == torch.float64 or not is_supported_class_count(column_count):
        torch_divergence.compute_divergence_rows(student, teacher, grad_logits)
        return
    thread_count = _get_thread_count(column_count)
    min_itemsize = min(student.pre_bias_logits.itemsize, teacher.pre_bias_logits.itemsize)
    is_mixture = 0 < teacher.mixture_weight < 1  # `teacher.mixture_weight` is `beta`
    max_registers = REGISTERS_PER_THREAD if student.row_args.grad_scales is None else 2 * REGISTERS_PER_THREAD
    unroll_factor = 1 if is_mixture else 2  # the number of vectors that fit in a thread's registers
    config = KernelConfig(
        divergence_kernel,
        constants={"THREAD_COUNT": thread_count, "VECTOR_SIZE": 16 // min_itemsize, "UNROLL": unroll_factor},
        options={"num_warps": thread_count // WARP_SIZE, "num_stages": 1, "maxnreg": max_registers},
    )
    with use_device_of(student.pre_bias_logits):
        KernelLauncher()(
            "divergence",
            config,
            row_count,
            student=_make_model_args(student, is_mixture=is_mixture),
            teacher=_make_model_args(teacher, is_mixture=is_mixture),
            grad_logits_ptr=grad_logits,
        )


def _make_model_args(operand: DivergenceOperand, *, is_mixture: bool) -> GpuModelArgs:
    logits, row_args = operand.pre_bias_logits, operand.row_args
    return GpuModelArgs(
        args=make_kernel_args(row_args, operand.options, logits.dtype, logits.shape[1]),
        logits_ptr=logits,
        row_stride=logits.stride(0),
        mixture_weight=operand.mixture_weight if is_mixture else tl.constexpr(operand.mixture_weight),
        is_mixture=tl.constexpr(is_mixture),
        saved_kl_ptr=row_args.saved_kl,
        kl_ptr=row_args.kl,
    )


def ensure_aligned(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy if its first row is not 16-byte aligned, as the kernels require."""
    return tensor if all(get_alignment_flags(tensor)) else tensor.clone()


def launch_row_kernel(
    launcher: KernelLauncher, logits: Tensor, grad_logits: Tensor | None, args: GpuKernelArgs
) -> None:
    """Launch `short_rows_kernel` or `long_rows_kernel`, depending on the rows' length, alignment and number of passes.

    `grad_logits` must have the strides of `logits`. Both may be accessed up to the end of their last row's stride.
    """
    row_count, column_count = logits.shape
    row_stride = logits.stride(0) if row_count > 1 else column_count  # the stride of a single row is arbitrary
    vector_size = 16 // logits.itemsize
    is_aligned = row_stride % vector_size == 0
    # `short_rows_kernel` loads each logit once. `long_rows_kernel` loads each logit twice if it computes both the state
    # and the gradient, and otherwise once.
    needs_two_passes = grad_logits is not None and args.saved_state_ptr is None
    max_short_columns = SHORT_ROW_MAX_CLASSES
    if not (is_aligned and needs_two_passes):
        max_short_columns = min(max_short_columns, WARP_SIZE * LOGITS_PER_THREAD)
    arguments = dict(logits_ptr=logits, grad_logits_ptr=grad_logits, row_stride=row_stride, args=args)
    if column_count <= max_short_columns:
        config = _make_short_rows_config(column_count, row_stride)
        launcher("rows", config, ceil_div(row_count, config.constants["BLOCK_ROWS"]), row_count=row_count, **arguments)
        return
    thread_count = _get_thread_count(column_count)
    config = KernelConfig(
        long_rows_kernel,
        constants={
            "IS_ALIGNED": is_aligned or row_count == 1,
            "THREAD_COUNT": thread_count,
            "VECTOR_SIZE": vector_size,
            "UNROLL": _get_unroll_factor(args),
        },
        options={"num_warps": thread_count // WARP_SIZE, "num_stages": 1, "maxnreg": REGISTERS_PER_THREAD},
    )
    launcher("rows", config, row_count, **arguments)


def _get_thread_count(column_count: int) -> int:
    return next(
        thread_count for max_classes, thread_count in THREAD_COUNT_BY_MAX_CLASSES.items() if column_count <= max_classes
    )


def _get_unroll_factor(args: GpuKernelArgs) -> int:
    """Return the number of vectors that a thread of `long_rows_kernel` can hold in its registers at once."""
    if args.soft_targets_ptr is not None or (args.class_weight_ptr is not None and args.has_dense_target.value):
        return 1
    register_consuming_tensors = args.ranks_ptr, args.bias_ptr, args.label_offset_ptr, args.grad_scales_ptr
    return 4 if all(tensor is None for tensor in register_consuming_tensors) else 2


@functools.lru_cache(maxsize=256)
def _make_short_rows_config(column_count: int, row_stride: int) -> KernelConfig:
    """Return the configuration of `short_rows_kernel`.

    Up to 1024 columns, a program is one warp, whose reductions need no barrier. Longer rows get several warps.
    """
    block_columns = max(16, 1 << (column_count - 1).bit_length())
    return KernelConfig(
        short_rows_kernel,
        constants={
            "STRIDE_ALIGNMENT": get_vector_alignment(row_stride),
            "BLOCK_ROWS": max(1, 256 // block_columns),
            "BLOCK_COLUMNS": block_columns,
        },
        options={"num_warps": max(1, block_columns // (WARP_SIZE * LOGITS_PER_THREAD))},
    )
