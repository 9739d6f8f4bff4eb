"""The argument parser of the CLI."""

import argparse
from pathlib import Path

from .. import __version__

DATA_HELP = (
    "mnist; a CSV, TSV or Parquet table; a .npz, .pt, .safetensors or svmlight file; a directory with IDX files, with "
    "x.npy (or a sparse x.npz) and y.npy, or with a subdirectory of images for each class; or a torchvision dataset "
    "such as cifar10"
)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("torch-softmax", description="Train, evaluate and use a softmax classifier.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    train_parser = subparsers.add_parser("train", help="fit a classifier and write a run directory")
    evaluate_parser = subparsers.add_parser("evaluate", help="evaluate a run's model on labelled data")
    predict_parser = subparsers.add_parser("predict", help="write classes and probabilities as CSV")
    _add_train_arguments(train_parser)
    _add_evaluate_arguments(evaluate_parser)
    _add_predict_arguments(predict_parser)
    for subparser in train_parser, evaluate_parser, predict_parser:
        subparser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    return parser


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument("--test", metavar="DATA", help="data to report on; by default DATA's own test split, if any")
    parser.add_argument("--out", metavar="DIR", type=Path, help="the run directory (default: a new one under runs/)")
    parser.add_argument("--resume", action="store_true", help="continue an interrupted run")
    parser.add_argument("--solver", choices=["sgd", "lbfgs"], help="default: sgd for mnist, lbfgs for other data")
    parser.add_argument("--class-weight", choices=["balanced"], help="give every class the same total weight")
    scaling_group = parser.add_mutually_exclusive_group()
    scaling_group.add_argument(
        "--standardize", action=argparse.BooleanOptionalAction, help="scale features to unit variance, or do not scale"
    )
    scaling_group.add_argument(
        "--auto-scale",
        dest="standardize",
        action="store_const",
        const="auto",
        help="scale features, adapting to rare features and embeddings (default, except for pixels or with --C)",
    )
    parser.add_argument("--seed", metavar="S", type=int, help="random seed for splitting and shuffling (default: 0)")

    validation_group = parser.add_argument_group(
        "validation", "The default is 5-fold cross-validation, or a single validation split for 5000 or more rows."
    )
    validation_group.add_argument("--val", metavar="DATA", help="data to validate on, instead of held-out rows")
    validation_group.add_argument("--val-fraction", metavar="F", type=float, help="fraction of the rows to validate on")
    validation_group.add_argument("--folds", metavar="N", type=int, help="number of cross-validation folds")
    validation_group.add_argument(
        "--groups", metavar="COLUMN", help="keep rows with equal values in COLUMN in one split"
    )

    lbfgs_group = parser.add_argument_group("L-BFGS")
    lbfgs_group.add_argument(
        "--C",
        type=float,
        nargs="+",
        action="extend",
        help="inverse penalty, as in scikit-learn (default: chosen on validation rows)",
    )
    lbfgs_group.add_argument(
        "--tol", type=float, help="expected relative decrease at which to stop (default: 1e-4, or 1e-8 on small data)"
    )
    lbfgs_group.add_argument("--max-iter", metavar="N", type=int, help="default: 1000")

    sgd_group = parser.add_argument_group("gradient descent")
    sgd_group.add_argument(
        "--lr",
        metavar="A",
        type=float,
        nargs="+",
        action="extend",
        help="learning rate, or several to choose from (default: up to 0.1)",
    )
    sgd_group.add_argument("--epochs", metavar="E", type=int, help="default: 20, or more on small data")
    sgd_group.add_argument(
        "--batch-size", metavar="B", type=int, help="default: 128; 0 means full-batch gradient descent"
    )
    sgd_group.add_argument("--momentum", metavar="M", type=float, help="default: 0.9, or 0 for full batches")
    sgd_group.add_argument("--weight-decay", metavar="L", type=float, help="default: 5e-5, or 0 for full batches")
    sgd_group.add_argument(
        "--schedule", choices=["cosine", "constant"], help="default: cosine, or constant for full batches"
    )

    input_group = parser.add_argument_group("tables and images")
    input_group.add_argument("--label", metavar="COLUMN", help="a table's label column")
    for flag, help_text in {
        "--ignore": "columns that are not features",
        "--number": "columns of numbers, in which any text is a missing cell",
        "--category": "columns of categories, such as postal codes",
        "--date": "columns of dates",
    }.items():
        input_group.add_argument(flag, metavar="COLUMN", nargs="+", action="extend", help=help_text)
    input_group.add_argument("--day-first", action=argparse.BooleanOptionalAction, help="for dates such as 01/02/2024")
    input_group.add_argument(
        "--image-size",
        metavar="PIXELS",
        type=positive_int,
        help="resize images to this square (default: at most 64)",
    )
    input_group.add_argument(
        "--backbone", metavar="MODEL", help="take features from a torchvision model such as resnet18, or from timm/NAME"
    )
    input_group.add_argument("--weights", metavar="FILE", help="the backbone's weights (default: its published ones)")


def _add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory")
    parser.add_argument("data", metavar="DATA", help="as for train; its test split, if it has one")
    parser.add_argument("--label", metavar="COLUMN", help="default: the column used in training")
    parser.add_argument("--json", action="store_true", help="print all metrics as JSON")


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="images, or anything that train reads")
    parser.add_argument(
        "--top", metavar="K", type=positive_int, default=1, help="classes to list for each row (default: 1)"
    )
    parser.add_argument("--all-classes", action="store_true", help="add a column of probabilities for each class")
    parser.add_argument("--id", metavar="COLUMN", help="a table's column to copy beside the predictions")
    parser.add_argument("--out", metavar="FILE", type=Path, help="a new file (default: standard output)")


def positive_int(text: str) -> int:
    """Parse an integer of at least 1. argparse prints this function's name as the name of the type."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)
