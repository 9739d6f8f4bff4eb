"""The trainer on a GPU: CUDA graphs, agreement with the CPU, resuming, and the release of memory."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import torch
from reference import assert_close
from training_helpers import RecordingCallback, disable_garbage_collector, make_classification_data

import torch_softmax as ts
from torch_softmax.data.arrays.convert import from_arrays
from torch_softmax.training.device_dataset import DeviceDataset
from torch_softmax.training.distributed import SINGLE_PROCESS, DistributedContext
from torch_softmax.training.settings import TrainingSettings
from torch_softmax.training.solve import solve_task
from torch_softmax.training.solvers import cuda_graph, sgd
from torch_softmax.training.task import TrainingTask

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ROW_COUNT = 60


def make_sgd_solver(device, *, is_weighted=False, distributed=SINGLE_PROCESS):
    """Return a solver whose batches of 7 rows start at both aligned and unaligned addresses."""
    torch.manual_seed(0)
    x, y = make_classification_data(row_count=ROW_COUNT, feature_count=150)
    dataset = DeviceDataset(
        x=x.numpy(),
        row_indices=np.arange(ROW_COUNT),
        dtype=torch.float32,
        labels=y.to(device),
        row_weights=torch.rand(ROW_COUNT).to(device) if is_weighted else None,
    )
    settings = sgd.SGDSettings(epochs=2, batch_size=7, momentum=0.9, weight_decay=0.01, schedule="cosine")
    return sgd.SGDSolver(dataset, 4, settings, learning_rate=0.01, seed=0, distributed=distributed)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_cuda_updates_match_cpu(is_weighted):
    on_cpu = make_sgd_solver("cpu", is_weighted=is_weighted)
    on_gpu = make_sgd_solver("cuda", is_weighted=is_weighted)
    for row_indices in torch.randperm(ROW_COUNT).split(25):
        on_cpu.run_update(row_indices, 0.01)
        on_gpu.run_update(row_indices.cuda(), 0.01)
    assert_close([on_gpu.theta, on_gpu.velocity, on_gpu.loss_sum], [on_cpu.theta, on_cpu.velocity, on_cpu.loss_sum])


@pytest.mark.parametrize("is_weighted", [False, True])
def test_cuda_graph_matches_eager_updates(monkeypatch, is_weighted):
    monkeypatch.setattr(cuda_graph, "MAX_UPDATES_PER_GRAPH", 3)
    graphed = make_sgd_solver("cuda", is_weighted=is_weighted)
    eager = make_sgd_solver("cuda", is_weighted=is_weighted)
    eager.graph_runner = None
    for _ in range(2):
        assert graphed.step() == pytest.approx(eager.step())
    assert graphed.graph_runner.replay_graph is not None
    assert_close([graphed.theta], [eager.theta])


def test_cuda_graph_capture_allows_cuda_calls_from_other_threads():
    total = torch.zeros(1, device="cuda")

    def copy_from_pinned_memory():
        """Allocate and synchronise, as a data loader's thread does."""
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.ones(2**22).pin_memory().cuda().sum().item()

    def increment_total():
        total.add_(1)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(copy_from_pinned_memory).result() == 2**22

    cuda_graph.capture_graph(increment_total, total.device)()
    assert total.item() == 2


def test_cuda_distributed_update_has_no_sync(monkeypatch):
    monkeypatch.setattr(DistributedContext, "all_reduce", lambda *_: None)
    solver = make_sgd_solver("cuda", distributed=DistributedContext(rank=1, world_size=2))
    row_indices = torch.arange(7, device="cuda")
    solver.run_update(row_indices, 0.01)  # builds and caches the fused loss's schedule, which may synchronise
    torch.cuda.set_sync_debug_mode("error")
    try:
        solver.run_update(row_indices, 0.01)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_cuda_lbfgs_reaches_cpu_optimum():
    x, y = make_classification_data(row_count=ROW_COUNT, feature_count=6)
    on_cpu = ts.fit(x, y, C=1.0, device="cpu").metrics
    on_gpu = ts.fit(x, y, C=1.0, device="cuda").metrics
    assert on_gpu["status"] == "converged"
    assert on_gpu["objective"] == pytest.approx(on_cpu["objective"], rel=1e-7)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{"C": 1.0}, {"C": [0.1, 1.0]}, {"lr": [0.01, 0.1], "epochs": 2, "batch_size": 0, "folds": 2}],
    ids=["single_c", "cross_validation", "sgd"],
)
def test_cuda_matches_cpu_with_sparse_rows_folds_and_outliers(settings, is_sparse):
    x, y = make_classification_data(row_count=ROW_COUNT, feature_count=6)
    x = x.numpy() * (x.numpy() > -0.5)
    x[0, 0] = 1e4
    x = scipy.sparse.csr_array(x) if is_sparse else x
    on_cpu = ts.fit(x, y, device="cpu", **settings)
    on_gpu = ts.fit(x, y, device="cuda", **settings)
    assert on_gpu.metrics["device"] == "cuda"
    on_gpu.head.cuda()
    torch.testing.assert_close(on_gpu.predict_proba(x), on_cpu.predict_proba(x), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "settings", [TrainingSettings(lr=[0.1], epochs=3, batch_size=16), TrainingSettings(C=[100.0])], ids=["sgd", "lbfgs"]
)
def test_cuda_resume_is_bit_exact(settings):
    data = from_arrays("data", *make_classification_data(row_count=ROW_COUNT, feature_count=6))
    uninterrupted = RecordingCallback()
    solve_task(TrainingTask(data, settings, device="cuda"), uninterrupted)
    resumed = RecordingCallback()
    solve_task(TrainingTask(data, settings, device="cuda"), resumed, uninterrupted.checkpoints[-2])
    assert torch.equal(resumed.theta, uninterrupted.theta)


@pytest.mark.parametrize(
    "settings", [{"lr": [0.01, 0.1], "epochs": 2, "batch_size": 16}, {"C": 1.0}], ids=["sgd", "lbfgs"]
)
def test_cuda_fit_frees_solvers_and_graphs_when_garbage_collector_is_disabled(monkeypatch, settings):
    graphs = weakref.WeakSet()

    class TrackedGraph(torch.cuda.CUDAGraph):
        def capture_end(self):
            super().capture_end()
            graphs.add(self)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", TrackedGraph)
    x, y = make_classification_data(row_count=ROW_COUNT, feature_count=6)
    ts.fit(x, y, device="cuda", **settings)  # warms up, because compilation creates reference cycles
    with disable_garbage_collector():
        ts.fit(x, y, device="cuda", **settings)
        live_types = {type(instance) for instance in gc.get_objects()}
        assert not graphs
    assert not [cls for cls in live_types if str(cls.__module__).startswith("torch_softmax.training.solvers")]
    assert DeviceDataset not in live_types


def test_cuda_fit_is_unaffected_by_tf32():
    x, y = make_classification_data(row_count=2000, feature_count=200)
    expected = ts.fit(x, y, C=100.0, device="cuda")
    torch.set_float32_matmul_precision("high")
    try:
        actual = ts.fit(x, y, C=100.0, device="cuda")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(actual.head.weight, expected.head.weight)
