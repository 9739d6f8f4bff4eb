"""The fused kernel for an x that stays in cache, with any number of classes.

For a small batch, BLAS would pack W for each matmul, and separate torch operators would cost more than the arithmetic.
"""

from typing import Any

import torch

from .common import (
    MIN_PARALLEL_SUM_BYTES,
    STATUS_INVALID_LABEL,
    needs_gradients,
    pad_length,
    reduce_losses,
    reduce_partial_rows,
    scan_labels,
)
from .compiler import jit_helper, jit_inline
from .full_logits import FullLogitsArgs, compute_db, set_up_logits, set_up_losses
from .kernel_args import claim_task, define_fields
from .pointers import get_float_array, get_pointer_array, zero_memory
from .scratch import ScratchLayout
from .simd import get_itemsize, get_lane_count, load_vector, prefetch, store_vector
from .threads import MAIN_PHASE, run_phase
from .tiles import TILE_ROWS, TILE_VECTORS, accumulate_outer_tile, store_dot_tile, store_outer_tile

MAX_BLOCK_CLASSES = 48  # a block has this many classes or half as many; TILE_ROWS and TILE_VECTORS divide both counts
# If a block of W is larger than this, the block, its dW and the next block evict each other from the cache. A batch of
# 2 to 2·TILE_ROWS rows, which is memory-bound, then uses blocks of half the size.
MAX_CACHED_BLOCK_BYTES = 64 * 1024
PREFETCH_DISTANCE = 512  # elements of W and dW, in `_stream_single_row`
LOGITS_PHASE, ROW_KERNEL_PHASE, GRADIENTS_PHASE, REDUCE_DX_PHASE = 1, 2, 3, 4


@define_fields
class FewRowsArgs(FullLogitsArgs):
    """The arguments of `few_rows_kernel`. Each `*_rows_offset` locates an array of row pointers."""

    __slots__ = ()
    classes_per_block: int
    x_rows_offset: int  # into `scratch`, after the tasks' regions
    # Into each task's scratch:
    dx_offset: int  # (N, padded D): the task's partial dx
    block_dx_offset: int  # (padded D): one block's partial dx, in `_stream_single_row`
    dx_rows_offset: int
    weight_rows_offset: int  # the rows of W for one block, followed by the next block's, which are prefetched
    dw_rows_offset: int

    def lay_out_scratch(self, dtype: torch.dtype) -> int:
        """Set the block size and the offsets, and return the total size of the scratch in bytes."""
        itemsize = dtype.itemsize
        block_bytes = MAX_BLOCK_CLASSES * self.feature_count * itemsize
        uses_half_blocks = 1 < self.batch_size <= 2 * TILE_ROWS and block_bytes > MAX_CACHED_BLOCK_BYTES
        self.classes_per_block = MAX_BLOCK_CLASSES // 2 if uses_half_blocks else MAX_BLOCK_CLASSES
        task_layout = ScratchLayout()
        self.dx_offset = task_layout.reserve_bytes(self.batch_size * pad_length(self.feature_count) * itemsize)
        self.block_dx_offset = task_layout.reserve_bytes(pad_length(self.feature_count) * itemsize)
        self.dx_rows_offset = task_layout.reserve_bytes(8 * self.batch_size)
        self.weight_rows_offset = task_layout.reserve_bytes(8 * 2 * MAX_BLOCK_CLASSES)
        self.dw_rows_offset = task_layout.reserve_bytes(8 * TILE_ROWS)

        layout = self.lay_out_common_scratch(dtype, task_scratch_bytes=task_layout.total_bytes, has_logits=True)
        self.x_rows_offset = layout.reserve_bytes(8 * self.batch_size)
        return layout.total_bytes


def few_rows_kernel(args: Any) -> int:
    """Process a contiguous range of classes in each task, in blocks of `args.classes_per_block`.

    W is read once for the logits and, if dx is needed, once more after the row kernel. dW is written once. Each task
    accumulates a private dx, and the last phase sums them in task order, so the result is deterministic.
    """
    if args.phase == MAIN_PHASE:
        return _run_main_phase(args)
    while True:
        task = claim_task(args)
        if task >= args.task_count:
            return 0
        if args.phase == REDUCE_DX_PHASE:
            for r in range(task * args.row_count // args.task_count, (task + 1) * args.row_count // args.task_count):
                first_partial = get_float_array(args.scratch, args.dx_offset) + r * pad_length(args.feature_count)
                reduce_partial_rows(args, args.dx + args.batch_indices[r] * args.feature_count, first_partial)
        else:
            _run_task(args, task)


@jit_inline
def _run_main_phase(args: Any) -> int:
    are_labels_valid = scan_labels(args)  # also sets `args.divisor` and `args.row_weight`
    if not are_labels_valid:
        return STATUS_INVALID_LABEL
    set_up_losses(args)
    set_up_logits(args)  # sets `args.row_count` and `args.batch_indices` to the rows that are not ignored
    for r in range(args.row_count):
        x_row = get_float_array(args.x, args.batch_indices[r] * args.x_byte_stride)
        get_pointer_array(args.scratch, args.x_rows_offset)[r] = x_row

    # Skip the matmul in a backward pass that has the logits from forward.
    if not (args.saved_logits and needs_gradients(args)):
        run_phase(args, LOGITS_PHASE, args.kernel_address, is_serial=False)
    run_phase(args, ROW_KERNEL_PHASE, args.row_kernel_address, is_serial=False)
    if needs_gradients(args):
        run_phase(args, GRADIENTS_PHASE, args.kernel_address, is_serial=False)
    if args.dx:
        partial_dx_bytes = args.task_count * args.row_count * args.feature_count * get_itemsize(args.dx)
        is_sum_small = partial_dx_bytes < MIN_PARALLEL_SUM_BYTES
        run_phase(args, REDUCE_DX_PHASE, args.kernel_address, is_serial=is_sum_small)
    reduce_losses(args)
    return 0


@jit_inline
def _run_task(args: Any, task: int) -> None:
    """Run one task of `LOGITS_PHASE` or `GRADIENTS_PHASE`."""
    task_scratch = get_float_array(args.scratch, task * args.task_scratch_bytes)
    weight_rows = get_pointer_array(task_scratch, args.weight_rows_offset)
    if args.phase == GRADIENTS_PHASE and args.dx:
        dx = get_float_array(task_scratch, args.dx_offset)
        zero_memory(dx, args.row_count * pad_length(args.feature_count) * get_itemsize(dx))
        for r in range(args.row_count):
            get_pointer_array(task_scratch, args.dx_rows_offset)[r] = dx + r * pad_length(args.feature_count)

    weight, feature_count = args.weight, args.feature_count
    streams_single_row = args.row_count == 1 and feature_count >= get_lane_count(task_scratch)
    tile_count = -(-args.class_count // TILE_VECTORS)  # each tile covers TILE_VECTORS classes
    start = task * tile_count // args.task_count * TILE_VECTORS
    stop = min(args.class_count, (task + 1) * tile_count // args.task_count * TILE_VECTORS)
    # fmt: off
    for block_start in range(start, stop, args.classes_per_block):
        block_size = min(args.classes_per_block, stop - block_start)
        if args.phase == LOGITS_PHASE or not streams_single_row:
            for k in range(2 * args.classes_per_block):
                weight_rows[k] = weight + min(block_start + k, stop - 1) * feature_count
        if args.phase == LOGITS_PHASE:
            _compute_logits(args, weight_rows, block_start, block_size)      # z = Wx; the row kernel adds b
            continue
        if args.db:
            compute_db(args, block_start, block_start + block_size)          # db = ŷ − t
        if streams_single_row:
            _stream_single_row(args, task_scratch, block_start, block_size)  # dW and dx in one pass
            continue
        if args.dw:
            _compute_dw(args, task_scratch, block_start, block_size)         # dW = (ŷ − t)xᵀ
        if args.dx:
            _accumulate_dx(args, task_scratch, block_start, block_size)      # dx = Wᵀ(ŷ − t)
    # fmt: on


@jit_inline
def _compute_logits(args: Any, weight_rows: Any, block_start: int, block_size: int) -> None:
    z, stride, row_count = args.pre_bias_logits + block_start, args.logit_stride, args.row_count
    x_rows = get_pointer_array(args.scratch, args.x_rows_offset)
    for r in range(0, row_count, TILE_ROWS):
        for k in range(0, block_size, TILE_VECTORS):
            store_dot_tile(
                out=z + (r * stride + k),
                out_stride=stride,
                left_rows=weight_rows + k,
                right_rows=x_rows + r,
                right_row_count=min(TILE_ROWS, row_count - r),
                row_length=args.feature_count,
                prefetch_row=weight_rows[args.classes_per_block + k + r // TILE_ROWS % TILE_VECTORS],
            )


@jit_inline
def _compute_dw(args: Any, task_scratch: Any, block_start: int, block_size: int) -> None:
    # The row kernel has overwritten Wx in `args.pre_bias_logits` with ŷ − t.
    grad_logits, feature_count = args.pre_bias_logits + block_start, args.feature_count
    dw_rows = get_pointer_array(task_scratch, args.dw_rows_offset)
    for k in range(0, block_size, TILE_ROWS):
        for i in range(TILE_ROWS):
            dw_rows[i] = args.dw + (block_start + k + i) * feature_count
        for d in range(0, feature_count, TILE_VECTORS * get_lane_count(grad_logits)):
            store_outer_tile(
                out_rows=dw_rows,
                out_row_count=min(TILE_ROWS, block_size - k),
                factors=grad_logits + k,
                factor_stride=args.logit_stride,
                input_rows=get_pointer_array(args.scratch, args.x_rows_offset),
                input_row_count=args.row_count,
                first_column=d,
                row_length=feature_count,
                prefetch_start=0,
                prefetch_count=0,
            )


@jit_inline
def _accumulate_dx(args: Any, task_scratch: Any, block_start: int, block_size: int) -> None:
    # The row kernel has overwritten Wx in `args.pre_bias_logits` with ŷ − t.
    grad_logits, stride = args.pre_bias_logits + block_start, args.logit_stride
    row_count, feature_count = args.row_count, args.feature_count
    for d in range(0, feature_count, TILE_VECTORS * get_lane_count(grad_logits)):
        for r in range(0, row_count, TILE_ROWS):
            accumulate_outer_tile(
                out_rows=get_pointer_array(task_scratch, args.dx_rows_offset) + r,
                out_row_count=min(TILE_ROWS, row_count - r),
                factors=grad_logits + r * stride,
                factor_stride=stride,
                input_rows=get_pointer_array(task_scratch, args.weight_rows_offset),
                input_row_count=block_size,
                first_column=d,
                row_length=feature_count,
                prefetch_start=0,
                prefetch_count=block_size if r == 0 else 0,
            )


@jit_helper
def _stream_single_row(args: Any, task_scratch: Any, block_start: int, block_size: int) -> None:
    """Compute dW and accumulate dx, each only if needed, for a batch with one valid row.

    This is memory-bound, so one sequential pass reads W and writes dW. The partial dx has the layout of
    `accumulate_outer_tile`: a row's last vector overlaps the one before it, and is stored separately.
    """
    x, feature_count = get_pointer_array(args.scratch, args.x_rows_offset)[0], args.feature_count
    needs_dx, needs_dw = bool(args.dx), bool(args.dw)
    lane_count = get_lane_count(x)
    # Each block is summed separately, because one float32 sum over all classes would lose precision.
    block_dx = get_float_array(task_scratch, args.block_dx_offset)
    zero_memory(block_dx, pad_length(feature_count) * get_itemsize(x))
    # The row kernel has overwritten Wx in `args.pre_bias_logits` with ŷ − t.
    grad_logits = args.pre_bias_logits
    weight_row, dw_row = args.weight + block_start * feature_count, args.dw + block_start * feature_count
    for k in range(block_start, block_start + block_size):
        grad_logit = grad_logits[k]
        for d in range(0, feature_count, lane_count):
            column = min(d, feature_count - lane_count)
            if needs_dx:
                prefetch(weight_row + (d + PREFETCH_DISTANCE))
                store_vector(block_dx, d, load_vector(block_dx, d) + grad_logit * load_vector(weight_row, column))
            if needs_dw:
                prefetch(dw_row + (d + PREFETCH_DISTANCE))
                store_vector(dw_row, column, grad_logit * load_vector(x, column))
        weight_row = weight_row + feature_count
        dw_row = dw_row + feature_count
    if needs_dx:
        dx = get_float_array(task_scratch, args.dx_offset)
        for d in range(0, feature_count, lane_count):
            store_vector(dx, d, load_vector(dx, d) + load_vector(block_dx, d))
