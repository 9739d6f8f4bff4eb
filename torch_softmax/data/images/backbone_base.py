"""The `Backbone` record and the loading of weights, which the torchvision and timm backbones share."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL.Image import Image
from torch import Tensor, nn

from ..arrays import reader
from ..dataset import DataError, summarize_error


class Backbone(NamedTuple):
    """A feature extractor and its preprocessing."""

    model: nn.Module  # without its last layer, in evaluation mode
    transform: Callable[[Image], Tensor]  # converts an RGB image to the model's input
    config: dict[str, Any] | None  # saved as `Recipe.backbone_config`


def read_state_dict(weights_file: str) -> dict[str, Any]:
    """Return the tensors in `weights_file`, which holds either a state dict or a dict with a "state_dict" key."""
    contents = reader.load_arrays(Path(weights_file))
    state_dict = contents.get("state_dict", contents)
    return {str(key): value for key, value in state_dict.items()}


def load_state_dict(
    model: nn.Module, state_dict: dict[str, Any], *, head_names: Sequence[str], error_prefix: str
) -> None:
    """Load `state_dict` into `model`, whose heads have been removed.

    Args:
        head_names: the submodules whose keys are skipped if `model` no longer has them.
        error_prefix: the start of the `DataError`'s message if any other key or shape does not match.
    """
    model_keys = model.state_dict().keys()
    head_prefixes = tuple(f"{head_name}." for head_name in head_names)
    filtered_state_dict: Any = OrderedDict()
    for key, value in state_dict.items():
        if key in model_keys or not key.startswith(head_prefixes):
            filtered_state_dict[key] = value
    # MNASNet requires the version in the state dict's metadata, which a safetensors file does not store.
    filtered_state_dict._metadata = {"": {"version": model._version}}
    try:
        model.load_state_dict(filtered_state_dict)
    except RuntimeError as error:
        raise DataError(f"{error_prefix}: {summarize_error(error)}") from error


def make_download_error(name: str, error: Exception) -> DataError:
    return DataError(
        f"the weights of {name} could not be downloaded ({summarize_error(error)}); pass a file with --weights"
    )
