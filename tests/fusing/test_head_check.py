"""`fuse` warns once, naming the layer, if the output of the layer that it chose reaches no softmax loss."""

import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_softmax as ts
from torch_softmax.fusing import deferral

ITEM_COUNT = 50
HISTORY = torch.randint(ITEM_COUNT, (6, 4), generator=torch.Generator().manual_seed(0))
TARGET = HISTORY[:, 0]


@pytest.fixture(params=[0, 32], ids=["lazy output", "ordinary output"], autouse=True)
def set_small_head_limits(request, monkeypatch):
    """Run each test twice: as a deep model, whose head is fused, and as a shallow one, whose small head is not."""
    monkeypatch.setattr(deferral, "SHALLOW_MODEL_MAX_MODULES", request.param)
    monkeypatch.setattr(deferral, "SMALL_HEAD_MAX_LOGITS", 2**17)  # the default, which conftest.py overrides


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEM_COUNT, 8)
        self.dense = nn.Linear(8, 8)

    def forward(self, history):
        return self.dense(self.items(history).mean(1)) @ self.items.weight.T


class UserEncoder(Recommender):
    def forward(self, history):
        return self.dense(self.items(history).mean(1))


class TransformerRecommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEM_COUNT, 8)
        self.encoder = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))

    def forward(self, history):
        return self.encoder(self.items(history))[:, -1] @ self.items.weight.T


class EncoderWithUnusedPooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEM_COUNT, 8)
        self.pooler = nn.Linear(8, 8)

    def forward(self, history):
        hidden = self.items(history)
        return {"embedding": hidden.mean(1), "pooled": self.pooler(hidden[:, 0])}


def compute_plain_loss(model):
    return F.cross_entropy(model(HISTORY), TARGET)


def compute_loss_with_embedding_weight(model):
    return F.cross_entropy(model(HISTORY) @ model.items.weight.T, TARGET)


def compute_contrastive_loss(model):
    embeddings = model(HISTORY)["embedding"]
    return F.cross_entropy(embeddings @ embeddings.T, torch.arange(6))


def collect_warnings(model, compute_loss):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            compute_loss(model).backward()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("is_training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(
    "model_class, compute_loss, head, head_name",
    [
        (Recommender, compute_plain_loss, "dense", "dense"),
        (UserEncoder, compute_loss_with_embedding_weight, None, "dense"),
        (UserEncoder, lambda model: model(HISTORY).square().mean(), None, "dense"),
        (TransformerRecommender, compute_plain_loss, "encoder.0.linear2", "encoder.0.linear2"),
        (EncoderWithUnusedPooler, compute_contrastive_loss, None, "pooler"),
    ],
    ids=["tied embedding", "matmul outside the model", "regression", "transformer layer", "unused pooler"],
)
def test_wrong_head_causes_one_warning_with_layer_name_and_advice(
    model_class, compute_loss, head, head_name, is_training
):
    model = ts.fuse(model_class(), head).train(is_training)
    (message,) = collect_warnings(model, compute_loss)
    assert f"with the head {head_name!r}" in message
    assert "head=NAME" in message
    assert "lazy_linear" in message


def create_classifier():
    return ts.fuse(nn.Sequential(nn.Embedding(ITEM_COUNT, 8), nn.Flatten(), nn.Linear(32, ITEM_COUNT)))


@pytest.mark.parametrize(
    "compute_loss",
    [
        compute_plain_loss,
        lambda model: F.nll_loss((model(HISTORY) / 2).tanh().log_softmax(1), TARGET),
        lambda model: checkpoint(compute_plain_loss, model, use_reentrant=False),
        lambda model: (model(HISTORY), compute_plain_loss(model))[1],
    ],
    ids=["cross_entropy", "soft-capped nll_loss", "checkpointed", "after a call without backward"],
)
def test_correct_head_does_not_warn(compute_loss):
    assert collect_warnings(create_classifier(), compute_loss) == []


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda logits: ts.cross_entropy(logits, TARGET),
        lambda logits: (logits.logsumexp(1) - logits[:, 0]).sum(),
        lambda logits: logits.exp().sum(1).log().sum(),
    ],
    ids=["custom function", "logsumexp", "exp"],
)
def test_other_softmax_losses_pass_the_check(compute_loss):
    messages = collect_warnings(create_classifier(), lambda model: compute_loss(model(HISTORY)))
    assert not any("no softmax loss" in message for message in messages)


def test_gradient_penalty_before_loss_does_not_warn():
    def compute_loss(model):
        hidden = model[:2](HISTORY)
        torch.autograd.grad(model[2](hidden).max(1).values.sum(), hidden, create_graph=True)
        return compute_plain_loss(model)

    assert collect_warnings(create_classifier(), compute_loss) == []


def test_explicitly_chosen_heads_that_are_trained_alternately_do_not_warn():
    model = nn.ModuleDict({"trunk": nn.Linear(4, 8), "a": nn.Linear(8, ITEM_COUNT), "b": nn.Linear(8, ITEM_COUNT)})
    ts.fuse(ts.fuse(model, "a"), "b")
    trained_head_names = iter("aba")

    def compute_loss(model):
        hidden = model.trunk(HISTORY.float())
        return F.cross_entropy({name: model[name](hidden) for name in "ab"}[next(trained_head_names)], TARGET)

    assert collect_warnings(model, compute_loss) == []


def test_head_check_does_not_keep_the_autograd_graph_alive():
    model = create_classifier()
    gc.disable()
    try:
        hidden = model[:2](HISTORY) * 2
        hidden.grad_fn.metadata["marker"] = marker = torch.zeros(1)
        model[2](hidden)
        reference = weakref.ref(marker)
        del hidden, marker
        assert reference() is None
    finally:
        gc.enable()
