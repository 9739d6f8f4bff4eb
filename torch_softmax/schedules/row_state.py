"""The per-row inputs and output buffers of one pass, which `RowChunks` and `ClassBlocks` both use."""

import torch
from torch import Tensor

from .. import formula
from ..runtime import labels, row_outputs
from ..runtime.records import (
    NO_GRAD,
    SCALE_COLUMNS,
    Gradients,
    LossInputs,
    LossResult,
    RowKernelArgs,
    RowSelection,
    RowStatistics,
    SavedForBackward,
    get_accumulation_dtype,
)
from .base import Schedule
from .loss_scaling import compute_fp16_loss_scale, scale_gradients_in_place

# The outputs of an ignored row, which equal those computed from `formula.make_ignored_state()`.
_IGNORED_OUTPUTS = formula.RowOutputs(loss=0.0, nll=0.0, entropy=0.0, logsumexp=0.0)


class RowState:
    """The state of one forward or backward pass over the selected rows.

    The selected rows are all N rows of the call, except for any ignored rows that were dropped. `row_args` describes
    the selected rows to a kernel, and `make_result` scatters their results back among all N rows.
    """

    def __init__(
        self,
        inputs: LossInputs,
        schedule: Schedule,
        grad_output: Tensor | None,
        saved: SavedForBackward | None,
        *,
        row_multiple: int,
    ) -> None:
        spec = schedule.spec
        self.inputs = inputs
        self.schedule = schedule
        self.saved = saved
        self.selection = self._select_rows(row_multiple)
        self.row_count = self.selection.row_count
        self.has_grad_output = grad_output is not None  # if True, the gradients are not scaled afterwards
        self.is_deferred = grad_output is None and self.row_count <= schedule.max_deferred_rows
        self.needs_grad = NO_GRAD if self.is_deferred else spec.needs_grad

        returns_stats = spec.returns_stats and saved is None
        self.statistics = RowStatistics.allocate(inputs.x, self.row_count, spec) if returns_stats else None
        self.losses = inputs.x.new_empty(self.row_count, dtype=get_accumulation_dtype(spec.dtype))
        self.row_args = self._make_row_args(grad_output)
        self._gradient_factor: Tensor | None = None  # applies the row weight and undoes the float16 loss scale
        if schedule.precision.operands == torch.float16 and any(self.needs_grad) and grad_output is None:
            loss_scale = compute_fp16_loss_scale(inputs, spec)
            self._gradient_factor = self.row_args.row_weight / loss_scale
            self.row_args = self.row_args._replace(row_weight=loss_scale)

    def allocate_state_buffer(self) -> None:
        """Make the kernels store each row's `SoftmaxState`, which `make_result` then saves for backward."""
        self.row_args = labels.attach_state_buffer(self.row_args, self.losses)

    def get_row_indices(self, row_range: slice) -> slice | Tensor:
        """Return the indices, among the N rows of the call, of the selected rows in `row_range`."""
        return row_range if self.selection.row_indices is None else self.selection.row_indices[row_range]

    def gather_rows(self, matrix: Tensor, row_range: slice) -> Tensor:
        """Return the selected rows in `row_range` from a `matrix` that has all N rows."""
        row_indices = self.get_row_indices(row_range)
        return matrix[row_indices] if isinstance(row_indices, slice) else matrix.index_select(0, row_indices)

    def get_features(self, row_range: slice, *, clears_ignored: bool = False) -> Tensor:
        """Return x for the selected rows in `row_range`, in the matmul dtype.

        If `clears_ignored` or dW is needed, any ignored rows among them are replaced with zeros.
        """
        x = self.gather_rows(self.inputs.x, row_range).to(self.schedule.precision.operands)
        if (
            self.selection.has_ignored
            and (clears_ignored or self.needs_grad.weight)
            and self.row_args.labels is not None
        ):
            is_valid = self.row_args.labels[row_range] != self.schedule.spec.options.ignore_index
            return torch.where(is_valid[:, None], x, 0)  # a NaN in an ignored row must not reach dW
        return x

    def get_gradient_dtype(self, input_tensor: Tensor) -> torch.dtype:
        """Return the dtype of `input_tensor` if its gradient is final, and otherwise the accumulation dtype."""
        return input_tensor.dtype if self.has_grad_output else self.losses.dtype

    def scatter_dx(self, dx: Tensor) -> Tensor:
        """Expand the selected rows' `dx` to the shape of x, in the dtype from `get_gradient_dtype`."""
        x, row_indices = self.inputs.x, self.selection.row_indices
        dx = dx.to(self.get_gradient_dtype(x))
        return dx if row_indices is None else dx.new_zeros(x.shape).index_copy_(0, row_indices, dx)

    def make_result(
        self, gradients: Gradients, saved: SavedForBackward, teacher_row_args: RowKernelArgs | None = None
    ) -> LossResult:
        """Return the result after the last chunk. `gradients` holds the matmuls' results, and `saved` any logits."""
        row_args = self.row_args
        if row_args.grad_label_offset is not None:
            gradients = gradients._replace(label_offset=self._scatter_rows(row_args.grad_label_offset, 0.0))
        if row_args.grad_scales is not None:
            model_args = [row_args] if teacher_row_args is None else [row_args, teacher_row_args]
            grad_scales = [args.grad_scales.sum(0) for args in model_args if args.grad_scales is not None]
            gradients = gradients._replace(scales=torch.stack(grad_scales))
        if self.saved is not None:
            return LossResult(self.losses, gradients)
        if self._gradient_factor is not None:
            scale_gradients_in_place(gradients, self._gradient_factor)

        loss = labels.reduce_losses(self.losses, self.schedule.spec.options.reduction, self.selection.divisor)
        if loss.ndim:
            loss = self._scatter_rows(loss, _IGNORED_OUTPUTS.loss)
        statistics = self.statistics
        if statistics is not None:
            state, target_count = statistics.state, 0
            if row_args.target_classes is not None:
                statistics = row_outputs.append_targets(statistics, row_args)
                target_count = row_args.target_classes.shape[1]
            statistics = RowStatistics(
                outputs=self._scatter_rows(statistics.outputs, _IGNORED_OUTPUTS + (0.0,) * target_count),
                state=None if state is None else self._scatter_rows(state, formula.make_ignored_state()),
                ranks=self._scatter_rows(statistics.ranks, formula.make_ignored_ranks() + (-1,) * target_count),
            )
        if not self.is_deferred:
            return LossResult(loss, gradients, statistics)
        return LossResult(loss, gradients, statistics, saved._replace(selection=self.selection, state=row_args.state))

    def _select_rows(self, row_multiple: int) -> RowSelection:
        inputs, spec = self.inputs, self.schedule.spec
        if self.saved is not None and self.saved.selection is not None:
            return self.saved.selection
        selection = labels.select_all_rows(inputs, spec)
        if not selection.has_ignored or inputs.weight is None:
            return selection
        # On a GPU, finding the ignored rows synchronises, which is not allowed during CUDA graph capture.
        if inputs.x.is_cpu or (self.schedule.may_synchronize and labels.can_synchronize()):
            return labels.drop_ignored_rows(inputs, spec, selection, row_multiple)
        return selection

    def _make_row_args(self, grad_output: Tensor | None) -> RowKernelArgs:
        spec, row_indices, saved = self.schedule.spec, self.selection.row_indices, self.saved
        row_args = labels.make_row_args(self.inputs, spec, self.selection.divisor, grad_output)
        if row_indices is not None:
            row_args = row_args.select_rows(row_indices)
        row_args = labels.attach_output_buffers(row_args, self.losses, self.statistics)
        if (classes := row_args.target_classes) is not None:
            row_args = row_args._replace(
                target_logits=torch.empty_like(classes, dtype=self.losses.dtype),
                target_ranks=None if self.statistics is None else torch.empty_like(classes),
            )
        if self.needs_grad.label_offset:
            row_args = row_args._replace(grad_label_offset=torch.zeros_like(self.losses))
        if self.needs_grad.scales:
            row_args = row_args._replace(grad_scales=self.losses.new_zeros((self.row_count, len(SCALE_COLUMNS))))
        if spec.shard is not None:  # `bias` has only this shard's classes already, so it must not be sliced again
            row_args = row_args.select_classes(spec.shard.class_range)._replace(bias=row_args.bias)
        if saved is None:
            return row_args
        # Without `saved.selection`, `saved.state` has all N rows.
        if saved.state is not None and saved.selection is None and row_indices is not None:
            saved = saved._replace(state=saved.state[row_indices])
        return labels.attach_saved_state(row_args, saved)

    def _scatter_rows(self, values: Tensor, fill_value: float | tuple[float, ...]) -> Tensor:
        """Expand the selected rows' `values` to all N rows, with `fill_value` in the dropped ones."""
        if self.selection.row_indices is None:
            return values
        fill_row = torch.tensor(fill_value, dtype=values.dtype, device="cpu").to(values.device, non_blocking=True)
        return fill_row.expand(len(self.inputs.x), *fill_row.shape).index_copy(0, self.selection.row_indices, values)
