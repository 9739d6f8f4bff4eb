"""The trainer's entry point into the layer: the loss, its gradients and its statistics, without autograd."""

import torch
from torch import Tensor

from .. import kernels
from ..runtime import checks, storage
from ..runtime.matmul import matmul_into
from ..runtime.records import LossInputs, LossOptions, LossResult, LossSpec, NeedsGrad, RowStatistics
from ..schedules.base import Schedule
from .planner import make_schedule
from .topk import dispatch_topk

SMALL_MATMUL_MAX_WORK = 2**22  # multiply-adds, up to which selecting the backend's matmul costs more than it saves


class GradientCalculator:
    """Computes the loss and gradients of batches that differ only in their values and their row count."""

    def __init__(self) -> None:
        self._schedules: dict[int, Schedule] = {}  # by row count

    def compute(
        self, inputs: LossInputs, grad_output: Tensor | None = None, row_indices: Tensor | None = None
    ) -> LossResult:
        """Return the loss, dW and db. If `inputs.weight` is None, `inputs.x` holds logits, and dx replaces dW and db.

        Args:
            inputs: tensors that the caller has already validated.
            grad_output: a factor for each row's gradient. If given, the reduction is "none"; otherwise "mean".
            row_indices: the rows of `inputs` to use, or None for all.
        """
        row_count = inputs.x.shape[0] if row_indices is None else row_indices.shape[0]
        schedule = self._schedules.get(row_count)
        if schedule is None:
            options = LossOptions(reduction="mean" if grad_output is None else "none")
            needs_grad = NeedsGrad(x=True) if inputs.weight is None else NeedsGrad(weight=True, bias=True)
            batch = inputs if row_indices is None else inputs.select_rows(row_indices)
            spec = LossSpec(options, inputs.x.dtype, needs_grad)
            schedule = make_schedule(batch, spec, can_defer=False)
            self._schedules[row_count] = schedule
        return schedule.run_forward(inputs, grad_output, row_indices)


def compute_statistics(inputs: LossInputs, backend: str | None) -> RowStatistics:
    """Validate `inputs`, and return each row's outputs, ranks and softmax state."""
    inputs = storage.make_inputs_readable(inputs)
    options = LossOptions(backend=backend)
    checks.check_inputs(inputs, options)
    spec = LossSpec(options, inputs.x.dtype, returns_stats=True, returns_state=True)
    statistics = make_schedule(inputs, spec, can_defer=False).run_forward(inputs).statistics
    assert statistics is not None
    return statistics


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`, computed by the default backend's matmul unless the operands are small."""
    if a.numel() * b.shape[1] <= SMALL_MATMUL_MAX_WORK:
        return a @ b
    out = torch.empty((a.shape[0], b.shape[1]), dtype=a.dtype, device=a.device)
    matmul_into(kernels.select_backend(None, a).matmul, out, a, b)
    return out


def get_default_backend_name(tensor: Tensor) -> str:
    return kernels.select_backend(None, tensor).name


def compute_topk(x: Tensor, weight: Tensor | None, bias: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """Return the result of `linear_topk`, or that for the logits `x` if `weight` is None.

    This uses the torch backend, because loading Numba would take longer than most predictions.
    """
    return dispatch_topk(x, weight, bias, k, exclude=None, options=LossOptions(backend="torch"))
