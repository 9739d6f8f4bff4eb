"""The reader for IDX files, the format of MNIST, which may be gzipped."""

import dataclasses
import gzip
import io
import math
import re
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..checks import check_size
from ..dataset import DataError, Dataset
from .convert import from_arrays

MNIST_DIRECTORY = Path(__file__).parents[1] / "mnist"
FILE_NAME_PATTERN = re.compile(
    r"(?P<prefix>[^.]*?)(?P<split>train|t10k|test)[-_.](?P<kind>images|labels)[-_.]idx\d.*", re.IGNORECASE
)
DTYPE_BY_TYPE_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
GZIP_MAGIC = b"\x1f\x8b"


def mnist() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return (train images, train labels, test images, test labels). Images are (N, 784) float32 pixels / 255."""
    train = read_directory(MNIST_DIRECTORY, prefer_test=False)
    test = train.test
    assert test is not None
    return (
        torch.from_numpy(train.x) / 255,
        torch.from_numpy(train.y).long(),
        torch.from_numpy(test.x) / 255,
        torch.from_numpy(test.y).long(),
    )


def find_files(directory: Path) -> list[Path]:
    """Return the sorted paths of the IDX files in `directory`, or else in torchvision's `raw` subdirectory."""
    for pattern in "*", "raw/*", "*/raw/*":
        paths = [path for path in directory.glob(pattern) if FILE_NAME_PATTERN.fullmatch(path.name) and path.is_file()]
        if paths:
            return sorted(paths)
    return []


def read_directory(directory: Path, *, prefer_test: bool) -> Dataset:
    """Return the training split with any test split attached.

    With `prefer_test`, return the test split instead, if there is one.
    """
    paths: dict[str, dict[str, Path]] = {"train": {}, "t10k": {}}  # by split ("t10k" is test), and then by kind
    dataset_globs = set()  # one for each dataset, such as "emnist-digits-*"
    for path in find_files(directory):
        match = FILE_NAME_PATTERN.fullmatch(path.name.lower())
        assert match
        dataset_globs.add(str(path.with_name(match["prefix"] + "*").relative_to(directory)))
        split = "train" if match["split"] == "train" else "t10k"
        # An uncompressed file sorts before its .gz copy, so `setdefault` keeps the uncompressed one.
        paths[split].setdefault(match["kind"], path)
    if len(dataset_globs) > 1:
        patterns = ", ".join(sorted(dataset_globs))
        raise DataError(f"{directory}: holds several sets of IDX files ({patterns}); pass a directory with one")

    def read_split(split: str) -> Dataset:
        if "images" not in paths[split]:
            raise DataError(f"{directory}: {split}-images-idx3-ubyte is missing")
        if "labels" not in paths[split]:
            raise DataError(f"{directory}: {split}-labels-idx1-ubyte is missing")
        images_path = paths[split]["images"]
        labels_path = paths[split]["labels"]
        return from_arrays(f"{images_path} and {labels_path.name}", read_file(images_path), read_file(labels_path))

    has_test = bool(paths["t10k"])
    if prefer_test and has_test:
        return read_split("t10k")
    data = read_split("train")
    recipe = dataclasses.replace(data.recipe, ink_box=_estimate_foreground_size(data))
    return data.replace(recipe=recipe, test=read_split("t10k") if has_test else None)


def read_file(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
            dtype, shape = _read_header(path, file)
            expected_bytes = math.prod(shape) * dtype.itemsize
            check_size(path, expected_bytes)
            data_bytes = bytearray()
            while len(data_bytes) <= expected_bytes and (chunk := file.read(2**22)):
                data_bytes += chunk
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path}: truncated or corrupt gzip ({error})") from error
    if len(data_bytes) != expected_bytes:
        cause, actual = ("truncated", len(data_bytes)) if len(data_bytes) < expected_bytes else ("too long", "more")
        raise DataError(f"{path}: {cause}; its header declares {expected_bytes} bytes of data, and it has {actual}")
    return np.frombuffer(data_bytes, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read_header(path: Path, file: io.BufferedIOBase) -> tuple[np.dtype, list[int]]:
    """Read the header of `file`, and return the array's dtype and shape.

    The header has two zero bytes, a type byte, a byte for the number of dimensions, and four bytes per dimension.
    """
    magic = file.read(4)
    if not magic:
        raise DataError(f"{path}: the file is empty")
    _, _, type_code, ndim = magic.ljust(4, b"\0")
    if not (magic.startswith(b"\0\0") and type_code in DTYPE_BY_TYPE_CODE and 0 < ndim <= 4):
        raise DataError(f"{path}: not an IDX file; it starts with {magic!r}")
    shape_bytes = file.read(4 * ndim)
    if len(shape_bytes) < 4 * ndim:
        raise DataError(f"{path}: truncated in its header")
    return np.dtype(DTYPE_BY_TYPE_CODE[type_code]), np.frombuffer(shape_bytes, ">u4").tolist()


def _estimate_foreground_size(data: Dataset) -> int | None:
    """Return the typical foreground size in pixels, or None unless the images are 8-bit greyscale on black.

    An image's foreground size is the larger of its numbers of non-black rows and non-black columns. The result is the
    median over the first 200 images.
    """
    shape = data.recipe.image_shape
    if not data.recipe.pixels or shape is None or len(shape) != 2:
        return None
    height, width = shape
    is_foreground = data.x[:200].reshape(-1, height, width) > 0
    corners = is_foreground[:, [0, 0, -1, -1], [0, -1, 0, -1]]
    if corners.mean() > 0.1:
        return None
    foreground_widths = is_foreground.any(1).sum(1)
    foreground_heights = is_foreground.any(2).sum(1)
    return int(np.median(np.maximum(foreground_widths, foreground_heights))) or None
