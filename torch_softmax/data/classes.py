"""Conversion of raw labels to class indices. A row without a label gets `NO_LABEL`, and is ignored."""

import warnings
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from .dataset import DataError, Dataset
from .tables.cells import (
    MISSING_TOKENS,
    factorize_values,
    fold_text,
    format_count,
    format_list,
    has_leading_zero,
    is_missing_token,
    is_null,
    match_texts,
    normalize_cell,
    parse_decimal,
    quote_text,
    to_text,
)

MAX_CLASSES = 2**22
NO_LABEL = -1
Label = int | str


class LabelEncoding(NamedTuple):
    classes: list[Label]  # sorted
    class_indices: np.ndarray  # (N,) each row's index in `classes`, or `NO_LABEL`


def parse_labels(texts: list[str]) -> list[Label]:
    """Return `texts`, the distinct labels of a text file, either as integers or unchanged. Missing tokens stay text.

    The labels become integers if all have integral values and no leading zero, and one of these conditions holds:
    all are written as plain integers, one value has two spellings (1 and 1.0), or one has an exponent, as in the output
    of `np.savetxt`.
    """
    values = {text: parse_decimal(text) for text in texts if not is_missing_token(text)}
    integers = {text: int(value) for text, value in values.items() if value is not None and _is_int64(value)}
    if len(integers) < len(values) or any(map(has_leading_zero, values)):
        return list(texts)
    is_canonical = all(str(integer) == text for text, integer in integers.items())
    if is_canonical or len(set(integers.values())) < len(integers) or any("e" in text.lower() for text in integers):
        return [integers.get(text, text) for text in texts]
    return list(texts)


def _is_int64(value: Decimal) -> bool:
    return abs(value) < 2**63 and value == int(value)


def get_labeled_mask(y: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `y` whose label is not missing."""
    if y.dtype.kind in "biuf":
        return y == y
    values, codes = factorize_values(y)
    return ~_get_missing_mask(values)[codes]


def _get_missing_mask(values: list[Any]) -> np.ndarray:
    """Return a mask of the distinct labels in `values` that mean "missing".

    If the other labels are all numbers, a label is missing if `is_missing_token` is True for it. Otherwise, a label is
    missing if it is in `MISSING_TOKENS`, with two exceptions: "NA" is a class if there are at least three other labels
    and all are two-letter upper-case codes, and "?" is a class if another label is a punctuation mark.
    """
    texts = [to_text(value) for value in values]
    present_texts = [text for text in texts if not is_missing_token(text)]
    if present_texts and all(parse_decimal(text) is not None for text in present_texts):
        return np.array([is_missing_token(text) for text in texts])
    missing_tokens = set(MISSING_TOKENS)
    if len(present_texts) > 2 and all(len(text) == 2 and text.isalpha() and text.isupper() for text in present_texts):
        missing_tokens.remove("NA")  # it may stand for North America or Namibia
    if any(len(text) == 1 and not text.isalnum() for text in present_texts):
        missing_tokens.remove("?")
    return np.array([text in missing_tokens for text in texts])


def _encode_labels(data: Dataset) -> LabelEncoding:
    assert data.y is not None
    values, codes = factorize_values(data.y)
    if data.y.dtype.kind in "biu":
        return LabelEncoding(values, codes.astype(np.int64))
    # An image file's label is a directory name, which is a class even if it is spelled "NA".
    is_missing = np.zeros(len(values), bool) if data.image_paths else _get_missing_mask(values)
    label_by_code = {code: _to_label(data, values[code], codes, code) for code in np.flatnonzero(~is_missing).tolist()}
    if any(isinstance(label, str) for label in label_by_code.values()):
        label_by_code = {code: str(label) for code, label in label_by_code.items()}
    classes = sorted(set(label_by_code.values()))
    index_by_label = {label: index for index, label in enumerate(classes)}
    index_by_code = np.full(len(values), NO_LABEL, np.int64)
    index_by_code[list(label_by_code)] = [index_by_label[label] for label in label_by_code.values()]
    return LabelEncoding(classes, index_by_code[codes])


def _to_label(data: Dataset, value: Any, codes: np.ndarray, code: int) -> Label:
    """Return `value` as an integer or a string. An error names the first row where `codes` equals `code`."""
    if isinstance(value, str | bytes):
        return to_text(value)
    if isinstance(value, int):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return int(value)
    # A table's label column may hold fractions. `check_file_labels` later rejects a column that looks continuous.
    if isinstance(value, float) and data.recipe.label:
        return str(value)
    row_name = data.get_row_name(int((codes == code).argmax()))
    hint = ", which looks like a continuous value" if isinstance(value, float) else ""
    raise DataError(f"{data.source}: the label in {row_name} is {value!r}{hint}; labels must be integers or strings")


def find_classes(data: Dataset) -> LabelEncoding:
    """Return the classes of the training data and each row's class index, and warn of rows without a label."""
    encoding = _encode_labels(data)
    class_count = len(encoding.classes)
    _report_unlabeled_rows(data, encoding.class_indices)
    label_source = _describe_label_source(data)
    if class_count < 2:
        raise DataError(f"{label_source} has a single class, {encoding.classes[0]!r}; a classifier needs at least two")
    if class_count > MAX_CLASSES:
        raise DataError(f"{label_source} has {class_count} classes, over the limit of {MAX_CLASSES}")
    return encoding


def _describe_label_source(data: Dataset) -> str:
    """Return the start of a message about the labels, such as "t.csv: column 'kind'"."""
    name = "y" if data.recipe.label is None else f"column {data.recipe.label!r}"
    return f"{data.source}: {name}"


def _report_unlabeled_rows(data: Dataset, class_indices: np.ndarray) -> None:
    """Warn if some rows have no label, and raise if none has one."""
    assert data.y is not None
    row_indices = np.flatnonzero(class_indices == NO_LABEL)
    if len(row_indices) == len(class_indices):
        raise DataError(f"{data.source}: no row has a label")
    if len(row_indices):
        values, _ = factorize_values(data.y[row_indices])
        tokens = sorted({"empty" if is_null(value) or value == "" else quote_text(to_text(value)) for value in values})
        warnings.warn(
            f"{data.source}: ignored {format_count(len(row_indices), 'row')} with no label ({format_list(tokens)}), "
            f"starting at {data.get_row_name(int(row_indices[0]))}",
            stacklevel=3,
        )


def check_file_labels(data: Dataset) -> None:
    """Check labels that come from a file or a table's column for two common mistakes: the wrong column, and typos."""
    if data.y is None or data.image_paths is not None:
        return
    classes, class_indices = _encode_labels(data)
    class_sizes = np.bincount(class_indices + 1)[1:]  # bin 0 counts `NO_LABEL`
    row_count = class_sizes.sum()
    singleton_indices = np.flatnonzero(class_sizes == 1)
    is_table = data.recipe.label is not None
    label_source = _describe_label_source(data)
    has_many_singletons = len(classes) > max(20, row_count / 4) and len(singleton_indices) > len(classes) / 4
    if fractional_label := _find_fractional_label(classes):
        raise DataError(
            f"{label_source} holds numbers such as {fractional_label}, so it looks like a continuous value, not a class"
        )
    # Many classes with a single row are plausible in arrays, but in a table they suggest the wrong label column.
    if (is_table and has_many_singletons) or len(classes) > max(10, row_count / 2):
        raise DataError(
            f"{label_source} has {len(classes)} different values in {row_count} rows, so it looks like an ID or a "
            "continuous value, not a class"
        )
    if not is_table:
        return
    _check_near_duplicates(data, classes, class_indices)
    if len(singleton_indices) and np.median(class_sizes) >= 10:
        class_index = singleton_indices[0]
        row_name = data.get_row_name(int((class_indices == class_index).argmax()))
        warnings.warn(
            f"{data.source}: only {row_name} has the class {classes[class_index]!r}; it may be a typo or a totals row",
            stacklevel=2,
        )


def _find_fractional_label(classes: list[Label]) -> str | None:
    """Return the first non-integral label if `classes` has over 10 labels, all numeric strings; otherwise None.

    Also return None if two labels are equal as numbers, as the section numbers 4.1 and 4.10 are.
    """
    values = [parse_decimal(label) for label in classes if isinstance(label, str)]
    if len(values) <= 10 or None in values or len(set(values)) < len(values):
        return None
    return next((str(label) for label, value in zip(classes, values) if value is not None and value % 1), None)


def _check_near_duplicates(data: Dataset, classes: list[Label], class_indices: np.ndarray) -> None:
    """Raise if two multi-character classes differ only in letter case, character width or spaces."""
    label_by_key: dict[str, str] = {}
    for class_index, label in enumerate(classes):
        if isinstance(label, str) and len(label) > 1:  # "a" and "A" may be different classes
            first_label = label_by_key.setdefault(fold_text(label), label)
            if first_label != label:
                row_name = data.get_row_name(int((class_indices == class_index).argmax()))
                raise DataError(
                    f"{_describe_label_source(data)} has both {first_label!r} and {label!r} ({row_name}), which differ "
                    "only in letter case, character width or spaces; make them identical, or rename one"
                )


def match_classes(data: Dataset, classes: Sequence[Label]) -> np.ndarray:
    """Return `get_class_indices(data, classes)`, and warn of rows without a label."""
    class_indices = get_class_indices(data, classes)
    _report_unlabeled_rows(data, class_indices)
    return class_indices


def get_class_indices(data: Dataset, classes: Sequence[Label]) -> np.ndarray:
    """Return each row's index in a model's `classes`, or `NO_LABEL` if the row's label is missing.

    A label without an exact match may match a class that differs in letter case or numeric spelling (1 and 1.0).
    Raise if a label matches no class.
    """
    assert data.y is not None
    values, codes = factorize_values(data.y)
    index_by_code = match_texts(map(to_text, values), [normalize_cell(str(label)) for label in classes])
    is_unknown = index_by_code < 0
    if is_unknown.any():  # a missing label matches no class either, but is not an error
        is_unknown &= ~_get_missing_mask([*values, *classes])[: len(values)]
    if is_unknown.any():
        row_index = int(is_unknown[codes].argmax())
        label = values[codes[row_index]]
        raise DataError(
            f"{data.source}: {data.get_row_name(row_index)} has the label {label!r}, which is not a training class"
        )
    return index_by_code[codes]
