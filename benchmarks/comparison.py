"""Comparison of our loss with the baselines in peers.py on one case: correctness, then time and memory."""

import argparse
import functools
import math
from typing import NamedTuple

import peers
from bare_gemms import create_gemm_steps
from cases import (
    OUR_METHOD,
    BenchmarkCase,
    HeadInputs,
    LossFunction,
    compute_fused_loss,
    compute_fused_loss_with_stats,
    make_random_inputs,
)
from measure import (
    StepFunction,
    estimate_warm_seconds,
    measure_cold_peak_bytes,
    measure_interleaved,
    measure_seconds,
    profile_main_kernels,
)
from torch import Tensor

EAGER_SAMPLE_ROWS = 32  # the eager peer's time for all rows is extrapolated from this many rows
# If an eager step is estimated to take longer than this on a CPU, the bare GEMMs are timed only in float32, because
# the 16-bit ones cannot be the fastest.
MAX_16_BIT_EAGER_SECONDS = 10
# Each peer is first timed for one step. If that time exceeds both limits below, it is reported with no further timing.
MAX_CHEAP_STEP_SECONDS = 0.5
MAX_COMPETITIVE_SLOWDOWN = 1.5  # a multiple of the fastest peer's time


class MethodCost(NamedTuple):
    seconds: float
    working_bytes: float  # peak memory beyond the inputs and their gradients, or NaN if it was not measured


class CaseComparison(NamedTuple):
    case: BenchmarkCase
    our_cost: MethodCost
    peer_costs: dict[str, MethodCost]
    gemm_seconds: float  # time of the bare GEMMs
    notes: list[str]  # why any peers were skipped
    main_kernels: dict[str, list[str]]  # `profile_main_kernels` of each method, with `--kernels`


def compare_case(case: BenchmarkCase, args: argparse.Namespace) -> CaseComparison:
    inputs = make_random_inputs(case, args.device)
    our_loss_function = _get_our_loss_function(case)

    eager_seconds = _estimate_eager_seconds(case, args.device)
    # In a 16-bit case on a CPU, all peers are skipped if an eager step is estimated to exceed `args.limit` seconds.
    are_peers_too_slow = args.device == "cpu" and case.dtype != "float32" and eager_seconds > args.limit
    if are_peers_too_slow:
        peer_loss_functions = {}
        notes = [
            f"{case}: peers skipped: {EAGER_SAMPLE_ROWS} rows of eager extrapolate to {eager_seconds:.0f} s per step."
        ]
        inputs.create_step(our_loss_function)()  # compiles the kernels
    else:
        peer_loss_functions, notes = _filter_correct_peers(
            case, inputs, our_loss_function, _select_requested_peers(case, args)
        )

    loss_functions = {OUR_METHOD: our_loss_function} | peer_loss_functions
    single_step_seconds = {
        name: measure_seconds(inputs.create_step(loss), args.device) for name, loss in peer_loss_functions.items()
    }
    timed_methods = [OUR_METHOD, *select_peers_to_time(single_step_seconds)]
    steps = {name: inputs.create_step(loss_functions[name]) for name in timed_methods}
    is_16_bit_slow = are_peers_too_slow or eager_seconds > MAX_16_BIT_EAGER_SECONDS
    gemm_steps = create_gemm_steps(inputs, is_16_bit_slow=is_16_bit_slow)
    times = single_step_seconds | measure_interleaved(steps | gemm_steps, args.device, args.seconds)
    costs = {
        name: MethodCost(times[name], math.nan if args.no_memory else measure_working_bytes(case, name, args.device))
        for name in loss_functions
    }

    return CaseComparison(
        case=case,
        our_cost=costs[OUR_METHOD],
        peer_costs={name: costs[name] for name in peer_loss_functions},
        gemm_seconds=min(times[name] for name in gemm_steps),
        notes=notes,
        main_kernels={
            name: profile_main_kernels(inputs.create_step(loss), args.device)
            for name, loss in loss_functions.items()
            if args.kernels
        },
    )


def select_peers_to_time(step_seconds: dict[str, float]) -> list[str]:
    """Return the peers that could be the fastest or are cheap to time, given the time of one step of each."""
    max_seconds = max(MAX_CHEAP_STEP_SECONDS, MAX_COMPETITIVE_SLOWDOWN * min(step_seconds.values(), default=0))
    return [name for name, seconds in step_seconds.items() if seconds <= max_seconds]


def _get_our_loss_function(case: BenchmarkCase) -> LossFunction:
    return peers.bind_softcap(compute_fused_loss, case) if case.trainable else compute_fused_loss_with_stats


def measure_working_bytes(case: BenchmarkCase, method: str, device: str) -> float:
    """Return the peak memory of the first step of `method`, excluding the inputs and their gradients.

    `method` is `OUR_METHOD` or a peer's name.
    """
    peak_bytes = measure_cold_peak_bytes(functools.partial(_create_step, case, method, device), device)
    return max(peak_bytes - case.gradient_bytes, 0)


def _create_step(case: BenchmarkCase, method: str, device: str) -> StepFunction:
    is_compiled = method.startswith("compile")
    if method == OUR_METHOD:
        loss = _get_our_loss_function(case)
    else:
        loss = peers.get_available_peers(case, device, include_compiled=is_compiled)[method]
    # Warm up on a tiny case to load the code. A compiled peer needs the full case, because `torch.compile` compiles
    # for each shape, and the compiler's memory must be excluded from the measurement.
    make_random_inputs(case if is_compiled else case.to_tiny(), device).create_step(loss)()
    return make_random_inputs(case, device).create_step(loss)


def compute_max_relative_error(expected: list[Tensor], actual: list[Tensor]) -> float:
    """Return the largest relative error among the loss and the gradients."""
    return max(_compute_relative_error(reference, tensor) for reference, tensor in zip(expected, actual, strict=True))


def _compute_relative_error(reference: Tensor, tensor: Tensor) -> float:
    reference = reference.detach().float()
    difference = reference - tensor.detach().float()
    error = float(difference.norm() / reference.norm())
    return math.inf if math.isnan(error) else error  # `max` could ignore a NaN


def get_tolerance(case: BenchmarkCase) -> float:
    return 1e-3 if case.dtype == "float32" else 5e-2


def _estimate_eager_seconds(case: BenchmarkCase, device: str) -> float:
    sample_case = case._replace(row_count=min(case.row_count, EAGER_SAMPLE_ROWS), ignored_fraction=0.0)
    step = make_random_inputs(sample_case, device).create_step(peers.get_eager_loss_function(sample_case))
    return estimate_warm_seconds(step, device) * case.row_count / sample_case.row_count


def _select_requested_peers(case: BenchmarkCase, args: argparse.Namespace) -> dict[str, LossFunction]:
    available_peers = peers.get_available_peers(case, args.device, include_compiled=not args.no_compile)
    if args.peer is None:
        return available_peers
    return {name: loss for name, loss in available_peers.items() if name == "eager" or name in args.peer}


def _filter_correct_peers(
    case: BenchmarkCase, inputs: HeadInputs, our_loss_function: LossFunction, candidates: dict[str, LossFunction]
) -> tuple[dict[str, LossFunction], list[str]]:
    """Return the candidates whose loss and gradients match ours, and a note on each rejected candidate.

    Exit if the "eager" candidate's results differ from ours: eager is the reference, so our results are then wrong.
    """
    expected = inputs.create_step(our_loss_function)()
    correct_peers = {}
    notes = []
    for name, loss in candidates.items():
        try:
            error = compute_max_relative_error(expected, inputs.create_step(loss)())
        except Exception as exception:  # report the peer's failure, and continue with the others
            notes.append(f"{case}: {name} failed with {type(exception).__name__}: {str(exception)[:100]!r}.")
            continue
        if error < get_tolerance(case):
            correct_peers[name] = loss
        elif name == "eager":
            raise SystemExit(f"{case}: {OUR_METHOD} differs from eager by {error:.2g}")
        else:
            notes.append(f"{case}: {name} skipped, because its results differ by {error:.2g}.")
    return correct_peers, notes
