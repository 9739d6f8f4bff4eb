"""The console output of `train` and `evaluate`: the selected settings, a command to reproduce them, and the metrics."""

import shlex
from typing import Any, NamedTuple

from ..data.recipe import Recipe, describe_columns
from ..data.tables.cells import format_count
from ..training.callbacks import TrialRecord
from ..training.model import Result


class MetricColumn(NamedTuple):
    metric_name: str
    title: str
    format_spec: str


METRIC_COLUMNS = [
    MetricColumn("accuracy", "accuracy", ".2%"),
    MetricColumn("top5_accuracy", "top-5", ".2%"),
    MetricColumn("balanced_accuracy", "balanced", ".2%"),
    MetricColumn("log_loss", "log loss", ".4f"),
    MetricColumn("calibration_error", "calibration error", ".4f"),
]
MAX_PRINTED_CLASSES = 10
# The command that reproduces a run either omits these arguments or formats them separately.
OMITTED_OR_SPECIAL_FLAGS = ("command", "data", "test", "out", "resume", "device", "solver", "standardize")
VALIDATION_FLAGS = ("val", "val_fraction", "folds", "groups")


def print_column_summary(recipe: Recipe) -> None:
    """Print how the columns of a table are interpreted."""
    for line in describe_columns(recipe):
        print(line, flush=True)


def print_run_summary(result: Result, flags: dict[str, Any]) -> None:
    """Print the report of a finished run. `flags` holds the run's arguments, keyed by their argparse `dest`."""
    metrics = result.metrics
    hyperparameter = "lr" if "lr" in metrics else "C"
    step_unit = "epochs" if "lr" in metrics else "iterations"
    has_sweep = len(metrics.get("sweep", [])) > 1
    if metrics.get("outliers"):
        outliers = format_count(metrics["outliers"], "outlier row")
        print(f"Excluded from scaling and model selection: {outliers} (first: {metrics['first_outlier']}).")
    if has_sweep:
        _print_sweep_summary(metrics, hyperparameter, should_list_trials=flags[hyperparameter] is not None)
    print(
        f"{metrics['solver']} with {hyperparameter}={metrics[hyperparameter]:g} {metrics['status']} "
        f"after {metrics['steps']} {step_unit}, "
        f"in {metrics['train_seconds']:.1f} s on {metrics['device']} ({metrics['backend']})"
    )
    splits = [split for split in ("train", "val", "test") if f"{split}_rows" in metrics]
    print_metrics_table({split: _get_split_metrics(split, metrics) for split in splits})
    if has_sweep:
        print(
            f"The validation rows were also used to select {hyperparameter}, so their metrics are slightly optimistic."
        )
        print(f"The same model without the search: {_format_reproduction_command(metrics, hyperparameter, flags)}")
    print(f"Saved in {result.folder}. To see it: tensorboard --logdir {result.folder}")


def _print_sweep_summary(metrics: dict[str, Any], hyperparameter: str, *, should_list_trials: bool) -> None:
    trials = metrics["sweep"]
    [best_trial] = [trial for trial in trials if trial[hyperparameter] == metrics[hyperparameter]]
    loss_name = "weighted log loss" if metrics.get("weighted") else "log loss"
    fold_count = metrics.get("folds", 1)
    validation = f"in {fold_count}-fold cross-validation" if fold_count > 1 else "on the val rows"
    grid = f"{len(trials)} values from {trials[0][hyperparameter]:g} to {trials[-1][hyperparameter]:g}"
    print(
        f"Of {grid}, {hyperparameter}={best_trial[hyperparameter]:g} has the lowest {loss_name} {validation}: "
        f"{best_trial['val_log_loss']:.4f}"
    )
    if should_list_trials:
        for trial in trials:
            print(_format_trial(trial, hyperparameter, is_best=trial is best_trial))


def _format_trial(trial: TrialRecord, hyperparameter: str, *, is_best: bool) -> str:
    line = f"  {hyperparameter}={trial[hyperparameter]:<8g} "
    if trial["status"] == "diverged" or trial["val_log_loss"] is None:
        line += "diverged"
    else:
        line += f"log loss {trial['val_log_loss']:.4f}, accuracy {trial['val_accuracy']:.2%}"
    if is_best:
        line += "  <- chosen"
    elif trial["status"] == "not converged":
        line += "  (not converged)"
    return line


def _format_reproduction_command(metrics: dict[str, Any], hyperparameter: str, flags: dict[str, Any]) -> str:
    """Return the shell command that trains the same model with `hyperparameter` fixed at its selected value."""
    flags = flags | {hyperparameter: [metrics[hyperparameter]]}
    if metrics.get("refitted"):  # the final model was trained on all rows, so the command uses no validation rows
        # The command omits --groups, so add the group column to --ignore, or it would become a feature.
        flags["ignore"] = [*(flags["ignore"] or []), *([flags["groups"]] if flags["groups"] else [])]
        flags |= dict.fromkeys(VALIDATION_FLAGS)
        flags["val_fraction"] = 0 if hyperparameter == "lr" else None
    argv = ["torch-softmax", "train", flags["data"]]
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if name in OMITTED_OR_SPECIAL_FLAGS or value is None or value == []:
            continue
        if isinstance(value, bool):
            argv.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            argv += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    argv.append({"auto": "--auto-scale", True: "--standardize", False: "--no-standardize"}[metrics["standardize"]])
    return shlex.join(argv)


def _get_split_metrics(split: str, metrics: dict[str, Any]) -> dict[str, Any]:
    prefix = f"{split}_"
    return {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}


def print_metrics_table(metrics_by_split: dict[str, dict[str, Any]]) -> None:
    """Print one line for each split, and then the last split's accuracy on up to `MAX_PRINTED_CLASSES` classes."""
    titles = [f"{column.title:>9}" for column in METRIC_COLUMNS]
    print(f"{'':6}{'rows':>9}", "  ".join(titles), sep="  ")
    for split, metrics in metrics_by_split.items():
        cells = [format(metrics[column.metric_name], column.format_spec) for column in METRIC_COLUMNS]
        aligned_cells = [cell.rjust(len(title)) for cell, title in zip(cells, titles)]
        print(f"{split:6}{metrics['rows']:>9}", "  ".join(aligned_cells), sep="  ")
    last_split = list(metrics_by_split)[-1]
    _print_class_accuracies(last_split, metrics_by_split[last_split]["per_class_accuracy"])


def _print_class_accuracies(split: str, accuracies: dict[str, float]) -> None:
    heading = f"{split} accuracy by class".lstrip()
    labels = list(accuracies)
    if len(labels) > MAX_PRINTED_CLASSES:
        heading += ", worst first"
        labels.sort(key=lambda label: accuracies[label])
    cells = []
    for label in labels[:MAX_PRINTED_CLASSES]:
        printable_label = label if label.isprintable() else ascii(label)
        cells.append(f"{printable_label} {accuracies[label]:.1%}")
    print(f"{heading}: {', '.join(cells)}")
