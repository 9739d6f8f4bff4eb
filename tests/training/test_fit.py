"""`fit` matches scikit-learn, has good defaults, and reports failures and invalid input."""

import functools
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import assert_close
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss
from threadpoolctl import threadpool_limits
from training_helpers import make_classification_data

import torch_softmax as ts
from torch_softmax.training import device_dataset
from torch_softmax.training.solvers import preconditioner

IRIS_X, IRIS_Y = datasets.load_iris(return_X_y=True)


@pytest.mark.parametrize("dataset_name", ["iris", "wine", "digits", "breast_cancer"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_probabilities_match_scikit_learn(dataset_name, is_weighted):
    x, y = getattr(datasets, f"load_{dataset_name}")(return_X_y=True)
    sample_weight = np.random.default_rng(0).uniform(0, 3, len(y)) if is_weighted else None
    class_weight = {0: 2.0, 1: 0.5} if is_weighted else None
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-12, max_iter=1000, class_weight=class_weight)
    with threadpool_limits(1):  # on small problems, extra BLAS threads only busy-wait
        reference.fit(x, y, sample_weight)
    result = ts.fit(x, y, C=1.0, tol=1e-12, class_weight=class_weight, sample_weight=sample_weight)
    assert result.metrics["status"] == "converged"
    assert result.metrics["train_rows"] == len(y)
    assert np.abs(result.predict_proba(x).numpy() - reference.predict_proba(x)).max() < 1e-4


def test_balanced_class_weight_and_metrics_match_scikit_learn():
    wine = datasets.load_wine()
    x = wine.data[30:, :3]
    y = wine.target[30:]
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-12, class_weight="balanced").fit(x, y)
    metrics = ts.fit(x, y, C=1.0, tol=1e-12, class_weight="balanced").evaluate(x, y)
    probs = reference.predict_proba(x)
    bin_indices = (probs.max(1) * 15).astype(int)
    confidence_errors = probs.max(1) - (probs.argmax(1) == y)
    calibration_error = sum(abs(confidence_errors[bin_indices == index].sum()) for index in range(15)) / len(y)
    assert metrics["accuracy"] == pytest.approx(reference.score(x, y))
    assert metrics["log_loss"] == pytest.approx(log_loss(y, probs), abs=1e-5)
    assert metrics["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(y, probs.argmax(1)))
    assert metrics["calibration_error"] == pytest.approx(calibration_error, abs=1e-4)


@pytest.mark.parametrize("solver", ["lbfgs", "sgd"])
def test_default_settings_are_invariant_to_column_scale_and_offset(solver):
    x, y = make_classification_data()
    rescaled_x = np.column_stack(
        [x[:, 0] * 1e-6, x[:, 1] * 1e6, x[:, 2].double() * 60 + 1.7e9, x[:, 3:], np.full(600, 7.0)]
    )
    result = ts.fit(rescaled_x, y, solver=solver)
    expected = ts.fit(x, y, solver=solver)
    assert_close([result.predict_proba(rescaled_x)], [expected.predict_proba(x)], 2e-3)
    assert expected.metrics["val_accuracy"] > 0.65


@pytest.mark.parametrize("labels", [["b", "c", "a"], [-5, 10**12, 3]], ids=["strings", "integers"])
def test_accepts_arbitrary_string_and_integer_labels(labels):
    y = np.array(labels)[IRIS_Y]
    result = ts.fit(IRIS_X, y)
    assert result.classes == sorted(labels)
    assert (result.predict(IRIS_X) == y).mean() > 0.95


def test_sweep_selects_by_validation_loss_and_refits():
    x, y = make_classification_data()
    result = ts.fit(x, y, C=[1e3, 1e-4, 0.5], test=(x, y.flip(0)))
    trials = result.metrics["sweep"]
    assert [trial["C"] for trial in trials] == [1e-4, 0.5, 1e3]
    assert result.metrics["C"] == min(trials, key=lambda trial: trial["val_log_loss"])["C"]
    single_fit = ts.fit(x, y, C=result.metrics["C"])
    assert result.metrics["objective"] == pytest.approx(single_fit.metrics["objective"], rel=1e-4)


def test_default_fit_stays_accurate_with_single_outlier():
    for row_index in 21, 33, 66, 87, 93:
        x = IRIS_X.copy()
        x[row_index, 2] *= 100
        assert ts.fit(x, IRIS_Y).evaluate(IRIS_X, IRIS_Y)["accuracy"] > 0.92


def test_full_batch_sgd_matches_plain_gradient_descent():
    x, y = make_classification_data()
    weight = torch.zeros(4, 20)
    bias = torch.zeros(4)
    for _ in range(5):
        grad_logits = (x @ weight.T + bias).softmax(1) - F.one_hot(y)
        weight = weight - 0.5 * grad_logits.T @ x / len(x)
        bias = bias - 0.5 * grad_logits.mean(0)
    head = ts.fit(x, y, lr=0.5, batch_size=0, epochs=5, val_fraction=0, standardize=False).head
    assert_close([head.weight, head.bias], [weight, bias])


def test_sgd_applies_sample_weights():
    x, y = make_classification_data()
    correct_then_wrong_labels = torch.cat([y, (y + 1) % 4])
    result = ts.fit(torch.cat([x, x]), correct_then_wrong_labels, solver="sgd", sample_weight=torch.arange(1200) < 600)
    assert result.evaluate(x, y)["accuracy"] > 0.7


def test_low_rank_preconditioner_reaches_same_optimum(monkeypatch):
    x, y = make_classification_data(row_count=300, feature_count=400)
    x = x + 3 * torch.randn(300, 5) @ torch.randn(5, 400)
    full_rank = ts.fit(x, y, C=0.1, tol=1e-9).metrics
    monkeypatch.setattr(preconditioner, "FULL_RANK_MAX_FEATURES", 100)
    low_rank = ts.fit(x, y, C=0.1, tol=1e-9).metrics
    assert low_rank["objective"] == pytest.approx(full_rank["objective"], rel=1e-6)
    assert low_rank["steps"] < 200


@pytest.mark.parametrize("settings", [{"C": 1.0}, {"lr": 0.05, "epochs": 2}], ids=["lbfgs", "sgd"])
def test_streamed_file_gives_same_model_as_array(tmp_path, monkeypatch, settings):
    x, y = make_classification_data()
    np.save(tmp_path / "x.npy", x)
    expected = ts.fit(x, y, **settings).head.weight
    monkeypatch.setattr(device_dataset, "MAX_CACHED_MMAP_BYTES", 10000)
    assert_close([ts.fit(np.load(tmp_path / "x.npy", mmap_mode="r"), y, **settings).head.weight], [expected])


def create_fit_step(path, y):
    """Return a function that fits the memory-mapped file at `path`, after a small fit that loads the kernels."""
    x = np.load(path, mmap_mode="r")
    ts.fit(x[:10000], y[:10000], C=1e-3, tol=1e-2)
    return lambda: ts.fit(x, y, C=1e-3, tol=1e-2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_grows_much_less_than_size_of_memory_mapped_file(tmp_path):
    from measure import measure_cold_peak_bytes

    x, y = make_classification_data(row_count=10000, feature_count=1000)
    path = tmp_path / "x.npy"

    def measure_fit_peak_bytes(copy_count):
        writable = np.lib.format.open_memmap(path, "w+", np.float32, (copy_count * 10000, 1000))
        writable.reshape(copy_count, 10000, 1000)[:] = x.numpy()
        del writable
        # In this process, what earlier tests left in the heap would change the measurement by tens of megabytes.
        return measure_cold_peak_bytes(functools.partial(create_fit_step, path, y.repeat(copy_count).numpy()))

    small_peak = measure_fit_peak_bytes(copy_count=1)
    large_peak = measure_fit_peak_bytes(copy_count=10)
    assert large_peak < small_peak + 0.15 * (10 * x.nbytes)


def test_non_convergence_warns():
    x, y = make_classification_data()
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert ts.fit(x, y, C=1.0, max_iter=2).metrics["status"] == "not converged"


def test_divergence_raises_unless_another_learning_rate_succeeds():
    x, y = make_classification_data()
    with pytest.raises(FloatingPointError, match="diverged"):
        ts.fit(x, y, lr=1e4, epochs=3)
    assert ts.fit(x, y, lr=[0.05, 1e30], epochs=3).metrics["lr"] == 0.05


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"x": np.where(np.arange(600).reshape(150, 4) == 22, np.nan, 1.0)}, "row 5, column 2 is NaN"),
        ({"x": np.where(np.arange(600).reshape(150, 4) == 22, "a", "1")}, "row 5, column 2 is 'a'"),
        ({"x": np.ones(150)}, r"x must have shape \(rows, features\)"),
        ({"y": np.zeros(150)}, "single class"),
        ({"y": np.arange(149) % 2}, "150 rows but y has 149"),
        ({"x": np.ones((150, 3))}, "same features"),
        ({"y": IRIS_X[:, 0]}, "continuous value"),
        ({"test": (IRIS_X, IRIS_Y + 1)}, "row 100 has the label 3, which is not a training class"),
        ({"test": (IRIS_X[:, :3], IRIS_Y)}, "has 3 features"),
        ({"sample_weight": -np.ones(150)}, "sample_weight"),
        ({"class_weight": {7: 1}}, "not a class"),
        ({"C": 0}, "C must be positive"),
        ({"C": 1, "lr": 1}, "lr does not apply"),
        ({"solver": "adam"}, "solver"),
        ({"C": [1, 2], "val_fraction": 0}, "needs validation rows"),
    ],
    ids=[
        "nan_feature",
        "text_feature",
        "one_dimensional_x",
        "single_class",
        "row_count_mismatch",
        "identical_rows",
        "continuous_labels",
        "unknown_test_label",
        "test_feature_count_mismatch",
        "negative_sample_weight",
        "class_weight_for_unknown_label",
        "zero_c",
        "c_and_lr",
        "unknown_solver",
        "sweep_without_validation_rows",
    ],
)
def test_invalid_input_raises_before_any_file_is_written(tmp_path, overrides, message):
    arguments = {"x": IRIS_X, "y": IRIS_Y} | overrides
    with pytest.raises(ValueError, match=message):
        ts.fit(**arguments, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
