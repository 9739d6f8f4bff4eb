"""The callback that logs each stage's curves and weights, and the final results, to TensorBoard."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from .. import scaling
from ..callbacks import Callback, ScoredSplit, StageInfo, StepInfo, TrialRecord, format_stage_title
from ..metrics import compute_row_scores
from ..model import Result
from ..parameters import HeadParameters, split_models, unpack_theta
from ..task import TrainingTask
from . import result_panels, weight_panels
from .event_writer import EventWriter

# The training accuracy is computed on a sample of rows. `MAX_TRAIN_SAMPLE_BYTES` applies only to dense features.
MAX_TRAIN_SAMPLE_ROWS = 2000
MAX_TRAIN_SAMPLE_BYTES = 2**24


class TensorBoardCallback(Callback):
    """Logs the final stage to the run directory, and each trial of a sweep to a subdirectory."""

    def __init__(self, directory: Path, task: TrainingTask) -> None:
        self._directory = directory
        self._task = task
        self._feature_info: weight_panels.FeatureInfo | None = None  # stays None for image inputs
        self.needs_early_thetas = task.data.recipe.image_shape is not None

    def on_stage_begin(self, stage: StageInfo) -> None:
        self._stage = stage
        self._writer = EventWriter(
            self._directory if stage.is_final else self._directory / stage.title, stage.completed_step_count
        )
        sample_row_count = MAX_TRAIN_SAMPLE_ROWS
        is_sparse = self._task.nonempty_columns is not None  # the task sets this only for sparse features
        if not is_sparse:
            sample_row_count = min(sample_row_count, max(1, MAX_TRAIN_SAMPLE_BYTES // (4 * stage.train.feature_count)))
        self._train_sample = stage.train.sample_rows(sample_row_count)
        if stage.val is not None and not stage.completed_step_count:
            self._writer.add_custom_scalars_layout()
        if self._feature_info is None and not self._task.data.recipe.image_shape:
            self._feature_info = self._compute_feature_info(stage)

    def _compute_feature_info(self, stage: StageInfo) -> weight_panels.FeatureInfo:
        task = self._task
        # `excluded_outliers` holds the indices of a few extreme rows, which feature scaling also ignores.
        moments = scaling.compute_moments(
            task.x, np.setdiff1d(task.row_indices, task.outliers.excluded_outliers), task.weights.sample_weight
        )
        names = task.data.recipe.get_feature_names()

        def get_name(feature_index: int) -> str:
            # `task.x` omits a sparse input's empty columns, so map `feature_index` back to the input's column.
            column_index = feature_index if task.nonempty_columns is None else int(task.nonempty_columns[feature_index])
            return names[column_index] if names else f"x{column_index}"

        # `stage.train.scale` is the factor by which each feature is multiplied for the solver.
        return weight_panels.FeatureInfo(np.sqrt(moments.variance) * stage.train.scale, get_name)

    def on_step_end(self, step: StepInfo) -> None:
        val = self._stage.val
        parameters = self._unpack_first_model(step.theta)
        scalars = step.scalars | {
            "accuracy/train": compute_row_scores(parameters, self._train_sample).compute_accuracy()
        }
        if val is not None:
            # In cross-validation, `theta` holds `model_count` models, one per fold, packed as one wider head.
            scores = compute_row_scores(unpack_theta(step.theta, self._task.class_count * val.model_count), val)
            scalars["loss/val"] = scores.compute_log_loss(val.row_weights)
            scalars["accuracy/val"] = scores.compute_accuracy()
        self._writer.add_scalars(scalars, step.number)

        for update_count, theta in step.early_thetas.items():
            self._log_weight_image(self._unpack_first_model(theta).weight, update_count)
        # Intermediate weights are logged at steps 1, 2, 4, 8, ..., because they change fastest in the first steps.
        is_power_of_two = step.number.bit_count() == 1
        # A trial in a sweep over C starts from the solution for a nearby C, so only its last weights are informative.
        should_log_intermediate_weights = self._stage.is_final or self._task.solver == "sgd"
        if step.is_last or (is_power_of_two and should_log_intermediate_weights):
            self._log_weight_image(parameters.weight, step.number * self._stage.updates_per_step)
            self._writer.add_histogram("weight_values", parameters.weight, step.number)
        if step.is_last and self._feature_info is not None:
            table = weight_panels.build_weight_table(parameters.weight, self._task.classes, self._feature_info)
            self._writer.add_table("weights_by_feature", table, step.number)

    def _unpack_first_model(self, theta: Tensor) -> HeadParameters:
        """Return the parameters of the only model or, in cross-validation, of the first fold's model."""
        val = self._stage.val
        first_theta, *_ = split_models(theta, self._task.class_count, 1 if val is None else val.model_count)
        return unpack_theta(first_theta, self._task.class_count)

    def _log_weight_image(self, weight: Tensor, step: int) -> None:
        task = self._task
        if self._feature_info is None:
            assert task.data.recipe.image_shape
            image = weight_panels.render_weight_images(weight, task.classes, task.data.recipe.image_shape)
        else:
            image = weight_panels.render_weight_heatmap(weight, task.classes, self._feature_info)
        self._writer.add_image("weights", image, step)

    def on_stage_end(self, trial: TrialRecord, hyperparameters: dict[str, Any]) -> None:
        del self._train_sample  # frees the sample's memory before the next stage's solver is set up
        if trial["status"] == "diverged":
            self._writer.add_scalars({"diverged": 1}, trial["steps"])

    def on_fit_end(self, result: Result, hyperparameters: dict[str, Any], splits: Sequence[ScoredSplit]) -> None:
        # A sweep of learning rates may use one of its trials as the final model, and then has no final stage.
        writer = self._writer if self._stage.is_final else EventWriter(self._directory)
        metrics = result.metrics
        step = metrics["steps"]
        reported_split = splits[-1]  # the test rows, or else the validation rows, or else the training rows
        result_panels.log_results(writer, reported_split, result.classes, step)
        writer.add_table("status", [["status", "step"], [metrics["status"], str(step)]], step)

        result_scalars = {
            f"result/{name}": value
            for name, value in metrics.items()
            if name.endswith(("accuracy", "loss", "error")) and isinstance(value, float)
        }
        hyperparameter_name = "lr" if "lr" in hyperparameters else "C"
        if "sweep" not in metrics:
            run_name = format_stage_title(hyperparameter_name, metrics[hyperparameter_name])
            writer.add_hparams(hyperparameters | {"run": run_name}, result_scalars, step)
            return
        [best_trial] = [
            trial for trial in metrics["sweep"] if trial[hyperparameter_name] == metrics[hyperparameter_name]
        ]
        best_trial_scalars = self._log_sweep(writer, metrics, hyperparameters, best_trial, hyperparameter_name)
        writer.add_hparams(
            hyperparameters | {"run": "final model"},
            result_scalars | best_trial_scalars,
            step,
            column_tags=best_trial_scalars,
        )

    def _log_sweep(
        self,
        writer: EventWriter,
        metrics: dict[str, Any],
        hyperparameters: dict[str, Any],
        best_trial: TrialRecord,
        hyperparameter_name: str,
    ) -> dict[str, float]:
        """Log the table of trials and each trial's hyperparameters, and return the scalars of `best_trial`.

        This runs at the end of the fit, because it needs the best trial. `hyperparameter_name` is "C" or "lr".
        """
        # If there are row weights, a trial's "val_log_loss" is weighted, so it is logged as "val_weighted_log_loss".
        loss_name = "val_weighted_log_loss" if metrics["weighted"] else "val_log_loss"

        def get_trial_scalars(trial: TrialRecord) -> dict[str, float]:
            return {f"result/{loss_name}": trial["val_log_loss"], "result/val_accuracy": trial["val_accuracy"]}

        table = [[hyperparameter_name, loss_name, "val_accuracy", "status", "chosen"]]
        for trial in metrics["sweep"]:
            cells = [
                f"{trial[hyperparameter_name]:g}",
                f"{trial['val_log_loss']:.4f}",
                f"{trial['val_accuracy']:.2%}",
                trial["status"],
            ]
            table.append([*cells, "chosen" if trial is best_trial else ""])
            trial_directory = self._directory / format_stage_title(hyperparameter_name, trial[hyperparameter_name])
            if trial_directory.exists():
                trial_hyperparameters = hyperparameters | {
                    hyperparameter_name: trial[hyperparameter_name],
                    "status": trial["status"],
                    "run": "chosen" if trial is best_trial else "trial",
                }
                trial_writer = EventWriter(trial_directory)
                trial_writer.add_hparams(trial_hyperparameters, get_trial_scalars(trial), trial["steps"])
        writer.add_table("sweep", table, metrics["steps"])
        return get_trial_scalars(best_trial)
