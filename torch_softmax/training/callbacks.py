"""The callback interface of `solve_task`, and the records that its hooks receive. Callbacks do all training I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..data.dataset import Dataset
from .device_dataset import DeviceDataset
from .metrics import RowScores
from .model import Result

TrialRecord = dict[str, Any]  # the result of any stage; `metrics.json` lists a sweep's trials under "sweep"


class StageInfo(NamedTuple):
    """A stage: one run of a solver, for one value of C or of the learning rate."""

    title: str  # such as "C=0.1"
    is_final: bool  # whether this stage trains the final model; the other stages are the trials of a sweep
    train: DeviceDataset  # in cross-validation, the training rows of the first fold's model
    val: DeviceDataset | None  # None if the stage has no validation rows; in cross-validation, those of all folds
    step_unit: str  # "epoch" or "iteration"
    completed_step_count: int  # nonzero if the stage resumes from a checkpoint
    planned_step_count: int | None  # None if the solver runs until convergence
    updates_per_step: int  # the number of parameter updates in one epoch or iteration


def format_stage_title(hyperparameter: str, value: float) -> str:
    return f"{hyperparameter}={value:.12g}"


class StepInfo(NamedTuple):
    """A step that has just ended: an epoch of SGD or an iteration of L-BFGS."""

    number: int  # starts at 1
    is_last: bool  # whether this is the stage's last step
    scalars: dict[str, float]  # keyed by TensorBoard tag
    # The weight and bias as one flat vector, which in cross-validation holds the models of all folds. It is not a
    # copy, so the solver may overwrite it in its next epoch or iteration.
    theta: Tensor
    # Copies of `theta` from within SGD's first epoch, keyed by update count. The dict is filled only for that
    # epoch, and only if a callback sets `needs_early_thetas`.
    early_thetas: dict[int, Tensor]


class TrainingCheckpoint(NamedTuple):
    """The state that `solve_task` needs to resume between two steps."""

    trials: list[TrialRecord]  # the finished stages
    step_count: int  # completed steps of the current stage
    elapsed_seconds: float
    tensors: dict[str, Tensor]  # the solver's own tensors, which its next epoch or iteration may overwrite


@dataclass(frozen=True)
class ScoredSplit:
    """The final model's scores on the rows of `data` at `row_indices`.

    If the final model was refitted on the validation rows too, the "val" split has the best trial's scores instead.
    """

    name: str  # "train", "val" or "test"
    data: Dataset
    row_indices: np.ndarray
    scores: RowScores


class Callback:
    """The base class of callbacks. Every hook does nothing by default."""

    needs_early_thetas = False  # whether the solver should fill `StepInfo.early_thetas`

    def on_stage_begin(self, stage: StageInfo) -> None:
        pass

    def on_step_end(self, step: StepInfo) -> None:
        pass

    def on_checkpoint_available(self, create_checkpoint: Callable[[], TrainingCheckpoint]) -> None:
        """Optionally save a checkpoint. Call `create_checkpoint()` to get the current `TrainingCheckpoint`.

        This hook runs after every step except a stage's last, once `on_step_end` has run on all callbacks.
        """

    def on_stage_end(self, trial: TrialRecord, hyperparameters: dict[str, Any]) -> None:
        pass

    def on_fit_end(self, result: Result, hyperparameters: dict[str, Any], splits: Sequence[ScoredSplit]) -> None:
        pass


class CallbackList(Callback):
    """A callback that forwards each hook to several callbacks, in order."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self.needs_early_thetas = any(callback.needs_early_thetas for callback in callbacks)

    def on_stage_begin(self, stage: StageInfo) -> None:
        for callback in self._callbacks:
            callback.on_stage_begin(stage)

    def on_step_end(self, step: StepInfo) -> None:
        for callback in self._callbacks:
            callback.on_step_end(step)

    def on_checkpoint_available(self, create_checkpoint: Callable[[], TrainingCheckpoint]) -> None:
        for callback in self._callbacks:
            callback.on_checkpoint_available(create_checkpoint)

    def on_stage_end(self, trial: TrialRecord, hyperparameters: dict[str, Any]) -> None:
        for callback in self._callbacks:
            callback.on_stage_end(trial, hyperparameters)

    def on_fit_end(self, result: Result, hyperparameters: dict[str, Any], splits: Sequence[ScoredSplit]) -> None:
        for callback in self._callbacks:
            callback.on_fit_end(result, hyperparameters, splits)
