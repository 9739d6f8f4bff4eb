"""`SoftmaxRegression` with scikit-learn's estimator checks, pipelines and grid search."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torch_softmax as ts


def assert_arrays_close(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@parametrize_with_checks([ts.SoftmaxRegression()])
def test_passes_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("dataset_name", ["wine", "breast_cancer"])
@pytest.mark.parametrize("class_weight", [None, "balanced", {"class 0": 3}])
def test_values_and_shapes_match_logistic_regression(dataset_name, class_weight):
    x, y = getattr(datasets, f"load_{dataset_name}")(return_X_y=True, as_frame=True)
    y = "class " + y.astype(str)
    sample_weight = np.random.default_rng(0).uniform(0, 2, len(y))
    model = ts.SoftmaxRegression(0.5, class_weight=class_weight, tol=1e-13).fit(x, y, sample_weight)
    reference = LogisticRegression(alpha=2, class_weight=class_weight, solver="newton-cholesky", tol=1e-13)
    reference.fit(x, y, sample_weight)
    for attribute in "coef_", "intercept_":
        assert_arrays_close(getattr(model, attribute), getattr(reference, attribute))
    for method in "decision_function", "predict_proba":
        assert_arrays_close(getattr(model, method)(x), getattr(reference, method)(x))
    assert np.array_equal(model.classes_, reference.classes_)
    assert np.array_equal(model.feature_names_in_, reference.feature_names_in_)


def test_grid_search_scores_match_logistic_regression():
    x, y = datasets.load_wine(return_X_y=True)
    scores = []
    for model, parameter_grid in [
        (ts.SoftmaxRegression(), {"softmaxregression__C": [0.01, 1]}),
        (LogisticRegression(tol=1e-8), {"logisticregression__alpha": [100, 1]}),
    ]:
        search = GridSearchCV(make_pipeline(StandardScaler(), model), parameter_grid, scoring="neg_log_loss")
        scores.append(search.fit(x, y).cv_results_["mean_test_score"])
    np.testing.assert_allclose(*scores, rtol=1e-3)


def test_pipeline_classifies_sparse_text_features():
    texts = ["red apple", "green apple", "ripe pear", "fast car", "red car", "slow bus"]
    pipeline = make_pipeline(TfidfVectorizer(), ts.SoftmaxRegression(10)).fit(texts, ["fruit"] * 3 + ["vehicle"] * 3)
    assert pipeline.predict(["an apple", "the bus"]).tolist() == ["fruit", "vehicle"]


@pytest.mark.parametrize("C", [None, [1e-4, 1, 100]])
def test_estimator_and_ts_fit_select_the_same_C(C):
    x, y = datasets.load_wine(return_X_y=True)
    model = ts.SoftmaxRegression(C).fit(x, y)
    result = ts.fit(x, y, C=C)
    assert model.C_ == result.metrics["C"] == min(model.val_log_loss_, key=model.val_log_loss_.get)
    np.testing.assert_allclose(model.predict_proba(x), result.predict_proba(x), atol=1e-4)


def test_reaching_max_iter_emits_convergence_warning():
    with pytest.warns(ConvergenceWarning):
        ts.SoftmaxRegression(max_iter=2).fit(*datasets.load_wine(return_X_y=True))


def test_sklearn_is_optional_and_fitting_arrays_does_not_import_pandas():
    code = """
import sys
sys.modules["sklearn"] = None
from torch_softmax import *
fit([[0], [1]], ["a", "b"]).predict([[0]])
assert "pandas" not in sys.modules
import torch_softmax
torch_softmax.SoftmaxRegression"""
    assert "its sklearn extra" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
