"""Lazy logits are unaffected by later weight updates, and the head returns real ones if the copies would cost more."""

import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from reference import FakeSummaryWriter
from small_net import (
    MASKED_Y,
    PER_CLASS_VALUES,
    X,
    Y,
    assert_same_results,
    compute_flat_loss,
    compute_outputs_and_gradients,
    compute_smoothed_loss,
    make_model_pair,
)
from subprocess_cases import run_subprocess_case
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_softmax as ts
from torch_softmax.fusing import deferral, fallback
from torch_softmax.fusing.operations import topk
from torch_softmax.monitor import HeadMonitor

pytestmark = pytest.mark.filterwarnings("error:.*(builds its logits|is not fused)")


def compute_capped_smoothed_loss(logits):
    """Return a loss whose `gather` is fused, and whose `mean` then needs the logits because of the soft cap."""
    return compute_smoothed_loss(logits.tanh(), Y)


def update_with_optimizer(model):
    torch.optim.SGD(model.parameters(), lr=5.0).step()


def update_through_data(model):
    for parameter in model.head.parameters():
        parameter.data -= 1 + parameter.data.flip(0)


def update_through_numpy(model):
    model.head.weight.detach().numpy()[3] = 7


def replace_weight_data(model):
    model.head.weight.data = torch.zeros_like(model.head.weight)


@pytest.mark.usefixtures("allow_materialized_logits")
@pytest.mark.parametrize(
    "update_weights", [update_with_optimizer, update_through_data, update_through_numpy, replace_weight_data]
)
@pytest.mark.parametrize("has_loss", [False, True])
def test_logits_read_after_weight_update_use_old_weights(update_weights, has_loss):
    def read_logits_after_update(model):
        z = model(X)
        if has_loss:
            compute_flat_loss(z).backward()
        update_weights(model)
        return [compute_flat_loss(z).detach(), *z.max(2), *z.topk(3), z.softmax(-1)]

    original, model = make_model_pair()
    assert_same_results(read_logits_after_update(model), read_logits_after_update(original))


@pytest.mark.parametrize(
    "labels, recomputed_row_count",
    [(Y, 0), (MASKED_Y, int((MASKED_Y < 0).sum()))],
    ids=["all rows valid", "some rows ignored"],
)
def test_predictions_after_optimizer_step_are_reused_from_loss(labels, recomputed_row_count, monkeypatch):
    def run_step(model):
        z = model(X) / 2
        model.zero_grad()
        compute_flat_loss(z, labels).backward()
        update_with_optimizer(model)
        return list(z.max(2))

    original, model = make_model_pair()
    assert_same_results(run_step(model), run_step(original))
    search = mock.Mock(wraps=topk.search_top_logits)
    monkeypatch.setattr(topk, "search_top_logits", search)
    actual = run_step(model)
    assert sum(len(call.args[0]) for call in search.call_args_list) == recomputed_row_count
    assert_same_results(actual, run_step(original))


def test_argmax_does_not_reuse_predictions_from_a_loss_on_different_logits():
    def compute_loss_and_argmax(z, model):
        return compute_flat_loss(z + 9 * PER_CLASS_VALUES), z.argmax(2), z[:, 1:].argmax(2)

    original, model = make_model_pair()
    compute_outputs_and_gradients(model, compute_loss_and_argmax)
    assert_same_results(
        compute_outputs_and_gradients(model, compute_loss_and_argmax),
        compute_outputs_and_gradients(original, compute_loss_and_argmax),
    )


def test_predictions_reused_from_loss_propagate_nan():
    def compute_max(model):
        logits = model(X)
        compute_flat_loss(logits)
        return list(logits.max(2))

    original, model = make_model_pair()
    compute_max(model)  # after this `max`, later fused losses compute predictions that `max` can reuse
    for head in original.head, model.head:
        head.weight.data[5, 0] = torch.nan
    torch.testing.assert_close(compute_max(model), compute_max(original), equal_nan=True)


@pytest.mark.usefixtures("allow_materialized_logits")
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_loop_that_always_materializes_falls_back_to_real_logits(backend, monkeypatch):
    monkeypatch.setattr(fallback, "UNFUSED_CALL_COUNT", 3)
    original, model = make_model_pair()
    model.head.backend = backend
    is_lazy_by_step = []

    def compute_loss(logits, _model):
        is_lazy_by_step.append(type(logits) is not torch.Tensor)
        return compute_capped_smoothed_loss(logits)

    expected = compute_outputs_and_gradients(original, lambda logits, _: compute_capped_smoothed_loss(logits))
    for _ in range(7):
        assert_same_results(compute_outputs_and_gradients(model, compute_loss), expected)
    assert is_lazy_by_step == [True, True, False, False, False, True, False]


@pytest.mark.usefixtures("allow_materialized_logits")
def test_loop_that_occasionally_materializes_stays_fused():
    _, model = make_model_pair()
    for step_index in range(8):
        logits = model(X)
        assert type(logits) is not torch.Tensor
        compute_flat_loss(logits).backward()
        if step_index % 2 == 0:
            logits.exp()


@pytest.mark.usefixtures("allow_materialized_logits")
def test_validation_loop_that_materializes_leaves_training_fused():
    _, model = make_model_pair()
    for is_training in True, False, False, False:
        logits = model.train(is_training)(X)
        compute_capped_smoothed_loss(logits)
    assert type(model.train()(X)) is not torch.Tensor


@pytest.mark.usefixtures("allow_materialized_logits")
def test_monitor_logs_every_step_of_loop_that_materializes():
    _, model = make_model_pair()
    writer = FakeSummaryWriter()
    with HeadMonitor(model.head, writer, every=1):
        for _ in range(5):
            logits = model(X)
            compute_flat_loss(logits).backward()
            logits.exp()
    assert list(writer["loss"]) == list(range(5))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_materializing_after_loss_adds_only_the_copies_to_peak_memory():
    def measure_peak_bytes(model_kind):
        # With a fixed mmap threshold, malloc unmaps every freed gradient, so the peak includes only live tensors.
        return float(run_subprocess_case("measure_smoothed_steps", model_kind, MALLOC_MMAP_THRESHOLD_="100000").stdout)

    unfused_bytes = measure_peak_bytes("unfused")
    row_count, feature_count, class_count = 1024, 64, 12000  # as in `measure_smoothed_steps`, which uses float32
    copy_bytes = (row_count + class_count) * feature_count * 4
    assert unfused_bytes > 3 * row_count * class_count * 4
    assert measure_peak_bytes("fused") <= unfused_bytes + copy_bytes + 4 * 2**20  # 4 MiB for huge-page rounding


def test_activation_checkpoint_that_returns_logits_gives_the_original_gradients():
    def compute_gradients(model):
        def compute_loss_and_logits(x):
            z = model(x)
            return F.cross_entropy(z, Y[0]), z

        results = [checkpoint(compute_loss_and_logits, x, use_reentrant=False) for x in [*X, *X]]
        sum(loss for loss, _ in results).backward()
        return [model.head.weight.grad]

    original, model = make_model_pair()
    assert_same_results(compute_gradients(model), compute_gradients(original))


def test_number_of_weight_copies_is_limited_when_a_loop_stores_its_logits():
    model = ts.fuse(nn.Linear(64, 70))
    with pytest.warns(UserWarning, match="keeps the logits"):
        stored_logits = [model(torch.ones(200, 64)).detach() for _ in range(20)]
    assert sum(type(logits) is not torch.Tensor for logits in stored_logits) == deferral.WEIGHT_COPY_COUNT_THRESHOLD


def test_small_head_of_shallow_model_returns_real_logits():
    assert type(ts.fuse(nn.Linear(784, 10))(torch.ones(4096, 784))) is torch.Tensor
    model = ts.fuse(nn.Linear(256, 100))
    assert type(model(torch.ones(128, 256))) is torch.Tensor
    assert type(model(torch.ones(4096, 256))) is not torch.Tensor
    deep_model = ts.fuse(nn.Sequential(*[nn.Tanh() for _ in range(40)], nn.Linear(784, 10)))
    assert type(deep_model(torch.ones(128, 784))) is not torch.Tensor


def test_small_batch_gets_real_logits_even_with_more_classes_than_features(monkeypatch):
    monkeypatch.undo()  # restores `SMALL_HEAD_MAX_LOGITS`, which conftest.py sets to 0
    model = ts.fuse(nn.Linear(32, 100))
    assert type(model(torch.ones(32, 32))) is torch.Tensor
    assert type(model(torch.ones(2000, 32))) is not torch.Tensor


def test_head_returns_real_logits_and_warns_if_they_are_far_smaller_than_the_weight():
    model = ts.fuse(nn.Linear(512, 10000))
    with pytest.warns(UserWarning, match="far smaller"):
        assert type(model(torch.ones(2, 512))) is torch.Tensor
    assert type(model(torch.ones(256, 512))) is not torch.Tensor
