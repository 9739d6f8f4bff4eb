"""Selects and prepares the schedule of a call, and caches it: checks and planning take longer than a small kernel."""

from collections.abc import Hashable

import torch

from .. import kernels, schedules
from ..runtime.records import LossInputs, LossSpec
from ..runtime.storage import are_readable
from ..schedules.base import Schedule

MAX_CACHED_SCHEDULES = 1024

schedule_cache: dict[Hashable, Schedule] = {}


def make_schedule(inputs: LossInputs, spec: LossSpec, *, can_defer: bool) -> Schedule:
    """Return a schedule for calls with this `spec` and with tensors of the shapes and dtypes of `inputs`.

    `can_defer` is whether the schedule may leave the gradients to a later `run_backward` call.
    """
    backend = kernels.select_backend(spec.options.backend, inputs.x)
    return schedules.select_schedule(inputs, spec, backend.name)(inputs, spec, backend, can_defer=can_defer)


def get_cached_schedule(inputs: LossInputs, arguments: tuple[object, ...]) -> tuple[Hashable, Schedule | None]:
    """Return the cache key of a call, and its schedule if one is cached.

    `arguments` are the call's arguments other than `inputs`. The key holds everything on which the checks and the
    schedule depend. The key is None if `are_readable(inputs)` is False, so a cache hit implies readable tensors.
    """
    x = inputs.x
    device_type = "cpu" if x is None or x.is_cpu or x.is_meta else x.device.type
    autocast_dtype = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    # The key includes the types because `ignore_index=-100.0` is invalid, although it equals the valid −100.
    key_items = [*arguments, *map(type, arguments), autocast_dtype, torch.is_grad_enabled(), torch.get_num_threads()]
    try:
        if not are_readable(inputs):
            return None, None
        for tensor in inputs:
            if tensor is None:
                key_items.append(None)
            else:
                key_items += tensor.shape, tensor.dtype, tensor.is_cpu or tensor.device, tensor.requires_grad
        key_items.append(inputs.weight is None or inputs.weight.is_contiguous())
        key = tuple(key_items)
        return key, schedule_cache.get(key)
    except (RuntimeError, TypeError):  # a sparse or nested tensor, or an unhashable argument such as a list
        return None, None


def cache_schedule(key: Hashable, schedule: Schedule) -> None:
    """Clear the cache if it is full, and store `schedule` unless `key` is None."""
    if len(schedule_cache) >= MAX_CACHED_SCHEDULES:
        schedule_cache.clear()
    if key is not None:
        schedule_cache[key] = schedule
