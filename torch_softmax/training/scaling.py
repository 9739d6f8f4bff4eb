"""The mean and variance of each feature, and the multipliers that put the features on a common scale.

A column's multiplier is 1 / spread, or 0 if the column is constant. The spread is the column's standard deviation, or
the variant of it that `compute_auto_scale` defines.
"""

from typing import Any, NamedTuple

import numpy as np

from ..data.arrays.blocks import is_sparse, iter_blocks
from .outliers import sample_columns

BLOCK_BYTES = 2**20
ROUNDING_NOISE_EPS = 8  # a column is constant if its standard deviation is at most this many times eps · |mean|
MIN_HOMOGENEOUS_FEATURES = 100  # this many similar features suggest an embedding, a spectrum or word counts
# Features are similar if the upper quartile of their spreads is less than this multiple of the lower quartile.
MAX_HOMOGENEOUS_SPREAD_RATIO = 10
SHRINKAGE_PRIOR_ROWS = 50  # a spread from this many rows is shrunk halfway to the median spread, on a log scale


class ColumnMoments(NamedTuple):
    """The mean and variance of each column, in float64. A constant column's variance is exactly 0."""

    mean: np.ndarray
    variance: np.ndarray

    def apply_transform(self, center: np.ndarray | None, scale: np.ndarray | float) -> "ColumnMoments":
        """Return the moments of `(x - center) * scale`."""
        mean = self.mean if center is None else self.mean - center
        return ColumnMoments(mean * scale, self.variance * scale**2)


def compute_moments(x: Any, row_indices: np.ndarray, weights: np.ndarray | None) -> ColumnMoments:
    """Return the weighted moments of `x[row_indices]`. `weights` has the row weight of each row of `x`."""
    row_count = len(row_indices)
    if weights is None:
        normalized_weights = np.full(row_count, 1 / row_count)
    else:
        normalized_weights = weights[row_indices] / weights[row_indices].sum()
    if is_sparse(x):
        return _compute_sparse_moments(x[row_indices], normalized_weights)
    dtype = np.result_type(x.dtype, np.float32)
    shift = x[row_indices[normalized_weights.argmax()]].astype(dtype)  # avoids cancellation in the variance
    shifted_mean = np.zeros(x.shape[1])
    shifted_mean_square = np.zeros(x.shape[1])
    for start, block in iter_blocks(x, row_indices, BLOCK_BYTES):
        shifted = block - shift
        if weights is not None:
            block_weights = normalized_weights[start : start + len(block)]
            shifted_mean += block_weights @ shifted
            shifted_mean_square += block_weights @ np.square(shifted, dtype=np.float64)
            continue
        shifted_mean += shifted.sum(0) / np.float64(row_count)
        sum_of_squares = np.einsum("nd,nd->d", shifted, shifted)
        if not np.isfinite(sum_of_squares).all() or shifted[:, sum_of_squares < 1e-30].any():  # overflow or underflow
            sum_of_squares = np.square(shifted, dtype=np.float64).sum(0)
        shifted_mean_square += sum_of_squares / np.float64(row_count)
    mean = (shift + shifted_mean).astype(dtype).astype(np.float64)  # exactly what `DeviceDataset` will subtract
    return ColumnMoments(mean, np.maximum(shifted_mean_square - shifted_mean**2, 0))


def _compute_sparse_moments(x: Any, normalized_weights: np.ndarray) -> ColumnMoments:
    feature_count = x.shape[1]
    value_weights = np.repeat(normalized_weights, np.diff(x.indptr))
    mean = np.bincount(x.indices, value_weights * x.data, feature_count)
    stored_variance = np.bincount(x.indices, value_weights * np.square(x.data - mean[x.indices]), feature_count)
    is_fully_stored = np.bincount(x.indices, minlength=feature_count) == x.shape[0]
    stored_weight = np.bincount(x.indices, value_weights, feature_count)
    implicit_zero_weight = np.where(is_fully_stored, 0, 1 - stored_weight).clip(min=0)
    return ColumnMoments(mean, stored_variance + implicit_zero_weight * mean**2)


def compute_standard_scale(x: Any, row_indices: np.ndarray, moments: ColumnMoments) -> np.ndarray:
    """Return the multiplier that gives each column unit variance, or 0 for a constant column."""
    return _invert_spreads(np.sqrt(moments.variance), _compute_varying_mask(x, row_indices, moments))


def compute_auto_scale(x: Any, row_indices: np.ndarray, moments: ColumnMoments) -> np.ndarray:
    """Return multipliers like `compute_standard_scale`, but robust to variances that are estimated from few rows.

    A column's spread is √(sum of squared differences from the mean / m), where m counts only the rows that differ from
    the column's median (from 0 if `x` is sparse), so a rare feature is not amplified. If many columns have similar
    spreads, they probably share a unit, and a column with a smaller spread is less important. The spreads are then
    shrunk towards the median spread, more strongly for a smaller m. A spread so large that its column must have a
    different unit is not shrunk.
    """
    is_varying = _compute_varying_mask(x, row_indices, moments)
    non_median_counts = _count_non_median_rows(x, row_indices)
    spreads = np.sqrt(moments.variance * len(row_indices) / non_median_counts)
    if np.count_nonzero(is_varying) >= MIN_HOMOGENEOUS_FEATURES:
        lower_quartile, median_spread, upper_quartile = np.quantile(spreads[is_varying], [0.25, 0.5, 0.75])
        if upper_quartile < MAX_HOMOGENEOUS_SPREAD_RATIO * lower_quartile:
            has_different_unit = spreads > MAX_HOMOGENEOUS_SPREAD_RATIO * upper_quartile
            spread_exponents = np.where(
                has_different_unit, 1, non_median_counts / (non_median_counts + SHRINKAGE_PRIOR_ROWS)
            )
            spreads = spreads**spread_exponents * median_spread ** (1 - spread_exponents)
    return _invert_spreads(spreads, is_varying)


def _invert_spreads(spreads: np.ndarray, is_varying: np.ndarray) -> np.ndarray:
    return np.divide(1, spreads, out=np.zeros(len(spreads)), where=is_varying)


def _compute_varying_mask(x: Any, row_indices: np.ndarray, moments: ColumnMoments) -> np.ndarray:
    """Return whether each column varies by more than rounding error.

    For a float64 column whose sampled values are all exact in float32, the rounding error is that of float32.
    """
    if x.dtype.kind != "f":
        return moments.variance > (ROUNDING_NOISE_EPS * np.finfo(np.float64).eps * moments.mean) ** 2
    std = np.sqrt(moments.variance)
    is_varying = std > ROUNDING_NOISE_EPS * np.finfo(np.result_type(x.dtype, np.float32)).eps * np.abs(moments.mean)
    is_within_float32_noise = std <= ROUNDING_NOISE_EPS * np.finfo(np.float32).eps * np.abs(moments.mean)
    borderline_columns = np.flatnonzero(is_varying & is_within_float32_noise)
    if len(borderline_columns):
        sample = (
            sample_columns(x[:, borderline_columns], row_indices)
            if is_sparse(x)
            else sample_columns(x, row_indices)[borderline_columns]
        )
        is_varying[borderline_columns] = (sample != sample.astype(np.float32)).any(1)
    return is_varying


def _count_non_median_rows(x: Any, row_indices: np.ndarray) -> np.ndarray:
    """Return how many rows differ from each column's median, or from 0 if `x` is sparse. The minimum is 1."""
    if is_sparse(x):
        matrix = x[row_indices]
        row_counts = np.bincount(matrix.indices[matrix.data != 0], minlength=x.shape[1])
    else:
        sample = np.sort(sample_columns(x, row_indices))
        median = sample[:, sample.shape[1] // 2].astype(x.dtype)
        row_counts = np.zeros(x.shape[1], np.intp)
        for _, block in iter_blocks(x, row_indices, BLOCK_BYTES):
            row_counts += np.count_nonzero(block != median, axis=0)
    return np.maximum(row_counts, 1)
