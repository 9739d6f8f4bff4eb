"""Seeded random calls and torch's `op_db` samples, compared with plain PyTorch."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from random_inputs import make_random_leaf, sample_options, sample_size
from reference import (
    TOLERANCES,
    LossArguments,
    assert_close,
    assert_close_to_reference,
    compute_float64_reference,
    compute_loss_and_gradients,
    make_inputs,
)


def check_random_call(rng, backend_config):
    row_count = sample_size(rng, 1, 32 if backend_config.is_interpreted else 256)
    feature_count = sample_size(rng, 1, 256)
    class_count = sample_size(rng, 1, 512)
    dtype = rng.choice(list(TOLERANCES))
    x, weight, target, bias = make_inputs(row_count, feature_count, class_count, dtype)
    options = sample_options(rng, class_count)
    is_soft = rng.random() < 0.25
    if is_soft:
        target = torch.randn(row_count, class_count).softmax(1).to(dtype).requires_grad_()
    else:
        options["ignore_index"] = rng.choice([-100, -1, class_count])
        is_ignored = torch.rand(row_count - 1) < rng.random()
        target[1:][is_ignored] = options["ignore_index"]  # the first row is always valid
    tensors = LossArguments._make(make_random_leaf(rng, tensor) for tensor in (x, weight, target, bias))
    has_bias = rng.choice([False, True])
    if not has_bias:
        tensors = tensors._replace(bias=None)
    grad_output = torch.randn(row_count if options.get("reduction") == "none" else ())
    chunk_size = None if backend_config.chunk_size is None else rng.randint(1, row_count)
    actual = compute_loss_and_gradients(
        backend_config.compute_loss, tensors, grad_output, chunk_size=chunk_size, **options
    )
    assert_close_to_reference(actual, tensors, grad_output, TOLERANCES[dtype], **options)


def test_random_calls_match_reference(backend_config, schedule_override):
    rng = random.Random(str(backend_config))
    is_slow = backend_config.is_interpreted or backend_config.has_matmul_kernels  # those compile for each D
    case_count = 15 if is_slow else 150
    schedule_override.check_random_cases(lambda: check_random_call(rng, backend_config), case_count)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_assertions_reject_incorrect_gradients(dtype):
    """The assertions fail if a gradient, however small, is replaced by zeros, or has its smaller entries zeroed."""
    rng = random.Random(0)
    for _ in range(50):
        row_count = sample_size(rng, 4, 256)
        feature_count = sample_size(rng, 4, 256)
        class_count = sample_size(rng, 4, 512)
        tensors = make_inputs(row_count, feature_count, class_count, dtype)
        grad_output = torch.tensor(2.0 ** -rng.randint(0, 8))
        loss, dx, dw, db = compute_float64_reference(tensors, grad_output)
        assert_close_to_reference([loss, dx, dw, db], tensors, grad_output, TOLERANCES[dtype])
        dw_with_small_entries_zeroed = dw * (dw.abs() > dw.abs().median())
        for incorrect_results in [loss, 0 * dx, dw, db], [loss, dx, dw_with_small_entries_zeroed, db]:
            with pytest.raises(AssertionError):
                assert_close_to_reference(incorrect_results, tensors, grad_output, TOLERANCES[dtype])
        with pytest.raises(AssertionError):
            assert_close([0 * dx], [dx], TOLERANCES[dtype])


def test_op_db_samples_match_torch():
    pytest.importorskip("expecttest")
    script = Path(__file__).parents[1] / "torch_samples.py"
    # This needs a subprocess, because importing `op_db` changes torch's global settings.
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    sample_count = int(process.stdout.split()[-1])
    assert sample_count > 40
