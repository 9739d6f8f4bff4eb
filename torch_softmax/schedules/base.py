"""The interface that every schedule implements."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ..kernels.backend import Backend
from ..runtime import private_api
from ..runtime.records import NO_GRAD, Gradients, LossInputs, LossResult, LossSpec, SavedForBackward
from ..runtime.storage import get_metadata
from . import deferral
from .sizing import Precision, get_max_chunk_rows


class Schedule(ABC):
    """One way to compute the loss and its gradients, prepared for one `LossSpec` and one set of shapes and dtypes.

    Instances are cached and shared between threads, so they hold no tensors and no state of a call. The constructor,
    `supports` and `is_preferred` may read only the metadata of `inputs`.

    Attributes:
        precision: the dtypes of the matmul operands and of the logits.
        input_metadata: the shape, dtype and device of each input, by field name.
        max_chunk_rows: the row limit of a chunk: `chunk_size` if given, or else derived from the memory budget.
        max_single_chunk_rows: up to this many rows form one chunk, even above `max_chunk_rows`, and forward saves
            that chunk's logits for backward.
        max_deferred_rows: with up to this many selected rows, forward defers the gradients to backward. The selected
            rows are the N rows of the call, minus any ignored rows that the schedule drops.
        defers_gradients: whether forward defers the gradients when all N rows are selected.
        may_synchronize: whether a call may synchronise with the GPU, which prevents its capture in a CUDA graph.
        has_unrounded_logits: whether the logits stay in float32 registers, whatever `precision.logits` is. Schedules
            that differ in this cannot share a `SoftmaxState`.
    """

    may_synchronize = False
    has_unrounded_logits = False

    def __init__(self, inputs: LossInputs, spec: LossSpec, backend: Backend, *, can_defer: bool) -> None:
        """Forward may defer gradients only if `can_defer`; the caller then passes `result.saved` to `run_backward`."""
        self.spec = spec
        self.backend = backend
        self.input_metadata = {name: get_metadata(tensor) for name, tensor in inputs._asdict().items()}
        self.precision = self.select_precision(inputs)
        self.max_chunk_rows = get_max_chunk_rows(
            inputs, spec, self.precision, saves_logits=deferral.must_defer_gradients(inputs, spec)
        )
        limits = deferral.NEVER_DEFER
        if can_defer and spec.needs_grad != NO_GRAD:
            limits = deferral.get_deferral_limits(inputs, spec, self.precision, self.max_chunk_rows)
        self.max_single_chunk_rows, self.max_deferred_rows = limits
        self.defers_gradients = len(inputs.x) <= self.max_deferred_rows

    @classmethod
    @abstractmethod
    def supports(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        """Return whether this schedule computes the call correctly. Tests run it on every call that it supports."""

    @classmethod
    def is_preferred(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        """Return whether to select this schedule for a supported call, rather than a later entry of `SCHEDULES`."""
        return True

    @abstractmethod
    def select_precision(self, inputs: LossInputs) -> Precision:
        """Return the dtypes of this schedule's matmul operands and logits."""

    def run_forward(
        self, inputs: LossInputs, grad_output: Tensor | None = None, row_indices: Tensor | None = None
    ) -> LossResult:
        """Return the loss, with either the gradients in `spec.needs_grad` or a `saved` record for `run_backward`.

        Args:
            grad_output: the gradient with respect to the loss or, with shape (N, 4), to each row's `RowOutputs`. If it
                is given, the returned gradients are final and never deferred. If it is None, they are computed for a
                `grad_output` of 1, in the accumulation dtype, and the caller scales them.
            row_indices: the rows of `inputs` to use, or None for all.
        """
        result = self._run(inputs, grad_output, saved=None, row_indices=row_indices)
        if self.spec.returns_all_outputs and result.statistics is not None:  # the loss is the (N, 4) `RowOutputs`
            return result._replace(loss=result.statistics.outputs)
        return result

    def run_backward(self, inputs: LossInputs, saved: SavedForBackward, grad_output: Tensor) -> Gradients:
        """Return the final gradients that forward deferred. This overwrites `saved.logits`.

        Any field of `saved` may be None, and is then recomputed: the custom operator saves only the `state`.
        """
        return self._run(inputs, grad_output, saved, row_indices=None).gradients

    @abstractmethod
    def _run(
        self, inputs: LossInputs, grad_output: Tensor | None, saved: SavedForBackward | None, row_indices: Tensor | None
    ) -> LossResult:
        """Run forward if `saved` is None. Otherwise run backward; the caller then reads only `result.gradients`."""


def has_only_basic_options(inputs: LossInputs, spec: LossSpec) -> bool:
    """Return whether the call is an unsharded cross-entropy with none of the optional inputs, and no `chunk_size`.

    A bias and class weights are allowed, and so are soft targets that need no gradient.
    """
    if spec.options.chunk_size is not None or spec.needs_grad.target or spec.shard is not None:
        return False
    if inputs.exclude is not None or inputs.target_classes is not None:
        return False
    return inputs.label_offset is None and inputs.scales is None and spec.divergence is None


def make_uniform_precision(dtype: torch.dtype) -> Precision:
    return Precision(operands=dtype, logits=dtype, teacher=None)


# Keep `torch.compile` from tracing into a schedule.
private_api.disable_compilation(Schedule.run_forward)
private_api.disable_compilation(Schedule.run_backward)
