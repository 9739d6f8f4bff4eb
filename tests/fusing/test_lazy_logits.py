"""Operations on lazy logits give the same outputs and gradients as on the logits of the unfused model.

The supported losses and top-k operations do not materialise the logits. Other operations materialise them and warn,
and a few that cannot be supported raise an error. In each test case, `z` is the logits of `model`.
"""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import assert_close
from reference.buffers import LogitsRecorder
from small_net import (
    MASKED_Y,
    PER_CLASS_VALUES,
    SOFT_TARGETS,
    B,
    K,
    T,
    X,
    Y,
    assert_same_results,
    compute_flat_loss,
    compute_outputs_and_gradients,
    make_model_pair,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_softmax.ops import topk
from torch_softmax.runtime import memory

pytestmark = pytest.mark.filterwarnings("error:.*(builds its logits|is not fused)")


def scale_in_place(z, model):
    z /= 0.7
    z.mul_(2)
    return compute_flat_loss(z)


FUSED_LOSSES = {
    "mean reduction": lambda z, model: compute_flat_loss(z),
    "CrossEntropyLoss with weight and smoothing": lambda z, model: nn.CrossEntropyLoss(
        PER_CLASS_VALUES, label_smoothing=0.1
    )(z.view(-1, K), MASKED_Y.view(-1)),
    "sum reduction with ignore_index": lambda z, model: compute_flat_loss(
        z, Y, reduction="sum", ignore_index=int(Y[0, 0])
    ),
    "soft targets": lambda z, model: compute_flat_loss(z, SOFT_TARGETS),
    "transposed": lambda z, model: F.cross_entropy(z.transpose(1, 2), MASKED_Y, reduction="none"),
    "permuted with soft targets": lambda z, model: F.cross_entropy(z.permute(1, 2, 0), SOFT_TARGETS.permute(1, 2, 0)),
    "mT, then shifted": lambda z, model: F.cross_entropy(z.mT[:, :, :-1].contiguous(), MASKED_Y[:, 1:]),
    "shifted": lambda z, model: compute_flat_loss(z[..., :-1, :].contiguous(), MASKED_Y[:, 1:]),
    "last token": lambda z, model: F.cross_entropy(z[:, -1], Y[:, -1]),
    "tokens selected by a list": lambda z, model: compute_flat_loss(z[:, [-1], :], Y[:, [-1]]),
    "one row": lambda z, model: F.cross_entropy(z[0, 1], Y[0, 1]),
    "rows selected by a mask": lambda z, model: F.cross_entropy(z[MASKED_Y != -100], Y[MASKED_Y != -100]),
    "slice of the classes": lambda z, model: compute_flat_loss(z[..., :30], Y % 30),
    "squeezed": lambda z, model: F.cross_entropy(z[None].flatten(1, 2).squeeze(0).unsqueeze(-1), Y.view(-1, 1)),
    "view with sizes read from the logits": lambda z, model: F.cross_entropy(
        z.view(len(z) * z.size(1), z.shape[-1]).clone(), Y.flatten()
    ),
    "scaled": lambda z, model: compute_flat_loss(3 * z / 2),
    "scaled in place": scale_in_place,
    "soft-capped": lambda z, model: compute_flat_loss(torch.tanh(z / 0.4) * 0.4 / 0.5),
    "trainable scale": lambda z, model: compute_flat_loss(z * model.scale.exp()) + compute_flat_loss(z / model.scale),
    "added bias": lambda z, model: (
        compute_flat_loss(z * 2 + model.extra_bias) + compute_flat_loss(PER_CLASS_VALUES[None] + z)
    ),
    "sum of two head calls": lambda z, model: compute_flat_loss(z + 0.5 * model(X.flip(0))),
    "nll_loss": lambda z, model: F.nll_loss(F.log_softmax(z, dim=-1).view(-1, K), MASKED_Y.view(-1), PER_CLASS_VALUES),
    "NLLLoss module": lambda z, model: nn.NLLLoss(reduction="none")(nn.LogSoftmax(1)(z.mT), MASKED_Y),
    "cross_entropy of log_softmax": lambda z, model: compute_flat_loss(z.log_softmax(2)),
    "gather": lambda z, model: torch.gather(torch.log_softmax(z / 0.8, -1), dim=2, index=Y[..., None]),
    "indexed by rows and labels": lambda z, model: z[0].log_softmax(1)[torch.arange(T), Y[0]],
    "detached": lambda z, model: compute_flat_loss(z.detach()),
}
TOPK_CALLS = {
    "argmax": lambda z, model: z.argmax(-1),
    "argmax of transposed logits": lambda z, model: torch.argmax(z.mT, dim=1, keepdim=True),
    "max": lambda z, model: (z * 2).tanh().max(2),
    "max of the data attribute": lambda z, model: torch.max(z.data.cpu()[0], 1),
    "topk": lambda z, model: z.topk(5, -1, True, True),  # noqa: FBT003
    "topk of log_softmax": lambda z, model: z.log_softmax(-1).mT.topk(k=K, dim=1),
}


class MultiplyGradientByTwo(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.clone()

    @staticmethod
    def backward(ctx, grad_output):
        return 2 * grad_output


class SumOfSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z.square().sum()

    @staticmethod
    def backward(ctx, grad_output):
        return 2 * ctx.saved_tensors[0] * grad_output


def modify_after_view_and_multiply(z, model):
    view, scaled = z.view(-1, K), z * 2
    z[..., 0] = -5
    return compute_flat_loss(view[None]), compute_flat_loss(scaled)


def scale_in_place_after_view(z, model):
    view = z.view(1, -1, K)
    z /= 2
    return compute_flat_loss(view)


def read_in_inference_mode_before_loss(z, model):
    with torch.inference_mode():
        z.softmax(-1).sum()
    return compute_flat_loss(z)


def compute_retained_gradient(z, model):
    z.retain_grad()
    compute_flat_loss(z).backward(retain_graph=True)
    return z.grad


def compute_loss_with_hook(z, model):
    z.register_hook(lambda gradient: gradient * 3)
    return compute_flat_loss(z)


def modify_bias_after_add(z, model):
    bias = PER_CLASS_VALUES.clone()
    z = z + bias
    bias.zero_()
    return z.exp()


def read_between_checkpoint_and_backward(z, model):
    loss = checkpoint(compute_flat_loss, z, use_reentrant=False)
    return loss, z.detach().softmax(1)


def modify_slice_bound_after_slicing(z, model):
    bound = torch.tensor(2)
    z = z[:, :bound]
    bound += 1
    return z.exp()


# Maps each test id to a function of the logits and a substring of the warning that it must cause.
MATERIALIZING_CALLS = {
    "checkpoint input": (
        lambda z, model: checkpoint(lambda z: z.log_softmax(2).exp(), z / 2, use_reentrant=False),
        "passed into an activation checkpoint",
    ),
    "checkpoint input read before backward": (
        read_between_checkpoint_and_backward,
        "passed into an activation checkpoint",
    ),
    "reentrant checkpoint input": (
        lambda z, model: checkpoint(compute_flat_loss, z, use_reentrant=True),
        "sets their `requires_grad` property",
    ),
    "slice with a tensor bound": (modify_slice_bound_after_slicing, "`__getitem__`"),
    "softmax after a fused loss": (
        lambda z, model: (compute_flat_loss(z), z.softmax(2)),
        "fuses its loss, but builds its logits as usual: the code applies `softmax`",
    ),
    "softmax without a loss": (
        lambda z, model: z.softmax(-1),
        "is not fused, and builds its logits as usual: the code applies `softmax`",
    ),
    "sum after a fused loss": (lambda z, model: compute_flat_loss(z) + z.sum(), "`sum`"),
    "view that merges the class dimension": (lambda z, model: z.view(B, -1), "`view`"),
    "integer class index": (lambda z, model: z[..., 3], "`__getitem__`"),
    "negative factor": (lambda z, model: compute_flat_loss(z * -1), "`mul`"),
    "per-row addend": (lambda z, model: compute_flat_loss(z + X[..., :1]), "`add`"),
    "log_softmax over the batch": (lambda z, model: z.log_softmax(0), "`log_softmax`"),
    "nll_loss without log_softmax": (lambda z, model: F.nll_loss(z[0], Y[0]), "`nll_loss`"),
    "cross_entropy over the sequence": (
        lambda z, model: F.cross_entropy(z, torch.zeros(B, K, dtype=torch.long)),
        "`cross_entropy`",
    ),
    "gather over the sequence": (lambda z, model: z.gather(1, Y[..., None] % T), "`gather`"),
    "max over all elements": (lambda z, model: z.max(), "`max`"),
    "argmax over the batch": (lambda z, model: z.argmax(0), "`argmax`"),
    "topk with largest=False": (lambda z, model: z.topk(2, largest=False), "`topk`"),
    "cat": (lambda z, model: torch.cat([z, z], 2), "`cat`"),
    "conversion to NumPy": (lambda z, model: torch.from_numpy(np.asarray(z.detach())), "`__array__`"),
    "tolist": (lambda z, model: torch.tensor(z.tolist()), "`tolist`"),
    "deepcopy": (lambda z, model: copy.deepcopy(z.detach()), "`__deepcopy__`"),
    "pickle": (lambda z, model: pickle.loads(pickle.dumps(z.detach())), "`__reduce_ex__`"),
    "item assignment": (modify_after_view_and_multiply, "`__setitem__`"),
    "in-place division with a live view": (scale_in_place_after_view, "`div_`"),
    "softmax in inference mode": (read_in_inference_mode_before_loss, "`softmax`"),
    "retain_grad": (compute_retained_gradient, "`retain_grad`"),
    "register_hook": (compute_loss_with_hook, "`register_hook`"),
    "exp after the added bias is modified": (modify_bias_after_add, "`exp`"),
    "loss after a custom autograd function": (
        lambda z, model: compute_flat_loss(MultiplyGradientByTwo.apply(z)),
        "pass through a custom autograd function",
    ),
    "square inside a custom autograd function": (
        lambda z, model: SumOfSquares.apply(z * model.scale + model.extra_bias) + compute_flat_loss(z),
        "`square`",
    ),
    "custom autograd function after a deferred in-place mask": (
        lambda z, model: SumOfSquares.apply(z.sub_(model.extra_bias).scatter_(2, Y[..., None], 3.0)),
        "`square`",
    ),
    "Tensor constructor": (lambda z, model: torch.Tensor(z.detach().float()) + 0, "`alias`"),
}


@pytest.mark.parametrize("logits_function", FUSED_LOSSES.values(), ids=FUSED_LOSSES)
def test_loss_matches_original_without_materializing(logits_function):
    original, model = make_model_pair()
    with LogitsRecorder(K) as recorder:  # records the shape of any logits that are materialised
        actual = compute_outputs_and_gradients(model, logits_function)
    assert recorder.shapes == []
    with LogitsRecorder(K) as recorder:
        expected = compute_outputs_and_gradients(original, logits_function)
    assert recorder.shapes != []
    assert_same_results(actual, expected)


@pytest.mark.parametrize("logits_function", TOPK_CALLS.values(), ids=TOPK_CALLS)
@pytest.mark.parametrize("uses_small_blocks", [False, True])
def test_top_classes_match_original(logits_function, uses_small_blocks, monkeypatch):
    original, model = make_model_pair()
    if uses_small_blocks:
        monkeypatch.setattr(memory, "CPU_BLOCK_BYTES", 320)
        monkeypatch.setattr(topk, "MAX_BLOCK_ROWS", 4)
    with LogitsRecorder(K) as recorder:
        actual = compute_outputs_and_gradients(model, logits_function)
    assert recorder.shapes == []
    assert_same_results(actual, compute_outputs_and_gradients(original, logits_function))


@pytest.mark.parametrize("logits_function, expected_text", MATERIALIZING_CALLS.values(), ids=MATERIALIZING_CALLS)
def test_unsupported_operation_materializes_and_warns_once(logits_function, expected_text):
    original, model = make_model_pair()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compute_outputs_and_gradients(model, logits_function)
        actual = compute_outputs_and_gradients(model, logits_function)
    assert_same_results(actual, compute_outputs_and_gradients(original, logits_function))
    (message,) = [str(warning.message) for warning in caught if "builds its logits" in str(warning.message)]
    assert expected_text in message


def test_requesting_grad_logits_after_fused_loss_raises():
    _, model = make_model_pair()
    z = model(X)
    with pytest.raises(RuntimeError, match="retain_grad"):
        torch.autograd.grad(compute_flat_loss(z), z, allow_unused=True)
    z = model(X)
    with pytest.raises(RuntimeError, match="retain_grad"):
        torch.autograd.grad(z.max(2).values.sum(), z, allow_unused=True)
    z = model(X)
    with pytest.raises(RuntimeError, match="retain_grad"):
        compute_flat_loss(z).backward(inputs=[z])


@pytest.mark.parametrize("register_hook", [nn.Module.register_backward_hook, nn.Module.register_full_backward_hook])
def test_backward_hook_on_head_receives_grad_logits(register_hook):
    def collect_grad_logits(model):
        gradients = []
        register_hook(model.head, lambda module, grad_inputs, grad_outputs: gradients.extend(grad_outputs))
        compute_flat_loss(model(X)).backward()
        return gradients

    original, model = make_model_pair()
    with pytest.warns(UserWarning, match="backward hooks"):
        assert_same_results(collect_grad_logits(model), collect_grad_logits(original))


@pytest.mark.usefixtures("allow_materialized_logits")
def test_custom_autograd_function_raises_on_logits_modified_in_place():
    _, model = make_model_pair()
    z = model(X)
    z.abs_()
    with pytest.raises(RuntimeError, match="clone"):
        SumOfSquares.apply(z).backward()


def test_second_derivatives_match_original():
    def compute_gradient_penalty(z, model):
        (gradient,) = torch.autograd.grad(compute_flat_loss(z), model.body.weight, create_graph=True)
        return gradient.square().sum()

    original, model = make_model_pair()
    assert_same_results(
        compute_outputs_and_gradients(model, compute_gradient_penalty),
        compute_outputs_and_gradients(original, compute_gradient_penalty),
    )


def test_invalid_label_raises_index_error():
    _, model = make_model_pair()
    with pytest.raises(IndexError, match="0..36"):
        compute_flat_loss(model(X), Y + K)
    with pytest.raises(IndexError, match="-100"):
        model(X).log_softmax(2).gather(2, MASKED_Y[..., None])


@pytest.mark.parametrize("is_loss_under_autocast", [False, True])
def test_dtype_follows_autocast_state_of_head_call(is_loss_under_autocast):
    def run_step(model):
        with torch.autocast("cpu", torch.bfloat16):
            z = model(X.float())
        with torch.autocast("cpu", torch.bfloat16, enabled=is_loss_under_autocast):
            loss = compute_flat_loss(z)
        loss.backward()
        return z.dtype, loss.dtype, [loss.float(), model.head.weight.grad, model.body.weight.grad]

    original, model = (net.float() for net in make_model_pair())
    *actual_dtypes, actual = run_step(model)
    *expected_dtypes, expected = run_step(original)
    assert actual_dtypes == expected_dtypes
    assert_close(actual, expected, 2**-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("divisor", [1, 2])
def test_float32_bias_is_not_rounded_under_autocast(dtype, divisor):
    bias = PER_CLASS_VALUES.float() - 100
    bias[0] = torch.finfo(torch.float32).min
    target = F.one_hot(Y.clamp(min=1), K).float()

    def compute_losses(model):
        with torch.autocast("cpu", dtype):
            z = model(X.float()) / divisor + bias
            return [compute_flat_loss(z, target, reduction="none"), z.max(2).values + 100]

    original, model = (net.float() for net in make_model_pair())
    assert_close(compute_losses(model), compute_losses(original), 2**-7)


def test_warning_is_attributed_to_the_calling_file():
    _, model = make_model_pair()
    with pytest.warns(UserWarning, match="`softmax`") as caught:
        F.softmax(model(X), dim=2).sum()
    assert caught[0].filename == __file__
