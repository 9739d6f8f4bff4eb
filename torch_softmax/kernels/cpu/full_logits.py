"""Code shared by `few_rows.py` and `single_chunk.py`, which hold all the logits and run the row kernel on them."""

from typing import Any

import torch

from ...runtime.integers import ceil_div
from . import cross_entropy
from .common import CrossEntropyArgs, FusedLossArgs, is_ignored, needs_gradients, skip_ignored_row
from .compiler import get_compiled_kernel, jit_helper
from .kernel_args import define_fields
from .pointers import get_float_array, get_int64_array
from .scratch import ScratchLayout
from .simd import full_like, get_itemsize, get_lane_count, load_bounded, prefetch, store_bounded

# db is summed in three levels (rows, groups, blocks), since one float32 sum over thousands of rows loses precision.
DB_GROUP_ROWS = 8
DB_BLOCK_ROWS = 128
PREFETCH_DISTANCE = 32  # elements, along a row of `grad_logits`


@define_fields
class FullLogitsArgs(FusedLossArgs):
    """The arguments of a kernel that holds all the logits. The offsets are into `scratch`, after the tasks' regions."""

    __slots__ = ()
    row_kernel_address: int
    logit_stride: int  # elements between consecutive rows
    losses_offset: int
    batch_indices_offset: int  # the indices of the valid rows
    logits_offset: int

    def lay_out_common_scratch(self, dtype: torch.dtype, *, task_scratch_bytes: int, has_logits: bool) -> ScratchLayout:
        """Set the fields of `FullLogitsArgs`, and return the layout for a subclass to extend.

        `has_logits` is whether the scratch includes a buffer for the logits. If it is False, x holds the logits, and
        `batch_indices_offset` and `logits_offset` are not set.

        Each task's region has `task_scratch_bytes` bytes, or more if the row kernel, which also uses it, needs more.
        """
        self.row_kernel_address = get_compiled_kernel(
            cross_entropy.cross_entropy_kernel, CrossEntropyArgs, dtype
        ).address
        # An odd multiple of 16 elements, so that a column of logits does not map to a single cache set.
        self.logit_stride = (ceil_div(self.class_count, 16) | 1) * 16
        self.task_scratch_bytes = max(task_scratch_bytes, cross_entropy.get_task_scratch_bytes(self.class_count, dtype))
        layout = ScratchLayout()
        layout.reserve_bytes(self.task_count * self.task_scratch_bytes)
        self.losses_offset = layout.reserve_bytes(self.batch_size * dtype.itemsize)
        if has_logits:
            self.batch_indices_offset = layout.reserve_bytes(8 * self.batch_size)
            self.logits_offset = layout.reserve_bytes(self.batch_size * self.logit_stride * dtype.itemsize)
        return layout


@jit_helper
def set_up_losses(args: Any) -> None:
    """Point `args.losses` into the scratch, except with `reduction="none"`, where it is the caller's tensor."""
    if args.loss:  # the pointer to the reduced loss, which is null with `reduction="none"`
        args.losses = get_float_array(args.scratch, args.losses_offset)


@jit_helper
def set_up_logits(args: Any) -> None:
    """List the valid rows in `args.batch_indices`, and select the buffer for their logits.

    The buffer is `args.saved_logits` or, if that pointer is null, the scratch. If gradients are needed, the row
    kernel overwrites the logits with ŷ − t. Ignored rows have no logits, so their outputs are written here.
    """
    args.batch_indices = get_int64_array(args.scratch, args.batch_indices_offset)
    args.row_count = 0
    for n in range(args.batch_size):
        if is_ignored(args, n):
            skip_ignored_row(args, n)
        else:
            args.batch_indices[args.row_count] = n
            args.row_count += 1
    args.pre_bias_logits = args.saved_logits if args.saved_logits else get_float_array(args.scratch, args.logits_offset)
    args.logits_byte_stride = args.logit_stride * get_itemsize(args.pre_bias_logits)
    if needs_gradients(args):
        args.grad_logits = args.pre_bias_logits
        args.grad_byte_stride = args.logits_byte_stride


@jit_helper
def compute_db(args: Any, start: int, stop: int) -> None:
    """Write db[start:stop], the sums of columns `start` to `stop` of ŷ − t."""
    # The row kernel has overwritten Wx in `args.pre_bias_logits` with ŷ − t.
    grad_logits, stride, row_count, db = args.pre_bias_logits, args.logit_stride, args.row_count, args.db
    for block_start in range(0, max(row_count, 1), DB_BLOCK_ROWS):
        for k in range(start, stop, get_lane_count(db)):
            block_sum = full_like(db, 0)
            for group_start in range(block_start, min(block_start + DB_BLOCK_ROWS, row_count), DB_GROUP_ROWS):
                group_sum = full_like(db, 0)
                for r in range(group_start, min(group_start + DB_GROUP_ROWS, row_count)):
                    prefetch(grad_logits + (r * stride + k + PREFETCH_DISTANCE))
                    group_sum = group_sum + load_bounded(grad_logits + r * stride, k, stop, is_bfloat16=False)
                block_sum = block_sum + group_sum
            if block_start > 0:
                block_sum = block_sum + load_bounded(db, k, stop, is_bfloat16=False)
            store_bounded(db, k, stop, is_bfloat16=False, vector=block_sum)
