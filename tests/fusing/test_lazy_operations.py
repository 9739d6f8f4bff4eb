"""Masks, reductions, splits and in-place changes of lazy logits match the unfused model's outputs and gradients.

In each test case, `z` is the logits of `model`.
"""

import math
import random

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
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy

from torch_softmax.fusing.operations import losses

pytestmark = pytest.mark.filterwarnings("error:.*(builds its logits|is not fused)")

SEEN = (Y[..., None] + torch.tensor([1, 5, 5, 20])) % K  # has duplicates, and never a row's label
ROW_MASK = torch.zeros(B, T, K, dtype=torch.bool).scatter(2, SEEN, value=True) & (SOFT_TARGETS > 0.02)
CLASS_MASK = torch.bincount(Y.flatten(), minlength=K) == 0
SEVERAL_LABELS = (Y[..., None] + torch.tensor([0, 2, 2])) % K
ROWS = torch.arange(T)


def assign(z, index, value=-math.inf):
    z[index] = value
    return z


def mask_each_row_in_a_loop(z, model):
    for row in range(T):
        z[0, row, SEEN[0, row].tolist()] = -math.inf
    return compute_flat_loss(z)


def correct_and_mask_in_place(z, model):
    scaled = z / 0.1  # `z` stays alive, and must not change
    scaled -= model.extra_bias
    scaled *= model.scale
    scaled.masked_fill_(ROW_MASK, -math.inf)
    return compute_flat_loss(scaled), compute_flat_loss(z)


def modify_arguments_after_masking(z, model):
    mask, seen = ROW_MASK.clone(), SEEN.clone()
    z = z.masked_fill(mask, -math.inf).scatter(2, seen, -math.inf)
    if type(z) is not torch.Tensor:  # for real logits, autograd raises an error
        mask.logical_not_()
        seen.zero_()
    return compute_flat_loss(z)


FUSED_CALLS = {
    "logQ correction": lambda z, model: compute_flat_loss(z - PER_CLASS_VALUES.log()),
    "logQ correction after a scale": lambda z, model: compute_flat_loss(z / 0.05 - model.extra_bias[None]),
    "float32 correction": lambda z, model: compute_flat_loss(torch.sub(z * 3, PER_CLASS_VALUES.float())),
    "logsumexp minus the label's logit": lambda z, model: z.logsumexp(-1) - z.gather(2, Y[..., None])[..., 0],
    "logsumexp of capped logits": lambda z, model: torch.logsumexp(3 * z.tanh().mT, dim=1, keepdim=True),
    "z-loss": lambda z, model: compute_flat_loss(z) + z.logsumexp(2).square().mean(),
    "gather of several logits": lambda z, model: (2 * z).tanh().mT.gather(1, SEVERAL_LABELS.mT),
    "gather of several log-probabilities": lambda z, model: (z / 2).log_softmax(2).gather(2, SEVERAL_LABELS),
    "logits indexed by rows and labels": lambda z, model: z[1][ROWS, -Y[1]],
    "class mask": lambda z, model: compute_flat_loss(z.masked_fill(CLASS_MASK, -math.inf) / 2),
    "finite class mask over labels": lambda z, model: compute_flat_loss(
        (z * 3).masked_fill(~CLASS_MASK, -2.0), label_smoothing=0.1
    ),
    "class mask after a soft cap": lambda z, model: compute_flat_loss(
        z.tanh().masked_fill(CLASS_MASK & (PER_CLASS_VALUES > 0.5), -math.inf)
    ),
    "class 0 assigned": lambda z, model: assign(z.clone(), (..., 0)).logsumexp(2),
    "classes assigned by a slice": lambda z, model: compute_flat_loss(assign(z, (..., slice(30, None)), -1e9), Y % 30),
    "classes assigned in dimension 1": lambda z, model: F.cross_entropy(
        assign(z.clone().mT, (slice(None), CLASS_MASK)), Y
    ),
    "row mask": lambda z, model: compute_flat_loss(z.masked_fill(ROW_MASK, -math.inf), weight=PER_CLASS_VALUES),
    "finite row mask, then a scale": lambda z, model: compute_flat_loss(z.masked_fill(ROW_MASK, value=-1e9) / 0.1),
    "row mask, then a bias": lambda z, model: compute_flat_loss(assign(z, ROW_MASK) - model.extra_bias),
    "broadcast row mask": lambda z, model: compute_flat_loss(
        z.masked_fill(ROW_MASK[:, :1], torch.tensor(-math.inf)), Y[:, :1].expand(B, T)
    ),
    "empty mask": lambda z, model: compute_flat_loss(z.masked_fill(ROW_MASK & False, -math.inf)),
    "seen items assigned": lambda z, model: F.cross_entropy(assign(z[0].clone(), (ROWS[:, None], SEEN[0] - K)), Y[0]),
    "seen items assigned in a loop": mask_each_row_in_a_loop,
    "seen items scattered": lambda z, model: F.cross_entropy(z.scatter_(2, SEEN, -math.inf).mT[..., 1:], Y[:, 1:]),
    "diagonal": lambda z, model: F.cross_entropy(z[0].clone().fill_diagonal_(-9e15), ROWS + 1),
    "masked logsumexp": lambda z, model: assign(z, (..., ROWS, ROWS)).logsumexp(2),
    "masked gather": lambda z, model: z.scatter(2, SEEN, -7.0).gather(2, (SEVERAL_LABELS + 1) % K),
    "masked log-probabilities": lambda z, model: z.scatter(2, SEEN, -1e4).log_softmax(2).gather(2, SEVERAL_LABELS),
    "in place": correct_and_mask_in_place,
    "arguments modified afterwards": modify_arguments_after_masking,
    "chunk": lambda z, model: [compute_flat_loss(*pair) for pair in zip(z.chunk(2), MASKED_Y.chunk(2))],
    "split": lambda z, model: [part.logsumexp(2) for part in torch.split(z, [1, 4], dim=1)],
    "split of the classes": lambda z, model: [part.logsumexp(2) for part in z.split(20, -1)],
    "stack of chunks": lambda z, model: torch.stack(z.chunk(T, 1)[::-1], dim=-1).logsumexp(-2),
    "stack of two calls": lambda z, model: torch.stack([z, model(X.flip(0))], 1).logsumexp(-1),
    "cat": lambda z, model: compute_flat_loss(torch.cat([z / 2, model(-X) / 2]), torch.cat([Y, MASKED_Y])),
    "timm label smoothing": lambda z, model: LabelSmoothingCrossEntropy(0.2)(z.view(-1, K) * 2, Y.view(-1)),
    "timm soft targets": lambda z, model: SoftTargetCrossEntropy()(z, SOFT_TARGETS),
    "sum of log-probabilities": lambda z, model: z.mT.log_softmax(1).sum(1, keepdim=True),
    "mean of a one-hot product": lambda z, model: (z.log_softmax(2) * F.one_hot(Y, K)).mean(),
}
TOPK_CALLS = {
    "softmax, then argmax": lambda z, model: z.softmax(-1).argmax(-1),
    "softmax, then max": lambda z, model: F.softmax(z.mT, dim=1).detach().max(1),
    "softmax, then topk": lambda z, model: z.softmax(2)[0].topk(3),
    "topk without seen items": lambda z, model: z.scatter(2, SEEN, -math.inf).topk(10),
    "masked softmax, then topk": lambda z, model: z.masked_fill(ROW_MASK, -1e9).softmax(2).topk(4),
}


def mask_with_a_live_view(z, model):
    view = z.view(1, -1, K)
    z.masked_fill_(ROW_MASK, -math.inf)
    return compute_flat_loss(view)


def mask_a_view(z, model):
    z[0].scatter_(1, SEEN[0], -math.inf)
    return compute_flat_loss(z)


def mask_after_scaling(z, model):
    scaled = z * 2
    z[..., 0] = 5.0
    return compute_flat_loss(scaled), compute_flat_loss(z)


def mask_without_gradients(z, model):
    with torch.no_grad():
        z[..., :3] = 1.0
    return compute_flat_loss(z)


def stack_calls_with_different_weights(z, model):
    model.head.weight.data = model.head.weight.data.flip(0)
    return torch.stack([z, model(X.detach()).detach()]).logsumexp(-1)


def stack_equal_weights_of_different_tensors(z, model):
    weight = model.head.weight
    model.head.weight = torch.nn.Parameter(weight.detach().clone())
    other = model(X)
    model.head.weight = weight
    return torch.stack([z, other]).logsumexp(-1)


MATERIALIZING_CALLS = {
    "masked label": lambda z, model: compute_flat_loss(z.scatter(2, Y[..., None], -1e4)),
    "smoothing over masked classes": lambda z, model: compute_flat_loss(z.scatter(2, SEEN, -1e4), label_smoothing=0.1),
    "soft targets over masked classes": lambda z, model: compute_flat_loss(z.scatter(2, SEEN, -1e4), SOFT_TARGETS),
    "mean over masked classes": lambda z, model: z.scatter(2, SEEN, -1e4).log_softmax(2).mean(2),
    "loss with a fill value of 0": lambda z, model: compute_flat_loss(z.masked_fill(ROW_MASK, 0)),
    "logsumexp with a fill value of 0": lambda z, model: z.masked_fill(ROW_MASK, 0).logsumexp(2),
    "argmax with a large fill value": lambda z, model: z.masked_fill(ROW_MASK, 9).argmax(2),
    "topk that reaches masked classes": lambda z, model: z.scatter(2, SEEN, -1e4).topk(K - 1).values,
    "fully masked rows": lambda z, model: z.scatter(2, torch.arange(K).expand(B, T, K), -1e4).logsumexp(2),
    "two fill values": lambda z, model: z.scatter(2, SEEN, -1e4).masked_fill(ROW_MASK, 1).logsumexp(2),
    "soft cap after a mask": lambda z, model: compute_flat_loss(z.masked_fill(ROW_MASK, -1e4).tanh()),
    "mask after log_softmax": lambda z, model: z.log_softmax(2).masked_fill(ROW_MASK, -1e4).gather(2, Y[..., None]),
    "dense mask": lambda z, model: compute_flat_loss(z.masked_fill(~ROW_MASK, -1e4)),
    "assigned tensor": lambda z, model: compute_flat_loss(assign(z, (..., 0), model.scale)),
    "loss of probabilities": lambda z, model: compute_flat_loss(z.softmax(2)),
    "indexed probabilities": lambda z, model: z[0].softmax(1)[ROWS, Y[0]],
    "mean of capped log-probabilities": lambda z, model: z.tanh().log_softmax(2).mean(2),
    "trainable soft targets": lambda z, model: (z.log_softmax(2) * (SOFT_TARGETS * model.scale)).sum(2),
    "product that is not summed": lambda z, model: (z.log_softmax(2) * SOFT_TARGETS).argmax(2),
    "chunk of log-probabilities by class": lambda z, model: z.log_softmax(2).chunk(2, 2)[0].logsumexp(2),
    "cat of the classes": lambda z, model: torch.cat([z, z], 2).logsumexp(2),
    "stack with different scales": lambda z, model: torch.stack([z, z * 2]).logsumexp(-1),
    "stack with different weights": stack_calls_with_different_weights,
    "stack with different parameters": stack_equal_weights_of_different_tensors,
    "mask with a live view": mask_with_a_live_view,
    "mask of a view": mask_a_view,
    "mask after scaling": mask_after_scaling,
    "mask without gradients": mask_without_gradients,
}


def assert_model_pair_matches(logits_function):
    """Compare a fused model with its original, and return the shapes of the logits that the fused model built."""
    original, model = make_model_pair()
    with LogitsRecorder(K) as recorder:
        actual = compute_outputs_and_gradients(model, logits_function)
    assert_same_results(actual, compute_outputs_and_gradients(original, logits_function))
    return recorder.shapes


@pytest.mark.parametrize(
    "logits_function", [*FUSED_CALLS.values(), *TOPK_CALLS.values()], ids=[*FUSED_CALLS, *TOPK_CALLS]
)
def test_operation_matches_original_without_materializing(logits_function):
    assert assert_model_pair_matches(logits_function) == []


@pytest.mark.usefixtures("allow_materialized_logits")
@pytest.mark.parametrize("logits_function", MATERIALIZING_CALLS.values(), ids=MATERIALIZING_CALLS)
def test_operation_that_would_differ_gets_real_logits(logits_function):
    assert assert_model_pair_matches(logits_function) != []


def test_timm_label_smoothing_makes_one_pass_over_the_classes(monkeypatch):
    monkeypatch.setattr(losses, "linear_log_probs", lambda *args, **kwargs: pytest.fail("a second pass"))
    assert assert_model_pair_matches(FUSED_CALLS["timm label smoothing"]) == []


@pytest.mark.parametrize(
    "name", ["timm label smoothing", "timm soft targets", "z-loss", "class mask", "empty mask", "diagonal"]
)
def test_operation_matches_original_under_autocast(name):
    def run_step(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = FUSED_CALLS[name](model(X.float()), model)
        loss.backward()
        return loss.dtype, [loss.float(), model.head.weight.grad, model.body.weight.grad]

    original, model = (net.float() for net in make_model_pair())
    (actual_dtype, actual), (expected_dtype, expected) = run_step(model), run_step(original)
    assert actual_dtype == expected_dtype
    assert_close(actual, expected, 2**-5)


@pytest.mark.usefixtures("allow_materialized_logits")
@pytest.mark.parametrize(
    "call",
    [
        lambda z: z.gather(2, MASKED_Y[..., None]),
        lambda z: z.scatter(2, SEEN - 1 - SEEN.min(), -math.inf),
        lambda z: assign(z, (0, 0, K)),
        lambda z: assign(z, (..., K)),
        lambda z: z.masked_fill(ROW_MASK[:2], 0),
        lambda z: z.split([1, 1]),
    ],
    ids=["gather", "scatter", "entry assignment", "class assignment", "mask shape", "split sizes"],
)
def test_invalid_index_raises(call):
    for model in make_model_pair():
        with pytest.raises((IndexError, RuntimeError, ValueError)):
            call(model(X))


def draw_mask(z, generator):
    shape = z.shape if torch.rand((), generator=generator) < 0.6 else z.shape[-1:]
    mask = torch.rand(shape, generator=generator) < 0.1
    mask[..., :2] = False  # the labels are 0 and 1
    return mask


def draw_classes(z, generator):
    return torch.randint(2, z.shape[-1], (*z.shape[:-1], 2), generator=generator)


def draw_bias(z, generator):
    return torch.rand(z.shape[-1], generator=generator, dtype=z.dtype)


# Each step takes logits with the classes last, a generator and a fill value.
RANDOM_STEPS = [
    lambda z, generator, fill: z / 0.7,
    lambda z, generator, fill: z.mul_(1.5),
    lambda z, generator, fill: z - draw_bias(z, generator),
    lambda z, generator, fill: z.sub_(draw_bias(z, generator)),
    lambda z, generator, fill: z.tanh().clone(),
    lambda z, generator, fill: z.clone(),
    lambda z, generator, fill: z.transpose(0, -2),
    lambda z, generator, fill: z.reshape(-1, z.shape[-1]),
    lambda z, generator, fill: z.contiguous(),
    lambda z, generator, fill: z[..., :-1],
    lambda z, generator, fill: z[-2:],
    lambda z, generator, fill: z.chunk(2)[0].clone(),
    lambda z, generator, fill: torch.stack([z, z]),
    lambda z, generator, fill: z.masked_fill(draw_mask(z, generator), fill),
    lambda z, generator, fill: z.masked_fill_(draw_mask(z, generator), fill),
    lambda z, generator, fill: z.scatter_(-1, draw_classes(z, generator), fill),
    lambda z, generator, fill: assign(z, (..., 3), fill),
    lambda z, generator, fill: assign(z, (0, ..., [2, -1]), fill),
]
RANDOM_OUTPUTS = [
    lambda z, labels: F.cross_entropy(z.movedim(-1, 1), labels),
    lambda z, labels: z.logsumexp(-1),
    lambda z, labels: z.gather(-1, labels[..., None]),
    lambda z, labels: z.log_softmax(-1).gather(-1, torch.stack([labels, 1 - labels], -1)),
    lambda z, labels: z.softmax(-1).max(-1).values,
    lambda z, labels: z.sigmoid(),
]


@pytest.mark.usefixtures("allow_materialized_logits")
@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_random_programs_match_original(first_seed):
    """Each program keeps some of its intermediate logits, which later in-place steps may or may not change."""
    fused_program_count = 0
    for seed in range(first_seed, first_seed + 100):

        def run_program(z, model, seed=seed):
            rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
            fill, kept_logits = rng.choice([-math.inf, -math.inf, -1e4, -3.0]), []
            for step in rng.choices(RANDOM_STEPS, k=rng.randint(1, 5)):
                kept_logits += [z] if rng.random() < 0.25 else []
                z = step(z, generator, fill)
            return [
                rng.choice(RANDOM_OUTPUTS)(logits, torch.randint(2, logits.shape[:-1], generator=generator))
                for logits in [z, *kept_logits]
            ]

        fused_program_count += assert_model_pair_matches(run_program) == []
    assert fused_program_count >= 40
