"""The torch operations that need no real logits, by name.

A rule takes an expression, a torch function and that function's other arguments, among which lazy logits are replaced
by their expressions. It returns the expression of the result, or None if it cannot express the result.

A handler takes an expression and its head call, and then the other arguments of the torch function. It returns that
function's result, or None if the call needs the real logits.
"""

from collections.abc import Callable
from typing import Any

from ..expression import LogitsExpression
from .arithmetic import ARITHMETIC_RULES
from .losses import LOSS_HANDLERS
from .masking import MASKING_RULES
from .reductions import REDUCTION_HANDLERS
from .shapes import SHAPE_RULES
from .topk import TOPK_HANDLERS

RULES: dict[str, Callable[..., LogitsExpression | None]] = {**SHAPE_RULES, **ARITHMETIC_RULES, **MASKING_RULES}
HANDLERS: dict[str, Callable[..., Any]] = {**LOSS_HANDLERS, **REDUCTION_HANDLERS, **TOPK_HANDLERS}
IN_PLACE_NAMES = {"__setitem__", *(name for name in RULES if name.endswith("_") and not name.endswith("__"))}


def is_operation_supported(name: str, expression: LogitsExpression) -> bool:
    """Return whether the rule or handler for `name` accounts for the steps that follow a `log_softmax`."""
    if expression.soft_targets is not None:
        return name in ("sum", "mean")
    return not expression.is_exponentiated or name in SHAPE_RULES or name in TOPK_HANDLERS
