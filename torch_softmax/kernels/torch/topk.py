"""The top-k kernel in torch operators, for any device, dtype and k."""

import torch
from torch import Tensor

from ...runtime.records import LossOptions, RowKernelArgs, TopLogits, get_accumulation_dtype
from .cross_entropy import compute_logit_stages


def update_top_logits(
    top: TopLogits | None, pre_bias_logits: Tensor, k: int, row_args: RowKernelArgs, options: LossOptions
) -> TopLogits:
    """Implement `TopkKernel`."""
    z = compute_logit_stages(pre_bias_logits.to(get_accumulation_dtype(pre_bias_logits.dtype)), row_args, options).z
    values, columns = _select_largest(z, k)
    sum_exp = (z - _get_finite_max(values)).exp_().sum(1)
    block_top = TopLogits(values, columns + row_args.first_class, sum_exp)
    return block_top if top is None else merge_top_logits([top, block_top], k)


def merge_top_logits(results: list[TopLogits], k: int) -> TopLogits:
    """Return the result for the union of disjoint ranges of classes. `results` are in the order of their ranges."""
    values, positions = torch.cat([top.values for top in results], 1).sort(dim=1, descending=True, stable=True)
    indices = torch.cat([top.indices for top in results], 1).gather(1, positions[:, :k])
    max_logit = _get_finite_max(values)
    sums = [top.sum_exp * (_get_finite_max(top.values) - max_logit)[:, 0].exp() for top in results]
    return TopLogits(values[:, :k].contiguous(), indices, torch.stack(sums).sum(0))


def _select_largest(z: Tensor, k: int) -> tuple[Tensor, Tensor]:
    # Unlike `topk`, `max` returns the lowest index on a tie.
    values, columns = z.max(1, keepdim=True) if k == 1 else z.topk(min(k, z.shape[1]))
    return values, columns


def _get_finite_max(values: Tensor) -> Tensor:
    """Return the first column of the sorted `values`. It is kept above −inf, as a range may hold only such logits."""
    return values[:, :1].clamp(min=torch.finfo(values.dtype).min)
