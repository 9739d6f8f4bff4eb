"""Validates and normalises the arguments that list several classes for each row: `exclude`, and several targets."""

import torch
from torch import Tensor

from .. import formula
from ..runtime import checks

EXCLUDE_PADDING = -1


def normalize_exclude(exclude: Tensor, kept_classes: Tensor | None, class_count: int) -> Tensor:
    """Return the (N, M) `exclude` in the form of `LossInputs.exclude`.

    Args:
        kept_classes: (N, any) int64 classes that are never excluded in their row, such as its label.
    """
    exclude = exclude.to(torch.int64)
    checks.check_class_indices(
        "exclude",
        exclude,
        is_invalid=(exclude < EXCLUDE_PADDING) | (exclude >= class_count),
        requirement=f"must be in 0..{class_count - 1}, or {EXCLUDE_PADDING} for padding",
    )
    exclude = exclude.sort(1).values
    is_duplicate = torch.cat([torch.zeros_like(exclude[:, :1], dtype=torch.bool), exclude[:, 1:] == exclude[:, :-1]], 1)
    is_dropped = is_duplicate | (exclude == EXCLUDE_PADDING)
    if kept_classes is not None:
        kept_classes = kept_classes.sort(1).values.contiguous()
        positions = torch.searchsorted(kept_classes, exclude.contiguous()).clamp(max=kept_classes.shape[1] - 1)
        is_dropped = is_dropped | (kept_classes.gather(1, positions) == exclude)
    return torch.where(is_dropped, class_count, exclude).sort(1).values.contiguous()


def split_targets(target: Tensor, class_count: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return, for a `target` of shape (..., M), one label for each row and `LossInputs.target_classes`.

    The label is `ignore_index` if all the row's entries are, and otherwise any one of them.
    """
    target = target.to(torch.int64)
    checks.check_class_indices(
        "target",
        target,
        is_invalid=formula.is_invalid_label(target, class_count, ignore_index),
        requirement=f"must be in 0..{class_count - 1} or equal ignore_index ({ignore_index})",
    )
    target_classes = torch.where(target == ignore_index, -1, target)
    labels = target_classes.amax(-1)
    return torch.where(labels < 0, ignore_index, labels), target_classes
