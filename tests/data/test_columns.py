"""Tests of how training infers a table's recipe, and how that recipe encodes later tables."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors
import torch
from cli_assertions import assert_single_line_error, assert_success, parse_predictions

import torch_softmax as ts
from torch_softmax.data.dataset import DataError
from torch_softmax.data.tables import feature_encoding

pytestmark = pytest.mark.filterwarnings("ignore:.*`kinds`", "ignore:.*with no label")
ROW_COUNT = 120


@pytest.fixture
def birds():
    """A table with a column of every kind, missing cells and a rare category. Its label is "kind"."""
    rng = np.random.default_rng(0)
    kind = np.repeat(["gull", "tern"], ROW_COUNT // 2)
    frame = pd.DataFrame(
        {
            "Id": np.arange(1, ROW_COUNT + 1),
            "mass": (rng.normal(size=ROW_COUNT) + 2 * (kind == "gull")).round(2),
            "island": rng.choice(["Skye", "Mull"], ROW_COUNT),
            "seen": (np.datetime64("2021-01-01") + rng.integers(900, size=ROW_COUNT)).astype(str),
            "note": [f"ringed by the {n}th volunteer" for n in range(ROW_COUNT)],
            "ring": [f"R{n:03}" for n in rng.permutation(ROW_COUNT)],
            "country": "UK",
            "kind": kind,
        }
    )
    frame.loc[[3, 70], "mass"] = np.nan
    frame.loc[[5, 6], "island"] = None
    frame.loc[9, "island"] = "Iona"
    return frame


def get_column_kinds(result):
    """Return a dict that maps each column's name to its kind, or to `Column.reason` if the column is ignored."""
    return {column.name: column.reason or column.kind for column in result.recipe.columns}


def test_train_infers_and_prints_column_kinds(run_cli, birds):
    birds.to_csv("birds.csv", index=False)
    output = assert_success(run_cli("train", "birds.csv", "--label", "kind"))
    assert output.splitlines()[:5] == [
        "Numbers: mass.",
        "Categories: island (4).",
        "Dates: seen.",
        "Missing cells filled in: mass.",
        "Ignored: Id (names or identifiers), note (free text), ring (names or identifiers), country (constant).",
    ]
    result = ts.load("runs/birds")
    weights = result.weights()
    assert list(weights.columns) == ["gull", "tern"]
    assert list(weights.index[:7]) == [
        "mass",
        "mass (missing)",
        "island (missing)",
        "island = Mull",
        "island = Skye",
        "island (other)",
        "seen (years)",
    ]
    assert weights["gull"].idxmax() == "mass"
    with safetensors.safe_open("runs/birds/model.safetensors", "pt") as file:
        assert file.metadata()["format_version"] == "2"


def test_files_and_data_frames_give_identical_models(birds, tmp_path):
    birds.to_csv(tmp_path / "birds.csv", index=False)
    birds.to_parquet(tmp_path / "birds.parquet")
    expected = ts.fit(tmp_path / "birds.csv", "kind").predict_proba(birds)
    typed_frame = birds.astype({"island": "category", "seen": "datetime64[s]", "mass": "Float64"})
    for source in tmp_path / "birds.parquet", birds, typed_frame, pa.table(birds):
        result = ts.fit(source, "kind")
        for new_data in source, tmp_path / "birds.csv", birds.rename(columns=str.upper).iloc[:, ::-1]:
            assert torch.equal(result.predict_proba(new_data), expected)
    assert torch.equal(ts.fit(birds.drop(columns="kind"), birds["kind"]).predict_proba(birds), expected)
    assert torch.equal(result.head.predict_proba(result.transform(birds)), expected)


def test_fit_warns_of_ignored_columns(birds):
    with pytest.warns(UserWarning, match=r"Id \(names or identifiers\), ring"):
        ts.fit(birds, "kind", kinds={"note": "ignore"})


def test_recipe_depends_only_on_training_rows_with_label_and_positive_weight(birds):
    extra_rows = birds.iloc[:70].assign(mass=1000.0, island="Eigg")
    expected = ts.fit(birds, "kind", C=1).recipe
    weights = np.repeat([1, 0], [ROW_COUNT, 70])
    assert ts.fit(pd.concat([birds, extra_rows]), "kind", C=1, sample_weight=weights).recipe == expected
    assert ts.fit(pd.concat([birds, extra_rows.assign(kind=None)]), "kind", C=1).recipe == expected
    with pytest.warns(UserWarning, match="new or rare categories are encoded as 'other': 70 in 'island'"):
        assert ts.fit(birds, "kind", val=extra_rows, test=extra_rows).recipe == expected


def test_missing_cells_are_filled_and_unseen_categories_are_encoded_as_other(birds):
    result = ts.fit(birds[["mass", "island", "kind"]], "kind", C=1)
    new_data = pd.DataFrame({"mass": ["1.5", "?", None, "NA"], "island": ["Mull", " SKYE", "Eigg", "NULL"]})
    median = np.sort(birds["mass"].dropna())[59]
    with pytest.warns(UserWarning, match="1 in 'island'"):
        features = result.transform(new_data)
    expected = [[1.5, 0, 0, 1, 0, 0], [median, 1, 0, 0, 1, 0], [median, 1, 0, 0, 0, 1], [median, 1, 1, 0, 0, 0]]
    np.testing.assert_allclose(features, expected, rtol=1e-6)


def test_new_files_use_saved_kinds_and_decimal_mark(run_cli):
    Path("t.csv").write_text("code;size;y\n" + "01;1,25;a\n1;2,5;b\nX;3,75;c\n" * 4)
    assert_success(run_cli("train", "t.csv", "--label", "y", "--C", 1))
    Path("new.csv").write_text("code;size\n01;1,250\n1;2\n")
    assert ts.load("runs/t").transform("new.csv").tolist() == [[1, 0, 0, 1.25], [0, 1, 0, 2]]


def test_kind_flags_override_inferred_kinds_and_can_be_repeated(run_cli, birds):
    birds.assign(zip=np.tile([10115, 80331, 20095], 40)).to_csv("t.csv", index=False)
    flags = ["--ignore", "seen", "--ignore", "ISLAND", "--category", "zip", "--number", "Id"]
    assert_success(run_cli("train", "t.csv", "--label", "kind", *flags))
    kinds = get_column_kinds(ts.load("runs/t"))
    assert [kinds[name] for name in ("seen", "island", "zip", "Id")] == ["as asked", "as asked", "category", "number"]
    assert_single_line_error(run_cli("train", "t.csv", "--label", "kind", "--ignore", "p", "--date", "q"), "'p', 'q'")
    assert_single_line_error(run_cli("train", "t.csv", "--label", "kind", "--ignore", "zip", "--date", "zip"), "both")
    with pytest.raises(ValueError, match="'category'.*'factor'"):
        ts.fit(birds, "kind", kinds={"island": "factor"})


@pytest.mark.parametrize(
    "column_name, values, expected_kind",
    [
        ("", [f"car {n}" for n in range(40)], "row names"),
        ("Unnamed: 0", np.arange(40) * 3, "a row counter"),
        ("sample", np.arange(1040, 1000, -1), "a row counter"),
        ("PassengerId", np.arange(40) * 17, "names or identifiers"),
        ("store_id", np.arange(40) % 4, "category"),
        ("year", np.arange(1980, 2020), "number"),
        ("price", np.arange(40) ** 2, "number"),
        ("lipid", np.arange(40) ** 2, "number"),
        ("children", ["0", "1", "2", "3+"] * 10, "category"),
        ("smokes", ["TRUE", "false", "", "True"] * 10, "number"),
        ("spare", [""] * 40, "empty"),
    ],
    ids=[
        "unnamed text column",
        "unnamed pandas index",
        "consecutive integers",
        "unique IDs",
        "repeated IDs",
        "consecutive years",
        "non-consecutive integers",
        "name that ends in the letters id",
        "few distinct numbers and one text value",
        "booleans",
        "empty cells",
    ],
)
def test_kind_is_inferred_from_name_and_values(tmp_path, column_name, values, expected_kind):
    pd.DataFrame({column_name: values, "a": np.arange(40) % 7, "y": np.arange(40) // 20}).to_csv(
        tmp_path / "t.csv", index=False
    )
    assert get_column_kinds(ts.fit(tmp_path / "t.csv", "y", C=1))[column_name] == expected_kind


def test_row_counter_is_used_if_it_is_the_only_feature():
    frame = pd.DataFrame({"dose": np.arange(40), "y": np.arange(40) // 20})
    assert ts.fit(frame, "y").score(frame) == 1


def test_one_error_names_every_invalid_column(run_cli, birds):
    birds = birds.assign(wing=birds["mass"] + 1, tail=birds["mass"]).astype({"mass": object})
    birds.loc[10, "mass"] = "<0.1"
    birds.loc[20, "seen"] = "2021-02-30"
    birds.loc[30, "wing"] = np.inf
    birds.to_csv("t.csv", index=False)
    expected_errors = (
        "row 11, column 'mass' is '<0.1'",
        "row 21, column 'seen' is '2021-02-30'",
        "row 31, column 'wing' is inf",
    )
    assert_single_line_error(run_cli("train", "t.csv", "--label", "kind"), *expected_errors)
    assert_success(
        run_cli("train", "t.csv", "--label", "kind", "--number", "mass", "--date", "seen", "--ignore", "wing")
    )
    assert len(parse_predictions(run_cli("predict", "runs/t", "t.csv"))) == ROW_COUNT
    birds.drop(columns=["mass", "tail"]).to_csv("new.csv", index=False)
    assert_single_line_error(run_cli("predict", "runs/t", "new.csv"), "no column called 'mass', 'tail'")


@pytest.mark.parametrize(
    "date_format",
    ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%m/%d/%Y %I:%M %p", "%Y-%m-%dT%H:%MZ"],
)
def test_unambiguous_date_formats_give_identical_features(birds, date_format):
    birds = birds[["seen", "kind"]]
    reformatted = birds.assign(seen=pd.to_datetime(birds["seen"]).dt.strftime(date_format))
    expected = ts.fit(birds, "kind", C=1).transform(birds)
    result = ts.fit(reformatted, "kind", C=1)
    assert torch.equal(result.transform(birds), expected)
    for row_index in range(8):  # a single date may not determine the order of day and month
        assert torch.equal(result.transform(reformatted.iloc[[row_index]]), expected[[row_index]])


def test_ambiguous_dates_require_day_first_option():
    frame = pd.DataFrame({"when": [f"01/{month:02}/2024" for month in range(1, 13)], "y": [0] * 6 + [1] * 6})
    with pytest.raises(DataError, match="row 1, column 'when' is 01/02/2024.*--day-first"):
        ts.fit(frame, "y")
    for day_first, expected_days in (True, 31), (False, 1):
        first, second = ts.fit(frame, "y", day_first=day_first).transform(frame)[:2, 0]
        assert (second - first) * 365.2425 == pytest.approx(expected_days, abs=1e-3)


def test_date_features_encode_weekday_hour_and_season():
    timestamps = pd.Series(pd.date_range("2020-01-01", periods=400, freq="31h"))
    for labels in timestamps.dt.day_of_week >= 5, timestamps.dt.hour < 12, timestamps.dt.month <= 6:
        assert ts.fit(timestamps.to_frame("when"), labels).metrics["val_accuracy"] > 0.9


def test_matching_columns_by_position_warns(run_cli):
    x = np.random.default_rng(0).normal(size=(40, 2)).round(2)
    frame = pd.DataFrame(x, columns=["a", "b"])
    array_model = ts.fit(x, x.argmax(1), C=1, out="run")
    frame_model = ts.fit(frame.assign(c=["p", "q"] * 20), x.argmax(1), C=1)
    frame.to_csv("t.csv")
    exit_code, _, _ = run_cli("predict", "run", "t.csv")
    assert exit_code == 0
    with pytest.warns(UserWarning, match="no names.*by position: 'a', 'b'"):
        assert np.array_equal(array_model.predict(frame), array_model.predict(x))
    with pytest.warns(UserWarning, match="by position: 'a', 'b', 'c'"):
        assert frame_model.predict([[3, 0, "p"], [0, 3, None]]).tolist() == [0, 1]
    with pytest.raises(DataError, match="2 columns can only match by position, but the model takes 3"):
        frame_model.predict(x)
    with pytest.raises(DataError, match="row 0, column 1 is NaN"):
        ts.fit(frame, x.argmax(1), C=1).predict(np.array([[0, np.nan]]))
    with safetensors.safe_open("run/model.safetensors", "pt") as file:
        assert file.metadata()["format_version"] == "1"
        assert "levels" not in json.loads(file.metadata()["recipe"])


def test_high_cardinality_category_is_encoded_sparsely(monkeypatch):
    rng = np.random.default_rng(0)
    town = rng.integers(100, size=1000)
    frame = pd.DataFrame({"town": town.astype(str), "time": 1.7e9 + 1e3 * rng.normal(size=1000)})
    frame = frame.assign(town="t" + frame["town"], y=(town % 2) * 2e3 + frame["time"] > 1.7e9 + 1e3)
    expected = ts.fit(frame, "y", C=1, standardize="auto").predict_proba(frame)
    monkeypatch.setattr(feature_encoding, "SPARSE_THRESHOLD_CELLS", 0)
    monkeypatch.setattr(feature_encoding, "check_size", lambda *_: pytest.fail("the features were made dense"))
    with warnings.catch_warnings(action="error"):
        probabilities = ts.fit(frame, "y", C=1, standardize="auto").predict_proba(frame)
    torch.testing.assert_close(probabilities, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "cells",
    [["950", "1.2K", "15K", "3.4K"], ["1", "1A", "2A", "3A"], ["5%", "0.05", "10%", "50%"], ["1", "1-", "2", "2-"]],
    ids=["K for thousands", "letter suffix", "percent sign", "trailing minus"],
)
def test_suffix_on_only_some_cells_is_not_a_unit(cells):
    frame = pd.DataFrame({"a": cells * 3, "y": [0, 1] * 6})
    assert get_column_kinds(ts.fit(frame, "y", C=1))["a"] == "category"


def test_new_data_cannot_change_day_month_order():
    result = ts.fit(pd.DataFrame({"when": ["01/06/2024", "25/07/2024"], "y": [0, 1]}), "y", C=1)
    with pytest.raises(DataError, match="row 1, column 'when' is '03/13/2024'"):
        result.predict(pd.DataFrame({"when": ["01/06/2024", "03/13/2024"]}))


@pytest.mark.parametrize(
    "cells",
    [["20/04/68", "20/04/69"], ["2023-01-01 10:00:00 UTC", "2024-01-01 10:00:00 UTC"]],
    ids=["two-digit years", "UTC suffix"],
)
def test_dates_one_year_apart_give_year_features_that_differ_by_one(cells):
    frame = pd.DataFrame({"when": cells, "y": [0, 1]})
    first, second = ts.fit(frame, "y", C=1).transform(frame)[:, 0]
    assert second - first == pytest.approx(1, abs=0.01)


def test_reason_for_ignoring_mostly_numeric_column_suggests_number_flag():
    frame = pd.DataFrame({"lab": ["<0.1"] * 8 + [f"{n}.5" for n in range(32)], "a": range(0, 80, 2), "y": [0, 1] * 20})
    assert "'<0.1', which --number" in get_column_kinds(ts.fit(frame, "y", C=1))["lab"]


def test_integer_column_names_are_accepted():
    frame = pd.DataFrame([[0.5, 7, False], [1.5, 9, False], [4.5, 8, True], [5.5, 6, True]])
    result = ts.fit(frame, 2, kinds={1: "ignore"}, C=1, val=(frame, 2), class_weight={0: 1, 1: 2})
    assert result.feature_names == ["0"]
    assert result.score(frame, [0, 0, 1, 1]) == 1


def test_fit_accepts_sparse_validation_table_with_dense_training_table(birds, monkeypatch):
    birds = birds.assign(town=[f"t{n % 40}" for n in range(ROW_COUNT)])[["town", "kind"]]
    monkeypatch.setattr(feature_encoding, "SPARSE_THRESHOLD_CELLS", 50 * ROW_COUNT)
    assert ts.fit(birds, "kind", val=pd.concat([birds] * 2)).metrics["val_rows"] == 2 * ROW_COUNT
