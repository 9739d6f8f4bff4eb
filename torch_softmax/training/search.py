"""The hyperparameter search: a sweep over values of C or of the learning rate, and the fit of the final model.

A stage is one run of a solver: either a trial, which scores one value of the sweep, or the final fit. Dominant
rows (`task.dominant_rows`) have values or weights so large that they would dominate L-BFGS's preconditioner.
"""

import functools
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import grid, scaling
from .callbacks import Callback, StageInfo, StepInfo, TrainingCheckpoint, TrialRecord, format_stage_title
from .device_dataset import DeviceDataset
from .metrics import RowScores, compute_row_scores
from .parameters import split_models, unpack_theta
from .preparation import is_small_problem, prepare_data, prepare_validation_data
from .solvers import lbfgs, sgd
from .solvers.newton import NewtonCG
from .solvers.per_fold import PerFoldSolver
from .solvers.preconditioner import Preconditioner
from .solvers.solver import Solver
from .task import TrainingTask

DEFAULT_TOLERANCE = 1e-4
SMALL_PROBLEM_TOLERANCE = 1e-8  # extra iterations are cheap on a small problem
TRIAL_TOLERANCE = 1e-3  # enough to rank the values of C; the final stage then uses one of the tolerances above

# The number of L-BFGS iterations after which a solver that is still running switches to Newton's method.
DEFAULT_NEWTON_SWITCH_ITERATIONS = 100
EARLY_NEWTON_SWITCH_ITERATIONS = 30  # on a small problem with dominant rows
LATE_NEWTON_SWITCH_ITERATIONS = 500  # on a large problem without dominant rows


class StageResult(NamedTuple):
    theta: Tensor
    trial: TrialRecord


class HyperparameterSearch:
    """Runs a trial for each candidate value, selects the best by validation log loss, and fits the final model.

    Attributes:
        hyperparameter_name: "C" or "lr".
        candidate_values: the values to try, or None for the default grid of C.
        dataset: all rows of the task that have a label and a positive weight.
        train: the rows that the trials train on. In cross-validation, `train` is `dataset` with a `holdout_mask`.
        val: the rows that score the trials, if there are any.
        trials: the finished trials of the sweep.
        trial_thetas: the solutions of the "best" and the "latest" trial. These keys are part of the checkpoint format.
        pending_checkpoint: the checkpoint to resume from, until the solver of the interrupted stage has loaded it.
    """

    def __init__(self, task: TrainingTask, callback: Callback, checkpoint: TrainingCheckpoint | None) -> None:
        self.task = task
        self.callback = callback
        self.start_time = time.perf_counter()
        self.trials: list[TrialRecord] = []
        self.trial_thetas: dict[str, Tensor] = {}
        self.pending_checkpoint: TrainingCheckpoint | None = None

        self.prepared = prepare_data(task)
        self.dataset = self.prepared.dataset
        if task.distributed.world_size == 1:  # with several ranks, each solver caches only the rows that its rank needs
            self.dataset = self.dataset.cache_on_device()
        self.train, self.val = self._split_dataset()

        self.candidate_values = task.candidate_values
        if task.solver == "sgd":
            self.hyperparameter_name = "lr"
            # `task.refits` means that the final model is fitted again on all rows, including the validation rows.
            final_train = self.dataset if task.refits else self.train
            if not self.candidate_values:
                self.candidate_values = [task.distributed.broadcast_object(sgd.estimate_learning_rate(final_train))]
            self.sgd_settings = sgd.resolve_sgd_defaults(task.settings, len(final_train))
        else:
            self.hyperparameter_name = "C"
            if self.candidate_values is None and self.val is None:
                self.candidate_values = [1.0]
            self._make_preconditioners()
        if checkpoint:
            self._load_checkpoint(checkpoint)

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self.start_time

    def run_stages(self) -> StageResult:
        """Run the remaining stages, and return the final model."""
        if self.candidate_values and len(self.candidate_values) == 1 and not self.task.refits:
            return self._run_stage(self.candidate_values[0], self.train, is_final=True)
        while (value := self._select_next_value()) is not None:
            result = self._run_stage(value, self.train, is_final=False)
            self.trials.append(result.trial)
            self.trial_thetas["latest"] = result.theta
            if grid.select_best_trial(self.trials) is result.trial:
                self.trial_thetas["best"] = result.theta
        best_trial = grid.select_best_trial(self.trials)
        if self.task.refits:
            return self._run_stage(best_trial[self.hyperparameter_name], self.dataset, is_final=True)
        if self.task.solver == "lbfgs":  # continue the best trial on the same rows, to the final tolerance
            return self._run_stage(best_trial["C"], self.train, is_final=True)
        return StageResult(self.trial_thetas["best"], best_trial)

    def get_hyperparameters(self, trial: TrialRecord) -> dict[str, Any]:
        hyperparameters = {"solver": self.task.solver, self.hyperparameter_name: trial[self.hyperparameter_name]}
        if self.task.solver == "sgd":
            hyperparameters |= self.sgd_settings._asdict()
        return hyperparameters | {
            "standardize": self.task.standardize,
            "seed": self.task.seed,
            "status": trial["status"],
        }

    def compute_validation_scores(self, theta: Tensor) -> RowScores:
        assert self.val is not None
        return compute_row_scores(unpack_theta(theta, self.task.class_count * self.val.model_count), self.val)

    def _split_dataset(self) -> tuple[DeviceDataset, DeviceDataset | None]:
        """Return the training set and the validation set."""
        task = self.task
        is_scored = task.is_scored[self.dataset.row_indices]  # the held-out rows, without a sweep's outliers
        if task.fold_count > 1:  # cross-validation
            folds = torch.from_numpy(task.folds[self.dataset.row_indices]).to(task.device)
            train = self.dataset.with_holdout_mask(folds[:, None] == torch.arange(task.fold_count, device=task.device))
            if is_scored.all():
                return train, train
            return train, train.gather_rows(torch.from_numpy(np.flatnonzero(is_scored)).to(task.device))
        train_row_count = self.prepared.train_row_count
        if not task.fold_count:  # no row is held out, but the user may have passed a validation set
            val = prepare_validation_data(task, self.dataset)
        elif is_scored[train_row_count:].all():
            val = self.dataset[train_row_count:]
        else:
            val = self.dataset.filter_rows(is_scored)
        return self.dataset[:train_row_count], None if val is None else val.cache_on_device()

    def _make_preconditioners(self) -> None:
        """Set `preconditioner`, and `inlier_preconditioner`, which omits dominant rows. Only rank 0 builds them."""
        task = self.task
        self.preconditioner: Preconditioner | None = None
        self.inlier_preconditioner: Preconditioner | None = None
        if not task.distributed.is_main_process:
            return
        dataset = self.dataset if task.fold_count > 1 else self.train
        median_c = self.candidate_values[len(self.candidate_values) // 2] if self.candidate_values else 1.0
        ridge = lbfgs.compute_l2_strength(median_c, len(dataset), task.class_count) * task.class_count * 10
        assert self.prepared.moments is not None
        self.preconditioner = Preconditioner(dataset, self.prepared.moments, task.class_count, ridge)
        self.inlier_preconditioner = self.preconditioner
        if len(task.dominant_rows):
            inliers = dataset.filter_rows(~np.isin(dataset.row_indices, task.dominant_rows))
            raw_moments = scaling.compute_moments(task.x, inliers.row_indices, task.weights.combined)
            moments = raw_moments.apply_transform(inliers.center, inliers.scale)
            self.inlier_preconditioner = Preconditioner(inliers, moments, task.class_count, ridge)

    def _select_next_value(self) -> float | None:
        """Return the C or learning rate for the next trial, or None if the sweep is complete."""
        if self.candidate_values is None:
            assert self.val is not None
            return grid.select_next_c(self.trials, len(self.train), len(self.val), self.prepared.mean_row_weight)
        return self.candidate_values[len(self.trials)] if len(self.trials) < len(self.candidate_values) else None

    def _run_stage(self, value: float, dataset: DeviceDataset, *, is_final: bool) -> StageResult:
        """Train on `dataset` with C or the learning rate set to `value`, and report each step to the callback."""
        solver = self._make_solver(value, dataset, is_final=is_final)
        if self.pending_checkpoint:
            solver.step_count = self.pending_checkpoint.step_count
            solver.load_state_dict(self.pending_checkpoint.tensors)
            self.pending_checkpoint = None
        val = None if is_final and self.task.refits else self.val
        stage = StageInfo(
            title=format_stage_title(self.hyperparameter_name, value),
            is_final=is_final,
            train=dataset if dataset.holdout_mask is None else self._get_fold_training_set(fold=0),
            val=val,
            step_unit=solver.step_unit,
            completed_step_count=solver.step_count,
            planned_step_count=solver.max_steps if self.task.solver == "sgd" else None,
            updates_per_step=solver.updates_per_step,
        )
        self.callback.on_stage_begin(stage)
        early_thetas: dict[int, Tensor] = {}  # copies of theta from within SGD's first epoch, by update number
        if isinstance(solver, sgd.SGDSolver) and self.callback.needs_early_thetas:
            solver.early_thetas = early_thetas

        make_checkpoint = functools.partial(self._make_checkpoint, solver)
        while solver.status == "running":
            step_start_time = time.perf_counter()
            metrics = solver.step()
            if metrics["learning_rate"]:  # 0 if the step left theta unchanged, and so may have read no rows
                metrics["throughput"] = len(dataset) / (time.perf_counter() - step_start_time)
            is_last = solver.status != "running"
            self.callback.on_step_end(
                StepInfo(
                    solver.step_count, is_last=is_last, scalars=metrics, theta=solver.theta, early_thetas=early_thetas
                )
            )
            early_thetas = {}
            if not is_last:
                self.callback.on_checkpoint_available(make_checkpoint)

        trial: TrialRecord = {self.hyperparameter_name: value, "status": solver.status, "steps": solver.step_count}
        if "objective" in metrics:
            trial["objective"] = metrics["objective"]
        if val is not None:
            scores = self.compute_validation_scores(solver.get_solution())
            trial["val_log_loss"] = scores.compute_log_loss(val.row_weights)
            trial["val_accuracy"] = scores.compute_accuracy()
        trial = self.task.distributed.broadcast_object(trial)
        self.callback.on_stage_end(trial, self.get_hyperparameters(trial))
        return StageResult(solver.get_solution(), trial)

    def _get_fold_training_set(self, fold: int) -> DeviceDataset:
        """Return the rows outside `fold`, not cached on the device."""
        return self.dataset.filter_rows(self.task.folds[self.dataset.row_indices] != fold)

    def _make_solver(self, value: float, dataset: DeviceDataset, *, is_final: bool) -> Solver:
        if self.task.solver == "sgd":
            return self._make_sgd_solver(value, dataset)
        return self._make_lbfgs_solver(value, dataset, is_final=is_final)

    def _make_sgd_solver(self, learning_rate: float, dataset: DeviceDataset) -> Solver:
        task = self.task
        make_solver = functools.partial(
            sgd.SGDSolver,
            class_count=task.class_count,
            settings=self.sgd_settings,
            learning_rate=learning_rate,
            seed=task.seed,
            distributed=task.distributed,
        )
        if dataset.holdout_mask is None:
            return make_solver(dataset)
        fold_solvers = [make_solver(self._get_fold_training_set(fold)) for fold in range(task.fold_count)]
        return PerFoldSolver(fold_solvers, task.class_count)

    def _make_lbfgs_solver(self, C: float, dataset: DeviceDataset, *, is_final: bool) -> Solver:
        task = self.task
        # The row weights were divided by their mean, so the penalty is divided by it too.
        total_weight = len(dataset) * self.prepared.mean_row_weight
        final_tolerance = SMALL_PROBLEM_TOLERANCE if is_small_problem(task) else DEFAULT_TOLERANCE
        default_tolerance = final_tolerance if is_final else TRIAL_TOLERANCE
        return lbfgs.LBFGSSolver(
            dataset,
            task.class_count,
            self.preconditioner,
            l2_strength=lbfgs.compute_l2_strength(C, total_weight, task.class_count),
            initial_theta=self._get_warm_start(C, dataset, is_final=is_final),
            tolerance=task.settings.tol or default_tolerance,
            max_steps=task.settings.max_iter or lbfgs.DEFAULT_MAX_ITERATIONS,
            distributed=task.distributed,
            newton=self._make_newton_fallback(is_final=is_final),
        )

    def _make_newton_fallback(self, *, is_final: bool) -> NewtonCG | None:
        """Return L-BFGS's Newton fallback, or None if `task.uses_newton` is False.

        On a large problem without dominant rows, only the final stage has a fallback.
        """
        task = self.task
        has_dominant_rows = len(task.dominant_rows) > 0
        is_expensive = not (is_small_problem(task) or has_dominant_rows)
        if not task.uses_newton or (is_expensive and not is_final):
            return None
        if is_expensive:
            max_lbfgs_iterations = LATE_NEWTON_SWITCH_ITERATIONS
        elif has_dominant_rows and is_small_problem(task):
            max_lbfgs_iterations = EARLY_NEWTON_SWITCH_ITERATIONS
        else:
            max_lbfgs_iterations = DEFAULT_NEWTON_SWITCH_ITERATIONS
        return NewtonCG(
            self.inlier_preconditioner,
            task.distributed,
            max_lbfgs_iterations=max_lbfgs_iterations,
            is_expensive=is_expensive,
        )

    def _get_warm_start(self, C: float, dataset: DeviceDataset, *, is_final: bool) -> Tensor | None:
        """Return the initial theta for the stage with this `C`, or None if no trial has finished.

        A trial whose `C` exceeds the previous trial's starts from that trial's solution. Any other stage starts from
        the best trial's solution, averaged over the folds if the stage is the refit after cross-validation.
        """
        if not self.trials:
            return None
        if not is_final:
            is_ascending = self.trials[-1]["C"] < C
            return self.trial_thetas["latest" if is_ascending else "best"]
        best_theta = self.trial_thetas["best"]
        if dataset.model_count == self.train.model_count:
            return best_theta
        return torch.stack(split_models(best_theta, self.task.class_count, self.train.model_count)).mean(0)

    def _make_checkpoint(self, solver: Solver) -> TrainingCheckpoint:
        tensors = self.trial_thetas | solver.state_dict()
        return TrainingCheckpoint(
            trials=list(self.trials),
            step_count=solver.step_count,
            elapsed_seconds=self.elapsed_seconds,
            tensors=tensors,
        )

    def _load_checkpoint(self, checkpoint: TrainingCheckpoint) -> None:
        tensors = {name: tensor.to(self.dataset.device) for name, tensor in checkpoint.tensors.items()}
        self.trials = list(checkpoint.trials)
        self.start_time -= checkpoint.elapsed_seconds
        self.trial_thetas = {name: tensors[name] for name in ("best", "latest") if name in tensors}
        self.pending_checkpoint = checkpoint._replace(tensors=tensors)
