"""The complete loss in differentiable torch operators, for second derivatives, `torch.func` and tensor subclasses.

This implementation materialises all N x K logits.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import formula
from ...formula import ClassProbability, StudentTeacherPair
from ...runtime import labels, row_outputs
from ...runtime.divergence_operands import make_student_operand, make_teacher_operand, make_teacher_row_args
from ...runtime.records import (
    DivergenceOperand,
    Gradients,
    LossInputs,
    LossSpec,
    RowKernelArgs,
    RowStatistics,
    Stats,
    count_local_classes,
    get_accumulation_dtype,
)
from . import cross_entropy, divergence, targets


class _ForwardIntermediates(NamedTuple):
    x: Tensor  # with zeros in the ignored rows
    stages: cross_entropy.LogitStages
    row_args: RowKernelArgs
    divisor: Tensor | float


class _DivergenceIntermediates(NamedTuple):
    comparison: divergence.ModelComparison
    kl: StudentTeacherPair
    teacher: DivergenceOperand
    teacher_stages: cross_entropy.LogitStages


class BackwardOperands(NamedTuple):
    """The operands of dx, dW and db, in the accumulation dtype, and the finished gradients of the other inputs."""

    x: Tensor
    weight: Tensor | None  # None if x holds the logits
    grad_logits: Tensor  # (N, K): ŷ − t, including the options, the mean's divisor and `grad_output`
    other_gradients: Gradients  # of the soft targets, the label offset and the scales


def compute_loss(inputs: LossInputs, spec: LossSpec) -> tuple[Tensor, Stats | None]:
    options = spec.options
    forward = _compute_forward_intermediates(inputs, spec, grad_output=None)
    if spec.divergence is not None:
        kl = _compute_divergence_intermediates(inputs, spec, forward).kl
        return labels.reduce_losses(kl.student + kl.teacher, options.reduction, forward.divisor), None

    z, row_args = forward.stages.z, forward.row_args
    # The statistics need the full state: the loss alone does not use the sums for the entropy and the NLL.
    state, _ = cross_entropy.reduce_rows(z, row_args, options, needs_full_state=spec.returns_stats)
    ranks = None
    if spec.returns_stats:
        hard_labels = row_args.labels if row_args.soft_targets is None else row_args.soft_targets.argmax(1)
        ranks = cross_entropy.compute_ranks(z, row_args._replace(labels=hard_labels), options)
    state, ranks = row_outputs.finalize_rows(state, ranks, row_args, options)  # handles ignored rows and NaN rows
    outputs = formula.compute_outputs(state, options.z_loss)
    if row_args.target_classes is not None:
        assert ranks is not None
        columns, is_valid = targets.get_target_columns(z.shape[1], row_args)
        row_args = row_args._replace(target_logits=torch.where(is_valid, forward.stages.unscaled.gather(1, columns), 0))
        row_args = row_args._replace(target_ranks=cross_entropy.compute_target_ranks(z, row_args, options))
        statistics = RowStatistics(torch.stack(outputs, 1), torch.stack(ranks, 1), state=None)
        statistics = row_outputs.append_targets(statistics, row_args)
        return statistics.outputs, statistics._replace(outputs=statistics.outputs.detach()).to_stats()
    if spec.returns_all_outputs:  # `linear_log_probs`
        result = torch.stack(outputs, 1)
    else:
        result = labels.reduce_losses(outputs.loss, options.reduction, forward.divisor)
    if ranks is None:
        return result, None
    return result, Stats(
        nll=outputs.nll.detach(),
        entropy=outputs.entropy.detach(),
        logsumexp=outputs.logsumexp.detach(),
        prediction=ranks.prediction,
        target_rank=ranks.target_rank,
    )


def compute_backward_operands(inputs: LossInputs, spec: LossSpec, grad_output: Tensor) -> BackwardOperands:
    options, needs_grad = spec.options, spec.needs_grad
    forward = _compute_forward_intermediates(inputs, spec, grad_output)
    stages, row_args = forward.stages, forward.row_args
    grad_scales = []  # (N, 2) for each model, the student first
    if spec.divergence is None:
        state, exps = cross_entropy.reduce_rows(stages.z, row_args, options)
        grad_z = cross_entropy.compute_grad_z(stages.z, exps / state.sum_exp[:, None], state, row_args, options)
    else:
        comparison, kl, teacher, teacher_stages = _compute_divergence_intermediates(inputs, spec, forward)
        grad_z = divergence.compute_student_grad_z(comparison, kl)
        if needs_grad.scales:
            teacher_grad_z = divergence.compute_teacher_grad_z(comparison, kl)
            grad_scales.append(
                cross_entropy.compute_grad_scales(teacher_grad_z, teacher_stages, teacher.row_args, teacher.options)
            )
    if needs_grad.scales:
        grad_scales.insert(0, cross_entropy.compute_grad_scales(grad_z, stages, row_args, options))
    grad_target = grad_label_offset = None
    if needs_grad.target:
        grad_target = cross_entropy.compute_grad_label_probs(stages.z.log_softmax(1), row_args, options)
    if needs_grad.label_offset:
        grad_label_offset = cross_entropy.compute_grad_label_offset(grad_z, row_args, options)
    grad_logits = cross_entropy.compute_grad_logits(grad_z, stages, row_args, options)
    if row_args.grad_target_logits is not None:
        columns, is_valid = targets.get_target_columns(grad_logits.shape[1], row_args)
        grad_logits = grad_logits.scatter_add(1, columns, torch.where(is_valid, row_args.grad_target_logits, 0))
    return BackwardOperands(
        x=forward.x.to(grad_z.dtype),
        weight=None if inputs.weight is None else inputs.weight.to(grad_z.dtype),
        grad_logits=grad_logits,
        other_gradients=Gradients(
            target=grad_target,
            label_offset=grad_label_offset,
            scales=torch.stack(grad_scales).sum(1) if needs_grad.scales else None,
        ),
    )


def _compute_forward_intermediates(
    inputs: LossInputs, spec: LossSpec, grad_output: Tensor | None
) -> _ForwardIntermediates:
    if spec.shard is not None:
        raise NotImplementedError(
            "a head that is sharded by class supports neither second derivatives nor torch.func transforms"
        )
    x, target = inputs.x, inputs.target
    accumulation_dtype = get_accumulation_dtype(spec.dtype)
    divisor: Tensor | float = len(target)
    if target.ndim == 1:
        is_valid = target != spec.options.ignore_index
        x = torch.where(is_valid[:, None], x, 0)
        class_weight = inputs.class_weight
        if class_weight is None:
            # Use weights of 1, because gathering from them raises on an out-of-range label, even under `vmap`.
            class_weight = x.new_ones(count_local_classes(inputs), dtype=accumulation_dtype)
        divisor = labels.compute_mean_divisor(target, is_valid, class_weight)
    else:
        inputs = inputs._replace(target=target.to(accumulation_dtype))
    logits = x if inputs.weight is None else _compute_logits(x, inputs.weight, spec.dtype, spec)
    # If all rows are ignored, the row weight 1 / divisor is inf, and inf·0 would make the second derivatives NaN.
    safe_divisor = divisor if target.ndim == 2 else torch.where(is_valid.any(), divisor, 1)
    row_args = labels.make_row_args(inputs, spec, safe_divisor, grad_output)
    stages = cross_entropy.compute_logit_stages(logits.to(accumulation_dtype), row_args, spec.options)
    return _ForwardIntermediates(x, stages, row_args, divisor)


def _compute_logits(x: Tensor, weight: Tensor, dtype: torch.dtype, spec: LossSpec) -> Tensor:
    """Return Wx in the accumulation dtype. The matmul runs in that dtype if `spec.upcast_logits`, else in `dtype`."""
    dtype = get_accumulation_dtype(dtype) if spec.upcast_logits else dtype
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.to(dtype), weight.to(dtype)).to(get_accumulation_dtype(dtype))


def _compute_divergence_intermediates(
    inputs: LossInputs, spec: LossSpec, forward: _ForwardIntermediates
) -> _DivergenceIntermediates:
    assert inputs.teacher_x is not None and inputs.teacher_weight is not None and spec.teacher_dtype is not None
    is_valid = inputs.target != spec.options.ignore_index
    teacher_x = torch.where(is_valid[:, None], inputs.teacher_x, 0)
    teacher_logits = _compute_logits(teacher_x, inputs.teacher_weight, spec.teacher_dtype, spec)
    teacher = make_teacher_operand(teacher_logits, make_teacher_row_args(inputs, spec, forward.row_args), spec)
    teacher_stages = cross_entropy.compute_logit_stages(teacher_logits, teacher.row_args, teacher.options)
    student = make_student_operand(forward.stages.unscaled, forward.row_args, spec)
    comparison = divergence.compare_models(
        _compute_probabilities(student, forward.stages.z), _compute_probabilities(teacher, teacher_stages.z)
    )
    return _DivergenceIntermediates(comparison, divergence.compute_kl(comparison, is_valid), teacher, teacher_stages)


def _compute_probabilities(operand: DivergenceOperand, z: Tensor) -> ClassProbability:
    state, _ = cross_entropy.reduce_rows(z, operand.row_args, operand.options)
    return divergence.compute_probabilities(z, state, operand.mixture_weight)
