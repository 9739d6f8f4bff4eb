"""Tests of valid and corrupt files in the dense array and table formats, through `train`, `evaluate` and `predict`."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from cli_assertions import assert_single_line_error, assert_success, parse_predictions

import torch_softmax as ts
from torch_softmax.data.dataset import DataError

X = np.random.default_rng(0).normal(size=(60, 3)).round(2)
Y = X.argmax(1)


def write_dataset(file_format):
    """Write `X` and `Y` in `file_format` to the working directory, and return the path."""
    tensors = {"x": torch.from_numpy(X), "y": torch.from_numpy(Y)}
    if file_format == "directory":
        Path("d.directory").mkdir()
        np.save("d.directory/X.npy", X)
        np.save("d.directory/y.npy", Y)
    elif file_format == "npz":
        np.savez("d.npz", x_train=X, y_train=Y[:, None], x_test=X, y_test=np.eye(3)[Y])
    elif file_format == "pt":
        torch.save(tensors, "d.pt")
    elif file_format == "safetensors":
        safetensors.torch.save_file(tensors, "d.safetensors")
    else:
        np.savetxt("d.csv", np.column_stack([X, Y]), "%g", ",", header="a,b,c,y", comments="")
        pd.read_csv("d.csv").to_csv("d.tsv", sep="\t", index=False)
        pd.read_csv("d.csv").to_parquet("d.parquet")
    return f"d.{file_format}"


@pytest.mark.parametrize("file_format", ["npz", "pt", "safetensors", "directory", "csv", "tsv", "parquet"])
def test_every_format_gives_identical_model(run_cli, file_format):
    path = write_dataset(file_format)
    expected = ts.fit(X, Y, C=1.0)
    assert_success(run_cli("train", path, "--label", "y", "--C", 1))
    assert torch.equal(ts.load("runs/d").head.weight, expected.head.weight)
    metrics = json.loads(assert_success(run_cli("evaluate", "runs/d", path, "--json")))
    assert metrics["accuracy"] == expected.metrics["train_accuracy"]
    predictions = parse_predictions(run_cli("predict", "runs/d", path, "--top", 2))
    assert [int(row["class"]) for row in predictions] == expected.predict(X).tolist()
    second_probabilities = expected.predict_proba(X).sort().values[:, 1]
    assert [float(row["probability_2"]) for row in predictions] == pytest.approx(second_probabilities, abs=1e-5)


@pytest.mark.parametrize("path", ["d.npz", "d.pt", "d.safetensors", "d.parquet", "d.csv", "d/x.npy"])
@pytest.mark.parametrize(
    "contents",
    [b"", b"<!DOCTYPE html>\n<html>Not found</html>", gzip.compress(bytes(range(256)) * 9, mtime=0)[:60]],
    ids=["empty", "HTML", "truncated gzip"],
)
def test_error_for_corrupt_file_includes_its_path(run_cli, path, contents):
    Path("d").mkdir()
    Path(path).write_bytes(contents)
    data_path, _, _ = path.partition("/")
    assert_single_line_error(run_cli("train", data_path, "--label", "y"), path)


def test_pickled_objects_are_rejected(run_cli):
    np.savez("objects.npz", x=X.astype(object), y=Y)
    torch.save({"x": Path("x"), "y": Y}, "objects.pt")
    for path in "objects.npz", "objects.pt":
        assert_single_line_error(run_cli("train", path), path, "unpickling")


def test_predict_validates_input_and_does_not_overwrite_output(run_cli):
    run_cli("train", write_dataset("npz"), "--C", 1)
    np.save("narrow.npy", X[:, :2])
    assert_single_line_error(run_cli("predict", "runs/d", "narrow.npy"), "narrow.npy", "2 features", "3")
    assert_single_line_error(run_cli("predict", "runs/d", "d.npz", "--out", "d.npz"), "already exists")
    assert_single_line_error(run_cli("predict", "runs/none", "d.npz"), "no such run")
    assert_success(run_cli("predict", "runs/d", "d.npz", "--out", "p.csv"))
    assert Path("p.csv").read_text() == assert_success(run_cli("predict", "runs/d", "d.npz"))


def test_arrays_with_different_row_shape_are_rejected():
    images = np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype=np.uint8)
    with pytest.raises(DataError, match=r"\(3, 8, 8\).*\(8, 8, 3\)"):
        ts.fit(images, np.arange(40) % 2, C=1).predict(images.transpose(0, 3, 1, 2))
