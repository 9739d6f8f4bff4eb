"""The schedules whose kernels compute Wx themselves: `GpuFlash`, `GpuExpEpilogue` and `GpuRecompute`.

The layer's other tests run on them too. These cover what is particular to them: tiles and splits, the range of the
exponentials, class shards, and what they save for backward.
"""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from reference import (
    LossArguments,
    assert_close,
    compute_eager_loss,
    compute_float64_reference,
    compute_loss_and_gradients,
    compute_relative_errors,
    losses,
    make_inputs,
)
from reference.features import make_class_lists
from reference.schedules import select_configs

import torch_softmax as ts
from torch_softmax import schedules
from torch_softmax.ops import autograd
from torch_softmax.ops.planner import make_schedule
from torch_softmax.runtime import labels
from torch_softmax.runtime.integers import round_up
from torch_softmax.runtime.labels import drop_ignored_rows
from torch_softmax.runtime.records import LossInputs, LossOptions, LossSpec, NeedsGrad

tuning = pytest.importorskip("torch_softmax.kernels.gpu.tuning")

on_matmul_schedules = select_configs(lambda config: config.has_matmul_kernels)
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# The limit for a gradient's relative error. With 16-bit operands, ŷ − t, the scaled x and the result are rounded.
MAX_ERRORS = {BF16: 2**-7, F16: 2**-10, F32: 2**-19}
parametrize_dtypes = pytest.mark.parametrize("dtype", MAX_ERRORS, ids=str)


def make_arguments(row_count, feature_count, class_count, dtype, **options):
    """Return the keyword arguments of a call in which every fifth row is ignored."""
    tensors = make_inputs(row_count, feature_count, class_count, dtype)
    tensors.target[1::5] = -100
    return tensors._asdict() | options


def assert_matches_float64(backend_config, arguments, grad_output=None):
    """Compare the loss and each gradient with the reference. The logits are not rounded, so the loss is float32's."""
    actual = losses.differentiate_call(backend_config.compute_loss, arguments, grad_output)
    expected = losses.differentiate_call(losses.compute_cross_entropy, losses.to_float64(arguments), grad_output)
    loss_error, *gradient_errors = compute_relative_errors(actual, expected)
    assert loss_error < 1e-5
    for error in gradient_errors:
        assert error < MAX_ERRORS[arguments["x"].dtype]
    return actual


OPTION_SETS = {
    "smoothing": lambda class_count: dict(label_smoothing=0.2, class_weight=torch.rand(class_count), z_loss=0.01),
    "softcap": lambda class_count: dict(softcap=3.0, class_weight=torch.rand(class_count), z_loss=0.01),
}


@on_matmul_schedules
@pytest.mark.parametrize("option_set", OPTION_SETS)
@pytest.mark.parametrize(
    "dtype, feature_count, reduction",
    [(BF16, 50, "mean"), (BF16, 200, "none"), (F16, 128, "none"), (F32, 20, "mean")],
    ids=str,
)
def test_options_with_learnt_scale_and_offset_match_float64(
    backend_config, option_set, dtype, feature_count, reduction
):
    row_count = 8 if backend_config.chunk_size else 21 if backend_config.is_interpreted else 300
    arguments = make_arguments(
        row_count, feature_count, 530, dtype, reduction=reduction, **OPTION_SETS[option_set](530)
    )
    arguments["logit_scale"] = torch.tensor(1.7, requires_grad=True)
    arguments["label_offset"] = torch.randn(row_count, requires_grad=True)
    assert_matches_float64(backend_config, arguments, torch.randn(row_count if reduction == "none" else ()))


@select_configs(lambda config: config.has_matmul_kernels and config.is_interpreted)
@pytest.mark.parametrize("dtype, feature_count", [(BF16, 50), (BF16, 200), (F32, 20)], ids=str)
def test_kernels_without_tensor_descriptors_match_float64(backend_config, monkeypatch, dtype, feature_count):
    monkeypatch.setattr(tuning, "get_gpu_properties", lambda device: tuning.GpuProperties((8, 0), 1))
    assert_matches_float64(backend_config, make_arguments(19, feature_count, 77, dtype))


@on_matmul_schedules
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_dropping_the_ignored_rows_matches_float64(backend_config, monkeypatch, reduction):
    monkeypatch.setattr(labels, "MIN_WORK_FOR_SYNC", 0)
    monkeypatch.setattr(labels, "drop_ignored_rows", drop_ignored_rows)
    arguments = make_arguments(9, 20, 70, BF16, reduction=reduction)
    assert_matches_float64(backend_config, arguments)
    arguments["target"].fill_(-100)
    assert not any(tensor.any() for tensor in losses.differentiate_call(backend_config.compute_loss, arguments))


@on_matmul_schedules
@pytest.mark.parametrize("dtype, feature_count", [(BF16, 200), (BF16, 64), (F32, 20)], ids=str)
def test_excluded_classes_in_every_tile_and_several_in_one_match_float64(backend_config, dtype, feature_count):
    row_count = 8 if backend_config.chunk_size else 21 if backend_config.is_interpreted else 140
    exclude = make_class_lists(row_count, 300, 12, padding=-1)
    exclude[:, 0], exclude[2, 1:] = 299, torch.arange(60, 71)
    assert_matches_float64(backend_config, make_arguments(row_count, feature_count, 300, dtype, exclude=exclude))


@on_matmul_schedules
@pytest.mark.parametrize("masked_classes", [slice(128), slice(150, None)], ids=["first", "last"])
def test_learnt_scale_with_whole_tiles_masked_by_finfo_min_matches_float64(backend_config, masked_classes):
    arguments = make_arguments(6, 16, 300, BF16, logit_scale=torch.tensor(0.9, requires_grad=True))
    arguments["bias"].data[masked_classes] = torch.finfo(BF16).min
    arguments["target"] = torch.randint(128, 150, (6,))
    assert_matches_float64(backend_config, arguments)


@on_matmul_schedules
def test_negative_infinite_weight_gives_finite_dw(backend_config):
    arguments = make_arguments(6, 16, 40, F32)
    arguments["weight"].data[0] = -torch.inf
    arguments |= dict(x=arguments["x"].detach().abs(), target=torch.tensor([1, 2, -100, 9, 30, 39]))
    assert_matches_float64(backend_config, arguments)


@on_matmul_schedules
def test_tiny_grad_output_with_large_losses_matches_float64(backend_config):
    arguments = make_arguments(8, 32, 100, BF16)
    arguments["x"].data *= 12
    assert_matches_float64(backend_config, arguments, grad_output=torch.tensor(1e-25))


@select_configs(lambda config: config.schedule_name == "gpu_flash")
def test_float32_dw_under_float16_autocast_does_not_underflow_without_a_grad_scaler(backend_config):
    x, weight, target, _ = make_inputs(row_count=8, feature_count=16, class_count=1000, dtype=F16)
    tensors, grad_output = (
        LossArguments(x.detach().float(), weight.detach().float().requires_grad_(), target),
        torch.tensor(2.0**-19),
    )
    compute_loss = torch.autocast(backend_config.device, F16)(backend_config.compute_loss)
    actual = compute_loss_and_gradients(compute_loss, tensors, grad_output)
    assert_close(actual, compute_float64_reference(tensors, grad_output), MAX_ERRORS[F16])


@on_matmul_schedules
@parametrize_dtypes
def test_confident_rows_match_float64(backend_config, dtype):
    _, weight, target, _ = make_inputs(row_count=12, feature_count=64, class_count=100)
    weight = F.normalize(weight.detach(), dim=1)
    tensors = LossArguments((16 * weight[target]).to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), target)
    grad_output = torch.tensor(2.0**12)  # a loss scale, without which float16 gradients would underflow
    expected = compute_float64_reference(tensors, grad_output)
    assert expected.loss < 1e-3
    actual = compute_loss_and_gradients(backend_config.compute_loss, tensors, grad_output)
    # 1 − ŷ has an absolute error of a few float32 roundings, as it has in `F.cross_entropy`.
    max_error = MAX_ERRORS[dtype] + 2**-22 / expected.loss
    for error in compute_relative_errors(actual, expected):
        assert error < max_error


@on_matmul_schedules
@parametrize_dtypes
def test_negative_infinite_biases_that_cover_whole_tiles_match_float64(backend_config, dtype):
    arguments = make_arguments(10, 32, 600, dtype)
    arguments["bias"].data[:300] = -torch.inf
    arguments["bias"].data[500:] = -torch.inf
    arguments["target"] = torch.randint(300, 500, (10,))
    _loss, _dx, dw, db = assert_matches_float64(backend_config, arguments)
    assert not dw[:300].any()
    assert not db[500:].any()


@on_matmul_schedules
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"softcap": 900.0}], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_rows_with_losses_from_1_to_over_1000_match_float64(backend_config, dtype, options):
    arguments = make_arguments(14, 32, 200, dtype, reduction="none", **options)
    arguments["x"].data *= torch.tensor([1, 1, 10, 15, 20, 30, 1, 50, 500, 1, 700, 1, 600, 800])[:, None]
    arguments["target"][::2] = F.linear(arguments["x"].float(), arguments["weight"].float()).argmin(1)[::2]
    row_losses, dx, _dw, _db = assert_matches_float64(backend_config, arguments)
    assert row_losses.max() > 1000
    _, expected_dx, _, _ = losses.differentiate_call(losses.compute_cross_entropy, losses.to_float64(arguments))
    assert ((dx - expected_dx).norm(dim=1) <= MAX_ERRORS[dtype] * expected_dx.norm(dim=1)).all()


@on_matmul_schedules
def test_label_that_only_its_offset_keeps_from_dominating_matches_float64(backend_config):
    """Relative to the label's logit without its offset, the exponentials of the other classes would underflow."""
    arguments = make_arguments(6, 32, 40, BF16, label_offset=torch.full((6,), -200.0))
    arguments["bias"].data[7] = 200
    arguments["target"][:3] = 7
    arguments["target"][3:] = -100
    assert_matches_float64(backend_config, arguments)


@on_matmul_schedules
def test_z_loss_that_cancels_the_softmax_term_leaves_the_label_term(backend_config):
    """The factor of ŷ is 1 + 2·z_loss·logsumexp, which is 0 here, so the gradient is −t."""
    bias = torch.tensor([-2.0, -torch.inf, -torch.inf, -200.0], dtype=BF16, requires_grad=True)
    x, weight = torch.ones(2, 8, dtype=BF16), torch.zeros(4, 8, dtype=BF16)
    backend_config.compute_loss(x, weight, torch.tensor([0, 0]), bias, z_loss=0.25).backward()
    assert bias.grad.tolist() == [-1, 0, 0, 0]


@on_matmul_schedules
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_gradient_error_is_under_half_of_eagers_for_logits_with_standard_deviation_8(backend_config, dtype):
    x, weight, target, _ = make_inputs(24 if backend_config.is_interpreted else 128, 64, 500, dtype)
    tensors = LossArguments((8 * x.detach()).requires_grad_(), weight, target)
    expected = compute_float64_reference(tensors)
    errors = compute_relative_errors(compute_loss_and_gradients(backend_config.compute_loss, tensors), expected)
    eager_errors = compute_relative_errors(compute_loss_and_gradients(compute_eager_loss, tensors), expected)
    for error, eager_error in zip(errors, eager_errors):
        assert error <= eager_error / 2


@select_configs(lambda config: config.schedule_name == "gpu_flash")
def test_float16_dx_includes_probabilities_below_the_smallest_float16(backend_config):
    """The classes after the first two have e⁻¹⁸ times their probability, and only they have a nonzero feature."""
    weight = torch.zeros(2000, 8, dtype=F16)
    weight[2:, 0] = 1000
    bias = torch.full((2000,), -18.0, dtype=F16).index_fill(0, torch.tensor([0, 1]), 0)
    tensors = LossArguments(torch.zeros(2, 8, dtype=F16, requires_grad=True), weight, torch.tensor([0, 1]), bias)
    actual = compute_loss_and_gradients(backend_config.compute_loss, tensors)
    assert_close(actual, compute_float64_reference(tensors), MAX_ERRORS[F16])


@pytest.fixture
def allow_tf32():
    original_precision = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = original_precision


@on_matmul_schedules
def test_float32_with_tf32_allowed_is_more_precise_than_tf32(backend_config, allow_tf32):
    tensors = make_inputs(row_count=10, feature_count=40, class_count=100)
    actual = compute_loss_and_gradients(backend_config.compute_loss, tensors, reduction="none")
    loss_error, *gradient_errors = compute_relative_errors(actual, compute_float64_reference(tensors, reduction="none"))
    assert loss_error < 2**-14
    for error in gradient_errors:  # `GpuRecompute` leaves the gradients' matmuls to cuBLAS, which does use TF32
        assert error < 2**-10


@on_matmul_schedules
@parametrize_dtypes
def test_equal_rows_of_the_weight_are_ranked_by_class_index(backend_config, dtype):
    x, weight, _, _ = make_inputs(row_count=6, feature_count=100, class_count=1, dtype=dtype)
    weight, bias = weight.detach().repeat(300, 1), torch.full((300,), 0.3, dtype=dtype)
    target = torch.tensor([0, 1, 63, 64, 200, 299])
    _, stats = backend_config.compute_loss(x, weight, target, bias, function=ts.linear_cross_entropy_with_stats)
    assert stats.prediction.tolist() == [0] * 6
    assert torch.equal(stats.target_rank, target)


@on_matmul_schedules
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_backward_repeats_its_result_with_a_retained_graph_and_without_the_saved_tensor(backend_config, reduction):
    x, weight, target, bias = (backend_config.to_device(tensor) for tensor in make_inputs(7, 24, 90, BF16))
    options = dict(reduction=reduction, backend="triton", chunk_size=backend_config.chunk_size)
    loss = ts.linear_cross_entropy(x, weight, target, bias, **options)
    compute_gradients = functools.partial(torch.autograd.grad, loss.sum(), (x, weight, bias), retain_graph=True)
    first_gradients = compute_gradients()
    assert all(map(torch.equal, first_gradients, compute_gradients()))
    autograd.discard_saved_logits(autograd.find_loss_node(loss))
    assert all(map(torch.equal, first_gradients, compute_gradients()))


@on_matmul_schedules
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled_loss_with_statistics_matches_float64(backend_config, reduction):
    def compute_loss(*tensors, **options):
        loss, _stats = ts.linear_cross_entropy_with_stats(*tensors, **options)
        return loss

    torch.compiler.reset()
    function = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    tensors = make_inputs(7, 24, 90, BF16)
    backend_config.compute_loss(*tensors)  # a compiled forward pass may request no gradients, which would skip the test
    grad_output = torch.randn(7 if reduction == "none" else ())
    compute_compiled_loss = functools.partial(backend_config.compute_loss, function=function)
    actual = compute_loss_and_gradients(compute_compiled_loss, tensors, grad_output, reduction=reduction)
    for error in compute_relative_errors(actual, compute_float64_reference(tensors, grad_output, reduction=reduction)):
        assert error < MAX_ERRORS[BF16]


@select_configs(
    lambda config: config.schedule_name == "row_chunks" and config.backend == "triton" and not config.variant
)
def test_compiled_backward_does_not_apply_a_state_of_unrounded_logits_to_rounded_ones(backend_config, monkeypatch):
    """With logits near 300, bfloat16 rounds by up to 1, which would multiply a row's probabilities by up to e."""

    def select_schedule(inputs, spec, backend_name):
        return schedules.load_schedule("row_chunks.RowChunks" if any(spec.needs_grad) else "gpu_recompute.GpuRecompute")

    def compute_loss(*tensors, **options):
        loss, _stats = ts.linear_cross_entropy_with_stats(*tensors, reduction="none", **options)
        return loss

    monkeypatch.setattr(schedules, "select_schedule", select_schedule)
    torch.compiler.reset()
    x, weight, target, bias = make_inputs(7, 24, 90, BF16)
    function = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    backend_config.compute_loss(150 * x, weight, target, bias, function=function).sum().backward()
    assert abs(bias.grad.float().sum()) < 0.05  # each row of ŷ − t sums to 0


class ThreadShard:
    """A `ClassShard` whose ranks are threads. They take turns holding `lock`, as Triton's interpreter requires."""

    def __init__(self, class_ranges, rank, lock, barrier, gathered):
        self.class_range, self.class_count = class_ranges[rank], class_ranges[-1].stop
        self._rank, self._lock, self._barrier, self._gathered = rank, lock, barrier, gathered

    def all_gather(self, tensor):
        self._gathered[self._rank] = tensor
        self._wait_for_other_ranks()
        stacked = torch.stack(self._gathered)
        self._wait_for_other_ranks()
        return stacked

    def _wait_for_other_ranks(self):
        self._lock.release()
        try:
            self._barrier.wait()
        finally:
            self._lock.acquire()


def run_shards(inputs, spec, class_ranges, grad_output):
    """Return each shard's forward result and final gradients."""
    lock, barrier = threading.Lock(), threading.Barrier(len(class_ranges), timeout=60)
    gathered = [None] * len(class_ranges)

    def run_rank(rank):
        shard = ThreadShard(class_ranges, rank, lock, barrier, gathered)
        local_inputs = inputs._replace(weight=inputs.weight[shard.class_range], bias=inputs.bias[shard.class_range])
        with lock:
            schedule = make_schedule(local_inputs, spec._replace(shard=shard), can_defer=True)
            result = schedule.run_forward(local_inputs)
            return result, schedule.run_backward(local_inputs, result.saved, grad_output)

    with ThreadPoolExecutor(len(class_ranges)) as executor:
        return list(executor.map(run_rank, range(len(class_ranges))))


@on_matmul_schedules
def test_class_shards_match_float64(backend_config):
    options = dict(reduction="none", label_smoothing=0.1, z_loss=1e-3)
    arguments = make_arguments(7, 24, 81, BF16, class_weight=torch.rand(81), **options)
    arguments |= dict(logit_scale=torch.tensor(1.3, requires_grad=True), label_offset=torch.randn(7).requires_grad_())
    arguments["x"].data[3] *= 100  # the exponentials of this row overflow
    arguments["target"][0] = 80
    grad_output = torch.randn(7)
    tensors = {name: value.detach() for name, value in arguments.items() if name in LossInputs._fields}
    tensors["scales"] = torch.tensor([[1.3, 0.0]])
    inputs = LossInputs(**{name: backend_config.to_device(tensor) for name, tensor in tensors.items()})
    needs_grad = NeedsGrad(x=True, weight=True, bias=True, label_offset=True, scales=True)
    loss_options = LossOptions(backend="triton", chunk_size=backend_config.chunk_size, **options)
    spec = LossSpec(loss_options, BF16, needs_grad, returns_stats=True)
    class_ranges = [slice(0, 40), slice(40, 80), slice(80, 81)]
    results, gradients = zip(*run_shards(inputs, spec, class_ranges, backend_config.to_device(grad_output)))

    actual = [
        results[0].loss,
        sum(shard.x.float() for shard in gradients),
        torch.cat([shard.weight for shard in gradients]),
        torch.cat([shard.bias for shard in gradients]),
        sum(shard.scales[0, 0] for shard in gradients),
        sum(shard.label_offset for shard in gradients),
    ]
    float64_arguments = losses.to_float64(arguments)
    expected = losses.differentiate_call(losses.compute_cross_entropy, float64_arguments, grad_output)
    for error in compute_relative_errors([tensor.cpu() for tensor in actual], expected):
        assert error < MAX_ERRORS[BF16]

    x, weight, target, bias = (float64_arguments[name] for name in LossArguments._fields)
    is_valid, columns = target != -100, target.clamp(min=0)[:, None]
    z = (1.3 * F.linear(x, weight, bias)).scatter_add(1, columns, float64_arguments["label_offset"][:, None])
    for result in results:
        stats = result.statistics.to_stats()
        assert torch.equal(stats.prediction.cpu(), z.argmax(1).where(is_valid, -1))
        assert torch.equal(stats.target_rank.cpu(), (z > z.gather(1, columns)).sum(1).where(is_valid, -1))


@pytest.mark.parametrize("block_count", [1, 64, 128, 140, 400, 1563])
def test_splits_keep_most_of_the_gpu_busy(block_count):
    from torch_softmax.kernels.gpu.matmul_plan import select_split_count

    wave_size = 264
    program_count = block_count * select_split_count(block_count, loop_tile_count=3000, wave_size=wave_size)
    assert program_count / round_up(program_count, wave_size) > 0.9
