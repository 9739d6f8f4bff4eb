"""The exp epilogue schedule: three matmuls, and no pass over the logits between them.

The first matmul is a Triton kernel whose epilogue stores E = exp(z − the label's z) in bfloat16, and reduces each row
to its `SoftmaxState`. With one value written at the label, ŷ − t is E times a factor of the row. cuBLAS then multiplies
E by x and by W, and that factor is applied to the small operand or result. Label smoothing is a rank-one correction.

Where a row's maximum logit is far from its label's, E leaves bfloat16's range. The device flags those rows, and another
launch recomputes them from the state. That launch returns at once if no row is flagged, so the host never waits.
"""

import torch
from torch import Tensor

from ..kernels.gpu import matmul_launch
from ..kernels.gpu.matmul_launch import Operands
from ..runtime import memory
from ..runtime.integers import get_balanced_chunk_size
from ..runtime.matmul import matmul_into
from ..runtime.records import NO_GRADIENTS, Gradients, LossInputs, LossResult, LossSpec, SavedForBackward
from . import deferral
from .base import make_uniform_precision
from .gpu_matmul import GpuMatmulSchedule, compute_smoothing_targets, has_separable_gradient
from .row_state import RowState
from .sizing import get_max_chunk_rows


class GpuExpEpilogue(GpuMatmulSchedule):
    """The chunks of rows and the rule for deferring are those of `RowChunks`. E does not depend on `grad_output`."""

    @classmethod
    def supports(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        # float16 lacks the range for E.
        return spec.dtype == torch.bfloat16 and has_separable_gradient(spec) and super().supports(inputs, spec)

    @classmethod
    def is_preferred(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        # If several chunks must be recomputed, `GpuRecompute` takes as many matmuls and less memory.
        max_rows = get_max_chunk_rows(inputs, spec, make_uniform_precision(spec.dtype), saves_logits=True)
        would_recompute = deferral.must_defer_gradients(inputs, spec) and len(inputs.x) > max_rows
        return not would_recompute and super().is_preferred(inputs, spec)

    def _run(
        self, inputs: LossInputs, grad_output: Tensor | None, saved: SavedForBackward | None, row_indices: Tensor | None
    ) -> LossResult:
        if saved is not None and saved.logits is None:
            saved = SavedForBackward(selection=saved.selection)  # E is recomputed, and the state with it
        row_state = self.make_row_state(inputs, grad_output, saved, row_indices)
        row_count = row_state.row_count
        max_rows = self.max_chunk_rows if row_count > self.max_single_chunk_rows else max(1, row_count)
        chunk_rows = get_balanced_chunk_size(row_count, max_chunk_size=max_rows)
        if row_state.row_args.saved_state is None:
            row_state.allocate_state_buffer()
        operands = self.prepare_operands(row_state)
        if row_state.is_deferred and chunk_rows < row_count:
            matmul_launch.compute_softmax(operands, self.spec.shard)
            return row_state.make_result(NO_GRADIENTS, SavedForBackward())

        if saved is not None and saved.logits is not None:
            exps, summary = saved.logits, saved.row_summary
        else:
            exps = memory.allocate_logits(chunk_rows, len(operands.weight), self.spec.dtype, like=operands.x)
            summary = self._compute_exps(operands, exps) if row_state.is_deferred else None
        if row_state.is_deferred:
            return row_state.make_result(NO_GRADIENTS, SavedForBackward(logits=exps, row_summary=summary))

        gradients = self._allocate_gradients(row_state, operands, is_single_chunk=chunk_rows >= row_count)
        smoothing_scales = []
        for start in range(0, row_count, chunk_rows):
            rows = slice(start, start + chunk_rows)
            chunk = operands.select_rows(rows)
            chunk_gradients = gradients._replace(x=None if gradients.x is None else gradients.x[rows])
            smoothing_scales.append(self._run_chunk(chunk, exps, summary, chunk_gradients, accumulates=start > 0))
        del exps
        if self.spec.options.label_smoothing > 0 and smoothing_scales:
            self._subtract_smoothing_term(operands, torch.cat(smoothing_scales), gradients)
        return self.make_gradient_result(row_state, gradients)

    def _compute_exps(self, operands: Operands, exps: Tensor) -> Tensor:
        """Fill `exps` with E, and the output buffers of `operands`. Return the rows' `RowSummary`."""
        summary, _weighted_sum = matmul_launch.compute_softmax(
            operands, self.spec.shard, needs_summary=True, needs_scale_sums=self.spec.needs_grad.scales, exps=exps
        )
        assert summary is not None
        return summary

    def _run_chunk(
        self, chunk: Operands, exps: Tensor, summary: Tensor | None, gradients: Gradients, *, accumulates: bool
    ) -> Tensor:
        """Compute the chunk's part of `gradients` without smoothing, and return its rows' `smoothing_scale`.

        If `summary` is given, `exps` already holds E.
        """
        x, weight, matmul = chunk.x, chunk.weight, self.backend.matmul
        exps = exps[: len(x), : len(weight)]
        if summary is None:
            summary = self._compute_exps(chunk, exps)
            chunk = chunk.reuse_state()
        terms = matmul_launch.compute_gradient_terms(chunk, summary, exps)
        row_scale = terms.exp_scale[: len(x), None]  # ŷ − t = row_scale·E
        if gradients.weight is not None:
            scaled_x = torch.mul(x, row_scale, out=torch.empty_like(x))
            matmul_into(matmul, gradients.weight, exps.T, scaled_x, add=accumulates)  # dW = (ŷ − t)xᵀ
        if gradients.bias is not None:
            matmul_into(matmul, gradients.bias[:, None], exps.T, row_scale.to(x.dtype), add=accumulates)  # db = ŷ − t
        if gradients.x is not None:
            matmul_into(matmul, gradients.x, exps, weight)
            gradients.x.mul_(row_scale)  # dx = Wᵀ(ŷ − t)
        return terms.smoothing_scale[: len(x)]

    def _subtract_smoothing_term(self, operands: Operands, smoothing_scale: Tensor, gradients: Gradients) -> None:
        smoothing_targets = compute_smoothing_targets(operands)
        if gradients.weight is not None:
            gradients.weight.addr_(smoothing_targets, (operands.x * smoothing_scale[:, None]).sum(0), alpha=-1)
        if gradients.bias is not None:
            gradients.bias.addcmul_(smoothing_targets, smoothing_scale.sum(), value=-1)
        if gradients.x is not None:
            gradients.x.addr_(smoothing_scale, self.sum_smoothed_weights(operands), alpha=-1)

    def _allocate_gradients(self, row_state: RowState, operands: Operands, *, is_single_chunk: bool) -> Gradients:
        """Allocate the gradients in float32, except for a dW that one matmul makes final."""
        weight, needs_grad, losses = row_state.inputs.weight, row_state.needs_grad, row_state.losses
        assert weight is not None
        is_written_once = is_single_chunk and self.spec.options.label_smoothing == 0
        dw_dtype = row_state.get_gradient_dtype(weight) if is_written_once else losses.dtype
        allocate = losses.new_empty if row_state.row_count else losses.new_zeros
        return Gradients(
            x=allocate(operands.x.shape) if needs_grad.x else None,
            weight=allocate(operands.weight.shape, dtype=dw_dtype) if needs_grad.weight else None,
            bias=allocate(len(weight)) if needs_grad.bias else None,
        )
