"""The steps of `formula.py` on a tile: a 2-D block of logits in registers, with classes along its second axis.

A row of a tile is either a row of the logits, or one thread's part of a long row. `mask` is false in the columns beyond
the last class, and is None if the tile has no such column. Values with one element per tile row are 1-D blocks. With
shape (rows, 1), the compiler would hold a copy of each element for every logit that a thread loads.

The local classes are the `args.column_count` classes, from `args.first_class` on, whose logits the kernel receives.
They are all the classes, except for a class block or a shard.

A hard label is a class index, as opposed to a soft target. `label_prob` is the one-hot label or the soft target, and t
is `label_prob` after label smoothing and class weights. m is `max_logit`. `grad_z` is the gradient with respect to z,
and `grad_logits` is the gradient with respect to Wx + b.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...formula import LogitScales, RowOutputs, RowRanks, SoftmaxState
from .common import (
    GpuKernelArgs,
    add_unfused,
    apply_softcap_approx,
    exp,
    formula,
    get_column_count,
    get_finite_min,
    get_next_float,
    load_grad_outputs,
    load_or_zero,
    load_row_weight,
    load_scales,
    load_state,
    multiply_unfused,
    store_grad_scales,
    store_row_results,
    upcast,
)

NO_COLUMN = tl.constexpr(2**30)  # greater than any column, so that `tl.min` ignores it


class LogitTransform(NamedTuple):
    """The parameters that map Wx + b to z."""

    scales: Any  # `LogitScales`
    label_column: Any  # the column to which `label_offset` is added; −1 if the label is not a local class
    label_offset: Any


class LogitTile(NamedTuple):
    """A tile of logits at each stage of the `LogitTransform`."""

    unscaled: Any  # Wx + b
    capped: Any  # after the scale and the soft cap, with −inf in the columns beyond the last class
    z: Any  # `capped`, plus `label_offset` in the label's column, and −inf in the excluded classes


class LabelLogit(NamedTuple):
    """The label's column and logit, against which the other classes are ranked."""

    column: Any  # −1 if the label precedes the local classes, and `column_count` if it follows them
    z: Any


class GradientInputs(NamedTuple):
    """The per-row values from which the gradient is computed."""

    state: Any  # `SoftmaxState`
    row_weight: Any  # the factor of the row's gradient
    grad_outputs: Any  # `RowOutputs`


@triton.jit
def unsqueeze_rows(values: tl.tensor) -> tl.tensor:
    """Return a scalar, or one value for each tile row, in a shape that broadcasts across the tile."""
    if len(values.shape) == 1:
        values = values[:, None]
    return values


@triton.jit
def load_transform(
    args: GpuKernelArgs, rows: tl.tensor, row_mask: tl.tensor, label_column: tl.tensor
) -> LogitTransform:
    if args.label_offset_ptr is None:
        label_offset = 0.0
    else:
        label_offset = tl.load(args.label_offset_ptr + rows, row_mask, 0)
    return LogitTransform(scales=load_scales(args), label_column=label_column, label_offset=label_offset)


@triton.jit
def make_logit_tile(
    args: GpuKernelArgs, transform: LogitTransform, logits: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> LogitTile:
    """Add the bias to `logits`, which holds Wx, and apply `transform`."""
    # If `args` is nested in another tuple, its flags are not constexpr, so a branch cannot add or retype a variable.
    logits = upcast(logits)
    is_excluded = logits == -float("inf")
    if args.has_exclusions:
        logits = tl.where(is_excluded, 0, logits)
    unscaled = add_bias(args, logits, columns, mask)
    capped = apply_scales(args, unscaled, transform.scales)
    if mask is not None:  # masks after the soft cap, because the cap would make −inf finite
        capped = tl.where(mask, capped, -float("inf"))
    z = capped
    if args.label_offset_ptr is not None:
        is_label = columns == unsqueeze_rows(transform.label_column)
        z = tl.where(is_label, capped + unsqueeze_rows(transform.label_offset), capped)
    if args.has_exclusions:
        z = tl.where(is_excluded, -float("inf"), z)
    return LogitTile(unscaled=unscaled, capped=capped, z=z)


@triton.jit
def add_bias(args: GpuKernelArgs, logits: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return Wx + b in the accumulation dtype. `logits` holds Wx."""
    unscaled = upcast(logits)
    if args.bias_ptr is not None:
        unscaled = add_unfused(unscaled, upcast(load_or_zero(args.bias_ptr + columns, mask)))
    return unscaled


@triton.jit
def apply_scales(args: GpuKernelArgs, unscaled: tl.tensor, scales: LogitScales) -> tl.tensor:
    """Apply the logit scale and the soft cap as `formula.transform_logit` does, but branch at compile time."""
    z = unscaled
    if args.has_logit_scale:
        z = multiply_unfused(z, scales.logit_scale)
    if args.has_softcap:
        tl.assume(scales.softcap > 0)  # lets the compiler remove the `softcap > 0` conditions in `formula`
        if args.allows_approx_softcap:
            z = apply_softcap_approx(z, scales.softcap)
        else:
            z = formula.apply_softcap(z, scales.softcap)
    return z


@triton.jit
def load_soft_targets(
    args: GpuKernelArgs, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, like: tl.tensor
) -> tl.tensor:
    """Return a tile of the soft targets, or zeros for hard labels, which the caller handles once for each row."""
    if args.soft_targets_ptr is None:
        label_prob = tl.zeros_like(like)
    else:
        label_prob = load_or_zero(args.soft_targets_ptr + unsqueeze_rows(rows) * get_column_count(args) + columns, mask)
    return label_prob


@triton.jit
def compute_target(args: GpuKernelArgs, label_prob: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return t: `label_prob` with label smoothing and the class weights of `columns`."""
    if args.class_weight_ptr is None:
        t = formula.compute_target(label_prob, 1.0, args.label_smoothing, args.class_count)
    else:
        class_weight = load_or_zero(args.class_weight_ptr + columns, mask)
        t = formula.compute_target(label_prob, class_weight, args.label_smoothing, args.class_count)
    return t


@triton.jit
def compute_tile_state(
    args: GpuKernelArgs, rows: tl.tensor, z: tl.tensor, max_logit: tl.tensor, columns: tl.tensor, mask: tl.tensor,
    is_included: tl.tensor = None,
) -> SoftmaxState:  # fmt: skip
    """Return the state of each tile row, relative to `max_logit`. `add_hard_label` adds the terms of a hard label.

    The state omits the logits at which `is_included` is false, where z must be −inf. Its default is `mask`.
    """
    if is_included is None:
        is_included = mask
    shifted = z - max_logit[:, None]
    exps = exp(shifted)
    exp_dot = tl.zeros_like(max_logit)
    target_sum = exp_dot
    target_dot = exp_dot
    label_prob_sum = exp_dot
    label_dot = exp_dot
    if args.needs_full_state:  # the loss alone does not use `exp_dot`, `label_prob_sum` or `label_dot`
        exp_dot = tl.sum(exps * tl.maximum(shifted, get_finite_min(z)), 1)
    if args.has_dense_target:  # label smoothing or soft targets
        label_prob = load_soft_targets(args, rows, columns, mask, z)
        t = compute_target(args, label_prob, columns, mask)
        if is_included is not None:
            shifted = tl.where(is_included, shifted, 0)
            t = _add_dependency(shifted, tl.where(is_included, t, 0))  # gives t the layout of z, which avoids barriers
        if is_included is None and args.soft_targets_ptr is None and args.class_weight_ptr is None:
            target_sum += z.shape[1] * compute_target(args, 0.0, columns, mask)
        else:
            target_sum = tl.sum(t, 1)
        target_dot = tl.sum(t * shifted, 1)
        if args.needs_full_state and args.soft_targets_ptr is not None:
            # If the operand of `tl.sum` comes directly from a load, Triton moves the reduction after the caller's loop
            # over tiles, even though the loop reads the sum (triton-lang/triton#11836). The dependency prevents this.
            label_prob_sum = tl.sum(_add_dependency(shifted, label_prob), 1)
            label_dot = tl.sum(label_prob * shifted, 1)
    return SoftmaxState(
        max_logit=max_logit,
        sum_exp=tl.sum(exps, 1),
        exp_dot=exp_dot,
        target_sum=target_sum,
        target_dot=target_dot,
        label_prob_sum=label_prob_sum,
        label_dot=label_dot,
    )


@triton.jit
def _add_dependency(shifted: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Return `values` unchanged, but with a data dependency on `shifted`, which is z − m.

    `shifted` is never +inf. It can be positive after a fused multiply-add, so the condition cannot be `shifted > 0`.
    """
    return tl.where(shifted == float("inf"), 0, values)


@triton.jit
def add_hard_label(
    args: GpuKernelArgs, state: SoftmaxState, label_column: tl.tensor, label_logit: tl.tensor
) -> SoftmaxState:
    """Return `state` plus the terms of a hard label, if the label is a local class."""
    if args.soft_targets_ptr is None:
        has_label = label_column >= 0
        zero = tl.zeros_like(state.max_logit)
        label_prob = tl.where(has_label, zero + 1, zero)
        label_dot = tl.where(has_label, label_logit - state.max_logit, 0)
        t = compute_target(args, label_prob, label_column, has_label)
        t -= compute_target(args, zero, label_column, has_label)  # `state` has the smoothing term already
        target_dot = formula.multiply_no_nan(t, label_dot) if args.has_dense_target else t * label_dot
        label_state = SoftmaxState(
            max_logit=state.max_logit,
            sum_exp=zero,
            exp_dot=zero,
            target_sum=t,
            target_dot=target_dot,
            label_prob_sum=label_prob,
            label_dot=label_dot,
        )
        state = formula.add_states(state, label_state)
    return state


@triton.jit
def load_label_logit(
    args: GpuKernelArgs, rows: tl.tensor, row_mask: tl.tensor, transform: LogitTransform, label_logit: tl.tensor
) -> LabelLogit:
    """Return the label's column and z, for ranking.

    z is `label_logit` if the label is a local class. Otherwise it is computed from the label's Wx + b in
    `args.label_logits_ptr`, if that is present.
    """
    column = transform.label_column
    if args.label_logits_ptr is not None:
        is_after_local_classes = tl.load(args.labels_ptr + rows, row_mask, 0) >= args.first_class
        unscaled = tl.load(args.label_logits_ptr + rows, row_mask, 0)
        external_logit = apply_scales(args, unscaled, transform.scales) + transform.label_offset
        label_logit = tl.where(column >= 0, label_logit, external_logit)
        column = tl.where((column < 0) & is_after_local_classes, args.column_count, column)
    return LabelLogit(column=column, z=label_logit)


@triton.jit
def compute_tile_ranks(
    z: tl.tensor, max_logit: tl.tensor, first_column: tl.tensor, offsets: tl.tensor, label: LabelLogit,
    wins_ties: tl.tensor,
) -> RowRanks:  # fmt: skip
    """Return each tile row's first column that equals `max_logit`, and how many of its classes rank above `label`.

    Args:
        first_column: the first column of each tile row.
        offsets: each logit's column minus `first_column`. Except for a long row's edges, these are compile-time values.
        wins_ties: true for the columns before the label's, which rank above the label if their logits equal its logit.
    """
    threshold = tl.where(wins_ties, unsqueeze_rows(label.z), unsqueeze_rows(get_next_float(label.z)))
    target_rank = tl.sum(tl.where(z >= threshold, 1.0, 0.0), 1)
    prediction = first_column + tl.min(tl.where(z == max_logit[:, None], offsets, NO_COLUMN), 1)
    return RowRanks(prediction=prediction, target_rank=target_rank)


@triton.jit
def finalize_ranks(args: GpuKernelArgs, ranks: RowRanks, label_column: tl.tensor) -> RowRanks:
    """Convert the predicted column to a class, and the rank to an integer.

    The prediction for a row of NaN or −inf is the first local class. If the prediction equals the label, the rank is 0,
    regardless of rounding.
    """
    is_correct = ranks.prediction == label_column
    return RowRanks(
        prediction=args.first_class + tl.where(ranks.prediction >= NO_COLUMN // 2, 0, ranks.prediction),
        target_rank=tl.where(is_correct, 0, ranks.target_rank.to(tl.int32)),
    )


@triton.jit
def load_gradient_inputs(
    args: GpuKernelArgs, rows: tl.tensor, row_mask: tl.tensor, state: SoftmaxState
) -> GradientInputs:
    return GradientInputs(
        state=state,
        row_weight=load_row_weight(args, rows, row_mask, state.max_logit),
        grad_outputs=load_grad_outputs(args, rows, row_mask),
    )


@triton.jit
def compute_grad_z(
    args: GpuKernelArgs, z: tl.tensor, label_prob: tl.tensor, weighted_t: tl.tensor, row_values: GradientInputs
) -> tl.tensor:
    """Return the gradient with respect to z, times `row_weight`. `weighted_t` is t·`row_weight`."""
    state, row_weight, grad_outputs = row_values.state, row_values.row_weight, row_values.grad_outputs
    shifted = z - unsqueeze_rows(state.max_logit)
    exps = exp(shifted)
    # The gradient is linear in ŷ and t, so `row_weight` and 1 / sum_exp are folded into the two coefficients. This
    # is done once for each row, and adds no work for each logit.
    exp_scale = row_weight / state.sum_exp
    logsumexp = formula.compute_outputs(state, args.z_loss).logsumexp
    if args.grad_outputs_ptr is None:
        scaled_target_sum = unsqueeze_rows(state.target_sum * exp_scale)
        scaled_logsumexp = unsqueeze_rows(logsumexp * exp_scale)
        grad_z = formula.compute_grad_logit(exps, weighted_t, scaled_target_sum, scaled_logsumexp, args.z_loss)  # ŷ − t
    else:
        row_factor = unsqueeze_rows(formula.compute_row_factor(state, logsumexp, args.z_loss, grad_outputs) * exp_scale)
        grad_outputs = RowOutputs(
            loss=unsqueeze_rows(grad_outputs.loss),
            nll=unsqueeze_rows(grad_outputs.nll * row_weight),
            entropy=unsqueeze_rows(grad_outputs.entropy * exp_scale),
            logsumexp=grad_outputs.logsumexp,
        )
        grad_z = formula.backprop_outputs(exps, shifted, weighted_t, label_prob, row_factor, grad_outputs)
    return grad_z


@triton.jit
def compute_tile_grad_z(
    args: GpuKernelArgs, z: tl.tensor, rows: tl.tensor, columns: tl.tensor, soft_target_mask: tl.tensor,
    label_column: tl.tensor, row_values: GradientInputs,
) -> tl.tensor:  # fmt: skip
    """Return `compute_grad_z` for a tile that may hold the label."""
    row_weight = row_values.row_weight
    is_label = columns == label_column[:, None]
    if args.soft_targets_ptr is None:
        label_prob = is_label.to(z.dtype)
    else:
        label_prob = load_soft_targets(args, rows, columns, soft_target_mask, z)
    if args.has_dense_target:
        weighted_t = row_weight[:, None] * compute_target(args, label_prob, columns, columns < get_column_count(args))
    else:
        label_t = compute_target(args, tl.zeros_like(row_weight) + 1, label_column, label_column >= 0)
        weighted_t = tl.where(is_label, (row_weight * label_t)[:, None], 0)
    return compute_grad_z(args, z, label_prob, weighted_t, row_values)


@triton.jit
def compute_grad_logits(grad_z: tl.tensor, tile: LogitTile, scales: LogitScales) -> tl.tensor:
    """Backpropagate `grad_z` through the soft cap and the scale."""
    return formula.backprop_transform(grad_z, tile.capped, 1.0, scales.logit_scale, scales.softcap)


@triton.jit
def compute_tile_grad_scales(
    args: GpuKernelArgs, grad_z: tl.tensor, tile: LogitTile, scales: LogitScales, mask: tl.tensor
) -> LogitScales:
    """Return each tile row's contribution to the gradient of the scales, from the logits that `mask` selects."""
    if args.has_softcap:
        contributions = formula.compute_capped_grad_scales(grad_z, tile.unscaled, tile.capped, scales)
        grad_logit_scale = _sum_tile_rows(contributions.logit_scale, mask)
        grad_softcap = _sum_tile_rows(contributions.softcap, mask)
    else:
        grad_logit_scale = _sum_tile_rows(formula.compute_grad_logit_scale(grad_z, tile.unscaled), mask)
        grad_softcap = tl.zeros_like(grad_logit_scale)
    return LogitScales(logit_scale=grad_logit_scale, softcap=grad_softcap)


@triton.jit
def _sum_tile_rows(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if mask is not None:
        values = tl.where(mask, values, 0)
    if len(values.shape) == 2:
        values = tl.sum(values, 1)
    return values


@triton.jit
def add_grad_scales(a: LogitScales, b: LogitScales) -> LogitScales:
    return LogitScales(logit_scale=a.logit_scale + b.logit_scale, softcap=a.softcap + b.softcap)


@triton.jit
def reduce_grad_scales(args: GpuKernelArgs, partials: LogitScales) -> LogitScales:
    """Sum `partials`, the threads' contributions to `grad_scales` from one row of the logits.

    Without a soft cap, the result's `softcap` is a placeholder, which is never stored.
    """
    grad_logit_scale = tl.sum(partials.logit_scale, 0)
    grad_softcap = tl.sum(partials.softcap, 0) if args.has_softcap else grad_logit_scale
    return LogitScales(logit_scale=grad_logit_scale, softcap=grad_softcap)


@triton.jit
def compute_loss_and_grad_logits(
    args: GpuKernelArgs, logits: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, is_valid: tl.tensor,
    label_column: tl.tensor,
) -> tuple:  # fmt: skip
    """Process a tile of `logits` that holds Wx for complete `rows`, and fill the per-row buffers of `args`.

    With `args.saved_state_ptr`, the state is loaded, and only the gradient buffers are filled. Return the losses
    and `grad_logits`. The columns of `grad_logits` beyond the last class are undefined.
    """
    columns = tl.arange(0, logits.shape[1])[None, :]
    class_mask = columns < get_column_count(args)
    is_label = columns == label_column[:, None]
    load_mask = class_mask
    if args.soft_targets_ptr is not None:
        load_mask = class_mask & row_mask[:, None]
    transform = load_transform(args, rows, row_mask, label_column)
    tile = make_logit_tile(args, transform, logits, columns, class_mask)
    z = tile.z
    if args.saved_state_ptr is not None:
        state = load_state(args.saved_state_ptr, rows, row_mask)
    else:
        max_logit = tl.maximum(tl.max(z, 1), get_finite_min(z))
        label_logit = tl.sum(tl.where(is_label, z, 0), 1)
        state = compute_tile_state(args, rows, z, max_logit, columns, load_mask)
        state = add_hard_label(args, state, label_column, label_logit)
        ranks = RowRanks(prediction=label_column, target_rank=label_column)  # a placeholder, which is never stored
        if args.ranks_ptr is not None:
            label = load_label_logit(args, rows, row_mask, transform, label_logit)
            first_column = tl.zeros_like(label_column)
            ranks = compute_tile_ranks(
                z, max_logit, first_column, columns, label, wins_ties=columns < label.column[:, None]
            )
            ranks = finalize_ranks(args, ranks, label_column)
        store_row_results(args, rows, row_mask, is_valid, state, ranks)

    row_values = load_gradient_inputs(args, rows, row_mask, state)
    grad_z = compute_tile_grad_z(args, z, rows, columns, load_mask, label_column, row_values)
    if args.grad_scales_ptr is not None:
        grad_scales = compute_tile_grad_scales(args, grad_z, tile, transform.scales, class_mask)
        store_grad_scales(args, rows, is_valid, grad_scales)
    if args.grad_label_offset_ptr is not None:
        tl.store(args.grad_label_offset_ptr + rows, _sum_tile_rows(grad_z, is_label), label_column >= 0)
    grad_logits = compute_grad_logits(grad_z, tile, transform.scales)
    losses = formula.compute_outputs(formula.mask_ignored_state(state, is_valid), args.z_loss).loss
    return losses, tl.where(is_valid[:, None], grad_logits, 0)
