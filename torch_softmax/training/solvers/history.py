"""The curvature pairs of L-BFGS, and the search direction that they define.

An accepted step gives a pair: s, the change in theta, and y, the change in the gradient. The matrices S and Y have one
row for each stored pair. Scaling a pair does not change the BFGS update, so each pair is stored with s·y = 1. Let R be
the upper triangle of SYᵀ, oldest pair first. Each loop of the two-loop recursion is then a matmul with R⁻¹ (Byrd,
Nocedal and Schnabel, 1994), so the direction needs no device synchronisation.
"""

import math

import torch
from torch import Tensor

from ...runtime import memory
from ..parameters import unpack_theta
from .preconditioner import InverseHessian

MAX_PAIRS = 10


class CurvatureHistory:
    """A ring buffer of the latest `MAX_PAIRS` pairs. The rows and columns of R⁻¹ are indexed by buffer slot."""

    def __init__(self, theta: Tensor, class_count: int) -> None:
        """`theta` gives only the size, dtype and device of the buffers."""
        self.class_count = class_count
        self.theta_deltas = memory.allocate_buffer((MAX_PAIRS, len(theta)), theta.dtype, like=theta)  # S
        self.gradient_deltas = memory.allocate_buffer((MAX_PAIRS, len(theta)), theta.dtype, like=theta)  # Y
        self.r_inverse = theta.new_zeros((MAX_PAIRS, MAX_PAIRS))
        self.identity = torch.eye(MAX_PAIRS, dtype=theta.dtype, device=theta.device)
        self.append_count = 0  # the number of pairs appended since the last `clear`

    def __len__(self) -> int:
        return min(self.append_count, MAX_PAIRS)

    def clear(self) -> None:
        self.append_count = 0
        self.r_inverse.zero_()

    def append(self, *, theta_delta: Tensor, gradient_delta: Tensor, curvature: float) -> None:
        """Add a pair, and evict the oldest if the buffer is full.

        `curvature` is `theta_delta @ gradient_delta`, and must be positive.
        """
        slot = self.append_count % MAX_PAIRS
        self.append_count += 1
        scale = 1 / math.sqrt(curvature)
        torch.mul(theta_delta, scale, out=self.theta_deltas[slot])
        torch.mul(gradient_delta, scale, out=self.gradient_deltas[slot])

        # R is triangular, so evicting the oldest pair only zeroes its row of R⁻¹, and the new pair only adds a column.
        pair_count = len(self)
        r_inverse = self.r_inverse[:pair_count, :pair_count]
        r_inverse[slot].zero_()
        dot_products = self.theta_deltas[:pair_count] @ self.gradient_deltas[slot]
        r_inverse[:, slot] = torch.addmv(self.identity[slot, :pair_count], r_inverse, dot_products, alpha=-1)

    def compute_direction(self, gradient: Tensor, initial_inverse: InverseHessian) -> Tensor:
        """Return −H·`gradient`, where H is `initial_inverse` after the BFGS update of every stored pair."""
        pair_count = len(self)
        if not pair_count:
            return initial_inverse.multiply_vector(unpack_theta(gradient, self.class_count)).neg_()
        theta_deltas = self.theta_deltas[:pair_count]
        gradient_deltas = self.gradient_deltas[:pair_count]
        r_inverse = self.r_inverse[:pair_count, :pair_count]
        newest_gradient_delta = self.gradient_deltas[(self.append_count - 1) % MAX_PAIRS]

        alphas = r_inverse @ (theta_deltas @ gradient)  # the first loop
        residual = torch.addmv(gradient, gradient_deltas.T, alphas, alpha=-1)
        direction = initial_inverse.multiply_vector(unpack_theta(residual, self.class_count))
        # Rescale the initial inverse Hessian so that yᵀHy = s·y = 1 for the newest pair.
        direction /= initial_inverse.compute_quadratic_form(unpack_theta(newest_gradient_delta, self.class_count))
        corrections = r_inverse.T @ torch.addmv(alphas, gradient_deltas, direction, alpha=-1)  # the second loop
        return direction.addmv_(theta_deltas.T, corrections, beta=-1, alpha=-1)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the pairs, oldest first, with `r_inverse` and `append_count`.

        Rebuilding `r_inverse` from the pairs would round differently, and resuming must be bit-exact.
        """
        state = {"appended": torch.tensor(self.append_count), "inverse": self.r_inverse}
        for index, slot in enumerate(self._get_slots_oldest_first()):
            state[f"s{index}"] = self.theta_deltas[slot]
            state[f"y{index}"] = self.gradient_deltas[slot]
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.append_count = int(state["appended"])
        self.r_inverse.copy_(state["inverse"])
        for index, slot in enumerate(self._get_slots_oldest_first()):
            self.theta_deltas[slot] = state[f"s{index}"]
            self.gradient_deltas[slot] = state[f"y{index}"]

    def _get_slots_oldest_first(self) -> list[int]:
        return [index % MAX_PAIRS for index in range(self.append_count - len(self), self.append_count)]
