"""Creating, locking, finding and reopening run directories."""

import dataclasses
import hashlib
import re
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from ...data.arrays.blocks import is_sparse, iter_blocks
from ...data.dataset import DataError, Dataset
from ...data.tables.cells import factorize_values
from ..saving import FORMAT_VERSION, METRICS_FILENAME, read_json, write_json
from ..settings import TrainingSettings
from .checkpoints import CHECKPOINT_FILENAME

RUN_FILENAME = "run.json"
LOCK_FILENAME = ".lock"


class RunDirectory:
    """A run directory that this process has locked, from `create_and_lock` or `reopen_and_lock` until `close`."""

    def __init__(self, path: Path, settings: TrainingSettings) -> None:
        self.path = path
        self.settings = settings
        self._lock = filelock.FileLock(path / LOCK_FILENAME, timeout=0)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise FileExistsError(f"{path} is locked by a run that is still in progress") from None

    @classmethod
    def create_and_lock(
        cls,
        path: Path,
        settings: TrainingSettings,
        data_fingerprint: str,
        *,
        add_suffix: bool = False,
        input_flags: dict[str, Any] | None = None,
    ) -> "RunDirectory":
        """Start a run in `path`. With `add_suffix`, use the first of `path`, `path-2`, ... that does not exist."""
        if add_suffix:
            path = _create_unique_directory(path)
        check_directory_is_empty(path)
        path.mkdir(parents=True, exist_ok=True)
        directory = cls(path, settings)
        record = {
            "format_version": FORMAT_VERSION,
            "data": data_fingerprint,
            "inputs": input_flags or {},
            "settings": dataclasses.asdict(settings),
        }
        write_json(path / RUN_FILENAME, record)
        return directory

    @classmethod
    def reopen_and_lock(
        cls, path: Path, settings: TrainingSettings, data_fingerprints: Iterable[str]
    ) -> "RunDirectory":
        """Reopen the run in `path` with its saved settings.

        Each field of `settings` must be None or equal to the saved value. `data_fingerprints` holds the candidate
        hashes of the current data (see `compute_data_fingerprint`), one of which must equal the saved hash.
        """
        record = _read_run_record(path)
        for name, value in dataclasses.asdict(settings).items():
            saved_value = getattr(record.settings, name)
            if value is not None and value != saved_value:
                description = "the default" if saved_value is None else saved_value
                raise ValueError(f"cannot resume {path} with {name}={value}: it was started with {description}")
        if record.data_fingerprint not in data_fingerprints:
            raise DataError(
                f"cannot resume {path}: it was started on other data (the fingerprint in {RUN_FILENAME} differs)"
            )
        return cls(path, record.settings)

    def close(self) -> None:
        """Release the lock. If the run has finished, also delete its checkpoint and its lock file."""
        self._lock.release()
        if is_run_finished(self.path):
            (self.path / CHECKPOINT_FILENAME).unlink(missing_ok=True)
            (self.path / LOCK_FILENAME).unlink(missing_ok=True)


def is_run_started(path: Path) -> bool:
    return (path / RUN_FILENAME).exists()


def is_run_finished(path: Path) -> bool:
    return (path / METRICS_FILENAME).exists()


def check_directory_is_empty(path: Path) -> None:
    """Raise `FileExistsError` if `path` is a file, or a directory that contains anything but hidden entries."""
    has_contents = path.is_dir() and any(not entry.name.startswith(".") for entry in path.iterdir())
    if has_contents or path.is_file():
        raise FileExistsError(f"{path} already exists and is not empty; choose another directory, or resume its run")


def read_input_flags(path: Path) -> dict[str, Any]:
    """Return the command-line flags that specified the data of the run in `path`.

    Return {} if there is no run, or if it stored no flags, as when `fit` started it.
    """
    return _read_run_record(path).input_flags if is_run_started(path) else {}


def read_settings(path: Path) -> TrainingSettings:
    return _read_run_record(path).settings


def has_format_version_1(path: Path) -> bool:
    """Return whether `path` holds a run with format version 1, which release 0.1.0 wrote."""
    return is_run_started(path) and _read_run_record(path).format_version == 1


class _RunRecord(NamedTuple):
    """The contents of `run.json`."""

    format_version: int
    data_fingerprint: str
    input_flags: dict[str, Any]
    settings: TrainingSettings


def _read_run_record(path: Path) -> _RunRecord:
    record = read_json(path / RUN_FILENAME, required_keys=("format_version", "data", "settings"))
    version = record["format_version"]
    if version not in range(1, FORMAT_VERSION + 1):
        raise DataError(
            f"{path / RUN_FILENAME}: has format version {version}, "
            f"but only versions 1 to {FORMAT_VERSION} can be resumed"
        )
    try:
        return _RunRecord(
            version, record["data"], dict(record.get("inputs", {})), TrainingSettings(**record["settings"])
        )
    except (TypeError, ValueError) as error:
        raise DataError(f"{path / RUN_FILENAME}: corrupt ({error})") from error


class _ResumeCandidate(NamedTuple):
    """A run that could be resumed. The fields are in order of priority, so `max` selects the best candidate."""

    has_same_data_source: bool
    is_unfinished: bool
    suffix: int  # n for the directory `name-n`, and 1 for `name`
    path: Path


def find_run_to_resume(path: Path, data_source: str) -> Path:
    """Return the run directory to resume among `path`, `path-2`, ...

    Prefer runs whose command-line DATA argument was `data_source`, then unfinished runs, then the highest suffix.
    """
    pattern = re.compile(re.escape(path.name) + r"(?:-(?P<suffix>\d+))?")
    candidates = []
    for record_path in path.parent.glob(f"*/{RUN_FILENAME}"):
        directory = record_path.parent
        if match := pattern.fullmatch(directory.name):
            candidate = _ResumeCandidate(
                has_same_data_source=_read_data_source(directory) == data_source,
                is_unfinished=not is_run_finished(directory),
                suffix=int(match["suffix"] or 1),
                path=directory,
            )
            candidates.append(candidate)
    if not candidates:
        raise FileNotFoundError(f"there is no run to resume in {path}")
    return max(candidates).path


def _read_data_source(path: Path) -> str | None:
    try:
        return read_input_flags(path).get("data")
    except DataError as error:  # one corrupt run directory must not prevent resuming another
        warnings.warn(str(error), stacklevel=2)
        return None


def compute_data_fingerprint(data: Dataset, sample_weight: np.ndarray | None) -> str:
    """Return a hash of the features, labels, sample weights and groups of the training and validation data."""
    x = data.x
    checksum = 0
    for array in (x.data, x.indices, x.indptr) if is_sparse(x) else (block for _, block in iter_blocks(x)):
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    digest = hashlib.sha256(f"{x.shape} {checksum}".encode())
    for column in data.y, sample_weight, data.groups:
        if column is not None:
            values, codes = factorize_values(column)  # the distinct values, and each row's index into them
            digest.update(repr(values).encode() + codes.tobytes())
    if data.val is not None:
        digest.update(compute_data_fingerprint(data.val, sample_weight=None).encode())
    return digest.hexdigest()


def _create_unique_directory(path: Path) -> Path:
    """Create and return the first of `path`, `path-2`, ... that does not exist.

    `mkdir` tests and creates atomically, so two runs that start concurrently get different directories.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    candidate = path
    suffix = 1
    while True:
        try:
            candidate.mkdir()
        except FileExistsError:
            suffix += 1
            candidate = path.with_name(f"{path.name}-{suffix}")
        else:
            return candidate
