"""When `ClassBlocks` splits the classes, and what it allocates. Tests with `backend_config` check its results."""

import functools
from typing import NamedTuple

import pytest
import torch
from operator_recorder import OperatorRecorder
from reference import (
    assert_close,
    compute_float64_reference,
    compute_logits,
    compute_loss_and_gradients,
    losses,
    make_inputs,
)
from reference.features import LOG_PROBS

import torch_softmax as ts
from torch_softmax.runtime import memory
from torch_softmax.schedules import class_blocks, sizing


class BlockShape(NamedTuple):
    row_count: int
    class_count: int


@pytest.fixture
def block_shapes(monkeypatch):
    """A list that receives the `BlockShape` of each forward or backward pass over class blocks."""
    shapes = []
    make_iterator = class_blocks.ClassBlockIterator

    def record_and_make_iterator(row_state, *shape):
        shapes.append(BlockShape(*shape))
        return make_iterator(row_state, *shape)

    monkeypatch.setattr(class_blocks, "ClassBlockIterator", record_and_make_iterator)
    return shapes


def compute_log_prob(*tensors, **options):
    return ts.linear_log_probs(*tensors, **options).log_prob


@pytest.mark.parametrize(
    "function, class_count, trainable_symbols, options, expected_pass_count",
    [
        (ts.linear_cross_entropy, 50000, "", {}, 1),
        (ts.linear_cross_entropy, 50000, "xW", {"reduction": "none"}, 2),
        (compute_log_prob, 50000, "x", {}, 2),
        (ts.linear_cross_entropy, 5000, "xW", {"chunk_size": 16}, 2),
        # The remaining calls avoid class blocks, because blocks would cost them an extra matmul.
        (ts.linear_cross_entropy, 50000, "xW", {}, 0),
        (ts.linear_cross_entropy, 50000, "x", {"reduction": "none"}, 0),
        (ts.linear_cross_entropy, 5000, "x", {"chunk_size": 16}, 0),
        (ts.linear_cross_entropy, 5000, "xW", {"chunk_size": 256}, 0),
        (compute_log_prob, 5000, "xW", {}, 0),
    ],
)
def test_call_makes_expected_number_of_passes_over_class_blocks(
    block_shapes, function, class_count, trainable_symbols, options, expected_pass_count
):
    x, weight, labels, _ = make_inputs(row_count=1200, feature_count=16, class_count=class_count)
    tensors = x.requires_grad_("x" in trainable_symbols), weight.requires_grad_("W" in trainable_symbols), labels
    compute_loss_and_gradients(function, tensors, **options)
    assert len(block_shapes) == expected_pass_count


@pytest.mark.parametrize("compile_backend", [None, "aot_eager"])
def test_many_blocks_and_chunks_with_ignored_rows_match_reference(block_shapes, compile_backend):
    tensors = make_inputs(row_count=300, feature_count=8, class_count=5001)
    tensors.target[::7] = -100
    options = dict(label_smoothing=0.1, class_weight=torch.rand(5001))
    function = functools.partial(ts.linear_cross_entropy, chunk_size=2, **options)
    function = function if compile_backend is None else torch.compile(function, fullgraph=True, backend=compile_backend)
    assert_close(compute_loss_and_gradients(function, tensors), compute_float64_reference(tensors, **options))
    _, backward_shape = block_shapes
    assert backward_shape.row_count < 250
    assert backward_shape.class_count < 5001 / 20


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tied_logits_are_ranked_by_class_index_across_blocks(block_shapes, backend, dtype):
    """The logits are small integers, so every class ties with hundreds of others."""
    x = torch.randint(-2, 3, (200, 8)).to(dtype)
    weight = torch.randint(-2, 3, (5000, 8)).to(dtype)
    labels = torch.randint(5000, (200,))
    _, stats = ts.linear_cross_entropy_with_stats(x, weight, labels, softcap=9.0, chunk_size=10, backend=backend)
    assert block_shapes
    order = compute_logits(x.double(), weight.double()).argsort(dim=1, descending=True, stable=True)
    assert torch.equal(stats.prediction, order[:, 0])
    assert torch.equal(stats.target_rank, (order == labels[:, None]).nonzero()[:, 1])


@pytest.mark.parametrize("has_native_bfloat16", [False, True], ids=["no_native_bfloat16", "native_bfloat16"])
@pytest.mark.parametrize("class_count", [5000, 15000])
def test_bfloat16_temporaries_do_not_grow_with_class_count(monkeypatch, has_native_bfloat16, class_count):
    monkeypatch.setattr(sizing, "has_native_bfloat16", lambda: has_native_bfloat16)
    monkeypatch.setattr(memory, "CPU_BLOCK_BYTES", 2**17)
    monkeypatch.setattr(class_blocks, "MAX_CPU_BLOCK_ROWS", 50)
    tensors = make_inputs(row_count=100, feature_count=32, class_count=class_count, dtype=torch.bfloat16)
    arguments = tensors._replace(bias=None)._asdict()
    with OperatorRecorder() as recorder:
        actual = losses.differentiate_call(functools.partial(LOG_PROBS.function, chunk_size=64), arguments)
    if class_count == 5000:  # the reference is slow, and more classes only add more of the same blocks
        losses.assert_within_rounding_error(actual, losses.compute_log_probs, arguments)
    dw_element_count, *temporary_element_counts = sorted(recorder.allocated_element_counts, reverse=True)
    assert dw_element_count == class_count * 32
    assert max(temporary_element_counts) <= 2**16
