"""Sparse features give the same model as dense features, and training does not convert them to dense."""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from cli_assertions import assert_single_line_error, assert_success, parse_predictions
from sklearn.datasets import dump_svmlight_file

import torch_softmax as ts
from torch_softmax.data.dataset import DataError
from torch_softmax.training import device_dataset, logits

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def make_bag_of_words(row_count=200, feature_count=60, words_per_row=6, class_count=3):
    """Return CSR features and linearly separable labels. The first two columns and the last are empty."""
    rng = np.random.default_rng(0)
    row_indices = np.arange(row_count).repeat(words_per_row)
    column_indices = rng.integers(2, feature_count - 1, len(row_indices))
    values = rng.integers(1, 9, len(row_indices)) / 4
    x = scipy.sparse.coo_array((values, (row_indices, column_indices)), (row_count, feature_count))
    return x.tocsr(), (x @ rng.normal(size=(feature_count, class_count))).argmax(1)


X, Y = make_bag_of_words()
SPARSE_CONVERTERS = {
    "csr_array": lambda x: x,
    "csc_matrix": scipy.sparse.csc_matrix,
    "lil_array": scipy.sparse.lil_array,
    "torch_csr": lambda x: torch.from_numpy(x.toarray()).to_sparse_csr(),
    "torch_coo": lambda x: torch.from_numpy(x.toarray()).float().to_sparse(),
}


def assert_same_model(result, expected, x=X, tolerance=1e-3):
    torch.testing.assert_close(result.predict_proba(x), expected.predict_proba(X.toarray()), rtol=0, atol=tolerance)


@pytest.mark.parametrize("sparse_format", SPARSE_CONVERTERS)
def test_sparse_format_matches_dense(sparse_format):
    x = SPARSE_CONVERTERS[sparse_format](X)
    result = ts.fit(x, Y, C=1)
    expected = ts.fit(X.toarray(), Y, C=1)
    assert_same_model(result, expected, x)
    assert np.array_equal(result.predict(x), expected.predict(x))
    assert result.score(x, Y) == result.metrics["train_accuracy"] == expected.metrics["train_accuracy"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"C": 1, "standardize": True, "class_weight": "balanced", "sample_weight": np.arange(200) % 3},
        {"C": [0.1, 3], "val_fraction": 0.2},
        {"C": [0.1, 3], "val": (X[:50], Y[:50])},
        {"lr": 0.1, "epochs": 3, "batch_size": 32},
        {"lr": [0.01, 0.1], "epochs": 3, "batch_size": 0, "standardize": False},
    ],
    ids=["defaults", "standardized_and_weighted", "holdout", "validation_set", "sgd", "sgd_cross_validation"],
)
def test_sparse_fit_matches_dense_in_one_and_many_chunks(monkeypatch, settings):
    dense_settings = settings | ({"val": (X[:50].toarray(), Y[:50])} if "val" in settings else {})
    expected = ts.fit(X.toarray(), Y, **dense_settings)
    assert_same_model(ts.fit(X, Y, **settings), expected, tolerance=5e-3)

    monkeypatch.setattr(device_dataset, "MAX_CHUNK_LOGITS", 200)
    monkeypatch.setattr(logits, "MAX_CHUNK_LOGITS", 200)
    assert_same_model(ts.fit(X, Y, **settings), expected, tolerance=5e-3)
    assert_same_model(ts.fit(X.toarray(), Y, **dense_settings), expected)


def test_sgd_with_default_learning_rate_is_accurate_on_sparse_data():
    assert ts.fit(X, Y, solver="sgd", epochs=50).metrics["train_accuracy"] > 0.9


def test_input_matrix_is_not_modified():
    x = scipy.sparse.csr_array(([1.0, 2, 3, 4], [1, 0, 0, 0], [0, 2, 4]), (2, 2))  # unsorted, with a duplicate
    assert ts.fit(x, [0, 1], standardize=True).transform(x).tolist() == [[2, 1], [7, 0]]
    assert (x.data.tolist(), x.indices.tolist()) == ([1, 2, 3, 4], [1, 0, 0, 0])


def test_invalid_matrix_raises_descriptive_error():
    x = X.copy()
    x.data[x.indptr[5]] = np.nan
    with pytest.raises(DataError, match=f"row 5, column {x.indices[x.indptr[5]]} is NaN"):
        ts.fit(x, Y)
    x = X.copy()
    x.indices[3] = 10**6
    with pytest.raises(DataError, match="not a valid sparse matrix"):
        ts.fit(x, Y)
    with pytest.raises(DataError, match="same features"):
        ts.fit(X * 0, Y)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_far_below_dense_size():
    from measure import measure_peak_bytes

    x, y = make_bag_of_words(row_count=20000, feature_count=2**20)  # 84 GB as a dense float32 matrix

    def fit_and_predict():
        assert ts.fit(x, y, C=10).score(x, y) > 0.99

    fit_and_predict()
    assert measure_peak_bytes(fit_and_predict) < 300e6


@pytest.mark.parametrize("path", ["d.svm", "d.txt", "d", "d.libsvm.gz", "d.npz", "d.pt", "d.directory"])
def test_cli_reads_sparse_file_format(run_cli, path):
    if path == "d.npz":
        np.savez(path, format="csr", shape=X.shape, data=X.data, indices=X.indices, indptr=X.indptr, y=Y)
    elif path == "d.pt":
        torch.save({"x": SPARSE_CONVERTERS["torch_csr"](X), "y": torch.from_numpy(Y)}, path)
    elif path == "d.directory":
        Path(path).mkdir()
        scipy.sparse.save_npz("d.directory/x.npz", X)
        np.save("d.directory/y.npy", Y)
    else:
        with (gzip.open if path.endswith(".gz") else open)(path, "wb") as file:
            dump_svmlight_file(X.toarray(), Y, file, comment="words")
    assert_success(run_cli("train", path, "--C", 1, "--out", "run"))
    expected = ts.fit(X, Y, C=1)
    predictions = parse_predictions(run_cli("predict", "run", path))
    assert [int(line["class"]) for line in predictions] == expected.predict(X).tolist()
    metrics = json.loads(assert_success(run_cli("evaluate", "run", path, "--json")))
    assert metrics["log_loss"] == pytest.approx(expected.metrics["train_log_loss"], rel=1e-5)


def test_matrix_without_labels_is_accepted_by_predict_but_rejected_by_train(run_cli):
    scipy.sparse.save_npz("x.npz", X)
    assert_single_line_error(run_cli("train", "x.npz"), "no labels", "y.npy")
    ts.fit(X, Y, C=1, out="run")
    assert len(parse_predictions(run_cli("predict", "run", "x.npz"))) == 200


def test_svmlight_accepts_comments_qid_and_irregular_whitespace(run_cli):
    Path("t.svm").write_text("\ufeff# note\r\n+1 qid:3 1:0.5  3:2e0 # one\r\n\r\n-1\t2:1\t\n-1\n")
    assert_success(run_cli("train", "t.svm", "--C", 1))
    result = ts.load("runs/t")
    assert result.classes == ["+1", "-1"]
    assert result.transform("t.svm").tolist() == [[0, 0.5, 0, 2], [0, 0, 1, 0], [0, 0, 0, 0]]
    Path("new.svm").write_text("1:1\n0 1:2 9:5\n")
    with pytest.warns(UserWarning, match="ignored 1 value beyond the model's last index, 3"):
        assert result.transform("new.svm").tolist() == [[0, 1, 0, 0], [0, 2, 0, 0]]


@pytest.mark.parametrize(
    "line, message",
    [("1 3:", "row 2"), ("1 3:x", "row 2"), ("1 -3:1", "row 2"), ("1,2 3:1", "several"), ("1 9999999999:1", "limit")],
    ids=["missing_value", "non_numeric_value", "negative_index", "multiple_labels", "index_too_large"],
)
def test_invalid_svmlight_line_raises_descriptive_error(run_cli, line, message):
    Path("t.svm").write_text(f"0 1:1\n{line}\n")
    assert_single_line_error(run_cli("train", "t.svm"), "t.svm", message)
