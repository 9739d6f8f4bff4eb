"""`Table`, the common representation of text files, Parquet files and data frames."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from ..dataset import DataError
from .cells import MISSING_TOKENS, TextColumn, fold_text, format_list, quote_text, to_text

MAX_COLUMNS = 100_000
ColumnCells = np.ndarray | TextColumn  # an array of numbers, booleans or datetime64; any other type is held as text


@dataclass(frozen=True)
class Table:
    """The named columns of a table, before they are encoded as features."""

    source: str  # the input's name in messages
    names: list[str]  # "1", "2", ... if there is no header; "" for an unnamed column
    columns: list[ColumnCells]
    row_numbers: Sequence[int]  # shown in messages and predictions
    has_header: bool = True
    original_names: list[str] | None = None  # the header, if `apply_recipe_names` has replaced `names`
    decimal_mark: str | None = None  # "." or ",", or None if no cell determines the mark
    categorical_indices: frozenset[int] = frozenset()  # the columns that have a categorical dtype

    @property
    def row_count(self) -> int:
        return len(self.row_numbers)

    @cached_property
    def _indices_by_name_key(self) -> dict[str, list[int]]:
        indices_by_key: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            indices_by_key.setdefault(get_name_key(name), []).append(index)
        return indices_by_key

    def find_matching_columns(self, name: str) -> list[int]:
        """Return the indices of the columns called `name` in any letter case. Among several, prefer exact matches."""
        indices = self._indices_by_name_key.get(get_name_key(name), [])
        if len(indices) < 2:
            return indices
        return [index for index in indices if self.names[index] == name] or indices

    def get_column_indices(self, names: Sequence[str]) -> list[int]:
        """Return the column index of each of `names`. Raise unless each name matches exactly one column."""
        matches = [self.find_matching_columns(name) for name in names]
        if all(len(indices) == 1 for indices in matches):
            return [index for (index,) in matches]
        absent_names = [repr(name) for name, indices in zip(names, matches) if not indices]
        duplicate_counts = {name: len(indices) for name, indices in zip(names, matches) if len(indices) > 1}
        errors = [f"has no column called {format_list(absent_names, max_items=50)}"] if absent_names else []
        errors += [f"has {column_count} columns called {name!r}" for name, column_count in duplicate_counts.items()]
        raise DataError(f"{self.source}: {format_list(errors)}; {self.describe_names()}")

    def get_missing_mask(self, column_index: int) -> np.ndarray:
        """Return a mask of the missing cells of one column."""
        cells = self.columns[column_index]
        if isinstance(cells, TextColumn):
            return np.array([value in MISSING_TOKENS for value in cells.values])[cells.codes]
        return cells != cells

    def take_rows(self, row_indices: np.ndarray) -> "Table":
        columns = [
            cells._replace(codes=cells.codes[row_indices]) if isinstance(cells, TextColumn) else cells[row_indices]
            for cells in self.columns
        ]
        return dataclasses.replace(self, columns=columns, row_numbers=np.array(self.row_numbers)[row_indices].tolist())

    def overwrite_invalid_rows(self, is_valid: np.ndarray) -> "Table":
        """Return a copy in which the first valid row replaces each row where `is_valid` is False.

        The replaced rows keep their indices, and their original cells cannot cause a parse error.
        """
        table = self.take_rows(np.where(is_valid, np.arange(self.row_count), is_valid.argmax()))
        return dataclasses.replace(table, row_numbers=self.row_numbers)

    def describe_names(self) -> str:
        """Return a clause for error messages that lists the column names."""
        if not self.has_header:
            return f"it has no header, so its columns are called 1 to {len(self.names)}"
        return f"its columns are {format_list([quote_text(name) for name in self.names[:1000]], max_items=12)}"


def get_name_key(name: str) -> str:
    """Return the key by which column names are compared. It omits the "# " that `np.savetxt` puts before a header."""
    return fold_text(name).removeprefix("# ")


def check_column_count(source: str, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise DataError(f"{source}: has {column_count} columns, over the limit of {MAX_COLUMNS}")


def make_positional_names(column_count: int) -> list[str]:
    """Return "1", "2", ..., the column names of a table without a header."""
    return [str(position) for position in range(1, column_count + 1)]


def from_frame(source: str, frame: Any) -> Table:
    """Convert a pandas data frame, or any data frame that Arrow can import, to a `Table`."""
    if not isinstance(frame, pd.DataFrame):
        if hasattr(frame, "collect"):
            raise DataError(f"{source}: is a lazy frame; call its collect() method first")
        return from_arrow(source, pyarrow.table(frame), first_row_number=0)
    _check_shape(source, *frame.shape)
    names = [to_text(name) for name in frame.columns]
    columns = [convert_series(source, series) for _, series in frame.items()]
    categorical_indices = [index for index, dtype in enumerate(frame.dtypes) if isinstance(dtype, pd.CategoricalDtype)]
    return Table(source, names, columns, range(len(frame)), categorical_indices=frozenset(categorical_indices))


def from_arrow(source: str, arrow_table: pyarrow.Table, first_row_number: int) -> Table:
    """Convert an Arrow table to a `Table`, without the index columns that pandas may have stored."""
    named_columns = [
        (name, column)
        for name, column in zip(arrow_table.column_names, arrow_table.columns)
        if not name.startswith("__index_level_")
    ]
    _check_shape(source, arrow_table.num_rows, len(named_columns))
    names = [to_text(name) for name, _ in named_columns]
    columns = [_convert_arrow_column(source, name, column) for name, column in named_columns]
    categorical_indices = frozenset(
        index for index, (_, column) in enumerate(named_columns) if pyarrow.types.is_dictionary(column.type)
    )
    row_numbers = range(first_row_number, first_row_number + arrow_table.num_rows)
    return Table(source, names, columns, row_numbers, categorical_indices=categorical_indices)


def _convert_arrow_column(source: str, name: str, column: pyarrow.ChunkedArray) -> ColumnCells:
    """Return the cells of an Arrow column. Most numeric columns bypass pandas, which would copy them."""
    is_integer = pyarrow.types.is_integer(column.type)
    if is_integer or pyarrow.types.is_floating(column.type):
        values = column.to_numpy()
        # With a missing cell, integers become floats, which cannot represent a long ID exactly.
        if not (is_integer and column.null_count and (np.abs(values) >= 2**53).any()):
            return values
    return convert_series(source, column.to_pandas(integer_object_nulls=True).rename(name))


def _check_shape(source: str, row_count: int, column_count: int) -> None:
    if not (row_count and column_count):
        raise DataError(
            f"{source}: must have at least one row and one column, but its shape is {row_count, column_count}"
        )
    check_column_count(source, column_count)


def from_rows(source: str, rows: np.ndarray) -> Table:
    """Convert a two-dimensional array to a `Table` without a header."""
    row_count, column_count = rows.shape
    frame = pd.DataFrame(rows).infer_objects()
    columns = [convert_series(source, series) for _, series in frame.items()]
    return Table(source, make_positional_names(column_count), columns, range(row_count), has_header=False)


def convert_series(source: str, series: pd.Series) -> ColumnCells:
    """Return the cells of a pandas column. Time zones are converted to UTC, and durations to seconds."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufM":
        return np.asarray(series.values)
    if dtype.kind in "biuf":  # a nullable extension dtype
        return series.to_numpy(np.float64, na_value=np.nan)
    if dtype.kind == "M" and getattr(dtype, "tz", None):
        return series.dt.tz_convert(None).to_numpy()
    if dtype.kind == "m":
        return series.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    try:
        codes, values = series.factorize(use_na_sentinel=False)
    except (TypeError, NotImplementedError) as error:
        cause = "holds lists or other collections; split it into one column per element, or drop it"
        raise DataError(f"{source}: column {series.name!r} {cause}") from error
    return TextColumn([to_text(value) for value in values.tolist()], codes)
