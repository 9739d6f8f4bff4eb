"""Utilities for cell text: dictionary encoding, normalisation, missing-value tokens, and formatting for messages."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

MISSING_TOKENS = frozenset({"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "\\N", "?", "#N/A", "<NA>"})
# These lower-case tokens mean "missing" only among numbers or dates. In a text column, each could be a category.
_NUMERIC_MISSING_TOKENS = frozenset(
    "na n/a n.a. nan nat null none nil missing unknown - -- --- – — . .. #div/0! #value! #num! #ref! #null!".split()
)
_DECIMAL_PATTERN = re.compile(r"[-+]?\d{1,30}([.,]\d{0,30})?([eE][-+]?\d\d?)?")


class TextColumn(NamedTuple):
    """A dictionary-encoded column, whose row n holds `values[codes[n]]`.

    `values` can have duplicates, where cells differed only before normalisation.
    """

    values: list[str]
    codes: np.ndarray

    def count_values(self) -> np.ndarray:
        """Return the number of rows that hold each entry of `values`."""
        return np.bincount(self.codes, minlength=len(self.values))

    def to_array(self) -> np.ndarray:
        return np.array(self.values, object)[self.codes]

    def find_first_row(self, value_mask: np.ndarray) -> int:
        """Return the index of the first row that holds one of the `values` that `value_mask` selects."""
        return int(value_mask[self.codes].argmax())


def factorize_values(cells: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Return the distinct values of `cells` as Python objects, and each cell's index among them."""
    if cells.dtype.kind != "O":
        values, codes = np.unique(cells, return_inverse=True)
        return values.tolist(), codes
    code_by_value: dict[Any, int] = {}
    codes = np.array([code_by_value.setdefault(cell, len(code_by_value)) for cell in cells.tolist()], np.intp)
    return [value.item() if isinstance(value, np.generic) else value for value in code_by_value], codes


def to_text_column(cells: np.ndarray | TextColumn) -> TextColumn:
    if isinstance(cells, TextColumn):
        return cells
    values, codes = factorize_values(cells)
    return TextColumn([to_text(value) for value in values], codes)


def to_text(value: Any) -> str:
    """Return `value` as normalised text, or "" if it is null.

    An integral float is written as an integer, because one missing cell turns an integer column into floats.
    """
    if isinstance(value, str):
        return normalize_cell(value)
    if isinstance(value, bytes):
        return normalize_cell(value.decode(errors="backslashreplace"))
    if is_null(value):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def normalize_cell(text: str) -> str:
    """Return `text` without surrounding whitespace, and with its accents in composed form (NFC)."""
    return unicodedata.normalize("NFC", text.strip())


def is_null(value: Any) -> bool:
    """Return whether `value` is None, NaN, or pandas' NA or NaT."""
    return (
        value is None or type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and value != value)
    )


def is_missing_token(text: str) -> bool:
    """Return whether `text` means "missing" in a column of numbers or dates."""
    return text in MISSING_TOKENS or text.lower() in _NUMERIC_MISSING_TOKENS


def fold_text(text: str) -> str:
    """Return a comparison key for `text` that ignores letter case, character width and repeated spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def parse_decimal(text: str) -> Decimal | None:
    """Return the exact value of `text`, or None unless it is a number without digit grouping or a unit."""
    return Decimal(text.replace(",", ".")) if _DECIMAL_PATTERN.fullmatch(text) else None


def has_leading_zero(text: str) -> bool:
    """Return whether `text` starts with a redundant zero, as the code 007 does."""
    return re.match(r"[-+]?0\d", text) is not None


def match_texts(texts: Iterable[str], known_texts: Sequence[str]) -> np.ndarray:
    """Return the index of each of `texts` in `known_texts`, or -1 for a text that matches none.

    A text without an exact match is compared by `_get_match_key`, and matches if just one known text has that key.
    """
    index_by_text = {text: index for index, text in enumerate(known_texts)}
    texts = list(texts)
    indices = np.array([index_by_text.get(text, -1) for text in texts], np.int64)
    if (indices >= 0).all():
        return indices
    index_by_key: dict[str | Decimal, int] = {}
    for index, text in enumerate(known_texts):
        key = _get_match_key(text)
        index_by_key[key] = -1 if key in index_by_key else index
    for text_index in np.flatnonzero(indices < 0):
        indices[text_index] = index_by_key.get(_get_match_key(texts[text_index]), -1)
    return indices


def _get_match_key(text: str) -> str | Decimal:
    """Return the numeric value of `text` if it is a number or a boolean, and otherwise `fold_text(text)`."""
    key = fold_text(text)
    value = parse_decimal({"false": "0", "true": "1"}.get(key, text))
    return key if value is None else value


def format_list(items: Sequence[str], max_items: int = 8) -> str:
    """Join up to `max_items` items for a message, and append the number of omitted items."""
    joined = ", ".join(items[:max_items])
    return joined if len(items) <= max_items else f"{joined} and {len(items) - max_items} more"


def quote_text(text: str) -> str:
    """Return `text` quoted for a message: on one line, and truncated to 40 characters."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


def format_count(item_count: int, noun: str) -> str:
    """Return text such as "1 row" or "2 rows"."""
    return f"1 {noun}" if item_count == 1 else f"{item_count} {noun}s"
