"""A pool of anonymous memory mappings, so that a call's large CPU buffers reuse the pages of the previous call.

Without the pool, page faults on newly mapped memory take about 10% of a call's time if the head has few features. Each
fault is ten times slower in a virtual machine that returns free memory to its host. The pool is used only on Linux.
"""

import contextlib
import functools
import mmap
import weakref
from collections import deque
from pathlib import Path

from .integers import round_up

MIB = 2**20
HUGE_PAGE_BYTES = 2 * MIB
MAX_POOL_BYTES = 1024 * MIB  # the total size of `free_mappings`
# A pooled mapping of up to this size stays resident. MADV_FREE on so small a mapping would take 20% of the call's time.
RESIDENT_MAPPING_MAX_BYTES = 16 * MIB
MADV_FREE = 8  # Linux's value; portable builds of Python do not define it
STRICT_OVERCOMMIT = "2"  # a value of /proc/sys/vm/overcommit_memory

# A call uses up to four buffers: the logits, a teacher's logits, a block of W cast to another dtype, and the copy
# of W that a fused model's lazy logits keep.
free_mappings: deque[mmap.mmap] = deque(maxlen=4)


def acquire_buffer(byte_count: int) -> memoryview:
    """Return a view of `byte_count` uninitialised bytes, from a pooled mapping if one fits, or else from a new one.

    When the view is garbage-collected, its mapping goes to `_release_mapping` if `byte_count` <= `MAX_POOL_BYTES`.

    Raises:
        OSError: if the system cannot map that much memory.
    """
    mapping = _take_free_mapping(byte_count) or _create_mapping(byte_count)
    view = memoryview(mapping)[:byte_count]
    if byte_count <= MAX_POOL_BYTES:
        finalizer = weakref.finalize(view, _release_mapping, mapping)
        finalizer.atexit = False  # the view may be in use until the process ends
    return view


def clear_pool() -> None:
    """Unmap every buffer that is not in use."""
    free_mappings.clear()


def _take_free_mapping(byte_count: int) -> mmap.mmap | None:
    """Remove and return the smallest pooled mapping of 1 to 2 times `byte_count`, or None if there is none."""
    for mapping in sorted(free_mappings.copy(), key=len):
        if byte_count <= len(mapping) <= 2 * byte_count:
            with contextlib.suppress(ValueError):  # raised if another thread has taken this mapping
                free_mappings.remove(mapping)
                return mapping
    return None


def _create_mapping(byte_count: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, round_up(byte_count, HUGE_PAGE_BYTES), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # raised if the OS has no transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _release_mapping(mapping: mmap.mmap) -> None:
    """Add `mapping` to the pool, and evict the oldest mappings until the pool is within `MAX_POOL_BYTES`.

    If the address space is limited, clear the pool instead.
    A large mapping gets MADV_FREE, which lets the OS reclaim its pages under memory pressure.
    """
    if _is_address_space_limited():  # a pooled mapping would count against the limit, and make other allocations fail
        clear_pool()
        return
    with contextlib.suppress(OSError, IndexError):  # IndexError: another thread has emptied the pool
        if len(mapping) > RESIDENT_MAPPING_MAX_BYTES:
            mapping.madvise(MADV_FREE)
        free_mappings.append(mapping)
        while sum(map(len, free_mappings.copy())) > MAX_POOL_BYTES:
            free_mappings.popleft()


def _is_address_space_limited() -> bool:
    """Return whether `ulimit -v`, `ulimit -d` or strict overcommit accounting limits this process's mappings."""
    import resource  # Windows has no such module

    soft_limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return any(limit != resource.RLIM_INFINITY for limit in soft_limits) or _has_strict_overcommit()


@functools.cache
def _has_strict_overcommit() -> bool:
    try:
        return Path("/proc/sys/vm/overcommit_memory").read_text(encoding="ascii").strip() == STRICT_OVERCOMMIT
    except OSError:
        return False
