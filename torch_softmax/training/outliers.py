"""Detection of outliers: the rows in which some value has an extreme deviation.

A value's deviation is its absolute distance from the column's median. The deviation statistics come from a sample of
rows and omit zero deviations, so that the non-zero values of a rare feature are not all outliers. `OutlierRows` defines
the two kinds of outlier: variance outliers and excluded outliers.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..data.arrays.blocks import is_sparse, iter_blocks, release_pages

MAX_SAMPLE_ROWS = 512
MIN_NONZERO_DEVIATIONS = 5  # with fewer non-zero deviations in the sample, a column's statistics are unreliable
# A value is extreme if its deviation exceeds either of the next two thresholds.
MEDIAN_DEVIATION_THRESHOLD = 300  # a multiple of the median deviation; above 255, so that 8-bit values cannot reach it
P90_DEVIATION_THRESHOLD = 20  # a multiple of the 90th percentile of the deviations
# A column has variance outliers only if its extreme values add more variance than this, in squared median deviations.
MAX_VARIANCE_INFLATION = 100
MAX_VARIANCE_OUTLIER_FRACTION = 0.5  # if a larger fraction of the rows qualifies, there are no variance outliers
MAX_EXCLUDED_OUTLIER_FRACTION = 0.1  # the maximum fraction of the rows in `OutlierRows.excluded_outliers`
MAX_INSPECTED_COLUMNS = 256  # the maximum number of rare or sparse columns whose values are read from all rows
BLOCK_BYTES = 2**20


class OutlierRows(NamedTuple):
    """The outliers of a dataset, as row indices.

    Attributes:
        variance_outliers: rows that dominate a column's variance, and would therefore mislead the preconditioner.
        excluded_outliers: a few extreme rows, probably data errors, that automatic scaling and a sweep's
            validation scores omit. The model still trains on them.
    """

    variance_outliers: np.ndarray
    excluded_outliers: np.ndarray


NO_OUTLIERS = OutlierRows(variance_outliers=np.zeros(0, np.int64), excluded_outliers=np.zeros(0, np.int64))


class _RobustColumnStats(NamedTuple):
    """The median and the deviation statistics of each column.

    `median_deviation` and `p90_deviation` are infinite if the sample has under `MIN_NONZERO_DEVIATIONS` non-zero
    deviations.
    """

    median: np.ndarray
    median_deviation: np.ndarray
    p90_deviation: np.ndarray


def find_outliers(x: Any, row_indices: np.ndarray) -> OutlierRows:
    """Return the outliers among the rows `row_indices` of the dense or sparse array `x`."""
    if is_sparse(x):
        x = x[:, _select_suspect_sparse_columns(x)]
        if not x.shape[1]:
            return NO_OUTLIERS
    stats = _compute_robust_stats(sample_columns(x, row_indices))
    max_deviation = np.zeros(x.shape[1])
    for block in _iter_dense_blocks(x, row_indices):
        max_deviation = np.maximum(max_deviation, np.maximum(block.max(0) - stats.median, stats.median - block.min(0)))
    _update_rare_column_stats(x, row_indices, stats, max_deviation)
    threshold = np.minimum(
        MEDIAN_DEVIATION_THRESHOLD * stats.median_deviation, P90_DEVIATION_THRESHOLD * stats.p90_deviation
    )
    suspect_columns = np.flatnonzero(max_deviation > threshold)
    if not len(suspect_columns):
        return NO_OUTLIERS

    median, median_deviation, p90_deviation = (statistic[suspect_columns] for statistic in stats)
    threshold = threshold[suspect_columns]
    variance_inflation = np.zeros(len(suspect_columns))
    for block in _iter_dense_blocks(x, row_indices):
        deviations = np.abs(block[:, suspect_columns] - median)
        relative_extreme_deviations = (deviations > threshold) * deviations / median_deviation
        variance_inflation += np.square(relative_extreme_deviations).sum(0) / len(row_indices)
    threshold[variance_inflation <= MAX_VARIANCE_INFLATION] = np.inf  # these columns have no variance outliers

    # A row has a score for each kind of outlier: its largest ratio of a deviation to that kind's threshold.
    # Only a row whose score exceeds 1 can be an outlier of that kind.
    variance_score_blocks = []
    exclusion_score_blocks = []
    for block in _iter_dense_blocks(x, row_indices):
        deviations = np.abs(block[:, suspect_columns] - median)
        variance_score_blocks.append((deviations / threshold).max(1))
        exclusion_score_blocks.append((deviations / p90_deviation).max(1) / P90_DEVIATION_THRESHOLD)
    is_variance_outlier = np.concatenate(variance_score_blocks) > 1
    if is_variance_outlier.mean() > MAX_VARIANCE_OUTLIER_FRACTION:  # extreme values are typical of this dataset
        is_variance_outlier[:] = False
    exclusion_scores = np.concatenate(exclusion_score_blocks)
    score_cutoff = max(1, np.quantile(exclusion_scores, 1 - MAX_EXCLUDED_OUTLIER_FRACTION, method="higher"))
    return OutlierRows(
        variance_outliers=row_indices[is_variance_outlier],
        excluded_outliers=row_indices[exclusion_scores > score_cutoff],
    )


def sample_columns(x: Any, row_indices: np.ndarray) -> np.ndarray:
    """Return a deterministic random sample of n rows of `x[row_indices]`, transposed to a (D, n) float64 array."""
    sample_size = min(MAX_SAMPLE_ROWS, max(32, 2**22 // x.shape[1]))
    if len(row_indices) > sample_size:
        row_indices = np.sort(np.random.default_rng(0).choice(row_indices, sample_size, replace=False))
    sample = _to_dense(x[row_indices])
    release_pages(x)  # keeps the resident set small if `x` is memory-mapped
    return np.array(sample.T, np.float64, order="C")


def _compute_robust_stats(sample: np.ndarray) -> _RobustColumnStats:
    """Return the statistics of the (D, n) `sample`, which is sorted in place."""
    feature_count, row_count = sample.shape
    columns = np.arange(feature_count)
    sample.sort()
    median = sample[:, row_count // 2]
    deviations = np.sort(np.abs(sample - median[:, None]))
    nonzero_counts = np.count_nonzero(deviations, axis=1)
    p90_indices = (row_count - nonzero_counts + 0.9 * (nonzero_counts - 1)).astype(int).clip(max=row_count - 1)
    p90_deviation = deviations[columns, p90_indices]
    # Take the median of the distinct deviations. Otherwise, in a column with many zeros and a median just above zero,
    # the zeros would make the median deviation tiny, and all other values would be outliers.
    distinct_ranks = np.cumsum(np.diff(deviations, prepend=0) > 0, axis=1)
    median_deviation = deviations[columns, (distinct_ranks >= (distinct_ranks[:, -1:] + 1) // 2).argmax(1)]
    is_reliable = nonzero_counts >= MIN_NONZERO_DEVIATIONS
    return _RobustColumnStats(
        median,
        median_deviation=np.where(is_reliable, median_deviation, np.inf),
        p90_deviation=np.where(is_reliable, p90_deviation, np.inf),
    )


def _update_rare_column_stats(
    x: Any, row_indices: np.ndarray, stats: _RobustColumnStats, max_deviation: np.ndarray
) -> None:
    """Recompute `stats.median_deviation` from all rows, in the columns whose sample has too few non-zero deviations.

    A column is updated only if its `max_deviation` is large compared with the other columns' median deviations, and
    at most `MAX_INSPECTED_COLUMNS` columns are updated.
    """
    is_reliable = np.isfinite(stats.median_deviation)
    typical_deviation = np.median(stats.median_deviation[is_reliable]) if is_reliable.any() else 1.0
    has_large_values = max_deviation > P90_DEVIATION_THRESHOLD * typical_deviation
    rare_columns = np.flatnonzero(~is_reliable & has_large_values)[:MAX_INSPECTED_COLUMNS]
    if not len(rare_columns):
        return
    nonzero_entries = []
    for block in _iter_dense_blocks(x, row_indices):
        deviations = np.abs(block[:, rare_columns] - stats.median[rare_columns])
        entry_rows, entry_columns = deviations.nonzero()
        nonzero_entries.append(np.stack([entry_columns, deviations[entry_rows, entry_columns]]))
    entry_columns, deviations = np.concatenate(nonzero_entries, axis=1)
    for index, column in enumerate(rare_columns):
        stats.median_deviation[column] = np.quantile(deviations[entry_columns == index], 0.5, method="lower")


def _iter_dense_blocks(x: Any, row_indices: np.ndarray) -> Iterator[np.ndarray]:
    for _, block in iter_blocks(x, row_indices, BLOCK_BYTES):
        yield _to_dense(block)


def _to_dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if is_sparse(matrix) else matrix


def _select_suspect_sparse_columns(x: Any) -> np.ndarray:
    """Return the sorted indices of the columns of sparse `x` whose values are large enough to include an outlier.

    If there are more than `MAX_INSPECTED_COLUMNS`, return those whose large values have the highest sum of squares.
    """
    magnitudes = np.abs(x.data, dtype=np.float64)
    if not magnitudes.any():
        return np.zeros(0, np.intp)
    min_nonzero = magnitudes.min(initial=np.inf, where=magnitudes > 0)
    median = np.median(magnitudes[:: 1 + len(magnitudes) // 10000])  # 0 if most stored values are explicit zeros
    is_large = magnitudes > P90_DEVIATION_THRESHOLD * max(median, min_nonzero)
    sums_of_squares = np.bincount(x.indices[is_large], np.square(magnitudes[is_large]))
    top_columns = np.argsort(-sums_of_squares, kind="stable")[:MAX_INSPECTED_COLUMNS]
    return np.sort(top_columns[sums_of_squares[top_columns] > 0])
