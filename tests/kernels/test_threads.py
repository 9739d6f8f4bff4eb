"""The CPU kernels under threads, forks and signals. The tests most likely to hang run in a subprocess."""

import multiprocessing
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from reference import assert_close, assert_close_to_reference, compute_loss_and_gradients, make_inputs
from subprocess_cases import run_subprocess_case

import torch_softmax as ts
from torch_softmax.kernels.cpu import gemm, threads
from torch_softmax.kernels.cpu.compiler import get_compiled_kernel
from torch_softmax.kernels.cpu.kernel_args import CpuKernelArgs

# Maps each schedule to an (N, D, K) shape that selects it.
SHAPES = {
    "cpu_few_classes": (5000, 100, 10),
    "cpu_few_rows": (16, 100, 3000),
    "cpu_single_chunk": (300, 100, 700),
    "row_chunks": (4100, 100, 700),
}
requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="uses fork")


def run_step(inputs):
    return compute_loss_and_gradients(ts.linear_cross_entropy, inputs)


def make_inputs_per_schedule():
    return [make_inputs(*shape) for shape in SHAPES.values()]


@pytest.fixture(autouse=True)
def enable_gemm_kernel(monkeypatch):
    monkeypatch.setattr(gemm, "IS_FASTER_THAN_TORCH", True)


@pytest.fixture(params=["openmp", "python_threads"])
def threading_layer(request, monkeypatch):
    if request.param == "python_threads":
        monkeypatch.setattr(threads, "OPENMP_ADDRESS", 0)
    elif not threads.OPENMP_ADDRESS:
        pytest.skip("this build of torch has no OpenMP entry point")
    return request.param


@pytest.mark.parametrize("thread_count", [1, 3, 7])
def test_any_thread_count_matches_reference(set_thread_count, monkeypatch, thread_count):
    """OpenMP and Python threads must also agree bitwise, so one comparison with the reference covers both."""
    default_thread_count = torch.get_num_threads()
    for inputs in make_inputs_per_schedule():
        set_thread_count(thread_count)
        default_result = run_step(inputs)
        with monkeypatch.context() as patch:
            patch.setattr(threads, "OPENMP_ADDRESS", 0)
            assert all(map(torch.equal, run_step(inputs), default_result))
        set_thread_count(default_thread_count)  # the reference is slow with more threads than cores
        assert_close_to_reference(default_result, inputs)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_python_worker_count_is_thread_count_minus_one(set_thread_count, monkeypatch, thread_count):
    finished_worker_ids = queue.SimpleQueue()
    worker_kernel = get_compiled_kernel(threads._worker_kernel, CpuKernelArgs, torch.float32)

    def call_and_record(args_address):
        worker_kernel.call(args_address)  # returns at shutdown
        finished_worker_ids.put(threading.get_ident())

    monkeypatch.setattr(threads, "get_compiled_kernel", lambda *_: worker_kernel._replace(call=call_and_record))
    monkeypatch.setattr(threads, "OPENMP_ADDRESS", 0)
    set_thread_count(thread_count)
    run_step(make_inputs(*SHAPES["cpu_few_classes"]))
    for _ in range(thread_count - 1):
        assert finished_worker_ids.get(timeout=60) != threading.get_ident()
    assert finished_worker_ids.empty()


def test_concurrent_and_sequential_calls_give_bitwise_equal_results(threading_layer):
    all_inputs = make_inputs_per_schedule()
    sequential_results = [run_step(inputs) for inputs in all_inputs]
    with ThreadPoolExecutor(4) as pool:
        for actual, expected in zip(pool.map(run_step, all_inputs * 8), sequential_results * 8):
            assert all(map(torch.equal, actual, expected))


@requires_fork
def test_forked_children_compute_the_same_loss():
    all_inputs = [[tensor.detach() for tensor in inputs] for inputs in make_inputs_per_schedule()]
    expected_losses = [ts.linear_cross_entropy(*inputs) for inputs in all_inputs]
    loader = torch.utils.data.DataLoader(
        all_inputs,
        batch_size=None,
        collate_fn=lambda inputs: ts.linear_cross_entropy(*inputs),
        num_workers=2,
        timeout=60,
        multiprocessing_context="fork",
    )
    assert_close(list(loader), expected_losses)

    # Unlike a DataLoader worker, this child keeps the parent's thread count, so torch's own operators would hang in it.
    def check_loss():
        sys.exit(ts.linear_cross_entropy(*all_inputs[0]).item() != expected_losses[0].item())

    child = multiprocessing.get_context("fork").Process(target=check_loss, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@requires_fork
def test_forking_does_not_change_matmul_results_in_another_thread():
    assert run_subprocess_case("check_fork_during_matmul").stderr == ""


@requires_fork
def test_exception_from_signal_handler_propagates_and_does_not_corrupt_results():
    assert run_subprocess_case("check_signals").stderr == ""


@requires_fork
def test_child_can_compile_after_fork_during_compilation(tmp_path):
    run_subprocess_case("check_fork_during_compilation", NUMBA_CACHE_DIR=str(tmp_path))


@requires_fork
def test_first_call_in_forked_child_does_not_hang():
    code = """
import os, signal, torch_softmax as ts, torch
x, weight, labels = torch.randn(5000, 100), torch.randn(10, 100), torch.arange(5000) % 10
x @ x.T  # starts OpenMP's threads
if os.fork() == 0:
    signal.alarm(120)
    os._exit(not ts.linear_cross_entropy(x, weight, labels) > 0)
assert os.wait()[1] == 0"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="uses LD_PRELOAD")
def test_kernels_use_a_preloaded_openmp_runtime(tmp_path):
    """A renamed copy of libgomp substitutes for Intel's OpenMP runtime: torch's calls bind to either when preloaded."""
    mapped_paths = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    original = next((Path(path) for path in sorted(mapped_paths) if "libgomp" in path), None)
    if original is None:
        pytest.skip("this build of torch does not use libgomp")
    preloaded = tmp_path / "libcopy.so.1"
    preloaded.write_bytes(original.read_bytes().replace(b"libgomp.so", b"libcopy.so"))
    assert run_subprocess_case("check_preloaded_openmp", preloaded, LD_PRELOAD=str(preloaded)).returncode == 0
