"""Reading of files that may be compressed, and atomic writing."""

import bz2
import codecs
import gzip
import lzma
import mmap
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from .checks import check_size
from .dataset import DataError

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
CHUNK_BYTES = 2**24  # the size of one read from a compressed file
MIN_MMAP_BYTES = 2**24  # a smaller uncompressed file is read instead of memory-mapped
FileContents = bytes | mmap.mmap


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix that precedes any compression suffix: ".csv" for "T.CSV.GZ"."""
    file_name = Path(path.name.lower())
    return Path(file_name.stem).suffix if file_name.suffix in _OPENERS else file_name.suffix


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def read_prefix(path: Path, byte_count: int) -> bytes:
    """Return the first `byte_count` bytes of the decompressed file."""
    with _open_decompressed(path) as file:
        return file.read(byte_count)


def read_text_bytes(path: Path) -> FileContents:
    """Return a text file's decompressed bytes without a byte order mark.

    A large uncompressed file that has no such mark is memory-mapped, to avoid a copy.
    """
    contents = _read_contents(path)
    return contents[len(codecs.BOM_UTF8) :] if contents[: len(codecs.BOM_UTF8)] == codecs.BOM_UTF8 else contents


def _read_contents(path: Path) -> FileContents:
    byte_count = path.stat().st_size
    check_size(path, byte_count)
    if not is_compressed(path):
        with path.open("rb") as file:
            return file.read() if byte_count < MIN_MMAP_BYTES else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    chunks = []
    with _open_decompressed(path) as file:
        while chunk := file.read(CHUNK_BYTES):
            chunks.append(chunk)
            check_size(path, len(chunks) * CHUNK_BYTES)
    return b"".join(chunks)


@contextmanager
def _open_decompressed(path: Path) -> Iterator[BinaryIO]:
    with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
        try:
            yield file
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise DataError(f"{path}: truncated, corrupt, or not a {path.suffix} file ({error})") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success, so that a crash or a full disk leaves `path` intact."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes_atomically(path: Path, contents: bytes) -> None:
    with atomic_write(path) as file:
        file.write(contents)
