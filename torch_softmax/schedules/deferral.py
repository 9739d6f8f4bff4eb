"""Decides whether forward computes the gradients or defers them to backward, for every schedule and caller.

Forward usually computes the gradients, while each chunk's logits are in memory. To defer them is to save the logits
(or the softmax state) instead. A call has N rows, D features and K classes, and the rule depends on the matmul dtype:

- In float32 or float64, forward defers roughly if N ≤ D, because the (N, K) logits are then no larger than the (K, D)
  dW. So GPT-2's head, with D = 768, computes its gradients in forward for 2048 rows, and in backward for 512. Small
  gradients (`SMALL_DW_MAX_BYTES`, `SMALL_DX_MAX_BYTES`) are computed in forward even if N ≤ D.
- In a 16-bit dtype, forward also defers whenever the rows fit in one chunk, and with a 16-bit W that limit
  is up to 2·D rows higher.

`must_defer_gradients` identifies the calls that are deferred for any N.
"""

import sys
from typing import NamedTuple

from ..runtime import memory
from ..runtime.memory import MIB
from ..runtime.records import NO_GRAD, LossInputs, LossSpec, count_classes, get_accumulation_dtype
from .sizing import Precision

MAX_UNBLOCKED_CLASSES = 4096  # `ClassBlocks` is selected only for calls with more classes than this
# A float32 dW up to this size stays in a GPU's cache. Rereading it for each row chunk then costs less than the many
# kernel launches of class blocks.
GPU_CACHED_DW_MAX_BYTES = 16 * MIB
# If dW and dx are both within these sizes, the memory reduction from deferring does not justify a second pass over
# the logits. The limit for dx is higher because dx has the shape of x, which stays in memory anyway.
SMALL_DW_MAX_BYTES = MIB
SMALL_DX_MAX_BYTES = 16 * MIB
# Special values for the fields of `DeferralLimits`, which are tested as `row_count <= limit`.
DISABLED_ROW_LIMIT = -1  # the test is false for every call, even one with 0 rows
UNLIMITED_ROWS = sys.maxsize  # the test is true for every call


class DeferralLimits(NamedTuple):
    """Limits on the number of rows that are not ignored. `Schedule` describes the fields."""

    max_single_chunk_rows: int
    max_deferred_rows: int


NEVER_DEFER = DeferralLimits(DISABLED_ROW_LIMIT, DISABLED_ROW_LIMIT)


def must_defer_gradients(inputs: LossInputs, spec: LossSpec) -> bool:
    """Return whether the gradients are deferred for any number of rows.

    That is the case if a gradient is a sum of terms that each have their own `grad_output`, or if `chunk_size` is too
    small for efficient row chunks.
    """
    needs_grad = spec.needs_grad
    if spec.returns_all_outputs:  # each output has its own `grad_output`
        return needs_grad != NO_GRAD
    sums_over_rows = needs_grad.weight or needs_grad.bias or needs_grad.scales
    if spec.options.reduction == "none" and sums_over_rows:  # each row has its own `grad_output`
        return True
    return _has_tiny_chunk_size(inputs, spec)


def get_deferral_limits(
    inputs: LossInputs, spec: LossSpec, precision: Precision, max_chunk_rows: int
) -> DeferralLimits:
    """Return two row limits: one for saving all the logits as one chunk, and one for deferring the gradients.

    Deferring costs no extra matmul if all the logits are saved.
    """
    x, weight, needs_grad = inputs.x, inputs.weight, spec.needs_grad
    if weight is None:  # x is the logits, which the caller holds anyway
        # Backward knows `grad_output`, so it rounds a 16-bit dx only once, and on a GPU needs no pass to scale dx.
        should_defer = x.itemsize == 2 or not x.is_cpu
        return DeferralLimits(DISABLED_ROW_LIMIT, UNLIMITED_ROWS if should_defer else DISABLED_ROW_LIMIT)

    class_count = count_classes(inputs, spec)  # over all shards, so that every shard computes the same limits
    row_bytes = class_count * precision.bytes_per_logit
    grad_itemsize = get_accumulation_dtype(spec.dtype).itemsize
    dw_bytes = class_count * x.shape[1] * grad_itemsize if needs_grad.weight else 0
    dx_bytes = x.numel() * grad_itemsize if needs_grad.x else 0
    max_rows = DISABLED_ROW_LIMIT
    if dw_bytes > SMALL_DW_MAX_BYTES or dx_bytes > SMALL_DX_MAX_BYTES:
        # Until backward, keep whichever is smaller: the logits or the gradients. Logits that are smaller than dW may
        # exceed `budget`, because several calls before one backward would otherwise each keep a dW.
        budget = memory.CPU_CHUNK_BYTES if x.is_cpu else memory.GPU_CHUNK_BYTES
        max_rows = max(dw_bytes, min(dw_bytes + dx_bytes, budget)) // row_bytes
    if precision.operands.itemsize == 2:
        # Backward knows `grad_output`, so it rounds 16-bit gradients once, directly into their inputs' dtypes. A 16-bit
        # W then needs no float32 dW, so the bytes of that dW are available for logits.
        avoided_dw_bytes = dw_bytes if weight.itemsize == 2 else 0
        max_rows = max(max_rows, max_chunk_rows + avoided_dw_bytes // row_bytes)
    if spec.options.chunk_size is not None:
        max_rows = min(max_rows, spec.options.chunk_size)
    return DeferralLimits(max_rows, UNLIMITED_ROWS if must_defer_gradients(inputs, spec) else max_rows)


def make_traced_forward_spec(inputs: LossInputs, spec: LossSpec) -> LossSpec:
    """Return the `LossSpec` with which the custom operator runs forward when the call is traced.

    The operator's output shapes are fixed before a schedule is selected, so the operator cannot save logits, and
    defers the gradients only if `must_defer_gradients`. The returned spec then requests no gradients. If backward will
    split the classes into blocks, the spec requests the statistics, which include each row's `SoftmaxState`.
    """
    if not must_defer_gradients(inputs, spec):
        return spec
    return spec._replace(needs_grad=NO_GRAD, returns_stats=spec.returns_stats or should_split_classes(inputs, spec))


def can_split_classes(inputs: LossInputs, spec: LossSpec) -> bool:
    """Return whether the call can be computed from one range of classes at a time.

    Blocks do not reduce memory use if x holds the logits or a soft target needs a gradient, since either has shape
    (N, K). A divergence needs a row's `SoftmaxState` over all the classes before it can sum the KL, and ranking
    several targets needs all their logits before the first block.
    """
    needs_whole_rows = spec.divergence is not None or spec.needs_grad.target or inputs.target_classes is not None
    return inputs.weight is not None and not needs_whole_rows


def should_split_classes(inputs: LossInputs, spec: LossSpec) -> bool:
    return can_split_classes(inputs, spec) and count_classes(inputs, spec) > MAX_UNBLOCKED_CLASSES


def _has_tiny_chunk_size(inputs: LossInputs, spec: LossSpec) -> bool:
    """Return whether `chunk_size` is so small that `ClassBlocks` is faster or uses less memory than `RowChunks`.

    `RowChunks` runs three matmuls: the logits, dW and dx. `ClassBlocks` runs one more, to recompute the logits.
    """
    chunk_size, weight = spec.options.chunk_size, inputs.weight
    if chunk_size is None or weight is None or not spec.needs_grad.weight or not should_split_classes(inputs, spec):
        return False
    if not weight.is_cpu and count_classes(inputs, spec) * weight.shape[1] * 4 <= GPU_CACHED_DW_MAX_BYTES:
        return False
    min_chunk_rows = memory.MIN_CPU_CHUNK_ROWS if weight.is_cpu else memory.MIN_GPU_CHUNK_ROWS
    if weight.itemsize == 2:  # a float32 dW would be larger than the logits that `chunk_size` allows
        return chunk_size <= min_chunk_rows and chunk_size < 2 * weight.shape[1]
    return chunk_size < min_chunk_rows // 4  # rereading W and dW for each chunk is slower than recomputing the logits
