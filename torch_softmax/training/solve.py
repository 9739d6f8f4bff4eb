"""Training and evaluation of one task. This module does no I/O: callbacks write the files and print."""

from typing import Any

import torch
from torch import Tensor

from ..ops import direct
from .callbacks import Callback, ScoredSplit, TrainingCheckpoint
from .metrics import compute_row_scores, summarize_scores
from .model import Result
from .parameters import unpack_theta
from .preparation import export_head
from .search import HyperparameterSearch
from .task import TrainingTask


def solve_task(
    task: TrainingTask, callback: Callback, checkpoint: TrainingCheckpoint | None = None, *, evaluate: bool = True
) -> Result:
    """Train a model, and report each stage and step to `callback`.

    Args:
        checkpoint: a checkpoint of the same task to resume from, or None to start from the beginning.
        evaluate: whether to add the model's metrics on the training, validation and test rows to the result.
    """
    with torch.no_grad():
        search = HyperparameterSearch(task, callback, checkpoint)
        theta, trial = search.run_stages()

        hyperparameters = search.get_hyperparameters(trial)
        metrics = hyperparameters | trial | _describe_validation(search)
        metrics["train_seconds"] = search.elapsed_seconds
        metrics["device"] = theta.device.type
        metrics["backend"] = direct.get_default_backend_name(theta)
        result = Result(export_head(task, theta, search.dataset), task.classes, metrics, task.data.recipe)

        splits = _score_splits(search, theta, result) if evaluate else []
        for split in splits:
            for name, value in summarize_scores(split.scores, task.classes).items():
                metrics[f"{split.name}_{name}"] = value
        callback.on_fit_end(result, hyperparameters, splits)
    return result


def _describe_validation(search: HyperparameterSearch) -> dict[str, Any]:
    """Return the entries of `metrics.json` about the folds, the sweep and the outliers."""
    task = search.task
    # `task.refits` means that the final model is fitted again on all rows, including the validation rows.
    entries: dict[str, Any] = {"folds": task.fold_count, "refitted": task.refits}
    if search.trials:
        entries["sweep"] = sorted(search.trials, key=lambda trial: trial[search.hyperparameter_name])
        entries["weighted"] = task.weights.combined is not None
    if task.standardize == "auto" or task.has_sweep:
        entries["outliers"] = len(task.outliers.excluded_outliers)
    if entries.get("outliers"):
        entries["first_outlier"] = task.data.get_row_name(int(task.outliers.excluded_outliers[0]))
    return entries


def _score_splits(search: HyperparameterSearch, theta: Tensor, result: Result) -> list[ScoredSplit]:
    """Return the scores of the training rows, and of the validation and test rows if there are any."""
    task = search.task
    train = search.dataset if task.refits else search.train
    scores = compute_row_scores(unpack_theta(theta, task.class_count), train)
    splits = [ScoredSplit("train", task.data, train.row_indices, scores)]
    if search.val is not None:
        # A refitted model was trained on the validation rows, so score the best trial's model instead.
        scores = search.compute_validation_scores(search.trial_thetas["best"] if task.refits else theta)
        splits.append(ScoredSplit("val", task.val or task.data, search.val.row_indices, scores))
    if task.test:
        row_indices, scores = result.compute_row_scores(task.test)
        splits.append(ScoredSplit("test", task.test, row_indices, scores))
    return splits
