"""Iteration over an array in blocks of rows, so that a memory-mapped array is never fully resident."""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

BLOCK_BYTES = 2**23


def iter_blocks(
    x: np.ndarray, row_indices: np.ndarray | None = None, block_bytes: int = BLOCK_BYTES
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (index of the block's first row, block of rows) over `x`, or over `x[row_indices]` if those are given.

    Each block would occupy about `block_bytes` as float32.
    """
    row_count = len(x) if row_indices is None else len(row_indices)
    rows_per_block = max(1, block_bytes // (4 * x.shape[1]))
    for start in range(0, row_count, rows_per_block):
        row_slice = slice(start, start + rows_per_block)
        block = x[row_slice] if row_indices is None else _take_rows(x, row_indices[row_slice])
        yield start, block
        release_pages(x)


def _take_rows(x: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Return `x[row_indices]`, as a view if the rows are consecutive."""
    first, last = row_indices[0], row_indices[-1]
    is_consecutive = last - first == len(row_indices) - 1 and (np.diff(row_indices) == 1).all()
    return x[first : last + 1] if is_consecutive else x[row_indices]


def is_sparse(x: Any) -> bool:
    """Return whether `x`, the value of a `Dataset.x`, is a CSR array instead of a NumPy array."""
    return not isinstance(x, np.ndarray)


def is_memory_mapped(x: np.ndarray) -> bool:
    return isinstance(x, np.memmap) and x.filename is not None


def release_pages(x: np.ndarray) -> None:
    """If `x` is a shared memory map, release its pages to the page cache, to keep the resident set small."""
    if isinstance(x, np.memmap) and x.mode in ("r", "r+", "w+") and hasattr(mmap, "MADV_DONTNEED"):
        base: Any = x
        while isinstance(base, np.ndarray):
            base = base.base
        base.madvise(mmap.MADV_DONTNEED)
