"""The cross-entropy kernel in torch operators, for any device. `divergence.py` and `differentiable.py` share its steps.

`grad_z` is the gradient with respect to z, and `grad_logits` is the gradient with respect to Wx + b. The symbols z, m,
q and t are those of formula.py, and n is the number of rows in a block.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ... import formula
from ...formula import LogitScales, RowOutputs, RowRanks, SoftmaxState
from ...runtime import row_outputs
from ...runtime.records import OUTPUT_COLUMNS, LossOptions, LossSpec, RowKernelArgs, get_accumulation_dtype

# The number of logits that are processed at a time, which bounds the size of the temporaries.
CPU_BLOCK_ELEMENTS = 2**18
GPU_BLOCK_ELEMENTS = 2**23


class LogitStages(NamedTuple):
    """The logits at each stage from Wx + b to z, all (n, K) and in the accumulation dtype."""

    unscaled: Tensor  # Wx + b
    capped: Tensor  # after the scale and the soft cap
    z: Tensor  # `capped`, plus `label_offset` in the label's column, and −inf in the excluded classes


def matmul(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    torch.addmm(out, a, b, beta=int(add), out=out)  # autocast does not apply to operators with `out=`


def compute_cross_entropy_rows(
    logits: Tensor, grad_logits: Tensor | None, row_args: RowKernelArgs, options: LossOptions
) -> None:
    """Run the `CrossEntropyKernel` of this backend."""
    for row_range, block_args, stages in iter_row_blocks(logits, row_args, options):
        if block_args.saved_state is None:
            state, exps = reduce_rows(stages.z, block_args, options)
            ranks = None if block_args.ranks is None else compute_ranks(stages.z, block_args, options)
            row_outputs.store_outputs(state, ranks, block_args, options)
            if block_args.target_ranks is not None:
                block_args.target_ranks.copy_(compute_target_ranks(stages.z, block_args, options))
        else:
            state = SoftmaxState._make(block_args.saved_state.unbind(1))
            exps = (stages.z - state.max_logit[:, None]).exp_()
        if grad_logits is None:
            continue
        # `div_` turns `exps` into the probabilities in place.
        grad_z = compute_grad_z(stages.z, exps.div_(state.sum_exp[:, None]), state, block_args, options)
        if block_args.grad_scales is not None:
            block_args.grad_scales.copy_(compute_grad_scales(grad_z, stages, block_args, options))
        if block_args.grad_label_offset is not None:
            block_args.grad_label_offset.add_(compute_grad_label_offset(grad_z, block_args, options))
        grad_logits[row_range] = compute_grad_logits(grad_z, stages, block_args, options)


def compute_grad_soft_targets(logits: Tensor, out: Tensor, row_args: RowKernelArgs, spec: LossSpec) -> None:
    """Write the gradient with respect to the soft targets to `out`, or to the columns of `spec.shard` in `out`."""
    shard = spec.shard
    for row_range, block_args, stages in iter_row_blocks(logits, row_args, spec.options):
        logsumexp = stages.z.logsumexp(1, keepdim=True)
        if shard is not None:
            logsumexp = shard.all_gather(logsumexp).logsumexp(0)
        class_range = slice(None) if shard is None else shard.class_range
        out[row_range, class_range] = compute_grad_label_probs(stages.z - logsumexp, block_args, spec.options)


def iter_row_blocks(
    logits: Tensor, row_args: RowKernelArgs, options: LossOptions
) -> Iterator[tuple[slice, RowKernelArgs, LogitStages]]:
    """Split `logits`, which holds Wx, into blocks of rows, and yield each block's range, arguments and logits."""
    # `compute_grad_soft_targets` runs a collective for each block, so all shards must use the same blocks.
    class_count = logits.shape[1] if row_args.soft_targets is None else row_args.class_count
    block_rows = max(1, (CPU_BLOCK_ELEMENTS if logits.is_cpu else GPU_BLOCK_ELEMENTS) // class_count)
    dtype = get_accumulation_dtype(logits.dtype)
    for start in range(0, len(logits), block_rows):
        row_range = slice(start, start + block_rows)
        block_args = row_args.select_rows(row_range)
        yield row_range, block_args, compute_logit_stages(logits[row_range].to(dtype), block_args, options)


# The steps below modify nothing in place, and are differentiable.


def compute_logit_stages(logits: Tensor, row_args: RowKernelArgs, options: LossOptions) -> LogitStages:
    """Add the bias to `logits`, which holds Wx, and apply the scale, the soft cap, the label offset and `exclude`."""
    unscaled = logits if row_args.bias is None else logits + row_args.bias
    z = capped = transform_logits(unscaled, options, row_args.scales)
    if row_args.label_offset is not None:
        z = capped + torch.where(_make_label_mask(unscaled, row_args), row_args.label_offset[:, None], 0)
    return LogitStages(unscaled=unscaled, capped=capped, z=_fill_excluded(z, -torch.inf, row_args))


def _fill_excluded(matrix: Tensor, value: float, row_args: RowKernelArgs) -> Tensor:
    """Return the (n, K) `matrix` with `value` in each row's excluded classes."""
    if row_args.exclude is None:
        return matrix
    # An additional column receives the padding, and the classes of other blocks and shards.
    column_count = matrix.shape[1]
    columns = row_args.exclude - row_args.first_class
    columns = torch.where((columns < 0) | (columns > column_count), column_count, columns)
    mask = columns.new_zeros((len(matrix), column_count + 1), dtype=torch.bool).scatter(1, columns, value=True)
    return torch.where(mask[:, :column_count], value, matrix)


def _count_remaining_classes(row_args: RowKernelArgs, like: Tensor) -> Tensor | int:
    """Return the number of classes that are not excluded, over all shards, in a shape that broadcasts."""
    if row_args.exclude is None:
        return row_args.class_count
    excluded_counts = (row_args.exclude < row_args.class_count).sum(1, keepdim=True)
    return (row_args.class_count - excluded_counts).clamp(min=1).to(like.dtype)


def transform_logits(unscaled_logits: Tensor, options: LossOptions, scales: Tensor | None) -> Tensor:
    """Apply the logit scale and the soft cap to `unscaled_logits`, as `formula.transform_logit` does.

    If `scales` is not None, it overrides `options.logit_scale` and `options.softcap`. No branch depends on the values
    in `scales`.
    """
    if scales is None:
        return formula.transform_logit(unscaled_logits, options.logit_scale, options.softcap or 0.0)
    logit_scale, softcap = scales
    factor = logit_scale / softcap if options.softcap else logit_scale
    is_masked = unscaled_logits.isinf()  # autograd would multiply an infinite logit by its gradient of 0, giving NaN
    z = torch.where(is_masked, unscaled_logits * factor.detach(), unscaled_logits.masked_fill(is_masked, 0) * factor)
    return formula.apply_softcap(z, 1.0) * softcap if options.softcap else z


def reduce_rows(
    z: Tensor, row_args: RowKernelArgs, options: LossOptions, *, needs_full_state: bool = False
) -> tuple[SoftmaxState, Tensor]:
    """Return each row's state, and exp(z − m). m is kept finite, because a range of classes may hold only −inf.

    `exp_dot`, `label_prob_sum` and `label_dot` are zeros, unless `needs_full_state` or `row_args.needs_full_state`.
    """
    max_logit = z.detach().amax(1).clamp(min=torch.finfo(z.dtype).min)
    shifted = z - max_logit[:, None]
    exps = shifted.exp()
    sum_exp = exps.sum(1)
    target_sum, target_dot = _compute_target_sums(shifted, row_args, options)
    if needs_full_state or row_args.needs_full_state:
        exp_dot = formula.multiply_no_nan(exps, shifted).sum(1)
        # Without class weights and label smoothing, t equals q.
        label_prob_sum, label_dot = _compute_target_sums(shifted, row_args._replace(class_weight=None), LossOptions())
    else:
        exp_dot = label_prob_sum = label_dot = torch.zeros_like(max_logit)
    state = SoftmaxState(
        max_logit=max_logit,
        sum_exp=sum_exp,
        exp_dot=exp_dot,
        target_sum=target_sum,
        target_dot=target_dot,
        label_prob_sum=label_prob_sum,
        label_dot=label_dot,
    )
    return state, exps


def _compute_target_sums(shifted: Tensor, row_args: RowKernelArgs, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Return Σ t and Σ t·(z − m) of each row. `shifted` is z − m."""
    if row_args.soft_targets is not None or options.label_smoothing:
        t = _compute_target(_get_label_probs(shifted, row_args), row_args, options)
        return t.sum(1), (t * _fill_excluded(shifted, 0.0, row_args)).sum(1)
    # In a row whose label is not a column of `shifted`, `has_label` is False and `label_columns` is clamped.
    label_columns, has_label = row_outputs.get_label_columns(shifted.shape[1], row_args)
    class_weight = 1.0 if row_args.class_weight is None else row_args.class_weight[label_columns]
    t = formula.compute_target(has_label.to(shifted.dtype), class_weight, 0, row_args.class_count)
    return t, t * torch.where(has_label, _gather_columns(shifted, label_columns), 0)


def compute_ranks(z: Tensor, row_args: RowKernelArgs, options: LossOptions) -> RowRanks:
    """Return each row's predicted class, and the number of columns of `z` that rank above its label.

    Of two classes with equal logits, the one with the lower index ranks higher.
    """
    assert row_args.labels is not None
    label_columns, has_label = row_outputs.get_label_columns(z.shape[1], row_args)
    label_logit = _gather_columns(z, label_columns)
    if row_args.label_logits is not None:  # for a label in another block or shard
        external_logit = transform_logits(row_args.label_logits, options, row_args.scales)
        if row_args.label_offset is not None:
            external_logit = external_logit + row_args.label_offset
        label_logit = torch.where(has_label, label_logit, external_logit)
    is_before_label = _make_class_indices(z, row_args) < row_args.labels[:, None]
    target_rank = torch.where(is_before_label, z >= label_logit[:, None], z > label_logit[:, None]).sum(1)
    return RowRanks(prediction=z.argmax(1) + row_args.first_class, target_rank=target_rank)


def compute_target_ranks(z: Tensor, row_args: RowKernelArgs, options: LossOptions) -> Tensor:
    """Return `RowKernelArgs.target_ranks`."""
    assert row_args.target_classes is not None and row_args.target_logits is not None
    ranks = [
        compute_ranks(z, row_args._replace(labels=labels, label_logits=label_logits), options).target_rank
        for labels, label_logits in zip(row_args.target_classes.unbind(1), row_args.target_logits.unbind(1))
    ]
    return torch.stack(ranks, 1)


def compute_grad_z(
    z: Tensor, probability: Tensor, state: SoftmaxState, row_args: RowKernelArgs, options: LossOptions
) -> Tensor:
    """Return the gradient with respect to z of each row's loss or, with `row_args.grad_outputs`, of all its outputs.

    The result does not include `row_args.row_weight`. The functions that take `grad_z` apply that factor.
    """
    state = SoftmaxState._make(value[:, None] for value in state)
    label_probs = _get_label_probs(z, row_args)
    logsumexp = formula.compute_outputs(state, options.z_loss).logsumexp
    t = _compute_target(label_probs, row_args, options)
    if row_args.grad_outputs is None:
        return formula.compute_grad_logit(probability, t, state.target_sum, logsumexp, options.z_loss)
    grad_outputs = RowOutputs._make(row_args.grad_outputs.split(1, dim=1))
    row_factor = formula.compute_row_factor(state, logsumexp, options.z_loss, grad_outputs)
    shifted = _fill_excluded(z - state.max_logit, 0.0, row_args)
    return formula.backprop_outputs(probability, shifted, t, label_probs, row_factor, grad_outputs)


def compute_grad_logits(grad_z: Tensor, stages: LogitStages, row_args: RowKernelArgs, options: LossOptions) -> Tensor:
    """Return the gradient with respect to Wx + b."""
    logit_scale, softcap = (options.logit_scale, options.softcap) if row_args.scales is None else row_args.scales
    if options.softcap:
        grad_z = formula.backprop_softcap(grad_z, stages.capped, softcap)  # now with respect to the soft cap's input
    return _zero_ignored_rows(grad_z * (_get_row_weight(row_args) * logit_scale), row_args, options)


def compute_grad_scales(grad_z: Tensor, stages: LogitStages, row_args: RowKernelArgs, options: LossOptions) -> Tensor:
    """Return each row's contribution to the gradient of the `LogitScales`, with shape (n, 2)."""
    assert row_args.scales is not None
    if options.softcap:
        scales = LogitScales._make(row_args.scales)
        contributions = formula.compute_capped_grad_scales(grad_z, stages.unscaled, stages.capped, scales)
        grad_scales = torch.stack([contribution.sum(1) for contribution in contributions], 1)
    else:
        grad_scale = formula.compute_grad_logit_scale(grad_z, stages.unscaled).sum(1)
        grad_scales = torch.stack(LogitScales(logit_scale=grad_scale, softcap=torch.zeros_like(grad_scale)), 1)
    return _zero_ignored_rows(grad_scales * _get_row_weight(row_args), row_args, options)


def compute_grad_label_offset(grad_z: Tensor, row_args: RowKernelArgs, options: LossOptions) -> Tensor:
    """Return the gradient with respect to `label_offset`. It is 0 where `grad_z` has no column for the label."""
    label_columns, has_label = row_outputs.get_label_columns(grad_z.shape[1], row_args)
    gradient = torch.where(has_label, _gather_columns(grad_z, label_columns) * row_args.row_weight, 0)
    return _zero_ignored_rows(gradient[:, None], row_args, options)[:, 0]


def compute_grad_label_probs(log_probability: Tensor, row_args: RowKernelArgs, options: LossOptions) -> Tensor:
    """Return the gradient with respect to q, the soft targets."""
    class_weight = 1.0 if row_args.class_weight is None else row_args.class_weight
    gradient = formula.compute_grad_label_prob(log_probability, class_weight, options.label_smoothing)
    if row_args.grad_outputs is not None:
        nll_gradient = formula.compute_grad_label_prob(log_probability, class_weight=1.0, smoothing=0.0)
        gradient = gradient * row_args.grad_outputs[:, OUTPUT_COLUMNS.loss, None]
        gradient = gradient + nll_gradient * row_args.grad_outputs[:, OUTPUT_COLUMNS.nll, None]
    return _fill_excluded(gradient, 0.0, row_args) * _get_row_weight(row_args)


def _zero_ignored_rows(matrix: Tensor, row_args: RowKernelArgs, options: LossOptions) -> Tensor:
    is_valid = row_outputs.get_valid_row_mask(row_args, options)
    return matrix if is_valid is None else torch.where(is_valid[:, None], matrix, 0)


def _gather_columns(matrix: Tensor, columns: Tensor) -> Tensor:
    """Return `matrix[i, columns[i]]` for each row i."""
    return matrix.gather(1, columns[:, None])[:, 0]


def _make_class_indices(z: Tensor, row_args: RowKernelArgs) -> Tensor:
    return torch.arange(row_args.first_class, row_args.first_class + z.shape[1], device=z.device)


def _make_label_mask(z: Tensor, row_args: RowKernelArgs) -> Tensor:
    assert row_args.labels is not None
    return _make_class_indices(z, row_args) == row_args.labels[:, None]


def _get_label_probs(z: Tensor, row_args: RowKernelArgs) -> Tensor:
    """Return q: the soft targets, or the labels as one-hot rows."""
    if row_args.soft_targets is None:
        return _make_label_mask(z, row_args).to(z.dtype)
    return _fill_excluded(row_args.soft_targets, 0.0, row_args)


def _compute_target(label_probs: Tensor, row_args: RowKernelArgs, options: LossOptions) -> Tensor:
    if row_args.class_weight is None and not options.label_smoothing:
        return label_probs
    class_weight = 1.0 if row_args.class_weight is None else row_args.class_weight
    class_count = _count_remaining_classes(row_args, like=label_probs)
    t = formula.compute_target(label_probs, class_weight, options.label_smoothing, class_count)
    return _fill_excluded(t, 0.0, row_args)


def _get_row_weight(row_args: RowKernelArgs) -> Tensor | float:
    """Return `row_args.row_weight` in a shape that broadcasts across the columns."""
    row_weight = row_args.row_weight
    return row_weight.reshape(-1, 1) if isinstance(row_weight, Tensor) else row_weight
