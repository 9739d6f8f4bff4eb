"""A trained head with its classes and preprocessing."""

__lazy_modules__ = ["pandas"]

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..data.checks import prepare_model_input
from ..data.classes import NO_LABEL, Label, match_classes
from ..data.dataset import DataError, Dataset, ReadOptions
from ..data.reading import from_python, read_datasets
from ..data.recipe import Recipe
from ..module import SoftmaxLinear
from ..ops import direct
from ..runtime.global_settings import use_default_settings
from ..runtime.records import get_accumulation_dtype
from . import saving
from .device_dataset import Batch, DeviceDataset, make_device_dataset
from .logits import compute_logits, iter_batch_chunks
from .metrics import RowScores, compute_row_scores, summarize_scores
from .parameters import HeadParameters

# NumPy pads every string to the longest one, so `predict` returns an object array if any label is longer than this.
STRING_DTYPE_MAX_LABEL_CHARS = 64
# A dataset with up to this many logits in total is scored by the torch backend, which is faster than loading a kernel.
TORCH_BACKEND_MAX_LOGITS = 2**24


class TopkPredictions(NamedTuple):
    """The k most probable classes of each of n rows, in descending order of probability."""

    probabilities: Tensor  # (n, k)
    class_indices: Tensor  # (n, k), indices into `Result.classes`


@dataclass
class Result:
    """A trained model, as returned by `fit` and `load`. Output k of `head` is the logit of `classes[k]`.

    The methods accept the same kind of input as the model was trained on: an array, a tensor, a sparse matrix, a data
    frame, PIL images, or any path that the command line reads. `head` does no preprocessing, so it takes the raw
    features of an array, or the output of `transform`.

    Attributes:
        metrics: the run's settings and scores, as in `metrics.json`. Empty if `load` finds no such file.
        recipe: the preprocessing that converts an input to features.
        folder: the directory that the model was trained in or loaded from, if any.
    """

    head: SoftmaxLinear
    classes: list[Label]
    metrics: dict[str, Any]
    recipe: Recipe = Recipe()
    folder: Path | None = None

    @use_default_settings
    def predict(self, x: Any) -> np.ndarray:
        """Return the most probable class of each row."""
        batches = (batch for data in self._read_inputs(x) for batch in self._to_device_dataset(data).iter_batches())
        chunks = (chunk for batch in batches for chunk in iter_batch_chunks(batch, len(self.classes)))
        class_indices = [self._compute_logits(chunk).max(1).indices.cpu() for chunk in chunks]
        has_long_label = any(
            len(label) > STRING_DTYPE_MAX_LABEL_CHARS for label in self.classes if isinstance(label, str)
        )
        return np.array(self.classes, object if has_long_label else None)[_concatenate_rows(class_indices).numpy()]

    @use_default_settings
    def predict_proba(self, x: Any) -> Tensor:
        """Return the class probabilities, with shape (row_count, class_count), on the CPU."""
        return _concatenate_rows([batch for data in self._read_inputs(x) for batch in self.iter_probabilities(data)])

    @use_default_settings
    def evaluate(self, x: Any, y: Any = None) -> dict[str, Any]:
        """Return the accuracies, the log loss and the calibration error, over the rows that have a label.

        If `x` is a table, `y` may name its label column. `y=None` selects the same column as in training.
        """
        _, scores = self.compute_row_scores(from_python("data", x, y, self.make_read_options(requires_labels=True)))
        return summarize_scores(scores, self.classes)

    def score(self, x: Any, y: Any = None) -> float:
        """Return the accuracy."""
        return self.evaluate(x, y)["accuracy"]

    @use_default_settings
    def transform(self, x: Any) -> Tensor:
        """Return the dense features that `head` takes, with shape (row_count, head.in_features)."""
        datasets = [self._to_device_dataset(data) for data in self._read_inputs(x)]
        return _concatenate_rows([dataset.to_dense() for dataset in datasets])

    @property
    def feature_names(self) -> list[str]:
        """The names of the features, derived from a table's column names, or else x0, x1, ..."""
        return self.recipe.get_feature_names() or [f"x{index}" for index in range(self.head.in_features)]

    def weights(self) -> pd.DataFrame:
        """Return the weights of the unscaled features, with a row for each feature and a column for each class."""
        weight = self.head.weight.detach().cpu()
        return pd.DataFrame(weight.T.numpy(), index=self.feature_names, columns=self.classes, copy=True)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its metrics for `load`. `folder` is created if needed, and must hold no other model."""
        saving.export_model(Path(folder), self.to_saved_model(), source_directory=self.folder)

    def to_saved_model(self) -> saving.SavedModel:
        weight, bias = self._get_parameters()
        return saving.SavedModel(weight, bias, self.classes, self.recipe, self.metrics)

    def make_read_options(
        self, *, requires_labels: bool, label: str | None = None, id_column: str | None = None
    ) -> ReadOptions:
        """Return the `ReadOptions` that preprocess new input in the same way as the training data."""
        return ReadOptions(
            dataclasses.replace(self.recipe, label=label) if label else self.recipe,
            is_recipe_fitted=True,
            requires_labels=requires_labels,
            feature_count=self.head.in_features,
            id_column=id_column,
            weights_file=str(self.folder / saving.BACKBONE_FILENAME) if self.folder and self.recipe.backbone else None,
            device=str(self.head.weight.device),
        )

    def _read_inputs(self, x: Any) -> list[Dataset]:
        read_options = self.make_read_options(requires_labels=False)
        is_path_list = isinstance(x, list | tuple) and x and isinstance(x[0], str | os.PathLike)
        datasets = read_datasets(x, read_options) if is_path_list else [from_python("x", x, None, read_options)]
        for data in datasets:
            _check_no_blank_rows(data, np.arange(data.row_count))
        return datasets

    def iter_topk(self, data: Dataset, k: int) -> Iterator[TopkPredictions]:
        """Return an iterator over each batch's top `k` classes. `data` is validated now, before iteration starts."""
        results = (self._compute_topk(batch, k) for batch in self._to_device_dataset(data).iter_batches())
        return (TopkPredictions(probabilities.cpu(), class_indices.cpu()) for probabilities, class_indices in results)

    def _compute_topk(self, batch: Batch, k: int) -> tuple[Tensor, Tensor]:
        if isinstance(batch.x, Tensor):
            return direct.compute_topk(batch.x, self.head.weight, self.head.bias, k)
        return direct.compute_topk(self._compute_logits(batch), weight=None, bias=None, k=k)  # a sparse batch

    def iter_probabilities(self, data: Dataset) -> Iterator[Tensor]:
        """Return an iterator over each batch's probabilities. `data` is validated now, before iteration starts."""
        batch_logits = map(self._compute_logits, self._to_device_dataset(data).iter_batches())
        return (logits.softmax(1, dtype=get_accumulation_dtype(logits.dtype)).cpu() for logits in batch_logits)

    @torch.no_grad()
    def _compute_logits(self, batch: Batch) -> Tensor:
        return self.head(batch.x) if isinstance(batch.x, Tensor) else compute_logits(batch.x, self._get_parameters())

    def compute_row_scores(self, data: Dataset) -> tuple[np.ndarray, RowScores]:
        """Return the indices of the rows that have a label, and the scores of those rows."""
        dataset = self._to_device_dataset(data, match_classes(data, self.classes))
        _check_no_blank_rows(data, dataset.row_indices)
        backend = "torch" if data.row_count * len(self.classes) <= TORCH_BACKEND_MAX_LOGITS else None
        return dataset.row_indices, compute_row_scores(self._get_parameters(), dataset, backend)

    def _get_parameters(self) -> HeadParameters:
        return HeadParameters(self.head.weight.detach(), self.head.bias.detach())

    def _to_device_dataset(self, data: Dataset, labels: np.ndarray | None = None) -> DeviceDataset:
        """Validate `data` and wrap it for the head's device.

        `labels`, if given, holds each row's class index, and the rows with `NO_LABEL` are dropped.
        """
        data = prepare_model_input(data, self.recipe, self.head.in_features)
        return make_device_dataset(
            data.x,
            np.arange(data.row_count) if labels is None else np.flatnonzero(labels != NO_LABEL),
            np.zeros(data.row_count, np.int64) if labels is None else labels,
            scale=data.feature_scale,
            dtype=self.head.weight.dtype,
            device=self.head.weight.device,
            logits_per_row=len(self.classes),
        )


def _concatenate_rows(batches: list[Tensor]) -> Tensor:
    """Return `torch.cat(batches)`, without a copy if there is only one batch."""
    return batches[0] if len(batches) == 1 else torch.cat(batches)


def _check_no_blank_rows(data: Dataset, row_indices: np.ndarray) -> None:
    """Raise `DataError` if the reader marked any of `row_indices` as blank, with every feature cell missing."""
    if data.blank_row_mask is not None and data.blank_row_mask[row_indices].any():
        row_name = data.get_row_name(int(row_indices[data.blank_row_mask[row_indices].argmax()]))
        raise DataError(f"{data.source}: {row_name} is empty, and this model cannot impute missing values")


def make_head(weight: Tensor, bias: Tensor) -> SoftmaxLinear:
    """Return a head whose parameters share memory with `weight` and `bias`."""
    class_count, feature_count = weight.shape
    head = SoftmaxLinear(feature_count, class_count, device="meta")
    head.weight = nn.Parameter(weight)
    head.bias = nn.Parameter(bias)
    return head


@use_default_settings
def load(run: str | os.PathLike[str], device: str | torch.device = "cpu") -> Result:
    """Load a trained model from `run`, which is a run directory or the path of a `model.safetensors`."""
    path = saving.find_model_file(Path(run))
    model = saving.read_model(path)
    head = make_head(model.weight.to(device), model.bias.to(device))
    return Result(head, model.classes, model.metrics, model.recipe, folder=path.parent)
