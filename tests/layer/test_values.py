"""Values and labels: the loss equals `F.cross_entropy`, in edge cases too."""

import math

import pytest
import torch
import torch.nn.functional as F
from reference import (
    LossArguments,
    assert_backend_matches_reference,
    assert_close,
    compute_float64_reference,
    compute_logits,
    compute_loss_and_gradients,
    make_inputs,
)
from reference.schedules import is_default_row_chunks, select_configs, select_variants

import torch_softmax as ts


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("is_soft", [False, True], ids=["labels", "soft_targets"])
def test_all_options_combined_match_reference(backend_config, reduction, is_soft):
    row_count = 7 if backend_config.is_interpreted else 37
    tensors = make_inputs(row_count, feature_count=21, class_count=13)
    tensors.target[::5] = -100
    if is_soft:
        tensors = tensors._replace(target=torch.rand(row_count, 13))
    options = dict(class_weight=torch.rand(13), label_smoothing=0.2, logit_scale=1.7, softcap=3.0, z_loss=0.01)
    grad_output = torch.randn(row_count if reduction == "none" else ())
    assert_backend_matches_reference(backend_config, tensors, grad_output, reduction=reduction, **options)


@select_variants()
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
def test_one_hot_targets_equal_labels(backend_config, dtype):
    tensors = make_inputs()
    one_hot = F.one_hot(tensors.target, 15).to(dtype)
    actual = compute_loss_and_gradients(backend_config.compute_loss, tensors._replace(target=one_hot))
    assert_close(actual, compute_float64_reference(tensors))


@select_variants("long_rows")
@pytest.mark.parametrize("class_count", [1000, 65537])
def test_padding_is_excluded_from_softcapped_softmax(backend_config, class_count):
    """If a kernel padded a row of logits with −inf before the soft cap, the padding would count as extra classes."""
    loss = backend_config.compute_loss(
        torch.zeros(2, 4), torch.zeros(class_count, 4), torch.tensor([0, class_count - 1]), softcap=1
    )
    assert loss.item() == pytest.approx(math.log(class_count), rel=1e-6)


@select_variants("deferred")
def test_loss_and_gradients_are_zero_when_only_a_label_near_the_last_class_is_unmasked(backend_config):
    unmasked_class = 99990
    bias = torch.full((100000,), -torch.inf)
    bias[unmasked_class] = 0
    tensors = make_inputs(row_count=2, feature_count=4, class_count=100000)
    tensors = tensors._replace(target=torch.tensor([unmasked_class, unmasked_class]), bias=bias.requires_grad_())
    actual = compute_loss_and_gradients(backend_config.compute_loss, tensors)
    assert actual.loss == 0
    assert not any(gradient.any() for gradient in actual.gradients)


@select_variants("deferred", "long_rows")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_masking_every_class_with_finfo_min_gives_uniform_softmax(backend_config, dtype):
    tensors = make_inputs(dtype=dtype)
    masking_bias = torch.full_like(tensors.bias, torch.finfo(dtype).min)
    actual = compute_loss_and_gradients(backend_config.compute_loss, tensors._replace(bias=masking_bias))
    assert actual.loss.item() == pytest.approx(math.log(15))
    assert all(gradient.isfinite().all() for gradient in actual.gradients)


@select_variants("long_rows")
def test_negative_infinite_weight_masks_its_class(backend_config):
    x, weight, labels, _ = make_inputs()
    weight.data[0] = -torch.inf
    assert_backend_matches_reference(
        backend_config, LossArguments(x.detach().abs(), weight.detach(), labels.clamp(min=1))
    )


def test_masked_class_with_ignored_row_gives_finite_loss(backend_config):
    tensors = make_inputs()
    tensors.bias.data[0] = -torch.inf
    tensors.target.clamp_(min=1)
    tensors.target[2] = -100
    assert_backend_matches_reference(backend_config, tensors)
    assert backend_config.compute_loss(**tensors._asdict()).isfinite()


@pytest.mark.parametrize("row_count", [0, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("grad_output", [1.0, torch.inf])
def test_no_valid_rows_give_zero_gradients(backend_config, row_count, dtype, grad_output):
    tensors = make_inputs(row_count, dtype=dtype)
    tensors.target.fill_(-100)

    mean_result = compute_loss_and_gradients(
        backend_config.compute_loss, tensors, torch.tensor(grad_output), reduction="mean"
    )
    assert mean_result.loss.isnan()
    assert not any(gradient.any() for gradient in mean_result.gradients)

    sum_result = compute_loss_and_gradients(
        backend_config.compute_loss, tensors, torch.tensor(grad_output), reduction="sum"
    )
    assert sum_result.loss == 0
    assert not any(gradient.any() for gradient in sum_result.gradients)


@pytest.mark.parametrize("ignore_index", [-100, 0, 255])
def test_ignored_row_with_nan_features_has_no_effect(backend_config, ignore_index):
    tensors = make_inputs()
    tensors.target.clamp_(min=1)
    tensors.target[0] = ignore_index
    tensors.x.data[0] = torch.nan
    valid_rows = tensors._replace(x=tensors.x[1:], target=tensors.target[1:])
    options = dict(class_weight=torch.rand(15), label_smoothing=0.1, ignore_index=ignore_index)
    loss, dx, dw, db = compute_loss_and_gradients(backend_config.compute_loss, tensors, **options)
    assert_close([loss, dx[1:], dw, db], compute_float64_reference(valid_rows, **options))
    assert not dx[0].any()


@select_variants("long_rows")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nonfinite_feature_makes_only_its_row_nan(backend_config, value):
    x, weight, labels, bias = make_inputs()
    x.data[3, 5] = value
    losses = backend_config.compute_loss(x, weight, labels, bias, reduction="none")
    assert losses.isnan().tolist() == [row == 3 for row in range(8)]


# On CUDA an invalid label triggers a device-side assert, so kernels/test_cuda.py tests that case in a subprocess.
# `ClassBlocks` is omitted because it validates labels with the same code as `RowChunks`.
@select_configs(
    lambda config: config.device == "cpu" and config.schedule_name != "class_blocks" and config.variant is None
)
@pytest.mark.parametrize("label", [15, -1, 2**40])
def test_error_for_invalid_label_reports_the_label_and_its_row(backend_config, label):
    x, weight, labels, bias = make_inputs()
    labels[6] = label
    with pytest.raises(IndexError, match=rf"label {label} in row 6.*0\.\.14"):
        backend_config.compute_loss(x, weight, labels, bias)


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"target": torch.zeros(6, dtype=torch.long)}, r"target has 6 labels but x has 4 rows"),
        ({"target": torch.zeros(4)}, "target .* must be integer"),
        ({"target": torch.zeros(4, 7)}, r"target must be labels of shape \(4,\) or probabilities of shape \(4, 15\)"),
        ({"target": [0, 1, 2, 3]}, "target must be a tensor"),
        ({"target": None}, "target must be a tensor"),
        ({"target": torch.rand(4, 15), "ignore_index": 2}, "ignore_index"),
        ({"class_weight": torch.ones(3)}, "class_weight .* 15 classes"),
        ({"bias": torch.ones(3)}, "bias .* 15 classes"),
        ({"bias": torch.ones(15, device="meta")}, "bias is on meta"),
        ({"x": torch.ones(4, 3)}, "20 features"),
        ({"x": torch.ones(4, 20, dtype=torch.long)}, "x must be float"),
        ({"x": torch.ones(4, 20).to_sparse()}, "x must be dense"),
        ({"x": torch.ones(4, 20).to_sparse().requires_grad_()}, "x must be dense"),
        ({"x": torch.nested.as_nested_tensor([torch.ones(20)] * 4)}, "x must be dense"),
        ({"weight": torch.ones(15, 20).to_sparse().requires_grad_()}, "weight must be dense"),
        ({"target": torch.ones(4, dtype=torch.long).to_sparse()}, "target must be dense"),
        ({"ignore_index": -100.0}, "ignore_index must be an integer"),
        ({"ignore_index": 2**63}, "ignore_index must fit in int64"),
        ({"label_smoothing": 0j}, "label_smoothing must be a number"),
        ({"reduction": ["mean"]}, "reduction must be"),
        ({"weight": torch.ones(15, 20).double()}, "weight is torch.float64"),
        ({"weight": None}, "weight must be a tensor"),
        ({"label_smoothing": -0.1}, "label_smoothing"),
        ({"softcap": 0}, "softcap"),
        ({"z_loss": -1}, "z_loss"),
        ({"logit_scale": torch.ones(2)}, "logit_scale must be a single value"),
        ({"reduction": "avg"}, "reduction"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"backend": "mkl"}, "backend"),
    ],
)
@pytest.mark.parametrize("is_cached", [False, True], ids=["first_call", "cached_schedule"])
def test_error_for_invalid_argument_mentions_that_argument(overrides, message, is_cached):
    arguments = make_inputs(row_count=4)._asdict()
    if is_cached:
        ts.linear_cross_entropy(**arguments)
    with pytest.raises((ValueError, TypeError), match=message):
        ts.linear_cross_entropy(**arguments | overrides)


@select_configs(is_default_row_chunks)  # the labels are converted before a schedule is selected
@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8], ids=str)
def test_small_integer_label_dtypes_match_reference(backend_config, dtype):
    tensors = make_inputs(class_count=200)
    tensors.target[0] = 156  # a valid label that equals ignore_index=−100 cast to uint8
    assert_backend_matches_reference(backend_config, tensors._replace(target=tensors.target.to(dtype)))


@select_configs(is_default_row_chunks)  # the inputs are flattened before a schedule is selected
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_batch_dimension_equal_to_class_count_matches_reference(backend_config, reduction):
    tensors = make_inputs(class_count=5)
    x = torch.randn(3, 5, 20, requires_grad=True)
    labels = torch.randint(5, (3, 5))
    assert_backend_matches_reference(backend_config, tensors._replace(x=x, target=labels), reduction=reduction)


@pytest.mark.parametrize("shape", [(4, 20, 1), (4, 0, 5), (1, 1, 2)], ids=["one_class", "no_features", "one_row"])
def test_degenerate_shapes_match_torch(backend_config, shape):
    def compute_unfused_loss(x, weight, labels, bias):
        return F.cross_entropy(F.linear(x, weight, bias), labels)

    tensors = make_inputs(*shape)
    assert_close(
        compute_loss_and_gradients(backend_config.compute_loss, tensors),
        compute_loss_and_gradients(compute_unfused_loss, tensors),
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("is_soft", [False, True], ids=["labels", "soft_targets"])
def test_unbatched_row_matches_reference(backend_config, reduction, is_soft):
    x, weight, labels, bias = make_inputs()
    target = torch.rand(15) if is_soft else labels[0]
    assert_backend_matches_reference(backend_config, LossArguments(x[0], weight, target, bias), reduction=reduction)


@select_variants("small_chunks", "long_rows")
@pytest.mark.parametrize("row_count, class_count", [(6, 13), (3, 4500)])
@pytest.mark.parametrize("is_soft", [False, True], ids=["labels", "soft_targets"])
def test_statistics_match_reference(backend_config, row_count, class_count, is_soft):
    x, weight, labels, bias = make_inputs(row_count, feature_count=20, class_count=class_count)
    is_valid = torch.ones(row_count, dtype=torch.bool)
    if is_soft:
        target = torch.rand(row_count, class_count).pow(9)
        labels = target.argmax(1)
    else:
        is_valid[1] = False
        target = labels.where(is_valid, -100)
    logit_options = dict(logit_scale=0.8, softcap=5.0)
    options = dict(label_smoothing=0.1, class_weight=torch.rand(class_count), **logit_options)
    loss, stats = backend_config.compute_loss(
        x, weight, target, bias, function=ts.linear_cross_entropy_with_stats, **options
    )

    z = compute_logits(x.double(), weight.double(), bias.double(), **logit_options).detach()
    nll = F.cross_entropy(z, target.double() if is_soft else target, reduction="none")
    entropy = torch.special.entr(z.softmax(1)).sum(1)
    target_rank = (z > z.gather(1, labels[:, None])).sum(1)
    assert_close([stats.nll], [nll])
    assert_close([stats.entropy], [entropy * is_valid])
    assert_close([stats.logsumexp], [z.logsumexp(1) * is_valid])
    assert torch.equal(stats.prediction, z.argmax(1).where(is_valid, -1))
    assert torch.equal(stats.target_rank, target_rank.where(is_valid, -1))
    assert_close([loss], [compute_float64_reference(LossArguments(x, weight, target, bias), **options).loss])
    assert loss.requires_grad
    assert not any(statistic.requires_grad for statistic in stats)


def test_tied_logits_are_ranked_by_class_index(backend_config):
    labels = torch.tensor([0, 4, 8])
    _, stats = backend_config.compute_loss(
        torch.ones(3, 20), torch.zeros(9, 20), labels, function=ts.linear_cross_entropy_with_stats
    )
    assert stats.prediction.tolist() == [0, 0, 0]
    assert stats.target_rank.tolist() == [0, 4, 8]


@select_variants()
@pytest.mark.parametrize(
    "logits_shape, labels_shape, dtype",
    [
        ((7,), (), torch.float32),
        ((5, 7), (5,), torch.float32),
        ((5, 7, 3), (5, 3), torch.float32),
        ((2, 7, 3, 4), (2, 3, 4), torch.float32),
        ((0, 7), (0,), torch.float32),
        ((5, 7), (5,), torch.float16),
        ((5, 7, 3), (5, 3), torch.bfloat16),
        ((0, 7), (0,), torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy_matches_torch_and_leaves_logits_unchanged(
    backend_config, monkeypatch, logits_shape, labels_shape, dtype, reduction
):
    tolerance = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}[dtype]
    select_backend = ts.kernels.select_backend  # `ts.cross_entropy` has no `backend` parameter
    monkeypatch.setattr(ts.kernels, "select_backend", lambda name, x: select_backend(backend_config.backend, x))
    z = torch.randn(logits_shape, device=backend_config.device).to(dtype).requires_grad_()
    original_z = z.detach().clone()
    float64_z = z.detach().double().requires_grad_()
    class_weight = torch.rand(7, device=backend_config.device)
    labels = torch.randint(7, labels_shape).to(backend_config.device)
    soft_target = torch.rand(logits_shape).to(backend_config.device)
    options = dict(reduction=reduction, label_smoothing=0.1)
    for target, float64_target in (labels, labels), (soft_target, soft_target.double()):
        actual = compute_loss_and_gradients(ts.cross_entropy, (z, target, class_weight), **options)
        expected = compute_loss_and_gradients(
            F.cross_entropy, (float64_z, float64_target, class_weight.double()), **options
        )
        assert_close(actual, expected, tolerance)
    assert torch.equal(z, original_z)


@select_variants("long_rows")
@pytest.mark.parametrize("class_count", [13, 1100])
@pytest.mark.parametrize("nan_source", ["nan_feature", "infinite_feature", "nan_weight"])
def test_label_is_ranked_last_in_a_row_with_nan_logits(backend_config, class_count, nan_source):
    x, weight, labels, bias = make_inputs(row_count=4, feature_count=20, class_count=class_count)
    labels[:] = torch.tensor([0, 5, class_count - 1, -100])
    if nan_source == "nan_weight":  # each row gets one NaN logit, in a class that is not its label
        weight.data[7, 0] = torch.nan
    else:
        x.data[:, 5] = torch.nan if nan_source == "nan_feature" else torch.inf
    _, stats = backend_config.compute_loss(x, weight, labels, bias, function=ts.linear_cross_entropy_with_stats)
    assert stats.target_rank.tolist() == [class_count - 1] * 3 + [-1]


def test_log_probs_ranks_label_last_in_a_nan_row_with_and_without_vmap():
    x, weight, labels, _ = make_inputs(row_count=3, feature_count=20, class_count=13)
    x.data[:] = torch.nan

    def get_ranks(x, labels):
        return ts.linear_log_probs(x, weight, labels).target_rank

    assert get_ranks(x, labels).tolist() == [12] * 3
    assert torch.vmap(get_ranks)(x, labels).tolist() == [12] * 3


def test_nan_model_has_zero_accuracy_in_evaluate():
    x = torch.randn(30, 3)
    result = ts.fit(x, x.argmax(1), C=1.0, device="cpu")
    result.head.weight.data.fill_(torch.nan)
    metrics = result.evaluate(x, x.argmax(1))
    assert [metrics[name] for name in ("accuracy", "top5_accuracy", "balanced_accuracy")] == [0, 0, 0]
