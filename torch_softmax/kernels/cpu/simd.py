"""SIMD vectors for Numba.

A `SimdVector` is one register of float32 or float64. It has arithmetic and comparisons, so `formula.py` runs on it. A
scalar operand is cast to the vector's element type and broadcast. No operation assumes that values are finite.
"""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from .pointers import I32, I64

CPU_FEATURES = binding.get_host_cpu_features()
VECTOR_BYTES = 64 if CPU_FEATURES.get("avx512f") else 32 if CPU_FEATURES.get("avx") else 16
REGISTER_COUNT = 16 if CPU_FEATURES.get("sse2") and not CPU_FEATURES.get("avx512f") else 32
I16 = ir.IntType(16)


class SimdVector(types.Type):
    """The Numba type of one vector register of `element_type`."""

    def __init__(self, element_type: Any) -> None:
        self.element_type = element_type
        self.lane_count = VECTOR_BYTES * 8 // element_type.bitwidth
        self.llvm_type = ir.VectorType(
            ir.FloatType() if element_type == types.float32 else ir.DoubleType(), self.lane_count
        )
        super().__init__(f"SimdVector({element_type}, {self.lane_count})")


class SimdMask(types.Type):
    """The Numba type of a comparison of vectors: one boolean for each lane."""

    def __init__(self, vector_type: SimdVector) -> None:
        self.vector_type = vector_type
        self.llvm_type = ir.VectorType(ir.IntType(1), vector_type.lane_count)
        super().__init__(f"SimdMask({vector_type})")


@register_model(SimdVector)
@register_model(SimdMask)
class _SimdRegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: SimdVector | SimdMask) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


# Functions that emit LLVM instructions at compile time. Operands are LLVM values; each `*_ir` is an LLVM type.


def emit_splat(builder: Any, scalar: Any, lane_count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, lane_count)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, lane_count)(None))


def _emit_prefix_mask(builder: Any, active_count: Any, lane_count: int) -> Any:
    """Return a mask that is true in the first `active_count` lanes."""
    lane_indices = ir.VectorType(I32, lane_count)(list(range(lane_count)))
    return builder.icmp_signed("<", lane_indices, emit_splat(builder, builder.trunc(active_count, I32), lane_count))


def _emit_call(builder: Any, name: str, return_type: Any, *operands: Any, flags: tuple[str, ...] = ()) -> Any:
    function_type = ir.FunctionType(return_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands, fastmath=flags)


def _get_type_suffix(vector_ir: Any) -> str:
    """Return the suffix, such as "v8f32", that selects the overload of an LLVM intrinsic."""
    return f"v{vector_ir.count}{vector_ir.element.intrinsic_name}"


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _emit_call(builder, f"llvm.fmuladd.{_get_type_suffix(a.type)}", a.type, a, b, c)


def _emit_reduce_sum(builder: Any, vector: Any) -> Any:
    element_ir = vector.type.element
    name = f"llvm.vector.reduce.fadd.{_get_type_suffix(vector.type)}"
    return _emit_call(builder, name, element_ir, element_ir(-0.0), vector, flags=("reassoc", "nsz"))


def emit_vector_pointer(builder: Any, pointer: Any, index: Any, vector_ir: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), vector_ir.as_pointer())


def emit_prefetch(builder: Any, pointer: Any, index: Any) -> None:
    """Prefetch `pointer[index]` into the L1 cache. On Zen 5, prefetching only into L2 is slower."""
    address = builder.bitcast(builder.gep(pointer, [index]), cgutils.voidptr_t)
    _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


def emit_masked_load(builder: Any, pointer: Any, index: Any, limit: Any, vector_ir: Any) -> Any:
    """Return a vector from `pointer[index:]`, with zeros instead of `pointer[limit:]`."""
    mask = _emit_prefix_mask(builder, builder.sub(limit, index), vector_ir.count)
    address = emit_vector_pointer(builder, pointer, index, vector_ir)
    name = f"llvm.masked.load.{_get_type_suffix(vector_ir)}.p0"
    return _emit_call(builder, name, vector_ir, address, I32(1), mask, vector_ir(None))


def _emit_masked_store(builder: Any, pointer: Any, index: Any, limit: Any, vector: Any) -> None:
    mask = _emit_prefix_mask(builder, builder.sub(limit, index), vector.type.count)
    address = emit_vector_pointer(builder, pointer, index, vector.type)
    name = f"llvm.masked.store.{_get_type_suffix(vector.type)}.p0"
    _emit_call(builder, name, ir.VoidType(), vector, address, I32(1), mask)


def _emit_tail_branch(builder: Any, index: Any, limit: Any, lane_count: int) -> Any:
    """Branch on whether a full vector fits below `limit`, because without AVX-512 a masked access is slow."""
    return builder.if_else(builder.icmp_signed(">=", builder.sub(limit, index), I64(lane_count)), likely=True)


def emit_bounded_load(builder: Any, pointer: Any, index: Any, limit: Any, vector_ir: Any) -> Any:
    """Return the same vector as `emit_masked_load`, but use a mask only at the end of the array."""
    result = cgutils.alloca_once(builder, vector_ir)
    with _emit_tail_branch(builder, index, limit, vector_ir.count) as (if_full, if_tail):
        with if_full:
            builder.store(builder.load(emit_vector_pointer(builder, pointer, index, vector_ir), align=1), result)
        with if_tail:
            builder.store(emit_masked_load(builder, pointer, index, limit, vector_ir), result)
    return builder.load(result)


def emit_bounded_store(builder: Any, pointer: Any, index: Any, limit: Any, vector: Any) -> None:
    with _emit_tail_branch(builder, index, limit, vector.type.count) as (if_full, if_tail):
        with if_full:
            builder.store(vector, emit_vector_pointer(builder, pointer, index, vector.type), align=1)
        with if_tail:
            _emit_masked_store(builder, pointer, index, limit, vector)


def _emit_broadcast(builder: Any, value: Any, lane_count: int) -> Any:
    return value if isinstance(value.type, ir.VectorType) else emit_splat(builder, value, lane_count)


def _define_vector_op(
    operand_count: int,
    *,
    function: Any = None,
    result_type: Callable[[SimdVector], Any] = lambda vector_type: vector_type,
) -> Callable[[Any], Any]:
    """Return a decorator that registers `emit(builder, *vectors)` as the implementation of `function` in kernels.

    The implementation applies when at least one operand is a vector. `function` defaults to `emit` itself.
    `result_type` maps the operands' vector type to the type of the result.
    """

    def register_op(emit: Any) -> Any:
        class VectorOpTemplate(AbstractTemplate):
            key = function or emit

            def generic(self, operand_types: Any, _: Any) -> Any:
                vector_type = next((type_ for type_ in operand_types if isinstance(type_, SimdVector)), None)
                if vector_type is None:
                    return None
                return result_type(vector_type)(
                    *(type_ if type_ == vector_type else vector_type.element_type for type_ in operand_types)
                )

        def codegen(_: Any, builder: Any, signature: Any, operands: Any) -> Any:
            lane_count = next(type_.lane_count for type_ in signature.args if isinstance(type_, SimdVector))
            return emit(builder, *(_emit_broadcast(builder, operand, lane_count) for operand in operands))

        infer_global(function or emit, types.Function(VectorOpTemplate))
        for operand_types in itertools.product((SimdVector, types.Float), repeat=operand_count):
            if SimdVector in operand_types:
                lower_builtin(function or emit, *operand_types)(codegen)
        return emit

    return register_op


# Functions that kernels call. A kernel omits the first parameter, which is `builder` or Numba's typing context.

_define_vector_op(2, function=operator.add)(lambda builder, a, b: builder.fadd(a, b, flags=("contract",)))
_define_vector_op(2, function=operator.sub)(lambda builder, a, b: builder.fsub(a, b, flags=("contract",)))
_define_vector_op(2, function=operator.mul)(lambda builder, a, b: builder.fmul(a, b, flags=("contract",)))
_define_vector_op(2, function=operator.truediv)(lambda builder, a, b: builder.fdiv(a, b))
_define_vector_op(2, function=operator.lt, result_type=SimdMask)(lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_define_vector_op(2, function=operator.eq, result_type=SimdMask)(lambda builder, a, b: builder.fcmp_ordered("==", a, b))


@intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    if isinstance(mask, types.Boolean):  # scalar operands, both cast to the type of `if_false`
        return if_false(mask, if_false, if_false), lambda _, builder, __, operands: builder.select(*operands)
    vector_type = mask.vector_type

    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> Any:
        mask, if_true, if_false = operands
        if_true, if_false = (_emit_broadcast(builder, value, vector_type.lane_count) for value in (if_true, if_false))
        return builder.select(mask, if_true, if_false)

    if_true, if_false = (type_ if type_ == vector_type else vector_type.element_type for type_ in (if_true, if_false))
    return vector_type(mask, if_true, if_false), codegen


@intrinsic
def log(_: Any, operand_type: Any) -> Any:
    """Return the natural logarithm of a scalar, or of a vector whose lanes are positive normal numbers, 0 or NaN."""

    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> Any:
        (value,) = operands
        if not isinstance(operand_type, SimdVector):
            return _emit_call(builder, f"llvm.log.{value.type.intrinsic_name}", value.type, value)
        return _emit_vector_log(builder, value)

    return operand_type(operand_type), codegen


def _emit_vector_log(builder: Any, x: Any) -> Any:
    """Return log x = n·ln 2 + 2·atanh(s), where x = 2ⁿ·f with f near 1, and s = (f − 1) / (f + 1).

    LLVM's own logarithm computes one lane at a time.
    """
    is_float32 = x.type.element == ir.FloatType()
    bit_width, mantissa_bits, term_count = (32, 23, 5) if is_float32 else (64, 52, 11)
    integer_ir = ir.VectorType(ir.IntType(bit_width), x.type.count)
    # Subtracting the bits of √½, the minimum of f, leaves n in the exponent field.
    relative_bits = builder.sub(builder.bitcast(x, integer_ir), builder.bitcast(x.type(math.sqrt(0.5)), integer_ir))
    n = builder.ashr(relative_bits, integer_ir(mantissa_bits))
    f = builder.bitcast(builder.sub(builder.bitcast(x, integer_ir), builder.shl(n, integer_ir(mantissa_bits))), x.type)
    s = builder.fdiv(builder.fsub(f, x.type(1.0)), builder.fadd(f, x.type(1.0)))
    s_squared = builder.fmul(s, s)
    series = x.type(2 / (2 * term_count - 1))
    for power in range(2 * term_count - 3, 0, -2):
        series = emit_multiply_add(builder, series, s_squared, x.type(2 / power))
    result = emit_multiply_add(builder, builder.sitofp(n, x.type), x.type(math.log(2)), builder.fmul(series, s))
    # Unless x > 0, return x − inf. That gives −inf for x = 0 (the `sum_exp` of a row of −inf logits), and NaN for NaN.
    return _emit_select_if_less(builder, x.type(0.0), x, result, builder.fsub(x, x.type(math.inf)))


def _emit_select_if_less(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), if_true, if_false)


@_define_vector_op(2)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """Return the larger of `a` and `b` in each lane, or `b` if either is NaN."""
    return _emit_select_if_less(builder, b, a, a, b)


@_define_vector_op(1, result_type=lambda vector_type: vector_type.element_type)
def reduce_sum(builder: Any, a: Any) -> Any:
    """Return the sum of the lanes of `a`."""
    return _emit_reduce_sum(builder, a)


@_define_vector_op(1, result_type=lambda vector_type: vector_type.element_type)
def reduce_max(builder: Any, a: Any) -> Any:
    """Return the largest lane of `a`. No lane may be NaN."""
    name = f"llvm.vector.reduce.fmax.{_get_type_suffix(a.type)}"
    return _emit_call(builder, name, a.type.element, a, flags=("nnan",))


def _emit_exp_factors(builder: Any, x: Any) -> tuple[Any, Any]:
    """Return 2ⁿ and eʳ − 1, where x = n·ln 2 + r and |r| ≤ ln 2 / 2. The Taylor series then reaches full precision."""
    is_float32 = x.type.element == ir.FloatType()
    bit_width, mantissa_bits, exponent_bias, degree = (32, 23, 127, 7) if is_float32 else (64, 52, 1023, 13)
    integer_ir = ir.VectorType(ir.IntType(bit_width), x.type.count)
    # Adding this constant rounds to an integer, and leaves n + exponent_bias in the low bits.
    rounding_constant = x.type(1.5 * 2**mantissa_bits + exponent_bias)
    rounded = emit_multiply_add(builder, x, x.type(math.log2(math.e)), rounding_constant)
    n = builder.fsub(rounded, rounding_constant)
    r = emit_multiply_add(builder, n, x.type(-355 / 512), x)  # ln 2 in two terms, the first of which multiplies exactly
    r = emit_multiply_add(builder, n, x.type(2.1219444005469058e-4), r)
    series = x.type(1 / math.factorial(degree))
    for power in range(degree - 1, 0, -1):
        series = emit_multiply_add(builder, series, r, x.type(1 / math.factorial(power)))
    two_to_n = builder.shl(builder.bitcast(rounded, integer_ir), integer_ir(mantissa_bits))
    return builder.bitcast(two_to_n, x.type), builder.fmul(series, r)


@_define_vector_op(1)
def exp(builder: Any, x: Any) -> Any:
    """Return eˣ for x ≤ 0, or zero where eˣ is subnormal or nearly so."""
    min_x = x.type(-87.0 if x.type.element == ir.FloatType() else -708.0)
    two_to_n, expm1_r = _emit_exp_factors(builder, maximum(builder, min_x, x))
    return _emit_select_if_less(builder, x, min_x, x.type(0.0), emit_multiply_add(builder, two_to_n, expm1_r, two_to_n))


@_define_vector_op(1)
def tanh(builder: Any, x: Any) -> Any:
    """Return (e²ˣ − 1) / (e²ˣ + 1), computing e²ˣ − 1 without cancellation."""
    two_x = maximum(builder, x.type(-40.0), builder.fadd(x, x))
    max_two_x = x.type(40.0)
    two_to_n, expm1_r = _emit_exp_factors(builder, _emit_select_if_less(builder, max_two_x, two_x, max_two_x, two_x))
    expm1 = emit_multiply_add(builder, two_to_n, expm1_r, builder.fsub(two_to_n, x.type(1.0)))
    return builder.fdiv(expm1, builder.fadd(expm1, x.type(2.0)))


# In the next five functions, `like` is a pointer that only supplies the element type. It may be null.


@intrinsic
def get_lane_count(_: Any, like: Any) -> Any:
    return types.int64(like), lambda *_: I64(SimdVector(like.dtype).lane_count)


@intrinsic
def get_itemsize(_: Any, like: Any) -> Any:
    return types.int64(like), lambda *_: I64(like.dtype.bitwidth // 8)


@intrinsic
def get_lane_indices(_: Any, like: Any) -> Any:
    """Return the floating-point vector 0, 1, 2, ..."""
    vector_type = SimdVector(like.dtype)
    return vector_type(like), lambda *_: vector_type.llvm_type([float(lane) for lane in range(vector_type.lane_count)])


@intrinsic
def full_like(_: Any, like: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    vector_type = SimdVector(like.dtype)
    signature = vector_type(like, vector_type.element_type)
    return signature, lambda _, builder, __, operands: emit_splat(builder, operands[1], vector_type.lane_count)


@intrinsic
def lowest_like(_: Any, like: Any) -> Any:
    """Return a vector of the lowest finite value, for use where −inf would produce NaN."""
    vector_type = SimdVector(like.dtype)
    return vector_type(like), lambda *_: vector_type.llvm_type(float(np.finfo(vector_type.element_type.name).min))


@intrinsic
def load_bounded(_: Any, pointer: Any, index: Any, limit: Any, is_bfloat16: Any) -> Any:
    """Return a vector from `pointer[index:]`, with zeros instead of `pointer[limit:]`.

    With `is_bfloat16`, the elements are bfloat16 and are upcast. A float64 kernel ignores that flag.
    """
    vector_type = SimdVector(pointer.dtype)

    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> Any:
        address, index, limit, is_bfloat16 = operands
        if vector_type.element_type == types.float64:
            return emit_bounded_load(builder, address, index, limit, vector_type.llvm_type)
        result = cgutils.alloca_once(builder, vector_type.llvm_type)
        int16_ir, int32_ir = ir.VectorType(I16, vector_type.lane_count), ir.VectorType(I32, vector_type.lane_count)
        with builder.if_else(is_bfloat16) as (if_bfloat16, if_float32):
            with if_bfloat16:
                address16 = builder.bitcast(address, I16.as_pointer())
                high_bits = builder.zext(emit_bounded_load(builder, address16, index, limit, int16_ir), int32_ir)
                builder.store(builder.bitcast(builder.shl(high_bits, int32_ir(16)), vector_type.llvm_type), result)
            with if_float32:
                builder.store(emit_bounded_load(builder, address, index, limit, vector_type.llvm_type), result)
        return builder.load(result)

    return vector_type(pointer, types.int64, types.int64, types.boolean), codegen


@intrinsic
def store_bounded(_: Any, pointer: Any, index: Any, limit: Any, is_bfloat16: Any, vector: Any) -> Any:
    """Write `vector` to `pointer[index:]`, except for `pointer[limit:]`. Bfloat16 is rounded to nearest even."""

    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> None:
        address, index, limit, is_bfloat16, value = operands
        if vector.element_type == types.float64:
            return emit_bounded_store(builder, address, index, limit, value)
        int32_ir = ir.VectorType(I32, vector.lane_count)
        with builder.if_else(is_bfloat16) as (if_bfloat16, if_float32):
            with if_bfloat16:
                bits = builder.bitcast(value, int32_ir)
                is_odd = builder.and_(builder.lshr(bits, int32_ir(16)), int32_ir(1))
                high_bits = builder.lshr(builder.add(builder.add(bits, int32_ir(0x7FFF)), is_odd), int32_ir(16))
                high_bits = builder.select(builder.fcmp_unordered("uno", value, value), int32_ir(0x7FC0), high_bits)
                bfloat16_bits = builder.trunc(high_bits, ir.VectorType(I16, vector.lane_count))
                emit_bounded_store(builder, builder.bitcast(address, I16.as_pointer()), index, limit, bfloat16_bits)
            with if_float32:
                emit_bounded_store(builder, address, index, limit, value)

    return types.none(pointer, types.int64, types.int64, types.boolean, vector), codegen


@intrinsic
def load_vector(_: Any, pointer: Any, index: Any) -> Any:
    """Return a full vector from `pointer[index:]`, without a bounds check."""
    vector_type = SimdVector(pointer.dtype)

    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> Any:
        return builder.load(emit_vector_pointer(builder, operands[0], operands[1], vector_type.llvm_type), align=1)

    return vector_type(pointer, types.int64), codegen


@intrinsic
def store_vector(_: Any, pointer: Any, index: Any, vector: Any) -> Any:
    """Write all of `vector` to `pointer[index:]`, without a bounds check."""

    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> None:
        builder.store(operands[2], emit_vector_pointer(builder, operands[0], operands[1], vector.llvm_type), align=1)

    return types.none(pointer, types.int64, vector), codegen


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    return types.none(pointer), lambda _, builder, __, operands: emit_prefetch(builder, operands[0], I64(0))
