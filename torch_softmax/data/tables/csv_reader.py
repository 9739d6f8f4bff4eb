"""The reader for delimited text, built on pandas. Every record becomes a row, or causes an error that names it.

Rows are numbered from 1 below the header. A line of only separators is a record. A blank line is not a record, unless
the table has only one column.
"""

import csv
import dataclasses
import io
import re
import warnings
from collections.abc import Callable, Set
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .. import files
from ..dataset import DataError
from ..files import FileContents
from . import numerals
from .cells import MISSING_TOKENS, TextColumn, format_count, quote_text
from .csv_dialect import WHITESPACE, CsvDialect, CsvRecord, ExpectedHeader, iter_records, sniff_dialect
from .table import ColumnCells, Table, check_column_count, convert_series, make_positional_names

# Chunked parsing has an overhead for each column of each chunk, so it is faster only if the file has at least this many
# bytes per column.
CHUNKING_MIN_BYTES_PER_COLUMN = 2**15
_TAB_RUN_PATTERN = re.compile(rb"\t\t+")

# Takes a table that has column names but no cells, and returns the indices of the columns that must be read as text.
TextColumnSelector = Callable[[Table], Set[int]]


class _CsvInput(NamedTuple):
    source: str  # the input's name in messages
    contents: FileContents
    path: Path | None = None  # an uncompressed file with these contents, if there is one


def read_file(path: Path, expected: ExpectedHeader, select_text_columns: TextColumnSelector) -> Table:
    contents = files.read_text_bytes(path)
    if contents.find(b"\0") >= 0:
        raise DataError(f"{path}: has NUL bytes, so it is corrupt or not UTF-8 text; save it as CSV UTF-8")
    try:
        is_plain_file = path.is_file() and not files.is_compressed(path)
        csv_input = _CsvInput(str(path), contents, path if is_plain_file else None)
        return _read_table(csv_input, expected, select_text_columns)
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: is not UTF-8; save it as CSV UTF-8") from error


def _read_table(csv_input: _CsvInput, expected: ExpectedHeader, select_text_columns: TextColumnSelector) -> Table:
    source, contents, _ = csv_input
    dialect = sniff_dialect(contents, expected)
    if dialect is None:
        raise DataError(f"{source}: the file has no rows")
    check_column_count(source, dialect.column_count)
    names = dialect.header or make_positional_names(dialect.column_count)
    empty_table = Table(source, names, columns=[], row_numbers=[], has_header=dialect.header is not None)
    text_indices = select_text_columns(empty_table)
    if not dialect.sample:
        raise DataError(f"{source}: has a header but no rows")
    try:
        return _read_records(empty_table, csv_input, dialect, text_indices)
    except DataError:
        # Consecutive tabs may be padding that aligns the columns, so retry with each run replaced by one tab. If the
        # runs delimited empty cells instead, the rows then differ in length, and the original error is raised.
        if dialect.separator != "\t" or not _TAB_RUN_PATTERN.search(contents):
            raise
        collapsed = _TAB_RUN_PATTERN.sub(b"\t", contents)
        collapsed_dialect = sniff_dialect(collapsed, expected)
        if collapsed_dialect is None or _find_record_error(collapsed, collapsed_dialect):
            raise
        return _read_table(_CsvInput(source, collapsed), expected, select_text_columns)


def _read_records(empty_table: Table, csv_input: _CsvInput, dialect: CsvDialect, text_indices: Set[int]) -> Table:
    """Return `empty_table` with the parsed and validated rows. The columns in `text_indices` are read as text."""
    source, contents, _ = csv_input
    decimal_mark = numerals.detect_decimal_mark(cell for record in dialect.sample for cell in record.cells)
    if decimal_mark is None:  # a point may be a thousands separator, which pandas would read as a decimal point
        text_indices = text_indices | _find_columns_with_points(dialect)
    try:
        columns = _parse_columns(csv_input, dialect, decimal_mark, text_indices)
    except pd.errors.ParserError as error:
        raise DataError(f"{source}: {_find_record_error(contents, dialect) or error}") from error
    first_column = columns[0]
    row_count = len(first_column.codes if isinstance(first_column, TextColumn) else first_column)
    is_verified = _has_expected_separator_count(contents, dialect, columns, row_count)
    if not is_verified and (cause := _find_record_error(contents, dialect)):
        raise DataError(f"{source}: {cause}")
    if dialect.title_line_count:
        title_lines = format_count(dialect.title_line_count, "line")
        warnings.warn(f"{source}: ignored {title_lines} above the table", stacklevel=2)
    if dialect.is_header_ambiguous:
        interpretation = "a row" if dialect.header is None else "the header"
        warnings.warn(
            f"{source}: its first line could hold names or values, and is read as {interpretation}; add a header of "
            "non-numeric names to remove the ambiguity",
            stacklevel=2,
        )
    row_numbers = range(1, row_count + 1)
    return dataclasses.replace(empty_table, columns=columns, row_numbers=row_numbers, decimal_mark=decimal_mark)


def _find_columns_with_points(dialect: CsvDialect) -> set[int]:
    columns = zip(*(record.cells for record in dialect.sample))
    return {index for index, cells in enumerate(columns) if any("." in cell for cell in cells)}


def _parse_columns(
    csv_input: _CsvInput, dialect: CsvDialect, decimal_mark: str | None, text_indices: Set[int]
) -> list[ColumnCells]:
    pandas_options = {
        "sep": r"\s+" if dialect.separator == WHITESPACE else dialect.separator,
        "header": None,
        "decimal": decimal_mark if decimal_mark == "," and dialect.separator != "," else ".",
        # The prepended space stops pandas from converting NA to NaN. `normalize_cell` strips it.
        "converters": dict.fromkeys(text_indices, " ".__add__),
        "na_values": MISSING_TOKENS,
        "keep_default_na": False,
        "skipinitialspace": True,
    }
    contents = csv_input.contents
    offset = dialect.data_offset
    if dialect.column_count == 1:  # in a table with one column, a blank line is an empty cell
        # "first" is a placeholder header line, which `header=0` discards.
        file = io.BytesIO(b"first\n" + contents[offset:].rstrip())
        frame = pd.read_csv(file, skip_blank_lines=False, low_memory=False, names=[0], **pandas_options | {"header": 0})
    elif len(contents) < CHUNKING_MIN_BYTES_PER_COLUMN * dialect.column_count:
        frame = pd.read_csv(io.BytesIO(contents[offset:]), low_memory=False, **pandas_options)
    else:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = _read_in_chunks(csv_input, offset, pandas_options)
        object_indices = [index for index, dtype in enumerate(frame.dtypes) if dtype == np.dtype(object)]
        mixed_indices = {index for index in object_indices if pd.api.types.infer_dtype(frame[index]) != "string"}
        if mixed_indices - text_indices:  # chunks that were parsed as numbers have lost their original text
            return _parse_columns(csv_input, dialect, decimal_mark, text_indices | mixed_indices)
    if frame.shape[1] != dialect.column_count:
        raise pd.errors.ParserError("its rows have different numbers of cells")
    return [convert_series(csv_input.source, series) for _, series in frame.items()]


def _read_in_chunks(csv_input: _CsvInput, offset: int, pandas_options: dict[str, Any]) -> pd.DataFrame:
    """Parse the input, starting at byte `offset`. Where possible, give pandas the file's path instead of a buffer.

    pandas uses several threads for a path, but not for a buffer. With a path, pandas can skip only lines, not bytes.
    """
    skipped_lines = csv_input.contents[:offset].splitlines()
    can_skip_lines = len(skipped_lines) <= 1 and all(line.count(b'"') % 2 == 0 for line in skipped_lines)
    if csv_input.path is not None and can_skip_lines:
        return pd.read_csv(csv_input.path.absolute(), skiprows=len(skipped_lines), compression=None, **pandas_options)
    file = io.BytesIO(csv_input.contents)
    file.seek(offset)
    return pd.read_csv(file, **pandas_options)


def _has_expected_separator_count(
    contents: FileContents, dialect: CsvDialect, columns: list[ColumnCells], row_count: int
) -> bool:
    """Return whether a fast count of separators proves that every record was parsed intact.

    pandas silently pads a short row, and merges all the rows between two stray quotes into one cell. False is
    inconclusive: it is also the result for cells with line breaks, and for whitespace-separated files.
    """
    separator = dialect.separator
    expected_count = row_count * (dialect.column_count - 1)
    for column in columns:
        if isinstance(column, TextColumn):
            if any("\n" in value or "\r" in value for value in column.values):
                return False
            expected_count += int(column.count_values() @ np.array([value.count(separator) for value in column.values]))
    return separator != WHITESPACE and _count_character(contents, separator, dialect.data_offset) == expected_count


def _count_character(contents: FileContents, character: str, start_offset: int) -> int:
    byte_values = np.frombuffer(contents, np.uint8)
    chunk_bytes = 2**18
    offsets = range(start_offset, len(byte_values), chunk_bytes)
    return sum(
        int(np.count_nonzero(byte_values[offset : offset + chunk_bytes] == ord(character))) for offset in offsets
    )


def _find_record_error(contents: FileContents, dialect: CsvDialect) -> str | None:
    """Return a description of the first malformed record, or None. This parses each record in Python, so it is slow."""
    if not dialect.sample:
        return None
    # The appended NUL line is a sentinel: it is a record of its own, unless an unclosed quote makes it part of a cell.
    terminated = bytes(contents) + b"\n\0"
    row_number = 0
    try:
        for row_number, record in enumerate(iter_records(terminated, dialect.separator, dialect.data_offset), start=1):
            if record.cells == ["\0"]:
                return None
            if record.cells[-1].endswith("\0") or _has_merged_rows(terminated, record, dialect):
                return f'row {row_number} has a quote (") that is not closed'
            if len(record.cells) != dialect.column_count and any(record.cells):
                expectation = f"{'the header has' if dialect.header else 'most rows have'} {dialect.column_count}"
                excerpt = quote_text(dialect.separator.join(record.cells))
                return f"row {row_number} has {format_count(len(record.cells), 'cell')} where {expectation}: {excerpt}"
    except csv.Error:
        return (
            f'row {row_number + 1} has a quote (") that is not closed, or a cell of over {csv.field_size_limit()} '
            "characters"
        )
    return None


def _has_merged_rows(contents: FileContents, record: CsvRecord, dialect: CsvDialect) -> bool:
    """Return whether a multi-line `record` is several rows that a stray quote has merged.

    A quoted cell may have line breaks. The record is malformed if the cell's closing quote is the opening quote of
    another cell, or if each line has the separators of a complete record and the lines after the first have at least
    four separators in total.
    """
    if record.line_count == 1:
        return False
    separator = re.escape(dialect.separator).encode()
    cell_pattern = rb' *"(?:[^"]|"")*+" *|[^"\r\n%s][^\r\n%s]*+|' % (separator, separator)
    record_pattern = re.compile(rb"(?:%s)(?:%s(?:%s))*+(?=[\r\n])" % (cell_pattern, separator, cell_pattern))
    record_match = record_pattern.match(contents, record.start_offset)
    if record_match is None:
        return True
    separator_counts = {line.count(dialect.separator.encode()) for line in record_match.group().splitlines()}
    expected_count = dialect.column_count - 1
    return separator_counts == {expected_count} and expected_count * (record.line_count - 1) >= 4
