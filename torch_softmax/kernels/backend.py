"""The record in which each backend lists its kernels."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..runtime.records import CrossEntropyKernel, DivergenceKernel, Gradients, LossInputs, Matmul, TopkKernel


class Backend(NamedTuple):
    """The kernels of one backend. If an optional kernel is None or returns None, torch's operators run instead."""

    name: str
    cross_entropy_kernel: CrossEntropyKernel
    divergence_kernel: DivergenceKernel
    matmul: Matmul
    # Multiplies dx, dW and db by a 0-d `grad_output` in one pass, and casts them to the dtypes of the inputs.
    scale_gradients: Callable[[Gradients, Tensor, LossInputs], Gradients | None] | None = None
    topk: TopkKernel | None = None
    reuses_saved_state: bool = False  # whether a saved `SoftmaxState` lets the kernel skip one pass over the row
