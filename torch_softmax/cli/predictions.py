"""The CSV output of `predict`, with one line for each input row."""

import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from ..data.classes import Label
from ..data.dataset import Dataset
from ..training.model import Result

_NEEDS_QUOTES_PATTERN = re.compile(r'[",;\t\r\n]')  # a spreadsheet may split a cell at any of these
_FORMULA_PREFIX_PATTERN = re.compile(r"\s*[=+\-@＝＋－＠]")
_SIGNS_OR_NUMBER_PATTERN = re.compile(r"[-+]+|[-+][\d.]+([eE][-+]?\d+)?")  # these start like formulas, but are safe


class OutputColumns(NamedTuple):
    """The options that determine the columns of the CSV."""

    top_k: int  # the number of most probable classes to list
    has_all_probabilities: bool  # whether there is a column of probabilities for each class
    id_column: str | None  # the input column to copy to the output


def make_header(result: Result, columns: OutputColumns) -> list[str]:
    names = ["input", "row", "class", "probability"]
    for rank in range(2, columns.top_k + 1):
        names += [f"class_{rank}", f"probability_{rank}"]
    if columns.has_all_probabilities:
        names += [f"p({label})" for label in result.classes]
    if columns.id_column is not None:
        has_name_conflict = columns.id_column in names
        names.insert(2, f"input_{columns.id_column}" if has_name_conflict else columns.id_column)
    return names


def write_csv(file: TextIO, result: Result, columns: OutputColumns, lines_per_dataset: list[Iterator[str]]) -> None:
    """Write the header, and then the lines that `format_lines` returned for each dataset."""
    file.write(",".join(map(escape_cell, make_header(result, columns))) + "\n")
    for lines in lines_per_dataset:
        file.writelines(lines)


def format_lines(result: Result, data: Dataset, columns: OutputColumns) -> Iterator[str]:
    """Validate `data`, and return a lazy iterator over its CSV lines."""
    class_cells = [escape_cell(label) for label in result.classes]
    topk_batches = result.iter_topk(data, columns.top_k)
    predictions = (
        ",".join([f"{class_cells[class_index]},{probability:.6g}" for probability, class_index in zip(*row)])
        for topk in topk_batches
        for row in zip(topk.probabilities.tolist(), topk.class_indices.tolist())
    )
    if columns.has_all_probabilities:
        probability_rows = (row for batch in result.iter_probabilities(data) for row in batch.numpy())
        predictions = (
            f"{prediction},{','.join(f'{p:.6g}' for p in row.tolist())}"
            for prediction, row in zip(predictions, probability_rows)
        )
    if data.blank_row_mask is not None:  # marks the empty input rows, which get no prediction
        empty_cells = "," * (2 * columns.top_k - 1 + columns.has_all_probabilities * len(class_cells))
        predictions = (
            empty_cells if is_blank else prediction for prediction, is_blank in zip(predictions, data.blank_row_mask)
        )
    return (f"{row_key},{prediction}\n" for row_key, prediction in zip(_format_row_keys(data), predictions))


def _format_row_keys(data: Dataset) -> Iterator[str]:
    """Return each row's identifying cells: an image's path, or else the input's name, row number and any ID."""
    if data.image_paths is not None:
        return (f"{escape_cell(name)}," for name in data.image_paths)
    source = escape_cell(data.source)
    row_numbers = data.row_numbers or range(data.row_count)
    if data.ids is None:
        return (f"{source},{row_number}" for row_number in row_numbers)
    id_cells = [escape_cell(value) for value in data.ids.values]  # the distinct IDs, which `data.ids.codes` indexes
    return (f"{source},{row_number},{id_cells[code]}" for row_number, code in zip(row_numbers, data.ids.codes.tolist()))


def escape_cell(value: Label) -> str:
    """Return `value` escaped so that it parses as one CSV cell and no spreadsheet evaluates it as a formula."""
    text = str(value)
    if _FORMULA_PREFIX_PATTERN.match(text) and not _SIGNS_OR_NUMBER_PATTERN.fullmatch(text):
        text = f"'{text}"
    if _NEEDS_QUOTES_PATTERN.search(text):
        return '"' + text.replace('"', '""') + '"'
    return text
