"""Wrappers of the private torch APIs that the package uses.

tests/runtime/test_private_api.py fails if a torch release changes one of those APIs.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves as flatten_tree
from torch.utils._pytree import tree_map_only as map_instances

__all__ = ["FakeTensor", "flatten_tree", "map_instances"]

_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


# `allocate_on_cpu(shape, strides, dtype)` is compiled code's allocator. It is three times as fast as `empty_like`.
allocate_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
has_storage = torch._C._has_storage  # returns False for the batched `grad_output` of `is_grads_batched=True`
is_lazy_zero = Tensor._is_zerotensor  # autograd may pass a zero gradient that has no storage
# Returns whether the running backward pass has `retain_graph=True`, and so keeps its saved tensors.
is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph


def is_transform_active() -> bool:
    """Return whether a `torch.func` transform or forward-mode AD is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def unwrap_escaped_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor` without the wrappers of `torch.func` transforms that have exited, which have no storage."""
    while torch._C._functorch.is_dead_tensor_wrapper(tensor):  # type: ignore[attr-defined]
        tensor = torch._C._functorch.unwrap_if_dead(tensor)  # type: ignore[attr-defined]
    return tensor


def is_tracer_active() -> bool:
    """Return whether `make_fx` or a `FakeTensorMode` is tracing. Neither can record a direct kernel call."""
    return count_dispatch_modes() > 0 and any(
        torch._C._get_dispatch_mode(key) is not None for key in (_PROXY_MODE, _FAKE_MODE)
    )


count_dispatch_modes = torch._C._len_torch_dispatch_stack  # counts tracers and every other `TorchDispatchMode`
is_jit_tracing = torch._C._is_tracing  # `torch.jit.is_tracing`, without its Python frame


def make_direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Return `function.apply` without torch's Python wrappers around forward and backward, which take 5 µs.

    The wrappers support `torch.func` and the `vjp` alias of `backward`. They also unwrap tensors that have escaped a
    transform, so the caller must do that itself with `unwrap_escaped_tensor`.
    """
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def disable_compilation(function: Callable[..., object]) -> None:
    """Do what `torch.compiler.disable` does, without importing the compiler or adding a frame.

    If a compiled function calls `backward()`, the compiler would otherwise compile `function` too, and the compiled
    code would free tensors whose addresses a kernel has been given.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def is_in_backward() -> bool:
    """Return whether a backward pass is running, in which case a forward call recomputes an activation checkpoint."""
    return torch._C._current_graph_task_id() != -1


def get_backward_roots() -> list[tuple[Any, bool]]:
    """Return the root nodes of the running backward passes, as (node, whether its tensor has one element) pairs.

    The autograd engine does not expose its roots, so they are read from the Python frames that called the engine.
    Every thread's frames are searched, because on CUDA backward runs on a different thread from its caller.
    """
    roots = []
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_code is torch.autograd.graph._engine_run_backward.__code__:
                roots += frame.f_locals["t_outputs"]
            frame = frame.f_back
    with disable_torch_function():
        pairs = [
            (root.grad_fn, root.numel() == 1) if isinstance(root, Tensor) else (root.node, False) for root in roots
        ]
    return [(node, is_scalar) for node, is_scalar in pairs if node is not None]


def discard_saved_tensor(node: Any, index: int) -> bool:
    """Replace a custom function's saved tensor at `index` with an empty one, and return whether that succeeded."""
    try:
        node._raw_saved_tensors[index].register_hooks(lambda tensor: tensor.new_empty(0), lambda packed: packed)
    except RuntimeError:  # the saved tensor has been freed, is None, or has an activation checkpoint's hooks
        return False
    return True


def forbid_data_access(tensor: Tensor, message: str) -> None:
    """Make any access to the memory of `tensor` or of its views raise a `RuntimeError` with `message`."""
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)


def is_graph_break_forbidden() -> bool:
    """Return whether the compiler, which must be tracing on this thread, treats a graph break as an error."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    translator = InstructionTranslator.current_tx()
    return translator.one_graph or translator.error_on_graph_break or not translator.output.is_root_tracer()


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless `condition` holds, without synchronising with the device."""
    torch._assert_async(condition, message)


def cpu_has_bfloat16_matmul() -> bool:
    """Return whether torch's bfloat16 matmul uses bfloat16 instructions on this CPU."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    # oneDNN also reports support on AVX-512 CPUs where it emulates bfloat16, which is slower than float32.
    return torch.backends.cpu.get_cpu_capability() != "AVX512" or torch.cpu._is_avx512_bf16_supported()


def register_replication_hook(
    module: torch.nn.Module, hook: Callable[..., torch.nn.Module], bind: Callable[..., Any]
) -> None:
    """Make `nn.DataParallel` call `hook(replica)` on each replica of `module`, and use the module that it returns.

    `bind` is `functools.partial`, or a substitute with the same signature. Its result is stored on `module`.
    """
    vars(module)["_replicate_for_data_parallel"] = bind(_replicate, module, hook)


def _replicate(module: torch.nn.Module, hook: Callable[..., torch.nn.Module]) -> torch.nn.Module:
    return hook(type(module)._replicate_for_data_parallel(module))


def get_forward_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    """Return the module's forward pre-hooks and forward hooks."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_backward_hooks(module: torch.nn.Module) -> bool:
    """Return whether `module` has a backward hook. Backward pre-hooks and global hooks are not checked."""
    return bool(module._backward_hooks)


def remove_forward_hook(module: torch.nn.Module, hook: Callable[..., object]) -> None:
    """Remove `hook` by identity. A `RemovableHandle` would not work on copies of `module`."""
    for key, registered_hook in list(module._forward_hooks.items()):
        if registered_hook is hook:
            module._forward_hooks.pop(key, None)


def get_active_checkpoint() -> object | None:
    """Return an identifier of the innermost non-reentrant activation checkpoint or of its recomputation, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)  # noqa: FBT003
    if hooks is None:
        return None
    pack, _ = hooks
    return pack if getattr(pack, "__module__", None) == "torch.utils.checkpoint" else None


PARAMETER_FLAG = "_is_param"  # the attribute by which `nn.Parameter` marks an instance of a tensor subclass
# `as_subclass(subclass, tensor)` is like `Tensor.as_subclass`, but `subclass` may define `__torch_dispatch__`.
as_subclass = Tensor._make_subclass
disable_torch_function = torch._C.DisableTorchFunctionSubclass  # a context that bypasses `__torch_function__`


def get_tensor_version(tensor: Tensor) -> int:
    """Return the version counter, which each in-place change increments."""
    return tensor._version


def is_view_of(tensor: Tensor, base: Tensor) -> bool:
    """Return whether autograd tracks `tensor` as a view of `base`, which is not itself a view."""
    return tensor._base is base


def mark_nontraceable(subclass: type[Tensor]) -> None:
    """Make `torch.compile` run the operations on a tensor subclass eagerly, without inspecting its instances."""
    import torch._dynamo

    torch._dynamo.config.nontraceable_tensor_subclasses.add(subclass)
