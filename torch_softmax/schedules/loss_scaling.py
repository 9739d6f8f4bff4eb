"""An internal loss scale for float16 gradients that are computed in forward, before `GradScaler`'s scale is known."""

import torch
from torch import Tensor

from ..runtime.records import SCALE_COLUMNS, STUDENT, Gradients, LossInputs, LossSpec


def compute_fp16_loss_scale(inputs: LossInputs, spec: LossSpec) -> Tensor:
    """Return a power of two that scales a bound on |ŷ − t| to about 2¹⁰, so that small gradients do not underflow."""
    options = spec.options
    # The z-loss adds 2·z_loss·logsumexp·ŷ to the gradient, and the bound assumes |logsumexp| ≤ 100.
    bound = inputs.x.new_full((), abs(options.logit_scale) * (1 + 200 * options.z_loss), dtype=torch.float32)
    if inputs.scales is not None:
        bound = bound * inputs.scales[STUDENT, SCALE_COLUMNS.logit_scale].abs()
    if spec.divergence is not None and spec.divergence.beta == 1:
        # In the reverse KL, ŷ is multiplied by a difference of logits. With the 2⁶ between 2¹⁰ and float16's maximum,
        # this factor allows a difference of about 4000.
        bound = bound * 64
    if inputs.class_weight is not None:
        bound = bound * inputs.class_weight.abs().max()
    if inputs.target.ndim == 2 and inputs.target.numel():
        bound = bound * inputs.target.sum(1, dtype=torch.float32).abs().max().clamp(min=1)
    return torch.exp2(10 - bound.log2().ceil().clamp(-30, 30))


def scale_gradients_in_place(gradients: Gradients, factor: Tensor) -> None:
    """Multiply each gradient by `factor`, which is the row weight (1 / N for a mean) divided by the loss scale."""
    factor = factor.nan_to_num(posinf=0.0)  # for a mean, `factor` is infinite if all rows are ignored
    for gradient in gradients:
        if gradient is not None:
            gradient.mul_(factor)
