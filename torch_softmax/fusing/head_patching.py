"""Makes a layer return lazy logits, by setting `forward` on the instance. The layer keeps its class.

Pickled models refer to `WeakPartial`, `run_head_forward`, `rebind_head`, `_reduce_head`, `_rebuild_head` and
`check_head_was_called`. To rename one after a release, add its old name to `migrations/pickles.py`.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..module import SoftmaxLinear
from ..ops.dispatch import is_dtensor
from ..runtime import private_api
from ..runtime.records import LossOptions
from .context import FusionState, set_fusion_state
from .deferral import GRAPH_BREAK_REASON, compute_head_logits, defer_linear, should_defer
from .head_search import count_head_classes, is_lookup_table
from .lazy import LazyLogits
from .linear_call import CONVOLUTION_FUNCTIONS, LinearCall, parse_convolution, parse_linear
from .warner import TRL_ADVICE

# The options that change the loss's value. `chunk_size` and `backend` do not, so a fused head may set them.
_LOSS_OPTION_DEFAULTS = {
    name: default for name, default in LossOptions()._asdict().items() if name not in ("chunk_size", "backend")
}


class WeakPartial:
    """`functools.partial(func, module, *args)` with a weak reference to `module`.

    The module holds this object, so a strong reference would form a cycle, and keep the module's weight alive until the
    garbage collector runs.
    """

    __slots__ = ("args", "func", "module_reference")
    __name__ = "forward"  # for code that expects a method

    def __init__(self, func: Callable[..., Any], module: nn.Module, *args: Any) -> None:
        self.func = func
        self.module_reference = weakref.ref(module)
        self.args = args

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(self._get_module(), *self.args, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakPartial, (self.func, self._get_module(), *self.args)

    def _get_module(self) -> nn.Module:
        module = self.module_reference()
        if module is None:
            raise ReferenceError("this method belongs to a fused head that has been deleted")
        return module


def patch_head(head: nn.Module, fusion: FusionState) -> None:
    """Make `head` return lazy logits, with `fusion` as its state. `head` may already be patched."""
    if count_head_classes(head) is None:
        raise TypeError(
            "head must be a linear layer or contain one, or be an nn.Embedding or a 1x1 convolution with stride 1, no "
            f"padding and one group, but it is a {type(head).__name__}"
        )
    if isinstance(head, SoftmaxLinear):
        _check_no_loss_options(head)
    set_fusion_state(head, fusion)
    instance_forward = vars(head).get("forward")
    if getattr(instance_forward, "func", None) is not run_head_forward:
        _bind_methods(head, instance_forward)


def _bind_methods(head: nn.Module, instance_forward: Callable[..., Any] | None) -> None:
    vars(head)["forward"] = WeakPartial(run_head_forward, head, instance_forward)
    vars(head)["__reduce_ex__"] = WeakPartial(_reduce_head, head)
    private_api.register_replication_hook(head, rebind_head, bind=WeakPartial)


def rebind_head(head: nn.Module) -> nn.Module:
    """Bind the patched methods to `head`, which is a copy of a fused head, and return it."""
    _bind_methods(head, instance_forward=None)
    return head


def _reduce_head(head: nn.Module, protocol: int) -> Any:
    """Implement `__reduce_ex__`, omitting the patched methods, which a shallow copy would leave bound to `head`.

    The methods are kept if another library has also set a `forward` on the instance.
    """
    reduced: Any = type(head).__reduce_ex__(head, protocol)
    constructor, args, state = (*reduced, None)[:3]
    # `forward.args` is `(None,)` if `forward` is the `WeakPartial` from `_bind_methods`, with no `instance_forward`.
    if not isinstance(state, dict) or getattr(state.get("forward"), "args", ()) != (None,):
        return reduced
    state = {name: value for name, value in state.items() if not isinstance(value, WeakPartial)}
    return _rebuild_head, (constructor, args), state, *reduced[3:]


def _rebuild_head(constructor: Callable[..., nn.Module], args: tuple[Any, ...]) -> nn.Module:
    return rebind_head(constructor(*args))


def _check_no_loss_options(head: nn.Module) -> None:
    option_names = [name for name, default in _LOSS_OPTION_DEFAULTS.items() if getattr(head, name, default) != default]
    if getattr(head, "class_weight", None) is not None:
        option_names.append("class_weight")
    if option_names:
        raise ValueError(
            "a fused model computes the original model's loss, so its head takes no loss options, but this head sets "
            + ", ".join(option_names)
        )


def run_head_forward(head: Any, instance_forward: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
    """Run the forward of a fused head. `instance_forward` is the `forward` that the instance had before, if any."""
    class_forward = type(head).forward
    if instance_forward is None and class_forward is SoftmaxLinear.forward:
        return _run_softmax_linear(head, *args, **kwargs)
    if instance_forward is None and class_forward is nn.Linear.forward:
        if len(args) + len(kwargs) > 1:
            raise TypeError("a fused nn.Linear takes only its input; for a target, use SoftmaxLinear.from_linear(head)")
        if type(head) is nn.Linear and not torch.compiler.is_compiling() and _LOSS_OPTION_DEFAULTS.keys() & vars(head):
            _check_no_loss_options(head)
        return _run_linear(head, *args, **kwargs)
    forward = instance_forward or functools.partial(class_forward, head)
    return _run_with_lazy_linear(head, forward, args, kwargs) if should_defer(head) else forward(*args, **kwargs)


def _run_softmax_linear(head: Any, x: Tensor, target: Tensor | None = None, **options: Any) -> Any:
    _check_no_loss_options(head)
    if target is None and all(value is None for value in options.values()) and not is_dtensor(head.weight):
        return _run_linear(head, x)
    head._fusion.was_head_called = True
    return SoftmaxLinear.forward(head, x, target, **options)


def _run_linear(head: Any, input: Tensor) -> Tensor:
    """Run `nn.Linear.forward`, and return lazy logits if deferring is possible and costs less than real logits."""
    return compute_head_logits(head, LinearCall(input, head.weight, head.bias))


@functools.partial(torch.compiler.disable, reason=GRAPH_BREAK_REASON)
def _run_with_lazy_linear(head: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run the `forward` of a head such as a convolution, a subclass or an adapter, under `_LazyLinearMode`."""
    fusion: FusionState = head._fusion
    fusion.was_head_called = False  # `defer_linear` sets it, so it stays False if `forward` makes no such call
    fusion.begin_call(is_training=head.training)
    with _LazyLinearMode(head):
        output = forward(*args, **kwargs)
    if not isinstance(output, LazyLogits) and torch.is_grad_enabled():
        if not fusion.was_head_called:
            fusion.warner.warn_materialized(
                f"its head, a {type(head).__name__}, does not compute them with F.linear or a 1x1 convolution"
            )
        fusion.warner.register_pending_warning_hook(output.grad_fn if isinstance(output, Tensor) else None)
    fusion.was_head_called = True
    return output


class _LazyLinearMode(TorchFunctionMode):
    """Defers, where possible, each `F.linear` or 1x1 convolution whose weight has one row for each class of `head`."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head = head
        self.class_count = count_head_classes(head)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (function is F.linear or function in CONVOLUTION_FUNCTIONS) and should_defer(self.head):
            parse = parse_linear if function is F.linear else functools.partial(parse_convolution, function)
            call = parse(*args, **kwargs)
            if call is not None and call.weight.shape[:-1] == (self.class_count,):
                logits = defer_linear(self.head, self.head._fusion, call)
                if logits is not None:
                    return logits
        return function(*args, **kwargs)


def register_head_call_check(model: nn.Module) -> None:
    """Register a forward hook that warns if the first differentiable call of `model` does not call its head."""
    if check_head_was_called not in private_api.get_forward_hooks(model):
        model.register_forward_hook(check_head_was_called)


def check_head_was_called(model: nn.Module, _args: Any, output: Any) -> None:
    """Warn unless a fused head of `model` has run. This is a forward hook, which removes itself after the check.

    Calls that are compiled or have gradients disabled are skipped. In eval mode, the warning is postponed to backward.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    heads: list[Any] = [module for module in model.modules() if "_fusion" in vars(module)]
    was_head_called = any(head._fusion.was_head_called for head in heads)

    def finish_check(*_: Any) -> None:
        if check_head_was_called not in private_api.get_forward_hooks(model):
            return
        private_api.remove_forward_hook(model, check_head_was_called)
        if not heads:
            FusionState.from_model(model).warner.warn_unfused("its head has been replaced. Call fuse again.")
        elif not was_head_called:
            fusion: FusionState = heads[0]._fusion
            if is_lookup_table(heads[0]):
                reason = "its forward never multiplies by that embedding's weight, or by a transpose or slice of it."
            else:
                reason = f"its forward never calls the head. {TRL_ADVICE}"
            fusion.warner.warn_unfused(f"{reason} {fusion.head_check.get_wrong_head_advice()}")

    if model.training or was_head_called:
        finish_check()
        return
    for leaf in private_api.flatten_tree(output):  # in eval mode, only a backward pass shows that this is not inference
        if type(leaf) is Tensor and leaf.grad_fn is not None:
            leaf.grad_fn.register_prehook(finish_check)
