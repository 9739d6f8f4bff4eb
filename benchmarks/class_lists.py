"""Time and memory of `exclude`, `linear_topk` and several targets, beside eager and `torch.compile`.

python benchmarks/class_lists.py
"""

import argparse
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from bare_gemms import create_gemm_steps
from cases import OUR_METHOD, BenchmarkCase, make_random_inputs
from comparison import compute_max_relative_error, get_tolerance
from measure import StepFunction, measure_cold_peak_bytes, measure_interleaved
from report import add_device_flag, describe_machine, format_duration, format_megabytes, print_table
from torch import Tensor

import torch_softmax as ts

CASES = [
    BenchmarkCase("head", 2048, 64, 100000, trainable="xW", has_bias=False),
    BenchmarkCase("head", 700, 200, 30011, trainable="xW", has_bias=False),
    BenchmarkCase("head", 96, 48, 3000, trainable="xW", has_bias=False),
]
LIST_SIZE = 50  # the number of excluded classes, or of targets, in each row
TOP_COUNT = 10
WITHOUT_EXCLUDE = "without exclude"

# Each function takes x, the weight, the labels and the (N, `LIST_SIZE`) classes, none of which is the row's label.


def compute_fused_loss(x: Tensor, weight: Tensor, labels: Tensor, classes: Tensor | None) -> Tensor:
    return ts.linear_cross_entropy(x, weight, labels, exclude=classes)


def compute_eager_loss(x: Tensor, weight: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).scatter_(1, classes, -torch.inf), labels)


def compute_fused_topk(x: Tensor, weight: Tensor, _labels: Tensor, classes: Tensor | None) -> tuple[Tensor, Tensor]:
    return ts.linear_topk(x, weight, TOP_COUNT, exclude=classes)


def compute_eager_topk(x: Tensor, weight: Tensor, _labels: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    return F.linear(x, weight).scatter_(1, classes, -torch.inf).softmax(1).topk(TOP_COUNT)


def compute_fused_log_probs(x: Tensor, weight: Tensor, _labels: Tensor, classes: Tensor) -> Tensor:
    return -ts.linear_log_probs(x, weight, classes).log_prob.mean()


def compute_eager_log_probs(x: Tensor, weight: Tensor, _labels: Tensor, classes: Tensor) -> Tensor:
    return -F.linear(x, weight).log_softmax(1).gather(1, classes).mean()


class Task(NamedTuple):
    name: str
    fused_function: Callable
    eager_function: Callable
    is_training: bool = True
    uses_exclude: bool = True


TASKS = [
    Task("the loss with `exclude`", compute_fused_loss, compute_eager_loss),
    Task(f"top {TOP_COUNT} with `exclude`", compute_fused_topk, compute_eager_topk, is_training=False),
    Task(f"{LIST_SIZE} targets a row", compute_fused_log_probs, compute_eager_log_probs, uses_exclude=False),
]


def create_step(task: Task, case: BenchmarkCase, method: str, device: str) -> StepFunction:
    inputs = make_random_inputs(case if task.is_training else case._replace(trainable=""), device)
    offsets = torch.randint(1, case.class_count, (case.row_count, LIST_SIZE), device=device)
    classes = None if method == WITHOUT_EXCLUDE else (inputs.labels[:, None] + offsets) % case.class_count
    function = task.fused_function if method in (OUR_METHOD, WITHOUT_EXCLUDE) else task.eager_function
    if method == "compile":
        function = torch.compile(function, dynamic=False)
    return inputs.create_step(lambda x, weight, _bias, labels: function(x, weight, labels, classes))


def create_warm_step(task: Task, case: BenchmarkCase, method: str, device: str) -> StepFunction:
    """Return the step after loading its code. Only `torch.compile` needs the full case for that."""
    create_step(task, case if method == "compile" else case.to_tiny(), method, device)()
    return create_step(task, case, method, device)


def compare_task(task: Task, case: BenchmarkCase, args: argparse.Namespace) -> list[str]:
    torch.compiler.reset()
    peer_names = ["eager"] if args.no_compile else ["eager", "compile"]
    methods = [OUR_METHOD, *peer_names, *[WITHOUT_EXCLUDE] * task.uses_exclude]
    steps = {method: create_step(task, case, method, args.device) for method in methods}
    for name in peer_names:
        if (error := compute_max_relative_error(steps[name](), steps[OUR_METHOD]())) > get_tolerance(case):
            raise SystemExit(f"{task.name}, {case}: {OUR_METHOD} differs from {name} by {error:.2g}")
    gemm_inputs = make_random_inputs(case if task.is_training else case._replace(trainable=""), args.device)
    gemm_steps = create_gemm_steps(gemm_inputs, is_16_bit_slow=False)
    times = measure_interleaved(steps | gemm_steps, args.device, args.seconds)
    our_seconds, fastest_peer = times[OUR_METHOD], min(peer_names, key=times.get)

    def format_working_memory(method: str) -> str:
        if args.no_memory:
            return format_megabytes(math.nan)
        peak_bytes = measure_cold_peak_bytes(
            functools.partial(create_warm_step, task, case, method, args.device), args.device
        )
        return format_megabytes(max(0, peak_bytes - case.gradient_bytes * task.is_training))

    return [
        task.name,
        str(case.shape),
        format_duration(our_seconds),
        f"{fastest_peer}, {format_duration(times[fastest_peer])}",
        f"{times[fastest_peer] / our_seconds:.2f}x",
        f"{our_seconds / min(times[name] for name in gemm_steps):.2f}",
        f"{our_seconds / times[WITHOUT_EXCLUDE] - 1:+.0%}" if task.uses_exclude else "",
        format_working_memory(OUR_METHOD),
        format_working_memory(fastest_peer),
    ]


def iter_table_rows(args: argparse.Namespace) -> Iterator[list[str]]:
    time_columns = ["ours", "fastest peer", "speed-up", "ours / bare GEMMs", "cost of `exclude`"]
    yield ["task", "(N, D, K)", *time_columns, "our memory", "its memory"]
    for task in TASKS:
        for case in CASES:
            yield compare_task(task, case.to_tiny() if args.tiny else case, args)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_device_flag(parser)
    parser.add_argument("--seconds", type=float, default=3.0, help="time to spend on each method")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    parser.add_argument("--no-memory", action="store_true", help="skip the memory measurements")
    parser.add_argument("--tiny", action="store_true", help="shrink every case, for a smoke test")
    args = parser.parse_args(argv)
    print(describe_machine(args.device))
    print_table(iter_table_rows(args))


if __name__ == "__main__":
    main()
