"""The arguments that list several classes for each row: `exclude`, and a `target` of shape (..., M)."""

import pytest
import torch
import torch.nn.functional as F
from reference import assert_close, losses, make_inputs
from reference.features import EXCLUDE, SEVERAL_TARGETS, make_class_lists
from reference.schedules import select_variants

import torch_softmax as ts


@select_variants("small_chunks", "long_rows")
@pytest.mark.parametrize("is_soft", [False, True], ids=["labels", "soft_targets"])
def test_smoothing_spreads_over_the_remaining_classes(backend_config, is_soft):
    arguments = EXCLUDE.make_arguments(class_count=40) | dict(label_smoothing=0.3, class_weight=torch.rand(40))
    if is_soft:
        arguments["target"] = torch.rand(8, 40, requires_grad=True)
    EXCLUDE.assert_matches_reference(backend_config, arguments)


@select_variants("long_rows")
@pytest.mark.parametrize("logit_scale", [20.0, 0.0, -3.0])
def test_excluding_the_largest_logits_loses_no_precision_at_any_scale(backend_config, logit_scale):
    x, weight, target, _ = make_inputs(row_count=6, feature_count=8, class_count=70)
    exclude = (logit_scale * F.linear(x, weight)).topk(30).indices
    arguments = dict(x=x, weight=weight, target=target, exclude=exclude, logit_scale=logit_scale)
    EXCLUDE.assert_matches_reference(backend_config, arguments)


@select_variants("long_rows")
def test_excluding_every_class_leaves_only_the_label(backend_config):
    x, weight, target, bias = make_inputs(row_count=3, class_count=40)
    loss = backend_config.compute_loss(x, weight, target, bias, exclude=torch.arange(40).expand(3, 40), softcap=2.0)
    assert loss == 0
    for gradient in torch.autograd.grad(loss, (x, weight, bias)):
        assert gradient.abs().max() < 1e-6


@select_variants("small_chunks", "long_rows")
def test_statistics_omit_excluded_classes(backend_config):
    x, weight, target, bias = make_inputs(row_count=7, class_count=90)
    z = losses.transform_logits(F.linear(x, weight, bias).detach().double(), softcap=4.0)
    exclude = torch.cat([z.topk(3).indices, make_class_lists(7, 90, 20, padding=-1)], 1)
    function = ts.linear_cross_entropy_with_stats
    _, stats = backend_config.compute_loss(x, weight, target, bias, function=function, exclude=exclude, softcap=4.0)
    z = z.masked_fill(losses.make_exclusion_mask(exclude, 90, target[:, None]), -torch.inf)
    assert_close([stats.entropy, stats.logsumexp], [torch.special.entr(z.softmax(1)).sum(1), z.logsumexp(1)])
    assert torch.equal(stats.prediction, z.argmax(1))
    assert torch.equal(stats.target_rank, (z > z.gather(1, target[:, None])).sum(1))


@pytest.mark.parametrize("shape", [(20,), (0, 20), (2, 3, 20)], ids=str)
@pytest.mark.parametrize("exclude_count", [0, 4])
def test_class_lists_accept_any_batch_shape_and_integer_dtype(shape, exclude_count):
    head = ts.SoftmaxLinear(20, 15, reduction="none")
    x, targets = torch.randn(shape), torch.randint(15, (*shape[:-1], 2), dtype=torch.int32)
    exclude = torch.randint(-1, 15, (*shape[:-1], exclude_count), dtype=torch.int16)
    z, targets64 = head(x), targets.long()
    outputs = head.log_probs(x, targets, exclude=exclude)
    masked_z = z.masked_fill(losses.make_exclusion_mask(exclude, 15, targets), -torch.inf)
    assert_close([outputs.log_prob], [masked_z.log_softmax(-1).gather(-1, targets64)])
    assert outputs.target_rank.shape == targets.shape
    assert outputs.entropy.shape == outputs.prediction.shape == shape[:-1]

    masked_z = z.masked_fill(losses.make_exclusion_mask(exclude, 15, targets[..., :1]), -torch.inf)
    expected_losses = -masked_z.log_softmax(-1).gather(-1, targets64[..., :1]).squeeze(-1)
    assert_close([head(x, targets[..., 0], exclude=exclude)], [expected_losses])


@select_variants("small_chunks", "long_rows")
def test_each_of_several_targets_is_ranked_with_ties_going_to_the_lower_class(backend_config):
    x, weight = torch.randint(3, (7, 4)).float(), torch.randint(3, (1600, 4)).float()
    x[5, 0] = torch.nan
    target = make_class_lists(7, 1600, 18, padding=-100)
    target[2] = -100
    exclude = make_class_lists(7, 1600, 30, padding=-1)
    tensors = map(backend_config.to_device, (x, weight, target))
    options = dict(backend=backend_config.backend, chunk_size=backend_config.chunk_size)
    outputs = ts.linear_log_probs(*tensors, exclude=backend_config.to_device(exclude), **options)

    z = F.linear(x, weight).masked_fill(losses.make_exclusion_mask(exclude, 1600, target), -torch.inf)
    expected_ranks = z.argsort(dim=1, descending=True, stable=True).argsort(1).gather(1, target.clamp(min=0))
    expected_ranks[5] = 1599
    assert torch.equal(outputs.target_rank.cpu(), expected_ranks.where(target >= 0, -1))
    assert not outputs.log_prob.cpu()[target < 0].any()
    assert (outputs.entropy[2], outputs.prediction[2]) == (0, -1)


@select_variants("small_chunks")
def test_bfloat16_gradient_of_a_confident_target_is_rounded_once(backend_config):
    """Rounding ŷ = 0.9987 to bfloat16 before subtracting it from 1 would give 0."""
    bias = torch.zeros(30, dtype=torch.bfloat16).index_fill(0, torch.tensor([7]), 10).requires_grad_()
    x, weight = torch.zeros(4, 8, dtype=torch.bfloat16), torch.zeros(30, 8, dtype=torch.bfloat16)
    arguments = dict(x=x, weight=weight, bias=bias, target=torch.tensor([[20, 7, 7]] * 4))
    grad_output = torch.tensor([0.0, 0.5, 0.5, 0.0, 0.0])[:, None].expand(5, 4)
    _, db = losses.differentiate_call(SEVERAL_TARGETS.bind_backend(backend_config), arguments, grad_output)
    _, expected_db = losses.differentiate_call(SEVERAL_TARGETS.reference, losses.to_float64(arguments), grad_output)
    assert_close([db], [expected_db], 2**-7)


@pytest.mark.parametrize(
    "overrides, error, message",
    [
        (
            {"exclude": torch.tensor([[0], [15], [1], [1]])},
            IndexError,
            r"exclude has class 15 at index \(1, 0\).*0\.\.14",
        ),
        ({"exclude": torch.full((4, 2), -100)}, IndexError, "exclude has class -100.*or -1 for padding"),
        ({"exclude": torch.zeros(4, 15, dtype=torch.bool)}, TypeError, "exclude must hold integer class indices"),
        ({"exclude": torch.zeros(4, 2)}, TypeError, "exclude must hold integer class indices"),
        ({"exclude": torch.zeros(4, dtype=torch.long)}, ValueError, r"exclude must have shape \(\.\.\., M\)"),
        ({"exclude": torch.zeros(3, 2, dtype=torch.long)}, ValueError, r"exclude has shape \(3, 2\)"),
        ({"exclude": [[1]] * 4}, TypeError, "exclude must be a tensor"),
        ({"target": torch.tensor([[0, 1]] * 3 + [[2, -1]])}, IndexError, r"target has class -1 at index \(3, 1\)"),
        ({"target": torch.zeros(3, 2, dtype=torch.long)}, ValueError, r"target has shape \(3, 2\)"),
        ({"target": torch.zeros(4, 0, dtype=torch.long)}, ValueError, "at least one class in each row"),
    ],
)
def test_invalid_class_list_raises(overrides, error, message):
    with pytest.raises(error, match=message):
        ts.linear_log_probs(**make_inputs(row_count=4)._asdict() | overrides)


def test_exclude_without_a_target_raises():
    with pytest.raises(ValueError, match="exclude needs a target"):
        ts.SoftmaxLinear(3, 5)(torch.ones(2, 3), exclude=torch.zeros(2, 1, dtype=torch.long))


def test_compiled_call_rejects_an_excluded_class_that_is_out_of_range():
    torch.compiler.reset()
    function = torch.compile(ts.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"each class index in exclude must be in 0\.\.14"):
        function(*make_inputs(row_count=4), exclude=torch.full((4, 1), 15))
