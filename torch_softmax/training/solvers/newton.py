"""The Newton step by preconditioned conjugate gradients (CG), with an estimate of the duality gap.

A dominant row (see `TrainingTask.dominant_rows`) has values or a weight large enough to dominate the curvature, but
its curvature vanishes once the row is classified with confidence. A quadratic model, even Newton's, may therefore
predict almost no decrease while the objective is far from its minimum.

The step predicts each row's probabilities at the minimum, to first order. If none is negative, they are feasible for
the dual problem, and the predicted decrease is the duality gap. A negative probability marks a row whose curvature is
about to vanish. Let g be CG's final residual plus the gradient that the negative probabilities contribute. The
estimated gap is the predicted decrease plus gᵀHg / 2, where H is the approximate inverse Hessian of the non-dominant
rows, whose curvature does not vanish.

Below, λ is `l2_strength`, and ŷ is a row's softmax probabilities.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..device_dataset import DeviceDataset
from ..distributed import DistributedContext
from ..logits import compute_logits, compute_parameter_gradients, compute_training_weights, iter_batch_chunks
from ..parameters import HeadParameters, unpack_theta
from .preconditioner import InverseHessian, Preconditioner

MAX_CG_ITERATIONS = 500  # in one Newton step; each is one Hessian-vector product
CG_TOLERANCE = 0.01  # the fraction of the predicted decrease that may remain when CG stops
# CG stops without checking the bound ‖gradient‖² / 2λ if its estimate of the remaining decrease is at most this
# fraction of the decrease that `CG_TOLERANCE` allows.
CG_STRICT_TOLERANCE = 1e-4
GRADIENT_BOUND_SLACK = 100  # the factor by which the suboptimality bound ‖gradient‖² / 2λ may exceed a tolerance


class QuadraticModel(NamedTuple):
    """The second-order expansion of the objective around `parameters`."""

    parameters: HeadParameters
    gradient: Tensor
    l2_strength: float
    softmax_curvature: float  # an estimate of the mean of Σₖ ŷₖ(1 − ŷₖ) over the rows


class NewtonStep(NamedTuple):
    direction: Tensor
    duality_gap: float  # an approximate upper bound on how much the objective can still decrease


class NewtonCG:
    """The Newton steps with which `LBFGSSolver` verifies and completes its convergence.

    Attributes:
        preconditioner: the preconditioner of the non-dominant rows, or None on every rank but 0.
        max_lbfgs_iterations: if L-BFGS has not stopped after this many iterations, it switches to Newton's method.
        is_expensive: whether the problem is so large that L-BFGS should first run until it stalls.
    """

    def __init__(
        self,
        preconditioner: Preconditioner | None,
        distributed: DistributedContext,
        *,
        max_lbfgs_iterations: int,
        is_expensive: bool,
    ) -> None:
        self.preconditioner = preconditioner
        self.max_lbfgs_iterations = max_lbfgs_iterations
        self.is_expensive = is_expensive
        self.distributed = distributed

    def compute_step(
        self, quadratic: QuadraticModel, shard: DeviceDataset, row_count: int, max_gap: float
    ) -> NewtonStep:
        """Return the step to the minimum of `quadratic`, and the duality gap.

        Args:
            shard: this rank's rows.
            row_count: the number of rows on all ranks.
            max_gap: the duality gap that counts as converged, which limits the accuracy that CG needs.
        """
        inverse_hessian = None
        if self.preconditioner is not None:
            inverse_hessian = self.preconditioner.make_inverse_hessian(
                quadratic.softmax_curvature, quadratic.l2_strength
            )
        class_count = len(quadratic.parameters.bias)
        direction = torch.zeros_like(quadratic.gradient)
        residual = -quadratic.gradient
        cg_direction = self._apply_preconditioner(inverse_hessian, residual, class_count)
        rho = self._compute_dot(residual, cg_direction)  # ρ = rᵀHr, for the residual r and the preconditioner H
        predicted_decrease = 0.0
        for _ in range(MAX_CG_ITERATIONS):
            tolerance = CG_TOLERANCE * max(predicted_decrease, max_gap)
            if self._has_cg_converged(residual, rho, quadratic.l2_strength, tolerance):
                break
            hessian_product = self._backpropagate_rows(quadratic, cg_direction, shard, row_count, _compute_prob_change)
            cg_weight = unpack_theta(cg_direction, class_count).weight
            unpack_theta(hessian_product, class_count).weight.add_(cg_weight, alpha=quadratic.l2_strength)
            curvature = self._compute_dot(cg_direction, hessian_product)
            if not curvature > 0:
                break
            step_size = rho / curvature
            direction.add_(cg_direction, alpha=step_size)
            residual.sub_(hessian_product, alpha=step_size)
            predicted_decrease += step_size * rho / 2
            preconditioned = self._apply_preconditioner(inverse_hessian, residual, class_count)
            rho, previous_rho = self._compute_dot(residual, preconditioned), rho
            cg_direction = preconditioned.add_(cg_direction, alpha=rho / previous_rho)

        self.distributed.broadcast(direction)
        infeasible_gradient = self._backpropagate_rows(quadratic, direction, shard, row_count, _compute_infeasibility)
        gap_vector = infeasible_gradient.add_(residual)  # g in the module docstring
        preconditioned = self._apply_preconditioner(inverse_hessian, gap_vector, class_count)
        return NewtonStep(direction, duality_gap=predicted_decrease + self._compute_dot(gap_vector, preconditioned) / 2)

    def _has_cg_converged(self, residual: Tensor, rho: float, l2_strength: float, tolerance: float) -> bool:
        """Return whether the decrease that remains in the quadratic model is within `tolerance`.

        The preconditioner's estimate of that decrease, `rho` / 2, may be too low, and the upper bound
        ‖`residual`‖² / 2λ is far too high, so the test combines both.
        """
        if rho / 2 > tolerance:
            return False
        if rho / 2 <= CG_STRICT_TOLERANCE * tolerance:
            return True
        return self._compute_dot(residual, residual) / (2 * l2_strength) <= GRADIENT_BOUND_SLACK * tolerance

    def _apply_preconditioner(self, inverse_hessian: InverseHessian | None, vector: Tensor, class_count: int) -> Tensor:
        """Return rank 0's product of `inverse_hessian` and `vector`."""
        if inverse_hessian is None:
            result = torch.empty_like(vector)
        else:
            result = inverse_hessian.multiply_vector(unpack_theta(vector, class_count))
        self.distributed.broadcast(result)
        return result

    def _compute_dot(self, a: Tensor, b: Tensor) -> float:
        """Return rank 0's value of `a @ b`."""
        result = a @ b
        self.distributed.broadcast(result)
        return float(result)

    def _backpropagate_rows(
        self,
        quadratic: QuadraticModel,
        direction: Tensor,
        shard: DeviceDataset,
        row_count: int,
        compute_grad_logits: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """Return the weighted mean of grad_logits·xᵀ over the rows of all ranks, with the layout of theta.

        `compute_grad_logits` takes ŷ and the first-order change in log ŷ along `direction`.
        """
        class_count = len(quadratic.parameters.bias)
        total = torch.zeros_like(direction)
        total_views = unpack_theta(total, class_count)
        for batch in shard.iter_batches() if len(shard) else ():
            for chunk in iter_batch_chunks(batch, class_count):
                row_weights = compute_training_weights(chunk, direction.dtype)[..., None] / row_count
                shape = (len(row_weights), shard.model_count, -1)
                probs = compute_logits(chunk.x, quadratic.parameters).view(shape).softmax(2)
                log_prob_change = compute_logits(chunk.x, unpack_theta(direction, class_count)).view(shape)
                # So far this is the change in the logits; subtracting its mean under ŷ gives the change in log ŷ.
                # Subtract the top class's change first, or rounding would lose the terms of small probabilities.
                log_prob_change -= log_prob_change.gather(2, probs.argmax(2, keepdim=True))
                log_prob_change -= (probs * log_prob_change).sum(2, keepdim=True)
                dw, db = compute_parameter_gradients(
                    chunk.x, compute_grad_logits(probs, log_prob_change).mul_(row_weights).flatten(1)
                )
                total_views.weight.add_(dw)
                total_views.bias.add_(db)
        self.distributed.all_reduce(total)
        return total


def _compute_prob_change(probs: Tensor, log_prob_change: Tensor) -> Tensor:
    """Return the first-order change in `probs`. Backpropagating the change gives the loss's Hessian-vector product."""
    return probs * log_prob_change


def _compute_infeasibility(probs: Tensor, log_prob_change: Tensor) -> Tensor:
    """Return the negative part of the predicted probabilities, shifted by a multiple of `probs` to sum to 0."""
    negative_part = probs * (1 + log_prob_change).clamp(max=0)
    return negative_part - probs * negative_part.sum(2, keepdim=True)
