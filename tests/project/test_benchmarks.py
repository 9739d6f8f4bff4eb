"""Tests that the layer benchmarks run, time only methods with correct results, and keep partial results."""

import sys

import class_lists
import comparison
import layer
import layer_suites
import losses
import peers
import precompile
import pytest
import torch
from cases import OUR_METHOD, BenchmarkCase, compute_fused_loss, make_random_inputs

SHAPE_FLAGS = ["--shape", "64", "32", "50"]


@pytest.fixture
def run_layer_benchmark(tmp_path):
    """A function that runs layer.py on the CPU with the minimum of timing, and returns its Markdown report."""

    def run_layer_benchmark(*flags):
        layer.main([*flags, "--device", "cpu", "--seconds", "0", "--no-compile", "--no-memory", "--out", str(tmp_path)])
        return (tmp_path / "benchmark.md").read_text(encoding="utf-8")

    return run_layer_benchmark


def compute_incorrect_loss(x, weight, bias, labels):
    return 1.1 * peers.compute_eager_loss(x, weight, bias, labels)


def test_layer_benchmark_writes_table_and_plot(run_layer_benchmark, tmp_path):
    assert "| head (64, 32, 50) float32 | eager |" in run_layer_benchmark(*SHAPE_FLAGS)
    assert (tmp_path / "shape.png").exists()


@pytest.mark.parametrize(
    "suite, expected_text",
    [
        ("few", "odd (65, 75, 13) float32 | eager"),
        ("large", "evaluation with statistics (64, 64, 65) float32 | eager"),
        ("memory", "| torch_softmax |"),
        ("options", "| soft targets |"),
        ("random", "of 3 shapes"),
    ],
    ids=["few", "large", "memory", "options", "random"],
)
def test_layer_suites_run_on_tiny_shapes(run_layer_benchmark, monkeypatch, suite, expected_text):
    monkeypatch.setattr(layer_suites, "RANDOM_SHAPE_COUNT", 3)
    assert expected_text in run_layer_benchmark(suite, "--tiny")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_working_memory_includes_scratch_buffers_that_later_calls_reuse():
    """The CPU kernels keep up to 8 MiB of scratch memory per thread, so it can be measured only in a new process."""
    case = BenchmarkCase("head", 1000, 64, 1500)
    make_random_inputs(case, "cpu").create_step(compute_fused_loss)()
    assert comparison.measure_working_bytes(case, OUR_METHOD, "cpu") >= 1000 * 1500 * 4


def test_layer_benchmark_exits_if_our_loss_differs_from_eager(run_layer_benchmark, monkeypatch):
    monkeypatch.setattr(comparison, "compute_fused_loss", compute_incorrect_loss)
    with pytest.raises(SystemExit, match="differs from eager"):
        run_layer_benchmark(*SHAPE_FLAGS)


def test_nan_gradient_gives_large_relative_error():
    loss = torch.tensor(1.0)
    assert comparison.compute_max_relative_error([loss, torch.ones(3)], [loss, torch.full((3,), torch.nan)]) > 1


def test_incorrect_or_failing_peer_is_reported_and_not_timed(run_layer_benchmark, monkeypatch):
    def raise_memory_error(x, weight, bias, labels):
        raise MemoryError("too many logits")

    candidates = {"eager": peers.compute_eager_loss, "wrong": compute_incorrect_loss, "broken": raise_memory_error}
    monkeypatch.setattr(peers, "get_available_peers", lambda case, device, include_compiled: candidates)
    report = run_layer_benchmark(*SHAPE_FLAGS)
    assert "wrong skipped, because its results differ by 0.1" in report
    assert "broken failed with MemoryError: 'too many logits'" in report
    assert "| wrong |" not in report


def test_much_slower_peer_runs_only_twice(run_layer_benchmark, monkeypatch):
    """The peer runs once for the correctness check and once to be timed."""
    calls = []

    def compute_slow_loss(*inputs):
        calls.append(inputs)
        return peers.compute_eager_loss(*inputs)

    def measure_fake_seconds(step, device):
        initial_call_count = len(calls)
        step()
        return 9.0 if len(calls) > initial_call_count else 1.0

    candidates = {"eager": peers.compute_eager_loss, "slow": compute_slow_loss}
    monkeypatch.setattr(comparison, "measure_seconds", measure_fake_seconds)
    monkeypatch.setattr(peers, "get_available_peers", lambda case, device, include_compiled: candidates)
    assert "| slow | 9 s |" in run_layer_benchmark(*SHAPE_FLAGS)
    assert len(calls) == 2


def test_interrupted_benchmark_keeps_its_finished_cases(run_layer_benchmark, tmp_path, monkeypatch):
    def interrupt_at_second_case(case, args):
        if case.name == "CNN head":
            raise KeyboardInterrupt
        return comparison.compare_case(case, args)

    monkeypatch.setattr(layer, "compare_case", interrupt_at_second_case)
    with pytest.raises(KeyboardInterrupt):
        run_layer_benchmark("small", "--tiny")
    assert "| MNIST (64, 64, 10) float32 | eager |" in (tmp_path / "benchmark.md").read_text(encoding="utf-8")


def test_losses_benchmark_runs_on_tiny_shapes(capsys):
    losses.main(["--tiny", "--device", "cpu", "--seconds", "0", "--no-compile"])
    stdout = capsys.readouterr().out
    assert all(stdout.count(f"| {benchmark.name} |") >= len(losses.CASES) for benchmark in losses.BENCHMARKS)
    assert "| evaluation with statistics |" in stdout


def test_tuner_prints_an_entry_of_the_tuning_table(capsys):
    tuning = pytest.importorskip("torch_softmax.kernels.gpu.tuning")
    import tune_gpu

    tune_gpu.main(["--tiny", "--seconds", "0"])
    stdout = capsys.readouterr().out
    assert "differs" not in stdout
    assert "Error" not in stdout
    table = eval(f"{{{stdout.rpartition('\n\n')[2]}}}", vars(tuning))
    [(capability, entry)] = table.items()
    assert entry.tiles.keys() == tuning.TUNING_BY_CAPABILITY.get(capability, entry).tiles.keys()


def test_precompilation_reports_the_jobs_that_fail():
    messages = list(precompile.run_in_parallel(int, ["1", "one"], max_workers=1))
    assert len(messages) == 1
    assert messages[0].startswith("one failed with ValueError")


def test_class_lists_benchmark_runs_on_tiny_shapes(capsys):
    class_lists.main(["--tiny", "--device", "cpu", "--seconds", "0", "--no-compile", "--no-memory"])
    stdout = capsys.readouterr().out
    assert all(stdout.count(f"| {task.name} |") == len(class_lists.CASES) for task in class_lists.TASKS)
