"""Helpers for the trainer's tests: synthetic data, a reader of TensorBoard event files, and a recording callback."""

import copy
import gc
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from torch_softmax.training.callbacks import Callback


class SummaryEntry(NamedTuple):
    step: int
    value: Any


def make_classification_data(row_count=600, feature_count=20, class_count=4):
    """Return Gaussian features, and labels that are the noisy argmax of the first `class_count` features."""
    x = torch.randn(row_count, feature_count)
    return x, (x[:, :class_count] + 0.5 * torch.randn(row_count, class_count)).argmax(1)


@contextmanager
def disable_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def read_summaries(run_directory):
    """Return every entry of the event files by tag, including those that TensorBoard would purge as outdated."""
    entries_by_tag = {}
    for path in sorted(Path(run_directory).glob("events.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                entries_by_tag.setdefault(value.tag, []).append(SummaryEntry(event.step, value))
    return entries_by_tag


def read_steps_by_tag(run_directory):
    return {tag: [entry.step for entry in entries] for tag, entries in read_summaries(run_directory).items()}


class RecordingCallback(Callback):
    """Records a line of text for each event, a copy of every checkpoint, and the latest theta."""

    def __init__(self):
        self.events = []
        self.checkpoints = []
        self.theta = None

    def on_stage_begin(self, stage):
        self.events.append(
            f"began {'final' if stage.is_final else 'trial'} {stage.title} after {stage.completed_step_count}"
        )

    def on_step_end(self, step):
        self.theta = step.theta.clone()
        self.events.append(f"last step {step.number}" if step.is_last else f"step {step.number}")

    def on_checkpoint_available(self, make_checkpoint):
        self.events.append("checkpoint")
        self.checkpoints.append(copy.deepcopy(make_checkpoint()))

    def on_stage_end(self, trial, hyperparameters):
        self.events.append(f"ended {trial['status']}")

    def on_fit_end(self, result, hyperparameters, splits):
        self.events.append("finished with " + ", ".join(split.name for split in splits))
