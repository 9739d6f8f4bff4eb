"""Tests that every record of a delimited text file is read correctly, or that an error names the invalid one."""

import bz2
import csv
import gzip
import io
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_assertions import assert_single_line_error, assert_success, parse_predictions

import torch_softmax as ts
from torch_softmax.data import files, read_dataset
from torch_softmax.data.dataset import DataError, ReadOptions
from torch_softmax.data.recipe import Recipe
from torch_softmax.data.tables import csv_reader

CSV_TEXT = "width,height,kind\n1.5,1200.25,ash\n-2,3,oak\n0.125,4,ash\n"
EXPECTED_X = [[1.5, 1200.25], [-2, 3], [0.125, 4]]


@pytest.fixture(params=["single pass", "chunked"])
def read_table(request, tmp_path, monkeypatch):
    """A function that writes `text` to a file and reads it as `train` does.

    The "chunked" variant lowers the size thresholds, so that a small file is read like a large one.
    """
    if request.param == "chunked":
        monkeypatch.setattr(csv_reader, "CHUNKING_MIN_BYTES_PER_COLUMN", 0)
        monkeypatch.setattr(files, "CHUNK_BYTES", 1)
        monkeypatch.setattr(files, "MIN_MMAP_BYTES", 1)

    def write_and_read(text, label="kind", file_name="t[1].csv", **options):
        path = tmp_path / file_name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_dataset(path, ReadOptions(Recipe(label=label), **options))

    return write_and_read


DIALECT_CASES = {
    "plain": CSV_TEXT,
    "BOM and CRLF": "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
    "CR line endings": CSV_TEXT.replace("\n", "\r"),
    "mixed line endings": CSV_TEXT.replace("\n", "\r\n", 2),
    "no trailing newline": CSV_TEXT.strip(),
    "decimal commas": CSV_TEXT.replace(",", ";").replace(".", ","),
    "points as thousands separators": CSV_TEXT.replace(",", "\t").replace(".", ",").replace("1200", "1.200"),
    "commas as thousands separators": CSV_TEXT.replace("1200.25", '"1,200.25"'),
    "spaces as thousands separators": CSV_TEXT.replace(",", ";").replace(".", ",").replace("1200", "1\u00a0200"),
    "accounting format": CSV_TEXT.replace("1.5", "$1.50").replace("-2", "($2.00)").replace("0.125", "$0.125"),
    "units": "width,height,kind\n1.5 m,1200.25m,ash\n−2 m,3m,oak\n0.125 m,4m,ash\n",
    "title": "Trees of the park\n\n" + CSV_TEXT,
    "title containing the separator": "Trees; kind and size\n" + CSV_TEXT.replace(",", ";").replace(".", ","),
    "title equal to a column name": "kind,,\n,,\n" + CSV_TEXT + "\n  \n",
    "Excel separator hint": "sep=;\n" + CSV_TEXT.replace(",", ";"),
    "trailing separator on all lines": CSV_TEXT.replace("\n", ",\n").replace("kind", " KIND ").replace("oak", " oak"),
    "trailing separator on records": CSV_TEXT.replace("h\n", "h,\n").replace("k\n", "k,\n"),
    "pandas' index": "".join(f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(CSV_TEXT.splitlines())),
    "R's write.table": '"width" "height" "kind"\n"a b" 1.5 1200.25 "ash"\n"c" -2 3 "oak"\n"d" 0.125 4 "ash"\n',
    "aligned by spaces": "  width  height kind\n    1.5 1200.25 ash\n     -2       3 oak \n  0.125       4 ash\n",
    "runs of tabs": CSV_TEXT.replace(",", "\t").replace("-2", "-2\t\t"),
    "pipes": CSV_TEXT.replace(",", " | "),
}


@pytest.mark.parametrize("case_name", DIALECT_CASES)
def test_common_dialects_give_identical_data(read_table, case_name, recwarn):
    data = read_table(DIALECT_CASES[case_name])
    messages = [str(warning.message).partition(": ")[2] for warning in recwarn]
    assert messages == (["ignored 1 line above the table"] if "title" in case_name or "hint" in case_name else [])
    assert data.x.tolist() == EXPECTED_X
    assert data.y.tolist() == ["ash", "oak", "ash"]
    assert data.recipe.get_feature_names() == ["width", "height"]


@pytest.mark.parametrize(
    "file_name, compress",
    [("t.data", bytes), ("T.CSV.GZ", gzip.compress), ("t.tsv.bz2", bz2.compress), ("fold=1/t.csv", bytes)],
)
def test_csv_is_read_regardless_of_suffix_compression_and_directory(read_table, file_name, compress):
    assert read_table(compress(CSV_TEXT.encode()), file_name=file_name).x.tolist() == EXPECTED_X


def test_parquet_partition_directory_and_pandas_index_do_not_become_features(read_table):
    contents = pd.read_csv(io.StringIO(CSV_TEXT)).set_axis([7, 3, 5]).to_parquet()
    assert read_table(contents, file_name="fold=1/t.parquet").x.tolist() == EXPECTED_X


def test_consecutive_tabs_late_in_file_are_read_as_one_separator(read_table):
    """The tabs come after the records from which the dialect is detected. The space in "red oak" is not a separator."""
    text = "a\tb\tkind\n" + "1\t2\tred oak\n3\t5\tash\n" * 40 + "7\t\t9\tash\n"
    data = read_table(text)
    assert data.x[-1].tolist() == [7, 9]
    assert data.y[0] == "red oak"


def make_records(row_count):
    return [f"{n % 7}.5,note {n % 3},{'ash' if n % 2 else 'oak'}" for n in range(row_count)]


def make_csv(row_count, replacements):
    """Return a CSV table of `row_count` rows, where `replacements` maps a one-based row number to its line."""
    lines = make_records(row_count)
    for row_number, line in replacements.items():
        lines[row_number - 1] = line
    return "a,note,kind\n" + "\n".join(lines) + "\n"


INVALID_CASES = {
    "unclosed quote": (make_csv(50000, {3001: '1,"note,ash'}), "row 3001 has a quote"),
    "unclosed quote in last column": (make_csv(90, {50: '1,note,"ash'}), "row 50 has a quote"),
    "two unclosed quotes": (make_csv(900, {301: '1,"note,ash', 700: '1,"note,ash'}), "row 301 has a quote"),
    "quote closed in a later row": (make_csv(90, {31: '1,"note,ash', 40: '1,5",ash'}), "row 31 has a quote"),
    "extra comma": (make_csv(90, {60: "1,5,note,ash"}), "row 60 has 4 cells where the header has 3"),
    "extra comma in first row": (make_csv(90, {1: "1,5,note,ash"}), "row 1 has 4 cells"),
    "extra comma in only row": (make_csv(1, {1: "1,5,note,ash"}), "row 1 has 4 cells"),
    "extra comma in every row": ("a,kind\n1,5,ash\n2,5,oak\n", "row 1 has 3 cells"),
    "extra comma fills unnamed column": ("a,kind,\n1,ash,\n2,5,oak\n3,ash,\n", "row 2 has a value in column 3"),
    "short row": (make_csv(90, {60: "1,ash"}), "row 60 has 2 cells"),
    "short row and long row": (make_csv(90, {50: "1,ash", 60: "1,2,3,ash"}), "row 50 has 2 cells"),
    "duplicate column name": (CSV_TEXT.replace("height", "width"), "2 columns called 'width'"),
    "no label column": (CSV_TEXT.replace("kind", "sort"), "no column called 'kind'"),
    "ambiguous comma": ("a;kind\n1,234;x\n5;y\n", "row 1, column 'a' is 1,234.*decimals or thousands"),
    "ambiguous point": ("a;kind\n950;x\n1.200;y\n", "row 2, column 'a' is 1.200.*decimals or thousands"),
    "no rows": ("a,kind\n", "no rows"),
    "only blank lines": ("\n\n", "no rows"),
    "Latin-1": (make_csv(90, {80: "1,é,ash"}).encode("latin-1"), "not UTF-8"),
    "UTF-16": (CSV_TEXT.encode("utf-16"), "not UTF-8"),
}


@pytest.mark.parametrize("case_name", INVALID_CASES)
def test_invalid_table_raises_error_with_cause(read_table, case_name):
    text, message = INVALID_CASES[case_name]
    with pytest.raises(DataError, match=rf"t\[1\].csv.*{message}"):
        read_table(text)


@pytest.mark.parametrize(
    "text, expected_labels",
    [
        ("a,note,kind\n1,'90s,u\n2,x,v\n3,boys',u\n", ["u", "v", "u"]),
        ('a,note,kind\n1,5" pipe,u\n2,x,v\n3,6" pipe,u\n', ["u", "v", "u"]),
        ("a,note,kind\n" + "1,x,u\n" * 24000 + '2,"p, q","u"\n', ["u"] * 24001),
        ("a, cm;b, cm;note;kind\n1,5;2,5;p, q;u\n1,5;3,5;p, q;u\n", ["u"] * 2),
        ('a,note,kind\n1,"two, short\nlines",u\n2,x,v\n', ["u", "v"]),
        ('"a\nin cm",kind\n1,u\n2,v\n', ["u", "v"]),
    ],
    ids=[
        "apostrophes",
        "quotes as inch marks",
        "quoted cells only in last row",
        "commas in cells of semicolon-separated file",
        "line break in cell",
        "line break in header",
    ],
)
def test_quotes_and_separators_in_cells_do_not_split_or_merge_rows(read_table, text, expected_labels):
    assert read_table(text).y.tolist() == expected_labels


def test_csv_writer_output_round_trips(read_table):
    rng = random.Random(0)
    for _ in range(40):
        notes = ["x" + "".join(rng.choices("ab ,;\"'\t\n#é", k=rng.randint(0, 6))) + "z" for _ in range(20)]
        text = io.StringIO()
        writer = csv.writer(text, delimiter=rng.choice(",;\t|"), lineterminator=rng.choice(["\n", "\r\n"]))
        writer.writerows([("a", "note", "kind"), *((n / 4, note, "uv"[n % 2]) for n, note in enumerate(notes))])
        data = read_table(text.getvalue(), kinds={"note": "ignore"}, id_column="note")
        assert data.ids.to_array().tolist() == notes
        assert data.x[:, 0].tolist() == [n / 4 for n in range(20)]


def test_column_keeps_leading_zeros_if_its_first_text_cell_is_late_in_file(read_table):
    """pandas parses the first chunks of "code" as numbers, which would merge the categories "01" and "1"."""
    data = read_table("code,kind\n" + "01,u\n1,v\n" * 150000 + "A,u\nB,v\n" * 20000)
    assert data.recipe.get_feature_names() == ["code = 01", "code = 1", "code = A", "code = B"]


@pytest.mark.parametrize("is_label_first", [False, True])
def test_headerless_table_keeps_first_row(run_cli, is_label_first):
    rows = [[f"{n}.5", f"{n % 3}", f"{n * n}", ["ash", "oak"][n % 2]] for n in range(12)]
    Path("t.data").write_text("".join(",".join(row[::-1] if is_label_first else row) + "\n" for row in rows))
    assert_single_line_error(run_cli("train", "t.data", "--label", "ash"), "no header", "1 to 4")
    assert_success(run_cli("train", "t.data", "--label", 1 if is_label_first else 4, "--C", 1))
    assert ts.load("runs/t").metrics["train_rows"] == 12
    Path("new.data").write_text("".join(",".join(row[2::-1] if is_label_first else row[:3]) + "\n" for row in rows))
    with_labels, without_labels = (
        parse_predictions(run_cli("predict", "runs/t", name)) for name in ("t.data", "new.data")
    )
    assert len(without_labels) == 12
    assert [line["probability"] for line in without_labels] == [line["probability"] for line in with_labels]


def test_default_numpy_and_pandas_output_is_read(read_table, tmp_path):
    values = np.array([[0.1, 2.5, 0], [0.7, 1e-9, 1], [0.3, 4, 1]])
    np.savetxt(tmp_path / "saved", values)
    from_numpy = read_table((tmp_path / "saved").read_text(), label="3", file_name="t.txt")
    from_pandas = read_table(pd.DataFrame(values).astype({2: int}).to_csv(), label="2")
    for data in from_numpy, from_pandas:
        np.testing.assert_allclose(data.x, values[:, :2], rtol=1e-15)
        assert data.y.tolist() == [0, 1, 1]


def test_long_label_does_not_increase_memory_of_every_row(run_cli):
    lines = [f"{n % 97},{'ab'[n % 97 > 40]}" for n in range(100000)]
    lines[5] = lines[6] = "1," + "c" * 1000
    Path("long.csv").write_text("a,kind\n" + "\n".join(lines))
    assert_success(run_cli("train", "long.csv", "--label", "kind", "--C", 1, "--out", "warmup"))
    tracemalloc.start()
    try:
        assert_success(run_cli("train", "long.csv", "--label", "kind", "--C", 1))
        assert len(ts.load("runs/long").predict("long.csv")) == 100000
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 40e6  # the labels as fixed-width text would be 400 MB


def test_table_with_many_columns_is_read_exactly(read_table):
    values = np.random.default_rng(0).normal(size=(6, 5000)).round(3)
    frame = pd.DataFrame(values).add_prefix("g").assign(kind=list("uvuvuv"))
    assert np.array_equal(read_table(frame.to_csv(index=False)).x, values)


def test_columns_are_matched_by_position_if_model_has_no_column_names(run_cli):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)).round(2))
    frame[3] = frame.idxmax(axis=1)
    frame.to_csv("t.csv", header=False, index=False)
    result = ts.fit("t.csv", 4, C=1)
    expected = result.predict_proba("t.csv")
    frame.set_axis(list("abcy"), axis=1).to_csv("named.csv")
    for new_data in frame, frame[[0, 1, 2]], "named.csv":
        with pytest.warns(UserWarning, match="by position"):
            assert result.predict_proba(new_data).equal(expected)


@pytest.mark.parametrize(
    "text",
    ["400,410\n1,2\n", "410,400\n2,1\n", ",400,410\n0,1,2\n", "400,410,y\n1,2,u\n"],
    ids=["same order", "reversed order", "with index column", "with label column"],
)
def test_numeric_header_is_recognized_at_prediction(run_cli, text):
    Path("t.csv").write_text("400,410,y\n1,2,u\n3,5,v\n")
    Path("new.csv").write_text(text)
    assert ts.fit("t.csv", "y", C=1).transform("new.csv").tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "text, interpretation, expected_row",
    [
        ("0,1\n1,1\n1,0\n", "a row", [0, 1]),
        ("1,2\n", "a row", [1, 2]),
        ("0,1\n0.5,2.5\n", "the header", [0.5, 2.5]),
        ("1,2\n30,40\n", "the header", [30, 40]),
    ],
    ids=["above single digits", "only line", "above floats", "above two-digit integers"],
)
def test_ambiguous_first_line_causes_warning(run_cli, text, interpretation, expected_row):
    result = ts.fit([[0.0, 1.0], [1.0, 0.0]], [0, 1], C=1)
    Path("new.csv").write_text(text)
    with pytest.warns(UserWarning) as caught:
        assert result.transform("new.csv")[0].tolist() == expected_row
    assert any(f"is read as {interpretation}" in str(warning.message) for warning in caught)


def test_label_column_can_have_numeric_name(read_table):
    assert read_table("name,2019,2020\nA,1.5,u\nB,2.5,v\n", label="2020").y.tolist() == ["u", "v"]


@pytest.mark.parametrize(
    "first_lines",
    [",,,\n", "1.5,,,\n,,2.5,\n", "1,2,3,4\n"],
    ids=["empty record", "mostly empty records", "index sequence"],
)
def test_leading_records_of_headerless_file_are_not_dropped(run_cli, first_lines):
    Path("t.csv").write_text("0.5,1,2,7,u\n3,5,1,9,v\n")
    Path("new.csv").write_text(first_lines + "5,5,5,5\n" * 4)
    assert len(ts.fit("t.csv", 5, C=1).predict("new.csv")) == 4 + first_lines.count("\n")


def test_first_row_is_not_read_as_header_if_training_table_had_no_header(run_cli):
    """By its cells alone, the first row of new.csv looks like a header: it is text that does not recur below."""
    Path("t.csv").write_text("p,u,a\nq,v,b\n" * 3)
    Path("new.csv").write_text("p,u\nq,v\n")
    assert ts.fit("t.csv", 3, C=1).predict("new.csv").tolist() == ["a", "b"]


@pytest.mark.parametrize("delimiter", [" ", ","], ids=["space", "comma"])
def test_savetxt_header_is_recognized(run_cli, delimiter):
    np.savetxt("t.txt", [[0, 1.5, 0], [4, 2.5, 1]], delimiter=delimiter, header=delimiter.join("aby"))
    assert ts.fit("t.txt", "y", C=1).transform(pd.DataFrame({"b": [2], "a": [1]})).tolist() == [[1, 2]]


def test_number_with_ambiguous_mark_is_rejected_unless_training_column_resolves_it(run_cli, read_table):
    """The mark in 1.158 or 1,234 could separate decimals or thousands.

    Neither 1,2 in another column nor 0.5 in the training column resolves that, but 1,500.5 in the training column does.
    """
    with pytest.raises(DataError, match="column 'x' is 1.158.*decimals or thousands"):
        read_table("tags\tx\tkind\n1,2\t1.158\tu\n3,4\t1.996\tv\n")
    Path("new.csv").write_text("z;x\n1;1,234\n")
    Path("t.csv").write_text("z,x,y\n1,0.5,u\n2,1.5,v\n")
    with pytest.raises(DataError, match="decimals or thousands"):
        ts.fit("t.csv", "y", C=1).predict("new.csv")
    Path("t.csv").write_text('z,x,y\n1,0.5,u\n2,"1,500.5",v\n')
    assert ts.fit("t.csv", "y", C=1).transform("new.csv").tolist() == [[1, 1234]]
