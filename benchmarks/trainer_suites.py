"""The suites of interfaces.py that train a model and use it, from Python and from the command line."""

import functools
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from report import JobRow
from suite_helpers import (
    BAG_OF_WORDS_SHAPES,
    TABLE_SHAPES,
    compare_with_peer,
    make_random_bag_of_words,
    make_random_table,
    run_python,
)
from threadpoolctl import threadpool_limits

import torch_softmax as ts


def benchmark_fitting(directory: Path) -> Iterator[JobRow]:
    warnings.simplefilter("ignore")  # scikit-learn warns about defaults that will change
    for row_count, feature_count in TABLE_SHAPES:
        x, y = make_random_table(row_count, feature_count)
        with threadpool_limits(1 if x.nbytes < 2**20 else None, "blas"):  # one thread is faster on small data
            yield from benchmark_fixed_c(x, y)
            yield from benchmark_c_selection(x, y)
            yield from benchmark_result_methods(x, y, directory)
        yield benchmark_transform(make_mixed_table(row_count, feature_count).drop(columns="id"))
    for row_count, vocabulary_size in BAG_OF_WORDS_SHAPES:
        with threadpool_limits(1, "blas"):
            yield from benchmark_estimator(*make_random_bag_of_words(row_count, vocabulary_size))
    yield benchmark_scalar_logging(directory)
    yield from benchmark_checkpoints(directory)


def benchmark_fixed_c(x: np.ndarray, y: np.ndarray) -> Iterator[JobRow]:
    from sklearn.linear_model import LogisticRegression

    peer_model = LogisticRegression(max_iter=10000)
    yield compare_with_peer(
        f"`fit`, C=1, {x.shape}", lambda: ts.fit(x, y, C=1.0), "scikit-learn", lambda: peer_model.fit(x, y)
    )
    yield from benchmark_estimator(x, y)


def benchmark_estimator(x: np.ndarray, y: np.ndarray) -> Iterator[JobRow]:
    from sklearn.linear_model import LogisticRegression

    shape_text = f"{x.shape}" if isinstance(x, np.ndarray) else f"sparse {x.shape}"
    our_model = ts.SoftmaxRegression()
    peer_model = LogisticRegression(max_iter=10000)
    for method, arguments in {"fit": (x, y), "predict_proba": (x,)}.items():
        our_call = functools.partial(getattr(our_model, method), *arguments)
        peer_call = functools.partial(getattr(peer_model, method), *arguments)
        yield compare_with_peer(f"`SoftmaxRegression.{method}`, {shape_text}", our_call, "scikit-learn", peer_call)


def benchmark_c_selection(x: np.ndarray, y: np.ndarray) -> Iterator[JobRow]:
    """Time the search for C.

    With 5000 or more rows or groups, `fit` uses a single validation split, so scikit-learn is also given one split.
    """
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.model_selection import GroupKFold, KFold

    groups = np.arange(len(x)) // 3
    train_row_count = len(x) * 7 // 8
    fold_count = 5 if len(x) < 5000 else 1

    def compare_search(name: str, our_step: functools.partial, splits: list) -> JobRow:
        peer_model = LogisticRegressionCV(cv=splits, scoring="neg_log_loss", max_iter=10000)
        return compare_with_peer(
            f"`fit`, {name}, {x.shape}", our_step, "`LogisticRegressionCV`", lambda: peer_model.fit(x, y)
        )

    kfold_splits = list(KFold().split(x))[:fold_count]
    yield compare_search("no settings", functools.partial(ts.fit, x, y), kfold_splits)
    group_splits = list(GroupKFold().split(x, y, groups))[:fold_count]
    yield compare_search("`groups`", functools.partial(ts.fit, x, y, groups=groups), group_splits)
    explicit_split = np.arange(train_row_count), np.arange(train_row_count, len(x))
    train_data = x[:train_row_count], y[:train_row_count]
    val_data = x[train_row_count:], y[train_row_count:]
    yield compare_search("`val`", functools.partial(ts.fit, *train_data, val=val_data), [explicit_split])


def benchmark_result_methods(x: np.ndarray, y: np.ndarray, directory: Path) -> Iterator[JobRow]:
    import joblib
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    result = ts.fit(x, y, C=1.0)
    peer_model = LogisticRegression(max_iter=10000).fit(x, y)
    run_directory = directory / f"result of {len(x)}"
    result.save(run_directory)
    joblib_path = run_directory / "model.joblib"
    joblib.dump(peer_model, joblib_path)

    def compute_sklearn_metrics() -> tuple:
        return peer_model.score(x, y), log_loss(y, peer_model.predict_proba(x))

    def get_sklearn_weights() -> pd.DataFrame:
        return pd.DataFrame(
            peer_model.coef_.T, index=[f"x{index}" for index in range(x.shape[1])], columns=peer_model.classes_
        )

    for name, our_call, peer_name, peer_call in [
        ("Result.predict", lambda: result.predict(x), "scikit-learn", lambda: peer_model.predict(x)),
        ("Result.predict_proba", lambda: result.predict_proba(x), "scikit-learn", lambda: peer_model.predict_proba(x)),
        ("Result.evaluate", lambda: result.evaluate(x, y), "scikit-learn", compute_sklearn_metrics),
        ("Result.weights", result.weights, "pandas", get_sklearn_weights),
        (
            "Result.save",
            lambda: result.save(tempfile.mkdtemp(dir=directory)),
            "joblib",
            lambda: joblib.dump(peer_model, joblib_path),
        ),
        ("load", lambda: ts.load(run_directory), "joblib", lambda: joblib.load(joblib_path)),
    ]:
        yield compare_with_peer(f"`{name}`, {x.shape}", our_call, peer_name, peer_call)


def make_mixed_table(row_count: int, feature_count: int) -> pd.DataFrame:
    """Return a random table that also has an ID column, a categorical column and missing values."""
    x, y = make_random_table(row_count, feature_count)
    x[::17, -1] = np.nan
    frame = pd.DataFrame(x).add_prefix("x")
    return frame.assign(
        id=[f"r{index}" for index in range(row_count)], colour=np.resize(["red", "blue", "grey"], row_count), y=y
    )


def benchmark_transform(frame: pd.DataFrame) -> JobRow:
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import OneHotEncoder

    x = frame.drop(columns="y")
    result = ts.fit(frame, "y", C=1.0)
    transformer = make_column_transformer(
        (OneHotEncoder(), ["colour"]), remainder=SimpleImputer(add_indicator=True)
    ).fit(x)
    job_name = f"`Result.transform`, a frame of {x.shape}"
    return compare_with_peer(job_name, lambda: result.transform(x), "scikit-learn", lambda: transformer.transform(x))


def benchmark_scalar_logging(directory: Path) -> JobRow:
    from torch.utils.tensorboard import SummaryWriter

    from torch_softmax.training.runs.event_writer import EventWriter

    values = {f"curve{index}": 1.0 for index in range(7)}
    event_writer = EventWriter(directory / "event_writer")
    with SummaryWriter(directory / "summary_writer") as summary_writer:

        def add_and_flush() -> None:
            for tag, value in values.items():
                summary_writer.add_scalar(tag, value, global_step=1)
            summary_writer.flush()

        return compare_with_peer(
            "log 7 scalars", lambda: event_writer.add_scalars(values, step=1), "`SummaryWriter`", add_and_flush
        )


def benchmark_checkpoints(directory: Path) -> Iterator[JobRow]:
    from torch_softmax.training.callbacks import TrainingCheckpoint
    from torch_softmax.training.runs.checkpoints import CheckpointCallback

    def save_and_sync(tensors: dict[str, torch.Tensor]) -> None:
        with open(directory / "state.pt", "wb") as file:
            torch.save(tensors, file)
            file.flush()
            os.fsync(file.fileno())

    (directory / "checkpoints").mkdir()
    callback = CheckpointCallback(directory / "checkpoints")
    for element_count in 10**4, 10**7:
        tensors = {"theta": torch.randn(element_count)}
        checkpoint = TrainingCheckpoint(trials=[], step_count=0, elapsed_seconds=0.0, tensors=tensors)
        our_step = functools.partial(callback.save_checkpoint, checkpoint)
        peer_step = functools.partial(save_and_sync, tensors)
        yield compare_with_peer(f"checkpoint of {element_count} weights", our_step, "`torch.save`, synced", peer_step)


# The equivalents of `train`, `evaluate` and `predict` in pandas and scikit-learn. `TRAIN_SCRIPT` logs no curves.
TRAIN_SCRIPT = """
import sys, warnings, joblib, pandas as pd
from sklearn import compose, impute, linear_model, pipeline, preprocessing
warnings.simplefilter("ignore")
x = pd.read_csv(sys.argv[1]).drop(columns="id")
y = x.pop("y")
numbers = pipeline.make_pipeline(impute.SimpleImputer(add_indicator=True), preprocessing.StandardScaler())
columns = compose.make_column_transformer((preprocessing.OneHotEncoder(), ["colour"]), remainder=numbers)
search = linear_model.LogisticRegressionCV(scoring="neg_log_loss", max_iter=10000)
joblib.dump(pipeline.make_pipeline(columns, search).fit(x, y), sys.argv[2])
"""
INFERENCE_SCRIPT = """
import sys, joblib, pandas as pd
command, model_path, data_path, *flags = sys.argv[1:]
model = joblib.load(model_path)
x = pd.read_csv(data_path)
if command == "evaluate":
    sys.exit(print(model.score(x, x["y"])))
probabilities = pd.DataFrame(model.predict_proba(x), columns=model.classes_)
out = pd.DataFrame({"class": probabilities.idxmax(axis=1), "probability": probabilities.max(axis=1)})
if flags:
    out = pd.concat([x["id"], out, probabilities], axis=1)
out.to_csv(sys.stdout, float_format="%.6g")
"""


def benchmark_commands(directory: Path) -> Iterator[JobRow]:
    for row_count, feature_count in TABLE_SHAPES:
        yield from benchmark_commands_on_table(Path(tempfile.mkdtemp(dir=directory)), row_count, feature_count)


def benchmark_commands_on_table(directory: Path, row_count: int, feature_count: int) -> Iterator[JobRow]:
    table_path = directory / "table.csv"
    make_mixed_table(row_count, feature_count).to_csv(table_path, index=False, float_format="%.6g")
    run_cli = functools.partial(run_python, "-m", "torch_softmax")
    model_path = directory / "model.joblib"
    run_directories = []

    def run_training() -> None:
        run_directories.append(directory / f"run {len(run_directories)}")
        run_cli("train", table_path, "--label", "y", "--ignore", "id", "--out", run_directories[-1])

    run_peer_training = functools.partial(run_python, "-c", TRAIN_SCRIPT, table_path, model_path)
    yield compare_with_peer(
        f"`train` on a CSV, {row_count, feature_count}", run_training, "a scikit-learn script", run_peer_training
    )
    for name, *flags in ["evaluate"], ["predict"], ["predict", "--id", "id", "--all-classes"]:
        our_step = functools.partial(run_cli, name, run_directories[0], table_path, *flags)
        peer_step = functools.partial(run_python, "-c", INFERENCE_SCRIPT, name, model_path, table_path, *flags)
        yield compare_with_peer(f"`{' '.join([name, *flags])}` on it", our_step, "a scikit-learn script", peer_step)
