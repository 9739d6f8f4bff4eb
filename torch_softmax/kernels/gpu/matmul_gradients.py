"""The gradient kernels that follow those of matmul_softmax.py. Each reads the `SoftmaxState` from `saved_state_ptr`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...formula import LogitScales
from .class_lists import ExclusionKeys, mask_excluded, seek_exclusions
from .common import (
    GpuKernelArgs,
    add_unfused,
    exp,
    formula,
    load_labels,
    load_scales,
    load_state,
    store_grad_scales,
    store_rounded,
    upcast,
)
from .matmul_softmax import load_summary
from .matmul_tiles import (
    Block,
    MatmulArgs,
    accumulate_matmul,
    compute_products,
    get_outer_stage_count,
    get_partition,
    load_features,
    load_parts,
    make_block,
    make_label_block,
    make_label_tile,
    multiply_x_and_weight,
    store_features,
    store_logit_tile,
)
from .tiles import (
    GradientInputs,
    add_bias,
    add_grad_scales,
    apply_scales,
    compute_grad_logits,
    compute_grad_z,
    compute_target,
    compute_tile_grad_scales,
    compute_tile_grad_z,
    load_gradient_inputs,
    load_transform,
    make_logit_tile,
)

# A row's stored exponentials are used if their offset is within this distance of the row's maximum logit. They are then
# at most 2⁵⁸, which leaves room in float32's range for their sums, and for `exp_scale` times x.
MAX_EXP_OFFSET_DISTANCE = tl.constexpr(40.0)
MAX_LABEL_ENTRY = tl.constexpr(2.0**80)  # the limit for the value that replaces the label's exponential
MIN_EXP_SCALE = tl.constexpr(2.0**-100)  # below this, as with a tiny `grad_output`, its product with x may underflow


class GradientTerms(NamedTuple):
    """The per-row values that give the gradient with respect to Wx + b. Each field is a 1-D tensor.

    For a class to which label smoothing gives the target u, that gradient is

        label_grad − smoothing_scale·u                                              at the label
        exp_scale·exp(z − exp_offset)·(the cap's derivative) − smoothing_scale·u    at the other classes

    It is 0 in ignored rows, and in the padding after the last row.
    """

    exp_offset: Any
    exp_scale: Any
    label_column: Any  # int32; −1 if the label is not a local class
    label_grad: Any
    smoothing_scale: Any
    needs_recompute: Any  # int32; 1 if the row's stored exponentials are out of range


@triton.jit
def gradient_terms_kernel(
    args: GpuKernelArgs, row_count: int, summary_ptr: tl.tensor, terms: GradientTerms, exps_ptr: tl.tensor,
    exps_stride: int, BLOCK_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the `GradientTerms` of one block of rows, and their gradients of the scales and of `label_offset`.

    Without `exps_ptr`, `exp_offset` is `RowSummary.other_max_logit`. With it, `exp_offset` is that of the exponentials
    that `partial_softmax_kernel` stored there, and this kernel stores label_grad / exp_scale in each label's column.
    A row that `needs_recompute` gets an `exp_scale` of 1 and no smoothing term, as `grad_logits_kernel` will replace
    its exponentials with the final gradient.
    """
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_mask = rows < row_count
    is_valid, label_column = load_labels(args, rows, row_mask)
    has_label = label_column >= 0
    transform = load_transform(args, rows, row_mask, label_column)
    row_values = load_gradient_inputs(args, rows, row_mask, load_state(args.saved_state_ptr, rows, row_mask))
    summary, scale_sums = load_summary(summary_ptr, rows, row_mask)
    label_tile = make_label_tile(args, transform, summary.label_logit)
    columns = tl.maximum(label_column, 0)[:, None]  # the label is a tile of one column
    label_grad_z = compute_tile_grad_z(args, label_tile.z[:, None], rows, columns, None, label_column, row_values)
    label_grad_z = tl.sum(label_grad_z, 1)

    if args.grad_label_offset_ptr is not None:
        tl.store(args.grad_label_offset_ptr + rows, label_grad_z, has_label)
    if args.grad_scales_ptr is not None:
        factor = _compute_exp_factor(args, summary.other_max_logit, row_values)
        smoothing_term = row_values.row_weight * scale_sums.smoothing
        other_grad_scales = LogitScales(
            logit_scale=formula.multiply_no_nan(factor, scale_sums.logit_scale) - smoothing_term,
            softcap=formula.multiply_no_nan(factor, scale_sums.softcap),
        )
        label_grad_scales = compute_tile_grad_scales(args, label_grad_z, label_tile, transform.scales, has_label)
        store_grad_scales(args, rows, is_valid, add_grad_scales(other_grad_scales, label_grad_scales))

    exp_offset = summary.other_max_logit if exps_ptr is None else label_tile.capped
    exp_scale = tl.where(is_valid, _compute_exp_factor(args, exp_offset, row_values) * transform.scales.logit_scale, 0)
    label_grad = compute_grad_logits(label_grad_z, label_tile, transform.scales)
    smoothing_scale = tl.where(is_valid, row_values.row_weight * transform.scales.logit_scale, 0)
    if args.has_dense_target:  # `label_grad_z` includes the smoothing term
        label_grad += smoothing_scale * compute_target(args, 0.0, label_column, has_label)
    label_grad = tl.where(has_label, label_grad, 0)
    if exps_ptr is not None:
        needs_recompute = is_valid & (
            (tl.abs(row_values.state.max_logit - exp_offset) > MAX_EXP_OFFSET_DISTANCE)
            | (tl.abs(label_grad) > MAX_LABEL_ENTRY * tl.abs(exp_scale))
            | ((tl.abs(exp_scale) < MIN_EXP_SCALE) & (exp_scale != 0))
        )
        label_entry = tl.where(label_grad == 0, 0, label_grad / exp_scale)
        store_rounded(exps_ptr + rows * exps_stride + label_column, label_entry, has_label)
        exp_scale = tl.where(needs_recompute, 1, exp_scale)
        smoothing_scale = tl.where(needs_recompute, 0, smoothing_scale)
        tl.store(terms.needs_recompute + rows, needs_recompute.to(tl.int32))
    tl.store(terms.exp_offset + rows, tl.where(is_valid, exp_offset, float("inf")))
    tl.store(terms.exp_scale + rows, exp_scale)
    tl.store(terms.label_column + rows, label_column)
    tl.store(terms.label_grad + rows, label_grad)
    tl.store(terms.smoothing_scale + rows, smoothing_scale)


@triton.jit
def _compute_exp_factor(args: GpuKernelArgs, offset: tl.tensor, row_values: GradientInputs) -> tl.tensor:
    """Return the factor of exp(z − `offset`) in `grad_z`, which is `grad_z` for z = `offset` and t = 0."""
    return tl.sum(compute_grad_z(args, offset[:, None], 0.0, 0.0, row_values), 1)


@triton.jit
def input_gradient_kernel(
    matmul: MatmulArgs, terms: GradientTerms, weight_ptr: tl.tensor, weighted_sum_ptr: tl.tensor,
    smoothing_sum_ptr: tl.tensor, dx_ptr: tl.tensor,
) -> None:  # fmt: skip
    """Store dx = Wᵀ(ŷ − t) for one block of rows. `smoothing_sum_ptr` is Σ u·W, or None without label smoothing."""
    row_block = get_partition(matmul, matmul.row_count, 0, matmul.block_rows).block
    rows = row_block.start + row_block.offsets
    label_block = make_label_block(tl.load(terms.label_column + rows))
    dx = tl.load(terms.exp_scale + rows)[:, None] * load_features(matmul, weighted_sum_ptr, row_block)
    dx += tl.load(terms.label_grad + rows)[:, None] * upcast(load_features(matmul, weight_ptr, label_block))
    if smoothing_sum_ptr is not None:
        smoothing_sum = load_features(matmul, smoothing_sum_ptr, make_block(0, 1, 1))
        dx -= tl.load(terms.smoothing_scale + rows)[:, None] * smoothing_sum
    store_features(matmul, dx_ptr, row_block, dx)


@triton.jit
def label_flags_kernel(matmul: MatmulArgs, terms: GradientTerms, label_flags_ptr: tl.tensor) -> None:
    """Set the flag of each tile that contains the label of a row in one block. The flags are zeros at first."""
    label_column = tl.load(terms.label_column + tl.program_id(0) * matmul.block_rows + tl.arange(0, matmul.block_rows))
    class_block_index = (label_column // matmul.block_classes).to(tl.int64)
    tl.store(label_flags_ptr + class_block_index * tl.num_programs(0) + tl.program_id(0), 1, label_column >= 0)


@triton.jit
def weight_gradient_kernel(
    matmul: MatmulArgs, x_descriptor: tl.tensor_descriptor, weight_descriptor: tl.tensor_descriptor,
    args: GpuKernelArgs, exclusions: ExclusionKeys, terms: GradientTerms, label_flags_ptr: tl.tensor,
    loss_scale_ptr: tl.tensor, dw_ptr: tl.tensor, db_ptr: tl.tensor,
) -> None:  # fmt: skip
    """Store dW and db for one block of classes, summed over one split of the rows. Either pointer may be None.

    The tile is transposed, with the classes along its first axis, so that ŷ − t is the left operand of the second
    matmul and stays in registers. `matmul.block_features` must cover all the features, and the ignored rows of x must
    be zeros. `dw_ptr` and `db_ptr` have the splits as their first dimension.

    Args:
        label_flags_ptr: (blocks of classes, blocks of rows), nonzero for each tile that contains a label.
        loss_scale_ptr: a power of two that brings ŷ − t into float16's range for the matmul, or None.
    """
    loss_scale = 1.0
    if loss_scale_ptr is not None:
        loss_scale = tl.load(loss_scale_ptr)
    partition = get_partition(matmul, args.column_count, matmul.row_count, matmul.block_classes)
    first_class, class_offsets, class_mask = partition.block
    classes = first_class.to(tl.int32) + class_offsets
    label_flags_ptr += first_class // matmul.block_classes * tl.cdiv(matmul.row_count, matmul.block_rows)
    scales = load_scales(args)
    weight = load_parts(matmul, matmul.weight_ptr, matmul.column_count, partition.block, weight_descriptor)
    bias = add_bias(args, tl.zeros((matmul.block_classes,), tl.float32), classes, class_mask)
    smoothing_target = tl.zeros_like(bias) + compute_target(args, 0.0, classes, class_mask)

    dw = tl.zeros((matmul.block_classes, matmul.block_features), tl.float32)
    db = tl.zeros_like(bias)
    if exclusions is not None:
        cursors = seek_exclusions(exclusions, first_class + class_offsets, partition.start)
    for start in range(partition.start, partition.stop, matmul.block_rows):
        rows = start + tl.arange(0, matmul.block_rows)
        row_block = make_block(start, matmul.row_count, matmul.block_rows)
        x = load_parts(matmul, matmul.x_ptr, matmul.row_count, row_block, x_descriptor)
        exp_offset, exp_scale = tl.load(terms.exp_offset + rows), tl.load(terms.exp_scale + rows)
        has_label = tl.load(label_flags_ptr + start // matmul.block_rows) != 0
        zeros = tl.zeros((matmul.block_classes, matmul.block_rows), tl.float32)
        unscaled = multiply_x_and_weight(x, weight, zeros, IS_TRANSPOSED=True)
        if args.bias_ptr is not None:
            unscaled = add_unfused(unscaled, bias[:, None])
        capped = apply_scales(args, unscaled, scales)
        z = capped
        if exclusions is not None:
            z, cursors = mask_excluded(exclusions, first_class + class_offsets, cursors, z, start, matmul.row_count)
        # `minimum` removes the NaN that an infinite weight gives in an ignored row, where x and `exp_scale` are 0.
        grad_logits = exp(tl.minimum(z - exp_offset[None, :], 0)) * exp_scale[None, :]
        if args.has_softcap:
            grad_logits = formula.backprop_softcap(grad_logits, capped, scales.softcap)
        if has_label:
            is_label = classes[:, None] == tl.load(terms.label_column + rows)[None, :]
            grad_logits = tl.where(is_label, tl.load(terms.label_grad + rows)[None, :], grad_logits)  # ŷ − t
        if args.has_dense_target:
            grad_logits -= smoothing_target[:, None] * tl.load(terms.smoothing_scale + rows)[None, :]
        if dw_ptr is not None:
            dw = accumulate_matmul(grad_logits * loss_scale, x, dw)  # dW = (ŷ − t)xᵀ
        if db_ptr is not None:
            db += tl.sum(grad_logits, 1)  # db = ŷ − t

    output_start = partition.split_index * args.column_count + first_class
    if dw_ptr is not None:
        store_features(matmul, dw_ptr, Block(output_start, class_offsets, class_mask), dw / loss_scale)
    if db_ptr is not None:
        store_rounded(db_ptr + output_start + class_offsets, db, class_mask)


@triton.jit
def grad_logits_kernel(
    matmul: MatmulArgs, x_descriptor: tl.tensor_descriptor, weight_descriptor: tl.tensor_descriptor,
    args: GpuKernelArgs, exclusions: ExclusionKeys,
    grad_logits_ptr: tl.tensor, row_stride: int, grad_logits_descriptor: tl.tensor_descriptor, row_flags_ptr: tl.tensor,
) -> None:  # fmt: skip
    """Recompute the logits of one block of rows and one split, and store their gradient with respect to Wx + b.

    This supports every option and every output's gradient. `args.grad_scales_ptr` has the splits as its first
    dimension. If there is a `row_flags_ptr`, only the rows with a nonzero flag are stored, and a program that has no
    such row skips its loop.
    """
    partition = get_partition(matmul, matmul.row_count, args.column_count, matmul.block_rows)
    first_row, row_offsets, row_mask = partition.block
    rows, stop = first_row + row_offsets, partition.stop
    if row_flags_ptr is not None:
        flags = tl.load(row_flags_ptr + rows, row_mask, 0)
        row_mask = flags != 0
        stop = tl.where(tl.max(flags) > 0, stop, partition.start)
    is_valid, label_column = load_labels(args, rows, row_mask)
    transform = load_transform(args, rows, row_mask, label_column)
    row_values = load_gradient_inputs(args, rows, row_mask, load_state(args.saved_state_ptr, rows, row_mask))
    stored_rows = Block(first_row, row_offsets, row_mask)
    x = load_parts(matmul, matmul.x_ptr, matmul.row_count, partition.block, x_descriptor)

    label_grad_z = tl.zeros((matmul.block_rows,), tl.float32)
    grad_scales = LogitScales(logit_scale=label_grad_z, softcap=label_grad_z)
    if exclusions is not None:
        cursors = seek_exclusions(exclusions, rows, partition.start)
    stage_count: tl.constexpr = get_outer_stage_count(matmul.block_features, matmul.feature_count)
    for start in tl.range(partition.start, stop, matmul.block_classes, num_stages=stage_count):
        class_block = make_block(start, args.column_count, matmul.block_classes)
        products, _weight = compute_products(matmul, x, partition.block, class_block, x_descriptor, weight_descriptor)
        columns, class_mask = start + class_block.offsets, class_block.mask
        tile = make_logit_tile(args, transform, products, columns, class_mask)
        z = tile.z
        if exclusions is not None:
            z, cursors = mask_excluded(exclusions, rows, cursors, z, start, args.column_count)
        grad_z = compute_tile_grad_z(args, z, rows, columns, None, label_column, row_values)
        if args.grad_scales_ptr is not None:
            tile_grad_scales = compute_tile_grad_scales(args, grad_z, tile, transform.scales, class_mask)
            grad_scales = add_grad_scales(grad_scales, tile_grad_scales)
        if args.grad_label_offset_ptr is not None:
            label_grad_z += tl.sum(tl.where(columns == label_column[:, None], grad_z, 0), 1)
        grad_logits = tl.where(is_valid[:, None], compute_grad_logits(grad_z, tile, transform.scales), 0)  # ŷ − t
        store_logit_tile(
            args, grad_logits_ptr, row_stride, grad_logits_descriptor, stored_rows, class_block, grad_logits
        )

    if args.grad_scales_ptr is not None:
        store_grad_scales(args, partition.split_index * matmul.row_count + rows, is_valid, grad_scales)
    if args.grad_label_offset_ptr is not None:
        has_label = (label_column >= partition.start) & (label_column < stop)
        tl.store(args.grad_label_offset_ptr + rows, label_grad_z, has_label)
