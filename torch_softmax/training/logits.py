"""Explicit logits and gradients, for the cases that the fused loss does not support: sparse x and several models.

The Newton step and the solvers' initial estimates use them too. ŷ is the softmax of the logits, and t the one-hot
target.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..ops import direct
from .device_dataset import MAX_CHUNK_LOGITS, Batch
from .parameters import HeadParameters
from .sparse_rows import SparseRows


def iter_batch_chunks(batch: Batch, logits_per_row: int) -> Iterator[Batch]:
    """Yield chunks of `batch` with at most `MAX_CHUNK_LOGITS` logits, but at least one row.

    A sparse batch is never split, because `SparseDeviceDataset.iter_batches` already applies the same limit.
    """
    chunk_size = max(1, MAX_CHUNK_LOGITS // logits_per_row)
    if isinstance(batch.x, SparseRows) or len(batch.x) <= chunk_size:
        yield batch
        return
    for start in range(0, len(batch.x), chunk_size):
        yield Batch._make(None if field is None else field[start : start + chunk_size] for field in batch)


def compute_logits(x: Tensor | SparseRows, parameters: HeadParameters) -> Tensor:
    """Return z = Wx + b for each row of `x`, with shape (n, K)."""
    weight, bias = parameters
    if not isinstance(x, SparseRows):
        return direct.matmul(x, weight.T).add_(bias)
    return x.csr.multiply_dense(weight.T).add_(bias if x.center is None else bias - weight @ x.center)


def compute_parameter_gradients(x: Tensor | SparseRows, grad_logits: Tensor) -> HeadParameters:
    """Return dW = (ŷ − t)xᵀ and db = ŷ − t, summed over the rows, where `grad_logits` is ŷ − t."""
    db = grad_logits.sum(0)
    if not isinstance(x, SparseRows):
        return HeadParameters(weight=direct.matmul(grad_logits.T, x), bias=db)
    dw = x.transposed_csr.multiply_dense(grad_logits).T
    return HeadParameters(weight=dw if x.center is None else dw.addr_(db, x.center, alpha=-1), bias=db)


def compute_training_weights(batch: Batch, dtype: torch.dtype) -> Tensor:
    """Return each row's weight in each of the F models, with shape (n, F). A held-out row has weight 0."""
    if batch.holdout_mask is None:
        row_weights = batch.labels.new_ones((len(batch.labels), 1), dtype=dtype)
    else:
        row_weights = torch.logical_not(batch.holdout_mask).to(dtype)
    return row_weights if batch.row_weights is None else row_weights.mul_(batch.row_weights[:, None])
