"""The environment of the tests, and the fixtures that several directories share."""

import gc
import importlib.util
import os
import uuid
import warnings

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads would take the cores from other test workers

os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # the tolerances are for matmuls in full float32

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        import interpreter

        interpreter.keep_comparisons_boolean()
        interpreter.patch_language_once_per_launch()
        interpreter.disable_overflow_checks()
        interpreter.cache_type_lookups()

from reference.schedules import BACKEND_CONFIGS, ScheduleOverride

from torch_softmax.fusing import deferral
from torch_softmax.ops import planner


def pytest_collection_modifyitems(items):
    """Without a GPU, mark the CUDA configurations as skipped. Skipping in `backend_config` would set up fixtures."""
    for item in items:
        config = item.callspec.params.get("backend_config") if hasattr(item, "callspec") else None
        if config is not None and config.device == "cuda" and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection scans the millions of objects that the imports have created


@pytest.fixture(autouse=True)
def reset_global_state(request, monkeypatch, tmp_path_factory):
    torch.manual_seed(0)
    planner.schedule_cache.clear()
    monkeypatch.setattr(deferral, "SMALL_HEAD_MAX_LOGITS", 0)  # otherwise small test models get no lazy logits
    if "tmp_path" in request.fixturenames:
        cache_directory = request.getfixturevalue("tmp_path") / "cache"
    else:  # creating a `tmp_path` for each of thousands of tests would take quadratic time
        cache_directory = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))


_SCHEDULE_OVERRIDE = pytest.StashKey()


@pytest.fixture(params=BACKEND_CONFIGS, ids=str)
def backend_config(request, monkeypatch):
    """Run the test once for each `BackendConfig`: a backend, a device, a schedule and an optional variant.

    The test is skipped if the schedule does not support the test's first loss call, and fails if the schedule never
    runs. The marks in reference/schedules.py limit a test to some of the configurations.
    """
    config = request.param
    if config.backend == "triton":
        pytest.importorskip("triton")
        if config.device == "cpu" and torch.cuda.is_available():
            pytest.skip("Triton's interpreter is used only on machines without a GPU")
    request.node.stash[_SCHEDULE_OVERRIDE] = ScheduleOverride(config, monkeypatch)
    return config


@pytest.fixture
def schedule_override(request, backend_config):
    """The `ScheduleOverride` that enforces the test's `backend_config`."""
    return request.node.stash[_SCHEDULE_OVERRIDE]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    override = item.stash.get(_SCHEDULE_OVERRIDE, None)
    assert override is None or override.has_run, "the test passed without running the schedule of its backend_config"
    return result


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """A function that runs the CLI in an empty directory, and returns its exit code, stdout and stderr."""
    from torch_softmax.cli import main

    monkeypatch.chdir(tmp_path)

    def run_main(*arguments):
        exit_code = main([str(argument) for argument in arguments])
        return exit_code, *capsys.readouterr()

    return run_main


@pytest.fixture
def launched_kernels(monkeypatch):
    """A list that receives the class name of each CPU kernel launch's argument struct, in order."""
    from torch_softmax.kernels.cpu import threads

    struct_names = []
    run_kernel = threads.run_kernel

    def record_and_run(kernel, kernel_args):
        struct_names.append(type(kernel_args).__name__)
        return run_kernel(kernel, kernel_args)

    monkeypatch.setattr(threads, "run_kernel", record_and_run)
    return struct_names


@pytest.fixture
def allow_materialized_logits():
    """Ignore the warning that a fused model materialises its logits, even in a file where warnings are errors."""
    warnings.filterwarnings("ignore", ".*builds its logits")


@pytest.fixture
def set_thread_count():
    """The function `torch.set_num_threads`. The original thread count is restored after the test."""
    original_thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_thread_count)
