"""The loss as a custom operator: one opaque node for `torch.compile`, `torch.export`, fake and meta tensors.

Exported programs store an operator's name, its schema and the shapes of its results, so after a release the schema may
only gain optional arguments. It therefore has its own names: `upstream` is `grad_output`, and `sums` is the saved
`SoftmaxState`. `needs`, `stats`, `every_output`, `wide_logits` and `teaching` are `LossSpec`'s `needs_grad`,
`returns_stats`, `returns_all_outputs`, `upcast_logits` and `divergence`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import checks, labels, storage
from ..runtime.records import (
    NO_GRAD,
    OUTPUT_COLUMNS,
    SCALE_COLUMNS,
    STATE_COLUMNS,
    DivergenceOptions,
    Gradients,
    LossInputs,
    LossOptions,
    LossResult,
    LossSpec,
    NeedsGrad,
    RowStatistics,
    SavedForBackward,
    Stats,
    get_accumulation_dtype,
    to_contiguous,
)
from ..schedules import deferral
from ..schedules.base import Schedule
from . import autograd
from .planner import cache_schedule, get_cached_schedule, make_schedule

OPERATOR_NAME = "torch_softmax::sweep_v2"  # on a GPU, it may synchronise to drop the ignored rows
CAPTURABLE_OPERATOR_NAME = "torch_softmax::small_sweep_v2"  # never synchronises, so a CUDA graph can capture it
OPTIONS_SCHEMA = (
    "int ignore_index, str reduction, float label_smoothing, float logit_scale, float? softcap, float z_loss,"
    " SymInt? chunk_size, str? backend"
)
SCHEMA = (
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor target, Tensor? class_weight, Tensor? label_offset,"
    " Tensor? scales, Tensor? teacher_x, Tensor? teacher_weight, Tensor? teacher_bias, Tensor? upstream, Tensor? sums,"
    f" {OPTIONS_SCHEMA}, ScalarType dtype, bool[] needs, bool stats, bool every_output, bool wide_logits,"
    " float[]? teaching, ScalarType? teacher_dtype, Tensor? exclude=None, Tensor? target_classes=None) -> Tensor[]"
)
# The fields of `LossInputs` that are the operator's first arguments. The others are its last, and are optional.
_LEADING_INPUT_COUNT = LossInputs._fields.index("exclude")
_REQUIRED_ARGUMENT_COUNT = _LEADING_INPUT_COUNT + 2 + len(LossOptions._fields) + 7


class OperatorCall(NamedTuple):
    inputs: LossInputs
    spec: LossSpec
    grad_output: Tensor | None = None
    saved_state: Tensor | None = None  # (N, 7), from the forward call


class OperatorResults(NamedTuple):
    """The operator returns these tensors in this order, omitting those that are None.

    The gradients have the accumulation dtype or, in a call with `grad_output`, the dtypes of their inputs.
    """

    loss: Tensor
    statistics: RowStatistics | None
    gradients: Gradients

    def flatten(self) -> list[Tensor]:
        tensors = [self.loss, *(self.statistics or ()), *self.gradients]
        return [tensor for tensor in tensors if tensor is not None]

    @staticmethod
    def unflatten(tensors: list[Tensor], spec: LossSpec) -> "OperatorResults":
        remaining = iter(tensors)
        loss = next(remaining)
        statistics = None
        if spec.returns_stats:
            statistics = RowStatistics(outputs=next(remaining), ranks=next(remaining), state=next(remaining))
        gradients = Gradients._make([next(remaining) if is_needed else None for is_needed in spec.needs_grad])
        return OperatorResults(loss, statistics, gradients)


def compute_loss(inputs: LossInputs, spec: LossSpec) -> tuple[Tensor, Stats | None]:
    # The forward spec requests no gradients if they must be deferred to backward.
    results = call_operator(OperatorCall(inputs, deferral.make_traced_forward_spec(inputs, spec)))
    statistics = results.statistics
    return results.loss, statistics.to_stats() if spec.returns_stats and statistics is not None else None


def call_operator(call: OperatorCall) -> OperatorResults:
    inputs, spec, divergence = call.inputs, call.spec, call.spec.divergence
    # A CUDA graph cannot capture a call that synchronises to drop the ignored rows.
    is_capturable = inputs.x.is_cuda and not labels.is_sync_worthwhile(inputs, spec)
    operator = torch.ops.torch_softmax.small_sweep_v2 if is_capturable else torch.ops.torch_softmax.sweep_v2
    tensors = operator(
        *inputs[:_LEADING_INPUT_COUNT],
        call.grad_output,
        call.saved_state,
        *spec.options,
        dtype=spec.dtype,
        needs=list(spec.needs_grad),
        stats=spec.returns_stats,
        every_output=spec.returns_all_outputs,
        wide_logits=spec.upcast_logits,
        teaching=None if divergence is None else [divergence.beta, divergence.logit_scale, divergence.softcap or 0.0],
        teacher_dtype=spec.teacher_dtype,
        exclude=inputs.exclude,
        target_classes=inputs.target_classes,
    )
    return OperatorResults.unflatten(tensors, spec)


def _parse_arguments(arguments: tuple[Any, ...]) -> OperatorCall:
    """Rebuild the call from `arguments`, which are in the order of `SCHEMA`."""
    inputs = LossInputs(*arguments[:_LEADING_INPUT_COUNT], *arguments[_REQUIRED_ARGUMENT_COUNT:])
    arguments = arguments[:_REQUIRED_ARGUMENT_COUNT]
    grad_output, saved_state, *options = arguments[_LEADING_INPUT_COUNT:-7]
    dtype, needs_grad, returns_stats, returns_all_outputs, upcast_logits, divergence, teacher_dtype = arguments[-7:]
    if divergence:
        beta, logit_scale, softcap = divergence
        divergence = DivergenceOptions(beta, logit_scale, softcap or None)
    spec = LossSpec(
        options=LossOptions._make(options),
        dtype=dtype,
        needs_grad=NeedsGrad._make(needs_grad),
        returns_stats=returns_stats,
        returns_state=returns_stats,
        returns_all_outputs=returns_all_outputs,
        upcast_logits=upcast_logits,
        divergence=divergence or None,
        teacher_dtype=teacher_dtype,
    )
    return OperatorCall(inputs, spec, grad_output, saved_state)


def _run_real(*arguments: Any) -> list[Tensor]:
    call = _parse_arguments(arguments)
    with torch.no_grad():
        result = _run_schedule(call)
    gradients = [
        None if gradient is None else to_contiguous(gradient, _get_gradient_dtype(call, name))
        for name, gradient in zip(Gradients._fields, result.gradients)
    ]
    loss = result.loss
    if call.grad_output is not None:  # backward does not use the loss
        loss = loss.new_zeros(_get_loss_shape(call))
    elif call.spec.returns_all_outputs:  # an operator's results may not share memory
        loss = loss.clone()
    return OperatorResults(loss, result.statistics, Gradients._make(gradients)).flatten()


def _run_schedule(call: OperatorCall) -> LossResult:
    inputs, schedule = _prepare_schedule(call)
    grad_output = storage.make_readable(call.grad_output, "grad_output")
    if call.saved_state is None or grad_output is None:
        return schedule.run_forward(inputs, grad_output)
    state = storage.make_readable(call.saved_state, "the saved softmax state")
    saved = SavedForBackward(state=to_contiguous(state, get_accumulation_dtype(call.spec.dtype)))
    # Forward requested no gradients, so it may have run another schedule, whose logits were rounded differently.
    forward_spec = call.spec._replace(needs_grad=NO_GRAD, returns_stats=True, returns_state=True)
    _, forward_schedule = _prepare_schedule(OperatorCall(inputs, forward_spec))
    if forward_schedule.has_unrounded_logits != schedule.has_unrounded_logits:
        saved = SavedForBackward()
    return LossResult(state.new_empty(()), schedule.run_backward(inputs, saved, grad_output))


def _prepare_schedule(call: OperatorCall) -> tuple[LossInputs, Schedule]:
    """Return the call's inputs in the layout that `LossInputs` documents, and its schedule."""
    inputs, spec = call.inputs, call.spec
    metadata = storage.get_metadata(call.grad_output), storage.get_metadata(call.saved_state)
    key, schedule = get_cached_schedule(inputs, (spec, *metadata))
    if schedule is None:
        _check_call(call)
        inputs = storage.make_inputs_readable(inputs)
    accumulation_dtype = get_accumulation_dtype(spec.dtype)
    inputs = inputs._replace(
        target=to_contiguous(inputs.target, torch.int64) if inputs.target.ndim == 1 else inputs.target,
        class_weight=None if inputs.class_weight is None else to_contiguous(inputs.class_weight, accumulation_dtype),
    )
    if schedule is None:
        schedule = make_schedule(inputs, spec, can_defer=False)
        cache_schedule(key, schedule)
    return inputs, schedule


def _run_fake(*arguments: Any) -> list[Tensor]:
    call = _parse_arguments(arguments)
    inputs, spec = call.inputs, call.spec
    gradients = [
        inputs.x.new_empty(getattr(inputs, name).shape, dtype=_get_gradient_dtype(call, name)) if is_needed else None
        for name, is_needed in zip(NeedsGrad._fields, spec.needs_grad)
    ]
    return OperatorResults(
        loss=inputs.x.new_empty(_get_loss_shape(call), dtype=get_accumulation_dtype(spec.dtype)),
        statistics=RowStatistics.allocate(inputs.x, inputs.x.shape[0], spec, _count_targets(inputs))
        if spec.returns_stats
        else None,
        gradients=Gradients._make(gradients),
    ).flatten()


def _count_targets(inputs: LossInputs) -> int:
    return 0 if inputs.target_classes is None else inputs.target_classes.shape[1]


def _get_loss_shape(call: OperatorCall) -> tuple[int, ...]:
    row_count = call.inputs.x.shape[0]
    if call.spec.returns_all_outputs:
        return row_count, len(OUTPUT_COLUMNS) + _count_targets(call.inputs)
    return (row_count,) if call.spec.options.reduction == "none" else ()


def _get_gradient_dtype(call: OperatorCall, input_name: str) -> torch.dtype:
    if call.grad_output is None:
        return get_accumulation_dtype(call.spec.dtype)
    return getattr(call.inputs, input_name).dtype


def _check_call(call: OperatorCall) -> None:
    """Validate the tensors, which may differ from those with which the program was traced."""
    inputs, spec = call.inputs, call.spec
    checks.check_inputs(inputs, checks.check_options(spec.options))
    if inputs.x.ndim != 2:
        raise ValueError(f"{OPERATOR_NAME} requires x to be a matrix, but its shape is {tuple(inputs.x.shape)}")
    if inputs.weight is None and inputs.bias is not None:
        raise ValueError(f"{OPERATOR_NAME} requires bias to be None if weight is None")
    for name in "x", "weight", "bias", "teacher_x", "teacher_weight", "teacher_bias":
        tensor, dtype = getattr(inputs, name), spec.teacher_dtype if "teacher" in name else spec.dtype
        if tensor is None or tensor.dtype == dtype:
            continue
        # Autocast may have selected a 16-bit dtype for the logits of a float32 head.
        is_autocast = dtype is not None and get_accumulation_dtype(tensor.dtype) == get_accumulation_dtype(dtype)
        if inputs.weight is None or not is_autocast:
            raise TypeError(f"{name} is {tensor.dtype}, but this program was traced for {dtype}")
    for name, tensor, shape in (
        ("grad_output", call.grad_output, _get_loss_shape(call)),
        ("the saved softmax state", call.saved_state, (len(inputs.x), len(STATE_COLUMNS))),
        ("scales", inputs.scales, (1 if spec.divergence is None else 2, len(SCALE_COLUMNS))),
    ):
        if tensor is not None and (tensor.shape != shape or tensor.device != inputs.x.device):
            raise ValueError(
                f"{name} must have shape {shape} on {inputs.x.device}, not {tuple(tensor.shape)} on {tensor.device}"
            )


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    call = _parse_arguments(inputs)  # `inputs` is torch's name for the tuple of all the operator's arguments
    ctx.spec = call.spec
    results = OperatorResults.unflatten(output, call.spec)
    ctx.mark_non_differentiable(*[tensor for tensor in output if tensor is not results.loss])
    ctx.set_materialize_grads(value=False)
    # `_run_schedule` determines which schedule computed a saved state by assuming that it requested no gradients.
    state = None if results.statistics is None or call.spec.needs_grad != NO_GRAD else results.statistics.state
    ctx.save_for_backward(*call.inputs, state, *results.gradients)


def _run_backward(ctx: Any, result_gradients: list[Tensor]) -> tuple[Any, ...]:
    grad_output, *_ = result_gradients
    inputs, (state, *forward_gradients) = autograd.unpack_saved_tensors(ctx)
    needs_input_grad = dict(zip(LossInputs._fields, ctx.needs_input_grad))
    needs_grad = NeedsGrad(**{name: needs_input_grad[name] for name in NeedsGrad._fields})
    spec = ctx.spec._replace(needs_grad=needs_grad, returns_stats=False)

    def run_deferred_backward(grad_output: Tensor) -> Gradients:
        return call_operator(OperatorCall(inputs, spec, grad_output, state)).gradients

    gradients = autograd.compute_backward(
        inputs,
        spec,
        grad_output,
        # When an exported program runs, the set of inputs that require gradients may differ from the traced one.
        forward_gradients=Gradients._make(forward_gradients) if ctx.spec.needs_grad == needs_grad else None,
        may_overwrite=False,
        run_deferred_backward=run_deferred_backward,
    )
    input_gradients = [getattr(gradients, name, None) for name in LossInputs._fields[:_LEADING_INPUT_COUNT]]
    return *input_gradients, *[None] * (len(ctx.needs_input_grad) - len(input_gradients))


def _define_operator(name: str, tags: list[torch.Tag]) -> None:
    # `torch.library.custom_op` would import the whole compiler on its first call, which takes seconds.
    torch.library.define(name, SCHEMA, tags=[torch.Tag.pt2_compliant_tag, *tags])
    torch.library.impl(name, "default", _run_real)
    torch.library.register_fake(name, _run_fake)
    torch.library.register_autograd(name, _run_backward, setup_context=_setup_context)


_define_operator(OPERATOR_NAME, tags=[torch.Tag.cudagraph_unsafe])
_define_operator(CAPTURABLE_OPERATOR_NAME, tags=[])
