"""Parsing of formatted numbers: either decimal mark, grouped digits, a currency or unit, and booleans."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

DECIMAL_MARKS = ".,"
CURRENCIES = "$€£¥₹"
_DIGITS_BY_KEYWORD = {
    "true": "1",
    "false": "0",
    "inf": "1e999",
    "infinity": "1e999",
    "-inf": "-1e999",
    "-infinity": "-1e999",
}
_DIGITS_PATTERN = r"[-+]?[.,]?\d(?:[\d.,'’]|\s(?=\d))*(?:[eE][-+]?\d+)?"
_QUANTITY_PATTERN = re.compile(
    rf"(?P<sign>[-+]?)(?P<prefix>[{CURRENCIES}]?)\s?(?P<digits>{_DIGITS_PATTERN})\s?(?P<suffix>[^\d\s]{{0,8}})"
)
_ACCOUNTING_NEGATIVE_PATTERN = re.compile(r"\((?P<bracketed>.+)\)|(?P<trailing>.*[.,]\d+)-")  # (2.00) or 2.00-


def _compile_number_pattern(decimal_mark: str, group_mark: str) -> re.Pattern[str]:
    """Return the pattern of a number whose digits may be grouped in threes, or in twos as in India."""
    grouped = rf"[1-9]\d{{0,2}}(?:[{group_mark} '’]\d\d)*(?:[{group_mark} '’]\d{{3}})+(?:[{decimal_mark}]\d*)?"
    ungrouped = rf"(?:\d+(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)(?:[eE][-+]?\d+)?"
    return re.compile(rf"[-+]?(?:{ungrouped}|{grouped})", re.ASCII)


# Both dicts are keyed by the decimal mark. A translation table converts a number to the syntax that `float` accepts.
_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_FLOAT_TRANSLATIONS = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}


class Quantity(NamedTuple):
    digits: str  # the signed number as text, or "" if the cell is not a number
    unit: str = ""


class ParsedNumbers(NamedTuple):
    values: np.ndarray  # NaN where a cell is not a number
    decimal_mark: str | None  # None if neither the cells nor `fallback_mark` determine the mark
    ambiguous_cell: str | None  # a cell such as 1,234, if nothing determines what its mark means


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number without a unit, under either decimal mark."""
    return bool(_NUMBER_PATTERNS["."].fullmatch(cell) or _NUMBER_PATTERNS[","].fullmatch(cell))


def split_unit(cell: str) -> Quantity:
    """Split `cell` into its number and its currency or unit."""
    if is_number(cell):
        return Quantity(cell)
    cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    if cell.lower() in _DIGITS_BY_KEYWORD:
        return Quantity(_DIGITS_BY_KEYWORD[cell.lower()])
    if negative := _ACCOUNTING_NEGATIVE_PATTERN.fullmatch(cell):
        cell = "-" + (negative["bracketed"] or negative["trailing"])
    parts = _QUANTITY_PATTERN.fullmatch(cell)
    if parts is None or not is_number(parts["sign"] + parts["digits"]):
        return Quantity("")
    return Quantity(parts["sign"] + parts["digits"], unit=parts["prefix"] + parts["suffix"])


def get_most_common_unit(quantities: list[Quantity]) -> str:
    unit_counts = Counter(quantity.unit for quantity in quantities if quantity.digits)
    return max(unit_counts, key=unit_counts.__getitem__, default="")


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of the first cell that is a number under exactly one of the two marks, or None."""
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark in DECIMAL_MARKS if _NUMBER_PATTERNS[mark].fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
    return None


def _find_possible_thousands_point(cells: list[str]) -> str | None:
    """Return a cell such as 1.200, whose point may be a thousands separator, or None if there is no such cell.

    `cells` must also have integers, which show that trailing zeros are omitted (950, not 950.000). A fraction would
    then be written as 1.2, not 1.200.
    """
    cells_with_point = [cell for cell in cells if "." in cell]
    if not all(_NUMBER_PATTERNS[","].fullmatch(cell) for cell in cells_with_point):
        return None
    if not any(cell.isdigit() for cell in cells):
        return None
    return next((cell for cell in cells_with_point if cell.endswith("0")), None)


def parse_numbers(quantities: list[Quantity], unit: str, fallback_mark: str | None) -> ParsedNumbers:
    """Parse the `quantities` that are compatible with `unit`. The other quantities become NaN.

    `fallback_mark` is the decimal mark of other columns or files. It applies if `quantities` do not determine a mark.
    """
    cells = _get_digits_in_unit(quantities, unit)
    decimal_mark = detect_decimal_mark(cells)
    ambiguous_cell = None
    if decimal_mark is None and fallback_mark is None:
        ambiguous_cell = next((cell for cell in cells if "," in cell), None) or _find_possible_thousands_point(cells)
    elif decimal_mark is None and fallback_mark == "," and all("." in cell for cell in cells if cell):
        # The column has no plain integer to confirm that 1.158 means 1158.
        ambiguous_cell = next((cell for cell in cells if cell), None)
    decimal_mark = decimal_mark or fallback_mark
    pattern = _NUMBER_PATTERNS[decimal_mark or "."]
    translation = _FLOAT_TRANSLATIONS[decimal_mark or "."]
    values = [float(cell.translate(translation)) if pattern.fullmatch(cell) else np.nan for cell in cells]
    return ParsedNumbers(np.array(values, np.float64), decimal_mark, ambiguous_cell)


def _get_digits_in_unit(quantities: list[Quantity], unit: str) -> list[str]:
    """Return the digits of each quantity that is compatible with `unit`, and "" for the others.

    A number without a unit is compatible if `unit` is "" or a currency. It is also compatible if `unit` is a suffix
    other than "%" that none of `quantities` has. Zero, written as "0", is compatible with every unit.
    """
    most_common_unit = get_most_common_unit(quantities)
    if unit in CURRENCIES:  # also true for "". A spreadsheet may or may not display the currency symbol.
        accepted_units = {"", unit or (most_common_unit if most_common_unit in CURRENCIES else "")}
    elif unit == "%" or any(quantity.unit == unit for quantity in quantities):
        accepted_units = {unit}
    else:
        accepted_units = {""}
    return [
        quantity.digits if quantity.unit in accepted_units or quantity.digits == "0" else "" for quantity in quantities
    ]
