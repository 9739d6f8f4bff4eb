"""Reference log-probabilities, divergences and margin losses, in plain PyTorch and float64.

Each reference takes the keywords of the corresponding public function. The tolerance of a comparison is estimated by
running the reference repeatedly with `RoundingNoise`.
"""

import torch
import torch.nn.functional as F

from .cross_entropy import compute_loss_from_logits, differentiate_loss, to_float64_leaf

NOISE_TRIAL_COUNT = 16
MAX_STANDARD_DEVIATIONS = 4  # the allowed error, in standard deviations of the noisy trials
MAX_CACHED_ESTIMATES = 128

# The results of `_estimate_rounding_error`, which takes longer than most calls under test. They can be reused because
# a test has the same seeded inputs on every schedule.
_estimate_cache = {}


class RoundingNoise:
    """Adds random errors the size of `dtype`'s rounding, wherever any implementation must round.

    With `dtype=None`, no errors are added.
    """

    def __init__(self, dtype=None):
        self.dtype = dtype

    def compute_logits(self, x, weight, bias):
        """Return Wx + b. The matmul accumulates in at least float32; its result and gradient round to `dtype`."""
        z = F.linear(x, weight)
        if self.dtype is not None:
            finfo = torch.finfo(self.dtype)
            term_norms = F.linear(x.detach().square(), weight.detach().square()).sqrt().nan_to_num(0)
            z = z + self._make_noise(z, finfo.eps) + self._make_noise(term_norms, self.accumulation_error)
        z = z if bias is None else z + bias
        if self.dtype is not None and z.requires_grad:
            min_subnormal = finfo.smallest_normal * finfo.eps
            # Summing n terms of a gradient rounds n times, each by eps / 4 on average, for a total of √n · eps / 4.
            summation_error = self.accumulation_error / 32 * max(1, *z.shape) ** 0.5
            relative_error = max(finfo.eps, summation_error, self.accumulation_error)
            z.register_hook(
                lambda grad_logits: (
                    grad_logits
                    + self._make_noise(grad_logits, relative_error)
                    + min_subnormal * torch.randn_like(grad_logits)
                )
            )
        return z

    def add_accumulation_noise(self, value):
        """Perturb `value` and its gradient as if computed in the accumulation dtype, from terms of magnitude 1."""
        if self.dtype is None:
            return value
        value = value + self._make_noise(1 + value.abs(), self.accumulation_error)
        if value.requires_grad:
            value.register_hook(lambda gradient: gradient + self._make_noise(gradient, self.accumulation_error))
        return value

    def compute_log_softmax(self, z):
        return self.add_accumulation_noise(z - self.add_accumulation_noise(z.logsumexp(-1, keepdim=True)))

    @property
    def accumulation_error(self):
        """The relative error of a few operations in the accumulation dtype, enlarged to cover correlated errors."""
        return 8 * torch.finfo(torch.float64 if self.dtype == torch.float64 else torch.float32).eps

    def _make_noise(self, magnitude, relative_error):
        return relative_error * torch.randn_like(magnitude) * magnitude.detach().nan_to_num(0, 0, 0)


NO_NOISE = RoundingNoise()


def transform_logits(z, logit_scale=1.0, softcap=None, temperature=1.0):
    z = z * logit_scale
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return z / temperature


def make_exclusion_mask(exclude, class_count, targets=None):
    """Return the (..., K) mask of the classes in `exclude`, except for the (..., M) `targets`."""
    classes = torch.arange(class_count)[:, None]
    mask = (classes == exclude.unsqueeze(-2)).any(-1)
    return mask if targets is None else mask & ~(classes == targets.unsqueeze(-2)).any(-1)


def compute_log_probs(
    x, weight, target, bias=None, *, noise=NO_NOISE, ignore_index=-100, exclude=None, **logit_options
):
    """Return the `log_prob`, `entropy` and `logsumexp` of `linear_log_probs`, stacked.

    With M targets in each row, the first M entries of the result are `log_prob`, transposed.
    """
    z = transform_logits(noise.compute_logits(x, weight, bias), **logit_options)
    targets = target if target.ndim == x.ndim else target.unsqueeze(-1)
    is_valid = targets != ignore_index
    is_excluded = torch.zeros_like(z, dtype=torch.bool)
    if exclude is not None:
        is_excluded = make_exclusion_mask(exclude, z.shape[-1], targets.where(is_valid, -1))
        is_excluded &= is_valid.any(-1, keepdim=True)
    z = z.masked_fill(is_excluded, -torch.inf)
    log_probability = noise.compute_log_softmax(z)
    log_probs = log_probability.gather(-1, targets * is_valid).where(is_valid, 0)
    row_outputs = [
        -(log_probability.exp() * log_probability.masked_fill(is_excluded, 0)).sum(-1),
        noise.add_accumulation_noise(z.logsumexp(-1)),
    ]
    return torch.cat([log_probs.movedim(-1, 0), torch.stack(row_outputs) * is_valid.any(-1)])


def compute_divergence(
    x,
    weight,
    teacher_x,
    teacher_weight,
    bias=None,
    teacher_bias=None,
    *,
    noise=NO_NOISE,
    beta=0.0,
    temperature=1.0,
    mask=None,
    reduction="mean",
    logit_scale=1.0,
    softcap=None,
    teacher_logit_scale=1.0,
    teacher_softcap=None,
):
    """Return the loss of `linear_divergence`. p is the student's distribution, q the teacher's and m their mixture."""
    teacher_z = noise.compute_logits(teacher_x, teacher_weight, teacher_bias).detach()
    z = noise.compute_logits(x, weight, bias)
    log_p = noise.compute_log_softmax(transform_logits(z, logit_scale, softcap, temperature))
    log_q = noise.compute_log_softmax(transform_logits(teacher_z, teacher_logit_scale, teacher_softcap, temperature))

    def compute_kl(log_a, log_b):
        """Return KL(a ‖ b)."""
        return F.kl_div(log_b, log_a, reduction="none", log_target=True).sum(-1)

    if beta == 0:
        losses = compute_kl(log_q, log_p)
    elif beta == 1:
        losses = compute_kl(log_p, log_q)
    else:
        log_m = noise.add_accumulation_noise((beta * log_q.exp() + (1 - beta) * log_p.exp()).log())
        losses = beta * compute_kl(log_q, log_m) + (1 - beta) * compute_kl(log_p, log_m)
    if mask is None:
        mask = torch.ones_like(losses, dtype=torch.bool)
    losses = losses * mask
    if reduction == "none":
        return losses
    return losses.sum() / mask.sum() if reduction == "mean" else losses.sum()


def compute_cross_entropy(
    x,
    weight,
    target,
    bias=None,
    *,
    noise=NO_NOISE,
    logit_scale=1.0,
    softcap=None,
    label_offset=None,
    exclude=None,
    **options,
):
    """Return the loss of `linear_cross_entropy`."""
    z = transform_logits(noise.compute_logits(x, weight, bias), logit_scale, softcap)
    if label_offset is not None:
        z = z + label_offset.unsqueeze(-1) * (torch.arange(z.shape[-1]) == target.unsqueeze(-1))
    z = noise.add_accumulation_noise(z)
    if exclude is not None:
        is_excluded = make_exclusion_mask(exclude, z.shape[-1], None if target.ndim == x.ndim else target.unsqueeze(-1))
        return _compute_loss_of_remaining_classes(z, target, is_excluded, noise, **options)
    # The gradient of z is the row's weight times softmax(z), minus the weighted target. Adding `row_noise` to the loss
    # adds a small random multiple of softmax(z) to that gradient, which models the rounding of its first term.
    # With `NO_NOISE`, `row_noise` is 0.
    row_noise = noise.add_accumulation_noise(z.logsumexp(-1)) - z.logsumexp(-1)
    loss = compute_loss_from_logits(z, target, **options)
    reduction = options.get("reduction", "mean")
    if reduction == "none":
        return loss + row_noise
    return loss + row_noise.sum() / (1 if reduction == "sum" else row_noise.numel())


def _compute_loss_of_remaining_classes(
    z, target, is_excluded, noise, *, class_weight=None, reduction="mean", **options
):
    """Apply `compute_loss_from_logits` to each row separately, after deleting that row's excluded classes."""
    is_soft, batch_shape, class_count = target.ndim == z.ndim, z.shape[:-1], z.shape[-1]
    class_weight = z.new_ones(class_count) if class_weight is None else class_weight
    ignore_index = options.pop("ignore_index", -100)
    targets = target.reshape(-1, class_count) if is_soft else target.flatten()
    row_losses, divisor = [], 0
    for row, row_target, is_kept in zip(z.reshape(-1, class_count), targets, ~is_excluded.reshape(-1, class_count)):
        if not is_soft and row_target == ignore_index:
            row_losses.append(0 * row.sum())
            continue
        divisor = divisor + (1 if is_soft else class_weight[row_target])
        kept_row, kept_target = row[is_kept], row_target[is_kept] if is_soft else is_kept[:row_target].sum()
        loss = compute_loss_from_logits(
            kept_row, kept_target, class_weight=class_weight[is_kept], reduction="sum", **options
        )
        row_losses.append(loss + noise.add_accumulation_noise(kept_row.logsumexp(0)) - kept_row.logsumexp(0))
    row_losses = torch.stack(row_losses).reshape(batch_shape)
    return row_losses if reduction == "none" else row_losses.sum() / (divisor if reduction == "mean" else 1)


def differentiate_call(function, arguments, grad_output=None):
    """Return the `LossAndGradients` of `function(**arguments)`. `grad_output` defaults to ones."""
    return differentiate_loss(function(**arguments), arguments.values(), grad_output)


def to_float64(arguments):
    """Return the keyword `arguments` with each floating-point tensor as a new float64 leaf."""
    return {name: to_float64_leaf(value) for name, value in arguments.items()}


def assert_within_rounding_error(actual, reference, arguments, grad_output=None, dtype=None):
    """Assert that every entry of `actual` differs from `reference` by at most the rounding error of `dtype`.

    Args:
        actual: the `LossAndGradients` under test.
        reference: one of this module's reference functions, which is called with the keyword `arguments`.
        dtype: the least precise dtype of the computation; by default, `arguments["x"].dtype`.
    """
    estimates = _estimate_rounding_error(reference, to_float64(arguments), grad_output, dtype or arguments["x"].dtype)
    assert len(actual) == len(estimates)
    for index, (actual_tensor, (expected_tensor, standard_deviation)) in enumerate(zip(actual, estimates)):
        finfo = torch.finfo(actual_tensor.dtype)
        output_error = 4 * finfo.eps * expected_tensor.abs() + finfo.smallest_normal * finfo.eps
        max_error = MAX_STANDARD_DEVIATIONS * standard_deviation + output_error
        assert actual_tensor.shape == expected_tensor.shape
        error = (actual_tensor.detach().cpu().double() - expected_tensor).abs()
        error_ratios = (error / max_error)[~(error <= max_error)]
        assert not len(error_ratios), (
            f"{len(error_ratios)} entries of result {index} have up to {error_ratios.max():.3g} times the allowed error"
        )


def _estimate_rounding_error(reference, arguments, grad_output, dtype):
    """Return, for the loss and each gradient, its float64 value and its standard deviation under `RoundingNoise`."""
    key = reference, dtype, *arguments, *map(_make_hashable, [*arguments.values(), to_float64_leaf(grad_output)])
    if key not in _estimate_cache:
        if len(_estimate_cache) >= MAX_CACHED_ESTIMATES:
            _estimate_cache.clear()
        noisy_arguments = arguments | {"noise": RoundingNoise(dtype)}
        with torch.random.fork_rng(devices=[]):
            trials = [differentiate_call(reference, noisy_arguments, grad_output) for _ in range(NOISE_TRIAL_COUNT)]
        _estimate_cache[key] = [
            (expected, (torch.stack(noisy_tensors) - expected).square().mean(0).sqrt())
            for expected, *noisy_tensors in zip(differentiate_call(reference, arguments, grad_output), *trials)
        ]
    return _estimate_cache[key]


def _make_hashable(value):
    if not torch.is_tensor(value):
        return value
    return value.shape, value.dtype, value.requires_grad, value.detach().numpy().tobytes()
