"""The divergence kernel. Each program makes up to three passes over one row of the student's and the teacher's logits.

1. The first pass computes both models' `SoftmaxState`. If β is 0 or 1, the divergence is a single ("one-sided") KL,
   which this pass computes too. The pass is skipped if the states were saved.
2. The second pass computes the KLs, unless they were saved or the first pass has computed them.
3. The last pass computes and stores the gradient, if there is a `grad_logits_ptr`.

The mixture is β times the teacher's distribution plus 1 − β times the student's. A model's KL is its weighted
KL divergence from that mixture, and the loss is the sum of both models' KLs.

As in `long_rows.py`, each thread loads every `THREAD_COUNT`-th vector, so no loop has a barrier. A tile is one vector
for each thread. The columns before `body_end` are processed `UNROLL` tiles at a time without a mask, and the remaining
columns one masked tile at a time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...formula import ClassProbability, LogitScales, SoftmaxState, StudentTeacherPair
from .common import (
    approx_formula,
    exp,
    formula,
    get_finite_min,
    load_labels,
    load_or_zero,
    load_row_weight,
    load_state,
    store_grad_scales,
    store_rounded,
    store_state,
)
from .tiles import (
    LogitTile,
    add_grad_scales,
    compute_tile_grad_scales,
    load_transform,
    make_logit_tile,
    reduce_grad_scales,
)

MIN_NORMAL_FLOAT32 = tl.constexpr(1.1754943508222875e-38)


class GpuModelArgs(NamedTuple):
    """The kernel arguments of the student or the teacher. `DivergenceOperand` and `RowKernelArgs` describe them."""

    args: Any  # `GpuKernelArgs`
    logits_ptr: Any
    row_stride: int  # a multiple of 16
    mixture_weight: Any  # β for the teacher and 1 − β for the student; constexpr, unless `is_mixture`
    is_mixture: Any  # constexpr: 0 < β < 1
    saved_kl_ptr: Any
    kl_ptr: Any


class ModelRow(NamedTuple):
    """One row of the student's or the teacher's logits."""

    model: Any  # `GpuModelArgs`
    row_index: Any
    transform: Any  # `LogitTransform`
    tile_offsets: Any  # (THREAD_COUNT, VECTOR_SIZE): the columns of each thread's first vector
    body_end: Any  # the number of columns, rounded down to a multiple of `UNROLL` tiles


class ThreadAccumulator(NamedTuple):
    """Each thread's running values for one model in the first pass."""

    max_logit: Any
    sum_exp: Any
    difference_dot: Any  # Σ exp(z − m)·(z − the other model's z), for `formula.compute_one_sided_kl`


@triton.jit
def divergence_kernel(
    student: GpuModelArgs, teacher: GpuModelArgs, grad_logits_ptr: tl.tensor,
    THREAD_COUNT: tl.constexpr, VECTOR_SIZE: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the divergence and `grad_logits` of one row in each program, in the passes of the module's docstring.

    `grad_logits` has the strides of the student's logits.
    """
    BODY_STEP: tl.constexpr = UNROLL * THREAD_COUNT * VECTOR_SIZE
    args = student.args
    row_index = tl.program_id(0).to(tl.int64)
    row_mask = row_index >= 0  # always true
    is_valid, label_column = load_labels(args, row_index, row_mask)
    tile_offsets = tl.arange(0, THREAD_COUNT)[:, None] * VECTOR_SIZE + tl.arange(0, VECTOR_SIZE)[None, :]
    body_end = args.column_count // BODY_STEP * BODY_STEP
    student_transform = load_transform(args, row_index, row_mask, label_column)
    teacher_transform = load_transform(teacher.args, row_index, row_mask, label_column)
    row_pair = StudentTeacherPair(
        student=ModelRow(student, row_index, student_transform, tile_offsets, body_end),
        teacher=ModelRow(teacher, row_index, teacher_transform, tile_offsets, body_end),
    )
    if is_valid:
        if args.saved_state_ptr is None:
            states, kl = _reduce_row_pair(row_pair, UNROLL)
            store_state(args, row_index, row_mask, states.student)
            store_state(teacher.args, row_index, row_mask, states.teacher)
        else:
            states = StudentTeacherPair(
                student=load_state(args.saved_state_ptr, row_index, row_mask),
                teacher=load_state(teacher.args.saved_state_ptr, row_index, row_mask),
            )
        if student.saved_kl_ptr is not None:
            kl = StudentTeacherPair(
                student=tl.load(student.saved_kl_ptr + row_index), teacher=tl.load(teacher.saved_kl_ptr + row_index)
            )
        else:
            if student.is_mixture or args.saved_state_ptr is not None:
                kl = _compute_kl(row_pair, states, UNROLL)
            _store_kl(row_pair, kl)
        if grad_logits_ptr is not None:
            _backprop_row(row_pair, states, kl, grad_logits_ptr + row_index * student.row_stride, UNROLL)
    else:
        if student.saved_kl_ptr is None:
            _store_kl(row_pair, StudentTeacherPair(student=0.0, teacher=0.0))
        if grad_logits_ptr is not None:
            for start in range(0, args.column_count, THREAD_COUNT * VECTOR_SIZE):
                ptrs = grad_logits_ptr + row_index * student.row_stride + start + tile_offsets
                tl.store(ptrs, 0, start + tile_offsets < student.row_stride)


@triton.jit
def _store_kl(row_pair: StudentTeacherPair, kl: StudentTeacherPair) -> None:
    """Store each model's KL, and their sum as the row's loss."""
    row_index = row_pair.student.row_index
    tl.store(row_pair.student.model.kl_ptr + row_index, kl.student)
    tl.store(row_pair.teacher.model.kl_ptr + row_index, kl.teacher)
    tl.store(row_pair.student.model.args.losses_ptr + row_index, kl.student + kl.teacher)


@triton.jit
def _load_tile(row: ModelRow, columns: tl.tensor, mask: tl.tensor) -> LogitTile:
    logits = load_or_zero(row.model.logits_ptr + row.row_index * row.model.row_stride + columns, mask)
    return make_logit_tile(row.model.args, row.transform, logits, columns, mask)


@triton.jit
def _reduce_row_pair(row_pair: StudentTeacherPair, UNROLL: tl.constexpr) -> tuple:
    """Run the first pass. Return both models' `SoftmaxState`, and their KLs, which are left at 0 if 0 < β < 1."""
    tile_offsets, body_end = row_pair.student.tile_offsets, row_pair.student.body_end
    column_count = row_pair.student.model.args.column_count
    zero = tl.zeros((tile_offsets.shape[0],), tl.float32)
    student = ThreadAccumulator(max_logit=zero + get_finite_min(zero), sum_exp=zero, difference_dot=zero)
    teacher = student
    for start in range(0, body_end, UNROLL * tile_offsets.numel):
        student, teacher = _accumulate_tiles(
            row_pair, student, teacher, start + tile_offsets, mask=None, TILE_COUNT=UNROLL
        )
    for start in range(body_end, column_count, tile_offsets.numel):
        columns = start + tile_offsets
        student, teacher = _accumulate_tiles(
            row_pair, student, teacher, columns, mask=columns < column_count, TILE_COUNT=1
        )

    student = _rescale_to_max(student, tl.max(student.max_logit, 0))
    teacher = _rescale_to_max(teacher, tl.max(teacher.max_logit, 0))
    states = StudentTeacherPair(student=_merge_threads(student), teacher=_merge_threads(teacher))
    student_kl = tl.zeros((), tl.float32)
    teacher_kl = student_kl
    if not row_pair.student.model.is_mixture:
        if row_pair.teacher.model.mixture_weight > 0:  # β = 1
            student_kl = formula.compute_one_sided_kl(states.student, states.teacher, tl.sum(student.difference_dot, 0))
        else:
            teacher_kl = formula.compute_one_sided_kl(states.teacher, states.student, tl.sum(teacher.difference_dot, 0))
    return states, StudentTeacherPair(student=student_kl, teacher=teacher_kl)


@triton.jit
def _accumulate_tiles(
    row_pair: StudentTeacherPair, student: ThreadAccumulator, teacher: ThreadAccumulator,
    columns: tl.tensor, mask: tl.tensor, TILE_COUNT: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return both accumulators, updated with `TILE_COUNT` tiles. The compiler removes an unused `difference_dot`."""
    student_z = ()
    teacher_z = ()
    student_max, teacher_max = student.max_logit, teacher.max_logit
    for i in tl.static_range(TILE_COUNT):
        tile_columns = columns + i * columns.numel
        student_z = student_z + (_load_tile(row_pair.student, tile_columns, mask).z,)  # type: ignore[assignment]
        teacher_z = teacher_z + (_load_tile(row_pair.teacher, tile_columns, mask).z,)  # type: ignore[assignment]
        student_max = tl.maximum(student_max, tl.max(student_z[i], 1))
        teacher_max = tl.maximum(teacher_max, tl.max(teacher_z[i], 1))
    student = _rescale_to_max(student, student_max)
    teacher = _rescale_to_max(teacher, teacher_max)
    for i in tl.static_range(TILE_COUNT):
        student = _add_tile(student, student_z[i], teacher_z[i])
        teacher = _add_tile(teacher, teacher_z[i], student_z[i])
    return student, teacher


@triton.jit
def _rescale_to_max(accumulator: ThreadAccumulator, max_logit: tl.tensor) -> ThreadAccumulator:
    factor = exp(accumulator.max_logit - max_logit)
    return ThreadAccumulator(
        max_logit=max_logit,
        sum_exp=factor * accumulator.sum_exp,
        difference_dot=formula.multiply_no_nan(factor, accumulator.difference_dot),
    )


@triton.jit
def _add_tile(accumulator: ThreadAccumulator, z: tl.tensor, other_z: tl.tensor) -> ThreadAccumulator:
    exps = exp(z - accumulator.max_logit[:, None])
    difference_dot = tl.sum(formula.multiply_no_nan(exps, z - other_z), 1)
    return ThreadAccumulator(
        max_logit=accumulator.max_logit,
        sum_exp=accumulator.sum_exp + tl.sum(exps, 1),
        difference_dot=accumulator.difference_dot + difference_dot,
    )


@triton.jit
def _merge_threads(accumulator: ThreadAccumulator) -> SoftmaxState:
    """Return the row's state. All threads' values in `accumulator` must be relative to the same `max_logit`."""
    zero = tl.zeros((), tl.float32)
    sum_exp = tl.sum(accumulator.sum_exp, 0)
    return SoftmaxState(
        max_logit=accumulator.max_logit,
        sum_exp=sum_exp,
        exp_dot=zero,
        target_sum=zero,
        target_dot=zero,
        label_prob_sum=zero,
        label_dot=zero,
    )


@triton.jit
def _compute_probabilities(row: ModelRow, state: SoftmaxState, z: tl.tensor) -> ClassProbability:
    if row.model.logits_ptr.dtype.element_ty == tl.float32:
        log_probability = (z - state.max_logit) - tl.log(state.sum_exp)
    else:  # the rounding error of the logsumexp is far smaller than the rounding error of 16-bit logits
        log_probability = z - (state.max_logit + tl.log(state.sum_exp))
    if row.model.is_mixture:
        tl.assume(row.model.mixture_weight > 0)
    return ClassProbability(
        probability=exp(log_probability), log_probability=log_probability, mixture_weight=row.model.mixture_weight
    )


@triton.jit
def _compute_kl(row_pair: StudentTeacherPair, states: StudentTeacherPair, UNROLL: tl.constexpr) -> StudentTeacherPair:
    """Run the second pass, and return each model's KL."""
    tile_offsets, body_end = row_pair.student.tile_offsets, row_pair.student.body_end
    column_count = row_pair.student.model.args.column_count
    zero = tl.zeros((tile_offsets.shape[0],), tl.float32)
    partials = StudentTeacherPair(student=zero, teacher=zero)
    for start in range(0, body_end, UNROLL * tile_offsets.numel):
        for i in tl.static_range(UNROLL):
            partials = _accumulate_kl(
                row_pair, states, partials, start + i * tile_offsets.numel + tile_offsets, mask=None
            )
    for start in range(body_end, column_count, tile_offsets.numel):
        columns = start + tile_offsets
        partials = _accumulate_kl(row_pair, states, partials, columns, mask=columns < column_count)
    return StudentTeacherPair(student=tl.sum(partials.student, 0), teacher=tl.sum(partials.teacher, 0))


@triton.jit
def _accumulate_kl(
    row_pair: StudentTeacherPair, states: StudentTeacherPair, partials: StudentTeacherPair,
    columns: tl.tensor, mask: tl.tensor,
) -> StudentTeacherPair:  # fmt: skip
    """Return `partials`, each thread's partial sums of the KLs, updated with one tile."""
    student = _compute_probabilities(row_pair.student, states.student, _load_tile(row_pair.student, columns, mask).z)
    teacher = _compute_probabilities(row_pair.teacher, states.teacher, _load_tile(row_pair.teacher, columns, mask).z)
    log_ratios = approx_formula.compute_log_ratios(student, teacher, MIN_NORMAL_FLOAT32)
    student_partial, teacher_partial = partials.student, partials.teacher
    if teacher.mixture_weight > 0:
        student_partial += tl.sum(formula.multiply_no_nan(student.probability, log_ratios.student), 1)
    if student.mixture_weight > 0:
        teacher_partial += tl.sum(formula.multiply_no_nan(teacher.probability, log_ratios.teacher), 1)
    return StudentTeacherPair(student=student_partial, teacher=teacher_partial)


@triton.jit
def _backprop_row(
    row_pair: StudentTeacherPair, states: StudentTeacherPair, kl: StudentTeacherPair, grad_logits_ptr: tl.tensor,
    UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """Run the last pass, from the end of the row to its start: the end is the most likely to be in the L2 cache."""
    args, row_index = row_pair.student.model.args, row_pair.student.row_index
    tile_offsets, body_end = row_pair.student.tile_offsets, row_pair.student.body_end
    row_weight = load_row_weight(args, row_index, row_index >= 0, states.student.max_logit)
    zero = tl.zeros((tile_offsets.shape[0],), tl.float32)
    # Each thread's partial sums of `grad_scales`.
    partials = StudentTeacherPair(student=LogitScales(zero, zero), teacher=LogitScales(zero, zero))
    row_values = (states, kl, row_weight)
    for start in range(body_end, args.column_count, tile_offsets.numel):
        columns = start + tile_offsets
        partials = _backprop_tile(
            row_pair, row_values, partials, grad_logits_ptr, columns, mask=columns < args.column_count
        )
    for offset_from_body_end in range(UNROLL * tile_offsets.numel, body_end + 1, UNROLL * tile_offsets.numel):
        for i in tl.static_range(UNROLL):
            columns = body_end - offset_from_body_end + i * tile_offsets.numel + tile_offsets
            partials = _backprop_tile(row_pair, row_values, partials, grad_logits_ptr, columns, mask=None)
    if args.grad_scales_ptr is not None:
        _reduce_and_store_grad_scales(row_pair.student, partials.student, row_weight)
        _reduce_and_store_grad_scales(row_pair.teacher, partials.teacher, row_weight)


@triton.jit
def _reduce_and_store_grad_scales(row: ModelRow, partials: LogitScales, row_weight: tl.tensor) -> None:
    total = reduce_grad_scales(row.model.args, partials)
    grad_scales = LogitScales(logit_scale=row_weight * total.logit_scale, softcap=row_weight * total.softcap)
    store_grad_scales(row.model.args, row.row_index, row.row_index >= 0, grad_scales)


@triton.jit
def _backprop_tile(
    row_pair: StudentTeacherPair, row_values: tl.tuple, partials: StudentTeacherPair,
    grad_logits_ptr: tl.tensor, columns: tl.tensor, mask: tl.tensor,
) -> StudentTeacherPair:  # fmt: skip
    """Compute and store the student's `grad_logits` for one tile. `row_values` is (states, kl, row_weight).

    Return `partials`, each thread's partial sums of both models' `grad_scales`, updated with the tile.
    """
    states, kl, row_weight = row_values
    args, scales = row_pair.student.model.args, row_pair.student.transform.scales
    student_tile = _load_tile(row_pair.student, columns, mask)
    teacher_tile = _load_tile(row_pair.teacher, columns, mask)
    student = _compute_probabilities(row_pair.student, states.student, student_tile.z)
    teacher = _compute_probabilities(row_pair.teacher, states.teacher, teacher_tile.z)
    log_ratios = approx_formula.compute_log_ratios(student, teacher, MIN_NORMAL_FLOAT32)
    student_grad_z = formula.compute_divergence_grad(student, teacher, log_ratios.student, kl.student)
    store_rounded(
        grad_logits_ptr + columns,
        formula.backprop_transform(student_grad_z, student_tile.z, row_weight, scales.logit_scale, scales.softcap),
        mask,
    )
    if args.grad_scales_ptr is not None:
        student_partial = compute_tile_grad_scales(args, student_grad_z, student_tile, scales, mask)
        teacher_grad_z = formula.compute_divergence_grad(teacher, student, log_ratios.teacher, kl.teacher)
        teacher_partial = compute_tile_grad_scales(
            row_pair.teacher.model.args, teacher_grad_z, teacher_tile, row_pair.teacher.transform.scales, mask
        )
        partials = StudentTeacherPair(
            student=add_grad_scales(partials.student, student_partial),
            teacher=add_grad_scales(partials.teacher, teacher_partial),
        )
    return partials
