"""Tests of the scalars, images, tables and hyperparameters that a run logs to TensorBoard."""

import html
import re

import numpy as np
import pandas as pd
import pytest
import torch
from cli_assertions import assert_failure, assert_success
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.hparams import metadata
from training_helpers import make_classification_data, read_steps_by_tag, read_summaries

import torch_softmax as ts
from torch_softmax.training.runs import text_layout, weight_panels
from torch_softmax.training.runs.event_writer import EventWriter


def read_table(directory, tag):
    """Return the cells of the last table logged under `tag`, after TensorBoard has rendered its Markdown."""
    text = read_summaries(directory)[f"{tag}/text_summary"][-1].value.tensor.string_val[0].decode()
    rows = markdown_to_safe_html(text).split("<tr>")[1:]
    return [[html.unescape(cell) for cell in re.findall(r"<t[hd]>(.*?)</t[hd]>", row)] for row in rows]


def read_hparams(directory):
    """Return the HParams columns that the run declares, and the run's hyperparameter values."""
    entries_by_tag = read_summaries(directory)
    experiment = metadata.parse_experiment_plugin_data(
        entries_by_tag[metadata.EXPERIMENT_TAG][0].value.metadata.plugin_data.content
    )
    session_start = entries_by_tag[metadata.SESSION_START_INFO_TAG][0].value.metadata.plugin_data.content
    values = metadata.parse_session_start_info_plugin_data(session_start).hparams
    return experiment, values


def test_weight_table_has_feature_names_and_is_scaled_by_standard_deviation(tmp_path):
    x, y = make_classification_data(feature_count=2, class_count=2)
    frame = pd.DataFrame(
        {"grams": 1000 * (x[:, 1] - x[:, 0]).numpy(), "noise": np.random.default_rng(0).normal(size=600)}
    )
    result = ts.fit(frame, np.array(["Müller", "赤ワイン"])[y], C=1, out=tmp_path / "run")
    header, first_row, second_row = read_table(tmp_path / "run", "weights_by_feature")
    assert header == ["#", "feature", "Müller", "赤ワイン"]
    assert [first_row[1], second_row[1]] == ["grams", "noise"]
    assert float(first_row[3]) == pytest.approx(result.weights()["赤ワイン"]["grams"] * frame["grams"].std(), rel=0.01)


def test_confusion_matrix_is_logged_as_a_table(tmp_path):
    x = np.array([[0.0], [0], [0], [5], [5], [0]])
    ts.fit(x, ["a", "a", "a", "b", "b", "b"], C=1, out=tmp_path / "run")
    expected = [["#", "label", "as a", "as b"], ["0", "a", "3", "0"], ["1", "b", "1", "2"]]
    assert read_table(tmp_path / "run", "confusion_matrix/train") == expected


@pytest.mark.parametrize("use_fallback_fonts", [False, True], ids=["default_font_only", "fallback_fonts"])
@pytest.mark.parametrize("max_width", [20, 60, 130])
def test_shortened_names_fit_are_unique_and_have_no_missing_glyphs(monkeypatch, use_fallback_fonts, max_width):
    if not use_fallback_fonts:
        monkeypatch.setattr(text_layout, "FALLBACK_FONT_FILES", [])
    names = ["Müller", "Muller", "赤ワイン", "白ワイン", "\U0010fffe", "a\nb", "", "x" * 5000]
    names += [f"The same long start, then {word}, then the same long end" for word in ("one", "two")]
    labels = text_layout.shorten_names(dict(enumerate(names)), max_width)
    assert len(set(labels.values())) == len(names)
    assert all(0 < text_layout.measure_text_width(text) <= max_width for text in labels.values())
    assert labels[4] == "#4"  # no font has a glyph for `names[4]`
    assert use_fallback_fonts or all(text.isascii() for text in labels.values())


def test_shortened_names_drop_their_common_prefix():
    names = {index: f"Department of public {word} works and services" for index, word in enumerate(["road", "water"])}
    assert [text[:6] for text in text_layout.shorten_names(names, 80).values()] == ["..road", "..wate"]


def test_weight_images_are_logged_within_the_first_epoch(tmp_path):
    images = torch.randint(256, (200, 6, 6), dtype=torch.uint8)
    ts.fit(images, torch.arange(200) % 2, epochs=3, batch_size=8, out=tmp_path / "run")
    assert read_steps_by_tag(tmp_path / "run")["weights"] == [1, 4, 16, 20, 40, 60]  # 20 updates per epoch


def test_one_outlier_in_a_weight_image_does_not_desaturate_the_other_pixels():
    weight = torch.ones(2, 400)
    weight[0, 0] = 1000
    pixels = np.asarray(weight_panels.render_weight_images(weight, ["a", "b"], [20, 20]))
    assert pixels[30, 30].tolist() == [255, 0, 0]


@pytest.mark.parametrize("class_weight, loss_name", [(None, "val_log_loss"), ("balanced", "val_weighted_log_loss")])
def test_all_runs_of_a_sweep_have_same_hparams_columns_and_best_is_marked(tmp_path, class_weight, loss_name):
    directory = tmp_path / "run"
    metrics = ts.fit(*make_classification_data(), C=[1e-3, 1], class_weight=class_weight, out=directory).metrics
    assert metrics["C"] == 1
    expected_run_names = {directory: "final model", directory / "C=1": "chosen", directory / "C=0.001": "trial"}
    for run_directory, expected_name in expected_run_names.items():
        experiment, values = read_hparams(run_directory)
        assert values["run"].string_value == expected_name
        assert {column.name for column in experiment.hparam_infos} == set(values) == set(read_hparams(directory)[1])
        assert [column.name.tag for column in experiment.metric_infos] == [f"result/{loss_name}", "result/val_accuracy"]
    final_model_loss, trial_loss = (
        read_summaries(path)[f"result/{loss_name}"][0].value.simple_value for path in (directory, directory / "C=1")
    )
    assert final_model_loss == trial_loss
    assert read_summaries(directory)["result/val_log_loss"][0].value.simple_value == pytest.approx(
        metrics["val_log_loss"]
    )
    assert [row[-1] for row in read_table(directory, "sweep")] == ["chosen", "", "chosen"]  # header, C=0.001, C=1
    assert "custom_scalars__config__" in read_summaries(directory / "C=1")


@pytest.mark.parametrize("shape", [(200, 5), (200, 4, 4)], ids=["features", "images"])
def test_every_tag_has_a_description(tmp_path, shape):
    x = torch.randint(256, shape, dtype=torch.uint8)
    y = torch.arange(200) % 3
    ts.fit(x, y, C=[0.1, 1], class_weight="balanced", test=(x, y), out=tmp_path / "run")
    for directory in tmp_path / "run", tmp_path / "run" / "C=1":
        first_value_by_tag = {
            tag: entries[0].value
            for tag, entries in read_summaries(directory).items()
            if not tag.startswith(("_", "custom"))
        }
        assert len(first_value_by_tag) > 10
        assert [tag for tag, value in first_value_by_tag.items() if not value.metadata.summary_description] == []


def test_diverged_run_is_marked_in_scalars_and_hparams(run_cli):
    x, y = make_classification_data()
    np.savez("data.npz", x=x, y=y)
    assert_failure(run_cli("train", "data.npz", "--lr", 1e4, "--epochs", 3))
    assert read_steps_by_tag("runs/data")["diverged"] == [3]
    assert read_hparams("runs/data")[1]["run"].string_value == "lr=10000, diverged"


def test_step_that_only_detects_convergence_logs_no_throughput(tmp_path):
    """That step is the last L-BFGS iteration, numbered `step_count`."""
    step_count = ts.fit(*make_classification_data(), C=1, out=tmp_path / "run").metrics["steps"]
    assert read_steps_by_tag(tmp_path / "run")["throughput"] == list(range(1, step_count))


def test_histogram_accepts_bfloat16_and_skips_nan(tmp_path):
    EventWriter(tmp_path).add_histogram("w", torch.tensor([1.0, 2.0, torch.nan]).bfloat16(), 1)
    [entry] = read_summaries(tmp_path)["w"]
    assert entry.value.histo.num == 2


def test_class_names_are_escaped_in_tensorboard_and_csv(run_cli):
    names = np.array(["=1+1", "![x](y) | <b>z</b> *_a_*"])
    np.savez("names.npz", x=np.arange(40.0)[:, None], y=names[np.arange(40) // 20])
    run_cli("train", "names.npz", "--C", 1)
    [entry] = read_summaries("runs/names")["per_class_accuracy/train/text_summary"]
    text = entry.value.tensor.string_val[0].decode()
    assert set(re.findall(r"<(\w+)", markdown_to_safe_html(text))) == {"table", "thead", "tbody", "tr", "th", "td"}
    assert ",'=1+1," in assert_success(run_cli("predict", "runs/names", "names.npz"))


def test_images_have_the_size_of_a_tensorboard_card_even_with_1000_classes(tmp_path):
    ts.fit(torch.randn(4000, 8), torch.arange(4000) % 1000, C=1.0, out=tmp_path / "run")
    values = [entry.value for entries in read_summaries(tmp_path / "run").values() for entry in entries]
    images = [value.image for value in values if value.HasField("image")]
    assert len(images) >= 2
    assert {(image.width, image.height) for image in images} == {(340, 215)}
