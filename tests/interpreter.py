"""Patches to Triton's interpreter, which conftest.py applies if there is no GPU: a bug fix and three speed-ups."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter


def keep_comparisons_boolean():
    """Give the result of a comparison the dtype `int1`.

    The interpreter gives the result the dtype of the operands. A scalar comparison is then broadcast to a block of
    integers, which the loads and stores of Triton 3.9 reject as a mask.
    """
    original_binary_op = interpreter.InterpreterBuilder.binary_op

    def run_binary_op(*args):
        result = original_binary_op(*args)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    interpreter.InterpreterBuilder.binary_op = run_binary_op


def patch_language_once_per_launch():
    """Make the interpreter patch `triton.language` once for each module in a launch, and not at every function call.

    The patches last until the launch ends. This more than doubles the interpreter's speed, on which the duration of the
    test suite depends.
    """
    original_patch, original_launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_module_ids = set()

    def patch_language(function):
        if id(function.__globals__) in patched_module_ids:
            return None
        patched_module_ids.add(id(function.__globals__))
        return original_patch(function)

    def launch_kernel(*args, **kwargs):
        patched_module_ids.clear()
        return original_launch(*args, **kwargs)

    interpreter._patch_lang = patch_language
    interpreter.GridExecutor.__call__ = launch_kernel


def disable_overflow_checks():
    """Skip the int64 overflow check of each int32 operation. Outside debug mode, the check's result is unused."""
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def cache_type_lookups():
    """Cache the NumPy dtypes and the block types, which the interpreter rebuilds for every operation."""
    interpreter._get_np_dtype = _cache_by_name(interpreter._get_np_dtype)
    tl.block_type.with_element_ty = _cache_by_name(tl.block_type.with_element_ty)


def _cache_by_name(function):
    """Cache `function`, which takes Triton types. The key is their names: block and pointer types are unhashable."""
    results = {}

    def get_cached_result(*types):
        key = tuple([triton_type.name for triton_type in types])
        if key not in results:
            results[key] = function(*types)
        return results[key]

    return get_cached_result
