"""Tests of the files in a run directory, and of resuming an interrupted run."""

import errno
import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from cli_assertions import assert_failure, assert_success
from training_helpers import read_steps_by_tag

import torch_softmax as ts
from torch_softmax.data import mnist
from torch_softmax.training.runs.checkpoints import CheckpointCallback
from torch_softmax.training.runs.event_writer import EventWriter

CURVE_TAGS = [
    "loss/train",
    "loss/val",
    "accuracy/train",
    "accuracy/val",
    "learning_rate",
    "gradient_norm",
    "throughput",
]


@pytest.fixture
def data_path(tmp_path):
    x = torch.randn(500, 12)
    np.savez(tmp_path / "data.npz", x=x, y=(x[:, :3] + 0.5 * torch.randn(500, 3)).argmax(1))
    return tmp_path / "data.npz"


def test_train_mnist_writes_an_accurate_model_with_its_metrics_and_curves(run_cli):
    stdout = assert_success(run_cli("train", "mnist"))
    metrics = json.loads(Path("runs/mnist/metrics.json").read_text())
    assert metrics["test_accuracy"] >= 0.924
    assert f"{metrics['test_accuracy']:.2%}" in stdout
    assert metrics["backend"] in ("numba", "triton")
    assert metrics["train_seconds"] > 0
    assert metrics["val_rows"] == 5000

    _, _, x, y = mnist()
    linear = torch.nn.Linear(784, 10)
    linear.load_state_dict(safetensors.torch.load_file("runs/mnist/model.safetensors"))
    assert (linear(x).argmax(1) == y).float().mean().item() == pytest.approx(metrics["test_accuracy"], abs=2e-4)
    evaluation_metrics = json.loads(assert_success(run_cli("evaluate", "runs/mnist", "mnist", "--json")))
    assert evaluation_metrics["accuracy"] == metrics["test_accuracy"]

    logged_steps = read_steps_by_tag("runs/mnist")
    for tag in CURVE_TAGS:
        assert logged_steps[tag] == list(range(1, 21))
    assert len(logged_steps["weights"]) > 3
    assert {
        "confusion_matrix/test",
        "confident_mistakes/test_images",
        "_hparams_/session_start_info",
    } <= logged_steps.keys()
    assert not [path for path in Path("runs/mnist").iterdir() if path.is_dir()]


def test_train_never_overwrites_an_existing_run(run_cli, data_path):
    assert_success(run_cli("train", data_path))
    assert_success(run_cli("train", data_path))
    assert sorted(path.name for path in Path("runs").iterdir()) == ["data", "data-2"]
    model_bytes = Path("runs/data/model.safetensors").read_bytes()
    assert "already exists" in assert_failure(run_cli("train", data_path, "--C", 1, "--out", "runs/data"))
    assert_success(run_cli("train", data_path, "--out", "runs/data", "--resume"))
    assert Path("runs/data/model.safetensors").read_bytes() == model_bytes


DISK_FULL_ERROR = OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    "flags, error, exit_code",
    [
        pytest.param(("--epochs", 20), KeyboardInterrupt(), 130, id="sgd-interrupt"),
        pytest.param(("--lr", 0.01, 0.1, "--epochs", 8), DISK_FULL_ERROR, 1, id="lr_sweep-disk_full"),
        pytest.param(("--C", 100, "--tol", 1e-15), DISK_FULL_ERROR, 1, id="lbfgs-disk_full"),
        pytest.param(("--C", 0.01, 0.1, 1, 10), KeyboardInterrupt(), 130, id="C_sweep-interrupt"),
    ],
)
def test_resumed_run_has_same_weights_and_steps_as_uninterrupted(
    run_cli, data_path, monkeypatch, flags, error, exit_code
):
    """The run saves its last checkpoint by step 10 and fails at step 14, so resuming must truncate the event files.

    Steps are counted across all stages of a sweep.
    """
    if "--tol" in flags:  # use data on which L-BFGS needs at least 14 iterations
        x = torch.randn(60, 40)
        np.savez(data_path, x=x, y=x[:, :3].argmax(1))
    assert_success(run_cli("train", data_path, *flags, "--out", "uninterrupted"))
    logged_steps = []
    original_add_scalars = EventWriter.add_scalars

    def add_scalars_and_fail(writer, values, step):
        original_add_scalars(writer, values, step)
        if "loss/train" in values:
            logged_steps.append(step)
            if len(logged_steps) == 14:
                raise error

    with monkeypatch.context() as patch:
        patch.setattr(EventWriter, "add_scalars", add_scalars_and_fail)
        patch.setattr(CheckpointCallback, "is_save_due", lambda _: len(logged_steps) <= 10)
        assert_failure(run_cli("train", data_path, *flags), exit_code)
    assert not Path("runs/data/model.safetensors").exists()
    assert "seed=5" in assert_failure(run_cli("train", data_path, "--resume", "--seed", 5))
    assert_success(run_cli("train", data_path, "--resume"))
    assert torch.equal(ts.load("runs/data").head.weight, ts.load("uninterrupted").head.weight)
    for directory in {path.parent.relative_to("uninterrupted") for path in Path("uninterrupted").rglob("events.*")}:
        assert read_steps_by_tag("runs/data" / directory) == read_steps_by_tag("uninterrupted" / directory)


def test_resume_selects_the_run_with_the_same_data_and_reuses_the_saved_flags(run_cli, monkeypatch):
    for name, stride in ("e.a.csv", 1), ("e.b.csv", 2):
        Path(name).write_text("id,a,y\n" + "".join(f"r{n},{n * stride},{n // 20}\n" for n in range(40)))
        with monkeypatch.context() as patch:
            patch.setattr(EventWriter, "add_image", mock.Mock(side_effect=KeyboardInterrupt))
            assert_failure(run_cli("train", name, "--label", "y", "--ignore", "id", "--test", name), 130)
    assert_success(run_cli("train", "e.a.csv", "--resume"))
    assert ts.load("runs/e").metrics["test_rows"] == 40


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_resume_after_sigkill_matches_uninterrupted_run(run_cli, data_path):
    flags = "train", data_path, "--epochs", 60, "--batch-size", 2, "--lr", 0.001
    process = subprocess.Popen([sys.executable, "-m", "torch_softmax", *map(str, flags)])
    while not Path("runs/data/checkpoint.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)
    assert "still in progress" in assert_failure(run_cli(*flags, "--resume"))
    process.kill()
    process.wait()
    np.savez("other.npz", x=np.random.rand(500, 12), y=np.load(data_path)["y"])
    assert "other data" in assert_failure(run_cli("train", "other.npz", "--resume", "--out", "runs/data"))
    assert_success(run_cli(*flags, "--resume"))
    assert_success(run_cli(*flags, "--out", "uninterrupted"))
    assert torch.equal(ts.load("runs/data").head.weight, ts.load("uninterrupted").head.weight)


def test_diverged_run_reports_an_error_and_saves_finite_weights(run_cli, data_path):
    assert "diverged" in assert_failure(run_cli("train", data_path, "--lr", 1e30))
    with pytest.warns(UserWarning, match="diverged"):
        result = ts.load("runs/data")
    assert result.metrics["status"] == "diverged"
    assert result.head.weight.isfinite().all()


def test_load_reads_format_version_1_and_rejects_newer_or_corrupt_files(tmp_path):
    """The metadata is hard-coded, so that a format change is detected even if the reader and writer both change."""
    recipe = """{"label": "kind", "columns": ["a", "b"], "pixels": false, "image_shape": null, "ink_box": null,
                 "backbone": null, "row_shape": null}"""
    metadata = {"format_version": "1", "classes": '["no", "yes"]', "recipe": recipe, "status": "converged"}
    path = tmp_path / "model.safetensors"
    tensors = {"weight": torch.eye(2), "bias": torch.zeros(2)}
    safetensors.torch.save_file(tensors, path, metadata)
    assert ts.load(tmp_path).predict(pd.DataFrame({"b": [1, 0], "a": [0, 1]})).tolist() == ["yes", "no"]
    safetensors.torch.save_file(tensors, path, metadata | {"format_version": "3"})
    with pytest.raises(ValueError, match="upgrade"):
        ts.load(tmp_path)
    path.write_bytes(b"<html>")
    with pytest.raises(ValueError, match="corrupt"):
        ts.load(tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_missing_gpu_gives_single_line_error(run_cli):
    exit_code, stdout, stderr = run_cli("train", "mnist", "--device", "cuda")
    assert exit_code == 1
    assert stdout == ""
    assert stderr == "error: device is 'cuda', but torch finds no CUDA GPU\n"


def test_more_ranks_than_gpus_is_an_error(run_cli, monkeypatch):
    for name, value in {"WORLD_SIZE": "3", "LOCAL_RANK": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert "--nproc-per-node to 2" in assert_failure(run_cli("train", "mnist", "--device", "cuda"))
    assert not Path("runs").exists()
