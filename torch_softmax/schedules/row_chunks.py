"""The general schedule: a loop over chunks of rows that computes the loss and the gradients dx, dW and db.

A row's gradient depends only on that row's logits. So the loop computes the logits of n rows, turns them into ŷ − t,
uses them and overwrites them, and memory does not grow with the N rows of the call. Each row of a matrix is one
example, so (ŷ − t)xᵀ, summed over the examples, is `grad_logits.T @ x`. For a mean, `grad_logits` is (ŷ − t) / N.
"""

from functools import partial

import torch
from torch import Tensor

from ..kernels.backend import Backend
from ..kernels.torch import cross_entropy, sharded, targets
from ..runtime import labels
from ..runtime.divergence_operands import make_student_operand
from ..runtime.integers import ceil_div
from ..runtime.matmul import compute_logits, matmul_into, sum_columns
from ..runtime.records import LossInputs, LossResult, LossSpec, SavedForBackward
from .base import Schedule
from .chunks import Chunk, ChunkIterator, RowChunkIterator
from .row_state import RowState
from .sizing import Precision, select_chunk_precision
from .teacher import TeacherState

# oneDNN caches megabytes for each shape of a 16-bit matmul and never frees them, so limit the distinct row counts.
MAX_DISTINCT_ROW_COUNTS = 32


class RowChunks(Schedule):
    """The schedule that supports every call.

    On a CPU it drops ignored rows before the matmuls. On a GPU, dropping them requires a synchronisation, so only
    large calls drop them.
    """

    def __init__(self, inputs: LossInputs, spec: LossSpec, backend: Backend, *, can_defer: bool) -> None:
        super().__init__(inputs, spec, backend, can_defer=can_defer)
        self.may_synchronize = inputs.x.is_cuda and labels.is_sync_worthwhile(inputs, spec)
        uses_onednn = inputs.x.is_cpu and torch.bfloat16 in self.precision
        # When ignored rows are dropped, a few are kept so that the row count is a multiple of `_row_multiple`.
        self._row_multiple = max(1, ceil_div(len(inputs.x), MAX_DISTINCT_ROW_COUNTS)) if uses_onednn else 1

    @classmethod
    def supports(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        return True

    def select_precision(self, inputs: LossInputs) -> Precision:
        return select_chunk_precision(inputs, self.spec, self.backend.name)

    def _run(
        self, inputs: LossInputs, grad_output: Tensor | None, saved: SavedForBackward | None, row_indices: Tensor | None
    ) -> LossResult:
        if row_indices is not None:
            inputs = inputs.select_rows(row_indices)
        chunks = self._make_chunks(RowState(inputs, self, grad_output, saved, row_multiple=self._row_multiple))
        if inputs.weight is None:  # x holds the logits, so dx = ŷ − t
            for chunk in chunks:
                self._run_row_kernel(chunks, chunk)
        else:
            self._run_linear_chunks(chunks)
        return chunks.make_result()

    def _make_chunks(self, row_state: RowState) -> ChunkIterator:
        return RowChunkIterator(row_state)

    def _run_linear_chunks(self, chunks: ChunkIterator) -> None:
        # matmul(out, a, b, add) computes out = a @ b, or out += a @ b if `add`, with torch's or the backend's kernel.
        matmul = partial(matmul_into, self.backend.matmul)
        # fmt: off
        for chunk in chunks:
            x, weight, grad_logits = chunk.x, chunk.weight, chunk.grad_logits
            dx, dw, db = chunk.gradients.x, chunk.gradients.weight, chunk.gradients.bias
            self._compute_grad_logits(chunks, chunk)                         # (n, K)  grad_logits = ŷ − t
            if dw is not None:
                matmul(dw, grad_logits.T, x, add=chunk.accumulates_dw)       # (K, D)  dW = (ŷ − t)xᵀ
            if db is not None:
                db += sum_columns(grad_logits, db.dtype)                     # (K)     db = ŷ − t
            if dx is not None:
                matmul(dx, grad_logits, weight, add=chunk.accumulates_dx)    # (n, D)  dx = Wᵀ(ŷ − t)
        # fmt: on

    def _compute_grad_logits(self, chunks: ChunkIterator, chunk: Chunk) -> None:
        if not chunk.has_saved_logits:
            compute_logits(self.backend.matmul, chunk.logits, chunk.x, chunk.weight)  # Wx; the row kernel adds b
        self._run_row_kernel(chunks, chunk)

    def _run_row_kernel(self, chunks: ChunkIterator, chunk: Chunk) -> None:
        """Compute the loss of each row of `chunk.logits` and, if a gradient needs it, `chunk.grad_logits`.

        `grad_logits` is ŷ − t times the row's weight. The weight is `grad_output` (1 if unknown), divided by the
        denominator of a mean. If `RowState` applies a float16 loss scale, the weight is that scale instead.
        """
        spec = self.spec
        grad_logits = chunk.grad_logits if any(chunks.row_state.needs_grad._replace(target=False)) else None
        if chunks.teacher is not None:
            self._run_divergence_kernel(chunks.teacher, chunk, grad_logits)
            return
        if chunk.gradients.target is not None:  # before the kernel overwrites the logits
            cross_entropy.compute_grad_soft_targets(chunk.logits, chunk.gradients.target, chunk.row_args, spec)
        kernel = self.backend.cross_entropy_kernel
        if spec.shard is not None and not chunks.merges_shards:
            kernel = partial(sharded.compute_cross_entropy_rows, kernel, spec.shard)
        if chunk.row_args.target_classes is not None:
            kernel = partial(targets.compute_cross_entropy_rows, kernel, spec.shard)
        kernel(chunk.logits, grad_logits, chunk.row_args, spec.options)

    def _run_divergence_kernel(self, teacher: TeacherState, chunk: Chunk, grad_logits: Tensor | None) -> None:
        """Compute each row's divergence from the teacher's softmax, and fill `grad_logits` unless it is None."""
        kernel = self.backend.divergence_kernel
        if self.spec.shard is not None:
            kernel = partial(sharded.compute_divergence_rows, self.backend, self.spec.shard)
        kernel(
            make_student_operand(chunk.logits, chunk.row_args, self.spec),
            teacher.make_teacher_operand(chunk.row_range, has_saved_logits=chunk.has_saved_logits),
            grad_logits,
        )
