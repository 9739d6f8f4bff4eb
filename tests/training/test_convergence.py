"""A fit with the status "converged" is at the optimum, even with outliers and extreme row weights."""

import functools

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.special import logsumexp, softmax
from sklearn.datasets import load_iris
from training_helpers import RecordingCallback

import torch_softmax as ts
from torch_softmax.data.arrays.convert import from_arrays
from torch_softmax.training import outliers, preparation
from torch_softmax.training.settings import TrainingSettings
from torch_softmax.training.solve import solve_task
from torch_softmax.training.task import TrainingTask

IRIS_X, IRIS_Y = load_iris(return_X_y=True)
ROW_COUNT = 150
FEATURE_COUNT = 4
CLASS_COUNT = 3


def compute_objective(theta, x, y, row_weights, C):
    """Return scikit-learn's objective. Row k of `theta` has class k's weights, followed by its bias."""
    logits = x @ theta[:, :-1].T + theta[:, -1]
    losses = logsumexp(logits, axis=1) - logits[np.arange(len(y)), y]
    return (losses @ row_weights + np.square(theta[:, :-1]).sum() / (2 * C)) / row_weights.sum()


def compute_optimum(x, y, row_weights, C):
    """Return the minimum of the objective, by 80 steps of Newton's method with the exact Hessian."""
    x = x - np.median(x, axis=0)
    x_with_bias = np.column_stack([x, np.ones(len(x))])
    penalty = np.tile([*[1 / C] * FEATURE_COUNT, 0], CLASS_COUNT)
    theta = np.zeros((CLASS_COUNT, FEATURE_COUNT + 1))
    for _ in range(80):
        probs = softmax(x_with_bias @ theta.T, axis=1)
        gradient = (((probs - np.eye(CLASS_COUNT)[y]).T * row_weights) @ x_with_bias).ravel() + penalty * theta.ravel()
        logit_hessians = -probs[:, :, None] * probs[:, None, :] * (1 - np.eye(CLASS_COUNT))
        logit_hessians -= logit_hessians.sum(2, keepdims=True) * np.eye(CLASS_COUNT)
        hessian = np.einsum("n,nkl,nd,ne->kdle", row_weights, logit_hessians, x_with_bias, x_with_bias, optimize=True)
        hessian = hessian.reshape(len(gradient), -1) + np.diag(penalty)
        scale = hessian.diagonal() ** -0.5
        direction = scale * np.linalg.solve(
            hessian * np.outer(scale, scale) + 1e-14 * np.eye(len(scale)), -scale * gradient
        )
        candidates = [theta + step_size * direction.reshape(theta.shape) for step_size in (1, 0.3, 0.03, 1e-3, 0)]
        theta = min(candidates, key=lambda candidate: compute_objective(candidate, x, y, row_weights, C))
    return compute_objective(theta, x, y, row_weights, C)


def apply_pathology(pathology, x, y, row_weights, rng):
    """Modify `x` or `row_weights` in place, so that the problem is hard to optimise."""
    row_indices = rng.choice(ROW_COUNT, 3, replace=False)
    if pathology == "outlier_rows":
        x[row_indices] = 999999
    elif pathology == "outlier_cell":
        x[row_indices[0], 1] = -1e8
    elif pathology == "missing_value_sentinel":
        x[(rng.random(ROW_COUNT) < 0.3) & (y > 0), 0] = 999999
    elif pathology == "rare_feature":
        x[:, 0] = 0
        x[row_indices, 0] = 1, 2, 1e7
    elif pathology == "heavy_tails":
        x[:] = np.exp(3 * x)
    elif pathology == "collinear_columns":
        x[:, 0] *= 1e4
        x[:, 1] += x[:, 0]
    elif pathology == "class_dependent_scale":
        x[:, 0] = np.exp(x[:, 0] / 2) * np.array([1e-4, 3e-4, 1])[y]
    elif pathology == "high_weight_rows":
        row_weights[row_indices] = 1e5
    elif pathology == "low_weight_outlier_rows":
        x[row_indices] = 999999
        row_weights[row_indices] = 1e-4


PATHOLOGIES = [
    "outlier_rows",
    "outlier_cell",
    "missing_value_sentinel",
    "rare_feature",
    "heavy_tails",
    "collinear_columns",
    "class_dependent_scale",
    "high_weight_rows",
    "low_weight_outlier_rows",
]


@functools.cache
def get_optimum(pathology, seed, C):
    return compute_optimum(*make_problem(pathology, seed), C)


def make_problem(pathology, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROW_COUNT, FEATURE_COUNT))
    y = (2 * x[:, :CLASS_COUNT] + rng.gumbel(size=(ROW_COUNT, CLASS_COUNT))).argmax(1)
    row_weights = np.ones(ROW_COUNT)
    apply_pathology(pathology, x, y, row_weights, rng)
    return x, y, row_weights


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pathology", PATHOLOGIES)
@pytest.mark.parametrize("convert_array", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
def test_converged_fit_is_at_optimum(pathology, convert_array):
    for seed, C in enumerate([0.1, 1.0, 100.0]):
        x, y, row_weights = make_problem(pathology, seed)
        model = ts.SoftmaxRegression(C).fit(convert_array(x), y, row_weights)
        theta = np.column_stack([model.coef_, model.intercept_])
        assert compute_objective(theta, x, y, row_weights, C) <= get_optimum(pathology, seed, C) * (1 + 1e-5)


@pytest.mark.parametrize("small_problem_max_size", [2**25, 0], ids=["small_problem", "large_problem"])
def test_loose_tolerance_bounds_suboptimality(monkeypatch, small_problem_max_size):
    monkeypatch.setattr(preparation, "SMALL_PROBLEM_MAX_SIZE", small_problem_max_size)
    x, y, row_weights = make_problem("class_dependent_scale", seed=0)
    C = 1e7
    model = ts.SoftmaxRegression(C, tol=1e-3).fit(x, y)
    theta = np.column_stack([model.coef_, model.intercept_])
    assert compute_objective(theta, x, y, row_weights, C) <= compute_optimum(x, y, row_weights, C) * (1 + 3e-3)


def test_resume_is_bit_exact_in_newton_phase():
    x, y, _ = make_problem("outlier_rows", seed=0)
    task = TrainingTask(from_arrays("data", x, y), TrainingSettings(C=[1.0]))
    uninterrupted = RecordingCallback()
    solve_task(task, uninterrupted)
    assert uninterrupted.checkpoints[-2].tensors["finishing"]  # the checkpoint's key for `is_newton_phase`
    resumed = RecordingCallback()
    solve_task(task, resumed, uninterrupted.checkpoints[-2])
    assert torch.equal(resumed.theta, uninterrupted.theta)


@pytest.mark.parametrize("settings", [{"C": 1.0}, {}, {"solver": "sgd"}], ids=["single_c", "defaults", "sgd"])
def test_zero_weight_rows_are_ignored(settings):
    x = np.vstack([IRIS_X, np.full((3, 4), 999999)])
    y = np.append(IRIS_Y, [0, 1, 2])
    result = ts.fit(x, y, sample_weight=np.arange(153) < 150, **settings)
    expected = ts.fit(IRIS_X, IRIS_Y, **settings)
    torch.testing.assert_close(result.head.weight, expected.head.weight)
    assert result.metrics["train_rows"] == expected.metrics["train_rows"]


@pytest.mark.parametrize("standardize", ["auto", True])
@pytest.mark.parametrize(
    "compute_dtype, storage_dtype", [(np.float64, np.float64), (np.float32, np.float32), (np.float32, np.float64)]
)
def test_column_of_rounding_noise_gets_zero_weight(compute_dtype, storage_dtype, standardize):
    x = IRIS_X.astype(compute_dtype)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    norms = np.linalg.norm(x, axis=1)
    assert norms.std() > 0
    result = ts.fit(np.column_stack([x, norms]).astype(storage_dtype), IRIS_Y, standardize=standardize)
    assert not result.head.weight[:, 4].any()
    assert result.metrics["train_accuracy"] > 0.95


@pytest.mark.parametrize(
    "activation", [torch.relu, lambda x: torch.nn.functional.softplus(x, beta=20)], ids=["relu", "softplus"]
)
def test_network_activations_have_no_outliers(activation):
    x = activation(torch.randn(1000, 500) + 0.3 * torch.randn(500)).numpy()
    result = outliers.find_outliers(x, np.arange(1000))
    assert (len(result.variance_outliers), len(result.excluded_outliers)) == (0, 0)
