"""C pointers for Numba: `p[i]` is an element, `p + i` advances by elements, and a null pointer is false."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

I32, I64 = ir.IntType(32), ir.IntType(64)


class KernelPointer(types.CPointer):
    """A subclass of Numba's pointer type, so that the operators defined here do not affect other users of Numba."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"KernelPointer({dtype})"


register_model(KernelPointer)(models.PointerModel)


@infer_global(operator.add)
class _PointerAddTemplate(AbstractTemplate):
    def generic(self, operand_types: Any, _: Any) -> Any:
        pointer, offset = operand_types
        if isinstance(pointer, KernelPointer) and isinstance(offset, types.Integer):
            return pointer(pointer, types.int64)
        return None


@lower_builtin(operator.add, KernelPointer, types.int64)
def _lower_add(_: Any, builder: Any, __: Any, operands: Any) -> Any:
    pointer, offset = operands
    return builder.gep(pointer, [offset])


@infer_global(bool)
@infer_global(operator.not_)
class _PointerBoolTemplate(AbstractTemplate):
    def generic(self, operand_types: Any, _: Any) -> Any:
        return types.boolean(*operand_types) if operand_types and isinstance(operand_types[0], KernelPointer) else None


@lower_builtin(bool, KernelPointer)
def _lower_bool(_: Any, builder: Any, __: Any, operands: Any) -> Any:
    return cgutils.is_not_null(builder, operands[0])


@lower_builtin(operator.not_, KernelPointer)
def _lower_not(_: Any, builder: Any, __: Any, operands: Any) -> Any:
    return cgutils.is_null(builder, operands[0])


def _lower_add_bytes(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    pointer, byte_offset = operands
    byte_pointer = builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [byte_offset])
    return builder.bitcast(byte_pointer, context.get_value_type(signature.return_type))


@intrinsic
def get_float_array(_: Any, base: Any, byte_offset: Any) -> Any:
    """Return the address `byte_offset` bytes after the float pointer `base`, as a pointer of the same type."""
    return base(base, types.int64), _lower_add_bytes


@intrinsic
def get_int64_array(_: Any, base: Any, byte_offset: Any) -> Any:
    """Return the address `byte_offset` bytes after `base`, as a pointer to int64."""
    return KernelPointer(types.int64)(base, types.int64), _lower_add_bytes


@intrinsic
def get_pointer_array(_: Any, base: Any, byte_offset: Any) -> Any:
    """Return the address `byte_offset` bytes after `base`, as an array of pointers that have the type of `base`."""
    return KernelPointer(base)(base, types.int64), _lower_add_bytes


@intrinsic
def zero_memory(_: Any, pointer: Any, byte_count: Any) -> Any:
    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> None:
        pointer, byte_count = operands
        cgutils.memset(builder, pointer, byte_count, 0)

    return types.none(pointer, types.int64), codegen


@intrinsic
def copy_memory(_: Any, out: Any, source: Any, byte_count: Any) -> Any:
    """Copy `byte_count` bytes from `source` to `out`, which must not overlap."""

    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> None:
        out, source, byte_count = operands
        cgutils.raw_memcpy(builder, out, source, byte_count, itemsize=1)

    return types.none(out, source, types.int64), codegen
