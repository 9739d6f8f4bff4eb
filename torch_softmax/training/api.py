"""The public `fit` function, which reads Python inputs and runs a training job."""

import dataclasses
import inspect
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.arrays.convert import to_numpy
from ..data.dataset import DataError, Dataset, ReadOptions
from ..data.reading import from_python, to_column_name
from ..data.recipe import IGNORED_BY_USER, Recipe, describe_ignored_columns
from ..data.tables.cells import format_list, to_text
from ..runtime.global_settings import use_default_settings
from .job import get_failure_message, run_training_job
from .model import Result
from .row_weights import check_sample_weight
from .runs.run_directory import has_format_version_1
from .settings import TrainingSettings, resolve_device


@use_default_settings
def fit(
    x: Any,
    y: Any = None,
    *,
    solver: str | None = None,
    C: float | Sequence[float] | None = None,
    lr: float | Sequence[float] | None = None,
    class_weight: str | Mapping[Any, float] | None = None,
    sample_weight: Any = None,
    groups: Any = None,
    val: Any = None,
    test: Any = None,
    kinds: Mapping[str, str] | None = None,
    day_first: bool | None = None,
    device: str | torch.device = "auto",
    out: str | Path | None = None,
    resume: bool = False,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Fit softmax regression to the features `x` and the labels `y`.

    Args:
        x: an array, a tensor, a sparse matrix, a data frame, or any path that `torch-softmax train` accepts.
        y: the labels or, if `x` is a table, the name of its label column.
        solver: "lbfgs" or "sgd". The default is "sgd" if a setting of SGD, such as `lr`, is given, or else "lbfgs".
        C: the inverse strength of the L2 penalty, as in scikit-learn. With a single value, no row is held out by
            default. With several values, the one with the lowest validation loss is selected. With `C=None`, the
            value is selected in the same way from a default grid, or is 1 if there are no validation rows. By default,
            L-BFGS scales features only if `C=None`.
        lr: SGD's learning rate. With several values, the one with the lowest validation loss is selected.
        class_weight: "balanced", or a mapping from label to weight.
        sample_weight: one weight per row.
        groups: a group ID for each row, or the name of the column that holds the IDs. No group is split between
            training and validation.
        val: (x, y), or a table that includes its labels, to validate on instead of holding out training rows.
        test: data in the same form as `val`, to report metrics on. The test data does not affect training.
        kinds: a mapping from column name to "number", "category", "date" or "ignore", overriding the inferred type.
        day_first: whether the day comes first in dates such as 01/02/2024, if all dates in the column are ambiguous.
        device: the device to train on. "auto" selects the device of `x` if `x` is a CUDA tensor, and otherwise CUDA if
            it is available, or else the CPU.
        out: the run directory to write, which TensorBoard, `load` and `resume=True` read. None writes no files.
        resume: whether to continue the run in `out` from its checkpoint.
        progress: whether to show a progress bar.
        settings: tol and max_iter for L-BFGS; epochs, batch_size, momentum, weight_decay and schedule for SGD;
            standardize, val_fraction, folds and seed for both. See `docs/training.md`.

    Returns:
        A `Result` whose head is on the device of `x`, or on the CPU if `x` is not a tensor. If L-BFGS does not
        converge, the result is returned with a `RuntimeWarning`.

    Raises:
        FloatingPointError: if training diverges.

    >>> fit([[0.0], [1.0], [4.0], [5.0]], ["low", "low", "high", "high"], C=1.0).predict([[4.5]]).tolist()
    ['high']
    """
    _check_setting_names(settings)
    if resume and out is None:
        raise ValueError("resume=True requires out to be the run directory, but out is None")
    training_settings = TrainingSettings(
        solver=solver,
        C=to_optional_list(C),
        lr=to_optional_list(lr),
        class_weight=_normalize_class_weight(class_weight),
        **settings,
    )
    input_device = x.device if isinstance(x, torch.Tensor) else torch.device("cpu")
    if device == "auto" and input_device.type == "cuda":
        device = input_device
    output_directory = None if out is None else Path(out)

    # `to_column_name` returns None if its argument holds per-row values instead of a column's name.
    read_options = ReadOptions(
        Recipe(label=to_column_name(y)),
        kinds={to_text(name): kind for name, kind in (kinds or {}).items()},
        # A run of format version 1 (release 0.1.0) read every column as numbers, so resuming it must do the same.
        all_columns_numeric=bool(resume and output_directory and has_format_version_1(output_directory)),
        day_first=day_first,
        group_column=to_column_name(groups),
    )
    row_weights = None if sample_weight is None else to_numpy("data", "sample_weight", sample_weight).astype(float)
    data = _read_training_data(x, y, read_options, row_weights)
    if groups is not None and read_options.group_column is None:
        data = attach_groups(data, groups)
    # `data.recipe` is the preprocessing fitted to the training data, which `val` and `test` must reuse.
    evaluation_options = dataclasses.replace(read_options.with_recipe(data.recipe), feature_count=data.feature_count)
    if val is not None:
        data = data.replace(val=_read_evaluation_data("validation data", val, evaluation_options))
    if test is not None:
        data = data.replace(test=_read_evaluation_data("test data", test, evaluation_options))

    result = run_training_job(
        data,
        training_settings,
        sample_weight=row_weights,
        device=resolve_device(device),
        output_directory=output_directory,
        resume=resume,
        show_progress=progress,
    )
    result.head.to(input_device)
    message = get_failure_message(result)
    if result.metrics["status"] == "diverged":
        raise FloatingPointError(message)
    if message:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return result


def _check_setting_names(settings: dict[str, Any]) -> None:
    field_names = [field.name for field in dataclasses.fields(TrainingSettings)]
    for name in settings:
        if name not in field_names:
            option_names = dict.fromkeys([*field_names, *inspect.unwrap(fit).__kwdefaults__])
            raise TypeError(f"fit has no option {name!r}; its options are {', '.join(option_names)}")


def _read_training_data(x: Any, y: Any, read_options: ReadOptions, row_weights: np.ndarray | None) -> Dataset:
    if hasattr(x, "columns") and hasattr(x, "__len__"):  # checked now, because `from_python` uses a frame's weights
        check_sample_weight(row_weights, len(x))
    data = from_python("data", x, y, read_options, row_weights)
    # Warn of the columns that were ignored automatically, but not of those that `kinds` marks as "ignore".
    if ignored_columns := describe_ignored_columns(data.recipe, excluded_reason=IGNORED_BY_USER):
        warnings.warn(
            f"{data.source}: ignored {format_list(ignored_columns)}; an entry in `kinds` can keep a column",
            stacklevel=4,
        )
    return data


def _read_evaluation_data(source: str, argument: Any, read_options: ReadOptions) -> Dataset:
    """Read the `val` or `test` argument of `fit`. `source` is the argument's name in error messages."""
    x, y, *_ = argument if isinstance(argument, tuple | list) else (argument, None)
    return from_python(source, x, y, read_options)


def attach_groups(data: Dataset, groups: Any) -> Dataset:
    """Return a copy of `data` with `groups`, which must have one value per row."""
    groups = to_numpy(data.source, "groups", groups)
    if groups.shape != (data.row_count,):
        raise DataError(
            f"groups must have one value for each of the {data.row_count} rows, but its shape is {groups.shape}"
        )
    return data.replace(groups=groups)


def _normalize_class_weight(class_weight: Any) -> str | dict[str, float] | None:
    """Return `class_weight` with its labels as strings, for `run.json`, or unchanged if it is a string or None."""
    if isinstance(class_weight, str | None):
        return class_weight
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            "class_weight must be 'balanced' or a mapping from label to weight, "
            f"but its type is {type(class_weight).__name__}"
        )
    labels = [label.item() if hasattr(label, "item") else label for label in class_weight]
    return {to_text(label): float(weight) for label, weight in zip(labels, class_weight.values())}


def to_optional_list(values: float | Sequence[float] | None) -> list[float] | None:
    """Return `values`, a scalar or a sequence, as a flat list. Return None if `values` is None."""
    return None if values is None else np.ravel(values).tolist()
