"""Aligns log-probabilities with a batch's labels, although the model's loss may shift them or drop ignored rows."""

from typing import Any

import torch
from torch import Tensor

from ..functional import linear_log_probs
from ..runtime.records import LogProbs, LossInputs, LossOptions


def compute_aligned_log_probs(
    inputs: LossInputs, options: LossOptions, labels: Tensor, **log_probs_options: Any
) -> LogProbs:
    """Return `linear_log_probs` in the shape of `labels`. `inputs` and `options` are those of the model's own loss."""
    assert inputs.weight is not None
    labels = labels.to(inputs.target.device)
    is_valid_row = inputs.target != options.ignore_index
    is_valid_label = labels != options.ignore_index
    if not torch.equal(labels[is_valid_label], inputs.target[is_valid_row]):
        is_valid_label[..., 0] = False  # a causal model does not predict the first token
    if not torch.equal(labels[is_valid_label], inputs.target[is_valid_row]):
        raise ValueError(
            f"the model's loss uses {int(is_valid_row.sum())} labels, which do not match the "
            f"{int(is_valid_label.sum())} valid entries of labels; set the labels of padding tokens to -100"
        )

    row_results = linear_log_probs(
        inputs.x,
        inputs.weight,
        inputs.target,
        inputs.bias,
        ignore_index=options.ignore_index,
        logit_scale=options.logit_scale,
        softcap=options.softcap,
        **log_probs_options,
    )

    def scatter_to_labels(values: Tensor) -> Tensor:
        fill_values = values.new_full(labels.shape, 0 if values.is_floating_point() else -1)
        return fill_values.masked_scatter(is_valid_label, values[is_valid_row])

    return LogProbs._make(map(scatter_to_labels, row_results))


def align_with_unshifted_labels(results: LogProbs, labels: Tensor) -> LogProbs:
    """Move results that are aligned with `shift_labels` one position later, to where `labels` has the same tokens."""
    results = LogProbs._make(values.reshape(*labels.shape[:-1], -1) for values in results)
    if (results.prediction[..., -1] >= 0).any():  # `prediction` is −1 at an ignored position
        raise ValueError(
            "shift_labels has a label at its last position, which has no position in labels. Pass shift_labels without "
            "labels, and the results are aligned with shift_labels."
        )
    return LogProbs._make(values.roll(1, -1) for values in results)  # the ignored last position becomes the first
