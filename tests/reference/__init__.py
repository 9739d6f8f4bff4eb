"""Shared test code: backend configurations, random inputs, float64 reference implementations and assertions."""

from .comparisons import (
    TOLERANCES,
    assert_backend_matches_reference,
    assert_close,
    assert_close_to_reference,
    compute_relative_errors,
)
from .cross_entropy import (
    LossAndGradients,
    compute_eager_loss,
    compute_float64_loss,
    compute_float64_reference,
    compute_logits,
    compute_loss_and_gradients,
)
from .inputs import LossArguments, make_inputs
from .schedules import BACKEND_CONFIGS, BackendConfig
from .writer import FakeSummaryWriter

__all__ = [
    "BACKEND_CONFIGS",
    "TOLERANCES",
    "BackendConfig",
    "FakeSummaryWriter",
    "LossAndGradients",
    "LossArguments",
    "assert_backend_matches_reference",
    "assert_close",
    "assert_close_to_reference",
    "compute_eager_loss",
    "compute_float64_loss",
    "compute_float64_reference",
    "compute_logits",
    "compute_loss_and_gradients",
    "compute_relative_errors",
    "make_inputs",
]
