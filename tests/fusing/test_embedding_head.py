"""`ts.lazy_linear`, and `ts.fuse` on models that multiply by an embedding's weight, match the plain product."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from reference import FakeSummaryWriter
from reference.buffers import LogitsRecorder
from small_net import assert_same_results
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_softmax as ts
from torch_softmax.monitor import HeadMonitor

pytestmark = pytest.mark.filterwarnings("error:.*(builds its logits|is not fused)")

K, D = 41, 8
HISTORY = torch.randint(K - 1, (3, 5), generator=torch.Generator().manual_seed(0))
PRODUCTS = {
    "operator": lambda hidden, table: hidden @ table.T,
    "matmul": lambda hidden, table: torch.matmul(hidden, table.transpose(0, 1)),
    "mm": lambda hidden, table: hidden.flatten(0, 1).mm(table.t()).view(3, 5, -1),
    "weight on the left": lambda hidden, table: (table @ hidden.mT).mT,
    "F.linear": lambda hidden, table: F.linear(hidden, weight=table, bias=table[:, 0]),
    "einsum": lambda hidden, table: torch.einsum("btd,kd->btk", hidden, table),
    "einsum with an ellipsis": lambda hidden, table: torch.einsum("dk, ...d -> ...k", [table.T, hidden]),
    "einsum with inner features": lambda hidden, table: torch.einsum("bdt,kd->bkt", hidden.mT, table).mT,
    "slice": lambda hidden, table: hidden @ table[1:].T,
    "slice of the transpose": lambda hidden, table: hidden @ table.T[:, :-1],
}


class Recommender(nn.Module):
    def __init__(self, product_name="operator"):
        super().__init__()
        self.items = nn.Embedding(K, D, padding_idx=0)
        self.positions = nn.Embedding(5, D)
        self.dense = nn.Linear(D, D)
        self.product_name = product_name

    def encode(self, history):
        return self.dense(self.items(history) + self.positions.weight).tanh()

    def forward(self, history):
        return PRODUCTS[self.product_name](self.encode(history), self.items.weight)


class InlineRecommender(Recommender):
    def score(self, hidden):
        return hidden @ self.items.weight.T

    def forward(self, history):
        return self.score(self.encode(history))


def run_step(model, forward=None):
    model.zero_grad()
    loss = F.cross_entropy((forward or model)(HISTORY).mT, HISTORY.roll(1))
    loss.backward()
    return [loss, *(parameter.grad for parameter in model.parameters())]


def assert_fused_step_matches(original, model, forward=None):
    with LogitsRecorder(K) as full_recorder, LogitsRecorder(K - 1) as sliced_recorder:
        actual = run_step(model, forward)
    assert full_recorder.shapes == sliced_recorder.shapes == []
    assert_same_results(actual, run_step(original))


def make_model_pair(model_class=InlineRecommender, *args, head=None):
    original = model_class(*args).double()
    return original, ts.fuse(copy.deepcopy(original), head)


@pytest.mark.parametrize("product_name", PRODUCTS)
def test_product_with_table_is_fused_and_materializes_with_the_original_strides(product_name):
    original, model = make_model_pair(Recommender, product_name, head="items")
    assert_fused_step_matches(original, model)
    logits, expected = model(HISTORY), original(HISTORY)
    assert type(logits) is not torch.Tensor
    with pytest.warns(UserWarning, match="`stride`"):
        assert logits.stride() == expected.stride()
    assert_same_results([logits], [expected])


@pytest.mark.parametrize(
    "transform",
    [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), ts.fuse, nn.Module.eval],
    ids=["unchanged", "deepcopy", "pickled", "fused twice", "eval mode"],
)
def test_table_is_found_and_stays_fused(transform):
    original, model = make_model_pair()
    model = transform(model)
    assert_fused_step_matches(original, model)
    assert list(model.state_dict()) == list(original.state_dict())
    assert type(model.items.weight) is nn.Parameter
    with torch.no_grad():
        assert type(model(HISTORY)) is torch.Tensor


def test_submodule_that_contains_the_table_is_fused_when_called_directly():
    original = InlineRecommender().double()
    container = ts.fuse(nn.ModuleDict({"network": copy.deepcopy(original)}))
    assert_fused_step_matches(original, container.network)


def test_soft_lookup_returns_an_ordinary_tensor():
    class SoftLookupRecommender(Recommender):
        def forward(self, history):
            hidden = F.one_hot(history, K).double() @ self.items.weight
            assert type(hidden) is torch.Tensor
            return self.dense(hidden + self.positions.weight) @ self.items.weight.T

    original, model = make_model_pair(SoftLookupRecommender)
    assert_same_results(run_step(model), run_step(original))


def test_classifier_with_as_many_classes_as_embedding_features_keeps_its_linear_head():
    class Classifier(Recommender):
        def forward(self, history):
            return self.dense(self.items(history) + self.positions.weight)

    model = ts.fuse(Classifier())
    assert type(model) is Classifier
    assert type(model.dense(torch.ones(1, 1, D))) is not torch.Tensor


def test_embedding_subclass_that_calls_f_linear_is_fused_like_a_linear_layer():
    class ScoringEmbedding(nn.Embedding):
        def forward(self, hidden):
            return F.linear(hidden, self.weight * 2)

    assert type(ts.fuse(ScoringEmbedding(K, D))(torch.ones(1, 1, D))) is not torch.Tensor


def test_ambiguous_tables_are_listed():
    class Factorization(nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.items = nn.Embedding(K, D), nn.Embedding(K, D)

        def forward(self, user_indices):
            return self.users.weight[user_indices] @ self.items.weight.T

    with pytest.raises(ValueError, match=r"ambiguous.*\['users', 'items'\]"):
        ts.fuse(Factorization())
    with pytest.raises(ValueError, match="lazy_linear"):
        ts.fuse(nn.Embedding(K, D))


def test_table_that_is_never_multiplied_warns():
    with pytest.warns(UserWarning, match="'positions'.*never multiplies"):
        ts.fuse(InlineRecommender(), "positions")(HISTORY)


def test_checkpoint_is_fused_around_the_model_and_warns_around_the_product():
    class CheckpointedRecommender(InlineRecommender):
        def forward(self, history):
            return checkpoint(self.score, self.encode(history), use_reentrant=False)

    original, model = make_model_pair()
    assert_fused_step_matches(original, model, lambda history: checkpoint(model, history, use_reentrant=False))
    original, model = make_model_pair(CheckpointedRecommender)
    with pytest.warns(UserWarning, match="inside an activation checkpoint"):
        assert_same_results(run_step(model), run_step(original))


def test_monitor_takes_an_embedding_head():
    _, model = make_model_pair()
    writer = FakeSummaryWriter()
    with HeadMonitor(model.items, writer):
        loss, *_ = run_step(model)
    assert writer["loss"][0] == pytest.approx(loss.item())


class LazyLinearRecommender(Recommender):
    def forward(self, history):
        return ts.lazy_linear(self.encode(history), self.items.weight)


@pytest.mark.parametrize("uses_lazy_linear", [False, True])
def test_compiled_graphs_contain_the_encoder_and_no_logits(uses_lazy_linear):
    torch.compiler.reset()
    original, model = make_model_pair()
    if uses_lazy_linear:
        model = LazyLinearRecommender().double()
        model.load_state_dict(original.state_dict())
    last_dim_sizes = []

    def record_and_compile(graph, inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        last_dim_sizes.extend(value.shape[-1] for value in values if torch.is_tensor(value) and value.ndim == 3)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, backend=record_and_compile)
    assert_same_results(run_step(model, compiled), run_step(original))
    assert type(compiled(HISTORY)) is not torch.Tensor
    assert D in last_dim_sizes
    assert K not in last_dim_sizes


def test_fullgraph_raises_in_training_and_gives_real_logits_in_eval_mode_and_export():
    torch.compiler.reset()
    original, model = make_model_pair()
    assert torch.equal(torch.export.export(model, (HISTORY,)).module()(HISTORY), original(HISTORY))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="fused model returns lazy logits"):
        compiled(HISTORY)
    with pytest.warns(UserWarning, match="eval mode is not fused under.*fullgraph"):
        assert type(compiled.eval()(HISTORY)) is torch.Tensor


@pytest.mark.parametrize("has_bias", [False, True])
def test_lazy_linear_matches_linear_for_two_towers(has_bias):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(6, D), (K, D), (K,)]]
    inputs = inputs if has_bias else inputs[:2]

    def compute_results(linear):
        queries, items, *bias = inputs
        loss = F.cross_entropy(linear(queries, F.normalize(items), *bias) / 0.1, torch.arange(6))
        return [loss, *torch.autograd.grad(loss, inputs)]

    with LogitsRecorder(K) as recorder:
        actual = compute_results(ts.lazy_linear)
    assert recorder.shapes == []
    assert_same_results(actual, compute_results(F.linear))


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_lazy_linear_is_lazy_without_gradients_and_materializes_without_a_warning(grad_mode):
    x, weight = torch.randn(6, D, dtype=torch.float64), nn.Parameter(torch.randn(K, D, dtype=torch.float64))
    with grad_mode():
        logits, expected = ts.lazy_linear(x, weight), F.linear(x, weight)
        weight.zero_()
        assert type(logits) is not torch.Tensor
        assert_same_results([*logits.topk(3), logits.exp()], [*expected.topk(3), expected.exp()])


def test_lazy_linear_warns_about_materializing_and_rejects_invalid_arguments():
    x = torch.ones(2, D, requires_grad=True)
    with pytest.warns(UserWarning, match="lazy_linear.*`exp`"):
        ts.lazy_linear(x, torch.ones(K, D)).exp()
    with pytest.raises(ValueError, match=r"x.shape\[-1\] must equal"):
        ts.lazy_linear(x, torch.ones(D, K))
    with pytest.raises(TypeError, match="weight must be a tensor"):
        ts.lazy_linear(x, nn.Embedding(K, D))
