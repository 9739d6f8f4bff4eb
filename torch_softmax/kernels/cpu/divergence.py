"""The divergence kernel: turns a chunk of student and teacher logits into their divergence and its gradient."""

import ctypes
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...formula import ClassProbability, LogitScales, SoftmaxState, StudentTeacherPair
from ...runtime.records import STATE_COLUMNS, DivergenceOperand, get_accumulation_dtype
from ..torch import divergence as torch_divergence
from . import cross_entropy, scratch, threads
from .common import (
    CrossEntropyArgs,
    is_ignored,
    load_state,
    pad_length,
    store_grad_scales,
    store_ignored_row,
    store_row,
)
from .compiler import formula, get_compiled_kernel, jit_helper, jit_inline
from .cross_entropy import (
    MAX_CLASSES,
    MIN_LOGITS_PER_TASK,
    ROWS_PHASE,
    SUM_BLOCK_CLASSES,
    load_logits,
    transform_logits,
)
from .kernel_args import FloatPointer, claim_task, define_fields, get_address, make_args_cast
from .pointers import get_float_array, zero_memory
from .simd import (
    exp,
    full_like,
    get_itemsize,
    get_lane_count,
    get_lane_indices,
    load_vector,
    log,
    reduce_sum,
    store_bounded,
    store_vector,
    where,
)
from .threads import MAIN_PHASE, get_task_count, run_phase


@define_fields
class DivergenceArgs(CrossEntropyArgs):
    """One model's arguments. `RowKernelArgs` and `DivergenceOperand` document the fields that share their names."""

    __slots__ = ()
    mixture_weight: float
    saved_kl: FloatPointer
    kl: FloatPointer
    # Set only in the student's arguments:
    teacher_args: FloatPointer  # the address of the teacher's `DivergenceArgs`
    epsilon: float  # the smallest positive normal number, which keeps the mixture's logarithm finite


cast_to_divergence_args = make_args_cast(DivergenceArgs)


class RowSoftmax(NamedTuple):
    """One model's softmax over one row. `z` and `exps` = exp(z − max_logit) point into the task's scratch."""

    z: Any
    exps: Any
    max_logit: float
    log_sum_exp: float  # log Σ exp(z − max_logit), which is the row's logsumexp minus `max_logit`
    inverse_sum_exp: float
    mixture_weight: float


def compute_divergence_rows(student: DivergenceOperand, teacher: DivergenceOperand, grad_logits: Tensor | None) -> None:
    """Implement `DivergenceKernel`. Above `MAX_CLASSES`, torch's kernel runs."""
    row_count, column_count = student.pre_bias_logits.shape
    if column_count > MAX_CLASSES:
        torch_divergence.compute_divergence_rows(student, teacher, grad_logits)
        return
    dtype = get_accumulation_dtype(student.pre_bias_logits.dtype)
    args = _make_args(student, grad_logits)
    teacher_args = _make_args(teacher, grad_logits=None)
    args.teacher_args = ctypes.addressof(teacher_args)
    args.epsilon = torch.finfo(dtype).tiny
    work = 2 * row_count * (column_count + 32)
    args.task_count = min(get_task_count(work, work_per_task=MIN_LOGITS_PER_TASK), row_count)
    args.task_scratch_bytes = 2 * cross_entropy.get_task_scratch_bytes(column_count, dtype)
    scratch_buffer = scratch.get_buffer(args.task_count * args.task_scratch_bytes)
    args.scratch = scratch_buffer.address
    threads.run_kernel(get_compiled_kernel(divergence_kernel, DivergenceArgs, dtype), args)


def _make_args(operand: DivergenceOperand, grad_logits: Tensor | None) -> DivergenceArgs:
    args = DivergenceArgs(mixture_weight=operand.mixture_weight)
    cross_entropy.fill_args(args, operand.pre_bias_logits, grad_logits, operand.row_args, operand.options)
    args.saved_kl = get_address(operand.row_args.saved_kl)
    args.kl = get_address(operand.row_args.kl)
    return args


def divergence_kernel(args: Any) -> int:
    """Process a contiguous range of rows in each task, one row at a time. `args` are the student's.

    For each model, one pass over a row reads the logits and finds their maximum, and a second sums the exponentials.
    One more pass computes both KLs, unless they were saved, and another computes each model's gradients, if needed.
    The passes share four scratch rows, which stay in cache.
    """
    if args.phase == MAIN_PHASE:
        run_phase(args, ROWS_PHASE, args.kernel_address, is_serial=False)
        return 0
    while True:
        task = claim_task(args)
        if task >= args.task_count:
            return 0
        task_scratch = get_float_array(args.scratch, task * args.task_scratch_bytes)
        for n in range(task * args.row_count // args.task_count, (task + 1) * args.row_count // args.task_count):
            _process_row(args, cast_to_divergence_args(args.teacher_args), n, task_scratch)


@jit_inline
def _process_row(args: Any, teacher_args: Any, n: int, task_scratch: Any) -> None:
    grad_row = get_float_array(args.grad_logits, n * args.grad_byte_stride)
    if is_ignored(args, n):
        store_ignored_row(args, n)
        if not args.saved_kl:
            args.kl[n] = 0.0
            teacher_args.kl[n] = 0.0
        if args.grad_logits:
            zero_memory(grad_row, args.column_count * (2 if args.grad_is_bfloat16 else get_itemsize(grad_row)))
        return

    student = _compute_softmax(args, n, task_scratch)
    teacher = _compute_softmax(teacher_args, n, task_scratch + 2 * pad_length(args.column_count))
    if args.saved_kl:
        kl = StudentTeacherPair(student=np.float64(args.saved_kl[n]), teacher=np.float64(teacher_args.saved_kl[n]))
    else:
        kl = _compute_kl(args.column_count, student, teacher, args.epsilon)
        args.kl[n] = kl.student
        teacher_args.kl[n] = kl.teacher
        args.losses[n] = kl.student + kl.teacher
    if args.grad_logits:
        if teacher_args.grad_scales:
            _compute_gradients(teacher_args, n, teacher, other_softmax=student, kl=kl.teacher, epsilon=args.epsilon)
        _compute_gradients(args, n, student, other_softmax=teacher, kl=kl.student, epsilon=args.epsilon)


@jit_helper
def _compute_softmax(args: Any, n: int, z: Any) -> RowSoftmax:
    """Return one model's softmax over row `n`, which is written to the two scratch rows that start at `z`.

    Also store the row's `SoftmaxState`, unless it is loaded from `args.saved_state`.
    """
    column_count, exps, lane_count = args.column_count, z + pad_length(args.column_count), get_lane_count(z)
    max_logit = transform_logits(args, get_float_array(args.pre_bias_logits, n * args.logits_byte_stride), z)
    if args.saved_state:
        max_logit = load_state(args.saved_state + n * len(STATE_COLUMNS), stride=1).max_logit
    sum_exp = 0.0
    for start in range(0, column_count, SUM_BLOCK_CLASSES):
        lane_sum_exp = full_like(z, 0)
        for k in range(start, min(start + SUM_BLOCK_CLASSES, column_count), lane_count):
            exp_z = exp(load_vector(z, k) - max_logit)
            store_vector(exps, k, exp_z)
            lane_sum_exp = lane_sum_exp + exp_z
        sum_exp += reduce_sum(lane_sum_exp)
    if args.saved_state:
        sum_exp = load_state(args.saved_state + n * len(STATE_COLUMNS), stride=1).sum_exp
    else:
        state = SoftmaxState(
            max_logit=max_logit,
            sum_exp=sum_exp,
            exp_dot=0.0,
            target_sum=0.0,
            target_dot=0.0,
            label_prob_sum=0.0,
            label_dot=0.0,
        )
        store_row(args, n, state, formula.make_ignored_ranks())
    return RowSoftmax(
        z=z,
        exps=exps,
        max_logit=max_logit,
        log_sum_exp=log(sum_exp),
        inverse_sum_exp=1 / sum_exp,
        mixture_weight=args.mixture_weight,
    )


@jit_helper
def _load_probabilities(softmax: RowSoftmax, k: int) -> ClassProbability:
    """Return the probabilities of the vector of classes that starts at `k`."""
    return ClassProbability(
        probability=load_vector(softmax.exps, k) * softmax.inverse_sum_exp,
        log_probability=(load_vector(softmax.z, k) - softmax.max_logit) - softmax.log_sum_exp,
        mixture_weight=softmax.mixture_weight,
    )


@jit_helper
def _compute_kl(column_count: int, student: RowSoftmax, teacher: RowSoftmax, epsilon: float) -> StudentTeacherPair:
    """Return each model's weighted KL divergence from the mixture: Σ `mixture_weight` · softmax over both models."""
    student_kl = teacher_kl = 0.0
    for start in range(0, column_count, SUM_BLOCK_CLASSES):
        lane_student_kl = lane_teacher_kl = full_like(student.z, 0)
        for k in range(start, min(start + SUM_BLOCK_CLASSES, column_count), get_lane_count(student.z)):
            student_probs, teacher_probs = _load_probabilities(student, k), _load_probabilities(teacher, k)
            log_ratios = formula.compute_log_ratios(student_probs, teacher_probs, epsilon)
            lane_student_kl = lane_student_kl + formula.multiply_no_nan(student_probs.probability, log_ratios.student)
            lane_teacher_kl = lane_teacher_kl + formula.multiply_no_nan(teacher_probs.probability, log_ratios.teacher)
        student_kl += reduce_sum(lane_student_kl)
        teacher_kl += reduce_sum(lane_teacher_kl)
    return StudentTeacherPair(
        student=student_kl if teacher.mixture_weight > 0 else 0.0,
        teacher=teacher_kl if student.mixture_weight > 0 else 0.0,
    )


@jit_helper
def _compute_gradients(
    args: Any, n: int, softmax: RowSoftmax, other_softmax: RowSoftmax, kl: float, epsilon: float
) -> None:
    """Write row `n` of `args.grad_logits` and `args.grad_scales`, unless they are null.

    `args`, `softmax` and `kl` belong to one model. The formula is the same for the student and the teacher.
    """
    column_count, grad_is_bfloat16 = args.column_count, args.grad_is_bfloat16
    bias, logits_is_bfloat16 = args.bias, args.logits_is_bfloat16
    scales = LogitScales(logit_scale=args.logit_scale, softcap=args.softcap)
    row_weight = args.row_weights[n] if args.row_weights else args.row_weight
    logits_row = get_float_array(args.pre_bias_logits, n * args.logits_byte_stride)
    grad_row = get_float_array(args.grad_logits, n * args.grad_byte_stride)
    needs_grad_logits, needs_grad_scales = bool(args.grad_logits), bool(args.grad_scales)
    grad_logit_scale = grad_softcap = 0.0
    for start in range(0, column_count, SUM_BLOCK_CLASSES):
        lane_grad_logit_scale = lane_grad_softcap = full_like(logits_row, 0)
        for k in range(start, min(start + SUM_BLOCK_CLASSES, column_count), get_lane_count(logits_row)):
            probs, other_probs = _load_probabilities(softmax, k), _load_probabilities(other_softmax, k)
            z = load_vector(softmax.z, k)
            # `.student` is the ratio for the first argument, even if that is the teacher.
            log_ratio = formula.compute_log_ratios(probs, other_probs, epsilon).student
            grad_z = formula.compute_divergence_grad(probs, other_probs, log_ratio, full_like(logits_row, kl))
            if needs_grad_scales:
                # Each class's terms of the gradients with respect to `logit_scale` and `softcap`.
                grad_terms = formula.compute_grad_scales(
                    grad_z, load_logits(logits_row, logits_is_bfloat16, bias, k, column_count), z, scales
                )
                is_in_bounds = get_lane_indices(logits_row) < column_count - k
                lane_grad_logit_scale = lane_grad_logit_scale + where(is_in_bounds, grad_terms.logit_scale, 0)
                lane_grad_softcap = lane_grad_softcap + where(is_in_bounds, grad_terms.softcap, 0)
            if needs_grad_logits:
                grad_logits = formula.backprop_transform(grad_z, z, row_weight, scales.logit_scale, scales.softcap)
                store_bounded(grad_row, k, column_count, is_bfloat16=grad_is_bfloat16, vector=grad_logits)
        grad_logit_scale += reduce_sum(lane_grad_logit_scale)
        grad_softcap += reduce_sum(lane_grad_softcap)
    if needs_grad_scales:
        store_grad_scales(
            args, n, LogitScales(logit_scale=row_weight * grad_logit_scale, softcap=row_weight * grad_softcap)
        )
