"""The divergence kernel in torch operators, for any device. `differentiable.py` shares its steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import formula
from ...formula import ClassProbability, SoftmaxState, StudentTeacherPair
from ...runtime import row_outputs
from ...runtime.records import CrossEntropyKernel, DivergenceOperand
from . import cross_entropy


class ModelComparison(NamedTuple):
    """The student's and the teacher's values at each class of a block of rows."""

    probabilities: StudentTeacherPair  # of `ClassProbability`
    log_ratios: StudentTeacherPair  # from `formula.compute_log_ratios`


def compute_divergence_rows(student: DivergenceOperand, teacher: DivergenceOperand, grad_logits: Tensor | None) -> None:
    """Run the `DivergenceKernel` of this backend."""
    student = ensure_saved_state(cross_entropy.compute_cross_entropy_rows, student)
    teacher = ensure_saved_state(cross_entropy.compute_cross_entropy_rows, teacher)
    blocks = zip(
        cross_entropy.iter_row_blocks(student.pre_bias_logits, student.row_args, student.options),
        cross_entropy.iter_row_blocks(teacher.pre_bias_logits, teacher.row_args, teacher.options),
    )
    for (row_range, student_args, student_stages), (_, teacher_args, teacher_stages) in blocks:
        assert student_args.saved_state is not None and teacher_args.saved_state is not None
        student_state = SoftmaxState._make(student_args.saved_state.unbind(1))
        teacher_state = SoftmaxState._make(teacher_args.saved_state.unbind(1))
        comparison = compare_models(
            compute_probabilities(student_stages.z, student_state, student.mixture_weight),
            compute_probabilities(teacher_stages.z, teacher_state, teacher.mixture_weight),
        )
        if student_args.saved_kl is None:
            assert student_args.kl is not None and teacher_args.kl is not None and student_args.losses is not None
            kl = compute_kl(comparison, row_outputs.get_valid_row_mask(student_args, student.options))
            student_args.kl.copy_(kl.student)
            teacher_args.kl.copy_(kl.teacher)
            torch.add(kl.student, kl.teacher, out=student_args.losses)
        else:
            kl = StudentTeacherPair(student=student_args.saved_kl, teacher=teacher_args.saved_kl)
        if grad_logits is None:
            continue
        student_grad_z = compute_student_grad_z(comparison, kl)
        if student_args.grad_scales is not None and teacher_args.grad_scales is not None:
            student_args.grad_scales.copy_(
                cross_entropy.compute_grad_scales(student_grad_z, student_stages, student_args, student.options)
            )
            teacher_grad_z = compute_teacher_grad_z(comparison, kl)
            teacher_args.grad_scales.copy_(
                cross_entropy.compute_grad_scales(teacher_grad_z, teacher_stages, teacher_args, teacher.options)
            )
        grad_logits[row_range] = cross_entropy.compute_grad_logits(
            student_grad_z, student_stages, student_args, student.options
        )


def ensure_saved_state(kernel: CrossEntropyKernel, operand: DivergenceOperand) -> DivergenceOperand:
    """Return `operand` with a `saved_state`, which `kernel` computes if `operand` has none."""
    row_args = operand.row_args
    if row_args.saved_state is not None:
        return operand
    kernel(operand.pre_bias_logits, None, row_args._replace(losses=None, grad_scales=None), operand.options)
    return operand._replace(row_args=row_args._replace(saved_state=row_args.state, state=None))


# The steps below modify nothing in place, and are differentiable.


def compute_probabilities(z: Tensor, state: SoftmaxState, mixture_weight: float) -> ClassProbability:
    log_probability = (z - state.max_logit[:, None]) - state.sum_exp.log()[:, None]
    return ClassProbability(
        probability=log_probability.exp(), log_probability=log_probability, mixture_weight=mixture_weight
    )


def compare_models(student: ClassProbability, teacher: ClassProbability) -> ModelComparison:
    log_ratios = formula.compute_log_ratios(student, teacher, torch.finfo(student.probability.dtype).tiny)
    return ModelComparison(probabilities=StudentTeacherPair(student, teacher), log_ratios=log_ratios)


def compute_kl(comparison: ModelComparison, is_valid: Tensor | None) -> StudentTeacherPair:
    """Return each model's weighted KL divergence from the mixture of both, in each row. Their sum is the loss."""
    student, teacher = comparison.probabilities
    assert is_valid is not None

    def compute_model_kl(model: ClassProbability, other_model: ClassProbability, log_ratio: Tensor) -> Tensor:
        if other_model.mixture_weight == 0:  # the mixture equals `model`
            return model.probability.new_zeros(len(is_valid))
        return torch.where(is_valid, formula.multiply_no_nan(model.probability, log_ratio).sum(1), 0)

    return StudentTeacherPair(
        student=compute_model_kl(student, teacher, comparison.log_ratios.student),
        teacher=compute_model_kl(teacher, student, comparison.log_ratios.teacher),
    )


def compute_student_grad_z(comparison: ModelComparison, kl: StudentTeacherPair) -> Tensor:
    student, teacher = comparison.probabilities
    return formula.compute_divergence_grad(student, teacher, comparison.log_ratios.student, kl.student[:, None])


def compute_teacher_grad_z(comparison: ModelComparison, kl: StudentTeacherPair) -> Tensor:
    """Return the gradient with respect to the teacher's z. Only the shared temperature's gradient needs it."""
    student, teacher = comparison.probabilities
    return formula.compute_divergence_grad(teacher, student, comparison.log_ratios.teacher, kl.teacher[:, None])
