"""Selection of the best trial of a sweep, and the search of the default grid of C with early stopping."""

import math

from .callbacks import TrialRecord

DEFAULT_C_GRID = [float(f"{10 ** (half_decade / 2):.0e}") for half_decade in range(-8, 9)]  # 1e-4, 3e-4, ... 1e4
WORSE_LOSS_RATIO = 1.01  # a loss above this multiple of the best is significantly worse
MIN_PLATEAU_C = 10  # at or above this C, the penalty is weak enough that a plateau of the loss ends the search
SEPARABLE_MAX_ERRORS = 5  # with up to this many misclassified validation rows, the classes count as separable
# The loss is on a plateau if, between neighbouring values of C, its sum over the validation rows changes by less than
# the applicable threshold below.
SEPARABLE_MIN_IMPROVEMENT = 0.5  # the decrease, if the classes are separable
NON_SEPARABLE_MIN_CHANGE = 0.05  # the absolute change, if the classes are not separable


def select_best_trial(trials: list[TrialRecord]) -> TrialRecord:
    """Return the first trial with the lowest validation log loss. Trials that diverged rank last."""
    return min(trials, key=lambda trial: (trial["status"] == "diverged", _get_val_loss(trial)))


def _get_val_loss(trial: TrialRecord) -> float:
    loss = trial["val_log_loss"]
    return loss if math.isfinite(loss) else math.inf


def select_next_c(
    trials: list[TrialRecord], train_row_count: int, val_row_count: int, mean_row_weight: float = 1.0
) -> float | None:
    """Return the next value of C from the default grid, or None if the search is complete.

    The search starts at a low C, which is a strong penalty, and increases C while the loss may improve. It then tries
    values below the starting C, for as long as the trial with the lowest C is the best.
    """
    grid_scale = 10.0 ** -round(math.log10(mean_row_weight))  # the optimum depends on C times the row weights
    grid = [float(f"{value * grid_scale:.0e}") for value in DEFAULT_C_GRID]
    if not trials:
        return min(grid, key=lambda value: abs(math.log(value * train_row_count * mean_row_weight / 10)))
    sorted_trials = sorted(trials, key=lambda trial: trial["C"])
    higher_values = [value for value in grid if value > sorted_trials[-1]["C"]]
    min_plateau_c = grid[DEFAULT_C_GRID.index(MIN_PLATEAU_C)]
    if higher_values and not _should_stop_increasing_c(sorted_trials, val_row_count, min_plateau_c):
        return higher_values[0]
    lower_values = [value for value in grid if value < sorted_trials[0]["C"]]
    return lower_values[-1] if lower_values and select_best_trial(trials) is sorted_trials[0] else None


def _should_stop_increasing_c(sorted_trials: list[TrialRecord], val_row_count: int, min_plateau_c: float) -> bool:
    if len(sorted_trials) < 3:
        return False
    previous, last = sorted_trials[-2:]
    best_loss = _get_val_loss(select_best_trial(sorted_trials))
    if min(_get_val_loss(previous), _get_val_loss(last)) > WORSE_LOSS_RATIO * best_loss:
        return True
    if last["C"] < min_plateau_c:
        return False
    improvement = (_get_val_loss(previous) - _get_val_loss(last)) * val_row_count
    # On separable classes the loss keeps falling as C grows, but small decreases do not generalise to new rows.
    is_separable = round((1 - last["val_accuracy"]) * val_row_count) <= SEPARABLE_MAX_ERRORS
    return improvement < SEPARABLE_MIN_IMPROVEMENT if is_separable else abs(improvement) < NON_SEPARABLE_MIN_CHANGE
