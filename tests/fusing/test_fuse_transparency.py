"""To other code, a fused head behaves like the original layer, and lazy logits like an ordinary tensor."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from reference import FakeSummaryWriter, assert_close
from small_net import (
    PER_CLASS_VALUES,
    B,
    K,
    SmallNet,
    T,
    X,
    Y,
    assert_same_results,
    compute_flat_loss,
    compute_outputs_and_gradients,
    make_model_pair,
)
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function

import torch_softmax as ts
from torch_softmax.monitor import HeadMonitor

pytestmark = pytest.mark.usefixtures("allow_materialized_logits")


def test_initializer_that_checks_for_exact_linear_type_applies_to_head():
    def zero_linear(module):
        if type(module) is nn.Linear:
            nn.init.zeros_(module.weight)

    original, model = make_model_pair()
    assert not model.apply(zero_linear).head.weight.any()
    assert repr(model) == repr(original)
    assert dict(model.named_buffers()) == {}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated", "error:.*is not fused")
def test_dynamic_quantization_applies_to_head():
    original = SmallNet()
    model = ts.fuse(copy.deepcopy(original))
    expected, actual = (torch.ao.quantization.quantize_dynamic(module, {nn.Linear}) for module in (original, model))
    assert type(actual.head) is type(expected.head) is not nn.Linear
    assert torch.equal(actual(X.float()), expected(X.float()))


@pytest.mark.parametrize(
    "copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_copy_is_independent_and_deleted_model_is_freed_without_gc(copy_model):
    original, model = make_model_pair()
    model_copy = copy_model(model)
    weight_reference = weakref.ref(model.head.weight)
    gc.disable()
    try:
        del model
        assert weight_reference() is None
    finally:
        gc.enable()
    assert type(model_copy(X)) is not torch.Tensor
    assert_same_results(
        compute_outputs_and_gradients(model_copy, lambda logits, _: compute_flat_loss(logits)),
        compute_outputs_and_gradients(original, lambda logits, _: compute_flat_loss(logits)),
    )


def test_shallow_copy_of_head_uses_its_own_parameters():
    head = copy.copy(ts.fuse(nn.Linear(4, K)))
    head._parameters = {"weight": nn.Parameter(torch.zeros(K, 4)), "bias": None}
    logits = head(torch.ones(2, 3, 4))
    assert type(logits) is not torch.Tensor
    assert not logits.any()


def test_passing_a_target_to_fused_linear_raises_and_suggests_from_linear():
    with pytest.raises(TypeError, match="from_linear"):
        ts.fuse(nn.Linear(4, K))(torch.ones(2, 4), torch.arange(2))


def test_head_takes_input_by_keyword():
    original, model = make_model_pair()
    hidden = torch.ones(B, T, 8, dtype=torch.float64)
    assert_same_results([compute_flat_loss(model.head(input=hidden))], [compute_flat_loss(original.head(input=hidden))])


@pytest.mark.filterwarnings("error:.*builds its logits")
def test_from_linear_gives_fused_head_the_softmax_linear_methods():
    original, model = make_model_pair()
    hidden = torch.randn(4, 8, dtype=torch.float64)
    expected = original.head(hidden).softmax(1)
    head = ts.SoftmaxLinear.from_linear(model.head)
    assert head.weight is model.head.weight
    for _ in range(2):
        assert_close([head.predict_proba(hidden), *head.topk(hidden)], [expected, *expected.topk(5)])
        assert_close([head(hidden, Y[0, :4])], [F.nll_loss(expected.log(), Y[0, :4])])
        assert type(ts.fuse(head)) is ts.SoftmaxLinear
    for logits in head(hidden[None]), head(hidden[None], None), head(x=hidden[None]):
        assert type(logits) is not torch.Tensor


def test_monitor_stays_attached_after_second_fuse_and_is_not_pickled():
    _, model = make_model_pair()
    writer = FakeSummaryWriter()
    with HeadMonitor(model.head, writer, every=1):
        compute_flat_loss(ts.fuse(model)(X))
        compute_flat_loss(pickle.loads(pickle.dumps(model))(X))
    compute_flat_loss(model(X))
    assert list(writer["loss"]) == [0]


def collect_gradient_with_tensor_hook(logits, _model):
    gradients = []
    logits.register_hook(gradients.append)
    compute_flat_loss(logits).backward(retain_graph=True)
    return gradients[0]


def collect_gradient_with_node_prehook(logits, _model):
    gradients = []
    logits.grad_fn.register_prehook(gradients.extend)
    compute_flat_loss(logits).backward(retain_graph=True)
    return gradients[0]


def collect_gradients_with_multi_grad_hook(logits, model):
    gradients = []
    handle = torch.autograd.graph.register_multi_grad_hook([logits, model.head.bias], gradients.extend)
    compute_flat_loss(logits).backward(retain_graph=True)
    handle.remove()
    return gradients


def train_as_parameter(logits, _model):
    parameter = nn.Parameter(logits.detach().clone())
    assert type(parameter) is nn.Parameter
    compute_flat_loss(parameter).backward()
    torch.optim.SGD([parameter], lr=1.0).step()
    return parameter.detach()


def differentiate_detached_logits(logits, _model):
    detached = logits.detach()
    detached.requires_grad = True
    TripleFunction.apply(detached).square().sum().backward()
    return detached.grad


def change_detached_logits_in_place(logits, _model):
    detached = logits.detach().clone()
    view = detached[0]
    detached.add_(logits)
    detached.mul_(3)
    return TripleFunction.apply(detached), TripleFunction.apply(view)


def detach_in_place(logits, _model):
    logits = logits.clone()
    logits.detach_()
    return TripleFunction.apply(logits)


def create_parameter_after_materializing(logits, _model):
    logits.sum()
    return nn.Parameter(logits) + 0


def apply_long_chain(logits, _model):
    for _ in range(1500):
        logits = (logits * 1.001).mT.mT
    return logits.exp()


def apply_repeated_sum(logits, _model):
    for _ in range(400):
        logits = (logits + logits) / 2
    return compute_flat_loss(logits)


def change_copy_in_place(logits, _model):
    logits.to(torch.float64, False, True).zero_()  # noqa: FBT003 (non_blocking, copy)
    return compute_flat_loss(logits)


def change_shape_list(logits, _model):
    shape = [B * T, K]
    reshaped = logits.view(shape)
    shape[0] = 1
    return reshaped.exp()


def write_to_out(logits, _model):
    out = torch.empty(B, T, K, dtype=torch.float64)
    torch.log_softmax(logits.detach(), 2, out=out)
    return out


def tanh(logits):
    """Stand in for another library's overridable function, which has the name of a torch function."""
    return handle_torch_function(tanh, (logits,), logits) if has_torch_function((logits,)) else logits * 5


class TripleFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 3

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * 3


LOGITS_FUNCTIONS = {
    "hook that is a built-in method": collect_gradient_with_tensor_hook,
    "hook by keyword": lambda logits, _: (logits.register_hook(hook=torch.neg), compute_flat_loss(logits))[1],
    "node prehook": collect_gradient_with_node_prehook,
    "multi-grad hook": collect_gradients_with_multi_grad_hook,
    "parameter": train_as_parameter,
    "frozen parameter": lambda logits, _: nn.Parameter(logits, requires_grad=False) + 0,
    "buffer": lambda logits, _: nn.Buffer(logits.detach()) + 0,
    "requires_grad set after detach": differentiate_detached_logits,
    "changed in place after detach": change_detached_logits_in_place,
    "detach_": detach_in_place,
    "parameter from materialized logits": create_parameter_after_materializing,
    "1500 chained operations": apply_long_chain,
    "repeated sum": apply_repeated_sum,
    "to() with a positional copy flag": change_copy_in_place,
    "shape list changed after view": change_shape_list,
    "out keyword": write_to_out,
    "third-party function named tanh": lambda logits, _: compute_flat_loss(tanh(logits)),
    "aten operator": lambda logits, _: torch.ops.aten.add(logits, PER_CLASS_VALUES, alpha=2).exp(),
    "dlpack protocol": lambda logits, _: torch.from_dlpack(logits.detach()),
}


@pytest.mark.parametrize("logits_function", LOGITS_FUNCTIONS.values(), ids=LOGITS_FUNCTIONS)
def test_lazy_logits_behave_like_real_logits(logits_function):
    original, model = make_model_pair()
    assert_same_results(
        compute_outputs_and_gradients(model, logits_function), compute_outputs_and_gradients(original, logits_function)
    )


@pytest.mark.filterwarnings("error:.*builds its logits")
def test_logits_passed_by_keyword_stay_lazy():
    def gather_and_argmax(logits, _model):
        log_probs = torch.log_softmax(input=logits, dim=2)
        return torch.gather(input=log_probs, dim=2, index=Y[..., None]), torch.argmax(input=logits, dim=2)

    original, model = make_model_pair()
    assert_same_results(
        compute_outputs_and_gradients(model, gather_and_argmax),
        compute_outputs_and_gradients(original, gather_and_argmax),
    )


def test_changing_topk_indices_in_place_does_not_change_the_gradient():
    def compute_top_values(logits, _model):
        values, indices = logits.topk(3)
        if type(logits) is not torch.Tensor:  # for real logits, autograd raises an error
            indices.zero_()
        return values

    original, model = make_model_pair()
    assert_same_results(
        compute_outputs_and_gradients(model, compute_top_values),
        compute_outputs_and_gradients(original, compute_top_values),
    )


@pytest.mark.parametrize(
    "register_hook",
    [
        lambda logits: logits.grad_fn.register_prehook(print),
        lambda logits: logits.grad_fn.register_hook(print),
        lambda logits: torch.autograd.graph.register_multi_grad_hook([logits], print),
    ],
    ids=["node prehook", "node hook", "multi-grad hook"],
)
def test_hook_registered_after_fused_loss_raises(register_hook):
    _, model = make_model_pair()
    logits = model(X)
    compute_flat_loss(logits)
    with warnings.catch_warnings(action="error"):
        assert logits.grad_fn is not None
    with pytest.raises(RuntimeError, match="retain_grad"):
        register_hook(logits)


def test_gradient_edge_of_logits_raises_after_fused_loss():
    _, model = make_model_pair()
    logits = model(X)
    loss = compute_flat_loss(logits)
    with pytest.raises((RuntimeError, TypeError)):
        torch.autograd.grad(loss, torch.autograd.graph.get_gradient_edge(logits), allow_unused=True)


def test_reading_memory_of_lazy_logits_raises():
    _, model = make_model_pair()
    other = torch.zeros(B, T, K, dtype=torch.float64)
    other.data = model(X).detach()
    with pytest.raises(RuntimeError, match="lazy and have no memory"):
        other.sum()
    with pytest.raises(RuntimeError, match="lazy and have no memory"):
        torch.utils.dlpack.to_dlpack(model(X).detach())
