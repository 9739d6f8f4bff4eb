"""Fills Triton's and Inductor's caches for suites of layer.py, in parallel, so that a timed run need not compile.

python benchmarks/precompile.py targets small
"""

import argparse
import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor

import peers
import torch
import torch._inductor.config
from cases import CASE_SUITES, OUR_METHOD, BenchmarkCase, make_random_inputs
from report import add_device_flag, parse_args_with_suites
from schedule_steps import create_schedule_steps

MAX_WORKERS = 12
MAX_LARGE_WORKERS = 6  # for jobs that may hold a large head's logits in GPU memory


def run_in_parallel[Job](function: Callable[[Job], object], jobs: Iterable[Job], max_workers: int) -> Iterator[str]:
    """Call `function` on each job in new processes, and yield a message for each call that raises."""
    worker_count = min(max_workers, os.cpu_count() or 1)
    with ProcessPoolExecutor(worker_count, mp_context=multiprocessing.get_context("spawn")) as executor:
        for job, future in [(job, executor.submit(function, job)) for job in jobs]:
            if error := future.exception():
                yield f"{job} failed with {type(error).__name__}: {str(error)[:200]!r}"


def run_method_once(job: tuple[BenchmarkCase, str, str]) -> None:
    case, method, device = job
    # The workers share the GPU, so the winners of their autotuning must not be reused.
    torch._inductor.config.autotune_local_cache = False
    inputs = make_random_inputs(case, device)
    if method == OUR_METHOD:
        steps = create_schedule_steps(inputs).values()
    else:
        steps = [inputs.create_step(peers.get_available_peers(case, device, include_compiled=True)[method])]
    for step in steps:
        with contextlib.suppress(torch.OutOfMemoryError):  # the timed run, which has the GPU to itself, compiles it
            step()
        torch.cuda.empty_cache()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_device_flag(parser)
    args = parse_args_with_suites(parser, CASE_SUITES, argv)
    jobs = [
        (case, method, args.device)
        for suite in args.suites
        for case in CASE_SUITES[suite]
        for method in [OUR_METHOD, *peers.get_available_peers(case, args.device, include_compiled=True)]
        if method == OUR_METHOD or method.startswith("compile")
    ]
    for message in run_in_parallel(run_method_once, jobs, MAX_LARGE_WORKERS):
        print(message, flush=True)
    print(f"Ran {len(jobs)} combinations of a case and a method.")


if __name__ == "__main__":
    main()
