"""The CPU schedule for a W that stays in cache, such as MNIST's. Its loop is in kernels/cpu/few_classes.py."""

from ..kernels.backend import Backend
from ..kernels.cpu import few_classes, gemm
from ..kernels.cpu.compiler import get_compiled_kernel
from ..kernels.cpu.simd import VECTOR_BYTES
from ..kernels.cpu.threads import get_task_count
from ..runtime.records import LossInputs, LossSpec
from .cpu_fused import (
    CACHE_BYTES,
    MAX_SUM_LENGTH,
    CpuFusedSchedule,
    get_problem_sizes,
    has_16_bit_x,
)

# Up to these class counts, this schedule is faster than the matmuls of kernels/cpu/gemm.py, which first pack (copy)
# their operands. The first count grows with the vector width, which speeds up the arithmetic but not the packing.
SMALL_WEIGHT_BREAK_EVEN_CLASSES = 16 * (VECTOR_BYTES // 4)  # if W leaves most of the cache free
CACHED_WEIGHT_BREAK_EVEN_CLASSES = 32  # for any W that fits in the cache
MIN_ROWS_PER_TASK = 16  # amortises zeroing and summing the task's private dW
# A large batch gets up to 8 tasks for each thread, of at least this many rows each. More tasks give shorter float32
# sums, and less waiting for a slow thread.
LARGE_BATCH_TASK_ROWS = 2048


class CpuFewClasses(CpuFusedSchedule):
    """A fused schedule in which each thread processes a range of rows, so that x is read from memory once."""

    reads_rows_in_place = True
    parallel_region_count = 1

    def __init__(self, inputs: LossInputs, spec: LossSpec, backend: Backend, *, can_defer: bool) -> None:
        args = few_classes.FewClassesArgs()
        super().__init__(inputs, spec, backend, args, can_defer=can_defer)
        min_task_count = get_task_count(self.row_count, work_per_task=LARGE_BATCH_TASK_ROWS, max_tasks_per_thread=8)
        args.task_count = max(min(args.task_count, self.row_count // MIN_ROWS_PER_TASK), min_task_count)
        self.scratch_bytes = args.lay_out_scratch(self.dtype)
        self.logit_stride = args.class_count
        self.kernel = get_compiled_kernel(few_classes.few_classes_kernel, few_classes.FewClassesArgs, self.dtype)

    @classmethod
    def supports(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        return inputs.weight is not None and super().supports(inputs, spec)

    @classmethod
    def is_preferred(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        sizes = get_problem_sizes(inputs, spec)
        max_classes = min(max(CACHED_WEIGHT_BREAK_EVEN_CLASSES, sizes.row_count), MAX_SUM_LENGTH)
        if sizes.weight_bytes > CACHE_BYTES or sizes.class_count > max_classes:
            return False
        # No other fused kernel reads a bfloat16 x in place, or uses every thread for a very small dW.
        if has_16_bit_x(inputs) or sizes.weight_bytes < sizes.min_parallel_grad_bytes:
            return True
        has_small_weight = sizes.weight_bytes <= gemm.PACKED_B_BYTES // 2  # a quarter of the L2 cache
        return sizes.class_count <= (
            SMALL_WEIGHT_BREAK_EVEN_CLASSES if has_small_weight else CACHED_WEIGHT_BREAK_EVEN_CLASSES
        )
