"""A two-layer network in float64, its inputs and labels, and helpers that compare a fused copy with the original."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import torch_softmax as ts

B, T, K = 3, 5, 37  # batch size, sequence length, class count
_GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(B, T, 6, generator=_GENERATOR, dtype=torch.float64)
Y = torch.randint(K, (B, T), generator=_GENERATOR)
MASKED_Y = Y.masked_fill(Y % 3 == 0, -100)
SOFT_TARGETS = torch.rand(B, T, K, generator=_GENERATOR, dtype=torch.float64).softmax(-1)
PER_CLASS_VALUES = torch.rand(K, generator=_GENERATOR, dtype=torch.float64)


class SmallNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 8)
        self.head = nn.Linear(8, K)
        # `forward` does not use these two; tests apply them to the logits.
        self.scale = nn.Parameter(torch.tensor(1.3))
        self.extra_bias = nn.Parameter(torch.randn(K))

    def forward(self, x):
        return self.head(self.body(x).tanh())


def make_model_pair():
    """Return a new `SmallNet` and a fused copy of it."""
    original = SmallNet().double()
    return original, ts.fuse(copy.deepcopy(original))


def compute_flat_loss(z, y=MASKED_Y, **options):
    """Return the cross-entropy of the logits `z`, with the batch and sequence dimensions flattened."""
    return F.cross_entropy(z.reshape(-1, z.shape[-1]), y.flatten(0, 1), **options)


def compute_outputs_and_gradients(model, logits_function):
    """Return one list with the outputs of `logits_function(model(X), model)`, followed by the parameters' gradients.

    The gradients are those of a weighted sum of the differentiable outputs. The weights are 1, 2, 3, ..., so that each
    element of an output gets a different gradient. Parameters without a gradient are omitted.
    """
    model.zero_grad()
    outputs = logits_function(model(X), model)
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    weighted_sums = [
        (output * torch.arange(1, output.numel() + 1).view(output.shape)).sum()
        for output in outputs
        if output.requires_grad
    ]
    if weighted_sums:
        sum(weighted_sums).backward()
    return [*outputs, *(parameter.grad for parameter in model.parameters() if parameter.grad is not None)]


def assert_same_results(actual, expected):
    """Assert that two lists of tensors have the same metadata, and the same values up to float64 rounding."""
    assert [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in actual] == [
        (tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in expected
    ]
    for actual_tensor, expected_tensor in zip(actual, expected):
        torch.testing.assert_close(actual_tensor, expected_tensor, rtol=1e-9, atol=1e-12)


def compute_smoothed_loss(logits, labels):
    """Return the label-smoothed loss as timm computes it, by `log_softmax`, `gather` and `mean`."""
    log_probs = logits.log_softmax(-1)
    return (-0.9 * log_probs.gather(-1, labels[..., None])[..., 0] - 0.1 * log_probs.mean(-1)).mean()
