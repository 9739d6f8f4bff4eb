"""The backbone configuration of a model in format version 1, whose recipe has no `backbone_config`."""

import json
import warnings
from pathlib import Path
from typing import Any

MODELS_WITH_TRANSFORM_INPUT = ("googlenet", "inception_v3")


def infer_backbone_config(name: str, weights_file: str | None) -> dict[str, Any] | None:
    """Return the configuration with which the backbone `name` was trained, or None if it needs none.

    Version 1 set `transform_input` only for the published weights. The run.json beside `weights_file` records whether
    training used the published weights or a file from `--weights`.
    """
    if name not in MODELS_WITH_TRANSFORM_INPUT or not weights_file:
        return None
    run_file = Path(weights_file).with_name("run.json")
    try:
        has_custom_weights = json.loads(run_file.read_bytes())["inputs"]["weights"]
    except (OSError, ValueError, KeyError, TypeError):
        warnings.warn(
            f"{run_file}: is missing or corrupt; assuming that {name} was trained with its published weights",
            stacklevel=2,
        )
        has_custom_weights = False
    return {"transform_input": not has_custom_weights}
