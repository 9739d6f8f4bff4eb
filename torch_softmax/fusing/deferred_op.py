"""The record of the torch calls that produced lazy logits. The calls run (are replayed) when values are needed."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..runtime import private_api
from .context import HeadCall
from .expression import LogitsExpression, disable_autocast


@dataclass(eq=False, slots=True)
class DeferredOp:
    """A call `function(*args, **kwargs)` that returned lazy logits instead of running."""

    expression: LogitsExpression  # the closed form of the call's result
    head_calls: tuple[HeadCall, ...]  # more than one for a sum or a stack of lazy logits
    function: Callable[..., Tensor]
    args: tuple[Any, ...]  # lazy logits are replaced by their `DeferredOp`
    kwargs: dict[str, Any]
    is_grad_enabled: bool  # at the time of the call
    # Possible views share this number. A tensor has a lower one than every copy that is computed from it.
    storage_index: int = field(default_factory=itertools.count().__next__)
    value: Tensor | None = None  # the real logits, once they are computed

    def compute_value(self) -> Tensor:
        """Return the real logits. This is iterative, since a chain of calls may exceed Python's recursion limit."""
        pending = [self]
        while self.value is None:
            missing_input = pending[-1]._find_missing_input()
            if missing_input is None:
                pending.pop()._replay_call()
            else:
                pending.append(missing_input)
        return self.value

    def _find_missing_input(self) -> "DeferredOp | None":
        return next((arg for arg in self.args if isinstance(arg, DeferredOp) and arg.value is None), None)

    def _replay_call(self) -> None:
        args, kwargs = private_api.map_instances(DeferredOp, DeferredOp.compute_value, (self.args, self.kwargs))
        grad_mode = torch.enable_grad if self.is_grad_enabled else torch.no_grad
        with torch.inference_mode(mode=False), grad_mode(), disable_autocast(self.expression.x):
            # The cast restores the dtype of a result that autocast would have upcast at the time of the call.
            self.value = self.function(*args, **kwargs).to(self.expression.dtype)
        self.args, self.kwargs = (), {}  # frees the intermediate logits that the caller no longer holds
