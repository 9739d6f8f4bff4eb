"""The layout of `theta`, the flat vector that the solvers optimise: the weight in row-major order, then the bias.

In cross-validation, `theta` holds the weights of all models, followed by the biases of all models.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class HeadParameters(NamedTuple):
    """The parameters of a linear head with K classes and D features, or a gradient with the same shapes."""

    weight: Tensor  # (K, D)
    bias: Tensor  # (K)


def unpack_theta(theta: Tensor, class_count: int) -> HeadParameters:
    """Return the weight and bias as views of `theta`, which may also be a gradient or a direction with its layout.

    If `theta` holds several models, `class_count` is the total over all of them.
    """
    return HeadParameters(theta[:-class_count].view(class_count, -1), theta[-class_count:])


def split_models(theta: Tensor, class_count: int, model_count: int) -> list[Tensor]:
    """Return a separate vector for each model in `theta`. `class_count` counts the classes of one model."""
    if model_count == 1:
        return [theta]
    weight, bias = unpack_theta(theta, class_count * model_count)
    return list(torch.cat([weight.view(model_count, -1), bias.view(model_count, -1)], dim=1))


def join_models(thetas: list[Tensor], class_count: int) -> Tensor:
    """Return one vector for all models. This is the inverse of `split_models`."""
    models = [unpack_theta(theta, class_count) for theta in thetas]
    return torch.cat([model.weight.flatten() for model in models] + [model.bias for model in models])
