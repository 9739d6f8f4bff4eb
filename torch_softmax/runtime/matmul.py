"""Matmuls for any mix of dtypes, with no temporary as large as the head's weight W."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from . import memory
from .records import Matmul

# W or dW is cast in blocks of this many elements, so that a block stays in cache. A block may always have 256 rows.
CPU_CAST_BLOCK_ELEMENTS = 2**20
GPU_CAST_BLOCK_ELEMENTS = 2**25
MIN_WORK_FOR_ALIGNMENT = 2**29  # multiply-adds; a smaller matmul takes less time than one more launch


def matmul_into(matmul: Matmul, out: Tensor, a: Tensor, b: Tensor, *, add: bool = False) -> None:
    """Compute out = a @ b, or with `add` out += a @ b, by the backend's single-dtype `matmul`.

    `b` may have a narrower dtype than `a`, and `out` a narrower or a wider one.
    """
    if out.is_cuda and _try_aligned_matmuls(matmul, out, a, b, add=add):  # True if it has computed `out`
        return
    if b.dtype != a.dtype:
        _matmul_with_upcast_b(matmul, out, a, b, add=add)
    elif out.dtype != a.dtype:
        _matmul_with_output_cast(matmul, out, a, b, add=add)
    else:
        matmul(out, a, b, add=add)


def compute_logits(matmul: Matmul, logits: Tensor, x: Tensor, weight: Tensor) -> None:
    """Compute logits = x @ Wᵀ. If `logits` has a wider dtype than `x`, the product is not rounded to `x.dtype`."""
    if logits.dtype != x.dtype and not supports_float32_output(x):
        x = x.to(logits.dtype)
    matmul_into(matmul, logits, x, weight.T)


def sum_columns(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the sum of each column, accumulated in `dtype`."""
    # On the CPU, torch accumulates bfloat16 in float32 anyway, and passing `dtype` would copy the matrix.
    return matrix.sum(0) if matrix.is_cpu and matrix.dtype == torch.bfloat16 else matrix.sum(0, dtype=dtype)


def supports_float32_output(operand: Tensor) -> bool:
    """Return whether `torch.mm` and `torch.addmm` accept `out_dtype=torch.float32` for this 16-bit operand."""
    if not operand.is_cuda or torch.version.hip:
        return False
    if operand.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return _has_native_bfloat16(operand.device)


@functools.cache
def _has_native_bfloat16(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _try_aligned_matmuls(matmul: Matmul, out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> bool:
    """Compute a large, unaligned matmul in two parts and return True. For any other, do nothing and return False.

    A matmul is unaligned if the size of a contiguous dimension is not a multiple of 16 bytes, although the other
    dimension's stride is. cuBLAS's fast kernels need aligned sizes and strides, so with 50257 classes, for example, the
    last class gets a separate matmul.
    """
    m, k = a.shape
    n = b.shape[1]
    if m * n * k < MIN_WORK_FOR_ALIGNMENT:
        return False
    vector_size = 16 // a.itemsize

    def split_unaligned(size: int, inner_stride: int, outer_stride: int) -> tuple[slice, slice] | None:
        """Return the unaligned tail and the aligned body of a contiguous dimension, or None if it needs no split."""
        aligned_size = size - size % vector_size
        needs_split = inner_stride == 1 and outer_stride % vector_size == 0 and 0 < aligned_size < size
        return (slice(aligned_size, None), slice(aligned_size)) if needs_split else None

    if ranges := split_unaligned(n, out.stride(1), out.stride(0)):
        for columns in ranges:
            matmul_into(matmul, out[:, columns], a, b[:, columns], add=add)
    elif ranges := split_unaligned(m, a.stride(0), a.stride(1)):
        for rows in ranges:
            matmul_into(matmul, out[rows], a[rows], b, add=add)
    elif ranges := split_unaligned(k, a.stride(1), a.stride(0)):
        tail, body = ranges  # the tail comes first, so that the larger sum is rounded only once
        matmul_into(matmul, out, a[:, tail], b[tail], add=add)
        matmul_into(matmul, out, a[:, body], b[body], add=True)
    return ranges is not None


def _matmul_with_upcast_b(matmul: Matmul, out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """Compute the matmul, upcasting `b`, which is W or Wᵀ, to the dtype of `a` one block at a time in memory order."""
    if b.stride(0) < b.stride(1):
        for columns, block in _iter_upcast_blocks(b.T, a.dtype):
            matmul_into(matmul, out[:, columns], a, block.T, add=add)
        return
    accumulator = out.to(a.dtype)
    if not len(b) and not add:
        accumulator.zero_()
    for rows, block in _iter_upcast_blocks(b, a.dtype):
        matmul(accumulator, a[:, rows], block, add=add or rows.start > 0)
    if accumulator is not out:
        out.copy_(accumulator)


def _iter_upcast_blocks(matrix: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yield row ranges of `matrix` with their values in `dtype`. Each block overwrites the one before."""
    buffer = None
    for rows in _split_rows(matrix):
        block = matrix[rows]
        if buffer is None:
            buffer = memory.allocate_buffer(block.shape, dtype, like=matrix)
        yield rows, buffer[: len(block)].copy_(block)


def _matmul_with_output_cast(matmul: Matmul, out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    has_float32_output = a.itemsize == 2 and supports_float32_output(a)
    if out.dtype == torch.float32 and has_float32_output:
        if add:
            torch.addmm(out, a, b, out_dtype=torch.float32, out=out)
        else:
            torch.mm(a, b, out_dtype=torch.float32, out=out)
        return

    could_overflow = a.dtype == torch.float16 and not has_float32_output
    dtype = torch.float32 if could_overflow else a.dtype
    b = b.to(dtype)
    for rows in _split_rows(out):
        if has_float32_output:
            block = torch.mm(a[rows], b, out_dtype=torch.float32)
        else:
            block = b.new_empty(out[rows].shape)
            matmul(block, a[rows].to(dtype), b, add=False)
        if add:
            out[rows].add_(block)
        else:
            out[rows].copy_(block)


def _split_rows(matrix: Tensor) -> list[slice]:
    row_count, column_count = matrix.shape
    block_elements = CPU_CAST_BLOCK_ELEMENTS if matrix.is_cpu else GPU_CAST_BLOCK_ELEMENTS
    block_rows = max(256, block_elements // max(column_count, 1))
    return [slice(start, start + block_rows) for start in range(0, row_count, block_rows)]
