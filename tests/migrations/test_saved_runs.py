"""Run directories that release 0.1.0 wrote in format version 1: their models load, and their checkpoints resume.

`saved/version_1/` holds three runs on `data.npz`, without their event files, and that release's results in
`expected.json`. They represent users' files, so never regenerate them.

- `finished`: `C=1.0`.
- `sgd`: `lr=0.05, epochs=8, batch_size=16`, stopped after epoch 5.
- `lbfgs_sweep`: `C=[0.01, 1, 100]`, stopped after iteration 3 of the trial with `C=100`.

The directory has two more runs on `table.csv`, with their results in `table_expected.json`. Release 0.1.0 used the
table's row counter and constant column as features.

- `table_finished`: the defaults.
- `table_sgd`: `--epochs 8 --batch-size 8`, stopped after epoch 5.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
from cli_assertions import assert_single_line_error, assert_success, parse_predictions
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torch_softmax as ts
from torch_softmax.training.solvers.lbfgs import LBFGSSolver

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved" / "version_1"
EXPECTED = json.loads((SAVED_DIRECTORY / "expected.json").read_text())
TABLE_EXPECTED = json.loads((SAVED_DIRECTORY / "table_expected.json").read_text())
with np.load(SAVED_DIRECTORY / "data.npz") as arrays:
    X = arrays["x"]
    Y = arrays["y"]


def read_logged_steps(run_directory):
    return [scalar.step for scalar in EventAccumulator(str(run_directory)).Reload().Scalars("loss/train")]


@pytest.fixture(params=["fit", "cli"])
def resume_run(request, run_cli, tmp_path):
    """A function that resumes a copy of a saved run, through `fit` or the CLI, and returns the result."""

    def resume_copy(run_name):
        run_directory = shutil.copytree(SAVED_DIRECTORY / run_name, tmp_path / run_name)
        if request.param == "fit":
            return ts.fit(X, Y, out=run_directory, resume=True, device="cpu")
        assert_success(
            run_cli("train", SAVED_DIRECTORY / "data.npz", "--out", run_directory, "--resume", "--device", "cpu")
        )
        return ts.load(run_directory)

    return resume_copy


def assert_same_result(result, expected):
    np.testing.assert_allclose(result.head.weight.detach(), expected["weight"], rtol=0, atol=1e-5)
    np.testing.assert_allclose(result.head.bias.detach(), expected["bias"], rtol=0, atol=1e-5)
    assert result.metrics["steps"] == expected["steps"]
    assert result.metrics["val_log_loss"] == pytest.approx(expected["val_log_loss"], abs=1e-5)


def test_saved_model_reproduces_predictions():
    result = ts.load(SAVED_DIRECTORY / "finished")
    expected = EXPECTED["finished"]
    assert result.classes == expected["classes"]
    np.testing.assert_allclose(result.predict_proba(X[:4]), expected["probabilities"], rtol=0, atol=1e-6)
    assert result.evaluate(X, Y)["accuracy"] == result.metrics["train_accuracy"]


def test_sgd_resumes_from_saved_checkpoint(resume_run):
    result = resume_run("sgd")
    assert_same_result(result, EXPECTED["sgd"])
    assert read_logged_steps(result.folder) == [6, 7, 8]


def test_sweep_resumes_from_saved_checkpoint(resume_run):
    result = resume_run("lbfgs_sweep")
    assert_same_result(result, EXPECTED["lbfgs_sweep"])
    assert [trial["C"] for trial in result.metrics["sweep"]] == [0.01, 1, 100]
    assert [path.name for path in result.folder.glob("C=*")] == ["C=100"]
    assert read_logged_steps(result.folder / "C=100") == [4, 5, 6, 7]


def test_sweep_can_be_interrupted_and_resumed_again(tmp_path, monkeypatch):
    """The second resume finds a checkpoint of the current format in a run of version 1."""
    run_directory = shutil.copytree(SAVED_DIRECTORY / "lbfgs_sweep", tmp_path / "run")
    original_step = LBFGSSolver.step

    def interrupt_fifth_step(solver):
        if solver.step_count == 4:
            raise KeyboardInterrupt
        return original_step(solver)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LBFGSSolver, "step", interrupt_fifth_step)
        ts.fit(X, Y, out=run_directory, resume=True, device="cpu")
    assert "inverse" in safetensors.torch.load_file(run_directory / "checkpoint.safetensors")
    assert_same_result(ts.fit(X, Y, out=run_directory, resume=True, device="cpu"), EXPECTED["lbfgs_sweep"])


def test_saved_table_model_reproduces_predictions(run_cli):
    result = ts.load(SAVED_DIRECTORY / "table_finished")
    expected = TABLE_EXPECTED["finished"]
    assert result.classes == expected["classes"]
    frame = pd.DataFrame(expected["rows"], columns=["Id", "a", "b", "same"])
    np.testing.assert_allclose(result.predict_proba(frame.iloc[:, ::-1]), expected["probabilities"], rtol=0, atol=1e-6)
    metrics = json.loads(assert_success(run_cli("evaluate", result.folder, SAVED_DIRECTORY / "table.csv", "--json")))
    assert metrics["log_loss"] == pytest.approx(result.metrics["train_log_loss"], abs=1e-5)
    assert len(parse_predictions(run_cli("predict", result.folder, SAVED_DIRECTORY / "table.csv"))) == 41
    frame.assign(a=[1, None]).to_csv("missing.csv", index=False)
    assert_single_line_error(run_cli("predict", result.folder, "missing.csv"), "row 2, column 'a' is empty")


def test_table_run_resumes_with_original_columns(run_cli, tmp_path):
    run_directory = shutil.copytree(SAVED_DIRECTORY / "table_sgd", tmp_path / "run")
    assert_success(
        run_cli("train", SAVED_DIRECTORY / "table.csv", "--out", run_directory, "--resume", "--device", "cpu")
    )
    assert_same_result(ts.load(run_directory), TABLE_EXPECTED["sgd"])
    assert read_logged_steps(run_directory) == [6, 7, 8]
