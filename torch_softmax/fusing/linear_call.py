"""Recognises the torch calls that are a linear layer: `F.linear`, matmuls, `einsum` and 1x1 convolutions."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MATMUL_FUNCTIONS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
CONVOLUTION_FUNCTIONS = (F.conv1d, F.conv2d, F.conv3d)
_CONVOLUTION_PARAMETERS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_EINSUM_PATTERN = re.compile(r"([\w.]+),([\w.]+)->([\w.]+)")


class LinearCall(NamedTuple):
    """A call that returns Wx + b, with the classes in the dimension in which `x` has the features."""

    x: Tensor
    weight: Tensor  # (K, D)
    bias: Tensor | None = None
    class_dim: int = -1  # always negative
    function: Callable[..., Tensor] = F.linear  # maps x, W and any b to real logits, with the original call's strides

    def compute_logits(self) -> Tensor:
        return self.function(self.x, self.weight, self.bias)


def parse_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> LinearCall:
    """Return the call `F.linear(input, weight, bias)`."""
    return LinearCall(input, weight, bias)


def parse_matmul(left: Tensor, right: Tensor, *, is_weight_left: bool) -> LinearCall | None:
    """Return the call `left @ right`, in which the weight is a matrix, or None if the other operand is too small."""
    if not is_weight_left:
        return LinearCall(left, right.mT)
    return LinearCall(right, left, None, -2, _multiply_from_left) if right.ndim >= 2 else None


def _multiply_from_left(x: Tensor, weight: Tensor, _bias: None = None) -> Tensor:
    return weight @ x


def parse_einsum(equation: str, left: Tensor, right: Tensor, *, is_weight_left: bool) -> LinearCall | None:
    """Return the call `einsum(equation, left, right)`, or None unless it only replaces the features by the classes."""
    match = _EINSUM_PATTERN.fullmatch(equation.replace(" ", ""))
    if match is None:
        return None
    left_labels, right_labels, output_labels = match.groups()
    weight, x = (left, right) if is_weight_left else (right, left)
    weight_labels, x_labels = (left_labels, right_labels) if is_weight_left else (right_labels, left_labels)
    if len(weight_labels) != 2:
        return None
    is_transposed = weight_labels[0] in x_labels
    class_label, feature_label = weight_labels[1 if is_transposed else 0], weight_labels[0 if is_transposed else 1]
    trailing_labels = x_labels.partition(feature_label)[2]
    if x_labels.count(feature_label) != 1 or class_label in x_labels or "." in trailing_labels:
        return None
    if output_labels != x_labels.replace(feature_label, class_label):
        return None

    def run_einsum(x: Tensor, weight: Tensor, _bias: None = None) -> Tensor:
        weight = weight.mT if is_transposed else weight
        return torch.einsum(equation, *((weight, x) if is_weight_left else (x, weight)))

    return LinearCall(x, weight.mT if is_transposed else weight, None, -1 - len(trailing_labels), run_einsum)


def parse_convolution(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> LinearCall | None:
    """Return the call of one of `CONVOLUTION_FUNCTIONS`, or None unless it is a valid 1x1 convolution."""
    arguments = {"stride": 1, "padding": 0, "groups": 1, **dict(zip(_CONVOLUTION_PARAMETERS, args)), **kwargs}
    x, weight = arguments["input"], arguments["weight"]
    spatial_dim_count = CONVOLUTION_FUNCTIONS.index(function) + 1
    if weight.ndim != spatial_dim_count + 2 or x.ndim not in (weight.ndim - 1, weight.ndim):
        return None
    if not is_pointwise(weight.shape[2:], arguments["stride"], arguments["padding"], arguments["groups"]):
        return None
    # The memory format of the result depends on those of `x` and `weight`, which their copies do not keep.
    x_template, weight_template = (torch.empty_like(tensor.detach(), device="meta") for tensor in (x, weight))

    def run_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return function(_restore_layout(x, x_template), _restore_layout(weight, weight_template), bias)

    return LinearCall(x, weight.flatten(1), arguments.get("bias"), -1 - spatial_dim_count, run_convolution)


def is_pointwise(kernel_size: Any, stride: Any, padding: Any, groups: int) -> bool:
    """Return whether a convolution with these arguments applies one linear layer at every position."""
    has_no_padding = isinstance(padding, str) or _are_all_equal(padding, 0)  # "same" adds none to a kernel of size 1
    return _are_all_equal(kernel_size, 1) and _are_all_equal(stride, 1) and has_no_padding and groups == 1


def _are_all_equal(sizes: Any, expected_size: int) -> bool:
    return all(size == expected_size for size in (sizes if isinstance(sizes, tuple | list) else [sizes]))


def _restore_layout(tensor: Tensor, template: Tensor) -> Tensor:
    """Return the values of `tensor` with the shape and strides of `template`."""
    tensor = tensor.reshape(template.shape)
    if tensor.stride() == template.stride():
        return tensor
    return tensor.new_empty_strided(template.shape, template.stride()).copy_(tensor)
