"""Evaluation of a head on labelled rows: per-row scores, and the metrics that summarise them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import direct
from ..runtime.records import STATE_COLUMNS, LossInputs
from .device_dataset import Batch, DeviceDataset
from .logits import compute_logits, iter_batch_chunks
from .parameters import HeadParameters

CALIBRATION_BIN_COUNT = 15


class RowScores(NamedTuple):
    """A head's results on N labelled rows. Every field has shape (N)."""

    labels: Tensor
    prediction: Tensor
    target_rank: Tensor  # 0 if the label has the highest logit
    nll: Tensor  # the negative log-likelihood of the label
    confidence: Tensor  # the probability of the prediction

    def compute_log_loss(self, row_weights: Tensor | None = None) -> float:
        nll = self.nll.double()
        if row_weights is None:
            return float(nll.mean())
        return float((nll * row_weights.cpu()).sum() / row_weights.sum().cpu())

    def is_label_in_top(self, k: int) -> Tensor:
        """Return whether each label is among the top `k` classes. A row whose `nll` is NaN gets False for any `k`."""
        return (self.target_rank < k) & ~self.nll.isnan()

    def compute_accuracy(self, k: int = 1) -> float:
        """Return the top-`k` accuracy."""
        return int(self.is_label_in_top(k).sum()) / len(self.target_rank)


def compute_row_scores(parameters: HeadParameters, dataset: DeviceDataset, backend: str | None = None) -> RowScores:
    """Return the scores of every row of `dataset`, on the CPU.

    In cross-validation, `parameters` concatenates the classes of all models, and each row is scored by the model from
    which it is held out.
    """
    batch_scores = []
    for batch in dataset.iter_batches():
        if batch.supports_fused_loss:  # dense features and a single model
            inputs = LossInputs(batch.x, parameters.weight, parameters.bias, batch.labels)
            batch_scores.append(_score_inputs(inputs, backend))
        else:
            chunks = iter_batch_chunks(batch, len(parameters.bias))
            batch_scores += [_score_unfused(parameters, chunk, backend) for chunk in chunks]
    return RowScores(
        labels=dataset.labels.cpu(),
        prediction=torch.cat([scores.prediction for scores in batch_scores]).cpu(),
        target_rank=torch.cat([scores.target_rank for scores in batch_scores]).cpu(),
        nll=torch.cat([scores.nll for scores in batch_scores]).cpu(),
        confidence=torch.cat([scores.confidence for scores in batch_scores]).cpu(),
    )


def _score_unfused(parameters: HeadParameters, batch: Batch, backend: str | None) -> RowScores:
    logits = compute_logits(batch.x, parameters)
    if batch.holdout_mask is not None:  # select the logits of the model from which each row is held out
        logits = logits.view(*batch.holdout_mask.shape, -1)[batch.holdout_mask]
    return _score_inputs(LossInputs(logits, weight=None, bias=None, target=batch.labels), backend)


def _score_inputs(inputs: LossInputs, backend: str | None) -> RowScores:
    """Return the scores of the rows of `inputs`, without copying them to the CPU."""
    # `compute_statistics` also validates the weight and bias, since a user may have modified `Result.head`.
    kernel_output = direct.compute_statistics(inputs, backend)
    assert kernel_output.state is not None
    row_stats = kernel_output.to_stats()
    confidence = (kernel_output.state[:, STATE_COLUMNS.max_logit] - row_stats.logsumexp).exp()
    return RowScores(
        inputs.target, row_stats.prediction, target_rank=row_stats.target_rank, nll=row_stats.nll, confidence=confidence
    )


def summarize_scores(scores: RowScores, classes: list[Any]) -> dict[str, Any]:
    """Return the metrics that `docs/training.md` defines. A class without rows has no per-class accuracy."""
    is_correct = scores.is_label_in_top(1).double()
    row_count = len(is_correct)
    rows_per_class = scores.labels.bincount(minlength=len(classes))
    recall = scores.labels.bincount(is_correct, len(classes)) / rows_per_class
    bin_indices = (scores.confidence.nan_to_num() * CALIBRATION_BIN_COUNT).long().clamp(0, CALIBRATION_BIN_COUNT - 1)
    return {
        "rows": row_count,
        "accuracy": scores.compute_accuracy(),
        "top5_accuracy": scores.compute_accuracy(k=5),
        "balanced_accuracy": float(recall.nanmean()),
        "log_loss": scores.compute_log_loss(),
        "calibration_error": float(bin_indices.bincount(scores.confidence - is_correct).abs().sum() / row_count),
        "per_class_accuracy": {
            str(label): value for label, value in zip(classes, recall.tolist()) if not math.isnan(value)
        },
    }
