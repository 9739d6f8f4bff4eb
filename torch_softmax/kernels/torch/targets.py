"""The steps before and after a row kernel for `LossInputs.target_classes`, which touch only M logits of each row."""

import torch
from torch import Tensor

from ...formula import SoftmaxState
from ...runtime import labels
from ...runtime.records import ClassShard, CrossEntropyKernel, LossOptions, RowKernelArgs, get_accumulation_dtype
from . import cross_entropy


def compute_cross_entropy_rows(
    kernel: CrossEntropyKernel,
    shard: ClassShard | None,
    logits: Tensor,
    grad_logits: Tensor | None,
    row_args: RowKernelArgs,
    options: LossOptions,
) -> None:
    """Run `kernel`. Also fill `row_args.target_logits`, and add their gradient to `grad_logits` unless it is None."""
    assert row_args.target_logits is not None
    columns, is_local = get_target_columns(logits.shape[1], row_args)
    unscaled = logits.gather(1, columns).to(get_accumulation_dtype(logits.dtype))
    if row_args.bias is not None:
        unscaled += row_args.bias[columns]
    target_ranks = row_args.target_ranks
    if target_ranks is not None:  # a forward pass
        local_logits = torch.where(is_local, unscaled, 0)
        row_args.target_logits.copy_(local_logits if shard is None else shard.all_gather(local_logits).sum(0))
    if grad_logits is not None and row_args.saved_state is None:
        row_args = labels.attach_state_buffer(row_args, like=unscaled)
    kernel(logits, grad_logits, row_args, options)
    if target_ranks is not None and shard is not None:
        target_ranks.copy_(shard.all_gather(target_ranks).sum(0))
    if grad_logits is not None and row_args.grad_target_logits is not None:
        _add_target_gradients(grad_logits, unscaled, row_args, options)


def get_target_columns(column_count: int, row_args: RowKernelArgs) -> tuple[Tensor, Tensor]:
    """Return each target's column, clamped to the `column_count` local classes, and whether it was among them."""
    assert row_args.target_classes is not None
    columns = row_args.target_classes - row_args.first_class
    clamped_columns = columns.clamp(0, column_count - 1)
    return clamped_columns, clamped_columns == columns


def _add_target_gradients(grad_logits: Tensor, unscaled: Tensor, row_args: RowKernelArgs, options: LossOptions) -> None:
    """Add `row_args.grad_target_logits` to the targets' columns of `grad_logits`. `unscaled` is their Wx + b.

    For a confident target the two terms nearly cancel, and `grad_logits` may have only 16 bits. So the row kernel's
    term is recomputed in the accumulation dtype, and the sum is rounded once.
    """
    state_columns = row_args.state if row_args.saved_state is None else row_args.saved_state
    grad_targets = row_args.grad_target_logits
    assert state_columns is not None and grad_targets is not None
    state = SoftmaxState._make(state_columns.unbind(1))
    row_args = row_args._replace(bias=None, exclude=None)  # `unscaled` has the bias, and no target is excluded
    stages = cross_entropy.compute_logit_stages(unscaled, row_args, options)
    probability = (stages.z - state.max_logit[:, None]).exp() / state.sum_exp[:, None]
    # The loss and the nll have no gradient here, so it does not matter that the label's column is not among these.
    grad_z = cross_entropy.compute_grad_z(stages.z, probability, state, row_args, options)
    softmax_term = cross_entropy.compute_grad_logits(grad_z, stages, row_args, options)

    columns, is_local = get_target_columns(grad_logits.shape[1], row_args)
    # Equal columns get equal indices, and so equal sums: it does not matter which of them `scatter_` writes last.
    group_indices = torch.searchsorted(columns.sort(1).values, columns)

    def sum_over_equal_columns(values: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_add_(1, group_indices, values).gather(1, group_indices)

    gradient = softmax_term + sum_over_equal_columns(torch.where(is_local, grad_targets, 0))
    is_target = sum_over_equal_columns(is_local.int()) > 0
    grad_logits.scatter_(1, columns, torch.where(is_target, gradient.to(grad_logits), grad_logits.gather(1, columns)))
