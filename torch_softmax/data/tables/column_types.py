"""Inference of each column's kind (number, category, date or ignored) and encoding from the training rows."""

import re

import numpy as np

from ..dataset import ReadOptions
from ..recipe import CATEGORY, DATE, IGNORED, IGNORED_BY_USER, LABEL, NUMBER, Column
from . import dates, numerals
from .cells import MISSING_TOKENS, TextColumn, is_missing_token, match_texts, quote_text, to_text_column
from .parsing import ParsedColumn, parse_column
from .table import ColumnCells, Table

SELECTABLE_KINDS = (NUMBER, CATEGORY, DATE, IGNORED)
MAX_CATEGORIES_PER_COLUMN = 10_000  # beyond this limit, the rarest categories share the "other" feature
MIN_CATEGORY_ROWS = 2  # a category with fewer rows shares the "other" feature
MEDIAN_SAMPLE_MAX_ROWS = 4096  # the median is estimated from at most this many evenly spaced rows
ROW_COUNTER_REASON = "a row counter"
_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|#")
# A text or integer column whose name ends in one of these words holds identifiers, and is inferred to be a category.
_IDENTIFIER_WORDS = {"id", "uuid", "guid"}
# A column whose name ends in one of these words is a row counter, but only if its values are unique integers.
_COUNTER_WORDS = {"index", "idx", "row", "rownames", "key", "no", "nr", "#"}


def fit_columns(table: Table, options: ReadOptions, label_index: int | None) -> list[Column]:
    """Return a fitted `Column` for every column of `table`. `options.kinds` overrides the inferred kinds."""
    unknown_kinds = [kind for kind in options.kinds.values() if kind not in SELECTABLE_KINDS]
    if unknown_kinds:
        choices = ", ".join(map(repr, SELECTABLE_KINDS))
        raise ValueError(f"each value of kinds must be one of {choices}, not {unknown_kinds[0]!r}")
    if absent_names := [name for name in options.kinds if not table.find_matching_columns(name)]:
        table.get_column_indices(absent_names)  # raises one error that lists them all
    declared_kinds = dict.fromkeys(table.categorical_indices, CATEGORY)
    for name, kind in options.kinds.items():
        declared_kinds |= dict.fromkeys(table.find_matching_columns(name), kind)
    group_indices = table.get_column_indices([options.group_column]) if options.group_column else []

    columns = []
    for index, (name, cells) in enumerate(zip(table.names, table.columns)):
        if index == label_index:
            columns.append(Column(name, LABEL))
        elif not name:
            columns.append(_make_ignored_column(name, "empty" if table.get_missing_mask(index).all() else "row names"))
        elif declared_kinds.get(index) == IGNORED or index in group_indices:
            columns.append(_make_ignored_column(name, IGNORED_BY_USER))
        elif options.all_columns_numeric:
            columns.append(Column(name))
        else:
            # A kind is explicit if it comes from `options.kinds`, not only from a categorical dtype.
            is_explicit = index in declared_kinds and (index not in table.categorical_indices or name in options.kinds)
            kind = declared_kinds.get(index) or _infer_column_kind(name, cells, table.decimal_mark)
            column = Column(name, kind, text_is_missing=is_explicit, day_first=options.day_first)
            columns.append(_fit_column(column, cells, table.decimal_mark, is_explicit=is_explicit))
    feature_names = [column.name for column in columns if column.is_feature]
    if len(set(table.names)) < len(table.names):
        table.get_column_indices(feature_names)  # raises for a duplicate name, which later files could not match
    return columns if feature_names else _restore_row_counters(table, columns)


def _restore_row_counters(table: Table, columns: list[Column]) -> list[Column]:
    """Return `columns` with each ignored row counter made a feature, for a table that has no other feature."""
    return [
        _fit_column(Column(column.name), cells, table.decimal_mark, is_explicit=True)
        if column.reason == ROW_COUNTER_REASON
        else column
        for column, cells in zip(columns, table.columns)
    ]


def _fit_column(column: Column, cells: ColumnCells, decimal_mark: str | None, *, is_explicit: bool) -> Column:
    """Return `column` with its encoding fitted to `cells`.

    `is_explicit` means that `column.kind` must be kept. Otherwise, an uninformative column gets the kind `IGNORED`.
    """
    if column.kind == CATEGORY:
        return _fit_category(column, to_text_column(cells), is_explicit=is_explicit)
    if column.kind == NUMBER and isinstance(cells, TextColumn):
        unit = numerals.get_most_common_unit([numerals.split_unit(value) for value in cells.values])
        column = column._replace(unit=unit)
    return _fit_number_or_date(column, parse_column(column, cells, decimal_mark), is_explicit=is_explicit)


def _infer_column_kind(name: str, cells: ColumnCells, decimal_mark: str | None) -> str:
    if not isinstance(cells, TextColumn):
        if cells.dtype.kind == "M":
            return DATE
        is_identifier = _get_last_word(name) in _IDENTIFIER_WORDS and _is_integral(cells[cells == cells])
        return CATEGORY if is_identifier else NUMBER
    if _get_last_word(name) in _IDENTIFIER_WORDS:
        return CATEGORY
    # The number of rows that hold each entry of `cells.values`, or 0 for an entry that means "missing".
    value_counts = np.array([not is_missing_token(value) for value in cells.values]) * cells.count_values()
    sample = [cells.values[code] for code in np.flatnonzero(value_counts)[:1000]]
    if not sample:
        return CATEGORY
    if 2 * sum(map(dates.is_date_like, sample)) > len(sample):
        days = dates.parse_dates(cells.values, day_first=None).days
        if _is_mostly_parsed(value_counts, ~np.isnan(days)):
            return DATE
    if 2 * sum(bool(numerals.split_unit(value).digits) for value in sample) > len(sample):
        quantities = [numerals.split_unit(value) for value in cells.values]
        values = numerals.parse_numbers(quantities, numerals.get_most_common_unit(quantities), decimal_mark).values
        if _is_mostly_parsed(value_counts, ~np.isnan(values)):
            return NUMBER
    return CATEGORY


def _is_mostly_parsed(value_counts: np.ndarray, is_parsed: np.ndarray) -> bool:
    """Return whether all cells parse, or so few fail that they are probably typos, which are reported later.

    In a low-cardinality column, such as 0, 1, 2 and "3+", the cells that do not parse are categories, not typos.
    """
    failure_count = value_counts[~is_parsed].sum()
    if not failure_count:
        return True
    return bool(failure_count <= 0.1 * value_counts.sum() and np.count_nonzero(value_counts[is_parsed]) > 10)


def _get_last_word(name: str) -> str:
    """Return the last word of a column name in lower case: "id" for "PassengerId" or "store_id"."""
    words = _WORD_PATTERN.findall(name)
    return words[-1].lower() if words else ""


def _is_integral(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool((values == np.round(values)).all())


def _make_ignored_column(name: str, reason: str) -> Column:
    return Column(name, IGNORED, reason=reason)


def _fit_number_or_date(column: Column, parsed: ParsedColumn, *, is_explicit: bool) -> Column:
    values = parsed.values
    sample = _get_sorted_sample(values)
    has_missing = bool(np.isnan(sample[-1] if len(sample) == len(values) else values.max()))  # NaN sorts last
    if has_missing:  # from here on, `values` and `sample` exclude the missing cells
        values = values[~np.isnan(values)]
        sample = _get_sorted_sample(values)
    if not is_explicit and not parsed.error:
        if not len(values):
            return _make_ignored_column(column.name, "empty")
        if sample[0] == sample[-1] and not has_missing and (values == sample[0]).all():
            return _make_ignored_column(column.name, "constant")
        can_be_counter = column.kind == NUMBER and not has_missing and float(sample[0]).is_integer()
        if can_be_counter and _has_no_duplicates(sample) and _is_row_counter(column.name, np.sort(values)):
            return _make_ignored_column(column.name, ROW_COUNTER_REASON)
    return Column(
        column.name,
        column.kind,
        fill=float(sample[len(sample) // 2]) if len(sample) else 0.0,
        has_indicator=has_missing,
        unit=column.unit,
        decimal_mark=parsed.decimal_mark,
        text_is_missing=column.text_is_missing,
        day_first=parsed.day_first,
        has_time=column.kind == DATE and not _is_integral(values),
    )


def _get_sorted_sample(values: np.ndarray) -> np.ndarray:
    return np.sort(values[:: 1 + len(values) // MEDIAN_SAMPLE_MAX_ROWS])


def _has_no_duplicates(sorted_values: np.ndarray) -> bool:
    return bool((sorted_values[1:] != sorted_values[:-1]).all())


def _is_row_counter(name: str, sorted_values: np.ndarray) -> bool:
    """Return whether the column called `name` is a row counter.

    Its values must be unique integers. In addition, either `name` is typical of a counter, or there are at least 10
    values, which are consecutive and cannot be years.
    """
    first = float(sorted_values[0])
    last = float(sorted_values[-1])
    is_consecutive = len(sorted_values) >= 10 and last - first == len(sorted_values) - 1
    can_be_years = 1500 <= first <= last <= 2200
    has_counter_name = _get_last_word(name) in _COUNTER_WORDS or name.startswith("Unnamed:")
    is_candidate = (is_consecutive and not can_be_years) or has_counter_name
    return is_candidate and _is_integral(sorted_values) and _has_no_duplicates(sorted_values)


def _describe_unique_values(name: str, values: list[str]) -> str:
    """Return the `Column.reason` for ignoring a text column in which most cells occur once."""
    non_numbers = [value for value in values if not numerals.is_number(value)]
    if 0 < 4 * len(non_numbers) < len(values) and _get_last_word(name) not in _IDENTIFIER_WORDS:
        return f"mostly numbers, but also text such as {quote_text(non_numbers[0])}, which --number reads as missing"
    return "free text" if 2 * sum(value.count(" ") >= 3 for value in values) > len(values) else "names or identifiers"


def _fit_category(column: Column, cells: TextColumn, *, is_explicit: bool) -> Column:
    value_counts: dict[str, int] = {}
    for value, row_count in zip(cells.values, cells.count_values().tolist()):
        if row_count:
            key = "" if value in MISSING_TOKENS else value
            value_counts[key] = value_counts.get(key, 0) + row_count
    present_counts = {value: row_count for value, row_count in value_counts.items() if value}
    if not is_explicit:
        if len(value_counts) == 1:
            return _make_ignored_column(column.name, "constant" if present_counts else "empty")
        rare_value_count = sum(row_count < MIN_CATEGORY_ROWS for row_count in present_counts.values())
        if 2 * rare_value_count > sum(present_counts.values()):
            return _make_ignored_column(column.name, _describe_unique_values(column.name, list(present_counts)[:1000]))
    most_common = sorted(value_counts, key=lambda value: (-value_counts[value], value))[:MAX_CATEGORIES_PER_COLUMN]
    values = sorted(value for value in most_common if value_counts[value] >= MIN_CATEGORY_ROWS)
    # `has_pool` adds the "other" feature, for the categories that match none of `values` (index -1).
    has_other_categories = bool((match_texts(value_counts, values) < 0).any())
    return Column(column.name, CATEGORY, values=tuple(values), has_pool=has_other_categories)
