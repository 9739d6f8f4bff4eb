"""Validation of the arguments of the public loss functions and of `SoftmaxLinear`.

Most functions raise `TypeError` or `ValueError` and return nothing. Those for scalar options return the checked value.
"""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ..formula import LogitScales
from . import private_api
from .records import (
    NO_GRAD,
    ClassShard,
    LossInputs,
    LossOptions,
    LossSpec,
    NeedsGrad,
    RequestedOutputs,
    get_accumulation_dtype,
)

BACKEND_NAMES = ("torch", "numba", "triton")
AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*AUTOCAST_DTYPES, torch.float64)
_INVALID_TEMPERATURE_MESSAGE = "temperature must be positive and finite"
_INVALID_MASK_MESSAGE = "mask must hold only 0 and 1; to derive it from labels, pass mask=labels != -100"


def check_call(
    inputs: LossInputs, options: LossOptions, requested: RequestedOutputs, shard: ClassShard | None
) -> LossSpec:
    """Check all the arguments of a call, and return its `LossSpec`."""
    options = check_options(options)
    check_inputs(inputs, options, shard)
    x = inputs.x
    if requested.returns_all_outputs and inputs.target.ndim == x.ndim:
        raise ValueError(
            f"target must be labels of shape {_get_shape(x)[:-1]}, "
            f"not probabilities of shape {_get_shape(inputs.target)}"
        )
    requires_grad = {name: getattr(getattr(inputs, name), "requires_grad", False) for name in NeedsGrad._fields}
    return LossSpec(
        options=options,
        dtype=x.dtype if inputs.weight is None else get_logits_dtype(x, inputs.weight, inputs.bias),
        needs_grad=NeedsGrad(**requires_grad) if torch.is_grad_enabled() else NO_GRAD,
        returns_stats=requested.returns_stats,
        shard=shard,
        returns_all_outputs=requested.returns_all_outputs,
        upcast_logits=requested.upcast_logits,
        divergence=requested.divergence,
        teacher_dtype=get_teacher_dtype(inputs),
    )


def check_inputs(inputs: LossInputs, options: LossOptions, shard: ClassShard | None = None) -> None:
    """Check the tensors' types, devices and shapes."""
    x, weight, target = inputs.x, inputs.weight, inputs.target
    if weight is None:
        check_logits(x, target, inputs.class_weight, options, axis=-1)
        return
    check_tensors(x, weight=weight, bias=inputs.bias, target=target, class_weight=inputs.class_weight)
    check_head(x, weight, inputs.bias)
    class_count = weight.shape[0] if shard is None else shard.class_count
    check_per_class("class_weight", inputs.class_weight, class_count)
    check_target(target, x, class_count, options)
    if inputs.label_offset is not None:
        _check_label_offset(inputs.label_offset, x, target)
    if inputs.teacher_x is not None:
        _check_teacher(inputs, inputs.teacher_x)
    if inputs.exclude is not None:
        check_class_list("exclude", inputs.exclude, x)
    if inputs.target_classes is not None:
        check_class_list("target", inputs.target_classes, x)


def check_class_list(name: str, classes: Tensor, x: Tensor) -> None:
    """Check the type and shape of a tensor that holds M class indices for each row of `x`."""
    check_tensors(x, "x", **{name: classes})
    if classes.is_floating_point() or classes.is_complex() or classes.dtype == torch.bool:
        raise TypeError(f"{name} must hold integer class indices, not {classes.dtype}")
    if classes.ndim != x.ndim or classes.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"{name} must have shape (..., M) for x of shape (..., D), but {name} has shape {_get_shape(classes)} and "
            f"x has shape {_get_shape(x)}"
        )


def check_class_indices(name: str, indices: Tensor, *, is_invalid: Tensor, requirement: str) -> None:
    """Raise an IndexError if `is_invalid` is true anywhere, or assert on the device if it cannot be read."""
    if not _can_read_values(indices):
        _assert_async(~is_invalid.any(), f"each class index in {name} {requirement}")
    elif is_invalid.any():
        position = tuple(is_invalid.nonzero()[0].tolist())
        raise IndexError(f"{name} has class {int(indices[position])} at index {position}, but each class {requirement}")


def check_top_count(k: int, class_count: int) -> None:
    if isinstance(k, bool) or not isinstance(k, (Integral, torch.SymInt)):
        raise TypeError(f"k must be an integer, not {k!r}")
    if not 1 <= k <= class_count:
        raise ValueError(f"k must be between 1 and the {class_count} classes, not {k}")


def _check_label_offset(offset: Tensor, x: Tensor, target: Tensor) -> None:
    check_tensors(x, label_offset=offset)
    if target.ndim == x.ndim:
        raise ValueError(f"label_offset must be None with soft targets, and target has shape {_get_shape(target)}")
    if not offset.is_floating_point():
        raise TypeError(f"label_offset must be floating point, not {offset.dtype}")
    _check_per_row("label_offset", offset, x)


def _check_per_row(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.shape != x.shape[:-1]:
        raise ValueError(f"{name} must have shape x.shape[:-1] = {_get_shape(x)[:-1]}, not {_get_shape(tensor)}")


def check_mask(mask: Tensor, x: Tensor) -> None:
    check_tensors(x, mask=mask)
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(f"mask must be boolean or integer, not {mask.dtype}; to weight rows, use reduction='none'")
    _check_per_row("mask", mask, x)
    if mask.dtype != torch.bool:
        is_binary = ((mask == 0) | (mask == 1)).all()
        if not _can_read_values(mask):
            _assert_async(is_binary, _INVALID_MASK_MESSAGE)
        elif not is_binary:
            raise ValueError(_INVALID_MASK_MESSAGE)


def _check_teacher(inputs: LossInputs, teacher_x: Tensor) -> None:
    x = inputs.x
    check_tensors(x, teacher_x=teacher_x, teacher_weight=inputs.teacher_weight, teacher_bias=inputs.teacher_bias)
    check_tensors(teacher_x, "teacher_x")
    check_teacher_head(inputs)
    if teacher_x.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            "teacher_x.shape[:-1] must equal x.shape[:-1], "
            f"but teacher_x has shape {_get_shape(teacher_x)} and x has shape {_get_shape(x)}"
        )
    if get_accumulation_dtype(teacher_x.dtype) != get_accumulation_dtype(x.dtype):
        raise TypeError(f"teacher_x is {teacher_x.dtype} but x is {x.dtype}; both or neither must be float64")


def check_teacher_head(inputs: LossInputs) -> None:
    weight, teacher_weight = inputs.weight, inputs.teacher_weight
    assert weight is not None and inputs.teacher_x is not None and teacher_weight is not None
    check_head(inputs.teacher_x, teacher_weight, inputs.teacher_bias, prefix="teacher_")
    if teacher_weight.shape[0] != weight.shape[0]:
        raise ValueError(
            f"teacher_weight.shape[0] must equal weight.shape[0], but the teacher has {teacher_weight.shape[0]} "
            f"classes and the student has {weight.shape[0]}; if the extra classes are padding, slice them off"
        )


def get_teacher_dtype(inputs: LossInputs) -> torch.dtype | None:
    """Return the dtype of the teacher's logits, or None if there is no teacher."""
    if inputs.teacher_x is None or inputs.teacher_weight is None:
        return None
    return get_logits_dtype(inputs.teacher_x, inputs.teacher_weight, inputs.teacher_bias, prefix="teacher_")


def check_logits(logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions, axis: int) -> None:
    """Check the arguments of `cross_entropy`, whose classes are in dimension `axis`."""
    check_tensors(logits, "logits", target=target)
    if weight is not None:
        check_tensors(logits, "logits", weight=weight)
    axis = min(axis, logits.ndim - 1)
    if logits.ndim == 0 or logits.shape[axis] == 0:
        raise ValueError(f"logits must have at least one class, but has shape {_get_shape(logits)}")
    check_per_class("weight", weight, logits.shape[axis])
    check_target(target, logits, logits.shape[axis], options, name="logits", axis=axis)


def check_options(options: LossOptions) -> LossOptions:
    """Check `options`, and return a copy whose numbers are Python ints and floats. A tensor `logit_scale` is kept."""
    if options.reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {options.reduction!r}")
    if options.backend is not None and options.backend not in BACKEND_NAMES:
        raise ValueError(f"backend must be one of {BACKEND_NAMES} or None, not {options.backend!r}")
    smoothing = _check_number("label_smoothing", options.label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {smoothing}")
    scale, softcap = check_scales(options.logit_scale, options.softcap)
    z_loss = _check_number("z_loss", options.z_loss)
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and at least 0, not {z_loss}")
    return LossOptions(
        ignore_index=_check_ignore_index(options.ignore_index),
        reduction=options.reduction,
        label_smoothing=smoothing,
        logit_scale=scale,
        softcap=softcap,
        z_loss=z_loss,
        chunk_size=None if options.chunk_size is None else _check_chunk_size(options.chunk_size),
        backend=options.backend,
    )


def check_scales(scale: Any, softcap: float | None, *, prefix: str = "") -> LogitScales:
    scale = _check_number_or_tensor(f"{prefix}logit_scale", scale)
    if not isinstance(scale, Tensor) and not -math.inf < scale < math.inf:
        raise ValueError(f"{prefix}logit_scale must be finite, not {scale}")
    softcap = None if softcap is None else _check_number(f"{prefix}softcap", softcap)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"{prefix}softcap must be positive and finite, or None, not {softcap}")
    return LogitScales(logit_scale=scale, softcap=softcap)


def check_temperature(temperature: Any) -> Any:
    temperature = _check_number_or_tensor("temperature", temperature)
    value = temperature
    if isinstance(temperature, Tensor):
        if not _can_read_values(temperature):
            _assert_async((temperature > 0) & (temperature < math.inf), _INVALID_TEMPERATURE_MESSAGE)
            return temperature
        value = temperature.item()
    if not 0 < value < math.inf:
        raise ValueError(f"{_INVALID_TEMPERATURE_MESSAGE}, not {value}")
    return temperature


def _can_read_values(tensor: Tensor) -> bool:
    """Return whether the values of `tensor` can be read now, without tracing or synchronising."""
    return tensor.is_cpu and not (
        torch.compiler.is_compiling() or private_api.is_tracer_active() or private_api.is_transform_active()
    )


def _assert_async(condition: Tensor, message: str) -> None:
    if not private_api.is_transform_active():  # `vmap` has no batching rule for the assertion
        private_api.assert_on_device(condition, message)


def check_beta(beta: float) -> float:
    beta = _check_number("beta", beta)
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be between 0 and 1, not {beta}")
    return beta


def _check_number_or_tensor(name: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return _check_number(name, value)
    if _check_dense(name, value).numel() != 1:  # any shape is allowed, since FSDP2 rejects 0-d parameters
        raise ValueError(f"{name} must be a single value, but has shape {_get_shape(value)}")
    if value.is_complex():
        raise TypeError(f"{name} must be real, not {value.dtype}")
    return value


def _check_ignore_index(value: int) -> int:
    if type(value) is not int and not isinstance(value, (Integral, torch.SymInt)):
        raise TypeError(f"ignore_index must be an integer, not {value!r}")
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"ignore_index must fit in int64, but it is {value}")
    return int(value)


def _check_chunk_size(value: int) -> int:
    if not (isinstance(value, (Integral, torch.SymInt)) and int(value) > 0):
        raise ValueError(f"chunk_size must be a positive integer or None, not {value!r}")
    return int(value)


def _check_number(name: str, value: float) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, (Real, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def check_tensors(x: Tensor, name: str = "x", **others: Tensor | None) -> None:
    """Check that `x`, called `name` in errors, is a dense float tensor, and `others` are dense and on its device.

    Of `others`, only `bias`, `class_weight` and `teacher_bias` may be None.
    """
    _check_dense(name, x)
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {x.dtype}")
    for other_name, tensor in others.items():
        if tensor is None and other_name in ("bias", "class_weight", "teacher_bias"):
            continue
        device = _check_dense(other_name, tensor).device
        if device != x.device:
            raise ValueError(f"{other_name} is on {device} but {name} is on {x.device}")


def _check_dense(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        layout = "a nested tensor" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} must be dense, not {layout}")
    return tensor


def check_head(x: Tensor, weight: Tensor, bias: Tensor | None, *, prefix: str = "") -> None:
    """Check the shapes of a linear layer's arguments. In error messages, `prefix` precedes each name."""
    if weight.ndim != 2 or weight.shape[0] == 0:
        raise ValueError(
            f"{prefix}weight must have shape (classes, features) with at least one class, not {_get_shape(weight)}"
        )
    if x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{prefix}x.shape[-1] must equal {prefix}weight.shape[1] ({weight.shape[1]} features), "
            f"but {prefix}x has shape {_get_shape(x)} and {prefix}weight has shape {_get_shape(weight)}"
        )
    check_per_class(f"{prefix}bias", bias, weight.shape[0])


def get_logits_dtype(x: Tensor, weight: Tensor, bias: Tensor | None, *, prefix: str = "") -> torch.dtype:
    """Return the dtype of `F.linear(x, weight, bias)`, with autocast applied. Raise if the dtypes conflict."""
    device_type = "cpu" if x.is_cpu else x.device.type
    is_autocast = device_type != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device_type)
    for name, tensor in ("weight", weight), ("bias", bias):
        if tensor is not None and tensor.dtype != x.dtype and not (is_autocast and tensor.dtype in AUTOCAST_DTYPES):
            raise TypeError(
                f"{prefix}{name} is {tensor.dtype} but {prefix}x is {x.dtype}; "
                "cast them to the same dtype, or use torch.autocast"
            )
    return torch.get_autocast_dtype(device_type) if is_autocast else x.dtype


def check_per_class(name: str, tensor: Tensor | None, class_count: int) -> None:
    if tensor is not None and tensor.shape != (class_count,):
        raise ValueError(
            f"{name} must have one value for each of the {class_count} classes, but has shape {_get_shape(tensor)}"
        )


def check_target(
    target: Tensor, x: Tensor, class_count: int, options: LossOptions, *, name: str = "x", axis: int = -1
) -> None:
    """Check the labels or soft targets. `axis` is the dimension of `x` that holds the features or classes."""
    axis %= x.ndim
    leading_shape, trailing_shape = x.shape[:axis], x.shape[axis + 1 :]
    if target.is_complex():
        raise TypeError(f"target must hold integer labels or real probabilities, not {target.dtype}")
    label_shape = (*leading_shape, *trailing_shape)
    soft_target_shape = (*leading_shape, class_count, *trailing_shape)
    if target.shape == label_shape:
        if target.is_floating_point():
            raise TypeError(
                f"target has the shape of labels, {_get_shape(target)}, so it must be integer, not {target.dtype}"
            )
        return
    if target.shape == soft_target_shape:
        if options.ignore_index >= 0:
            raise ValueError(f"ignore_index must be negative with soft targets, not {options.ignore_index}")
        return
    shapes = f"({name} has shape {_get_shape(x)}, target has shape {_get_shape(target)})"
    row_count = math.prod(label_shape)
    if target.ndim == x.ndim - 1 and target.numel() != row_count:
        raise ValueError(f"target has {target.numel()} labels but {name} has {row_count} rows {shapes}")
    raise ValueError(
        f"target must be labels of shape {label_shape} or probabilities of shape {soft_target_shape} {shapes}"
    )


def _get_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)
