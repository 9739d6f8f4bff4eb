"""Boundary cases of the Triton kernels: the edges of rows, blocks of rows, cached kernels and the saved state.

The edges of a row are its logits before the first 16-byte aligned address and after the last complete vector.
"""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from reference import (
    BACKEND_CONFIGS,
    TOLERANCES,
    assert_backend_matches_reference,
    assert_close,
    assert_close_to_reference,
    compute_loss_and_gradients,
    make_inputs,
)

import torch_softmax as ts
from torch_softmax import kernels
from torch_softmax.ops.planner import make_schedule
from torch_softmax.runtime import matmul
from torch_softmax.runtime.records import LossInputs, LossOptions, LossSpec, NeedsGrad, RowKernelArgs
from torch_softmax.schedules import deferral
from torch_softmax.schedules.base import Schedule

pytest.importorskip("triton")

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # without a GPU, conftest.py enables the interpreter


def list_triton_configs(*schedule_names):
    """Return the Triton configurations of `schedule_names`, except those that set a `chunk_size`."""
    return [
        config
        for config in BACKEND_CONFIGS
        if config.backend == "triton" and config.schedule_name in schedule_names and config.chunk_size is None
    ]


def parametrize_schedules(*schedule_names):
    return pytest.mark.parametrize("backend_config", list_triton_configs(*schedule_names), indirect=True, ids=str)


@pytest.mark.parametrize("device", [TRITON_DEVICE])
@pytest.mark.parametrize(
    "kernel_name, class_count",
    [
        *[("short_rows", class_count) for class_count in (3, 9, 261)],
        *[("long_rows", class_count) for class_count in (3, 9, 261, 1031, 2311)],
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_are_correct_for_unaligned_rows_with_labels_in_edges(
    monkeypatch, device, kernel_name, class_count, dtype
):
    if kernel_name == "long_rows":
        monkeypatch.setattr("torch_softmax.kernels.gpu.row_launch.SHORT_ROW_MAX_CLASSES", 0)
    logits = torch.randn(9, class_count).to(dtype)
    logits[1, -1] = logits[2, 0] = logits[3, 0] = logits[3, -1] = 9  # maxima in the edges, and a tie between both edges
    last_class = class_count - 1
    labels = torch.tensor([0, last_class, 0, last_class, 1, class_count // 2, -100, last_class - 1, 2])
    device_logits = logits.to(device)
    grad_logits = torch.full_like(device_logits, torch.nan)
    row_args = RowKernelArgs(
        class_count,
        labels=labels.to(device),
        losses=torch.empty(9, device=device),
        ranks=torch.empty(9, 2, dtype=torch.long, device=device),
    )
    kernel = kernels.select_backend("triton", device_logits).cross_entropy_kernel
    kernel(device_logits, grad_logits, row_args, LossOptions())

    expected = compute_loss_and_gradients(F.cross_entropy, (logits.double().requires_grad_(), labels), reduction="none")
    assert_close([row_args.losses], [expected.loss])
    assert_close([grad_logits], expected.gradients, max(1e-5, torch.finfo(dtype).eps))
    sorted_classes = logits.float().argsort(dim=1, descending=True, stable=True)
    is_valid = labels >= 0
    prediction, target_rank = row_args.ranks.cpu()[is_valid].unbind(1)
    assert torch.equal(prediction, sorted_classes[is_valid, 0])
    assert torch.equal(target_rank, (sorted_classes == labels[:, None]).nonzero()[:, 1])


@parametrize_schedules("gpu_few_classes")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_are_correct_when_one_program_processes_several_row_blocks(backend_config, monkeypatch, dtype):
    monkeypatch.setattr("torch_softmax.schedules.gpu_few_classes.MAX_PROGRAMS", 2)
    tensors = make_inputs(300, 72, 10, dtype)
    tensors.target[::7] = -100
    assert_backend_matches_reference(backend_config, tensors, torch.tensor(0.5), TOLERANCES[dtype])


@parametrize_schedules("gpu_few_classes", "gpu_single_chunk", "row_chunks")
def test_cached_schedule_is_correct_when_input_alignment_changes(backend_config):
    def copy_with_storage_offset(tensor, offset):
        buffer = torch.zeros(tensor.numel() + offset, dtype=tensor.dtype, device=backend_config.device)
        buffer[offset:] = tensor.detach().flatten()
        return buffer[offset:].view(tensor.shape).requires_grad_(tensor.requires_grad)

    for offset in 0, 0, 1, 0:
        tensors = make_inputs(6, 32, 10)
        copies = [copy_with_storage_offset(tensor, offset) for tensor in tensors]
        actual = compute_loss_and_gradients(ts.linear_cross_entropy, copies, backend="triton")
        assert_close_to_reference(actual, tensors)


@parametrize_schedules("gpu_single_chunk")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_nonfinite_features_in_ignored_rows_do_not_affect_dw(backend_config, dtype):
    tensors = make_inputs(70, 37, 45, dtype)
    tensors.target[[3, 69]] = -100
    finite_tensors = tensors._replace(x=tensors.x.detach().clone().requires_grad_())
    tensors.x.data[3, 20] = torch.inf
    tensors.x.data[69, 36] = torch.nan
    actual = compute_loss_and_gradients(backend_config.compute_loss, tensors)
    assert_close_to_reference(actual, finite_tensors, tolerance=TOLERANCES[dtype])


@parametrize_schedules("gpu_few_classes", "gpu_single_chunk", "row_chunks")
def test_row_indices_select_input_rows(backend_config):
    tensors = make_inputs(50, 20, 10)
    row_indices = torch.randperm(50)[:17]
    x, weight, target, bias = (tensor.detach().to(backend_config.device) for tensor in tensors)
    inputs, device_indices = LossInputs(x, weight, bias, target), row_indices.to(backend_config.device)
    spec = LossSpec(LossOptions(backend="triton"), torch.float32, NeedsGrad(weight=True, bias=True))
    schedule = make_schedule(inputs.select_rows(device_indices), spec, can_defer=False)
    result = schedule.run_forward(inputs, row_indices=device_indices)
    selected_tensors = tensors._replace(x=tensors.x.detach()[row_indices], target=tensors.target[row_indices])
    assert_close_to_reference([result.loss, result.gradients.weight, result.gradients.bias], selected_tensors)


@pytest.mark.parametrize(
    "backend_config, class_count, returns_stats",
    [
        *[
            pytest.param(config, 10, True, id=f"{config}-with_stats")
            for config in list_triton_configs("gpu_few_classes", "gpu_single_chunk")
        ],
        *[
            pytest.param(config, deferral.MAX_UNBLOCKED_CLASSES + 1, False, id=f"{config}-many_classes")
            for config in list_triton_configs("gpu_single_chunk")
        ],
    ],
    indirect=["backend_config"],
)
def test_compiled_backward_is_correct_with_saved_state(backend_config, class_count, returns_stats):
    tensors = make_inputs(5, 20, class_count)
    tensors.target[1] = -100
    grad_output = torch.randn(5)
    options = dict(reduction="none", label_smoothing=0.1, z_loss=0.01)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compute_losses(x, weight, target, bias):
        if returns_stats:
            return ts.linear_cross_entropy_with_stats(x, weight, target, bias, backend="triton", **options)[0]
        return ts.linear_cross_entropy(x, weight, target, bias, backend="triton", **options)

    torch.compiler.reset()
    with mock.patch.object(Schedule, "run_backward", autospec=True, side_effect=Schedule.run_backward) as run_backward:
        actual = compute_loss_and_gradients(
            lambda *tensors: compute_losses(*map(backend_config.to_device, tensors)).cpu(), tensors, grad_output
        )
    assert_close_to_reference(actual, tensors, grad_output, **options)
    _schedule, _inputs, saved, _grad_output = run_backward.call_args.args
    assert saved.state is not None


@pytest.mark.parametrize(
    "backend_config",
    [config for config in list_triton_configs("gpu_single_chunk") if config.device == "cuda"],
    indirect=True,
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_are_correct_when_cublas_matmuls_are_split_for_alignment(backend_config, monkeypatch, dtype):
    monkeypatch.setattr(matmul, "MIN_WORK_FOR_ALIGNMENT", 0)  # splits even small matmuls at aligned sizes
    tensors = make_inputs(12, 16, 43, dtype)
    tensors.target[0] = 42
    for chunk_size in None, 5:  # the second call runs as row chunks
        actual = compute_loss_and_gradients(backend_config.compute_loss, tensors, chunk_size=chunk_size)
        assert_close_to_reference(actual, tensors, tolerance=TOLERANCES[dtype])


def test_cpu_tensors_are_rejected_without_interpreter(monkeypatch):
    from torch_softmax.kernels import gpu

    monkeypatch.setattr(gpu, "IS_INTERPRETED", value=False)
    monkeypatch.setattr(kernels, "_load_backend", functools.cache(kernels._load_backend.__wrapped__))
    with pytest.raises(RuntimeError, match="backend='triton' cannot run on cpu"):
        ts.SoftmaxLinear(3, 2, backend="triton")(torch.ones(3), torch.tensor(0))
