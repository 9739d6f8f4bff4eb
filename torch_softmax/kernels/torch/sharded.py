"""The row kernels of a head that is sharded by class. Shards exchange each row's `SoftmaxState`, never its logits."""

from functools import partial

import torch
from torch import Tensor

from ...runtime import row_outputs
from ...runtime.records import (
    ClassShard,
    CrossEntropyKernel,
    DivergenceOperand,
    LossOptions,
    RowKernelArgs,
    get_accumulation_dtype,
)
from ..backend import Backend
from . import divergence


def compute_cross_entropy_rows(
    kernel: CrossEntropyKernel,
    shard: ClassShard,
    logits: Tensor,
    grad_logits: Tensor | None,
    row_args: RowKernelArgs,
    options: LossOptions,
) -> None:
    """Run `kernel` for this shard's state, merge all shards' states, and run `kernel` again for `grad_logits`.

    The first two steps are skipped if `row_args` has a `saved_state`, and the last if `grad_logits` is None.
    """
    if row_args.saved_state is None:
        row_count, column_count = logits.shape
        dtype = get_accumulation_dtype(logits.dtype)
        partial_states = row_outputs.PartialStates(row_args, like=logits.new_empty(row_count, dtype=dtype), capacity=1)
        shard_args = partial_states.add_class_range(row_args)  # redirects the kernel's outputs to `partial_states`
        if row_args.ranks is not None:  # ranking needs each label's logit, which may be in another shard
            label_columns, _ = row_outputs.get_label_columns(column_count, row_args)
            label_logits_without_bias = logits.gather(1, label_columns[:, None])[:, 0].to(dtype)
            label_logits = row_outputs.compute_label_logits(label_logits_without_bias, column_count, row_args, shard)
            shard_args = shard_args._replace(label_logits=label_logits)
        kernel(logits, None, shard_args, options)
        state = torch.stack(partial_states.merge_and_store(options, shard), 1)
        row_args = row_args._replace(
            saved_state=state, losses=None, outputs=None, state=None, ranks=None, target_ranks=None
        )
    if grad_logits is not None:
        kernel(logits, grad_logits, row_args, options)


def compute_divergence_rows(
    backend: Backend,
    shard: ClassShard,
    student: DivergenceOperand,
    teacher: DivergenceOperand,
    grad_logits: Tensor | None,
) -> None:
    """Run the divergence kernel of `backend`, with each model's state and KL reduced over all shards."""
    if student.row_args.saved_kl is None:
        sharded_kernel = partial(compute_cross_entropy_rows, backend.cross_entropy_kernel, shard)
        student = divergence.ensure_saved_state(sharded_kernel, student)
        teacher = divergence.ensure_saved_state(sharded_kernel, teacher)
        backend.divergence_kernel(student, teacher, None)

        buffers = [student.row_args.kl, teacher.row_args.kl, student.row_args.losses]
        partial_sums = [buffer for buffer in buffers if buffer is not None]
        for buffer, total in zip(partial_sums, shard.all_gather(torch.stack(partial_sums)).sum(0)):
            buffer.copy_(total)
        student = student._replace(row_args=student.row_args._replace(saved_kl=student.row_args.kl))
        teacher = teacher._replace(row_args=teacher.row_args._replace(saved_kl=teacher.row_args.kl))
    if grad_logits is not None:
        backend.divergence_kernel(student, teacher, grad_logits)
