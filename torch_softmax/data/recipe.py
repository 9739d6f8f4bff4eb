"""The preprocessing that turns inputs into features. It is saved with the model and applied to every later input.

The fields of `Recipe` and `Column`, and the values of `Column.kind` and `Column.reason`, are part of the saved format.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..migrations import recipes_v1
from .tables.cells import format_list, quote_text

# The values of `Column.kind`.
NUMBER = "number"
CATEGORY = "category"
DATE = "date"
LABEL = "label"
IGNORED = "ignore"

IGNORED_BY_USER = "as asked"  # a value of `Column.reason`


class Column(NamedTuple):
    """The encoding of one column of the training table.

    Attributes:
        fill: the value that replaces a missing number, or a missing date in days since 1970. If None, a missing number
            is an error, unless its whole row is skipped (see `Dataset.blank_row_mask`).
        has_indicator: whether an extra feature marks the missing cells.
        unit: a currency or unit that may accompany each number.
        decimal_mark: the training column's decimal mark, "." or ",", which resolves ambiguous numbers such as 1,234 in
            later files. It is None if the mark is unknown, or if the cells were plain numbers with a decimal point.
        text_is_missing: whether a cell that does not parse as a number or a date is treated as missing, instead of
            causing an error. It is True if the user specified the column's kind.
        values: the categories that have their own one-hot feature. "" stands for a missing cell.
        has_pool: whether there is an extra one-hot feature, "other", shared by all categories not in `values`.
        day_first: whether the day precedes the month in dates, or None if training did not determine it.
        has_time: whether dates have a time of day.
        reason: why the column is ignored.
    """

    name: str
    kind: str = NUMBER
    fill: float | None = None
    has_indicator: bool = False
    unit: str = ""
    decimal_mark: str | None = None
    text_is_missing: bool = False
    values: tuple[str, ...] = ()
    has_pool: bool = False
    day_first: bool | None = None
    has_time: bool = False
    reason: str = ""

    @property
    def is_feature(self) -> bool:
        return self.kind not in (LABEL, IGNORED)

    def get_feature_names(self) -> list[str]:
        """Return the names of the features that this column produces, in order."""
        if not self.is_feature:
            return []
        names = [self.name]
        if self.kind == CATEGORY:
            names = [f"{self.name} = {value}" if value else f"{self.name} (missing)" for value in self.values]
        if self.kind == DATE:
            cycles = ["season", "weekday", "hour"] if self.has_time else ["season", "weekday"]
            names = [f"{self.name} (years)"]
            names += [f"{self.name} ({cycle}, {function})" for cycle in cycles for function in ("sin", "cos")]
        if self.has_pool:
            names.append(f"{self.name} (other)")
        if self.has_indicator:
            names.append(f"{self.name} (missing)")
        return names


@dataclass(frozen=True)
class Recipe:
    """The preprocessing of one model's inputs, whether they are tables, arrays or images."""

    label: str | None = None  # the name of a table's label column
    columns: list[Column] | None = None  # all of a table's columns, in order
    has_header: bool | None = None  # if False, the column names are the positions "1", "2", ...
    pixels: bool = False  # whether the features are 8-bit pixels divided by 255
    image_shape: list[int] | None = None  # height, width and, for colour images, channels
    row_shape: list[int] | None = None  # the shape of one multidimensional array row, without dimensions of size 1
    # For a light foreground centred on black, as in MNIST: the side length, in pixels, of its bounding square.
    ink_box: int | None = None
    levels: list[float] | None = None  # the pixel values that map to black and to white, in images that are not 8-bit
    backbone: str | None = None  # the torchvision model, or timm/NAME, that computes the features
    backbone_config: dict[str, Any] | None = None  # the settings needed, besides the weights, to rebuild the backbone

    def get_feature_columns(self) -> list[Column]:
        return [column for column in self.columns or [] if column.is_feature]

    def has_column_names(self) -> bool:
        """Return whether the training data was a table with a header."""
        if self.columns is None or self.has_header is not None:
            return bool(self.has_header)
        return recipes_v1.infer_has_header(self.label, [column.name for column in self.columns])

    def get_feature_names(self) -> list[str] | None:
        """Return the names of all features, or None if the training data was not a table."""
        if self.columns is None:
            return None
        return [name for column in self.columns for name in column.get_feature_names()]

    def get_format_version(self) -> int:
        """Return the lowest format version that can represent this recipe, which is the one that `to_json` writes."""
        return 1 if recipes_v1.can_represent(self._to_record()) else 2

    def to_json(self) -> dict[str, Any]:
        return recipes_v1.downgrade_record(self._to_record())

    def _to_record(self) -> dict[str, Any]:
        record = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if self.columns is not None:
            record["columns"] = [_serialize_column(column) for column in self.columns]
        return record

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Recipe":
        record = recipes_v1.upgrade_record(record)
        recipe = cls(**record)
        if recipe.columns is None:
            return recipe
        return dataclasses.replace(recipe, columns=[_deserialize_column(column) for column in record["columns"]])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(recipes_v1.upgrade_pickled_state(state, make_column=Column))


def describe_columns(recipe: Recipe) -> list[str]:
    """Return a few lines for the user that list a table's columns by kind."""
    columns = recipe.get_feature_columns()
    names_by_title = {
        "Numbers": [_format_name(column) for column in columns if column.kind == NUMBER],
        "Categories": [
            f"{_format_name(column)} ({len(column.get_feature_names())})"
            for column in columns
            if column.kind == CATEGORY
        ],
        "Dates": [_format_name(column) for column in columns if column.kind == DATE],
        "Missing cells filled in": [_format_name(column) for column in columns if column.has_indicator],
        "Ignored": describe_ignored_columns(recipe),
    }
    return [f"{title}: {format_list(names, max_items=12)}." for title, names in names_by_title.items() if names]


def describe_ignored_columns(recipe: Recipe, excluded_reason: str | None = None) -> list[str]:
    """Return "name (reason)" for each ignored column, unless it has `excluded_reason` or is unnamed and empty."""
    columns = [column for column in recipe.columns or [] if column.kind == IGNORED and column.reason != excluded_reason]
    return [
        f"{_format_name(column)} ({column.reason})" for column in columns if column.name or column.reason != "empty"
    ]


def _format_name(column: Column) -> str:
    if not column.name:
        return "a column with no name"
    return column.name if column.name.isprintable() and len(column.name) <= 40 else quote_text(column.name)


def _serialize_column(column: Column) -> dict[str, Any]:
    """Return the column's name and kind, and the fields that differ from their defaults."""
    defaults = Column._field_defaults | {"name": None, "kind": None}
    return {field: value for field, value in column._asdict().items() if value != defaults[field]}


def _deserialize_column(record: dict[str, Any]) -> Column:
    column = Column(**record)
    return column._replace(values=tuple(column.values))
