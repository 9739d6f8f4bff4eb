"""The example scripts train successfully, and the GPU check runs all of its steps within its time budget."""

import re
import runpy
import sys
import time
from pathlib import Path

import gpu_check
import pytest
import tokenizers
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    """A function that runs a script as `__main__` in an empty directory, and returns its stdout."""
    monkeypatch.chdir(tmp_path)

    def run_script(path, *flags):
        monkeypatch.setattr(sys, "argv", [path, *map(str, flags)])
        runpy.run_path(str(ROOT / path), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def read_scalar_tags(directory):
    (run_directory,) = directory.glob("runs/*")
    return EventAccumulator(str(run_directory)).Reload().Tags()["scalars"]


def parse_numbers(pattern, output):
    return [float(number) for number in re.findall(pattern, output)]


def test_train_mnist_exceeds_minimum_accuracy_and_logs_validation_accuracy(run_script, tmp_path):
    output = run_script("scripts/train_mnist.py", "--epochs", 1)
    (accuracy,) = parse_numbers(r"test accuracy ([\d.]+)%", output)
    assert accuracy > 88
    assert "accuracy/val" in read_scalar_tags(tmp_path)


def test_train_cnn_exceeds_minimum_accuracy_and_logs_head_loss(run_script, tmp_path):
    output = run_script("scripts/train_cnn.py", "--epochs", 1, "--rows", 5000)
    (accuracy,) = parse_numbers(r"test accuracy ([\d.]+)%", output)
    assert accuracy > 90
    assert "head/loss" in read_scalar_tags(tmp_path)


@pytest.fixture
def language_model_flags(tmp_path):
    """Flags for a tiny GPT-2 with no dropout, and for a text that fills exactly one batch."""
    words = ["the", "head", "is", "fused"]
    vocabulary = tokenizers.models.WordLevel({word: token_id for token_id, word in enumerate(words)}, unk_token="the")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model_directory = tmp_path / "model"
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model_directory)

    sizes = dict(vocab_size=len(words), n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    config = transformers.GPT2Config(**sizes, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    transformers.GPT2LMHeadModel(config).save_pretrained(model_directory)

    text_path = tmp_path / "text.txt"
    text_path.write_text(" ".join(words * 4))
    size_flags = ["--batch-size", 2, "--length", 8, "--steps", 3]
    return ["--model", model_directory, "--text", text_path, *size_flags, "--device", "cpu"]


@pytest.mark.filterwarnings("error:.*is not fused")
def test_finetune_lm_reduces_loss_and_saves_model(run_script, language_model_flags, tmp_path):
    output = run_script("scripts/finetune_lm.py", *language_model_flags, "--save", "tuned")
    first, second, third = parse_numbers(r"loss ([\d.]+)", output)
    assert first > second > third
    assert "head/loss" in read_scalar_tags(tmp_path)
    assert (tmp_path / "tuned" / "model.safetensors").exists()


def test_finetune_lm_rejects_text_shorter_than_one_batch(run_script, language_model_flags):
    with pytest.raises(SystemExit, match=r"the text has 16 tokens, but --batch-size \* --length is 18"):
        run_script("scripts/finetune_lm.py", *language_model_flags, "--length", 9)


def test_finetune_lm_losses_match_for_original_and_fused_models(run_script, language_model_flags):
    output = run_script("benchmarks/language_model.py", *language_model_flags)
    original_losses = parse_numbers(r"original ([\d.]+)", output)
    assert len(original_losses) == 3
    assert parse_numbers(r"fused ([\d.]+)", output) == pytest.approx(original_losses, abs=1e-4)
    assert output.count("GB at its peak") == 2


def make_python_step(title, code):
    return gpu_check.CheckStep(title, ["-c", code], reserved_seconds=1)


def test_gpu_check_continues_after_failed_step(tmp_path):
    steps = [make_python_step("first", "raise SystemExit('broken')"), make_python_step("second", "print('finished')")]
    assert not gpu_check.run_steps(steps, tmp_path / "report.md", budget_seconds=600)
    report = (tmp_path / "report.md").read_text()
    assert re.search(r"first: failed.*broken.*second: passed.*finished", report, re.DOTALL)


def test_gpu_check_kills_timed_out_steps_and_reports_their_output(tmp_path):
    hanging_code = (
        "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); print('started'); time.sleep(600)"
    )
    steps = [
        make_python_step("first", hanging_code),
        make_python_step("second", hanging_code),
        make_python_step("third", "print('finished')"),
    ]
    start_time = time.monotonic()
    assert not gpu_check.run_steps(steps, tmp_path / "report.md", budget_seconds=9)
    assert time.monotonic() - start_time < 60
    report = (tmp_path / "report.md").read_text()
    assert re.search(
        r"first: timed out.*started.*second: timed out.*started.*third: passed.*finished", report, re.DOTALL
    )


@pytest.mark.skipif(sys.platform == "win32", reason="on Windows a step is killed without SIGINT")
def test_timed_out_step_can_print_during_grace_period():
    code = "import signal, sys, time; signal.signal(signal.SIGINT, lambda *_: sys.exit('2 failed')); time.sleep(600)"
    result = gpu_check.run_step(make_python_step("tests", code), timeout_seconds=5)
    assert result.status == "timed out"
    assert "2 failed" in result.output


@pytest.mark.parametrize("budget_seconds", [gpu_check.DEFAULT_BUDGET_SECONDS, 100, 1000])
def test_timeouts_sum_to_budget_when_every_step_times_out(tmp_path, budget_seconds):
    pending_steps = gpu_check.make_steps("cuda", tmp_path)
    remaining_seconds = budget_seconds
    while pending_steps:
        step = pending_steps.pop(0)
        timeout_seconds = gpu_check.compute_timeout(step, pending_steps, remaining_seconds)
        assert timeout_seconds >= 0.999 * step.reserved_seconds * min(
            1, budget_seconds / gpu_check.DEFAULT_BUDGET_SECONDS
        )
        remaining_seconds -= timeout_seconds
    assert remaining_seconds == pytest.approx(0, abs=1e-6)


def test_gpu_check_passes_on_cpu(tmp_path, monkeypatch, capsys):
    run_in_subprocess = gpu_check.run_step

    def run_step(step, timeout_seconds):
        """Run the benchmarks in this process, since a subprocess would spend most of its time on imports."""
        if "pytest" in step.arguments:  # this suite has already collected the other files
            step = step._replace(arguments=[*step.arguments, "tests/kernels/test_cuda.py"])
        if not step.arguments[0].startswith("benchmarks/"):
            return run_in_subprocess(step, timeout_seconds)
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", step.arguments)
        runpy.run_path(str(ROOT / step.arguments[0]), run_name="__main__")
        return gpu_check.StepResult(gpu_check.PASSED, capsys.readouterr().out)

    monkeypatch.setattr(gpu_check, "run_step", run_step)
    with torch.compiler.set_stance("force_eager"):  # compiling Inductor's C++ would take longer than any step
        exit_code = gpu_check.main(["--device", "cpu", "--budget", "3000", "--out", str(tmp_path)])
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert exit_code == 0, report
    case_names = "GB/s", "CNN head", "GPT-2, padded", "soft cap", "60% ignored", "an MNIST epoch", "GPT-2 with D = 48"
    for expected_text in *case_names, "| compile |", "| default schedule |", "| eager | `aten::":
        assert expected_text in report
