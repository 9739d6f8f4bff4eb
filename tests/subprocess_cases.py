"""Test cases that need a separate process, because they could hang or crash, or must run before an import.

A test calls `run_subprocess_case(name, ...)`, which runs the function `name` of this file as:

    python tests/subprocess_cases.py NAME [ARGUMENT ...]
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from unittest import mock

import torch
from reference import assert_close, assert_close_to_reference, compute_loss_and_gradients, make_inputs

import torch_softmax as ts
from torch_softmax.runtime.integers import round_up


def run_subprocess_case(name, *arguments, **environment):
    """Run the function `name` in a subprocess with these extra `environment` variables, and assert that it succeeds."""
    command = [sys.executable, __file__, name, *arguments]
    process = subprocess.Popen(
        command,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        stdout, stderr = process.communicate(timeout=180)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)  # also kills the children that it forked
        raise
    assert process.returncode == 0, f"exit code {process.returncode}: {stderr[-3000:]}"
    return subprocess.CompletedProcess(command, 0, stdout, stderr)


def run_in_forked_child(function):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # fork in a multi-threaded process
        child_pid = os.fork()
    if child_pid == 0:
        try:
            function()
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    _, status = os.waitpid(child_pid, 0)
    assert status == 0


def assert_loss_matches_reference(inputs, chunk_size=None, **options):
    actual = compute_loss_and_gradients(ts.linear_cross_entropy, inputs, chunk_size=chunk_size, **options)
    assert_close_to_reference(actual, inputs, **options)


def check_fork_during_matmul():
    """Fork DataLoader workers while another thread computes a loss and its gradients, which must not change."""
    import threadpoolctl

    def get_thread_counts():
        return {library["filepath"]: library["num_threads"] for library in threadpoolctl.threadpool_info()}

    inputs = make_inputs(1500, 700, 1500)
    initial_thread_counts = get_thread_counts()
    expected = compute_loss_and_gradients(ts.linear_cross_entropy, inputs)
    stop_event = threading.Event()
    comparisons = []

    def run_steps():
        while not stop_event.is_set() or not comparisons:
            actual = compute_loss_and_gradients(ts.linear_cross_entropy, inputs)
            comparisons.append(all(map(torch.equal, actual, expected)))

    thread = threading.Thread(target=run_steps, daemon=True)
    thread.start()
    for _ in range(10):
        loader = torch.utils.data.DataLoader(range(4), num_workers=1, timeout=60, multiprocessing_context="fork")
        assert len(list(loader)) == 4
        assert initial_thread_counts.items() <= get_thread_counts().items()
    stop_event.set()
    thread.join()
    assert all(comparisons)


def check_signals():
    """Interrupt calls with SIGALRM: in a forked child, and then in the parent with Python threads instead of OpenMP."""
    x, weight, labels, bias = (tensor.detach() for tensor in make_inputs(20000, 100, 10))
    expected_loss = ts.linear_cross_entropy(x, weight, labels, bias).item()

    class AlarmError(Exception):
        pass

    def raise_alarm(*_):
        raise AlarmError

    def interrupt_calls():
        signal.signal(signal.SIGALRM, raise_alarm)
        for attempt in range(300):
            losses = []
            with contextlib.suppress(AlarmError):
                signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + attempt))
                for _ in range(10000):
                    losses.append(ts.linear_cross_entropy(x, weight, labels, bias).item())
                raise AssertionError("the SIGALRM handler's exception did not propagate")
            assert set(losses) <= {expected_loss}

    run_in_forked_child(interrupt_calls)
    with mock.patch("torch_softmax.kernels.cpu.threads.OPENMP_ADDRESS", 0):
        assert ts.linear_cross_entropy(x, weight, labels, bias).item() == expected_loss
        interrupt_calls()


def check_fork_during_compilation():
    """Fork while another thread compiles a fused kernel, and compile the row kernel in the child."""
    torch.set_num_threads(1)
    thread_inputs, child_inputs = make_inputs(), make_inputs()
    threading.Thread(target=ts.linear_cross_entropy, args=thread_inputs).start()
    while "numba.core.compiler" not in sys.modules:
        time.sleep(0.01)
    time.sleep(0.5)
    run_in_forked_child(lambda: assert_loss_matches_reference(child_inputs, chunk_size=3))


def check_row_kernel():
    """Check a call with `chunk_size`, which selects the row kernel instead of a fused kernel."""
    assert_loss_matches_reference(make_inputs(), chunk_size=3)


def check_simd_layout(cpu_feature):
    """Check the kernels with the SIMD layout of a CPU that has `cpu_feature`, and print that layout.

    LLVM splits or joins vectors to suit the host, so every layout runs on any CPU.
    """
    import numba

    # Wrapping any function initialises Numba's code generator, which must see the host's real features.
    numba.njit(check_row_kernel)

    cpu_features = {cpu_feature: True} if cpu_feature == "neon" else {cpu_feature: True, "sse2": True}
    with mock.patch("llvmlite.binding.get_host_cpu_features", lambda: cpu_features):
        from torch_softmax.kernels.cpu import gemm, simd
    with mock.patch.multiple(gemm, IS_FASTER_THAN_TORCH=True, MIN_MULTIPLY_ADDS=1):
        for shape in itertools.product([1, 35, 131], [3, 16, 83], [2, 13, 257]):
            inputs = make_inputs(*shape)
            inputs.target[1::3] = -100
            for chunk_size in None, 50:
                assert_loss_matches_reference(inputs, chunk_size, label_smoothing=0.1)
        head = ts.SoftmaxLinear(5, 131)
        x = torch.randn(9, 5)
        assert_close(head.topk(x, 19), head.predict_proba(x).topk(19))
    print(f"{simd.REGISTER_COUNT} x {simd.VECTOR_BYTES}")


def check_guard_page_accesses():
    """Check the loss with an inaccessible page after each input. Repeat with one after the saved logits, dx and dW."""

    def copy_before_guard_page(tensor):
        data_bytes = round_up(tensor.nbytes, mmap.PAGESIZE)
        pages = mmap.mmap(-1, data_bytes + mmap.PAGESIZE)
        guard_address = torch.frombuffer(pages, dtype=torch.uint8).data_ptr() + data_bytes
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard_address), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        copy = torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=data_bytes - tensor.nbytes)
        return copy.view(tensor.shape).copy_(tensor.detach()).requires_grad_(tensor.requires_grad)

    for shape in itertools.product([1, 7, 301], [1, 9, 83, 401], [3, 35, 301]):
        inputs = make_inputs(*shape)
        assert_loss_matches_reference(inputs._make(map(copy_before_guard_page, inputs)))

    def allocate_before_guard_page(row_count, column_count, dtype, like, is_internal):
        return copy_before_guard_page(torch.zeros(row_count, column_count, dtype=dtype))

    torch.set_num_threads(5)  # so that the last task's classes start in the middle of a vector
    inputs = make_inputs(7, 401, 1008)  # rows of 1008 logits get no padding
    with mock.patch("torch_softmax.schedules.cpu_fused._allocate_matrix", allocate_before_guard_page):
        assert_loss_matches_reference(inputs)


def measure_growth_with_ignored_rows():
    """Print the growth of resident memory in MB, after a warm-up, over steps with varying numbers of ignored rows."""

    def get_resident_megabytes():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

    inputs = make_inputs(1024, 512, 2048, torch.bfloat16)

    def run_step(ignored_count):
        labels = inputs.target.clone()
        labels[:ignored_count] = -100
        compute_loss_and_gradients(ts.linear_cross_entropy, inputs._replace(target=labels))

    for ignored_count in range(0, 1024, 32):
        run_step(ignored_count)
    initial_megabytes = get_resident_megabytes()
    for ignored_count in range(1, 1024, 7):
        run_step(ignored_count)
    print(get_resident_megabytes() - initial_megabytes)


def measure_smoothed_steps(model_kind):
    """Print the peak increase in resident bytes over four steps of a smoothed loss that also materialises the logits.

    `model_kind` is "fused" to apply `ts.fuse` to the model, or "unfused".
    """
    sys.path.append(os.path.join(os.path.dirname(__file__), "..", "benchmarks"))
    from measure import measure_peak_bytes
    from small_net import compute_smoothed_loss

    warnings.filterwarnings("ignore", ".*builds its logits")

    def run_steps(row_count, step_count):
        model = torch.nn.Linear(64, 12000)
        model = ts.fuse(model) if model_kind == "fused" else model
        x, labels = torch.randn(row_count, 64), torch.randint(12000, (row_count,))
        for _ in range(step_count):
            logits = model(x)
            compute_smoothed_loss(logits.tanh(), labels).backward()  # `tanh` builds the logits
            del logits

    run_steps(300, step_count=1)  # loads the kernels
    print(measure_peak_bytes(lambda: run_steps(1024, step_count=4)))


def check_preloaded_openmp(library_path):
    from torch_softmax.kernels.cpu import threads

    assert ctypes.cast(ctypes.CDLL(library_path).GOMP_parallel, ctypes.c_void_p).value == threads.OPENMP_ADDRESS
    torch.set_num_threads(3)
    assert_loss_matches_reference(make_inputs(5000, 100, 10))


def get_address_space_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[0]) * mmap.PAGESIZE


def limit_address_space(headroom_bytes):
    import resource

    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (get_address_space_bytes() + headroom_bytes, hard_limit))


def repeat_call_under_address_limit(limit_time):
    """Check that the buffers pooled by three small calls do not make a large call exceed an address space limit.

    `limit_time` is "before" or "after", and says when the limit is set relative to the three small calls.
    """
    torch.set_num_threads(1)  # each thread would reserve a malloc arena

    def run_step(logit_mebibytes):
        row_count = logit_mebibytes * 8
        inputs = make_inputs(row_count, 8, 2**15)
        compute_loss_and_gradients(ts.linear_cross_entropy, inputs, chunk_size=row_count)

    run_step(1)
    if limit_time == "before":
        limit_address_space(340 * 2**20)
        run_step(256)
    for logit_mebibytes in 20, 50, 120:
        run_step(logit_mebibytes)
    if limit_time == "after":  # the buffer pool now holds 20 + 50 + 120 = 190 MiB
        limit_address_space(150 * 2**20)
    run_step(256)
    torch.ones(256 * 2**20, dtype=torch.uint8)  # the caller's own allocations fit too


if __name__ == "__main__":
    torch.manual_seed(0)
    _, name, *arguments = sys.argv
    globals()[name](*arguments)
