"""Limits on the memory, arithmetic and imports of a call."""

import functools
import subprocess
import sys

import pytest
import torch
from operator_recorder import OperatorRecorder
from reference import LossArguments, compute_eager_loss, compute_loss_and_gradients, make_inputs
from subprocess_cases import run_subprocess_case

import torch_softmax as ts
from torch_softmax.schedules import deferral, sizing


def record_operators(tensors, **options):
    with OperatorRecorder() as recorder:
        compute_loss_and_gradients(ts.linear_cross_entropy, tensors, **options)
    return recorder


@pytest.mark.parametrize(
    "trainable_symbols, options, expected_matmul_count",
    [
        ("xW", {}, 3),
        ("x", {}, 2),
        ("W", {}, 2),
        ("", {}, 1),
        ("x", {"reduction": "none"}, 2),
        ("xW", {"reduction": "none"}, 3.75),  # backward recomputes the logits of three of the four chunks
        ("xW", {"reduction": "none", "chunk_size": 40}, 3),
    ],
)
def test_matmuls_skip_ignored_rows_and_unneeded_gradients(trainable_symbols, options, expected_matmul_count):
    x, weight, labels, _ = make_inputs(row_count=100, feature_count=20, class_count=50)
    labels[:60] = -100
    x.requires_grad = "x" in trainable_symbols
    weight.requires_grad = "W" in trainable_symbols
    options = {"backend": "torch", "chunk_size": 10} | options
    recorder = record_operators(LossArguments(x, weight, labels), **options)
    assert recorder.multiplication_count == expected_matmul_count * 40 * 20 * 50


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("has_native_bfloat16", [False, True], ids=["no_native_bfloat16", "native_bfloat16"])
def test_bfloat16_allocates_no_weight_sized_tensor_except_dw_and_its_accumulator(
    monkeypatch, backend, has_native_bfloat16
):
    monkeypatch.setattr(sizing, "has_native_bfloat16", lambda: has_native_bfloat16)
    row_count = 16 if has_native_bfloat16 else 256
    x, weight, labels, _ = make_inputs(row_count, feature_count=512, class_count=20000, dtype=torch.bfloat16)

    def count_weight_sized_tensors(**options):
        recorder = record_operators(LossArguments(x, weight, labels), backend=backend, **options)
        return sum(element_count >= weight.numel() for element_count in recorder.allocated_element_counts)

    assert count_weight_sized_tensors(chunk_size=row_count // 4) == 1  # class blocks allocate only dW
    monkeypatch.setattr(deferral, "_has_tiny_chunk_size", lambda *_: False)  # so `chunk_size` selects row chunks
    assert count_weight_sized_tensors(chunk_size=row_count // 2) == 2  # row chunks: dW and a float32 accumulator
    x.requires_grad = False
    weight.requires_grad = False
    with torch.no_grad():
        assert count_weight_sized_tensors() == 0
    x.requires_grad = True
    assert count_weight_sized_tensors() == 0


def measure_saved_bytes(loss_function, tensors, call_count):
    """Return the bytes that the sum of `call_count` calls saves for backward, excluding the inputs."""
    storages = {}

    def record_storage(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        sum(loss_function(**tensors._asdict()) for _ in range(call_count))
    for tensor in tensors:
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("shape", [(64, 512, 20000), (300, 1024, 3000), (10000, 512, 16)], ids=str)
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_sum_of_losses_saves_no_more_bytes_for_backward_than_eager(shape, backend):
    tensors = make_inputs(*shape)
    actual = measure_saved_bytes(functools.partial(ts.linear_cross_entropy, backend=backend), tensors, call_count=16)
    padding_factor = 1.01  # each row of logits is padded to whole cache lines
    assert actual <= padding_factor * measure_saved_bytes(compute_eager_loss, tensors, call_count=16)


def test_logits_larger_than_gradients_are_not_saved():
    tensors = make_inputs(row_count=2000, feature_count=64, class_count=5000)
    gradient_bytes = tensors.x.nbytes + tensors.weight.nbytes + tensors.bias.nbytes
    assert measure_saved_bytes(ts.linear_cross_entropy, tensors, call_count=1) == gradient_bytes


def test_number_of_bfloat16_matmul_shapes_is_bounded(monkeypatch):
    """oneDNN caches memory for each matmul shape, and never frees that memory."""
    monkeypatch.setattr(sizing, "has_native_bfloat16", lambda: True)
    tensors = make_inputs(row_count=200, feature_count=8, class_count=40, dtype=torch.bfloat16)
    shapes = set()
    for ignored_row_count in range(200):
        tensors.target[:ignored_row_count] = -100
        shapes |= record_operators(tensors, backend="torch").matmul_shapes
    assert shapes
    assert len(shapes) <= 3 * 32


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.skipif(not sizing.has_native_bfloat16(), reason="needs a CPU with bfloat16 instructions")
def test_memory_grows_less_than_100_mb_as_ignored_row_count_changes():
    assert float(run_subprocess_case("measure_growth_with_ignored_rows").stdout) < 100


def test_topk_never_allocates_full_logits():
    head = ts.SoftmaxLinear(4, 20000)
    with OperatorRecorder() as recorder:
        head.topk(torch.randn(1024, 4))
    assert max(recorder.allocated_element_counts) <= 1024 * 20000 / 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("options", [{}, {"backend": "torch"}, {"reduction": "none", "label_smoothing": 0.1}], ids=str)
def test_peak_memory_is_a_fraction_of_full_logits(options):
    from measure import measure_peak_bytes

    warmup_tensors = make_inputs(row_count=300, feature_count=8, class_count=50000)
    compute_loss_and_gradients(ts.linear_cross_entropy, warmup_tensors, **options)
    tensors = make_inputs(row_count=4096, feature_count=8, class_count=50000)
    logit_bytes = 4096 * 50000 * 4
    assert (
        measure_peak_bytes(lambda: compute_loss_and_gradients(ts.linear_cross_entropy, tensors, **options))
        < logit_bytes / 3
    )


def test_import_loads_no_slow_modules():
    slow_modules = "{'numba', 'triton', 'scipy', 'tensorboard', 'torchvision', 'torch._dynamo', 'transformers'}"
    code = f"""
import sys, torch_softmax.cli
assert 'torch' not in sys.modules
import torch
torch_modules = set(sys.modules)
from torch_softmax import SoftmaxLinear
from torch_softmax import Stats
from torch_softmax import cross_entropy
assert not {slow_modules} & (set(sys.modules) - torch_modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_fit_on_arrays_imports_no_file_readers():
    reader_modules = {"pandas", "pyarrow", "scipy.ndimage", "scipy.sparse", "sympy", "tensorboard", "torchvision"}
    code = f"""
import sys, torch_softmax.cli.commands
torch_softmax.fit([[0], [1]], ["a", "b"], C=1).predict([[0]])
assert not {reader_modules} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
