"""Tests of the host code that runs only for CUDA tensors.

They use fake CUDA tensors. Reading a value from a fake tensor raises an error, so any synchronisation fails the test.
"""

import contextlib
import functools
import subprocess
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_softmax import kernels
from torch_softmax.formula import LogitScales
from torch_softmax.kernels.torch import cross_entropy
from torch_softmax.ops import autograd, custom_op, scales
from torch_softmax.ops.planner import make_schedule
from torch_softmax.ops.topk import search_top_logits
from torch_softmax.runtime import labels, matmul, storage
from torch_softmax.runtime.records import DivergenceOptions, LossInputs, LossOptions, LossSpec, NeedsGrad

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or not torch.version.cuda, reason="needs a CUDA build and no GPU"
)
NEEDS_GRAD = NeedsGrad(x=True, weight=True, bias=True)
# Shapes are (N, D, K).
LLAMA_SHAPE = (4096, 4096, 128256)
GEMMA_SHAPE = (8192, 2304, 256000)
GPT2_SHAPE = (16384, 768, 50257)
RECOMMENDER_SHAPE = (16384, 64, 1000000)


@pytest.fixture
def launches(monkeypatch):
    """Run the test on a fake GPU, and yield a list that records each Triton launch's arguments. No kernel runs."""
    from torch_softmax.kernels import gpu
    from torch_softmax.kernels.gpu import tuning
    from torch_softmax.schedules import gpu_fused

    recorded_arguments = []
    monkeypatch.setattr(
        gpu.launcher,
        "compile_and_launch",
        lambda config, program_count, arguments: recorded_arguments.append(arguments),
    )
    for module in gpu.row_launch, gpu.gradient_scaling, gpu_fused:  # fake tensors have no address
        monkeypatch.setattr(
            module, "get_alignment_flags", lambda *tensors: tuple(tensor is not None for tensor in tensors)
        )
    monkeypatch.setattr(storage, "PLAIN_TENSOR_TYPES", storage.PLAIN_TENSOR_TYPES | {FakeTensor})
    monkeypatch.setattr(
        kernels, "select_backend", lambda name, x: kernels.TORCH_BACKEND if name == "torch" else gpu.BACKEND
    )
    monkeypatch.setattr(matmul, "_has_native_bfloat16", matmul._has_native_bfloat16.__wrapped__)  # without its cache
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(tuning, "get_gpu_properties", lambda device: tuning.GpuProperties((9, 0), 132))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with FakeTensorMode():
        yield recorded_arguments


def make_fake_call(shape, dtype, *, is_basic=False, **options):
    """Return the inputs and the spec of a call, with class weights and `returns_stats` unless `is_basic` is True."""
    row_count, feature_count, class_count = shape
    make_tensor = functools.partial(torch.empty, dtype=dtype, device="cuda")
    inputs = LossInputs(
        x=make_tensor(row_count, feature_count),
        weight=make_tensor(class_count, feature_count),
        bias=make_tensor(class_count),
        target=make_tensor(row_count, dtype=torch.long),
        class_weight=None if is_basic else make_tensor(class_count, dtype=torch.float32),
    )
    return inputs, LossSpec(LossOptions(**options), dtype, NEEDS_GRAD, returns_stats=not is_basic)


def run_forward(inputs, spec):
    return make_schedule(inputs, spec, can_defer=True).run_forward(inputs)


def run_forward_and_backward(inputs, spec):
    """Return the result of forward and the final gradients."""
    schedule = make_schedule(inputs, spec, can_defer=True)
    result = schedule.run_forward(inputs)
    grad_output = torch.ones_like(result.loss)
    if result.saved is None:  # forward computed the gradients
        return result, autograd.scale_gradients(result.gradients, grad_output, inputs, spec, in_place=True)
    return result, schedule.run_backward(inputs, result.saved, grad_output)


def assert_all_tensors_are_cuda(launches):
    assert launches
    assert all(value.is_cuda for value in tree_leaves(launches) if torch.is_tensor(value))


class KernelOperatorRecorder(TorchDispatchMode):
    """Records the name and the arguments of each ATen operator that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if operator.namespace == "aten" and not operator.is_view and "empty" not in name:
            self.calls.append((name, args))
        return operator(*args, **kwargs or {})

    def get_matmul_arguments(self):
        return [arguments for name, arguments in self.calls if name in ("mm", "addmm")]

    def has_float32_out_dtype(self):
        """Return whether any matmul was called with `out_dtype=torch.float32`."""
        return any(value is torch.float32 for arguments in self.get_matmul_arguments() for value in arguments)


class PeakMemoryTracker(TorchDispatchMode):
    """Tracks the maximum number of bytes that the tensors allocated in this mode hold at once."""

    def __init__(self):
        super().__init__()
        self.bytes_by_storage = {}
        self.peak_bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if torch.is_tensor(result) and not any(returned.alias_info for returned in operator._schema.returns):
            new_storage = result.untyped_storage()
            self.bytes_by_storage[StorageWeakRef(new_storage)] = new_storage.nbytes()
            self.bytes_by_storage = {
                reference: size for reference, size in self.bytes_by_storage.items() if not reference.expired()
            }
            self.peak_bytes = max(self.peak_bytes, sum(self.bytes_by_storage.values()))
        return result


@pytest.mark.parametrize(
    "shape, max_launches", [((128, 784, 10), 5), ((256, 512, 100), 9), ((4096, 2048, 1000), 9)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_small_call_launches_no_more_kernels_than_eager(launches, shape, max_launches, dtype):
    """`F.linear` with `F.cross_entropy` takes nine launches."""
    inputs, spec = make_fake_call(shape, dtype, is_basic=True)
    with KernelOperatorRecorder() as recorder:
        run_forward_and_backward(inputs, spec)
    assert 2 <= len(launches) <= max_launches - len(recorder.calls), [name for name, _ in recorder.calls]


@pytest.mark.parametrize(
    "dtype, row_count, matmul_count",
    [
        (torch.float32, 512, 3),
        (torch.float32, 20000, 3),
        (torch.bfloat16, 512, 3),
        (torch.float16, 20000, 3),
        (torch.bfloat16, 20000, 2),  # `GpuExpEpilogue` computes the logits itself
    ],
    ids=str,
)
def test_large_matmuls_are_aligned_with_odd_class_count(launches, dtype, row_count, matmul_count):
    inputs, spec = make_fake_call((row_count, 768, 50257), dtype)
    with KernelOperatorRecorder() as recorder:
        run_forward_and_backward(inputs, spec)
    aligned_multiply_adds = 0
    for arguments in recorder.get_matmul_arguments():
        *_, a, b = filter(torch.is_tensor, arguments)
        contiguous_sizes = [matrix.shape[matrix.stride().index(1)] for matrix in (a, b)]
        if all(size * dtype.itemsize % 16 == 0 for size in [*contiguous_sizes, b.shape[1]]):
            aligned_multiply_adds += a.numel() * b.shape[1]
    assert aligned_multiply_adds == matmul_count * row_count * 768 * 50256


def test_cached_schedule_reads_current_allow_fp16_accumulation(launches, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", mock.Mock())
    inputs, spec = make_fake_call((5000, 256, 100000), torch.float16, chunk_size=2500)
    schedule = make_schedule(inputs, spec, can_defer=True)
    for is_allowed in False, True:
        torch.backends.cuda.matmul.allow_fp16_accumulation = is_allowed
        with KernelOperatorRecorder() as recorder:
            schedule.run_forward(inputs)
        assert recorder.has_float32_out_dtype() == (not is_allowed)


@pytest.mark.parametrize("capability, supports_out_dtype", [((8, 0), True), ((7, 5), False)], ids=["sm_80", "sm_75"])
def test_torch_backend_accumulates_bfloat16_dw_in_float32(launches, monkeypatch, capability, supports_out_dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(cross_entropy, "GPU_BLOCK_ELEMENTS", 2**27)  # fewer blocks make the test faster
    inputs, spec = make_fake_call((5000, 64, 100000), torch.bfloat16, backend="torch", chunk_size=2500)
    with KernelOperatorRecorder() as recorder:
        assert run_forward(inputs, spec).gradients.weight.dtype == torch.float32
    assert recorder.has_float32_out_dtype() == supports_out_dtype
    assert not launches


@pytest.mark.parametrize("shape, is_capturable", [((128, 784, 10), True), (LLAMA_SHAPE, False)], ids=["small", "large"])
def test_operator_is_cudagraph_unsafe_only_if_it_may_synchronize(launches, shape, is_capturable):
    inputs, spec = make_fake_call(shape, torch.bfloat16)
    tags = []

    class TagRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "torch_softmax":
                tags.extend(operator.tags)
            return operator(*args, **kwargs or {})

    with TagRecorder():
        custom_op.compute_loss(inputs, spec)
    assert torch.Tag.pt2_compliant_tag in tags
    assert (torch.Tag.cudagraph_unsafe not in tags) == is_capturable
    assert make_schedule(inputs, spec, can_defer=False).may_synchronize == (not is_capturable)


@pytest.mark.parametrize(
    "shape, is_capturing, sync_debug_mode, should_synchronize",
    [
        pytest.param(LLAMA_SHAPE, False, 0, True, id="large"),
        pytest.param(LLAMA_SHAPE, True, 0, False, id="large_during_capture"),
        pytest.param(LLAMA_SHAPE, False, 2, False, id="large_in_sync_debug_mode"),
        pytest.param((512, 512, 1000), False, 0, False, id="small"),
    ],
)
def test_only_large_calls_synchronize_to_drop_ignored_rows(
    launches, monkeypatch, shape, is_capturing, sync_debug_mode, should_synchronize
):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: sync_debug_mode)
    drop_ignored_rows = mock.Mock(side_effect=lambda inputs, spec, selection, row_multiple: selection)
    monkeypatch.setattr(labels, "drop_ignored_rows", drop_ignored_rows)
    run_forward(*make_fake_call(shape, torch.bfloat16))
    assert drop_ignored_rows.called == should_synchronize


@pytest.mark.parametrize(
    "has_compiler, error, expected_reason",
    [
        pytest.param(False, None, "C compiler", id="no_compiler"),
        pytest.param(True, subprocess.CalledProcessError(1, "gcc"), "Python.h", id="no_python_headers"),
        pytest.param(True, Exception("ptxas fatal: Value 'sm_121a' is not defined"), "sm_121a", id="unknown_gpu"),
    ],
)
def test_fallback_to_torch_backend_warns_once(monkeypatch, has_compiler, error, expected_reason):
    from torch_softmax.kernels import gpu

    monkeypatch.setattr(gpu, "IS_INTERPRETED", value=False)
    monkeypatch.setattr(gpu, "_probe_kernel", mock.Mock(**{"warmup.side_effect": error}))
    monkeypatch.setattr(gpu.shutil, "which", lambda name: name if has_compiler else None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 1))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(kernels, "_load_backend", functools.cache(kernels._load_backend.__wrapped__))
    x = mock.Mock(device=torch.device("cuda", 0))
    with pytest.warns(RuntimeWarning, match=expected_reason) as recorded_warnings:
        assert kernels.select_backend(None, x) is kernels.select_backend(None, x) is kernels.TORCH_BACKEND
    assert len(recorded_warnings) == 1
    with pytest.raises(RuntimeError, match=expected_reason):
        kernels.select_backend("triton", x)


@pytest.mark.parametrize(
    "shape", [(60000, 784, 10), (256, 512, 100), RECOMMENDER_SHAPE, GPT2_SHAPE, LLAMA_SHAPE, GEMMA_SHAPE], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_forward_and_backward_do_not_synchronize(launches, shape, dtype, reduction):
    inputs, spec = make_fake_call(shape, dtype, reduction=reduction, label_smoothing=0.1)
    result, gradients = run_forward_and_backward(inputs, spec)
    assert result.loss.dtype == torch.float32
    assert result.statistics.ranks.shape == (len(inputs.x), 2)
    for name in "x", "weight", "bias":
        assert getattr(gradients, name).shape == getattr(inputs, name).shape
        assert getattr(gradients, name).is_cuda
    assert_all_tensors_are_cuda(launches)


@pytest.mark.parametrize("shape", [(128, 784, 10), (512, 768, 50257), (8192, 50, 50257), GEMMA_SHAPE], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("loss_name", ["log_probs", "divergence", "margin"])
def test_log_probs_divergence_and_margin_with_tensor_scales_do_not_synchronize(launches, shape, dtype, loss_name):
    inputs, spec = make_fake_call(shape, dtype, is_basic=True)
    spec = spec._replace(needs_grad=NEEDS_GRAD._replace(scales=True))
    temperature = torch.ones((), device="cuda")
    model_scales = [LogitScales(1.0, None)] * (2 if loss_name == "divergence" else 1)
    # A tensor `temperature` makes the scales a tensor too.
    _, scales_tensor = scales.divide_by_temperature(inputs.x, temperature, model_scales)
    inputs = inputs._replace(scales=scales_tensor)
    if loss_name == "divergence":
        inputs = inputs._replace(teacher_x=inputs.x, teacher_weight=inputs.weight)
        spec = spec._replace(divergence=DivergenceOptions(0.5, 1.0, None), teacher_dtype=dtype)
    elif loss_name == "margin":
        inputs = inputs._replace(label_offset=inputs.x[:, 0])
    else:
        spec = spec._replace(
            options=LossOptions(reduction="none"), returns_stats=True, returns_all_outputs=True, upcast_logits=True
        )
    _, gradients = run_forward_and_backward(inputs, spec)
    for name in "x", "weight", "scales":
        assert getattr(gradients, name).shape == getattr(inputs, name).shape
    assert_all_tensors_are_cuda(launches)


@pytest.mark.parametrize(
    "shape, expected_chunk_rows", [(LLAMA_SHAPE, 4096), (GEMMA_SHAPE, 2048)], ids=["llama", "gemma"]
)
def test_chunks_of_large_heads_have_thousands_of_rows(launches, shape, expected_chunk_rows):
    run_forward(*make_fake_call(shape, torch.bfloat16))
    assert {len(arguments["logits_ptr"]) for arguments in launches} == {expected_chunk_rows}


@pytest.mark.parametrize("options", [{"chunk_size": 256}, {"chunk_size": 2048}, {"reduction": "none"}], ids=str)
def test_peak_memory_of_gemma_head_is_under_300_mb_excluding_gradients(launches, monkeypatch, options):
    inputs, spec = make_fake_call(GEMMA_SHAPE, torch.bfloat16, is_basic=True, **options)
    # Recording the launches would keep their buffers alive.
    monkeypatch.setattr("torch_softmax.kernels.gpu.launcher.compile_and_launch", lambda *_: None)
    with PeakMemoryTracker() as tracker:
        _, gradients = run_forward_and_backward(inputs, spec)
    gradient_bytes = sum(gradient.numel() * 2 for gradient in gradients if gradient is not None)
    assert 100e6 < tracker.peak_bytes - gradient_bytes < 300e6


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"label_smoothing": 0.1}], ids=str)
def test_peak_memory_of_a_million_classes_is_under_256_mb_excluding_gradients(launches, monkeypatch, options):
    inputs, spec = make_fake_call(RECOMMENDER_SHAPE, torch.bfloat16, is_basic=True, **options)
    monkeypatch.setattr("torch_softmax.kernels.gpu.launcher.compile_and_launch", lambda *_: None)
    with PeakMemoryTracker() as tracker:
        _, gradients = run_forward_and_backward(inputs, spec)
    gradient_bytes = sum(gradient.numel() * 2 for gradient in gradients if gradient is not None)
    assert 0 < tracker.peak_bytes - gradient_bytes < 256e6


@pytest.mark.parametrize("function_name", ["loss", "topk"])
def test_peak_memory_with_exclude_is_under_256_mb_excluding_gradients(launches, monkeypatch, function_name):
    inputs, spec = make_fake_call(RECOMMENDER_SHAPE, torch.bfloat16, is_basic=True)
    inputs = inputs._replace(exclude=inputs.target.new_empty((len(inputs.x), 50)))
    monkeypatch.setattr("torch_softmax.kernels.gpu.launcher.compile_and_launch", lambda *_: None)
    gradients = []
    with PeakMemoryTracker() as tracker:
        if function_name == "loss":
            _, gradients = run_forward_and_backward(inputs, spec)
        else:  # fewer rows and classes give blocks of the same size, and a faster test
            search_top_logits(
                inputs.x[:4096], inputs.weight[:32768], inputs.bias[:32768], 10, exclude=inputs.exclude[:4096]
            )
    gradient_bytes = sum(gradient.numel() * 2 for gradient in gradients if gradient is not None)
    assert 0 < tracker.peak_bytes - gradient_bytes < 256e6
