"""The backend's matmul, and a packed GEMM kernel for the CPUs on which torch's is slow.

torch's x86 builds use MKL, which on AMD leaves AVX-512 unused and is slow on thin matrices. On AMD, large matmuls run
in `gemm_kernel`, which `single_chunk.py` uses too. OpenBLAS is as fast as `gemm_kernel`, but only a process-wide
setting keeps it from starting its own threads.

The terms are those of BLIS: `out` (m, n) = `a` (m, k) @ `b` (k, n). To pack an operand is to copy a block of it into
the order in which the micro-kernel reads it. The micro-kernel computes one tile of `out` from one panel of each
operand: `TILE_ROWS` rows of `a`, and `TILE_VECTORS` vectors of columns of `b`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..torch import cross_entropy as torch_cross_entropy
from . import scratch, threads
from .compiler import get_compiled_kernel, jit_helper, jit_inline
from .kernel_args import CpuKernelArgs, FloatPointer, claim_task, define_fields
from .pointers import get_float_array
from .simd import CPU_FEATURES, VECTOR_BYTES, get_itemsize, get_lane_count, load_bounded, prefetch, store_vector
from .threads import MAIN_PHASE, get_task_count, run_phase
from .tiles import TILE_ROWS, TILE_VECTORS, copy_tile_column, run_micro_kernel, transpose_square

# Whether `gemm_kernel` is faster than torch's matmul. Only AMD CPUs have SSE4a.
IS_FASTER_THAN_TORCH = bool(
    CPU_FEATURES.get("sse4a") and CPU_FEATURES.get("avx2") and torch.backends.mkl.is_available()
)
MIN_MULTIPLY_ADDS = 2**24  # for a smaller m·n·k, the overhead of calling `gemm_kernel` exceeds its gain
MIN_DIMENSION = 8  # a matmul with a smaller m, n or k is memory-bound, and gains nothing from packing
MAX_BFLOAT16_DW_ROWS = 2048  # rows of a bfloat16 dW for each call of torch's matmul; with more, oneDNN is 25% slower

PACKED_B_BYTES = (512 if VECTOR_BYTES == 64 else 256) * 1024  # half of the L2 cache
MAX_BLOCK_K = 384  # a larger block rereads `out` less often, but its float32 sums lose precision
MAX_BLOCK_K_WITH_PACKED_A = 256  # smaller, because the packed `a` shares the cache
BLOCK_M = 96  # rows of a transposed `a` that are packed at a time; a multiple of TILE_ROWS
PREFETCH_DISTANCE = 8  # steps along k, while packing
PACKED_A_PADDING = 8  # unused steps along k that make each panel of the packed `a` an odd number of cache lines
# Each task's scratch holds the packed `b`, followed by the packed `a`.
TASK_SCRATCH_BYTES = PACKED_B_BYTES + BLOCK_M * (MAX_BLOCK_K_WITH_PACKED_A + PACKED_A_PADDING) * torch.float64.itemsize
PACK_B_COST_ROWS = 8  # packing `b` takes as long as computing this many more rows of `out`
READ_A_COST_COLUMNS = 8  # reading `a` takes as long as computing this many more columns of `out`
MULTIPLY_PHASE = 1


@define_fields
class GemmArgs(CpuKernelArgs):
    """The arguments of `gemm_kernel`. One of the two strides of `a`, and one of the two of `b`, must be 1."""

    __slots__ = ()
    m: int
    n: int
    k: int
    add: bool  # out += a @ b, instead of out = a @ b
    out: FloatPointer
    out_row_stride: int
    a: FloatPointer
    a_row_stride: int
    a_column_stride: int
    b: FloatPointer
    b_row_stride: int
    b_column_stride: int
    # The kernel itself sets `task_grid_columns`, `max_block_n` and `block_k`.
    task_grid_columns: int
    max_block_n: int
    block_k: int
    scratch: FloatPointer


def matmul(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """Implement `Matmul`, with `gemm_kernel` where that is faster and with torch's matmul elsewhere."""
    m, k = a.shape
    n = b.shape[1]
    if out.dtype == torch.bfloat16 and a.stride(1) != 1 and m > MAX_BFLOAT16_DW_ROWS:  # only dW has a transposed `a`
        for out_block, a_block in zip(out.split(MAX_BFLOAT16_DW_ROWS), a.split(MAX_BFLOAT16_DW_ROWS)):
            torch_cross_entropy.matmul(out_block, a_block, b, add=add)
        return
    is_large = m * n * k >= MIN_MULTIPLY_ADDS and min(m, n, k) >= MIN_DIMENSION
    is_supported = out.itemsize > 2 and out.stride(1) == 1 and 1 in a.stride() and 1 in b.stride()
    if not (IS_FASTER_THAN_TORCH and is_large and is_supported):
        torch_cross_entropy.matmul(out, a, b, add=add)
        return

    args = GemmArgs(m=m, n=n, k=k, add=add)
    args.out = out.data_ptr()
    args.out_row_stride = out.stride(0)
    args.a = a.data_ptr()
    args.a_row_stride, args.a_column_stride = a.stride()
    args.b = b.data_ptr()
    args.b_row_stride, args.b_column_stride = b.stride()
    args.task_count = get_task_count(m * n * k, work_per_task=2**20)
    scratch_buffer = scratch.get_buffer(args.task_count * TASK_SCRATCH_BYTES)
    args.scratch = scratch_buffer.address
    threads.run_kernel(get_compiled_kernel(gemm_kernel, GemmArgs, out.dtype), args)


def gemm_kernel(args: Any) -> int:
    """Split `out` into a grid of submatrices, and compute one in each task.

    A task packs a block of `b`, which then stays in the L2 cache, and multiplies each panel of `a` by that block.
    No sum is split between tasks, so the result does not depend on the number of threads.
    """
    if args.phase == MAIN_PHASE:
        _select_block_sizes(args)
        _select_task_grid(args)
        run_phase(args, MULTIPLY_PHASE, args.kernel_address, is_serial=False)
        return 0
    while True:
        task = claim_task(args)
        if task >= args.task_count:
            return 0
        _run_task(args, task)


@jit_helper
def _select_block_sizes(args: Any) -> None:
    max_block_k = MAX_BLOCK_K if args.a_column_stride == 1 else MAX_BLOCK_K_WITH_PACKED_A
    k_block_count = -(-args.k // max_block_k)
    args.block_k = -(-args.k // k_block_count // 16) * 16
    args.max_block_n = PACKED_B_BYTES // (args.block_k * get_itemsize(args.out)) // 64 * 64


@jit_helper
def _select_task_grid(args: Any) -> None:
    """Set `args.task_grid_columns` to minimise the time of the largest task, including the packing of its operands."""
    lane_count = get_lane_count(args.out)
    min_cost = math.inf
    for grid_columns in range(1, args.task_count + 1):
        if args.task_count % grid_columns:
            continue
        task_m = -(-args.m // TILE_ROWS // (args.task_count // grid_columns)) * TILE_ROWS
        task_n = -(-args.n // lane_count // grid_columns) * lane_count
        cost = (task_m + PACK_B_COST_ROWS) * (task_n + READ_A_COST_COLUMNS)
        if cost <= min_cost:
            min_cost = cost
            args.task_grid_columns = grid_columns


@jit_inline
def _run_task(args: Any, task: int) -> None:
    lane_count = get_lane_count(args.out)
    a_panel_count = -(-args.m // TILE_ROWS)
    vector_count = -(-args.n // lane_count)
    task_grid_rows = args.task_count // args.task_grid_columns
    task_row, task_column = divmod(task, args.task_grid_columns)
    row_start = task_row * a_panel_count // task_grid_rows * TILE_ROWS
    row_stop = min((task_row + 1) * a_panel_count // task_grid_rows * TILE_ROWS, args.m)
    column_start = task_column * vector_count // args.task_grid_columns * lane_count
    column_stop = min((task_column + 1) * vector_count // args.task_grid_columns * lane_count, args.n)
    if row_start >= row_stop or column_start >= column_stop:
        return
    packed_b = get_float_array(args.scratch, task * TASK_SCRATCH_BYTES)
    packed_a = get_float_array(packed_b, PACKED_B_BYTES)
    is_a_transposed = args.a_column_stride != 1

    task_n = column_stop - column_start
    n_block_count = -(-task_n // args.max_block_n)
    block_n = -(-task_n // n_block_count // (TILE_VECTORS * lane_count)) * TILE_VECTORS * lane_count
    for n_start in range(column_start, column_stop, block_n):
        n = min(block_n, column_stop - n_start)
        for k_start in range(0, args.k, args.block_k):
            k = min(args.block_k, args.k - k_start)
            _pack_b(args, packed_b, k_start=k_start, k=k, n_start=n_start, n=n)
            for m_start in range(row_start, row_stop, BLOCK_M):
                m = min(BLOCK_M, row_stop - m_start)
                a = args.a + (m_start * args.a_row_stride + k_start * args.a_column_stride)
                a_panel_stride = TILE_ROWS * args.a_row_stride
                if is_a_transposed:  # without packing, each step along k would access another memory page
                    a_panel_stride = TILE_ROWS * (args.block_k + PACKED_A_PADDING)
                    _pack_a(packed_a, a_panel_stride, a, args.a_column_stride, k, m)
                    a = packed_a
                for i in range(0, m, TILE_ROWS):
                    out = args.out + ((m_start + i) * args.out_row_stride + n_start)
                    for panel_index in range(-(-n // (TILE_VECTORS * lane_count))):
                        j = panel_index * TILE_VECTORS * lane_count
                        run_micro_kernel(
                            out=out + j,
                            out_row_stride=args.out_row_stride,
                            m=m - i,
                            n=n - j,
                            a=a,
                            a_row_stride=args.a_row_stride,
                            is_a_packed=is_a_transposed,
                            b_panel=packed_b + j * args.block_k,
                            k=k,
                            add=args.add or k_start > 0,
                            prefetch_a=a + (a_panel_stride + 2 * panel_index % TILE_ROWS * args.a_row_stride),
                        )
                    a = a + a_panel_stride


@jit_helper
def _pack_a(packed_a: Any, panel_stride: int, a: Any, a_column_stride: int, k: int, m: int) -> None:
    """Pack an (m, k) block of a transposed `a` into panels of `TILE_ROWS` rows, each stored column by column."""
    full_panel_count = m // TILE_ROWS
    for p in range(k):
        a_column = a + p * a_column_stride
        out = packed_a + p * TILE_ROWS
        for i in range(0, m, 64 // get_itemsize(packed_a)):
            prefetch(a_column + (PREFETCH_DISTANCE * a_column_stride + i))
        for panel_index in range(full_panel_count):
            copy_tile_column(out + panel_index * panel_stride, a_column + panel_index * TILE_ROWS)
        if full_panel_count * TILE_ROWS < m:  # pad the last panel by repeating the last row
            for r in range(TILE_ROWS):
                out[full_panel_count * panel_stride + r] = a_column[min(full_panel_count * TILE_ROWS + r, m - 1)]


@jit_inline
def _pack_b(args: Any, packed_b: Any, k_start: int, k: int, n_start: int, n: int) -> None:
    """Pack a (k, n) block of `b` into panels that are `TILE_VECTORS` vectors wide, each stored row by row."""
    lane_count = get_lane_count(packed_b)
    panel_n = TILE_VECTORS * lane_count
    block = args.b + (k_start * args.b_row_stride + n_start * args.b_column_stride)
    if args.b_column_stride == 1:
        for p in range(0, k, 8):  # a few rows across all panels, so that memory is read in long contiguous runs
            for j in range(0, n, panel_n):
                panel = packed_b + (j * args.block_k + p * panel_n)
                source = block + (p * args.b_row_stride + j)
                _pack_b_rows(panel, panel_n, source, args.b_row_stride, min(8, k - p), n - j)
        return
    for j in range(0, -(-n // panel_n) * panel_n, lane_count):
        panel = packed_b + (j // panel_n * panel_n * args.block_k + j % panel_n)
        for p in range(0, k, lane_count):
            source = block + (j * args.b_column_stride + p)
            transpose_square(panel + p * panel_n, panel_n, source, args.b_column_stride, n - j, k - p)


@jit_helper
def _pack_b_rows(panel: Any, panel_n: int, b: Any, b_row_stride: int, k: int, n: int) -> None:
    """Copy `k` rows of `b` into `panel`, with zeros in the columns whose index is at least `n`."""
    for p in range(k):
        for j in range(0, panel_n, get_lane_count(panel)):
            prefetch(b + ((p + PREFETCH_DISTANCE) * b_row_stride + j))
            store_vector(panel, p * panel_n + j, load_bounded(b + p * b_row_stride, j, n, is_bfloat16=False))
