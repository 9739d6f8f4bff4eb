"""The base class of the GPU schedules whose kernels compute Wx themselves, and so never pass over stored logits."""

import torch
from torch import Tensor

from .. import formula
from ..kernels.backend import Backend
from ..kernels.gpu import tuning
from ..kernels.gpu.matmul_launch import Operands, make_operands
from ..runtime import labels
from ..runtime.matmul import matmul_into
from ..runtime.records import NO_GRAD, Gradients, LossInputs, LossResult, LossSpec, SavedForBackward, count_classes
from .base import Schedule, make_uniform_precision
from .row_state import RowState
from .sizing import Precision

MAX_CLASSES = 2**28  # class indices are int32, and must stay well below `tiles.NO_COLUMN`


class GpuMatmulSchedule(Schedule):
    """The logits stay in registers, in float32. As in `RowChunks`, a large call drops its ignored rows.

    All shards must select the same schedule, so `supports` and `is_preferred` use the class count of all the shards,
    and `get_limits` does not depend on a shard's GPU.
    """

    has_unrounded_logits = True

    def __init__(self, inputs: LossInputs, spec: LossSpec, backend: Backend, *, can_defer: bool) -> None:
        super().__init__(inputs, spec, backend, can_defer=can_defer)
        self.may_synchronize = inputs.x.is_cuda and labels.is_sync_worthwhile(inputs, spec)

    @classmethod
    def supports(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        x = inputs.x
        if inputs.weight is None or inputs.target.ndim != 1 or spec.divergence is not None or x.numel() == 0:
            return False
        if inputs.target_classes is not None or (inputs.exclude is not None and spec.options.label_smoothing > 0):
            return False
        has_tiles = tuning.find_tile_key("softmax", spec.dtype.itemsize, x.shape[1], x.device) is not None
        return has_tiles and 1 < count_classes(inputs, spec) <= MAX_CLASSES

    @classmethod
    def is_preferred(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        limits = get_limits(inputs, spec)
        (row_count, feature_count), class_count = inputs.x.shape, count_classes(inputs, spec)
        max_features = limits.max_float32_features if spec.dtype == torch.float32 else limits.max_features
        is_large = class_count >= limits.min_classes and row_count * class_count >= limits.min_logits
        return is_large and feature_count <= max_features

    def select_precision(self, inputs: LossInputs) -> Precision:
        return make_uniform_precision(self.spec.dtype)

    def make_row_state(
        self, inputs: LossInputs, grad_output: Tensor | None, saved: SavedForBackward | None, row_indices: Tensor | None
    ) -> RowState:
        if row_indices is not None:
            inputs = inputs.select_rows(row_indices)
        return RowState(inputs, self, grad_output, saved, row_multiple=1)

    def prepare_operands(self, row_state: RowState) -> Operands:
        """Return the operands for all the selected rows. They may have more than D columns."""
        assert row_state.inputs.weight is not None
        x = row_state.get_features(slice(None), clears_ignored=self.spec.needs_grad != NO_GRAD)
        weight = row_state.inputs.weight.to(self.precision.operands)
        return make_operands(x, weight, row_state.row_args, self.spec.options)

    def make_gradient_result(self, row_state: RowState, gradients: Gradients) -> LossResult:
        """Return the result for `gradients`, whose dx and dW have the shapes of the operands."""
        dx, dw, feature_count = gradients.x, gradients.weight, row_state.inputs.x.shape[1]
        gradients = gradients._replace(
            x=None if dx is None else row_state.scatter_dx(dx[:, :feature_count].contiguous()),
            weight=None if dw is None else dw[:, :feature_count].contiguous(),
        )
        return row_state.make_result(gradients, SavedForBackward())

    def sum_smoothed_weights(self, operands: Operands) -> Tensor:
        """Return the float32 vector Σ u·W over the local classes, for the u of `compute_smoothing_targets`."""
        smoothing_targets = compute_smoothing_targets(operands)
        weight_sum = smoothing_targets.new_empty((1, operands.weight.shape[1]))
        matmul_into(self.backend.matmul, weight_sum, smoothing_targets[None], operands.weight)
        return weight_sum[0]


def get_limits(inputs: LossInputs, spec: LossSpec) -> tuning.GpuTuning:
    if spec.shard is not None:
        return tuning.TUNING_BY_CAPABILITY[tuning.DEFAULT_CAPABILITY]
    return tuning.get_tuning(inputs.x.device)


def compute_smoothing_targets(operands: Operands) -> Tensor:
    """Return u: the target t that label smoothing gives to each local class when it is not the label."""
    class_weight, class_count = operands.row_args.class_weight, operands.row_args.class_count
    if class_weight is None:
        class_weight = operands.weight.new_ones(len(operands.weight), dtype=torch.float32)
    return formula.compute_target(0.0, class_weight, operands.options.label_smoothing, class_count)


def has_separable_gradient(spec: LossSpec) -> bool:
    """Return whether the call needs gradients, and the logits' gradient has the form of `GradientTerms`.

    The entropy's gradient has another term, and a soft cap would multiply the smoothing term by its derivative.
    """
    has_capped_smoothing = spec.options.label_smoothing > 0 and spec.options.softcap is not None
    return spec.needs_grad != NO_GRAD and not spec.returns_all_outputs and not has_capped_smoothing
