"""Builds the student's and the teacher's arguments of a divergence kernel."""

from torch import Tensor

from .records import (
    TEACHER,
    DivergenceOperand,
    LossInputs,
    LossOptions,
    LossSpec,
    RowKernelArgs,
    get_accumulation_dtype,
    to_contiguous,
)


def make_teacher_row_args(inputs: LossInputs, spec: LossSpec, student_args: RowKernelArgs) -> RowKernelArgs:
    """Return the teacher's kernel inputs, for the same rows and classes as `student_args`."""
    dtype = get_accumulation_dtype(spec.dtype)
    return RowKernelArgs(
        class_count=student_args.class_count,
        first_class=student_args.first_class,
        bias=None if inputs.teacher_bias is None else to_contiguous(inputs.teacher_bias, dtype),
        scales=None if inputs.scales is None else to_contiguous(inputs.scales[TEACHER], dtype),
        labels=student_args.labels,
        row_weight=student_args.row_weight,
    )


def make_student_operand(pre_bias_logits: Tensor, row_args: RowKernelArgs, spec: LossSpec) -> DivergenceOperand:
    assert spec.divergence is not None
    return DivergenceOperand(pre_bias_logits, row_args, spec.options, mixture_weight=1 - spec.divergence.beta)


def make_teacher_operand(pre_bias_logits: Tensor, row_args: RowKernelArgs, spec: LossSpec) -> DivergenceOperand:
    divergence = spec.divergence
    assert divergence is not None
    options = LossOptions(logit_scale=divergence.logit_scale, softcap=divergence.softcap)
    return DivergenceOperand(pre_bias_logits, row_args, options, mixture_weight=divergence.beta)
