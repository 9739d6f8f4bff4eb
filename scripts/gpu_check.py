"""Runs the CUDA tests, the MNIST job and the benchmarks on one GPU, and writes one Markdown report.

It takes under 10 minutes: each step has a timeout, and a step that fails or times out does not stop the others.
The benchmarks print each case as it finishes, so the report includes the partial results of a step that times out.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_BUDGET_SECONDS = 580
MAX_GRACE_SECONDS = 5  # between SIGINT and SIGKILL, during which pytest prints its failures
MAX_OUTPUT_CHARACTERS = 40000  # the report keeps only this many characters from the end of each step's output

PASSED = "passed"
TIMED_OUT = "timed out"

MACHINE_INFO_CODE = """
import torch
print("torch", torch.__version__)
if {device!r} == "cuda":
    import triton
    print("Triton", triton.__version__)
    print(torch.cuda.get_device_name())
"""


class CheckStep(NamedTuple):
    title: str
    arguments: list[str]  # passed to the Python interpreter
    reserved_seconds: float  # reserved for this step, however long the earlier steps take


def make_steps(device: str, output_directory: Path) -> list[CheckStep]:
    """Return the steps. On the CPU the same commands run on tiny shapes, and the CUDA tests are only collected."""
    run_directory = str(output_directory / "mnist")
    train_arguments = ["-m", "torch_softmax", "train", "mnist", "--device", device, "--out", run_directory]
    test_arguments = ["-m", "pytest", "-q", "--tb=short", "-k", "cuda"]
    epoch_arguments = ["benchmarks/training.py", "epoch", "--device", device]
    layer_arguments = ["benchmarks/layer.py", "--device", device]
    model_arguments = ["benchmarks/fused_models.py", "gpt2", "--device", device]
    precompile_arguments = ["benchmarks/precompile.py", "--device", device]
    if device == "cuda":
        test_arguments += ["-n", str(min(16, os.cpu_count() or 1))]
        epoch_arguments += ["--seconds", "1"]
        layer_arguments += ["--seconds", "0.3"]
        model_arguments += ["--seconds", "1"]
        precompile_arguments += ["targets"]
    else:
        test_arguments += ["--collect-only", "-q"]
        epoch_arguments += ["--seconds", "0", "--images", "600"]
        layer_arguments += ["--seconds", "0", "--tiny", "--no-memory"]
        model_arguments += ["--seconds", "0"]

    def make_suite_arguments(*suite_names: str, flags: tuple[str, ...] = ("--no-compile",)) -> list[str]:
        return [*layer_arguments, *suite_names, *flags, "--out", str(output_directory / "-".join(suite_names))]

    # The first step imports torch with a cold disk cache. In each later step, the import takes 5 to 10 seconds. The
    # most informative steps come first, because they get the time that earlier steps leave.
    return [
        CheckStep("Machine", ["-c", MACHINE_INFO_CODE.format(device=device)], reserved_seconds=40),
        CheckStep("Compiling in parallel", precompile_arguments, reserved_seconds=80),
        CheckStep("Each schedule", make_suite_arguments("schedules"), reserved_seconds=40),
        CheckStep("Targets vs every peer", make_suite_arguments("targets", flags=("--kernels",)), reserved_seconds=110),
        CheckStep("CUDA tests", test_arguments, reserved_seconds=150),
        CheckStep("A fused language model", model_arguments, reserved_seconds=35),
        CheckStep("MNIST", train_arguments, reserved_seconds=25),
        CheckStep("An epoch vs a plain loop", epoch_arguments, reserved_seconds=25),
        CheckStep("Row kernel and small shapes", make_suite_arguments("row-kernel", "small"), reserved_seconds=30),
        CheckStep("Large heads", make_suite_arguments("gpu", "alignment", "softcap"), reserved_seconds=45),
    ]


def compute_timeout(step: CheckStep, later_steps: list[CheckStep], remaining_seconds: float) -> float:
    """Return the time that is not reserved for `later_steps`. If too little is left, scale every reservation down."""
    later_reserved_seconds = sum(later_step.reserved_seconds for later_step in later_steps)
    fraction = step.reserved_seconds / (step.reserved_seconds + later_reserved_seconds)
    return max(remaining_seconds - later_reserved_seconds, fraction * remaining_seconds)


class StepResult(NamedTuple):
    status: str
    output: str


def run_step(step: CheckStep, timeout_seconds: float) -> StepResult:
    # Log to a file, since a pipe would stay open until all of the step's worker processes had exited.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log_file:
        command = [sys.executable, "-u", "-X", "utf8", *step.arguments]
        process = subprocess.Popen(command, cwd=ROOT, stdout=log_file, stderr=subprocess.STDOUT, start_new_session=True)
        grace_seconds = min(MAX_GRACE_SECONDS, timeout_seconds / 10)
        try:
            exit_code = process.wait(timeout_seconds - grace_seconds)
            status = PASSED if exit_code == 0 else f"failed with exit code {exit_code}"
        except subprocess.TimeoutExpired:
            stop_process_group(process, grace_seconds)
            status = TIMED_OUT
        except KeyboardInterrupt:
            stop_process_group(process, grace_seconds=0)
            raise
        log_file.seek(0)
        return StepResult(status, log_file.read())


def stop_process_group(process: subprocess.Popen, grace_seconds: float) -> None:
    """Interrupt the process and its workers, and kill any that are still running after `grace_seconds`."""
    if sys.platform == "win32":
        process.kill()
        return
    try:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace_seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_steps(steps: list[CheckStep], report_path: Path, budget_seconds: float) -> bool:
    """Run `steps`, rewrite `report_path` after each, and return whether all passed."""
    deadline = time.monotonic() + budget_seconds
    sections = ["# GPU check"]
    all_passed = True
    pending_steps = list(steps)
    while pending_steps:
        step = pending_steps.pop(0)
        start_time = time.monotonic()
        result = run_step(step, compute_timeout(step, pending_steps, remaining_seconds=deadline - start_time))
        all_passed &= result.status == PASSED

        heading = f"{step.title}: {result.status} ({time.monotonic() - start_time:.0f} s)"
        sections.append(f"## {heading}\n\n````\n{result.output[-MAX_OUTPUT_CHARACTERS:].strip()}\n````")
        report_path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
        print(heading, flush=True)
    return all_passed


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="cpu is a smoke test on tiny shapes")
    parser.add_argument("--budget", type=float, default=DEFAULT_BUDGET_SECONDS, help="total time limit in seconds")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/gpu-check-%Y%m%d-%H%M%S")))
    args = parser.parse_args(argv)

    output_directory = args.out.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    report_path = output_directory / "report.md"
    all_passed = run_steps(make_steps(args.device, output_directory), report_path, args.budget)
    print(f"Written to {report_path}")
    return 0 if all_passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
