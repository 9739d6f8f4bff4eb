"""Splits the logits into chunks for the loop of `row_chunks.py`, and allocates the buffers and gradients."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from ..runtime import memory
from ..runtime.integers import get_balanced_chunk_size
from ..runtime.records import (
    Gradients,
    LossResult,
    RowKernelArgs,
    SavedForBackward,
    count_local_classes,
    to_contiguous,
)
from .row_state import RowState
from .teacher import TeacherState


class Chunk(NamedTuple):
    """The operands of one iteration: n rows, with all K classes or a block of them."""

    x: Tensor  # (n, D), in the matmul dtype
    weight: Tensor  # (K, D); if the call has no W, `x` and `weight` are both the logits
    row_args: RowKernelArgs  # the rows' labels, and the buffers for their losses
    row_range: slice  # the chunk's position within the selected rows
    logits: Tensor  # (n, K), in the buffer that all chunks share, or rows of x if the call has no W
    grad_logits: Tensor  # (n, K), for ŷ − t; aliases `logits`, unless their dtypes differ or it is the chunk's dx
    gradients: Gradients  # the chunk's slices of dx, dW, db and dt; None if this pass does not compute one
    has_saved_logits: bool = False  # `logits` still holds Wx from forward
    accumulates_dw: bool = False  # add to dW instead of overwriting it, because an earlier chunk had the same classes
    accumulates_dx: bool = False  # add to dx instead of overwriting it, because an earlier chunk had the same rows


class ChunkIterator(Protocol):
    """The chunks of one forward or backward pass."""

    row_state: RowState
    teacher: TeacherState | None
    merges_shards: bool  # whether the iterator, rather than the row kernel, merges the `SoftmaxState`s of class shards

    def __iter__(self) -> Iterator[Chunk]: ...

    def make_result(self) -> LossResult:
        """Return the result, after the last chunk has been processed."""


class ChunkBuffers:
    """The memory for one chunk's logits and their gradient."""

    def __init__(
        self, row_state: RowState, row_count: int, class_count: int, saved_logits: Tensor | None = None
    ) -> None:
        precision, x = row_state.schedule.precision, row_state.inputs.x
        if saved_logits is None:
            self.logits = memory.allocate_logits(row_count, class_count, precision.logits, like=x)
        else:
            self.logits = saved_logits
        self.grad_logits = self.logits
        if precision.operands != precision.logits and any(row_state.needs_grad):
            self.grad_logits = memory.allocate_logits(row_count, class_count, precision.operands, like=x)

    def get_views(self, row_count: int, class_count: int) -> tuple[Tensor, Tensor]:
        """Return `logits` and `grad_logits` for a chunk of this shape."""
        logits = self.logits[:row_count, :class_count]
        return logits, logits if self.grad_logits is self.logits else self.grad_logits[:row_count, :class_count]


class RowChunkIterator:
    """A `ChunkIterator` over the selected rows, in chunks of nearly equal size that have all the classes."""

    merges_shards = False

    def __init__(self, row_state: RowState) -> None:
        inputs, schedule, row_count = row_state.inputs, row_state.schedule, row_state.row_count
        self.row_state = row_state
        max_rows = schedule.max_chunk_rows if row_count > schedule.max_single_chunk_rows else max(1, row_count)
        self.chunk_rows = get_balanced_chunk_size(row_count, max_chunk_size=max_rows)
        self.gradients = self._allocate_gradients()
        saved_logits = None if row_state.saved is None else row_state.saved.logits
        self.has_saved_logits = saved_logits is not None
        self.buffers = None
        if inputs.weight is not None:
            self.buffers = ChunkBuffers(row_state, self.chunk_rows, count_local_classes(inputs), saved_logits)
        self.teacher = None if schedule.spec.divergence is None else TeacherState(row_state, self.chunk_rows)
        # Save each row's `SoftmaxState` if it lets the backend's row kernel skip a pass in backward.
        if row_state.is_deferred and schedule.backend.reuses_saved_state and self.teacher is None:
            row_state.allocate_state_buffer()

    def __iter__(self) -> Iterator[Chunk]:
        row_state, gradients = self.row_state, self.gradients
        inputs, row_count = row_state.inputs, row_state.row_count
        all_row_args = row_state.row_args if self.teacher is None else self.teacher.student_row_args
        weight = inputs.weight
        if weight is not None:
            weight = memory.cast_weight_for_matmul(weight, row_state.schedule.precision.operands)
        starts = range(0, row_count, self.chunk_rows)
        # The saved logits are those of the last chunk, so backward starts there.
        for iteration, start in enumerate(reversed(starts) if self.has_saved_logits else starts):
            row_range = slice(start, min(start + self.chunk_rows, row_count))
            row_args = all_row_args if row_count <= self.chunk_rows else all_row_args.select_rows(row_range)
            if row_args.soft_targets is not None:
                row_args = row_args._replace(soft_targets=to_contiguous(row_args.soft_targets, row_state.losses.dtype))
            row_indices = row_state.get_row_indices(row_range)
            dx = None
            if gradients.x is not None and isinstance(row_indices, slice):
                dx = gradients.x[row_indices]
            elif gradients.x is not None:
                dx = gradients.x.new_empty((row_range.stop - start, gradients.x.shape[1]))
            grad_target = None if gradients.target is None else gradients.target[row_range]
            chunk_gradients = gradients._replace(x=dx, target=grad_target)

            if weight is None or self.buffers is None:  # x holds the logits, so dx is ŷ − t
                logits = inputs.x[row_range].contiguous()
                yield Chunk(logits, logits, row_args, row_range, logits, logits if dx is None else dx, chunk_gradients)
                continue
            x = row_state.get_features(row_range)
            logits, grad_logits = self.buffers.get_views(len(x), len(weight))
            yield Chunk(
                x=x,
                weight=weight,
                row_args=row_args,
                row_range=row_range,
                logits=logits,
                grad_logits=grad_logits,
                gradients=chunk_gradients,
                has_saved_logits=self.has_saved_logits and iteration == 0,
                accumulates_dw=iteration > 0,
            )
            if gradients.x is not None and dx is not None and isinstance(row_indices, Tensor):
                gradients.x.index_copy_(0, row_indices, dx)

    def make_result(self) -> LossResult:
        saved = SavedForBackward(logits=None if self.buffers is None else self.buffers.logits)
        if self.teacher is None:
            return self.row_state.make_result(self.gradients, saved)
        result = self.row_state.make_result(self.gradients, saved, self.teacher.row_args)
        return result if result.saved is None else result._replace(saved=self.teacher.add_to_saved(result.saved))

    def _allocate_gradients(self) -> Gradients:
        """Allocate the required gradients in the accumulation dtype.

        dx and dW instead get the dtypes of x and W if they are written once and not scaled afterwards.
        """
        row_state = self.row_state
        inputs, needs_grad = row_state.inputs, row_state.needs_grad
        x, weight, accumulation_dtype = inputs.x, inputs.weight, row_state.losses.dtype
        dx = dw = db = grad_target = None
        if needs_grad.x:
            dx = memory.allocate_tensor(x.shape, row_state.get_gradient_dtype(x), like=x)
            if row_state.selection.row_indices is not None:
                dx.zero_()
        if needs_grad.weight and weight is not None:
            is_written_once = row_state.has_grad_output and row_state.row_count <= self.chunk_rows
            dw = memory.allocate_tensor(weight.shape, weight.dtype if is_written_once else accumulation_dtype, like=x)
            if row_state.row_count == 0:
                dw.zero_()
        if needs_grad.bias:
            db = x.new_zeros(count_local_classes(inputs), dtype=accumulation_dtype)
        if needs_grad.target:
            grad_target = x.new_zeros(inputs.target.shape, dtype=accumulation_dtype)
        return Gradients(x=dx, weight=dw, bias=db, target=grad_target)
