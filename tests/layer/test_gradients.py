"""Gradients: every autograd feature that works with `F.cross_entropy` works with the fused loss."""

import functools
import re
from pathlib import Path

import pytest
import torch
from reference import (
    LossArguments,
    assert_backend_matches_reference,
    assert_close,
    assert_close_to_reference,
    compute_float64_loss,
    compute_float64_reference,
    compute_loss_and_gradients,
    make_inputs,
)
from reference.schedules import compute_loss_on_device, parametrize_devices, select_variants
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import torch_softmax as ts

MATH_DOC_PATH = Path(__file__).parents[2] / "docs" / "maths.md"


def test_gradients_match_closed_form(backend_config):
    tensors = make_inputs()
    x, weight, labels, bias = tensors
    grad_logits = (x @ weight.T + bias).softmax(1) - torch.eye(15)[labels]
    actual = compute_loss_and_gradients(backend_config.compute_loss, tensors, reduction="sum")
    assert_close(actual.gradients, [grad_logits @ weight, grad_logits.T @ x, grad_logits.sum(0)])


def load_textbook_function():
    """Execute the code block of docs/maths.md that defines the class `Textbook`, and return that class."""
    blocks = re.findall(r"```python\n(.*?)```", MATH_DOC_PATH.read_text(encoding="utf-8"), flags=re.DOTALL)
    (block,) = [block for block in blocks if "class Textbook" in block]
    namespace = {}
    exec(compile(block, MATH_DOC_PATH.name, "exec"), namespace)
    return namespace["Textbook"]


@parametrize_devices
def test_loss_matches_documented_textbook_function(device):
    def compute_textbook_loss(x, weight, labels, bias):
        return load_textbook_function().apply(x, weight, bias, labels)

    tensors = make_inputs()
    grad_output = torch.tensor(-2.5)
    actual = compute_loss_and_gradients(functools.partial(compute_loss_on_device, device), tensors, grad_output)
    expected = compute_loss_and_gradients(compute_textbook_loss, tensors, grad_output)
    assert len(expected.gradients) == 3
    assert_close(actual, expected)


def make_float64_call(reduction):
    """Return the tensors and options of a small float64 call, with one ignored row."""
    tensors = make_inputs(row_count=4, feature_count=9, class_count=5, dtype=torch.float64)
    tensors.target[1] = -100
    return tensors, dict(reduction=reduction, label_smoothing=0.1, softcap=2.0, z_loss=0.1, logit_scale=0.7)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float64_call_passes_gradcheck_and_matches_reference(backend_config, reduction):
    tensors, options = make_float64_call(reduction)
    function = functools.partial(backend_config.compute_loss, **options)
    assert torch.autograd.gradcheck(function, tuple(tensors), fast_mode=True)
    assert_backend_matches_reference(backend_config, tensors, tolerance=1e-13, **options)


@parametrize_devices
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_forward_mode_batched_gradients_and_second_derivatives_pass_gradcheck(device, reduction):
    tensors, options = make_float64_call(reduction)
    function = functools.partial(compute_loss_on_device, device, **options)
    inputs = tuple(tensors)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_per_row_grad_output_matches_reference(backend_config):
    assert_backend_matches_reference(backend_config, make_inputs(), grad_output=torch.arange(8.0), reduction="none")


@parametrize_devices
def test_zero_tensor_grad_output_gives_zero_gradients(device):
    """The backward pass of `sgn` gives the loss a `grad_output` that is a zero tensor without storage."""

    def compute_sign_of_loss(x, weight, labels, bias):
        return compute_loss_on_device(device, x, weight, labels, bias, reduction="none").sgn()

    actual = compute_loss_and_gradients(compute_sign_of_loss, make_inputs())
    assert not any(gradient.any() for gradient in actual.gradients)


@select_variants("deferred", "small_chunks")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trainable_symbols", ["", "x", "W", "b", "xW", "xb", "Wb", "xWb"])
def test_every_subset_of_trainable_inputs_matches_reference(backend_config, reduction, trainable_symbols):
    x = torch.randn(5, 2, 16, requires_grad="x" in trainable_symbols)
    weight = (torch.randn(6, 16) / 2).requires_grad_("W" in trainable_symbols)
    bias = torch.randn(6, requires_grad="b" in trainable_symbols)
    tensors = LossArguments(x.transpose(0, 1), weight, torch.randint(6, (2, 5)), bias)
    grad_output = torch.randn((2, 5) if reduction == "none" else ())
    loss = backend_config.compute_loss(*tensors, reduction=reduction)
    if trainable_symbols:
        loss.backward(grad_output)
    dx = None if x.grad is None else x.grad.transpose(0, 1)
    gradients = [gradient for gradient in (dx, weight.grad, bias.grad) if gradient is not None]
    assert_close_to_reference([loss, *gradients], tensors, grad_output, reduction=reduction)


@select_variants("deferred", "small_chunks")
def test_strided_inputs_match_reference(backend_config):
    x, weight, labels, bias = make_inputs(row_count=12)

    shifted = LossArguments(x.view(2, 6, 20)[:, :-1], weight, labels.view(2, 6)[:, 1:], bias)
    assert_backend_matches_reference(backend_config, shifted)

    strided = LossArguments(x[::2], weight.T.contiguous().T, labels[::2], torch.randn(30, requires_grad=True)[::2])
    assert_backend_matches_reference(backend_config, strided)

    expanded = LossArguments(x[:1].expand(12, 20), weight, labels[:1].expand(12), bias)
    assert_backend_matches_reference(backend_config, expanded, class_weight=torch.rand(1).expand(15))

    transposed = LossArguments(x.T.contiguous().T, weight[:1].expand(15, 20), torch.rand(15, 12).T, bias)
    assert_backend_matches_reference(backend_config, transposed)


@select_variants("deferred")
def test_gradient_of_x_accumulates_from_loss_and_penalty_and_inputs_are_unchanged(backend_config):
    def add_x_penalty(function):
        return lambda x, weight, labels, bias: function(x, weight, labels, bias) + x.square().sum()

    tensors = make_inputs()
    copies = [tensor.detach().clone() for tensor in tensors]
    assert_close(
        compute_loss_and_gradients(add_x_penalty(backend_config.compute_loss), tensors),
        compute_loss_and_gradients(add_x_penalty(compute_float64_loss), tensors),
    )
    for tensor, copy in zip(tensors, copies):
        assert torch.equal(tensor, copy)


@select_variants("deferred", "small_chunks")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)], ids=str)
def test_repeated_backward_passes_match_reference(backend_config, reduction, dtype, tolerance):
    tensors = make_inputs(dtype=dtype)
    leaves = tensors.x, tensors.weight, tensors.bias
    loss = backend_config.compute_loss(**tensors._asdict(), reduction=reduction)
    # All three backward passes run before any comparison, to detect a pass that overwrites earlier gradients.
    gradients_by_grad_output = {
        1: torch.autograd.grad(loss, leaves, torch.full_like(loss, 1), retain_graph=True),
        2: torch.autograd.grad(loss, leaves, torch.full_like(loss, 2), retain_graph=True),
        3: torch.autograd.grad(loss, leaves, torch.full_like(loss, 3), retain_graph=False),
    }
    expected = compute_float64_reference(tensors, reduction=reduction)
    for grad_output, gradients in gradients_by_grad_output.items():
        assert_close(gradients, [grad_output * gradient for gradient in expected.gradients], tolerance)


@select_variants("deferred")
def test_gradient_penalty_matches_reference(backend_config):
    def add_gradient_penalty(function):
        def compute_total(x, weight, labels, bias):
            loss = function(x, weight, labels, bias)
            (dx,) = torch.autograd.grad(loss, x, create_graph=True)
            return loss + dx.square().sum()

        return compute_total

    tensors = make_inputs()
    assert_close(
        compute_loss_and_gradients(add_gradient_penalty(backend_config.compute_loss), tensors),
        compute_loss_and_gradients(add_gradient_penalty(compute_float64_loss), tensors),
    )


def compute_func_grad(function, weight):
    return torch.func.grad(function)(weight)


def compute_func_hessian(function, weight):
    return torch.func.hessian(function)(weight)


def compute_jvp(function, weight):
    _, tangent = torch.func.jvp(function, (weight,), (weight.cos(),))
    return tangent


def compute_hvp(function, weight):
    _, hvp = torch.autograd.functional.hvp(function, weight, weight.cos())
    return hvp


def compute_autograd_hessian(function, weight):
    return torch.autograd.functional.hessian(function, weight)


def compute_batched_jacobian(function, weight):
    return torch.autograd.functional.jacobian(function, weight, vectorize=True)


def differentiate_vmap(function, weight):
    weight.requires_grad_()
    losses = torch.vmap(function)(torch.stack([weight, 2 * weight]))
    (dw,) = torch.autograd.grad(losses.sum(), weight)
    return dw


@parametrize_devices
@pytest.mark.parametrize(
    "transform",
    [
        compute_func_grad,
        compute_func_hessian,
        compute_jvp,
        compute_hvp,
        compute_autograd_hessian,
        compute_batched_jacobian,
        differentiate_vmap,
    ],
)
@pytest.mark.parametrize("reduction", ["mean", "none"])  # with "none", backward computes the gradients
def test_derivative_transforms_match_reference(device, transform, reduction):
    x, weight, labels, bias = (tensor.detach() for tensor in make_inputs(row_count=5, feature_count=4, class_count=3))
    labels[0] = -100

    def apply_transform(function):
        return transform(lambda weight: function(x, weight, labels, bias, reduction=reduction).sum(), weight.clone())

    actual = apply_transform(functools.partial(compute_loss_on_device, device))
    assert_close([actual], [apply_transform(compute_float64_loss)])
    assert actual.any()


@parametrize_devices
def test_per_sample_gradients_match_reference(device):
    x, weight, labels, _ = make_inputs()

    def compute_per_sample_dw(function):
        return torch.vmap(torch.func.grad(function, argnums=1), in_dims=(0, None, 0))(x, weight, labels)

    actual = compute_per_sample_dw(functools.partial(compute_loss_on_device, device))
    assert_close([actual], [compute_per_sample_dw(compute_float64_loss)])


@parametrize_devices
def test_forward_mode_tangent_matches_reference(device):
    x, weight, labels, bias = make_inputs()
    with forward_ad.dual_level():
        dual_x = forward_ad.make_dual(x, torch.randn_like(x))
        actual = forward_ad.unpack_dual(compute_loss_on_device(device, dual_x, weight, labels, bias))
        expected = forward_ad.unpack_dual(compute_float64_loss(dual_x, weight, labels, bias))
        assert_close([actual.tangent], [expected.tangent])


@parametrize_devices
@pytest.mark.parametrize("create_graph", [False, True], ids=["no_graph", "create_graph"])
def test_gradients_match_reference_when_lora_weight_is_also_the_embedding(device, create_graph):
    _, base_weight, labels, _ = make_inputs()
    lora_down = torch.randn(2, 20, requires_grad=True)
    lora_up = torch.randn(15, 2, requires_grad=True)

    def compute_gradients(function):
        weight = base_weight + 0.1 * lora_up @ lora_down
        x = weight[labels.flip(0)]
        return torch.autograd.grad(
            function(x, weight, labels), (base_weight, lora_down, lora_up), create_graph=create_graph
        )

    actual = compute_gradients(functools.partial(compute_loss_on_device, device))
    assert_close(actual, compute_gradients(compute_float64_loss))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("is_head_trainable", [False, True], ids=["frozen_head", "trainable_head"])
def test_trainable_soft_targets_match_reference(backend_config, reduction, is_head_trainable):
    tensors = make_inputs()._replace(target=torch.rand(8, 15, requires_grad=True))
    for leaf in tensors.x, tensors.weight, tensors.bias:
        leaf.requires_grad = is_head_trainable
    grad_output = torch.randn(8 if reduction == "none" else ())
    assert_backend_matches_reference(
        backend_config,
        tensors,
        grad_output,
        reduction=reduction,
        class_weight=torch.rand(15),
        label_smoothing=0.2,
        softcap=4.0,
    )


@parametrize_devices
def test_trainable_class_weights_match_reference(device):
    x, weight, _, bias = make_inputs()
    target = torch.rand(8, 15)
    class_weight = torch.rand(15, requires_grad=True)

    def differentiate(function):
        loss = function(x, weight, target, bias, class_weight=class_weight)
        return [loss, *torch.autograd.grad(loss, (x, weight, bias, class_weight))]

    actual = differentiate(functools.partial(compute_loss_on_device, device))
    assert_close(actual, differentiate(compute_float64_loss))


@select_variants("deferred", "small_chunks")
@pytest.mark.parametrize("use_reentrant", [False, True], ids=["non_reentrant", "reentrant"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_activation_checkpointing_matches_reference(backend_config, use_reentrant, reduction):
    tensors = make_inputs()
    x, weight, _, bias = tensors
    function = functools.partial(backend_config.compute_loss, reduction=reduction)
    expected_loss = function(*tensors)
    loss = checkpoint(function, *tensors, use_reentrant=use_reentrant)
    assert_close([loss], [expected_loss])
    loss.sum().backward()
    assert_close([x.grad, weight.grad, bias.grad], compute_float64_reference(tensors, reduction=reduction).gradients)


@select_variants()
def test_gradients_are_correct_after_calls_in_inference_mode_and_no_grad(backend_config):
    tensors = make_inputs()
    for mode in torch.inference_mode, torch.no_grad:
        with mode():
            loss = backend_config.compute_loss(**tensors._asdict())
        assert not loss.requires_grad
        assert_close([loss], [compute_float64_reference(tensors).loss])
    assert_backend_matches_reference(backend_config, tensors)


@select_variants("deferred")
def test_loss_may_be_modified_in_place(backend_config):
    def compute_halved_loss(x, weight, labels, bias):
        return backend_config.compute_loss(x, weight, labels, bias).div_(2)

    tensors = make_inputs()
    assert_close(
        compute_loss_and_gradients(compute_halved_loss, tensors),
        [value / 2 for value in compute_float64_reference(tensors)],
    )


def test_tensor_subclass_is_preserved():
    class TaggedTensor(torch.Tensor):
        pass

    tensors = make_inputs()
    loss = ts.linear_cross_entropy(tensors.x.as_subclass(TaggedTensor), tensors.weight, tensors.target, tensors.bias)
    assert type(loss) is TaggedTensor
    assert_close([loss.as_subclass(torch.Tensor)], [compute_float64_reference(tensors).loss])


@parametrize_devices
def test_no_valid_rows_give_zero_second_derivatives(device):
    tensors = make_inputs()
    tensors.target.fill_(-100)
    leaves = tensors.x, tensors.weight, tensors.bias
    gradients = torch.autograd.grad(compute_loss_on_device(device, *tensors), leaves, create_graph=True)
    penalty = sum(gradient.square().sum() for gradient in gradients)
    assert not any(derivative.any() for derivative in torch.autograd.grad(penalty, leaves))
