"""Steps that run our loss on one particular schedule, so that the schedules can be timed side by side."""

import functools

import torch
from cases import HeadInputs, compute_fused_loss
from measure import StepFunction

from torch_softmax import kernels, schedules
from torch_softmax.ops import planner
from torch_softmax.runtime.records import LossInputs, LossOptions, LossSpec, NeedsGrad
from torch_softmax.schedules.base import Schedule


def describe_call(inputs: HeadInputs) -> tuple[LossInputs, LossSpec]:
    has_bias_grad = inputs.bias is not None and inputs.bias.requires_grad
    needs_grad = NeedsGrad(x=inputs.x.requires_grad, weight=inputs.weight.requires_grad, bias=has_bias_grad)
    return LossInputs(*inputs), LossSpec(LossOptions(), inputs.x.dtype, needs_grad)


def get_default_schedule_name(inputs: HeadInputs, backend: str | None = None) -> str:
    backend_name = kernels.select_backend(backend, inputs.x).name
    return schedules.select_schedule(*describe_call(inputs), backend_name).__name__


def create_schedule_steps(inputs: HeadInputs, backend: str | None = None) -> dict[str, StepFunction]:
    """Return a training step for each schedule that supports the call, by class name."""
    paths = schedules.SCHEDULES[kernels.select_backend(backend, inputs.x).name]
    step = inputs.create_step(functools.partial(compute_fused_loss, backend=backend))
    return {
        schedule.__name__: functools.partial(_run_on_schedule, step, schedule, schedule_cache={})
        for schedule in map(schedules.load_schedule, paths)
        if schedule.supports(*describe_call(inputs))
    }


def _run_on_schedule(step: StepFunction, schedule: type[Schedule], schedule_cache: dict) -> list[torch.Tensor]:
    originals = schedules.select_schedule, planner.schedule_cache
    schedules.select_schedule, planner.schedule_cache = lambda *_: schedule, schedule_cache
    try:
        return step()
    finally:
        schedules.select_schedule, planner.schedule_cache = originals
