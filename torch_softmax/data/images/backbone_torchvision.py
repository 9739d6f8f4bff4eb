"""Backbones from torchvision's classification models.

torchvision builds some models differently when it loads their published weights. A model whose weights come from a
file must be built in the same way, or it would compute different features.
"""

import re
from typing import Any

import torchvision
from torch import nn

from ..dataset import DataError
from .backbone_base import Backbone, load_state_dict, make_download_error, read_state_dict

# The auxiliary classifiers of each model that has any. The same models rescale their input if `transform_input` is
# True, which torchvision sets when it loads their published weights.
AUXILIARY_HEADS = {"googlenet": ["aux1", "aux2"], "inception_v3": ["AuxLogits"]}


def load_backbone(name: str, weights_file: str | None, config: dict[str, Any] | None) -> Backbone:
    """Load a torchvision model. `config` holds `transform_input` for the models in `AUXILIARY_HEADS`."""
    if name not in torchvision.models.list_models(torchvision.models):
        raise DataError(
            f"{name!r} is not one of torchvision's classification models, such as resnet18 or vit_b_16; "
            "for a timm model, pass timm/NAME"
        )
    state_dict = read_state_dict(weights_file) if weights_file else {}
    published_weights = _select_published_weights(name, state_dict)
    if name in AUXILIARY_HEADS:
        config = config or {"transform_input": True}
    try:
        if weights_file:
            model = torchvision.models.get_model(name, weights=None, **_get_model_kwargs(name, published_weights))
        else:
            model = torchvision.models.get_model(name, weights=published_weights)
    except OSError as error:
        raise make_download_error(name, error) from error
    if name in AUXILIARY_HEADS:
        model.transform_input = bool(config and config.get("transform_input"))
        model.aux_logits = False
    head_names = _remove_heads(name, model)
    if weights_file:
        if name.startswith("densenet"):  # the keys in DenseNet's published files have "norm.1" instead of "norm1"
            state_dict = {
                re.sub(r"\.(norm|conv)\.([12])\.", r".\1\2.", key): value for key, value in state_dict.items()
            }
        load_state_dict(model, state_dict, head_names=head_names, error_prefix=f"{weights_file}: does not match {name}")
    return Backbone(model.eval(), published_weights.transforms(), config)


def _select_published_weights(name: str, state_dict: dict[str, Any]) -> Any:
    """Return the member of the model's `WeightsEnum` that defines the preprocessing, usually the default.

    A ViT's weights are specific to one image size, so for a ViT it is the first member whose size fits `state_dict`.
    """
    weights_enum = torchvision.models.get_model_weights(name)
    if name.startswith("vit_") and "encoder.pos_embedding" in state_dict:
        patch_size = int(name.rpartition("_")[-1])
        for weights in weights_enum.DEFAULT, *weights_enum:
            image_size, _ = weights.meta["min_size"]
            token_count = (image_size // patch_size) ** 2 + 1  # the patches and the class token
            if state_dict["encoder.pos_embedding"].shape[:2] == (1, token_count):
                return weights
    return weights_enum.DEFAULT


def _get_model_kwargs(name: str, published_weights: Any) -> dict[str, Any]:
    """Return the keyword arguments that torchvision passes to the model when it loads `published_weights`."""
    if name in AUXILIARY_HEADS:
        return {"init_weights": False}
    if name.startswith("vit_"):
        image_size, _ = published_weights.meta["min_size"]
        return {"image_size": image_size}
    return {}


def _remove_heads(name: str, model: nn.Module) -> list[str]:
    """Remove the last linear layer and the auxiliary heads, which only training uses, and return their names."""
    auxiliary_head_names = AUXILIARY_HEADS.get(name, [])
    for head_name in auxiliary_head_names:
        setattr(model, head_name, None)
    linear_names = [module_name for module_name, module in model.named_modules() if isinstance(module, nn.Linear)]
    if not linear_names:
        raise DataError(f"{name} does not end in a linear layer, so it has no features to extract")
    model.set_submodule(linear_names[-1], nn.Identity())
    return [linear_names[-1], *auxiliary_head_names]
