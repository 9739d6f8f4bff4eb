"""Tests of the saved results and the error messages after divergence, an exception or file corruption."""

import math
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from cli_assertions import assert_failure, assert_single_line_error, assert_success
from training_helpers import make_classification_data, read_summaries

import torch_softmax as ts
from torch_softmax.training import job
from torch_softmax.training.runs import result_panels
from torch_softmax.training.runs.model_files import SaveModelCallback


@pytest.fixture
def data_path(run_cli):
    x, y = make_classification_data()
    np.savez("data.npz", x=x + 3, y=y)
    return "data.npz"


@pytest.fixture
def interrupted_run(run_cli, data_path, monkeypatch):
    """The directory of a run that has a checkpoint but no model."""
    with monkeypatch.context() as patch:
        patch.setattr(SaveModelCallback, "on_fit_end", mock.Mock(side_effect=KeyboardInterrupt))
        assert_failure(run_cli("train", data_path, "--C", 1), 130)
    return Path("runs/data")


def overwrite_last_bytes_with_zeros(path):
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))


def test_numpy_scalar_settings_are_saved(tmp_path):
    settings = {"seed": np.int64(3), "epochs": np.int32(2), "momentum": np.float32(0.5), "standardize": np.True_}
    ts.fit(*make_classification_data(), out=tmp_path / "run", **settings)
    assert ts.load(tmp_path / "run").metrics["seed"] == 3


def test_model_is_saved_even_if_logging_results_fails(tmp_path, monkeypatch):
    x, y = make_classification_data()
    monkeypatch.setattr(result_panels, "log_results", mock.Mock(side_effect=ZeroDivisionError))
    with pytest.raises(ZeroDivisionError):
        ts.fit(x, y, C=1, out=tmp_path / "run")
    assert torch.equal(ts.load(tmp_path / "run").head.weight, ts.fit(x, y, C=1).head.weight)


def test_divergence_from_the_first_epoch_is_reported_and_logged(run_cli, data_path):
    flags = "--lr", 300, "--batch-size", 0, "--epochs", 10, "--no-standardize"
    assert "lower loss than a uniform prediction" in assert_failure(run_cli("train", data_path, *flags))
    for tag in "loss/train", "loss/val":
        assert read_summaries("runs/data")[tag][-1].value.simple_value > 2 * math.log(4)


def test_model_saved_after_late_divergence_has_lower_loss_than_uniform(run_cli, data_path, monkeypatch):
    get_rates = mock.Mock(side_effect=lambda: torch.tensor([0.01 if get_rates.call_count < 8 else 1e4]))
    monkeypatch.setattr("torch_softmax.training.solvers.sgd.SGDSolver._compute_learning_rates", get_rates)
    message = assert_failure(run_cli("train", data_path, "--batch-size", 0, "--epochs", 10, "--no-standardize"))
    with pytest.warns(UserWarning, match="diverged"):
        loss = ts.load("runs/data").metrics["train_log_loss"]
    assert loss < math.log(4)
    assert f"the weights from before the divergence, with a training log loss of {loss:.4g}" in message


@pytest.mark.parametrize(
    "contents",
    ["", "[]", "{}", '{"format_version": 2, "data": "", "settings": [1]}'],
    ids=["empty_file", "not_an_object", "missing_keys", "settings_not_an_object"],
)
def test_corrupt_json_is_reported_and_other_runs_still_resume(run_cli, data_path, interrupted_run, contents):
    assert_success(run_cli("train", data_path, "--C", 1))
    Path("runs/data-2/metrics.json").write_text(contents)
    assert_single_line_error(run_cli("predict", "runs/data-2", data_path), "metrics.json: corrupt")
    Path("runs/data-2/run.json").write_text(contents)
    assert_single_line_error(run_cli("train", data_path, "--resume", "--out", "runs/data-2"), "run.json: corrupt")
    assert "Saved in runs/data." in assert_success(run_cli("train", data_path, "--resume"))


def test_zeroed_bytes_in_checkpoint_or_model_are_detected(run_cli, data_path, interrupted_run):
    overwrite_last_bytes_with_zeros(interrupted_run / "checkpoint.safetensors")
    assert_single_line_error(run_cli("train", data_path, "--resume"), "checkpoint.safetensors: corrupt", "delete it")
    (interrupted_run / "checkpoint.safetensors").unlink()
    assert_success(run_cli("train", data_path, "--resume"))
    overwrite_last_bytes_with_zeros(interrupted_run / "model.safetensors")
    assert_single_line_error(run_cli("predict", interrupted_run, data_path), "model.safetensors: corrupt", "checksum")


def test_torch_out_of_memory_gives_single_line_error(run_cli, data_path, monkeypatch):
    monkeypatch.setattr(job, "solve_task", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert_single_line_error(run_cli("train", data_path), "out of memory")
