"""The GPU schedule for up to 32 classes, in at most three launches. Its kernels are in kernels/gpu/few_classes.py."""

import torch
import triton.language as tl
from torch import Tensor

from ..kernels.backend import Backend
from ..kernels.gpu.few_classes import few_classes_kernel, reduce_partials_kernel
from ..kernels.gpu.launcher import KernelConfig, get_vector_alignment, make_kernel_args, use_device_of
from ..runtime.integers import ceil_div
from ..runtime.records import (
    Gradients,
    LossInputs,
    LossResult,
    LossSpec,
    RowSelection,
    SavedForBackward,
    count_local_classes,
)
from .base import make_uniform_precision
from .gpu_fused import GpuFusedSchedule
from .sizing import Precision

CLASS_BLOCK_SIZES = (16, 32)
MIN_FEATURES = 16  # the smallest inner size of `tl.dot`
# Each program accumulates a partial dW, and all programs' partial dW together should fit in the L2 cache.
PREFERRED_MAX_WEIGHT_ELEMENTS = 2**15
MAX_PROGRAMS = 256  # fixed, so that the order of the sums is the same on every GPU
BLOCK_ROWS = 64
REDUCE_BLOCK_SIZE = 128  # the number of elements of dW that each program of `reduce_partials_kernel` sums


class GpuFewClasses(GpuFusedSchedule):
    """The schedule that computes the logits, the loss and the gradients of a head with few classes in one kernel.

    Forward saves no logits. The kernel is memory-bound on x, so recomputing the logits in backward adds no time.
    """

    def __init__(self, inputs: LossInputs, spec: LossSpec, backend: Backend, *, can_defer: bool) -> None:
        super().__init__(inputs, spec, backend, can_defer=can_defer)
        self.program_count = min(ceil_div(self.row_count, BLOCK_ROWS), MAX_PROGRAMS)
        self.block_classes = next(size for size in CLASS_BLOCK_SIZES if self.class_count <= size)
        constants = {
            "FEATURE_ALIGNMENT": get_vector_alignment(self.feature_count),
            # The small entries of ŷ − t would underflow in float16.
            "OPERAND_DTYPE": tl.bfloat16 if spec.dtype == torch.bfloat16 else tl.float32,
            "BLOCK_ROWS": BLOCK_ROWS,
            "BLOCK_CLASSES": self.block_classes,
            "BLOCK_FEATURES": self._get_block_features(inputs.x),
        }
        # Each warp computes 16 x 16 logits; more warps would repeat the same matmuls.
        options = {"num_warps": BLOCK_ROWS * self.block_classes // 256, "num_stages": 3, "maxnreg": 255}
        self.loss_config = KernelConfig(few_classes_kernel, constants, options)
        constants = {"BLOCK_CLASSES": self.block_classes, "BLOCK_SIZE": REDUCE_BLOCK_SIZE}
        self.reduce_config = KernelConfig(reduce_partials_kernel, constants, {"num_warps": 1})

    @classmethod
    def supports(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        if inputs.weight is None or spec.dtype == torch.float64:
            return False
        class_count, feature_count = inputs.weight.shape
        return class_count <= CLASS_BLOCK_SIZES[-1] and feature_count >= MIN_FEATURES and super().supports(inputs, spec)

    @classmethod
    def is_preferred(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        return count_local_classes(inputs) * inputs.x.shape[1] <= PREFERRED_MAX_WEIGHT_ELEMENTS

    def select_precision(self, inputs: LossInputs) -> Precision:
        return make_uniform_precision(torch.float32)

    def _get_block_features(self, x: Tensor) -> int:
        """Return the number of features that a program loads at once: as many as its registers hold."""
        if self.feature_count * x.itemsize % 16:  # unaligned rows need an address register for each element
            return 16
        return 64 if self.spec.dtype == x.dtype == torch.bfloat16 else 32

    def _run(
        self, inputs: LossInputs, grad_output: Tensor | None, saved: SavedForBackward | None, row_indices: Tensor | None
    ) -> LossResult:
        if row_indices is not None and inputs.target.ndim == 2:  # the kernel gathers x and labels, but not soft targets
            inputs = inputs.select_rows(row_indices)
            row_indices = None
        assert inputs.weight is not None
        x, weight = inputs.x.contiguous(), inputs.weight.contiguous()
        call = self.prepare_call(inputs._replace(x=x, weight=weight), grad_output, saved, row_indices)
        kernel_args = make_kernel_args(
            call.row_args,
            self.spec.options,
            torch.float32,
            self.class_count,
            divisor=call.divisor,
            row_indices=row_indices,
        )
        has_grad_output = grad_output is not None
        dx = dw = db = partial_dw = None
        if call.needs_grad.x:
            dx_dtype = x.dtype if has_grad_output else self.accumulation_dtype
            dx = x.new_empty((self.row_count, self.feature_count), dtype=dx_dtype)
        if call.needs_grad.weight:
            dw = self.allocate_gradient(weight, has_grad_output=has_grad_output)
            # `call.divisor` supplies only the device and the accumulation dtype.
            partial_dw = call.divisor.new_empty((self.program_count, self.class_count, self.feature_count))
        if call.needs_grad.bias and inputs.bias is not None:
            db = self.allocate_gradient(inputs.bias, has_grad_output=has_grad_output)
        partial_db_and_loss = call.divisor.new_empty((self.program_count, 2 * self.block_classes))

        with use_device_of(x):
            self.compute_divisor(call, kernel_args)  # checks the labels and fills `call.divisor`, unless it was saved
            call.launcher(
                "loss",  # the key under which the launcher caches the compiled kernel
                self.loss_config,
                self.program_count,
                x_ptr=x,
                weight_ptr=weight,
                dx_ptr=dx,
                partial_dw_ptr=partial_dw,
                partial_db_and_loss_ptr=partial_db_and_loss,
                feature_count=self.feature_count,
                row_count=self.row_count,
                args=kernel_args,
            )
            dw_size = self.class_count * self.feature_count
            call.launcher(
                "reduce",
                self.reduce_config,
                1 if dw is None else ceil_div(dw_size, REDUCE_BLOCK_SIZE),
                partial_dw_ptr=partial_dw,
                partial_db_and_loss_ptr=partial_db_and_loss,
                partial_count=self.program_count,
                dw_ptr=dw,
                dw_size=dw_size,
                db_ptr=db,
                class_count=self.class_count,
                loss_ptr=None if self.has_loss_per_row else call.loss,
                divisor_ptr=call.divisor,
            )
        to_save = SavedForBackward(selection=RowSelection(self.row_count, call.divisor)) if call.is_deferred else None
        return LossResult(call.loss, Gradients(x=dx, weight=dw, bias=db), call.statistics, to_save)
