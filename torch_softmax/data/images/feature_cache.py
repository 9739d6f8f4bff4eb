"""A disk cache of feature arrays, in which a corrupt file is a cache miss.

Each file is a .npy array followed by a CRC-32 of the preceding bytes. NumPy memory-maps it like any other .npy file,
and one atomic rename commits both the array and the checksum.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from pathlib import Path

import numpy as np

from ..files import atomic_write

CHECKSUM_BYTES = 4
READ_CHUNK_BYTES = 2**20


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_softmax"


def load_or_compute_array(
    path: Path, row_count: int, compute_batches: Callable[[], Iterable[np.ndarray]]
) -> np.ndarray:
    """Return the (row_count, D) array in `path`, memory-mapped. On a miss, first write it from `compute_batches`."""
    if not _has_valid_checksum(path):
        _write_with_checksum(path, _serialize_npy(row_count, compute_batches()))
    return np.load(path, mmap_mode="r", allow_pickle=False)


def _serialize_npy(row_count: int, batches: Iterable[np.ndarray]) -> Iterator[bytes]:
    """Yield the .npy header, and then the bytes of each batch."""
    for batch_index, batch in enumerate(batches):
        if batch_index == 0:
            header = BytesIO()
            fields = {"descr": batch.dtype.str, "fortran_order": False, "shape": (row_count, batch.shape[1])}
            np.lib.format.write_array_header_1_0(header, fields)
            yield header.getvalue()
        yield batch.tobytes()


def _write_with_checksum(path: Path, chunks: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    checksum = _get_initial_checksum(path)
    with atomic_write(path) as file:
        for chunk in chunks:
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.write(checksum.to_bytes(CHECKSUM_BYTES, "little"))


def _has_valid_checksum(path: Path) -> bool:
    checksum = _get_initial_checksum(path)
    try:
        with path.open("rb") as file:
            payload_bytes = os.fstat(file.fileno()).st_size - CHECKSUM_BYTES
            for offset in range(0, payload_bytes, READ_CHUNK_BYTES):
                checksum = zlib.crc32(file.read(min(READ_CHUNK_BYTES, payload_bytes - offset)), checksum)
            return file.read() == checksum.to_bytes(CHECKSUM_BYTES, "little")
    except OSError:
        return False


def _get_initial_checksum(path: Path) -> int:
    """Return the CRC-32 of the file name. With the usual initial value of 0, a file of four zero bytes would pass."""
    return zlib.crc32(path.name.encode())
