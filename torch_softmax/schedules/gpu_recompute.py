"""The GPU schedule for evaluation, statistics and `linear_log_probs`: a forward pass that stores no logits.

Forward is one matmul, whose kernel reduces each row to its `SoftmaxState`. Backward is the loop of `ClassBlocks`, in
which one kernel recomputes a block's logits and stores their gradient, in place of cuBLAS and the row kernel.
"""

from torch import Tensor

from ..kernels.gpu import matmul_launch
from ..runtime.records import NO_GRAD, NO_GRADIENTS, LossInputs, LossResult, LossSpec, SavedForBackward
from . import deferral
from .chunks import Chunk, ChunkIterator
from .class_blocks import ClassBlockIterator, ClassBlocks
from .gpu_matmul import GpuMatmulSchedule
from .row_state import RowState


class GpuRecompute(GpuMatmulSchedule, ClassBlocks):
    @classmethod
    def is_preferred(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        has_no_forward_gradients = spec.needs_grad == NO_GRAD or deferral.must_defer_gradients(inputs, spec)
        return has_no_forward_gradients and super().is_preferred(inputs, spec)

    def _run(
        self, inputs: LossInputs, grad_output: Tensor | None, saved: SavedForBackward | None, row_indices: Tensor | None
    ) -> LossResult:
        row_state = self.make_row_state(inputs, grad_output, saved, row_indices)
        if row_state.row_args.saved_state is None:
            if self.spec.needs_grad != NO_GRAD:
                row_state.allocate_state_buffer()
            operands = self.prepare_operands(row_state)
            matmul_launch.compute_softmax(operands, self.spec.shard)
            if row_state.needs_grad == NO_GRAD:
                return row_state.make_result(NO_GRADIENTS, SavedForBackward())
            row_state.row_args = operands.reuse_state().row_args
            del operands  # it may hold a copy of W
        chunks = self._make_chunks(row_state)
        self._run_linear_chunks(chunks)
        return chunks.make_result()

    def _make_chunks(self, row_state: RowState) -> ChunkIterator:
        if row_state.row_count == 0:  # there are no blocks, so the gradients are zeros
            return super()._make_chunks(row_state)
        return ClassBlockIterator(row_state, *self.get_block_shape(row_state.inputs, row_state.row_count))

    def _compute_grad_logits(self, chunks: ChunkIterator, chunk: Chunk) -> None:
        operands = matmul_launch.make_operands(chunk.x, chunk.weight, chunk.row_args, self.spec.options)
        matmul_launch.compute_grad_logits(operands, chunk.grad_logits)
