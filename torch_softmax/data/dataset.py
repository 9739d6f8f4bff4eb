"""`Dataset`, which every reader returns, and `ReadOptions`, which configures the readers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL.Image import Image

from .recipe import Recipe
from .tables.cells import TextColumn


class DataError(ValueError):
    """An error for invalid input data. Its message names the source and the cause."""


def summarize_error(error: Exception) -> str:
    """Return the message of another library's `error` on one line, truncated to 200 characters."""
    return " ".join(str(error).split())[:200]


@dataclass(frozen=True)
class ReadOptions:
    """Everything that a reader needs besides the path.

    Attributes:
        recipe: the preprocessing to apply. Unless `is_recipe_fitted`, only its `label` and `backbone` are used.
        is_recipe_fitted: whether `recipe` was fitted to training data, and must be applied unchanged.
        requires_labels: whether to read the labels, and raise if the input has none.
        feature_count: the model's number of features, for formats that do not store it.
        kinds: column kinds by column name, which override the inferred kinds.
        all_columns_numeric: whether to skip inference, and read every column that is not ignored as numbers with no
            missing cells. Resuming a run of format version 1 requires this option.
        day_first: whether the day precedes the month in dates such as 01/02/2024, or None to infer the order.
        id_column: the column to copy into the predictions.
        group_column: the column that gives `Dataset.groups`.
        image_size: the side length, in pixels, of the square to which images are resized.
        weights_file: the path of the backbone's weights, or None to use its published weights.
        device: the device on which the backbone runs.
    """

    recipe: Recipe = Recipe()
    is_recipe_fitted: bool = False
    requires_labels: bool = True
    feature_count: int | None = None
    kinds: Mapping[str, str] = field(default_factory=dict)
    all_columns_numeric: bool = False
    day_first: bool | None = None
    id_column: str | None = None
    group_column: str | None = None
    image_size: int | None = None
    weights_file: str | None = None
    device: str = "cpu"

    def with_recipe(self, recipe: Recipe) -> "ReadOptions":
        """Return the options for validation or test data, which must be preprocessed by the training `recipe`."""
        return dataclasses.replace(self, recipe=recipe, is_recipe_fitted=True, kinds={}, group_column=None)


@dataclass(frozen=True)
class Dataset:
    """Features and labels on the host, with the recipe that produced the features."""

    source: str  # the input's name in messages
    x: Any  # (N, D) in the stored dtype: a NumPy array, possibly memory-mapped, or a SciPy CSR array
    y: np.ndarray | None  # (N,) raw labels, including missing ones
    recipe: Recipe = Recipe()
    feature_scale: float = 1.0  # the model's features are x * feature_scale
    image_paths: Sequence[str] | None = None  # the image file of each row
    row_numbers: Sequence[int] | None = None  # shown in messages and predictions; None means 0, 1, ...
    # The rows to skip because every feature cell is missing. It is set only if the model has no fill value for some
    # numeric column (`Column.fill` is None).
    blank_row_mask: np.ndarray | None = None
    ids: TextColumn | None = None  # the cells of `ReadOptions.id_column`
    groups: np.ndarray | None = None  # (N,) each row's group; no group is split between training and validation
    val: "Dataset | None" = None
    test: "Dataset | None" = None

    @property
    def row_count(self) -> int:
        return self.x.shape[0]

    @property
    def feature_count(self) -> int:
        return self.x.shape[1]

    def replace(self, **changes: Any) -> "Dataset":
        return dataclasses.replace(self, **changes)

    def get_row_name(self, row_index: int) -> str:
        """Return the row's name in messages: its image path, or text such as "row 3"."""
        if self.image_paths is not None:
            return self.image_paths[row_index]
        return f"row {row_index if self.row_numbers is None else self.row_numbers[row_index]}"


@dataclass(frozen=True)
class ImageSet:
    """A sequence of images that are opened on demand. Each image becomes one row of a `Dataset`."""

    image_count: int
    open_image: Callable[[int], Image]  # takes a row index
    compute_fingerprint: Callable[[], bytes]  # the key in the feature cache, which changes whenever the images do
