"""Floating-point, 16-bit and signed images are converted to 8 bits with one pair of levels for each model.

The levels are the pixel values that map to black and to white.
"""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from cli_assertions import assert_success, parse_predictions
from PIL import Image
from PIL.TiffImagePlugin import SAMPLEFORMAT

import torch_softmax as ts
from torch_softmax.data.dataset import ReadOptions
from torch_softmax.data.images import reader
from torch_softmax.data.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("error::UserWarning:torch_softmax", "error::RuntimeWarning")


def write_color_png(path, values):
    """Write a 16-bit colour PNG, which Pillow cannot do."""

    def encode_chunk(chunk_type, body):
        return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))

    height, width, _ = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0)
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (
        encode_chunk(b"IHDR", header) + encode_chunk(b"IDAT", zlib.compress(scanlines)) + encode_chunk(b"IEND", b"")
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def write_image(path, values):
    if values.ndim == 3:
        write_color_png(path, values)
    elif values.dtype in (np.int8, np.int16):
        Image.fromarray(values.view(f"u{values.itemsize}")).save(path, tiffinfo={SAMPLEFORMAT: 2})
    else:
        Image.fromarray(values).save(path)
    return path


def write_brightness_classes(dtype, low, high, suffix=".tif", shape=(8, 8)):
    """Write two classes that differ only in brightness, so that per-image levels would make them indistinguishable."""
    rng = np.random.default_rng(0)
    for class_name, offset in ("dark", 0), ("light", 0.5):
        Path("images", class_name).mkdir(parents=True)
        for index in range(5):
            values = low + (high - low) * (offset + rng.random(shape) / 2)
            write_image(Path("images", class_name, f"{index}{suffix}"), values.astype(dtype))


def read_images(paths, recipe=None):
    options = ReadOptions(recipe, is_recipe_fitted=True) if recipe else ReadOptions()
    return reader.read_image_files("files", paths, options)


@pytest.mark.parametrize(
    "dtype, low, high, suffix, shape",
    [
        ("f4", 0, 1, ".tif", (8, 8)),
        ("f4", -3e-6, 2e-6, ".tif", (8, 8)),
        ("u2", 0, 200, ".tif", (8, 8)),
        ("u2", 30_000, 30_100, ".png", (8, 8)),
        ("u2", 0, 200, ".png", (8, 8, 3)),
        ("i1", -100, 100, ".tif", (8, 8)),
        ("i2", -1000, 3000, ".tif", (8, 8)),
        ("i4", -(10**9), 10**9, ".tif", (8, 8)),
    ],
)
def test_high_bit_depth_classes_remain_separable(run_cli, dtype, low, high, suffix, shape):
    write_brightness_classes(dtype, low, high, suffix, shape)
    assert_success(run_cli("train", "images", "--C", 1, "--out", "run"))
    for class_name in "dark", "light":
        [row] = parse_predictions(run_cli("predict", "run", f"images/{class_name}/0{suffix}"))
        assert row["class"] == class_name
    dark, light = read_images(reader.find_image_files(Path("images")), ts.load("run").recipe).x.reshape(2, -1)
    assert dark.max() <= light.min() + 1
    assert light.max() - dark.min() > 190


def test_levels_apply_to_backbone_inputs(run_cli):
    write_brightness_classes("f4", 0, 0.01)
    torch.save(torchvision.models.shufflenet_v2_x0_5().state_dict(), "weights.pt")
    backbone_flags = "--backbone", "shufflenet_v2_x0_5", "--weights", "weights.pt"
    assert_success(run_cli("train", "images", *backbone_flags, "--out", "run"))
    assert ts.load("run").recipe.levels == pytest.approx([0, 0.01], abs=1e-4)
    for class_name in "dark", "light":
        [row] = parse_predictions(run_cli("predict", "run", f"images/{class_name}/0.tif"))
        assert row["class"] == class_name


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3)])
def test_image_spanning_16_bit_range_stores_no_levels_and_is_converted_as_in_version_1(tmp_path, shape):
    values = np.random.default_rng(0).integers(2**16, size=shape, dtype=np.uint16)
    data = read_images([write_image(tmp_path / "a.png", values)])
    assert data.recipe.levels is None
    assert np.array_equal(data.x[0], values.ravel() // (257 if len(shape) == 2 else 256))


@pytest.mark.parametrize("white", [1, 255])
def test_model_trained_on_8_bit_images_rescales_float_images_as_it_does_float_arrays(tmp_path, white):
    gray_values = np.arange(256).reshape(16, 16)
    path = write_image(tmp_path / "a.tif", (gray_values * white / 255).astype("f4"))
    assert np.array_equal(read_images([path], Recipe(pixels=True, image_shape=[16, 16])).x[0], gray_values.ravel())


def test_hot_pixel_does_not_affect_levels(tmp_path):
    values = np.arange(100, 164, dtype=np.uint16).reshape(8, 8)
    values[3, 3] = 65535
    assert read_images([write_image(tmp_path / "a.tif", values)]).recipe.levels == [101, 162]


def test_nan_pixels_become_black_with_warning(tmp_path):
    values = np.linspace(0, 1, 16, dtype="f4").reshape(4, 4)
    values[1, :3] = np.nan, np.inf, -np.inf
    paths = [write_image(tmp_path / "a.tif", values), write_image(tmp_path / "b.tif", np.full_like(values, np.nan))]
    with pytest.warns(UserWarning, match="2 images with NaN pixels.*a.tif"):
        data = read_images(paths)
    assert data.recipe.levels == [0, 1]
    assert data.x[0, 4:8].tolist() == [0, 255, 0, 119]
    assert not data.x[1].any()


@pytest.mark.parametrize(
    "levels, dtype, expected_issue",
    [([0, 1], "u2", "clipped"), (None, "u2", "blank"), ([0, 4095], "u1", "with 8-bit pixels")],
)
def test_images_that_mismatch_model_levels_cause_warning(tmp_path, levels, dtype, expected_issue):
    path = write_image(tmp_path / "a.tif", np.arange(64, dtype=dtype).reshape(8, 8))
    with pytest.warns(UserWarning, match=f"1 image .*{expected_issue}.*a.tif"):
        read_images([path], Recipe(pixels=True, image_shape=[8, 8], levels=levels))
