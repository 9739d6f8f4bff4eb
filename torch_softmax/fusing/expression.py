"""The closed-form expression that lazy logits equal."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.records import LossOptions, get_accumulation_dtype

UNFUSED_BUFFER_COUNT = 3  # the number of logits-sized buffers in an unfused loss
# A masked logit that is this far below another logit of its row has a probability under 1e-26, which no dtype resolves.
NEGLIGIBLE_LOGIT_GAP = 60.0
_NULL_CONTEXT = contextlib.nullcontext()


class LogitsExpression(NamedTuple):
    """The logits scale·(Wx + b), or softcap·tanh(scale·(Wx + b)) if `softcap` is not None.

    The last fields describe up to three further steps, in this order: the logits at `exclude` are set to `fill_value`;
    `log_softmax` is taken over `class_dim`; and that is either exponentiated or multiplied by `soft_targets`.
    """

    x: Tensor  # in the logits' shape, except that `class_dim` holds the features
    weight: Tensor
    bias: Tensor | None  # in the dtype of x, or in its accumulation dtype after adding a tensor of another dtype
    dtype: torch.dtype  # the logits' dtype, which differs from that of x after a cast
    device: torch.device  # the logits' device, which likewise may differ from that of x
    class_dim: int = -1  # always negative
    scale: float = 1.0
    softcap: float | None = None
    exclude: Tensor | None = None  # in the logits' shape, except that `class_dim` holds class indices, padded with −1
    fill_value: float = -math.inf
    is_log_softmax: bool = False
    is_exponentiated: bool = False  # if so, the expression is a `softmax`
    soft_targets: Tensor | None = None  # in the logits' shape; it needs no gradient

    @property
    def shape(self) -> list[int]:
        shape = list(self.x.shape)
        shape[self.class_dim] = self.weight.shape[0]
        return shape

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.x, self.weight) if self.bias is None else (self.x, self.weight, self.bias)

    @property
    def has_upcast_bias(self) -> bool:
        return self.bias is not None and self.bias.dtype != self.x.dtype

    @property
    def is_affine(self) -> bool:
        """Whether the expression is just scale·(Wx + b)."""
        return self.softcap is None and self.exclude is None and not self.is_log_softmax

    def is_class_dim(self, dim: Any) -> bool:
        return type(dim) is int and dim in (self.class_dim, self.class_dim + self.x.ndim)

    def move_class_dim_last(self, tensor: Tensor) -> Tensor:
        return tensor if self.class_dim == -1 else tensor.movedim(self.class_dim, -1)

    def get_row_exclusions(self) -> Tensor | None:
        """Return `exclude` as the fused loss takes it, with the class indices in the last dimension."""
        return None if self.exclude is None else self.move_class_dim_last(self.exclude)

    def transform_rows(self, transform: Callable[[Tensor], Tensor], *, class_dim: int) -> "LogitsExpression":
        """Apply `transform`, which only selects or rearranges rows, to each tensor that has the logits' rows."""
        exclude = None if self.exclude is None else transform(self.exclude)
        return self._replace(x=transform(self.x), exclude=exclude, class_dim=class_dim)

    def add_scales_to_options(self, options: LossOptions) -> LossOptions:
        if self.scale == 1 and self.softcap is None:
            return options
        return options._replace(logit_scale=self.scale * (self.softcap or 1.0), softcap=self.softcap)

    def set_loss_autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a fused call, which accepts a bias in another dtype than x only under autocast."""
        return torch.autocast(self.x.device.type, self.x.dtype) if self.has_upcast_bias else disable_autocast(self.x)

    def is_fill_negligible(self, logits: Tensor) -> bool:
        """Return whether `fill_value` acts like −inf in a softmax with any one of `logits`."""
        return bool((logits - self.fill_value > NEGLIGIBLE_LOGIT_GAP).all())

    def apply_scale_and_softcap(self, unscaled_logits: Tensor) -> Tensor:
        """Return the logits that correspond to `unscaled_logits`, which may be any entries of Wx + b."""
        logits = unscaled_logits if self.scale == 1 else unscaled_logits * self.scale
        return logits if self.softcap is None else logits.tanh() * self.softcap

    def compute_selected_logits(self, class_indices: Tensor) -> Tensor:
        """Return the logits of (..., M) `class_indices`, before any `log_softmax`, in the accumulation dtype."""
        dtype = get_accumulation_dtype(self.x.dtype)
        x = self.move_class_dim_last(self.x).to(dtype)
        unscaled_logits = (x.unsqueeze(-2) * F.embedding(class_indices, self.weight).to(dtype)).sum(-1)
        if self.bias is not None:
            unscaled_logits = unscaled_logits + self.bias[class_indices]
        logits = self.apply_scale_and_softcap(unscaled_logits)
        if (exclude := self.get_row_exclusions()) is None:
            return logits
        sorted_exclude = exclude.sort().values.contiguous()
        positions = torch.searchsorted(sorted_exclude, class_indices.contiguous()).clamp(max=exclude.shape[-1] - 1)
        return logits.masked_fill(sorted_exclude.gather(-1, positions) == class_indices, self.fill_value)

    def compute_logits(self) -> Tensor:
        """Return the expression's full value."""
        with disable_autocast(self.x):
            x = self.move_class_dim_last(self.x)
            if self.bias is not None and self.has_upcast_bias:
                logits = F.linear(x, self.weight) + self.bias
            else:
                logits = F.linear(x, self.weight, self.bias)
            logits = self.apply_scale_and_softcap(logits).to(self.dtype)
            if (exclude := self.get_row_exclusions()) is not None:
                is_excluded = mark_classes(exclude, class_count=self.weight.shape[0])
                logits = torch.where(is_excluded, logits.new_tensor(self.fill_value), logits)
            logits = logits.log_softmax(-1) if self.is_log_softmax else logits
            value = (logits.exp() if self.is_exponentiated else logits).to(self.device).movedim(-1, self.class_dim)
            return value if self.soft_targets is None else value * self.soft_targets

    def detach(self) -> "LogitsExpression":
        bias = None if self.bias is None else self.bias.detach()
        return self._replace(x=self.x.detach(), weight=self.weight.detach(), bias=bias)

    def select_classes(self, class_slice: slice) -> "LogitsExpression":
        bias = None if self.bias is None else self.bias[class_slice]
        return self._replace(weight=self.weight[class_slice], bias=bias)

    def make_meta_tensor(self) -> Tensor:
        """Return a tensor with the logits' shape and dtype, and no data."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def make_unit_tensor(self) -> Tensor:
        """Return a tensor like `make_empty_tensor`'s, but with one element, for functions that reject an empty one."""
        return torch.zeros([1] * self.x.ndim, dtype=self.dtype, device=self.device)

    def make_empty_tensor(self) -> Tensor:
        """Return a tensor with no elements, and with the logits' dtype, device and number of dimensions."""
        return torch.empty([0] * self.x.ndim, dtype=self.dtype, device=self.device)


def mark_classes(class_indices: Tensor, *, class_count: int) -> Tensor:
    """Return a (..., `class_count`) mask that is true at the (..., M) `class_indices` that are within that range."""
    is_in_range = (class_indices >= 0) & (class_indices < class_count)
    mask = class_indices.new_zeros((*class_indices.shape[:-1], class_count + 1), dtype=torch.bool)
    return mask.scatter_(-1, class_indices.where(is_in_range, class_count), value=True)[..., :-1]


def is_autocast_enabled(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled("cpu" if tensor.is_cpu else tensor.device.type)


def disable_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context without autocast on the device of `tensor`. The head's call has already fixed the dtypes."""
    return torch.autocast(tensor.device.type, enabled=False) if is_autocast_enabled(tensor) else _NULL_CONTEXT


def is_plain_tensor(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
