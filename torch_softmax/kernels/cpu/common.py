"""The argument structures of the loss kernels, and the helper functions that those kernels share."""

from typing import Any

import numpy as np

from ...formula import LogitScales, RowRanks, SoftmaxState
from ...runtime.records import OUTPUT_COLUMNS, RANK_COLUMNS, SCALE_COLUMNS, STATE_COLUMNS, LossOptions
from .compiler import formula, jit_helper
from .kernel_args import CpuKernelArgs, FloatPointer, Int64Pointer, define_fields
from .pointers import get_float_array, zero_memory
from .simd import get_itemsize, get_lane_count, load_vector, store_bounded


@define_fields
class CrossEntropyArgs(CpuKernelArgs):
    """The arguments of the row kernel. `RowKernelArgs` and `LossOptions` document the fields that share their names."""

    __slots__ = ()
    row_count: int  # the number of rows of the logits
    column_count: int  # the number of columns of the logits; less than `class_count` for a shard or a block of classes
    pre_bias_logits: FloatPointer  # Wx, until the row kernel overwrites it if `grad_logits` is the same buffer
    logits_byte_stride: int  # between rows
    logits_is_bfloat16: bool
    grad_logits: FloatPointer
    grad_byte_stride: int
    grad_is_bfloat16: bool
    # Row r of the logits belongs to row batch_indices[r] of the batch, or to row r if null. The row of the batch
    # indexes `labels`, `losses` and the other per-row arrays.
    batch_indices: Int64Pointer
    class_count: int
    first_class: int
    bias: FloatPointer
    class_weight: FloatPointer
    labels: Int64Pointer
    soft_targets: FloatPointer
    label_offset: FloatPointer
    label_logits: FloatPointer
    exclude: Int64Pointer
    exclude_count: int  # the number of columns of `exclude`
    target_classes: Int64Pointer
    target_count: int
    target_logits: FloatPointer
    target_ranks: Int64Pointer
    row_weights: FloatPointer  # one factor for each row's gradient
    row_weight: float  # the factor for every row's gradient, if `row_weights` is null
    grad_outputs: FloatPointer
    saved_state: FloatPointer
    losses: FloatPointer
    outputs: FloatPointer
    state: FloatPointer
    ranks: Int64Pointer
    grad_scales: FloatPointer
    grad_label_offset: FloatPointer
    ignore_index: int
    label_smoothing: float
    logit_scale: float
    softcap: float  # 0 means no cap
    z_loss: float
    scratch: FloatPointer
    task_scratch_bytes: int  # `scratch` starts with one private region of this size for each task

    def set_options(self, options: LossOptions) -> None:
        self.ignore_index = options.ignore_index
        self.label_smoothing = options.label_smoothing
        self.logit_scale = options.logit_scale
        self.softcap = options.softcap or 0.0
        self.z_loss = options.z_loss


@define_fields
class FusedLossArgs(CrossEntropyArgs):
    """The arguments of a fused kernel. They begin with `CrossEntropyArgs`, so the row kernel can run on them too."""

    __slots__ = ()
    batch_size: int  # N, including ignored rows
    feature_count: int
    x: FloatPointer
    x_byte_stride: int
    x_is_bfloat16: bool
    row_indices: Int64Pointer  # row n of the batch is row row_indices[n] of x and of the target; row n if null
    weight: FloatPointer
    saved_logits: FloatPointer  # Wx, or null; a call with null dx, dw and db writes it, and any other call reads it
    dx: FloatPointer
    dw: FloatPointer
    db: FloatPointer
    loss: FloatPointer  # the summed or mean loss; null with `reduction="none"`, which fills `losses`
    grad_loss: FloatPointer  # the gradient with respect to `loss`; 1 if null
    is_mean: bool
    divisor: float  # the denominator of the mean, or 1 unless `is_mean`; `scan_labels` sets it


STATUS_INVALID_LABEL = 1  # returned by a fused kernel that found a label out of range, before it writes anything
MIN_PARALLEL_SUM_BYTES = 2**18  # a sum over fewer bytes runs on one thread, since waking the others costs more


@jit_helper
def pad_length(length: int) -> int:
    """Round `length` up to a multiple of 64, which is a multiple of the tile width of `tiles.py` on any CPU."""
    return -(-length // 64) * 64


@jit_helper
def is_ignored(args: Any, n: int) -> bool:
    return not args.soft_targets and args.labels[n] == args.ignore_index


@jit_helper
def needs_full_state(args: Any) -> bool:
    """Return whether to compute `exp_dot`, `label_prob_sum` and `label_dot`, which the loss alone does not use."""
    return bool(args.outputs) or bool(args.state) or bool(args.grad_outputs)


@jit_helper
def load_state(fields: Any, stride: int) -> SoftmaxState:
    """Return, in float64, the `SoftmaxState` whose fields are `stride` elements apart in `fields`."""
    return SoftmaxState(
        max_logit=np.float64(fields[STATE_COLUMNS.max_logit * stride]),
        sum_exp=np.float64(fields[STATE_COLUMNS.sum_exp * stride]),
        exp_dot=np.float64(fields[STATE_COLUMNS.exp_dot * stride]),
        target_sum=np.float64(fields[STATE_COLUMNS.target_sum * stride]),
        target_dot=np.float64(fields[STATE_COLUMNS.target_dot * stride]),
        label_prob_sum=np.float64(fields[STATE_COLUMNS.label_prob_sum * stride]),
        label_dot=np.float64(fields[STATE_COLUMNS.label_dot * stride]),
    )


@jit_helper
def store_row(args: Any, n: int, state: SoftmaxState, ranks: RowRanks) -> None:
    """Compute row `n`'s outputs from `state`. Write `args.losses`, `outputs`, `state` and `ranks`, unless null."""
    outputs = formula.compute_outputs(state, args.z_loss)
    if args.losses:
        args.losses[n] = outputs.loss
    if args.outputs:
        for column in range(len(OUTPUT_COLUMNS)):
            args.outputs[n * len(OUTPUT_COLUMNS) + column] = outputs[column]
    if args.state:
        for column in range(len(STATE_COLUMNS)):
            args.state[n * len(STATE_COLUMNS) + column] = state[column]
    if args.ranks:
        ranks = formula.rank_nan_last(ranks, state, args.class_count)
        args.ranks[n * len(RANK_COLUMNS) + RANK_COLUMNS.prediction] = ranks.prediction
        args.ranks[n * len(RANK_COLUMNS) + RANK_COLUMNS.target_rank] = ranks.target_rank


@jit_helper
def store_ignored_row(args: Any, n: int) -> None:
    store_row(args, n, formula.make_ignored_state(), formula.make_ignored_ranks())


@jit_helper
def store_grad_scales(args: Any, n: int, grad_scales: LogitScales) -> None:
    row = args.grad_scales + n * len(SCALE_COLUMNS)
    row[SCALE_COLUMNS.logit_scale] = grad_scales.logit_scale
    row[SCALE_COLUMNS.softcap] = grad_scales.softcap


# The functions below take `FusedLossArgs`.


@jit_helper
def needs_gradients(args: Any) -> bool:
    return bool(args.dx) or bool(args.dw) or bool(args.db)


@jit_helper
def get_input_row_index(args: Any, n: int) -> int:
    """Return the index in x and in the target of row `n` of the batch."""
    return args.row_indices[n] if args.row_indices else n


@jit_helper
def scan_labels(args: Any) -> bool:
    """Return whether all labels are in range. If they are, also set `args.divisor` and `args.row_weight`."""
    # The mean's denominator is the total weight of the valid rows. With hard labels and `class_weight`, the weights
    # are added to `class_weight_sum`. Otherwise each is 1, and `unit_weight_count` counts them.
    unit_weight_count = 0
    class_weight_sum = 0.0
    if args.soft_targets:
        unit_weight_count = args.batch_size
    else:
        for n in range(args.batch_size):
            label = args.labels[get_input_row_index(args, n)]
            if formula.is_invalid_label(label, args.class_count, args.ignore_index):
                return False
            if label == args.ignore_index:
                continue
            if args.class_weight:
                class_weight_sum += args.class_weight[label]
            else:
                unit_weight_count += 1  # an integer, which avoids the latency of a chain of floating-point additions
    args.divisor = unit_weight_count + class_weight_sum if args.is_mean else 1.0
    args.row_weight = (args.grad_loss[0] if args.grad_loss else 1.0) / args.divisor
    return True


@jit_helper
def skip_ignored_row(args: Any, n: int) -> None:
    """Write the outputs of the ignored row `n`, and zero its row of `args.dx` unless that is null."""
    store_ignored_row(args, n)
    if args.dx:
        zero_memory(args.dx + n * args.feature_count, args.feature_count * get_itemsize(args.dx))


@jit_helper
def reduce_losses(args: Any) -> None:
    """Write the sum or the mean of `args.losses` to `args.loss`, unless that is null."""
    if args.loss:
        loss_sum = 0.0
        for n in range(args.batch_size):
            loss_sum += args.losses[n]
        args.loss[0] = loss_sum / args.divisor


@jit_helper
def reduce_partial_rows(args: Any, out: Any, first_partial: Any) -> None:
    """Write to `out` the sum, in task order, of one row of partial sums from each task's scratch.

    `first_partial` points to the row of task 0. The rows have the layout that `tiles.accumulate_outer_tile` writes:
    their last vector holds the last `lane_count` features, so it may overlap the previous vector in `out`.
    """
    feature_count, task_count, task_scratch_bytes = args.feature_count, args.task_count, args.task_scratch_bytes
    lane_count = get_lane_count(out)
    for d in range(0, feature_count, lane_count):
        total = load_vector(first_partial, d)
        for task in range(1, task_count):
            total = total + load_vector(get_float_array(first_partial, task * task_scratch_bytes), d)
        store_bounded(out, max(0, min(d, feature_count - lane_count)), feature_count, is_bfloat16=False, vector=total)
