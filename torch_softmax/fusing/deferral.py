"""Decides whether a call of a fused head returns lazy logits, and creates them."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import buffer_pool, checks, memory, private_api, storage
from .context import FusionState, HeadCall, get_observer, thread_state
from .deferred_op import DeferredOp
from .expression import UNFUSED_BUFFER_COUNT, LogitsExpression
from .lazy import LazyLogits
from .linear_call import LinearCall

GRAPH_BREAK_REASON = (
    "A fused model returns lazy logits, as does lazy_linear, and those need a graph break. Compile without "
    "fullgraph=True, or call a SoftmaxLinear with the labels."
)

# Lazy logits hold copies of x, W and b, so that later changes to those tensors do not change their values.
# The copies cost memory, which is compared with the buffers that an unfused loss allocates.
SMALL_COPY_MAX_BYTES = 16 * memory.MIB  # if the copies of x and W total at most this, their size is always acceptable
WEIGHT_COPY_COUNT_THRESHOLD = 4  # with this many live copies of its weight, a head normally returns real logits

# Lazy logits add about 0.1 ms of Python overhead per call. That exceeds the time that fusing saves for a small head,
# and is a significant part of a shallow model's step. `_is_too_small_to_fuse` applies these three limits.
SHALLOW_MODEL_MAX_MODULES = 32
SMALL_HEAD_MAX_MULTIPLICATIONS = 2**24  # rows × features × classes
SMALL_HEAD_MAX_LOGITS = 2**17  # rows × classes; applies only if there are more classes than features


def should_defer(module: nn.Module) -> bool:
    """Return whether logits may be lazy in this call of `module`: in general, if gradients are enabled.

    This includes eval mode, unless the compiler forbids a graph break, in which case this function warns. Logits may
    always be lazy in a `ForwardContext` (a call of a model that computes its own loss), except during export, when they
    never are.
    """
    if torch.compiler.is_exporting():
        return False
    if thread_state.has_forward_context:
        return True
    if not torch.is_grad_enabled():
        return False
    if module.training or not torch.compiler.is_compiling():
        return True
    return _can_break_graph_or_warn()


@torch.compiler.assume_constant_result
def _can_break_graph_or_warn() -> bool:
    """Return whether the compiler allows a graph break here, and warn if not. This runs during tracing."""
    is_forbidden = private_api.is_graph_break_forbidden()
    if is_forbidden:
        warnings.warn(
            "A model in eval mode is not fused under torch.compile(fullgraph=True), or inside an operator such as "
            "torch.cond. To train it, compile without those; for inference, use torch.no_grad().",
            stacklevel=1,
        )
    return not is_forbidden


def _is_too_small_to_fuse(fusion: FusionState, call: LinearCall) -> bool:
    """Return whether the logits of a shallow model cost less than the Python overhead or a copy of `x`.

    The result is always False in a `ForwardContext`, and unless `x` is a plain 2-D tensor.
    """
    x = call.x
    is_deep = fusion.module_count > SHALLOW_MODEL_MAX_MODULES
    if is_deep or thread_state.has_forward_context or type(x) is not Tensor or x.ndim != 2:
        return False
    class_count, feature_count = call.weight.shape
    row_count = x.shape[0 if call.class_dim == -1 else 1]
    has_few_logits = class_count <= feature_count or row_count * class_count <= SMALL_HEAD_MAX_LOGITS
    is_small = has_few_logits and x.numel() * class_count <= SMALL_HEAD_MAX_MULTIPLICATIONS
    return is_small or UNFUSED_BUFFER_COUNT * class_count < feature_count


def compute_head_logits(head: Any, call: LinearCall) -> Tensor:
    """Return the result of `call`, as lazy logits if deferring is possible and costs less than real logits."""
    fusion = head._fusion
    # An observer (`HeadMonitor`) gets its statistics from the fused loss, so an observed head is fused even if small.
    if get_observer(head) is None and _is_too_small_to_fuse(fusion, call):
        fusion.was_head_called = True
        logits = call.compute_logits()
        # `head_check` verifies that this layer's output reaches a softmax loss.
        if not torch.compiler.is_compiling() and fusion.head_check.is_needed:
            fusion.head_check.schedule_in_backward(logits.grad_fn)
        return logits
    if not should_defer(head):
        return call.compute_logits()
    return (_defer_or_compute_outside_graph if torch.compiler.is_compiling() else defer_or_compute)(head, fusion, call)


def defer_or_compute(head: Any, fusion: FusionState, call: LinearCall) -> Tensor:
    """Return the lazy logits from `defer_linear`, or else real logits."""
    if (lazy_logits := defer_linear(head, fusion, call)) is not None:
        return lazy_logits
    logits = call.compute_logits()
    fusion.warner.register_pending_warning_hook(logits.grad_fn)
    return logits


_defer_or_compute_outside_graph = torch.compiler.disable(defer_or_compute, reason=GRAPH_BREAK_REASON)


def defer_linear(head: Any, fusion: FusionState, call: LinearCall) -> LazyLogits | None:
    """Return the result of `call` as lazy logits, or None if the caller should compute it now.

    `head` is None for a call of `lazy_linear`, which counts as training whenever gradients are enabled.
    """
    fusion.was_head_called = True
    fusion.begin_call(is_training=torch.is_grad_enabled() if head is None else head.training)
    if not _can_defer_or_warn(head, fusion, call):
        return None
    x, weight, bias, class_dim, function = call
    x = x if class_dim == -1 else x.movedim(class_dim, -1)
    checks.check_head(x, weight, bias)
    dtype = checks.get_logits_dtype(x, weight, bias)

    forward_context = None if head is None else thread_state.forward_context
    checkpoint = private_api.get_active_checkpoint()
    if forward_context is None:
        needs_grad = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        if not (head is None or head.training or needs_grad):
            return None  # inference with a frozen model
        # Fusing is suspended after consecutive calls whose logits were materialised anyway. There are two exceptions:
        # an activation checkpoint's recomputation must match its forward pass, and an observer (`HeadMonitor`) needs
        # the fused loss.
        if checkpoint is None and get_observer(head) is None and fusion.fallback.is_fusing_suspended:
            fusion.fallback.record_unfused_call()
            buffer_pool.clear_pool()  # the pool holds the logits buffer of the last fused loss
            return None
        if not _can_copy_or_warn(fusion, x, weight):
            return None
        has_copies = True
    else:
        # The weights do not change during the model's forward, but a forward hook on the head may free the weights or
        # store the logits for later.
        has_copies = bool(private_api.get_forward_hooks(head)) or (
            forward_context.returns_lazy_logits and _can_copy_or_warn(fusion, x, weight)
        )
    convert = _copy_to_dtype if has_copies else Tensor.to
    x = convert(x, dtype) if class_dim == -1 else convert(x, dtype).movedim(-1, class_dim)
    bias = None if bias is None else convert(bias, dtype)
    expression = LogitsExpression(x, convert(weight, dtype), bias, dtype, x.device, class_dim)
    if has_copies:
        fusion.weight_copies = [*filter(_is_alive, fusion.weight_copies), weakref.ref(expression.weight)]

    tensors = expression.tensors
    head_call = HeadCall(head, fusion, tensors, forward_context, checkpoint, fusion.lazy_call_count, has_copies)
    fusion.lazy_call_count += 1
    if forward_context is not None:
        forward_context.head_calls.append(head_call)
    logits = LazyLogits.from_op(DeferredOp(expression, (head_call,), function, tensors, {}, torch.is_grad_enabled()))
    if fusion.head_check.is_needed:  # the check that this layer's output reaches a softmax loss
        fusion.head_check.schedule_in_backward(logits.node)
    return logits


def _can_defer_or_warn(head: Any, fusion: FusionState, call: LinearCall) -> bool:
    """Return whether lazy logits support this call. If a tensor subclass or backward hook prevents it, warn."""
    if private_api.is_transform_active() or private_api.is_tracer_active() or private_api.is_jit_tracing():
        return False
    x = call.x
    if not storage.are_plain_tensors([x, call.weight, call.bias]):
        if isinstance(call.weight, Tensor):  # `torch.fx` passes proxies
            fusion.warner.warn_materialized(
                "its head's input, weight or bias is quantised, sharded by class, or another tensor subclass"
            )
        return False
    if head is not None and private_api.has_backward_hooks(head):
        fusion.warner.warn_materialized("its head has backward hooks, which need the logits' gradient")
        return False
    return (
        not (x.is_meta or x.is_nested)
        and x.layout == torch.strided
        and x.dtype in checks.FLOAT_DTYPES
        and x.numel() > 0
    )


def _is_alive(reference: weakref.ref[Tensor]) -> bool:
    return reference() is not None


def _can_copy_or_warn(fusion: FusionState, x: Tensor, weight: Tensor) -> bool:
    """Return whether the copies of `x` and `weight` are cheap enough, and few enough copies of `weight` are alive.

    A False result comes with a warning, unless the copies are too large and an earlier call did make copies. In a
    `ForwardContext`, the loss is fused regardless of the result.
    """
    class_count, feature_count = weight.shape
    row_count = x.numel() // feature_count
    copied_element_count = (row_count + class_count) * feature_count
    exceeds_unfused_buffers = copied_element_count > UNFUSED_BUFFER_COUNT * row_count * class_count
    if exceeds_unfused_buffers and copied_element_count * x.itemsize > SMALL_COPY_MAX_BYTES:
        if not fusion.weight_copies:  # after a call with copies, this is probably just a smaller final batch
            fusion.warner.warn_materialized(
                f"with {row_count} rows, {feature_count} features and {class_count} classes, the logits are far "
                "smaller than the copies of x and W that lazy logits hold. A SoftmaxLinear that is called with the "
                f"labels needs no copies. {fusion.head_check.get_wrong_head_advice()}",
                is_loss_fused=thread_state.has_forward_context,
            )
        return False
    # On the CPU, transposing a large x and its gradient takes longer than fusing saves: a step with 256 channels and
    # 150 classes was 9% slower.
    if x.is_cpu and x.stride(-1) > 1 and feature_count > class_count and x.nbytes > SMALL_COPY_MAX_BYTES:
        fusion.warner.warn_materialized(
            f"transposing its {feature_count} channels would cost more than the logits of {class_count} classes. "
            "Convert the model to memory_format=torch.channels_last.",
            is_loss_fused=thread_state.has_forward_context,
        )
        return False
    live_copy_count = sum(map(_is_alive, fusion.weight_copies))
    # The limit does not apply in an activation checkpoint, whose recomputation must match its forward pass.
    if live_copy_count >= WEIGHT_COPY_COUNT_THRESHOLD and private_api.get_active_checkpoint() is None:
        fusion.warner.warn_materialized(
            "the code keeps the logits or the graphs of many calls, and each would hold a copy of the weight. "
            "Call the head once for all the rows, and keep only detached results, not logits.",
            is_loss_fused=thread_state.has_forward_context,
        )
        return False
    return True


def _copy_to_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a contiguous copy, which the fused loss can flatten to rows without copying it again."""
    if tensor.nbytes > SMALL_COPY_MAX_BYTES:  # on the CPU, `allocate_buffer` can reuse memory from the buffer pool
        return memory.allocate_buffer(tensor.shape, dtype, like=tensor).copy_(tensor)
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
