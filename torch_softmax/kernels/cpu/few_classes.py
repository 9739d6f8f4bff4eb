"""The fused kernel for a W that stays in cache: logits, loss and gradients in one pass over x.

This is the kernel that MNIST runs. Its main loop is `_run_task`.

A row has too few classes to fill a SIMD vector, so here a vector holds one class of several rows. Everything about a
block of rows is therefore stored transposed, in arrays of shape (..., BLOCK_ROWS).

m is a row's maximum logit, and q is its target without class weights or smoothing.
"""

from typing import Any

import torch

from ...formula import RowOutputs, RowRanks, SoftmaxState
from ...runtime.records import OUTPUT_COLUMNS, RANK_COLUMNS, STATE_COLUMNS
from .common import (
    MIN_PARALLEL_SUM_BYTES,
    STATUS_INVALID_LABEL,
    FusedLossArgs,
    get_input_row_index,
    is_ignored,
    load_state,
    needs_full_state,
    needs_gradients,
    pad_length,
    reduce_partial_rows,
    scan_labels,
    skip_ignored_row,
    store_row,
)
from .compiler import formula, jit_helper, jit_inline
from .kernel_args import claim_task, define_fields
from .pointers import get_float_array, get_int64_array, get_pointer_array, zero_memory
from .scratch import ScratchLayout
from .simd import (
    exp,
    full_like,
    get_lane_count,
    get_lane_indices,
    load_bounded,
    load_vector,
    lowest_like,
    maximum,
    reduce_sum,
    store_vector,
    where,
)
from .threads import MAIN_PHASE, run_phase
from .tiles import TILE_ROWS, TILE_VECTORS, accumulate_outer_tile, store_dot_tile, store_outer_tile

BLOCK_ROWS = 32
BLOCKS_PHASE, REDUCE_DW_PHASE = 1, 2

# `row_data` is a (fields, BLOCK_ROWS) array of a block's per-row values. The fields start at these indices.
LABEL_START = 0
ROW_WEIGHT_START = LABEL_START + BLOCK_ROWS
LOSS_START = ROW_WEIGHT_START + BLOCK_ROWS
GRAD_OUTPUTS_START = LOSS_START + BLOCK_ROWS
STATE_START = GRAD_OUTPUTS_START + len(OUTPUT_COLUMNS) * BLOCK_ROWS
RANKS_START = STATE_START + len(STATE_COLUMNS) * BLOCK_ROWS
ROW_DATA_LENGTH = RANKS_START + len(RANK_COLUMNS) * BLOCK_ROWS


@define_fields
class FewClassesArgs(FusedLossArgs):
    """The arguments of `few_classes_kernel`. The offsets are into each task's scratch."""

    __slots__ = ()
    dw_offset: int  # (K, padded D): the task's partial dW
    db_offset: int  # (K + 1): the task's partial db, followed by its summed loss
    logits_offset: int  # (3, K, BLOCK_ROWS): three arrays: Wx (overwritten by z, then by ŷ − t), exp(z − m), and q
    row_data_offset: int
    upcast_x_offset: int  # (BLOCK_ROWS, padded D): float32 copies of bfloat16 rows
    batch_indices_offset: int  # (BLOCK_ROWS): the index in the batch of each row of the block
    # Arrays of row pointers:
    x_rows_offset: int  # the block's rows of x, followed by the next block's, which are prefetched
    dx_rows_offset: int
    weight_rows_offset: int
    dw_rows_offset: int

    def lay_out_scratch(self, dtype: torch.dtype) -> int:
        """Set the offsets, and return the total size of the scratch in bytes."""
        itemsize = dtype.itemsize
        layout = ScratchLayout()
        self.dw_offset = layout.reserve_bytes(self.class_count * pad_length(self.feature_count) * itemsize)
        self.db_offset = layout.reserve_bytes((self.class_count + 1) * itemsize)
        self.logits_offset = layout.reserve_bytes(3 * self.class_count * BLOCK_ROWS * itemsize)
        self.row_data_offset = layout.reserve_bytes(ROW_DATA_LENGTH * itemsize)
        self.upcast_x_offset = layout.reserve_bytes(BLOCK_ROWS * pad_length(self.feature_count) * itemsize)
        self.batch_indices_offset = layout.reserve_bytes(8 * BLOCK_ROWS)
        self.x_rows_offset = layout.reserve_bytes(8 * 2 * BLOCK_ROWS)
        self.dx_rows_offset = layout.reserve_bytes(8 * BLOCK_ROWS)
        self.weight_rows_offset = layout.reserve_bytes(8 * self.class_count)
        self.dw_rows_offset = layout.reserve_bytes(8 * self.class_count)
        self.task_scratch_bytes = layout.total_bytes
        return self.task_count * layout.total_bytes


def few_classes_kernel(args: Any) -> int:
    """Process a contiguous range of rows in each task, in blocks of `BLOCK_ROWS`.

    A block of x is read from memory once, for its logits, and is still in cache when ŷ − t multiplies it for dW. Each
    task accumulates a private dW, and a second phase sums them in task order, so the result is deterministic.
    """
    if args.phase == MAIN_PHASE:
        return _run_main_phase(args)
    while True:
        task = claim_task(args)
        if task >= args.task_count:
            return 0
        if args.phase == BLOCKS_PHASE:
            _run_task(args, task)
        else:  # REDUCE_DW_PHASE
            for k in range(
                task * args.class_count // args.task_count, (task + 1) * args.class_count // args.task_count
            ):
                reduce_partial_rows(
                    args,
                    args.dw + k * args.feature_count,
                    get_float_array(args.scratch, args.dw_offset) + k * pad_length(args.feature_count),
                )


@jit_inline
def _run_main_phase(args: Any) -> int:
    are_labels_valid = scan_labels(args)  # also sets `args.divisor` and `args.row_weight`
    if not are_labels_valid:
        return STATUS_INVALID_LABEL
    run_phase(args, BLOCKS_PHASE, args.kernel_address, is_serial=False)
    if args.dw:
        # `db_offset - dw_offset` is the size in bytes of one task's partial dW.
        is_sum_small = args.task_count * (args.db_offset - args.dw_offset) < MIN_PARALLEL_SUM_BYTES
        run_phase(args, REDUCE_DW_PHASE, args.kernel_address, is_serial=is_sum_small)
    for k in range(args.class_count + 1):  # db, and then the loss
        total = 0.0
        for task in range(args.task_count):
            total += get_float_array(args.scratch, task * args.task_scratch_bytes + args.db_offset)[k]
        if k < args.class_count and args.db:
            args.db[k] = total
        elif k == args.class_count and args.loss:
            args.loss[0] = total / args.divisor
    return 0


@jit_inline
def _run_task(args: Any, task: int) -> None:
    task_scratch = get_float_array(args.scratch, task * args.task_scratch_bytes)
    _initialize_scratch(args, task_scratch)
    z = get_float_array(task_scratch, args.logits_offset)
    row_data = get_float_array(task_scratch, args.row_data_offset)
    db = get_float_array(task_scratch, args.db_offset)
    n = task * args.batch_size // args.task_count
    stop = (task + 1) * args.batch_size // args.task_count
    loss = 0.0
    # fmt: off
    while n < stop:
        row_count, n = _gather_block(args, task_scratch, n, stop)
        _compute_logits(args, task_scratch, row_count)                           # z = Wx; `_process_rows` adds b
        for r in range(0, row_count, get_lane_count(z)):
            loss += _process_rows(args, z + r, row_data + r, row_count - r, db)  # ŷ − t, overwriting z;  db = ŷ − t
        _store_row_outputs(args, task_scratch, row_count)
        if args.dw:
            _accumulate_dw(args, task_scratch, row_count)                        # dW = (ŷ − t)xᵀ
        if args.dx:
            _compute_dx(args, task_scratch, row_count)                           # dx = Wᵀ(ŷ − t)
    # fmt: on
    db[args.class_count] = loss


@jit_helper
def _initialize_scratch(args: Any, task_scratch: Any) -> None:
    """Zero the partial db, the logits, `row_data` and, if needed, the partial dW. Set the row pointers of W and dW."""
    start_offset = args.dw_offset if args.dw else args.db_offset
    zero_memory(get_float_array(task_scratch, start_offset), args.upcast_x_offset - start_offset)
    for k in range(args.class_count):
        get_pointer_array(task_scratch, args.weight_rows_offset)[k] = args.weight + k * args.feature_count
        dw_row = get_float_array(task_scratch, args.dw_offset) + k * pad_length(args.feature_count)
        get_pointer_array(task_scratch, args.dw_rows_offset)[k] = dw_row


@jit_helper
def _gather_block(args: Any, task_scratch: Any, n: int, stop: int) -> tuple[int, int]:
    """Fill a block with the next valid rows in `range(n, stop)`. Return the row count and the updated `n`."""
    x_rows = get_pointer_array(task_scratch, args.x_rows_offset)
    row_data = get_float_array(task_scratch, args.row_data_offset)
    dx_rows = get_pointer_array(task_scratch, args.dx_rows_offset)
    batch_indices = get_int64_array(task_scratch, args.batch_indices_offset)
    class_count, feature_count, x, x_byte_stride = args.class_count, args.feature_count, args.x, args.x_byte_stride
    row_count = 0
    while row_count < BLOCK_ROWS and n < stop:
        input_index = get_input_row_index(args, n)
        if is_ignored(args, input_index):
            skip_ignored_row(args, n)
            n += 1
            continue
        x_row = get_float_array(x, input_index * x_byte_stride)
        if args.x_is_bfloat16:
            upcast_row = get_float_array(task_scratch, args.upcast_x_offset) + row_count * pad_length(feature_count)
            for d in range(0, feature_count, get_lane_count(x_row)):
                store_vector(upcast_row, d, load_bounded(x_row, d, feature_count, is_bfloat16=True))
            x_row = upcast_row
        x_rows[row_count] = x_row
        dx_rows[row_count] = args.dx + n * feature_count
        batch_indices[row_count] = n
        row_data[LABEL_START + row_count] = args.labels[input_index] if args.labels else 0
        row_data[ROW_WEIGHT_START + row_count] = args.row_weights[n] if args.row_weights else args.row_weight
        if args.grad_outputs:
            for column in range(len(OUTPUT_COLUMNS)):
                grad_output = args.grad_outputs[n * len(OUTPUT_COLUMNS) + column]
                row_data[GRAD_OUTPUTS_START + column * BLOCK_ROWS + row_count] = grad_output
        if args.soft_targets:
            for k in range(class_count):
                label_prob = args.soft_targets[input_index * class_count + k]
                z = get_float_array(task_scratch, args.logits_offset)
                z[(2 * class_count + k) * BLOCK_ROWS + row_count] = label_prob  # the third array, q
        row_count += 1
        n += 1
    # Fill the rest of `x_rows` with the rows after this block, for prefetching. An entry with no row to prefetch
    # points to the block's first row.
    for r in range(row_count, 2 * BLOCK_ROWS):
        prefetch_n = n + r - row_count
        can_prefetch = prefetch_n < stop and not args.x_is_bfloat16
        x_rows[r] = (
            get_float_array(x, get_input_row_index(args, prefetch_n) * x_byte_stride) if can_prefetch else x_rows[0]
        )
    return row_count, n


@jit_inline
def _compute_logits(args: Any, task_scratch: Any, row_count: int) -> None:
    """Compute the block's Wx. If `args.saved_logits` is set, forward stores Wx there, and backward only loads it."""
    z = get_float_array(task_scratch, args.logits_offset)
    batch_indices, class_count = get_int64_array(task_scratch, args.batch_indices_offset), args.class_count
    if args.saved_logits and needs_gradients(args):
        for r in range(row_count):
            for k in range(class_count):
                z[k * BLOCK_ROWS + r] = args.saved_logits[batch_indices[r] * class_count + k]
        return

    x_rows = get_pointer_array(task_scratch, args.x_rows_offset)
    weight_rows = get_pointer_array(task_scratch, args.weight_rows_offset)
    group_count = -(-class_count // TILE_ROWS)
    prefetch_count = _count_rows_prefetched_by_logits(args, row_count)
    for group in range(group_count):
        class_start, class_stop = group * class_count // group_count, (group + 1) * class_count // group_count
        for r in range(0, row_count, TILE_VECTORS):
            tile_index = (group * row_count + r) // TILE_VECTORS
            prefetch_index = row_count + tile_index if tile_index < prefetch_count else r
            store_dot_tile(
                out=z + (class_start * BLOCK_ROWS + r),
                out_stride=BLOCK_ROWS,
                left_rows=x_rows + r,
                right_rows=weight_rows + class_start,
                right_row_count=class_stop - class_start,
                row_length=args.feature_count,
                prefetch_row=x_rows[prefetch_index],
            )
    if args.saved_logits:
        for r in range(row_count):
            for k in range(class_count):
                args.saved_logits[batch_indices[r] * class_count + k] = z[k * BLOCK_ROWS + r]


@jit_helper
def _count_rows_prefetched_by_logits(args: Any, row_count: int) -> int:
    """Return how many rows of the next block `_compute_logits` prefetches, at one row for each tile.

    If dW is needed, `_accumulate_dw` prefetches the remaining rows, so that reading memory overlaps all the arithmetic.
    """
    tile_count = -(-args.class_count // TILE_ROWS) * row_count // TILE_VECTORS
    return min(tile_count, row_count // 2 if args.dw else row_count)


@jit_helper
def _process_rows(args: Any, z: Any, row_data: Any, row_count: int, db: Any) -> float:
    """Store the outputs of one vector of rows in `row_data`, and return the summed loss of its first `row_count` lanes.

    If gradients are needed, overwrite the logits in `z` with ŷ − t times each row's weight, and add each class's sum
    to `db`.
    """
    state = _compute_state(args, z, load_vector(row_data, LABEL_START))
    outputs = formula.compute_outputs(state, args.z_loss)
    store_vector(row_data, LOSS_START, outputs.loss)
    if args.outputs or args.state:
        for column in range(len(STATE_COLUMNS)):
            store_vector(row_data, STATE_START + column * BLOCK_ROWS, state[column])
        _compute_ranks(z, args.class_count, state.max_logit, row_data)
    is_in_bounds = get_lane_indices(z) < row_count
    if not needs_gradients(args):
        return reduce_sum(where(is_in_bounds, outputs.loss, 0))

    class_count, class_weight, smoothing = args.class_count, args.class_weight, args.label_smoothing
    scale, softcap, z_loss, has_grad_outputs = args.logit_scale, args.softcap, args.z_loss, bool(args.grad_outputs)
    row_weight = load_vector(row_data, ROW_WEIGHT_START)
    inverse_sum_exp = 1.0 / state.sum_exp
    for k in range(class_count):
        logit = load_vector(z, k * BLOCK_ROWS)
        probability = load_vector(z, (class_count + k) * BLOCK_ROWS) * inverse_sum_exp
        label_prob = load_vector(z, (2 * class_count + k) * BLOCK_ROWS)
        t = formula.compute_target(label_prob, class_weight[k] if class_weight else 1.0, smoothing, class_count)
        grad_logit = formula.compute_grad_logit(probability, t, state.target_sum, outputs.logsumexp, z_loss)  # ŷ − t
        if has_grad_outputs:
            grad_outputs = RowOutputs(
                loss=load_vector(row_data, GRAD_OUTPUTS_START + OUTPUT_COLUMNS.loss * BLOCK_ROWS),
                nll=load_vector(row_data, GRAD_OUTPUTS_START + OUTPUT_COLUMNS.nll * BLOCK_ROWS),
                entropy=load_vector(row_data, GRAD_OUTPUTS_START + OUTPUT_COLUMNS.entropy * BLOCK_ROWS),
                logsumexp=load_vector(row_data, GRAD_OUTPUTS_START + OUTPUT_COLUMNS.logsumexp * BLOCK_ROWS),
            )
            row_factor = formula.compute_row_factor(state, outputs.logsumexp, z_loss, grad_outputs)
            grad_logit = formula.backprop_outputs(
                probability, logit - state.max_logit, t, label_prob, row_factor, grad_outputs
            )
        grad_logit = where(is_in_bounds, formula.backprop_transform(grad_logit, logit, row_weight, scale, softcap), 0)
        store_vector(z, k * BLOCK_ROWS, grad_logit)
        db[k] += reduce_sum(grad_logit)
    return reduce_sum(where(is_in_bounds, outputs.loss, 0))


@jit_helper
def _compute_state(args: Any, z: Any, label: Any) -> SoftmaxState:
    """Return the state of one vector of rows. Fill the three arrays at `z` with z (replacing Wx), exp(z − m) and q."""
    class_count, bias, class_weight, smoothing = args.class_count, args.bias, args.class_weight, args.label_smoothing
    scale, softcap = args.logit_scale, args.softcap
    has_soft_targets, computes_full_state = bool(args.soft_targets), needs_full_state(args)
    max_logit = lowest_like(z)
    for k in range(class_count):
        unscaled_logit = load_vector(z, k * BLOCK_ROWS)
        logit = formula.transform_logit(unscaled_logit + bias[k] if bias else unscaled_logit, scale, softcap)
        store_vector(z, k * BLOCK_ROWS, logit)
        max_logit = maximum(logit, max_logit)

    sum_exp = exp_dot = target_sum = target_dot = label_prob_sum = label_dot = full_like(z, 0)
    for k in range(class_count):
        shifted_z = load_vector(z, k * BLOCK_ROWS) - max_logit
        exp_z = exp(shifted_z)
        label_prob = load_vector(z, (2 * class_count + k) * BLOCK_ROWS) if has_soft_targets else where(label == k, 1, 0)
        t = formula.compute_target(label_prob, class_weight[k] if class_weight else 1.0, smoothing, class_count)
        masked_z = shifted_z if has_soft_targets else where(label == k, shifted_z, 0)  # avoids 0·−inf in other classes
        sum_exp = sum_exp + exp_z
        target_sum = target_sum + t
        target_dot = target_dot + t * (shifted_z if smoothing > 0 else masked_z)
        if computes_full_state:  # the loss alone does not use these three sums
            exp_dot = exp_dot + formula.multiply_no_nan(exp_z, shifted_z)
            label_prob_sum = label_prob_sum + label_prob
            label_dot = label_dot + label_prob * masked_z
        store_vector(z, (class_count + k) * BLOCK_ROWS, exp_z)
        store_vector(z, (2 * class_count + k) * BLOCK_ROWS, label_prob)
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
def _compute_ranks(z: Any, class_count: int, max_logit: Any, row_data: Any) -> None:
    """Write the `RowRanks` of one vector of rows to `row_data`. Ties go to the lower class."""
    label = load_vector(row_data, LABEL_START)
    label_logit = prediction = target_rank = full_like(z, 0)
    for k in range(class_count):
        label_logit = where(label == k, load_vector(z, k * BLOCK_ROWS), label_logit)
    for k in range(class_count - 1, -1, -1):
        logit = load_vector(z, k * BLOCK_ROWS)
        prediction = where(logit == max_logit, k, prediction)
        wins_tie = where(logit == label_logit, where(k < label, 1, 0), 0)
        target_rank = target_rank + where(label_logit < logit, 1, wins_tie)
    store_vector(row_data, RANKS_START + RANK_COLUMNS.prediction * BLOCK_ROWS, prediction)
    store_vector(row_data, RANKS_START + RANK_COLUMNS.target_rank * BLOCK_ROWS, target_rank)


@jit_helper
def _store_row_outputs(args: Any, task_scratch: Any, row_count: int) -> None:
    """Scatter the block's statistics and losses from `row_data` to the output arrays that are not null."""
    row_data = get_float_array(task_scratch, args.row_data_offset)
    batch_indices = get_int64_array(task_scratch, args.batch_indices_offset)
    if args.outputs or args.state:
        for r in range(row_count):
            ranks = RowRanks(
                prediction=int(row_data[RANKS_START + RANK_COLUMNS.prediction * BLOCK_ROWS + r]),
                target_rank=int(row_data[RANKS_START + RANK_COLUMNS.target_rank * BLOCK_ROWS + r]),
            )
            store_row(args, batch_indices[r], load_state(row_data + (STATE_START + r), stride=BLOCK_ROWS), ranks)
    if args.losses:
        for r in range(row_count):
            args.losses[batch_indices[r]] = row_data[LOSS_START + r]


@jit_inline
def _accumulate_dw(args: Any, task_scratch: Any, row_count: int) -> None:
    """Compute dW[k, :] += Σ grad_logits[k, r] · x[r, :] over the block's rows r, in the task's partial dW."""
    grad_logits = get_float_array(task_scratch, args.logits_offset)  # `_process_rows` has overwritten z with ŷ − t
    class_count, feature_count = args.class_count, args.feature_count
    group_count = -(-class_count // TILE_ROWS)
    prefetched_count = _count_rows_prefetched_by_logits(args, row_count)
    prefetches_per_group = -(-(row_count - prefetched_count) // group_count)
    for d in range(0, feature_count, TILE_VECTORS * get_lane_count(grad_logits)):
        for group in range(group_count):
            class_start, class_stop = group * class_count // group_count, (group + 1) * class_count // group_count
            accumulate_outer_tile(
                out_rows=get_pointer_array(task_scratch, args.dw_rows_offset) + class_start,
                out_row_count=class_stop - class_start,
                factors=grad_logits + class_start * BLOCK_ROWS,
                factor_stride=BLOCK_ROWS,
                input_rows=get_pointer_array(task_scratch, args.x_rows_offset),
                input_row_count=row_count,
                first_column=d,
                row_length=feature_count,
                prefetch_start=prefetched_count + group * prefetches_per_group,
                prefetch_count=prefetches_per_group,
            )


@jit_inline
def _compute_dx(args: Any, task_scratch: Any, row_count: int) -> None:
    """Compute dx[r, :] = Σ grad_logits[k, r] · W[k, :] over the classes k."""
    # `_process_rows` has overwritten z with ŷ − t.
    grad_logits, feature_count = get_float_array(task_scratch, args.logits_offset), args.feature_count
    group_count = -(-row_count // TILE_ROWS)
    for group in range(group_count):
        row_start, row_stop = group * row_count // group_count, (group + 1) * row_count // group_count
        for d in range(0, feature_count, TILE_VECTORS * get_lane_count(grad_logits)):
            store_outer_tile(
                out_rows=get_pointer_array(task_scratch, args.dx_rows_offset) + row_start,
                out_row_count=row_stop - row_start,
                factors=grad_logits + row_start,
                factor_stride=BLOCK_ROWS,
                input_rows=get_pointer_array(task_scratch, args.weight_rows_offset),
                input_row_count=args.class_count,
                first_column=d,
                row_length=feature_count,
                prefetch_start=0,
                prefetch_count=0,
            )
