"""Periodic saving of a run's checkpoint, and rolling the run directory back to it."""

import json
import time
from collections.abc import Callable
from pathlib import Path

import safetensors

from ...data.dataset import DataError
from ..callbacks import Callback, TrainingCheckpoint
from ..saving import read_tensors, write_tensors

CHECKPOINT_FILENAME = "checkpoint.safetensors"
EVENT_FILE_PATTERN = "events.out.tfevents.*"
MIN_INTERVAL_SECONDS = 0.25
INTERVAL_TO_SAVE_TIME_RATIO = 30  # limits the time spent on checkpoints to about 3% of the training time


class CheckpointCallback(Callback):
    """Saves checkpoints in `directory`, at least `MIN_INTERVAL_SECONDS` apart, and less often if saving is slow."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / CHECKPOINT_FILENAME
        self._next_save_time = 0.0

    def on_checkpoint_available(self, create_checkpoint: Callable[[], TrainingCheckpoint]) -> None:
        if self.is_save_due():
            self.save_checkpoint(create_checkpoint())

    def is_save_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def save_checkpoint(self, checkpoint: TrainingCheckpoint) -> None:
        """Write `checkpoint`, with the size of each event file so that `roll_back` can discard later events."""
        start_time = time.monotonic()
        progress = {"trials": checkpoint.trials, "steps": checkpoint.step_count, "seconds": checkpoint.elapsed_seconds}
        event_file_sizes = {name: path.stat().st_size for name, path in self._find_event_files().items()}
        metadata = {"notes": json.dumps(progress), "events": json.dumps(event_file_sizes)}
        write_tensors(self._path, checkpoint.tensors, metadata)
        end_time = time.monotonic()
        interval_seconds = max(MIN_INTERVAL_SECONDS, INTERVAL_TO_SAVE_TIME_RATIO * (end_time - start_time))
        self._next_save_time = end_time + interval_seconds

    def roll_back(self) -> TrainingCheckpoint | None:
        """Return the last checkpoint. Discard the TensorBoard events logged since then, and any partially written file.

        If there is no checkpoint, discard all events and return None.
        """
        checkpoint = None
        event_file_sizes: dict[str, int] = {}
        if self._path.exists():
            checkpoint, event_file_sizes = self._read_checkpoint()
        for name, path in self._find_event_files().items():
            if saved_size := event_file_sizes.get(name):
                with path.open("r+b") as file:
                    file.truncate(min(saved_size, path.stat().st_size))
            else:
                path.unlink()
        for partial_file in self._directory.glob(".*.partial"):  # temporary files of interrupted atomic writes
            partial_file.unlink()
        return checkpoint

    def _read_checkpoint(self) -> tuple[TrainingCheckpoint, dict[str, int]]:
        """Return the checkpoint, and the size in bytes that each event file had when the checkpoint was saved."""
        try:
            tensors, metadata = read_tensors(self._path)
            progress = json.loads(metadata["notes"])
            event_file_sizes = json.loads(metadata["events"])
            checkpoint = TrainingCheckpoint(
                trials=progress["trials"],
                step_count=progress["steps"],
                elapsed_seconds=progress["seconds"],
                tensors=tensors,
            )
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise DataError(f"{self._path}: corrupt ({error}); delete it to restart the run") from error
        return checkpoint, event_file_sizes

    def _find_event_files(self) -> dict[str, Path]:
        """Return the event files, keyed by their path relative to the run directory."""
        paths = self._directory.rglob(EVENT_FILE_PATTERN)
        return {path.relative_to(self._directory).as_posix(): path for path in paths}
