"""The arguments that the Triton kernels share, their maths functions, and their loads and stores of per-row values.

An absent tensor is None, and Triton then compiles a variant of the kernel without the code that would access it.

In all the kernels, `rows` holds row indices, as a block or as one scalar, and `row_mask` is false beyond the last row.
`is_valid` is false in ignored rows as well. The symbols z, t and m are those of formula.py.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...formula import LogitScales, RowOutputs, RowRanks, SoftmaxState
from ...runtime import records
from ..porting import port_formula

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)

# The layouts of the tensors that hold one record in each row. A kernel can read only globals that are constexpr.
OUTPUTS_STRIDE = tl.constexpr(len(records.OUTPUT_COLUMNS))
STATE_STRIDE = tl.constexpr(len(records.STATE_COLUMNS))
RANKS_STRIDE = tl.constexpr(len(records.RANK_COLUMNS))
SCALES_STRIDE = tl.constexpr(len(records.SCALE_COLUMNS))
LOGIT_SCALE_COLUMN = tl.constexpr(records.SCALE_COLUMNS.logit_scale)
SOFTCAP_COLUMN = tl.constexpr(records.SCALE_COLUMNS.softcap)
MAX_LOGIT_COLUMN = tl.constexpr(records.STATE_COLUMNS.max_logit)
SUM_EXP_COLUMN = tl.constexpr(records.STATE_COLUMNS.sum_exp)
EXP_DOT_COLUMN = tl.constexpr(records.STATE_COLUMNS.exp_dot)
TARGET_SUM_COLUMN = tl.constexpr(records.STATE_COLUMNS.target_sum)
TARGET_DOT_COLUMN = tl.constexpr(records.STATE_COLUMNS.target_dot)
LABEL_PROB_SUM_COLUMN = tl.constexpr(records.STATE_COLUMNS.label_prob_sum)
LABEL_DOT_COLUMN = tl.constexpr(records.STATE_COLUMNS.label_dot)
LOSS_COLUMN = tl.constexpr(records.OUTPUT_COLUMNS.loss)
NLL_COLUMN = tl.constexpr(records.OUTPUT_COLUMNS.nll)
ENTROPY_COLUMN = tl.constexpr(records.OUTPUT_COLUMNS.entropy)
LOGSUMEXP_COLUMN = tl.constexpr(records.OUTPUT_COLUMNS.logsumexp)


class GpuKernelArgs(NamedTuple):
    """One kernel argument, derived from `RowKernelArgs` and `LossOptions`, which document the uncommented fields.

    A disabled option is a `tl.constexpr`, so its code is omitted. An enabled option is a runtime value, which can
    change without a recompilation.
    """

    column_count: int  # the number of columns of the logits; less than `class_count` for a class block or a shard
    column_alignment: Any  # constexpr: a power of two that divides `column_count`, so that masks allow vector loads
    class_count: int
    first_class: int
    ignore_index: int
    label_smoothing: Any
    logit_scale: Any
    softcap: Any  # 0 if there is no soft cap
    z_loss: Any
    has_dense_target: Any  # constexpr: t is nonzero outside the label's column, through smoothing or soft targets
    has_logit_scale: Any  # constexpr
    has_softcap: Any  # constexpr
    has_exclusions: Any  # constexpr: a row kernel treats a Wx of −inf as the mark of an excluded class
    allows_approx_softcap: Any  # constexpr: `apply_softcap_approx` is accurate enough
    needs_full_state: Any  # constexpr: the state must include `exp_dot`, `label_prob_sum` and `label_dot`
    bias_ptr: Any
    class_weight_ptr: Any
    scales_ptr: Any
    row_indices_ptr: Any  # if present, row i has the label `labels[row_indices[i]]`
    labels_ptr: Any
    soft_targets_ptr: Any
    label_offset_ptr: Any
    label_logits_ptr: Any
    # A row's gradient is multiplied by host_weight · row_weight · scalar_weight / divisor.
    host_weight: Any  # a Python float
    row_weight_ptr: Any  # one value for each row
    scalar_weight_ptr: Any  # one value for all rows
    divisor_ptr: Any
    grad_outputs_ptr: Any
    saved_state_ptr: Any
    losses_ptr: Any
    outputs_ptr: Any
    state_ptr: Any
    ranks_ptr: Any
    grad_scales_ptr: Any
    grad_label_offset_ptr: Any


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Return exp(x). In float32 this avoids `tl.exp`, which spends three more instructions on subnormal results."""
    if x.dtype == tl.float64:
        result = tl.exp(x)
    else:
        result = tl.exp2(x * LOG2_E)
    return result


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def log_approx(x: tl.tensor) -> tl.tensor:
    """Return log(x) for a normal float32, within 2e-7 or 3 ulp, in two instructions; `tl.log` takes over twenty."""
    if IS_INTERPRETED:
        result = tl.log(x)
    else:
        log2_x = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
        result = log2_x * (1 / LOG2_E)
    return result


@triton.jit
def multiply_unfused(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return a·b rounded to float32, in an instruction that the compiler cannot fuse into a multiply-add.

    If logit·scale − `max_logit` were one multiply-add, the product would not be rounded, so it could exceed
    `max_logit`, which is rounded. For a logit that is masked with a value such as −1e30, the excess would overflow exp.
    """
    if IS_INTERPRETED:
        result = a * b
    else:
        result = tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def add_unfused(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return a + b. If `a` comes from `tl.dot`, `+` would make `b` its accumulator, which rounds differently."""
    return tl.fma(a, tl.full((), 1, a.dtype), b)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def where(condition: tl.tensor, if_true: tl.tensor, if_false: tl.tensor) -> tl.tensor:
    return tl.where(condition, if_true, if_false)


@triton.jit
def apply_softcap_approx(z: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Return softcap·tanh(z / softcap) in five instructions. The absolute error is 2e-7·`softcap`, even at small z."""
    return softcap - 2 * softcap / (tl.exp2(z * (2 * LOG2_E / softcap)) + 1)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x). Near zero, where the exponential form suffers cancellation, it uses the Taylor series."""
    square = x * x
    series = -17 / 315 + square * (62 / 2835 + square * (-1382 / 155925 + square * (21844 / 6081075)))
    series = -1 / 3 + square * (2 / 15 + square * series)
    return tl.where(square < 0.2, x + x * square * series, apply_softcap_approx(x, 1.0))


# Two copies of formula.py whose functions are compiled by Triton. `approx_formula` differs only in using `log_approx`.
_FORMULA_GLOBALS = dict(exp=exp, log=log, maximum=maximum, tanh=tanh, where=where, tl=tl, Value=tl.tensor)
formula = port_formula(triton.jit, **_FORMULA_GLOBALS)
approx_formula = port_formula(triton.jit, **{**_FORMULA_GLOBALS, "log": log_approx})


@triton.jit
def upcast(values: tl.tensor) -> tl.tensor:
    """Return `values` in the accumulation dtype: float32, unless they are float64."""
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def get_finite_min(like: tl.tensor) -> tl.tensor:
    """Return the lowest finite number of the dtype of `like`, for use where −inf would produce a NaN."""
    if like.dtype == tl.float64:
        value = tl.full((), -1.7976931348623157e308, tl.float64)
    else:
        value = tl.full((), -3.4028234663852886e38, tl.float32)
    return value


@triton.jit
def get_next_float(value: tl.tensor) -> tl.tensor:
    """Return the smallest float that is greater than `value`."""
    value = tl.where(value == 0, 0, value)  # −0 becomes +0
    bits = value.to(tl.int64 if value.dtype == tl.float64 else tl.int32, bitcast=True)
    return (bits + tl.where(value < 0, -1, 1)).to(value.dtype, bitcast=True)


@triton.jit
def round_to_dtype(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if IS_INTERPRETED and dtype == tl.bfloat16:  # the interpreter's cast truncates
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        values = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return values.to(dtype)


@triton.jit
def load_or_zero(ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load from `ptrs`, with zeros where `mask` is false. `mask` may be None."""
    if mask is None:
        values = tl.load(ptrs)
    else:
        values = tl.load(ptrs, mask, 0)
    return values


@triton.jit
def store_rounded(ptrs: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(ptrs, round_to_dtype(values, ptrs.dtype.element_ty), mask)


@triton.jit
def get_column_count(args: GpuKernelArgs) -> tl.tensor:
    """Return `args.column_count`, in a form from which the compiler infers its alignment."""
    return args.column_count // args.column_alignment * args.column_alignment


@triton.jit
def load_source_row_indices(args: GpuKernelArgs, rows: tl.tensor, row_mask: tl.tensor) -> tl.tensor:
    """Return `row_indices[rows]`, which index the input tensors, or `rows` if there is no `args.row_indices_ptr`."""
    if args.row_indices_ptr is not None:
        rows = tl.load(args.row_indices_ptr + rows, row_mask, 0)
    return rows


@triton.jit
def load_labels(args: GpuKernelArgs, rows: tl.tensor, row_mask: tl.tensor) -> tuple:
    """Return whether each row is valid, and the column of its label.

    The column is −1 if the row is ignored or its label is outside the `args.column_count` classes that start at
    `args.first_class`, so an out-of-range label is never used as an index. It is also −1 without `args.labels_ptr`.
    """
    is_valid = row_mask
    label_column = rows.to(tl.int32) * 0 - 1
    if args.labels_ptr is not None:
        label = tl.load(args.labels_ptr + load_source_row_indices(args, rows, row_mask), row_mask, 0)
        if args.soft_targets_ptr is None:
            is_valid = row_mask & (label != args.ignore_index)
        has_label = is_valid & (label >= args.first_class) & (label - args.first_class < args.column_count)
        label_column = tl.where(has_label, label - args.first_class, -1).to(tl.int32)
    return is_valid, label_column


@triton.jit
def load_scales(args: GpuKernelArgs) -> LogitScales:
    logit_scale = args.logit_scale
    softcap = args.softcap
    if args.scales_ptr is not None:
        logit_scale = tl.load(args.scales_ptr + LOGIT_SCALE_COLUMN)
        if args.has_softcap:
            softcap = tl.load(args.scales_ptr + SOFTCAP_COLUMN)
    return LogitScales(logit_scale=logit_scale, softcap=softcap)


@triton.jit
def load_state(state_ptr: tl.tensor, rows: tl.tensor, row_mask: tl.tensor) -> SoftmaxState:
    row_ptrs = state_ptr + rows * STATE_STRIDE
    return SoftmaxState(
        max_logit=tl.load(row_ptrs + MAX_LOGIT_COLUMN, row_mask, 0),
        sum_exp=tl.load(row_ptrs + SUM_EXP_COLUMN, row_mask, 1),
        exp_dot=tl.load(row_ptrs + EXP_DOT_COLUMN, row_mask, 0),
        target_sum=tl.load(row_ptrs + TARGET_SUM_COLUMN, row_mask, 0),
        target_dot=tl.load(row_ptrs + TARGET_DOT_COLUMN, row_mask, 0),
        label_prob_sum=tl.load(row_ptrs + LABEL_PROB_SUM_COLUMN, row_mask, 0),
        label_dot=tl.load(row_ptrs + LABEL_DOT_COLUMN, row_mask, 0),
    )


@triton.jit
def load_grad_outputs(args: GpuKernelArgs, rows: tl.tensor, row_mask: tl.tensor) -> RowOutputs:
    """Return the gradient with respect to each output. The default is 1 for the loss and 0 for other outputs."""
    if args.grad_outputs_ptr is None:
        grad_outputs = RowOutputs(loss=1.0, nll=0.0, entropy=0.0, logsumexp=0.0)
    else:
        row_ptrs = args.grad_outputs_ptr + rows * OUTPUTS_STRIDE
        grad_outputs = RowOutputs(
            loss=tl.load(row_ptrs + LOSS_COLUMN, row_mask, 0),
            nll=tl.load(row_ptrs + NLL_COLUMN, row_mask, 0),
            entropy=tl.load(row_ptrs + ENTROPY_COLUMN, row_mask, 0),
            logsumexp=tl.load(row_ptrs + LOGSUMEXP_COLUMN, row_mask, 0),
        )
    return grad_outputs


@triton.jit
def load_row_weight(args: GpuKernelArgs, rows: tl.tensor, row_mask: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Return the factor of each row's gradient, with the shape and dtype of `like`."""
    row_weight = tl.zeros_like(like) + args.host_weight
    if args.row_weight_ptr is not None:
        row_weight *= tl.load(args.row_weight_ptr + rows, row_mask, 0)
    if args.scalar_weight_ptr is not None:
        row_weight *= tl.load(args.scalar_weight_ptr)
    if args.divisor_ptr is not None:
        row_weight /= tl.load(args.divisor_ptr)
    return row_weight


@triton.jit
def store_row_results(
    args: GpuKernelArgs, rows: tl.tensor, row_mask: tl.tensor, is_valid: tl.tensor, state: SoftmaxState, ranks: RowRanks
) -> None:
    """Store the losses, outputs, state and ranks of `rows`, each only if `args` has a buffer for it."""
    state = formula.mask_ignored_state(state, is_valid)
    outputs = formula.compute_outputs(state, args.z_loss)
    if args.losses_ptr is not None:
        tl.store(args.losses_ptr + rows, outputs.loss, row_mask)
    if args.outputs_ptr is not None:
        store_record(args.outputs_ptr + rows * OUTPUTS_STRIDE, outputs, row_mask, OUTPUTS_STRIDE)
    if args.state_ptr is not None:
        store_state(args, rows, row_mask, state)
    if args.ranks_ptr is not None:
        ranks = formula.mask_ignored_ranks(formula.rank_nan_last(ranks, state, args.class_count), is_valid)
        store_record(args.ranks_ptr + rows * RANKS_STRIDE, ranks, row_mask, RANKS_STRIDE)


@triton.jit
def store_state(args: GpuKernelArgs, rows: tl.tensor, row_mask: tl.tensor, state: SoftmaxState) -> None:
    store_record(args.state_ptr + rows * STATE_STRIDE, state, row_mask, STATE_STRIDE)


@triton.jit
def store_grad_scales(args: GpuKernelArgs, rows: tl.tensor, is_valid: tl.tensor, grad_scales: LogitScales) -> None:
    tl.store(args.grad_scales_ptr + rows * SCALES_STRIDE + LOGIT_SCALE_COLUMN, grad_scales.logit_scale, is_valid)
    if args.has_softcap:
        tl.store(args.grad_scales_ptr + rows * SCALES_STRIDE + SOFTCAP_COLUMN, grad_scales.softcap, is_valid)


@triton.jit
def store_record(row_ptrs: tl.tensor, record: tl.tuple, row_mask: tl.tensor, FIELD_COUNT: tl.constexpr) -> None:
    for column in tl.static_range(FIELD_COUNT):
        tl.store(row_ptrs + column, record[column], row_mask)
