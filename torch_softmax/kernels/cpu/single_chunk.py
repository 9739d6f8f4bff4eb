"""The fused kernel for a batch that is one chunk: one iteration of `schedules/row_chunks.py`, without Python."""

import ctypes
from typing import Any, NamedTuple

import torch

from . import gemm
from .common import MIN_PARALLEL_SUM_BYTES, STATUS_INVALID_LABEL, needs_gradients, reduce_losses, scan_labels
from .compiler import get_compiled_kernel, jit_helper, jit_inline
from .full_logits import FullLogitsArgs, compute_db, set_up_logits, set_up_losses
from .gemm import GemmArgs
from .kernel_args import claim_task, define_fields, make_args_cast
from .pointers import copy_memory, get_float_array, zero_memory
from .simd import get_itemsize, get_lane_count
from .threads import MAIN_PHASE, run_nested_kernel, run_phase

ROW_KERNEL_PHASE, DB_PHASE = 1, 2

GEMM_ARGS_BYTES = ctypes.sizeof(GemmArgs)
cast_to_gemm_args = make_args_cast(GemmArgs)


@define_fields
class SingleChunkArgs(FullLogitsArgs):
    """The arguments of `single_chunk_kernel`. The offsets are into `scratch`, after the tasks' regions."""

    __slots__ = ()
    gemm_kernel_address: int
    gemm_args_offset: int  # the `GemmArgs` that `_matmul` fills
    gathered_rows_offset: int  # (N, D), used if some rows are ignored: the valid rows of x, and later those of dx

    def lay_out_scratch(self, dtype: torch.dtype, *, has_weight: bool) -> int:
        """Return the total size of the scratch in bytes. Set the inherited offsets and, if `has_weight`, the others."""
        if not has_weight:
            return self.lay_out_common_scratch(dtype, task_scratch_bytes=0, has_logits=False).total_bytes
        self.gemm_kernel_address = get_compiled_kernel(gemm.gemm_kernel, GemmArgs, dtype).address
        layout = self.lay_out_common_scratch(dtype, task_scratch_bytes=gemm.TASK_SCRATCH_BYTES, has_logits=True)
        self.gemm_args_offset = layout.reserve_bytes(GEMM_ARGS_BYTES)
        self.gathered_rows_offset = layout.reserve_bytes(self.batch_size * self.feature_count * dtype.itemsize)
        return layout.total_bytes


class MatrixView(NamedTuple):
    pointer: Any
    row_count: int
    column_count: int
    row_stride: int
    column_stride: int


def single_chunk_kernel(args: Any) -> int:
    """Run `gemm_kernel` for Wx, then the row kernel, then `gemm_kernel` for dW and dx. Skip any unneeded matmul.

    The matmuls pack (copy) their operands, which is faster than the other fused kernels if there are dozens of both
    rows and classes. This function's own tasks compute only db, each for a range of columns. If `args.weight` is null,
    x holds the logits and only the row kernel runs.
    """
    if args.phase == MAIN_PHASE:
        return _run_main_phase(args)
    lane_count = get_lane_count(args.db)
    vector_count = -(-args.class_count // lane_count)
    while True:
        task = claim_task(args)
        if task >= args.task_count:
            return 0
        start = task * vector_count // args.task_count * lane_count
        stop = (task + 1) * vector_count // args.task_count * lane_count
        compute_db(args, start, min(stop, args.class_count))


@jit_inline
def _run_main_phase(args: Any) -> int:
    are_labels_valid = scan_labels(args)  # also sets `args.divisor` and `args.row_weight`
    if not are_labels_valid:
        return STATUS_INVALID_LABEL
    set_up_losses(args)
    if args.weight:
        _run_linear_chunk(args)
    else:
        _run_logits_chunk(args)
    reduce_losses(args)
    return 0


@jit_inline
def _run_linear_chunk(args: Any) -> None:
    set_up_logits(args)  # sets `args.row_count` and `args.batch_indices` to the rows that are not ignored
    row_count, class_count, feature_count = args.row_count, args.class_count, args.feature_count
    is_gathered = row_count < args.batch_size
    if is_gathered:
        _gather_x(args)
    x = _make_view(args.x, row_count, feature_count, row_stride=args.x_byte_stride // get_itemsize(args.x))
    weight = _make_view(args.weight, class_count, feature_count, row_stride=feature_count)
    z = grad_logits = _make_view(args.pre_bias_logits, row_count, class_count, row_stride=args.logit_stride)
    dw = _make_view(args.dw, class_count, feature_count, row_stride=feature_count)
    # If `is_gathered`, `args.x` now points to a copy in the scratch. dx overwrites that copy, so dx is computed last.
    dx = _make_view(args.x if is_gathered else args.dx, row_count, feature_count, row_stride=feature_count)
    # fmt: off
    # Skip the matmul in a backward pass that has the logits from forward.
    if not (args.saved_logits and needs_gradients(args)):
        _matmul(args, z, x, _transpose(weight))                                  # z = Wx; the row kernel adds b
    run_phase(args, ROW_KERNEL_PHASE, args.row_kernel_address, is_serial=False)  # ŷ − t, overwriting z
    if args.db:
        is_sum_small = row_count * args.logits_byte_stride < MIN_PARALLEL_SUM_BYTES
        run_phase(args, DB_PHASE, args.kernel_address, is_serial=is_sum_small)       # db = ŷ − t
    if args.dw:
        _matmul(args, dw, _transpose(grad_logits), x)                            # dW = (ŷ − t)xᵀ
    if args.dx:
        _matmul(args, dx, grad_logits, weight)                                   # dx = Wᵀ(ŷ − t)
    # fmt: on
    if args.dx and is_gathered:
        for r in range(row_count):
            dx_row = args.dx + args.batch_indices[r] * feature_count
            copy_memory(dx_row, dx.pointer + r * feature_count, feature_count * get_itemsize(args.dx))


@jit_inline
def _run_logits_chunk(args: Any) -> None:
    """Run the row kernel directly on x. No rows are gathered, since the row kernel skips the ignored ones."""
    args.row_count = args.batch_size
    args.pre_bias_logits = args.x
    args.logits_byte_stride = args.x_byte_stride
    args.grad_logits = args.dx
    args.grad_byte_stride = args.class_count * get_itemsize(args.dx)
    run_phase(args, ROW_KERNEL_PHASE, args.row_kernel_address, is_serial=False)


@jit_inline
def _gather_x(args: Any) -> None:
    """Copy the valid rows of x into the scratch, and point `args.x` at the copy."""
    gathered = get_float_array(args.scratch, args.gathered_rows_offset)
    row_bytes = args.feature_count * get_itemsize(gathered)
    for r in range(args.row_count):
        out_row = get_float_array(gathered, r * row_bytes)
        copy_memory(out_row, get_float_array(args.x, args.batch_indices[r] * args.x_byte_stride), row_bytes)
    args.x = gathered
    args.x_byte_stride = row_bytes


@jit_helper
def _make_view(pointer: Any, row_count: int, column_count: int, row_stride: int) -> MatrixView:
    return MatrixView(
        pointer=pointer, row_count=row_count, column_count=column_count, row_stride=row_stride, column_stride=1
    )


@jit_helper
def _transpose(matrix: MatrixView) -> MatrixView:
    return MatrixView(
        pointer=matrix.pointer,
        row_count=matrix.column_count,
        column_count=matrix.row_count,
        row_stride=matrix.column_stride,
        column_stride=matrix.row_stride,
    )


@jit_helper
def _matmul(args: Any, out: MatrixView, a: MatrixView, b: MatrixView) -> None:
    """Compute out = a @ b with `gemm_kernel`, on the threads and in the task scratch of `args`."""
    if a.column_count == 0:
        zero_memory(out.pointer, out.row_count * out.row_stride * get_itemsize(out.pointer))
        return
    buffer = get_float_array(args.scratch, args.gemm_args_offset)
    zero_memory(buffer, GEMM_ARGS_BYTES)
    gemm_args = cast_to_gemm_args(buffer)
    gemm_args.kernel_address = args.gemm_kernel_address
    gemm_args.task_count = args.task_count
    gemm_args.openmp_address = args.openmp_address
    gemm_args.control_block = args.control_block
    gemm_args.scratch = args.scratch
    gemm_args.m = out.row_count
    gemm_args.n = out.column_count
    gemm_args.k = a.column_count
    gemm_args.out = out.pointer
    gemm_args.out_row_stride = out.row_stride
    gemm_args.a = a.pointer
    gemm_args.a_row_stride = a.row_stride
    gemm_args.a_column_stride = a.column_stride
    gemm_args.b = b.pointer
    gemm_args.b_row_stride = b.row_stride
    gemm_args.b_column_stride = b.column_stride
    run_nested_kernel(gemm_args)
