"""Tests that require a real GPU. If there is a GPU, the layer's other tests also use it, via `backend_config`."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
from reference import (
    assert_close,
    compute_eager_loss,
    compute_float64_reference,
    compute_loss_and_gradients,
    compute_relative_errors,
    make_inputs,
)

import torch_softmax as ts
from torch_softmax.runtime import labels
from torch_softmax.training.solvers.cuda_graph import capture_graph

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SHAPES = [(1000, 100, 10), (300, 64, 9000)]  # (N, D, K)


def copy_to_gpu(tensors, device="cuda"):
    return [tensor.detach().to(device).requires_grad_(tensor.requires_grad) for tensor in tensors]


def run_forward_and_backward(tensors, **options):
    return compute_loss_and_gradients(ts.linear_cross_entropy, tensors, **options)


@pytest.mark.parametrize("shape", [*SHAPES, (60001, 784, 10)], ids=str)
def test_results_are_correct_and_deterministic(shape):
    tensors = make_inputs(*shape)
    first_result = run_forward_and_backward(copy_to_gpu(tensors))
    assert_close(first_result, compute_float64_reference(tensors))
    assert all(map(torch.equal, first_result, run_forward_and_backward(copy_to_gpu(tensors))))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_synchronization_in_sync_debug_mode_or_graph_capture(monkeypatch, shape, dtype):
    monkeypatch.setattr(labels, "MIN_WORK_FOR_SYNC", 0)  # makes any call large enough to synchronise, if permitted
    tensors = copy_to_gpu(make_inputs(*shape, dtype))
    run_forward_and_backward(tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_forward_and_backward(tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    x, _, target, _ = tensors
    results = []
    replay_graph = capture_graph(lambda: results.append(run_forward_and_backward(tensors)), x.device)
    target[::3] = -100
    replay_graph()
    assert_close(results[-1], run_forward_and_backward(tensors), 4 * torch.finfo(dtype).eps + 1e-5)


@pytest.mark.parametrize("label", [15, -1])
def test_out_of_range_label_triggers_device_assert(label):
    code = f"""
import torch, torch_softmax as ts
with torch.device("cuda"):
    ts.SoftmaxLinear(20, 15)(torch.ones(20), torch.tensor({label})).item()"""
    assert "device-side assert" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_results_are_correct_on_non_current_device(shape):
    tensors = make_inputs(*shape)
    assert_close(run_forward_and_backward(copy_to_gpu(tensors, "cuda:1")), compute_float64_reference(tensors))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    "row_count, feature_count, class_count",
    [pytest.param(17000, 64, 128256, id="large_logits"), pytest.param(64, 8448, 256000, id="large_weight")],
)
def test_last_rows_are_correct_when_offsets_exceed_int32(row_count, feature_count, class_count):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    x = torch.randn(row_count, feature_count, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(class_count, feature_count, device="cuda", dtype=torch.bfloat16).div_(feature_count**0.5)
    target = torch.randint(class_count - 100, class_count, (row_count,), device="cuda")
    options = dict(reduction="none", chunk_size=row_count)
    full_result = run_forward_and_backward((x, weight, target), **options)
    last_rows_result = run_forward_and_backward((x[-8:], weight, target[-8:]), **options)
    actual = [tensor[-8:] for tensor in full_result]
    assert max(compute_relative_errors(actual, [tensor.double() for tensor in last_rows_result])) < 2**-7


def test_gpu_training_matches_cpu_training():
    x = torch.randn(1000, 20)
    y = x[:, :4].argmax(1)
    cpu_loss, gpu_loss = (
        ts.fit(x, y, solver="sgd", epochs=30, device=device).metrics["train_log_loss"] for device in ("cpu", "cuda")
    )
    assert gpu_loss == pytest.approx(cpu_loss, rel=0.02)  # the two devices shuffle differently
    cpu_weight, gpu_weight = (ts.fit(x, y, C=1.0, tol=1e-9, device=device).head.weight for device in ("cpu", "cuda"))
    assert_close([cpu_weight], [gpu_weight], 1e-3)


def test_fused_model_matches_original():
    original_model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 300)).to("cuda")
    fused_model = ts.fuse(copy.deepcopy(original_model))
    x = torch.randn(20, 8, device="cuda")
    target = torch.randint(300, (20,), device="cuda")

    def run_step(model):
        logits = model(x)
        loss = torch.nn.functional.cross_entropy(logits, target)
        return [loss, *torch.autograd.grad(loss, list(model.parameters())), *logits.max(1)]

    for _ in range(2):  # in the second step, `logits.max(1)` comes from the statistics that the loss kernel computed
        assert_close(run_step(fused_model), run_step(original_model))


def copy_to_float64(tensors):
    return [tensor.detach().double().requires_grad_() if tensor.requires_grad else tensor for tensor in tensors]


@pytest.mark.parametrize(
    "feature_count, dtype, reduction",
    [
        (64, torch.bfloat16, "mean"),
        (50, torch.float32, "mean"),
        (128, torch.float16, "none"),
        (256, torch.bfloat16, "mean"),
        (768, torch.bfloat16, "none"),
        (768, torch.float16, "none"),
    ],
    ids=str,
)
def test_large_call_without_stored_logits_is_correct_deterministic_and_capturable(feature_count, dtype, reduction):
    """The call is just large enough for `GpuFlash`, `GpuExpEpilogue` or `GpuRecompute` to be selected by default."""
    tensors = copy_to_gpu(make_inputs(2700, feature_count, 50257, dtype))
    x, _, target, _ = tensors
    target[::7] = -100
    x.data[5] *= 300  # a loss of about 1000
    run_step = functools.partial(run_forward_and_backward, tensors, reduction=reduction)
    actual = run_step()
    expected = compute_loss_and_gradients(compute_eager_loss, copy_to_float64(tensors), reduction=reduction)
    for error in compute_relative_errors(actual, expected):
        assert error < torch.finfo(dtype).eps + 1e-5

    captured_results = []
    capture_graph(lambda: captured_results.append(run_step()), x.device)()
    assert all(map(torch.equal, actual, captured_results[-1]))
