"""The entry points for reading data, which select the reader for a path or a Python object."""

# Importing pandas takes a third of a second.
__lazy_modules__ = ["torch_softmax.data.tables.table", "torch_softmax.data.tables.reader"]

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from . import files
from .arrays import idx, svmlight
from .arrays.blocks import is_sparse, iter_blocks
from .arrays.convert import from_arrays, to_labels
from .arrays.reader import ARRAY_SUFFIXES, find_array_files, read_array_directory, read_array_file
from .checks import check_values
from .classes import check_file_labels
from .dataset import DataError, Dataset, ImageSet, ReadOptions
from .images import catalog
from .images.reader import (
    encode_images,
    find_image_files,
    is_image_file,
    read_image_directory,
    read_image_files,
    read_pil_images,
)
from .recipe import NUMBER
from .tables.cells import to_text
from .tables.column_matching import warn_positional_match
from .tables.reader import from_table, read_parquet_table, read_text_table
from .tables.table import from_frame, from_rows

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".dat", ".tab", ".psv", ".test")
PARQUET_SUFFIXES = (".parquet", ".pq")


def read_dataset(name: str | os.PathLike[str], options: ReadOptions) -> Dataset:
    """Read a file, a directory, "mnist" or a torchvision dataset.

    If `options.is_recipe_fitted` and the dataset has a test split, return only that split.
    """
    data = _read_by_name(os.fspath(name), options)
    if options.is_recipe_fitted:
        data = data.test or data
    else:
        check_file_labels(data)
    return _apply_options(data, options)


def read_datasets(names: Sequence[str | os.PathLike[str]], options: ReadOptions) -> list[Dataset]:
    """Read one dataset for each of `names`.

    If all are image files and `options.id_column` is unset, return a single dataset, so that a backbone is built once.
    """
    paths = [Path(name) for name in names]
    if not options.id_column and all(map(is_image_file, paths)):
        return [read_image_files(str(paths[0]), paths, options)]
    return [read_dataset(name, options) for name in names]


def to_column_name(value: Any) -> str | None:
    """Return a string or an integer as a column name. Return None for anything else, such as a label array."""
    return to_text(value) if isinstance(value, str | int | np.integer) else None


def from_python(source: str, x: Any, y: Any, options: ReadOptions, weights: np.ndarray | None = None) -> Dataset:
    """Return the dataset for the `x` and `y` of the Python API.

    Args:
        source: the input's name in messages.
        x: a path, a data frame, PIL images, an array, a tensor, a sparse matrix or a list of rows.
        y: the labels, the name of the label column, or None.
        weights: the sample weights. A data frame's rows with weight 0 do not affect the recipe.
    """
    if (label_name := to_column_name(y)) is not None:
        options = dataclasses.replace(options, recipe=dataclasses.replace(options.recipe, label=label_name))
        y = None
    if isinstance(x, str | os.PathLike):
        if y is not None:
            raise ValueError(f"x is the path {x}, which has its own labels, so y must be a column name or None")
        return read_dataset(x, options)
    if isinstance(x, Image.Image):
        x = [x]
    if isinstance(x, list | tuple) and x and isinstance(x[0], Image.Image):
        return read_pil_images(source, x, options).replace(y=to_labels(source, y, row_count=len(x)))
    if hasattr(x, "columns"):
        table = from_frame(source, x)
        data = from_table(table, options, y=to_labels(source, y, table.row_count), weights=weights)
        if y is None and not options.is_recipe_fitted:
            check_file_labels(data)
        return data
    if options.requires_labels and y is None:
        raise ValueError("y must hold the labels; y can be a column name or None only if x is a table or a path")
    if options.is_recipe_fitted and options.recipe.columns and _is_text_or_object_matrix(x):
        return _encode_as_table(source, np.array(x, object), y, options)
    return _apply_options(from_arrays(source, x, y), options)


def _is_text_or_object_matrix(x: Any) -> bool:
    """Return whether `x` is two-dimensional and has a dtype that can hold text or None."""
    if isinstance(x, np.ndarray):
        return x.ndim == 2 and x.dtype.kind in "OUS"
    return isinstance(x, list | tuple) and np.array(x, object).ndim == 2 and np.array(x).dtype.kind in "OUS"


def _encode_as_table(source: str, rows: np.ndarray, y: Any, options: ReadOptions) -> Dataset:
    return from_table(from_rows(source, rows), options, y=to_labels(source, y, len(rows)))


def _apply_options(data: Dataset, options: ReadOptions) -> Dataset:
    """Apply the backbone or fitted column encodings of `options.recipe`, unless the reader has applied them."""
    is_table = data.recipe.columns is not None
    if not is_table and (options.kinds or options.id_column or options.group_column):
        raise DataError(f"{data.source}: is not a table, so column kinds, an ID column and a group column do not apply")
    if options.recipe.backbone and not data.recipe.backbone:
        return _apply_backbone(data, options)
    if is_table:
        return data
    columns = options.recipe.get_feature_columns()
    if not (options.is_recipe_fitted and columns):
        return data
    # The model was trained on a table. The array needs no encoding if each column gives exactly one numeric feature.
    if data.feature_count == len(columns) and all(
        column.kind == NUMBER and not column.has_indicator for column in columns
    ):
        if options.recipe.has_column_names():
            warn_positional_match(data.source, [column.name for column in columns])
        return data
    if is_sparse(data.x):
        raise DataError(f"{data.source}: is sparse, but the model takes a table")
    check_values(data)
    return _encode_as_table(data.source, data.x, data.y, options)


def _read_by_name(name: str, options: ReadOptions) -> Dataset:
    path = Path(name).expanduser()
    if name.lower() == "mnist" and not _is_data_directory(path):
        path = idx.MNIST_DIRECTORY
    if path.is_dir():
        return _read_directory(path, options)
    if path.exists():
        return _read_file(name, path, options)
    if dataset_name := catalog.resolve_dataset_name(name):
        return catalog.read_torchvision_dataset(dataset_name, options)
    raise DataError(f"{name}: no such file or directory, and not the name of a dataset")


def _is_data_directory(path: Path) -> bool:
    return path.is_dir() and bool(idx.find_files(path) or find_array_files(path) or find_image_files(path))


def _read_directory(directory: Path, options: ReadOptions) -> Dataset:
    if idx.find_files(directory):
        return idx.read_directory(directory, prefer_test=options.is_recipe_fitted)
    if find_array_files(directory):
        return read_array_directory(directory, requires_labels=options.requires_labels)
    return read_image_directory(directory, options)


def _read_file(name: str, path: Path, options: ReadOptions) -> Dataset:
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return read_array_file(path, requires_labels=options.requires_labels)
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return read_parquet_table(path, options)
    if svmlight.is_svmlight(path):
        return svmlight.read_file(path, options)
    if files.get_format_suffix(path) in TEXT_SUFFIXES:
        return read_text_table(path, options)
    if not (is_image_file(path) or idx.FILE_NAME_PATTERN.fullmatch(path.name)):
        suffixes = ", ".join(ARRAY_SUFFIXES + TEXT_SUFFIXES + PARQUET_SUFFIXES + svmlight.SUFFIXES)
        raise DataError(f"{name}: unknown format; use {suffixes}, images or a directory")
    if options.requires_labels:
        raise DataError(f"{name}: has no labels by itself; pass the directory that holds the data")
    if is_image_file(path):
        return read_image_files(name, [path], options)
    return from_arrays(name, idx.read_file(path))


def _apply_backbone(data: Dataset, options: ReadOptions) -> Dataset:
    """Replace the pixel arrays of `data`, and of its test split, with the backbone's features.

    If `data` does not hold 8-bit images, return it unchanged for a fitted recipe, and otherwise raise.
    """
    shape = data.recipe.image_shape
    if not (data.recipe.pixels and shape):
        if options.is_recipe_fitted:
            return data  # `data.x` holds precomputed backbone features
        raise DataError(
            f"{data.source}: a backbone needs 8-bit images of shape (rows, height, width) or (rows, height, width, 3)"
        )

    def open_image(row_index: int) -> Image.Image:
        return Image.fromarray(data.x[row_index].reshape(shape))

    def compute_fingerprint() -> bytes:
        digest = hashlib.sha256(str(shape).encode())
        for _, block in iter_blocks(data.x):
            digest.update(block.tobytes())
        return digest.digest()

    encoded = encode_images(data.source, ImageSet(len(data.x), open_image, compute_fingerprint), options)
    test = _apply_backbone(data.test, options) if data.test else None
    return encoded.replace(y=data.y, test=test)
