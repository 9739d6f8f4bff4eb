"""The Triton backend, for NVIDIA GPUs. cuBLAS computes the large matmuls."""

import os
import shutil

import torch
import triton
import triton.language as tl

from ..backend import Backend
from ..torch import cross_entropy
from .common import IS_INTERPRETED
from .gradient_scaling import scale_gradients
from .launcher import FP_FUSION_OPTIONS
from .row_launch import compute_cross_entropy_rows, compute_divergence_rows

BACKEND = Backend(
    "triton",
    compute_cross_entropy_rows,
    compute_divergence_rows,
    cross_entropy.matmul,
    scale_gradients,
    reuses_saved_state=True,  # a `SoftmaxState` that forward saved lets backward skip one pass over each row
)


def get_unavailable_reason(device: torch.device) -> str | None:
    """Return the reason why this backend cannot run on `device`, or None if it can."""
    if IS_INTERPRETED:
        return None
    if device.type != "cuda":
        return "Triton requires CUDA tensors, or CPU tensors if TRITON_INTERPRET=1 was set before it was imported"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels require an NVIDIA GPU of compute capability 8.0 or later"
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        return "Triton requires a C compiler, but neither gcc nor clang was found"
    try:
        with torch.cuda.device(device):
            # This builds Triton's driver module, and compiles a kernel for this GPU.
            _probe_kernel.warmup(torch.float32, grid=(1,), **FP_FUSION_OPTIONS)
    except torch.OutOfMemoryError:  # may be transient, so it must not be returned: the caller caches the reason
        raise
    except Exception as error:  # Triton propagates any exception from its toolchain
        cause = " ".join(str(error).split())[-300:]
        return (
            f"Triton {triton.__version__} cannot compile a kernel; it requires Python.h and a GPU that it supports "
            f"({cause})"
        )
    return None


@triton.jit
def _probe_kernel(out_ptr: tl.tensor) -> None:
    tl.store(out_ptr, 0)
