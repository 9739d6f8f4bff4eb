"""Temporary overrides of torch's global settings, so that the trainer's results do not depend on those settings."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

Restore = Callable[[], None]
_MATMUL_BACKENDS: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


class _ProcessWideOverride(contextlib.ContextDecorator):
    """A context manager that applies an override when the first thread enters, and reverts it when the last exits."""

    def __init__(self, apply: Callable[[], Restore | None]) -> None:
        """`apply` returns the function that reverts the override, or None if it changed nothing."""
        self._apply = apply
        self._restore: Restore | None = None
        self._lock = threading.Lock()
        self._entry_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._restore = self._apply()
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0 and self._restore is not None:
                self._restore()


def _set_full_matmul_precision() -> Restore | None:
    """Disable TF32 and bfloat16 rounding in float32 matmuls, in both of torch's APIs for that setting."""
    saved_precisions = [backend.fp32_precision for backend in _MATMUL_BACKENDS]
    if {"none", "ieee"}.issuperset(saved_precisions):
        return None
    saved_legacy_precision = _get_legacy_matmul_precision()
    torch.set_float32_matmul_precision("highest")

    def restore() -> None:
        torch.set_float32_matmul_precision(saved_legacy_precision)
        for backend, precision in zip(_MATMUL_BACKENDS, saved_precisions):
            backend.fp32_precision = "none"  # inherits from `torch.backends.fp32_precision`
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision

    return restore


def _get_legacy_matmul_precision() -> str:
    """Return the value last passed to `torch.set_float32_matmul_precision`, as far as it can be read.

    Each getter of that older API raises if the newer `fp32_precision` setting contradicts it.
    """
    with contextlib.suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        return "high" if torch.backends.cuda.matmul.allow_tf32 else "highest"
    return "highest"


def _set_float32_default_dtype() -> Restore | None:
    saved_dtype = torch.get_default_dtype()
    if saved_dtype == torch.float32:
        return None
    torch.set_default_dtype(torch.float32)
    return functools.partial(torch.set_default_dtype, saved_dtype)


_full_matmul_precision = _ProcessWideOverride(_set_full_matmul_precision)
# Only third-party code, such as a backbone's constructor and transforms, needs this. Our calls pass explicit dtypes.
use_float32_default_dtype = _ProcessWideOverride(_set_float32_default_dtype)


def use_default_settings[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate `function` to run with the CPU as the default device, without autocast, and with full float32 matmuls.

    torch has no thread-local matmul precision, so other threads see that override too.
    """

    @functools.wraps(function)
    def run_with_default_settings(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        autocast_devices = [device_type for device_type in ("cpu", "cuda") if torch.is_autocast_enabled(device_type)]
        has_other_device = torch.get_default_device().type != "cpu"
        with _full_matmul_precision:
            if not (autocast_devices or has_other_device):
                return function(*args, **kwargs)
            with contextlib.ExitStack() as overrides:
                if has_other_device:  # only if necessary, since a `torch.device` context slows every torch call
                    overrides.enter_context(torch.device("cpu"))
                for device_type in autocast_devices:
                    overrides.enter_context(torch.autocast(device_type, enabled=False))
                return function(*args, **kwargs)

    return run_with_default_settings
