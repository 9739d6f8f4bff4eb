"""The mean loss of a head and its gradients, computed by the layer's kernels without autograd."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.direct import GradientCalculator
from ...runtime.records import LossInputs
from ..device_dataset import Batch, DeviceDataset, SparseDeviceDataset
from ..distributed import DistributedContext
from ..logits import compute_logits, compute_parameter_gradients, compute_training_weights, iter_batch_chunks
from ..parameters import HeadParameters


class LossAndGradients(NamedTuple):
    loss: Tensor
    dw: Tensor  # (K, D)
    db: Tensor  # (K)


class LossEvaluator:
    """Computes the mean of (row weight · loss) and its gradients. In cross-validation, the models' means are summed."""

    def __init__(self) -> None:
        self._calculator = GradientCalculator()

    def evaluate_batch(
        self, parameters: HeadParameters, batch: Batch, row_indices: Tensor | None = None
    ) -> LossAndGradients:
        """Return the mean loss and its gradients over the rows `row_indices` of `batch`, or over all rows if None.

        `row_indices` must be None unless `batch.supports_fused_loss`, which requires dense features and a single model.
        """
        if not batch.supports_fused_loss:
            return self._evaluate_unfused(parameters, batch)
        x, labels, row_weights, _ = batch
        inputs = LossInputs(x, parameters.weight, parameters.bias, labels)
        row_count = x.shape[0] if row_indices is None else row_indices.shape[0]
        grad_output = None
        if row_weights is not None:
            grad_output = (row_weights if row_indices is None else row_weights[row_indices]) / row_count
        result = self._calculator.compute(inputs, grad_output, row_indices)
        # With a `grad_output`, `result.loss` has a value for each row. Otherwise it is the mean.
        loss = result.loss if grad_output is None else (result.loss * grad_output).sum()
        dw, db = result.gradients.weight, result.gradients.bias
        assert dw is not None and db is not None
        return LossAndGradients(loss, dw, db)

    def _evaluate_unfused(self, parameters: HeadParameters, batch: Batch) -> LossAndGradients:
        """Return the mean loss and its gradients from materialised logits, for sparse features or several models."""
        total = None
        for chunk in iter_batch_chunks(batch, len(parameters.bias)):
            logits = compute_logits(chunk.x, parameters)
            grad_output = compute_training_weights(chunk, logits.dtype).view(-1) / len(batch.x)
            labels = chunk.labels
            if chunk.holdout_mask is not None:
                labels = labels.repeat_interleave(chunk.holdout_mask.shape[1])
            inputs = LossInputs(logits.view(len(labels), -1), weight=None, bias=None, target=labels)
            result = self._calculator.compute(inputs, grad_output)
            grad_logits = result.gradients.x  # `inputs.weight` is None, so `inputs.x` holds the logits
            assert grad_logits is not None
            dw, db = compute_parameter_gradients(chunk.x, grad_logits.view_as(logits))
            chunk_result = LossAndGradients(result.loss @ grad_output, dw, db)
            total = chunk_result if total is None else LossAndGradients(*map(torch.add, total, chunk_result))
        assert total is not None
        return total

    def evaluate_dataset(
        self,
        parameters: HeadParameters,
        shard: DeviceDataset,
        row_count: int,
        distributed: DistributedContext,
        row_indices: Tensor | None = None,
    ) -> LossAndGradients:
        """Return the mean loss and its gradients over the rows of all ranks.

        Args:
            shard: this rank's rows.
            row_count: the number of rows that all ranks evaluate together.
            row_indices: the rows of `shard` to use, or None for all. Indices require `shard.cached_x` to be set.
        """
        if distributed.world_size == 1:  # a single batch needs no accumulation
            if shard.cached_x is not None:
                return self.evaluate_batch(parameters, shard.to_batch(), row_indices)
            if isinstance(shard, SparseDeviceDataset) and len(shard) <= shard.max_batch_rows:
                return self.evaluate_batch(parameters, shard.to_batch())
        loss = parameters.weight.new_zeros((), dtype=torch.float64)
        dw = torch.zeros_like(parameters.weight)
        db = torch.zeros_like(parameters.bias)
        has_rows = len(shard if row_indices is None else row_indices) > 0
        if has_rows:
            for batch in shard.iter_batches():
                result = self.evaluate_batch(parameters, batch, row_indices)
                row_fraction = len(batch.x if row_indices is None else row_indices) / row_count
                loss.add_(result.loss, alpha=row_fraction)
                dw.add_(result.dw, alpha=row_fraction)
                db.add_(result.db, alpha=row_fraction)
        distributed.all_reduce(loss, dw, db)
        return LossAndGradients(loss, dw, db)
