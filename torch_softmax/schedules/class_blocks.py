"""The loop of `row_chunks.py` over blocks of classes, so that the logits buffer does not grow with the class count.

A row's gradient depends on its logits in every block. So forward only reduces each block to a `SoftmaxState` and
merges the states, and backward recomputes the logits. The benefit is that each block of dW is final once computed.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..kernels.backend import Backend
from ..runtime import matmul, memory, row_outputs
from ..runtime.integers import ceil_div, get_balanced_chunk_size
from ..runtime.records import (
    NO_GRAD,
    NO_GRADIENTS,
    Gradients,
    LossInputs,
    LossResult,
    LossSpec,
    RowKernelArgs,
    SavedForBackward,
    count_classes,
    count_local_classes,
    to_contiguous,
)
from . import deferral
from .chunks import Chunk, ChunkBuffers, ChunkIterator
from .row_chunks import RowChunks
from .row_state import RowState
from .teacher import TeacherState

MAX_CPU_BLOCK_ROWS = 2048
MAX_GPU_BLOCK_ROWS = 8192
BLOCK_CLASS_MULTIPLE = 64  # a block's class count is a multiple of this, so that every block starts aligned
MIN_LABEL_TILE_SIZE = 256  # the side of the square tiles in `_compute_label_logits`, unless a block is smaller


class ClassBlocks(RowChunks):
    """The schedule for many classes when forward computes no gradients, because none is needed or they are deferred.

    It falls back to the chunks of `RowChunks` in two cases: if at most `max_unblocked_rows` rows are selected, because
    that avoids a matmul; and if this pass computes gradients but no `SoftmaxState` was saved.
    """

    def __init__(self, inputs: LossInputs, spec: LossSpec, backend: Backend, *, can_defer: bool) -> None:
        super().__init__(inputs, spec, backend, can_defer=can_defer)
        row_bytes = count_classes(inputs, spec) * self.precision.bytes_per_logit
        self.block_bytes = memory.CPU_BLOCK_BYTES if inputs.x.is_cpu else memory.GPU_BLOCK_BYTES
        if spec.options.chunk_size is not None:
            self.block_bytes = min(self.block_bytes, spec.options.chunk_size * row_bytes)
        if spec.needs_grad == NO_GRAD:
            self.max_unblocked_rows = self.block_bytes // row_bytes
        else:
            self.max_unblocked_rows = max(self.max_single_chunk_rows, self.max_chunk_rows)

    @classmethod
    def supports(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        return deferral.can_split_classes(inputs, spec)

    @classmethod
    def is_preferred(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        has_no_forward_gradients = spec.needs_grad == NO_GRAD or deferral.must_defer_gradients(inputs, spec)
        return has_no_forward_gradients and deferral.should_split_classes(inputs, spec)

    def get_block_shape(self, inputs: LossInputs, row_count: int) -> tuple[int, int]:
        """Return the numbers of rows and of classes whose logits are held at once, for `row_count` selected rows."""
        logit_bytes = self.precision.bytes_per_logit
        max_rows = MAX_CPU_BLOCK_ROWS if inputs.x.is_cpu else MAX_GPU_BLOCK_ROWS
        max_rows = max(1, min(max_rows, 2 * math.isqrt(self.block_bytes // logit_bytes)))
        block_rows = get_balanced_chunk_size(row_count, max_chunk_size=max_rows)
        # Each class needs a column of logits, and a row of a buffer that holds W or dW in another dtype.
        class_bytes = block_rows * logit_bytes + 4 * inputs.x.shape[1]
        # A group is `BLOCK_CLASS_MULTIPLE` classes.
        groups_per_block = get_balanced_chunk_size(
            ceil_div(count_local_classes(inputs), BLOCK_CLASS_MULTIPLE),
            max_chunk_size=max(1, self.block_bytes // class_bytes // BLOCK_CLASS_MULTIPLE),
        )
        return block_rows, groups_per_block * BLOCK_CLASS_MULTIPLE

    def _make_chunks(self, row_state: RowState) -> ChunkIterator:
        lacks_state = row_state.needs_grad != NO_GRAD and row_state.row_args.saved_state is None
        if lacks_state or row_state.row_count <= self.max_unblocked_rows:
            return super()._make_chunks(row_state)
        return ClassBlockIterator(row_state, *self.get_block_shape(row_state.inputs, row_state.row_count))


class ClassBlockIterator:
    """A `ChunkIterator` over each block of classes and, within it, each chunk of the selected rows."""

    teacher: TeacherState | None = None
    merges_shards = True

    def __init__(self, row_state: RowState, block_rows: int, block_classes: int) -> None:
        assert row_state.inputs.weight is not None
        self.row_state = row_state
        self._weight = row_state.inputs.weight
        self._block_rows = block_rows
        self._block_classes = block_classes
        self._buffers = ChunkBuffers(row_state, block_rows, block_classes)
        self._gradients = NO_GRADIENTS
        self._cached_x: Tensor | None = None  # x in the matmul dtype, reused by every block if the rows form one chunk
        if row_state.is_deferred:
            row_state.allocate_state_buffer()

    def __iter__(self) -> Iterator[Chunk]:
        return self._iter_forward() if self.row_state.row_args.saved_state is None else self._iter_backward()

    def make_result(self) -> LossResult:
        del self._buffers, self._cached_x  # free them before `scatter_dx` copies dx
        dx = None if self._gradients.x is None else self.row_state.scatter_dx(self._gradients.x)
        return self.row_state.make_result(self._gradients._replace(x=dx), SavedForBackward())

    def _iter_forward(self) -> Iterator[Chunk]:
        row_args, spec = self.row_state.row_args, self.row_state.schedule.spec
        partial_states = row_outputs.PartialStates(row_args, like=self.row_state.losses)  # collects each block's state
        label_logits = None
        if row_args.ranks is not None:
            pre_bias_logits = self._compute_label_logits()
            label_logits = row_outputs.compute_label_logits(pre_bias_logits, len(self._weight), row_args, spec.shard)
        for class_range, weight in self._iter_weight_blocks():
            # `block_args` makes the row kernel write its outputs into `partial_states`.
            block_args = partial_states.add_class_range(row_args.select_classes(class_range))
            block_args = block_args._replace(label_logits=label_logits)
            for row_range in self._get_row_ranges():
                yield self._make_chunk(row_range, weight, block_args.select_rows(row_range))
        partial_states.merge_and_store(spec.options, spec.shard)

    def _iter_backward(self) -> Iterator[Chunk]:
        row_state = self.row_state
        x, needs_grad, accumulation_dtype = row_state.inputs.x, row_state.needs_grad, row_state.losses.dtype
        dx_shape = row_state.row_count, x.shape[1]
        dx = memory.allocate_tensor(dx_shape, accumulation_dtype, like=x) if needs_grad.x else None
        dw = memory.allocate_tensor(self._weight.shape, self._weight.dtype, like=x) if needs_grad.weight else None
        db = x.new_zeros(len(self._weight), dtype=accumulation_dtype) if needs_grad.bias else None
        dw_accumulator = None  # one block of dW in the accumulation dtype, used if several chunks add to a 16-bit dW
        if dw is not None and dw.dtype != accumulation_dtype and row_state.row_count > self._block_rows:
            dw_accumulator = memory.allocate_buffer((self._block_classes, x.shape[1]), accumulation_dtype, like=x)

        for class_range, weight in self._iter_weight_blocks():
            block_args = row_state.row_args.select_classes(class_range)
            if block_args.grad_scales is not None:
                block_args = block_args._replace(grad_scales=torch.zeros_like(block_args.grad_scales))
            block_dw = None
            if dw is not None:
                block_dw = dw[class_range] if dw_accumulator is None else dw_accumulator[: len(weight)]
            block_db = None if db is None else db[class_range]
            for row_range in self._get_row_ranges():
                yield self._make_chunk(row_range, weight, block_args.select_rows(row_range))._replace(
                    gradients=Gradients(x=None if dx is None else dx[row_range], weight=block_dw, bias=block_db),
                    accumulates_dw=row_range.start > 0,
                    accumulates_dx=class_range.start > 0,
                )
            if dw is not None and dw_accumulator is not None:
                dw[class_range] = dw_accumulator[: len(weight)]
            if row_state.row_args.grad_scales is not None and block_args.grad_scales is not None:
                row_state.row_args.grad_scales.add_(block_args.grad_scales)
        self._gradients = Gradients(x=dx, weight=dw, bias=db)

    def _iter_weight_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each block's class range, and its rows of W in the matmul dtype."""
        dtype = self.row_state.schedule.precision.operands
        cast_buffer = None
        if self._weight.dtype != dtype:
            cast_buffer = memory.allocate_buffer((self._block_classes, self._weight.shape[1]), dtype, like=self._weight)
        for start in range(0, len(self._weight), self._block_classes):
            class_range = slice(start, start + self._block_classes)
            weight = self._weight[class_range]
            yield class_range, weight if cast_buffer is None else cast_buffer[: len(weight)].copy_(weight)

    def _get_row_ranges(self) -> list[slice]:
        row_count, step = self.row_state.row_count, self._block_rows
        return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]

    def _make_chunk(self, row_range: slice, weight: Tensor, row_args: RowKernelArgs) -> Chunk:
        x = self.row_state.get_features(row_range) if self._cached_x is None else self._cached_x
        if self.row_state.row_count <= self._block_rows:
            self._cached_x = x
        if row_args.soft_targets is not None:
            row_args = row_args._replace(soft_targets=to_contiguous(row_args.soft_targets, self.row_state.losses.dtype))
        logits, grad_logits = self._buffers.get_views(len(x), len(weight))
        return Chunk(x, weight, row_args, row_range, logits, grad_logits, NO_GRADIENTS)

    def _compute_label_logits(self) -> Tensor:
        """Return Wx, without the bias, at each row's label. Each block needs this value to rank the label.

        The values are the diagonals of square tiles, from the same matmul as the other logits. A dot product would
        round differently, so two equal rows of W could give unequal logits.
        """
        row_state, schedule = self.row_state, self.row_state.schedule
        label_columns, _ = row_outputs.get_label_columns(len(self._weight), row_state.row_args)
        tile_size = min(self._block_rows, self._block_classes, max(MIN_LABEL_TILE_SIZE, len(self._weight) // 64))
        tile, _ = self._buffers.get_views(tile_size, tile_size)
        label_logits = torch.empty_like(row_state.losses)
        for start in range(0, row_state.row_count, tile_size):
            stop = min(start + tile_size, row_state.row_count)
            row_range = slice(stop - tile_size, stop)  # the last tile overlaps, so all tiles have one shape
            weight = self._weight.index_select(0, label_columns[row_range]).to(schedule.precision.operands)
            matmul.compute_logits(schedule.backend.matmul, tile, row_state.get_features(row_range), weight)
            label_logits[row_range] = tile.diagonal()
        return label_logits
