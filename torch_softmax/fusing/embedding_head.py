"""Makes a model return lazy logits where its `forward` multiplies by the weight of an `nn.Embedding`.

The embedding itself is never called for that product, so the modules that contain it run under a function mode.
Pickled models refer to `run_forward_with_embedding_heads`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..runtime import private_api
from .context import FusionState, set_fusion_state
from .deferral import compute_head_logits
from .head_search import find_embedding_owners
from .linear_call import MATMUL_FUNCTIONS, LinearCall, parse_einsum, parse_linear, parse_matmul
from .wrapping import wrap_forward

_PRODUCT_FUNCTIONS = (*MATMUL_FUNCTIONS, F.linear, torch.einsum)


def patch_embedding_head(model: nn.Module, head: nn.Embedding, fusion: FusionState) -> None:
    """Make the modules of `model` that contain `head` defer their products with `head.weight`."""
    owners = find_embedding_owners(model, head)
    if not owners:
        raise ValueError(
            "an nn.Embedding can be the head only inside a module whose forward multiplies by its weight; "
            "elsewhere, call lazy_linear(x, embedding.weight)"
        )
    set_fusion_state(head, fusion)
    for owner, relative_name in owners:
        names = vars(owner).get("_embedding_head_names", ())
        vars(owner)["_embedding_head_names"] = names if relative_name in names else (*names, relative_name)
        wrap_forward(owner, run_forward_with_embedding_heads)


def run_forward_with_embedding_heads(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run the original `forward` of `module`, under `_EmbeddingHeadMode` if gradients are enabled."""
    if not torch.is_grad_enabled() or torch.compiler.is_exporting():
        return forward(*args, **kwargs)
    submodules = [_find_submodule(module, name) for name in getattr(module, "_embedding_head_names", ())]
    heads = [submodule for submodule in submodules if hasattr(submodule, "_fusion")]  # a head may have been replaced
    checkpoint = None if torch.compiler.is_compiling() else private_api.get_active_checkpoint()
    with _EmbeddingHeadMode(heads, checkpoint):
        return forward(*args, **kwargs)


def _find_submodule(module: Any, name: str) -> Any:
    for component in name.split("."):
        module = getattr(module, component, None)
    return module


class _EmbeddingHeadMode(TorchFunctionMode):
    """Defers, where possible, each product of a tensor with rows of the weight of one of `heads`."""

    def __init__(self, heads: list[Any], checkpoint: object | None) -> None:
        super().__init__()
        self.heads = heads
        self.checkpoint = checkpoint  # the activation checkpoint in which this mode was entered

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _PRODUCT_FUNCTIONS:
            for head in self.heads:
                call = _parse_product(head.weight, function, args, kwargs)
                if call is not None and self._can_defer_or_warn(head):
                    return compute_head_logits(head, call)
        return function(*args, **kwargs)

    def _can_defer_or_warn(self, head: Any) -> bool:
        """Return False in a checkpoint that began inside this mode, since its recomputation runs without the mode."""
        if torch.compiler.is_compiling() or private_api.get_active_checkpoint() in (None, self.checkpoint):
            return True
        head._fusion.was_head_called = True
        head._fusion.warner.warn_materialized(
            "it multiplies by the embedding's weight inside an activation checkpoint. The fused loss needs no "
            "checkpointing."
        )
        return False


def _parse_product(table: Tensor, function: Any, args: Any, kwargs: dict[str, Any]) -> LinearCall | None:
    """Return `function(*args, **kwargs)` as a call whose weight consists of rows of `table`, or else None."""
    call = None
    if function is torch.einsum and len(args) == 2 and isinstance(args[1], list | tuple):
        args = (args[0], *args[1])
    if function is F.linear:
        call = parse_linear(*args, **kwargs)
    elif not kwargs and len(args) == (3 if function is torch.einsum else 2):
        is_weight_left = _is_matrix_view(args[-2], table)
        if is_weight_left == _is_matrix_view(args[-1], table):
            return None
        if function is torch.einsum:
            call = parse_einsum(*args, is_weight_left=is_weight_left)
        elif function not in (torch.mm, Tensor.mm) or args[0].ndim == args[1].ndim:
            call = parse_matmul(*args, is_weight_left=is_weight_left)
    if call is None or not _is_matrix_view(call.weight, table) or call.x.ndim < -call.class_dim:
        return None
    has_table_rows = call.weight.stride(1) == table.stride(1)  # false for `probabilities @ table`, a soft lookup
    is_valid = call.x.shape[call.class_dim] == call.weight.shape[1] and call.weight.shape[0] > 0
    return call if has_table_rows and is_valid else None


def _is_matrix_view(value: Any, table: Tensor) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and (value is table or private_api.is_view_of(value, table))
