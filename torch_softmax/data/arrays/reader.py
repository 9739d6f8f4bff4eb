"""The reader for .npz, .pt, .safetensors and memory-mapped .npy files. It never unpickles arbitrary objects."""

import pickle
import struct
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ..checks import check_size
from ..dataset import DataError, Dataset
from . import sparse
from .convert import from_arrays

ARRAY_SUFFIXES = (".npz", ".npy", ".pt", ".pth", ".safetensors")
_ARRAY_NAMES = ("x", "y", "x_train", "y_train", "x_test", "y_test")
_LOAD_ERRORS = (
    EOFError,
    IndexError,
    KeyError,
    OSError,
    RuntimeError,
    ValueError,
    pickle.UnpicklingError,
    safetensors.SafetensorError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


def read_array_file(path: Path, *, requires_labels: bool) -> Dataset:
    return _build_dataset(path, load_arrays(path), requires_labels=requires_labels)


def find_array_files(directory: Path) -> dict[str, Path]:
    """Return the .npy files and sparse x*.npz files by lower-case stem, or {} if no stem is "x" or "x_train"."""
    paths = {
        path.stem.lower(): path for path in sorted(directory.iterdir(), reverse=True) if _is_single_array_file(path)
    }
    return paths if "x" in paths or "x_train" in paths else {}


def _is_single_array_file(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix == ".npy" or (suffix == ".npz" and path.stem.lower() in ("x", "x_train", "x_test"))


def read_array_directory(directory: Path, *, requires_labels: bool) -> Dataset:
    # Each file holds one unnamed array, which `load_arrays` returns as "x" even if the file is y.npy.
    arrays = {
        name: load_arrays(path).get("x") for name, path in find_array_files(directory).items() if name in _ARRAY_NAMES
    }
    return _build_dataset(directory, arrays, requires_labels=requires_labels)


def load_arrays(path: Path) -> Mapping[str, Any]:
    """Return the arrays in a file by name. An unnamed array is named "x", and an unnamed pair "x" and "y"."""
    suffix = path.suffix.lower()
    with _translate_load_errors(path):
        if suffix == ".npy":
            with path.open("rb") as file:
                np.lib.format.read_magic(file)
            return {"x": np.load(path, mmap_mode="r", allow_pickle=False)}
        check_size(path, path.stat().st_size)
        if suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if suffix == ".npz" or zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_size(path, sum(member.file_size for member in archive.infolist()))
        if suffix == ".npz":
            return _load_npz(path)
        contents = torch.load(path, map_location="cpu", weights_only=True)
    if isinstance(contents, tuple | list) and len(contents) == 2:
        x, y = contents
        return {"x": x, "y": y}
    return contents if isinstance(contents, Mapping) else {"x": contents}


def _load_npz(path: Path) -> dict[str, Any]:
    """Return the arrays named x, y, x_* or y_*. If there are none, return all, so that an error can list them.

    A file from `scipy.sparse.save_npz` gives its matrix as "x".
    """
    with np.load(path, allow_pickle=False) as arrays:
        if sparse.is_saved_matrix(arrays):
            return {"x": sparse.load_matrix(path)} | {name: arrays[name] for name in arrays if name.lower() == "y"}
        selected_names = [
            name for name in arrays if name.lower() in ("x", "y") or name.lower().startswith(("x_", "y_"))
        ]
        return {name: arrays[name] for name in selected_names or arrays}


@contextmanager
def _translate_load_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that a corrupt or unsafe file causes to `DataError`."""
    try:
        yield
    except DataError:
        raise
    except _LOAD_ERRORS as error:
        if any(fragment in str(error) for fragment in ("Unsupported global", "allow_pickle", "Python objects")):
            raise DataError(f"{path}: needs unpickling, which could run code; save plain arrays or tensors") from error
        first_line, _, _ = str(error).partition("\n")
        cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({first_line[:120]})"
        raise DataError(f"{path}: corrupt, or not a {path.suffix} file{cause}") from error


def _build_dataset(path: Path, arrays: Mapping[str, Any], *, requires_labels: bool) -> Dataset:
    array_by_name = {str(name).lower(): array for name, array in arrays.items() if array is not None}

    def get_array(name: str) -> Any:
        if name not in array_by_name:
            if sparse.is_sparse_input(array_by_name.get("x")):
                raise DataError(
                    f"{path}: has no labels; put the file in a directory as x.npz, with the labels as y.npy"
                )
            available_names = ", ".join([str(key) for key in arrays][:10])
            raise DataError(f"{path}: has no {name!r}; it holds {available_names or 'nothing'}")
        return array_by_name[name]

    def read_split(x_name: str, y_name: str) -> Dataset:
        x = get_array(x_name)
        y = get_array(y_name) if requires_labels else None
        source = str(path) if x_name == "x" else f"{path} ({x_name})"
        return from_arrays(source, x, y)

    if "x_test" in array_by_name and "x" not in array_by_name and "x_train" not in array_by_name:
        return read_split("x_test", "y_test")
    data = read_split("x_train", "y_train") if "x_train" in array_by_name else read_split("x", "y")
    if "x_test" not in array_by_name:
        return data
    if requires_labels and "y_test" not in array_by_name:
        warnings.warn(f"{path}: x_test is ignored, because there is no y_test", stacklevel=2)
        return data
    return data.replace(test=read_split("x_test", "y_test"))
