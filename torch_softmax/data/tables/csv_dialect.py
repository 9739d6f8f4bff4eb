"""Detection of a text table's separator, header and first record from a sample of its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from ..files import FileContents
from .cells import is_missing_token, normalize_cell
from .numerals import is_number
from .table import get_name_key

WHITESPACE = " "  # as a separator, it stands for any run of spaces and tabs
SEPARATORS = (",", "\t", ";", "|", WHITESPACE)
MAX_SAMPLE_RECORDS = 30
# Sampling stops after a record that starts beyond this byte offset, once the sample has at least four records.
TARGET_SAMPLE_BYTES = 2**18
AMBIGUOUS_HEADER_MAX_CELLS = 4  # a data row with up to this many cells may be 0, 1, 2, ... by chance
_LINE_PATTERN = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_WHITESPACE_PATTERN = re.compile(r"[ \t]+")


class CsvRecord(NamedTuple):
    cells: list[str]
    start_offset: int  # in bytes
    end_offset: int
    line_count: int  # more than 1 if a quoted cell has line breaks


class ExpectedHeader(NamedTuple):
    """The caller's knowledge of the header, which resolves ambiguous files."""

    name_keys: Set[str]  # `get_name_key` of each column name that the header should have
    has_header: bool | None = None  # whether the training table had a header, or None if there is no such table


class CsvDialect(NamedTuple):
    separator: str
    header: list[str] | None  # the column names, adjusted by `_align_header`, or None if there is no header
    sample: list[CsvRecord]  # the first records below the header
    column_count: int
    data_offset: int  # the byte offset of the data below the header
    title_line_count: int  # the number of non-empty records above the table
    is_header_ambiguous: bool  # whether the first line could be either a header or a data row


def iter_records(contents: FileContents, separator: str, start_offset: int = 0) -> Iterator[CsvRecord]:
    """Yield the records, starting at byte `start_offset` and skipping blank lines."""
    end_offset = start_offset

    def iter_lines() -> Iterator[str]:
        nonlocal end_offset
        for line in _LINE_PATTERN.finditer(contents, end_offset):
            end_offset = line.end()
            text = line.group().decode()
            yield _WHITESPACE_PATTERN.sub(" ", text.strip()) if separator == WHITESPACE else text

    reader = csv.reader(iter_lines(), delimiter=separator, skipinitialspace=True)
    previous_line_number = 0
    for cells in reader:
        if len(cells) > 1 or contents[start_offset:end_offset].strip():
            yield CsvRecord(cells, start_offset, end_offset, line_count=reader.line_num - previous_line_number)
        start_offset = end_offset
        previous_line_number = reader.line_num


def sniff_dialect(contents: FileContents, expected: ExpectedHeader) -> CsvDialect | None:
    """Return the dialect of the separator with the best score, or None if the file has no non-empty cell."""
    best_dialect = None
    best_score = _DialectScore()
    for separator in SEPARATORS:
        if best_dialect is not None and not _has_separator(contents, separator):
            continue
        dialect = _sniff_with_separator(contents, separator, expected)
        if dialect is None:
            continue
        score = _score_dialect(dialect, expected)
        if best_dialect is None or score > best_score:
            best_dialect, best_score = dialect, score
        if all(best_score):
            break
    return best_dialect


class _DialectScore(NamedTuple):
    """The criteria for a dialect in order of importance, so that the greatest tuple is the best."""

    has_expected_name: bool = False
    has_multiple_columns: bool = False
    has_uniform_cell_count: bool = False
    has_record_without_other_separators: bool = False  # whether some record has no semicolon or tab inside its cells


def _score_dialect(dialect: CsvDialect, expected: ExpectedHeader) -> _DialectScore:
    # Decimal commas can be as frequent and as regular as the real separator. Splitting on those commas leaves the real
    # separator inside the cells.
    other_separators = set(";\t") - {dialect.separator}
    sample = dialect.sample
    return _DialectScore(
        has_expected_name=_has_expected_name(dialect.header or [], expected),
        has_multiple_columns=dialect.column_count > 1,
        has_uniform_cell_count=all(len(record.cells) == dialect.column_count for record in sample),
        has_record_without_other_separators=(
            not sample or any(other_separators.isdisjoint("".join(record.cells)) for record in sample)
        ),
    )


def _has_separator(contents: FileContents, separator: str) -> bool:
    prefix = contents[:TARGET_SAMPLE_BYTES]
    return separator.encode() in prefix or (separator == WHITESPACE and b"\t" in prefix)


def _sniff_with_separator(contents: FileContents, separator: str, expected: ExpectedHeader) -> CsvDialect | None:
    sample = _take_sample(iter_records(contents, separator))
    non_empty_counts = [len(record.cells) - record.cells.count("") for record in sample]
    if not any(non_empty_counts):
        return None
    typical_count = _get_mode(cell_count for cell_count in non_empty_counts if cell_count)
    # A candidate for the header has more than half the typical number of non-empty cells, unlike a title line.
    candidate_indices = [index for index, cell_count in enumerate(non_empty_counts) if cell_count > typical_count / 2]

    header_index = _find_header_index(sample, candidate_indices, expected)
    is_header_ambiguous = expected.has_header is None and _is_ambiguous_header(sample[candidate_indices[0]].cells)
    if header_index is None:
        first_index = candidate_indices[0]
        column_count = _get_mode(len(record.cells) for record in sample[first_index:])
        while first_index and len(sample[first_index - 1].cells) == column_count:  # a data row may be nearly empty
            first_index -= 1
        return CsvDialect(
            separator,
            header=None,
            sample=sample[first_index:],
            column_count=column_count,
            data_offset=sample[first_index].start_offset,
            title_line_count=sum(map(bool, non_empty_counts[:first_index])),
            is_header_ambiguous=is_header_ambiguous,
        )
    data_records = sample[header_index + 1 :]
    names = [normalize_cell(cell) for cell in sample[header_index].cells]
    header = _align_header(names, data_records, contents, separator)
    return CsvDialect(
        separator,
        header,
        sample=data_records,
        column_count=len(header),
        data_offset=sample[header_index].end_offset,
        title_line_count=sum(map(bool, non_empty_counts[:header_index])),
        is_header_ambiguous=is_header_ambiguous,
    )


def _find_header_index(sample: list[CsvRecord], candidate_indices: list[int], expected: ExpectedHeader) -> int | None:
    """Return the header's index in `sample`, or None if there is no header.

    `candidate_indices` are the indices of the records with more than half the typical number of non-empty cells.
    """
    first_index = candidate_indices[0]
    if expected.has_header is False:
        return first_index if _has_text_above_numbers(sample[first_index:]) else None
    for index in candidate_indices:
        if _has_expected_header(sample[index:], expected, is_first=index == first_index):
            return index
    if expected.has_header and any(is_number(cell.strip()) for cell in sample[first_index].cells):
        return first_index if _has_text_above_numbers(sample[first_index:]) else None
    return first_index if _has_header(sample[first_index:]) else None


def _take_sample(records: Iterator[CsvRecord]) -> list[CsvRecord]:
    sample: list[CsvRecord] = []
    try:
        for record in records:
            sample.append(record)
            if len(sample) == MAX_SAMPLE_RECORDS or (len(sample) > 3 and record.start_offset > TARGET_SAMPLE_BYTES):
                break
    except csv.Error:  # a cell exceeds the csv module's size limit; the records before it are the sample
        pass
    return sample


def _get_mode(values: Iterable[int]) -> int:
    """Return the most common of `values`, or the largest of the most common values if there is a tie."""
    frequencies = Counter(values)
    return max(frequencies, key=lambda value: (frequencies[value], value))


def _has_expected_name(cells: list[str], expected: ExpectedHeader) -> bool:
    return any(get_name_key(cell) in expected.name_keys for cell in reversed(cells))  # the label is usually last


def _has_expected_header(records: list[CsvRecord], expected: ExpectedHeader, *, is_first: bool) -> bool:
    """Return whether `records[0]` is a header with the expected names.

    `is_first` means that `records[0]` is the file's first candidate for the header.

    One matching name is not always enough. A numeric name, as in `--label 4`, may be a column's position. A matching
    cell may also be a data value, if it recurs in its column or if `records[0]` is not the first candidate.
    """
    first, *others = records
    name_keys = expected.name_keys
    if expected.has_header and len(name_keys - set(map(get_name_key, first.cells))) <= min(1, len(name_keys) - 1):
        return True  # one expected name may be absent, because the label column is optional
    for index, cell in reversed(list(enumerate(first.cells))):
        if get_name_key(cell) in name_keys and not _can_be_position(cell.strip(), len(first.cells), expected):
            return (is_first and cell not in _get_column(others, index)) or (bool(others) and _has_header(records))
    return False


def _can_be_position(name: str, column_count: int, expected: ExpectedHeader) -> bool:
    if expected.has_header:  # a single number that equals one of the model's names is no evidence of a header
        return is_number(name)
    return name.isdecimal() and len(name) < 7 and int(name) <= column_count


def _has_text_above_numbers(records: list[CsvRecord]) -> bool:
    """Return whether some column has text in `records[0]`, and mostly numbers below it."""
    first, *others = records
    for index, name in enumerate(cell.strip() for cell in first.cells):
        if not (is_number(name) or is_missing_token(name)):
            column = [cell for cell in _get_column(others, index) if not is_missing_token(cell.strip())]
            if 2 * sum(is_number(cell.strip()) for cell in column) > len(column):
                return True
    return False


def _has_header(records: list[CsvRecord]) -> bool:
    """Return whether `records[0]` looks like a header, judging by the cells alone."""
    if _has_text_above_numbers(records):
        return True
    first, *others = records
    numbers = [cell.strip() for cell in first.cells if is_number(cell.strip())]
    if _is_ambiguous_header(first.cells) and all(len(cell.strip()) <= 1 for record in others for cell in record.cells):
        return False  # the first record is a data row of single characters, like the records below it
    if numbers:
        return _is_index_sequence(numbers) and bool(others) and not _is_index_sequence(others[0].cells[: len(numbers)])
    return not any(cell and cell in _get_column(others, index) for index, cell in enumerate(first.cells))


def _is_ambiguous_header(cells: list[str]) -> bool:
    """Return whether `cells` are an index sequence so short that a data row could be one by chance."""
    return len(cells) <= AMBIGUOUS_HEADER_MAX_CELLS and _is_index_sequence([cell.strip() for cell in cells])


def _is_index_sequence(cells: list[str]) -> bool:
    """Return whether `cells` are 0, 1, ... or 1, 2, ..., like pandas' default column names."""
    sequence = [str(index) for index in range(len(cells) + 1)]
    return len(cells) > 1 and cells in (sequence[:-1], sequence[1:])


def _get_column(records: list[CsvRecord], column_index: int) -> list[str]:
    return [record.cells[column_index] for record in records if column_index < len(record.cells)]


def _align_header(header: list[str], records: list[CsvRecord], contents: FileContents, separator: str) -> list[str]:
    """Return `header` with one name added or removed, if a convention explains why `records` have another length.

    The conventions are: a trailing separator on only the header or only the records, the "#" that `np.savetxt` writes
    before the header, and R's column of row names, which has no header cell.
    """
    cell_counts = {len(record.cells) for record in records}
    if cell_counts == {len(header) - 1} and not header[-1]:
        return header[:-1]
    if cell_counts == {len(header) - 1} and header[0] == "#":  # the comment prefix of `np.savetxt`
        return header[1:]
    if cell_counts != {len(header) + 1}:
        return header
    if not any(record.cells[-1] for record in records):
        return [*header, ""]
    row_names = _get_column(records, 0)
    is_quoted = all(contents[record.start_offset] == ord('"') for record in records)
    is_unique = len(set(row_names)) == len(row_names) > 1
    if is_unique and (is_quoted or (separator in ("\t", WHITESPACE) and len(header) > 1)):
        return ["", *header]
    return header
