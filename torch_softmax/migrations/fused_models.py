"""The classes and functions that only the pickled fused models of earlier releases use, through `pickles.py`."""

import sys
from typing import Any

from torch import Tensor, nn

from ..fusing.context import FusionState
from ..fusing.head_patching import rebind_head
from ..module import SoftmaxLinear


class FusedHead(SoftmaxLinear):
    """The class to which earlier releases changed a fused `nn.Linear`. It loads as a patched `SoftmaxLinear`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__class__ = SoftmaxLinear  # type: ignore[assignment]
        if not hasattr(self, "logit_scale"):  # version 0.1.0 had a default on the class
            self.logit_scale = 1.0
        if "_fusion" not in state:  # version 0.1.0 saved no `FusionState`, and fused only deep models
            vars(self)["_fusion"] = FusionState("The model", module_count=sys.maxsize)
        if "forward" not in state:
            rebind_head(self)


def compute_causal_lm_loss(*args: Any, **kwargs: Any) -> Tensor:
    """Return transformers' default loss, which is fused on lazy logits. It is version 0.1.0's `loss_function`."""
    from transformers.loss.loss_utils import ForCausalLMLoss  # other fused models must load without transformers

    return ForCausalLMLoss(*args, **kwargs)


def unbind_forward(replica: nn.Module) -> nn.Module:
    """Return an `nn.DataParallel` replica of a model of version 0.1.0, without the original model's bound `forward`."""
    vars(replica).pop("forward", None)
    return replica
