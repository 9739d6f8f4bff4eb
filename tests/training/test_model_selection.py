"""Selection of C and the learning rate: validation splits, the default grid, feature scaling and the CLI's report."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from cli_assertions import assert_success
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from threadpoolctl import threadpool_limits
from training_helpers import make_classification_data

import torch_softmax as ts
from torch_softmax.data.arrays.convert import from_arrays
from torch_softmax.training import grid, scaling, splits, task
from torch_softmax.training.settings import TrainingSettings


def compute_folds(x, y, groups=None, **settings):
    return task.TrainingTask(from_arrays("data", x, y).replace(groups=groups), TrainingSettings(**settings)).folds


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("feature_count", [10, 300], ids=["fewer_features_than_rows", "more_features_than_rows"])
def test_cross_validation_losses_match_scikit_learn(is_weighted, feature_count):
    x, y = (tensor.numpy() for tensor in make_classification_data(row_count=100, feature_count=feature_count))
    x = x.astype(float)
    row_weights = np.random.default_rng(0).uniform(0.2, 3, 100) if is_weighted else None
    c_values = [0.01, 1.0, 30.0]
    metrics = ts.fit(x, y, C=c_values, sample_weight=row_weights, tol=1e-11).metrics
    assert metrics["folds"] == 5
    assert metrics["train_rows"] == metrics["val_rows"] == 100
    split = PredefinedSplit(compute_folds(x, y, C=c_values))
    for trial in metrics["sweep"]:
        reference = LogisticRegression(alpha=1 / trial["C"], tol=1e-10, max_iter=10000)
        with threadpool_limits(1):  # on small problems, extra BLAS threads only busy-wait
            probs = cross_val_predict(
                reference, x, y, cv=split, method="predict_proba", params={"sample_weight": row_weights}
            )
        assert trial["val_log_loss"] == pytest.approx(log_loss(y, probs, sample_weight=row_weights), rel=1e-3)


@pytest.mark.parametrize("row_count, fold_count", [(300, 5), (600, 1)], ids=["cross_validation", "holdout"])
@pytest.mark.parametrize(
    "flags",
    [(), ("--C", 100, 0.001, 1), ("--lr", 0.001, 0.03, 1, "--epochs", 3)],
    ids=["default_grid", "c_sweep", "lr_sweep"],
)
def test_cli_prints_lowest_loss_and_a_command_that_reproduces_the_model(
    run_cli, monkeypatch, row_count, fold_count, flags
):
    monkeypatch.setattr(task, "MIN_HOLDOUT_SPLIT_ROWS", 500)
    x, y = make_classification_data(row_count=row_count, feature_count=5)
    frame = pd.DataFrame(x.numpy() * [1, 100, 0.01, 1, 1]).add_prefix("column ").assign(y=y.numpy())
    frame.to_csv("my data.csv", index=False)
    stdout = assert_success(
        run_cli("train", "my data.csv", "--label", "y", "--ignore", "column 4", *flags, "--out", "search")
    )
    result = ts.load("search")
    assert result.metrics["folds"] == fold_count
    min_loss = min(trial["val_log_loss"] for trial in result.metrics["sweep"])
    assert result.metrics["val_log_loss"] == pytest.approx(min_loss)
    assert re.search(rf"has the lowest log loss .*: {min_loss:.4f}\n", stdout)
    assert "The validation rows were also used to select" in stdout
    assert len(stdout.splitlines()) <= 14

    _, *command = shlex.split(re.search("without the search: (.*)", stdout).group(1))
    assert "has the lowest log loss" not in assert_success(run_cli(*command, "--out", "repeat"))
    torch.testing.assert_close(ts.load("repeat").predict_proba(frame), result.predict_proba(frame), rtol=0, atol=1e-3)


def test_best_trial_has_lowest_finite_loss_and_is_not_diverged():
    def make_trial(C, loss, status="converged"):
        return {"C": C, "val_log_loss": loss, "status": status}

    trials = [
        make_trial(0.1, 0.30001),
        make_trial(1, 0.3),
        make_trial(3, 50.0),
        make_trial(10, float("nan")),
        make_trial(30, 0.1, "diverged"),
    ]
    assert grid.select_best_trial(trials)["C"] == 1


@pytest.mark.parametrize("best_c", [1e-4, 1e-3, 1.0, 1e3])
def test_default_grid_finds_best_c_above_or_below_the_initial_c(best_c):
    trials = []
    while (C := grid.select_next_c(trials, train_row_count=100, val_row_count=100)) is not None:
        loss = 0.5 + 0.01 * np.log(C / best_c) ** 2
        trials.append({"C": C, "val_log_loss": loss, "val_accuracy": 0.8, "status": "converged"})
    assert grid.select_best_trial(trials)["C"] == best_c


def test_fit_on_few_noisy_rows_rarely_predicts_a_single_class():
    rng = np.random.default_rng(0)
    constant_model_count = 0
    for _ in range(10):
        x = rng.normal(size=(90, 20))
        y = x[:, :5].sum(1) + 3 * rng.normal(size=90) > 0
        constant_model_count += len(set(ts.fit(x, y).predict(x))) == 1
    assert constant_model_count <= 1


def test_explicit_validation_set_is_scored_and_not_trained_on(run_cli):
    x, y = make_classification_data(row_count=400)
    np.savez("train.npz", x=x[:300], y=y[:300])
    np.savez("val.npz", x=x[300:], y=y[300:])
    assert_success(run_cli("train", "train.npz", "--val", "val.npz"))
    result = ts.fit(x[:300], y[:300], val=(x[300:], y[300:]))
    assert torch.equal(ts.load("runs/train").head.weight, result.head.weight)
    assert (result.metrics["train_rows"], result.metrics["val_rows"]) == (300, 100)
    assert result.metrics["val_log_loss"] == pytest.approx(result.evaluate(x[300:], y[300:])["log_loss"], rel=1e-5)


def test_passing_both_val_and_folds_raises():
    x, y = make_classification_data(row_count=400)
    with pytest.raises(ValueError, match="do not apply"):
        ts.fit(x, y, val=(x, y), folds=3)


@pytest.mark.parametrize("settings", [{}, {"val_fraction": 0.25}], ids=["cross_validation", "holdout"])
def test_group_is_never_split_across_folds(run_cli, settings):
    rng = np.random.default_rng(0)
    person_ids = np.repeat(np.arange(40), 5)
    x = rng.normal(size=(40, 60))[person_ids] + 0.01 * rng.normal(size=(200, 60))
    y = person_ids % 2  # unrelated to the features, so a model can only memorise it
    folds = compute_folds(x, y, person_ids, **settings)
    assert (folds.reshape(40, 5) == folds[::5, None]).all()
    assert y[folds == 0].mean() == 0.5
    assert ts.fit(x, y, **settings).metrics["val_accuracy"] > 0.95
    result = ts.fit(x, y, groups=person_ids, **settings)
    assert result.metrics["val_accuracy"] < 0.75

    frame = pd.DataFrame(x).add_prefix("x").assign(person=[f"{person_id:02}" for person_id in person_ids], y=y)
    frame.to_csv("t.csv", index=False)
    flags = ["--val-fraction", 0.25] if settings else []
    assert "--ignore person" in assert_success(run_cli("train", "t.csv", "--label", "y", "--groups", "person", *flags))
    assert ts.load("runs/t").metrics["val_accuracy"] < 0.75


def test_class_with_single_row_or_group_is_never_held_out():
    y = np.repeat([0, 1, 2, 3], [20, 20, 1, 4])
    groups = np.append(np.arange(41) // 2, [50] * 4)
    x = np.random.default_rng(0).normal(size=(45, 3))
    assert compute_folds(x, y)[40] == splits.NO_FOLD
    assert (compute_folds(x, y, groups)[40:] == splits.NO_FOLD).all()
    assert np.isfinite(ts.fit(x, y, groups=groups).metrics["val_log_loss"])


def test_outlier_is_trained_on_but_not_scored(run_cli):
    x, y = load_wine(return_X_y=True)
    baseline = ts.fit(x, y)
    x[7, 0] = 999999
    np.savez("wine.npz", x=x, y=y)
    assert "1 outlier row (first: row 7)" in assert_success(run_cli("train", "wine.npz"))
    result = ts.load("runs/wine")
    assert (result.metrics["train_rows"], result.metrics["val_rows"]) == (178, 177)
    assert result.metrics["val_log_loss"] < 1.5 * baseline.metrics["val_log_loss"]


@pytest.mark.parametrize("settings", [{}, {"val_fraction": 0.3}], ids=["cross_validation", "holdout"])
def test_outlier_is_held_out_with_its_group_but_not_scored(settings):
    x, y = load_wine(return_X_y=True)
    groups = np.arange(178) // 2
    baseline = ts.fit(x, y, groups=groups, **settings).metrics
    folds = compute_folds(x, y, groups, **settings)
    x[np.flatnonzero(folds == 0)[0], 0] = 999999
    assert (compute_folds(x, y, groups, **settings) == folds).all()
    metrics = ts.fit(x, y, groups=groups, **settings).metrics
    assert metrics["val_rows"] == baseline["val_rows"] - 1
    assert metrics["val_log_loss"] < 1.5 * baseline["val_log_loss"]


def compute_scaled_magnitudes(x):
    """Return the largest magnitude in each column after automatic scaling."""
    row_indices = np.arange(len(x))
    moments = scaling.compute_moments(x, row_indices, weights=None)
    return np.abs(x * scaling.compute_auto_scale(x, row_indices, moments)).max(0)


def test_auto_scale_does_not_amplify_rare_feature():
    x = np.zeros((1000, 2))
    x[:2, 0] = 1
    x[:500, 1] = 1
    assert compute_scaled_magnitudes(x) == pytest.approx([1, 2**0.5], rel=0.01)


def test_auto_scale_preserves_relative_scales_of_embedding_columns_with_few_rows():
    x = np.random.default_rng(0).normal(size=(6, 300)) * np.repeat([1, 0.1], [250, 50])
    x[:, 0] *= 1e4  # a column in a different unit, which must still be scaled down
    magnitudes = compute_scaled_magnitudes(x)
    assert magnitudes[250:].mean() < 0.2 * magnitudes[1:250].mean()
    assert magnitudes[0] < 3


def test_error_for_unknown_option_lists_the_valid_options():
    with pytest.raises(TypeError, match="no option 'random_state'.*seed"):
        ts.fit(*make_classification_data(), random_state=0)


def test_score_on_training_rows_equals_train_accuracy():
    x, y = make_classification_data()
    result = ts.fit(x, y, C=1)
    assert result.score(x, y) == result.metrics["train_accuracy"]


def test_save_creates_directory_and_does_not_overwrite(tmp_path):
    x, y = make_classification_data()
    result = ts.fit(x, y, C=1)
    result.save(str(tmp_path / "new" / "dir"))
    assert torch.equal(ts.load(tmp_path / "new" / "dir").predict_proba(x), result.predict_proba(x))
    with pytest.raises(FileExistsError):
        result.save(Path(tmp_path, "new", "dir"))


def test_default_grid_scales_with_sample_weights():
    x, y = make_classification_data(row_count=200, feature_count=60)
    expected = ts.fit(x, y)
    result = ts.fit(x, y, sample_weight=np.full(200, 1e5))
    assert result.metrics["C"] == pytest.approx(expected.metrics["C"] / 1e5)
    torch.testing.assert_close(result.predict_proba(x), expected.predict_proba(x), rtol=0, atol=1e-3)
