"""Every kernel reduces a row to the same `SoftmaxState`, and computes the gradient of any of its `RowOutputs`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from reference import BACKEND_CONFIGS, assert_close, compute_logits, make_inputs

from torch_softmax import formula, kernels
from torch_softmax.ops.planner import make_schedule
from torch_softmax.runtime.records import NO_GRAD, LossInputs, LossOptions, LossSpec, NeedsGrad, RowKernelArgs

DEFAULT_OPTIONS = LossOptions(reduction="none")
ALL_OPTIONS = LossOptions(reduction="none", label_smoothing=0.2, logit_scale=1.3, softcap=4.0, z_loss=0.01)
DEFAULT_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # without a GPU, Triton runs in its interpreter
BACKEND_DEVICES = {("numba", "cpu"), ("torch", "cpu"), ("torch", DEFAULT_DEVICE), ("triton", DEFAULT_DEVICE)}
# `run_forward` below never defers the gradients to backward, and the class-block schedule computes them only there.
FORWARD_CONFIGS = [config for config in BACKEND_CONFIGS if config.variant != "deferred"]
GRADIENT_CONFIGS = [config for config in FORWARD_CONFIGS if config.schedule_name != "class_blocks"]


def compute_reference_state(z, q, t):
    """Return the `SoftmaxState` directly from its definition. formula.py defines z, q and t."""
    max_logit = z.amax(1)
    shifted = z - max_logit[:, None]
    return formula.SoftmaxState(
        max_logit=max_logit,
        sum_exp=shifted.exp().sum(1),
        exp_dot=(shifted.exp() * shifted).sum(1),
        target_sum=t.sum(1),
        target_dot=(t * shifted).sum(1),
        label_prob_sum=q.sum(1),
        label_dot=(q * shifted).sum(1),
    )


def run_forward(backend_config, inputs, options, *, needs_grad=NO_GRAD, grad_output=None):
    """Return the `LossResult` of the schedule of `backend_config`, with the statistics and the state."""
    inputs = LossInputs._make(
        None if tensor is None else tensor.detach().to(backend_config.device) for tensor in inputs
    )
    options = options._replace(backend=backend_config.backend, chunk_size=backend_config.chunk_size)
    spec = LossSpec(options, torch.float32, needs_grad, returns_stats=True, returns_state=True)
    return make_schedule(inputs, spec, can_defer=False).run_forward(inputs, backend_config.to_device(grad_output))


def make_loss_inputs(class_count, *, is_soft):
    """Return `LossInputs`, the mask of the valid rows, and the target as probabilities q.

    One row is ignored, unless `is_soft` is True.
    """
    x, weight, labels, bias = make_inputs(7, 20, class_count)
    q = torch.rand(7, class_count) if is_soft else F.one_hot(labels, class_count).float()
    is_valid = torch.arange(7) != (-1 if is_soft else 2)
    target = q if is_soft else labels.where(is_valid, -100)
    return LossInputs(x, weight, bias, target, class_weight=torch.rand(class_count)), is_valid, q


@pytest.mark.parametrize("backend_config", FORWARD_CONFIGS, indirect=True, ids=str)
@pytest.mark.parametrize("class_count", [13, 1100])
@pytest.mark.parametrize("is_soft", [False, True], ids=["labels", "soft_targets"])
@pytest.mark.parametrize("options", [DEFAULT_OPTIONS, ALL_OPTIONS], ids=["default_options", "all_options"])
def test_state_matches_definition(backend_config, class_count, is_soft, options):
    inputs, is_valid, q = make_loss_inputs(class_count, is_soft=is_soft)
    z = compute_logits(
        inputs.x.double(), inputs.weight.double(), inputs.bias.double(), options.logit_scale, options.softcap
    )
    t = inputs.class_weight * ((1 - options.label_smoothing) * q + options.label_smoothing / class_count)
    statistics = run_forward(backend_config, inputs, options).statistics
    state, outputs = statistics.state.cpu(), statistics.outputs.cpu()
    expected_state = compute_reference_state(z, q.double(), t.double())
    assert_close(state[is_valid].unbind(1), [field[is_valid] for field in expected_state])
    assert all(row == list(formula.make_ignored_state()) for row in state[~is_valid].tolist())
    assert not outputs[~is_valid].any()


@pytest.mark.parametrize("backend_config", GRADIENT_CONFIGS, indirect=True, ids=str)
@pytest.mark.parametrize("is_soft", [False, True], ids=["labels", "soft_targets"])
def test_gradient_of_all_outputs_matches_autograd(backend_config, is_soft):
    inputs, is_valid, q = make_loss_inputs(13, is_soft=is_soft)
    x, weight, bias, q = (
        tensor.detach().double().requires_grad_() for tensor in (inputs.x, inputs.weight, inputs.bias, q)
    )
    z = compute_logits(x, weight, bias, ALL_OPTIONS.logit_scale, ALL_OPTIONS.softcap)
    class_weight = inputs.class_weight.double()
    loss = F.cross_entropy(z, q, class_weight, reduction="none", label_smoothing=ALL_OPTIONS.label_smoothing)
    outputs = formula.RowOutputs(
        loss=loss + ALL_OPTIONS.z_loss * z.logsumexp(1).square(),
        nll=F.cross_entropy(z, q, reduction="none"),
        entropy=torch.special.entr(z.softmax(1)).sum(1),
        logsumexp=z.logsumexp(1),
    )
    expected_outputs = torch.stack(outputs, 1) * is_valid[:, None]
    grad_output = torch.randn(expected_outputs.shape)
    dx, dw, db, dq = torch.autograd.grad(expected_outputs, (x, weight, bias, q), grad_output.double())

    target_needs_grad = is_soft and backend_config.chunk_size is not None  # fused schedules do not compute dq
    needs_grad = NeedsGrad(x=True, weight=True, bias=True, target=target_needs_grad)
    result = run_forward(backend_config, inputs, ALL_OPTIONS, needs_grad=needs_grad, grad_output=grad_output)
    gradients = result.gradients
    assert_close(
        [result.statistics.outputs, gradients.x, gradients.weight, gradients.bias], [expected_outputs, dx, dw, db]
    )
    if target_needs_grad:
        assert_close([gradients.target], [dq])


@pytest.mark.parametrize("backend_config", GRADIENT_CONFIGS, indirect=True, ids=str)
def test_entropy_gradient_is_finite_with_masked_class(backend_config):
    inputs, _, _ = make_loss_inputs(13, is_soft=False)
    inputs = inputs._replace(bias=inputs.bias.index_fill(0, torch.tensor(0), -torch.inf), target=torch.full((7,), 5))
    needs_grad = NeedsGrad(x=True, bias=True)
    result = run_forward(backend_config, inputs, DEFAULT_OPTIONS, needs_grad=needs_grad, grad_output=torch.ones(7, 4))
    assert result.gradients.x.isfinite().all()
    assert result.gradients.bias[0] == 0


@pytest.mark.parametrize("backend_name, device", sorted(BACKEND_DEVICES))
def test_merged_states_of_class_ranges_give_correct_gradient(backend_name, device):
    pytest.importorskip(backend_name)
    z = 5 * torch.randn(6, 40, device=device)
    z[0, :25] = -torch.inf  # masks every class of the first range, 0..24
    labels = torch.tensor([30, 0, 24, 25, 39, -100], device=device)
    kernel = kernels.select_backend(backend_name, z).cross_entropy_kernel

    def compute_state(start, stop):
        state = z.new_empty(6, 7)  # a `SoftmaxState` has seven fields
        row_args = RowKernelArgs(class_count=40, first_class=start, labels=labels, state=state)
        kernel(z[:, start:stop].contiguous(), None, row_args, DEFAULT_OPTIONS)
        return formula.SoftmaxState._make(state[:5].unbind(1))

    partial_states = [compute_state(0, 25), compute_state(25, 31), compute_state(31, 40)]
    merged_state = functools.reduce(formula.merge_states, partial_states)
    assert_close(merged_state, compute_state(0, 40))

    block = z[:5, 25:].contiguous()
    row_args = RowKernelArgs(
        class_count=40, first_class=25, labels=labels[:5], saved_state=torch.stack(merged_state, 1)
    )
    kernel(block, block, row_args, DEFAULT_OPTIONS)  # overwrites the logits in `block` with their gradient
    expected_grad_logits = z[:5].double().softmax(1) - F.one_hot(labels[:5], 40)
    assert_close([block], [expected_grad_logits[:, 25:]])


@pytest.mark.parametrize("backend_config", FORWARD_CONFIGS, indirect=True, ids=str)
@pytest.mark.parametrize("class_count", [5, 77, 1300])
def test_ranks_break_ties_by_class_index(backend_config, class_count):
    # With two binary features, most logits tie. They are zero-padded to 16, the minimum for `GpuFewClasses`.
    x, weight = (F.pad(torch.randint(2, (row_count, 2)).float(), (0, 14)) for row_count in (12, class_count))
    labels = torch.randint(class_count, (12,)).index_fill(0, torch.tensor(0), class_count - 1)
    result = run_forward(backend_config, LossInputs(x, weight, None, labels), DEFAULT_OPTIONS._replace(logit_scale=0.7))
    prediction, target_rank = result.statistics.ranks.cpu().unbind(1)
    sorted_classes = (x @ weight.T).argsort(dim=1, descending=True, stable=True)
    assert prediction.tolist() == sorted_classes[:, 0].tolist()
    assert target_rank.tolist() == (sorted_classes == labels[:, None]).nonzero()[:, 1].tolist()
