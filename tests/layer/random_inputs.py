"""Random sizes, memory layouts and options for the randomised tests. `rng` is a `random.Random`."""

import math

import torch


def sample_size(rng, min_size, max_size):
    """Return a log-uniform random integer."""
    return round(2 ** rng.uniform(math.log2(min_size), math.log2(max_size)))


def make_random_leaf(rng, tensor):
    """Return a leaf with the values of `tensor`, in one of four memory layouts.

    If `tensor` requires a gradient, the leaf requires one with probability 0.7.
    """
    contiguous = tensor.detach()
    row_strided = contiguous.repeat_interleave(2, dim=0)[::2]
    padded = torch.cat([contiguous, contiguous], dim=-1)[..., : contiguous.shape[-1]]
    column_major = contiguous.t().contiguous().t()
    leaf = rng.choice([contiguous, row_strided, padded, column_major])
    if tensor.requires_grad:
        leaf.requires_grad = rng.random() < 0.7
    return leaf


def sample_options(rng, class_count):
    """Return a random subset of the options of `linear_cross_entropy`, with random values."""
    candidates = {
        "class_weight": torch.rand(class_count, dtype=torch.float64) + 0.1,
        "label_smoothing": rng.random(),
        "logit_scale": rng.uniform(-1.5, 1.5),
        "softcap": rng.uniform(1, 30),
        "z_loss": rng.random() / 100,
        "reduction": rng.choice(["sum", "none"]),
    }
    return {name: value for name, value in candidates.items() if rng.random() < 0.4}
