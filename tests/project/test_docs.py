"""The examples in the docs and docstrings work."""

import doctest
import importlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from reference import assert_close, losses

import torch_softmax as ts

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITHOUT_EXAMPLES = {"architecture.md", "benchmarks.md", "cuda.md"}
OTHER_LANGUAGES = {"", "sh", "text"}


def find_modules_with_doctests():
    """Return the names of the modules that have a doctest.

    This searches the source text, since importing every module would run `__main__` and require Triton.
    """
    package = Path(ts.__file__).parent
    module_names = []
    for path in sorted(package.rglob("*.py")):
        if ">>> " in path.read_text(encoding="utf-8"):
            parts = path.relative_to(package.parent).with_suffix("").parts
            module_names.append(".".join(parts).removesuffix(".__init__"))
    return module_names


@pytest.mark.parametrize("name", find_modules_with_doctests())
def test_doctests_pass(name):
    results = doctest.testmod(importlib.import_module(name), extraglobs={"torch": torch})
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.parametrize("name", ["linear_cross_entropy", "SoftmaxLinear", "fit"])
def test_main_public_objects_have_doctests_that_are_collected(name):
    public_object = getattr(ts, name)
    assert ">>> " in public_object.__doc__
    assert public_object.__module__ in find_modules_with_doctests()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page, tmp_path, monkeypatch):
    """Run the `python` blocks in order. Only compile the `py` blocks, which need several processes or a download."""
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    namespace = {}
    executed_count = 0
    for block in re.finditer(r"```(?P<language>[^\n]*)\n(?P<code>.*?)```", text, re.DOTALL):
        if block["language"] == "python":
            exec(compile(block["code"], page.name, "exec"), namespace)
            executed_count += 1
        elif block["language"] == "py":
            compile(block["code"], page.name, "exec")
        else:
            assert block["language"] in OTHER_LANGUAGES, "a code block with this language tag would never be run"
    assert executed_count > 0 or page.name in PAGES_WITHOUT_EXAMPLES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    broken_links = [link for link in links if not (page.parent / link).exists()]
    assert broken_links == []


def compute_reference_log_probs(head, x, labels, **options):
    *log_probs, entropy, logsumexp = losses.compute_log_probs(x, head.weight, labels, head.bias, **options)
    log_prob = torch.stack(log_probs, dim=-1).view_as(labels)
    return ts.LogProbs(log_prob, entropy, logsumexp, prediction=None, target_rank=labels.clamp(min=-1))


def compute_reference_divergence(head, x, teacher_x, teacher_weight, teacher_bias, **options):
    return losses.compute_divergence(x, head.weight, teacher_x, teacher_weight, head.bias, teacher_bias, **options)


def compute_masked_logits(x, weight, bias=None, exclude=None, target=None):
    """Return the logits with -inf at the classes in `exclude`, except at each row's `target`."""
    logits = F.linear(x, weight, bias)
    if exclude is None:
        return logits
    is_excluded = losses.make_exclusion_mask(exclude, len(weight), None if target is None else target[..., None])
    return logits.masked_fill(is_excluded, -torch.inf)


def compute_reference_topk(x, weight, k, bias=None, *, exclude=None):
    return compute_masked_logits(x, weight, bias, exclude).detach().softmax(-1).topk(k)


def compute_reference_loss_with_stats(x, weight, target, *, exclude):
    logits = compute_masked_logits(x, weight, exclude=exclude, target=target)
    ranks = (logits > logits.gather(-1, target.clamp(min=0)[..., None])).sum(-1)
    stats = SimpleNamespace(target_rank=ranks.masked_fill(target == -100, -1))
    return losses.compute_cross_entropy(x, weight, target, exclude=exclude), stats


def execute_recipes():
    """Run the sections of docs/recipes.md in order. Yield each one's title and a shallow copy of the variables."""
    torch.manual_seed(0)
    namespace = {}
    introduction, *sections = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").split("\n## ")
    for section in introduction, *sections:
        for code in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
            exec(code, namespace)
        if section is not introduction:
            yield section.partition("\n")[0], SimpleNamespace(**namespace)


def collect_recipe_results():
    """Return the loss, the top-k results and the gradients of each recipe, by title."""
    results = {}
    for title, recipe in execute_recipes():
        variables = vars(recipe)
        leaves = [value for value in variables.values() if torch.is_tensor(value) and value.is_leaf]
        for value in variables.values():
            if isinstance(value, torch.nn.Module):
                leaves += value.parameters()
        topk_results = [value for name, value in variables.items() if name.startswith("top_")]
        results[title] = [recipe.loss, *topk_results, *(leaf.grad for leaf in leaves if leaf.grad is not None)]
        for leaf in leaves:
            leaf.grad = None
    return results


def test_recipes_match_reference_with_materialized_logits(monkeypatch):
    actual = collect_recipe_results()
    monkeypatch.setattr(ts.SoftmaxLinear, "log_probs", compute_reference_log_probs)
    monkeypatch.setattr(ts.SoftmaxLinear, "divergence", compute_reference_divergence)
    monkeypatch.setattr(ts, "linear_cross_entropy", losses.compute_cross_entropy)
    monkeypatch.setattr(ts, "linear_cross_entropy_with_stats", compute_reference_loss_with_stats)
    monkeypatch.setattr(ts, "linear_topk", compute_reference_topk)
    expected = collect_recipe_results()
    assert len(actual) == 10
    for title in expected:
        assert_close(actual[title], expected[title], 1e-4)


@pytest.fixture(scope="module")
def recipes():
    """The variables after each recipe, by title, to compare with the method's usual formula."""
    return dict(execute_recipes())


def test_top_k_distillation_recipe_equals_cross_entropy_with_truncated_teacher(recipes):
    recipe = recipes["Top-k distillation"]
    teacher_logits = recipe.teacher.head(recipe.teacher.body(recipe.tokens)).flatten(0, 1)
    is_truncated = teacher_logits < teacher_logits.topk(8).values[:, -1:]
    soft_target = teacher_logits.masked_fill(is_truncated, -torch.inf).softmax(1)
    student_logits = recipe.policy.head(recipe.policy.body(recipe.tokens)).flatten(0, 1)
    torch.testing.assert_close(recipe.loss, F.cross_entropy(student_logits, soft_target))


def test_recommender_recipe_metrics_average_over_valid_rows(recipes):
    recipe = recipes["A recommender"]
    logits = compute_masked_logits(recipe.user_states, recipe.items.weight, None, recipe.seen, recipe.next_items)
    is_target = (logits.topk(10).indices == recipe.next_items[:, None])[recipe.next_items != -100].float()
    assert 0 < is_target.sum() < len(is_target) < len(logits)
    torch.testing.assert_close(recipe.recall_at_10, is_target.sum(1).mean())
    torch.testing.assert_close(recipe.ndcg_at_10, (is_target / torch.arange(2, 12).log2()).sum(1).mean())


def test_two_towers_recipe_subtracts_unscaled_log_q_and_masks_duplicates(recipes):
    recipe = recipes["Two towers with a logQ correction"]
    is_duplicate = (recipe.item_ids[:, None] == recipe.item_ids).fill_diagonal_(fill_value=False)
    assert is_duplicate.any()
    logits = recipe.scale * recipe.queries @ recipe.candidates.T - recipe.log_q
    expected = F.cross_entropy(logits.masked_fill(is_duplicate, -torch.inf), torch.arange(256))
    torch.testing.assert_close(recipe.loss, expected)


def test_simclr_recipe_equals_nt_xent(recipes):
    recipe = recipes["SimCLR"]
    logits = (recipe.projections @ recipe.projections.T / 0.5).fill_diagonal_(-torch.inf)
    positive_logits = F.cosine_similarity(*recipe.views) / 0.5
    torch.testing.assert_close(recipe.loss, logits.logsumexp(1).mean() - positive_logits.mean())


def test_segmentation_recipe_equals_cross_entropy_of_convolution(recipes):
    recipe = recipes["Segmentation"]
    assert recipe.pixels.is_contiguous()
    expected = F.cross_entropy(recipe.classifier(recipe.features), recipe.pixel_labels, ignore_index=255)
    torch.testing.assert_close(recipe.loss, expected)
