"""Parsing of dates in common formats, and their encoding as features."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

_ISO_PATTERN = re.compile(r"\d{4}-\d\d(-\d\d([T ].*)?)?")
_SEPARATOR_PATTERN = re.compile(r"[-./,\s]+")
# This pattern and the formats apply after each separator has been replaced with a space.
_DATE_PATTERN = re.compile(r"(\d{1,4}|[^\W\d]{3,9}) (\d\d?|[^\W\d]{3,9}) \d{1,4}( \d\d?:.*)?")
_UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_DAY_FIRST_FORMATS = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST_FORMATS = ("%m %d %Y", "%m %d %y")
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S %f", " %I:%M %p", " %I:%M:%S %p")
# "39" means 2039 and "40" means 1940, because dates of birth are more common than dates far in the future.
TWO_DIGIT_YEAR_CUTOFF = 2039
DAYS_PER_YEAR = 365.2425


class ParsedDates(NamedTuple):
    days: np.ndarray  # days since 1970; NaN where a cell is not a date
    day_first: bool | None = None  # None if no cell depends on the order of day and month, or the order is unknown
    ambiguous_cell: str | None = None  # a cell such as 01/02/2024, if nothing determines which part is the day


def is_date_like(cell: str) -> bool:
    return len(cell) < 40 and bool(
        _ISO_PATTERN.fullmatch(cell) or _DATE_PATTERN.fullmatch(_SEPARATOR_PATTERN.sub(" ", cell))
    )


def to_epoch_days(timestamps: np.ndarray) -> np.ndarray:
    """Convert datetime64 values to fractional days since 1970."""
    return (timestamps - np.datetime64(0, "D")) / np.timedelta64(1, "D")


def parse_dates(cells: list[str], *, day_first: bool | None) -> ParsedDates:
    """Parse `cells` as dates. If `day_first` is None, use the order of day and month under which more cells parse."""
    iso_cells = np.array([cell.removesuffix(" UTC") if _ISO_PATTERN.fullmatch(cell) else "" for cell in cells], object)
    days = _parse_with_format(iso_cells, "ISO8601")
    if all(iso_cell or not is_date_like(cell) for iso_cell, cell in zip(iso_cells, cells)):
        return ParsedDates(days)

    spaced_cells = np.array([_SEPARATOR_PATTERN.sub(" ", cell) if is_date_like(cell) else "" for cell in cells], object)
    days = _fill_unparsed(days, spaced_cells, _UNAMBIGUOUS_FORMATS)
    day_first_days = _fill_unparsed(days, spaced_cells, _DAY_FIRST_FORMATS)
    month_first_days = _fill_unparsed(days, spaced_cells, _MONTH_FIRST_FORMATS)
    # The number of cells that parse with the day first, minus the number that parse with the month first.
    day_first_extra_count = int(np.isnan(month_first_days).sum() - np.isnan(day_first_days).sum())
    depends_on_order = ~np.isclose(day_first_days, month_first_days, rtol=0, equal_nan=True)
    if not depends_on_order.any():
        return ParsedDates(day_first_days)
    if day_first_extra_count and day_first is None:
        day_first = day_first_extra_count > 0
    if day_first is None:
        return ParsedDates(day_first_days, ambiguous_cell=cells[depends_on_order.argmax()])
    return ParsedDates(day_first_days if day_first else month_first_days, day_first)


def _fill_unparsed(days: np.ndarray, cells: np.ndarray, date_formats: tuple[str, ...]) -> np.ndarray:
    """Return a copy of `days` with each NaN replaced by its cell, parsed with the first matching date format."""
    days = days.copy()
    has_time = np.array([":" in cell for cell in cells], bool)
    for date_format in date_formats:
        for time_format in _TIME_FORMATS:
            is_candidate = np.isnan(days) & (cells != "") & (has_time == bool(time_format))
            if is_candidate.any():
                days[is_candidate] = _parse_with_format(cells[is_candidate], date_format + time_format)
    return days


def _parse_with_format(cells: np.ndarray, date_format: str) -> np.ndarray:
    timestamps = pd.to_datetime(cells, format=date_format, errors="coerce", utc=True)
    if "%y" in date_format:
        timestamps = timestamps.where(timestamps.year <= TWO_DIGIT_YEAR_CUTOFF, timestamps - pd.DateOffset(years=100))
    return to_epoch_days(timestamps.tz_localize(None).to_numpy())


def encode_dates(days: np.ndarray, origin: float, *, has_time: bool) -> list[np.ndarray]:
    """Return the years since day `origin`, and the sine and cosine of the phase in each cycle.

    The cycles are the year, the week and, if `has_time`, the day. The order matches `Column.get_feature_names`.
    """
    periods = [DAYS_PER_YEAR, 7, 1] if has_time else [DAYS_PER_YEAR, 7]
    features = [(days - origin) / DAYS_PER_YEAR]
    for period in periods:
        angle = (days if has_time else np.floor(days)) % period * (2 * np.pi / period)
        features += [np.sin(angle).round(9), np.cos(angle).round(9)]  # rounding keeps a constant feature constant
    return features
