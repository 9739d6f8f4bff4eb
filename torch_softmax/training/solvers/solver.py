"""The interface through which the hyperparameter search drives a solver."""

from typing import Protocol

from torch import Tensor


class Solver(Protocol):
    step_unit: str  # "epoch" or "iteration"
    theta: Tensor  # the weight and bias as one flat vector
    step_count: int  # the number of completed steps
    max_steps: int
    updates_per_step: int  # the number of updates of `theta` in one step: SGD's batches per epoch, or 1 for L-BFGS
    status: str  # "running", and then "converged", "not converged", "finished" or "diverged"

    def step(self) -> dict[str, float]:
        """Run one step, and return its metrics."""

    def get_solution(self) -> Tensor:
        """Return `theta`. If `status` is "diverged", a solver may return a value from before the divergence instead."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors to save along with `step_count`. The keys are part of the checkpoint format."""

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Resume from `state`, which may also contain other tensors. `step_count` must already be set."""
