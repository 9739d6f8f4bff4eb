"""Tests that the trainer gives the same results under any of torch's global settings, and restores those settings."""

import contextlib
import functools
import threading

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import torch_softmax as ts

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(301, 6)).astype(np.float32)
LABELS = (FEATURES[:, :3] + RNG.normal(size=(301, 3))).argmax(1)
FIT_CASES = {
    "single C": (FEATURES, {"C": 1.0}),
    "cross-validation": (FEATURES, {"class_weight": "balanced"}),
    "sgd": (FEATURES, {"lr": 0.1, "epochs": 2, "schedule": "cosine"}),
    "sparse": (scipy.sparse.csr_array(FEATURES.clip(min=0)), {"C": 1.0}),
    "table": (pd.DataFrame({"size": FEATURES[:, 0], "colour": np.where(FEATURES[:, 1] > 0, "red", "blue")}), {}),
    "images": (RNG.integers(255, size=(301, 5, 5), dtype=np.uint8), {"C": 0.1}),
}


class EmulatedTF32(TorchDispatchMode):
    """Rounds the operands of float32 matmuls to 10 mantissa bits while TF32 is enabled in torch, as cuBLAS does."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_matmul = operator.overloadpacket.__name__ in ("mm", "bmm", "addmm", "addmm_", "baddbmm")
        if is_matmul and args[-1].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            rounded = [((operand.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for operand in args[-2:]]
            args = (*args[:-2], *rounded)
        return operator(*args, **kwargs or {})


def get_precision_settings():
    backends = torch.backends
    return backends.fp32_precision, backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision


@pytest.fixture(autouse=True)
def reset_matmul_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul:
        backend.fp32_precision = "none"


@contextlib.contextmanager
def use_tf32():
    torch.set_float32_matmul_precision("high")
    with EmulatedTF32():
        yield


@contextlib.contextmanager
def use_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


SETTING_CONTEXTS = {
    "tf32": use_tf32,
    "meta device": lambda: torch.device("meta"),
    "float64": lambda: use_default_dtype(torch.float64),
    "bfloat16": lambda: use_default_dtype(torch.bfloat16),
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference mode": torch.inference_mode,
}


@pytest.fixture(params=SETTING_CONTEXTS)
def use_setting(request):
    """A function that returns a context manager, within which one global setting has a non-default value."""
    return SETTING_CONTEXTS[request.param]


def fit_and_predict(case_name):
    """Fit and predict on `FIT_CASES[case_name]`, and return the tensor outputs and the non-tensor outputs."""
    x, options = FIT_CASES[case_name]
    result = ts.fit(x, LABELS, device="cpu", **options)
    del result.metrics["train_seconds"]
    tensors = [result.head.weight, result.head.bias, result.predict_proba(x), result.transform(x)]
    return tensors, [result.metrics, result.evaluate(x, LABELS), result.predict(x).tolist()]


get_expected_results = functools.cache(fit_and_predict)  # must be called only under torch's default settings


@pytest.mark.parametrize("case_name", FIT_CASES)
def test_fit_and_predictions_do_not_depend_on_global_settings(use_setting, case_name):
    expected_tensors, expected_values = get_expected_results(case_name)
    with use_setting():
        actual_tensors, actual_values = fit_and_predict(case_name)
    torch.testing.assert_close(actual_tensors, expected_tensors, rtol=0, atol=0)
    assert actual_values == expected_values


def test_run_directory_is_written_and_loaded_under_any_setting(use_setting, tmp_path):
    expected = ts.fit(FEATURES, LABELS, C=1.0, device="cpu")
    with use_setting():
        ts.fit(FEATURES, LABELS, C=1.0, device="cpu", out=tmp_path / "run")
        ts.load(tmp_path / "run").save(tmp_path / "copy")
        weights = ts.load(tmp_path / "copy").weights()
    assert weights.equals(expected.weights())


def test_estimator_does_not_depend_on_global_settings(use_setting):
    expected = ts.SoftmaxRegression(device="cpu").fit(FEATURES, LABELS).predict_proba(FEATURES)
    with use_setting():
        actual = ts.SoftmaxRegression(device="cpu").fit(FEATURES, LABELS).predict_proba(FEATURES)
    np.testing.assert_array_equal(actual, expected)


def test_collinear_one_hot_features_converge_under_tf32():
    categories = torch.randint(30, (12000, 10))
    x = F.one_hot(categories, 30).flatten(1).float()
    labels = (x @ torch.randn(300, 10) + torch.randn(12000, 10)).argmax(1)
    expected = ts.fit(x, labels, C=100.0, device="cpu")
    with use_tf32():
        actual = ts.fit(x, labels, C=100.0, device="cpu")
    assert actual.metrics["steps"] == expected.metrics["steps"]
    assert torch.equal(actual.head.weight, expected.head.weight)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_float32_matmul_precision_is_restored_after_an_error(precision):
    torch.set_float32_matmul_precision(precision)
    expected = get_precision_settings()
    with pytest.raises(ValueError, match="C"):
        ts.fit(FEATURES, LABELS, C=-1.0)
    assert torch.get_float32_matmul_precision() == precision
    assert get_precision_settings() == expected


def test_inherited_precision_setting_is_still_inherited_after_fit():
    """A backend's `fp32_precision` follows `torch.backends.fp32_precision` unless it has been set explicitly."""
    torch.backends.fp32_precision = "tf32"
    ts.fit(FEATURES, LABELS, C=1.0, device="cpu")
    assert get_precision_settings() == ("tf32",) * 3
    torch.backends.fp32_precision = "ieee"
    assert get_precision_settings() == ("ieee",) * 3


def test_concurrent_fits_restore_precision_when_the_last_fit_ends():
    is_reading_labels, can_finish = threading.Event(), threading.Event()

    class BlockingLabels:
        def __array__(self, dtype=None, copy=None):
            is_reading_labels.set()
            assert can_finish.wait(timeout=60)
            return LABELS

    torch.set_float32_matmul_precision("high")
    thread = threading.Thread(target=lambda: ts.fit(FEATURES, BlockingLabels(), C=1.0, device="cpu"))
    thread.start()
    assert is_reading_labels.wait(timeout=60)
    ts.fit(FEATURES, LABELS, C=1.0, device="cpu")
    precision_while_other_fit_is_blocked = torch.get_float32_matmul_precision()
    can_finish.set()
    thread.join()
    assert precision_while_other_fit_is_blocked == "highest"
    assert torch.get_float32_matmul_precision() == "high"


def test_warnings_point_at_the_callers_line(tmp_path):
    frame = pd.DataFrame({"size": FEATURES[:, 0], "constant": 1})
    with pytest.warns(Warning) as warning_records:
        ts.fit(frame, LABELS, C=1e6, max_iter=1, out=tmp_path / "run")
        ts.load(tmp_path / "run")
        ts.SoftmaxRegression(max_iter=1).fit(FEATURES, LABELS)
    assert [warning.filename for warning in warning_records] == [__file__] * 4
