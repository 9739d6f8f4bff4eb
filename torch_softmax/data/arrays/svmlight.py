"""The reader for the sparse text format of SVMlight and LIBSVM: each line has a label and index:value pairs.

Indices are used as column indices unchanged, so column 0 is empty in a one-based file.
"""

__lazy_modules__ = ["scipy.sparse"]

import codecs
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from .. import files
from ..classes import parse_labels
from ..dataset import DataError, Dataset, ReadOptions
from ..tables.cells import format_count, normalize_cell, quote_text
from .sparse import to_csr

SUFFIXES = (".svm", ".svmlight", ".libsvm")
MAX_FEATURE_INDEX = 2**31 - 2
LINES_PER_BATCH = 4096
_NUMBER_PATTERN = rb"[-+]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?+"
_LINE_PATTERN = re.compile(
    rb"\s*+(?:(?P<label>[^\s:]++)(?!:))?\s*+(?:qid:\d++\s*+)?(?P<pairs>(?:\d++:%s(?:\s++|$))*+)" % _NUMBER_PATTERN
)


def is_svmlight(path: Path) -> bool:
    """Return whether `path` is an SVMlight file, judging by its suffix or else by its first lines.

    SVMlight files often have no suffix, or one that tables also use, such as .txt.
    """
    if files.get_format_suffix(path) in SUFFIXES:
        return True
    if files.get_format_suffix(path) in (".csv", ".tsv"):
        return False
    prefix = files.read_prefix(path, 2**12).removeprefix(codecs.BOM_UTF8)
    lines = _split_data_lines(prefix if len(prefix) < 2**11 else prefix.rpartition(b" ")[0])  # drop a truncated pair
    matches = [_LINE_PATTERN.fullmatch(line) for line in lines]
    return all(matches) and any(match and match["label"] and match["pairs"] for match in matches)


def _split_data_lines(contents: bytes) -> list[bytes]:
    """Return the lines of `contents`, without comments and blank lines."""
    lines = (line.partition(b"#")[0] for line in contents.splitlines())
    return [line for line in lines if line.strip()]


def read_file(path: Path, options: ReadOptions) -> Dataset:
    labels = []
    pairs = []  # for each row, the text of all its index:value pairs
    for row_number, line in enumerate(_split_data_lines(bytes(files.read_text_bytes(path))), start=1):
        match = _LINE_PATTERN.fullmatch(line)
        if match is None:
            excerpt = quote_text(line.decode(errors="replace"))
            raise DataError(f"{path}: row {row_number} must have the form 'label index:value ...', not {excerpt}")
        labels.append(match["label"] or b"")
        pairs.append(match["pairs"])
    if not labels:
        raise DataError(f"{path}: the file has no rows")

    batches = (b" ".join(pairs[start : start + LINES_PER_BATCH]) for start in range(0, len(pairs), LINES_PER_BATCH))
    numbers = np.concatenate([np.array(batch.replace(b":", b" ").split(), np.float64) for batch in batches])
    indices, values = numbers.reshape(-1, 2).T
    max_index = indices.max(initial=0)
    if max_index > MAX_FEATURE_INDEX:
        raise DataError(f"{path}: has the feature index {max_index:.0f}, over the limit of {MAX_FEATURE_INDEX}")
    row_offsets = np.cumsum([0, *(line.count(b":") for line in pairs)])
    x = scipy.sparse.csr_array(
        (values.copy(), indices.astype(np.int32), row_offsets), (len(labels), int(max_index) + 1)
    )
    if options.feature_count:
        x = _resize_columns(path, x, options.feature_count)
    y = _decode_labels(path, labels, options) if options.requires_labels else None
    return Dataset(str(path), to_csr(str(path), x), y, row_numbers=range(1, len(labels) + 1))


def _resize_columns(path: Path, x: Any, feature_count: int) -> Any:
    """Resize `x` in place to `feature_count` columns, and warn if that drops values."""
    dropped_count = int(np.count_nonzero(x.indices >= feature_count))
    if dropped_count:
        count_text = format_count(dropped_count, "value")
        warnings.warn(f"{path}: ignored {count_text} beyond the model's last index, {feature_count - 1}", stacklevel=2)
    x.resize((x.shape[0], feature_count))
    return x


def _decode_labels(path: Path, cells: list[bytes], options: ReadOptions) -> np.ndarray:
    try:
        text_by_cell = {cell: normalize_cell(cell.decode()) for cell in dict.fromkeys(cells)}
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: its labels are not UTF-8") from error
    if multi_label := next((text for text in text_by_cell.values() if "," in text), None):
        raise DataError(f"{path}: has a row with several labels, {quote_text(multi_label)}; a row must have one")
    texts = list(text_by_cell.values())
    # Labels for a fitted recipe stay text, because they are matched to the model's classes as text.
    label_by_cell = dict(zip(text_by_cell, texts if options.is_recipe_fitted else parse_labels(texts)))
    return np.array([label_by_cell[cell] for cell in cells], object)
