"""One kernel for the small tasks around a row kernel: checking the labels, reducing the loss, and recomputing dW."""

import triton
import triton.language as tl

from .common import GpuKernelArgs, formula, load_labels, load_source_row_indices, store_rounded, upcast

BLOCK_ROWS = tl.constexpr(2048)  # the number of rows in each iteration of `_reduce_loss`
BLOCK_FEATURES = tl.constexpr(16)  # the number of columns of dW that each program checks


@triton.jit(do_not_specialize=["x_row_stride", "x_column_stride"])
def finalize_loss_kernel(
    args: GpuKernelArgs, row_count: int, divisor_ptr: tl.tensor, loss_ptr: tl.tensor,
    x_ptr: tl.tensor, x_row_stride: tl.int64, x_column_stride: tl.int64, feature_count: int,
    grad_logits_ptr: tl.tensor, grad_logits_stride: int, dw_ptr: tl.tensor, IS_MEAN: tl.constexpr,
) -> None:  # fmt: skip
    """Run `_reduce_loss` if there is a `divisor_ptr`, and `_recompute_nonfinite_dw` if there is a `dw_ptr`.

    Only program 0 runs `_reduce_loss`, so the order of the sums is fixed. Each program checks `BLOCK_FEATURES` columns
    of dW for NaN. Checking row 0 of dW is enough, because a non-finite feature in an ignored row of x makes that
    feature's entire column of dW NaN.
    """
    if divisor_ptr is not None:
        if tl.program_id(0) == 0:
            _reduce_loss(args, row_count, divisor_ptr, loss_ptr, IS_MEAN)
    if dw_ptr is not None:
        features = tl.program_id(0) * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)[None, :]
        dw_first_row = upcast(tl.load(dw_ptr + features, features < feature_count, 0))
        if tl.max((dw_first_row != dw_first_row).to(tl.int32)) > 0:
            _recompute_nonfinite_dw(
                args,
                row_count,
                x_ptrs=x_ptr + features * x_column_stride,
                x_row_stride=x_row_stride,
                feature_mask=features < feature_count,
                grad_logits_ptr=grad_logits_ptr,
                grad_logits_stride=grad_logits_stride,
                dw_ptrs=dw_ptr + features,
                feature_count=feature_count,
            )


@triton.jit
def _reduce_loss(
    args: GpuKernelArgs, row_count: tl.tensor, divisor_ptr: tl.tensor, loss_ptr: tl.tensor, IS_MEAN: tl.constexpr
) -> None:
    """Check the labels and store the divisor. If there is a `loss_ptr`, also store sum(losses) / divisor.

    The divisor is 1 without `IS_MEAN`. Otherwise it is the number of valid rows or, with hard labels and class weights,
    the sum of those rows' class weights.
    """
    divisor_sums = tl.zeros((BLOCK_ROWS,), divisor_ptr.dtype.element_ty)
    loss_sums = tl.zeros((BLOCK_ROWS,), divisor_ptr.dtype.element_ty)
    is_out_of_range = tl.zeros((BLOCK_ROWS,), tl.int1)
    for start in range(0, row_count, BLOCK_ROWS):
        rows = start + tl.arange(0, BLOCK_ROWS)
        row_mask = rows < row_count
        is_valid, label_column = load_labels(args, rows, row_mask)
        if args.soft_targets_ptr is None:
            label = tl.load(args.labels_ptr + load_source_row_indices(args, rows, row_mask), row_mask, 0)
            is_out_of_range |= formula.is_invalid_label(label, args.class_count, args.ignore_index)
        if args.soft_targets_ptr is None and args.class_weight_ptr is not None:
            divisor_sums += tl.load(args.class_weight_ptr + label_column, label_column >= 0, 0)
        else:
            divisor_sums += is_valid.to(divisor_sums.dtype)
        if loss_ptr is not None:
            loss_sums += tl.load(args.losses_ptr + rows, row_mask, 0)
    tl.device_assert(is_out_of_range == 0, "target has a label outside [0, class count) that is not ignore_index")
    divisor = tl.sum(divisor_sums, 0) if IS_MEAN else 1.0
    tl.store(divisor_ptr, divisor)
    if loss_ptr is not None:
        tl.store(loss_ptr, tl.sum(loss_sums, 0) / divisor)


@triton.jit
def _recompute_nonfinite_dw(
    args: GpuKernelArgs, row_count: tl.tensor, x_ptrs: tl.tensor, x_row_stride: tl.tensor, feature_mask: tl.tensor,
    grad_logits_ptr: tl.tensor, grad_logits_stride: tl.tensor, dw_ptrs: tl.tensor, feature_count: tl.tensor,
) -> None:  # fmt: skip
    """Recompute the columns of dW at `dw_ptrs` from the valid rows, if an ignored row is non-finite at `x_ptrs`.

    An ignored row's ŷ − t is 0, but 0·NaN and 0·inf are NaN. Recomputing is slow but rare, whereas zeroing the ignored
    rows beforehand would copy all of x in every call.
    """
    is_nonfinite = tl.zeros((64, BLOCK_FEATURES), tl.int1)
    for start in range(0, row_count, 64):
        rows = start + tl.arange(0, 64).to(tl.int64)[:, None]
        is_valid, _label_column = load_labels(args, rows, rows < row_count)
        zero_or_nan = 0 * upcast(
            tl.load(x_ptrs + rows * x_row_stride, (rows < row_count) & ~is_valid & feature_mask, 0)
        )
        is_nonfinite |= zero_or_nan != zero_or_nan
    if tl.max(is_nonfinite.to(tl.int32)) > 0:
        for first_column in range(0, args.column_count, 32):
            columns = first_column + tl.arange(0, 32).to(tl.int64)
            dw = upcast(tl.zeros((32, BLOCK_FEATURES), grad_logits_ptr.dtype.element_ty))
            for start in range(0, row_count, 8):
                rows = start + tl.arange(0, 8).to(tl.int64)[:, None]
                is_valid, _label_column = load_labels(args, rows, rows < row_count)
                x = upcast(tl.load(x_ptrs + rows * x_row_stride, is_valid & feature_mask, 0))
                grad_logits_ptrs = grad_logits_ptr + rows * grad_logits_stride + columns[None, :]
                grad_logits = upcast(tl.load(grad_logits_ptrs, is_valid & (columns[None, :] < args.column_count), 0))
                dw += tl.sum(grad_logits[:, :, None] * x[:, None, :], 0)  # dW = (ŷ − t)xᵀ
            store_rounded(
                dw_ptrs + columns[:, None] * feature_count, dw, (columns[:, None] < args.column_count) & feature_mask
            )
