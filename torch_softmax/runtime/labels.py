"""Validates the labels, selects the rows that are not ignored, and builds the row kernels' arguments."""

import torch
from torch import Tensor

from .. import formula
from .private_api import assert_on_device
from .records import (
    OUTPUT_COLUMNS,
    STATE_COLUMNS,
    STUDENT,
    LossInputs,
    LossSpec,
    RowKernelArgs,
    RowSelection,
    RowStatistics,
    SavedForBackward,
    count_classes,
    get_accumulation_dtype,
    to_contiguous,
)

# Finding the ignored rows synchronises with the GPU. That is worthwhile if N·D·K (rows · features · classes) is at
# least this, since the matmuls then take milliseconds.
MIN_WORK_FOR_SYNC = 2**38


def select_all_rows(inputs: LossInputs, spec: LossSpec) -> RowSelection:
    """Check that each label is a class index or `ignore_index`, and return a selection of every row."""
    labels = inputs.target
    row_count = labels.shape[0]
    if labels.ndim == 2 or row_count == 0:
        return RowSelection(row_count, divisor=row_count)

    class_count = count_classes(inputs, spec)
    ignore_index = spec.options.ignore_index
    if labels.is_cpu and inputs.class_weight is None and not 0 <= ignore_index < class_count:
        min_label, max_label = labels.aminmax()
        if min_label.item() >= 0 and max_label.item() < class_count:  # fast path: skips 80% of the operators
            return RowSelection(row_count, divisor=row_count)

    has_invalid_label = formula.is_invalid_label(labels, class_count, ignore_index).any()
    if not labels.is_cpu:
        assert_on_device(~has_invalid_label, format_invalid_label_message(class_count))
    elif has_invalid_label:
        raise make_label_error(inputs, spec)
    is_valid = labels != ignore_index
    divisor = compute_mean_divisor(labels, is_valid, inputs.class_weight).to(get_accumulation_dtype(spec.dtype))
    return RowSelection(row_count, divisor, has_ignored=not labels.is_cpu or not is_valid.all())


def compute_mean_divisor(labels: Tensor, is_valid: Tensor, class_weight: Tensor | None) -> Tensor:
    """Return the number of rows that are not ignored or, with `class_weight`, Σ class_weight[label] over those rows."""
    if class_weight is None:
        return is_valid.sum()
    return torch.where(is_valid, class_weight.gather(0, labels * is_valid), 0).sum()


def drop_ignored_rows(inputs: LossInputs, spec: LossSpec, selection: RowSelection, row_multiple: int) -> RowSelection:
    """Remove the ignored rows from `selection`, except those that pad it to a multiple of `row_multiple`.

    If the padded selection would be no smaller, every row stays selected.
    """
    is_valid = inputs.target != spec.options.ignore_index
    row_indices = is_valid.nonzero().squeeze(1)
    padding_row_count = -len(row_indices) % row_multiple
    if len(row_indices) + padding_row_count >= selection.row_count:
        return selection._replace(has_ignored=len(row_indices) < selection.row_count)
    if padding_row_count:
        row_indices = torch.cat([row_indices, is_valid.logical_not().nonzero()[:padding_row_count, 0]])
    return RowSelection(len(row_indices), selection.divisor, row_indices, has_ignored=padding_row_count > 0)


def is_sync_worthwhile(inputs: LossInputs, spec: LossSpec) -> bool:
    """Return whether the matmuls are so large that a GPU call should synchronise to drop the ignored rows.

    If the result is False, the loss never synchronises, so the compiler may capture it in a CUDA graph.
    """
    return inputs.weight is not None and inputs.x.numel() * count_classes(inputs, spec) >= MIN_WORK_FOR_SYNC


def can_synchronize() -> bool:
    """Return whether a GPU call may synchronise: not during CUDA graph capture, nor with a sync debug mode set."""
    return not torch.cuda.is_current_stream_capturing() and torch.cuda.get_sync_debug_mode() == 0


def make_row_args(
    inputs: LossInputs, spec: LossSpec, divisor: Tensor | float, grad_output: Tensor | None
) -> RowKernelArgs:
    """Return a row kernel's inputs for all N rows. Soft targets keep the caller's dtype and layout."""
    dtype = get_accumulation_dtype(spec.dtype)
    has_soft_targets = inputs.target.ndim == 2
    row_args = RowKernelArgs(
        class_count=count_classes(inputs, spec),
        bias=None if inputs.bias is None else to_contiguous(inputs.bias, dtype),
        class_weight=inputs.class_weight,
        labels=None if has_soft_targets else inputs.target,
        soft_targets=inputs.target if has_soft_targets else None,
        scales=None if inputs.scales is None else to_contiguous(inputs.scales[STUDENT], dtype),
        label_offset=None if inputs.label_offset is None else to_contiguous(inputs.label_offset, dtype),
        exclude=None if inputs.exclude is None else to_contiguous(inputs.exclude, torch.int64),
        target_classes=None if inputs.target_classes is None else to_contiguous(inputs.target_classes, torch.int64),
    )
    if grad_output is not None and grad_output.ndim == 2:
        if inputs.target_classes is not None:
            row_args = row_args._replace(grad_target_logits=grad_output[:, len(OUTPUT_COLUMNS) :].to(dtype))
            grad_output = grad_output[:, : len(OUTPUT_COLUMNS)]
        return row_args._replace(grad_outputs=to_contiguous(grad_output, dtype))

    row_weight = 1.0 if grad_output is None else to_contiguous(grad_output, dtype)
    if spec.options.reduction == "mean":
        row_weight = row_weight / (divisor if isinstance(divisor, Tensor) else divisor or 1)
    return row_args._replace(row_weight=row_weight)


def attach_output_buffers(row_args: RowKernelArgs, losses: Tensor, statistics: RowStatistics | None) -> RowKernelArgs:
    """Return `row_args` with `losses` and `statistics` as its output buffers."""
    if statistics is None:
        return row_args._replace(losses=losses)
    labels = row_args.labels if row_args.soft_targets is None else row_args.soft_targets.argmax(1)
    return row_args._replace(
        labels=labels, losses=losses, outputs=statistics.outputs, state=statistics.state, ranks=statistics.ranks
    )


def attach_state_buffer(row_args: RowKernelArgs, like: Tensor) -> RowKernelArgs:
    """Return `row_args` with an output buffer for the state that backward needs, with the rows and dtype of `like`."""
    if row_args.state is not None:
        return row_args
    return row_args._replace(state=like.new_empty((len(like), len(STATE_COLUMNS))), allows_partial_state=True)


def attach_saved_state(row_args: RowKernelArgs, saved: SavedForBackward) -> RowKernelArgs:
    """Return `row_args` for a backward pass, which computes only the gradient if `saved` has the state."""
    if saved.state is None:
        return row_args
    return row_args._replace(saved_state=saved.state, losses=None)


def reduce_losses(losses: Tensor, reduction: str, divisor: Tensor | float) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / divisor if reduction == "mean" else losses.sum()


def format_invalid_label_message(class_count: int) -> str:
    return f"target has a label outside 0..{class_count - 1} that is not ignore_index"


def make_label_error(inputs: LossInputs, spec: LossSpec) -> IndexError:
    """Return an error that names the first invalid label and its row."""
    labels = inputs.target
    class_count = count_classes(inputs, spec)
    ignore_index = spec.options.ignore_index
    row_index = int(formula.is_invalid_label(labels, class_count, ignore_index).nonzero()[0])
    return IndexError(
        f"target has label {int(labels[row_index])} in row {row_index}, out of bounds: "
        f"labels must be in 0..{class_count - 1} or equal ignore_index ({ignore_index})"
    )
