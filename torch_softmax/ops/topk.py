"""The search for each row's k largest logits, which holds one block of rows and classes at a time."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ..kernels.torch import topk as torch_topk
from ..runtime import checks, matmul, memory, storage
from ..runtime.integers import get_balanced_chunk_size
from ..runtime.records import (
    STUDENT,
    ClassShard,
    LossInputs,
    LossOptions,
    LossSpec,
    RowKernelArgs,
    TopkKernel,
    TopLogits,
    get_accumulation_dtype,
    to_contiguous,
)
from ..schedules.sizing import select_chunk_precision
from .class_lists import normalize_exclude
from .dispatch import apply_temperature, is_dtensor

OPERATOR_NAME = "torch_softmax::top_logits"
SCHEMA = (
    "(Tensor x, Tensor? weight, Tensor? bias, SymInt k, Tensor? exclude, Tensor? scales, float logit_scale,"
    " float? softcap, SymInt? chunk_size, str? backend, ScalarType dtype) -> (Tensor, Tensor, Tensor)"
)
MAX_BLOCK_ROWS = 2048  # unless more rows fit in a block with all their classes
# The torch kernel has up to three float32 temporaries for each logit, so a GPU block takes at most 256 MiB in all.
GPU_BLOCK_LOGITS = 2**24
_DEFAULT_OPTIONS = LossOptions()


def dispatch_topk(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, k: int, *, exclude: Tensor | None, options: LossOptions
) -> tuple[Tensor, Tensor]:
    """Return the result of `linear_topk`. If `weight` is None, `x` holds the logits. Only the head has been checked."""
    checks.check_top_count(k, x.shape[-1] if weight is None else weight.shape[0])
    if exclude is not None:
        checks.check_class_list("exclude", exclude, x)
    if is_dtensor(x) or is_dtensor(weight):
        if torch.compiler.is_compiling():
            return torch.compiler.disable(dispatch_topk)(x, weight, bias, k, exclude=exclude, options=options)
        from . import shards  # imported here, since torch.distributed.tensor takes a second to import

        local, shard = shards.to_local(LossInputs(x, weight, bias, target=x, exclude=exclude))
        x, weight, bias, exclude = local.x, local.weight, local.bias, local.exclude
    else:
        shard = None
    options, scales = apply_temperature(x, options, temperature=1.0)
    batch_shape = x.shape[:-1]
    if x.ndim != 2:
        x = x.reshape(math.prod(batch_shape), x.shape[-1])
        exclude = None if exclude is None else exclude.reshape(len(x), exclude.shape[-1])
    top = search_top_logits(x, weight, bias, k, exclude=exclude, options=options, scales=scales, shard=shard)
    if len(batch_shape) == 1:
        return top.probabilities, top.indices
    return top.probabilities.view(*batch_shape, k), top.indices.reshape(*batch_shape, k)


def search_top_logits(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    k: int,
    *,
    exclude: Tensor | None = None,
    options: LossOptions = _DEFAULT_OPTIONS,
    scales: Tensor | None = None,
    shard: ClassShard | None = None,
) -> TopLogits:
    """Return the detached `TopLogits` of the (N, D) features `x` or, if `weight` is None, of the logits `x`.

    Only the values in `exclude` are validated here. Of `options`, only `logit_scale`, `softcap`, `chunk_size` and
    `backend` apply. `scales` is as in `LossInputs`.
    """
    dtype = x.dtype if weight is None else checks.get_logits_dtype(x, weight, bias)
    class_count = (x.shape[1] if weight is None else len(weight)) if shard is None else shard.class_count
    if exclude is not None:
        exclude = normalize_exclude(exclude, kept_classes=None, class_count=class_count)
    with torch.no_grad():
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting() and shard is None:
            arguments = options.logit_scale, options.softcap, options.chunk_size, options.backend, dtype
            return TopLogits(*torch.ops.torch_softmax.top_logits(x, weight, bias, k, exclude, scales, *arguments))
        inputs = LossInputs(x, weight, bias, target=x, scales=scales, exclude=exclude)  # `target` is unused
        top = _search_rows(inputs, k, LossSpec(options, dtype, shard=shard))
        return top if shard is None else _merge_shards(top, k, shard)


def _search_rows(inputs: LossInputs, k: int, spec: LossSpec) -> TopLogits:
    x, weight, options = inputs.x, inputs.weight, spec.options
    is_eager = storage.are_eager_tensors(inputs) and not x.is_meta
    if is_eager and not storage.are_readable(inputs):
        inputs = storage.make_inputs_readable(inputs)
        x, weight = inputs.x, inputs.weight
    backend = kernels.select_backend(options.backend, x) if is_eager else kernels.TORCH_BACKEND
    dtype = get_accumulation_dtype(spec.dtype)
    row_count, class_count = len(x), x.shape[1] if weight is None else len(weight)
    row_args = RowKernelArgs(
        class_count=class_count,
        first_class=0 if spec.shard is None else spec.shard.class_range.start,
        bias=None if inputs.bias is None else to_contiguous(inputs.bias, dtype),
        scales=None if inputs.scales is None else to_contiguous(inputs.scales[STUDENT], dtype),
        exclude=inputs.exclude,
    )
    block_logits = memory.CPU_BLOCK_BYTES // dtype.itemsize if x.is_cpu else GPU_BLOCK_LOGITS
    if options.chunk_size is not None:
        block_logits = min(block_logits, options.chunk_size * class_count)
    max_block_rows = max(1, block_logits // class_count, min(MAX_BLOCK_ROWS, block_logits // k))
    block_rows = get_balanced_chunk_size(row_count, max_chunk_size=max_block_rows)
    block_classes = get_balanced_chunk_size(class_count, max_chunk_size=max(k, block_logits // block_rows))
    compute_block = _make_block_function(inputs, spec, (block_rows, block_classes), is_eager=is_eager)

    def search_classes(kernel: TopkKernel, rows: slice) -> TopLogits | None:
        args = row_args if row_count <= block_rows else row_args.select_rows(rows)
        top = None
        for start in range(0, class_count, block_classes):
            classes = slice(start, start + block_classes)
            block_args = args if class_count <= block_classes else args.select_classes(classes)
            if (top := kernel(top, compute_block(rows, classes), k, block_args, options)) is None:
                return None
        return top

    results = []
    for start in range(0, max(1, row_count), block_rows):
        rows = slice(start, start + block_rows)
        top = None if backend.topk is None else search_classes(backend.topk, rows)
        results.append(top or search_classes(torch_topk.update_top_logits, rows))
    return results[0] if len(results) == 1 else TopLogits._make(map(torch.cat, zip(*results)))  # type: ignore[return-value]


def _make_block_function(
    inputs: LossInputs, spec: LossSpec, block_shape: tuple[int, int], *, is_eager: bool
) -> Callable[[slice, slice], Tensor]:
    """Return a function that gives Wx for ranges of rows and classes. Each result may overwrite the last."""
    x, weight = inputs.x, inputs.weight
    if weight is None:
        return lambda rows, classes: x[rows, classes]
    if not is_eager:
        return lambda rows, classes: F.linear(x[rows].to(spec.dtype), weight[classes].to(spec.dtype))

    backend = kernels.select_backend(spec.options.backend, x)
    precision = select_chunk_precision(inputs, spec, backend.name)
    buffer = memory.allocate_logits(*block_shape, precision.logits, like=x)

    def compute_block(rows: slice, classes: slice) -> Tensor:
        x_block, weight_block = x[rows].to(precision.operands), weight[classes].to(precision.operands)
        logits = buffer[: len(x_block), : len(weight_block)]
        matmul.compute_logits(backend.matmul, logits, x_block, weight_block)
        return logits

    return compute_block


def _merge_shards(top: TopLogits, k: int, shard: ClassShard) -> TopLogits:
    padding = 0, k - top.values.shape[1]  # a shard may have fewer than k classes
    values = shard.all_gather(F.pad(top.values, padding))
    indices = shard.all_gather(F.pad(top.indices, padding))
    sums = shard.all_gather(top.sum_exp)
    results, remaining_classes = [], shard.class_count
    shard_size = shard.class_range.stop - shard.class_range.start  # of every shard but the last
    for rank in range(len(sums)):
        count = min(shard_size, remaining_classes)
        results.append(TopLogits(values[rank, :, :count], indices[rank, :, :count], sums[rank]))
        remaining_classes -= count
    return torch_topk.merge_top_logits(results, k)


def _run_operator(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    k: int,
    exclude: Tensor | None,
    scales: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    chunk_size: int | None,
    backend: str | None,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    inputs = LossInputs(x, weight, bias, x, scales=scales, exclude=None if exclude is None else exclude.contiguous())
    options = LossOptions(logit_scale=logit_scale, softcap=softcap, chunk_size=chunk_size, backend=backend)
    return tuple(tensor.contiguous() for tensor in _search_rows(inputs, k, LossSpec(options, dtype)))


def _run_fake(
    x: Tensor, _weight: Tensor | None, _bias: Tensor | None, k: int, *arguments: object
) -> tuple[Tensor, ...]:
    assert isinstance(arguments[-1], torch.dtype)
    values = x.new_empty((x.shape[0], k), dtype=get_accumulation_dtype(arguments[-1]))
    return values, torch.empty_like(values, dtype=torch.int64), values.new_empty(x.shape[0])


torch.library.define(OPERATOR_NAME, SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
torch.library.impl(OPERATOR_NAME, "default", _run_operator)
torch.library.register_fake(OPERATOR_NAME, _run_fake)
