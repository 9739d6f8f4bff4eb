"""The default choice of a schedule, and the steps that add a new one."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from reference import assert_close, compute_float64_reference, compute_loss_and_gradients, make_inputs
from reference.schedules import list_backend_configs

import torch_softmax as ts
from torch_softmax import schedules
from torch_softmax.ops.direct import GradientCalculator
from torch_softmax.runtime.records import NO_GRAD, LossInputs, LossOptions, LossSpec, NeedsGrad

NEW_SCHEDULE_PATH = "full_logits.FullLogits"
# (row_count, feature_count, class_count)
MNIST = 128, 784, 10
IMAGENET = 256, 512, 1000
GPT2_FEW_TOKENS = 8, 768, 50257
GPT2 = 8192, 768, 50257
RECOMMENDER = 16384, 64, 200000
LLAMA = 4096, 4096, 128256

TRAINING = LossSpec(LossOptions(), torch.float32, NeedsGrad(x=True, weight=True))
EVALUATION = TRAINING._replace(needs_grad=NO_GRAD)
PER_ROW_LOSS = TRAINING._replace(options=LossOptions(reduction="none"))
FIXED_CHUNK_SIZE = TRAINING._replace(options=LossOptions(chunk_size=64))
BFLOAT16_TRAINING = TRAINING._replace(dtype=torch.bfloat16)
CAPPED_SMOOTHING = LossOptions(label_smoothing=0.1, softcap=30.0)


@pytest.mark.parametrize(
    "backend, shape, spec, expected_schedule",
    [
        ("numba", MNIST, TRAINING, "CpuFewClasses"),
        ("numba", MNIST, FIXED_CHUNK_SIZE, "RowChunks"),
        ("numba", IMAGENET, TRAINING, "CpuSingleChunk"),
        ("numba", GPT2_FEW_TOKENS, TRAINING, "CpuFewRows"),
        ("numba", GPT2, TRAINING, "RowChunks"),
        ("numba", GPT2, EVALUATION, "ClassBlocks"),
        ("numba", GPT2, PER_ROW_LOSS, "ClassBlocks"),
        ("triton", MNIST, TRAINING, "GpuFewClasses"),
        ("triton", IMAGENET, TRAINING, "GpuSingleChunk"),
        ("triton", GPT2_FEW_TOKENS, TRAINING, "GpuSingleChunk"),
        ("triton", GPT2, TRAINING, "RowChunks"),
        ("triton", GPT2, EVALUATION, "ClassBlocks"),
        ("triton", RECOMMENDER, TRAINING, "GpuFlash"),
        ("triton", RECOMMENDER, BFLOAT16_TRAINING, "GpuFlash"),
        ("triton", RECOMMENDER, PER_ROW_LOSS, "GpuFlash"),
        ("triton", RECOMMENDER, EVALUATION, "GpuRecompute"),
        ("triton", RECOMMENDER, PER_ROW_LOSS._replace(returns_all_outputs=True), "GpuRecompute"),
        ("triton", RECOMMENDER, TRAINING._replace(options=CAPPED_SMOOTHING), "RowChunks"),
        ("triton", RECOMMENDER, TRAINING._replace(dtype=torch.float64), "RowChunks"),
        ("triton", GPT2, BFLOAT16_TRAINING, "GpuExpEpilogue"),
        ("triton", GPT2, TRAINING._replace(dtype=torch.float16), "RowChunks"),
        ("triton", GPT2, PER_ROW_LOSS._replace(dtype=torch.bfloat16), "GpuRecompute"),
        ("triton", GPT2_FEW_TOKENS, BFLOAT16_TRAINING, "GpuSingleChunk"),
        ("triton", LLAMA, BFLOAT16_TRAINING, "RowChunks"),
        ("torch", MNIST, TRAINING, "RowChunks"),
        ("torch", GPT2, TRAINING, "RowChunks"),
        ("torch", GPT2, EVALUATION, "ClassBlocks"),
    ],
)
def test_default_schedule_for_typical_shapes(set_thread_count, backend, shape, spec, expected_schedule):
    pytest.importorskip(backend)
    set_thread_count(4)  # the CPU schedules' size limits depend on the thread count
    row_count, feature_count, class_count = shape
    with torch.device("meta"):
        x, weight = torch.empty(row_count, feature_count), torch.empty(class_count, feature_count)
        inputs = LossInputs(x, weight, bias=None, target=torch.empty(row_count, dtype=torch.int64))
    assert schedules.select_schedule(inputs, spec, backend).__name__ == expected_schedule


@pytest.fixture
def new_schedule_spy(monkeypatch):
    """Add one module to the `schedules` package and one entry to `SCHEDULES`. Yield a spy on the schedule's `_run`."""
    module_directory = Path(__file__).parent / "example_schedules"
    monkeypatch.setattr(schedules, "__path__", [*schedules.__path__, str(module_directory)])
    monkeypatch.setitem(schedules.SCHEDULES, "numba", [NEW_SCHEDULE_PATH, *schedules.SCHEDULES["numba"]])
    schedule = schedules.load_schedule(NEW_SCHEDULE_PATH)
    with mock.patch.object(schedule, "_run", autospec=True, side_effect=schedule._run) as spy:
        yield spy


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_autograd_uses_new_schedule(new_schedule_spy, is_compiled):
    function = ts.linear_cross_entropy
    if is_compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    tensors, grad_output = make_inputs(), torch.tensor(-2.5)
    actual = compute_loss_and_gradients(function, tensors, grad_output)
    assert new_schedule_spy.call_count == 1
    assert_close(actual, compute_float64_reference(tensors, grad_output))


def test_trainer_entry_point_uses_new_schedule(new_schedule_spy):
    tensors, row_indices = make_inputs(), torch.tensor([5, 0, 2])
    inputs = LossInputs(tensors.x.detach(), tensors.weight.detach(), tensors.bias.detach(), tensors.target)
    result = GradientCalculator().compute(inputs, row_indices=row_indices)
    assert new_schedule_spy.call_count == 1
    batch = tensors._replace(x=inputs.x[row_indices], target=inputs.target[row_indices])
    assert_close([result.loss, result.gradients.weight, result.gradients.bias], compute_float64_reference(batch))


def test_unsupported_call_does_not_use_new_schedule(new_schedule_spy):
    tensors = make_inputs()
    actual = compute_loss_and_gradients(ts.linear_cross_entropy, tensors, softcap=3.0)
    assert new_schedule_spy.call_count == 0
    assert_close(actual, compute_float64_reference(tensors, softcap=3.0))


def test_backend_configs_include_new_schedule(new_schedule_spy):
    assert "numba-cpu-full_logits" in map(str, list_backend_configs())
