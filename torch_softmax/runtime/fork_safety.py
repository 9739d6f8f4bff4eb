"""Keeps the kernels usable after `fork`, which copies a process but only the calling thread."""

import contextlib
import os
import threading
from collections.abc import Iterator

# Whether this process is a forked child, in which OpenMP would deadlock waiting for the parent's worker threads.
is_forked = False

_fork_lock = threading.Condition()
_forking_threads: set[int] = set()


@contextlib.contextmanager
def block_forks() -> Iterator[None]:
    """Delay forks on other threads while a backend is imported or a kernel is compiled.

    The child would otherwise inherit the importer's and the compiler's locks, held by a thread that it does not have.
    On exit, the calling thread waits for pending forks, because it is about to run torch operators for the first time.
    That first run takes a lock in the C library, which a child must not inherit either.
    """
    with _fork_lock:
        yield
        _fork_lock.wait_for(lambda: not _forking_threads)


def _acquire_before_fork() -> None:
    _forking_threads.add(threading.get_ident())
    _fork_lock.acquire()


def _release_in_parent() -> None:
    _forking_threads.discard(threading.get_ident())
    _fork_lock.notify_all()
    _fork_lock.release()


def _release_in_child() -> None:
    global is_forked
    is_forked = True
    _forking_threads.clear()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_before_fork, after_in_parent=_release_in_parent, after_in_child=_release_in_child
    )
