"""Full-batch, preconditioned L-BFGS on scikit-learn's objective: Σ s·loss / Σ s + ‖W‖² / (2·C·Σ s).

Here s is a row's weight and W is the weight matrix. Below, λ is `l2_strength`, and ŷₖ is the probability of class k.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device_dataset import DeviceDataset
from ..distributed import DistributedContext
from ..logits import compute_logits
from ..parameters import HeadParameters, unpack_theta
from .gradient import LossEvaluator
from .history import CurvatureHistory
from .newton import GRADIENT_BOUND_SLACK, NewtonCG, QuadraticModel
from .preconditioner import Preconditioner

DEFAULT_MAX_ITERATIONS = 1000
MIN_STALL_ITERATIONS = 40  # the objective never counts as stalled before this many iterations
MAX_LINE_SEARCH_TRIALS = 30


def compute_l2_strength(C: float, total_weight: float, class_count: int) -> float:
    """Return λ in the penalty λ‖W‖² / 2.

    With two classes, scikit-learn fits the single row W₁ − W₀, whose squared norm is 2‖W‖², so λ is doubled.
    """
    return (2 if class_count == 2 else 1) / (C * total_weight)


class ObjectiveValue(NamedTuple):
    """The objective and its gradient at one value of theta."""

    objective: float
    loss: float  # the objective without the penalty
    gradient: Tensor  # with the layout of theta
    gradient_norm: float


class DeviceObjectiveValue(NamedTuple):
    """The inputs of an `ObjectiveValue`, before its scalars are copied to the host."""

    gradient: Tensor
    scalars: dict[str, Tensor]


class LineSearchTrial(NamedTuple):
    is_accepted: bool
    objective_change: float


class LBFGSSolver:
    """A `Solver` whose step is one L-BFGS iteration.

    In each iteration, a quadratic model predicts how much the objective can still decrease. The solver has converged if
    this predicted decrease is at most `tolerance` times the objective, in three consecutive iterations or in one that
    finds no acceptable step. Unlike a bound on the gradient, this test does not depend on the features' units.

    Outliers, or classes at very different scales, can make the predicted decrease far too low. Unless the gradient is
    small enough to exclude an underestimate, a solver with a `newton` fallback therefore continues: with Newton's
    method until the duality gap is within the tolerance, or, if `newton.is_expensive` (on a large problem), with L-BFGS
    until the objective stalls.

    The models of a cross-validation are optimised as one problem, the sum of their objectives. The models are so
    similar that the joint problem takes about as many iterations as one model.

    In distributed training, rank 0 computes each direction, and every rank branches on rank 0's scalars. Different GPU
    models round differently, and a rank that ran one extra line search trial would deadlock in its collectives.
    """

    step_unit = "iteration"
    updates_per_step = 1

    def __init__(
        self,
        dataset: DeviceDataset,
        class_count: int,
        preconditioner: Preconditioner | None,
        *,
        l2_strength: float,
        initial_theta: Tensor | None,
        tolerance: float,
        max_steps: int,
        distributed: DistributedContext,
        newton: NewtonCG | None = None,
    ) -> None:
        """Evaluate the objective at the initial point.

        Args:
            class_count: the number of classes of one model.
            preconditioner: None on every rank but 0.
            initial_theta: the solution for a nearby C, or None to estimate one.
            newton: the fallback that verifies convergence, or None to rely on the predicted decrease alone.
        """
        self.newton = newton
        self.is_newton_phase = False
        self.preconditioner = preconditioner
        self.l2_strength = l2_strength
        self.tolerance = tolerance
        self.max_steps = max_steps
        self.distributed = distributed
        self.row_count = len(dataset)
        self.shard = dataset[distributed.get_local_slice(self.row_count)].cache_on_device()
        self.model_count = dataset.model_count
        self.total_class_count = class_count * self.model_count
        self.models_per_row = 1.0  # the mean number of models that train on a row
        if dataset.holdout_mask is not None:
            self.models_per_row = float((~dataset.holdout_mask).sum()) / self.row_count
        self.evaluator = LossEvaluator()

        self.step_count = 0
        self.status = "running"
        self.past_objectives: list[float] = []  # the objective before each iteration
        self.small_decrease_count = 0  # consecutive iterations whose predicted decrease was within the tolerance
        if initial_theta is None:
            initial_theta = self._estimate_initial_theta(dataset)
            distributed.broadcast(initial_theta)
        self.theta = initial_theta
        self.history = CurvatureHistory(self.theta, self.total_class_count)
        self.current = self._evaluate_objective(self.theta)

    def get_solution(self) -> Tensor:
        return self.theta  # the line search rejects every step that would diverge

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "theta": self.theta,
            "objectives": torch.tensor(self.past_objectives, dtype=torch.float64),
            "settled": torch.tensor(self.small_decrease_count),
            "finishing": torch.tensor(int(self.is_newton_phase)),
        } | self.history.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.theta = state["theta"]
        self.past_objectives = state["objectives"].tolist()
        self.small_decrease_count = int(state["settled"])
        self.is_newton_phase = bool(state["finishing"])
        self.history.load_state_dict(state)
        self.current = self._evaluate_objective(self.theta)

    def step(self) -> dict[str, float]:
        self.step_count += 1
        self.past_objectives.append(self.current.objective)
        step_size = self._run_newton_iteration() if self.is_newton_phase else self._run_lbfgs_iteration()
        if self._should_switch_to_newton():
            self.is_newton_phase = True
            self.status = "running"
        if self.status == "running" and self.step_count == self.max_steps:
            self.status = "not converged"
        return {
            "loss/train": self.current.loss / self.models_per_row,
            "objective": self.current.objective / self.models_per_row,
            "learning_rate": step_size,
            "gradient_norm": self.current.gradient_norm,
        }

    def _run_lbfgs_iteration(self) -> float:
        """Update `theta` and `status`, and return the step size, which is 0 if `theta` is unchanged."""
        direction = self._compute_direction()
        self.distributed.broadcast(direction)
        derivative = self._compute_directional_derivative(direction)
        predicts_small_decrease = -derivative / 2 <= self.tolerance * self.current.objective
        self.small_decrease_count = self.small_decrease_count + 1 if predicts_small_decrease else 0
        step_size = 0.0
        if derivative < 0 and not (self.small_decrease_count >= 3 and self._can_end_lbfgs_phase()):
            step_size = self._run_line_search(direction, derivative)

        is_theta_unchanged = step_size == 0
        if not math.isfinite(self.current.objective + derivative):
            self.status = "diverged"
        elif is_theta_unchanged and predicts_small_decrease:
            self.status = "converged"
        elif is_theta_unchanged and not self.history:
            self.status = "not converged"
        elif is_theta_unchanged:  # the curvature pairs gave a bad direction, so retry with the preconditioner alone
            self.history.clear()
        return step_size

    def _run_newton_iteration(self) -> float:
        """Update `theta` and `status`, and return the step size, which is 0 if `theta` is unchanged."""
        assert self.newton is not None
        max_gap = self.tolerance * self.current.objective
        parameters = unpack_theta(self.theta, self.total_class_count)
        softmax_curvature = self._estimate_softmax_curvature()
        quadratic = QuadraticModel(parameters, self.current.gradient, self.l2_strength, softmax_curvature)
        direction, duality_gap = self.newton.compute_step(quadratic, self.shard, self.row_count, max_gap)
        if duality_gap <= max_gap:
            self.status = "converged"
            return 0.0
        derivative = self._compute_directional_derivative(direction)
        step_size = self._run_line_search(direction, derivative) if derivative < 0 else 0.0
        if step_size == 0:
            self.status = "not converged"
        return step_size

    def _should_switch_to_newton(self) -> bool:
        if self.newton is None or self.is_newton_phase or self.status == "diverged":
            return False
        if self.status == "running":
            return self.step_count == self.newton.max_lbfgs_iterations
        return self.status == "not converged" or not (self._is_gradient_bound_met() or self._has_stalled())

    def _is_gradient_bound_met(self) -> bool:
        """Return whether the gradient alone shows convergence, to within `GRADIENT_BOUND_SLACK` times the tolerance.

        The penalty gives a curvature of at least λ, so the objective can decrease by at most ‖gradient‖² / 2λ.
        """
        max_decrease = self.current.gradient_norm**2 / (2 * self.l2_strength)
        return max_decrease <= GRADIENT_BOUND_SLACK * self.tolerance * self.current.objective

    def _has_stalled(self) -> bool:
        """Return whether the latest half of the iterations so far decreased the objective by at most the tolerance.

        The result is always False unless `newton.is_expensive` and `MIN_STALL_ITERATIONS` iterations have run.
        """
        if self.newton is None or not self.newton.is_expensive or len(self.past_objectives) < MIN_STALL_ITERATIONS:
            return False
        halfway_objective = self.past_objectives[len(self.past_objectives) // 2]
        return halfway_objective - self.current.objective <= self.tolerance * self.current.objective

    def _can_end_lbfgs_phase(self) -> bool:
        """Return False while more L-BFGS iterations are a cheaper check of convergence than Newton's method."""
        if self.newton is None or not self.newton.is_expensive:
            return True
        return self._is_gradient_bound_met() or self._has_stalled()

    def _evaluate_objective(self, theta: Tensor) -> ObjectiveValue:
        gradient, scalars = self._evaluate_on_device(theta)
        return self._make_objective_value(gradient, self._read_scalars(**scalars))

    def _evaluate_on_device(self, theta: Tensor) -> DeviceObjectiveValue:
        parameters = unpack_theta(theta, self.total_class_count)
        result = self.evaluator.evaluate_dataset(parameters, self.shard, self.row_count, self.distributed)
        squared_weight_norm = parameters.weight.square().sum(1).sum(dtype=torch.float64)
        gradient = torch.empty_like(theta)
        dw, db = unpack_theta(gradient, self.total_class_count)
        torch.add(result.dw, parameters.weight, alpha=self.l2_strength, out=dw)
        db.copy_(result.db)
        scalars = {"loss": result.loss, "squared_weight_norm": squared_weight_norm, "gradient_norm": gradient.norm()}
        return DeviceObjectiveValue(gradient, scalars)

    def _read_scalars(self, **scalars: Tensor) -> dict[str, float]:
        """Return rank 0's values of `scalars`, with a single device synchronisation."""
        values = torch.stack(list(scalars.values()))
        self.distributed.broadcast(values)
        return dict(zip(scalars, values.tolist()))

    def _make_objective_value(self, gradient: Tensor, scalars: dict[str, float]) -> ObjectiveValue:
        penalty = self.l2_strength / 2 * scalars["squared_weight_norm"]
        loss = scalars["loss"]
        return ObjectiveValue(
            objective=loss + penalty, loss=loss, gradient=gradient, gradient_norm=scalars["gradient_norm"]
        )

    def _estimate_initial_theta(self, dataset: DeviceDataset) -> Tensor:
        """Return the Newton step from W = 0, with a step size tuned on a sample of rows.

        The step is equivalent to linear discriminant analysis. On easily separable classes a step size of 1 is several
        times too large, and L-BFGS is slow to shrink the resulting weights.

        In cross-validation, return W = 0 instead, with the log of the class priors as the bias.
        """
        if self.preconditioner is None:  # a buffer for rank 0's broadcast
            return dataset.labels.new_empty(self.total_class_count * (dataset.feature_count + 1), dtype=dataset.dtype)
        priors = self.preconditioner.class_priors
        if self.model_count > 1:  # the Newton step would leak the labels of each model's held-out rows
            zero_weight = priors.new_zeros(self.total_class_count * dataset.feature_count)
            return torch.cat([zero_weight, priors.log().repeat(self.model_count)])
        negative_gradient = HeadParameters(
            weight=priors[:, None] * self.preconditioner.class_means, bias=torch.zeros_like(priors)
        )
        inverse_hessian = self.preconditioner.make_inverse_hessian(softmax_curvature=1.0, l2_strength=self.l2_strength)
        theta = inverse_hessian.multiply_vector(negative_gradient)
        weight, bias = unpack_theta(theta, self.total_class_count)
        sample = dataset.sample_rows(min(2000, 2**22 // self.total_class_count + 1)).to_batch()
        logits = compute_logits(sample.x, HeadParameters(weight, bias))
        penalty = self.l2_strength / 2 * weight.square().sum()

        def compute_objective(step_size: float) -> float:
            losses = F.cross_entropy(torch.add(priors.log(), logits, alpha=step_size), sample.labels, reduction="none")
            if sample.row_weights is not None:
                losses = losses * sample.row_weights
            return float(losses.mean() + step_size**2 * penalty)

        coarse_step_size = min((2.0**exponent for exponent in range(-8, 3)), key=compute_objective)
        theta *= min((coarse_step_size * 2 ** (exponent / 4) for exponent in range(-2, 3)), key=compute_objective)
        bias += priors.log()  # updates `theta`, of which `bias` is a view
        return theta

    def _compute_direction(self) -> Tensor:
        if self.preconditioner is None:  # a buffer for rank 0's broadcast
            return torch.empty_like(self.theta)
        inverse_hessian = self.preconditioner.make_inverse_hessian(self._estimate_softmax_curvature(), self.l2_strength)
        return self.history.compute_direction(self.current.gradient, inverse_hessian)

    def _estimate_softmax_curvature(self) -> float:
        """Return an estimate of the mean of Σₖ ŷₖ(1 − ŷₖ), which is about half the loss."""
        return min(1.0, max(self.current.objective / self.model_count / 2, 1e-8))

    def _compute_directional_derivative(self, direction: Tensor) -> float:
        derivative = direction @ self.current.gradient
        self.distributed.broadcast(derivative)
        return float(derivative)

    def _run_line_search(self, direction: Tensor, derivative: float) -> float:
        """Move `theta` along `direction` with backtracking, and return the step size, or 0 if none is accepted.

        `derivative` is the objective's derivative along `direction` at the current `theta`.
        """
        step_size = 1.0
        for _ in range(MAX_LINE_SEARCH_TRIALS):
            is_accepted, objective_change = self._try_step(direction, derivative, step_size)
            if is_accepted:
                return step_size
            # Backtrack to the minimum of the interpolating parabola, as a fraction of the rejected step size.
            fraction = (
                -derivative * step_size / (2 * (objective_change - derivative * step_size))
                if math.isfinite(objective_change)
                else 0
            )
            step_size *= min(0.5, max(0.05, fraction))
        return 0.0

    def _try_step(self, direction: Tensor, derivative: float, step_size: float) -> LineSearchTrial:
        """Evaluate `theta + step_size * direction`, and make it the current point if it is accepted."""
        theta = self.theta.add(direction, alpha=step_size)
        gradient, device_scalars = self._evaluate_on_device(theta)
        # Nearly every step is accepted, so read the curvature in the same synchronisation as the objective.
        theta_delta = theta - self.theta
        gradient_delta = gradient - self.current.gradient
        scalars = self._read_scalars(
            **device_scalars, new_derivative=direction @ gradient, curvature=theta_delta @ gradient_delta
        )
        candidate = self._make_objective_value(gradient, scalars)

        objective_change = candidate.objective - self.current.objective
        meets_armijo = objective_change <= 1e-4 * step_size * derivative
        # Where rounding error hides the decrease, the new derivative still shows that the step did not overshoot.
        rounding_error = 8 * torch.finfo(direction.dtype).eps * max(self.current.objective, 1.0)
        meets_approximate_wolfe = (
            objective_change <= rounding_error and derivative < scalars["new_derivative"] <= -0.8 * derivative
        )
        if not (meets_armijo or meets_approximate_wolfe):
            return LineSearchTrial(is_accepted=False, objective_change=objective_change)
        if scalars["curvature"] > 0:
            self.history.append(theta_delta=theta_delta, gradient_delta=gradient_delta, curvature=scalars["curvature"])
        self.theta = theta
        self.current = candidate
        return LineSearchTrial(is_accepted=True, objective_change=objective_change)
