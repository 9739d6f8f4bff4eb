"""Typical calls with log-probabilities, divergences, trainable scales and margins, each with its reference."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import torch_softmax as ts

from . import losses
from .inputs import make_inputs


def compute_stacked_log_probs(**arguments):
    """Return the three differentiable outputs of `linear_log_probs`, stacked as by `losses.compute_log_probs`."""
    outputs = ts.linear_log_probs(**arguments)
    has_several_targets = outputs.log_prob.ndim > outputs.entropy.ndim
    log_probs = outputs.log_prob.unbind(-1) if has_several_targets else [outputs.log_prob]
    return torch.stack([*log_probs, outputs.entropy, outputs.logsumexp])


def make_trainable_scalar(value, dtype):
    return torch.tensor(value, dtype=torch.promote_types(dtype, torch.float32), requires_grad=True)


def make_labeled_inputs(row_count, feature_count, class_count, dtype):
    """Return the keyword tensors of a call with labels. Rows 1, 4, 7, ... are ignored."""
    arguments = make_inputs(row_count, feature_count, class_count, dtype)._asdict()
    arguments["target"][1::3] = -100
    return arguments


def make_class_lists(row_count, class_count, list_size, *, padding):
    """Return random classes with shape (row_count, list_size), in which about a fifth of the entries are `padding`."""
    classes = torch.randint(class_count, (row_count, list_size))
    return classes.where(torch.rand(row_count, list_size) < 0.8, padding)


def make_inputs_with_exclude(row_count, feature_count, class_count, dtype):
    """Add an `exclude` to `make_labeled_inputs`. In row 0 it includes the label."""
    arguments = make_labeled_inputs(row_count, feature_count, class_count, dtype)
    arguments["exclude"] = make_class_lists(row_count, class_count, 9, padding=-1)
    arguments["exclude"][:1, 0] = arguments["target"][:1]
    return arguments


def make_inputs_with_several_targets(row_count, feature_count, class_count, dtype):
    """Add three targets to each row of `make_inputs_with_exclude` that is not ignored. Row 0 has a duplicate."""
    arguments = make_inputs_with_exclude(row_count, feature_count, class_count, dtype)
    labels = arguments["target"][:, None]
    other_targets = make_class_lists(row_count, class_count, 3, padding=-100).where(labels >= 0, -100)
    other_targets[:1, :1] = labels[:1]
    return arguments | {"target": torch.cat([other_targets, labels], 1)}


def make_teacher_inputs(row_count, feature_count, class_count, dtype):
    """Return the keyword tensors of `linear_divergence`. Rows 1, 4, 7, ... are masked."""
    student = make_inputs(row_count, feature_count, class_count, dtype)
    teacher = make_inputs(row_count, feature_count + 3, class_count, dtype)
    return dict(
        x=student.x,
        weight=student.weight,
        bias=student.bias,
        teacher_x=teacher.x.detach(),
        teacher_weight=teacher.weight.detach(),
        teacher_bias=teacher.bias.detach(),
        mask=torch.arange(row_count) % 3 != 1,
    )


class FeatureCase(NamedTuple):
    """A public function, its reference, and one set of options for both."""

    name: str
    function: Callable
    reference: Callable
    make_tensors: Callable  # returns the keyword tensors for (row_count, feature_count, class_count, dtype)
    options: dict = {}  # keyword arguments that are passed unchanged
    trainable_options: dict = {}  # numbers that are passed as scalar tensors that require gradients
    has_label_offset: bool = False

    def __str__(self):
        return self.name

    def make_arguments(self, row_count=8, feature_count=20, class_count=15, dtype=torch.float32):
        """Return random keyword arguments for `function` and `reference`."""
        arguments = self.make_tensors(row_count, feature_count, class_count, dtype) | self.options
        arguments |= {name: make_trainable_scalar(value, dtype) for name, value in self.trainable_options.items()}
        if self.has_label_offset:
            arguments["label_offset"] = (2 * torch.randn(row_count)).to(dtype).requires_grad_()
        return arguments

    def bind_backend(self, backend_config, **overrides):
        """Return a wrapper, with CPU inputs and outputs, that calls `function` as `backend_config` specifies."""
        settings = {"backend": backend_config.backend, "chunk_size": backend_config.chunk_size} | overrides

        def call_on_device(**arguments):
            device_arguments = {name: backend_config.to_device(value) for name, value in arguments.items()}
            return self.function(**device_arguments, **settings).cpu()

        return call_on_device

    def assert_matches_reference(self, backend_config, arguments, *, dtype=None, **overrides):
        """Assert that the result and every gradient match the reference, for a random `grad_output`."""
        grad_output = torch.randn(self.reference(**losses.to_float64(arguments)).shape)
        actual = losses.differentiate_call(self.bind_backend(backend_config, **overrides), arguments, grad_output)
        losses.assert_within_rounding_error(actual, self.reference, arguments, grad_output, dtype)


# (function, reference, make_tensors)
_LOG_PROBS = compute_stacked_log_probs, losses.compute_log_probs, make_labeled_inputs
_DIVERGENCE = ts.linear_divergence, losses.compute_divergence, make_teacher_inputs
_CROSS_ENTROPY = ts.linear_cross_entropy, losses.compute_cross_entropy, make_labeled_inputs

LOG_PROBS = FeatureCase("log_probs", *_LOG_PROBS, options=dict(temperature=0.8, logit_scale=1.1))
TRAINABLE_TEMPERATURE = FeatureCase(
    "trainable_temperature",
    *_LOG_PROBS,
    options=dict(softcap=3.0),
    trainable_options=dict(temperature=0.8, logit_scale=1.1),
)
FORWARD_KL = FeatureCase("forward_kl", *_DIVERGENCE, options=dict(temperature=1.5))
REVERSE_KL = FeatureCase("reverse_kl", *_DIVERGENCE, options=dict(beta=1.0, reduction="none"))
MIXTURE = FeatureCase(
    "mixture",
    *_DIVERGENCE,
    options=dict(beta=0.3, softcap=3.0, teacher_softcap=4.0, teacher_logit_scale=1.2),
    trainable_options=dict(temperature=1.3, logit_scale=0.9),
)
TRAINABLE_SCALE = FeatureCase("trainable_scale", *_CROSS_ENTROPY, trainable_options=dict(logit_scale=1.4))
MARGIN = FeatureCase("margin", *_CROSS_ENTROPY, options=dict(logit_scale=1.5), has_label_offset=True)
MARGIN_WITH_ALL_OPTIONS = FeatureCase(
    "margin_with_all_options",
    *_CROSS_ENTROPY,
    options=dict(softcap=3.0, label_smoothing=0.1, z_loss=0.01, reduction="none"),
    trainable_options=dict(logit_scale=1.4),
    has_label_offset=True,
)
EXCLUDE = FeatureCase(
    "exclude",
    ts.linear_cross_entropy,
    losses.compute_cross_entropy,
    make_inputs_with_exclude,
    options=dict(softcap=3.0, z_loss=0.01),
    trainable_options=dict(logit_scale=1.4),
)
SEVERAL_TARGETS = FeatureCase(
    "several_targets",
    compute_stacked_log_probs,
    losses.compute_log_probs,
    make_inputs_with_several_targets,
    options=dict(softcap=3.0),
    trainable_options=dict(temperature=0.8),
)
FEATURE_CASES = [
    LOG_PROBS,
    TRAINABLE_TEMPERATURE,
    FORWARD_KL,
    REVERSE_KL,
    MIXTURE,
    TRAINABLE_SCALE,
    MARGIN,
    MARGIN_WITH_ALL_OPTIONS,
    EXCLUDE,
    SEVERAL_TARGETS,
]
