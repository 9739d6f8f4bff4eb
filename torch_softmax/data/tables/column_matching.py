"""Matching of a table's columns to the columns on which a model was trained.

If both the table and the model have column names, columns match by name, in any order and letter case. Otherwise they
match by position, with a warning if only one side has names. pandas' default names 0, 1, ... count as names only if one
of them is the name of a feature column.
"""

# Array inputs call `warn_positional_match`, and must not import pandas.
__lazy_modules__ = ["torch_softmax.data.tables.table"]

import dataclasses
import warnings

from ..dataset import DataError, ReadOptions
from ..recipe import LABEL, Column
from .cells import format_count, format_list, quote_text
from .table import Table

_MODEL_HAS_NO_NAMES = "the model's features have no names"


def apply_recipe_names(table: Table, options: ReadOptions) -> Table:
    """Return `table` with the recipe's column names if its columns must match by position, and otherwise unchanged."""
    recipe = options.recipe
    if recipe.columns is None:
        return table
    feature_names = [column.name for column in recipe.get_feature_columns()]
    if table.has_header and recipe.has_column_names():
        has_default_names = table.names == [str(index) for index in range(len(table.names))]  # pandas' 0, 1, ...
        if not has_default_names or any(table.find_matching_columns(name) for name in feature_names):
            return table
    # Matching by position skips the ID column and unnamed columns, such as a row index.
    id_indices = table.find_matching_columns(options.id_column) if options.id_column and table.has_header else []
    column_indices = [index for index, name in enumerate(table.names) if name and index not in id_indices]
    all_names = [column.name for column in recipe.columns]
    names_without_label = [column.name for column in recipe.columns if column.kind != LABEL]
    for candidate_names in all_names, names_without_label, feature_names:
        if len(candidate_names) == len(column_indices):
            original_names = table.names if table.has_header else None
            name_by_index = dict(zip(column_indices, candidate_names))
            names = [name_by_index.get(index, name) for index, name in enumerate(table.names)]
            return dataclasses.replace(table, names=names, has_header=False, original_names=original_names)
    if not (table.has_header or recipe.has_column_names()):
        # The table and the recipe both name their columns "1", "2", ..., which match even if the column counts differ.
        return table
    raise DataError(
        f"{table.source}: its {format_count(len(column_indices), 'column')} can only match by position, but the model "
        f"takes {len(feature_names)}: {format_list([quote_text(name) for name in feature_names])}"
    )


def match_feature_columns(
    table: Table, options: ReadOptions, excluded_indices: list[int | None]
) -> tuple[list[int], list[Column]]:
    """Return the indices of the columns of `table` that give the model's features, and the encoding of each.

    A model that was trained on an array takes every named column that is not in `excluded_indices`.
    """
    if options.recipe.columns is not None:
        columns = options.recipe.get_feature_columns()
        names = [column.name for column in columns]
        column_indices = table.get_column_indices(names)
        if not table.has_header and options.recipe.has_column_names():
            warn_positional_match(table.source, names)
        elif table.original_names:
            original_names = [table.original_names[index] for index in column_indices]
            warn_positional_match(table.source, original_names, cause=_MODEL_HAS_NO_NAMES)
        return column_indices, columns
    column_indices = [index for index, name in enumerate(table.names) if name and index not in excluded_indices]
    names = [table.names[index] for index in column_indices]
    if table.has_header:
        warn_positional_match(table.source, names, cause=_MODEL_HAS_NO_NAMES)
    return column_indices, [Column(name) for name in names]


def warn_positional_match(source: str, names: list[str], cause: str = "its columns have no names") -> None:
    order = format_list([quote_text(name) for name in names])
    warnings.warn(f"{source}: {cause}, so the columns are matched by position: {order}", stacklevel=2)
