"""Encoding of a table's cells as a feature matrix, according to a recipe's columns."""

__lazy_modules__ = ["scipy.sparse"]

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ..checks import MAX_FEATURE_MAGNITUDE, check_size
from ..dataset import DataError
from ..recipe import CATEGORY, DATE, NUMBER, Column
from . import dates
from .cells import MISSING_TOKENS, format_list, match_texts, quote_text, to_text_column
from .parsing import CellError, parse_column
from .table import ColumnCells, Table

SPARSE_THRESHOLD_CELLS = 2**24  # a larger feature matrix is stored as CSR if one-hot encoding makes it over 90% zeros


class OneHotFeatures(NamedTuple):
    indices: np.ndarray  # (N,) the index of the feature that is 1 in each row, or -1 if all the row's features are 0
    feature_count: int


class EncodedColumn(NamedTuple):
    features: list[np.ndarray] | OneHotFeatures
    error: CellError | None = None
    # The number of cells whose category is not in `Column.values`, or that are missing although no training cell was.
    unseen_count: int = 0


def encode_table(
    table: Table, column_indices: Sequence[int], columns: Sequence[Column], *, is_recipe_fitted: bool
) -> Any:
    """Return the (N, D) features, dense or CSR, from the columns of `table` at `column_indices`.

    Args:
        columns: the encoding of the column at each of `column_indices`.
        is_recipe_fitted: whether `columns` were fitted to another table. If so, unseen values cause a warning.
    """
    encoded_columns = []
    for index, column in zip(column_indices, columns):
        cells = table.columns[index]
        if column.kind == CATEGORY:
            encoded_columns.append(_encode_category(column, cells))
        else:
            encoded_columns.append(_encode_number_or_date(column, cells, table.decimal_mark))
    _raise_cell_errors(table, columns, encoded_columns, is_recipe_fitted=is_recipe_fitted)
    if is_recipe_fitted:
        _warn_unseen_values(table, columns, encoded_columns)
    return _build_matrix(table, [encoded.features for encoded in encoded_columns])


def _encode_category(column: Column, cells: ColumnCells) -> EncodedColumn:
    text = to_text_column(cells)
    index_by_code = match_texts(["" if value in MISSING_TOKENS else value for value in text.values], column.values)
    is_unseen = index_by_code < 0
    unseen_count = int(text.count_values()[is_unseen].sum())
    if column.has_pool:  # the last feature is "other", which all unseen categories share
        index_by_code[is_unseen] = len(column.values)
    features = OneHotFeatures(index_by_code[text.codes], feature_count=len(column.values) + column.has_pool)
    return EncodedColumn(features, unseen_count=unseen_count)


def _encode_number_or_date(column: Column, cells: ColumnCells, decimal_mark: str | None) -> EncodedColumn:
    parsed = parse_column(column, cells, decimal_mark)
    values = parsed.values
    error = parsed.error
    limit = MAX_FEATURE_MAGNITUDE
    is_in_range = values.dtype.kind != "f" or -limit <= float(values.min()) <= float(values.max()) <= limit
    if is_in_range and column.kind == NUMBER and not column.has_indicator:
        return EncodedColumn([values], error)

    is_missing = np.isnan(values)
    is_too_large = np.abs(values, dtype=np.float64) > limit
    if is_too_large.any():
        row_index = int(is_too_large.argmax())
        error = error or CellError(row_index, f"{values[row_index]}, but features must be finite and at most {limit:g}")
    if column.fill is None:  # the model has no replacement for a missing cell
        error = error or CellError(int(is_missing.argmax()), "empty, and this model has no fill value")
        return EncodedColumn([], error)

    filled = np.where(is_missing, column.fill, values)
    features = dates.encode_dates(filled, column.fill, has_time=column.has_time) if column.kind == DATE else [filled]
    if column.has_indicator:
        return EncodedColumn([*features, is_missing], error)
    return EncodedColumn(features, error, unseen_count=int(is_missing.sum()))


def _raise_cell_errors(
    table: Table, columns: Sequence[Column], encoded_columns: list[EncodedColumn], *, is_recipe_fitted: bool
) -> None:
    """Raise one `DataError` that names the first invalid cell of each column (up to 50), if there are any."""
    errors = [
        f"row {table.row_numbers[encoded.error.row_index]}, column {column.name!r} is {encoded.error.cause}"
        for column, encoded in zip(columns, encoded_columns)
        if encoded.error
    ]
    if not errors:
        return
    message = f"{table.source}: {'; '.join(errors[:50])}"
    if len(errors) > 50:
        message += f"; {len(errors) - 50} more columns have invalid cells"
    if not is_recipe_fitted:
        message += (
            ". Fix the data, or pass the column to --ignore or --category; --number and --date read invalid text as "
            "missing"
        )
    raise DataError(message)


def _warn_unseen_values(table: Table, columns: Sequence[Column], encoded_columns: list[EncodedColumn]) -> None:
    missing_descriptions: list[str] = []
    category_descriptions: list[str] = []
    for column, encoded in zip(columns, encoded_columns):
        if encoded.unseen_count:
            descriptions = category_descriptions if column.kind == CATEGORY else missing_descriptions
            descriptions.append(f"{encoded.unseen_count} in {quote_text(column.name)}")
    if missing_descriptions:
        warnings.warn(
            f"{table.source}: missing cells are filled with the training median: {format_list(missing_descriptions)}",
            stacklevel=2,
        )
    if category_descriptions:
        warnings.warn(
            f"{table.source}: new or rare categories are encoded as 'other': {format_list(category_descriptions)}",
            stacklevel=2,
        )


def _build_matrix(table: Table, column_features: list[list[np.ndarray] | OneHotFeatures]) -> Any:
    # A segment is one dense feature or one group of one-hot features, so it has at most one nonzero in each row.
    segments = [
        segment
        for features in column_features
        for segment in ([features] if isinstance(features, OneHotFeatures) else features)
    ]
    segment_sizes = [segment.feature_count if isinstance(segment, OneHotFeatures) else 1 for segment in segments]
    offsets = np.cumsum([0, *segment_sizes]).tolist()
    feature_count = offsets.pop()
    dtype = np.result_type(
        np.float32, *{segment.dtype for segment in segments if not isinstance(segment, OneHotFeatures)}
    )
    if table.row_count * feature_count > SPARSE_THRESHOLD_CELLS and feature_count > 10 * len(segments):
        return _build_sparse_matrix(segments, offsets, (table.row_count, feature_count), dtype)

    check_size(table.source, table.row_count * feature_count * dtype.itemsize)
    x_transposed = np.zeros((feature_count, table.row_count), dtype)
    for offset, segment in zip(offsets, segments):
        if isinstance(segment, OneHotFeatures):
            row_indices = np.flatnonzero(segment.indices >= 0)
            x_transposed[offset + segment.indices[row_indices], row_indices] = 1
        else:
            x_transposed[offset] = segment
    return x_transposed.T


def _build_sparse_matrix(
    segments: list[np.ndarray | OneHotFeatures], offsets: list[int], shape: tuple[int, int], dtype: np.dtype
) -> Any:
    row_count, _ = shape
    values = np.empty((row_count, len(segments)), dtype)
    feature_indices = np.empty(values.shape, np.int64)
    for segment_index, (offset, segment) in enumerate(zip(offsets, segments)):
        if isinstance(segment, OneHotFeatures):
            values[:, segment_index] = segment.indices >= 0
            feature_indices[:, segment_index] = offset + segment.indices.clip(min=0)
        else:
            values[:, segment_index] = segment
            feature_indices[:, segment_index] = offset
    row_offsets = np.arange(row_count + 1) * len(segments)
    x = scipy.sparse.csr_array((values.ravel(), feature_indices.ravel(), row_offsets), shape)
    x.eliminate_zeros()
    return x
