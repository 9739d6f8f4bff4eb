"""The top-k kernel: updates each row's k largest logits, and its sum of exponentials, with a block of classes."""

import math
from typing import Any

import torch
from torch import Tensor

from ...runtime.private_api import allocate_on_cpu
from ...runtime.records import LossOptions, RowKernelArgs, TopLogits, get_accumulation_dtype
from . import scratch, threads
from .common import CrossEntropyArgs
from .compiler import get_compiled_kernel, jit_inline
from .cross_entropy import (
    MIN_LOGITS_PER_TASK,
    ROWS_PHASE,
    SUM_BLOCK_CLASSES,
    exclude_classes,
    fill_args,
    get_task_scratch_bytes,
    transform_logits,
)
from .kernel_args import FloatPointer, Int64Pointer, claim_task, define_fields
from .pointers import get_float_array
from .simd import exp, full_like, get_lane_count, load_vector, lowest_like, maximum, reduce_max, reduce_sum
from .threads import MAIN_PHASE, get_task_count, run_phase

# A larger k falls back to torch, because the insertion sort takes up to k steps per logit (for an ascending row).
MAX_K = 128
SCAN_BLOCK_CLASSES = 32  # a multiple of every vector's lane count


@define_fields
class TopkArgs(CrossEntropyArgs):
    """The arguments of `topk_kernel`. The last three pointers are the fields of `TopLogits`."""

    __slots__ = ()
    k: int
    is_first_block: bool  # whether the results are uninitialised
    has_nan: bool  # set if a row's probabilities are NaN
    values: FloatPointer
    indices: Int64Pointer
    sum_exp: FloatPointer


def update_top_logits(
    top: TopLogits | None, pre_bias_logits: Tensor, k: int, row_args: RowKernelArgs, options: LossOptions
) -> TopLogits | None:
    """Implement `TopkKernel`. Ties go to the lower class. A row whose softmax is NaN is not supported."""
    row_count, column_count = pre_bias_logits.shape
    if k > MAX_K or (top is None and k > column_count) or pre_bias_logits.dtype == torch.float16:
        return None
    if pre_bias_logits.stride(1) != 1:
        return None
    dtype = get_accumulation_dtype(pre_bias_logits.dtype)
    args = TopkArgs(k=k, is_first_block=top is None)
    if top is None:
        top = TopLogits(
            values=allocate_on_cpu((row_count, k), (k, 1), dtype),
            indices=allocate_on_cpu((row_count, k), (k, 1), torch.int64),
            sum_exp=allocate_on_cpu((row_count,), (1,), dtype),
        )
    fill_args(args, pre_bias_logits, None, row_args, options)
    args.values, args.indices, args.sum_exp = top.values.data_ptr(), top.indices.data_ptr(), top.sum_exp.data_ptr()
    args.task_count = get_task_count(row_count * (column_count + 32 * k), work_per_task=2 * MIN_LOGITS_PER_TASK)
    args.task_scratch_bytes = get_task_scratch_bytes(column_count, dtype)
    scratch_buffer = scratch.get_buffer(args.task_count * args.task_scratch_bytes)
    args.scratch = scratch_buffer.address
    threads.run_kernel(get_compiled_kernel(topk_kernel, TopkArgs, dtype), args)
    return None if args.has_nan else top


def topk_kernel(args: Any) -> int:
    """Process a contiguous range of rows in each task. Each row is read from memory once, into a scratch row z."""
    if args.phase == MAIN_PHASE:
        run_phase(args, ROWS_PHASE, args.kernel_address, is_serial=False)
        return 0
    while True:
        task = claim_task(args)
        if task >= args.task_count:
            return 0
        z = get_float_array(args.scratch, task * args.task_scratch_bytes)
        for n in range(task * args.row_count // args.task_count, (task + 1) * args.row_count // args.task_count):
            _update_row(args, n, z)


@jit_inline
def _update_row(args: Any, n: int, z: Any) -> None:
    block_max = transform_logits(args, get_float_array(args.pre_bias_logits, n * args.logits_byte_stride), z)
    if args.exclude:
        block_max = exclude_classes(args, n, z, block_max)
    values = args.values + n * args.k
    previous_max = -math.inf if args.is_first_block else values[0]
    if args.is_first_block or block_max > values[args.k - 1]:
        _insert_top_logits(args, z, values, args.indices + n * args.k)
    max_logit = max(block_max, previous_max)  # `block_max` is finite even if the block holds only −inf
    sum_exp = _sum_exps(z, args.column_count, max_logit)
    if not args.is_first_block:
        sum_exp += args.sum_exp[n] * math.exp(previous_max - max_logit)
    args.sum_exp[n] = sum_exp
    if math.isnan(sum_exp):  # a logit is NaN or +inf
        args.has_nan = True


@jit_inline
def _insert_top_logits(args: Any, z: Any, values: Any, indices: Any) -> None:
    """Insertion-sort the largest logits into `values`, skipping full blocks with no logit above `values[k - 1]`."""
    k, column_count, first_class = args.k, args.column_count, args.first_class
    unfilled_count = k if args.is_first_block else 0  # so many leading columns are inserted unconditionally
    for start in range(0, column_count, SCAN_BLOCK_CLASSES):
        if unfilled_count <= start <= column_count - SCAN_BLOCK_CLASSES:
            lane_maxima = lowest_like(z)
            for column in range(start, start + SCAN_BLOCK_CLASSES, get_lane_count(z)):
                lane_maxima = maximum(load_vector(z, column), lane_maxima)
            if reduce_max(lane_maxima) <= values[k - 1]:
                continue
        for column in range(start, min(start + SCAN_BLOCK_CLASSES, column_count)):
            logit = z[column]
            if column >= unfilled_count and logit <= values[k - 1]:
                continue
            rank = column if column < unfilled_count else k - 1
            while rank > 0 and values[rank - 1] < logit:
                values[rank] = values[rank - 1]
                indices[rank] = indices[rank - 1]
                rank -= 1
            values[rank] = logit
            indices[rank] = first_class + column


@jit_inline
def _sum_exps(z: Any, column_count: int, max_logit: float) -> float:
    """Return Σ exp(z − `max_logit`). `z` is padded with −inf to a full vector."""
    sum_exp = 0.0
    for start in range(0, column_count, SUM_BLOCK_CLASSES):
        lane_sum_exp = full_like(z, 0)
        for column in range(start, min(start + SUM_BLOCK_CLASSES, column_count), get_lane_count(z)):
            lane_sum_exp = lane_sum_exp + exp(load_vector(z, column) - max_logit)
        sum_exp += reduce_sum(lane_sum_exp)
    return sum_exp
