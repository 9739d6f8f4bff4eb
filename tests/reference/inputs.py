"""Random inputs for `linear_cross_entropy`."""

from typing import NamedTuple

import torch


class LossArguments(NamedTuple):
    """The positional arguments of `linear_cross_entropy`."""

    x: torch.Tensor
    weight: torch.Tensor
    target: torch.Tensor
    bias: torch.Tensor | None = None


def make_inputs(row_count=8, feature_count=20, class_count=15, dtype=torch.float32):
    """Return random labels, with a random x, weight and bias that require gradients."""
    x = torch.randn(row_count, feature_count)
    weight = torch.randn(class_count, feature_count) / max(feature_count, 1) ** 0.5
    bias = torch.randn(class_count)
    return LossArguments(
        x=x.to(dtype).requires_grad_(),
        weight=weight.to(dtype).requires_grad_(),
        target=torch.randint(class_count, (row_count,)),
        bias=bias.to(dtype).requires_grad_(),
    )
