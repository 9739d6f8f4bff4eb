"""Feature extraction by a torchvision or timm model without its last layer, with a cache on disk."""

import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ...migrations import backbones_v1
from ...runtime.global_settings import use_float32_default_dtype
from ..dataset import DataError, Dataset, ImageSet, ReadOptions
from ..recipe import Recipe
from . import backbone_timm, backbone_torchvision
from .backbone_base import Backbone
from .feature_cache import get_cache_directory, load_or_compute_array

BATCH_SIZE = 32


def build_backbone_model(name: str, weights_file: str | None) -> nn.Module:
    """Return the model `name`, with the weights in `weights_file`, or with its published weights if that is None."""
    return load_backbone(name, weights_file, config=None).model


def load_backbone(name: str, weights_file: str | None, config: dict[str, Any] | None) -> Backbone:
    """Load the backbone `name` from timm or torchvision.

    Args:
        weights_file: a local file of weights, or None to download the published weights.
        config: the `backbone_config` of a saved recipe, or None for a new recipe.
    """
    if not isinstance(config, dict | None):
        raise DataError(f"the saved backbone_config of {name} is corrupt: expected a dict, got {type(config).__name__}")
    library = backbone_timm if name.startswith(backbone_timm.NAME_PREFIX) else backbone_torchvision
    return library.load_backbone(name, weights_file, config)


@use_float32_default_dtype
def extract_features(source: str, images: ImageSet, options: ReadOptions) -> Dataset:
    """Return a dataset of the (N, D) float32 features that the recipe's backbone computes for `images`.

    If `options.requires_labels` is set, the features are cached on disk, and are returned memory-mapped.
    """
    name = options.recipe.backbone
    assert name
    config = options.recipe.backbone_config
    if options.is_recipe_fitted and config is None:  # format version 1 saved no config, and most models need none
        config = backbones_v1.infer_backbone_config(name, options.weights_file)
    backbone = load_backbone(name, options.weights_file, config)

    def compute_batches() -> Iterator[np.ndarray]:
        return _compute_feature_batches(name, backbone, images, options.device)

    if options.requires_labels:
        path = get_cache_directory() / "features" / f"{_compute_cache_key(name, backbone, images)}.npy"
        x = load_or_compute_array(path, images.image_count, compute_batches)
    else:
        x = np.concatenate(list(compute_batches()))
    return Dataset(source, x, y=None, recipe=Recipe(backbone=name, backbone_config=backbone.config))


def _compute_feature_batches(name: str, backbone: Backbone, images: ImageSet, device: str) -> Iterator[np.ndarray]:
    def preprocess_image(index: int) -> Tensor:
        return backbone.transform(images.open_image(index).convert("RGB"))

    model = backbone.model.to(device)
    for parameter in model.parameters():
        if parameter.ndim == 4:  # `Module.to` would also try to convert 5-D parameters, and fail
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, torch.inference_mode():
        for start in tqdm(range(0, images.image_count, BATCH_SIZE), name, unit="batch", leave=False, disable=None):
            stop = min(start + BATCH_SIZE, images.image_count)
            batch = torch.stack(list(pool.map(preprocess_image, range(start, stop))))
            features = model(batch.to(device, memory_format=torch.channels_last))
            if not isinstance(features, Tensor) or features.ndim != 2:
                raise DataError(f"{name} does not return a 2-D tensor with one row of features for each image")
            yield features.cpu().numpy()


def _compute_cache_key(name: str, backbone: Backbone, images: ImageSet) -> str:
    """Return a hash of everything that determines the features: model, preprocessing, images and weights."""
    digest = hashlib.sha256(
        f"{name} {backbone.transform} {json.dumps(backbone.config)}".encode() + images.compute_fingerprint()
    )
    for tensor in backbone.model.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:32]
