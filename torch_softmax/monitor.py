"""`HeadMonitor`, which logs a head's training metrics to TensorBoard, from the statistics of the fused loss."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .module import SoftmaxLinear
from .ops.dispatch import gather_full_tensor
from .runtime import private_api
from .runtime.records import Stats, get_accumulation_dtype

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

TAG_DESCRIPTIONS = {
    "loss": "Mean loss of the valid rows of one call.",
    "perplexity": "exp of the mean of −log ŷ[label], without class weights, smoothing or z-loss.",
    "top1_accuracy": "Fraction of the valid rows whose label is the top class.",
    "top5_accuracy": "Fraction of the valid rows whose label is among the top five classes.",
    "entropy": "Mean entropy of ŷ, in nats.",
    "logsumexp": "Mean of log Σ exp(z). A z-loss keeps it near 0.",
    "logsumexp_drift": "Change of logsumexp since the first logged call.",
    "weight_norm": "Frobenius norm of W.",
    "gradient_norm": "Frobenius norm of the mean loss's gradient with respect to W, with any loss scale divided out.",
}


class HeadMonitor:
    """Logs a head's loss, perplexity, accuracy, entropy, logsumexp and norms to TensorBoard.

    Args:
        head: a `SoftmaxLinear`, or the head of a fused model.
        summary_writer: only rank 0 writes, so it may be None on other ranks.
        every: the logging interval, in training calls. The calls in between do no extra work.
        prefix: the first component of each tag.

    Attributes:
        step: the number of training calls so far. Set it when a run is resumed.
    """

    def __init__(
        self, head: nn.Module, summary_writer: "SummaryWriter | None", every: int = 50, prefix: str = "head"
    ) -> None:
        if not (isinstance(head, SoftmaxLinear) or hasattr(head, "_fusion")):
            raise TypeError(
                f"head must be a SoftmaxLinear or a fused model's head, not a plain {type(head).__name__}; "
                "see SoftmaxLinear.from_linear"
            )
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"every must be a positive integer, not {every!r}")
        self.head = head
        self.writer = summary_writer
        self.every = every
        self.prefix = prefix
        self.step = 0
        self._first_logsumexp: Tensor | None = None
        self._described_tags: set[str] = set()
        self._get_observer_owner().observer = self  # the fused loss then calls `needs_stats` and `observe`

    def _get_observer_owner(self) -> Any:
        """Return the object that holds the head's observer, and that omits the observer from copies and pickles."""
        return self.head if isinstance(self.head, SoftmaxLinear) else self.head._fusion

    def close(self) -> None:
        """Detach the monitor from the head. The writer stays open."""
        if self._get_observer_owner().observer is self:
            self._get_observer_owner().observer = None

    def __enter__(self) -> "HeadMonitor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def needs_stats(self) -> bool:
        """Count the current call if it is a training call, and return whether it should be logged."""
        if (
            not (self.head.training and torch.is_grad_enabled())
            or private_api.is_in_backward()
            or private_api.is_transform_active()
        ):
            return False
        self.step += 1
        return (self.step - 1) % self.every == 0

    def observe(self, loss: Tensor, stats: Stats, reduction: str, weight: Tensor) -> None:
        """Log the metrics of one call. If `weight` needs a gradient, register hooks that log the gradient's norm.

        `weight` is a view made for this call, so its gradient excludes that of any layer with a tied weight.
        """
        step = self.step - 1
        is_valid = stats.target_rank >= 0  # the label's rank among the classes: 0 for the top one, −1 if ignored
        valid_row_count = is_valid.sum()
        # Exclude rows with a NaN. They have the last rank, which is in the top five if there are at most five classes.
        is_ranked = is_valid & ~stats.nll.isnan()
        loss_multiplier = 1 if reduction == "mean" else valid_row_count  # the ratio of loss.sum() to the mean loss
        logsumexp = stats.logsumexp.sum() / valid_row_count
        # The baseline of the drift is the first logged `logsumexp` that is not NaN.
        baseline = logsumexp if self._first_logsumexp is None else self._first_logsumexp
        self._first_logsumexp = baseline = torch.where(baseline.isnan(), logsumexp, baseline)
        metrics = {
            "loss": gather_full_tensor(loss.detach()).sum() / loss_multiplier,
            "perplexity": (stats.nll.sum() / valid_row_count).exp(),
            "top1_accuracy": (is_ranked & (stats.target_rank == 0)).sum() / valid_row_count,
            "top5_accuracy": (is_ranked & (stats.target_rank < 5)).sum() / valid_row_count,
            "entropy": stats.entropy.sum() / valid_row_count,
            "logsumexp": logsumexp,
            "logsumexp_drift": logsumexp - baseline,
            "weight_norm": _compute_frobenius_norm(weight),
        }
        self._write_scalars(metrics, step)
        if not (weight.requires_grad and loss.requires_grad):
            return

        # Each backward pass appends the factor by which it scales the mean loss, as a `GradScaler` or gradient
        # accumulation does. The gradient norm is divided by that factor, so that the metric does not depend on it.
        loss_scales: list[Tensor] = []
        loss.register_hook(
            lambda grad_output: loss_scales.append(gather_full_tensor(grad_output).mean() * loss_multiplier)
        )

        def write_gradient_norm(gradient: Tensor) -> None:
            if len(loss_scales) == 1:  # the first backward pass only
                self._write_scalars({"gradient_norm": _compute_frobenius_norm(gradient) / loss_scales[0].abs()}, step)

        weight.register_hook(write_gradient_norm)

    def _write_scalars(self, metrics: dict[str, Tensor], step: int) -> None:
        if self.writer is None or (dist.is_available() and dist.is_initialized() and dist.get_rank() != 0):
            return
        for name, value in zip(metrics, torch.stack([value.float() for value in metrics.values()]).tolist()):
            tag = f"{self.prefix}/{name}"
            if tag in self._described_tags:
                self.writer.add_scalar(tag, value, step)
            else:
                _add_described_scalar(self.writer, tag, value, step, description=TAG_DESCRIPTIONS[name])
                self._described_tags.add(tag)


def _add_described_scalar(writer: "SummaryWriter", tag: str, value: float, step: int, *, description: str) -> None:
    """Log a scalar with a description, which `add_scalar` does not accept.

    The description is omitted unless the type of `writer` is exactly `SummaryWriter` and its event file is open.
    """
    from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_SCALAR, Summary
    from torch.utils.tensorboard import SummaryWriter

    if type(writer) is not SummaryWriter or writer.file_writer is None:
        writer.add_scalar(tag, value, step)
        return
    metadata = {
        "plugin_data": {"plugin_name": "scalars"},
        "data_class": DATA_CLASS_SCALAR,
        "summary_description": description,
    }
    writer.file_writer.add_summary(Summary(value=[{"tag": tag, "simple_value": value, "metadata": metadata}]), step)


def _compute_frobenius_norm(matrix: Tensor) -> Tensor:
    # Reduce each row first, since one float32 sum over millions of values would lose precision.
    row_norms = torch.linalg.vector_norm(matrix.detach(), dim=1)
    return torch.linalg.vector_norm(gather_full_tensor(row_norms).to(get_accumulation_dtype(row_norms.dtype)))
