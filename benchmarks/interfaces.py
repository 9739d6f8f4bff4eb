"""CPU time of the interfaces that no other benchmark covers, on a small and a large input, against the alternatives."""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import peers
import reader_suites
import torch
import torch.nn.functional as F
import trainer_suites
from cases import BenchmarkCase, compute_fused_loss, compute_fused_loss_with_stats, make_random_inputs
from measure import StepFunction, measure_seconds
from report import JobRow, format_duration, parse_args_with_suites, print_job_header, print_job_rows
from suite_helpers import compare_with_peer, run_python

import torch_softmax as ts

TIMED_PROGRAM = """
import time, torch
{setup}
start = time.perf_counter()
{statement}
print(time.perf_counter() - start)
"""


def time_in_new_process(statement: str, setup: str = "", **environment: str) -> float:
    """Return the seconds that `statement` takes in a new process, after `import torch` and `setup`."""
    program = TIMED_PROGRAM.format(setup=setup, statement=statement)
    return float(run_python("-c", program, **environment))


def measure_and_format_median(measure_once: Callable[[], float]) -> str:
    return format_duration(statistics.median(measure_once() for _ in range(3)))


def time_cold_and_cached(job_name: str, measure_once: Callable[[], float]) -> JobRow:
    cold_time = format_duration(measure_once())
    cached_time = measure_and_format_median(measure_once)
    return JobRow(f"{job_name}: cold, then cached", f"{cold_time}, {cached_time}")


def benchmark_startup(directory: Path) -> Iterator[JobRow]:
    def time_torch_import() -> float:
        return measure_seconds(lambda: run_python("-c", "import torch"))

    def time_package_import() -> float:
        return time_in_new_process("import torch_softmax")

    def time_help_command() -> float:
        return measure_seconds(lambda: run_python("-m", "torch_softmax", "--help"))

    def time_train_command() -> float:
        command = ["-m", "torch_softmax", "train", "mnist", "--out", tempfile.mkdtemp(dir=directory)]
        return measure_seconds(lambda: run_python(*command, NUMBA_CACHE_DIR=str(directory / "mnist")))

    yield JobRow("Python's start and `import torch`", measure_and_format_median(time_torch_import))
    yield JobRow("`import torch_softmax`, after torch", measure_and_format_median(time_package_import))
    yield JobRow("`--help`", measure_and_format_median(time_help_command))
    for row_count, feature_count, class_count in (128, 784, 10), (32, 256, 5000), (1024, 768, 5000):
        time_first_call = functools.partial(
            time_in_new_process,
            f"ts.SoftmaxLinear({feature_count}, {class_count})(x, y).backward()",
            setup=(
                "import torch_softmax as ts; "
                f"x, y = torch.ones({row_count}, {feature_count}), torch.arange({row_count}) % 9"
            ),
            NUMBA_CACHE_DIR=str(directory / f"kernels{row_count}"),
        )
        yield time_cold_and_cached(f"first call at {row_count, feature_count, class_count}", time_first_call)
    yield time_cold_and_cached("`train mnist`", time_train_command)


def benchmark_layer(_directory: Path) -> Iterator[JobRow]:
    yield from benchmark_layer_calls(BenchmarkCase("small", 48, 200, 26))
    yield from benchmark_layer_calls(BenchmarkCase("large", 700, 320, 21000))


def benchmark_layer_calls(case: BenchmarkCase) -> Iterator[JobRow]:
    inputs = make_random_inputs(case, "cpu")
    linear = torch.nn.Linear(case.feature_count, case.class_count)
    head = ts.SoftmaxLinear.from_linear(linear)
    create_step = inputs._replace(weight=linear.weight, bias=linear.bias).create_step
    x = inputs.x
    labels = inputs.labels
    logits = linear(x).detach().requires_grad_()
    teacher_weight = inputs.weight.detach()
    no_grad = torch.no_grad()
    autocast = torch.autocast("cpu", torch.bfloat16)
    torch.compiler.reset()

    def compare_with_torch(job_name: str, our_step: StepFunction, peer_step: StepFunction) -> JobRow:
        return compare_with_peer(f"{job_name} at {case.shape}", our_step, "plain PyTorch", peer_step)

    def compute_fused_head_loss(*_inputs: object) -> torch.Tensor:
        return head(x, labels)

    def compute_eager_head_loss(*_inputs: object) -> torch.Tensor:
        return F.cross_entropy(linear(x), labels)

    def compute_fused_log_probs(*_inputs: object) -> torch.Tensor:
        return head.log_probs(x, labels).log_prob.sum()

    def compute_eager_log_probs(*_inputs: object) -> torch.Tensor:
        return linear(x).log_softmax(1).gather(1, labels[:, None]).sum()

    def compute_fused_divergence(*_inputs: object) -> torch.Tensor:
        return head.divergence(x, x.detach(), teacher_weight)

    def compute_eager_divergence(*_inputs: object) -> torch.Tensor:
        teacher_log_probs = F.linear(x.detach(), teacher_weight).log_softmax(1)
        return F.kl_div(linear(x).log_softmax(1), teacher_log_probs, reduction="batchmean", log_target=True)

    def create_logits_step(cross_entropy: Callable) -> StepFunction:
        return lambda: torch.autograd.grad(cross_entropy(logits, labels), logits)

    yield compare_with_torch("`head(x, y)`", create_step(compute_fused_head_loss), create_step(compute_eager_head_loss))
    yield compare_with_torch(
        "under `torch.compile`",
        create_step(torch.compile(compute_fused_loss)),
        create_step(torch.compile(peers.compute_eager_loss)),
    )
    yield compare_with_torch(
        "under autocast", create_step(autocast(compute_fused_loss)), create_step(autocast(peers.compute_eager_loss))
    )
    yield compare_with_torch(
        "`cross_entropy`", create_logits_step(ts.cross_entropy), create_logits_step(F.cross_entropy)
    )
    yield compare_with_torch(
        "`head.log_probs`", create_step(compute_fused_log_probs), create_step(compute_eager_log_probs)
    )
    yield compare_with_torch(
        "`head.divergence`", create_step(compute_fused_divergence), create_step(compute_eager_divergence)
    )
    yield compare_with_torch(
        "statistics under `no_grad`",
        no_grad(lambda: compute_fused_loss_with_stats(*inputs)),
        no_grad(lambda: peers.compute_eager_loss_with_stats(*inputs)),
    )
    yield compare_with_torch("loss under `no_grad`", no_grad(compute_fused_head_loss), no_grad(compute_eager_head_loss))
    yield compare_with_torch(
        "`predict_proba`", no_grad(lambda: head.predict_proba(x)), no_grad(lambda: linear(x).softmax(1))
    )
    yield compare_with_torch("`topk`", no_grad(lambda: head.topk(x)), no_grad(lambda: linear(x).softmax(1).topk(5)))


SUITES = {
    "startup": benchmark_startup,
    "layer": benchmark_layer,
    "readers": reader_suites.benchmark_readers,
    "backbone": reader_suites.benchmark_backbone,
    "fitting": trainer_suites.benchmark_fitting,
    "commands": trainer_suites.benchmark_commands,
}


def main(argv: list[str] | None = None) -> None:
    args = parse_args_with_suites(argparse.ArgumentParser(description=__doc__), SUITES, argv)
    print_job_header()
    with tempfile.TemporaryDirectory() as directory:
        for suite in args.suites or SUITES:
            print_job_rows(SUITES[suite](Path(directory)))


if __name__ == "__main__":
    main()
