"""Parsing of one column's cells as numbers or dates, with a description of the first invalid cell."""

from typing import NamedTuple

import numpy as np

from ..recipe import DATE, Column
from . import dates, numerals
from .cells import TextColumn, is_missing_token, quote_text, to_text_column
from .table import ColumnCells


class CellError(NamedTuple):
    """The first invalid cell of a column. It is returned, not raised, so that one error can cover all columns."""

    row_index: int  # zero-based
    cause: str  # completes the message "row 1, column 'a' is ..."


class ParsedColumn(NamedTuple):
    values: np.ndarray  # NaN where a cell is missing; dates are in days since 1970
    error: CellError | None = None
    day_first: bool | None = None
    decimal_mark: str | None = None


def parse_column(column: Column, cells: ColumnCells, decimal_mark: str | None) -> ParsedColumn:
    """Parse `cells` as numbers or dates, according to `column.kind`.

    `decimal_mark` is the mark detected in the whole table, or None if it is unknown.
    """
    if isinstance(cells, np.ndarray):
        is_datetime = cells.dtype.kind == "M"
        if is_datetime and column.kind == DATE:
            return ParsedColumn(dates.to_epoch_days(cells))
        if not is_datetime and column.kind != DATE:
            return ParsedColumn(cells, decimal_mark="," if decimal_mark == "," else None)
        if is_datetime:
            cells = cells.astype(str)
    text = to_text_column(cells)
    return _parse_date_column(column, text) if column.kind == DATE else _parse_number_column(column, text, decimal_mark)


def _parse_number_column(column: Column, text: TextColumn, decimal_mark: str | None) -> ParsedColumn:
    quantities = [numerals.split_unit(value) for value in text.values]
    parsed = numerals.parse_numbers(quantities, column.unit, decimal_mark or column.decimal_mark)
    error = _find_invalid_cell(column, text, parsed.values)
    if parsed.ambiguous_cell and not error and not column.decimal_mark:
        cause = "whose mark could separate decimals or thousands (save the file without thousands separators)"
        error = _make_ambiguity_error(text, parsed.ambiguous_cell, cause)
    detected_mark = None if parsed.ambiguous_cell else parsed.decimal_mark
    return ParsedColumn(parsed.values[text.codes], error, decimal_mark=detected_mark)


def _parse_date_column(column: Column, text: TextColumn) -> ParsedColumn:
    # A column that is declared as dates may also have the format YYYYMMDD, which is otherwise inferred to be a number.
    cells = [
        f"{cell[:4]}-{cell[4:6]}-{cell[6:]}" if len(cell) == 8 and cell.isdigit() else cell for cell in text.values
    ]
    parsed = dates.parse_dates(cells, day_first=column.day_first)
    error = _find_invalid_cell(column, text, parsed.days)
    if parsed.ambiguous_cell and not error:
        cause = "in which either the day or the month could be first (train with --day-first or --no-day-first)"
        error = _make_ambiguity_error(text, parsed.ambiguous_cell, cause)
    day_first = column.day_first if parsed.day_first is None else parsed.day_first
    return ParsedColumn(parsed.days[text.codes], error, day_first)


def _find_invalid_cell(column: Column, text: TextColumn, parsed_values: np.ndarray) -> CellError | None:
    """Return the first cell that is neither parsed nor missing, or None. `parsed_values` corresponds to `text.values`.

    With `column.text_is_missing`, no cell is invalid, unless `text.values` has 10 or more entries and none of them
    parses to a finite value.
    """
    is_invalid = np.isnan(parsed_values) & (text.count_values() > 0)
    for code in np.flatnonzero(is_invalid):
        is_invalid[code] = not is_missing_token(text.values[code])
    treats_text_as_missing = column.text_is_missing and (np.isfinite(parsed_values).any() or len(parsed_values) < 10)
    if treats_text_as_missing or not is_invalid.any():
        return None
    row_index = text.find_first_row(is_invalid)
    return CellError(row_index, f"{quote_text(text.values[text.codes[row_index]])}, not a {column.kind}")


def _make_ambiguity_error(text: TextColumn, cell: str, cause: str) -> CellError:
    return CellError(text.find_first_row(np.array([cell in value for value in text.values])), f"{cell}, {cause}")
