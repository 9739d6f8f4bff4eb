"""Fills the output buffers of `RowKernelArgs` with torch operators, merging class shards or blocks if there are any."""

import torch
from torch import Tensor

from .. import formula
from ..formula import RowRanks, SoftmaxState
from .records import OUTPUT_COLUMNS, STATE_COLUMNS, ClassShard, LossOptions, RowKernelArgs, RowStatistics

MAX_UNMERGED_RANGES = 8  # class ranges are merged in batches, since each merge runs about thirty operators


def get_label_columns(column_count: int, row_args: RowKernelArgs) -> tuple[Tensor, Tensor]:
    """Return each label's column, clamped to 0..column_count − 1, and a mask of the labels that were in that range."""
    assert row_args.labels is not None
    columns = row_args.labels - row_args.first_class
    clamped_columns = columns.clamp(0, column_count - 1)
    return clamped_columns, clamped_columns == columns


def get_valid_row_mask(row_args: RowKernelArgs, options: LossOptions) -> Tensor | None:
    """Return a mask of the rows that are not ignored, or None for soft targets, which have no ignored rows."""
    if row_args.soft_targets is not None or row_args.labels is None:
        return None
    return row_args.labels != options.ignore_index


def finalize_rows(
    state: SoftmaxState, ranks: RowRanks | None, row_args: RowKernelArgs, options: LossOptions
) -> tuple[SoftmaxState, RowRanks | None]:
    """Return the values to store: `formula.make_ignored_state` in ignored rows, and rank K − 1 in NaN rows."""
    ranks = None if ranks is None else formula.rank_nan_last(ranks, state, row_args.class_count)
    is_valid = get_valid_row_mask(row_args, options)
    if is_valid is None:
        return state, ranks
    ranks = None if ranks is None else formula.mask_ignored_ranks(ranks, is_valid)
    return formula.mask_ignored_state(state, is_valid), ranks


def store_outputs(state: SoftmaxState, ranks: RowRanks | None, row_args: RowKernelArgs, options: LossOptions) -> None:
    """Fill each output buffer that `row_args` has."""
    state, ranks = finalize_rows(state, ranks, row_args, options)
    outputs = formula.compute_outputs(state, options.z_loss)
    if row_args.losses is not None:
        row_args.losses.copy_(outputs.loss)
    for buffer, record in (row_args.outputs, outputs), (row_args.state, state), (row_args.ranks, ranks):
        if buffer is not None and record is not None:
            buffer.copy_(torch.stack(record, 1))


def compute_label_logits(
    pre_bias_logits: Tensor, column_count: int, row_args: RowKernelArgs, shard: ClassShard | None
) -> Tensor:
    """Return `RowKernelArgs.label_logits`. `pre_bias_logits` holds Wx at the columns of `get_label_columns`."""
    columns, is_in_range = get_label_columns(column_count, row_args)
    logits = pre_bias_logits if row_args.bias is None else pre_bias_logits + row_args.bias[columns]
    return logits if shard is None else shard.all_gather(torch.where(is_in_range, logits, 0)).sum(0)


class PartialStates:
    """Collects the rows' states and ranks for successive ranges of classes, and merges them."""

    def __init__(self, row_args: RowKernelArgs, like: Tensor, *, capacity: int = MAX_UNMERGED_RANGES) -> None:
        """Allocate buffers for `capacity` ranges and `len(like)` rows, with the dtype and device of `like`."""
        self.row_args = row_args
        self.state = like.new_empty((capacity, len(like), len(STATE_COLUMNS)))
        self.ranks = None if row_args.ranks is None else row_args.ranks.new_empty((capacity, *row_args.ranks.shape))
        self._range_count = 0

    def add_class_range(self, row_args: RowKernelArgs) -> RowKernelArgs:
        """Return `row_args`, which describes the next range of classes, with its outputs redirected to this object."""
        if self._range_count == len(self.state):
            self._merge_into_first()
        range_index = self._range_count
        self._range_count += 1
        return row_args._replace(
            losses=None,
            outputs=None,
            state=self.state[range_index],
            ranks=None if self.ranks is None else self.ranks[range_index],
            # The loss alone needs only some fields of the state. The other outputs need all of them.
            allows_partial_state=not self.row_args.needs_full_state,
        )

    def merge_and_store(self, options: LossOptions, shard: ClassShard | None) -> SoftmaxState:
        """Merge all the ranges of all the shards, and fill the output buffers of the original `row_args`."""
        self._merge_into_first()
        state, ranks = self.state[:1], None if self.ranks is None else self.ranks[:1]
        if shard is not None:
            state = shard.all_gather(state[0])
            ranks = None if ranks is None else shard.all_gather(ranks[0])
        merged_state = _merge_states(state)
        merged_ranks = None if ranks is None else _make_ranks_consistent(_merge_ranks(ranks, state), self.row_args)
        store_outputs(merged_state, merged_ranks, self.row_args, options)
        return merged_state

    def _merge_into_first(self) -> None:
        if self._range_count <= 1:
            return
        state = self.state[: self._range_count]
        if self.ranks is not None:
            self.ranks[0] = torch.stack(_merge_ranks(self.ranks[: self._range_count], state), 1)
        self.state[0] = torch.stack(_merge_states(state), 1)
        self._range_count = 1


def _merge_states(states: Tensor) -> SoftmaxState:
    """Apply `formula.merge_states` along the first dimension of the (ranges, n, 7) `states`."""
    if len(states) == 1:
        return SoftmaxState._make(states[0].unbind(1))
    state = SoftmaxState._make(states.unbind(2))
    max_logit = state.max_logit.amax(0)
    rescaled = formula.rescale_to_max(state, max_logit)._asdict()
    return SoftmaxState(
        **{name: max_logit if name == "max_logit" else value.sum(0) for name, value in rescaled.items()}
    )


def _merge_ranks(range_ranks: Tensor, states: Tensor) -> RowRanks:
    ranks = RowRanks._make(range_ranks.unbind(2))
    best_range = states[..., STATE_COLUMNS.max_logit].argmax(0, keepdim=True)  # the first, in a tie
    return RowRanks(prediction=ranks.prediction.gather(0, best_range)[0], target_rank=ranks.target_rank.sum(0))


def _make_ranks_consistent(ranks: RowRanks, row_args: RowKernelArgs) -> RowRanks:
    """Make a label's rank 0 exactly when it is predicted, even if class ranges rounded its logit differently."""
    return ranks._replace(
        target_rank=torch.where(ranks.prediction == row_args.labels, 0, ranks.target_rank.clamp(min=1))
    )


def append_targets(statistics: RowStatistics, row_args: RowKernelArgs) -> RowStatistics:
    """Return `statistics` with the columns of `row_args.target_logits` and `target_ranks` appended."""
    assert row_args.target_classes is not None and row_args.target_ranks is not None
    assert row_args.target_logits is not None
    is_nan = statistics.outputs[:, OUTPUT_COLUMNS.logsumexp, None].isnan()
    ranks = torch.where(is_nan, row_args.class_count - 1, row_args.target_ranks)
    return statistics._replace(
        outputs=torch.cat([statistics.outputs, row_args.target_logits], 1),
        ranks=torch.cat([statistics.ranks, torch.where(row_args.target_classes < 0, -1, ranks)], 1),
    )
