"""The equations of softmax cross-entropy, written once for all backends.

    z = Wx + b        ŷ = softmax(z)        loss = −tᵀ log ŷ
    ∂loss/∂z = ŷ − t        dW = (ŷ − t)xᵀ        db = ŷ − t        dx = Wᵀ(ŷ − t)

Here t is the target distribution, with class weights and label smoothing applied. `compute_grad_logit` gives ŷ − t, and
schedules/row_chunks.py multiplies it by x and W. docs/maths.md derives the other equations in this module.

Every kernel processes a row of logits in three steps: it reduces the row to a `SoftmaxState`, or loads a saved one; it
stores `compute_outputs(state)`; and it writes the gradient. The kernels differ only in their loops. The functions here
run unchanged on torch tensors, and kernels/porting.py compiles them with Numba and Triton, which supply their own exp,
log, maximum, tanh and where.
"""

from typing import Any, NamedTuple

from torch import exp, log, maximum, tanh, where

Value = Any  # a number, a tensor, a SIMD vector or a Triton block


class SoftmaxState(NamedTuple):
    """The reductions over a row of logits that determine its outputs. Subtracting max z prevents overflow in exp."""

    max_logit: Value  # m = max z
    sum_exp: Value  # Σ exp(z − m), so that ŷ = exp(z − m) / sum_exp
    exp_dot: Value  # Σ exp(z − m)·(z − m)
    target_sum: Value  # Σ t, which is 1 without class weights
    target_dot: Value  # Σ t·(z − m)
    label_prob_sum: Value  # Σ q, where q is the target without class weights or smoothing
    label_dot: Value  # Σ q·(z − m)


class RowOutputs(NamedTuple):
    """The differentiable outputs of a row. `grad_outputs` has the same fields."""

    loss: Value  # −tᵀ log ŷ, plus the z-loss
    nll: Value  # −qᵀ log ŷ
    entropy: Value  # −ŷᵀ log ŷ
    logsumexp: Value  # log Σ exp z


class RowRanks(NamedTuple):
    prediction: Value  # the first class with the maximum logit
    target_rank: Value  # the number of classes that rank above the label


class LogitScales(NamedTuple):
    """The parameters that map Wx + b to z. A temperature divides both. Their gradient has the same fields."""

    logit_scale: Value
    softcap: Value  # 0 means no cap


# Forward: from Wx + b and the label to the loss.


def transform_logit(unscaled_logit: Value, scale: Value, softcap: Value) -> Value:
    """Return z for `unscaled_logit` = Wx + b. A `softcap` of 0 means no cap."""
    z = unscaled_logit
    if scale != 1:
        z = z * scale
    if softcap > 0:
        z = apply_softcap(z, softcap)
    return z


def apply_softcap(z: Value, softcap: Value) -> Value:
    return tanh(z * (1 / softcap)) * softcap


def compute_target(label_prob: Value, class_weight: Value, smoothing: Value, class_count: Value) -> Value:
    """Return t for one class. `label_prob` is q: 0 or 1 for an integer label, or the soft target's probability."""
    return class_weight * ((1 - smoothing) * label_prob + smoothing / class_count)


def compute_outputs(state: SoftmaxState, z_loss: Value) -> RowOutputs:
    log_normalizer = log(state.sum_exp)  # log ŷ = (z − m) − log sum_exp
    logsumexp = state.max_logit + log_normalizer
    return RowOutputs(
        loss=state.target_sum * log_normalizer - state.target_dot + z_loss * logsumexp * logsumexp,
        nll=state.label_prob_sum * log_normalizer - state.label_dot,
        entropy=log_normalizer - state.exp_dot / state.sum_exp,
        logsumexp=logsumexp,
    )


# Backward: from the loss to Wx + b and the label.


def compute_grad_logit(probability: Value, t: Value, target_sum: Value, logsumexp: Value, z_loss: Value) -> Value:
    """Return ∂loss/∂z. For a target that sums to 1 and no z-loss, this is ŷ − t."""
    return (target_sum + 2 * z_loss * logsumexp) * probability - t


def backprop_outputs(
    probability: Value, shifted_logit: Value, t: Value, label_prob: Value, row_factor: Value, grad_outputs: RowOutputs
) -> Value:
    """Return the sum of ∂output/∂z over the four outputs, weighted by `grad_outputs`. `shifted_logit` is z − m.

    The derivatives are `compute_grad_logit` for the loss, Σq·ŷ − q for the nll, ŷ for the logsumexp, and
    ŷ·(exp_dot / sum_exp − (z − m)) for the entropy.
    """
    return multiply_no_nan(probability, row_factor - grad_outputs.entropy * shifted_logit) - (
        grad_outputs.loss * t + grad_outputs.nll * label_prob
    )


def compute_row_factor(state: SoftmaxState, logsumexp: Value, z_loss: Value, grad_outputs: RowOutputs) -> Value:
    """Return the part of ŷ's coefficient in `backprop_outputs` that is constant within a row."""
    return (
        grad_outputs.loss * compute_grad_logit(1.0, 0.0, state.target_sum, logsumexp, z_loss)
        + grad_outputs.nll * state.label_prob_sum
        + grad_outputs.entropy * (state.exp_dot / state.sum_exp)
        + grad_outputs.logsumexp
    )


def backprop_transform(grad_z: Value, z: Value, row_weight: Value, scale: Value, softcap: Value) -> Value:
    """Return the gradient with respect to Wx + b, times `row_weight`: the backward of `transform_logit`."""
    if softcap > 0:
        grad_z = backprop_softcap(grad_z, z, softcap)
    return grad_z * (row_weight * scale)


def backprop_softcap(grad_z: Value, z: Value, softcap: Value) -> Value:
    return grad_z * (1 + z * (-1 / softcap / softcap) * z)  # 1 − tanh²


def compute_grad_scales(grad_z: Value, unscaled_logit: Value, z: Value, scales: LogitScales) -> LogitScales:
    """Return one logit's contribution to the gradient of `scales`."""
    grad_scale = compute_grad_logit_scale(grad_z, unscaled_logit)
    grad_softcap = grad_scale  # a placeholder, unused without a cap
    if scales.softcap > 0:
        capped_grad = compute_capped_grad_scales(grad_z, unscaled_logit, z, scales)
        grad_scale = capped_grad.logit_scale
        grad_softcap = capped_grad.softcap
    return LogitScales(logit_scale=grad_scale, softcap=grad_softcap)


def compute_grad_logit_scale(grad_z: Value, unscaled_logit: Value) -> Value:
    return grad_z * where(unscaled_logit == -float("inf"), 0.0, unscaled_logit)  # −inf (masked) has no gradient


def compute_capped_grad_scales(grad_z: Value, unscaled_logit: Value, z: Value, scales: LogitScales) -> LogitScales:
    inverse_softcap = 1 / scales.softcap
    # 1 − tanh² is factorised, so that it is exactly 0 for a class whose logit was masked with −inf or −1e9.
    grad_scale = (
        grad_z
        * multiply_no_nan((scales.softcap - z) * (scales.softcap + z), unscaled_logit)
        * (inverse_softcap * inverse_softcap)
    )
    return LogitScales(logit_scale=grad_scale, softcap=(grad_z * z - grad_scale * scales.logit_scale) * inverse_softcap)


def compute_grad_label_prob(log_probability: Value, class_weight: Value, smoothing: Value) -> Value:
    """Return ∂loss/∂q, for a soft target that requires a gradient."""
    return log_probability * (class_weight * (smoothing - 1))


# The divergence between a student's ŷ and a teacher's q, through their mixture M = β·q + (1 − β)·ŷ. The teacher's
# softmax replaces the label as the target q:
#
#     KL(q‖ŷ) if β = 0        β·KL(q‖M) + (1 − β)·KL(ŷ‖M)        KL(ŷ‖q) if β = 1
#
# Each model whose weight in M is below 1 contributes one weighted KL(model‖M). That term is computed as the sum of
# probability·u over the classes, where u is the weighted log ratio from `compute_log_ratios`.


class ClassProbability(NamedTuple):
    """The probability that the student or the teacher gives to one class."""

    probability: Value
    log_probability: Value
    mixture_weight: Value  # in M: β for the teacher, and 1 − β for the student


class StudentTeacherPair(NamedTuple):
    student: Value
    teacher: Value


def compute_log_ratios(student: ClassProbability, teacher: ClassProbability, epsilon: Value) -> StudentTeacherPair:
    """Return each model's u: log(probability / M), times the weight of its KL term. `epsilon` keeps M above 0."""
    student_ratio = student.log_probability - teacher.log_probability
    teacher_ratio = teacher.log_probability - student.log_probability
    if student.mixture_weight > 0 and teacher.mixture_weight > 0:
        log_mixture = log(
            student.mixture_weight * student.probability + (teacher.mixture_weight * teacher.probability + epsilon)
        )
        student_ratio = student.mixture_weight * (student.log_probability - log_mixture)
        teacher_ratio = teacher.mixture_weight * (teacher.log_probability - log_mixture)
    return StudentTeacherPair(student=student_ratio, teacher=teacher_ratio)


def compute_one_sided_kl(state: SoftmaxState, other_state: SoftmaxState, logit_gap: Value) -> Value:
    """Return KL(model‖other model), for `logit_gap` = Σ exp(z − max z)·(z − the other model's z).

    `logit_gap` is accumulated together with the states, so β = 0 and β = 1 need one pass fewer than other values of β.
    """
    return (logit_gap / state.sum_exp - (state.max_logit - other_state.max_logit)) - (
        log(state.sum_exp) - log(other_state.sum_exp)
    )


def compute_divergence_grad(
    model: ClassProbability, other_model: ClassProbability, log_ratio: Value, kl: Value
) -> Value:
    """Return ∂divergence/∂z for `model`, whose u is `log_ratio` and whose `kl` is Σ probability·u."""
    grad_z = model.probability - other_model.probability  # for KL(other‖model): ŷ − t, with t = `other_model`
    if other_model.mixture_weight > 0:
        # If only the other model gives a class a logit of −inf, the KL is infinite for any z, so the gradient is 0.
        grad_z = multiply_no_nan(where(kl == float("inf"), 0.0, model.probability), log_ratio - kl)
    return grad_z


# Merging the states of several ranges of classes: shards or blocks.


def merge_states(a: SoftmaxState, b: SoftmaxState) -> SoftmaxState:
    """Return the state of the union of two disjoint ranges of classes."""
    max_logit = maximum(a.max_logit, b.max_logit)
    return add_states(rescale_to_max(a, max_logit), rescale_to_max(b, max_logit))


def add_states(a: SoftmaxState, b: SoftmaxState) -> SoftmaxState:
    """Merge two states that have the same `max_logit`."""
    return SoftmaxState(
        max_logit=a.max_logit,
        sum_exp=a.sum_exp + b.sum_exp,
        exp_dot=a.exp_dot + b.exp_dot,
        target_sum=a.target_sum + b.target_sum,
        target_dot=a.target_dot + b.target_dot,
        label_prob_sum=a.label_prob_sum + b.label_prob_sum,
        label_dot=a.label_dot + b.label_dot,
    )


def rescale_to_max(state: SoftmaxState, max_logit: Value) -> SoftmaxState:
    """Return `state` with its sums taken relative to `max_logit`, which is at least `state.max_logit`."""
    shift = state.max_logit - max_logit
    rescale = exp(shift)
    return SoftmaxState(
        max_logit=max_logit,
        sum_exp=rescale * state.sum_exp,
        exp_dot=multiply_no_nan(rescale, state.exp_dot + state.sum_exp * shift),
        target_sum=state.target_sum,
        target_dot=state.target_dot + multiply_no_nan(state.target_sum, shift),
        label_prob_sum=state.label_prob_sum,
        label_dot=state.label_dot + multiply_no_nan(state.label_prob_sum, shift),
    )


def multiply_no_nan(weight: Value, value: Value) -> Value:
    """Return weight·value, or 0 where `weight` is 0, so that a class that is masked by −inf gives no NaN."""
    return weight * where(weight == 0, 0.0, value)


def rank_nan_last(ranks: RowRanks, state: SoftmaxState, class_count: Value) -> RowRanks:
    """Return `ranks` with `target_rank` K − 1 where the softmax is NaN. Comparisons with NaN would give rank 0."""
    is_nan = state.sum_exp != state.sum_exp
    return RowRanks(prediction=ranks.prediction, target_rank=where(is_nan, class_count - 1, ranks.target_rank))


# Labels and ignored rows.


def is_invalid_label(label: Value, class_count: Value, ignore_index: Value) -> Value:
    return ((label < 0) | (label >= class_count)) & (label != ignore_index)


def make_ignored_state() -> SoftmaxState:
    """Return a state whose outputs are all 0."""
    return SoftmaxState(
        max_logit=0.0, sum_exp=1.0, exp_dot=0.0, target_sum=0.0, target_dot=0.0, label_prob_sum=0.0, label_dot=0.0
    )


def make_ignored_ranks() -> RowRanks:
    return RowRanks(prediction=-1, target_rank=-1)


def mask_ignored_state(state: SoftmaxState, is_valid: Value) -> SoftmaxState:
    ignored = make_ignored_state()
    return SoftmaxState(
        max_logit=where(is_valid, state.max_logit, ignored.max_logit),
        sum_exp=where(is_valid, state.sum_exp, ignored.sum_exp),
        exp_dot=where(is_valid, state.exp_dot, ignored.exp_dot),
        target_sum=where(is_valid, state.target_sum, ignored.target_sum),
        target_dot=where(is_valid, state.target_dot, ignored.target_dot),
        label_prob_sum=where(is_valid, state.label_prob_sum, ignored.label_prob_sum),
        label_dot=where(is_valid, state.label_dot, ignored.label_dot),
    )


def mask_ignored_ranks(ranks: RowRanks, is_valid: Value) -> RowRanks:
    ignored = make_ignored_ranks()
    return RowRanks(
        prediction=where(is_valid, ranks.prediction, ignored.prediction),
        target_rank=where(is_valid, ranks.target_rank, ignored.target_rank),
    )
