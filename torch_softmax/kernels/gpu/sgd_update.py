"""An SGD update with momentum and weight decay, in one kernel. training/solvers/sgd.py has the same rule in torch."""

import triton
import triton.language as tl
from torch import Tensor

from .launcher import KernelConfig, KernelLauncher, use_device_of

BLOCK_PARAMETERS = 512  # the number of parameters that each program updates


@triton.jit(
    do_not_specialize=["weight_count", "parameter_count"],
    do_not_specialize_on_alignment=["dw_ptr", "db_ptr", "loss_ptr", "learning_rate"],
)
def sgd_update_kernel(
    theta_ptr: tl.tensor,
    velocity_ptr: tl.tensor,
    loss_sum_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    db_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    row_count: float,
    learning_rate: tl.tensor,
    momentum: float,
    weight_decay: float,
    weight_count: int,
    parameter_count: int,
    IS_LEARNING_RATE_POINTER: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Update `BLOCK_SIZE` consecutive parameters in each program.

    Each parameter is loaded and stored once, by one thread, so no barrier is needed. The thread that owns parameter 0
    also accumulates the loss.
    """
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offsets < parameter_count
    is_weight = offsets < weight_count
    is_bias = mask & (offsets >= weight_count)
    if IS_LEARNING_RATE_POINTER:
        learning_rate = tl.load(learning_rate)

    theta = tl.load(theta_ptr + offsets, mask=mask)
    dw = tl.load(dw_ptr + offsets, mask=is_weight) + weight_decay * theta
    db = tl.load(db_ptr + (offsets - weight_count), mask=is_bias)
    gradient = tl.where(is_weight, dw, db)
    velocity = gradient + momentum * tl.load(velocity_ptr + offsets, mask=mask)
    tl.store(velocity_ptr + offsets, velocity, mask=mask)
    tl.store(theta_ptr + offsets, theta - learning_rate * velocity, mask=mask)  # θ ← θ − α·velocity

    is_first = offsets == 0
    loss_sum = tl.load(loss_sum_ptr + offsets, mask=is_first)
    tl.store(loss_sum_ptr + offsets, loss_sum + tl.load(loss_ptr).to(loss_sum.dtype) * row_count, mask=is_first)


def apply_sgd_update(
    theta: Tensor,
    velocity: Tensor,
    loss_sum: Tensor,
    *,
    dw: Tensor,
    db: Tensor,
    loss: Tensor,
    row_count: int,
    learning_rate: float | Tensor,
    momentum: float,
    weight_decay: float,
) -> None:
    """Update `theta`, `velocity` and `loss_sum` in place, from the gradients and mean `loss` of `row_count` rows.

    `theta` and `velocity` are flat: W followed by b.
    """
    constants = {"IS_LEARNING_RATE_POINTER": isinstance(learning_rate, Tensor), "BLOCK_SIZE": BLOCK_PARAMETERS}
    with use_device_of(theta):
        KernelLauncher()(
            "sgd_update",
            KernelConfig(sgd_update_kernel, constants, options={}),
            triton.cdiv(theta.numel(), BLOCK_PARAMETERS),
            theta_ptr=theta,
            velocity_ptr=velocity,
            loss_sum_ptr=loss_sum,
            dw_ptr=dw.contiguous(),
            db_ptr=db.contiguous(),
            loss_ptr=loss,
            row_count=float(row_count),
            learning_rate=learning_rate,
            momentum=float(momentum),
            weight_decay=float(weight_decay),
            weight_count=dw.numel(),
            parameter_count=theta.numel(),
        )
