"""Autograd functions for lazy logits and their `topk` values, for which autograd has recorded no matmul.

Each function receives the tensor to return in `box`, a list. If that tensor were a direct argument, autograd would
treat it as an input, and return a view of it.
"""

from typing import Any

import torch
from torch import Tensor

from ..runtime import private_api
from .expression import LogitsExpression


def _check_version(logits: Tensor, *, expected_version: int) -> None:
    if private_api.get_tensor_version(logits) != expected_version:
        raise RuntimeError(
            "the logits of a fused model were modified in place and passed to a custom autograd function; "
            "pass logits.clone() instead"
        )


class RecomputeLogits(torch.autograd.Function):
    """The `grad_fn` of an expression's logits, or of the entries at `indices`. `backward` computes the full logits.

    The fused loss bypasses this node, and sends its gradients directly to x, W and b.
    """

    @staticmethod
    def forward(
        ctx: Any, box: list[Any], expression: LogitsExpression, indices: Tensor | None, *tensors: Tensor
    ) -> Tensor:
        """Return the tensor in `box`, and put the new autograd node in `box`. `tensors` is `expression.tensors`."""
        ctx.set_materialize_grads(value=False)
        ctx.expression = expression
        ctx.indices = None if indices is None else indices.clone()  # the caller may modify `indices` in place
        ctx.materialized_logits = None
        ctx.materialized_version = 0  # not 0 if the deferred calls include one that works in place
        value = box.pop()
        box.append(ctx)
        return value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        expression: LogitsExpression = ctx.expression
        if grad_output is None:
            return (None,) * (3 + len(expression.tensors))
        if ctx.materialized_logits is not None:
            _check_version(ctx.materialized_logits, expected_version=ctx.materialized_version)
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # With views, each gradient is a partial derivative even if one tensor depends on another.
            x, weight, bias = expression.x, expression.weight, expression.bias
            expression = expression._replace(
                x=x.view_as(x), weight=weight.view_as(weight), bias=None if bias is None else bias.view_as(bias)
            )
            value = expression.compute_logits()
            if ctx.indices is not None:
                value = value.gather(expression.class_dim, ctx.indices)
        inputs = [tensor for tensor in expression.tensors if tensor.requires_grad]
        gradients = iter(torch.autograd.grad(value, inputs, grad_output, create_graph=create_graph))
        return None, None, None, *(next(gradients) if tensor.requires_grad else None for tensor in expression.tensors)


_apply_recompute_logits = private_api.make_direct_apply(RecomputeLogits)


def attach_grad_fn[Value: Tensor](
    value: Value, expression: LogitsExpression, *, indices: Tensor | None
) -> tuple[Value, Any]:
    """Return `value` and its new `RecomputeLogits` node, which is None if `value` needs no gradient."""
    tensors = expression.tensors
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return value, None
    box: list[Any] = [value]
    return _apply_recompute_logits(box, expression, indices, *tensors), box.pop()  # type: ignore[return-value]


class RouteGradToLazy(torch.autograd.Function):
    """Returns the real logits in `box`, and passes their gradient to the lazy logits `lazy`."""

    @staticmethod
    def forward(ctx: Any, lazy: Tensor, box: list[Tensor]) -> Tensor:
        return box.pop()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad_output, None


class RouteGradToValue(torch.autograd.Function):
    """Returns the lazy logits in `box`, and passes their gradient to `value`, which must not be modified again."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, box: list[Tensor]) -> Tensor:
        ctx.value = value
        ctx.value_version = private_api.get_tensor_version(value)
        return box.pop()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        _check_version(ctx.value, expected_version=ctx.value_version)
        return grad_output, None


class BypassedNode:
    """A proxy for the `grad_fn` of lazy logits, after a fused loss has bypassed that node.

    The proxy forwards attribute reads, but is not an autograd node. So `torch.autograd.grad` rejects it as an input,
    instead of returning a gradient that lacks the fused loss's contribution.
    """

    def __init__(self, node: Any) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Any:
        if name in ("register_hook", "register_prehook"):
            raise create_late_gradient_error(f"`grad_fn.{name}`")
        return getattr(self._node, name)


def create_late_gradient_error(function_name: str) -> RuntimeError:
    return RuntimeError(
        f"{function_name} cannot get the gradient of lazy logits after a fused loss, gather, reduction, max or topk "
        "has used them; call logits.retain_grad() before that operation. If the model computes the loss itself, call "
        "the model without labels and compute the loss from its logits."
    )
