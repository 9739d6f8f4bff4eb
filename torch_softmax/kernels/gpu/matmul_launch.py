"""Allocates the buffers of the kernels in matmul_softmax.py and matmul_gradients.py, and launches those kernels."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...runtime.integers import ceil_div
from ...runtime.records import RANK_COLUMNS, STATE_COLUMNS, ClassShard, LossOptions, RowKernelArgs
from ...runtime.row_outputs import PartialStates
from . import tuning
from .class_lists import ExclusionKeys
from .common import GpuKernelArgs
from .launcher import KernelConfig, KernelLauncher, make_kernel_args, use_device_of
from .matmul_gradients import (
    GradientTerms,
    grad_logits_kernel,
    gradient_terms_kernel,
    input_gradient_kernel,
    label_flags_kernel,
    weight_gradient_kernel,
)
from .matmul_plan import MIN_TILE_SIZE, LaunchPlan, plan_launch
from .matmul_softmax import (
    SCALE_SUMS_STRIDE,
    SUMMARY_STRIDE,
    PartialBuffers,
    label_logits_kernel,
    merge_splits_kernel,
    partial_softmax_kernel,
)
from .matmul_tiles import MatmulArgs, split_operand_kernel
from .row_launch import ensure_aligned

FEATURE_MULTIPLE = 8  # so that rows of 16-bit values are 16-byte aligned
SPLIT_BLOCK_SIZE = 2048
LAST_EXCLUSION_KEY = 2**62
SMALL_BLOCK_ROWS = 16  # for the kernels that only read and write (n, D) tensors
TERMS_BLOCK_ROWS = 256  # a multiple of every tile's rows, because `weight_gradient_kernel` loads the terms unmasked


class Operands(NamedTuple):
    """x and W in the layout that the kernels require, with the other arguments of a launch."""

    x: Tensor  # contiguous and aligned, with columns of zeros appended if D is not a multiple of `FEATURE_MULTIPLE`
    weight: Tensor
    x_parts: Tensor  # (parts, n, D); see matmul_tiles.py
    weight_parts: Tensor
    row_args: RowKernelArgs
    options: LossOptions

    def make_kernel_args(self, **replacements: Any) -> GpuKernelArgs:
        """Return the kernel argument for `row_args`, with `replacements` for some of its fields."""
        row_args = self.row_args._replace(exclude=None, **replacements)  # these kernels take `ExclusionKeys` instead
        return make_kernel_args(row_args, self.options, self.x.dtype, len(self.weight))

    def plan_launch(self, kernel: str, *, extra_pressure: int = 0) -> LaunchPlan:
        extra_pressure += self.row_args.exclude is not None
        extra_pressure += self.row_args.class_weight is not None and self.options.label_smoothing > 0
        return plan_launch(kernel, self.x, len(self.weight), self.options, extra_pressure=extra_pressure)

    def select_rows(self, rows: slice) -> "Operands":
        x_parts = self.x_parts[:, rows].contiguous()
        return self._replace(x=self.x[rows], x_parts=x_parts, row_args=self.row_args.select_rows(rows))

    def reuse_state(self) -> "Operands":
        """Return the operands for the gradient kernels, after `compute_softmax` has filled `row_args.state`."""
        return self._replace(row_args=self.row_args._replace(saved_state=self.row_args.state))


class SoftmaxSums(NamedTuple):
    summary: Tensor | None  # each row's `RowSummary` and `ScaleSums`
    weighted_sum: Tensor | None  # (n, D) float32; see `RowSums`


def make_operands(x: Tensor, weight: Tensor, row_args: RowKernelArgs, options: LossOptions) -> Operands:
    """Return the operands for `x` and `weight`, which have the same dtype. `row_args` describes their rows."""
    x, weight = _align_rows(x), _align_rows(weight)
    return Operands(x, weight, _split_into_parts(x), _split_into_parts(weight), row_args, options)


def _align_rows(matrix: Tensor) -> Tensor:
    padding = -matrix.shape[1] % FEATURE_MULTIPLE
    return ensure_aligned((F.pad(matrix, (0, padding)) if padding else matrix).contiguous())


def _split_into_parts(matrix: Tensor) -> Tensor:
    if matrix.itemsize == 2:
        return matrix[None]
    # Two parts take half as many matmuls as three, and are still more precise than TF32.
    part_count = 2 if torch.backends.cuda.matmul.fp32_precision == "tf32" else 3
    parts = matrix.new_empty((part_count, *matrix.shape), dtype=torch.bfloat16)
    config = KernelConfig(split_operand_kernel, {"PART_COUNT": part_count, "BLOCK_SIZE": SPLIT_BLOCK_SIZE}, {})
    with use_device_of(matrix):
        block_count = ceil_div(matrix.numel(), SPLIT_BLOCK_SIZE)
        KernelLauncher()("split", config, block_count, values_ptr=matrix, parts_ptr=parts, size=matrix.numel())
    return parts


def compute_softmax(
    operands: Operands,
    shard: ClassShard | None,
    *,
    needs_summary: bool = False,
    needs_scale_sums: bool = False,
    needs_weighted_sum: bool = False,
    exps: Tensor | None = None,
) -> SoftmaxSums:
    """Fill the output buffers of `operands.row_args`, merging the states of all shards, and return the requested sums.

    Args:
        exps: a buffer from `memory.allocate_logits`, for the exponentials that `partial_softmax_kernel` describes.
    """
    x, row_args = operands.x, operands.row_args
    row_count, feature_count = x.shape
    plan = operands.plan_launch("softmax", extra_pressure=row_args.needs_full_state + needs_scale_sums)
    label_logits = _compute_label_logits(operands, plan, shard)

    def allocate(*shape: int, is_needed: bool = True, dtype: torch.dtype = torch.float32) -> Tensor | None:
        return x.new_empty(shape, dtype=dtype) if is_needed else None

    partial_shape = plan.split_count, row_count
    partials = PartialBuffers(
        state_ptr=allocate(*partial_shape, len(STATE_COLUMNS)),
        ranks_ptr=allocate(*partial_shape, len(RANK_COLUMNS), is_needed=row_args.ranks is not None, dtype=torch.int32),
        scale_sums_ptr=allocate(*partial_shape, SCALE_SUMS_STRIDE.value, is_needed=needs_scale_sums),
        weighted_sum_ptr=allocate(*partial_shape, feature_count, is_needed=needs_weighted_sum),
    )
    _launch_tiled(
        partial_softmax_kernel,
        operands,
        plan,
        args=operands.make_kernel_args(label_logits=label_logits),
        exclusions=_make_exclusion_keys(operands, is_by_class=False),
        partials=partials,
        exps_ptr=exps,
        exps_stride=0 if exps is None else exps.stride(0),
        exps_descriptor=None if exps is None else _make_descriptor(exps, plan.tiles.rows, plan.tiles.classes),
    )

    sums = SoftmaxSums(
        summary=allocate(row_count, SUMMARY_STRIDE.value, is_needed=needs_summary),
        weighted_sum=allocate(row_count, feature_count, is_needed=needs_weighted_sum),
    )
    shard_states = None if shard is None else PartialStates(row_args, like=label_logits, capacity=1)
    if shard_states is not None:
        operands = operands._replace(row_args=shard_states.add_class_range(row_args))
    _launch_tiled(
        merge_splits_kernel,
        operands,
        plan.for_row_blocks(row_count, SMALL_BLOCK_ROWS),
        args=operands.make_kernel_args(label_logits=label_logits),
        partials=partials,
        summary_ptr=sums.summary,
        weighted_sum_ptr=sums.weighted_sum,
    )
    if shard_states is not None:
        shard_states.merge_and_store(operands.options, shard)
    return sums


def compute_gradient_terms(operands: Operands, summary: Tensor, exps: Tensor | None = None) -> GradientTerms:
    """Return the rows' `GradientTerms`, padded to whole tiles, and fill the gradient buffers of `operands.row_args`.

    If `exps` from `compute_softmax` is given, complete it, so that `exp_scale` times its entries is the whole gradient
    apart from the smoothing term.
    """
    x = operands.x
    block_count = ceil_div(len(x), TERMS_BLOCK_ROWS)
    buffer = x.new_empty((len(GradientTerms._fields), block_count * TERMS_BLOCK_ROWS), dtype=torch.float32)
    terms = GradientTerms._make(buffer.unbind())
    terms = terms._replace(
        label_column=terms.label_column.view(torch.int32), needs_recompute=terms.needs_recompute.view(torch.int32)
    )
    with use_device_of(x):
        KernelLauncher()(
            "terms",
            KernelConfig(gradient_terms_kernel, {"BLOCK_ROWS": TERMS_BLOCK_ROWS}, {"num_warps": 8}),
            block_count,
            args=operands.make_kernel_args(),
            row_count=len(x),
            summary_ptr=summary,
            terms=terms,
            exps_ptr=exps,
            exps_stride=0 if exps is None else exps.stride(0),
        )
    if exps is not None:
        row_args = operands.row_args._replace(grad_scales=None, grad_label_offset=None)  # these are complete
        compute_grad_logits(operands._replace(row_args=row_args), exps, row_flags=terms.needs_recompute)
    return terms


def compute_input_gradient(
    operands: Operands, terms: GradientTerms, weighted_sum: Tensor, smoothing_sum: Tensor | None, dx: Tensor
) -> None:
    """Fill `dx`, which is contiguous. `input_gradient_kernel` describes the other arguments."""
    plan = operands.plan_launch("softmax")
    _launch_tiled(
        input_gradient_kernel,
        operands,
        plan.for_row_blocks(len(dx), SMALL_BLOCK_ROWS),
        terms=terms,
        weight_ptr=operands.weight,
        weighted_sum_ptr=weighted_sum,
        smoothing_sum_ptr=smoothing_sum,
        dx_ptr=dx,
    )


def compute_weight_gradients(operands: Operands, terms: GradientTerms, dw: Tensor | None, db: Tensor | None) -> None:
    """Fill `dw` and `db`, which are contiguous. The ignored rows of `operands.x` must be zeros."""
    plan = operands.plan_launch("dw")

    def allocate_partials(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or plan.split_count == 1:
            return gradient
        return gradient.new_empty((plan.split_count, *gradient.shape), dtype=torch.float32)

    partial_dw, partial_db = allocate_partials(dw), allocate_partials(db)
    flags_plan = plan.for_row_blocks(len(operands.x), plan.tiles.rows)
    label_flags = operands.x.new_zeros((plan.block_count, flags_plan.block_count), dtype=torch.int8)
    _launch_tiled(label_flags_kernel, operands, flags_plan, terms=terms, label_flags_ptr=label_flags)
    _launch_tiled(
        weight_gradient_kernel,
        operands,
        plan,
        args=operands.make_kernel_args(),
        exclusions=_make_exclusion_keys(operands, is_by_class=True),
        terms=terms,
        label_flags_ptr=label_flags,
        loss_scale_ptr=_compute_loss_scale(terms) if operands.x.dtype == torch.float16 else None,
        dw_ptr=partial_dw,
        db_ptr=partial_db,
    )
    for gradient, partials in (dw, partial_dw), (db, partial_db):
        if gradient is not None and partials is not None and partials is not gradient:
            gradient.copy_(partials.sum(0))


def compute_grad_logits(operands: Operands, grad_logits: Tensor, row_flags: Tensor | None = None) -> None:
    """Fill `grad_logits` and the gradient buffers of `operands.row_args`, from `row_args.saved_state`.

    Args:
        grad_logits: a buffer from `memory.allocate_logits`, or a view of its first rows and columns.
        row_flags: int32, nonzero for the rows to fill. The default is every row.
    """
    grad_scales = operands.row_args.grad_scales
    plan = operands.plan_launch("softmax", extra_pressure=1 + (grad_scales is not None))
    partial_grad_scales = None if grad_scales is None else grad_scales.new_zeros((plan.split_count, *grad_scales.shape))
    descriptor = _make_descriptor(grad_logits, plan.tiles.rows, plan.tiles.classes) if row_flags is None else None
    _launch_tiled(
        grad_logits_kernel,
        operands,
        plan,
        args=operands.make_kernel_args(grad_scales=partial_grad_scales),
        exclusions=_make_exclusion_keys(operands, is_by_class=False),
        grad_logits_ptr=grad_logits,
        row_stride=grad_logits.stride(0),
        grad_logits_descriptor=descriptor,
        row_flags_ptr=row_flags,
    )
    if grad_scales is not None and partial_grad_scales is not None:
        torch.sum(partial_grad_scales, 0, out=grad_scales)


def _compute_label_logits(operands: Operands, plan: LaunchPlan, shard: ClassShard | None) -> Tensor:
    """Return each label's Wx + b, from whichever shard has that class."""
    label_logits = operands.x.new_empty(len(operands.x), dtype=torch.float32)
    # Use the smallest tile for which Triton selects the same tensor core instructions as for the other logits.
    tile_size = 64 if _has_tma(operands.x.device) else MIN_TILE_SIZE
    _launch_tiled(
        label_logits_kernel,
        operands,
        plan.for_row_blocks(len(label_logits), tile_size),
        args=operands.make_kernel_args(label_logits=label_logits),
    )
    return label_logits if shard is None else shard.all_gather(label_logits).sum(0)


def _compute_loss_scale(terms: GradientTerms) -> Tensor:
    """Return the power of two that scales the largest entry of ŷ − t to about 2¹⁰."""
    bound = torch.stack([terms.exp_scale, terms.label_grad, terms.smoothing_scale]).abs_().amax()
    return torch.exp2(10 - bound.log2().ceil().clamp(-100, 100))


def _make_exclusion_keys(operands: Operands, *, is_by_class: bool) -> ExclusionKeys | None:
    """Return the keys of `row_args.exclude`, in which i is the class if `is_by_class`, and otherwise the row."""
    exclude, column_count = operands.row_args.exclude, len(operands.weight)
    if exclude is None:
        return None
    rows = torch.arange(len(exclude), device=exclude.device)[:, None]
    columns = (exclude - operands.row_args.first_class).clamp_(-1, column_count)
    stride = (len(exclude) if is_by_class else column_count) + 2
    if is_by_class:
        keys = torch.where(columns < column_count, columns * stride + rows, LAST_EXCLUSION_KEY).flatten().sort().values
    else:  # each row of `exclude` is ascending already
        keys = (rows * stride + columns).flatten()
    keys = torch.cat([keys, keys.new_full((1,), LAST_EXCLUSION_KEY)])
    return ExclusionKeys(keys, len(keys), stride)


def _has_tma(device: torch.device) -> bool:
    return tuning.get_gpu_properties(device).capability >= (9, 0)


def _make_descriptor(matrix: Tensor, *tile_shape: int) -> TensorDescriptor | None:
    """Return a descriptor for tiles of `matrix`, or None if the GPU has no TMA, without which it would be slower."""
    if not _has_tma(matrix.device) or len(matrix) == 0:
        return None
    return TensorDescriptor.from_tensor(matrix, list(tile_shape))


def _launch_tiled(kernel: Any, operands: Operands, plan: LaunchPlan, **arguments: Any) -> None:
    x, tiles = operands.x, plan.tiles
    matmul = MatmulArgs(
        x_ptr=operands.x_parts,
        weight_ptr=operands.weight_parts,
        row_count=len(x),
        column_count=len(operands.weight),
        split_size=plan.split_size,
        feature_count=tl.constexpr(x.shape[1]),
        block_rows=tl.constexpr(tiles.rows),
        block_classes=tl.constexpr(tiles.classes),
        block_features=tl.constexpr(tiles.features),
        part_count=tl.constexpr(len(operands.x_parts)),
    )
    if "x_descriptor" in kernel.arg_names:
        arguments["x_descriptor"] = _make_descriptor(operands.x_parts.flatten(0, 1), tiles.rows, tiles.features)
        arguments["weight_descriptor"] = _make_descriptor(
            operands.weight_parts.flatten(0, 1), tiles.classes, tiles.features
        )
    config = KernelConfig(kernel, constants={}, options={"num_warps": tiles.warps, "num_stages": tiles.stages})
    with use_device_of(x):
        KernelLauncher()("matmul", config, plan.block_count * plan.split_count, matmul=matmul, **arguments)
