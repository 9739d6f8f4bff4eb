"""The three backends, and the function that selects one."""

import functools
import importlib
import warnings

from torch import Tensor
from torch import device as Device

from ..runtime import fork_safety
from .backend import Backend
from .torch import cross_entropy, divergence

TORCH_BACKEND = Backend(
    "torch", cross_entropy.compute_cross_entropy_rows, divergence.compute_divergence_rows, cross_entropy.matmul
)
_DEFAULT_BACKEND_NAMES = {"cpu": "numba", "cuda": "triton"}  # by device type
_BACKEND_PACKAGES = {"numba": ".cpu", "triton": ".gpu"}


def select_backend(name: str | None, x: Tensor) -> Backend:
    """Return the backend called `name` or, if that is None, the fastest that can run on the device of `x`."""
    return _load_backend(name, x.device)


@functools.cache
def _load_backend(name: str | None, device: Device) -> Backend:
    selected_name = name or _DEFAULT_BACKEND_NAMES.get(device.type, "torch")
    if selected_name == "torch":
        return TORCH_BACKEND
    try:
        with fork_safety.block_forks():
            package = importlib.import_module(_BACKEND_PACKAGES[selected_name], __name__)
            reason = package.get_unavailable_reason(device)
    except ImportError as error:
        reason = str(error)
    if reason is None:
        return package.BACKEND
    if name is not None:
        raise RuntimeError(f"backend={name!r} cannot run on {device}: {reason}")
    warnings.warn(
        f"torch_softmax's {selected_name} kernels cannot run on {device}: {reason}. Falling back to torch operators, "
        "which save memory but are slower than F.cross_entropy. Pass backend='torch' to use them without this warning.",
        RuntimeWarning,
        stacklevel=2,
    )
    return TORCH_BACKEND
