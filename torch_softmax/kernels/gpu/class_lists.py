"""Kernel code for the arguments that list several classes for each row: `exclude` and `target_classes`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .common import GpuKernelArgs, get_next_float, load_or_zero, load_scales
from .tiles import LogitTransform, apply_scales, make_logit_tile


@triton.jit
def mark_excluded_kernel(
    logits_ptr: tl.tensor, row_stride: int, exclude_ptr: tl.tensor, exclude_count: int, args: GpuKernelArgs,
    BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Store −inf in the excluded classes of one row of Wx, which is how `make_logit_tile` recognises them."""
    row = tl.program_id(0).to(tl.int64)
    for start in range(0, exclude_count, BLOCK_SIZE):
        offsets = start + tl.arange(0, BLOCK_SIZE)
        columns = tl.load(exclude_ptr + row * exclude_count + offsets, offsets < exclude_count, -1) - args.first_class
        marks = tl.full((BLOCK_SIZE,), -float("inf"), tl.float32).to(logits_ptr.dtype.element_ty)
        tl.store(logits_ptr + row * row_stride + columns, marks, (columns >= 0) & (columns < args.column_count))


@triton.jit
def target_ranks_kernel(
    logits_ptr: tl.tensor, row_stride: int, args: GpuKernelArgs,
    classes_ptr: tl.tensor, target_logits_ptr: tl.tensor, ranks_ptr: tl.tensor, target_count: int,
    BLOCK_TARGETS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Store `RowKernelArgs.target_ranks` of one row. Each pass over the row ranks `BLOCK_TARGETS` targets."""
    row = tl.program_id(0).to(tl.int64)
    transform = LogitTransform(scales=load_scales(args), label_column=-1, label_offset=0.0)
    for first_target in range(0, target_count, BLOCK_TARGETS):
        targets = first_target + tl.arange(0, BLOCK_TARGETS)
        offsets, target_mask = row * target_count + targets, targets < target_count
        target_column = (load_or_zero(classes_ptr + offsets, target_mask) - args.first_class).to(tl.int32)[:, None]
        target_z = apply_scales(args, load_or_zero(target_logits_ptr + offsets, target_mask), transform.scales)[:, None]
        counts = tl.zeros((BLOCK_TARGETS, BLOCK_COLUMNS), tl.int32)
        for start in range(0, args.column_count, BLOCK_COLUMNS):
            columns = start + tl.arange(0, BLOCK_COLUMNS)[None, :]
            mask = columns < args.column_count
            z = make_logit_tile(
                args, transform, load_or_zero(logits_ptr + row * row_stride + columns, mask), columns, mask
            ).z
            threshold = tl.where(
                columns < target_column, target_z, get_next_float(target_z)
            )  # a lower class wins a tie
            counts += ((z >= threshold) & (columns != target_column) & mask).to(tl.int32)
        tl.store(ranks_ptr + offsets, tl.sum(counts, 1), target_mask)


class ExclusionKeys(NamedTuple):
    """The excluded logits, for a kernel that holds a block of indices i, and loops over the other dimension's j."""

    keys_ptr: Any  # int64 and ascending: i·`stride` + j for each excluded logit, and a last key above all the others
    key_count: int
    stride: int  # at least 2 more than the largest j; keys whose j is −1 or just above the largest are padding


class ExclusionCursors(NamedTuple):
    """For each index i of a block, its first excluded logit that the loop has not passed."""

    position: Any  # in `ExclusionKeys.keys_ptr`
    next_index: Any  # that logit's j, or a value above the largest j


@triton.jit
def _read_cursors(keys: ExclusionKeys, indices: tl.tensor, position: tl.tensor) -> ExclusionCursors:
    next_index = tl.minimum(tl.load(keys.keys_ptr + position) - indices * keys.stride, keys.stride)
    return ExclusionCursors(position, next_index.to(tl.int32))


@triton.jit
def seek_exclusions(keys: ExclusionKeys, indices: tl.tensor, start: tl.tensor) -> ExclusionCursors:
    """Return the cursors of the int64 `indices` for a loop that begins at `start`, by a binary search."""
    low = tl.zeros_like(indices)
    span = tl.cast(keys.key_count, tl.int64)
    while span > 1:
        half = span // 2
        low = tl.where(tl.load(keys.keys_ptr + low + (half - 1)) < indices * keys.stride + start, low + half, low)
        span -= half
    return _read_cursors(keys, indices, low)


@triton.jit
def mask_excluded(
    keys: ExclusionKeys, indices: tl.tensor, cursors: ExclusionCursors, z: tl.tensor, start: tl.tensor, count: tl.tensor
) -> tuple:
    """Return `z` with −inf at the excluded logits of the tile, and the advanced `cursors`.

    The axes of `z` are i and j − `start`, and j is below `count`. Each iteration masks one logit for every i that still
    has one in the tile.
    """
    stop = tl.minimum(start + z.shape[1], count)
    while tl.min(cursors.next_index) < stop:
        z = tl.where(tl.arange(0, z.shape[1]) == (cursors.next_index - start)[:, None], -float("inf"), z)
        cursors = _read_cursors(keys, indices, cursors.position + (cursors.next_index < stop).to(tl.int64))
    return z, cursors
