"""The row kernel: turns a chunk of logits into losses, statistics and ŷ − t, with one class in each SIMD lane.

m is a row's maximum logit. In the compiled functions, `label` is the label's column index within the logits. It is
out of range if the label belongs to another shard or block of classes.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...formula import LogitScales, RowOutputs, RowRanks, SoftmaxState
from ...runtime.records import OUTPUT_COLUMNS, STATE_COLUMNS, LossOptions, RowKernelArgs, get_accumulation_dtype
from ..torch import cross_entropy as torch_cross_entropy
from . import scratch, threads
from .common import (
    CrossEntropyArgs,
    is_ignored,
    load_state,
    needs_full_state,
    pad_length,
    store_grad_scales,
    store_ignored_row,
    store_row,
)
from .compiler import formula, get_compiled_kernel, jit_helper, jit_inline
from .kernel_args import claim_task, get_address
from .pointers import get_float_array, zero_memory
from .simd import (
    exp,
    full_like,
    get_itemsize,
    get_lane_count,
    get_lane_indices,
    load_bounded,
    load_vector,
    lowest_like,
    maximum,
    reduce_max,
    reduce_sum,
    store_bounded,
    store_vector,
    where,
)
from .threads import MAIN_PHASE, get_task_count, run_phase

MIN_LOGITS_PER_TASK = 8192  # about 10 µs of work, which amortises waking a thread
MAX_CLASSES = 2**24  # the kernel holds class indices in float32, which represents integers exactly up to 2²⁴
SUM_BLOCK_CLASSES = 1024  # classes per partial sum; adding those sums in float64 keeps the error independent of K
RANK_BLOCK_CLASSES = 512  # a multiple of four vectors
ROWS_PHASE = 1
# Pointer fields of `CrossEntropyArgs` that are set from the `RowKernelArgs` field of the same name.
_TENSOR_FIELDS = (
    *("bias", "class_weight", "labels", "soft_targets", "label_offset", "label_logits", "grad_outputs", "saved_state"),
    *("losses", "outputs", "state", "ranks", "grad_scales", "grad_label_offset"),
    *("exclude", "target_classes", "target_logits", "target_ranks"),
)


def compute_cross_entropy_rows(
    pre_bias_logits: Tensor, grad_logits: Tensor | None, row_args: RowKernelArgs, options: LossOptions
) -> None:
    """Implement `CrossEntropyKernel`. Float16 is copied to float32. Above `MAX_CLASSES`, torch's kernel runs."""
    row_count, column_count = pre_bias_logits.shape
    if column_count > MAX_CLASSES:
        torch_cross_entropy.compute_cross_entropy_rows(pre_bias_logits, grad_logits, row_args, options)
        return
    dtype = get_accumulation_dtype(pre_bias_logits.dtype)
    logits_buffer = pre_bias_logits.float() if pre_bias_logits.dtype == torch.float16 else pre_bias_logits
    grad_buffer = logits_buffer if grad_logits is not None and grad_logits.dtype == torch.float16 else grad_logits

    args = CrossEntropyArgs()
    fill_args(args, logits_buffer, grad_buffer, row_args, options)
    args.task_count = min(get_task_count(row_count * (column_count + 32), work_per_task=MIN_LOGITS_PER_TASK), row_count)
    args.task_scratch_bytes = get_task_scratch_bytes(column_count, dtype)
    scratch_buffer = scratch.get_buffer(args.task_count * args.task_scratch_bytes)
    args.scratch = scratch_buffer.address
    threads.run_kernel(get_compiled_kernel(cross_entropy_kernel, CrossEntropyArgs, dtype), args)
    if grad_logits is not None and grad_buffer is not None and grad_buffer is not grad_logits:
        grad_logits.copy_(grad_buffer)


def fill_args(
    args: CrossEntropyArgs,
    pre_bias_logits: Tensor,
    grad_logits: Tensor | None,
    row_args: RowKernelArgs,
    options: LossOptions,
) -> None:
    """Write the options, and the addresses and strides of the tensors, into `args`. No tensor may be float16."""
    args.row_count, args.column_count = pre_bias_logits.shape
    args.class_count = row_args.class_count
    args.first_class = row_args.first_class
    args.set_options(options)
    if row_args.scales is not None:
        args.logit_scale, args.softcap = row_args.scales.tolist()
    args.pre_bias_logits = pre_bias_logits.data_ptr()
    args.logits_byte_stride = pre_bias_logits.stride(0) * pre_bias_logits.itemsize
    args.logits_is_bfloat16 = pre_bias_logits.dtype == torch.bfloat16
    if grad_logits is not None:
        args.grad_logits = grad_logits.data_ptr()
        args.grad_byte_stride = grad_logits.stride(0) * grad_logits.itemsize
        args.grad_is_bfloat16 = grad_logits.dtype == torch.bfloat16
    for name in _TENSOR_FIELDS:
        setattr(args, name, get_address(getattr(row_args, name)))
    if row_args.exclude is not None:
        args.exclude_count = row_args.exclude.shape[1]
    if row_args.target_classes is not None:
        args.target_count = row_args.target_classes.shape[1]
    if isinstance(row_args.row_weight, Tensor) and row_args.row_weight.ndim > 0:
        args.row_weights = row_args.row_weight.data_ptr()
    else:
        args.row_weight = float(row_args.row_weight)


def get_task_scratch_bytes(column_count: int, dtype: torch.dtype) -> int:
    """Return the bytes for one padded row of z plus one padded row of exp(z − m)."""
    return 2 * pad_length(column_count) * dtype.itemsize


def cross_entropy_kernel(args: Any) -> int:
    """Process a contiguous range of rows in each task, one row at a time.

    A row takes three main passes: z and its maximum m; exp(z − m) and the `SoftmaxState`; and the gradient, if needed.
    The first reads the logits, which may be bfloat16. The others use two scratch rows, which stay in cache.
    """
    if args.phase == MAIN_PHASE:
        run_phase(args, ROWS_PHASE, args.kernel_address, is_serial=False)
        return 0
    while True:
        task = claim_task(args)
        if task >= args.task_count:
            return 0
        z = get_float_array(args.scratch, task * args.task_scratch_bytes)
        for r in range(task * args.row_count // args.task_count, (task + 1) * args.row_count // args.task_count):
            _process_row(args, r, z, z + pad_length(args.column_count))


@jit_inline
def _process_row(args: Any, r: int, z: Any, exps: Any) -> None:
    n = args.batch_indices[r] if args.batch_indices else r
    grad_row = get_float_array(args.grad_logits, r * args.grad_byte_stride)
    if is_ignored(args, n):
        store_ignored_row(args, n)
        if args.grad_logits:
            zero_memory(grad_row, args.column_count * (2 if args.grad_is_bfloat16 else get_itemsize(grad_row)))
        return

    label = args.labels[n] - args.first_class if args.labels else -1
    is_label_local = 0 <= label < args.column_count
    logits_row = get_float_array(args.pre_bias_logits, r * args.logits_byte_stride)
    max_logit = transform_logits(args, logits_row, z)
    if args.exclude:
        max_logit = exclude_classes(args, n, z, max_logit)
    label_z_without_offset = z[label if is_label_local else 0]  # restored below for the gradient
    if args.label_offset and is_label_local:
        z[label] += args.label_offset[n]
        max_logit = _find_max_logit(z, args.column_count)
    if args.saved_state:
        state = load_state(args.saved_state + n * len(STATE_COLUMNS), stride=1)
        for k in range(0, args.column_count, get_lane_count(z)):
            store_vector(exps, k, exp(load_vector(z, k) - state.max_logit))
    else:
        state = _compute_state(args, n, label, z, exps, max_logit)
        ranks = _compute_ranks(args, n, label, z, max_logit) if args.ranks else formula.make_ignored_ranks()
        store_row(args, n, state, ranks)
        if args.target_ranks:
            _rank_targets(args, n, z)
    if args.grad_logits:
        # The soft cap's derivative is computed from z without `label_offset`.
        z[label if is_label_local else 0] = label_z_without_offset
        _compute_grad_logits(args, n, label, logits_row=logits_row, z=z, exps=exps, state=state, grad_row=grad_row)


@jit_helper
def load_logits(logits_row: Any, is_bfloat16: bool, bias: Any, k: int, column_count: int) -> Any:
    """Return Wx + b for the vector of columns that starts at `k`."""
    logits = load_bounded(logits_row, k, column_count, is_bfloat16=is_bfloat16)
    return logits + load_bounded(bias, k, column_count, is_bfloat16=False) if bias else logits


@jit_helper
def transform_logits(args: Any, logits_row: Any, z: Any) -> float:
    """Fill `z` from the Wx in `logits_row`, pad it with −inf to a full vector, and return its maximum."""
    # Fields are loaded before a loop, because the compiler cannot prove that the loop's stores do not alias them.
    column_count, bias, is_bfloat16 = args.column_count, args.bias, args.logits_is_bfloat16
    scale, softcap, lane_count = args.logit_scale, args.softcap, get_lane_count(z)
    lane_maxima = lowest_like(z)
    for k in range(0, column_count, lane_count):
        logits = formula.transform_logit(load_logits(logits_row, is_bfloat16, bias, k, column_count), scale, softcap)
        if k + lane_count > column_count:  # pad after the soft cap, which would make −inf finite
            logits = where(get_lane_indices(z) < column_count - k, logits, -math.inf)
        store_vector(z, k, logits)
        lane_maxima = maximum(logits, lane_maxima)
    return np.float64(reduce_max(lane_maxima))


@jit_helper
def exclude_classes(args: Any, n: int, z: Any, max_logit: float) -> float:
    """Set `z` to −inf in the excluded classes of row `n`, and return its new maximum."""
    has_lost_maximum = False
    for index in range(n * args.exclude_count, (n + 1) * args.exclude_count):
        column = args.exclude[index] - args.first_class
        if 0 <= column < args.column_count:
            has_lost_maximum |= not z[column] < max_logit
            z[column] = -math.inf
    return _find_max_logit(z, args.column_count) if has_lost_maximum else max_logit


@jit_helper
def _count_remaining_classes(args: Any, n: int) -> int:
    """Return the number of classes, over all shards, that are not excluded in row `n`, or 1 if there is none."""
    class_count = args.class_count
    for index in range(n * args.exclude_count, (n + 1) * args.exclude_count):
        class_count -= args.exclude[index] < args.class_count
    return max(1, class_count)


@jit_helper
def _find_max_logit(z: Any, column_count: int) -> float:
    lane_maxima = lowest_like(z)
    for k in range(0, column_count, get_lane_count(z)):
        lane_maxima = maximum(load_vector(z, k), lane_maxima)
    return np.float64(reduce_max(lane_maxima))


@jit_helper
def _compute_state(args: Any, n: int, label: int, z: Any, exps: Any, max_logit: float) -> SoftmaxState:
    """Fill `exps` with exp(z − m), and return the row's state. Each `lane_*` vector holds one block's partial sums."""
    column_count, class_weight = args.column_count, args.class_weight
    smoothing, class_count = args.label_smoothing, _count_remaining_classes(args, n)
    soft_targets = args.soft_targets + n * column_count if args.soft_targets else args.soft_targets
    lane_count, lane_indices, zero = get_lane_count(z), get_lane_indices(z), full_like(z, 0)
    is_target_dense = bool(soft_targets) or smoothing > 0  # t is not confined to the label's column
    has_exclusions = bool(args.exclude)
    sum_exp = exp_dot = target_sum = target_dot = label_prob_sum = label_dot = 0.0
    for start in range(0, column_count, SUM_BLOCK_CLASSES):
        stop = min(start + SUM_BLOCK_CLASSES, column_count)
        lane_sum_exp = zero
        for k in range(start, stop, lane_count):
            exp_z = exp(load_vector(z, k) - max_logit)
            store_vector(exps, k, exp_z)
            lane_sum_exp = lane_sum_exp + exp_z
        sum_exp += reduce_sum(lane_sum_exp)
        if not (is_target_dense or needs_full_state(args)):
            continue  # `exp_dot` is unused, and each remaining sum has one term, which is set after the loop
        lane_exp_dot = lane_target_sum = lane_target_dot = lane_label_prob_sum = lane_label_dot = zero
        for k in range(start, stop, lane_count):
            is_in_bounds = lane_indices < column_count - k
            if has_exclusions:  # an excluded class is treated like the padding, which is −inf too
                is_in_bounds = where(load_vector(z, k) == -math.inf, 0, 1) == full_like(z, 1)
            shifted_z = where(is_in_bounds, load_vector(z, k) - max_logit, 0)
            lane_exp_dot = lane_exp_dot + formula.multiply_no_nan(load_vector(exps, k), shifted_z)
            if is_target_dense:
                label_prob = where(is_in_bounds, _load_label_prob(soft_targets, label, k, column_count), 0)
                weight = (
                    load_bounded(class_weight, k, column_count, is_bfloat16=False) if class_weight else full_like(z, 1)
                )
                t = where(is_in_bounds, formula.compute_target(label_prob, weight, smoothing, class_count), 0)
                lane_target_sum = lane_target_sum + t
                lane_target_dot = lane_target_dot + t * shifted_z
                lane_label_prob_sum = lane_label_prob_sum + label_prob
                lane_label_dot = lane_label_dot + label_prob * shifted_z
        exp_dot += reduce_sum(lane_exp_dot)
        target_sum += reduce_sum(lane_target_sum)
        target_dot += reduce_sum(lane_target_dot)
        label_prob_sum += reduce_sum(lane_label_prob_sum)
        label_dot += reduce_sum(lane_label_dot)

    if not soft_targets:
        is_label_local = 0 <= label < column_count
        label_prob_sum = 1.0 if is_label_local else 0.0
        label_dot = z[label] - max_logit if is_label_local else 0.0
        if is_label_local and not is_target_dense:
            target_sum = formula.compute_target(
                label_prob_sum, class_weight[label] if class_weight else 1.0, 0.0, class_count
            )
            target_dot = target_sum * label_dot
    return SoftmaxState(
        max_logit=max_logit,
        sum_exp=sum_exp,
        exp_dot=exp_dot,
        target_sum=target_sum,
        target_dot=target_dot,
        label_prob_sum=label_prob_sum,
        label_dot=label_dot,
    )


@jit_helper
def _load_label_prob(soft_targets: Any, label: int, k: int, column_count: int) -> Any:
    """Return the unsmoothed target for the vector of columns at `k`: `soft_targets`, or one-hot `label` if null."""
    return (
        load_bounded(soft_targets, k, column_count, is_bfloat16=False)
        if soft_targets
        else where(get_lane_indices(soft_targets) == label - k, 1, 0)
    )


@jit_helper
def _compute_ranks(args: Any, n: int, label: int, z: Any, max_logit: float) -> RowRanks:
    """Return the argmax of `z` and the rank of `label`. Ties go to the lower class."""
    column_count, lane_indices = args.column_count, get_lane_indices(z)
    label_logit = _get_class_logit(args, n, label, args.label_logits[n] if args.label_logits else 0.0, z)
    lane_rank = full_like(z, 0)
    negated_argmax = lowest_like(z)  # negated, so that `maximum` selects the lowest index
    for k in range(0, column_count, get_lane_count(z)):
        lane_rank = lane_rank + _flag_higher_ranks(z, k, label, label_logit)
        negated_argmax = maximum(
            where(load_vector(z, k) == max_logit, -k - lane_indices, lowest_like(z)), negated_argmax
        )
    argmax = -reduce_max(negated_argmax)
    return RowRanks(
        prediction=args.first_class + (int(argmax) if argmax < column_count else 0),
        target_rank=int(reduce_sum(lane_rank)),
    )


@jit_helper
def _get_class_logit(args: Any, n: int, column: int, unscaled_logit: float, z: Any) -> Any:
    """Return the z of a label or target in every lane. Unless it is a local class, that comes from its Wx + b."""
    if 0 <= column < args.column_count:
        return full_like(z, z[column])
    logit = formula.transform_logit(full_like(z, unscaled_logit), args.logit_scale, args.softcap)
    return logit + (args.label_offset[n] if args.label_offset else 0.0)


@jit_helper
def _flag_higher_ranks(z: Any, k: int, column: int, logit: Any) -> Any:
    """Return 1 for each class of the vector at `k` that ranks above the class in `column`, whose z is `logit`."""
    logits = load_vector(z, k)
    return where(logit < logits, 1, where(logits == logit, where(get_lane_indices(z) < column - k, 1, 0), 0))


@jit_helper
def _rank_targets(args: Any, n: int, z: Any) -> None:
    """Fill row `n` of `args.target_ranks`. Each block of `z` stays in the L1 cache while it serves all the targets."""
    column_count, lane_count = args.column_count, get_lane_count(z)
    for start in range(0, column_count, RANK_BLOCK_CLASSES):
        stop = start + RANK_BLOCK_CLASSES
        for index in range(n * args.target_count, (n + 1) * args.target_count):
            column = args.target_classes[index] - args.first_class
            logit = _get_class_logit(args, n, column, args.target_logits[index], z)
            if stop > column_count or start <= column < stop:
                lane_rank = full_like(z, 0)
                for k in range(start, min(stop, column_count), lane_count):
                    lane_rank = lane_rank + _flag_higher_ranks(z, k, column, logit)
                rank = int(reduce_sum(lane_rank))
            elif column < start:  # the target wins every tie in this block
                rank = _count_greater(z + start, logit, 1.0)
            else:
                rank = RANK_BLOCK_CLASSES - _count_greater(z + start, logit, -1.0)
            args.target_ranks[index] = rank if start == 0 else args.target_ranks[index] + rank


@jit_helper
def _count_greater(z: Any, threshold: Any, sign: float) -> int:
    """Count the first `RANK_BLOCK_CLASSES` logits whose product with `sign` exceeds that of `threshold`."""
    lane_count, threshold = get_lane_count(z), threshold * sign
    a = b = c = d = full_like(z, 0)  # four sums, so that the latencies of their additions overlap
    for k in range(0, RANK_BLOCK_CLASSES, 4 * lane_count):
        a = a + where(threshold < load_vector(z, k) * sign, 1, 0)
        b = b + where(threshold < load_vector(z, k + lane_count) * sign, 1, 0)
        c = c + where(threshold < load_vector(z, k + 2 * lane_count) * sign, 1, 0)
        d = d + where(threshold < load_vector(z, k + 3 * lane_count) * sign, 1, 0)
    return int(reduce_sum((a + b) + (c + d)))


@jit_helper
def _compute_grad_logits(
    args: Any, n: int, label: int, logits_row: Any, z: Any, exps: Any, state: SoftmaxState, grad_row: Any
) -> None:
    """Fill `grad_row`, and row `n` of `args.grad_scales` and `args.grad_label_offset` unless they are null."""
    column_count, class_weight = args.column_count, args.class_weight
    smoothing, class_count = args.label_smoothing, _count_remaining_classes(args, n)
    scale, softcap, z_loss, grad_is_bfloat16 = args.logit_scale, args.softcap, args.z_loss, args.grad_is_bfloat16
    soft_targets = args.soft_targets + n * column_count if args.soft_targets else args.soft_targets
    row_weight = args.row_weights[n] if args.row_weights else args.row_weight
    logsumexp = formula.compute_outputs(state, z_loss).logsumexp
    inverse_sum_exp = 1 / state.sum_exp
    has_grad_outputs = bool(args.grad_outputs)
    # If `args.grad_outputs` is null, it cannot be read, so load placeholder values from `z`. They are discarded.
    grad_outputs_row = args.grad_outputs + n * len(OUTPUT_COLUMNS) if has_grad_outputs else z
    grad_outputs = RowOutputs(
        loss=grad_outputs_row[OUTPUT_COLUMNS.loss],
        nll=grad_outputs_row[OUTPUT_COLUMNS.nll],
        entropy=grad_outputs_row[OUTPUT_COLUMNS.entropy],
        logsumexp=grad_outputs_row[OUTPUT_COLUMNS.logsumexp],
    )
    row_factor = formula.compute_row_factor(state, logsumexp, z_loss, grad_outputs)  # for `backprop_outputs`
    bias, logits_is_bfloat16, needs_grad_scales = args.bias, args.logits_is_bfloat16, bool(args.grad_scales)
    # Otherwise an excluded class has a gradient of 0 anyway, since its probability and its t are 0.
    must_mask_excluded = bool(args.exclude) and (bool(soft_targets) or smoothing > 0 or softcap > 0)
    grad_logit_scale = grad_softcap = 0.0
    for start in range(0, column_count, SUM_BLOCK_CLASSES):
        lane_grad_logit_scale = lane_grad_softcap = full_like(z, 0)
        for k in range(start, min(start + SUM_BLOCK_CLASSES, column_count), get_lane_count(z)):
            label_prob = _load_label_prob(soft_targets, label, k, column_count)
            weight = load_bounded(class_weight, k, column_count, is_bfloat16=False) if class_weight else full_like(z, 1)
            probability = load_vector(exps, k) * inverse_sum_exp
            t = formula.compute_target(label_prob, weight, smoothing, class_count)
            grad_z = formula.compute_grad_logit(probability, t, state.target_sum, logsumexp, z_loss)  # ŷ − t
            if has_grad_outputs:
                grad_z = formula.backprop_outputs(
                    probability, load_vector(z, k) - state.max_logit, t, label_prob, row_factor, grad_outputs
                )
            z_vector = load_vector(z, k)
            if must_mask_excluded:
                grad_z = where(z_vector == -math.inf, 0, grad_z)
                z_vector = where(z_vector == -math.inf, -softcap, z_vector)  # where the cap's derivative is 0
            if needs_grad_scales:
                unscaled_logits = load_logits(logits_row, logits_is_bfloat16, bias, k, column_count)
                # Each class's terms of the gradients with respect to `logit_scale` and `softcap`.
                grad_terms = formula.compute_grad_scales(
                    grad_z, unscaled_logits, z_vector, LogitScales(logit_scale=scale, softcap=softcap)
                )
                is_in_bounds = get_lane_indices(z) < column_count - k
                lane_grad_logit_scale = lane_grad_logit_scale + where(is_in_bounds, grad_terms.logit_scale, 0)
                lane_grad_softcap = lane_grad_softcap + where(is_in_bounds, grad_terms.softcap, 0)
            grad_logits = formula.backprop_transform(grad_z, z_vector, row_weight, scale, softcap)
            store_bounded(grad_row, k, column_count, is_bfloat16=grad_is_bfloat16, vector=grad_logits)
        if needs_grad_scales:
            grad_logit_scale += reduce_sum(lane_grad_logit_scale)
            grad_softcap += reduce_sum(lane_grad_softcap)

    if needs_grad_scales:
        store_grad_scales(
            args, n, LogitScales(logit_scale=row_weight * grad_logit_scale, softcap=row_weight * grad_softcap)
        )
    if args.grad_label_offset and 0 <= label < column_count:
        label_t = formula.compute_target(1.0, class_weight[label] if class_weight else 1.0, smoothing, class_count)
        label_grad_z = formula.compute_grad_logit(
            exps[label] * inverse_sum_exp, label_t, state.target_sum, logsumexp, z_loss
        )
        args.grad_label_offset[n] = row_weight * label_grad_z
