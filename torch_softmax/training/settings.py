"""The user's training settings, and their validation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

SGD_SETTING_NAMES = ("lr", "epochs", "batch_size", "momentum", "weight_decay", "schedule")
LBFGS_SETTING_NAMES = ("C", "tol", "max_iter")
MAX_SWEEP_VALUES = 1000
MAX_FOLDS = 100


@dataclass(frozen=True)
class TrainingSettings:
    """The options that `docs/training.md` describes. None selects the default. The fields are keys of `run.json`."""

    solver: str | None = None  # "lbfgs" or "sgd"
    C: list[float] | None = None  # the candidate values of the inverse L2 penalty strength
    tol: float | None = None  # L-BFGS's tolerance, relative to the objective
    max_iter: int | None = None  # the maximum number of L-BFGS iterations for each value of C, and for the final fit
    lr: list[float] | None = None  # the candidate learning rates
    epochs: int | None = None
    batch_size: int | None = None  # 0 means the full batch
    momentum: float | None = None
    weight_decay: float | None = None
    schedule: str | None = None  # the learning rate schedule: "cosine" or "constant"
    class_weight: Any = None  # "balanced", or a mapping from label to weight
    standardize: bool | str | None = None  # True, False or "auto"
    val_fraction: float | None = None  # the fraction of the rows in a single holdout set
    folds: int | None = None  # the number of cross-validation folds
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):  # neither JSON nor TensorBoard accepts NumPy scalars
                object.__setattr__(self, name, value.item())
        self._check_field("standardize", object, lambda value: value in (True, False, "auto"), "True, False or 'auto'")
        self._check_field("folds", Integral, lambda value: 2 <= value <= MAX_FOLDS, f"an integer from 2 to {MAX_FOLDS}")
        if self.folds and self.val_fraction is not None:
            raise ValueError(
                f"pass either folds or val_fraction, not both (got folds={self.folds}, "
                f"val_fraction={self.val_fraction})"
            )
        self._check_field("solver", str, lambda value: value in ("sgd", "lbfgs"), "'sgd' or 'lbfgs'")
        self._check_field("schedule", str, lambda value: value in ("cosine", "constant"), "'cosine' or 'constant'")
        self._check_field("C", Real, lambda value: 1e-20 <= value <= 1e20, "positive, from 1e-20 to 1e20")
        for name in "lr", "tol":
            self._check_field(name, Real, lambda value: 0 < value < math.inf, "positive and finite")
        for name in "epochs", "max_iter":
            self._check_field(name, Integral, lambda value: value >= 1, "an integer, at least 1")
        for name in "batch_size", "seed":
            self._check_field(name, Integral, lambda value: 0 <= value < 2**62, "an integer, at least 0 and below 2^62")
        for name in "momentum", "val_fraction":
            self._check_field(name, Real, lambda value: 0 <= value < 1, "at least 0 and below 1")
        self._check_field("weight_decay", Real, lambda value: 0 <= value < math.inf, "finite and at least 0")
        for name, values in ("C", self.C), ("lr", self.lr):
            if values is not None and not 1 <= len(values) <= MAX_SWEEP_VALUES:
                raise ValueError(f"{name} must have 1 to {MAX_SWEEP_VALUES} values, not {len(values)}")
        solver = self.resolve_solver(default="lbfgs")
        inapplicable_names = self._get_specified_names(LBFGS_SETTING_NAMES if solver == "sgd" else SGD_SETTING_NAMES)
        if inapplicable_names:
            raise ValueError(f"{inapplicable_names[0]} does not apply to the {solver} solver")

    def resolve_solver(self, default: str) -> str:
        """Return `solver` if it is set, or else the solver that the other settings imply, or else `default`."""
        if self.solver:
            return self.solver
        if self._get_specified_names(LBFGS_SETTING_NAMES):
            return "lbfgs"
        if self._get_specified_names(SGD_SETTING_NAMES):
            return "sgd"
        return default

    def _get_specified_names(self, names: tuple[str, ...]) -> list[str]:
        """Return the field names in `names` whose value is not None."""
        return [name for name in names if getattr(self, name) is not None]

    def _check_field(self, name: str, expected_type: type, is_valid: Callable[[Any], bool], requirement: str) -> None:
        """Raise `ValueError` if the field `name`, or an element of it, is invalid. The message states `requirement`."""
        field_value = getattr(self, name)
        if field_value is None:
            return
        values = field_value if isinstance(field_value, list) else [field_value]
        for value in values:
            if not (isinstance(value, expected_type) and is_valid(value)):
                raise ValueError(f"{name} must be {requirement}, not {value!r}")


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device `name`. "auto" selects CUDA if it is available, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("device is 'cuda', but torch finds no CUDA GPU")
    return device
