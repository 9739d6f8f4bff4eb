"""The `torch.autograd.Function`: z = Wx + b, softmax and cross-entropy as one node of the graph.

With ŷ = softmax(z) and the target t, its gradients are

    dW = (ŷ − t)xᵀ        db = ŷ − t        dx = Wᵀ(ŷ − t)

`head(x, y)` gets here through module.py and dispatch.py, which checks the call and selects its `Schedule`. Forward
runs that schedule, which computes the loss and usually those three gradients too, while it has each chunk's logits.
Backward then only multiplies them by `grad_output`, which is 1 for `loss.backward()`.

`compute_differentiable_gradients` applies the three equations to the full matrices. It is the easiest to read, but it
runs only where a kernel cannot: with `create_graph=True`, a `torch.func` transform or a batched `grad_output`, and in
a deferred backward pass that receives a tensor subclass. The loop that large heads run is in schedules/row_chunks.py.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..kernels.torch import differentiable
from ..runtime import private_api, storage
from ..runtime.records import Gradients, LossInputs, LossSpec, RowStatistics, SavedForBackward
from ..schedules.base import Schedule

_INPUT_COUNT = len(LossInputs._fields)
_MAX_INTERMEDIATE_NODES = 2  # between a loss and its `LinearCrossEntropy` node: dispatch.py may reshape and clone it


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        target: Tensor,
        label_offset: Tensor | None,
        scales: Tensor | None,
        inputs: LossInputs,
        schedule: Schedule,
        statistics_out: list[RowStatistics | None],
    ) -> Tensor:
        """Return the loss, and append the statistics, which have no gradient, to `statistics_out`.

        The six tensors are also in `inputs`, but autograd tracks only direct arguments.
        """
        result = schedule.run_forward(inputs)
        statistics_out.append(result.statistics)
        ctx.schedule = schedule
        ctx.is_deferred = result.saved is not None
        if result.saved is None:  # the schedule has computed the gradients
            ctx.save_for_backward(*inputs, *result.gradients)
        else:  # the schedule has deferred the gradients to backward; see schedules/deferral.py
            _save_logits(ctx, inputs, result.saved)
        return result.loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # Autograd casts each gradient to its input's dtype. The last three arguments of forward have no gradient.
        may_overwrite = not private_api.is_graph_retained()
        if may_overwrite and not ctx.is_deferred and _is_cpu_scalar_one(grad_output):  # the usual case
            return *ctx.saved_tensors[_INPUT_COUNT:], None, None, None  # autograd adds these to each `.grad`

        inputs, saved_tensors = unpack_saved_tensors(ctx)
        gradients = compute_backward(
            inputs,
            ctx.schedule.spec,
            grad_output,
            forward_gradients=None if ctx.is_deferred else Gradients(*saved_tensors),
            may_overwrite=may_overwrite,
            run_deferred_backward=lambda grad_output: _run_deferred_backward(ctx, inputs, saved_tensors, grad_output),
        )
        return *gradients, None, None, None


def _is_cpu_scalar_one(grad_output: Tensor) -> bool:
    """Return whether `grad_output` is a CPU scalar 1, as in `loss.backward()`. A GPU read would synchronise."""
    is_cpu_scalar = grad_output.is_cpu and grad_output.ndim == 0
    return is_cpu_scalar and not _needs_torch_operators(grad_output) and grad_output.item() == 1


def _needs_torch_operators(grad_output: Tensor) -> bool:
    """Return whether backward runs under `create_graph=True`, `torch.func` or batching, which cannot trace a kernel."""
    return torch.is_grad_enabled() or private_api.is_transform_active() or not private_api.has_storage(grad_output)


def compute_backward(
    inputs: LossInputs,
    spec: LossSpec,
    grad_output: Tensor,
    *,
    forward_gradients: Gradients | None,
    may_overwrite: bool,
    run_deferred_backward: Callable[[Tensor], Gradients],
) -> Gradients:
    """Return the final gradients, for the Function and for the custom operator.

    Args:
        forward_gradients: the gradients that forward computed, or None if it deferred them.
        may_overwrite: whether `forward_gradients` may be scaled in place.
        run_deferred_backward: computes deferred gradients from `grad_output`.
    """
    if _needs_torch_operators(grad_output):
        return compute_differentiable_gradients(storage.make_inputs_readable(inputs), spec, grad_output)
    grad_output = storage.make_readable(grad_output, "grad_output")
    if forward_gradients is None:
        return run_deferred_backward(grad_output)
    return scale_gradients(forward_gradients, grad_output, inputs, spec, in_place=may_overwrite)


def compute_differentiable_gradients(inputs: LossInputs, spec: LossSpec, grad_output: Tensor) -> Gradients:
    """Return the gradients from torch operators, so that they can be differentiated again."""
    needs_grad = spec.needs_grad
    with torch.autocast(inputs.x.device.type, enabled=False):
        # grad_logits is ŷ − t: (N, K)
        x, weight, grad_logits, other_gradients = differentiable.compute_backward_operands(inputs, spec, grad_output)
        if weight is None:  # x holds the logits
            return other_gradients._replace(x=grad_logits if needs_grad.x else None)
        # fmt: off
        dw = grad_logits.T @ x if needs_grad.weight else None  # (K, D)  dW = (ŷ − t)xᵀ
        db = grad_logits.sum(0) if needs_grad.bias else None   # (K)     db = ŷ − t
        dx = grad_logits @ weight if needs_grad.x else None    # (N, D)  dx = Wᵀ(ŷ − t)
        # fmt: on
    return other_gradients._replace(x=dx, weight=dw, bias=db)


def scale_gradients(
    gradients: Gradients, grad_output: Tensor, inputs: LossInputs, spec: LossSpec, *, in_place: bool
) -> Gradients:
    """Return the `gradients` that forward computed, multiplied by `grad_output`."""
    has_only_dx_dw_db = gradients.target is None and gradients.label_offset is None and gradients.scales is None
    if (
        in_place
        and grad_output.ndim == 0
        and has_only_dx_dw_db
        and storage.are_plain_tensors([*gradients, grad_output])
    ):
        kernel = kernels.select_backend(spec.options.backend, grad_output).scale_gradients
        if kernel is not None and (scaled_gradients := kernel(gradients, grad_output, inputs)) is not None:
            return scaled_gradients
    if inputs.target.ndim == 1:  # ignored rows keep their zeros, even if `grad_output` is infinite
        is_valid = storage.make_readable(inputs.target, "target") != spec.options.ignore_index
        grad_output = torch.where(is_valid if grad_output.ndim else is_valid.any(), grad_output, 0)

    def scale_gradient(gradient: Tensor | None, input_tensor: Tensor | None) -> Tensor | None:
        if gradient is None or input_tensor is None:
            return None
        # With `reduction="none"`, `grad_output` has shape (N), and forward computes only gradients that have N rows.
        factor = grad_output[:, None] if grad_output.ndim == 1 and gradient.ndim == 2 else grad_output
        if not in_place:
            return (gradient * factor).to(input_tensor.dtype)
        if gradient.dtype == input_tensor.dtype or gradient.is_cpu:
            return gradient.mul_(factor)
        return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=input_tensor.dtype))  # one GPU pass

    return Gradients(
        x=scale_gradient(gradients.x, inputs.x),
        weight=scale_gradient(gradients.weight, inputs.weight),
        bias=scale_gradient(gradients.bias, inputs.bias),
        target=scale_gradient(gradients.target, inputs.target),
        label_offset=scale_gradient(gradients.label_offset, inputs.label_offset),
        scales=scale_gradient(gradients.scales, inputs.scales),
    )


def unpack_saved_tensors(ctx: Any) -> tuple[LossInputs, tuple[Any, ...]]:
    """Return the inputs, which are always saved first, and the tensors that were saved after them."""
    saved_tensors = ctx.saved_tensors
    return LossInputs(*saved_tensors[:_INPUT_COUNT]), saved_tensors[_INPUT_COUNT:]


def find_loss_node(loss: Tensor) -> Any:
    """Return the `LinearCrossEntropy` node behind `loss`, which `dispatch_loss` returned, or None if there is none.

    The search starts at `loss.grad_fn` and follows each node's first input, skipping up to
    `_MAX_INTERMEDIATE_NODES` nodes of any type.
    """
    node = loss.grad_fn
    for _ in range(_MAX_INTERMEDIATE_NODES + 1):
        if node is None or node.name() == "LinearCrossEntropyBackward":
            return node
        node = node.next_functions[0][0] if node.next_functions else None
    return None


def discard_saved_logits(node: Any) -> None:
    """Free the logits that a `LinearCrossEntropy` node has saved, if possible. Its backward then recomputes them."""
    if node.is_deferred and private_api.discard_saved_tensor(node, _INPUT_COUNT):
        node.logits_metadata = None


def _save_logits(ctx: Any, inputs: LossInputs, saved: SavedForBackward) -> None:
    """Save `inputs` and the logits with `save_for_backward`, for saved-tensor hooks and activation checkpointing.

    The other fields of `saved` have only a few values per row, so they are stored directly on `ctx`.
    """
    ctx.save_for_backward(*inputs, saved.logits, saved.teacher_logits)
    ctx.logits_metadata = storage.get_metadata(saved.logits)
    ctx.teacher_logits_metadata = storage.get_metadata(saved.teacher_logits)
    ctx.saved_without_logits = saved._replace(logits=None, teacher_logits=None)


def _run_deferred_backward(
    ctx: Any, inputs: LossInputs, saved_logits: tuple[Tensor | None, ...], grad_output: Tensor
) -> Gradients:
    logits, teacher_logits = saved_logits
    # A hook or a collective may have wrapped a tensor in a subclass.
    if not storage.are_plain_tensors([*inputs, *saved_logits, grad_output]):
        return compute_differentiable_gradients(inputs, ctx.schedule.spec, grad_output)
    inputs = storage.restore_input_metadata(inputs, ctx.schedule.input_metadata)
    saved = ctx.saved_without_logits._replace(
        logits=_make_writable(logits, ctx.logits_metadata),
        teacher_logits=_make_writable(teacher_logits, ctx.teacher_logits_metadata),
    )
    return ctx.schedule.run_backward(inputs, saved, grad_output)


def _make_writable(logits: Tensor | None, metadata: storage.TensorMetadata | None) -> Tensor | None:
    """Return saved `logits` that backward may overwrite: a copy, if the graph is retained."""
    if logits is None or metadata is None:  # none were saved, or they have been discarded
        return None
    logits = storage.restore_metadata(logits, metadata, "the saved logits").contiguous()
    if private_api.is_graph_retained():
        return logits.clone()
    # If backward is interrupted and run again, autograd's version check then rejects the overwritten logits.
    torch.autograd.graph.increment_version(logits)
    return logits


private_api.disable_compilation(LinearCrossEntropy.backward)
private_api.disable_compilation(compute_backward)
