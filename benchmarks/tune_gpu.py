"""Times candidate tiles and size limits on this GPU, and prints its entry for torch_softmax/kernels/gpu/tuning.py.

    python benchmarks/tune_gpu.py              # the tiles, and then the limits
    python benchmarks/tune_gpu.py tiles

The candidates are first compiled in parallel. One that fails to compile or whose result differs from that of the
current tiles is reported and skipped. The limits are then timed with the fastest tiles.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from cases import BenchmarkCase, make_random_inputs
from comparison import compute_max_relative_error
from measure import measure_interleaved
from precompile import MAX_WORKERS, run_in_parallel
from report import add_device_flag, describe_machine, format_duration, parse_args_with_suites
from schedule_steps import create_schedule_steps
from torch import Tensor

from torch_softmax.kernels.gpu import matmul_launch, tuning
from torch_softmax.kernels.gpu.tuning import GpuTuning, TileKey, Tiles
from torch_softmax.runtime import memory
from torch_softmax.runtime.records import STATE_COLUMNS, LossOptions, RowKernelArgs

DTYPE_NAMES = {2: "bfloat16", 4: "float32"}  # by item size
TILE_CASE = BenchmarkCase("tiles", 8192, 0, 100000, has_bias=False)  # the feature count comes from the `TileKey`
MAX_TILE_CASE_FEATURES = 768
MAX_RESIDENT_FEATURES = 128  # up to here, a tile holds all the features, as `GpuFlash` requires
MAX_CANDIDATE_ERROR = 0.01
# The schedules that pass over stored logits. A limit is where one of the others stops being faster than these.
BASELINE_SCHEDULES = "GpuSingleChunk", "RowChunks"


def list_candidates(key: TileKey) -> list[Tiles]:
    """Return tiles that give each thread at most 128 logits."""
    if key.max_features > MAX_RESIDENT_FEATURES:
        shapes = [(64, 128, 4), (64, 256, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8), (256, 128, 8)]
        pipelines = [(32, 4), (64, 2), (64, 3), (64, 4)]
    else:
        shapes = [(64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 32, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)]
        pipelines = [(key.max_features, 2), (key.max_features, 3)]
    candidates = []
    for (block_size, loop_size, warps), (features, stages) in itertools.product(shapes, pipelines):
        rows, classes = (loop_size, block_size) if key.kernel == "dw" else (block_size, loop_size)
        candidates.append(Tiles(rows, classes, features, warps, stages))
    return candidates


def create_kernel_step(key: TileKey, case: BenchmarkCase, device: str) -> Callable[[Tiles], list[Tensor]]:
    """Return a function that runs the kernel of `key` with the given tiles, as in training, and returns its results."""
    case = case._replace(feature_count=min(key.max_features, MAX_TILE_CASE_FEATURES), dtype=DTYPE_NAMES[key.itemsize])
    x, weight, _bias, labels = make_random_inputs(case._replace(trainable=""), device)
    state = x.new_empty((len(x), len(STATE_COLUMNS)), dtype=torch.float32)
    row_args = RowKernelArgs(len(weight), labels=labels, state=state, allows_partial_state=True)
    operands = matmul_launch.make_operands(x, weight, row_args, LossOptions())

    if key.kernel == "dw":
        summary, _ = matmul_launch.compute_softmax(operands, shard=None, needs_summary=True)
        terms = matmul_launch.compute_gradient_terms(operands.reuse_state(), summary)

        def run_kernel() -> list[Tensor]:
            dw = torch.empty_like(weight)
            matmul_launch.compute_weight_gradients(operands, terms, dw, db=None)
            return [dw]
    elif key.max_features <= MAX_RESIDENT_FEATURES:

        def run_kernel() -> list[Tensor]:
            return [matmul_launch.compute_softmax(operands, shard=None, needs_weighted_sum=True).weighted_sum]
    else:

        def run_kernel() -> list[Tensor]:
            exps = memory.allocate_logits(len(x), len(weight), x.dtype, like=x)
            matmul_launch.compute_softmax(operands, shard=None, exps=exps)
            return [exps[-64:, : len(weight)]]

    def run_with_tiles(tiles: Tiles) -> list[Tensor]:
        with mock.patch.dict(tuning.get_tuning(x.device).tiles, {key: tiles}):
            return run_kernel()

    return run_with_tiles


def compile_candidate(job: tuple[TileKey, Tiles]) -> None:
    key, tiles = job
    # Triton specialises on whether sizes are multiples of 16, so these sizes give the variants that are timed.
    create_kernel_step(key, TILE_CASE._replace(row_count=256, class_count=4096), "cuda")(tiles)


def tune_tiles(key: TileKey, args: argparse.Namespace) -> Tiles:
    """Print the time of each candidate for `key`, and return the fastest."""
    run_kernel = create_kernel_step(key, TILE_CASE.to_tiny() if args.tiny else TILE_CASE, args.device)
    current_tiles = tuning.get_tuning(torch.device(args.device)).tiles[key]
    expected = run_kernel(current_tiles)
    steps = {}
    for tiles in {current_tiles, *list_candidates(key)[: 1 if args.tiny else None]}:
        try:
            error = compute_max_relative_error(expected, run_kernel(tiles))
        except Exception as exception:  # usually too little shared memory
            print(f"{tuple(key)} {tuple(tiles)}: {type(exception).__name__}")
            continue
        if error < MAX_CANDIDATE_ERROR:
            steps[tiles] = functools.partial(run_kernel, tiles)
        else:
            print(f"{tuple(key)} {tuple(tiles)}: the result differs by {error:.2g}")
    times = measure_interleaved(steps, args.device, args.seconds)
    for tiles in sorted(times, key=times.get):
        marker = " (current)" if tiles == current_tiles else ""
        print(f"{tuple(key)} {tuple(tiles)}: {format_duration(times[tiles])}{marker}", flush=True)
    return min(times, key=times.get)


def is_fastest(schedule_name: str, other_names: tuple[str, ...], case: BenchmarkCase, args: argparse.Namespace) -> bool:
    """Print the times of a training step on the named schedules, and return whether `schedule_name` has the lowest."""
    case = case.to_tiny()._replace(row_count=2) if args.tiny else case
    steps = create_schedule_steps(make_random_inputs(case, args.device), backend="triton")
    steps = {name: step for name, step in steps.items() if name in (schedule_name, *other_names)}
    times = measure_interleaved(steps, args.device, args.seconds)
    print(f"{case}: {', '.join(f'{name} {format_duration(seconds)}' for name, seconds in times.items())}", flush=True)
    return min(times, key=times.get) == schedule_name


def tune_limits(args: argparse.Namespace) -> Iterator[tuple[str, int]]:
    """Yield the name and the value of each limit of `GpuTuning`."""

    def find_limit(values: list[int], make_case: Callable[[int], BenchmarkCase], *names: str, default: int) -> int:
        """Return the last of `values` up to which the first of `names` is the fastest, or else `default`."""
        schedule_name, *other_names = *names, *BASELINE_SCHEDULES
        faster_values = itertools.takewhile(
            lambda value: is_fastest(schedule_name, tuple(other_names), make_case(value), args),
            values[: 1 if args.tiny else None],
        )
        return [default, *faster_values][-1]

    def make_case(row_count: int, feature_count: int, class_count: int, dtype: str = "bfloat16") -> BenchmarkCase:
        return BenchmarkCase("limits", row_count, feature_count, class_count, dtype, trainable="xW", has_bias=False)

    def vary_features(dtype: str) -> Callable[[int], BenchmarkCase]:
        return lambda feature_count: make_case(8192, feature_count, 100000, dtype)

    def vary_logits(logit_count: int) -> BenchmarkCase:
        return make_case(logit_count // 2**14, 64, 2**14)

    def vary_classes(class_count: int) -> BenchmarkCase:
        return make_case(2**28 // class_count, 64, class_count)

    small_sizes, large_sizes = [32, 64, 128], [256, 384, 512, 768, 1024, 1536, 2048]
    logit_counts, class_counts = [2**power for power in range(29, 21, -1)], [2**power for power in range(13, 5, -1)]
    yield "min_logits", find_limit(logit_counts, vary_logits, "GpuFlash", default=2**30)
    yield "min_classes", find_limit(class_counts, vary_classes, "GpuFlash", default=2**14)
    yield (
        "max_flash_features",
        find_limit(small_sizes, vary_features("bfloat16"), "GpuFlash", "GpuExpEpilogue", default=0),
    )
    yield "max_float32_features", find_limit(small_sizes, vary_features("float32"), "GpuFlash", default=0)
    yield "max_features", find_limit(large_sizes, vary_features("bfloat16"), "GpuExpEpilogue", default=128)


def format_entry(capability: tuple[int, int], entry: GpuTuning) -> str:
    limits = ", ".join(f"{name}={value}" for name, value in entry._asdict().items() if name != "tiles")
    tile_lines = [f"            {tuple(key)}: Tiles{tuple(tiles)}," for key, tiles in entry.tiles.items()]
    lines = [
        f"    {capability}: GpuTuning(",
        f"        {limits},",
        "        tiles={",
        *tile_lines,
        "        },",
        "    ),",
    ]
    return "\n".join(lines).replace("'", '"')


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_device_flag(parser)
    parser.add_argument("--seconds", type=float, default=0.1, help="time to spend on each candidate")
    parser.add_argument("--tiny", action="store_true", help="a smoke test, which also runs in Triton's interpreter")
    args = parse_args_with_suites(parser, ["tiles", "limits"], argv)
    suites = args.suites or ["tiles", "limits"]

    print(describe_machine(args.device))
    device = torch.device(args.device)
    entry = tuning.get_tuning(device)
    with mock.patch.dict(entry.tiles):
        if "tiles" in suites:
            keys = list(map(TileKey._make, entry.tiles))
            if not args.tiny:  # `tune_tiles` reports the failures
                jobs = [(key, tiles) for key in keys for tiles in list_candidates(key)]
                list(run_in_parallel(compile_candidate, jobs, MAX_WORKERS))
            entry.tiles.update({key: tune_tiles(key, args) for key in keys})
        if "limits" in suites:
            entry = entry._replace(**dict(tune_limits(args)))
        print(f"\n{format_entry(tuning.get_gpu_properties(device).capability, entry)}")


if __name__ == "__main__":
    main()
