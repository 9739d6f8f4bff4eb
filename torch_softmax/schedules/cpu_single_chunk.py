"""The CPU schedule for a call whose logits are one small chunk. Its loop is in kernels/cpu/single_chunk.py."""

from ..kernels.backend import Backend
from ..kernels.cpu import gemm, single_chunk
from ..kernels.cpu.compiler import get_compiled_kernel
from ..runtime import memory
from ..runtime.records import LossInputs, LossSpec
from .cpu_fused import (
    CACHE_BYTES,
    CpuFusedSchedule,
    get_problem_sizes,
    has_16_bit_x,
    needs_large_weight_copy,
)


class CpuSingleChunk(CpuFusedSchedule):
    """A fused schedule that runs up to three matmuls and the row kernel, or only the latter if x holds the logits."""

    reads_rows_in_place = False
    parallel_region_count = 4

    def __init__(self, inputs: LossInputs, spec: LossSpec, backend: Backend, *, can_defer: bool) -> None:
        args = single_chunk.SingleChunkArgs()
        super().__init__(inputs, spec, backend, args, can_defer=can_defer)
        has_weight = inputs.weight is not None
        if not has_weight:
            args.task_count = min(args.task_count, max(1, self.row_count))
        self.scratch_bytes = args.lay_out_scratch(self.dtype, has_weight=has_weight)
        self.logit_stride = args.logit_stride
        self.kernel = get_compiled_kernel(single_chunk.single_chunk_kernel, single_chunk.SingleChunkArgs, self.dtype)

    @classmethod
    def is_preferred(cls, inputs: LossInputs, spec: LossSpec) -> bool:
        if inputs.weight is None:
            return not has_16_bit_x(inputs)  # this schedule would copy all of the 16-bit logits to float32
        sizes = get_problem_sizes(inputs, spec)
        if needs_large_weight_copy(inputs, spec) or sizes.row_count > memory.MAX_CPU_CHUNK_ROWS:
            return False
        # The logits and x must each fit in the last-level cache.
        if max(sizes.logit_bytes, sizes.x_bytes) > memory.CPU_BLOCK_BYTES:
            return False
        has_cached_operand = sizes.x_bytes <= 2 * CACHE_BYTES or sizes.weight_bytes <= CACHE_BYTES
        return has_cached_operand or gemm.IS_FASTER_THAN_TORCH  # otherwise `RowChunks` uses torch's faster matmul
