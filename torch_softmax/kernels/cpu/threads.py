"""Runs a kernel on torch's OpenMP threads, or on Python threads if torch has no OpenMP entry point.

Python calls a kernel once, with `args.phase` equal to `MAIN_PHASE`. That call runs the serial code. For each parallel
phase it calls `run_phase`, which calls a kernel again on every thread, and the threads claim tasks until none is left.
A result may depend on the number of tasks, but never on which thread ran which task. No Python runs inside a kernel,
so a signal is handled when the kernel returns.

Numba's own `parallel=True` takes four times as long to compile, starts a second thread pool that competes with
torch's, and, depending on its threading layer, aborts after a fork or when two Python threads call it at once.
"""

import _thread
import ctypes
import sys
from queue import SimpleQueue
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...runtime import fork_safety
from .compiler import CompiledKernel, get_compiled_kernel, jit_helper
from .kernel_args import CpuKernelArgs
from .pointers import I32, I64

MAIN_PHASE = 0
# If torch has no OpenMP entry point, the main thread shares each phase with Python threads through this array.
WorkerControlBlock = ctypes.c_int64 * 5
KERNEL_ADDRESS, ARGS_ADDRESS, IS_PHASE_OPEN, BUSY_WORKER_COUNT, SHUTDOWN = range(5)  # indices into a control block


def _find_openmp_address() -> int:
    """Return the address of the `GOMP_parallel` that torch calls, or 0 if there is none.

    The lookup follows the dynamic linker's order: first the global scope, which has any `LD_PRELOAD` runtime such as
    Intel's, and then torch's own dependencies.
    """
    if sys.platform == "win32":
        return 0
    for library_path in None, torch._C.__file__:
        if (entry_point := getattr(ctypes.CDLL(library_path), "GOMP_parallel", None)) is not None:
            return ctypes.cast(entry_point, ctypes.c_void_p).value or 0
    return 0


OPENMP_ADDRESS = _find_openmp_address()


def get_task_count(work: int, *, work_per_task: int, max_tasks_per_thread: int = 1) -> int:
    """Return the number of tasks to split `work` into: a multiple of the thread count, if there is enough work."""
    thread_count = torch.get_num_threads()
    max_task_count = work // work_per_task
    if max_task_count < thread_count:
        return max(1, max_task_count)
    return min(max_task_count // thread_count, max_tasks_per_thread) * thread_count


def run_kernel(kernel: CompiledKernel, args: CpuKernelArgs) -> int:
    """Run `kernel` on `args`, and return its status. In a forked child, the calling thread runs all the tasks."""
    args.kernel_address = kernel.address
    if args.task_count > 1 and not fork_safety.is_forked:
        if not OPENMP_ADDRESS:
            return _run_with_python_threads(kernel, args)
        args.openmp_address = OPENMP_ADDRESS
    return kernel.call(ctypes.addressof(args))


# The workers use `_thread` and `SimpleQueue`, because `threading` and `concurrent.futures` acquire locks in Python
# code, and an exception from a signal handler can leave those locks held.
_worker_queue: SimpleQueue[tuple[CompiledKernel, Any]] = SimpleQueue()
_worker_thread_ids: list[int] = []


def _run_with_python_threads(kernel: CompiledKernel, args: CpuKernelArgs) -> int:
    """Run `kernel` without OpenMP. An exception here is safe: workers access `args` only during `run_phase`."""
    worker_kernel = get_compiled_kernel(_worker_kernel, CpuKernelArgs, torch.float32)
    worker_count = min(args.task_count, torch.get_num_threads()) - 1
    while len(_worker_thread_ids) < worker_count:
        _worker_thread_ids.append(_thread.start_new_thread(_run_worker_thread, ()))
    control_block = WorkerControlBlock()
    args.control_block = ctypes.addressof(control_block)
    try:
        for _ in range(worker_count):
            _worker_queue.put((worker_kernel, control_block))
        return kernel.call(ctypes.addressof(args))
    finally:
        control_block[SHUTDOWN] = 1


def _run_worker_thread() -> None:
    while True:
        worker_kernel, control_block = _worker_queue.get()
        args = CpuKernelArgs(control_block=ctypes.addressof(control_block))
        worker_kernel.call(ctypes.addressof(args))


# The functions below are compiled.


@jit_helper
def run_phase(args: Any, phase: int, kernel_address: int, is_serial: bool) -> None:
    """Call the kernel at `kernel_address` on every thread, or only this one if `is_serial`, and wait for all tasks."""
    args.phase = phase
    args.next_task = 0
    if args.openmp_address and not is_serial:
        _call_gomp_parallel(args.openmp_address, kernel_address, _get_args_address(args))
    elif args.control_block and not is_serial:
        control_block = args.control_block
        control_block[KERNEL_ADDRESS] = kernel_address
        control_block[ARGS_ADDRESS] = _get_args_address(args)
        _atomic_add(control_block + IS_PHASE_OPEN, 1)
        _call_kernel(kernel_address, _get_args_address(args))
        _atomic_add(control_block + IS_PHASE_OPEN, -1)
        while _atomic_load(control_block + BUSY_WORKER_COUNT):
            pass
    else:
        _call_kernel(kernel_address, _get_args_address(args))


@jit_helper
def run_nested_kernel(args: Any) -> None:
    """Run all phases of the kernel at `args.kernel_address`, from the main phase of another kernel."""
    run_phase(args, MAIN_PHASE, args.kernel_address, is_serial=True)


def _worker_kernel(args: Any) -> int:
    """Spin on the control block until shutdown, and join each phase that the main thread opens."""
    control_block = args.control_block
    while not _atomic_load(control_block + SHUTDOWN):
        if _atomic_load(control_block + IS_PHASE_OPEN):
            _atomic_add(control_block + BUSY_WORKER_COUNT, 1)
            if _atomic_load(control_block + IS_PHASE_OPEN):  # recheck: the phase may have closed before the increment
                _call_kernel(control_block[KERNEL_ADDRESS], control_block[ARGS_ADDRESS])
            _atomic_add(control_block + BUSY_WORKER_COUNT, -1)
    return 0


@intrinsic
def _get_args_address(_: Any, args_type: Any) -> Any:
    return types.int64(args_type), lambda _, builder, __, operands: builder.ptrtoint(operands[0], I64)


@intrinsic
def _call_kernel(_: Any, kernel_address: Any, args_address: Any) -> Any:
    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> None:
        kernel_address, args_address = operands
        builder.call(builder.inttoptr(kernel_address, ir.FunctionType(I64, [I64]).as_pointer()), [args_address])

    return types.none(types.int64, types.int64), codegen


@intrinsic
def _call_gomp_parallel(_: Any, openmp_address: Any, kernel_address: Any, args_address: Any) -> Any:
    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> None:
        openmp_address, kernel_address, args_address = operands
        function = builder.inttoptr(openmp_address, ir.FunctionType(ir.VoidType(), [I64, I64, I32, I32]).as_pointer())
        # Always use the default team size, because OpenMP would terminate the unused threads of a smaller team.
        default_thread_count = no_flags = I32(0)
        builder.call(function, [kernel_address, args_address, default_thread_count, no_flags])

    return types.none(types.int64, types.int64, types.int64), codegen


@intrinsic
def _atomic_add(_: Any, pointer: Any, increment: Any) -> Any:
    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> None:
        pointer, increment = operands
        builder.atomic_rmw("add", pointer, increment, "seq_cst")

    return types.none(pointer, types.int64), codegen


@intrinsic
def _atomic_load(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, operands: builder.load_atomic(operands[0], "seq_cst", 8)
