"""Tests of how labels become classes: parsing, matching to saved classes, missing labels and invalid label columns."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from cli_assertions import assert_single_line_error, assert_success, parse_predictions

import torch_softmax as ts


def write_csv(file_name, labels, repeat_count=3):
    """Write a table with a feature "a" and a label "y", which has `repeat_count` rows for each of `labels`."""
    lines = [f"{index}.5,{label}" for index, label in enumerate(labels)] * repeat_count
    Path(file_name).write_text("a,y\n" + "\n".join(lines) + "\n", encoding="utf-8")


@pytest.mark.parametrize(
    "labels, expected_classes",
    [
        (["0", "10", "-2"], [-2, 0, 10]),
        (["4.1", "4.10", "4.2"], ["4.1", "4.10", "4.2"]),
        (["007", "7"], ["007", "7"]),
        (["1.0", "2.0"], ["1.0", "2.0"]),
        (["+1", "1.0", "-1.000e+00"], [-1, 1]),
        (["TRUE", "FALSE"], ["FALSE", "TRUE"]),
        (["caf\u00e9", "cafe\u0301", "tea"], ["caf\u00e9", "tea"]),
        (["None", "Mild"], ["Mild", "None"]),
        (["EU", "AS", "AF", "NA"], ["AF", "AS", "EU", "NA"]),
        (["!", ".", "?"], ["!", ".", "?"]),
    ],
    ids=[
        "integers",
        "section numbers",
        "leading zeros",
        "integral floats",
        "two spellings and an exponent",
        "booleans",
        "composed and decomposed accents",
        "None among words",
        "NA among two-letter codes",
        "question mark among punctuation",
    ],
)
def test_csv_labels_become_expected_classes(run_cli, labels, expected_classes):
    write_csv("t.csv", labels)
    assert_success(run_cli("train", "t.csv", "--label", "y", "--C", 1))
    assert ts.load("runs/t").classes == expected_classes
    assert ts.load("runs/t").evaluate("t.csv")["rows"] == 3 * len(labels)


def test_labels_in_new_files_match_saved_classes(run_cli):
    write_csv("t.csv", ["310.0", "275.50", "V12"])
    assert_success(run_cli("train", "t.csv", "--label", "y", "--C", 100))
    predictions = parse_predictions(run_cli("predict", "runs/t", "t.csv"))
    assert [row["class"] for row in predictions[:3]] == ["310.0", "275.50", "V12"]
    for labels in ["310.0", "275.50"], ["310", "275.5", "v12"]:
        write_csv("new.csv", labels)
        assert json.loads(assert_success(run_cli("evaluate", "runs/t", "new.csv", "--json")))["accuracy"] == 1
    write_csv("new.csv", ["310.0", "V13"])
    assert_single_line_error(run_cli("evaluate", "runs/t", "new.csv"), "row 2", "'V13'", "not a training class")


@pytest.mark.parametrize("missing_token", ["", "NA", "NULL", "\\N", "?", "nan", "None"])
def test_csv_rows_with_missing_label_are_ignored(run_cli, missing_token):
    write_csv("t.csv", [0, 1, missing_token, 2])
    exit_code, _, stderr = run_cli("train", "t.csv", "--label", "y", "--C", 1)
    assert exit_code == 0
    assert "ignored 3 rows with no label" in stderr
    assert "row 3" in stderr
    assert ts.load("runs/t").classes == [0, 1, 2]
    _, stdout, stderr = run_cli("evaluate", "runs/t", "t.csv", "--json")
    assert json.loads(stdout)["rows"] == 9
    assert "ignored 3 rows" in stderr


LABEL_CONTAINERS = {
    "NaN in a list": ["a", "b", float("nan"), "a", "b"],
    "None in a list": [0, 1, None, 0, 1],
    "text 'nan' in a string array": np.array(["a", "b", np.nan, "a", "b"]),
    "floats": np.array([0, 1, np.nan, 0, 1]),
    "masked": np.ma.masked_equal([0, 1, 9, 0, 1], 9),
    "nullable": pd.Series([0, 1, pd.NA, 0, 1], dtype="Int64"),
    "strings": pd.Series(["a", "b", pd.NA, "a", "b"], dtype="string"),
    "categorical": pd.Categorical(["a", "b", None, "a", "b"]),
    "Arrow": pa.array(["a", "b", None, "a", "b"]),
}


@pytest.mark.parametrize("container_name", LABEL_CONTAINERS)
def test_missing_labels_are_ignored_in_every_container(container_name):
    x = np.array([[0.0], [1], [50], [0.2], [1.2]])
    with pytest.warns(UserWarning, match="ignored 1 row with no label.*row 2"):
        result = ts.fit(x, LABEL_CONTAINERS[container_name], C=1)
    assert result.classes in (["a", "b"], [0, 1])
    assert torch.equal(result.head.weight, ts.fit(x[[0, 1, 3, 4]], [0, 1, 0, 1], C=1).head.weight)


def test_fit_normalizes_unicode_labels():
    assert ts.fit([[0], [1], [2]], ["\u00e9", "e\u0301", "z"], C=1).classes == ["z", "\u00e9"]


@pytest.mark.parametrize(
    "labels, expected_message",
    [
        ([f"{n / 7}" for n in range(30)], "continuous value"),
        ([f"r{n}" for n in range(30)], "an ID"),
        (["ash", "oak", "Ash"], "letter case"),
        (["", "NA"], "no row has a label"),
    ],
    ids=["continuous values", "unique strings", "differing letter case", "all missing"],
)
def test_invalid_label_column_is_rejected(run_cli, labels, expected_message):
    write_csv("t.csv", labels, repeat_count=1)
    assert_single_line_error(run_cli("train", "t.csv", "--label", "y"), expected_message)


def test_fit_accepts_arrays_with_one_row_per_class():
    x = torch.eye(20)
    assert ts.fit(x, torch.arange(20)).score(x, torch.arange(20)) == 1


def test_class_with_single_row_causes_warning(run_cli):
    Path("t.csv").write_text("a,y\n" + "1,ash\n2,oak\n" * 10 + "30,Total\n")
    _, _, stderr = run_cli("train", "t.csv", "--label", "y", "--C", 1)
    assert "warning: t.csv: only row 21 has the class 'Total'" in stderr
