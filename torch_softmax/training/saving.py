"""Reading and writing the files of a trained model, with integrity checks."""

import json
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ..data import files
from ..data.classes import Label
from ..data.dataset import DataError
from ..data.recipe import Recipe

FORMAT_VERSION = 2  # the highest format version of `model.safetensors` and `run.json` that can be read
MODEL_FILENAME = "model.safetensors"
METRICS_FILENAME = "metrics.json"
BACKBONE_FILENAME = "backbone.safetensors"
FAILURE_STATUSES = ("diverged", "not converged")


class SavedModel(NamedTuple):
    """The contents of `model.safetensors` and `metrics.json`."""

    weight: Tensor
    bias: Tensor
    classes: list[Label]
    recipe: Recipe
    metrics: dict[str, Any]


def write_model(directory: Path, model: SavedModel) -> None:
    metadata = {
        "format_version": str(model.recipe.get_format_version()),
        "classes": json.dumps(model.classes),
        "recipe": json.dumps(model.recipe.to_json()),
        "status": model.metrics.get("status", ""),
    }
    write_tensors(directory / MODEL_FILENAME, {"weight": model.weight, "bias": model.bias}, metadata)


def write_metrics(directory: Path, metrics: dict[str, Any]) -> None:
    """Write `metrics.json`. Write it after the other files, because its presence marks the run as finished."""
    finite_metrics = json.loads(json.dumps(metrics), parse_constant=lambda _: None)  # JSON has no NaN or infinity
    write_json(directory / METRICS_FILENAME, finite_metrics)


def export_model(directory: Path, model: SavedModel, source_directory: Path | None) -> None:
    """Write `model` to `directory`, with its metrics if it has any, and any backbone in `source_directory`.

    An existing model is overwritten only if `directory` is `source_directory`.
    `source_directory` is the directory that `model` was trained in or loaded from, if any.
    """
    is_source_directory = source_directory is not None and directory.resolve() == source_directory.resolve()
    if (directory / MODEL_FILENAME).exists() and not is_source_directory:
        raise FileExistsError(f"{directory} already holds a model; choose another directory")
    directory.mkdir(parents=True, exist_ok=True)
    if source_directory is not None and model.recipe.backbone and not is_source_directory:
        files.write_bytes_atomically(directory / BACKBONE_FILENAME, (source_directory / BACKBONE_FILENAME).read_bytes())
    write_model(directory, model)
    if model.metrics:
        write_metrics(directory, model.metrics)


def find_model_file(path: Path) -> Path:
    """Return the model file in the run directory `path`, or `path` itself if it is a file."""
    if path.is_dir():
        if not (path / MODEL_FILENAME).is_file():
            raise DataError(f"{path}: has no {MODEL_FILENAME}; if its training was stopped, finish it with --resume")
        return path / MODEL_FILENAME
    if not path.is_file():
        raise DataError(f"{path}: no such run directory")
    return path


def read_model(path: Path) -> SavedModel:
    """Read the model file `path`, and the `metrics.json` in the same directory if there is one."""
    try:
        tensors, metadata = read_tensors(path)
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise DataError(
                f"{path}: has format version {metadata['format_version']}, but the highest supported version is "
                f"{FORMAT_VERSION}; upgrade torch-softmax to read it"
            )
        weight = tensors["weight"]
        bias = tensors["bias"]
        classes = json.loads(metadata["classes"])
        recipe = Recipe.from_json(json.loads(metadata["recipe"]))
        if weight.ndim != 2 or bias.shape != (len(weight),) or len(classes) != len(weight):
            raise ValueError(
                f"size mismatch: weight has shape {tuple(weight.shape)}, bias has shape {tuple(bias.shape)}, "
                f"and classes has length {len(classes)}"
            )
    except DataError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path}: corrupt, or not written by torch-softmax ({error})") from error
    if metadata.get("status") in FAILURE_STATUSES:
        warnings.warn(f"{path} comes from a run that ended with status {metadata['status']!r}", stacklevel=4)
    metrics_path = path.with_name(METRICS_FILENAME)
    metrics = read_json(metrics_path, required_keys=("status", "steps")) if metrics_path.exists() else {}
    return SavedModel(weight, bias, classes, recipe, metrics)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file atomically, with a checksum of `tensors` added to `metadata`."""
    cpu_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    metadata = metadata | {"crc32": _compute_checksum(cpu_tensors)}
    storage_addresses: set[int] = set()
    for name, tensor in cpu_tensors.items():  # safetensors rejects tensors that share memory
        if tensor.untyped_storage().data_ptr() in storage_addresses:
            cpu_tensors[name] = tensor.clone()
        storage_addresses.add(tensor.untyped_storage().data_ptr())
    files.write_bytes_atomically(path, safetensors.torch.save(cpu_tensors, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a safetensors file's tensors and metadata, and raise `ValueError` if its checksum does not match.

    Files written by release 0.1.0 have no checksum, and are not verified.
    """
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}
    if "crc32" in metadata and metadata["crc32"] != (checksum := _compute_checksum(tensors)):
        raise ValueError(
            f"checksum mismatch: the metadata has CRC-32 {metadata['crc32']!r}, but the tensors give {checksum!r}"
        )
    return tensors, metadata


def _compute_checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def write_json(path: Path, record: dict[str, Any]) -> None:
    files.write_bytes_atomically(path, json.dumps(record, indent=2).encode() + b"\n")


def read_json(path: Path, required_keys: tuple[str, ...]) -> dict[str, Any]:
    """Return the JSON object in `path`. Raise `DataError` if it is malformed or lacks any of `required_keys`."""
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise DataError(f"{path}: corrupt ({error})") from error
    missing_keys = [key for key in required_keys if not isinstance(record, dict) or key not in record]
    if missing_keys:
        raise DataError(f"{path}: corrupt (missing key {missing_keys[0]!r})")
    return record
