"""The kernels that reduce x and W to each row's `SoftmaxState`, with no logits in memory.

Three launches run in turn: `label_logits_kernel`, `partial_softmax_kernel` and `merge_splits_kernel`. The second does
nearly all the work, and sums over the *other classes*: the local classes except for the row's label and `exclude`. The
label is added last, in float32. That keeps `label_offset` out of the loop, and in a confident row it keeps the label's
term from absorbing the digits of the others.

Without smoothing or an entropy gradient, the gradient of another class's logit is a factor of the row times
exp(z − any offset), times the soft cap's derivative. So although that factor is not known yet, the loop can already
produce what the gradients need: the exponentials, their product with W, and their sums for the scales' gradient.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...formula import LogitScales, RowRanks, SoftmaxState
from .class_lists import ExclusionKeys, mask_excluded, seek_exclusions
from .common import (
    RANKS_STRIDE,
    STATE_STRIDE,
    GpuKernelArgs,
    exp,
    formula,
    get_finite_min,
    load_labels,
    load_state,
    store_record,
    store_row_results,
)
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
    store_features,
    store_logit_tile,
)
from .tiles import (
    NO_COLUMN,
    LogitTile,
    add_bias,
    add_hard_label,
    apply_scales,
    compute_target,
    compute_tile_grad_scales,
    compute_tile_ranks,
    compute_tile_state,
    finalize_ranks,
    load_label_logit,
    load_transform,
)

# Exponentials are at most 1. They are multiplied by this before they are rounded to float16, to use its whole range.
FLOAT16_RANGE_FACTOR = tl.constexpr(2.0**15)


class ScaleSums(NamedTuple):
    """The sums over a row's other classes from which the gradient of the `LogitScales` follows."""

    logit_scale: Any  # Σ exp(z − m)·∂z/∂logit_scale
    softcap: Any  # Σ exp(z − m)·∂z/∂softcap
    smoothing: Any  # Σ t·∂z/∂logit_scale


class RowSummary(NamedTuple):
    """What the gradients need from a row besides its `SoftmaxState`. Its `ScaleSums` follow it in memory."""

    label_logit: Any  # Wx + b
    other_max_logit: Any  # the maximum z of the other classes, which is the m of `ScaleSums` and of the weighted sum


SCALE_SUMS_STRIDE = tl.constexpr(len(ScaleSums._fields))
SCALE_SUMS_COLUMN = tl.constexpr(len(RowSummary._fields))
SUMMARY_STRIDE = tl.constexpr(len(RowSummary._fields) + len(ScaleSums._fields))


class RowSums(NamedTuple):
    """The reductions over some of a row's classes. A field without a buffer in `PartialBuffers` is a placeholder."""

    state: Any  # `SoftmaxState`
    ranks: Any  # `RowRanks`, with a column as the prediction
    scale_sums: Any  # `ScaleSums`
    weighted_sum: Any  # (rows, D): Σ exp(z − m)·W over the classes, with the soft cap's derivative in each term


class PartialBuffers(NamedTuple):
    """The `RowSums` of every split: one (split count, n, fields) tensor for each field, or None if it is not needed."""

    state_ptr: Any
    ranks_ptr: Any
    scale_sums_ptr: Any
    weighted_sum_ptr: Any


@triton.jit
def label_logits_kernel(matmul: MatmulArgs, args: GpuKernelArgs) -> None:
    """Store each label's Wx + b in `args.label_logits_ptr`, or 0 if the label is not a local class.

    The values are the diagonal of a square tile, so the tensor cores round them as they round the other logits. With a
    dot product, two equal rows of W could give unequal logits, and so a wrong rank.
    """
    start, offsets, row_mask = get_partition(matmul, matmul.row_count, 0, matmul.block_rows).block
    rows = start + offsets
    _is_valid, label_column = load_labels(args, rows, row_mask)
    has_label = label_column >= 0
    row_block = Block(start, offsets, row_mask)
    x = load_parts(matmul, matmul.x_ptr, matmul.row_count, row_block, None)
    products, _weight = compute_products(matmul, x, row_block, make_label_block(label_column), None, None)
    diagonal = tl.sum(tl.where(offsets[:, None] == offsets[None, :], products, 0), 1)
    tl.store(args.label_logits_ptr + rows, add_bias(args, diagonal, label_column, has_label), row_mask)


@triton.jit
def partial_softmax_kernel(
    matmul: MatmulArgs, x_descriptor: tl.tensor_descriptor, weight_descriptor: tl.tensor_descriptor,
    args: GpuKernelArgs, exclusions: ExclusionKeys, partials: PartialBuffers,
    exps_ptr: tl.tensor, exps_stride: int, exps_descriptor: tl.tensor_descriptor,
) -> None:  # fmt: skip
    """Store the `RowSums` of one block of rows over the other classes of one split, by the online softmax algorithm.

    If there is an `exps_ptr`, it receives exp(z − the label's z without `label_offset`), times the soft cap's
    derivative, with 0 at the label and in ignored rows. Those values may overflow; the `RowSums` cannot.
    """
    partition = get_partition(matmul, matmul.row_count, args.column_count, matmul.block_rows)
    rows, row_mask = partition.block.start + partition.block.offsets, partition.block.mask
    is_valid, label_column = load_labels(args, rows, row_mask)
    transform = load_transform(args, rows, row_mask, label_column)
    label_tile = make_label_tile(args, transform, tl.load(args.label_logits_ptr + rows, row_mask, 0))
    label = load_label_logit(args, rows, row_mask, transform, label_tile.z)
    exp_offset = tl.where(is_valid, label_tile.capped, float("inf"))
    x = load_parts(matmul, matmul.x_ptr, matmul.row_count, partition.block, x_descriptor)

    sums = _make_empty_sums(matmul)
    next_masked_column = _find_masked_column(args, label_column, partition.start)
    if exclusions is not None:
        cursors = seek_exclusions(exclusions, rows, partition.start)
    tl.assume(partition.start < partition.stop)  # if the loop could be empty, ptxas would serialise its wgmma
    stage_count: tl.constexpr = get_outer_stage_count(matmul.block_features, matmul.feature_count)
    for start in tl.range(partition.start, partition.stop, matmul.block_classes, num_stages=stage_count):
        class_block = make_block(start, args.column_count, matmul.block_classes)
        products, weight = compute_products(matmul, x, partition.block, class_block, x_descriptor, weight_descriptor)
        offsets, class_mask = class_block.offsets, class_block.mask
        columns = start + offsets
        is_other = _mask_other_classes(offsets, label_column - start, args.column_count - start)
        unscaled = add_bias(args, products, columns, class_mask)
        capped = apply_scales(args, unscaled, transform.scales)
        z = capped
        # Masking would take a quarter of the loop's instructions, and few tiles need it.
        if next_masked_column < start + matmul.block_classes:
            z = tl.where(is_other, capped, -float("inf"))
            next_masked_column = _find_masked_column(args, label_column, start + matmul.block_classes)
        if exclusions is not None:
            z, cursors = mask_excluded(exclusions, rows, cursors, z, start, args.column_count)
        tile = LogitTile(unscaled=unscaled, capped=capped, z=z)

        max_logit = tl.maximum(sums.state.max_logit, tl.max(tile.z, 1))
        sums = _rescale_sums(sums, max_logit)
        exps = exp(tile.z - max_logit[:, None])  # the compiler shares these with `compute_tile_state`
        state = compute_tile_state(args, rows, tile.z, max_logit, columns, class_mask, is_other)
        ranks, scale_sums, weighted_sum = sums.ranks, sums.scale_sums, sums.weighted_sum
        if partials.ranks_ptr is not None:
            wins_ties = offsets < (label.column - start)[:, None]
            ranks = _add_ranks(ranks, compute_tile_ranks(tile.z, max_logit, start, offsets, label, wins_ties))
        if partials.scale_sums_ptr is not None:
            tile_sums = _compute_scale_sums(args, tile, transform.scales, exps, columns, class_mask, is_other)
            scale_sums = _add_scale_sums(scale_sums, tile_sums)
        if args.has_softcap:
            exps = formula.backprop_softcap(exps, capped, transform.scales.softcap)
        if partials.weighted_sum_ptr is not None:
            weighted_sum = accumulate_matmul(exps * _get_range_factor(matmul), weight, weighted_sum)
        if exps_ptr is not None:
            stored_exps = exps * exp(max_logit - exp_offset)[:, None]
            store_logit_tile(args, exps_ptr, exps_stride, exps_descriptor, partition.block, class_block, stored_exps)
        sums = RowSums(formula.add_states(sums.state, state), ranks, scale_sums, weighted_sum)

    _store_sums(matmul, args, partials, _get_split_rows(matmul, partition.block, partition.split_index), sums)


@triton.jit
def merge_splits_kernel(
    matmul: MatmulArgs, args: GpuKernelArgs, partials: PartialBuffers, summary_ptr: tl.tensor,
    weighted_sum_ptr: tl.tensor,
) -> None:  # fmt: skip
    """Merge the splits of one block of rows in order, add the label, and fill the output buffers of `args`.

    `summary_ptr` receives each row's `RowSummary`, and `weighted_sum_ptr` its weighted sum. Either may be None.
    """
    row_block = get_partition(matmul, matmul.row_count, 0, matmul.block_rows).block
    rows, row_mask = row_block.start + row_block.offsets, row_block.mask
    sums = _make_empty_sums(matmul)
    for split_index in range(tl.cdiv(args.column_count, matmul.split_size)):
        sums = _merge_sums(sums, _load_sums(matmul, partials, _get_split_rows(matmul, row_block, split_index)))

    label_logit = tl.load(args.label_logits_ptr + rows, row_mask, 0)
    if summary_ptr is not None:
        summary_ptrs = summary_ptr + rows * SUMMARY_STRIDE
        store_record(summary_ptrs, RowSummary(label_logit, sums.state.max_logit), row_mask, SCALE_SUMS_COLUMN)
        store_record(summary_ptrs + SCALE_SUMS_COLUMN, sums.scale_sums, row_mask, SCALE_SUMS_STRIDE)
    if weighted_sum_ptr is not None:
        store_features(matmul, weighted_sum_ptr, row_block, sums.weighted_sum / _get_range_factor(matmul))

    is_valid, label_column = load_labels(args, rows, row_mask)
    has_label = label_column >= 0
    transform = load_transform(args, rows, row_mask, label_column)
    z = tl.where(has_label, make_label_tile(args, transform, label_logit).z, -float("inf"))
    max_logit = tl.maximum(sums.state.max_logit, z)
    sums = _rescale_sums(sums, max_logit)
    label_state = compute_tile_state(args, rows, z[:, None], max_logit, label_column[:, None], has_label[:, None])
    state = add_hard_label(args, formula.add_states(sums.state, label_state), label_column, z)
    label_ranks = RowRanks(tl.where(z == max_logit, label_column, NO_COLUMN), tl.zeros_like(label_column))
    ranks = finalize_ranks(args, _add_ranks(sums.ranks, label_ranks), label_column)
    store_row_results(args, rows, row_mask, is_valid, state, ranks)


@triton.jit
def load_summary(summary_ptr: tl.tensor, rows: tl.tensor, row_mask: tl.tensor) -> tuple:
    """Return the `RowSummary` and the `ScaleSums` that `merge_splits_kernel` stored."""
    ptrs = summary_ptr + rows * SUMMARY_STRIDE
    summary = RowSummary(tl.load(ptrs, row_mask, 0), tl.load(ptrs + 1, row_mask, 0))
    return summary, _load_scale_sums(ptrs + SCALE_SUMS_COLUMN, row_mask)


@triton.jit
def _mask_other_classes(offsets: tl.tensor, label_position: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return the tile's mask of the `offsets` that are below `limit` and differ from `label_position`."""
    # In the tensor cores' layout, only bits 1 and 2 of a column depend on the thread. The other bits become immediate
    # operands, which saves a register for each of the thread's columns.
    thread_part, constant_part = offsets & 6, offsets & ~6
    return (constant_part != label_position[:, None] - thread_part) & (constant_part < limit - thread_part)


@triton.jit
def _find_masked_column(args: GpuKernelArgs, label_column: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Return the first column from `start` on that is the label of one of the rows, or follows the last class."""
    return tl.min(tl.where(label_column >= start, label_column, args.column_count))


@triton.jit
def _get_split_rows(matmul: MatmulArgs, row_block: Block, split_index: tl.tensor) -> Block:
    """Return the position of `row_block` in a `PartialBuffers` tensor, with the first two dimensions flattened."""
    return Block(tl.cast(split_index, tl.int64) * matmul.row_count + row_block.start, row_block.offsets, row_block.mask)


@triton.jit
def _get_range_factor(matmul: MatmulArgs) -> tl.tensor:
    return FLOAT16_RANGE_FACTOR if matmul.x_ptr.dtype.element_ty == tl.float16 else 1.0


@triton.jit
def _compute_scale_sums(
    args: GpuKernelArgs, tile: LogitTile, scales: LogitScales, exps: tl.tensor, columns: tl.tensor,
    class_mask: tl.tensor, is_other: tl.tensor,
) -> ScaleSums:  # fmt: skip
    exp_sums = compute_tile_grad_scales(args, exps, tile, scales, None)
    smoothing = tl.zeros_like(exp_sums.logit_scale)
    if args.has_dense_target:
        t = compute_target(args, 0.0, columns, class_mask)
        smoothing = compute_tile_grad_scales(args, t, tile, scales, is_other).logit_scale
    return ScaleSums(exp_sums.logit_scale, exp_sums.softcap, smoothing)


@triton.jit
def _make_empty_sums(matmul: MatmulArgs) -> RowSums:
    zero = tl.zeros((matmul.block_rows,), tl.float32)
    zero_rank = tl.zeros((matmul.block_rows,), tl.int32)
    return RowSums(
        state=SoftmaxState(zero + get_finite_min(zero), zero, zero, zero, zero, zero, zero),
        ranks=RowRanks(prediction=zero_rank + NO_COLUMN, target_rank=zero_rank),
        scale_sums=ScaleSums(zero, zero, zero),
        weighted_sum=tl.zeros((matmul.block_rows, matmul.block_features), tl.float32),
    )


@triton.jit
def _rescale_sums(sums: RowSums, max_logit: tl.tensor) -> RowSums:
    """Extend `formula.rescale_to_max` to `sums`. If the maximum has grown, the earlier prediction is discarded."""
    rescale = exp(sums.state.max_logit - max_logit)
    ranks, scale_sums = sums.ranks, sums.scale_sums
    return RowSums(
        state=formula.rescale_to_max(sums.state, max_logit),
        ranks=RowRanks(tl.where(sums.state.max_logit == max_logit, ranks.prediction, NO_COLUMN), ranks.target_rank),
        scale_sums=ScaleSums(
            logit_scale=formula.multiply_no_nan(rescale, scale_sums.logit_scale),  # logits of `finfo.min` sum to −inf
            softcap=formula.multiply_no_nan(rescale, scale_sums.softcap),
            smoothing=scale_sums.smoothing,
        ),
        weighted_sum=sums.weighted_sum * rescale[:, None],
    )


@triton.jit
def _merge_sums(a: RowSums, b: RowSums) -> RowSums:
    max_logit = tl.maximum(a.state.max_logit, b.state.max_logit)
    a = _rescale_sums(a, max_logit)
    b = _rescale_sums(b, max_logit)
    return RowSums(
        state=formula.add_states(a.state, b.state),
        ranks=_add_ranks(a.ranks, b.ranks),
        scale_sums=_add_scale_sums(a.scale_sums, b.scale_sums),
        weighted_sum=a.weighted_sum + b.weighted_sum,
    )


@triton.jit
def _add_ranks(a: RowRanks, b: RowRanks) -> RowRanks:
    """Merge two `RowRanks` whose predictions refer to the same maximum."""
    return RowRanks(tl.minimum(a.prediction, b.prediction), a.target_rank + b.target_rank.to(tl.int32))


@triton.jit
def _add_scale_sums(a: ScaleSums, b: ScaleSums) -> ScaleSums:
    return ScaleSums(a.logit_scale + b.logit_scale, a.softcap + b.softcap, a.smoothing + b.smoothing)


@triton.jit
def _store_sums(
    matmul: MatmulArgs, args: GpuKernelArgs, partials: PartialBuffers, row_block: Block, sums: RowSums
) -> None:
    rows, row_mask = row_block.start + row_block.offsets, row_block.mask
    # Store constants in the fields that the call does not use, so that the compiler removes them from the loop.
    state, zero = sums.state, tl.zeros_like(sums.state.sum_exp)
    used_state = SoftmaxState(
        max_logit=state.max_logit,
        sum_exp=state.sum_exp,
        exp_dot=state.exp_dot if args.needs_full_state else zero,
        target_sum=state.target_sum if args.has_dense_target else zero,
        target_dot=state.target_dot if args.has_dense_target else zero,
        label_prob_sum=zero,
        label_dot=zero,
    )
    store_record(partials.state_ptr + rows * STATE_STRIDE, used_state, row_mask, STATE_STRIDE)
    if partials.ranks_ptr is not None:
        store_record(partials.ranks_ptr + rows * RANKS_STRIDE, sums.ranks, row_mask, RANKS_STRIDE)
    if partials.scale_sums_ptr is not None:
        store_record(partials.scale_sums_ptr + rows * SCALE_SUMS_STRIDE, sums.scale_sums, row_mask, SCALE_SUMS_STRIDE)
    if partials.weighted_sum_ptr is not None:
        store_features(matmul, partials.weighted_sum_ptr, row_block, sums.weighted_sum)


@triton.jit
def _load_sums(matmul: MatmulArgs, partials: PartialBuffers, row_block: Block) -> RowSums:
    rows, row_mask = row_block.start + row_block.offsets, row_block.mask
    _state, ranks, scale_sums, weighted_sum = _make_empty_sums(matmul)
    if partials.ranks_ptr is not None:
        ptrs = partials.ranks_ptr + rows * RANKS_STRIDE
        ranks = RowRanks(tl.load(ptrs, row_mask, 0), tl.load(ptrs + 1, row_mask, 0))
    if partials.scale_sums_ptr is not None:
        scale_sums = _load_scale_sums(partials.scale_sums_ptr + rows * SCALE_SUMS_STRIDE, row_mask)
    if partials.weighted_sum_ptr is not None:
        weighted_sum = load_features(matmul, partials.weighted_sum_ptr, row_block)
    return RowSums(load_state(partials.state_ptr, rows, row_mask), ranks, scale_sums, weighted_sum)


@triton.jit
def _load_scale_sums(ptrs: tl.tensor, row_mask: tl.tensor) -> ScaleSums:
    return ScaleSums(tl.load(ptrs, row_mask, 0), tl.load(ptrs + 1, row_mask, 0), tl.load(ptrs + 2, row_mask, 0))
