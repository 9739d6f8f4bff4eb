"""The cross-entropy kernel for rows that fit in registers."""

import triton
import triton.language as tl

from .common import GpuKernelArgs, load_labels, store_rounded
from .tiles import compute_loss_and_grad_logits


@triton.jit(do_not_specialize=["row_count"])
def short_rows_kernel(
    logits_ptr: tl.tensor, grad_logits_ptr: tl.tensor, row_stride: int, row_count: int, args: GpuKernelArgs,
    STRIDE_ALIGNMENT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the losses and `grad_logits` of `BLOCK_ROWS` complete rows in each program.

    Each logit is loaded once and, if there is a `grad_logits_ptr`, its gradient is stored once. The loads and stores
    include each row's padding, up to `row_stride`, so that they stay vectorised.
    """
    row_stride = row_stride // STRIDE_ALIGNMENT * STRIDE_ALIGNMENT  # tells the compiler how the rows are aligned
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :]
    row_mask = rows < row_count
    is_valid, label_column = load_labels(args, rows, row_mask)
    offsets = rows[:, None] * row_stride + columns
    mask = row_mask[:, None] & (columns < row_stride)
    logits = tl.load(logits_ptr + offsets, mask, 0)
    _losses, grad_logits = compute_loss_and_grad_logits(args, logits, rows, row_mask, is_valid, label_column)
    if grad_logits_ptr is not None:
        tl.debug_barrier()  # every thread that holds a copy of a logit must have loaded it before it is overwritten
        store_rounded(grad_logits_ptr + offsets, grad_logits, mask)
