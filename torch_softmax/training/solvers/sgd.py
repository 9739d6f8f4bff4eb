"""Gradient descent, W ← W − α·dW, with learning rate α and optional minibatches, momentum and weight decay."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops import direct
from ...runtime.integers import ceil_div
from ..device_dataset import DeviceDataset
from ..distributed import DistributedContext
from ..logits import compute_logits, compute_parameter_gradients
from ..parameters import HeadParameters, unpack_theta
from ..settings import TrainingSettings
from .cuda_graph import CudaGraphRunner
from .gradient import LossAndGradients, LossEvaluator

# In the first epoch, theta is copied after these update numbers, for TensorBoard's weight images. The tuple is short
# so that these images and the images of later epochs together stay within the number that TensorBoard retains.
SNAPSHOT_UPDATES = (1, 4, 16, 64, 256)


class SGDSettings(NamedTuple):
    """The SGD fields of `TrainingSettings`, with every default resolved."""

    epochs: int
    batch_size: int  # 0 means the full batch
    momentum: float
    weight_decay: float
    schedule: str


def resolve_sgd_defaults(settings: TrainingSettings, row_count: int) -> SGDSettings:
    """Return the SGD fields of `settings`, with a default in place of each None.

    With `batch_size` 0, the defaults give plain gradient descent. The default epoch count gives about 2000 updates in
    total, but is clamped to between 20 and 500.
    """
    batch_size = 128 if settings.batch_size is None else settings.batch_size
    epochs = min(max(20, 2000 // _count_updates_per_epoch(row_count, batch_size)), 500)
    if batch_size:
        defaults = SGDSettings(epochs, batch_size, momentum=0.9, weight_decay=5e-5, schedule="cosine")
    else:
        defaults = SGDSettings(epochs, batch_size, momentum=0.0, weight_decay=0.0, schedule="constant")
    overrides = {name: getattr(settings, name) for name in SGDSettings._fields}
    return defaults._replace(**{name: value for name, value in overrides.items() if value is not None})


def _count_updates_per_epoch(row_count: int, batch_size: int) -> int:
    return ceil_div(row_count, batch_size) if batch_size else 1


def estimate_learning_rate(dataset: DeviceDataset) -> float:
    """Return the learning rate 0.1, or less if the features are so large or so correlated that 0.1 would overshoot."""
    x = dataset.sample_rows(1024).to_batch().x
    if isinstance(x, Tensor):
        x = x.double()
        direction = x.abs().mean(0)
    else:
        direction = dataset.labels.new_ones(dataset.feature_count, dtype=x.dtype)
    for _ in range(10):  # power iteration for the largest eigenvalue of XᵀX / N
        unit_vector = HeadParameters(F.normalize(direction, dim=0)[None], bias=direction.new_zeros(1))
        direction = compute_parameter_gradients(x, compute_logits(x, unit_vector)).weight[0] / len(x)
    max_stable_rate = 5 / (float(direction.norm()) + 1)
    return min(0.1, float(f"{max_stable_rate:.1g}"))


class SGDSolver:
    """A `Solver` whose step is one epoch of SGD.

    Attributes:
        early_thetas: if the caller sets this to a dict, the first epoch adds a copy of theta to it after each minibatch
            update whose number is in `SNAPSHOT_UPDATES`, unless that update is the epoch's last.
        last_good_theta: theta at the start of the latest epoch whose mean loss was below `uniform_loss`, the loss of a
            uniform prediction, or zeros if there is no such epoch.
    """

    step_unit = "epoch"

    def __init__(
        self,
        dataset: DeviceDataset,
        class_count: int,
        settings: SGDSettings,
        *,
        learning_rate: float,
        seed: int,
        distributed: DistributedContext,
    ) -> None:
        self.settings = settings
        self.learning_rate = learning_rate
        self.seed = seed
        self.distributed = distributed
        self.step_count = 0
        self.max_steps = settings.epochs
        self.status = "running"
        self.uniform_loss = math.log(class_count)  # the loss of a uniform prediction
        self.evaluator = LossEvaluator()

        self.row_count = len(dataset)
        self.updates_per_step = _count_updates_per_epoch(self.row_count, settings.batch_size)
        self.early_thetas: dict[int, Tensor] | None = None
        if not settings.batch_size:  # a minibatch may need any row, but a full batch needs only this rank's shard
            dataset = dataset[distributed.get_local_slice(self.row_count)]
        self.dataset = dataset.cache_on_device()
        # In a single process with cached rows, the kernel reads each minibatch directly from the cache.
        reads_in_place = distributed.world_size == 1 and self.dataset.cached_x is not None
        self.cached_batch = self.dataset.to_batch() if reads_in_place else None

        self.theta = dataset.labels.new_zeros(class_count * (dataset.feature_count + 1), dtype=dataset.dtype)
        self.velocity = torch.zeros_like(self.theta)
        self.last_good_theta = self.theta.clone()
        self.parameters = unpack_theta(self.theta, class_count)
        self.weight_velocity, self.bias_velocity = unpack_theta(self.velocity, class_count)
        self.loss_sum = self.theta.new_zeros((), dtype=torch.float64 if self.theta.is_cpu else None)
        self.uses_triton = direct.get_default_backend_name(self.theta) == "triton"

        self.graph_runner: CudaGraphRunner | None = None
        if self.theta.is_cuda and reads_in_place and 0 < settings.batch_size < self.row_count:
            self.graph_runner = CudaGraphRunner(self.row_count, settings.batch_size, self.theta)

    def get_solution(self) -> Tensor:
        return self.last_good_theta if self.status == "diverged" else self.theta

    def state_dict(self) -> dict[str, Tensor]:
        return {"theta": self.theta, "velocity": self.velocity, "last_good": self.last_good_theta}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])

    def step(self) -> dict[str, float]:
        learning_rates = self._compute_learning_rates()
        first_learning_rate = float(learning_rates[0])
        self.loss_sum.zero_()
        epoch_start_theta = self.theta.clone()
        if self.settings.batch_size:
            last_result = self._run_minibatch_epoch(learning_rates)
        else:
            last_result = self.run_update(row_indices=None, learning_rate=first_learning_rate)
        self.step_count += 1
        loss = self._update_status(float(self.loss_sum) / self.row_count, epoch_start_theta)
        gradient_norm = math.hypot(float(last_result.dw.norm()), float(last_result.db.norm()))
        return {"loss/train": loss, "learning_rate": first_learning_rate, "gradient_norm": gradient_norm}

    def run_update(self, row_indices: Tensor | None, learning_rate: float | Tensor) -> LossAndGradients:
        """Run one update on `row_indices`, or on all rows if it is None, and return its loss and gradients."""
        row_count = self.row_count if row_indices is None else row_indices.shape[0]
        distributed = self.distributed
        if row_indices is None:
            result = self.evaluator.evaluate_dataset(self.parameters, self.dataset, row_count, distributed)
        elif self.cached_batch is not None:
            result = self.evaluator.evaluate_batch(self.parameters, self.cached_batch, row_indices)
        elif self.dataset.cached_x is not None:
            local_indices = row_indices[distributed.get_local_slice(row_count)]
            result = self.evaluator.evaluate_dataset(
                self.parameters, self.dataset, row_count, distributed, local_indices
            )
        else:
            shard = self.dataset.gather_rows(row_indices[distributed.get_local_slice(row_count)])
            result = self.evaluator.evaluate_dataset(self.parameters, shard, row_count, distributed)
        if self.uses_triton and result.dw.is_contiguous():  # dw is not contiguous for sparse features
            self._apply_gradients_with_triton(result, row_count, learning_rate)
        else:
            self._apply_gradients(result, row_count, learning_rate)
        return result

    def _apply_gradients(self, result: LossAndGradients, row_count: int, learning_rate: float | Tensor) -> None:
        """Update `velocity` and `theta`, and add the batch's loss to `loss_sum`."""
        self.loss_sum.add_(result.loss, alpha=row_count)
        settings = self.settings
        torch.add(result.dw, self.weight_velocity, alpha=settings.momentum, out=self.weight_velocity)
        torch.add(result.db, self.bias_velocity, alpha=settings.momentum, out=self.bias_velocity)
        if settings.weight_decay:
            self.weight_velocity.add_(self.parameters.weight, alpha=settings.weight_decay)
        if isinstance(learning_rate, Tensor):  # an update in a CUDA graph reads its learning rate on the device
            self.theta.addcmul_(self.velocity, learning_rate, value=-1)
        else:
            self.theta.sub_(self.velocity, alpha=learning_rate)  # W ← W − α·dW

    def _apply_gradients_with_triton(
        self, result: LossAndGradients, row_count: int, learning_rate: float | Tensor
    ) -> None:
        """Do the work of `_apply_gradients` in one kernel."""
        from ...kernels.gpu import sgd_update  # imports Triton

        sgd_update.apply_sgd_update(
            self.theta,
            self.velocity,
            self.loss_sum,
            dw=result.dw,
            db=result.db,
            loss=result.loss,
            row_count=row_count,
            learning_rate=learning_rate,
            momentum=self.settings.momentum,
            weight_decay=self.settings.weight_decay,
        )

    def _compute_learning_rates(self) -> Tensor:
        """Return the learning rate of each update in this epoch."""
        update_count = self.updates_per_step
        if self.settings.schedule == "cosine":
            elapsed_epochs = self.step_count + torch.arange(update_count, dtype=torch.float64) / update_count
            progress = elapsed_epochs / self.max_steps
            learning_rates = self.learning_rate * ((1 + torch.cos(math.pi * progress)) / 2)
        else:
            learning_rates = torch.full((update_count,), self.learning_rate, dtype=torch.float64)
        return learning_rates.to(self.theta.dtype).clamp(max=torch.finfo(self.theta.dtype).max)

    def _run_minibatch_epoch(self, learning_rates: Tensor) -> LossAndGradients:
        """Visit every row once, in an order that depends on the seed and the epoch. Return the last batch's result."""
        batch_size = self.settings.batch_size
        device = self.theta.device
        generator = torch.Generator(device).manual_seed((self.seed * 1_000_003 + self.step_count) % 2**63)
        permutation = torch.randperm(self.row_count, generator=generator, device=device)
        self.distributed.broadcast(permutation)  # different GPU models may shuffle differently
        early_thetas = None if self.step_count else self.early_thetas
        graph_update_count = 0
        if self.graph_runner and early_thetas is None:
            graph_update_count = self.graph_runner.run_updates(self.run_update, permutation, learning_rates)
        remaining_batches = permutation[graph_update_count * batch_size :].split(batch_size)
        remaining_rates = learning_rates[graph_update_count:].tolist()
        for update_number, (row_indices, learning_rate) in enumerate(zip(remaining_batches, remaining_rates), start=1):
            result = self.run_update(row_indices, learning_rate)
            if (
                early_thetas is not None
                and update_number in SNAPSHOT_UPDATES
                and update_number < len(remaining_batches)
            ):
                early_thetas[update_number] = self.theta.clone()
        return result

    def _update_status(self, mean_loss: float, epoch_start_theta: Tensor) -> float:
        """Set `status` after an epoch, and return the loss to report: `mean_loss`, or the loss that shows divergence.

        Training has diverged if the loss or theta is not finite, or if the final epoch's loss exceeds twice
        `uniform_loss`. If `mean_loss` is below `uniform_loss`, copy `epoch_start_theta` to `last_good_theta`.
        """
        if mean_loss < self.uniform_loss and self.step_count > 1:
            self.last_good_theta.copy_(epoch_start_theta)
        max_final_loss = 2 * self.uniform_loss
        is_last_epoch = self.step_count == self.max_steps
        has_many_batches = 0 < 10 * self.settings.batch_size < self.row_count
        final_loss = mean_loss
        if is_last_epoch and not (has_many_batches and mean_loss <= max_final_loss):
            final_loss = self._compute_current_loss()  # the epoch's mean may differ from the loss at its end
        is_finite = math.isfinite(final_loss) and self.theta.isfinite().all()
        if not is_finite or (is_last_epoch and final_loss > max_final_loss):
            self.status = "diverged"
            return final_loss
        if is_last_epoch:
            self.status = "finished"
        return mean_loss

    def _compute_current_loss(self) -> float:
        shard = self.dataset
        if self.settings.batch_size:
            shard = self.dataset[self.distributed.get_local_slice(self.row_count)]
        return float(self.evaluator.evaluate_dataset(self.parameters, shard, self.row_count, self.distributed).loss)
