"""The public loss functions: each is defined as equal to the PyTorch operators that it fuses."""

from typing import Any

import torch
from torch import Tensor

from .kernels.torch.cross_entropy import transform_logits
from .ops import class_lists, scales
from .ops.dispatch import apply_temperature, dispatch_loss, gather_full_tensor, is_dtensor, replicate_like
from .ops.topk import dispatch_topk
from .runtime import checks
from .runtime.records import (
    LOSS_AND_STATS,
    LOSS_ONLY,
    OUTPUT_COLUMNS,
    STUDENT,
    DivergenceOptions,
    LogProbs,
    LossInputs,
    LossOptions,
    RequestedOutputs,
    Stats,
)

_MISSING_WEIGHT_MESSAGE = "weight must be a tensor, not None; to pass logits, call cross_entropy"


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    label_offset: Tensor | None = None,
    exclude: Tensor | None = None,
    z_loss: float = 0.0,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """Compute `F.cross_entropy(F.linear(x, weight, bias), target)`, fused, holding large logits one chunk at a time.

    Args:
        x: (..., D) features.
        weight: (K, D).
        target: (...) integer labels, or (..., K) probabilities.
        bias: (K).
        class_weight: (K); `F.cross_entropy`'s `weight`.
        ignore_index, reduction, label_smoothing: as in `F.cross_entropy`.
        logit_scale: multiplies Wx + b. A tensor of one value gets a gradient.
        softcap: c in z = c·tanh(z / c), applied after the scale.
        label_offset: (...), added to each label's logit after the scale and the cap. It gets a gradient.
        exclude: (..., M) classes whose logit counts as −inf in their row, padded with −1. Duplicates are allowed, and a
            row's own label is never excluded. Label smoothing spreads over the remaining classes.
        z_loss: adds z_loss·logsumexp(z)² to each row's loss.
        chunk_size: the maximum number of logits held at once, in rows of K; chosen from the shapes by default.
        backend: "torch", "numba" or "triton"; by default the fastest that can run.

    Returns:
        The loss in float32 (float64 for float64 inputs): a scalar, or (...) with `reduction="none"`.

    >>> linear_cross_entropy(torch.ones(4, 3), torch.zeros(10, 3), torch.arange(4))  # ln 10
    tensor(2.3026)
    """
    options = LossOptions(
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        chunk_size=chunk_size,
        backend=backend,
    )
    if weight is None:
        raise TypeError(_MISSING_WEIGHT_MESSAGE)
    inputs = LossInputs(x, weight, bias, target, class_weight, label_offset, exclude=exclude)
    loss, _ = dispatch_loss(inputs, options, LOSS_ONLY)
    return loss


def linear_cross_entropy_with_stats(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    label_offset: Tensor | None = None,
    exclude: Tensor | None = None,
    z_loss: float = 0.0,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Stats]:
    """Return `linear_cross_entropy`, and each row's `Stats` from the same pass.

    >>> _, stats = linear_cross_entropy_with_stats(torch.eye(3), torch.eye(3), torch.tensor([0, 1, 0]))
    >>> stats.prediction, stats.target_rank
    (tensor([0, 1, 2]), tensor([0, 0, 1]))
    """
    options = LossOptions(
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        chunk_size=chunk_size,
        backend=backend,
    )
    if weight is None:
        raise TypeError(_MISSING_WEIGHT_MESSAGE)
    inputs = LossInputs(x, weight, bias, target, class_weight, label_offset, exclude=exclude)
    loss, stats = dispatch_loss(inputs, options, LOSS_AND_STATS)
    assert stats is not None
    return loss, stats


def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    exclude: Tensor | None = None,
    logits_dtype: torch.dtype | None = None,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> LogProbs:
    """Return each label's entry of `log_softmax(F.linear(x, weight, bias) / temperature)`, without holding the logits.

    The result also has each row's entropy and logsumexp. All three are differentiable.

    Args:
        target: (...) integer labels; or (..., M), for which `log_prob` and `target_rank` are (..., M) too. An entry
            that equals `ignore_index` then gives 0, and a row is ignored if all its entries are.
        temperature: divides the logits after the scale and the cap. A tensor of one value gets a gradient.
        logits_dtype: `torch.float32` keeps the matmul of 16-bit inputs from being rounded to 16 bits.

    The other arguments are those of `linear_cross_entropy`.

    >>> out = linear_log_probs(torch.ones(2, 3), torch.zeros(10, 3), torch.tensor([4, -100]))
    >>> out.log_prob, out.entropy
    (tensor([-2.3026,  0.0000]), tensor([2.3026, 0.0000]))
    """
    if weight is None:
        raise TypeError(_MISSING_WEIGHT_MESSAGE)
    if logits_dtype not in (None, torch.float32):
        raise ValueError(f"logits_dtype must be torch.float32 or None, not {logits_dtype!r}")
    options = LossOptions(
        ignore_index=ignore_index,
        reduction="none",
        logit_scale=logit_scale,
        softcap=softcap,
        chunk_size=chunk_size,
        backend=backend,
    )
    options, scale_tensor = apply_temperature(x, options, temperature=temperature)
    requested = RequestedOutputs(returns_stats=True, returns_all_outputs=True, upcast_logits=logits_dtype is not None)
    inputs = LossInputs(x, weight, bias, target, scales=scale_tensor, exclude=exclude)
    if (
        isinstance(target, Tensor)
        and isinstance(x, Tensor)
        and target.ndim == x.ndim
        and not target.is_floating_point()
    ):
        inputs = _split_targets(inputs, options.ignore_index)
    outputs, stats = dispatch_loss(inputs, options, requested)
    assert stats is not None
    logsumexp = outputs.select(-1, OUTPUT_COLUMNS.logsumexp)
    if inputs.target_classes is None:
        log_prob = 0 - outputs.select(-1, OUTPUT_COLUMNS.nll)  # unlike negation, this gives +0 in an ignored row
    else:
        student_scales = None if scale_tensor is None else replicate_like(scale_tensor[STUDENT], outputs)
        z = transform_logits(outputs[..., len(OUTPUT_COLUMNS) :], options, student_scales)
        log_prob = torch.where(replicate_like(inputs.target_classes >= 0, outputs), z - logsumexp[..., None], 0)
    return LogProbs(
        log_prob=log_prob,
        entropy=outputs.select(-1, OUTPUT_COLUMNS.entropy).clone(),  # FSDP2 loses its hooks on an output that is a view
        logsumexp=logsumexp.clone(),
        prediction=stats.prediction,
        target_rank=stats.target_rank,
    )


def _split_targets(inputs: LossInputs, ignore_index: int) -> LossInputs:
    """Move the (..., M) `inputs.target` to `target_classes`, and leave one label for each row."""
    x, weight, target = inputs.x, inputs.weight, gather_full_tensor(inputs.target)
    checks.check_tensors(x, weight=weight)
    assert weight is not None
    checks.check_head(x, weight, bias=None)
    checks.check_class_list("target", target, x)
    if target.shape[-1] == 0:
        raise ValueError(f"target must have at least one class in each row, but has shape {tuple(target.shape)}")
    labels, target_classes = class_lists.split_targets(target, weight.shape[0], ignore_index)
    return inputs._replace(target=labels, target_classes=target_classes)


def linear_topk(
    x: Tensor,
    weight: Tensor,
    k: int,
    bias: Tensor | None = None,
    *,
    exclude: Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `F.linear(x, weight, bias).softmax(-1).topk(k)`, holding the logits one block at a time.

    Args:
        exclude: (..., M) classes whose logit counts as −inf in their row, padded with −1. They are returned only if
            fewer than `k` classes remain, last and with a probability of 0.

    The other arguments are those of `linear_cross_entropy`.

    Returns:
        The probabilities in descending order, in float32 (float64 for float64 inputs), and their classes. Both have
        shape (..., k), and are detached.

    >>> weight = torch.tensor([[1.0], [3.0], [1.0], [2.0]])
    >>> linear_topk(torch.ones(1, 1), weight, k=2, exclude=torch.tensor([[1, 2]]))
    (tensor([[0.7311, 0.2689]]), tensor([[3, 0]]))
    """
    checks.check_tensors(x, weight=weight, bias=bias)
    checks.check_head(x, weight, bias)
    options = LossOptions(logit_scale=logit_scale, softcap=softcap, chunk_size=chunk_size, backend=backend)
    return dispatch_topk(x, weight, bias, k, exclude=exclude, options=options)


def linear_divergence(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    *,
    beta: float = 0.0,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float | Tensor = 1.0,
    teacher_softcap: float | None = None,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """Return the divergence between a student's softmax ŷ and a teacher's q, without holding the logits of either.

    With M = β·q + (1 − β)·ŷ, it is KL(q‖ŷ) at β = 0, KL(ŷ‖q) at β = 1, and β·KL(q‖M) + (1 − β)·KL(ŷ‖M) between them.

    Args:
        teacher_x, teacher_weight, teacher_bias: the teacher's features and head, for the same rows and classes as the
            student's, with any number of features. They get no gradient.
        beta: β, between 0 and 1.
        temperature: divides both models' logits after their scales and caps. The loss is not scaled by temperature².
        mask: (...), true for the rows to include. The mean divides by their count.

    The other arguments are those of `linear_cross_entropy`.

    >>> teacher_weight = torch.tensor([[0.0], [-torch.inf]])  # q = (1, 0), and ŷ = (½, ½)
    >>> linear_divergence(torch.ones(4, 3), torch.zeros(2, 3), torch.ones(4, 1), teacher_weight)  # ln 2
    tensor(0.6931)
    """
    checks.check_tensors(
        x, weight=weight, teacher_x=teacher_x, teacher_weight=teacher_weight, teacher_bias=teacher_bias
    )
    student_scales = checks.check_scales(gather_full_tensor(logit_scale), softcap)
    teacher_scales = checks.check_scales(
        _detach_teacher_value(gather_full_tensor(teacher_logit_scale)), teacher_softcap, prefix="teacher_"
    )
    (student_scales, teacher_scales), scale_tensor = scales.divide_by_temperature(
        x, gather_full_tensor(temperature), [student_scales, teacher_scales]
    )
    divergence = DivergenceOptions(
        beta=checks.check_beta(beta), logit_scale=teacher_scales.logit_scale, softcap=teacher_scales.softcap
    )
    options = LossOptions(
        reduction=reduction,
        logit_scale=student_scales.logit_scale,
        softcap=student_scales.softcap,
        chunk_size=chunk_size,
        backend=backend,
    )
    # A divergence uses `labels` only to mark the ignored rows.
    if mask is None:
        labels = torch.zeros(x.shape[:-1], dtype=torch.int64, device=x.device)
    else:
        mask = gather_full_tensor(mask)
        checks.check_mask(mask, x)
        labels = torch.where(mask != 0, 0, options.ignore_index)

    teacher_x, teacher_weight, teacher_bias = (
        _detach_teacher_value(teacher_x),
        _detach_teacher_value(teacher_weight),
        _detach_teacher_value(teacher_bias),
    )
    if not is_dtensor(weight):  # FSDP2 may have gathered the student's weight for this call, but not the teacher's
        teacher_x, teacher_weight, teacher_bias = (
            gather_full_tensor(teacher_x),
            gather_full_tensor(teacher_weight),
            gather_full_tensor(teacher_bias),
        )
    inputs = LossInputs(
        x=x,
        weight=weight,
        bias=bias,
        target=labels,
        scales=scale_tensor,
        teacher_x=teacher_x,
        teacher_weight=teacher_weight,
        teacher_bias=teacher_bias,
    )
    loss, _ = dispatch_loss(inputs, options, RequestedOutputs(divergence=divergence))
    return loss


def _detach_teacher_value(value: Any) -> Any:
    """Detach `value` if it is a tensor. If autograd would have to save an inference-mode tensor, clone it instead."""
    if not isinstance(value, Tensor):
        return value
    if not torch.compiler.is_compiling() and torch.is_grad_enabled() and value.is_inference():
        return value.clone()
    return value.detach()


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute `F.cross_entropy` with the row kernels. `logits` are (K), (N, K) or (N, K, ...), and are left unchanged.

    >>> cross_entropy(torch.zeros(4, 2), torch.tensor([0, 1, 1, 0]))  # ln 2
    tensor(0.6931)
    """
    options = LossOptions(ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing)
    if not (isinstance(logits, Tensor) and logits.ndim == 2):
        logits, target = _move_classes_last(logits, target, weight, options)
    loss, _ = dispatch_loss(
        LossInputs(logits, weight=None, bias=None, target=target, class_weight=weight), options, LOSS_ONLY
    )
    return loss


def _move_classes_last(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
) -> tuple[Tensor, Tensor]:
    is_one_row = getattr(logits, "ndim", 0) == 1
    if is_one_row and getattr(target, "shape", ()) == (1,) and not target.is_floating_point():
        target = target[0]  # F.cross_entropy accepts this too
    checks.check_logits(logits, target, weight, checks.check_options(options), axis=1)
    if is_one_row:
        return logits, target
    has_soft_targets = target.ndim == logits.ndim
    return logits.movedim(1, -1), target.movedim(1, -1) if has_soft_targets else target
