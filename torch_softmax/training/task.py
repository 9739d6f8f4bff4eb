"""The parts of a training job that follow from its data and settings: the classes, the row weights and the split."""

from functools import cached_property

import numpy as np
import torch

from ..data.arrays.blocks import is_sparse
from ..data.checks import check_values, prepare_model_input
from ..data.classes import NO_LABEL, find_classes, get_class_indices
from ..data.dataset import DataError, Dataset
from ..data.tables.cells import factorize_values, to_text_column
from . import splits
from .distributed import SINGLE_PROCESS, DistributedContext
from .outliers import NO_OUTLIERS, OutlierRows, find_outliers
from .row_weights import compute_row_weights
from .settings import TrainingSettings

MAX_WEIGHT_COUNT = 2**31  # classes × features
MIN_HOLDOUT_SPLIT_ROWS = 5000  # with fewer rows or groups, one holdout set is too noisy for model selection
DEFAULT_FOLD_COUNT = 5
MIN_VALIDATION_ROWS = 5  # with fewer validation rows, the selection of a hyperparameter would be random
DOMINANT_WEIGHT_RATIO = 1e3  # a row whose weight exceeds this multiple of the median weight is in `dominant_rows`


class TrainingTask:
    """Validated data and resolved settings for one fit.

    The constructor runs every check, so that no file is written for a job that cannot run.

    Attributes:
        candidate_values: the sorted values of C or of the learning rate, or None for the solver's default.
        has_sweep: whether there are several values of C or of the learning rate to compare on validation rows.
            The default grid of C counts as several values, even if there are no validation rows.
        labels: the class index of each row of `data`, or `NO_LABEL`.
        weights: the sample weights, the class weights, and their product, `weights.combined`.
        row_indices: the rows that have a label and a positive weight. All other rows are ignored.
        x: `data.x`, without its empty columns if it is sparse.
        nonempty_columns: the column of `data.x` for each column of `x`, or None if `data.x` is dense.
        folds: the validation fold of each row of `data`, or `splits.NO_FOLD`.
        fold_count: 0 if no row is held out, 1 for a single holdout set, and more for cross-validation.
        is_scored: whether each row of `data` contributes to the validation metrics.
        refits: whether the final model is fitted again on all rows, with the selected C or learning rate.
        uses_newton: whether L-BFGS may finish with Newton's method.
    """

    uses_newton = True

    def __init__(
        self,
        data: Dataset,
        settings: TrainingSettings,
        *,
        sample_weight: np.ndarray | None = None,
        device: str | torch.device = "cpu",
        distributed: DistributedContext = SINGLE_PROCESS,
        keep_float64: bool = False,
    ) -> None:
        """With `keep_float64`, a model that was fitted in float64 is not rounded to float32."""
        self.data = data
        self.settings = settings
        self.device = torch.device(device)
        self.distributed = distributed
        self.keep_float64 = keep_float64
        self.solver = settings.resolve_solver(default="lbfgs")
        self.seed = settings.seed or 0
        values = settings.lr if self.solver == "sgd" else settings.C
        self.candidate_values = None if values is None else sorted({float(value) for value in values})
        self.has_sweep = len(self.candidate_values) > 1 if self.candidate_values else self.solver == "lbfgs"

        self.classes, self.labels = find_classes(data)
        self.class_count = len(self.classes)
        if self.class_count * data.feature_count > MAX_WEIGHT_COUNT:
            raise DataError(
                f"{data.source}: {self.class_count} classes x {data.feature_count} features exceed 2^31 weights"
            )
        check_values(data)
        self.weights = compute_row_weights(self.labels, self.classes, settings.class_weight, sample_weight)
        is_valid = self.labels != NO_LABEL if self.weights.combined is None else self.weights.combined > 0
        self.row_indices = np.flatnonzero(is_valid)

        self.standardize = settings.standardize
        if self.standardize is None:  # pixels share a scale, and an explicit C refers to the unscaled features
            should_scale = not data.recipe.pixels and (self.solver == "sgd" or self.candidate_values is None)
            self.standardize = "auto" if should_scale else False

        self.nonempty_columns = None
        self.x = data.x
        if is_sparse(data.x):
            self.nonempty_columns = np.flatnonzero(np.bincount(data.x.indices)) if data.x.nnz else np.zeros(1, int)
            if len(self.nonempty_columns) != data.feature_count:
                self.x = data.x[:, self.nonempty_columns]

        self.val = self._prepare_evaluation_data(data.val)
        self.test = self._prepare_evaluation_data(data.test)
        self._assign_folds()

    @property
    def train_indices(self) -> np.ndarray:
        """`row_indices` without the single holdout set, if there is one."""
        return self.row_indices[self.folds[self.row_indices] != 0] if self.fold_count == 1 else self.row_indices

    @property
    def holdout_indices(self) -> np.ndarray:
        """The rows of the single holdout set. Cross-validation has none."""
        return self.row_indices[(self.folds[self.row_indices] == 0) & (self.fold_count == 1)]

    @property
    def normalization_indices(self) -> np.ndarray:
        """The rows from which the features' centre and scale, and the mean row weight, are computed.

        They are the final model's training rows, so that a fit with the selected C or learning rate, and no sweep,
        reproduces that model.
        """
        return self.row_indices if self.refits else self.train_indices

    @property
    def centering_weights(self) -> np.ndarray | None:
        """The row weights for the features' mean, and for the moments that the preconditioner uses."""
        return self.weights.combined

    @property
    def scaling_weights(self) -> np.ndarray | None:
        """The row weights for the features' scale, which class weights must not affect."""
        return self.weights.sample_weight

    @cached_property
    def outliers(self) -> OutlierRows:
        needs_outliers = self.solver == "lbfgs" or self.standardize == "auto" or self.has_sweep
        if self.data.recipe.pixels or not needs_outliers:
            return NO_OUTLIERS
        return find_outliers(self.x, self.row_indices)

    @cached_property
    def dominant_rows(self) -> np.ndarray:
        """The indices of the rows whose values or weights are so large that they would dominate the preconditioner.

        With SGD, a large row weight does not make a row dominant.
        """
        if self.weights.combined is None or self.solver == "sgd":
            return self.outliers.variance_outliers
        row_weights = self.weights.combined[self.row_indices]
        high_weight_rows = self.row_indices[row_weights > DOMINANT_WEIGHT_RATIO * np.median(row_weights)]
        return np.union1d(self.outliers.variance_outliers, high_weight_rows)

    def _prepare_evaluation_data(self, data: Dataset | None) -> Dataset | None:
        """Return the validation or test `data` in the training data's layout, or raise if it is invalid."""
        if data is None:
            return None
        data = prepare_model_input(data, self.data.recipe, self.data.feature_count)
        get_class_indices(data, self.classes)  # raises for an unknown label now, rather than after training
        return data

    def _assign_folds(self) -> None:
        """Set `folds`, `fold_count`, `is_scored` and `refits`."""
        settings = self.settings
        if self.val is not None and (settings.val_fraction or settings.folds or self.data.groups is not None):
            raise ValueError("val_fraction, folds and groups do not apply when a validation set is passed in val")
        group_ids = None if self.data.groups is None else _encode_groups(self.data.groups)
        # Without `data.groups`, each row counts as one group.
        group_count = len(self.row_indices) if group_ids is None else len(np.unique(group_ids[self.row_indices]))
        uses_default_split = settings.val_fraction is None and self.val is None

        folds = np.full(len(self.labels), splits.NO_FOLD)
        if settings.folds or (uses_default_split and self.has_sweep and group_count < MIN_HOLDOUT_SPLIT_ROWS):
            folds = self._make_cross_validation_folds(group_ids, settings.folds or DEFAULT_FOLD_COUNT)
            is_validation_requested = settings.folds or self.candidate_values
            if np.count_nonzero(self._make_scored_mask(folds)) < MIN_VALIDATION_ROWS and not is_validation_requested:
                folds[:] = splits.NO_FOLD
        elif self.val is None and (val_fraction := self._get_val_fraction()):
            folds[self._make_holdout_mask(group_ids, val_fraction)] = 0

        # Drop the folds that have no scored row, and renumber the others from 0.
        self.is_scored = self._make_scored_mask(folds)
        folds[~np.isin(folds, folds[self.is_scored])] = splits.NO_FOLD
        has_fold = folds != splits.NO_FOLD
        used_folds, folds[has_fold] = np.unique(folds[has_fold], return_inverse=True)
        self.folds = folds
        self.fold_count = len(used_folds)
        if self.has_sweep and self.candidate_values and not self.fold_count and self.val is None:
            hint = "set val_fraction above 0" if settings.val_fraction == 0 else "no class has two rows or groups"
            raise DataError(f"{self.data.source}: a sweep needs validation rows, and there are none; {hint}")
        self.refits = self.fold_count > 1 or (self.fold_count == 1 and self.has_sweep and self.solver == "lbfgs")

    def _get_validation_candidates(self) -> np.ndarray:
        """Return the indices of the rows that may be used for validation."""
        if not self.has_sweep:
            return self.row_indices
        return np.setdiff1d(self.row_indices, self.outliers.excluded_outliers, assume_unique=True)

    def _make_scored_mask(self, folds: np.ndarray) -> np.ndarray:
        """Return whether each row contributes to the validation metrics.

        A sweep never scores the rows in `outliers.excluded_outliers`. With `data.groups`, such a row is still held out
        with its group, since training on it would leak that group's data.
        """
        is_scored = folds != splits.NO_FOLD
        if self.has_sweep:
            is_scored[self.outliers.excluded_outliers] = False
        return is_scored

    def _make_cross_validation_folds(self, group_ids: np.ndarray | None, fold_count: int) -> np.ndarray:
        if group_ids is None:
            return splits.assign_stratified_folds(self.labels, self._get_validation_candidates(), fold_count, self.seed)
        return self._make_group_folds(group_ids, [1 / fold_count] * fold_count)

    def _make_holdout_mask(self, group_ids: np.ndarray | None, val_fraction: float) -> np.ndarray:
        if group_ids is None:
            return splits.select_holdout_rows(self.labels, self._get_validation_candidates(), val_fraction, self.seed)
        return self._make_group_folds(group_ids, [val_fraction, 1 - val_fraction]) == 0

    def _make_group_folds(self, group_ids: np.ndarray, fractions: list[float]) -> np.ndarray:
        return splits.assign_group_folds(self.labels, group_ids, self.row_indices, fractions, self.seed)

    def _get_val_fraction(self) -> float:
        if self.settings.val_fraction is not None:
            return self.settings.val_fraction
        if self.solver == "lbfgs" and not self.has_sweep:
            return 0.0
        return get_default_val_fraction(len(self.row_indices), has_sweep=self.has_sweep)


def get_default_val_fraction(row_count: int, *, has_sweep: bool) -> float:
    if row_count < 5 * MIN_VALIDATION_ROWS and not has_sweep:
        return 0.0
    return max(min(0.2, 5000 / row_count), 0.05)


def _encode_groups(groups: np.ndarray) -> np.ndarray:
    """Return an integer id for each row's group."""
    text = to_text_column(groups)
    _, group_ids = factorize_values(np.array(text.values, object))
    return group_ids[text.codes]
