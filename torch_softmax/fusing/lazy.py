"""`LazyLogits`, a tensor subclass whose values are not computed until an operation needs them."""

import contextlib
import functools
import operator
import sys
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.autograd import discard_saved_logits
from ..runtime import buffer_pool, private_api
from .context import HeadCall
from .deferred_op import DeferredOp
from .operations import HANDLERS, IN_PLACE_NAMES, RULES, is_operation_supported
from .operations.masking import assign_items
from .operations.shapes import CAST_NAMES, VIEW_RULES, get_split_indices, join_expressions
from .recompute import BypassedNode, RouteGradToLazy, RouteGradToValue, attach_grad_fn, create_late_gradient_error

# The tensor properties and methods that do not read the tensor's elements.
_METADATA_NAMES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "element_size", "itemsize"),
    *("dtype", "is_floating_point", "is_complex", "layout", "is_sparse", "is_nested", "is_quantized"),
    *("device", "is_cpu", "is_cuda", "is_meta", "requires_grad", "is_leaf", "_base"),
}
_UNSUPPORTED_OP_ADVICE = (
    "docs/fuse.md lists the operations that need no logits, such as cross_entropy, log_softmax, gather, logsumexp, "
    "argmax and topk. If an adapter has been added to the head, call fuse again. For label smoothing in a "
    "transformers model, pass label_smoothing to hf.fuse, not to the trainer."
)
_NO_MEMORY_MESSAGE = (
    "the logits of a fused model are lazy and have no memory, which `other.data = logits` and `to_dlpack` need. "
    "Pass `logits.detach() + 0`, which is an ordinary tensor."
)
_SPLIT_NAMES = ("chunk", "split")
# Functions are also checked by identity, since another library's function may have the same name and another meaning.
_KNOWN_FUNCTIONS = {
    getattr(namespace, name)
    for name in (*HANDLERS, *RULES, *_SPLIT_NAMES)
    for namespace in (torch, torch.special, F, Tensor)
    if callable(getattr(namespace, name, None))
}
# A sum of lazy logits concatenates the x and W of its terms, so repeating `z = z + z` would grow them exponentially.
MAX_LAZY_SUM_TERMS = 16


@functools.cache
def _get_placeholder(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the scalar whose storage lazy logits share. Reading its memory directly raises an error."""
    with torch.inference_mode(mode=False):
        placeholder = torch.empty((), dtype=dtype, device=device)
    private_api.forbid_data_access(placeholder, _NO_MEMORY_MESSAGE)
    return placeholder


class LazyLogits(Tensor):
    """A tensor that has a `LogitsExpression` instead of values.

    An operation in `RULES` returns new lazy logits, and one in `HANDLERS` computes its result from the expression, if
    the rule or handler supports the arguments. Any other operation that reads values materialises the logits, and every
    later operation runs on the real logits.

    Attributes:
        deferred_op: the call that returned this tensor.
        node: the `grad_fn` that this package gave this tensor. If a custom autograd function returns the tensor, its
            actual `grad_fn` differs from `node`.
    """

    deferred_op: DeferredOp
    node: Any

    @staticmethod
    def from_op(deferred_op: DeferredOp) -> "LazyLogits":
        expression = deferred_op.expression
        placeholder = _get_placeholder(expression.dtype, expression.device)
        lazy = private_api.as_subclass(LazyLogits, placeholder.expand(expression.shape))
        # `lazy` needs a `grad_fn`, since a custom autograd function's `apply` does not call `__torch_function__`.
        lazy, node = attach_grad_fn(lazy, expression, indices=None)
        lazy.deferred_op = deferred_op
        lazy.node = node
        reference = weakref.ref(lazy)
        for head_call in deferred_op.head_calls:
            head_call.lazy_tensors.append(reference)
        return lazy

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", type(function).__name__)
        is_property = name == "__get__"
        if is_property:
            name = getattr(function.__self__, "__name__", name)
        args, kwargs = _move_logits_first(name, function, args, kwargs)
        if function is torch.stack or function is torch.cat:
            defer_join = _defer_join_outside_graph if torch.compiler.is_compiling() else _defer_join
            if (result := defer_join(function, *args, **kwargs)) is not None:
                return result
        if not args or type(lazy := args[0]) is not cls:
            return _run_materialized(name, function, args, kwargs)

        if name == "grad_fn" and lazy.node is not None and _is_grad_fn_bypassed(lazy):
            return BypassedNode(lazy.node)
        if lazy.deferred_op.value is not None:
            if name == "detach" and _is_called_by_parameter_constructor():
                return _create_detached_alias(lazy)
        elif name in _METADATA_NAMES or (name == "grad_fn" and lazy.node is None):
            with private_api.disable_torch_function():
                return function(*args, **kwargs)
        elif is_property or function in _KNOWN_FUNCTIONS or getattr(Tensor, name, None) is function:
            run_lazily = _run_lazily_outside_graph if torch.compiler.is_compiling() else _run_lazily
            if (result := run_lazily(lazy, name, function, args[1:], kwargs)) is not None:
                return result
        return _run_materialized(name, function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Materialise the logits for code that bypasses `__torch_function__`. This runs below autograd."""
        action = _describe_action(function.overloadpacket.__name__, function)
        args, kwargs = private_api.map_instances(
            cls, lambda lazy: _materialize_with_warning(lazy, action), (args, kwargs or {})
        )
        return function(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == private_api.PARAMETER_FLAG:
            _convert_to_parameter(self)
        else:
            super().__setattr__(name, value)


def _move_logits_first(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Move the lazy logits to the first position, from the keyword `input` or from the right of `+` or `*`."""
    if not args and "input" in kwargs:
        kwargs = dict(kwargs)
        args = (kwargs.pop("input"),)
    if name in ("add", "mul") and len(args) == 2 and not kwargs and type(args[0]) is not LazyLogits:
        args = args[::-1] if function in _KNOWN_FUNCTIONS else args
    return args, kwargs


def _is_called_by_parameter_constructor() -> bool:
    """Return whether the caller is `nn.Parameter(tensor)`, which requires `tensor.detach()` to have the same class."""
    return sys._getframe(2).f_code is nn.Parameter.__new__.__code__


def _create_detached_alias(lazy: LazyLogits) -> LazyLogits:
    source_op = lazy.deferred_op
    detach_op = DeferredOp(
        source_op.expression.detach(), source_op.head_calls, Tensor.detach, (source_op,), {}, is_grad_enabled=False
    )
    detach_op.compute_value()
    return LazyLogits.from_op(detach_op)


def _convert_to_parameter(lazy: LazyLogits) -> None:
    """Turn `lazy` into an ordinary `nn.Parameter`, in place.

    For a tensor subclass, `nn.Parameter(tensor)` creates no `Parameter` instance. It returns `tensor.detach()` with the
    attribute `PARAMETER_FLAG` set, and `LazyLogits.__setattr__` intercepts that assignment to call this function.
    """
    value = materialize_logits(lazy)
    for head_call in lazy.deferred_op.head_calls:  # `swap_tensors` rejects a tensor that has weak references
        head_call.lazy_tensors[:] = [reference for reference in head_call.lazy_tensors if reference() is not lazy]
    with private_api.disable_torch_function():
        torch.utils.swap_tensors(lazy, nn.Parameter(value.detach(), value.requires_grad))


def _is_grad_fn_bypassed(lazy: LazyLogits) -> bool:
    """Return whether a result from `HANDLERS` sends gradients directly to x, W and b, skipping `lazy.grad_fn`."""
    return any(head_call.is_grad_fn_bypassed for head_call in lazy.deferred_op.head_calls)


def _run_lazily(lazy: LazyLogits, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return `function(lazy, *args, **kwargs)` without materialising the logits, or None if that is unsupported."""
    expression, head_calls = lazy.deferred_op.expression, lazy.deferred_op.head_calls
    if "out" in kwargs or not _can_stay_lazy(lazy):
        return None
    lazy_operands = [value for value in (*args, *kwargs.values()) if type(value) is LazyLogits]
    if lazy_operands and (name != "add" or not _can_stay_lazy(lazy_operands[0])):
        return None
    is_supported = is_operation_supported(name, expression)
    if is_supported and name in HANDLERS and all(head_call.invalid_reason is None for head_call in head_calls):
        result = HANDLERS[name](expression, head_calls[0], *args, **kwargs)
        for head_call in head_calls[1:]:
            head_call.is_grad_fn_bypassed |= head_calls[0].is_grad_fn_bypassed
        if result is not None:
            return result
    if name in RULES:
        return _defer_call(lazy, name, assign_items if name == "__setitem__" else function, args, kwargs)
    if name in _SPLIT_NAMES:
        indices = get_split_indices(expression, function, *args, **kwargs)
        outputs = tuple(_defer_call(lazy, "__getitem__", operator.getitem, (index,), {}) for index in indices)
        return None if any(output is None for output in outputs) else outputs
    if name.startswith("new_"):
        return function(expression.make_empty_tensor(), *args, **kwargs)
    if name == "register_hook" and str(getattr(args[0], "__module__", "")).startswith("torch.distributed.fsdp"):
        # FSDP prepares for backward in a hook on a module's output. A fused loss computes no gradient for the logits
        # tensor, so that hook would never run. Register it on x, W and b instead.
        tensors = [tensor for head_call in head_calls for tensor in head_call.tensors if not tensor.is_leaf]
        return [tensor.register_hook(args[0]) for tensor in tensors] or None
    return None


_run_lazily_outside_graph = torch.compiler.disable(_run_lazily)  # the compiler would warn about the private API calls


def _can_stay_lazy(lazy: LazyLogits) -> bool:
    if any(head_call.is_materialized for head_call in lazy.deferred_op.head_calls):
        return False
    return not (_has_foreign_grad_fn(lazy) or _is_checkpoint_input(lazy) or private_api.is_transform_active())


def _is_checkpoint_input(lazy: LazyLogits) -> bool:
    """Return whether the running activation checkpoint received `lazy` from outside.

    The checkpoint's recomputation must save the same tensors as its forward pass, even if the logits are materialised
    in between.
    """
    checkpoint = private_api.get_active_checkpoint()
    return checkpoint is not None and checkpoint is not lazy.deferred_op.head_calls[0].checkpoint


def _has_foreign_grad_fn(lazy: LazyLogits) -> bool:
    """Return whether `lazy` is the output of a custom autograd function, whose `backward` must not be bypassed."""
    with private_api.disable_torch_function():
        return lazy.grad_fn is not lazy.node


def _defer_call(
    lazy: LazyLogits, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> LazyLogits | None:
    """Return `function(lazy, *args, **kwargs)` as lazy logits, or None if the rule for `name` does not apply."""
    source_op = lazy.deferred_op
    source = source_op.expression
    is_grad_enabled = torch.is_grad_enabled()
    is_in_place = name in IN_PLACE_NAMES
    if not is_operation_supported(name, source) or (is_in_place and not _can_modify_in_place(lazy)):
        return None
    if name == "softmax" and source_op.head_calls[0].forward_context is not None:
        return None  # `hf.fuse` would discard lazy probabilities along with the logits
    if name == "contiguous" and lazy.node is not None and not is_grad_enabled:
        return None  # whether the result is detached depends on the strides of the real logits
    other_op = args[0].deferred_op if args and type(args[0]) is LazyLogits else None
    head_calls = source_op.head_calls if other_op is None else source_op.head_calls + other_op.head_calls
    if len(head_calls) > MAX_LAZY_SUM_TERMS:
        return None
    # Copy tensor and list arguments, since the caller may modify them before the expression or the call is evaluated.
    # A cast needs no copies: it reads only the dtype and device of a tensor argument.
    if name not in CAST_NAMES and any(isinstance(value, Tensor | list | tuple) for value in (*args, *kwargs.values())):
        args, kwargs = private_api.map_instances(Tensor, _snapshot_argument, (args, kwargs))
    rule_args = args if other_op is None else [other_op.expression]
    expression = RULES[name](source, function, *rule_args, **kwargs)
    if expression is None:
        return None
    if name in CAST_NAMES and expression.dtype == source.dtype and expression.device == source.device:
        empty_tensor = expression.make_empty_tensor()
        return lazy if function(empty_tensor, *args, **kwargs) is empty_tensor else None  # the call may request a copy

    expression = expression._replace(dtype=source.dtype) if is_in_place else expression
    expression = expression if is_grad_enabled else expression.detach()
    result_op = DeferredOp(expression, head_calls, function, (source_op, *args), kwargs, is_grad_enabled)
    if is_in_place or name in VIEW_RULES:
        result_op.storage_index = source_op.storage_index
    if not is_in_place:
        return LazyLogits.from_op(result_op)
    lazy.deferred_op = result_op
    with private_api.disable_torch_function():
        _, lazy.node = attach_grad_fn(lazy, expression, indices=None)
    return lazy


def _defer_join(function: Any, tensors: Any = (), *args: Any, **kwargs: Any) -> LazyLogits | None:
    """Return `torch.stack` or `torch.cat` of `tensors` as lazy logits, or None if that is unsupported."""
    if kwargs.keys() - {"dim"} or not all(type(tensor) is LazyLogits and _can_stay_lazy(tensor) for tensor in tensors):
        return None
    source_ops = [tensor.deferred_op for tensor in tensors]
    expression = join_expressions([source_op.expression for source_op in source_ops], function, *args, **kwargs)
    if expression is None:
        return None
    is_grad_enabled = torch.is_grad_enabled()
    expression = expression if is_grad_enabled else expression.detach()
    head_calls = tuple(dict.fromkeys(head_call for source_op in source_ops for head_call in source_op.head_calls))
    return LazyLogits.from_op(
        DeferredOp(expression, head_calls, function, (source_ops, *args), kwargs, is_grad_enabled)
    )


_defer_join_outside_graph = torch.compiler.disable(_defer_join)


def _snapshot_argument(tensor: Tensor) -> Tensor | DeferredOp:
    return tensor.deferred_op if isinstance(tensor, LazyLogits) else tensor.clone()


def _can_modify_in_place(lazy: LazyLogits) -> bool:
    """Return whether no other live tensor is a view of `lazy`, or will read its memory when it is materialised."""
    if lazy.node is not None and not torch.is_grad_enabled():
        return False  # the values would change, and the gradient would not
    storage_index = lazy.deferred_op.storage_index
    other_aliases = [alias for alias in _get_possible_aliases(lazy) if alias is not lazy]
    return all(alias.deferred_op.storage_index < storage_index for alias in other_aliases)


def _get_possible_aliases(lazy: LazyLogits) -> list[LazyLogits]:
    """Return the live lazy logits that derive from the same head calls as `lazy`, including `lazy` itself."""
    aliases = [reference() for head_call in lazy.deferred_op.head_calls for reference in head_call.lazy_tensors]
    return [alias for alias in aliases if alias is not None]


def _run_materialized(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return `function(*args, **kwargs)`, with all lazy logits among the arguments replaced by real ones."""
    needs_grad_logits = function in (torch.autograd.grad, Tensor.retain_grad, Tensor.register_hook)
    needs_grad_logits |= function in (torch.autograd.backward, Tensor.backward) and kwargs.get("inputs") is not None

    lazy_arguments = []

    def materialize_argument(lazy: LazyLogits) -> Tensor:
        if needs_grad_logits and _is_grad_fn_bypassed(lazy):
            raise create_late_gradient_error(f"`{name}`")
        lazy_arguments.append(lazy)
        action = _describe_action(name, function)
        if lazy.deferred_op.expression.is_exponentiated:
            action = f"applies `softmax` to them, and then `{name}`"
        return _materialize_with_warning(lazy, action)

    real_args, real_kwargs = private_api.map_instances(LazyLogits, materialize_argument, (args, kwargs))
    result = function(*real_args, **real_kwargs)
    for lazy in lazy_arguments:
        for alias in _get_possible_aliases(lazy):
            _update_autograd_state(alias)
    return args[0] if function is Tensor.requires_grad_ else result  # `nn.Parameter` checks the type of this result


def _update_autograd_state(lazy: LazyLogits) -> None:
    """Make `lazy` require a gradient exactly if its real logits do, since custom autograd functions see only `lazy`.

    Nothing changes if `lazy` is not materialised, or if a custom autograd function has returned it.
    """
    value, node = lazy.deferred_op.value, lazy.node
    if value is None or _has_foreign_grad_fn(lazy):
        return
    # A `RouteGradToValue` node stores `value_version`, and is stale once `value` has been modified in place.
    is_node_stale = hasattr(node, "value_version") and node.value_version != private_api.get_tensor_version(value)
    with private_api.disable_torch_function():
        if value.requires_grad and (node is None or is_node_stale):
            with torch.inference_mode(mode=False), torch.enable_grad():
                lazy.node = RouteGradToValue.apply(value, [lazy]).grad_fn
        elif node is not None and not value.requires_grad:
            lazy.detach_().node = None  # type: ignore[attr-defined]


def _describe_action(name: str, function: Any) -> str:
    """Return what `function`, whose name is `name`, does to the logits, as a phrase that follows "the code"."""
    if name == "__set__":  # a property's setter, which is bound to that property
        return f"sets their `{getattr(function.__self__, '__name__', name)}` property"
    return f"applies `{name}` to them"


def _materialize_with_warning(lazy: LazyLogits, action: str) -> Tensor:
    """Return the real logits. If they do not exist yet, report the cause to the head's `FusionWarner`.

    `action` is the phrase from `_describe_action` for the operation that needs the logits.
    """
    head_call = lazy.deferred_op.head_calls[0]
    if head_call.invalid_reason is None and not head_call.is_materialized:
        fusion, warner = head_call.fusion, head_call.fusion.warner
        if _has_foreign_grad_fn(lazy):
            warner.warn_materialized(
                "the logits pass through a custom autograd function, such as that of DDP's find_unused_parameters or "
                "DeepSpeed's ZeRO-3. Under DDP, compute the loss before that function, inside the model. ZeRO-3 "
                "applies one to every module's output, so use a SoftmaxLinear that is called with the labels."
            )
        elif _is_checkpoint_input(lazy):
            warner.warn_materialized(
                "the logits are passed into an activation checkpoint. The fused loss needs no checkpointing."
            )
        elif head_call.has_fused_loss:
            warner.warn_materialized(
                f"the code {action}. That needs the full logits, unlike argmax, max and topk. If consecutive calls "
                "of the head need the full logits, fusing is temporarily suspended.",
                is_loss_fused=True,
            )
        else:
            advice = fusion.head_check.get_wrong_head_advice() + _UNSUPPORTED_OP_ADVICE
            warner.warn_materialized(f"the code {action}. {advice}")
        if head_call.has_fused_loss and lazy.node is not None and torch.is_grad_enabled():
            # If this happens in consecutive calls, `fallback` suspends fusing.
            fusion.fallback.record_redundant_loss(head_call.call_index, has_warned=warner.has_warned)
    return materialize_logits(lazy)


def materialize_logits(lazy: LazyLogits) -> Tensor:
    """Return the real logits of `lazy`.

    All possible aliases of `lazy` are materialised too, so that a later in-place operation on `lazy` changes its views
    and no other tensor.
    """
    deferred_op = lazy.deferred_op
    unmaterialized_calls = [head_call for head_call in deferred_op.head_calls if not head_call.is_materialized]
    for head_call in unmaterialized_calls:
        if head_call.invalid_reason is not None:
            raise RuntimeError(head_call.invalid_reason)
        _release_loss_buffers(head_call)
    # An activation checkpoint's saved-tensor hooks discard tensors, to recompute them in backward. `compute_value`
    # caches its result and would not recompute its tensors, so they are saved through `identity_hooks` instead.
    identity_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with identity_hooks if _is_checkpoint_input(lazy) else contextlib.nullcontext():
        value = deferred_op.compute_value()
    if _has_foreign_grad_fn(lazy):
        with torch.enable_grad(), private_api.disable_torch_function():
            deferred_op.value = RouteGradToLazy.apply(lazy, [value.detach()])
            lazy.node = lazy.grad_fn
    elif getattr(lazy.node, "materialized_logits", value) is None:  # a `RecomputeLogits` node checks for later changes
        lazy.node.materialized_logits = value
        lazy.node.materialized_version = private_api.get_tensor_version(value)

    for head_call in unmaterialized_calls:
        head_call.is_materialized = True
        head_call.gathered_loss = None
        head_call.fusion.head_check.mark_finished()  # the warning about materialising already names the layer
    if unmaterialized_calls:
        value_nodes = [materialize_logits(alias).grad_fn for alias in _get_possible_aliases(lazy)]
        for node in *value_nodes, *_get_loss_nodes(unmaterialized_calls[0]):
            unmaterialized_calls[0].fusion.warner.register_pending_warning_hook(node)
    return deferred_op.compute_value()


def _get_loss_nodes(head_call: HeadCall) -> list[Any]:
    return [node for reference in head_call.loss_nodes if (node := reference()) is not None]


def _release_loss_buffers(head_call: HeadCall) -> None:
    """Free the logits that the fused losses hold, so that they and the real logits are never allocated together."""
    nodes = _get_loss_nodes(head_call)
    for node in nodes:
        discard_saved_logits(node)
    if nodes:
        buffer_pool.clear_pool()


private_api.mark_nontraceable(LazyLogits)
private_api.disable_compilation(LazyLogits.__torch_function__.__func__)  # type: ignore[attr-defined]
private_api.disable_compilation(LazyLogits.__torch_dispatch__.__func__)  # type: ignore[attr-defined]
