"""The Numba backend, for the CPU.

Conventions of this package:

- A kernel takes one argument, `args`: a pointer to a C structure (`kernel_args.py`). It runs in phases, and each phase
  is split into tasks that threads claim (`threads.py`).
- The row kernel (`cross_entropy.py`) starts from the logits. A fused kernel starts from x and W, and runs the matmuls
  too.
- Outside the matmul code, `n` indexes the rows of the batch, `r` the rows of the logits, `k` the classes and `d` the
  features. In `topk.py`, `k` is the number of classes to select.
- As in `formula.py`, `z` is the logits after the bias, scale and soft cap, m is a row's maximum z, `t` is the target,
  and q is the target without class weights or smoothing.
- A `*_stride` is in elements and a `*_byte_stride` in bytes. An `*_offset` into scratch memory is in bytes.
- Compiled code writes ceiling division as `-(-a // b)`, because `ceil_div` is not compiled. It may pass booleans by
  position, because Numba has no keyword-only parameters.
"""

import numba
import torch

from ..backend import Backend
from .cross_entropy import compute_cross_entropy_rows
from .divergence import compute_divergence_rows
from .gemm import matmul
from .topk import update_top_logits

BACKEND = Backend("numba", compute_cross_entropy_rows, compute_divergence_rows, matmul, topk=update_top_logits)


def get_unavailable_reason(device: torch.device) -> str | None:
    """Return why this backend cannot run on `device`, or None if it can."""
    if device.type != "cpu":
        return "it requires CPU tensors"
    return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None
