"""The flash schedule: the loss and all its gradients with no logits in memory, for few features and many classes.

Forward is attention with W as both the keys and the values. It gives each row's `SoftmaxState` and Σ ŷ·W, from which
dx follows. Backward recomputes each tile of logits for dW and db. That is four matmuls.
"""

import torch
from torch import Tensor

from ..kernels.backend import Backend
from ..kernels.gpu import matmul_launch, tuning
from ..kernels.gpu.matmul_launch import SoftmaxSums
from ..runtime.records import NO_GRADIENTS, Gradients, LossInputs, LossResult, LossSpec, SavedForBackward
from . import deferral
from .gpu_matmul import GpuMatmulSchedule, get_limits, has_separable_gradient


class GpuFlash(GpuMatmulSchedule):
    """Deferring costs no extra matmul and avoids a float32 dW, so the gradients are deferred whenever possible."""

    def __init__(self, inputs: LossInputs, spec: LossSpec, backend: Backend, *, can_defer: bool) -> None:
        super().__init__(inputs, spec, backend, can_defer=can_defer)
        self.max_deferred_rows = deferral.UNLIMITED_ROWS if can_defer else deferral.DISABLED_ROW_LIMIT
        self.defers_gradients = can_defer

    @classmethod
    def supports(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        if not (has_separable_gradient(spec) and super().supports(inputs, spec)):
            return False
        return tuning.find_tile_key("dw", spec.dtype.itemsize, inputs.x.shape[1], inputs.x.device) is not None

    @classmethod
    def is_preferred(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        max_features = get_limits(inputs, spec).max_flash_features
        return inputs.x.shape[1] <= max_features and super().is_preferred(inputs, spec)

    def _run(
        self, inputs: LossInputs, grad_output: Tensor | None, saved: SavedForBackward | None, row_indices: Tensor | None
    ) -> LossResult:
        needs_grad = self.spec.needs_grad
        if saved is not None and (saved.row_summary is None or (needs_grad.x and saved.logits is None)):
            saved = SavedForBackward(selection=saved.selection)  # the sums are recomputed, and the state with them
        row_state = self.make_row_state(inputs, grad_output, saved, row_indices)
        if saved is not None and saved.row_summary is not None:
            operands, sums = self.prepare_operands(row_state), SoftmaxSums(saved.row_summary, weighted_sum=saved.logits)
        else:
            row_state.allocate_state_buffer()
            operands = self.prepare_operands(row_state)
            sums = matmul_launch.compute_softmax(
                operands,
                self.spec.shard,
                needs_summary=True,
                needs_scale_sums=needs_grad.scales,
                needs_weighted_sum=needs_grad.x,
            )
            if row_state.is_deferred:
                to_save = SavedForBackward(logits=sums.weighted_sum, row_summary=sums.summary)
                return row_state.make_result(NO_GRADIENTS, to_save)
            operands = operands.reuse_state()

        assert inputs.weight is not None and sums.summary is not None
        terms = matmul_launch.compute_gradient_terms(operands, sums.summary)
        dx = dw = db = None
        if needs_grad.weight:
            dw = torch.empty_like(operands.weight, dtype=row_state.get_gradient_dtype(inputs.weight))
        if needs_grad.bias:
            db = row_state.losses.new_empty(len(inputs.weight))
        if dw is not None or db is not None:
            matmul_launch.compute_weight_gradients(operands, terms, dw, db)
        if sums.weighted_sum is not None:
            dx = torch.empty_like(sums.weighted_sum, dtype=row_state.get_gradient_dtype(inputs.x))
            smoothing_sum = self.sum_smoothed_weights(operands) if self.spec.options.label_smoothing else None
            matmul_launch.compute_input_gradient(operands, terms, sums.weighted_sum, smoothing_sum, dx)
        return self.make_gradient_result(row_state, Gradients(x=dx, weight=dw, bias=db))
