"""Softmax regression as a scikit-learn classifier."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
except ImportError as error:
    raise ImportError("SoftmaxRegression needs scikit-learn; install torch-softmax with its sklearn extra") from error
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from .data.arrays.convert import from_arrays
from .runtime.global_settings import use_default_settings
from .training.api import attach_groups, to_optional_list
from .training.callbacks import Callback
from .training.job import get_failure_message
from .training.model import Result
from .training.settings import TrainingSettings, resolve_device
from .training.solve import solve_task
from .training.task import TrainingTask

FLOAT_DTYPES = [np.float64, np.float32]


class SoftmaxRegression(ClassifierMixin, BaseEstimator):
    """The equivalent of `LogisticRegression` with an L2 penalty, trained by the solver of `ts.fit`. X may be sparse.

    Args:
        C: the inverse strength of the penalty. Given a list, or None for a default grid, validation selects a value.
        class_weight: "balanced", or a mapping from label to weight.
        tol: the expected decrease, as a fraction of the objective, at which to stop.
        standardize: True, False or "auto". By default the features are scaled only if C is None.
        folds: the number of cross-validation folds for selecting C. By default 5, or a single validation split if X has
            at least 5000 rows.
        random_state: the seed or `RandomState` for the validation split.

    Attributes:
        coef_, intercept_: shapes (K, D) and (K,), or (1, D) and (1,) for two classes. They apply to unscaled features.
        classes_, n_iter_: as in `LogisticRegression`.
        C_: the value of C that was used.
        val_log_loss_: a dict from each value of C that was tried to its validation log loss.

    >>> SoftmaxRegression().fit([[0.0], [1.0], [4.0], [5.0]], ["low", "low", "high", "high"]).predict([[4.5]]).tolist()
    ['high']
    """

    def __init__(
        self,
        C: float | Sequence[float] | None = 1.0,
        *,
        class_weight: str | Mapping[Any, float] | None = None,
        tol: float | None = None,
        max_iter: int | None = None,
        standardize: bool | str | None = None,
        folds: int | None = None,
        random_state: Any = 0,
        device: str | torch.device = "auto",
    ) -> None:
        self.C = C
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.standardize = standardize
        self.folds = folds
        self.random_state = random_state
        self.device = device

    @use_default_settings
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> "SoftmaxRegression":
        """Fit the model. When C is selected, none of the `groups` is split between training and validation."""
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=FLOAT_DTYPES)
        check_classification_targets(y)
        classes, class_indices = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes.tolist()[0]!r}; a classifier needs at least two")
        data = from_arrays("X", X, class_indices)
        if groups is not None:
            data = attach_groups(data, groups)
        if sample_weight is not None:
            sample_weight = _validate_sample_weight(sample_weight, len(y))

        device = resolve_device(self.device)
        task = TrainingTask(
            data, self._make_settings(classes), sample_weight=sample_weight, device=device, keep_float64=True
        )
        result = solve_task(task, Callback(), evaluate=False)  # the base `Callback` does nothing
        if result.metrics["status"] == "diverged":
            raise FloatingPointError(get_failure_message(result))
        if message := get_failure_message(result):  # L-BFGS did not converge
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        self.classes_ = classes
        self._set_fitted_attributes(result, X.dtype)
        return self

    def _make_settings(self, classes: np.ndarray) -> TrainingSettings:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        return TrainingSettings(
            solver="lbfgs",
            C=to_optional_list(self.C),
            tol=self.tol,
            max_iter=self.max_iter,
            class_weight=_index_class_weight(self.class_weight, classes.tolist()),
            standardize=self.standardize,
            folds=self.folds,
            seed=seed,
        )

    def _set_fitted_attributes(self, result: Result, dtype: np.dtype) -> None:
        weight = result.head.weight.detach().cpu().numpy().astype(dtype, copy=False)
        bias = result.head.bias.detach().cpu().numpy().astype(dtype, copy=False)
        is_binary = len(bias) == 2
        self.coef_ = weight[1:] - weight[:1] if is_binary else weight
        self.intercept_ = bias[1:] - bias[:1] if is_binary else bias - bias.mean()
        self.n_iter_ = np.array([result.metrics["steps"]], np.int32)
        self.C_ = result.metrics["C"]
        self.val_log_loss_ = {trial["C"]: trial["val_log_loss"] for trial in result.metrics.get("sweep", [])}

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the (N, K) logits, or for two classes the (N,) logits of the second class minus those of the first."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", dtype=FLOAT_DTYPES, reset=False)
        scores = X @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        class_indices = self._compute_logits(X).numpy().argmax(1)
        return self.classes_[class_indices]

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._compute_logits(X).softmax(1).numpy()

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return self._compute_logits(X).log_softmax(1).numpy()

    def _compute_logits(self, X: Any) -> torch.Tensor:
        scores = self.decision_function(X)
        return torch.from_numpy(np.column_stack([np.zeros_like(scores), scores]) if scores.ndim == 1 else scores)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _validate_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    if isinstance(sample_weight, int | float | np.number):
        return np.full(row_count, sample_weight, np.float64)
    return check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")


def _index_class_weight(class_weight: Any, classes: list[Any]) -> Any:
    """Return `class_weight` keyed by class index instead of by label, if it is a mapping.

    A cross-validation fold may lack a class. So a label that is not in `classes` is an error only if some class has no
    weight, which suggests a typo.
    """
    if not isinstance(class_weight, Mapping):
        return class_weight
    weights_by_index = {
        class_index: class_weight[label] for class_index, label in enumerate(classes) if label in class_weight
    }
    if len(weights_by_index) < min(len(class_weight), len(classes)):
        unknown_labels = [label for label in class_weight if label not in classes]
        raise ValueError(f"class_weight has a weight for {unknown_labels[0]!r}, which is not a class")
    return weights_by_index
