"""Conversion of a `Table` to a `Dataset`. Files and data frames share this code once they are a `Table`."""

__lazy_modules__ = ["pyarrow.parquet"]

from collections.abc import Set
from pathlib import Path

import numpy as np
import pyarrow.parquet

from ..checks import check_size
from ..classes import get_labeled_mask, parse_labels
from ..dataset import DataError, Dataset, ReadOptions
from ..recipe import CATEGORY, DATE, NUMBER, Recipe, describe_columns
from . import csv_reader
from .cells import TextColumn, to_text_column
from .column_matching import apply_recipe_names, match_feature_columns
from .column_types import fit_columns
from .csv_dialect import ExpectedHeader
from .feature_encoding import encode_table
from .table import ColumnCells, Table, from_arrow, get_name_key


def read_text_table(path: Path, options: ReadOptions) -> Dataset:
    recipe = options.recipe
    names = [recipe.label, *(column.name for column in recipe.get_feature_columns())]
    has_header = recipe.has_column_names() if options.is_recipe_fitted and recipe.columns else None
    expected = ExpectedHeader({get_name_key(name) for name in names if name}, has_header)
    table = csv_reader.read_file(path, expected, lambda empty_table: _select_text_columns(empty_table, options))
    return from_table(table, options, has_text_labels=True)


def read_parquet_table(path: Path, options: ReadOptions) -> Dataset:
    try:
        # Given a path, Arrow would take a directory name such as fold=1 for a partition, and add it as a column.
        with path.open("rb") as raw:
            file = pyarrow.parquet.ParquetFile(raw)
            row_groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(path, sum(row_group.total_byte_size for row_group in row_groups))
            arrow_table = file.read()
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path}: corrupt, or not a Parquet file ({str(error)[:120]})") from error
    return from_table(from_arrow(str(path), arrow_table, first_row_number=1), options)


def _select_text_columns(empty_table: Table, options: ReadOptions) -> Set[int]:
    """Return the indices of the columns that must keep their original text, even if it looks numeric."""
    names = [options.recipe.label, options.id_column, options.group_column]
    names += [name for name, kind in options.kinds.items() if kind in (CATEGORY, DATE)]
    if options.is_recipe_fitted:
        empty_table = apply_recipe_names(empty_table, options)
        names += [column.name for column in options.recipe.get_feature_columns() if column.kind != NUMBER]
    if options.requires_labels:
        _find_label_index(empty_table, options)  # raises for a wrong label column name before the rows are read
    return {index for name in names if name for index in empty_table.find_matching_columns(name)}


def from_table(
    table: Table,
    options: ReadOptions,
    *,
    y: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    has_text_labels: bool = False,
) -> Dataset:
    """Encode `table` with `options.recipe` if `options.is_recipe_fitted`, and otherwise fit a new recipe to `table`.

    Args:
        y: the labels, or None to read them from the column `options.recipe.label` if `options.requires_labels`.
        weights: the sample weights. Rows with weight 0, like rows without a label, do not affect a new recipe.
        has_text_labels: whether the label column comes from a text file, so that integer labels must be parsed.
    """
    if options.is_recipe_fitted:
        table = apply_recipe_names(table, options)
    _check_unnamed_columns(table)
    label_index = _find_label_index(table, options) if y is None else None
    if label_index is not None and options.requires_labels:
        y = _to_label_array(table.columns[label_index], should_parse=has_text_labels and not options.is_recipe_fitted)

    if options.is_recipe_fitted:
        data = _apply_recipe(table, options, label_index)
    else:
        assert y is not None
        is_valid = get_labeled_mask(y) if weights is None else get_labeled_mask(y) & (weights > 0)
        if not is_valid.any():
            weight_clause = "" if weights is None else " and a positive sample_weight"
            raise DataError(f"{table.source}: no row has a label{weight_clause}")
        data = _fit_and_apply_recipe(table, options, label_index, is_valid)
    ids = _get_text_column(table, options.id_column)
    groups = _get_text_column(table, options.group_column)
    return data.replace(y=y, ids=ids, groups=None if groups is None else groups.to_array())


def _find_label_index(table: Table, options: ReadOptions) -> int | None:
    """Return the index of the label column, or None if it is absent and labels are not required."""
    name = options.recipe.label
    if options.requires_labels and name is None:
        raise DataError(f"{table.source}: name the column of classes with --label; {table.describe_names()}")
    if name is None or not (options.requires_labels or table.find_matching_columns(name)):
        return None
    [index] = table.get_column_indices([name])
    return index


def _to_label_array(cells: ColumnCells, *, should_parse: bool) -> np.ndarray:
    if not isinstance(cells, TextColumn):
        return cells.astype(str) if cells.dtype.kind == "M" else cells
    values = parse_labels(cells.values) if should_parse else cells.values
    if all(isinstance(value, int) for value in values):
        return np.array(values)[cells.codes]
    return np.array(values, object)[cells.codes]


def _get_text_column(table: Table, name: str | None) -> TextColumn | None:
    if name is None:
        return None
    [index] = table.get_column_indices([name])
    return to_text_column(table.columns[index])


def _check_unnamed_columns(table: Table) -> None:
    """Raise if an unnamed column, other than the first, has a value in some rows but in no more than half of them.

    The cells of those rows are probably shifted, because a valid unnamed column is empty or holds row names.
    """
    for index, name in enumerate(table.names):
        if not name and index > 0:
            is_filled = ~table.get_missing_mask(index)
            if 0 < is_filled.sum() <= table.row_count / 2:
                row_number = table.row_numbers[int(is_filled.argmax())]
                raise DataError(
                    f"{table.source}: row {row_number} has a value in column {index + 1}, which has no name"
                )


def _apply_recipe(table: Table, options: ReadOptions, label_index: int | None) -> Dataset:
    excluded_indices = [label_index, *(table.find_matching_columns(options.id_column) if options.id_column else [])]
    column_indices, columns = match_feature_columns(table, options, excluded_indices)
    if not column_indices:
        raise DataError(f"{table.source}: has no feature columns; {table.describe_names()}")
    is_blank = None
    # A model without fill values cannot encode missing cells, so rows with only missing cells are marked as skipped.
    if any(column.kind == NUMBER and column.fill is None for column in columns):
        is_blank = np.logical_and.reduce([table.get_missing_mask(index) for index in column_indices])
        if is_blank.any() and not is_blank.all():
            table = table.overwrite_invalid_rows(is_valid=~is_blank)
        else:
            is_blank = None
    x = encode_table(table, column_indices, columns, is_recipe_fitted=True)
    recipe = Recipe(label=options.recipe.label, columns=columns)
    return Dataset(table.source, x, y=None, recipe=recipe, row_numbers=table.row_numbers, blank_row_mask=is_blank)


def _fit_and_apply_recipe(table: Table, options: ReadOptions, label_index: int | None, is_valid: np.ndarray) -> Dataset:
    """Fit a recipe to the rows where `is_valid` is True, and encode the table with that recipe.

    Each invalid row is replaced by a copy of the first valid row, so that its original cells cannot cause an error.
    """
    training_table = table
    if not is_valid.all():
        training_table = table.take_rows(np.flatnonzero(is_valid))
        table = table.overwrite_invalid_rows(is_valid)
    columns = fit_columns(training_table, options, label_index)
    recipe = Recipe(None if label_index is None else table.names[label_index], columns, has_header=table.has_header)
    column_indices = [index for index, column in enumerate(columns) if column.is_feature]
    if not column_indices:
        raise DataError(f"{table.source}: has no feature columns. {' '.join(describe_columns(recipe))}")
    x = encode_table(table, column_indices, recipe.get_feature_columns(), is_recipe_fitted=False)
    return Dataset(table.source, x, y=None, recipe=recipe, row_numbers=table.row_numbers)
