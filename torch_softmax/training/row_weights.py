"""Each row's weight: its sample weight times its class weight, as scikit-learn defines them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..data.classes import NO_LABEL, Label
from ..data.tables.cells import match_texts, to_text


class RowWeights(NamedTuple):
    """The weights of a dataset's N rows and K classes. Every field is None for an unweighted fit."""

    combined: np.ndarray | None = None  # (N): sample weight times class weight, and 0 for a row without a label
    sample_weight: np.ndarray | None = None  # (N)
    class_weight: np.ndarray | None = None  # (K)


def compute_row_weights(
    labels: np.ndarray, classes: list[Label], class_weight: Any, sample_weight: np.ndarray | None
) -> RowWeights:
    """Validate and combine the weights.

    Args:
        labels: each row's index in `classes`, or `NO_LABEL`.
        class_weight: "balanced", a mapping from label to weight, or None.
    """
    if class_weight is None and sample_weight is None:
        return RowWeights()
    check_sample_weight(sample_weight, len(labels))
    masked_sample_weight = (labels != NO_LABEL) * (1.0 if sample_weight is None else sample_weight)
    class_indices = labels.clip(min=0)
    class_totals = np.bincount(class_indices, masked_sample_weight, len(classes))
    weight_by_class = _resolve_class_weights(class_totals, classes, class_weight)
    _check_finite_nonnegative("class_weight", weight_by_class)
    combined = masked_sample_weight * weight_by_class[class_indices]
    weighted_class_count = np.count_nonzero(np.bincount(class_indices, combined))
    if weighted_class_count < 2:
        cause = "only one class has" if weighted_class_count else "all weights are zero, so no class has"
        raise ValueError(
            f"with this sample_weight and class_weight, {cause} a positive weight; a classifier needs at least two"
        )
    return RowWeights(combined, sample_weight, weight_by_class)


def check_sample_weight(sample_weight: np.ndarray | None, row_count: int) -> None:
    if sample_weight is None:
        return
    if sample_weight.shape != (row_count,):
        raise ValueError(
            f"sample_weight must have one value for each of the {row_count} rows, but has shape {sample_weight.shape}"
        )
    _check_finite_nonnegative("sample_weight", sample_weight)


def _resolve_class_weights(class_totals: np.ndarray, classes: list[Label], class_weight: Any) -> np.ndarray:
    """Return each class's weight. `class_totals` is the sum of the sample weights in each class."""
    if class_weight == "balanced":
        is_present = class_totals > 0
        mean_total = class_totals.sum() / max(1, is_present.sum())
        return np.divide(mean_total, class_totals, out=np.zeros(len(class_totals)), where=is_present)
    weight_by_class = np.ones(len(classes))
    if isinstance(class_weight, Mapping):
        class_indices = match_texts(map(to_text, class_weight), [str(label) for label in classes])
        for class_index, (label, weight) in zip(class_indices, class_weight.items()):
            if class_index < 0:  # no class matches `label`
                raise ValueError(f"class_weight has a weight for {label!r}, which is not a class")
            weight_by_class[class_index] = weight
    elif class_weight is not None:
        raise ValueError(f"class_weight must be 'balanced' or a mapping from label to weight, not {class_weight!r}")
    return weight_by_class


def _check_finite_nonnegative(name: str, values: np.ndarray) -> None:
    is_valid = np.isfinite(values) & (values >= 0)
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(f"{name} must be finite and at least 0, but the value at index {index} is {values[index]}")
