"""Validation that rejects data that is too large, not finite, or incompatible with a trained model."""

import numpy as np

from .arrays.blocks import is_sparse, iter_blocks
from .dataset import DataError, Dataset
from .recipe import Recipe

MAX_IN_MEMORY_BYTES = 64 * 2**30  # x.npy is memory-mapped, so this limit does not apply to it
MAX_FEATURE_MAGNITUDE = 1e30


def check_size(source: object, byte_count: int) -> None:
    """Raise if `byte_count`, the size of the data from `source`, exceeds `MAX_IN_MEMORY_BYTES`."""
    if byte_count > MAX_IN_MEMORY_BYTES:
        raise DataError(
            f"{source}: holds {byte_count / 2**30:.0f} GiB, over the limit of {MAX_IN_MEMORY_BYTES // 2**30} GiB for "
            "data that is read into memory; use a directory with x.npy and y.npy"
        )


def check_values(data: Dataset) -> None:
    """Raise if a feature is NaN, or its absolute value exceeds `MAX_FEATURE_MAGNITUDE`."""
    if data.x.dtype.kind != "f":
        return
    if is_sparse(data.x):
        values = data.x.data
        if len(values) and not _is_in_range(values):
            index = _find_first_out_of_range(values)
            row_index = int(np.searchsorted(data.x.indptr, index, side="right")) - 1
            raise _make_range_error(data, row_index, data.x.indices[index], values[index])
        return
    for start, block in iter_blocks(data.x):
        if not _is_in_range(block):
            row_index, column_index = divmod(_find_first_out_of_range(block), data.feature_count)
            raise _make_range_error(data, start + row_index, column_index, block[row_index, column_index])


def _is_in_range(values: np.ndarray) -> bool:
    return max(float(values.max()), -float(values.min())) <= MAX_FEATURE_MAGNITUDE  # False for NaN


def _find_first_out_of_range(values: np.ndarray) -> int:
    """Return the flat index of the first value that is NaN or too large."""
    return int((np.abs(values, dtype=np.float64) <= MAX_FEATURE_MAGNITUDE).argmin())


def _make_range_error(data: Dataset, row_index: int, column_index: int, value: float) -> DataError:
    return DataError(
        f"{data.source}: {data.get_row_name(row_index)}, column {column_index} is "
        f"{'NaN' if np.isnan(value) else value}; features must be finite and at most {MAX_FEATURE_MAGNITUDE:g}"
    )


def check_not_constant(data: Dataset, row_indices: np.ndarray) -> None:
    """Raise if all the rows in `row_indices` have the same features."""
    if is_sparse(data.x):
        # Consecutive blocks overlap by one row, so that every adjacent pair is compared.
        sparse_blocks = (data.x[row_indices[start : start + 1025]] for start in range(0, len(row_indices) - 1, 1024))
        has_variation = any((block[1:] != block[:-1]).nnz for block in sparse_blocks)
    else:
        first_row = data.x[row_indices[0]]
        has_variation = any((block != first_row).any() for _, block in iter_blocks(data.x, row_indices, 2**16))
    if not has_variation:
        raise DataError(f"{data.source}: every row has the same features, so there is nothing to learn from")


def prepare_model_input(data: Dataset, recipe: Recipe, feature_count: int) -> Dataset:
    """Validate `data` for a model with this `recipe` and `feature_count`, and return it with `feature_scale` set."""
    if data.feature_count != feature_count:
        raise DataError(
            f"{data.source}: has {data.feature_count} features, but the model was trained on {feature_count}"
        )
    shape = data.recipe.row_shape or data.recipe.image_shape
    expected_shape = recipe.row_shape or recipe.image_shape
    if shape and expected_shape and shape != expected_shape:
        raise DataError(
            f"{data.source}: its rows have shape {tuple(shape)}, but the model was trained on {tuple(expected_shape)}"
        )
    check_values(data)
    if not recipe.pixels:  # the model was not trained on 8-bit pixels
        return data.replace(feature_scale=1.0)
    if is_sparse(data.x):
        raise DataError(f"{data.source}: is sparse, but the model takes images")
    is_in_unit_range = data.x.dtype.kind == "f" and all(block.max() <= 1 for _, block in iter_blocks(data.x))
    if data.x.dtype != np.uint8 and any(block.min() < 0 or block.max() > 255 for _, block in iter_blocks(data.x)):
        raise DataError(
            f"{data.source}: the model takes pixels from 0 to 255, or from 0.0 to 1.0, but x has values out of range"
        )
    return data.replace(feature_scale=1.0 if is_in_unit_range else 1 / 255)
