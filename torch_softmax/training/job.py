"""A training job: a call of `solve_task` with the callbacks for the run directory, TensorBoard and the progress bar."""

__lazy_modules__ = ["torch_softmax.training.runs.tensorboard_log"]  # needed only with a run directory

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data.checks import check_not_constant
from ..data.dataset import Dataset
from ..migrations import runs_v1
from .callbacks import Callback, CallbackList
from .distributed import SINGLE_PROCESS, DistributedContext
from .model import Result, load
from .runs.checkpoints import CheckpointCallback
from .runs.model_files import SaveModelCallback
from .runs.progress import ProgressBarCallback
from .runs.run_directory import (
    RunDirectory,
    compute_data_fingerprint,
    has_format_version_1,
    is_run_finished,
    is_run_started,
)
from .runs.tensorboard_log import TensorBoardCallback
from .saving import write_metrics
from .settings import TrainingSettings
from .solve import solve_task
from .task import TrainingTask


def run_training_job(
    data: Dataset,
    settings: TrainingSettings,
    *,
    device: torch.device,
    distributed: DistributedContext = SINGLE_PROCESS,
    sample_weight: np.ndarray | None = None,
    output_directory: Path | None = None,
    add_suffix: bool = False,
    resume: bool = False,
    show_progress: bool = False,
    input_flags: dict[str, Any] | None = None,
    backbone: nn.Module | None = None,
) -> Result:
    """Train a model on `data`. In distributed training, only the main process writes files or shows progress.

    Args:
        output_directory: the run directory to write, or None to write nothing.
        add_suffix: whether to append -2, -3, ... to `output_directory` if it exists already.
        resume: whether to continue the run in `output_directory`, if any. A finished run is loaded, not retrained.
        input_flags: the command-line flags that specify the data, to store in `run.json`.
        backbone: the network that computed the features, to save with the model.
    """
    with ExitStack() as cleanup:
        run_directory = None
        # Release 0.1.0 wrote format version 1. Resuming such a run needs 0.1.0's data handling, in `runs_v1`.
        is_v1_run = bool(resume and output_directory and has_format_version_1(output_directory))
        if is_v1_run:
            data = runs_v1.convert_dataset(data)
        if resume and output_directory and is_run_started(output_directory):
            if distributed.is_main_process:
                fingerprints = (
                    runs_v1.iter_fingerprints(data, sample_weight)
                    if is_v1_run
                    else [compute_data_fingerprint(data, sample_weight)]
                )
                run_directory = RunDirectory.reopen_and_lock(output_directory, settings, fingerprints)
                cleanup.callback(run_directory.close)
                settings = (
                    runs_v1.apply_default_settings(run_directory.settings, data)
                    if is_v1_run
                    else run_directory.settings
                )
            if is_run_finished(output_directory):
                return load(output_directory)
            settings = distributed.broadcast_object(settings)

        task_class = runs_v1.Version1Task if is_v1_run else TrainingTask
        task = task_class(data, settings, sample_weight=sample_weight, device=device, distributed=distributed)
        check_not_constant(data, task.row_indices)
        if output_directory and not run_directory and distributed.is_main_process:
            fingerprint = compute_data_fingerprint(data, sample_weight)
            run_directory = RunDirectory.create_and_lock(
                output_directory, settings, fingerprint, add_suffix=add_suffix, input_flags=input_flags
            )
            cleanup.callback(run_directory.close)

        callbacks: list[Callback] = []
        checkpoint = None
        if run_directory:
            checkpoint_callback = CheckpointCallback(run_directory.path)
            checkpoint = checkpoint_callback.roll_back()  # also deletes the events logged after the checkpoint
            if is_v1_run:
                checkpoint = runs_v1.upgrade_checkpoint(checkpoint, task.class_count)
            callbacks += [
                SaveModelCallback(run_directory.path, backbone),
                TensorBoardCallback(run_directory.path, task),
                checkpoint_callback,
            ]
        if show_progress and distributed.is_main_process:
            callbacks.append(cleanup.enter_context(closing(ProgressBarCallback())))

        result = solve_task(task, CallbackList(callbacks), distributed.broadcast_object(checkpoint))
        if run_directory:
            result.folder = run_directory.path
            write_metrics(run_directory.path, result.metrics)  # marks the run as finished
        return result


def get_failure_message(result: Result) -> str | None:
    """Return the error message for a run that diverged or did not converge, or None if the run succeeded."""
    status = result.metrics["status"]
    step_count = result.metrics["steps"]
    if status == "not converged":
        return f"L-BFGS did not converge in {step_count} iterations: increase max_iter or tol, or decrease C"
    if status != "diverged":
        return None
    if "lr" in result.metrics:  # only SGD has a learning rate
        message = (
            f"training diverged in epoch {step_count} with lr={result.metrics['lr']:g}: decrease the learning rate"
        )
    else:
        message = f"training diverged in iteration {step_count}: scale the features"
    if result.folder and result.head.weight.any():
        message += (
            f"; {result.folder} holds the weights from before the divergence, "
            f"with a training log loss of {result.metrics['train_log_loss']:.4g}"
        )
    elif result.folder:
        message += (
            "; no earlier weights had a lower loss than a uniform prediction, "
            f"so the weights in {result.folder} are all zero"
        )
    return message
