"""Registers `torch_softmax::sweep`, which programs exported by version 0.1.0 call, as a wrapper of `sweep_v2`."""

from typing import Any

import torch
from torch import Tensor

from ..formula import RowOutputs, SoftmaxState
from ..ops.custom_op import OPTIONS_SCHEMA, OperatorCall, call_operator
from ..runtime.records import LossInputs, LossOptions, LossSpec, NeedsGrad

OPERATOR_NAME = "torch_softmax::sweep"
SCHEMA = (
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor target, Tensor? class_weight, Tensor? upstream,"
    f" {OPTIONS_SCHEMA}, ScalarType dtype, bool[] needs, bool stats)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def _run_operator(*arguments: Any) -> tuple[Tensor, ...]:
    """Return the loss, (N, 7) row statistics, the ranks, dx, dW, db and the target's gradient.

    A result that was not requested is an empty tensor.
    """
    x, weight, bias, target, class_weight, grad_output, *options, dtype, needs_grad, returns_stats = arguments
    spec = LossSpec(LossOptions._make(options), dtype, NeedsGrad(*needs_grad), returns_stats=returns_stats)
    inputs = LossInputs(x, weight, bias, target, class_weight)
    loss, statistics, gradients = call_operator(OperatorCall(inputs, spec, grad_output))

    def fill_missing(tensor: Tensor | None, dtype: torch.dtype = loss.dtype) -> Tensor:
        return loss.new_empty(0, dtype=dtype) if tensor is None else tensor.to(dtype)

    row_values = ranks = None
    if statistics is not None and statistics.state is not None:
        outputs = RowOutputs._make(statistics.outputs.unbind(1))
        state = SoftmaxState._make(statistics.state.unbind(1))
        output_columns = outputs.nll, outputs.entropy, outputs.logsumexp
        state_columns = state.max_logit, state.sum_exp, state.target_sum, state.target_dot
        row_values = torch.stack([*output_columns, *state_columns], 1)
        ranks = statistics.ranks
    return (
        loss,
        fill_missing(row_values),
        fill_missing(ranks, torch.int64),
        *map(fill_missing, (gradients.x, gradients.weight, gradients.bias, gradients.target)),
    )


torch.library.define(OPERATOR_NAME, SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
torch.library.impl(OPERATOR_NAME, "CompositeImplicitAutograd", _run_operator)
