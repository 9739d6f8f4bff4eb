"""Command-line arguments and Markdown output that the benchmarks share."""

import argparse
import math
import platform
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")


def parse_args_with_suites(
    parser: argparse.ArgumentParser, suites: Collection[str], argv: list[str] | None
) -> argparse.Namespace:
    """Add a positional argument that takes any number of the names in `suites`, and parse `argv`."""
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {' '.join(suites)}")
    args = parser.parse_args(argv)
    unknown_suites = [name for name in args.suites if name not in suites]
    if unknown_suites:
        parser.error(f"unknown suites {unknown_suites}; choose from {list(suites)}")
    return args


def describe_machine(device: str = "cpu") -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    instruction_set = torch.backends.cpu.get_cpu_capability()
    return f"{_get_cpu_name()} ({instruction_set}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def _get_cpu_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    return match.group(1) if match else platform.machine()


def format_duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{_format_three_digits(seconds)} s"
    if seconds >= 1e-3:
        return f"{_format_three_digits(seconds * 1e3)} ms"
    return f"{_format_three_digits(seconds * 1e6)} µs"


def _format_three_digits(value: float) -> str:
    rounded = float(f"{value:.3g}")
    return f"{rounded:g}"  # formats 1234 as 1230, whereas `.3g` alone gives 1.23e+03


def format_megabytes(byte_count: float) -> str:
    return "-" if math.isnan(byte_count) else f"{byte_count / 1e6:.0f} MB"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    separator = ["---"] * len(header)
    return "\n".join(format_table_row(cells) for cells in [header, separator, *rows])


def format_table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def print_table(rows: Iterator[Sequence[str]]) -> None:
    """Print a table whose header is the first of `rows`, flushing each row as soon as it is measured."""
    print("\n" + format_table(next(rows), []))
    for row in rows:
        print(format_table_row(row), flush=True)


class JobRow(NamedTuple):
    """One row of a table that compares the time of an end-to-end job with that of a peer."""

    job_name: str
    our_time: str
    peer_name: str = ""
    peer_time: str = ""
    ratio: str = ""


def print_job_header(device: str = "cpu") -> None:
    print(describe_machine(device), end="\n\n")
    print(format_table(["job", "ours", "peer", "its time", "ratio"], []))


def print_job_rows(rows: Iterable[JobRow]) -> None:
    """Print each row as soon as it is measured."""
    for row in rows:
        print(format_table_row(row), flush=True)
