"""Two gloo processes give the same results as a single process."""

import json
import os

import distributed_cases
import numpy as np
import pytest
import torch
from process_launch import run_torchrun
from reference import assert_close

import torch_softmax as ts


def test_every_distributed_check_passes_on_two_ranks(tmp_path):
    run_torchrun(distributed_cases.__file__, tmp_path)
    for rank in range(2):
        tracebacks = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(tracebacks) == len(distributed_cases.CHECKS)
        failures = [traceback for traceback in tracebacks.values() if traceback is not None]
        assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    "flags",
    [("--C", 0.1, 1, "--tol", 1e-12), ("--epochs", 3, "--batch-size", 25, "--class-weight", "balanced")],
    ids=["full_batch", "minibatch"],
)
def test_training_on_two_ranks_matches_single_process(run_cli, flags):
    x = torch.randn(251, 12)
    labels = (x[:, :3] + 0.5 * torch.randn(251, 3)).argmax(1)
    np.savez("d.npz", x=x, y=labels)
    arguments = ["train", "d.npz", *flags, "--device", "cpu"]
    exit_code, _, _ = run_cli(*arguments, "--out", "single_process")
    assert exit_code == 0
    output = run_torchrun("-m", "torch_softmax", *arguments)
    assert output.count("Saved in") == 1
    assert os.listdir("runs") == ["d"]
    assert_close([ts.load("runs/d").head.weight], [ts.load("single_process").head.weight])
