"""`solve_task` does no I/O, reports its progress to a callback, and resumes exactly from any checkpoint."""

import builtins
import copy
import io
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from process_launch import run_torchrun
from training_helpers import RecordingCallback

import torch_softmax as ts
from torch_softmax.data.arrays.convert import from_arrays
from torch_softmax.training.callbacks import Callback
from torch_softmax.training.settings import TrainingSettings
from torch_softmax.training.solve import solve_task
from torch_softmax.training.solvers.history import MAX_PAIRS
from torch_softmax.training.task import TrainingTask

SWEEP_SETTINGS = [TrainingSettings(lr=[0.01, 0.1], epochs=3), TrainingSettings(C=[0.1, 10.0])]


def make_expected_events(title, step_count, status):
    events = [f"began {title} after 0"]
    for step_number in range(1, step_count):
        events += [f"step {step_number}", "checkpoint"]
    return [*events, f"last step {step_count}", f"ended {status}"]


@pytest.fixture
def data():
    x = torch.randn(200, 6)
    y = (x[:, :3] + torch.randn(200, 3)).argmax(1)
    return from_arrays("data", x, y).replace(test=from_arrays("test data", x, y))


@contextmanager
def forbid_file_access():
    def fail_on_access(path, *_, **__):
        pytest.fail(f"{path} was opened or created")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtins, "open", fail_on_access)
        patch.setattr(io, "open", fail_on_access)
        patch.setattr(os, "open", fail_on_access)
        patch.setattr(os, "mkdir", fail_on_access)
        yield


@pytest.mark.parametrize("settings", SWEEP_SETTINGS, ids=["sgd", "lbfgs"])
def test_solve_opens_no_file_and_prints_nothing(data, settings, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    solve_task(TrainingTask(data, settings), Callback())  # the first call reads the kernels from Numba's disk cache
    with forbid_file_access():
        result = solve_task(TrainingTask(data, settings), RecordingCallback())
    assert result.folder is None
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_solve_module_does_not_import_tensorboard_tqdm_or_the_runs_module():
    code = """
import sys
sys.modules["tqdm"] = sys.modules["tensorboard"] = sys.modules["torch_softmax.training.runs"] = None
import torch_softmax.training.solve"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_callback_order_for_single_stage(data):
    callback = RecordingCallback()
    solve_task(TrainingTask(data, TrainingSettings(lr=[0.1], epochs=3)), callback)
    assert callback.events == [
        "began final lr=0.1 after 0",
        "step 1",
        "checkpoint",
        "step 2",
        "checkpoint",
        "last step 3",
        "ended finished",
        "finished with train, val, test",
    ]


def test_callback_order_for_sweep_and_refit(data):
    callback = RecordingCallback()
    metrics = solve_task(TrainingTask(data, TrainingSettings(C=[0.1, 10.0])), callback).metrics
    expected = []
    for trial in metrics["sweep"]:
        expected += make_expected_events(f"trial C={trial['C']:g}", trial["steps"], "converged")
    expected += make_expected_events(f"final C={metrics['C']:g}", metrics["steps"], "converged")
    assert callback.events == [*expected, "finished with train, val, test"]


@pytest.mark.parametrize("settings", SWEEP_SETTINGS, ids=["sgd", "lbfgs"])
def test_resume_from_every_checkpoint_gives_same_model(data, settings):
    uninterrupted = RecordingCallback()
    expected = solve_task(TrainingTask(data, settings), uninterrupted)
    assert len(uninterrupted.checkpoints) >= 4
    for checkpoint in uninterrupted.checkpoints:
        resumed = RecordingCallback()
        result = solve_task(TrainingTask(data, settings), resumed, checkpoint)
        assert resumed.events[0].endswith(f"after {checkpoint.step_count}")
        assert torch.equal(result.head.weight, expected.head.weight)


def test_resume_is_bit_exact_after_lbfgs_history_evicts_curvature_pairs(data):
    settings = TrainingSettings(C=[100.0], tol=1e-15)
    uninterrupted = RecordingCallback()
    expected = solve_task(TrainingTask(data, settings), uninterrupted)
    assert len(uninterrupted.checkpoints) > MAX_PAIRS + 2
    for checkpoint in uninterrupted.checkpoints[MAX_PAIRS - 1 :]:
        resumed = RecordingCallback()
        solve_task(TrainingTask(data, settings), resumed, copy.deepcopy(checkpoint))
        assert torch.equal(resumed.theta, uninterrupted.theta)
        assert f"last step {expected.metrics['steps']}" in resumed.events


def test_progress_bar_is_shown_only_on_request(data, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    ts.fit(data.x, data.y, lr=0.1, epochs=3)
    assert terminal.getvalue() == ""
    ts.fit(data.x, data.y, lr=0.1, epochs=3, progress=True)
    assert "lr=0.1" in terminal.getvalue()
    assert "0/3" in terminal.getvalue()


def test_all_ranks_get_the_same_model_when_rank_1_computes_different_values(tmp_path):
    run_torchrun(Path(__file__).with_name("mismatched_ranks.py"), tmp_path)
    expected = torch.load(tmp_path / "0.pt")["identical"]
    for rank in range(2):
        weights = torch.load(tmp_path / f"{rank}.pt")["mismatched"]
        assert all(map(torch.equal, weights, expected))
