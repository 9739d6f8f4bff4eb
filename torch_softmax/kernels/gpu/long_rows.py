"""The cross-entropy kernel for rows that do not fit in registers.

Each program makes up to two memory-bound passes over one row. The first pass is skipped if the state was saved. In it,
each thread loads every `THREAD_COUNT`-th 16-byte vector and accumulates a private `SoftmaxState`, so no loop has a
barrier or a shuffle. The threads' states are merged once, after that pass. The second pass stores the gradient, if
one is needed. That pass starts at the end of the row, which is the part most likely to be in the L2 cache.

A tile is one vector for each thread. A row has three parts:

- the body, which is processed `UNROLL` tiles at a time, without a mask;
- the remaining complete vectors, which are processed one masked tile at a time;
- the edges: the few logits before the first aligned address and after the last complete vector. They stay in registers.

The loops treat the column of a hard label like any other column. After the loops, the label's terms are added to the
state, and the gradient in the label's column is overwritten with the correct value.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...formula import LogitScales, RowRanks, SoftmaxState
from .common import (
    GpuKernelArgs,
    formula,
    get_finite_min,
    load_labels,
    load_or_zero,
    load_state,
    store_grad_scales,
    store_rounded,
    store_row_results,
)
from .tiles import (
    NO_COLUMN,
    GradientInputs,
    LabelLogit,
    LogitTile,
    add_grad_scales,
    add_hard_label,
    compute_grad_logits,
    compute_grad_z,
    compute_target,
    compute_tile_grad_scales,
    compute_tile_ranks,
    compute_tile_state,
    finalize_ranks,
    load_gradient_inputs,
    load_label_logit,
    load_soft_targets,
    load_transform,
    make_logit_tile,
    reduce_grad_scales,
)


class LongRow(NamedTuple):
    """The layout of one row. Offsets are relative to its first aligned address: column = `aligned_column` + offset."""

    row_index: Any
    logits_ptr: Any  # points to the first aligned address
    aligned_column: Any  # the column at the first aligned address
    body_end: Any  # the offset after the body
    vectors_end: Any  # the offset after the last complete vector
    tile_offsets: Any  # (THREAD_COUNT, VECTOR_SIZE): the offsets of the first tile
    edge_offsets: Any  # (1, 2·VECTOR_SIZE): the offsets of the edges, and padding
    edge_mask: Any  # true for the `edge_offsets` that are within the row
    edge_tile: Any  # a `LogitTile`
    transform: Any  # a `LogitTransform`
    label_column: Any  # −1 if the row is ignored, or its label is not in any column
    label_tile: Any  # a `LogitTile` of scalars: the label's logit


@triton.jit
def long_rows_kernel(
    logits_ptr: tl.tensor, grad_logits_ptr: tl.tensor, row_stride: int, args: GpuKernelArgs,
    IS_ALIGNED: tl.constexpr, THREAD_COUNT: tl.constexpr, VECTOR_SIZE: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the loss and `grad_logits` of one row in each program. The module's docstring describes the passes."""
    BODY_STEP: tl.constexpr = UNROLL * THREAD_COUNT * VECTOR_SIZE
    row_index = tl.program_id(0).to(tl.int64)
    row_start = row_index * row_stride
    aligned_start = tl.cdiv(row_start, VECTOR_SIZE) * VECTOR_SIZE
    aligned_column = 0 if IS_ALIGNED else (aligned_start - row_start).to(tl.int32)
    vectors_end = tl.maximum(args.column_count - aligned_column, 0) // VECTOR_SIZE * VECTOR_SIZE
    edge_offsets = tl.arange(0, 2 * VECTOR_SIZE)[None, :] - aligned_column
    edge_offsets = tl.where(edge_offsets < 0, edge_offsets, vectors_end + edge_offsets)
    edge_mask = aligned_column + edge_offsets < args.column_count
    row_mask = row_index >= 0  # always true
    is_valid, label_column = load_labels(args, row_index, row_mask)
    transform = load_transform(args, row_index, row_mask, label_column)
    # An ignored row must not be loaded: no barrier would order the load before the stores that zero its gradient.
    edge_logits = load_or_zero(logits_ptr + aligned_start + edge_offsets, edge_mask & is_valid)
    row = LongRow(
        row_index=row_index,
        logits_ptr=logits_ptr + aligned_start,
        aligned_column=aligned_column,
        body_end=vectors_end // BODY_STEP * BODY_STEP,
        vectors_end=vectors_end,
        tile_offsets=tl.arange(0, THREAD_COUNT)[:, None] * VECTOR_SIZE + tl.arange(0, VECTOR_SIZE)[None, :],
        edge_offsets=edge_offsets,
        edge_mask=edge_mask,
        edge_tile=make_logit_tile(args, transform, edge_logits, aligned_column + edge_offsets, edge_mask),
        transform=transform,
        label_column=label_column,
        label_tile=make_logit_tile(
            args,
            transform,
            load_or_zero(logits_ptr + row_start + label_column, label_column >= 0),
            label_column,
            label_column >= 0,
        ),
    )

    if is_valid:
        if args.saved_state_ptr is None:
            state, ranks = _reduce_row(args, row, UNROLL)
            store_row_results(args, row_index, row_mask, is_valid, state, ranks)
        else:
            state = load_state(args.saved_state_ptr, row_index, row_mask)
            tl.debug_barrier()  # every thread must load the edges and the label's logit before they are overwritten
        if grad_logits_ptr is not None:
            _backprop_row(args, row, grad_logits_ptr + aligned_start, state, UNROLL)
    else:
        zero = tl.zeros_like(row.label_tile.z)
        # `store_row_results` replaces both placeholders with the values of an ignored row.
        placeholder_state = SoftmaxState(
            max_logit=zero,
            sum_exp=zero,
            exp_dot=zero,
            target_sum=zero,
            target_dot=zero,
            label_prob_sum=zero,
            label_dot=zero,
        )
        placeholder_ranks = RowRanks(prediction=label_column, target_rank=label_column)
        store_row_results(args, row_index, row_mask, is_valid, placeholder_state, placeholder_ranks)
        if grad_logits_ptr is not None:
            _store_zero_gradient(row, grad_logits_ptr + aligned_start)


@triton.jit
def _reduce_row(args: GpuKernelArgs, row: LongRow, UNROLL: tl.constexpr) -> tuple:
    """Run the first pass, and return the row's `SoftmaxState` and `RowRanks`."""
    TILE_SIZE: tl.constexpr = row.tile_offsets.numel
    zero = tl.zeros((row.tile_offsets.shape[0],), row.label_tile.z.dtype)
    label = load_label_logit(args, row.row_index, row.row_index >= 0, row.transform, row.label_tile.z)
    state = SoftmaxState(
        max_logit=zero + get_finite_min(zero),
        sum_exp=zero,
        exp_dot=zero,
        target_sum=zero,
        target_dot=zero,
        label_prob_sum=zero,
        label_dot=zero,
    )
    # `NO_COLUMN` is greater than any column, so `tl.minimum` replaces it with the column of the maximum.
    ranks = RowRanks(prediction=zero.to(tl.int32) + NO_COLUMN, target_rank=zero.to(tl.float32))
    for start in range(0, row.body_end, UNROLL * TILE_SIZE):
        offsets = start + row.tile_offsets
        state, ranks = _accumulate_tiles(args, row, label, state, ranks, offsets, mask=None, TILE_COUNT=UNROLL)
    for start in range(row.body_end, row.vectors_end, TILE_SIZE):
        offsets = start + row.tile_offsets
        mask = offsets < row.vectors_end
        state, ranks = _accumulate_tiles(args, row, label, state, ranks, offsets, mask, TILE_COUNT=1)
    if args.ranks_ptr is not None:
        tie_count = _count_ties_in_label_vector(args, row, label)
    state, ranks = _merge_threads(args, state, ranks)
    if args.ranks_ptr is not None:
        ranks = RowRanks(prediction=ranks.prediction, target_rank=ranks.target_rank + tie_count)
    state, ranks = _merge_edges(args, row, label, state, ranks)
    state = add_hard_label(args, state, row.label_column, row.label_tile.z)
    return state, finalize_ranks(args, ranks, row.label_column)


@triton.jit
def _load_tiles(row: LongRow, offsets: tl.tensor, mask: tl.tensor, TILE_COUNT: tl.constexpr) -> tuple:
    """Return Wx of `TILE_COUNT` consecutive tiles. The loads are issued together, so that their latencies overlap."""
    tiles = ()
    for i in tl.static_range(TILE_COUNT):
        tiles = tiles + (load_or_zero(row.logits_ptr + offsets + i * offsets.numel, mask),)  # type: ignore[assignment]
    return tiles


@triton.jit
def _accumulate_tiles(
    args: GpuKernelArgs, row: LongRow, label: LabelLogit, state: SoftmaxState, ranks: RowRanks,
    offsets: tl.tensor, mask: tl.tensor, TILE_COUNT: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return each thread's `state` and `ranks`, updated with the `TILE_COUNT` tiles that start at `offsets`."""
    VECTOR_SIZE: tl.constexpr = offsets.shape[1]
    logits = _load_tiles(row, offsets, mask, TILE_COUNT)
    max_logit = state.max_logit
    z_tiles = ()
    for i in tl.static_range(TILE_COUNT):
        tile = make_logit_tile(args, row.transform, logits[i], row.aligned_column + offsets + i * offsets.numel, mask)
        z_tiles = z_tiles + (tile.z,)  # type: ignore[assignment]
        max_logit = tl.maximum(max_logit, tl.max(z_tiles[i], 1))

    prediction = tl.where(max_logit > state.max_logit, NO_COLUMN, ranks.prediction)
    target_rank = ranks.target_rank
    state = formula.rescale_to_max(state, max_logit)
    for i in tl.static_range(TILE_COUNT):
        columns = row.aligned_column + offsets + i * offsets.numel
        state = formula.add_states(state, compute_tile_state(args, row.row_index, z_tiles[i], max_logit, columns, mask))
        if args.ranks_ptr is not None:
            lanes = tl.arange(0, VECTOR_SIZE)[None, :]
            first_column = tl.sum(tl.where(lanes == 0, columns, 0), 1)
            # A logit that equals the label's ranks above the label only if its whole vector precedes the label.
            # `_count_ties_in_label_vector` counts the ties in the vector that contains the label.
            is_before_label = first_column + VECTOR_SIZE <= label.column
            tile_ranks = compute_tile_ranks(
                z_tiles[i], max_logit, first_column, lanes, label, wins_ties=is_before_label[:, None]
            )
            prediction = tl.minimum(prediction, tile_ranks.prediction)
            target_rank += tile_ranks.target_rank
    return state, RowRanks(prediction=prediction, target_rank=target_rank)


@triton.jit
def _count_ties_in_label_vector(args: GpuKernelArgs, row: LongRow, label: LabelLogit) -> tl.tensor:
    """Count the logits that equal the label's and precede it in the same vector. `_accumulate_tiles` omits them."""
    VECTOR_SIZE: tl.constexpr = row.tile_offsets.shape[1]
    label_row_offset = label.column - row.aligned_column
    offsets = tl.maximum(label_row_offset, 0) // VECTOR_SIZE * VECTOR_SIZE + tl.arange(0, VECTOR_SIZE)[None, :]
    mask = (offsets < label_row_offset) & (offsets < row.vectors_end)
    logits = load_or_zero(row.logits_ptr + offsets, mask)
    z = make_logit_tile(args, row.transform, logits, row.aligned_column + offsets, mask).z
    return tl.sum(tl.where(mask & (z == label.z), 1.0, 0.0))


@triton.jit
def _merge_threads(args: GpuKernelArgs, state: SoftmaxState, ranks: RowRanks) -> tuple:
    """Apply `formula.merge_states` across the threads. All sums share one reduction, to minimise barriers."""
    if args.ranks_ptr is None:
        max_logit = tl.max(state.max_logit, 0)
        prediction = tl.zeros((), tl.int32)
    else:
        max_logit, prediction = tl.reduce((state.max_logit, ranks.prediction), 0, _combine_argmax)
    state = formula.rescale_to_max(state, max_logit)
    zero = tl.zeros_like(max_logit)
    exp_dot, target_sum, target_dot, label_prob_sum, label_dot, target_rank = zero, zero, zero, zero, zero, zero
    if args.has_dense_target:
        partials = (
            state.sum_exp,
            state.exp_dot,
            state.target_sum,
            state.target_dot,
            state.label_prob_sum,
            state.label_dot,
            ranks.target_rank,
        )
        sum_exp, exp_dot, target_sum, target_dot, label_prob_sum, label_dot, target_rank = _sum_blocks(
            partials, PADDED_COUNT=8
        )
    elif args.needs_full_state or args.ranks_ptr is not None:  # `exp_dot` or the rank is needed, besides `sum_exp`
        sum_exp, exp_dot, target_rank = _sum_blocks((state.sum_exp, state.exp_dot, ranks.target_rank), PADDED_COUNT=4)
    else:
        sum_exp = tl.sum(state.sum_exp, 0)
    state = SoftmaxState(
        max_logit=max_logit,
        sum_exp=sum_exp,
        exp_dot=exp_dot,
        target_sum=target_sum,
        target_dot=target_dot,
        label_prob_sum=label_prob_sum,
        label_dot=label_dot,
    )
    return state, RowRanks(prediction=prediction, target_rank=target_rank)


@triton.jit
def _combine_argmax(a: tl.tensor, a_column: tl.tensor, b: tl.tensor, b_column: tl.tensor) -> tuple:
    """Return the greater logit and its column. The lower column wins a tie."""
    is_a_selected = (a > b) | ((a == b) & (a_column < b_column))
    return tl.where(is_a_selected, a, b), tl.where(is_a_selected, a_column, b_column)


@triton.jit
def _sum_blocks(blocks: tl.tuple, PADDED_COUNT: tl.constexpr) -> tuple:
    """Return the sum of each 1-D block in `blocks`, from one reduction of a matrix with `PADDED_COUNT` columns."""
    columns = tl.arange(0, PADDED_COUNT)
    matrix = tl.zeros((blocks[0].numel, PADDED_COUNT), blocks[0].dtype)
    for i in tl.static_range(len(blocks)):
        matrix = tl.where(columns[None, :] == i, blocks[i][:, None], matrix)
    column_sums = tl.sum(matrix, 0)
    sums = ()
    for i in tl.static_range(len(blocks)):
        sums = sums + (tl.sum(tl.where(columns == i, column_sums, 0), 0),)  # type: ignore[assignment]
    return sums


@triton.jit
def _merge_edges(args: GpuKernelArgs, row: LongRow, label: LabelLogit, state: SoftmaxState, ranks: RowRanks) -> tuple:
    """Return `state` and `ranks`, updated with the row's edges."""
    z = row.edge_tile.z
    columns = row.aligned_column + row.edge_offsets
    max_logit = tl.maximum(tl.max(z, 1), state.max_logit)
    tile_state = compute_tile_state(args, row.row_index, z, max_logit, columns, row.edge_mask)
    edge_state = SoftmaxState(  # the tile has one row, so these sums only convert shape (1) to a scalar
        max_logit=tl.sum(tile_state.max_logit, 0),
        sum_exp=tl.sum(tile_state.sum_exp, 0),
        exp_dot=tl.sum(tile_state.exp_dot, 0),
        target_sum=tl.sum(tile_state.target_sum, 0),
        target_dot=tl.sum(tile_state.target_dot, 0),
        label_prob_sum=tl.sum(tile_state.label_prob_sum, 0),
        label_dot=tl.sum(tile_state.label_dot, 0),
    )
    if args.ranks_ptr is not None:
        first_column = tl.zeros_like(max_logit).to(tl.int32)
        edge_ranks = compute_tile_ranks(z, max_logit, first_column, columns, label, wins_ties=columns < label.column)
        prediction = tl.where(edge_state.max_logit > state.max_logit, NO_COLUMN, ranks.prediction)
        ranks = RowRanks(
            prediction=tl.minimum(prediction, tl.sum(edge_ranks.prediction, 0)),
            target_rank=ranks.target_rank + tl.sum(edge_ranks.target_rank, 0),
        )
    return formula.merge_states(state, edge_state), ranks


@triton.jit
def _backprop_row(
    args: GpuKernelArgs, row: LongRow, grad_logits_ptr: tl.tensor, state: SoftmaxState, UNROLL: tl.constexpr
) -> None:
    """Run the second pass, which stores the gradients. `grad_logits_ptr` points to the row's first aligned address."""
    TILE_SIZE: tl.constexpr = row.tile_offsets.numel
    scales = row.transform.scales
    row_values = load_gradient_inputs(args, row.row_index, row.row_index >= 0, state)
    edge_grad_z = _backprop_tile(args, row, grad_logits_ptr, row_values, row.edge_tile, row.edge_offsets, row.edge_mask)
    zero = tl.zeros((row.tile_offsets.shape[0],), state.max_logit.dtype)
    partials = LogitScales(logit_scale=zero, softcap=zero)  # each thread's partial sum of `grad_scales`
    for start in range(row.body_end, row.vectors_end, TILE_SIZE):
        offsets = start + row.tile_offsets
        mask = offsets < row.vectors_end
        partials = _backprop_tiles(args, row, grad_logits_ptr, row_values, partials, offsets, mask, TILE_COUNT=1)
    for offset_from_body_end in range(UNROLL * TILE_SIZE, row.body_end + 1, UNROLL * TILE_SIZE):
        offsets = row.body_end - offset_from_body_end + row.tile_offsets
        partials = _backprop_tiles(
            args, row, grad_logits_ptr, row_values, partials, offsets, mask=None, TILE_COUNT=UNROLL
        )
    if args.grad_scales_ptr is not None:
        edge_partial = _compute_grad_scales(args, row, edge_grad_z, row.edge_tile, row.edge_offsets, row.edge_mask)
        grad_scales = add_grad_scales(reduce_grad_scales(args, partials), reduce_grad_scales(args, edge_partial))

    if args.soft_targets_ptr is None:  # overwrite the column of the hard label
        has_label = row.label_column >= 0
        label_prob = tl.zeros_like(row_values.row_weight) + 1
        weighted_t = row_values.row_weight * compute_target(args, label_prob, row.label_column, has_label)
        grad_z = compute_grad_z(args, row.label_tile.z, label_prob, weighted_t, row_values)
        tl.debug_barrier()  # the earlier store to the label's column must complete before it is overwritten
        label_ptr = grad_logits_ptr + (row.label_column - row.aligned_column)
        store_rounded(label_ptr, compute_grad_logits(grad_z, row.label_tile, scales), has_label)
        if args.grad_label_offset_ptr is not None:
            tl.store(args.grad_label_offset_ptr + row.row_index, grad_z, has_label)
        if args.grad_scales_ptr is not None:
            label_partial = compute_tile_grad_scales(args, grad_z, row.label_tile, scales, has_label)
            grad_scales = add_grad_scales(grad_scales, label_partial)
    if args.grad_scales_ptr is not None:
        store_grad_scales(args, row.row_index, row.row_index >= 0, grad_scales)


@triton.jit
def _backprop_tiles(
    args: GpuKernelArgs, row: LongRow, grad_logits_ptr: tl.tensor, row_values: GradientInputs, partials: LogitScales,
    offsets: tl.tensor, mask: tl.tensor, TILE_COUNT: tl.constexpr,
) -> LogitScales:  # fmt: skip
    """Compute and store `grad_logits` of `TILE_COUNT` consecutive tiles.

    Return `partials`, each thread's partial sums of `grad_scales`, updated with those tiles.
    """
    logits = _load_tiles(row, offsets, mask, TILE_COUNT)
    for i in tl.static_range(TILE_COUNT):
        tile_offsets = offsets + i * offsets.numel
        tile = make_logit_tile(args, row.transform, logits[i], row.aligned_column + tile_offsets, mask)
        grad_z = _backprop_tile(args, row, grad_logits_ptr, row_values, tile, tile_offsets, mask)
        if args.grad_scales_ptr is not None:
            partials = add_grad_scales(partials, _compute_grad_scales(args, row, grad_z, tile, tile_offsets, mask))
    return partials


@triton.jit
def _backprop_tile(
    args: GpuKernelArgs, row: LongRow, grad_logits_ptr: tl.tensor, row_values: GradientInputs, tile: LogitTile,
    offsets: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Compute and store `grad_logits` of `tile`, and return its `grad_z`."""
    columns = row.aligned_column + offsets
    label_prob = load_soft_targets(args, row.row_index, columns, mask, tile.z)
    weighted_t = (
        row_values.row_weight * compute_target(args, label_prob, columns, mask) if args.has_dense_target else 0.0
    )
    grad_z = compute_grad_z(args, tile.z, label_prob, weighted_t, row_values)
    store_rounded(grad_logits_ptr + offsets, compute_grad_logits(grad_z, tile, row.transform.scales), mask)
    return grad_z


@triton.jit
def _compute_grad_scales(
    args: GpuKernelArgs, row: LongRow, grad_z: tl.tensor, tile: LogitTile, offsets: tl.tensor, mask: tl.tensor
) -> LogitScales:
    """Return each tile row's contribution to the gradient of the scales, excluding the column of a hard label."""
    if args.soft_targets_ptr is None:
        is_not_label = row.aligned_column + offsets != row.label_column
        mask = is_not_label if mask is None else mask & is_not_label
    return compute_tile_grad_scales(args, grad_z, tile, row.transform.scales, mask)


@triton.jit
def _store_zero_gradient(row: LongRow, grad_logits_ptr: tl.tensor) -> None:
    for start in range(0, row.vectors_end, row.tile_offsets.numel):
        offsets = start + row.tile_offsets
        tl.store(grad_logits_ptr + offsets, 0, offsets < row.vectors_end)
    tl.store(grad_logits_ptr + row.edge_offsets, 0, row.edge_mask)
