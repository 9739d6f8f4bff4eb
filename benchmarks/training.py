"""Time of end-to-end training jobs, compared with a plain PyTorch loop and with scikit-learn."""

import argparse
import functools
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from example_scripts import import_example_script
from measure import StepFunction, measure_cold_peak_bytes, measure_interleaved, measure_seconds
from report import (
    JobRow,
    add_device_flag,
    format_duration,
    format_megabytes,
    parse_args_with_suites,
    print_job_header,
    print_job_rows,
)
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

import torch_softmax as ts
from torch_softmax.data import mnist
from torch_softmax.monitor import HeadMonitor

EPOCH_COUNT = 20


def make_job_row(job_name: str, our_seconds: float, peer_name: str, peer_seconds: float) -> JobRow:
    return JobRow(
        job_name,
        format_duration(our_seconds),
        peer_name,
        format_duration(peer_seconds),
        f"{peer_seconds / our_seconds:.1f}x",
    )


def load_mnist_subset(image_count: int) -> tuple[Tensor, Tensor]:
    x, y, _x_test, _y_test = mnist()
    return x[:image_count], y[:image_count]


def benchmark_epoch(args: argparse.Namespace) -> Iterator[JobRow]:
    """Time SGD on MNIST. Only the trainer's time includes set-up, validation, TensorBoard and checkpoints."""
    x, y = load_mnist_subset(args.images)
    train_row_count = len(x) * 11 // 12  # 55,000 of 60,000, since the trainer holds out 5,000 for validation
    x_train = x[:train_row_count].to(args.device)
    y_train = y[:train_row_count].to(args.device)
    linear = torch.nn.Linear(784, 10, device=args.device)
    optimizer = torch.optim.SGD(linear.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-5, fused=True)

    def run_plain_epoch() -> None:
        for batch_indices in torch.randperm(train_row_count, device=args.device).split(128):
            optimizer.zero_grad()
            F.cross_entropy(linear(x_train[batch_indices]), y_train[batch_indices]).backward()
            optimizer.step()

    def run_trainer(epoch_count: int) -> None:
        with tempfile.TemporaryDirectory() as directory:
            ts.fit(x, y, lr=0.1, epochs=epoch_count, standardize=False, device=args.device, out=Path(directory, "run"))

    steps = {
        "plain": run_plain_epoch,
        "short": lambda: run_trainer(EPOCH_COUNT),
        "long": lambda: run_trainer(2 * EPOCH_COUNT),
    }
    times = measure_interleaved(steps, args.device, args.seconds)
    # Subtracting the short run from the long run cancels the fixed costs, such as set-up.
    epoch_seconds = (times["long"] - times["short"]) / EPOCH_COUNT
    yield make_job_row("an MNIST epoch at batch 128", epoch_seconds, "a plain loop", times["plain"])
    job_name = f"{EPOCH_COUNT} epochs with set-up and final panels"
    yield make_job_row(job_name, times["short"], "a plain loop", EPOCH_COUNT * times["plain"])


def compare_with_sklearn(name: str, x: np.ndarray, y: np.ndarray, device: str) -> Iterator[JobRow]:
    """Time scikit-learn with its default tolerance against `fit`.

    `fit` is timed twice: until it reaches scikit-learn's objective value (or stops, if it never does), and until it
    meets its own default tolerance.
    """
    from sklearn.linear_model import LogisticRegression
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from threadpoolctl import threadpool_limits

    model = LogisticRegression(max_iter=10000)
    peer_seconds = measure_seconds(lambda: model.fit(x, y))
    if not isinstance(x, np.ndarray):  # sparse matmuls do not use BLAS, so a second BLAS thread only adds overhead
        with threadpool_limits(1, "blas"):
            peer_seconds = min(peer_seconds, measure_seconds(lambda: model.fit(x, y)))
    peer_objective = compute_objective(x, y, model.coef_, model.intercept_)

    with tempfile.TemporaryDirectory() as directory:
        ts.fit(x, y, C=1.0, device=device, out=directory)
        curve = EventAccumulator(directory).Reload().Scalars("objective")
    last_point = curve[-1]
    first_matching_point = next((point for point in curve if point.value <= peer_objective), last_point)

    for title, point in {"as far as scikit-learn": first_matching_point, "default settings": last_point}.items():
        our_fit = functools.partial(ts.fit, x, y, C=1.0, max_iter=point.step, device=device)
        with warnings.catch_warnings(action="ignore"):  # `fit` warns when it stops at max_iter
            our_seconds = statistics.median(measure_seconds(our_fit) for _ in range(3))
        job_name = f"{name}, {title}: {point.value:.5f}"
        yield make_job_row(job_name, our_seconds, f"scikit-learn: {peer_objective:.5f}", peer_seconds)


def compute_objective(x: np.ndarray, y: np.ndarray, coefficients: np.ndarray, intercept: np.ndarray) -> float:
    """Return the mean loss plus the penalty for C = 1, computed in float64."""
    weight = torch.from_numpy(coefficients).double()
    bias = torch.from_numpy(intercept).double()
    logits = torch.from_numpy(x @ weight.numpy().T) + bias
    loss = F.cross_entropy(logits, torch.from_numpy(y))
    penalty = weight.square().sum() / (2 * len(y))
    return float(loss + penalty)


def benchmark_mnist_fit(args: argparse.Namespace) -> Iterator[JobRow]:
    x, y = load_mnist_subset(args.images)
    yield from compare_with_sklearn("MNIST", x.numpy(), y.numpy(), args.device)


def benchmark_linear_probe(
    args: argparse.Namespace, row_count: int = 50000, feature_count: int = 768, class_count: int = 1000
) -> Iterator[JobRow]:
    """Time fits to Gaussian classes: first with uncorrelated noise, then with correlated, uncentred features."""
    torch.manual_seed(0)
    y = torch.randint(class_count, (row_count,))
    noise = torch.randn(row_count, feature_count)
    centers = 0.15 * torch.randn(class_count, feature_count)
    white_x = noise + centers[y]

    spectrum = torch.arange(1, feature_count + 1) ** -0.5
    spectrum /= spectrum.square().mean().sqrt()
    rotation = torch.linalg.qr(torch.randn(feature_count, feature_count)).Q
    mean = 0.5 * torch.randn(feature_count)
    correlated_x = white_x @ (spectrum[:, None] * rotation) + mean

    yield from compare_with_sklearn("white probe", white_x.numpy(), y.numpy(), args.device)
    yield from compare_with_sklearn("correlated probe", correlated_x.numpy(), y.numpy(), args.device)


def benchmark_text_fit(args: argparse.Namespace) -> Iterator[JobRow]:
    """Time sparse fits to the TF-IDF features of the texts in the 20 largest files of `fortunes`."""
    import real_data
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer, TfidfVectorizer

    texts, y = real_data.load_fortunes(args.fortunes or real_data.FORTUNES_DIRECTORY)
    vectorizer = HashingVectorizer(n_features=2**18, ngram_range=(1, 2), alternate_sign=False, norm=None)
    term_counts = vectorizer.transform(texts)
    matrices = {"hashed words and pairs": TfidfTransformer().fit_transform(term_counts)}
    matrices["words"] = TfidfVectorizer().fit_transform(texts)
    for name, x in matrices.items():
        yield from compare_with_sklearn(f"{name} {x.shape}", x, y, args.device)
        peak_bytes = measure_cold_peak_bytes(functools.partial(_create_sparse_fit, x, y, args.device), args.device)
        yield JobRow(f"its memory, with {x.nnz} values", format_megabytes(peak_bytes))


def _create_sparse_fit(x: scipy.sparse.csr_matrix, y: np.ndarray, device: str) -> StepFunction:
    ts.fit(scipy.sparse.csr_array(np.eye(4)), [0, 1, 2, 0], C=1.0, device=device)  # loads the code
    return functools.partial(ts.fit, x, y, C=1.0, device=device)


def benchmark_sweep(args: argparse.Namespace) -> Iterator[JobRow]:
    """Time the sweep over C, relative to a single fit."""
    x, y = load_mnist_subset(args.images)
    grids = {"0.001 to 10": np.logspace(-3, 1, 10), "0.0001 to 10000": np.logspace(-4, 4, 10)}
    c_values = {"one fit": 1.0} | grids
    times = measure_interleaved(
        {name: functools.partial(ts.fit, x, y, C=C, device=args.device) for name, C in c_values.items()}
    )
    for grid_name in grids:
        yield JobRow(
            job_name=f"MNIST, 10 values of C from {grid_name}, and the refit",
            our_time=format_duration(times[grid_name]),
            peer_name="one fit, C=1",
            peer_time=format_duration(times["one fit"]),
            ratio=f"costs {times[grid_name] / times['one fit']:.1f} fits",
        )


def benchmark_monitor(args: argparse.Namespace) -> Iterator[JobRow]:
    """Time a step that `HeadMonitor` records. By default it records one step in 50; the others have no overhead."""
    from transformers import GPT2Config, GPT2LMHeadModel

    from torch_softmax.hf import fuse

    net = import_example_script("train_cnn").SmallCNN().to(args.device)
    images = torch.rand(128, 784, device=args.device)
    labels = torch.randint(10, (128,), device=args.device)
    yield measure_monitor_overhead("CNN", net.head, lambda: net(images, labels), args)

    model = fuse(GPT2LMHeadModel(GPT2Config(n_layer=6)).to(args.device))
    tokens = torch.randint(50257, (8, 256), device=args.device)
    yield measure_monitor_overhead("distilgpt2", model.lm_head, lambda: model(tokens, labels=tokens).loss, args)


def measure_monitor_overhead(
    name: str, head: ts.SoftmaxLinear, compute_loss: Callable[[], Tensor], args: argparse.Namespace
) -> JobRow:
    with tempfile.TemporaryDirectory() as directory, SummaryWriter(directory) as writer:

        def run_unmonitored_step() -> None:
            compute_loss().backward()

        def run_monitored_step() -> None:
            with HeadMonitor(head, writer, every=1):
                compute_loss().backward()

        times = measure_interleaved(
            {"monitored": run_monitored_step, "unmonitored": run_unmonitored_step}, args.device, args.seconds
        )
    return JobRow(
        job_name=f"a monitored {name} step",
        our_time=format_duration(times["monitored"]),
        peer_name="unmonitored",
        peer_time=format_duration(times["unmonitored"]),
        ratio=f"{times['monitored'] / times['unmonitored'] - 1:+.1%}",
    )


SUITES = {
    "epoch": benchmark_epoch,
    "fit": benchmark_mnist_fit,
    "probe": benchmark_linear_probe,
    "text": benchmark_text_fit,
    "sweep": benchmark_sweep,
    "monitor": benchmark_monitor,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_device_flag(parser)
    parser.add_argument("--images", type=int, default=60000, help="MNIST images to train on")
    parser.add_argument("--fortunes", type=Path, help="the directory of Debian's fortunes")
    parser.add_argument("--seconds", type=float, default=4.0, help="time to spend on each method of epoch and monitor")
    args = parse_args_with_suites(parser, SUITES, argv)

    print_job_header(args.device)
    for suite in args.suites or SUITES:
        print_job_rows(SUITES[suite](args))


if __name__ == "__main__":
    main()
