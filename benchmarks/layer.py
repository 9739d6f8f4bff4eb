"""Time and memory of the fused loss, forward and backward, compared with the baselines in peers.py.

    python benchmarks/layer.py                      # the standard cases for this machine's device
    python benchmarks/layer.py few options random
    python benchmarks/layer.py --shape 512 256 5000 --dtype bfloat16

Each peer's results are checked against ours before timing. The tables and a plot go to --out, and the tables are
rewritten as each case ends, so an interrupted run keeps its measurements.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import layer_suites
from cases import CASE_SUITES, BenchmarkCase
from comparison import CaseComparison, compare_case
from plot import plot_comparisons
from report import (
    add_device_flag,
    describe_machine,
    format_duration,
    format_megabytes,
    format_table,
    parse_args_with_suites,
)

CUSTOM_SUITES = {
    "memory": layer_suites.benchmark_memory,
    "options": layer_suites.benchmark_options,
    "random": layer_suites.benchmark_random_shapes,
    "row-kernel": layer_suites.benchmark_row_kernel,
    "schedules": layer_suites.benchmark_schedules,
}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_device_flag(parser)
    parser.add_argument("--shape", type=int, nargs=3, metavar=("N", "D", "K"))
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="dtype for --shape"
    )
    parser.add_argument("--seconds", type=float, default=2.0, help="time to spend on each method")
    parser.add_argument(
        "--limit", type=float, default=30.0, help="skip 16-bit CPU peers if eager needs more seconds per step"
    )
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    parser.add_argument("--no-memory", action="store_true", help="skip the comparison's memory measurements")
    parser.add_argument("--kernels", action="store_true", help="list the kernels in which each method spends its time")
    parser.add_argument("--peer", action="append", help="run only eager and this peer; may be repeated")
    parser.add_argument("--seed", type=int, default=0, help="seed of the random shapes")
    parser.add_argument("--tiny", action="store_true", help="shrink every case, for a smoke test")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/benchmark-%Y%m%d-%H%M%S")))
    args = parse_args_with_suites(parser, [*CASE_SUITES, *CUSTOM_SUITES], argv)

    if args.shape:
        args.suites.append("shape")
    if not args.suites:
        args.suites = ["targets", "gpu"] if args.device == "cuda" else ["few", "large"]
    return args


def run_suite(suite: str, args: argparse.Namespace) -> Iterator[str]:
    """Run `suite`, and yield its cumulative Markdown report after each case."""
    if suite in CUSTOM_SUITES:
        return CUSTOM_SUITES[suite](args)
    if suite == "shape":
        return compare_cases(suite, [BenchmarkCase("head", *args.shape, dtype=args.dtype)], args)
    return compare_cases(suite, CASE_SUITES[suite], args)


def compare_cases(suite: str, cases: list[BenchmarkCase], args: argparse.Namespace) -> Iterator[str]:
    comparisons = []
    for case in cases:
        comparison = compare_case(layer_suites.shrink_if_tiny(case, args), args)
        comparisons.append(comparison)
        print(" | ".join(format_summary_row(comparison)), flush=True)
        for name, kernel_names in comparison.main_kernels.items():
            print(f"    {name}: {', '.join(kernel_names)}", flush=True)
        yield format_comparison_tables(comparisons)
    plot_comparisons(comparisons, args.out / f"{suite}.png")


def format_summary_row(comparison: CaseComparison) -> list[str]:
    our_cost = comparison.our_cost
    fastest_peer = speedup = "-"
    if comparison.peer_costs:
        name = min(comparison.peer_costs, key=lambda name: comparison.peer_costs[name].seconds)
        peer_seconds = comparison.peer_costs[name].seconds
        fastest_peer = f"{name}, {format_duration(peer_seconds)}"
        speedup = f"{peer_seconds / our_cost.seconds:.2f}x"
    gemm_ratio = f"{our_cost.seconds / comparison.gemm_seconds:.2f}"
    our_memory = format_megabytes(our_cost.working_bytes)
    return [str(comparison.case), format_duration(our_cost.seconds), fastest_peer, speedup, gemm_ratio, our_memory]


def format_comparison_tables(comparisons: list[CaseComparison]) -> str:
    summary_rows = []
    peer_rows = []
    kernel_rows = []
    notes = []
    for comparison in comparisons:
        summary_rows.append(format_summary_row(comparison))
        for name, cost in comparison.peer_costs.items():
            peer_rows.append(
                [str(comparison.case), name, format_duration(cost.seconds), format_megabytes(cost.working_bytes)]
            )
        kernel_rows += [
            [str(comparison.case), name, ", ".join(names)] for name, names in comparison.main_kernels.items()
        ]
        notes += comparison.notes

    summary_header = ["case (N, D, K)", "ours", "fastest peer", "speed-up", "ours / bare GEMMs", "our memory"]
    peer_header = ["case (N, D, K)", "peer", "time", "memory"]
    tables = [format_table(summary_header, summary_rows), format_table(peer_header, peer_rows)]
    if kernel_rows:
        tables.append(format_table(["case (N, D, K)", "method", "main kernels"], kernel_rows))
    return "\n\n".join([*tables, *notes])


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    args.out.mkdir(parents=True, exist_ok=True)

    report = describe_machine(args.device)
    for suite in args.suites:
        previous_report = report
        for text in run_suite(suite, args):
            report = f"{previous_report}\n\n### {suite}\n\n{text}"
            (args.out / "benchmark.md").write_text(report + "\n", encoding="utf-8")
    print(f"\n\n{report}\n\nWritten to {args.out}")


if __name__ == "__main__":
    main()
