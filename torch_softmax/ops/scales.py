"""Folds a temperature into the logit scale and the soft cap, which are the two values that kernels take.

Dividing by a temperature after the cap is the same as dividing both the scale and the cap by it. The kernels compute
the gradients of the divided scale and cap, and autograd propagates them to `logit_scale` or `temperature`.
"""

from typing import Any

import torch
from torch import Tensor

from ..formula import LogitScales
from ..runtime import checks
from ..runtime.records import get_accumulation_dtype


def divide_by_temperature(
    x: Tensor, temperature: Any, model_scales: list[LogitScales]
) -> tuple[list[LogitScales], Tensor | None]:
    """Divide each of `model_scales` by `temperature`, and return (a list of `LogitScales`, a scale tensor).

    If `temperature` or a `logit_scale` is a tensor, the quotients are in the scale tensor, which becomes
    `LossInputs.scales`, and the list only says whether each model has a cap. Otherwise the quotients are in the list,
    and the scale tensor is None.

    `model_scales` must have been checked. A `softcap` of None means no cap.
    """
    temperature = checks.check_temperature(temperature)
    if not any(isinstance(value, Tensor) for value in [temperature, *(scales.logit_scale for scales in model_scales)]):
        return [_divide_scales(scales, temperature) for scales in model_scales], None

    checks.check_tensors(x)
    scalars: list[Tensor] = []
    for scales, prefix in zip(model_scales, ["", "teacher_"]):
        scalars += (
            _to_scalar_tensor(scales.logit_scale, f"{prefix}logit_scale", x),
            _to_scalar_tensor(scales.softcap or 0.0, "softcap", x),
        )
    scale_tensor = torch.stack(scalars).view(len(model_scales), len(LogitScales._fields))
    if isinstance(temperature, Tensor):
        scale_tensor = scale_tensor / _to_scalar_tensor(temperature, "temperature", x)
    elif temperature != 1:
        scale_tensor = scale_tensor / temperature
    return [scales._replace(logit_scale=1.0) for scales in model_scales], scale_tensor


def _divide_scales(scales: LogitScales, temperature: float) -> LogitScales:
    softcap = None if scales.softcap is None else scales.softcap / temperature
    return LogitScales(logit_scale=scales.logit_scale / temperature, softcap=softcap)


def _to_scalar_tensor(value: Any, name: str, x: Tensor) -> Tensor:
    """Return `value` as a 0-d tensor on the device of `x`, without synchronising."""
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=get_accumulation_dtype(x.dtype), device=x.device)
    if value.device != x.device and not value.is_cpu:
        raise ValueError(f"{name} is on {value.device} but x is on {x.device}")
    return value.reshape(()).to(x.device, get_accumulation_dtype(x.dtype), non_blocking=True)
