"""Every decodable image in a directory is read, whatever its suffix, and skipping a non-hidden path warns."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from cli_assertions import assert_single_line_error, assert_success, parse_predictions
from PIL import EpsImagePlugin, Image

from torch_softmax.data.dataset import ReadOptions
from torch_softmax.data.images import reader

RED_IMAGE = Image.new("RGB", (16, 16), "red")


@pytest.fixture
def image_directory(tmp_path):
    for split in "train", "test":
        for color in "red", "blue":
            (tmp_path / "images" / split / color).mkdir(parents=True)
            for index in range(3):
                Image.new("RGB", (16, 16), color).save(tmp_path / "images" / split / color / f"{index}.png")
    return tmp_path / "images"


def read_with_warnings(image_directory):
    """Return the dataset and the warning messages."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = reader.read_image_directory(image_directory, ReadOptions())
    return data, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    "name, image_format",
    [("a.jpe", "JPEG"), ("a", "JPEG"), ("a.0001", "PNG"), ("a.heic", "JPEG"), ("a.avif", "AVIF"), ("a.tga", "TGA")],
)
def test_image_is_read_with_any_suffix(run_cli, image_directory, name, image_format):
    if image_format not in Image.registered_extensions().values():
        pytest.skip(f"this Pillow has no {image_format}")
    RED_IMAGE.save(image_directory / "train/red" / name, image_format)
    data, messages = read_with_warnings(image_directory)
    assert (len(data.x), messages) == (7, [])
    assert_success(run_cli("train", image_directory, "--C", 1, "--out", "run"))
    [row] = parse_predictions(run_cli("predict", "run", image_directory / "train/red" / name))
    assert row["class"] == "red"


def test_each_category_of_skipped_paths_causes_one_warning(image_directory):
    for path in "train/green", "train/grey", "test/green", "val/red":
        (image_directory / path).mkdir(parents=True)
    for path in "train/green/a.heic", "test/red/b.heic", "train/red/notes", "train/red/.DS_Store", "train/Thumbs.db":
        (image_directory / path).write_bytes(b"\0\0\0\x18ftypheic")
    data, [file_warning, class_warning, split_warning] = read_with_warnings(image_directory)
    assert len(data.x) == len(data.test.x) == 6
    assert "3 files" in file_warning and "2 .heic, 1 without a suffix" in file_warning
    assert "3 class directories" in class_warning and "grey" in class_warning
    assert split_warning.endswith("1 item outside the training and test directories: val")


def test_errors_identify_images_that_have_no_decoder(run_cli, image_directory):
    assert_success(run_cli("train", image_directory, "--C", 1, "--out", "run"))
    Path("phone/cats").mkdir(parents=True)
    Path("phone/cats/a.heic").write_bytes(b"\0\0\0\x18ftypheic")
    assert_single_line_error(run_cli("train", "phone"), "contains no images", "1 .heic")
    assert_single_line_error(run_cli("predict", "run", "phone/cats/a.heic"), "a.heic", "no decoder")


@pytest.mark.parametrize("name", ["a.png", "a.jpe"])
@pytest.mark.parametrize("byte_count", [0, 50])
def test_truncated_image_causes_an_error(run_cli, image_directory, name, byte_count):
    path = image_directory / "train/red" / name
    RED_IMAGE.save(path)
    path.write_bytes(path.read_bytes()[:byte_count])
    assert_single_line_error(run_cli("train", image_directory), name)


def test_postscript_never_reaches_ghostscript(run_cli, image_directory, monkeypatch):
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *_, **__: pytest.fail("Ghostscript was called"))
    for name in "a.eps", "b":
        RED_IMAGE.save(image_directory / "train/red" / name, "EPS")
    _, [message] = read_with_warnings(image_directory)
    assert "2 files" in message
    RED_IMAGE.save(image_directory / "train/red/c.png", "EPS")
    assert_single_line_error(run_cli("train", image_directory), "c.png")


def test_tables_and_arrays_are_not_images(tmp_path):
    (tmp_path / "a.csv").write_text("BMI,age\n" + 20 * "22.5,31\n")
    (tmp_path / "b.data").write_text("P1 10 20\nP2 30 40\n")
    (tmp_path / "empty").touch()
    (tmp_path / "directory.png").mkdir()
    np.save(tmp_path / "x.npy", np.zeros((4, 4)))
    assert [path for path in tmp_path.iterdir() if reader.is_image_file(path)] == []
