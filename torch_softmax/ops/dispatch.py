"""Dispatches a call of a public loss function to one of three implementations.

Nearly every call runs a schedule, through `autograd.LinearCrossEntropy`. The compiler gets the custom operator
instead, and whatever cannot trace a kernel, such as `torch.func`, gets plain torch operators.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..formula import LogitScales
from ..kernels.torch import differentiable
from ..migrations import operator_v1  # noqa: F401 (it registers an operator)
from ..runtime import checks, private_api, storage
from ..runtime.records import (
    NO_GRAD,
    ClassShard,
    LossInputs,
    LossOptions,
    LossSpec,
    RequestedOutputs,
    RowStatistics,
    Stats,
    count_classes,
    get_accumulation_dtype,
    to_contiguous,
)
from ..schedules.base import Schedule
from . import custom_op, scales
from .autograd import LinearCrossEntropy
from .class_lists import normalize_exclude
from .planner import cache_schedule, get_cached_schedule, make_schedule

_apply_function = private_api.make_direct_apply(LinearCrossEntropy)  # a faster `LinearCrossEntropy.apply`


def dispatch_loss(
    inputs: LossInputs, options: LossOptions, requested: RequestedOutputs, shard: ClassShard | None = None
) -> tuple[Tensor, Stats | None]:
    """Validate `inputs` and `options`, and return the loss, with the statistics if they are `requested`."""
    if type(options.logit_scale) is not float and isinstance(options.logit_scale, Tensor):
        options, scale_tensor = apply_temperature(inputs.x, options, temperature=1.0)
        inputs = inputs._replace(scales=scale_tensor)
    is_eager = storage.are_eager_tensors(inputs)  # no tensor subclass, and no active compiler, transform or tracer
    key, schedule = get_cached_schedule(inputs, (*options, requested)) if is_eager and shard is None else (None, None)
    if schedule is not None:
        spec = schedule.spec
    elif is_dtensor(inputs.x) or is_dtensor(inputs.weight):
        return _dispatch_dtensors(inputs, options, requested)
    else:
        spec = checks.check_call(inputs, options, requested, shard)

    x = inputs.x
    if is_eager and schedule is None:
        inputs = storage.make_inputs_readable(inputs)  # for a kernel, which reads through the data pointers
    inputs = _flatten_inputs(inputs, spec)
    if schedule is None and is_eager and not (x.is_meta or _trains_class_weights(inputs)):
        schedule = make_schedule(inputs, spec, can_defer=True)
        cache_schedule(key, schedule)

    loss, stats = _run_traceable(inputs, spec) if schedule is None else _run_schedule(inputs, schedule)
    return (loss, stats) if x.ndim == 2 else _unflatten_results(loss, stats, x.shape[:-1], spec)


def apply_temperature(
    x: Tensor, options: LossOptions, *, temperature: float | Tensor
) -> tuple[LossOptions, Tensor | None]:
    """Divide `options.logit_scale` and `options.softcap` by `temperature`, and return the options and a scale tensor.

    If `temperature` or `logit_scale` is a tensor, the quotients are in the scale tensor, which becomes
    `LossInputs.scales`. Otherwise they are in the options, and the scale tensor is None.
    """
    options = checks.check_options(options)
    model_scales = LogitScales(gather_full_tensor(options.logit_scale), options.softcap)
    [divided], scale_tensor = scales.divide_by_temperature(x, gather_full_tensor(temperature), [model_scales])
    return options._replace(logit_scale=divided.logit_scale, softcap=divided.softcap), scale_tensor


def _run_schedule(inputs: LossInputs, schedule: Schedule) -> tuple[Tensor, Stats | None]:
    if schedule.spec.needs_grad == NO_GRAD:
        result = schedule.run_forward(inputs)
        loss, statistics = result.loss, result.statistics
    else:
        statistics_out: list[RowStatistics | None] = []
        loss = _apply_function(
            inputs.x,
            inputs.weight,
            inputs.bias,
            inputs.target,
            inputs.label_offset,
            inputs.scales,
            inputs,
            schedule,
            statistics_out,
        )
        statistics = statistics_out.pop()
    return loss, None if statistics is None else statistics.to_stats()


def _run_traceable(inputs: LossInputs, spec: LossSpec) -> tuple[Tensor, Stats | None]:
    """Compute the loss with the custom operator or with plain torch operators."""
    x = inputs.x
    if private_api.is_transform_active() or _trains_class_weights(inputs):
        return differentiable.compute_loss(inputs, spec)
    has_no_data = x.is_meta or isinstance(x, private_api.FakeTensor)
    if torch.compiler.is_compiling() or has_no_data or private_api.is_tracer_active():
        return custom_op.compute_loss(inputs, spec)
    return differentiable.compute_loss(inputs, spec)  # a kernel cannot interpret the storage of a tensor subclass


def _trains_class_weights(inputs: LossInputs) -> bool:
    return inputs.class_weight is not None and inputs.class_weight.requires_grad


def _flatten_inputs(inputs: LossInputs, spec: LossSpec) -> LossInputs:
    """Return `inputs` in the shapes and dtypes that `LossInputs` documents."""
    x, target, class_weight = inputs.x, inputs.target, inputs.class_weight
    is_flat = x.ndim == 2 and class_weight is None and target.dtype == torch.int64 and target.is_contiguous()
    if is_flat and inputs.exclude is None:
        return inputs
    has_soft_targets = target.ndim == x.ndim
    if x.ndim != 2:
        row_count = math.prod(x.shape[:-1])
        x = x.reshape(row_count, x.shape[-1])
        target = target.reshape(row_count, target.shape[-1]) if has_soft_targets else target.reshape(row_count)
        if inputs.label_offset is not None:
            inputs = inputs._replace(label_offset=inputs.label_offset.reshape(row_count))
        if inputs.teacher_x is not None:
            inputs = inputs._replace(teacher_x=inputs.teacher_x.reshape(row_count, inputs.teacher_x.shape[-1]))
        if (classes := inputs.target_classes) is not None:
            inputs = inputs._replace(target_classes=classes.reshape(row_count, classes.shape[-1]))
    if not has_soft_targets:
        target = to_contiguous(target, torch.int64)
    if class_weight is not None:
        class_weight = to_contiguous(class_weight, get_accumulation_dtype(spec.dtype))
    exclude = inputs.exclude
    if exclude is not None:
        kept_classes = inputs.target_classes
        if kept_classes is None and not has_soft_targets:
            kept_classes = target[:, None]
        exclude = exclude.reshape(x.shape[0], exclude.shape[-1])
        exclude = normalize_exclude(exclude, kept_classes, count_classes(inputs, spec))
    return inputs._replace(x=x, target=target, class_weight=class_weight, exclude=exclude)


def _unflatten_results(
    loss: Tensor, stats: Stats | None, batch_shape: torch.Size, spec: LossSpec
) -> tuple[Tensor, Stats | None]:
    """Reshape the per-row results to the caller's `batch_shape`."""
    if spec.returns_all_outputs:
        loss = loss.reshape(*batch_shape, loss.shape[-1])
    elif spec.options.reduction == "none":
        loss = loss.reshape(batch_shape).clone()  # FSDP2 loses its hooks on an output that is a view
    if stats is not None:
        stats = Stats._make([tensor.reshape((*batch_shape, *tensor.shape[1:])) for tensor in stats])
    return loss, stats


def _dispatch_dtensors(
    inputs: LossInputs, options: LossOptions, requested: RequestedOutputs
) -> tuple[Tensor, Stats | None]:
    """Return the full loss on every rank, as a DTensor if x is one."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_dispatch_dtensors)(inputs, options, requested)
    from . import shards  # imported here, since torch.distributed.tensor takes a second to import

    local_inputs, shard = shards.to_local(inputs)
    loss, stats = dispatch_loss(local_inputs, options, requested, shard)
    return shards.replicate_like_input(loss, inputs), stats


def is_dtensor(tensor: object) -> bool:
    """Return whether `tensor` is a DTensor, without importing that class."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


def gather_full_tensor(value: Any) -> Any:
    """Return all the values of a DTensor as a plain tensor, and any other `value` unchanged."""
    if not is_dtensor(value):
        return value
    from . import shards

    return shards.gather_dtensor(value)


def replicate_like(tensor: Tensor, like: Any) -> Tensor:
    """Return `tensor` as a replicated DTensor if `like` is a DTensor, and otherwise unchanged."""
    return like.from_local(tensor, like.device_mesh) if is_dtensor(like) and not is_dtensor(tensor) else tensor
