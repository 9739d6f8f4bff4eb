"""Compiles a kernel to a C function of one pointer, and caches the machine code on disk."""

import ctypes
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
import torch
from numba import types
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

from ... import formula as torch_formula
from ...runtime import fork_safety, records
from .. import porting
from . import simd
from .kernel_args import ArgsPointerType, CpuKernelArgs
from .simd import REGISTER_COUNT, VECTOR_BYTES

# Decorates a function that kernels call. The function cannot raise or allocate, and Numba generates no Python or C
# wrapper for it, which shortens compilation.
jit_helper = register_jitable(
    error_model="numpy", _nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True, forceinline=True
)
# Decorates a function that Numba inlines into its only caller before compiling. LLVM compiles a `jit_helper` again at
# each level of nesting, which for the register tiles takes seconds.
jit_inline = numba.njit(inline="always")
# The functions of `formula.py`, compiled for scalars and SIMD vectors instead of tensors.
formula = porting.port_formula(
    jit_helper, exp=simd.exp, log=simd.log, maximum=simd.maximum, tanh=simd.tanh, where=simd.where
)


class CompiledKernel(NamedTuple):
    call: Callable[[int], int]  # takes the address of the arguments, and releases the GIL
    address: int
    cfunc: Any  # keeps the machine code alive


@functools.cache
def get_compiled_kernel(
    function: Callable[[Any], int], args_class: type[CpuKernelArgs], dtype: torch.dtype
) -> CompiledKernel:
    """Return `function` compiled for a pointer to `args_class`, whose `FloatPointer` fields point to `dtype`."""
    # `_compile_kernel` is cached too, so a thread that waited for the lock of `block_forks` does not recompile.
    with fork_safety.block_forks():
        return _compile_kernel(function, args_class, dtype)


@functools.cache
def _compile_kernel(
    function: Callable[[Any], int], args_class: type[CpuKernelArgs], dtype: torch.dtype
) -> CompiledKernel:
    float_type = types.float64 if dtype == torch.float64 else types.float32
    module_name = function.__module__.rpartition(".")[2]
    # Numba names its cache files after the function, and detects changes only to the function's own source file. So
    # compile a copy whose name includes a hash of all the source files.
    renamed = FunctionType(function.__code__, function.__globals__)
    signature = types.int64(ArgsPointerType(args_class, float_type))
    make_cfunc = functools.partial(numba.cfunc, signature, error_model="numpy", _nrt=False)
    try:
        renamed.__qualname__ = f"{module_name}_{float_type}_{REGISTER_COUNT}x{VECTOR_BYTES}_{_hash_sources()}"
        cache_files = _KernelCacheFiles(renamed)
        cache_files.delete_if_corrupt()
        cfunc = make_cfunc(cache=True)(renamed)
        if not cfunc.cache_hits:
            cache_files.write_checksum()
    except (RuntimeError, OSError):  # no cache directory is writable, or the source files are not installed
        cfunc = make_cfunc()(renamed)
    entry_point = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(cfunc.address)
    return CompiledKernel(entry_point, cfunc.address, cfunc)


class _KernelCacheFiles:
    """Numba's cache files for one kernel, with a checksum, because Numba runs their machine code unchecked."""

    def __init__(self, function: FunctionType) -> None:
        self.directory = Path(FunctionCache(function).cache_path)
        self.pattern = f"*.{function.__qualname__}-*.nb[ic]"
        self.checksum_path = self.directory / f"{function.__qualname__}.sha256"

    def delete_if_corrupt(self) -> None:
        if not self.checksum_path.exists() or self.checksum_path.read_bytes() != self._compute_checksum():
            for path in self.directory.glob(self.pattern):
                path.unlink(missing_ok=True)

    def write_checksum(self) -> None:
        self.checksum_path.write_bytes(self._compute_checksum())

    def _compute_checksum(self) -> bytes:
        return _hash_files(sorted(self.directory.glob(self.pattern))).encode()


@functools.cache
def _hash_sources() -> str:
    """Return a short hash of every source file that the kernels are compiled from."""
    shared_paths = [Path(torch_formula.__file__), Path(records.__file__)]
    return _hash_files([*shared_paths, *sorted(Path(__file__).parent.glob("*.py"))])[:12]


def _hash_files(paths: list[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
