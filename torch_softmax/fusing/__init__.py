"""`fuse` and `lazy_linear`, which return lazy logits, on which the usual losses run as the fused loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime import checks
from .context import FusionState
from .deferral import GRAPH_BREAK_REASON, defer_or_compute
from .embedding_head import patch_embedding_head
from .head_patching import patch_head, register_head_call_check
from .head_search import find_head, is_lookup_table
from .linear_call import LinearCall


def fuse[Model: nn.Module](model: Model, head: nn.Module | str | None = None) -> Model:
    """Modify `model` in place, so that an unchanged training loop does not materialise its logits, and return it.

    While gradients are enabled, the head returns lazy logits. `F.cross_entropy` on them runs the fused loss, and so
    does `log_softmax` followed by `nll_loss` or `gather`. `logsumexp`, `argmax`, `max` and `topk` do not need the full
    logits either, and operations such as reshaping, scaling and masking return new lazy logits. Any other operation
    materialises the logits, with a warning the first time. There is also a warning if the head's output reaches no
    softmax loss.

    Args:
        head: the layer that computes the logits, or its name: a linear layer, a 1x1 convolution, or an `nn.Embedding`
            by whose weight the model's `forward` multiplies. By default it is found from the model's structure.

    >>> model = fuse(torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1000)))
    >>> torch.nn.functional.cross_entropy(model(torch.rand(4, 8)), torch.arange(4)).backward()
    """
    head_module = find_head(model, head)
    fusion = FusionState.from_model(model, head_module, is_head_explicit=head is not None)
    if is_lookup_table(head_module):
        patch_embedding_head(model, head_module, fusion)
    else:
        patch_head(head_module, fusion)
    register_head_call_check(model)
    return model


def lazy_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(x, weight, bias)` as lazy logits, like those of a fused model, with or without gradients.

    Args:
        x: (..., D) features.
        weight: (K, D). It may be any tensor, such as the output of a second tower.
        bias: (K).

    >>> queries, items = torch.zeros(4, 8, requires_grad=True), torch.rand(10, 8)
    >>> F.cross_entropy(lazy_linear(queries, items) / 0.05, torch.arange(4)).detach()  # ln 10
    tensor(2.3026)
    """
    checks.check_tensors(x, weight=weight, bias=bias)
    if not torch.compiler.is_compiling():
        return _run_lazy_linear(x, weight, bias)
    if torch.compiler.is_exporting() or not torch.is_grad_enabled():
        return F.linear(x, weight, bias)
    return _run_lazy_linear_outside_graph(x, weight, bias)


def _run_lazy_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    fusion = FusionState("lazy_linear", module_count=0)  # no module could hold a state between calls
    fusion.head_check.confirm_head()
    return defer_or_compute(None, fusion, LinearCall(x, weight, bias))


_run_lazy_linear_outside_graph = torch.compiler.disable(_run_lazy_linear, reason=GRAPH_BREAK_REASON)
