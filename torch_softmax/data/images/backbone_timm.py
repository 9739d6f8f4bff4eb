"""Backbones from timm's model registry, which users name as timm/NAME."""

import re
from typing import Any

from ..dataset import DataError, summarize_error
from .backbone_base import Backbone, load_state_dict, make_download_error, read_state_dict

NAME_PREFIX = "timm/"
# An architecture with an optional pretrained tag. timm would interpret a name with ":" or "/" as a repository or path.
MODEL_NAME_PATTERN = re.compile(r"\w+(\.[\w.-]+)?", re.ASCII)
PREPROCESSING_KEYS = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")
# timm sets these options only when it loads the published weights. Weights from a file need an identical model.
PRETRAINED_MODEL_KWARGS: dict[str, dict[str, Any]] = {"fbnetc_100": {"bn_eps": 1e-3}}


def load_backbone(name: str, weights_file: str | None, config: dict[str, Any] | None) -> Backbone:
    """Load a timm model. `config` pins the pretrained tag and preprocessing, since timm's defaults may change."""
    try:
        import timm.data
    except ImportError as error:
        raise DataError(f"{name} needs timm: pip install 'torch-softmax[timm]'") from error

    model_name = str(config.get("model")) if config else name.removeprefix(NAME_PREFIX)
    pretrained_config = _get_pretrained_config(model_name)
    if not (weights_file or pretrained_config.has_weights):
        raise DataError(f"{name} has no published weights; pass a file with --weights")
    architecture, _, _ = model_name.partition(".")
    model_kwargs = PRETRAINED_MODEL_KWARGS.get(architecture, {})
    try:
        model = timm.create_model(model_name, pretrained=not weights_file, num_classes=0, **model_kwargs)
    except Exception as error:  # the Hub's client propagates the exceptions of whichever HTTP library it uses
        if weights_file:
            raise
        raise make_download_error(name, error) from error
    if weights_file:
        load_state_dict(
            model,
            read_state_dict(weights_file),
            head_names=_get_head_names(pretrained_config.classifier),
            error_prefix=f"{weights_file}: does not match {name}",
        )
    config = config or _make_backbone_config(model_name, model)
    try:
        transform = timm.data.create_transform(**{key: config[key] for key in PREPROCESSING_KEYS})
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"the saved preprocessing of {name} is corrupt ({summarize_error(error)})") from error
    return Backbone(model.eval(), transform, config)


def _get_pretrained_config(model_name: str) -> Any:
    """Return timm's `PretrainedCfg` for `model_name`. Raise `DataError` unless it is a registered RGB model."""
    import timm

    if not (MODEL_NAME_PATTERN.fullmatch(model_name) and timm.is_model(model_name)):
        raise DataError(f"{model_name!r} is not one of timm's models, such as resnet18.a1_in1k")
    try:
        pretrained_config = timm.get_pretrained_cfg(model_name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        architecture, _, tag = model_name.partition(".")
        examples = ", ".join(timm.list_pretrained(f"{architecture}.*")[:5]) or "none"
        raise DataError(
            f"timm has no pretrained tag {tag!r} for {architecture}; available weights (up to 5): {examples}"
        ) from error
    channel_count, _, _ = pretrained_config.input_size
    if channel_count != 3:
        raise DataError(
            f"{NAME_PREFIX}{model_name} takes images of {channel_count} channels, but a backbone must take RGB"
        )
    return pretrained_config


def _get_head_names(classifier: str | tuple[str, ...] | None) -> list[str]:
    """Return the names of the top-level modules that contain the `classifier` layers.

    The layers' own names are not enough, because some models drop a normalisation layer along with their classifier.
    """
    layer_names = [classifier] if isinstance(classifier, str) else classifier or []
    return [layer_name.partition(".")[0] for layer_name in layer_names]


def _make_backbone_config(model_name: str, model: Any) -> dict[str, Any]:
    """Return the model's name with its pretrained tag, if any, and its preprocessing parameters."""
    import timm.data

    tag = model.pretrained_cfg.get("tag")
    should_append_tag = tag and "." not in model_name
    config = {"model": f"{model_name}.{tag}" if should_append_tag else model_name}
    preprocessing = timm.data.resolve_model_data_config(model)
    return config | {key: preprocessing[key] for key in PREPROCESSING_KEYS}
