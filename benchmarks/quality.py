"""Accuracy and log loss of the default fit on real data, compared with scikit-learn. All metrics use held-out rows."""

import argparse
import contextlib
import io
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import real_data
import torch
from real_data import DatasetSource
from report import describe_machine, format_duration, parse_args_with_suites, print_table
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits

import torch_softmax as ts
from torch_softmax import cli
from torch_softmax.data import mnist

TableRow = list[str]


def make_sklearn_search() -> LogisticRegressionCV:
    return LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000)


def run_cli(*arguments: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()) as stderr:
        exit_code = cli.main([str(argument) for argument in arguments])
    if exit_code:
        raise RuntimeError(stderr.getvalue())
    return stdout.getvalue()


def benchmark_raw_tables(args: argparse.Namespace) -> Iterator[TableRow]:
    """Compare accuracy on raw CSV files, by running the `train` command with only `--label`, and then `predict`."""
    yield ["table", "rows", "our accuracy", "the pipeline's", "difference"]
    for source in real_data.RAW_TABLES:
        frame = real_data.load_frame(source)
        accuracies = []
        for seed in range(args.table_splits):
            with tempfile.TemporaryDirectory() as directory:
                train_path, test_path = Path(directory, "train.csv"), Path(directory, "test.csv")
                train_frame, test_frame = train_test_split(frame, test_size=0.3, random_state=seed)
                train_frame.to_csv(train_path, index=False)
                test_frame.to_csv(test_path, index=False)
                our_accuracy = compute_cli_accuracy(train_path, test_path, source.label)
                peer_accuracy = compute_sklearn_accuracy(train_path, test_path, source.label)
                accuracies.append([our_accuracy, peer_accuracy])
        yield [source.name, str(len(frame)), *format_accuracies(accuracies)]


def format_accuracies(accuracies: list[list[float]]) -> TableRow:
    """Return the cells for our mean accuracy, the peer's, and the difference, given [ours, peer's] for each split."""
    our_percent, peer_percent = 100 * np.mean(accuracies, axis=0)
    return [f"{our_percent:.1f}%", f"{peer_percent:.1f}%", f"{our_percent - peer_percent:+.1f}"]


def compute_cli_accuracy(train_path: Path, test_path: Path, label: str) -> float:
    run_directory = train_path.with_name("run")
    run_cli("train", train_path, "--label", label, "--out", run_directory)
    output = pd.read_csv(io.StringIO(run_cli("predict", run_directory, test_path, "--id", label)), dtype=str)
    _, _, labels, predictions, _ = (output[name] for name in output)  # `--id` copies the labels to the output
    return (labels == predictions)[labels.notna()].mean()


def compute_sklearn_accuracy(train_path: Path, test_path: Path, label: str) -> float:
    """Return the test accuracy of a scikit-learn pipeline, with the missing-value token and ID columns hard-coded."""
    x, x_test = (pd.read_csv(path, na_values=["?"]).dropna(subset=label) for path in (train_path, test_path))
    y, y_test = x.pop(label), x_test.pop(label)
    x = x.drop(columns=["rownames", "Unnamed: 0", "ID"], errors="ignore")
    numeric_columns = list(x.select_dtypes("number"))
    preprocessor = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler()), numeric_columns),
        (OneHotEncoder(handle_unknown="ignore"), [name for name in x if name not in numeric_columns]),
    )
    model = make_pipeline(preprocessor, make_sklearn_search()).fit(x, y)
    return (model.predict(x_test) == y_test).mean()


def benchmark_small_datasets(sources: list[DatasetSource], split_count: int) -> Iterator[TableRow]:
    yield ["set", "N, D, K", "our log loss", "LogisticRegressionCV's", "ratio", "our time", "its time"]
    dataset_means = []
    for source in sources:
        x, y = real_data.load_arrays(source)
        dataset_means.append(np.mean([evaluate_split(x, y, seed) for seed in range(split_count)], axis=0))
        yield [source.name, f"{len(x)}, {x.shape[1]}, {y.max() + 1}", *format_comparison(dataset_means[-1])]
    yield ["mean", "", *format_comparison(np.mean(dataset_means, axis=0))]


def format_comparison(metrics: np.ndarray) -> TableRow:
    """Return the table cells for `metrics`, which are in the order that `evaluate_split` returns."""
    our_loss, our_seconds, peer_loss, peer_seconds = metrics
    return [
        f"{our_loss:.4f}",
        f"{peer_loss:.4f}",
        f"{our_loss / peer_loss:.3f}",
        format_duration(our_seconds),
        format_duration(peer_seconds),
    ]


def evaluate_split(x: np.ndarray, y: np.ndarray, seed: int) -> list[float]:
    """Return our test log loss and fit time, followed by scikit-learn's, on one random split."""
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.3, stratify=y, random_state=seed)

    def evaluate_fit(fit: Callable) -> list[float]:
        start = time.perf_counter()
        model = fit(x, y)
        seconds = time.perf_counter() - start
        return [log_loss(y_test, np.asarray(model.predict_proba(x_test), float)), seconds]

    our_metrics = evaluate_fit(ts.fit)
    with threadpool_limits(1, "blas"):  # one thread is faster at these sizes
        return our_metrics + evaluate_fit(make_pipeline(StandardScaler(), make_sklearn_search()).fit)


def benchmark_tuning_datasets(args: argparse.Namespace) -> Iterator[TableRow]:
    return benchmark_small_datasets(real_data.TUNING_DATASETS, args.splits)


def benchmark_held_out_datasets(args: argparse.Namespace) -> Iterator[TableRow]:
    return benchmark_small_datasets(real_data.HELD_OUT_DATASETS, args.splits)


def compute_resnet_features(image_count: int = 2000) -> tuple[np.ndarray, np.ndarray]:
    """Return the ResNet-18 features and the labels of the first `image_count` MNIST training images."""
    from torch_softmax.data import read_dataset
    from torch_softmax.data.dataset import ReadOptions
    from torch_softmax.data.recipe import Recipe

    x, y, _, _ = mnist()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "digits.npz")
        np.savez(path, x=(255 * x[:image_count]).round().byte().view(-1, 28, 28), y=y[:image_count])
        return np.array(read_dataset(path, ReadOptions(Recipe(backbone="timm/resnet18.a1_in1k"))).x), y[
            :image_count
        ].numpy()


def benchmark_few_shot(args: argparse.Namespace) -> Iterator[TableRow]:
    yield ["features", "our accuracy", "LogisticRegression()'s", "difference"]

    def compute_accuracies(x: object, y: np.ndarray, x_test: object, y_test: np.ndarray) -> list[float]:
        return [ts.fit(x, y).score(x_test, y_test), LogisticRegression().fit(x, y).score(x_test, y_test)]

    x, y = compute_resnet_features()
    for shot_count in 1, 2, 5, 10:
        accuracies = []
        for seed in range(args.splits):
            rng = np.random.default_rng(seed)
            indices = np.concatenate([rng.choice(np.flatnonzero(y == k), shot_count, replace=False) for k in range(10)])
            x_test, y_test = np.delete(x, indices, 0), np.delete(y, indices)
            accuracies.append(compute_accuracies(x[indices], y[indices], x_test, y_test))
        yield [f"ResNet-18, {shot_count} a class", *format_accuracies(accuracies)]

    texts, y = real_data.load_fortunes(args.fortunes)
    for row_count in 200, 2000, 9000:
        accuracies = []
        for seed in range(3):
            train_texts, test_texts, train_labels, test_labels = train_test_split(
                texts, y, train_size=row_count, stratify=y, random_state=seed
            )
            vectorizer = TfidfVectorizer().fit(train_texts)
            x_train, x_test = vectorizer.transform(train_texts), vectorizer.transform(test_texts)
            accuracies.append(compute_accuracies(x_train, train_labels, x_test, test_labels))
        yield [f"TF-IDF, {row_count} sayings of 20 kinds", *format_accuracies(accuracies)]


SUITES = {
    "tables": benchmark_raw_tables,
    "design": benchmark_tuning_datasets,
    "report": benchmark_held_out_datasets,
    "few-shot": benchmark_few_shot,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--table-splits", type=int, default=5)
    parser.add_argument("--fortunes", type=Path, default=real_data.FORTUNES_DIRECTORY)
    args = parse_args_with_suites(parser, SUITES, argv)
    warnings.simplefilter("ignore")
    ts.fit(torch.randn(50, 3), torch.arange(50) % 2)  # loads the kernels
    print(describe_machine())
    for suite in args.suites or SUITES:
        print_table(SUITES[suite](args))


if __name__ == "__main__":
    main()
