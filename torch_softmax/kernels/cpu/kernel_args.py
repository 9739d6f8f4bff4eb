"""Kernel arguments: C structures that Python fills by field name, and that a kernel accesses by the same names."""

import ctypes
import inspect
from typing import Annotated, Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, models, register_model
from torch import Tensor

from .pointers import I64, KernelPointer

# Fields that Python sets to an address, or to 0 for a tensor that is absent. Other fields are int, float or bool.
FloatPointer = Annotated[Any, "points to the floating-point type that the kernel is compiled for"]
Int64Pointer = Annotated[Any, "points to int64"]

_C_TYPES: dict[Any, Any] = {int: ctypes.c_int64, float: ctypes.c_double, bool: ctypes.c_bool}
_NUMBA_TYPES = {int: types.int64, float: types.float64, bool: types.boolean, Int64Pointer: KernelPointer(types.int64)}


def define_fields[StructureClass: type[ctypes.Structure]](structure: StructureClass) -> StructureClass:
    """Turn the annotations of `structure` into C fields, which follow those of its base class.

    The class should declare empty `__slots__`, so that assigning to a misspelt field raises `AttributeError`.
    """
    annotations = inspect.get_annotations(structure)
    structure._fields_ = [(name, _C_TYPES.get(annotation, ctypes.c_uint64)) for name, annotation in annotations.items()]
    return structure


@define_fields
class CpuKernelArgs(ctypes.Structure):
    """The fields with which the arguments of every kernel begin. `threads.py` explains tasks and phases."""

    __slots__ = ()
    task_count: int
    phase: int
    next_task: int  # the atomic counter from which threads claim the tasks of this phase
    kernel_address: int  # the address of the kernel that takes these arguments
    openmp_address: int  # the address of `GOMP_parallel`, or 0 if this call does not use OpenMP
    control_block: Int64Pointer  # a `WorkerControlBlock`, if Python threads are used instead of OpenMP


def get_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class ArgsPointerType(types.Type):
    """The Numba type of a pointer to an `args_class`, in a kernel that is compiled for `float_type`."""

    def __init__(self, args_class: type[CpuKernelArgs], float_type: Any) -> None:
        self.args_class = args_class
        self.float_type = float_type
        super().__init__(f"{args_class.__name__}({float_type})")

    def get_field_type(self, name: str) -> Any:
        for base in self.args_class.__mro__:
            if annotation := inspect.get_annotations(base).get(name):
                return KernelPointer(self.float_type) if annotation == FloatPointer else _NUMBA_TYPES[annotation]
        return None

    def emit_field_pointer(self, context: Any, builder: Any, args: Any, name: str) -> Any:
        byte_pointer = builder.gep(args, [I64(getattr(self.args_class, name).offset)])
        return builder.bitcast(byte_pointer, context.get_data_type(self.get_field_type(name)).as_pointer())


@register_model(ArgsPointerType)
class _ArgsPointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, args_type: ArgsPointerType) -> None:
        super().__init__(manager, args_type, cgutils.voidptr_t)


@infer_getattr
class _ArgsFieldTemplate(AttributeTemplate):
    key = ArgsPointerType

    def generic_resolve(self, args_type: ArgsPointerType, name: str) -> Any:
        return args_type.get_field_type(name)


@lower_getattr_generic(ArgsPointerType)
def _lower_get_field(context: Any, builder: Any, args_type: ArgsPointerType, args: Any, name: str) -> Any:
    field_pointer = args_type.emit_field_pointer(context, builder, args, name)
    return context.unpack_value(builder, args_type.get_field_type(name), field_pointer)


@lower_setattr_generic(ArgsPointerType)
def _lower_set_field(context: Any, builder: Any, signature: Any, operands: Any, name: str) -> None:
    args_type, value_type = signature.args
    args, value = operands
    field_type = args_type.get_field_type(name)
    value = context.cast(builder, value, value_type, field_type)
    context.pack_value(builder, field_type, value, args_type.emit_field_pointer(context, builder, args, name))


@intrinsic
def claim_task(_: Any, args_type: Any) -> Any:
    """Return a task index that no other thread gets. It is at least `args.task_count` when no task is left."""

    def codegen(context: Any, builder: Any, _: Any, operands: Any) -> Any:
        counter = args_type.emit_field_pointer(context, builder, operands[0], "next_task")
        return builder.atomic_rmw("add", counter, I64(1), "monotonic")

    return types.int64(args_type), codegen


def make_args_cast(args_class: type[CpuKernelArgs]) -> Any:
    """Return a function with which a kernel casts a float pointer to a pointer to `args_class`."""

    @intrinsic
    def cast_to_args(_: Any, pointer: Any) -> Any:
        def codegen(_: Any, builder: Any, __: Any, operands: Any) -> Any:
            return builder.bitcast(operands[0], cgutils.voidptr_t)

        return ArgsPointerType(args_class, pointer.dtype)(pointer), codegen

    return cast_to_args
