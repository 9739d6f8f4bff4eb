"""The GPU schedule for logits that fit in one chunk. It runs cuBLAS, a row kernel and `finalize_loss_kernel`."""

from functools import partial

import torch
from torch import Tensor

from ..kernels.backend import Backend
from ..kernels.gpu import finalize, row_launch
from ..kernels.gpu.common import GpuKernelArgs
from ..kernels.gpu.launcher import make_kernel_args, use_device_of
from ..runtime import labels, memory
from ..runtime.integers import ceil_div, round_up
from ..runtime.matmul import matmul_into
from ..runtime.records import Gradients, LossInputs, LossResult, LossSpec, RowSelection, SavedForBackward
from .base import make_uniform_precision
from .gpu_fused import NO_DW_RECOMPUTATION, GpuCall, GpuFusedSchedule
from .loss_scaling import compute_fp16_loss_scale, scale_gradients_in_place
from .sizing import Precision


class GpuSingleChunk(GpuFusedSchedule):
    """A schedule that is equivalent to one iteration of the loop in `row_chunks.py`, in fewer launches.

    `finalize_loss_kernel` replaces the small torch operators that check the labels and reduce the losses in that loop.
    """

    def __init__(self, inputs: LossInputs, spec: LossSpec, backend: Backend, *, can_defer: bool) -> None:
        super().__init__(inputs, spec, backend, can_defer=can_defer)
        self.logit_stride = round_up(self.class_count, 16)  # aligned for cuBLAS and for vector loads

    @classmethod
    def supports(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        # ŷ − t overwrites the logits and is then a matmul operand, so the logits must have the operands' dtype.
        has_upcast_logits = inputs.weight is not None and spec.upcast_logits and spec.dtype.itemsize == 2
        return not has_upcast_logits and super().supports(inputs, spec)

    @classmethod
    def is_preferred(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        if inputs.weight is None:
            return True
        logit_bytes = len(inputs.x) * len(inputs.weight) * spec.dtype.itemsize
        # If `is_sync_worthwhile`, `RowChunks` is faster: dropping the ignored rows outweighs its GPU synchronisation.
        return logit_bytes <= memory.GPU_CHUNK_BYTES and not labels.is_sync_worthwhile(inputs, spec)

    def select_precision(self, inputs: LossInputs) -> Precision:
        return make_uniform_precision(self.spec.dtype)

    def _run(
        self, inputs: LossInputs, grad_output: Tensor | None, saved: SavedForBackward | None, row_indices: Tensor | None
    ) -> LossResult:
        if row_indices is not None:
            inputs = inputs.select_rows(row_indices)
        call = self.prepare_call(inputs, grad_output, saved, row_indices=None)
        spec, row_args, divisor = self.spec, call.row_args, call.divisor
        has_grad_output = grad_output is not None
        if call.is_deferred:  # store each row's `SoftmaxState`, for backward to reuse
            row_args = labels.attach_state_buffer(row_args, row_args.losses)  # type: ignore[arg-type]
        if saved is not None:
            row_args = labels.attach_saved_state(row_args, saved)
        loss_scale = None
        if spec.dtype == torch.float16 and inputs.weight is not None and any(call.needs_grad) and not has_grad_output:
            # A power of two that keeps ŷ − t from underflowing in float16. The gradients are divided by it below.
            loss_scale = compute_fp16_loss_scale(inputs, spec)
            row_args = row_args._replace(row_weight=loss_scale)
        should_divide_gradient = any(call.needs_grad) and loss_scale is None and spec.options.reduction == "mean"
        kernel_args = make_kernel_args(
            row_args, spec.options, spec.dtype, self.class_count, divisor=divisor if should_divide_gradient else None
        )

        with use_device_of(inputs.x):
            if should_divide_gradient:
                self.compute_divisor(call, kernel_args)
            if inputs.weight is None:  # x holds the logits, so dx = ŷ − t
                logits = None
                dx = self.allocate_gradient(inputs.x, has_grad_output=has_grad_output) if call.needs_grad.x else None
                x = row_launch.ensure_aligned(inputs.x.contiguous())
                row_launch.launch_row_kernel(call.launcher, x, dx, kernel_args)
                gradients = Gradients(x=dx)
                self._launch_finalize_kernel(call, kernel_args, NO_DW_RECOMPUTATION, is_backward=saved is not None)
            else:
                logits, gradients = self._run_linear(call, kernel_args, inputs, saved, has_grad_output=has_grad_output)
        if loss_scale is not None:
            scale_gradients_in_place(gradients, 1 / (loss_scale * divisor))
        to_save = None
        if call.is_deferred:
            to_save = SavedForBackward(logits, RowSelection(self.row_count, divisor), row_args.state)
        return LossResult(call.loss, gradients, call.statistics, to_save)

    def _run_linear(
        self,
        call: GpuCall,
        kernel_args: GpuKernelArgs,
        inputs: LossInputs,
        saved: SavedForBackward | None,
        *,
        has_grad_output: bool,
    ) -> tuple[Tensor, Gradients]:
        """Return the logit buffer and the gradients. The buffer holds Wx, or ŷ − t if any gradient was computed."""
        assert inputs.weight is not None
        matmul = partial(matmul_into, self.backend.matmul)
        needs_grad, dtype = call.needs_grad, self.spec.dtype
        logit_buffer = None if saved is None else saved.logits
        # Under autocast these casts copy, so each tensor is cast only if a matmul reads it.
        x = inputs.x.to(dtype) if logit_buffer is None or needs_grad.weight else inputs.x
        weight = inputs.weight.to(dtype) if logit_buffer is None or needs_grad.x else inputs.weight
        if logit_buffer is None:
            logit_buffer = x.new_empty((self.row_count, self.logit_stride))
            matmul(logit_buffer[:, : self.class_count], x, weight.T)  # Wx; the row kernel adds the bias
        grad_logits = row_launch.ensure_aligned(logit_buffer)[:, : self.class_count]
        # `grad_logits` holds Wx at first. If any gradient is needed, the row kernel overwrites it with ŷ − t.
        row_launch.launch_row_kernel(call.launcher, grad_logits, grad_logits if any(needs_grad) else None, kernel_args)

        dx = dw = db = None
        dw_arguments = NO_DW_RECOMPUTATION
        if needs_grad.weight:
            dw = self.allocate_gradient(inputs.weight, has_grad_output=has_grad_output)
            matmul(dw, grad_logits.T, x)  # dW = (ŷ − t)xᵀ
            if kernel_args.soft_targets_ptr is None:  # a non-finite x in an ignored row makes dW NaN
                dw_arguments = dict(
                    x_ptr=x,
                    x_row_stride=x.stride(0),
                    x_column_stride=x.stride(1),
                    feature_count=self.feature_count,
                    grad_logits_ptr=grad_logits,
                    grad_logits_stride=self.logit_stride,
                    dw_ptr=dw,
                )
        if needs_grad.bias and inputs.bias is not None:
            db = self.allocate_gradient(inputs.bias, has_grad_output=has_grad_output)
            torch.sum(grad_logits, 0, dtype=db.dtype, out=db)  # db = ŷ − t, accumulated in float32 or float64
        if needs_grad.x:
            dx = self.allocate_gradient(inputs.x, has_grad_output=has_grad_output)
            matmul(dx, grad_logits, weight)  # dx = Wᵀ(ŷ − t)
        self._launch_finalize_kernel(call, kernel_args, dw_arguments, is_backward=saved is not None)
        return logit_buffer, Gradients(x=dx, weight=dw, bias=db)

    def _launch_finalize_kernel(
        self, call: GpuCall, kernel_args: GpuKernelArgs, dw_arguments: dict[str, object], *, is_backward: bool
    ) -> None:
        """Launch `finalize_loss_kernel`, if it has any work.

        Unless `is_backward`, the kernel checks the labels and reduces the losses. Unless `dw_arguments` is
        `NO_DW_RECOMPUTATION`, it recomputes the columns of dW that a non-finite x in an ignored row has made NaN.
        """
        may_recompute_dw = dw_arguments is not NO_DW_RECOMPUTATION
        if is_backward and not may_recompute_dw:
            return
        call.launcher(
            "finalize",
            self.finalize_config,
            ceil_div(self.feature_count, finalize.BLOCK_FEATURES.value) if may_recompute_dw else 1,
            args=kernel_args,
            row_count=self.row_count,
            divisor_ptr=None if is_backward else call.divisor,
            loss_ptr=None if is_backward or self.has_loss_per_row else call.loss,
            **dw_arguments,
        )
