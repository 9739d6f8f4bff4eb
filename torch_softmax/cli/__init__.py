"""The CLI's entry point and exit codes. Slow imports are lazy, so that `--help` is fast."""

__lazy_modules__ = ["torch_softmax.cli.commands"]

import argparse
import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence

from .arguments import make_parser
from .commands import COMMANDS


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code.

    If `argv` is None, `main` assumes that it is the process's entry point, and also tunes the garbage collector.
    """
    args = make_parser().parse_args(argv)
    if argv is None:
        _reduce_gc_overhead()
    if isinstance(sys.stdout, io.TextIOWrapper):  # class names may contain any Unicode character
        sys.stdout.reconfigure(encoding="utf-8" if args.command == "predict" else None, errors="backslashreplace")
    try:
        _run_command(args)
    except BrokenPipeError:  # for example, when the output is piped to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("interrupted; add --resume to continue" if args.command == "train" else "interrupted", file=sys.stderr)
        return 130
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        message = str(error) or "out of memory"  # a MemoryError has no message
        print("error:", message.replace("\n", " "), file=sys.stderr)
        return 1
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        print("error: out of memory:", str(error).splitlines()[0], file=sys.stderr)
        return 1
    return 0


def _reduce_gc_overhead() -> None:
    """Make garbage collection rare, and skip it at exit.

    By default the collector repeatedly traverses torch's objects, which takes a quarter of a short command's time.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _is_out_of_memory(error: RuntimeError) -> bool:
    """Recognise a failed allocation by its exception class on CUDA, or by its message on the CPU."""
    return type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error)


def _run_command(args: argparse.Namespace) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        COMMANDS[args.command](args)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)
