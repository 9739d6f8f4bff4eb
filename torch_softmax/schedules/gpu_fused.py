"""The base class of the GPU schedules for small calls, whose time is mostly kernel launch and Python overhead."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.backend import Backend
from ..kernels.gpu import finalize, row_launch
from ..kernels.gpu.common import GpuKernelArgs
from ..kernels.gpu.launcher import KernelConfig, KernelLauncher, get_alignment_flags
from ..runtime import labels
from ..runtime.records import (
    NO_GRAD,
    LossInputs,
    LossSpec,
    NeedsGrad,
    RowKernelArgs,
    RowStatistics,
    SavedForBackward,
    count_local_classes,
    get_accumulation_dtype,
    to_contiguous,
)
from .base import Schedule, has_only_basic_options

# Triton drops device asserts unless it compiles for debugging.
_ASSERT_OPTIONS = {"num_warps": 8, "debug": True, "sanitize_overflow": False}
# The arguments that disable the recomputation of dW in `finalize_loss_kernel`.
NO_DW_RECOMPUTATION: dict[str, object] = dict(
    x_ptr=None,
    x_row_stride=0,
    x_column_stride=0,
    feature_count=0,
    grad_logits_ptr=None,
    grad_logits_stride=0,
    dw_ptr=None,
)


class GpuCall(NamedTuple):
    """The launcher, the settings and the output buffers of one forward or backward pass."""

    launcher: KernelLauncher  # caches the kernels that are compiled for this pass's alignments and optional tensors
    needs_grad: NeedsGrad  # the gradients that this pass computes
    is_deferred: bool  # whether this is a forward pass that defers the gradients to backward
    row_args: RowKernelArgs
    statistics: RowStatistics | None  # None in backward, and if `spec.returns_stats` is False
    divisor: Tensor  # 0-d: the denominator of the mean with `reduction="mean"`, and otherwise 1
    has_saved_divisor: bool  # whether forward saved `divisor`; if False, `finalize_loss_kernel` must compute it
    loss: Tensor  # with `reduction="none"`, each row's loss; otherwise a 0-d buffer for the reduced loss


class GpuFusedSchedule(Schedule):
    """The base class of the schedules that compute a call in a few kernel launches.

    These schedules never synchronise with the GPU. Dropping the ignored rows would require a synchronisation, so the
    kernels mask those rows instead.
    """

    def __init__(self, inputs: LossInputs, spec: LossSpec, backend: Backend, *, can_defer: bool) -> None:
        super().__init__(inputs, spec, backend, can_defer=can_defer)
        self.row_count, self.feature_count = inputs.x.shape
        self.class_count = count_local_classes(inputs)
        self.accumulation_dtype = get_accumulation_dtype(spec.dtype)
        self.has_loss_per_row = spec.options.reduction == "none"
        constants = {"IS_MEAN": spec.options.reduction == "mean"}
        self.finalize_config = KernelConfig(finalize.finalize_loss_kernel, constants, _ASSERT_OPTIONS)
        self._launchers: dict[Hashable, KernelLauncher] = defaultdict(KernelLauncher)

    @classmethod
    def supports(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        options = spec.options
        has_float_options = options.label_smoothing or options.logit_scale != 1 or options.softcap or options.z_loss
        if spec.dtype == torch.float64 and has_float_options:  # Triton would round these options to float32
            return False
        has_supported_shape = inputs.x.numel() > 0 and row_launch.is_supported_class_count(count_local_classes(inputs))
        # `has_only_basic_options` requires an unsharded cross-entropy with no `chunk_size`, `label_offset`, tensor
        # scales or trainable targets.
        return has_supported_shape and has_only_basic_options(inputs, spec)

    def prepare_call(
        self, inputs: LossInputs, grad_output: Tensor | None, saved: SavedForBackward | None, row_indices: Tensor | None
    ) -> GpuCall:
        x, target, spec, dtype = inputs.x, inputs.target, self.spec, self.accumulation_dtype
        if x.is_cpu and saved is None:
            # CPU tensors run in Triton's interpreter, which has no device assert to report an out-of-range label.
            # `select_all_rows` is called only because it raises an IndexError for such a label; its result is unused.
            labels.select_all_rows(inputs if row_indices is None else inputs.select_rows(row_indices), spec)
        row_args = RowKernelArgs(
            class_count=self.class_count,
            bias=None if inputs.bias is None else inputs.bias.contiguous(),  # the kernels upcast it
            class_weight=inputs.class_weight,
            labels=target if target.ndim == 1 else None,
            soft_targets=to_contiguous(target, dtype) if target.ndim == 2 else None,
        )
        if grad_output is not None:
            grad_output = to_contiguous(grad_output, dtype)
            if grad_output.ndim == 2:  # one column for each field of `RowOutputs`
                row_args = row_args._replace(grad_outputs=grad_output)
            else:
                row_args = row_args._replace(row_weight=grad_output)
        losses = x.new_empty(self.row_count, dtype=dtype)
        statistics = RowStatistics.allocate(x, self.row_count, spec) if spec.returns_stats and saved is None else None
        is_deferred = grad_output is None and self.defers_gradients
        saved_divisor = None if saved is None or saved.selection is None else saved.selection.divisor
        alignment_flags = get_alignment_flags(
            x,
            inputs.weight,
            row_args.bias,
            row_args.labels,
            row_args.soft_targets,
            row_args.class_weight,
            grad_output,
            row_indices,
        )
        grad_output_ndim = None if grad_output is None else grad_output.ndim
        # Each combination of these values specialises the kernels differently, so it gets its own launcher.
        variant = alignment_flags, grad_output_ndim, saved is None, saved_divisor is None
        return GpuCall(
            launcher=self._launchers[variant],
            needs_grad=NO_GRAD if is_deferred else spec.needs_grad,
            is_deferred=is_deferred,
            row_args=labels.attach_output_buffers(row_args, losses, statistics),
            statistics=statistics,
            divisor=saved_divisor if isinstance(saved_divisor, Tensor) else losses.new_empty(()),
            has_saved_divisor=saved_divisor is not None,
            loss=losses if self.has_loss_per_row else losses.new_empty(()),
        )

    def compute_divisor(self, call: GpuCall, kernel_args: GpuKernelArgs) -> None:
        """Check the labels and fill `call.divisor`, unless `call.has_saved_divisor` is True."""
        if not call.has_saved_divisor:
            arguments = dict(args=kernel_args, row_count=self.row_count, divisor_ptr=call.divisor, loss_ptr=None)
            call.launcher("labels", self.finalize_config, 1, **arguments, **NO_DW_RECOMPUTATION)

    def allocate_gradient(self, input_tensor: Tensor, *, has_grad_output: bool) -> Tensor:
        """Return an uninitialised, contiguous buffer for the gradient of `input_tensor`.

        With `has_grad_output`, the buffer has the dtype of `input_tensor`. Otherwise it has the accumulation dtype,
        because backward has yet to multiply the gradient by `grad_output`.
        """
        dtype = input_tensor.dtype if has_grad_output else self.accumulation_dtype
        return torch.empty_like(input_tensor, dtype=dtype, memory_format=torch.contiguous_format)
