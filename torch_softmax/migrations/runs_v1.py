"""Support for resuming a run of format version 1, which release 0.1.0 wrote.

The run's checkpoint is valid only with version 1's validation split, feature scaling and class order, so this module
reproduces all three.
"""

import dataclasses
import hashlib
import zlib
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch

from ..data.arrays.blocks import is_sparse, iter_blocks
from ..data.classes import get_labeled_mask
from ..data.dataset import Dataset
from ..data.tables.cells import factorize_values, has_leading_zero, parse_decimal, to_text
from ..training.callbacks import TrainingCheckpoint
from ..training.outliers import NO_OUTLIERS, OutlierRows
from ..training.settings import TrainingSettings
from ..training.solvers.history import MAX_PAIRS, CurvatureHistory
from ..training.task import TrainingTask, get_default_val_fraction


class Version1Task(TrainingTask):
    """A task without outlier handling or Newton steps, normalised by the unweighted moments of its training split."""

    uses_newton = False

    @property
    def normalization_indices(self) -> np.ndarray:
        return self.train_indices

    @property
    def centering_weights(self) -> None:
        return None

    @property
    def scaling_weights(self) -> None:
        return None

    @cached_property
    def outliers(self) -> OutlierRows:
        return NO_OUTLIERS

    @cached_property
    def dominant_rows(self) -> np.ndarray:
        return np.zeros(0, np.int64)


def upgrade_checkpoint(checkpoint: TrainingCheckpoint | None, class_count: int) -> TrainingCheckpoint | None:
    """Return `checkpoint` with its L-BFGS state in the current format. SGD's state has not changed.

    Version 1 stored only the unscaled curvature pairs, so they are appended to a new history. A run that was resumed
    and interrupted again already has a checkpoint in the current format.
    """
    if checkpoint is None or "settled" not in checkpoint.tensors:  # only L-BFGS stores this key
        return checkpoint
    defaults = {"objectives": torch.zeros(0, dtype=torch.float64), "finishing": torch.tensor(0)}
    tensors = defaults | checkpoint.tensors
    if "inverse" not in tensors:  # only the current format has this key
        history = CurvatureHistory(tensors["theta"], class_count)
        for index in range(MAX_PAIRS):
            if f"s{index}" in tensors:
                s = tensors[f"s{index}"]
                y = tensors[f"y{index}"]
                history.append(theta_delta=s, gradient_delta=y, curvature=float(s @ y))
        tensors |= {name: tensor.clone() for name, tensor in history.state_dict().items()}
    return checkpoint._replace(tensors=tensors)


def apply_default_settings(settings: TrainingSettings, data: Dataset) -> TrainingSettings:
    """Return `settings` with version 1's defaults for `standardize` and `val_fraction`."""
    solver = settings.resolve_solver(default="lbfgs")
    candidate_values = set((settings.lr if solver == "sgd" else settings.C) or [])
    standardize = settings.standardize
    if standardize is None:
        standardize = not data.recipe.pixels and (solver == "sgd" or not candidate_values)
    val_fraction = settings.val_fraction
    if val_fraction is None:
        has_single_c = solver == "lbfgs" and len(candidate_values) == 1
        val_fraction = (
            0.0 if has_single_c else get_default_val_fraction(data.row_count, has_sweep=len(candidate_values) > 1)
        )
    return dataclasses.replace(settings, standardize=standardize, val_fraction=val_fraction)


def convert_dataset(data: Dataset) -> Dataset:
    """Return `data` as version 1 read it: a table's unlabelled rows are dropped, and numeric labels are normalised."""
    assert data.y is not None
    if data.recipe.label is None:  # only a table has a label column
        return data
    row_indices = np.flatnonzero(get_labeled_mask(data.y))
    values, codes = factorize_values(data.y[row_indices])
    texts = [to_text(value) for value in values]
    labels: list[int] | list[str] = texts
    numbers = [number for text in texts if (number := parse_decimal(text)) is not None and not has_leading_zero(text)]
    if len(numbers) == len(texts):
        if all(number == int(number) for number in numbers):
            labels = [int(number) for number in numbers]
        else:
            labels = [f"{number.normalize():f}" for number in numbers]
    return data.replace(x=data.x[row_indices], y=np.array(labels)[codes], row_numbers=(row_indices + 1).tolist())


def iter_fingerprints(data: Dataset, sample_weight: np.ndarray | None) -> Iterator[str]:
    """Yield each fingerprint (content hash) that version 1 may have stored for `data`.

    Version 1 hashed a table's features in the dtype of its data frame, so a table has a fingerprint per dtype.
    Nothing is yielded for sparse features.
    """
    assert data.y is not None
    if is_sparse(data.x):
        return
    y = data.y
    if y.dtype.kind in "OS":
        y = np.array([value.decode() if isinstance(value, bytes) else value for value in y.tolist()])
    if y.dtype.kind == "f":
        y = np.nan_to_num(y).astype(np.int64)
    for dtype in [data.x.dtype] if data.recipe.columns is None else "float64 float32 int64 int32 uint8 bool".split():
        checksum = 0
        for _, block in iter_blocks(data.x):
            checksum = zlib.crc32(np.ascontiguousarray(block, dtype).data, checksum)
        digest = hashlib.sha256(f"{data.x.shape} {checksum}".encode() + y.tobytes())
        if sample_weight is not None:
            digest.update(sample_weight.tobytes())
        yield digest.hexdigest()
