"""Conversion of in-memory arrays, tensors and sparse matrices to a `Dataset`."""

from typing import Any

import numpy as np

from ..dataset import DataError, Dataset
from ..recipe import Recipe
from . import sparse


def from_arrays(source: str, x: Any, y: Any = None) -> Dataset:
    """Return a dataset of arrays, tensors or sparse matrices. Dimensions of `x` after the first are flattened."""
    if sparse.is_sparse_input(x):
        x = sparse.to_csr(source, x)
        return Dataset(source, x, to_labels(source, y, row_count=x.shape[0]))
    x = to_numpy(source, "x", x)
    if x.dtype.kind not in "biuf":
        x = _to_float64(source, x)
    if x.ndim < 2 or x.size == 0:
        raise DataError(f"{source}: x must have shape (rows, features) with no size 0, but its shape is {x.shape}")
    y = to_labels(source, y, row_count=len(x))
    recipe = _infer_recipe(x)
    return Dataset(source, x.reshape(len(x), -1), y, recipe, feature_scale=1 / 255 if recipe.pixels else 1.0)


def to_labels(source: str, y: Any, row_count: int) -> np.ndarray | None:
    """Return `y` as a vector of `row_count` raw labels, or None if `y` is None."""
    if y is None:
        return None
    y = _to_label_vector(source, y)
    if len(y) != row_count:
        raise DataError(f"{source}: x has {row_count} rows but y has {len(y)} labels")
    if y.dtype.kind not in "biufSUO":
        raise DataError(f"{source}: labels must be integers or strings, not {y.dtype}")
    return y


def _infer_recipe(x: np.ndarray) -> Recipe:
    shape = list(x.shape[1:])
    if len(shape) == 3 and shape[-1] == 1:  # a single channel is a greyscale image
        shape.pop()
    is_image = len(shape) == 2 or (len(shape) == 3 and shape[-1] == 3)
    row_shape = [size for size in shape if size > 1]
    return Recipe(
        pixels=x.dtype == np.uint8 and x.ndim > 2,
        image_shape=shape if is_image else None,
        row_shape=row_shape if len(row_shape) > 1 else None,
    )


def _to_label_vector(source: str, y: Any) -> np.ndarray:
    if isinstance(y, np.ma.MaskedArray):
        y = np.where(np.ma.getmaskarray(y), np.array(None), y.data.astype(object))
    elif isinstance(y, list | tuple) and any(isinstance(label, str) for label in y):
        y = np.array(y, object)  # a string dtype would turn NaN into "nan", and pad each label to the longest
    y = to_numpy(source, "y", y)
    if y.dtype.kind == "T":  # NumPy's variable-width `StringDType`
        y = y.astype(object)
    if y.ndim == 1:
        return y
    if y.ndim == 2 and y.shape[1] == 1:
        return y[:, 0]
    if y.ndim == 2 and _is_one_hot(y):
        return y.argmax(1)
    raise DataError(f"{source}: y must have shape (rows,) or (rows, 1), or be one-hot, but its shape is {y.shape}")


def _is_one_hot(y: np.ndarray) -> bool:
    if y.dtype.kind not in "biuf":
        return False
    is_one = y == 1
    return bool((is_one.sum(1) == 1).all() and (is_one | (y == 0)).all())


def to_numpy(source: str, name: str, value: Any) -> np.ndarray:
    """Return `value` as a dense NumPy array, with NaN for masked entries. `name` is the value's name in errors."""
    if sparse.is_sparse_input(value):
        raise DataError(f"{source}: {name} must be a dense array, not a sparse {type(value).__name__}")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.ma.filled(value.astype(np.float64), np.nan)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.itemsize < 4:  # NumPy has no bfloat16
            value = value.float()
        return value.numpy()
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = [to_numpy(source, name, row) for row in value]
    try:
        return value if isinstance(value, np.memmap) else np.asarray(value)
    except ValueError as error:
        raise DataError(f"{source}: the rows of {name} differ in length") from error


def _to_float64(source: str, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind not in "OUS" or x.ndim != 2:
        raise DataError(f"{source}: x must be real numbers of shape (rows, features), not {x.dtype} of shape {x.shape}")
    try:
        return x.astype(np.float64)
    except (TypeError, ValueError) as error:
        for (row_index, column_index), value in np.ndenumerate(x):
            try:
                float(value)
            except (TypeError, ValueError):
                raise DataError(
                    f"{source}: row {row_index}, column {column_index} is {str(value)!r}, not a number"
                ) from error
        raise
