"""The CPU schedule for an x that stays in cache. Its loop is in kernels/cpu/few_rows.py."""

from ..kernels.backend import Backend
from ..kernels.cpu import few_rows, gemm
from ..kernels.cpu.compiler import get_compiled_kernel
from ..kernels.cpu.simd import VECTOR_BYTES
from ..runtime import memory
from ..runtime.records import LossInputs, LossSpec
from .cpu_fused import (
    CACHE_BYTES,
    MAX_SUM_LENGTH,
    CpuFusedSchedule,
    get_problem_sizes,
    needs_large_weight_copy,
)

# Up to this many rows, this schedule is faster than the matmuls of kernels/cpu/gemm.py, which first pack (copy) their
# operands. This count grows with the vector width, which speeds up the arithmetic but not the packing.
BREAK_EVEN_ROWS = 4 * (VECTOR_BYTES // 4)


class CpuFewRows(CpuFusedSchedule):
    """A fused schedule in which each thread processes a range of classes, so that dW is written once."""

    reads_rows_in_place = False
    parallel_region_count = 3

    def __init__(self, inputs: LossInputs, spec: LossSpec, backend: Backend, *, can_defer: bool) -> None:
        args = few_rows.FewRowsArgs()
        super().__init__(inputs, spec, backend, args, can_defer=can_defer)
        args.task_count = min(args.task_count, max(1, args.class_count // 16))
        self.scratch_bytes = args.lay_out_scratch(self.dtype)
        self.logit_stride = args.logit_stride
        self.kernel = get_compiled_kernel(few_rows.few_rows_kernel, few_rows.FewRowsArgs, self.dtype)

    @classmethod
    def supports(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        return inputs.weight is not None and super().supports(inputs, spec)

    @classmethod
    def is_preferred(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        sizes = get_problem_sizes(inputs, spec)
        if needs_large_weight_copy(inputs, spec) or sizes.logit_bytes > memory.CPU_CHUNK_BYTES:
            return False
        if sizes.x_bytes > 2 * CACHE_BYTES or sizes.row_count > MAX_SUM_LENGTH:
            return False
        # A dx below this size is too small for a matmul to split among all threads. This schedule splits the classes.
        if sizes.x_bytes < sizes.min_parallel_grad_bytes:
            return True
        # Each task accumulates a private dx, which is slow above `PACKED_B_BYTES`, half of the L2 cache.
        has_large_dx = spec.needs_grad.x and sizes.x_bytes > gemm.PACKED_B_BYTES
        return sizes.row_count <= (BREAK_EVEN_ROWS // 2 if has_large_dx else BREAK_EVEN_ROWS)
