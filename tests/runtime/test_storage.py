"""Kernels read raw pointers, so tensors with unusual storage must give either torch's result or a clear error."""

import functools

import pytest
import torch
from reference import (
    TOLERANCES,
    assert_close_to_reference,
    compute_loss_and_gradients,
    make_inputs,
)
from reference.schedules import compute_loss_on_device, parametrize_devices, select_configs, select_variants
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import torch_softmax as ts
from torch_softmax.kernels.cpu import threads


def to_column_major(tensor):
    return tensor.t().contiguous().t() if tensor.ndim == 2 else tensor.clone()


def to_strided(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


def to_other_dtype(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor.int()


def to_negative_view(tensor):
    return (-tensor)._neg_view()


def make_zero_tensor(like):
    return torch._efficientzerotensor(like.shape, dtype=like.dtype)


@select_variants("deferred", "small_chunks")
@pytest.mark.parametrize("unpack_hook", [to_column_major, to_strided, to_other_dtype, to_negative_view])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_unpack_hook_may_change_layout_or_dtype(backend_config, unpack_hook, reduction):
    tensors = make_inputs(12)
    tensors.target[3] = -100
    grad_output = torch.randn(12 if reduction == "none" else ())
    options = dict(reduction=reduction, class_weight=torch.rand(15))
    with saved_tensors_hooks(torch.clone, unpack_hook):
        actual = compute_loss_and_gradients(backend_config.compute_loss, tensors, grad_output, **options)
    assert_close_to_reference(actual, tensors, grad_output, **options)


@select_variants("deferred", "small_chunks")
def test_unpack_hook_may_change_dtype_of_bfloat16_logits(backend_config):
    tensors = make_inputs(dtype=torch.bfloat16)
    with saved_tensors_hooks(torch.clone, to_other_dtype):
        actual = compute_loss_and_gradients(backend_config.compute_loss, tensors)
    assert_close_to_reference(actual, tensors, tolerance=TOLERANCES[torch.bfloat16])


def make_arguments():
    return make_inputs()._asdict() | {"class_weight": torch.rand(15)}


@pytest.mark.parametrize("name", ["x", "weight", "target", "bias", "class_weight"])
@pytest.mark.parametrize("remaining_fraction", [0, 0.5])
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_freed_or_shrunk_storage_raises(name, remaining_fraction, chunk_size):
    arguments = make_arguments()
    ts.linear_cross_entropy(**arguments, chunk_size=chunk_size)  # caches a schedule
    arguments[name] = arguments[name].detach().clone().requires_grad_(arguments[name].requires_grad)
    arguments[name].untyped_storage().resize_(int(arguments[name].nbytes * remaining_fraction))
    with pytest.raises(RuntimeError, match=f"^{name} has shape .* freed or resized"):
        ts.linear_cross_entropy(**arguments, chunk_size=chunk_size)


def test_view_past_end_of_shrunk_storage_raises():
    flat = torch.randn(1000)
    weight = flat[100:400].view(20, 15).T
    flat.untyped_storage().resize_(399 * 4)
    with pytest.raises(RuntimeError, match="^weight has shape .* freed or resized"):
        ts.linear_cross_entropy(torch.randn(8, 20), weight, torch.arange(8))


@pytest.mark.parametrize("name", ["x", "weight", "target", "bias"])
def test_storage_freed_before_deferred_backward_raises(name):
    arguments = make_arguments()
    loss = ts.linear_cross_entropy(**arguments, reduction="none")
    arguments[name].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"^{name} has shape .* freed or resized"):
        loss.sum().backward()


@pytest.mark.parametrize("name", ["x", "weight", "target", "bias"])
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_data_replaced_before_deferred_backward_raises(name, chunk_size):
    arguments = make_arguments()
    loss = ts.linear_cross_entropy(**arguments, reduction="none", chunk_size=chunk_size)
    arguments[name].data = arguments[name].data[:2].clone()
    with pytest.raises(RuntimeError, match=f"^{name} had shape .* in forward"):
        loss.sum().backward()


@parametrize_devices
@pytest.mark.parametrize("name", ["x", "weight", "target", "bias"])
@pytest.mark.parametrize("make_unreadable", [to_negative_view, make_zero_tensor])
def test_negative_view_and_zero_tensor_inputs_match_reference(device, name, make_unreadable):
    """A negative view's storage holds the negated values, and a zero tensor has no data, so no kernel can read them."""
    tensors = make_inputs()
    compute_loss = functools.partial(compute_loss_on_device, device)
    assert_close_to_reference(compute_loss_and_gradients(compute_loss, tensors), tensors)  # caches a schedule
    original = getattr(tensors, name)
    unreadable = make_unreadable(original.detach()).requires_grad_(original.requires_grad)
    materialized = (unreadable.detach() + torch.zeros_like(original)).requires_grad_(original.requires_grad)
    assert_close_to_reference(
        compute_loss_and_gradients(compute_loss, tensors._replace(**{name: unreadable})),
        tensors._replace(**{name: materialized}),
    )


@parametrize_devices
def test_negative_view_grad_output_matches_reference(device):
    tensors = make_inputs()
    grad_output = torch.randn(8)
    compute_loss = functools.partial(compute_loss_on_device, device)
    actual = compute_loss_and_gradients(compute_loss, tensors, to_negative_view(grad_output), reduction="none")
    assert_close_to_reference(actual, tensors, grad_output, reduction="none")


def test_exported_program_validates_its_inputs():
    head = ts.SoftmaxLinear(20, 15)
    x, _, labels, _ = make_inputs()
    program = torch.export.export(head, (x, labels)).module()
    program.weight.data = torch.ones(15, 2)
    with pytest.raises(ValueError, match="2 features"):
        program(x, labels)
    program.weight.data = torch.ones(15, 20)
    program.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or resized"):
        program(x, labels)


def wrap_as_collective_result(tensor):
    """Wrap `tensor` in a subclass that has no storage, as functional collectives do."""
    wrapper = AsyncCollectiveTensor(tensor)
    wrapper.completed = True
    return wrapper


@select_configs(lambda config: config.device == "cpu" and config.variant in (None, "deferred"))
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_backward_accepts_wrapper_subclasses(backend_config, reduction):
    tensors = make_inputs()
    grad_output = torch.randn(8 if reduction == "none" else ())
    loss = backend_config.compute_loss(*tensors, reduction=reduction)
    gradients = torch.autograd.grad(
        loss, (tensors.x, tensors.weight, tensors.bias), wrap_as_collective_result(grad_output)
    )
    assert_close_to_reference([loss, *gradients], tensors, grad_output, reduction=reduction)
    with saved_tensors_hooks(torch.clone, wrap_as_collective_result):
        actual = compute_loss_and_gradients(backend_config.compute_loss, tensors, grad_output, reduction=reduction)
    assert_close_to_reference(actual, tensors, grad_output, reduction=reduction)


def test_retrying_an_interrupted_backward_raises(monkeypatch):
    """The interrupted pass has already overwritten the saved logits, so a retry would give incorrect gradients."""
    loss = ts.linear_cross_entropy(*make_inputs(32, 256, 5000))
    run_kernel = threads.run_kernel

    def run_and_interrupt(kernel, kernel_args):
        run_kernel(kernel, kernel_args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threads, "run_kernel", run_and_interrupt)
        loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "traced_dtype, call_dtype", [(torch.float32, torch.float64), (torch.float64, torch.float32)], ids=str
)
def test_exported_program_rejects_another_dtype(traced_dtype, call_dtype):
    class LossModule(torch.nn.Module):
        def forward(self, logits, labels):
            return ts.cross_entropy(logits, labels)

    logits, labels = torch.randn(8, 15), torch.arange(8)
    program = torch.export.export(LossModule(), (logits.to(traced_dtype), labels)).module()
    with pytest.raises(TypeError, match=f"traced for {traced_dtype}"):
        program(logits.to(call_dtype), labels)


def escape_from_transform(tensor, depth):
    """Return `tensor` inside the wrappers of `depth` (1 or 2) nested `torch.func.grad` calls that have returned."""
    escaped = []

    def leak_argument(argument):
        escaped.append(argument)
        return argument.sum()

    differentiate = torch.func.grad(leak_argument)
    if depth == 2:
        differentiate = torch.func.grad(lambda argument: torch.func.grad(leak_argument)(argument).sum())
    differentiate(tensor)
    return escaped[0]


@pytest.mark.parametrize("name", ["x", "weight", "bias"])
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_tensor_that_escaped_from_torch_func_grad_is_accepted(name, depth, reduction):
    tensors = make_inputs()
    escaped = tensors._replace(**{name: escape_from_transform(getattr(tensors, name), depth)})
    for _ in range(2):  # the second call has a cached schedule
        assert_close_to_reference(
            compute_loss_and_gradients(lambda *_: ts.linear_cross_entropy(*escaped, reduction=reduction), tensors),
            tensors,
            reduction=reduction,
        )
