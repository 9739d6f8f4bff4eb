"""Measurement of time and peak memory."""

import ctypes
import gc
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from torch_softmax.runtime import buffer_pool

StepFunction = Callable[[], object]

MIN_ROUND_COUNT = 3
MIN_SAMPLE_SECONDS = 0.02  # a step shorter than this is called several times per timing sample
MAX_MAIN_KERNELS = 4
MAX_KERNEL_NAME_LENGTH = 48


def measure_seconds(step: StepFunction, device: str = "cpu", call_count: int = 1) -> float:
    """Return the mean time of `call_count` calls of `step`."""
    _synchronize_device(device)
    start = time.perf_counter()
    for _ in range(call_count):
        step()
    _synchronize_device(device)
    return (time.perf_counter() - start) / call_count


def _synchronize_device(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def estimate_warm_seconds(step: StepFunction, device: str = "cpu") -> float:
    """Return the time of the faster of two calls, since the first call may include compilation."""
    return min(measure_seconds(step, device), measure_seconds(step, device))


def measure_interleaved(
    steps: dict[str, StepFunction], device: str = "cpu", budget_seconds: float = 1.0
) -> dict[str, float]:
    """Return the median seconds per call of each step, from at least `MIN_ROUND_COUNT` samples of each.

    The steps run round-robin, so that a change in the machine's speed affects all steps equally. The number of rounds
    is chosen so that a step of median duration runs for about `budget_seconds` in total.
    """
    estimates = {name: estimate_warm_seconds(step, device) for name, step in steps.items()}
    sample_seconds = max(MIN_SAMPLE_SECONDS, statistics.median(estimates.values()))
    round_count = max(MIN_ROUND_COUNT, int(budget_seconds / sample_seconds))

    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(round_count):
        for name, step in steps.items():
            call_count = max(1, int(MIN_SAMPLE_SECONDS / estimates[name]))
            times[name].append(measure_seconds(step, device, call_count))
    return {name: statistics.median(values) for name, values in times.items()}


def profile_main_kernels(step: StepFunction, device: str = "cpu") -> list[str]:
    """Return the names of the GPU kernels, or of the CPU operators, that take most of the time of `step`, with shares.

    This shows which implementation a library has selected, which some do silently.
    """
    with torch.profiler.profile() as profiler:
        measure_seconds(step, device)
    times = {
        event.key: event.self_device_time_total if device == "cuda" else event.self_cpu_time_total
        for event in profiler.key_averages()
        if event.device_type.name.lower() == device
    }
    total_time = sum(times.values())
    names = sorted(times, key=times.get, reverse=True)[:MAX_MAIN_KERNELS]
    return [f"`{name[:MAX_KERNEL_NAME_LENGTH]}` {times[name] / total_time:.0%}" for name in names if times[name] > 0]


def measure_cold_peak_bytes(create_step: Callable[[], StepFunction], device: str = "cpu") -> float:
    """Return `measure_peak_bytes` for the first call of the step that `create_step` returns.

    On a Linux CPU, the step runs in a new process, so `create_step` must be picklable. In this process, the step could
    reuse buffers that an earlier call left in a pool, a heap or a BLAS library, and those would not be measured. For
    the same reason, `create_step` should load the step's code with a call that is too small to leave any buffers.
    CUDA needs no new process, because its allocator's statistics exclude cached blocks.
    """
    if device == "cuda" or sys.platform != "linux":
        return _create_and_measure(create_step, device)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])  # not torch_softmax, whose kernels use one thread after a fork
    with ProcessPoolExecutor(1, mp_context=context) as executor:
        return executor.submit(_create_and_measure, create_step, device).result()


def _create_and_measure(create_step: Callable[[], StepFunction], device: str) -> float:
    return measure_peak_bytes(create_step(), device)


def measure_peak_bytes(step: StepFunction, device: str = "cpu") -> float:
    """Return the peak memory increase during `step`: torch's allocations on CUDA, RSS on Linux, and NaN elsewhere."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - initial_bytes
    if sys.platform != "linux":
        return float("nan")
    buffer_pool.clear_pool()  # buffers reused from an earlier call would not be counted
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak RSS
    initial_bytes = _read_process_status_bytes("VmRSS")
    step()
    return _read_process_status_bytes("VmHWM") - initial_bytes


def _read_process_status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    kibibytes = re.search(rf"{field}:\s+(\d+)", status).group(1)
    return 1024 * int(kibibytes)
