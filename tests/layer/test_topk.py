"""`linear_topk` and `SoftmaxLinear.topk`, with the Numba kernel and with torch operators."""

import math
import random

import numpy as np
import pytest
import torch
from random_inputs import make_random_leaf, sample_size
from reference import TOLERANCES, assert_close, compute_logits, losses, make_inputs
from reference.features import make_class_lists
from reference.schedules import parametrize_devices
from torch.fx.experimental.proxy_tensor import make_fx

import torch_softmax as ts


def compute_topk(logits, k, **options):
    """Return `topk` of a head whose forward hook replaces its output with `logits`."""
    head = ts.SoftmaxLinear(1, logits.shape[1], **options)
    head.register_forward_hook(lambda *_: logits)
    return head.topk(torch.ones(len(logits), 1), k)


def assert_topk_matches_sort(result, logits, k):
    probabilities, class_indices = result
    expected_indices = logits.sort(dim=1, descending=True, stable=True).indices[:, :k]
    assert torch.equal(class_indices, expected_indices)
    assert_close(probabilities, logits.double().softmax(1).gather(1, expected_indices).to(probabilities.dtype))


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("k", [1, 4, 15])
@pytest.mark.parametrize("shape", [(20,), (0, 20), (3, 7, 20)], ids=str)
def test_topk_accepts_any_batch_shape(backend, k, shape):
    head = ts.SoftmaxLinear(20, 15, chunk_size=4, logit_scale=-2, backend=backend)
    x = torch.randn(shape)
    assert_close(head.topk(x, k), head.predict_proba(x).topk(k))


def test_k_above_class_count_raises():
    with pytest.raises(ValueError, match="k must be between 1 and the 2 classes"):
        ts.SoftmaxLinear(3, 2).topk(torch.ones(3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("class_count, k", [(1, 1), (31, 31), (32, 32), (33, 17), (64, 1), (100, 33), (2500, 9)])
def test_topk_of_ordered_and_shuffled_logits_matches_sort(dtype, class_count, k):
    ascending = torch.arange(class_count, dtype=dtype) / 100
    shuffled = [ascending[torch.randperm(class_count)] for _ in range(30)]
    logits = torch.stack([ascending, -ascending, ascending - 1000, *shuffled])
    assert_topk_matches_sort(compute_topk(logits, k), logits, k)


@pytest.mark.parametrize("k", [1, 5, 32])
def test_ties_prefer_lower_class_index(k):
    logits = torch.randint(4, (20, 300)).float()
    assert_topk_matches_sort(compute_topk(logits, k), logits, k)


def test_underflowed_probabilities_are_ordered_by_logit():
    logits = torch.full((1, 100), -math.inf)
    logits[0, [70, 40, 99]] = torch.tensor([0.0, -500.0, -900.0])
    probabilities, class_indices = compute_topk(logits, 5)
    assert probabilities.tolist() == [[1, 0, 0, 0, 0]]
    assert class_indices.tolist() == [[70, 40, 99, 0, 1]]


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("column", [0, 40, 99])
def test_nonfinite_logit_affects_only_its_row(value, column):
    logits = torch.randn(3, 100)
    logits[1, column] = value
    probabilities, class_indices = compute_topk(logits, 4)
    assert probabilities[1].isnan().all()
    assert class_indices[1, 0] == column
    assert_topk_matches_sort((probabilities[::2], class_indices[::2]), logits[::2], 4)


@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.bfloat16, lambda z: z.T.contiguous().T, lambda z: (-z)._neg_view()],
    ids=["bfloat16", "transposed", "negative_view"],
)
def test_topk_matches_sort_when_the_kernel_cannot_read_the_logits_directly(convert):
    logits = convert(torch.stack([torch.randperm(50) for _ in range(6)]) / 8)
    assert_topk_matches_sort(compute_topk(logits, 3), logits, 3)


@pytest.mark.parametrize("backend, expected_kernels", [(None, ["TopkArgs"]), ("torch", [])], ids=["default", "torch"])
def test_topk_uses_module_backend(launched_kernels, backend, expected_kernels):
    """`launched_kernels` identifies each Numba kernel by the class name of its arguments."""
    compute_topk(torch.randn(4, 9), 2, backend=backend)
    assert launched_kernels == expected_kernels


def test_predict_command_launches_no_numba_kernel(run_cli, launched_kernels):
    x = torch.randn(60, 4).numpy()
    y = x.argmax(1)
    np.savez("rows.npz", x=x, y=y)
    ts.fit(x, y, C=1.0).save("model")
    launched_kernels.clear()
    exit_code, _, _ = run_cli("predict", "model", "rows.npz")
    assert exit_code == 0
    assert launched_kernels == []


@pytest.mark.parametrize(
    "transform",
    [
        lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
        lambda function: make_fx(function)(torch.zeros(6, 20)),
        torch.func.vmap,
    ],
    ids=["compiled", "traced", "vmap"],
)
def test_topk_under_transform_matches_eager(transform):
    head = ts.SoftmaxLinear(20, 15)
    x = torch.randn(6, 20)
    assert_close(transform(lambda x: head.topk(x))(x), head.topk(x))


def compute_masked_logits(x, weight, bias, exclude, **options):
    logits = compute_logits(x.double(), weight.double(), bias.double(), **options).detach()
    return logits.masked_fill(losses.make_exclusion_mask(exclude, len(weight)), -math.inf)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_random_linear_topk_calls_match_masked_logits(backend, dtype):
    rng = random.Random(f"{backend} {dtype}")
    for _ in range(25):
        row_count, class_count = sample_size(rng, 1, 100), sample_size(rng, 1, 3000)
        k = sample_size(rng, 1, min(class_count, 200))
        x, weight, _, bias = make_inputs(row_count, sample_size(rng, 1, 64), class_count, dtype)
        x, weight, bias = (make_random_leaf(rng, tensor) for tensor in (x, weight, bias))
        options = {"logit_scale": rng.choice([1.0, -0.7, torch.tensor(1.3)]), "softcap": rng.choice([None, 5.0])}
        exclude = make_class_lists(row_count, class_count, rng.randint(0, min(class_count // 2, 50)), padding=-1)
        chunk_size = rng.choice([None, 1, 7])
        probabilities, indices = ts.linear_topk(
            x, weight, k, bias, exclude=exclude, chunk_size=chunk_size, backend=backend, **options
        )
        expected = compute_masked_logits(x, weight, bias, exclude, **options).softmax(1)
        assert not probabilities.requires_grad
        assert (indices.sort(1).values.diff(dim=1) > 0).all()
        # Rounding may reorder classes whose probabilities are nearly equal.
        for expected_probabilities in expected.topk(k).values, expected.gather(1, indices):
            torch.testing.assert_close(probabilities.double(), expected_probabilities, rtol=TOLERANCES[dtype], atol=0)


@parametrize_devices
def test_excluded_classes_come_last_if_fewer_than_k_remain(device):
    weight, exclude = torch.tensor([[3.0], [1.0], [2.0], [1.0]], device=device), torch.tensor([[0, 2]], device=device)
    probabilities, indices = ts.linear_topk(weight[:1], weight, 3, exclude=exclude, chunk_size=1)
    assert probabilities.tolist() == [[0.5, 0.5, 0]]
    assert sorted(indices[0, :2].tolist()) == [1, 3]


def test_ties_across_blocks_of_classes_prefer_lower_class_index():
    x, weight = torch.randint(3, (40, 2)).float(), torch.randint(3, (500, 2)).float()
    assert_topk_matches_sort(ts.linear_topk(x, weight, 9, chunk_size=3), x @ weight.T, 9)


@pytest.mark.parametrize("has_hook", [False, True], ids=["plain", "hook"])
def test_module_topk_applies_exclude_to_any_batch_shape(has_hook):
    head = ts.SoftmaxLinear(20, 15, chunk_size=4)
    if has_hook:
        head.register_forward_hook(lambda _module, _args, logits: -logits)
    x, exclude = torch.randn(3, 7, 20), torch.randint(-1, 15, (3, 7, 5))
    logits = head(x).masked_fill(losses.make_exclusion_mask(exclude, 15), -math.inf)
    assert_close(head.topk(x, 4, exclude=exclude), logits.softmax(-1).topk(4))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_compiled_linear_topk_matches_eager(dynamic):
    torch.compiler.reset()
    function = torch.compile(ts.linear_topk, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for row_count in 6, 9:
        x, weight, _, bias = make_inputs(row_count)
        options = dict(exclude=torch.randint(-1, 15, (row_count, 4)), logit_scale=torch.tensor(2.0))
        assert_close(function(x, weight, 3, bias, **options), ts.linear_topk(x, weight, 3, bias, **options))


@pytest.mark.parametrize(
    "overrides, error, message",
    [
        ({"k": 0}, ValueError, "k must be between 1 and the 15 classes"),
        ({"k": 2.0}, TypeError, "k must be an integer"),
        ({"exclude": torch.full((8, 1), 15)}, IndexError, "exclude has class 15"),
        ({"exclude": torch.zeros(7, 1, dtype=torch.long)}, ValueError, r"exclude has shape \(7, 1\)"),
        ({"weight": None}, TypeError, "weight must be a tensor"),
        ({"weight": torch.ones(15, 20).double()}, TypeError, "weight is torch.float64"),
        ({"softcap": 0}, ValueError, "softcap"),
    ],
)
def test_invalid_argument_of_linear_topk_raises(overrides, error, message):
    x, weight, _, bias = make_inputs()
    with pytest.raises(error, match=message):
        ts.linear_topk(**dict(x=x, weight=weight, k=3, bias=bias) | overrides)
