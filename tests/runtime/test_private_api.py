"""Each private torch API still behaves as runtime/private_api.py assumes."""

import warnings
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from torch_softmax.runtime import private_api


def make_spy(predicate, results):
    """Return a function that appends `predicate()` to `results`. A test passes it to a transform or a tracer."""

    def record_and_sum(tensor):
        results.append(predicate())
        return tensor.sum()

    return record_and_sum


def test_eager_call_is_neither_transformed_nor_traced():
    assert not private_api.is_transform_active()
    assert not private_api.is_tracer_active()
    assert private_api.count_dispatch_modes() == 0
    assert not private_api.is_jit_tracing()


def test_transforms_are_detected():
    results = []
    torch.func.grad(make_spy(private_api.is_transform_active, results))(torch.ones(1))
    assert results == [True]
    with torch.autograd.forward_ad.dual_level():
        assert private_api.is_transform_active()


def test_tracers_are_detected():
    results = []
    make_fx(make_spy(private_api.is_tracer_active, results))(torch.ones(1))
    assert results == [True]
    with FakeTensorMode():
        assert private_api.is_tracer_active()
        assert private_api.count_dispatch_modes() == 1
        assert isinstance(torch.ones(1), private_api.FakeTensor)


def test_jit_trace_is_detected():
    """`torch.onnx.export(dynamo=False)` traces through `_get_trace_graph`."""
    results = []
    with warnings.catch_warnings(action="ignore"):
        torch.jit._get_trace_graph(make_spy(private_api.is_jit_tracing, results), torch.ones(1))
    assert results == [True]


def test_backward_detects_retained_graph_and_batched_grad_output():
    states = []

    class StateRecorder(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            return tensor * 1

        @staticmethod
        def backward(ctx, grad_output):
            state = dict(
                is_retained=private_api.is_graph_retained(),
                has_storage=private_api.has_storage(grad_output),
                in_backward=private_api.is_in_backward(),
            )
            states.append(state)
            return grad_output

    leaf = torch.ones(2, requires_grad=True)
    result = private_api.make_direct_apply(StateRecorder)(leaf)
    torch.autograd.grad(result, leaf, torch.eye(2), retain_graph=True, is_grads_batched=True)
    result.sum().backward()
    batched_pass, unbatched_pass = states
    assert batched_pass == dict(is_retained=True, has_storage=False, in_backward=True)
    assert unbatched_pass == dict(is_retained=False, has_storage=True, in_backward=True)
    assert not private_api.is_in_backward()


def test_get_backward_roots_returns_roots_of_current_backward_pass():
    roots = []
    hidden = torch.ones(2, requires_grad=True) * 2
    hidden.register_hook(lambda _: roots.extend(private_api.get_backward_roots()))
    loss, vector = hidden.sum(), hidden * 3
    torch.autograd.backward([loss, vector], [None, torch.ones(2)])
    assert roots == [(loss.grad_fn, True), (vector.grad_fn, False)]
    assert private_api.get_backward_roots() == []


def test_saved_tensor_can_be_discarded_only_before_backward():
    class SaveCopy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            ctx.save_for_backward(tensor.clone())
            return tensor.sum()

        @staticmethod
        def backward(ctx, grad_output):
            return None

    loss_before_backward, loss_after_backward = (SaveCopy.apply(torch.ones(5, requires_grad=True)) for _ in range(2))
    assert private_api.discard_saved_tensor(loss_before_backward.grad_fn, 0)
    assert loss_before_backward.grad_fn.saved_tensors[0].numel() == 0
    loss_after_backward.backward()
    assert not private_api.discard_saved_tensor(loss_after_backward.grad_fn, 0)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_graph_breaks_are_forbidden_only_with_fullgraph(fullgraph):
    is_full_graph = torch.compiler.assume_constant_result(lambda: private_api.is_graph_break_forbidden())
    torch.compiler.reset()
    compiled = torch.compile(lambda tensor: tensor + is_full_graph(), backend="eager", fullgraph=fullgraph)
    assert compiled(torch.zeros(())) == fullgraph


def test_device_assert_raises_its_message():
    private_api.assert_on_device(torch.ones(()) == 1, "not raised")
    with pytest.raises(RuntimeError, match="expected message"):
        private_api.assert_on_device(torch.ones(()) == 0, "expected message")


def test_forward_hooks_are_listed():
    module = torch.nn.Identity()
    assert private_api.get_forward_hooks(module) == []
    module.register_forward_pre_hook(print)
    assert private_api.get_forward_hooks(module) == [print]


def test_forward_hook_is_removed_without_its_handle():
    module = torch.nn.Identity()
    module.register_forward_hook(print)
    module.register_forward_hook(max)
    private_api.remove_forward_hook(module, print)
    assert private_api.get_forward_hooks(module) == [max]


def test_enclosing_activation_checkpoint_is_detected():
    assert torch.utils.checkpoint.checkpoint(private_api.get_active_checkpoint, use_reentrant=False) is not None
    with torch.autograd.graph.save_on_cpu():
        assert private_api.get_active_checkpoint() is None


def test_in_place_update_increments_tensor_version():
    assert private_api.get_tensor_version(torch.zeros(1).add_(1)) == private_api.get_tensor_version(torch.zeros(1)) + 1


def test_map_instances_converts_only_requested_type():
    assert private_api.map_instances(int, str, {"a": [1, 2.0]}) == {"a": ["1", 2.0]}


def test_zero_tensor_without_storage_is_detected():
    assert private_api.is_lazy_zero(torch._efficientzerotensor(2))
    assert not private_api.is_lazy_zero(torch.zeros(2))


def test_cpu_allocation_ignores_the_default_device():
    with torch.device("meta"):
        tensor = private_api.allocate_on_cpu((2, 3), (3, 1), torch.float64)
    assert torch.equal(tensor.fill_(1), torch.ones(2, 3, dtype=torch.float64))


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="reads /proc")
def test_bfloat16_matmul_support_matches_cpu_flags():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    has_avx512_bfloat16 = "avx512_bf16" in flags
    is_build_dependent = "sse2" not in flags or "avx_ne_convert" in flags
    if is_build_dependent and not has_avx512_bfloat16:
        pytest.skip("the result depends on how torch was built for this CPU")
    assert private_api.cpu_has_bfloat16_matmul() == has_avx512_bfloat16
