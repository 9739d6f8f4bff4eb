"""Time and memory of log-probabilities, divergences, a learnt scale and a margin, compared with plain PyTorch.

    python benchmarks/losses.py speed memory

The peers are eager, `torch.compile`, and a loop over chunks of rows with activation checkpointing.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from bare_gemms import create_gemm_steps
from cases import GPT2, BenchmarkCase, HeadInputs, LossFunction, compute_fused_loss_with_stats, make_random_inputs
from comparison import compute_max_relative_error, get_tolerance, select_peers_to_time
from measure import StepFunction, measure_cold_peak_bytes, measure_interleaved, measure_seconds
from report import (
    add_device_flag,
    describe_machine,
    format_duration,
    format_megabytes,
    parse_args_with_suites,
    print_table,
)
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import torch_softmax as ts

CASES = [BenchmarkCase("head", 2048, 256, 32000, has_bias=False), GPT2._replace(has_bias=False)]
LOOP_CHUNK_SIZES = (128, 512)


class ExtraInputs(NamedTuple):
    """The inputs that the losses need in addition to `x`, `weight` and `labels`."""

    advantage: Tensor  # (row_count,), the weight of each row's log-probability in the policy loss
    label_offset: Tensor  # (row_count,), added to the label's logit in the margin loss
    teacher_x: Tensor  # (row_count, feature_count)
    teacher_weight: Tensor  # (class_count, feature_count)
    logit_scale: Tensor  # a learnt scalar

    def slice_rows(self, row_slice: slice) -> "ExtraInputs":
        return self._replace(
            advantage=self.advantage[row_slice],
            label_offset=self.label_offset[row_slice],
            teacher_x=self.teacher_x[row_slice],
        )


def make_random_extras(case: BenchmarkCase, inputs: HeadInputs) -> ExtraInputs:
    x, weight = inputs.x.detach(), inputs.weight.detach()
    return ExtraInputs(
        advantage=torch.randn(case.row_count, device=x.device),
        label_offset=-torch.rand(case.row_count, device=x.device),
        teacher_x=torch.randn_like(x),
        teacher_weight=torch.randn_like(weight) * case.feature_count**-0.5,
        logit_scale=torch.tensor(1.5, device=x.device, requires_grad=True),
    )


# Each loss is a mean over the rows: (x, weight, labels, extras) -> a scalar.


def compute_fused_policy_loss(x: Tensor, weight: Tensor, labels: Tensor, extras: ExtraInputs) -> Tensor:
    outputs = ts.linear_log_probs(x, weight, labels, temperature=0.8)
    return -(extras.advantage * outputs.log_prob + 0.01 * outputs.entropy).mean()


def compute_eager_policy_loss(x: Tensor, weight: Tensor, labels: Tensor, extras: ExtraInputs) -> Tensor:
    log_probs = (F.linear(x, weight) / 0.8).log_softmax(1)
    entropy = -(log_probs.exp() * log_probs).sum(1)
    return -(extras.advantage * log_probs.gather(1, labels[:, None])[:, 0] + 0.01 * entropy).mean()


def compute_fused_divergence(x: Tensor, weight: Tensor, _labels: Tensor, extras: ExtraInputs, *, beta: float) -> Tensor:
    return ts.linear_divergence(x, weight, extras.teacher_x, extras.teacher_weight, beta=beta)


def compute_eager_divergence(x: Tensor, weight: Tensor, _labels: Tensor, extras: ExtraInputs, *, beta: float) -> Tensor:
    student = F.linear(x, weight).log_softmax(1)
    teacher = F.linear(extras.teacher_x, extras.teacher_weight).log_softmax(1)
    kl = functools.partial(F.kl_div, reduction="batchmean", log_target=True)
    if beta == 0:
        return kl(student, teacher)
    if beta == 1:
        return kl(teacher, student)
    mixture = torch.lerp(student.exp(), teacher.exp(), beta).log()
    return beta * kl(mixture, teacher) + (1 - beta) * kl(mixture, student)


def compute_fused_scaled_loss(x: Tensor, weight: Tensor, labels: Tensor, extras: ExtraInputs) -> Tensor:
    return ts.linear_cross_entropy(x, weight, labels, logit_scale=extras.logit_scale)


def compute_eager_scaled_loss(x: Tensor, weight: Tensor, labels: Tensor, extras: ExtraInputs) -> Tensor:
    return F.cross_entropy(F.linear(x * extras.logit_scale, weight), labels)


def compute_fused_margin_loss(x: Tensor, weight: Tensor, labels: Tensor, extras: ExtraInputs) -> Tensor:
    return ts.linear_cross_entropy(x, weight, labels, label_offset=extras.label_offset)


def compute_eager_margin_loss(x: Tensor, weight: Tensor, labels: Tensor, extras: ExtraInputs) -> Tensor:
    logits = F.linear(x, weight).scatter_add_(1, labels[:, None], extras.label_offset[:, None].to(x.dtype))
    return F.cross_entropy(logits, labels)


class LossBenchmark(NamedTuple):
    name: str
    fused_loss: Callable
    eager_loss: Callable
    logit_matmul_count: int  # how many times the fused loss computes logits


def _make_divergence_benchmark(name: str, beta: float) -> LossBenchmark:
    fused_loss = functools.partial(compute_fused_divergence, beta=beta)
    eager_loss = functools.partial(compute_eager_divergence, beta=beta)
    return LossBenchmark(name, fused_loss, eager_loss, logit_matmul_count=2)


POLICY_BENCHMARK = LossBenchmark(
    "log-probabilities and entropy", compute_fused_policy_loss, compute_eager_policy_loss, logit_matmul_count=2
)
MIXTURE_BENCHMARK = _make_divergence_benchmark("mixture", beta=0.5)
BENCHMARKS = [
    POLICY_BENCHMARK,
    _make_divergence_benchmark("forward KL", beta=0.0),
    _make_divergence_benchmark("reverse KL", beta=1.0),
    MIXTURE_BENCHMARK,
    LossBenchmark("learnt scale", compute_fused_scaled_loss, compute_eager_scaled_loss, logit_matmul_count=1),
    LossBenchmark("margin", compute_fused_margin_loss, compute_eager_margin_loss, logit_matmul_count=1),
]


def make_chunked_loss(loss: Callable, chunk_size: int) -> Callable:
    """Return a version of `loss` that loops over chunks of `chunk_size` rows, with activation checkpointing."""

    def compute_chunked_loss(x: Tensor, weight: Tensor, labels: Tensor, extras: ExtraInputs) -> Tensor:
        loss_sum = 0
        for start in range(0, len(x), chunk_size):
            row_slice = slice(start, start + chunk_size)
            chunk_loss = checkpoint(
                loss, x[row_slice], weight, labels[row_slice], extras.slice_rows(row_slice), use_reentrant=False
            )
            loss_sum = loss_sum + chunk_loss * len(labels[row_slice])
        return loss_sum / len(x)

    return compute_chunked_loss


def bind_extras(loss: Callable, extras: ExtraInputs) -> LossFunction:
    return lambda x, weight, _bias, labels: loss(x, weight, labels, extras)


def benchmark_speed(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["(N, D, K)", "loss", "ours", "fastest peer", "speed-up", "our matmuls", "ours / bare GEMMs"]
    for case in [BenchmarkCase("head", *args.shape, has_bias=False)] if args.shape else CASES:
        case = case.to_tiny() if args.tiny else case
        inputs = make_random_inputs(case, args.device)
        extras = make_random_extras(case, inputs)
        for benchmark in BENCHMARKS:
            yield [str(case.shape), benchmark.name, *_time_benchmark(benchmark, case, inputs, extras, args)]


def _time_benchmark(
    benchmark: LossBenchmark, case: BenchmarkCase, inputs: HeadInputs, extras: ExtraInputs, args: argparse.Namespace
) -> list[str]:
    torch.compiler.reset()
    peers = {"eager": benchmark.eager_loss}
    for chunk_size in LOOP_CHUNK_SIZES:
        peers[f"loop of {chunk_size} rows"] = make_chunked_loss(benchmark.eager_loss, chunk_size)
    if not args.no_compile:
        peers["compile"] = torch.compile(benchmark.eager_loss, dynamic=False)
    if args.no_peers:
        peers = {}
    loss_functions = {"ours": benchmark.fused_loss} | peers
    steps = {name: inputs.create_step(bind_extras(loss, extras)) for name, loss in loss_functions.items()}
    expected = steps["ours"]()
    for name in peers:
        if not (error := compute_max_relative_error(expected, steps[name]())) < get_tolerance(case):
            raise SystemExit(f"{benchmark.name} at {case.shape}: {name} differs from ours by {error:.2g}")

    gemm_steps = create_gemm_steps(inputs, is_16_bit_slow=False, logit_matmul_count=benchmark.logit_matmul_count)
    # Run one step of each peer, and time further only those that could be the fastest or are cheap to time.
    timed_peers = select_peers_to_time({name: measure_seconds(steps[name], args.device) for name in peers})
    timed_steps = {name: steps[name] for name in ["ours", *timed_peers]} | gemm_steps
    times = measure_interleaved(timed_steps, args.device, args.seconds)
    fastest_peer = min(timed_peers, key=times.get, default=None)
    return [
        format_duration(times["ours"]),
        "-" if fastest_peer is None else f"{fastest_peer}, {format_duration(times[fastest_peer])}",
        "-" if fastest_peer is None else f"{times[fastest_peer] / times['ours']:.2f}x",
        str(benchmark.logit_matmul_count + 2),  # the gradients of x and weight take one matmul each
        f"{times['ours'] / min(times[name] for name in gemm_steps):.2f}",
    ]


def benchmark_memory(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["case (N, D, K)", "loss", "working memory"]
    full_case = GPT2._replace(row_count=8192, has_bias=False)
    for name, benchmark, case in (
        (POLICY_BENCHMARK.name, POLICY_BENCHMARK, full_case),
        ("evaluation with statistics", None, full_case._replace(trainable="")),
        (MIXTURE_BENCHMARK.name, MIXTURE_BENCHMARK, full_case),
    ):
        case = case.to_tiny() if args.tiny else case
        warmup_case = case._replace(row_count=min(case.row_count, 1100))
        _create_step(benchmark, warmup_case, args.device)()  # fills the on-disk cache of compiled kernels
        create_step = functools.partial(_create_warmed_step, benchmark, case, args.device)
        peak_bytes = measure_cold_peak_bytes(create_step, args.device)
        yield [str(case), name, format_megabytes(max(peak_bytes - case.gradient_bytes, 0))]


def _create_step(benchmark: LossBenchmark | None, case: BenchmarkCase, device: str) -> StepFunction:
    """Return a step of `benchmark`'s fused loss or, if `benchmark` is None, of evaluation with statistics."""
    inputs = make_random_inputs(case, device)
    if benchmark is None:
        return inputs.create_step(compute_fused_loss_with_stats)
    return inputs.create_step(bind_extras(benchmark.fused_loss, make_random_extras(case, inputs)))


def _create_warmed_step(benchmark: LossBenchmark | None, case: BenchmarkCase, device: str) -> StepFunction:
    _create_step(benchmark, case.to_tiny(), device)()
    return _create_step(benchmark, case, device)


SUITES = {"speed": benchmark_speed, "memory": benchmark_memory}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_device_flag(parser)
    parser.add_argument("--seconds", type=float, default=2.0, help="time to spend on each method")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    parser.add_argument("--no-peers", action="store_true", help="time only ours and the bare GEMMs")
    parser.add_argument("--shape", type=int, nargs=3, metavar=("N", "D", "K"), help="shape for the speed suite")
    parser.add_argument("--tiny", action="store_true", help="shrink every case, for a smoke test")
    args = parse_args_with_suites(parser, SUITES, argv)

    print(describe_machine(args.device))
    for suite in args.suites or SUITES:
        print_table(SUITES[suite](args))


if __name__ == "__main__":
    main()
