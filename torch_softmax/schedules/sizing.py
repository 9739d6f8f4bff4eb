"""The dtypes and sizes of the logits that a schedule holds at once.

Sizes follow from fixed byte budgets and never from free memory, so that results are reproducible.
"""

import functools
from typing import NamedTuple

import torch

from ..runtime import memory
from ..runtime.private_api import cpu_has_bfloat16_matmul
from ..runtime.records import LossInputs, LossSpec, count_classes, get_accumulation_dtype

# With up to this many classes, the logits of a cross-entropy are in the accumulation dtype even without
# `upcast_logits`. That costs little, since `memory.allocate_logits` pads each row to 16 elements anyway.
ALWAYS_UPCAST_MAX_CLASSES = 16

has_native_bfloat16 = functools.cache(cpu_has_bfloat16_matmul)


class Precision(NamedTuple):
    operands: torch.dtype  # the dtype of the matmul operands, and so of ŷ − t
    logits: torch.dtype
    teacher: torch.dtype | None  # the dtype of the teacher's operands and logits

    @property
    def bytes_per_logit(self) -> int:
        """The bytes of a chunk's buffers for each logit: the logit, ŷ − t if its dtype differs, and the teacher's."""
        grad_bytes = 0 if self.logits == self.operands else self.operands.itemsize
        return self.logits.itemsize + grad_bytes + (0 if self.teacher is None else self.teacher.itemsize)


def select_chunk_precision(inputs: LossInputs, spec: LossSpec, backend_name: str) -> Precision:
    """Return the dtypes for a schedule that calls the backend's matmul and its row kernel in turn."""

    def select_operand_dtype(dtype: torch.dtype) -> torch.dtype:
        if inputs.weight is None or dtype.itemsize > 2 or not inputs.x.is_cpu or backend_name == "triton":
            return dtype
        # Without hardware support, torch's 16-bit CPU matmuls are 8 to 200 times slower than float32 ones.
        return dtype if dtype == torch.bfloat16 and has_native_bfloat16() else torch.float32

    # A 16-bit Wx is rounded before the bias is added, and the bias may cancel its leading digits. With few classes it
    # costs little to avoid that rounding, as the few-class kernels do.
    has_few_classes = (
        inputs.weight is not None
        and spec.divergence is None
        and count_classes(inputs, spec) <= ALWAYS_UPCAST_MAX_CLASSES
    )
    operand_dtype = select_operand_dtype(spec.dtype)
    return Precision(
        operands=operand_dtype,
        logits=get_accumulation_dtype(spec.dtype) if spec.upcast_logits or has_few_classes else operand_dtype,
        teacher=None if spec.teacher_dtype is None else select_operand_dtype(spec.teacher_dtype),
    )


def get_max_chunk_rows(inputs: LossInputs, spec: LossSpec, precision: Precision, *, saves_logits: bool) -> int:
    """Return the maximum row count of a chunk. With `saves_logits`, the last chunk's logits are saved for backward."""
    if spec.options.chunk_size is not None:
        return spec.options.chunk_size
    feature_count = 0 if inputs.weight is None else inputs.x.shape[1]
    row_bytes = count_classes(inputs, spec) * precision.bytes_per_logit + feature_count * precision.operands.itemsize
    if not inputs.x.is_cpu:
        return max(memory.MIN_GPU_CHUNK_ROWS, memory.GPU_CHUNK_BYTES // row_bytes)
    if saves_logits and spec.divergence is None:
        return max(memory.MIN_CPU_CHUNK_ROWS, memory.CPU_SAVED_LOGITS_BYTES // row_bytes)
    return min(max(memory.MIN_CPU_CHUNK_ROWS, memory.CPU_CHUNK_BYTES // row_bytes), memory.MAX_CPU_CHUNK_ROWS)
