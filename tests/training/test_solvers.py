"""The solvers in isolation: their update rules, and the kernel launches and synchronisations that a step costs."""

import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from reference import assert_close
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from training_helpers import disable_garbage_collector, make_classification_data

from torch_softmax.ops.direct import GradientCalculator
from torch_softmax.training.device_dataset import DeviceDataset
from torch_softmax.training.distributed import SINGLE_PROCESS, DistributedContext
from torch_softmax.training.parameters import unpack_theta
from torch_softmax.training.scaling import ColumnMoments
from torch_softmax.training.solvers import cuda_graph, lbfgs, preconditioner, sgd
from torch_softmax.training.solvers.history import MAX_PAIRS, CurvatureHistory


class SolverOverheadCounter(TorchDispatchMode):
    """Records the operators that would launch a kernel on a GPU, and counts the reads that would synchronise."""

    def __init__(self):
        super().__init__()
        self.operator_names = []
        self.sync_count = 0
        self.loss_call_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name == "_local_scalar_dense":
            self.sync_count += 1
        elif not operator.is_view and name != "_unsafe_view" and "empty" not in name:
            self.operator_names.append(name)
        return operator(*args, **kwargs or {})


@contextmanager
def count_solver_overhead():
    """Yield a `SolverOverheadCounter` that omits the operators inside the fused loss."""
    counter = SolverOverheadCounter()
    original_compute = GradientCalculator.compute

    def compute_without_recording(*args, **kwargs):
        counter.loss_call_count += 1
        with _disable_current_modes():
            return original_compute(*args, **kwargs)

    def wrap_host_copy(copy_to_host):
        def record_copy(tensor):
            counter.operator_names.append("copy")
            counter.sync_count += 1
            return copy_to_host(tensor)

        return record_copy

    with pytest.MonkeyPatch.context() as patch, counter:
        patch.setattr(GradientCalculator, "compute", compute_without_recording)
        patch.setattr(torch.Tensor, "cpu", wrap_host_copy(torch.Tensor.cpu))
        patch.setattr(torch.Tensor, "tolist", wrap_host_copy(torch.Tensor.tolist))
        yield counter


def make_sgd_solver(distributed=SINGLE_PROCESS):
    torch.manual_seed(0)
    x, y = make_classification_data()
    dataset = DeviceDataset(x=x.numpy(), row_indices=np.arange(600), dtype=torch.float32, labels=y)
    settings = sgd.SGDSettings(epochs=3, batch_size=64, momentum=0.9, weight_decay=0.01, schedule="cosine")
    return sgd.SGDSolver(dataset, 4, settings, learning_rate=0.1, seed=0, distributed=distributed)


@pytest.mark.parametrize("max_updates_per_graph, expected_group_size", [(128, 9), (5, 4), (1, 1)])
def test_graph_runner_matches_eager_updates(monkeypatch, max_updates_per_graph, expected_group_size):
    def capture_eagerly(function, device):
        function()
        return function

    monkeypatch.setattr(cuda_graph, "capture_graph", capture_eagerly)
    monkeypatch.setattr(cuda_graph, "MAX_UPDATES_PER_GRAPH", max_updates_per_graph)
    eager = make_sgd_solver()
    graphed = make_sgd_solver()
    graphed.graph_runner = cuda_graph.CudaGraphRunner(row_count=600, batch_size=64, theta=graphed.theta)
    assert graphed.graph_runner.group_size == expected_group_size
    for _ in range(3):
        assert graphed.step() == pytest.approx(eager.step(), rel=1e-4)
    assert_close([graphed.theta], [eager.theta])


def test_graph_runner_has_no_reference_cycle_with_solver(monkeypatch):
    # Like a real graph, this stub references no Python object.
    monkeypatch.setattr(cuda_graph, "capture_graph", lambda function, device: lambda: None)
    with disable_garbage_collector():
        solver = make_sgd_solver()
        solver.graph_runner = cuda_graph.CudaGraphRunner(row_count=600, batch_size=64, theta=solver.theta)
        solver.step()
        references = [weakref.ref(solver), weakref.ref(solver.graph_runner)]
        del solver
        assert [reference() for reference in references] == [None, None]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter, which is off when CUDA is available")
@pytest.mark.parametrize("learning_rate", [0.1, torch.tensor(0.1)], ids=["float_rate", "tensor_rate"])
@pytest.mark.parametrize("block_size", [16, 512])
def test_triton_update_matches_torch_and_launches_one_kernel(monkeypatch, learning_rate, block_size):
    pytest.importorskip("triton")
    from torch_softmax.kernels.gpu import sgd_update

    monkeypatch.setattr(sgd_update, "BLOCK_PARAMETERS", block_size)
    expected = make_sgd_solver()
    actual = make_sgd_solver()
    actual.uses_triton = True
    batches = torch.arange(200).split(64)
    for row_indices in batches:
        expected.run_update(row_indices, learning_rate)
        actual.run_update(row_indices, learning_rate)
    assert_close(
        [actual.theta, actual.velocity, actual.loss_sum], [expected.theta, expected.velocity, expected.loss_sum]
    )

    kernel_mock = mock.MagicMock()
    monkeypatch.setattr(sgd_update, "sgd_update_kernel", kernel_mock)
    with count_solver_overhead() as counter:
        actual.run_update(batches[0], learning_rate)
    assert counter.operator_names == []
    assert kernel_mock.__getitem__.call_count == 1  # each Triton launch evaluates `kernel[grid]`


def test_torch_update_uses_five_operators_and_no_sync():
    solver = make_sgd_solver()
    row_indices = torch.arange(64)
    solver.run_update(row_indices, 0.1)  # builds and caches the fused loss's schedule
    with count_solver_overhead() as counter:
        solver.run_update(row_indices, 0.1)
    assert len(counter.operator_names) == 5
    assert counter.sync_count == 0


@pytest.mark.parametrize("row_count", [64, 1])
def test_distributed_update_on_cached_rows_has_no_sync(monkeypatch, row_count):
    monkeypatch.setattr(DistributedContext, "all_reduce", lambda *_: None)
    solvers = [make_sgd_solver(DistributedContext(rank=rank, world_size=2)) for rank in range(2)]
    row_indices = torch.randperm(600)[:row_count]
    with count_solver_overhead() as counter:
        first, second = (solver.run_update(row_indices, 0.1) for solver in solvers)
    assert counter.sync_count == 0
    assert_close([first.dw + second.dw], [make_sgd_solver().run_update(row_indices, 0.1).dw])


def make_dataset_and_preconditioner(class_count):
    """Return a float64 dataset with 300 features, and its preconditioner."""
    x, y = make_classification_data(feature_count=300, class_count=class_count)
    dataset = DeviceDataset(x=x.numpy(), row_indices=np.arange(600), dtype=torch.float64, labels=y)
    moments = ColumnMoments(mean=np.zeros(300), variance=x.double().var(0).numpy())
    return dataset, preconditioner.Preconditioner(dataset, moments, class_count, ridge=0.01)


def test_lbfgs_iteration_uses_few_operators_and_two_syncs():
    dataset, dataset_preconditioner = make_dataset_and_preconditioner(class_count=4)
    solver = lbfgs.LBFGSSolver(
        dataset,
        4,
        dataset_preconditioner,
        l2_strength=1e-3,
        initial_theta=None,
        tolerance=0.0,
        max_steps=100,
        distributed=SINGLE_PROCESS,
    )
    for _ in range(MAX_PAIRS + 2):
        solver.step()
    assert len(solver.history) == MAX_PAIRS
    with count_solver_overhead() as counter:
        solver.step()
    assert counter.loss_call_count == 1
    assert len(counter.operator_names) <= 51
    assert counter.sync_count == 2


@pytest.mark.parametrize("full_rank_max_features", [2048, 100], ids=["full_rank", "low_rank"])
def test_lbfgs_direction_matches_dense_bfgs_updates_with_the_latest_curvature_pairs(
    monkeypatch, full_rank_max_features
):
    monkeypatch.setattr(preconditioner, "FULL_RANK_MAX_FEATURES", full_rank_max_features)
    _, dataset_preconditioner = make_dataset_and_preconditioner(class_count=2)
    initial_inverse = dataset_preconditioner.make_inverse_hessian(softmax_curvature=0.3, l2_strength=0.01)
    identity = torch.eye(2 * 301, dtype=torch.float64)
    initial_matrix = torch.stack([initial_inverse.multiply_vector(unpack_theta(column, 2)) for column in identity])

    def make_random_vector():
        """Return a vector with zero mean over the classes, like every gradient and direction."""
        return initial_matrix @ torch.randn(len(identity), dtype=torch.float64)

    gradient = make_random_vector()
    history = CurvatureHistory(gradient, class_count=2)
    pairs = []
    for _ in range(MAX_PAIRS + 3):
        theta_delta = make_random_vector()
        gradient_delta = theta_delta + 0.3 * make_random_vector()
        curvature = float(theta_delta @ gradient_delta)
        pairs.append((theta_delta, gradient_delta))
        history.append(theta_delta=theta_delta, gradient_delta=gradient_delta, curvature=curvature)

        matrix = initial_matrix * curvature / (gradient_delta @ initial_matrix @ gradient_delta)
        for s, y in pairs[-MAX_PAIRS:]:
            matrix.addr_(s / (s @ y), y @ matrix, alpha=-1)
            matrix.addr_(s - matrix @ y, s / (s @ y))
        torch.testing.assert_close(history.compute_direction(gradient, initial_inverse), -matrix @ gradient)
