"""The base class of the CPU schedules that run the whole loop of `row_chunks.py` in one Numba kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.backend import Backend
from ..kernels.cpu import cross_entropy, scratch, threads
from ..kernels.cpu.common import STATUS_INVALID_LABEL, FusedLossArgs
from ..kernels.cpu.compiler import CompiledKernel
from ..kernels.cpu.kernel_args import get_address
from ..kernels.cpu.threads import get_task_count
from ..runtime import memory
from ..runtime.labels import make_label_error
from ..runtime.private_api import allocate_on_cpu
from ..runtime.records import (
    NO_GRADIENTS,
    Gradients,
    LossInputs,
    LossResult,
    LossSpec,
    RowStatistics,
    SavedForBackward,
    count_local_classes,
    get_accumulation_dtype,
    to_contiguous,
)
from .base import Schedule, has_only_basic_options, make_uniform_precision
from .sizing import Precision

CACHE_BYTES = 512 * 1024  # one core's L2 cache. A W up to this size, or an x up to twice it, is treated as cached
MIN_GRADIENT_ELEMENTS_PER_THREAD = 256  # the matmul for a smaller dx or dW cannot use every thread
# A kernel that sums sequentially over all the rows, or all the classes, is preferred only if the sum has at most this
# many terms, because longer float32 sums lose precision.
MAX_SUM_LENGTH = 1024
MIN_TASK_WORK_PER_REGION = 150_000  # multiply-adds for each task, each time that the threads are woken: about 10 µs
ROW_KERNEL_WORK_PER_LOGIT = 64  # the row kernel takes about as long for each logit as this many multiply-adds
# Maps `grad_output.ndim` to the field of `FusedLossArgs` that receives the address of `grad_output`.
_GRAD_OUTPUT_FIELDS = {0: "grad_loss", 1: "row_weights", 2: "grad_outputs"}


class ProblemSizes(NamedTuple):
    """The sizes by which a kernel is selected. Bytes are in the accumulation dtype."""

    row_count: int
    class_count: int
    x_bytes: int
    weight_bytes: int
    logit_bytes: int
    min_parallel_grad_bytes: int  # threads split a matmul's output, so a dx or dW below this size leaves threads idle


def get_problem_sizes(inputs: LossInputs, spec: LossSpec) -> ProblemSizes:
    row_count, feature_count = inputs.x.shape
    class_count = count_local_classes(inputs)
    itemsize = get_accumulation_dtype(spec.dtype).itemsize
    return ProblemSizes(
        row_count=row_count,
        class_count=class_count,
        x_bytes=row_count * feature_count * itemsize,
        weight_bytes=class_count * feature_count * itemsize,
        logit_bytes=row_count * class_count * itemsize,
        min_parallel_grad_bytes=MIN_GRADIENT_ELEMENTS_PER_THREAD * torch.get_num_threads() * itemsize,
    )


def has_16_bit_x(inputs: LossInputs) -> bool:
    return inputs.x.itemsize == 2


def needs_large_weight_copy(inputs: LossInputs, spec: LossSpec) -> bool:
    """Return whether a fused kernel would copy a W that exceeds the cache. `RowChunks` reads W in place."""
    weight, itemsize = inputs.weight, get_accumulation_dtype(spec.dtype).itemsize
    if weight is None or weight.numel() * itemsize <= CACHE_BYTES:
        return False
    return weight.itemsize != itemsize or not weight.is_contiguous()


class CpuFusedSchedule(Schedule):
    """A schedule that computes the loss and its gradients in one call of a Numba kernel.

    Python's overhead exceeds a small kernel's run time. So the kernel arguments that depend only on the spec and the
    shapes are set once, in `template`, which each call copies.
    """

    kernel: CompiledKernel
    scratch_bytes: int
    logit_stride: int  # between rows of the saved logits, in elements
    reads_rows_in_place: bool  # whether the kernel itself gathers the rows in `row_indices` and upcasts a bfloat16 x
    parallel_region_count: int  # the number of times that the kernel wakes the threads in a small call

    def __init__(
        self, inputs: LossInputs, spec: LossSpec, backend: Backend, template: FusedLossArgs, *, can_defer: bool
    ) -> None:
        super().__init__(inputs, spec, backend, can_defer=can_defer)
        self.row_count, self.feature_count = inputs.x.shape
        self.class_count = count_local_classes(inputs)
        self.dtype = self.precision.operands
        self.has_loss_per_row = spec.options.reduction == "none"

        self.template = template
        template.set_options(spec.options)
        template.is_mean = spec.options.reduction == "mean"
        template.x_is_bfloat16 = inputs.x.dtype == torch.bfloat16 and self.reads_rows_in_place
        self.x_dtype = torch.bfloat16 if template.x_is_bfloat16 else self.dtype
        template.batch_size = self.row_count
        template.feature_count = self.feature_count
        template.class_count = template.column_count = self.class_count
        work_per_logit = ROW_KERNEL_WORK_PER_LOGIT + (0 if inputs.weight is None else self.feature_count)
        region_count = 1 if inputs.weight is None else self.parallel_region_count
        work = (self.row_count + 4) * self.class_count * work_per_logit
        template.task_count = get_task_count(work, work_per_task=region_count * MIN_TASK_WORK_PER_REGION)

    @classmethod
    def supports(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        has_features = inputs.x.shape[1] > 0  # an empty W has a null address, which kernels take to mean no W
        # The kernels hold class indices in float32.
        has_exact_class_indices = count_local_classes(inputs) <= cross_entropy.MAX_CLASSES
        return has_features and has_exact_class_indices and has_only_basic_options(inputs, spec)

    def select_precision(self, inputs: LossInputs) -> Precision:
        return make_uniform_precision(get_accumulation_dtype(self.spec.dtype))

    def _run(  # noqa: C901 (one function, since each Python call measurably slows a small kernel)
        self, inputs: LossInputs, grad_output: Tensor | None, saved: SavedForBackward | None, row_indices: Tensor | None
    ) -> LossResult:
        # `args` holds raw addresses, so a local variable keeps each tensor alive until the kernel has run.
        if row_indices is not None and not self.reads_rows_in_place:
            inputs = inputs.select_rows(row_indices)
            row_indices = None
        args = type(self.template).from_buffer_copy(self.template)
        x, weight, bias, target, class_weight = inputs.x, inputs.weight, inputs.bias, inputs.target, inputs.class_weight
        spec, dtype = self.spec, self.dtype
        row_stride, column_stride = x.stride()
        if column_stride != 1 or x.dtype != self.x_dtype:
            x = to_contiguous(x, self.x_dtype)
            row_stride = self.feature_count
        args.x = x.data_ptr()
        args.x_byte_stride = row_stride * self.x_dtype.itemsize
        if weight is not None:
            weight = to_contiguous(weight, dtype)
            args.weight = weight.data_ptr()
        if bias is not None:
            bias = to_contiguous(bias, dtype)
            args.bias = bias.data_ptr()
        if class_weight is not None:
            args.class_weight = class_weight.data_ptr()
        if row_indices is not None:
            args.row_indices = row_indices.data_ptr()
        if target.ndim == 1:
            args.labels = target.data_ptr()
        else:
            target = to_contiguous(target, dtype)
            args.soft_targets = target.data_ptr()

        if self.has_loss_per_row:
            loss = allocate_on_cpu((self.row_count,), (1,), dtype)
            args.losses = loss.data_ptr()
        else:
            loss = allocate_on_cpu((), (), dtype)
            args.loss = loss.data_ptr()
        statistics = None
        if spec.returns_stats and saved is None:
            statistics = RowStatistics.allocate(x, self.row_count, spec)
            args.outputs = statistics.outputs.data_ptr()
            args.ranks = statistics.ranks.data_ptr()
            args.state = 0 if statistics.state is None else statistics.state.data_ptr()
            labels = target if target.ndim == 1 else target.argmax(1)  # the class whose rank is reported
            args.labels = labels.data_ptr()

        gradients, to_save = NO_GRADIENTS, None
        if grad_output is None and self.defers_gradients:
            to_save = SavedForBackward(self._allocate_saved_logits(inputs))
            args.saved_logits = get_address(to_save.logits)
        else:
            needs_grad = spec.needs_grad
            dx = dw = db = None
            if needs_grad.x:
                dx = _allocate_matrix(self.row_count, self.feature_count, dtype, like=x, is_internal=False)
                args.dx = dx.data_ptr()
            if needs_grad.weight and weight is not None:
                dw = _allocate_matrix(self.class_count, self.feature_count, dtype, like=x, is_internal=False)
                args.dw = dw.data_ptr()
            if needs_grad.bias and bias is not None:
                db = allocate_on_cpu((self.class_count,), (1,), dtype)
                args.db = db.data_ptr()
            gradients = Gradients(dx, dw, db)
        if grad_output is not None:
            grad_output = to_contiguous(grad_output, dtype)
            setattr(args, _GRAD_OUTPUT_FIELDS[grad_output.ndim], grad_output.data_ptr())
        if saved is not None:
            args.saved_logits = get_address(saved.logits)

        scratch_buffer = scratch.get_buffer(self.scratch_bytes)
        args.scratch = scratch_buffer.address
        if threads.run_kernel(self.kernel, args) == STATUS_INVALID_LABEL:
            raise make_label_error(inputs if row_indices is None else inputs.select_rows(row_indices), spec)
        return LossResult(loss, gradients, statistics, to_save)

    def _allocate_saved_logits(self, inputs: LossInputs) -> Tensor | None:
        """Return a buffer for the logits to save, or None if x holds the logits already or they are too large.

        Logits above `CPU_SAVED_LOGITS_BYTES` are still saved if there are at most `max_single_chunk_rows` rows.
        """
        is_over_budget = self.row_count * self.logit_stride * self.dtype.itemsize > memory.CPU_SAVED_LOGITS_BYTES
        if inputs.weight is None or (is_over_budget and self.row_count > self.max_single_chunk_rows):
            return None
        return _allocate_matrix(self.row_count, self.logit_stride, self.dtype, like=inputs.x, is_internal=True)


def _allocate_matrix(
    row_count: int, column_count: int, dtype: torch.dtype, like: Tensor, *, is_internal: bool
) -> Tensor:
    """Return an uninitialised matrix. With `is_internal`, users never receive it, so it may use pooled memory."""
    shape = row_count, column_count
    if row_count * column_count * dtype.itemsize < memory.LARGE_TENSOR_MIN_BYTES:
        return allocate_on_cpu(shape, (column_count, 1), dtype)
    return (memory.allocate_buffer if is_internal else memory.allocate_tensor)(shape, dtype, like)
