"""Conversions between the current `Recipe` and format version 1.

Version 1 lacks the keys in `_KEYS_SINCE_VERSION_2`, and stores only the names of a table's feature columns, which were
all numeric. `data.recipe` imports this module, so these functions take JSON records and plain values.
"""

from collections.abc import Callable
from typing import Any

_KEYS_SINCE_VERSION_2 = ("has_header", "levels", "backbone_config")


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` with each bare column name replaced by a column record. Version 2 records are unchanged."""
    if "columns" not in record or record["columns"] is None:
        return record
    columns = [{"name": column} if isinstance(column, str) else column for column in record["columns"]]
    return record | {"columns": columns}


def upgrade_pickled_state(state: dict[str, Any], make_column: Callable[[str], Any]) -> dict[str, Any]:
    """Return the attributes of a pickled `Recipe`, with each bare column name passed through `make_column`."""
    if state["columns"] is None:
        return state
    return state | {"columns": [make_column(item) if isinstance(item, str) else item for item in state["columns"]]}


def can_represent(record: dict[str, Any]) -> bool:
    """Return whether `record` can be written in format version 1, which release 0.1.0 can read."""
    return all(record[key] is None for key in ("columns", *_KEYS_SINCE_VERSION_2))


def downgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` in version 1 if that version can represent it, and otherwise unchanged."""
    if not can_represent(record):
        return record
    return {key: value for key, value in record.items() if key not in _KEYS_SINCE_VERSION_2}


def infer_has_header(label: str | None, column_names: list[str]) -> bool:
    """Return whether a version 1 model's table had a header. Headerless columns were numbered from 1.

    `upgrade_record` cannot store the result: it depends on `label`, which `evaluate --label` replaces, and a loaded
    recipe must keep `has_header=None` when it is saved again.
    """
    names = [label or "", *column_names]
    return not all(name.isdigit() and 0 < int(name) <= 2 * len(names) for name in names)
