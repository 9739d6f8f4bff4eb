"""The kernels that compute the logits, the loss and the gradients of a head with few classes in one pass over x."""

import triton
import triton.language as tl

from .common import IS_INTERPRETED, GpuKernelArgs, load_labels, load_source_row_indices, round_to_dtype, store_rounded
from .tiles import compute_loss_and_grad_logits


@triton.jit
def few_classes_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, dx_ptr: tl.tensor,
    partial_dw_ptr: tl.tensor, partial_db_and_loss_ptr: tl.tensor,
    feature_count: int, row_count: int, args: GpuKernelArgs,
    FEATURE_ALIGNMENT: tl.constexpr, OPERAND_DTYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_CLASSES: tl.constexpr, BLOCK_FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Compute dx, and each program's partial sums of dW, db and the loss, in a grid-stride loop over blocks of rows.

    dx is skipped if `dx_ptr` is None, and dW if `partial_dw_ptr` is None.

    Each block of x is loaded once to compute its logits, which never leave the registers. The loop for dW loads the
    block again, from the last features to the first, so that these loads hit the L2 cache and global memory is read
    only once. `reduce_partials_kernel` then adds the partial sums in a fixed order.

    Args:
        partial_dw_ptr: shape (program count, class count, `feature_count`).
        partial_db_and_loss_ptr: shape (program count, 2·BLOCK_CLASSES). The first half of a row holds db, and each
            column of the second half holds the loss.
    """
    feature_count = feature_count // FEATURE_ALIGNMENT * FEATURE_ALIGNMENT  # tells the compiler how rows are aligned
    program_id = tl.program_id(0)
    classes = tl.arange(0, BLOCK_CLASSES)[:, None]
    class_mask = classes < args.column_count
    last_feature_start = (feature_count - 1) // BLOCK_FEATURES * BLOCK_FEATURES
    db_sums = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), tl.float32)
    loss_sums = tl.zeros((BLOCK_ROWS,), tl.float32)
    for block_index in range(program_id, tl.cdiv(row_count, BLOCK_ROWS), tl.num_programs(0)):
        rows = tl.cast(block_index, tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        row_mask = rows < row_count
        is_valid, label_column = load_labels(args, rows, row_mask)  # only valid rows of x are loaded
        x_row_ptrs = x_ptr + load_source_row_indices(args, rows, row_mask)[:, None] * feature_count

        logits = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), tl.float32)
        for start in range(0, feature_count, BLOCK_FEATURES):
            features = start + tl.arange(0, BLOCK_FEATURES)[None, :]
            x = tl.load(x_row_ptrs + features, is_valid[:, None] & (features < feature_count), 0)
            weight = tl.load(
                weight_ptr + classes * feature_count + features, class_mask & (features < feature_count), 0
            )
            logits = _accumulate_dot(x, tl.trans(weight), logits, OPERAND_DTYPE)  # Wx
        # `logits` excludes the bias, which `compute_loss_and_grad_logits` adds.
        losses, grad_logits = compute_loss_and_grad_logits(args, logits, rows, row_mask, is_valid, label_column)
        grad_logits = tl.where(tl.arange(0, BLOCK_CLASSES)[None, :] < args.column_count, grad_logits, 0)  # ŷ − t
        loss_sums += losses
        db_sums += grad_logits  # db = ŷ − t

        if partial_dw_ptr is not None:
            dw_row_ptrs = partial_dw_ptr + (program_id.to(tl.int64) * args.column_count + classes) * feature_count
            for offset_from_last_block in range(0, feature_count, BLOCK_FEATURES):
                features = last_feature_start - offset_from_last_block + tl.arange(0, BLOCK_FEATURES)[None, :]
                x = tl.load(x_row_ptrs + features, is_valid[:, None] & (features < feature_count), 0)
                dw = tl.zeros((BLOCK_CLASSES, BLOCK_FEATURES), tl.float32)
                dw = _accumulate_dot(tl.trans(grad_logits), x, dw, OPERAND_DTYPE)  # dW = (ŷ − t)xᵀ
                # In a program's first iteration, where `block_index == program_id`, its partial dW is uninitialised.
                previous_dw = tl.load(
                    dw_row_ptrs + features, class_mask & (features < feature_count) & (block_index > program_id), 0
                )
                tl.store(dw_row_ptrs + features, previous_dw + dw, class_mask & (features < feature_count))
        if dx_ptr is not None:
            for start in range(0, feature_count, BLOCK_FEATURES):
                features = start + tl.arange(0, BLOCK_FEATURES)[None, :]
                weight = tl.load(
                    weight_ptr + classes * feature_count + features, class_mask & (features < feature_count), 0
                )
                dx = tl.zeros((BLOCK_ROWS, BLOCK_FEATURES), tl.float32)
                dx = _accumulate_dot(grad_logits, weight, dx, OPERAND_DTYPE)  # dx = Wᵀ(ŷ − t)
                store_rounded(
                    dx_ptr + rows[:, None] * feature_count + features,
                    tl.where(is_valid[:, None], dx, 0),
                    row_mask[:, None] & (features < feature_count),
                )
        tl.debug_barrier()  # the stores to the partial dW must complete before the next block of rows loads it

    db_ptrs = partial_db_and_loss_ptr + program_id * 2 * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)
    tl.store(db_ptrs, tl.sum(db_sums, 0))
    tl.store(db_ptrs + BLOCK_CLASSES, tl.sum(loss_sums, 0))


@triton.jit
def _accumulate_dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor, OPERAND_DTYPE: tl.constexpr) -> tl.tensor:
    """Return `accumulator` + a @ b, computed on the tensor cores.

    To keep its precision, a float32 operand is split into a high and a low TF32 part, which takes three matmuls.
    """
    if tl.bfloat16 == OPERAND_DTYPE and not IS_INTERPRETED:  # the interpreter cannot multiply bfloat16
        accumulator = tl.dot(a.to(OPERAND_DTYPE), b.to(OPERAND_DTYPE), accumulator)
    else:
        a = round_to_dtype(a, OPERAND_DTYPE).to(tl.float32)
        b = round_to_dtype(b, OPERAND_DTYPE).to(tl.float32)
        accumulator = tl.dot(a, b, accumulator, input_precision="tf32x3")
    return accumulator


@triton.jit
def reduce_partials_kernel(
    partial_dw_ptr: tl.tensor, partial_db_and_loss_ptr: tl.tensor, partial_count: int, dw_ptr: tl.tensor, dw_size: int,
    db_ptr: tl.tensor, class_count: int, loss_ptr: tl.tensor, divisor_ptr: tl.tensor,
    BLOCK_CLASSES: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Add the partial sums of `few_classes_kernel`, in program order and without atomics, for determinism.

    Each program sums `BLOCK_SIZE` consecutive elements of dW. Program 0 also sums db and the loss, and divides the loss
    by the value at `divisor_ptr`. A result whose pointer is None is skipped.
    """
    if dw_ptr is not None:
        offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        store_rounded(
            dw_ptr + offsets,
            _sum_partials(partial_dw_ptr + offsets, offsets < dw_size, partial_count, dw_size),
            offsets < dw_size,
        )
    if tl.program_id(0) == 0:
        columns = tl.arange(0, 2 * BLOCK_CLASSES)
        db_and_loss = _sum_partials(partial_db_and_loss_ptr + columns, columns >= 0, partial_count, 2 * BLOCK_CLASSES)
        if db_ptr is not None:
            store_rounded(db_ptr + columns, db_and_loss, columns < class_count)
        if loss_ptr is not None:
            tl.store(loss_ptr + columns * 0, db_and_loss / tl.load(divisor_ptr), columns == BLOCK_CLASSES)


@triton.jit
def _sum_partials(ptrs: tl.tensor, mask: tl.tensor, partial_count: tl.tensor, partial_stride: tl.tensor) -> tl.tensor:
    """Sum the blocks at `ptrs`, `ptrs + partial_stride`, and so on, `partial_count` blocks in all.

    The loop is unrolled by a factor of 8, so that the GPU can issue eight loads before it waits for the first.
    """
    total = tl.zeros(ptrs.shape, tl.float32)
    for start in range(0, partial_count, 8):
        for i in tl.static_range(8):
            total += tl.load(ptrs + (start + i) * partial_stride, mask & (start + i < partial_count), 0)
    return total
