"""Stratified validation splits: a single holdout set, or the folds of a cross-validation.

In every function, `labels` has the class index of each row of the dataset, and `candidate_indices` lists the rows that
may be used for validation.
"""

import numpy as np

NO_FOLD = -1  # marks a row that is never held out, so that every model trains on it


def select_holdout_rows(labels: np.ndarray, candidate_indices: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask that selects about `fraction` of each class's candidates, but never all of them."""
    is_held_out = np.zeros(len(labels), bool)
    row_indices = _shuffle_within_classes(labels, candidate_indices, seed)
    is_selected = np.diff(np.floor(np.arange(len(row_indices) + 1) * fraction + 1e-6)) > 0  # evenly spaced
    is_first_of_class = np.diff(labels[row_indices], prepend=-1) != 0
    is_held_out[row_indices] = is_selected & ~is_first_of_class
    # Where the first row of a class was selected, hold out its second row instead.
    is_held_out[row_indices[1:]] |= (is_selected & is_first_of_class)[:-1] & ~is_first_of_class[1:]
    return is_held_out


def assign_stratified_folds(
    labels: np.ndarray, candidate_indices: np.ndarray, fold_count: int, seed: int
) -> np.ndarray:
    """Return each row's fold, or `NO_FOLD`. The candidates are assigned round-robin, class by class."""
    folds = np.full(len(labels), NO_FOLD)
    row_indices = _shuffle_within_classes(labels, candidate_indices, seed)
    # Never hold out the only candidate of a class: that fold's model might have no training row for the class.
    row_indices = row_indices[np.bincount(labels[row_indices])[labels[row_indices]] > 1]
    folds[row_indices] = np.arange(len(row_indices)) % fold_count
    return folds


def _shuffle_within_classes(labels: np.ndarray, candidate_indices: np.ndarray, seed: int) -> np.ndarray:
    """Return `candidate_indices` sorted by class, and in random order within each class."""
    shuffled = np.random.default_rng(seed).permutation(candidate_indices)
    return shuffled[np.argsort(labels[shuffled], kind="stable")]


def assign_group_folds(
    labels: np.ndarray, group_ids: np.ndarray, candidate_indices: np.ndarray, fractions: list[float], seed: int
) -> np.ndarray:
    """Return each row's fold, which is the same throughout a group. Fold f gets about `fractions[f]` of each class.

    The groups are assigned greedily, largest first. If all rows of a class fall in one fold, every group that contains
    that class gets `NO_FOLD`.
    """
    row_indices = candidate_indices[np.argsort(group_ids[candidate_indices], kind="stable")]
    groups = np.split(row_indices, np.flatnonzero(np.diff(group_ids[row_indices])) + 1)
    shuffled_groups = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]
    rows_per_class = np.bincount(labels[row_indices])
    remaining_quota = np.outer(fractions, rows_per_class)  # (folds, classes): the rows that each fold still needs
    folds = np.full(len(labels), NO_FOLD)
    for group in sorted(shuffled_groups, key=len, reverse=True):
        group_labels = labels[group]
        relative_deficit = (remaining_quota[:, group_labels] / rows_per_class[group_labels]).sum(1) / fractions
        fold = int(np.lexsort((remaining_quota.sum(1), relative_deficit.round(9)))[-1])
        folds[group] = fold
        np.subtract.at(remaining_quota[fold], group_labels, 1)

    class_fold_pairs = np.unique(labels[row_indices] * len(fractions) + folds[row_indices])
    folds_per_class = np.bincount(class_fold_pairs // len(fractions), minlength=len(rows_per_class))
    single_fold_rows = row_indices[folds_per_class[labels[row_indices]] == 1]
    folds[np.isin(group_ids, group_ids[single_fold_rows])] = NO_FOLD
    return folds
