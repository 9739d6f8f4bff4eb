"""The suites of interfaces.py that read files."""

import functools
import gzip
import importlib.resources
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
import scipy.sparse
import torch
from measure import StepFunction
from PIL import Image
from report import JobRow
from suite_helpers import (
    BAG_OF_WORDS_SHAPES,
    TABLE_SHAPES,
    compare_with_peer,
    make_random_bag_of_words,
    make_random_table,
)


def write_all_formats(directory: Path, x: np.ndarray, y: np.ndarray) -> None:
    np.savez(directory / "data.npz", x=x, y=y)

    tensors = {"x": torch.from_numpy(x), "y": torch.from_numpy(y)}
    torch.save(tensors, directory / "data.pt")
    safetensors.torch.save_file(tensors, directory / "data.safetensors")

    header = ",".join(f"f{column_index}" for column_index in range(x.shape[1])) + ",y"
    np.savetxt(directory / "data.csv", np.column_stack([x, y]), fmt="%.6g", delimiter=",", header=header, comments="")
    pd.read_csv(directory / "data.csv").to_parquet(directory / "data.parquet")


def create_read_step(source: str | Path, label: str | None = None) -> StepFunction:
    """Return a step that reads `source` as the `train` command does."""
    from torch_softmax.data import read_dataset
    from torch_softmax.data.dataset import ReadOptions
    from torch_softmax.data.recipe import Recipe

    return lambda: read_dataset(source, ReadOptions(Recipe(label=label)))


def benchmark_readers(directory: Path) -> Iterator[JobRow]:
    for row_count, feature_count in [*TABLE_SHAPES, (30, 40000)]:
        yield from benchmark_table_formats(directory, row_count, feature_count)
    for row_count, vocabulary_size in BAG_OF_WORDS_SHAPES:
        yield from benchmark_sparse_formats(directory, row_count, vocabulary_size)
    yield benchmark_mnist_reader()
    yield benchmark_image_reader(directory / "small images", image_count=40, image_size=32)
    yield benchmark_image_reader(directory / "large images", image_count=1000, image_size=300)


def benchmark_table_formats(directory: Path, row_count: int, feature_count: int) -> Iterator[JobRow]:
    x, y = make_random_table(row_count, feature_count)
    write_all_formats(directory, x, y)

    def compare_format(suffix: str, peer_name: str, load: Callable[[Path], object]) -> JobRow:
        path = directory / f"data{suffix}"
        return compare_with_peer(
            f"read {suffix}, {row_count, feature_count}",
            create_read_step(path, label="y"),
            peer_name,
            lambda: load(path),
        )

    yield compare_format(".npz", "`np.load`", lambda path: dict(np.load(path)))
    yield compare_format(".pt", "`torch.load`", lambda path: torch.load(path, weights_only=True))
    yield compare_format(".safetensors", "`load_file`", safetensors.torch.load_file)
    yield compare_format(".csv", "`pd.read_csv`", pd.read_csv)
    yield compare_format(".parquet", "`pd.read_parquet`", pd.read_parquet)


def benchmark_sparse_formats(directory: Path, row_count: int, vocabulary_size: int) -> Iterator[JobRow]:
    from sklearn.datasets import dump_svmlight_file, load_svmlight_file

    x, y = make_random_bag_of_words(row_count, vocabulary_size)
    svmlight_path = directory / "words.svm"
    dump_svmlight_file(x, y, str(svmlight_path))
    yield compare_with_peer(
        f"read .svm, {x.shape}",
        create_read_step(svmlight_path),
        "`load_svmlight_file`",
        lambda: load_svmlight_file(svmlight_path),
    )

    array_directory = directory / "words"
    array_directory.mkdir(exist_ok=True)
    scipy.sparse.save_npz(array_directory / "x.npz", x)
    np.save(array_directory / "y.npy", y)

    def load_arrays() -> tuple:
        return scipy.sparse.load_npz(array_directory / "x.npz"), np.load(array_directory / "y.npy")

    yield compare_with_peer(
        f"read a sparse .npz, {x.shape}", create_read_step(array_directory), "`load_npz`", load_arrays
    )


def benchmark_mnist_reader() -> JobRow:
    mnist_directory = importlib.resources.files("torch_softmax.data") / "mnist"
    files = [file for file in mnist_directory.iterdir() if file.name.endswith(".gz")]

    def decompress_files() -> list[bytes]:
        return [gzip.decompress(file.read_bytes()) for file in files]

    return compare_with_peer("read MNIST", create_read_step("mnist"), "`gzip`", decompress_files)


def write_images(root: Path, image_count: int, image_size: int) -> None:
    for index in range(image_count):
        class_directory = root / str(index % 4)
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((image_size, image_size), 20).convert("RGB").save(class_directory / f"{index}.jpg")


def benchmark_image_reader(root: Path, image_count: int, image_size: int) -> JobRow:
    from torchvision.datasets import ImageFolder

    write_images(root, image_count, image_size)
    resized_size = min(image_size, 64)

    def read_with_torchvision() -> np.ndarray:
        size = (resized_size, resized_size)
        images = (image.resize(size, Image.Resampling.BILINEAR) for image, _label in ImageFolder(root))
        return np.stack([np.asarray(image) for image in images])

    return compare_with_peer(
        f"read {image_count} images of {image_size} pixels",
        create_read_step(root),
        "`ImageFolder`",
        read_with_torchvision,
    )


def benchmark_backbone(directory: Path) -> Iterator[JobRow]:
    """Time feature extraction, including loading the model. Our step, like `predict`, caches no features."""
    import timm
    from torchvision.datasets import ImageFolder

    from torch_softmax.data import read_dataset
    from torch_softmax.data.dataset import ReadOptions
    from torch_softmax.data.recipe import Recipe

    model_name = "resnet18.a1_in1k"
    read_options = ReadOptions(Recipe(backbone=f"timm/{model_name}"), requires_labels=False)

    @torch.inference_mode()
    def extract_features(root: Path) -> torch.Tensor:
        model = timm.create_model(model_name, pretrained=True, num_classes=0).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return torch.cat([model(x) for x, _ in torch.utils.data.DataLoader(ImageFolder(root, transform), 32)])

    for image_count in 4, 150:
        root = directory / f"{image_count} photos"
        write_images(root, image_count, image_size=400)
        our_step = functools.partial(read_dataset, root, read_options)
        yield compare_with_peer(
            f"ResNet-18 features of {image_count} images",
            our_step,
            "a plain loop",
            functools.partial(extract_features, root),
        )
