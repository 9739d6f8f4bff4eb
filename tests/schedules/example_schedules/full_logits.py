"""A minimal schedule, which `test_selection.py` adds to the package as a contributor would."""

import torch
import torch.nn.functional as F

from torch_softmax.runtime import labels
from torch_softmax.runtime.records import Gradients, LossOptions, LossResult
from torch_softmax.schedules.base import Schedule, has_only_basic_options, make_uniform_precision


class FullLogits(Schedule):
    """Materialises all the logits at once, and never defers the gradients."""

    @classmethod
    def supports(cls, inputs, spec):
        has_default_options = spec.options._replace(backend=None) == LossOptions() and inputs.class_weight is None
        is_float32_head = inputs.weight is not None and spec.dtype == torch.float32
        is_hard_label_loss = inputs.target.ndim == 1 and not spec.returns_stats
        return has_default_options and is_float32_head and is_hard_label_loss and has_only_basic_options(inputs, spec)

    def select_precision(self, inputs):
        return make_uniform_precision(torch.float32)

    def _run(self, inputs, grad_output, saved, row_indices):
        if row_indices is not None:
            inputs = inputs.select_rows(row_indices)
        divisor = labels.select_all_rows(inputs, self.spec).divisor  # also raises for an out-of-range label
        is_valid = (inputs.target != self.spec.options.ignore_index)[:, None]
        x = inputs.x.where(is_valid, 0)
        logits = F.linear(x, inputs.weight, inputs.bias)
        one_hot = F.one_hot(inputs.target.clamp(min=0), len(inputs.weight))
        row_weight = (1 if grad_output is None else grad_output) / torch.as_tensor(divisor)
        grad_logits = ((logits.softmax(1) - one_hot) * row_weight).where(is_valid, 0)
        needs_grad = self.spec.needs_grad
        gradients = Gradients(
            x=grad_logits @ inputs.weight if needs_grad.x else None,
            weight=grad_logits.T @ x if needs_grad.weight else None,
            bias=grad_logits.sum(0) if needs_grad.bias else None,
        )
        return LossResult(F.cross_entropy(logits, inputs.target), gradients)
