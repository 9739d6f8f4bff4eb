"""Scratch memory, cached for each Python thread because allocating it takes a tenth of a small kernel's time."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import memory
from ...runtime.integers import round_up

MAX_CACHED_SCRATCH_BYTES = 8 * memory.MIB  # for each Python thread; a larger buffer is allocated for one call only


class ScratchBuffer(NamedTuple):
    """A block of memory whose `address` is valid for as long as this record is referenced."""

    address: int
    byte_count: int
    tensor: Tensor | None  # keeps the memory alive


class _ScratchCache(threading.local):
    buffer = ScratchBuffer(address=0, byte_count=0, tensor=None)


_cache = _ScratchCache()


class ScratchLayout:
    """Assigns consecutive regions of a scratch buffer, each aligned to a cache line."""

    def __init__(self) -> None:
        self.total_bytes = 0

    def reserve_bytes(self, byte_count: int) -> int:
        """Append a region of `byte_count` bytes, and return its offset."""
        offset = self.total_bytes
        self.total_bytes += round_up(byte_count, 64)
        return offset


def get_buffer(byte_count: int) -> ScratchBuffer:
    """Return a buffer of at least `byte_count` bytes, valid until this thread calls `get_buffer` again."""
    buffer = _cache.buffer
    if byte_count > buffer.byte_count:
        tensor = memory.allocate_buffer((byte_count,), torch.uint8, like=torch.empty(0, device="cpu"))
        buffer = ScratchBuffer(tensor.data_ptr(), byte_count, tensor)
        if byte_count <= MAX_CACHED_SCRATCH_BYTES:
            _cache.buffer = buffer
    return buffer
