"""The "bare GEMMs" baseline, which runs only the matmuls of a benchmark case, into preallocated buffers."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from cases import IGNORE_INDEX, HeadInputs
from measure import StepFunction
from torch import Tensor

from torch_softmax import kernels
from torch_softmax.runtime.integers import round_up


class MatmulOperands(NamedTuple):
    out: Tensor
    left: Tensor
    right: Tensor


def create_gemm_steps(
    inputs: HeadInputs, *, is_16_bit_slow: bool, logit_matmul_count: int = 1
) -> dict[str, StepFunction]:
    """Return a step for each matmul implementation and dtype that could be the fastest.

    The keys differ from every peer's name, so the steps can be timed in one dict with the peers' steps.

    Args:
        is_16_bit_slow: whether this CPU's 16-bit matmuls are slow, so that only float32 is timed. Ignored on CUDA.
        logit_matmul_count: the number of times that the loss computes logits.
    """
    if inputs.x.is_cuda:
        dtypes = {inputs.x.dtype}
    elif is_16_bit_slow:
        dtypes = {torch.float32}
    else:
        dtypes = {torch.float32, inputs.x.dtype}
    # `name=None` selects the default backend for `x`. If both backends have the same matmul, the set keeps one.
    matmul_functions = {kernels.TORCH_BACKEND.matmul, kernels.select_backend(name=None, x=inputs.x).matmul}

    steps = []
    for dtype in dtypes:
        operand_list = _allocate_operands(inputs, dtype, logit_matmul_count)
        steps += [functools.partial(_run_matmuls, matmul, operand_list) for matmul in matmul_functions]
    return {f"bare GEMMs {index}": step for index, step in enumerate(steps)}


def _allocate_operands(inputs: HeadInputs, dtype: torch.dtype, logit_matmul_count: int) -> list[MatmulOperands]:
    x = inputs.x.detach()[inputs.labels != IGNORE_INDEX].to(dtype)
    weight = inputs.weight.detach().to(dtype)
    class_count = len(weight)
    aligned_class_count = round_up(class_count, 16)
    logits = x.new_empty(len(x), aligned_class_count)[:, :class_count]

    operand_list = [MatmulOperands(out=logits, left=x, right=weight.T)] * logit_matmul_count
    if inputs.x.requires_grad:
        operand_list.append(MatmulOperands(out=torch.empty_like(x), left=logits, right=weight))
    if inputs.weight.requires_grad:
        operand_list.append(MatmulOperands(out=torch.empty_like(weight), left=logits.T, right=x))
    return operand_list


def _run_matmuls(matmul: Callable, operand_list: list[MatmulOperands]) -> None:
    for operands in operand_list:
        matmul(operands.out, operands.left, operands.right, add=False)
