"""The byte budgets of large buffers, and their allocation."""

import ctypes
import math
import mmap
import sys

import torch
from torch import Tensor

from .buffer_pool import HUGE_PAGE_BYTES, MIB, acquire_buffer, clear_pool
from .integers import round_up
from .storage import PLAIN_TENSOR_TYPES

CPU_CHUNK_BYTES = 128 * MIB  # the budget for the logits of a chunk of rows
GPU_CHUNK_BYTES = 512 * MIB
CPU_SAVED_LOGITS_BYTES = 200 * MIB  # for logits that forward saves, so that backward need not recompute them
CPU_BLOCK_BYTES = 16 * MIB  # for the logits of a block of classes, which the last-level cache should hold
GPU_BLOCK_BYTES = 128 * MIB
# Each chunk reads all of W and dW again, so small chunks cost more time than they save memory.
MIN_CPU_CHUNK_ROWS = 256  # a chunk may have this many rows even if they exceed the byte budget
MIN_GPU_CHUNK_ROWS = 2048
MAX_CPU_CHUNK_ROWS = 4096  # larger chunks are no faster
LARGE_TENSOR_MIN_BYTES = 2 * HUGE_PAGE_BYTES  # smaller tensors get neither huge pages nor pooled memory

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def allocate_tensor(shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    """Return an uninitialised tensor from torch's allocator, on the device of `like`, for results that users receive.

    On Linux, a large CPU tensor gets transparent huge pages. At (N, D, K) = (64, 2048, 100000), the page faults of dW
    otherwise add 50% to a step's time.
    """
    if not _is_large_cpu_tensor(shape, dtype, like):
        return like.new_empty(shape, dtype=dtype)
    try:
        tensor = like.new_empty(shape, dtype=dtype)
    except RuntimeError:  # out of memory
        clear_pool()
        tensor = like.new_empty(shape, dtype=dtype)
    _request_huge_pages(tensor)
    return tensor


def allocate_buffer(shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    """Return an uninitialised tensor on the device of `like`, for internal use only.

    On Linux, a large CPU tensor normally comes from the buffer pool. Its storage then cannot be resized, and torch's
    profiler omits it.
    """
    if not _is_large_cpu_tensor(shape, dtype, like):
        return like.new_empty(shape, dtype=dtype)
    try:
        buffer = acquire_buffer(math.prod(shape) * dtype.itemsize)
    except OSError:  # out of memory
        return allocate_tensor(shape, dtype, like)
    return torch.frombuffer(buffer, dtype=dtype).resize_(shape)  # the storage keeps `buffer` alive


def allocate_logits(row_count: int, class_count: int, dtype: torch.dtype, like: Tensor) -> Tensor:
    """Return a buffer for logits, with each row padded to a multiple of 16 elements for cuBLAS and vector loads."""
    return allocate_buffer((row_count, round_up(class_count, 16)), dtype, like)


def _is_large_cpu_tensor(shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> bool:
    is_large = math.prod(shape) * dtype.itemsize >= LARGE_TENSOR_MIN_BYTES
    return is_large and like.is_cpu and type(like) in PLAIN_TENSOR_TYPES and _libc is not None


def _request_huge_pages(tensor: Tensor) -> None:
    """Apply MADV_HUGEPAGE to the pages that lie entirely within `tensor`. A system without huge pages ignores it."""
    assert _libc is not None
    bytes_to_page_boundary = -tensor.data_ptr() % mmap.PAGESIZE
    length = (tensor.nbytes - bytes_to_page_boundary) // mmap.PAGESIZE * mmap.PAGESIZE
    _libc.madvise(
        ctypes.c_void_p(tensor.data_ptr() + bytes_to_page_boundary), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
    )


def cast_weight_for_matmul(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `weight` to `dtype`, unless `weight.dtype` is narrower: `matmul_into` then upcasts it block by block."""
    return weight if weight.itemsize < dtype.itemsize else weight.to(dtype)
