"""`torch.compile`, `torch.export`, tracing and the custom operators."""

import functools
import subprocess
import sys

import pytest
import torch
from reference import assert_close, compute_float64_reference, compute_loss_and_gradients, losses, make_inputs
from reference.features import LOG_PROBS, MARGIN_WITH_ALL_OPTIONS, MIXTURE
from reference.schedules import parametrize_devices, select_variants
from reference.tracing import call_traced
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import torch_softmax as ts
from torch_softmax.runtime.records import LossOptions


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def assert_batch_matches_reference(function, device, row_count, ignored_row_count, class_count=15, **options):
    """Check `function` on a random batch.

    Tensors of NaNs are allocated and freed first, so an uninitialised result that reuses their memory holds NaNs.
    """
    tensors = make_inputs(row_count, 20, class_count)
    tensors.target[:ignored_row_count] = -100
    device_tensors = [tensor.detach().to(device).requires_grad_(tensor.requires_grad) for tensor in tensors]
    result_shapes = [tensors.x.shape, tensors.weight.shape, (row_count,)]
    nan_tensors = [torch.full(shape, torch.nan, device=device) for shape in 4 * result_shapes]
    del nan_tensors
    assert_close(compute_loss_and_gradients(function, device_tensors), compute_float64_reference(tensors, **options))


@parametrize_devices
@pytest.mark.parametrize(
    "reduction, class_count, chunk_size",
    [("mean", 15, None), ("none", 15, 3), ("mean", 5000, 3)],
    # The operator produces a different graph in each case.
    ids=["gradients_in_forward", "gradients_in_backward", "saved_state"],
)
def test_new_batch_size_does_not_recompile(device, reduction, class_count, chunk_size):
    options = dict(reduction=reduction, label_smoothing=0.1, softcap=9.0)

    @torch.compile(fullgraph=True, dynamic=True)
    def compute_loss(x, weight, labels, bias):
        return ts.linear_cross_entropy(x, weight, labels, bias, chunk_size=chunk_size, **options)

    for batch_index, (row_count, ignored_row_count) in enumerate([(16, 4), (16, 0), (24, 9)]):
        with torch.compiler.set_stance("fail_on_recompile" if batch_index else "default"):
            assert_batch_matches_reference(compute_loss, device, row_count, ignored_row_count, class_count, **options)


@select_variants("small_chunks")  # the operator never saves logits, so "deferred" has no effect
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_custom_operator_returns_no_uninitialized_memory(backend_config, reduction):
    options = dict(reduction=reduction, label_smoothing=0.1, softcap=9.0)
    settings = dict(backend=backend_config.backend, chunk_size=backend_config.chunk_size)
    function = functools.partial(call_traced, ts.linear_cross_entropy, **settings, **options)
    for ignored_row_count in 0, 3:  # the second call reuses the cached schedule
        assert_batch_matches_reference(function, backend_config.device, 8, ignored_row_count, **options)


def test_compiled_model_with_statistics_under_autocast_matches_eager():
    body, head = torch.nn.Linear(8, 20), ts.SoftmaxLinear(20, 15, class_weight=torch.rand(15), z_loss=0.01)

    def compute_loss(x, labels):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = body(x)
            _, stats = ts.linear_cross_entropy_with_stats(hidden, head.weight, labels)
            return head(hidden, labels) + ts.cross_entropy(head(hidden).movedim(-1, 1), labels) + stats.entropy.mean()

    tensors = torch.randn(2, 5, 8, requires_grad=True), torch.randint(15, (2, 5))
    assert_close(
        compute_loss_and_gradients(torch.compile(compute_loss, fullgraph=True), tensors),
        compute_loss_and_gradients(compute_loss, tensors),
        2**-6,
    )


def test_compiled_call_reports_invalid_label():
    x, weight, labels, _ = make_inputs()
    with pytest.raises(IndexError, match="label 99"):
        torch.compile(ts.linear_cross_entropy, fullgraph=True, backend="aot_eager")(x, weight, labels.fill_(99))


def test_exported_and_traced_programs_use_new_inputs():
    head, (x, _, labels, _), new_x = ts.SoftmaxLinear(20, 15), make_inputs(), torch.randn(8, 20)
    head(x, labels)  # caches a schedule, which tracing must not use
    for program in torch.export.export(head, (x, labels)).module(), make_fx(head)(x, labels):
        assert_close([program(new_x, labels)], [head(new_x, labels)])


class OperatorCallRecorder(TorchDispatchMode):
    """Records the arguments of each call of `torch_softmax::sweep_v2`."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.torch_softmax.sweep_v2.default:
            self.calls.append(args)
        return operator(*args, **kwargs or {})


def assert_opcheck_passes(operator, arguments):
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def compute_loss_with_stats(**arguments):
    loss, _ = ts.linear_cross_entropy_with_stats(**arguments)
    return loss


def compute_loss_with_x_as_logits(x, target, **_):
    return ts.cross_entropy(x, target)


@pytest.mark.parametrize(
    "function, make_arguments, expected_call_count",
    [
        (compute_loss_with_stats, lambda: make_inputs(dtype=torch.bfloat16)._asdict(), 1),
        (ts.linear_cross_entropy, lambda: make_inputs(class_count=5000)._asdict() | {"chunk_size": 3}, 2),
        (
            compute_loss_with_x_as_logits,
            lambda: {"x": make_inputs().x, "target": torch.rand(8, 20, requires_grad=True)},
            1,
        ),
        (LOG_PROBS.function, lambda: LOG_PROBS.make_arguments(dtype=torch.bfloat16), 2),
        (MIXTURE.function, MIXTURE.make_arguments, 1),
        (MARGIN_WITH_ALL_OPTIONS.function, MARGIN_WITH_ALL_OPTIONS.make_arguments, 2),
    ],
    ids=["statistics", "saved_state", "logits_and_soft_targets", "log_probs", "divergence", "per_row_loss"],
)
def test_operator_passes_opcheck(function, make_arguments, expected_call_count):
    """Run `opcheck` on the arguments of the forward call and, if the gradients are deferred, of the backward call."""
    with OperatorCallRecorder() as recorder:
        losses.differentiate_call(functools.partial(call_traced, function), make_arguments())
    # Exclude the calls that tracing makes with fake tensors.
    forward_call, *backward_calls = [call for call in recorder.calls if type(call[0]) is torch.Tensor]
    assert 1 + len(backward_calls) == expected_call_count
    assert_opcheck_passes(torch.ops.torch_softmax.sweep_v2, forward_call)
    for call in backward_calls:  # backward calls the operator without autograd
        arguments = tuple(value.detach() if torch.is_tensor(value) else value for value in call)
        assert_opcheck_passes(torch.ops.torch_softmax.sweep_v2, arguments)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype, chunk_size", [(torch.float32, None), (torch.bfloat16, 3)], ids=str)
def test_version_1_operator_passes_opcheck(reduction, dtype, chunk_size):
    x, weight, labels, bias = make_inputs(dtype=dtype)
    labels[0] = -100
    options = LossOptions(reduction=reduction, chunk_size=chunk_size)
    needs_grad = [reduction == "mean"] * 3 + [False]  # x, weight, bias, target
    arguments = x, weight, bias, labels, None, None, *options, dtype, needs_grad, True
    assert_opcheck_passes(torch.ops.torch_softmax.sweep, arguments)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("shape", [(8, 20, 15), (32, 256, 5000)], ids=str)
def test_compiled_function_can_call_backward_on_eager_loss(shape, reduction):
    tensors = make_inputs(*shape)
    loss = ts.linear_cross_entropy(*tensors, reduction=reduction)
    torch.compile(lambda loss: (3 * loss.sum()).backward(), backend="aot_eager")(loss)
    expected = compute_float64_reference(tensors, torch.full_like(loss, 3), reduction=reduction)
    assert_close([tensors.x.grad, tensors.weight.grad, tensors.bias.grad], expected.gradients)


@pytest.mark.parametrize("imports", ["torch_softmax, torch", "torch, torch_softmax", "torch_softmax.cli, torch.nn"])
def test_exported_program_loads_in_any_import_order(imports, tmp_path):
    head = ts.SoftmaxLinear(4, 5)
    arguments = torch.ones(3, 4), torch.arange(3)
    torch.export.save(torch.export.export(head, arguments), tmp_path / "head.pt2")
    code = f"""
import {imports}
import sys
assert not any("torch_softmax" in type(finder).__module__ for finder in sys.meta_path)
print(torch.export.load(sys.argv[1]).module()(torch.ones(3, 4), torch.arange(3)).item())"""
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "head.pt2"], text=True)
    assert float(output) == pytest.approx(head(*arguments).item())
