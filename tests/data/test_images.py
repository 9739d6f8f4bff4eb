"""Images, IDX files and backbones, through `train` and `predict`."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from cli_assertions import assert_single_line_error, assert_success, parse_predictions
from PIL import Image, ImageOps

import torch_softmax as ts
from torch_softmax.data import mnist


def encode_idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return header + array.astype(np.uint8).tobytes()


@pytest.fixture(scope="module")
def mnist_test_split():
    _, _, x, y = mnist()
    return x, y


@pytest.fixture
def idx_directory(tmp_path, mnist_test_split):
    directory = tmp_path / "MNIST" / "raw"
    directory.mkdir(parents=True)
    x, y = mnist_test_split
    for split, row_slice in ("train", slice(1000, 6000)), ("t10k", slice(300)):
        images = (x[row_slice] * 255).round().numpy().reshape(-1, 28, 28)
        (directory / f"{split}-images-idx3-ubyte").write_bytes(encode_idx(images))
        (directory / f"{split}-labels.idx1-ubyte.gz").write_bytes(gzip.compress(encode_idx(y[row_slice].numpy())))
    return directory


def test_idx_model_classifies_digits_of_any_size_and_color(run_cli, idx_directory, mnist_test_split):
    assert_success(run_cli("train", idx_directory.parent, "--C", 0.1, "--out", "run"))
    x, y = mnist_test_split
    for index in range(40):
        digit = Image.fromarray((x[index] * 255).round().byte().view(28, 28).numpy())
        digit.save(f"plain{index}.png")
        page = Image.new("L", (300, 200))
        page.paste(digit.resize((140, 140), Image.Resampling.BICUBIC), (20, 50))
        ImageOps.colorize(page, "ivory", "navy").save(f"photo{index}.JPG")
        Image.merge("LA", [Image.new("L", page.size), page]).save(f"transparent{index}.png")
    expected = ts.load("run").predict(x[:40])
    for name_template, min_match_count in ("plain{}.png", 40), ("photo{}.JPG", 36), ("transparent{}.png", 36):
        paths = [name_template.format(index) for index in range(40)]
        rows = parse_predictions(run_cli("predict", "run", *paths))
        assert sum(int(row["class"]) == label for row, label in zip(rows, expected)) >= min_match_count
    assert (expected == y[:40].numpy()).mean() > 0.85
    Path("invalid.png").write_text("<html>")
    assert_single_line_error(run_cli("predict", "run", "invalid.png"), "invalid.png")


@pytest.mark.parametrize(
    "corrupt_contents, expected_message",
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: gzip.compress(data, compresslevel=1)[:999], "truncated"),
        (lambda data: b"<html>", "not an IDX file"),
        (lambda data: data[:4] + b"\xff" * 12, "limit"),
        (lambda data: encode_idx(np.zeros((7, 28, 28))), "7 rows but y has 5000"),
        (None, "missing"),
    ],
    ids=["empty", "truncated", "truncated gzip", "html", "oversized shape", "wrong row count", "missing"],
)
def test_error_for_corrupt_idx_file_includes_the_file_name(run_cli, idx_directory, corrupt_contents, expected_message):
    path = idx_directory / "train-images-idx3-ubyte"
    if corrupt_contents:
        path.write_bytes(corrupt_contents(path.read_bytes()))
    else:
        path.unlink()
    assert_single_line_error(run_cli("train", idx_directory), path.name, expected_message)


@pytest.fixture
def photo_directory(tmp_path):
    for split, image_count in ("train", 6), ("val", 2):
        for color in "red", "blue":
            directory = tmp_path / "photos" / split / color
            directory.mkdir(parents=True)
            (directory / "._hidden.png").write_text("not an image")
            for index in range(image_count):
                Image.new("RGB", (30 + index, 40), color).rotate(9 * index).save(directory / f"{index}.png")
    return tmp_path / "photos"


def test_training_on_image_directory_uses_pixels(run_cli, photo_directory):
    assert_success(run_cli("train", photo_directory))
    assert ts.load("runs/photos").metrics["test_accuracy"] == 1
    rows = parse_predictions(run_cli("predict", "runs/photos", photo_directory / "val"))
    expected = ["blue", "blue", "red", "red"]
    assert [row["class"] for row in rows] == expected
    assert [Path(row["input"]).parent.name for row in rows] == expected


def test_training_on_image_directory_with_backbone_caches_the_features(run_cli, photo_directory, monkeypatch):
    torch.save(torchvision.models.resnet18(num_classes=3).state_dict(), "weights.pt")
    assert_single_line_error(
        run_cli("train", photo_directory, "--backbone", "resnet34", "--weights", "weights.pt"),
        "does not match resnet34",
    )
    arguments = "train", photo_directory, "--backbone", "resnet18", "--weights", "weights.pt"
    assert_success(run_cli(*arguments))
    with monkeypatch.context() as patch:
        patch.setattr(torchvision.models.ResNet, "forward", lambda *_: pytest.fail("the features were not cached"))
        assert_success(run_cli(*arguments))
    Path("weights.pt").unlink()  # the run directory has a copy
    [row] = parse_predictions(run_cli("predict", "runs/photos", photo_directory / "val/red/0.png"))
    assert row["class"] == "red"


def test_torchvision_dataset_is_read_by_name(run_cli, idx_directory, tmp_path):
    raw_directory = tmp_path / "cache/torch_softmax/datasets/FashionMNIST/raw"
    raw_directory.mkdir(parents=True)
    for path in idx_directory.iterdir():
        contents = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        (raw_directory / path.name.removesuffix(".gz").replace(".", "-")).write_bytes(contents)
    assert_success(run_cli("train", "fashion-mnist", "--C", 0.1, "--out", "run"))
    assert "Sneaker" in ts.load("run").classes
    assert ts.load("run").metrics["test_accuracy"] > 0.85
