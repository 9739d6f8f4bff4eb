"""`predict` writes a valid CSV with one row for each input row."""

from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from cli_assertions import assert_single_line_error, assert_success, parse_predictions
from PIL import Image

import torch_softmax as ts
from torch_softmax.data.dataset import DataError

X = np.array([[0, 0], [1, 0], [0, 1], [5, 5], [6, 5], [5, 6]])
Y = ["low"] * 3 + ["high"] * 3


@pytest.fixture
def trained_run(run_cli):
    """A run in runs/t that was trained on `X`, as the columns a and b, and `Y`."""
    Path("t.csv").write_text("a,b,y\n" + "".join(f"{a},{b},{y}\n" for (a, b), y in zip(X, Y)))
    assert_success(run_cli("train", "t.csv", "--label", "y", "--C", 1))


def test_empty_row_is_imputed_and_predicted(run_cli, trained_run):
    Path("new.csv").write_text("a,b\n0,0\n,\n\n5,5\n")
    cli_result = run_cli("predict", "runs/t", "new.csv")
    rows = parse_predictions(cli_result)
    assert [(row["row"], row["class"]) for row in rows] == [("1", "low"), ("2", "high"), ("3", "high")]
    _, _, stderr = cli_result
    assert "median: 1 in 'a', 1 in 'b'" in stderr


def test_empty_row_has_no_class_if_model_cannot_impute(run_cli):
    result = ts.fit(X, Y, C=1, out="run")
    Path("new.csv").write_text("0,0\n,\n5,5\n")
    cli_result = run_cli("predict", "run", "new.csv", "--top", 2, "--all-classes")
    rows = parse_predictions(cli_result)
    assert [(row["row"], row["class"]) for row in rows] == [("1", "low"), ("2", ""), ("3", "high")]
    assert list(rows[1].values())[2:] == [""] * 6
    _, _, stderr = cli_result
    assert "no class to 1 empty row" in stderr
    with pytest.raises(DataError, match="row 2 is empty"):
        result.predict("new.csv")


def test_empty_cells_of_single_column_table_are_predicted(run_cli):
    Path("t.csv").write_text("a,y\n0,low\n1,low\n5,high\n7,high\n")
    assert_success(run_cli("train", "t.csv", "--label", "y", "--C", 1))
    Path("new.csv").write_text('a\n0\n\n""\n9\n\n')
    rows = parse_predictions(run_cli("predict", "runs/t", "new.csv"))
    assert [row["class"] for row in rows] == ["low", "high", "high", "high"]


def test_predict_rejects_ragged_rows_and_non_numeric_cells(run_cli, trained_run):
    Path("new.csv").write_text("note,a,b\nx,0,0\ny, z,5,5\n")
    assert_single_line_error(run_cli("predict", "runs/t", "new.csv"), "row 2 has 4 cells")
    Path("new.csv").write_text("a,b\n0,0\nfive,5\n")
    assert_single_line_error(run_cli("predict", "runs/t", "new.csv"), "row 2, column 'a' is 'five'")


def test_id_and_all_classes_flags_add_columns(run_cli, trained_run):
    Path("new.csv").write_text('key;B;a\n007;5,5;5\n"x;=1";0;0\n=2;0;0\n')
    rows = parse_predictions(run_cli("predict", "runs/t", "new.csv", "--id", "key", "--all-classes"))
    assert list(rows[0]) == ["input", "row", "key", "class", "probability", "p(high)", "p(low)"]
    assert [row["key"] for row in rows] == ["007", "x;=1", "'=2"]
    probabilities = [[float(row["p(high)"]), float(row["p(low)"])] for row in rows]
    np.testing.assert_allclose(probabilities, ts.load("runs/t").predict_proba("new.csv"), rtol=1e-5)
    assert_single_line_error(run_cli("predict", "runs/t", "new.csv", "--id", "name"), "no column called 'name'")
    np.save("x.npy", X)
    assert_single_line_error(run_cli("predict", "runs/t", "x.npy", "--id", "key"), "not a table")


def test_class_names_are_escaped_as_single_text_cells(run_cli):
    expected_cells = {
        "c\r=2+2": "c\r=2+2",
        "+": "+",
        "-": "-",
        "-1.5": "-1.5",
        'a "b", c': 'a "b", c',
        "@x": "'@x",
        "-A1": "'-A1",
    }
    np.save("x.npy", np.eye(len(expected_cells)))
    ts.fit(np.eye(len(expected_cells)), list(expected_cells), C=100, out="run")
    cli_result = run_cli("predict", "run", "x.npy")
    assert [row["class"] for row in parse_predictions(cli_result)] == list(expected_cells.values())
    assert ',"c\r=2+2",' in assert_success(cli_result)


def test_predictions_are_equal_for_a_directory_a_list_of_paths_and_pil_images(tmp_path):
    images = [Image.new("RGB", (8, 8), (red, 0, 255 - red)) for red in (0, 20, 235, 255)]
    labels = ["blue", "blue", "red", "red"]
    paths = [tmp_path / label / f"{index}.png" for index, label in enumerate(labels)]
    for path, image in zip(paths, images):
        path.parent.mkdir(exist_ok=True)
        image.save(path)
    result = ts.fit(tmp_path, C=1)
    expected = result.predict_proba(tmp_path)
    assert torch.equal(result.predict_proba(paths), expected)
    assert torch.equal(result.predict_proba(images), expected)
    assert torch.equal(ts.fit(images, labels, C=1).predict_proba(images), expected)
    assert result.predict(images[3]).tolist() == result.predict(str(paths[3])).tolist() == ["red"]
    assert result.score(images, labels) == result.score(tmp_path) == 1


def test_int64_id_is_not_rounded_if_its_column_contains_a_null(run_cli, trained_run):
    pyarrow.parquet.write_table(pyarrow.table({"id": [2**60 + 1, None], "a": [0, None], "b": [1, 2]}), "new.parquet")
    rows = parse_predictions(run_cli("predict", "runs/t", "new.parquet", "--id", "id"))
    assert [row["id"] for row in rows] == [str(2**60 + 1), ""]
