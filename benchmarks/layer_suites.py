"""The suites of layer.py that have their own measurements and tables, unlike the standard comparison with peers.

Each suite yields its cumulative Markdown report after each case.
"""

import argparse
import functools
import math
import random
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import peers
import torch
import torch.nn.functional as F
from bare_gemms import create_gemm_steps
from cases import (
    GPT2,
    GPT2_FOR_GPU,
    GPT2_PADDED,
    IGNORE_INDEX,
    LINEAR_PROBE,
    LLAMA,
    MNIST_CASES,
    OUR_METHOD,
    TARGET_CASES,
    BenchmarkCase,
    compute_fused_loss,
    compute_fused_loss_with_stats,
    make_random_inputs,
)
from comparison import compute_max_relative_error, get_tolerance, measure_working_bytes
from measure import StepFunction, measure_interleaved
from report import format_duration, format_megabytes, format_table
from schedule_steps import create_schedule_steps, get_default_schedule_name
from torch import Tensor

import torch_softmax as ts


def shrink_if_tiny(case: BenchmarkCase, args: argparse.Namespace) -> BenchmarkCase:
    return case.to_tiny() if args.tiny else case


def benchmark_memory(args: argparse.Namespace) -> Iterator[str]:
    """Measure the working memory of GPT-2's head with eager, with our loss, and with our loss on 10 times the rows."""
    # Fill the on-disk cache of compiled kernels first, so that no measured process compiles a kernel.
    make_random_inputs(shrink_if_tiny(GPT2, args), args.device).create_step(compute_fused_loss)()
    table_rows = []
    for row_count, method in (8192, "eager"), (8192, OUR_METHOD), (81920, OUR_METHOD):
        case = shrink_if_tiny(GPT2._replace(row_count=row_count), args)
        working_bytes = measure_working_bytes(case, method, args.device)
        table_rows.append([str(case), method, format_megabytes(working_bytes)])
        yield format_table(["case (N, D, K)", "method", "working memory"], table_rows)


def benchmark_options(args: argparse.Namespace) -> Iterator[str]:
    """Measure the relative change in time from enabling each option."""
    header = ["option"]
    table_rows: dict[str, list[str]] = {}
    for full_case in [*MNIST_CASES, GPT2]:
        case = shrink_if_tiny(full_case, args)
        times = measure_interleaved(_create_option_steps(case, args.device), args.device, args.seconds)
        baseline_seconds = times.pop("plain")
        header.append(str(case.shape))
        for option, seconds in times.items():
            table_row = table_rows.setdefault(option, [option])
            table_row.append(f"{seconds / baseline_seconds - 1:+.0%}")
        yield format_table(header, table_rows.values())


def _create_option_steps(case: BenchmarkCase, device: str) -> dict[str, StepFunction]:
    inputs = make_random_inputs(case, device)
    class_weight = torch.rand(case.class_count, device=device)
    soft_targets = torch.rand(case.row_count, case.class_count, device=device)
    partly_ignored_labels = inputs.labels.clone()
    partly_ignored_labels[::50] = IGNORE_INDEX

    def create_step(**loss_options: object) -> StepFunction:
        return inputs.create_step(functools.partial(compute_fused_loss, **loss_options))

    def sum_row_losses(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
        return compute_fused_loss(x, weight, bias, labels, reduction="none").sum()

    def compute_loss_and_discard_stats(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
        loss, _stats = compute_fused_loss_with_stats(x, weight, bias, labels)
        return loss

    return {
        "plain": create_step(),
        "class weights": create_step(class_weight=class_weight),
        "2% ignored": inputs._replace(labels=partly_ignored_labels).create_step(compute_fused_loss),
        "smoothing": create_step(label_smoothing=0.1),
        "scale and z-loss": create_step(logit_scale=0.5, z_loss=1e-4),
        "sum": create_step(reduction="sum"),
        "per-row losses": inputs.create_step(sum_row_losses),
        "statistics": inputs.create_step(compute_loss_and_discard_stats),
        "soft cap": create_step(softcap=30.0),
        "soft targets": inputs._replace(labels=soft_targets).create_step(compute_fused_loss),
    }


def benchmark_schedules(args: argparse.Namespace) -> Iterator[str]:
    """Time every schedule that supports a case, after checking its results against those of the default one."""
    table_rows = []
    for full_case in TARGET_CASES:
        case = shrink_if_tiny(full_case, args)
        inputs = make_random_inputs(case, args.device)
        steps, default_name = create_schedule_steps(inputs), get_default_schedule_name(inputs)
        expected = steps[default_name]()
        for name, step in steps.items():
            if (error := compute_max_relative_error(expected, step())) > get_tolerance(case):
                raise SystemExit(f"{case}: {name} differs from {default_name} by {error:.2g}")
        times = measure_interleaved(steps, args.device, args.seconds)
        default_time = format_duration(times.pop(default_name))
        other_times = ", ".join(f"{name} {format_duration(times[name])}" for name in sorted(times, key=times.get))
        table_rows.append([str(case), f"{default_name} {default_time}", other_times])
        print(" | ".join(table_rows[-1]), flush=True)
        yield format_table(["case (N, D, K)", "default schedule", "other schedules"], table_rows)


RANDOM_SHAPE_COUNT = 100
# The summary excludes shapes on which an eager step takes no longer than this, because Python overhead dominates them.
MIN_EAGER_SECONDS = 2e-4


class ShapeResult(NamedTuple):
    case: BenchmarkCase
    eager_seconds: float
    speedup: float
    gemm_fraction: float  # the bare GEMMs' time divided by ours


def benchmark_random_shapes(args: argparse.Namespace) -> Iterator[str]:
    """Compare with eager on log-uniform random shapes, and report the median speed-up and the worst shapes."""
    rng = random.Random(args.seed)
    results = []
    for _ in range(RANDOM_SHAPE_COUNT):
        case = shrink_if_tiny(_sample_random_case(rng), args)
        inputs = make_random_inputs(case, args.device)
        steps = {
            OUR_METHOD: inputs.create_step(compute_fused_loss),
            "eager": inputs.create_step(peers.compute_eager_loss),
        }
        if compute_max_relative_error(steps["eager"](), steps[OUR_METHOD]()) > get_tolerance(case):
            raise SystemExit(f"{OUR_METHOD} differs from eager at {case.shape}")
        gemm_steps = create_gemm_steps(inputs, is_16_bit_slow=False)
        times = measure_interleaved(steps | gemm_steps, args.device, args.seconds / 4)
        result = ShapeResult(
            case,
            eager_seconds=times["eager"],
            speedup=times["eager"] / times[OUR_METHOD],
            gemm_fraction=min(times[name] for name in gemm_steps) / times[OUR_METHOD],
        )
        results.append(result)
        yield _summarize_results(results)


def _sample_random_case(rng: random.Random) -> BenchmarkCase:
    def sample_log_uniform(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    while True:
        row_count = sample_log_uniform(1, 8192)
        feature_count = sample_log_uniform(8, 4096)
        class_count = sample_log_uniform(2, 200000)
        is_fast_enough = row_count * feature_count * class_count <= 2e10
        fits_in_memory = max(row_count, feature_count) * class_count <= 1e8
        if is_fast_enough and fits_in_memory:
            return BenchmarkCase("random", row_count, feature_count, class_count)


def _summarize_results(results: list[ShapeResult]) -> str:
    included_results = [result for result in results if result.eager_seconds > MIN_EAGER_SECONDS]
    headline = f"Eager takes over {MIN_EAGER_SECONDS * 1e3:g} ms on {len(included_results)} of {len(results)} shapes."
    if not included_results:
        return headline
    median = statistics.median(result.speedup for result in included_results)
    worst_results = sorted(included_results, key=lambda result: result.speedup)[:5]
    table_rows = [
        [
            str(result.case.shape),
            format_duration(result.eager_seconds),
            f"{result.speedup:.2f}x",
            f"{result.gemm_fraction:.0%}",
        ]
        for result in worst_results
    ]
    header = ["N, D, K", "eager", "speed-up", "bare GEMMs' share of our time"]
    return f"{headline} Median speed-up: {median:.2f}x. The worst:\n\n{format_table(header, table_rows)}"


ROW_KERNEL_CASES = [
    LLAMA,
    GPT2_FOR_GPU,
    GPT2_PADDED,
    GPT2_FOR_GPU._replace(dtype="float32"),
    LINEAR_PROBE._replace(row_count=262144, dtype="bfloat16"),  # enough rows to amortise the launch overhead
]
# The number of times that a loss, or a copy, reads or writes all the logits.
LOSS_MEMORY_PASSES = 3
COPY_MEMORY_PASSES = 2
BANDWIDTH_NOTE = (
    f"Forward and backward on precomputed logits. Both losses are counted as moving {LOSS_MEMORY_PASSES} times the "
    "logits' bytes: a read in forward, and a read and a write in backward. A copy is counted as moving "
    f"{COPY_MEMORY_PASSES} times them."
)


def benchmark_row_kernel(args: argparse.Namespace) -> Iterator[str]:
    """Time `ts.cross_entropy`, which runs the row kernel and no GEMMs, against `F.cross_entropy` and a plain copy."""
    header = ["logits (N, K)", "`ts.cross_entropy`", "`F.cross_entropy`", "speed-up", "a copy"]
    table_rows = []
    for case in ROW_KERNEL_CASES:
        table_row = _time_row_kernel(shrink_if_tiny(case, args), args)
        table_rows.append(table_row)
        print(" | ".join(table_row), flush=True)
        yield f"{BANDWIDTH_NOTE}\n\n{format_table(header, table_rows)}"


def _time_row_kernel(case: BenchmarkCase, args: argparse.Namespace) -> list[str]:
    torch.manual_seed(0)
    logits = torch.randn(case.row_count, case.class_count, device=args.device, dtype=getattr(torch, case.dtype))
    labels = torch.randint(case.class_count, (case.row_count,), device=args.device)
    copy_step = functools.partial(torch.empty_like(logits).copy_, logits.detach())
    logits.requires_grad_()

    def run_forward_and_backward(cross_entropy: Callable) -> list[Tensor]:
        loss = cross_entropy(logits, labels)
        (grad_logits,) = torch.autograd.grad(loss, logits)
        return [loss, grad_logits]

    our_step = functools.partial(run_forward_and_backward, ts.cross_entropy)
    eager_step = functools.partial(run_forward_and_backward, F.cross_entropy)
    title = f"{case.name} {case.row_count, case.class_count} {case.dtype}"
    error = compute_max_relative_error(eager_step(), our_step())
    if error > get_tolerance(case):
        raise SystemExit(f"{title}: {OUR_METHOD} differs from eager by {error:.2g}")
    times = measure_interleaved(
        {OUR_METHOD: our_step, "eager": eager_step, "copy": copy_step}, args.device, args.seconds
    )

    def format_bandwidth(method: str, pass_count: int) -> str:
        bytes_per_second = pass_count * logits.nbytes / times[method]
        return f"{format_duration(times[method])}, {bytes_per_second / 1e9:.1f} GB/s"

    speedup = times["eager"] / times[OUR_METHOD]
    return [
        title,
        format_bandwidth(OUR_METHOD, LOSS_MEMORY_PASSES),
        format_bandwidth("eager", LOSS_MEMORY_PASSES),
        f"{speedup:.2f}x",
        format_bandwidth("copy", COPY_MEMORY_PASSES),
    ]
