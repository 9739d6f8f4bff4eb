"""Wraps a model's `forward` so that the wrapper persists after pickling, copying and reassignment of `forward`.

Pickled models refer to `create_wrapped_instance` and to the wrapper.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn

from ..migrations.pickles import make_module_getattr

__getattr__ = make_module_getattr(__name__)

ForwardWrapper = Callable[..., Any]  # called as wrapper(model, forward, *args, **kwargs)


def wrap_forward(model: nn.Module, wrapper: ForwardWrapper) -> None:
    """Route every call of `model.forward` through `wrapper`, which must be re-entrant.

    A forward hook would not suffice, since PEFT calls `forward` directly.
    """
    original_class: Any = type(model)
    if getattr(original_class, "_forward_wrapper", None) is not wrapper:
        model.__class__ = _get_wrapped_class(original_class, wrapper)
        if "forward" in vars(model):
            model.forward = vars(model)["forward"]  # the new `__setattr__` wraps it


@functools.cache
def _get_wrapped_class(original_class: Any, wrapper: ForwardWrapper) -> Any:
    """Return a subclass with a wrapped `forward`. It keeps the class and module names, which transformers saves."""

    def set_attribute(model: nn.Module, name: str, value: Any) -> None:
        """Wrap a `forward` that another library sets on the instance, which may bypass the class's `forward`."""
        if name == "forward" and getattr(value, "__self__", None) is model:
            value = MethodType(_wrap_function(value.__func__, wrapper), model)
        elif name == "forward" and getattr(value, "func", None) is not wrapper:
            value = functools.update_wrapper(functools.partial(wrapper, model, value), value)
        original_class.__setattr__(model, name, value)

    def reduce_model(model: nn.Module, protocol: int) -> tuple[Any, ...]:
        return create_wrapped_instance, (original_class, wrapper), model.__getstate__()

    namespace = {
        "forward": _wrap_function(original_class.forward, wrapper),
        "_forward_wrapper": staticmethod(wrapper),
        "__setattr__": set_attribute,
        "__reduce_ex__": reduce_model,
        "__module__": original_class.__module__,
        "__qualname__": original_class.__qualname__,
    }
    return type(original_class.__name__, (original_class,), namespace)


def _wrap_function(function: Callable[..., Any], wrapper: ForwardWrapper) -> Callable[..., Any]:
    # A library may reassign the same `forward` at every step, so a wrapped function is marked and never wrapped again.
    # `functools.wraps` copies `wrapped_marker` to other libraries' wrappers. So its value is the function itself, not
    # True, and a copied marker does not match.
    if getattr(function, "wrapped_marker", None) is function:
        return function

    @functools.wraps(function)  # `Trainer` and `generate` read the signature
    def forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return wrapper(model, functools.partial(function, model), *args, **kwargs)

    vars(forward)["wrapped_marker"] = forward
    return forward


def create_wrapped_instance(original_class: Any, wrapper: ForwardWrapper) -> nn.Module:
    """Return an uninitialised instance of the wrapped class, whose state `pickle` or `copy` then sets."""
    return object.__new__(_get_wrapped_class(original_class, wrapper))


@contextlib.contextmanager
def restore_on_exit(module: nn.Module) -> Iterator[None]:
    """On exit, restore the class and the attributes of `module`, and remove any forward hooks that were added."""
    original_class = type(module)
    attributes = dict(vars(module))
    hook_ids = set(attributes["_forward_hooks"])
    try:
        yield
    finally:
        module.__class__ = original_class
        vars(module).clear()
        vars(module).update(attributes)
        for added_id in attributes["_forward_hooks"].keys() - hook_ids:
            del attributes["_forward_hooks"][added_id]
