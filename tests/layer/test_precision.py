"""Precision: the error relative to float64 is within plain PyTorch's error at the same dtype, or a fixed bound."""

import functools

import pytest
import torch
from reference import (
    LossArguments,
    compute_eager_loss,
    compute_float64_reference,
    compute_loss_and_gradients,
    compute_relative_errors,
    make_inputs,
)
from reference.schedules import select_configs, select_variants

import torch_softmax as ts
from torch_softmax.runtime import matmul
from torch_softmax.schedules import sizing


def assert_no_worse_than_eager(actual, eager, expected, always_allowed_error):
    """Assert that each relative error of `actual` is at most the larger of `eager`'s error and `always_allowed_error`.

    `always_allowed_error` allows for rounding the result to its dtype.
    """
    for actual_error, eager_error in zip(
        compute_relative_errors(actual, expected), compute_relative_errors(eager, expected)
    ):
        assert actual_error <= max(eager_error, always_allowed_error)


def assert_errors_below(actual, expected, max_error):
    for error in compute_relative_errors(actual, expected):  # Python's `max` of the errors could skip a NaN
        assert error < max_error


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("class_count", [10, 300])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_16_bit_error_is_no_worse_than_eager(backend_config, dtype, class_count, reduction):
    tensors = make_inputs(row_count=48, feature_count=64, class_count=class_count, dtype=dtype)
    actual = compute_loss_and_gradients(backend_config.compute_loss, tensors, reduction=reduction)
    assert actual.loss.dtype == torch.float32
    assert [gradient.dtype for gradient in actual.gradients] == [dtype, dtype, dtype]
    eager = compute_loss_and_gradients(compute_eager_loss, tensors, reduction=reduction)
    assert_no_worse_than_eager(
        actual,
        eager,
        compute_float64_reference(tensors, reduction=reduction),
        always_allowed_error=torch.finfo(dtype).eps / 2,
    )


@pytest.mark.parametrize("shape", [(20000, 100, 10), (64, 256, 20000), (1500, 300, 700)], ids=str)
def test_float32_error_is_no_worse_than_eager(shape):
    tensors = make_inputs(*shape)
    actual = compute_loss_and_gradients(ts.linear_cross_entropy, tensors)
    eager = compute_loss_and_gradients(compute_eager_loss, tensors)
    assert_no_worse_than_eager(actual, eager, compute_float64_reference(tensors), always_allowed_error=4 * 2**-23)


@pytest.mark.parametrize("has_native_bfloat16", [False, True], ids=["no_native_bfloat16", "native_bfloat16"])
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_bfloat16_error_is_no_worse_than_eager_for_any_chunk_size(monkeypatch, backend, has_native_bfloat16):
    monkeypatch.setattr(sizing, "has_native_bfloat16", lambda: has_native_bfloat16)
    monkeypatch.setattr(matmul, "CPU_CAST_BLOCK_ELEMENTS", 1)  # casts W and dW in the smallest possible blocks
    tensors = make_inputs(row_count=512, feature_count=32, class_count=600, dtype=torch.bfloat16)
    tensors.target[::7] = -100
    expected = compute_float64_reference(tensors)
    eager = compute_loss_and_gradients(compute_eager_loss, tensors)
    for chunk_size in 512, 128, 2:
        actual = compute_loss_and_gradients(ts.linear_cross_entropy, tensors, backend=backend, chunk_size=chunk_size)
        assert_no_worse_than_eager(actual, eager, expected, always_allowed_error=2**-8)


@select_variants("deferred")
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("has_bias", [False, True], ids=["no_bias", "bias"])
def test_autocast_error_is_no_worse_than_eager(backend_config, x_dtype, has_bias):
    x, weight, labels, bias = make_inputs(row_count=32, feature_count=64, class_count=30)
    tensors = LossArguments(x.detach().to(x_dtype).requires_grad_(), weight, labels)
    gradient_dtypes = [x_dtype, torch.float32]
    if has_bias:
        tensors = tensors._replace(bias=bias)
        gradient_dtypes.append(torch.float32)
    actual = compute_loss_and_gradients(
        torch.autocast(backend_config.device, torch.bfloat16)(backend_config.compute_loss), tensors
    )
    assert actual.loss.dtype == torch.float32
    assert [gradient.dtype for gradient in actual.gradients] == gradient_dtypes
    eager = compute_loss_and_gradients(torch.autocast("cpu", torch.bfloat16)(compute_eager_loss), tensors)
    assert_no_worse_than_eager(actual, eager, compute_float64_reference(tensors), always_allowed_error=2**-8)


@functools.cache
def make_tiny_gradient_case(row_count):
    """Return the tensors, the loss scale and the reference result. The reference is slow, so the case is cached."""
    torch.manual_seed(0)
    x, weight, labels, _ = make_inputs(row_count, feature_count=16, class_count=32000, dtype=torch.float16)
    tensors = LossArguments(x, (weight.detach() * 0.01).requires_grad_(), labels)
    loss_scale = torch.tensor(65536.0 * row_count / 2048)
    return tensors, loss_scale, compute_float64_reference(tensors, loss_scale)


@select_variants("deferred", "small_chunks")
def test_float16_gradients_do_not_underflow_before_loss_scaling(backend_config):
    row_count = 6 if backend_config.is_interpreted else 256 if backend_config.device == "cpu" else 2048
    tensors, loss_scale, expected = make_tiny_gradient_case(row_count)
    chunk_size = None if backend_config.chunk_size is None else max(backend_config.chunk_size, row_count // 4)
    actual = compute_loss_and_gradients(backend_config.compute_loss, tensors, loss_scale, chunk_size=chunk_size)
    assert_errors_below(actual, expected, max_error=2**-10)

    # The rows of dW for classes that no label refers to are the smallest, so they would underflow first.
    _, actual_dw = actual.gradients
    _, expected_dw = expected.gradients
    is_class_without_label = tensors.target.bincount(minlength=len(tensors.weight)) == 0
    assert_errors_below([actual_dw[is_class_without_label]], [expected_dw[is_class_without_label]], max_error=2**-10)


@select_variants("deferred", "small_chunks")
def test_gradients_unscaled_by_grad_scaler_are_accurate(backend_config):
    tensors = make_inputs()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer = torch.optim.SGD([tensors.weight, tensors.bias], lr=0.1)
    with torch.autocast(backend_config.device, torch.float16):
        loss = backend_config.compute_loss(**tensors._asdict())
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    _, dw, db = compute_float64_reference(tensors).gradients
    assert_errors_below([tensors.weight.grad, tensors.bias.grad], [dw, db], max_error=2**-9)


@select_variants("long_rows")
@pytest.mark.parametrize("softcap", [1e-2, 1e4])
def test_loss_with_extreme_softcap_is_accurate(backend_config, softcap):
    tensors = make_inputs()
    actual = compute_loss_and_gradients(backend_config.compute_loss, tensors, softcap=softcap)
    expected = compute_float64_reference(tensors, softcap=softcap)
    assert_errors_below([actual.loss], [expected.loss], max_error=1e-6)


@select_variants("deferred", "long_rows")
def test_large_logits_do_not_overflow(backend_config):
    tensors = make_inputs()
    tensors.x.data *= 1e4
    assert_errors_below(
        compute_loss_and_gradients(backend_config.compute_loss, tensors),
        compute_float64_reference(tensors),
        max_error=1e-6,
    )


# `GpuSingleChunk` rounds Wx to 16 bits before adding the bias, for any class count.
@select_configs(lambda config: config.schedule_name != "gpu_single_chunk")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_loss_with_few_classes_is_accurate_when_bias_cancels_a_large_matmul_result(backend_config, dtype):
    x, weight, target, _ = make_inputs(row_count=24, feature_count=32, class_count=3, dtype=dtype)
    with torch.no_grad():
        x[:, 0] = 8
        weight[:, 0] = 8
    tensors = LossArguments(x, weight, target, bias=torch.full((3,), -64, dtype=dtype))
    actual = compute_loss_and_gradients(backend_config.compute_loss, tensors, reduction="none")
    assert_errors_below([actual.loss], [compute_float64_reference(tensors, reduction="none").loss], max_error=1e-4)
