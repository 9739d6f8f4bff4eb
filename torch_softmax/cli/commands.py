"""The implementations of the `train`, `evaluate` and `predict` commands."""

__lazy_modules__ = ["torch_softmax.data.images.backbone"]  # importing torchvision takes a second

import argparse
import dataclasses
import io
import json
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from ..data import files
from ..data.dataset import Dataset, ReadOptions
from ..data.images.backbone import build_backbone_model
from ..data.reading import read_dataset, read_datasets
from ..data.recipe import Recipe
from ..data.tables.cells import format_count
from ..runtime.global_settings import use_default_settings
from ..training import job
from ..training.distributed import init_distributed
from ..training.metrics import summarize_scores
from ..training.model import load
from ..training.runs import run_directory
from ..training.settings import TrainingSettings, resolve_device
from . import predictions
from .printing import print_column_summary, print_metrics_table, print_run_summary

# The flags that specify the input. A run saves them, so that they can be omitted with `--resume`.
COLUMN_KIND_FLAGS = ("ignore", "number", "category", "date")
PATH_FLAGS = ("data", "val", "test", "weights")
INPUT_FLAGS = (*PATH_FLAGS, "label", *COLUMN_KIND_FLAGS, "groups", "day_first", "image_size", "backbone")


@use_default_settings
def run_train(args: argparse.Namespace) -> None:
    device = resolve_device(args.device)
    settings = TrainingSettings(
        **{field.name: getattr(args, field.name) for field in dataclasses.fields(TrainingSettings)}
    )
    if args.weights and not args.backbone:
        raise ValueError("--weights requires --backbone, which names the model to load the weights into")
    input_flags = _collect_input_flags(args)
    output_directory = args.out or _get_default_run_directory(args.data)
    if args.resume:
        if not args.out:
            output_directory = run_directory.find_run_to_resume(output_directory, input_flags["data"])
        for flag, value in run_directory.read_input_flags(output_directory).items():
            if flag in INPUT_FLAGS and input_flags[flag] is None:
                setattr(args, flag, value)
    has_saved_settings = args.resume and run_directory.is_run_started(output_directory)
    if args.data.lower() == "mnist" and not has_saved_settings:
        default_solver = "lbfgs" if args.backbone else "sgd"  # used only if no other flag implies a solver
        settings = dataclasses.replace(settings, solver=settings.resolve_solver(default_solver))

    with init_distributed(device) as context:
        if args.out and not args.resume and context.is_main_process:
            run_directory.check_directory_is_empty(output_directory)  # fail before reading the data, which may be slow
        is_version_1 = args.resume and run_directory.has_format_version_1(output_directory)
        data = _read_training_data(args, device, is_version_1=is_version_1)
        if context.is_main_process:
            print_column_summary(data.recipe)
        result = job.run_training_job(
            data,
            settings,
            device=device,
            distributed=context,
            output_directory=output_directory,
            add_suffix=not (args.out or args.resume),  # makes the default directory's name unique
            resume=args.resume,
            show_progress=True,
            input_flags=input_flags,
            backbone=_build_backbone(args),
        )
    if not context.is_main_process:
        return
    if message := job.get_failure_message(result):  # training diverged or did not converge
        raise FloatingPointError(message)
    assert result.folder is not None
    print_run_summary(result, vars(args) | dataclasses.asdict(run_directory.read_settings(result.folder)))


def _collect_input_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Return the values of `INPUT_FLAGS`, with existing paths made absolute, for use from any working directory."""
    input_flags = {flag: getattr(args, flag) for flag in INPUT_FLAGS}
    for flag in PATH_FLAGS:
        if input_flags[flag] and Path(input_flags[flag]).exists():
            input_flags[flag] = str(Path(input_flags[flag]).resolve())
    return input_flags


def _get_default_run_directory(data_name: str) -> Path:
    stem, _, _ = Path(data_name).resolve().name.partition(".")
    return Path("runs", stem.lower() or "run")


def _read_training_data(args: argparse.Namespace, device: torch.device, *, is_version_1: bool) -> Dataset:
    """Read DATA, and `--val` and `--test` if set. `is_version_1` is True when resuming a format version 1 run."""
    options = ReadOptions(
        Recipe(label=args.label, backbone=args.backbone),
        kinds=_parse_column_kinds(args),
        all_columns_numeric=is_version_1,
        day_first=args.day_first,
        group_column=args.groups,
        image_size=args.image_size,
        weights_file=args.weights,
        device=str(device),
    )
    data = read_dataset(args.data, options)
    recipe = dataclasses.replace(data.recipe, label=data.recipe.label or args.label)
    evaluation_options = dataclasses.replace(options.with_recipe(recipe), feature_count=data.feature_count)
    if args.val:
        data = data.replace(val=read_dataset(args.val, evaluation_options))
    if args.test:
        data = data.replace(test=read_dataset(args.test, evaluation_options))
    return data


def _parse_column_kinds(args: argparse.Namespace) -> dict[str, str]:
    """Return the kind of each column that one of `COLUMN_KIND_FLAGS` names."""
    kinds: dict[str, str] = {}
    for kind in COLUMN_KIND_FLAGS:
        for column_name in getattr(args, kind) or []:
            if kinds.setdefault(column_name, kind) != kind:
                raise ValueError(f"column {column_name!r} is given to both --{kinds[column_name]} and --{kind}")
    return kinds


def _build_backbone(args: argparse.Namespace) -> torch.nn.Module | None:
    if not args.backbone:
        return None
    return build_backbone_model(args.backbone, args.weights)


@use_default_settings
def run_evaluate(args: argparse.Namespace) -> None:
    result = load(args.run, resolve_device(args.device))
    data = read_dataset(args.data, result.make_read_options(requires_labels=True, label=args.label))
    _, scores = result.compute_row_scores(data)
    metrics = summarize_scores(scores, result.classes)
    if args.json:
        print(json.dumps(metrics, indent=2))
    else:
        print_metrics_table({"": metrics})


@use_default_settings
def run_predict(args: argparse.Namespace) -> None:
    if args.out and args.out.exists():
        raise FileExistsError(f"{args.out} already exists; pass a new file name to --out")
    result = load(args.run, resolve_device(args.device))
    top_k = min(args.top, len(result.classes))
    columns = predictions.OutputColumns(top_k, has_all_probabilities=args.all_classes, id_column=args.id)
    datasets = read_datasets(args.inputs, result.make_read_options(requires_labels=False, id_column=args.id))
    for data in datasets:
        if data.blank_row_mask is not None:
            warnings.warn(
                f"{data.source}: assigned no class to {format_count(data.blank_row_mask.sum(), 'empty row')}",
                stacklevel=1,
            )
    lines_per_dataset = [predictions.format_lines(result, data, columns) for data in datasets]
    if args.out is None:
        predictions.write_csv(sys.stdout, result, columns, lines_per_dataset)
        return
    with files.atomic_write(args.out) as file:
        text_file = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")
        predictions.write_csv(text_file, result, columns, lines_per_dataset)
        text_file.detach()  # flush, but leave `file` open for `atomic_write` to commit


COMMANDS = {"train": run_train, "evaluate": run_evaluate, "predict": run_predict}
