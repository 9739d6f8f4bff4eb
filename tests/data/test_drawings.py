"""Normalisation of drawings and photos of digits, for a model that was trained on IDX images."""

import numpy as np
import pytest
from drawings import DISTORTION_CASES, PageDistortions, predict_pages, render_page
from PIL import Image, ImageDraw, ImageOps

import torch_softmax as ts
from torch_softmax.data.arrays import idx
from torch_softmax.data.images.pixels import convert_to_pixels

DIGIT_COUNT = 150


@pytest.fixture(scope="module")
def mnist():
    return idx.read_directory(idx.MNIST_DIRECTORY, prefer_test=False)


@pytest.fixture(scope="module")
def model(mnist):
    result = ts.fit(mnist.x[-6000:].reshape(-1, 28, 28), mnist.y[-6000:], C=0.1)
    result.recipe = mnist.recipe
    return result


@pytest.fixture
def digits(mnist):
    return mnist.x[:DIGIT_COUNT].reshape(-1, 28, 28) / np.float32(255)


def render_pages(digits, distortions):
    rng = np.random.default_rng(0)
    return [render_page(digit, distortions, rng) for digit in digits]


def preprocess_image(image, drawing_size=20):
    return convert_to_pixels(image, [28, 28], drawing_size).astype(float)


def compute_correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


@pytest.mark.parametrize("name", DISTORTION_CASES)
def test_accuracy_on_distorted_pages_is_close_to_accuracy_on_original_digits(model, mnist, digits, name):
    labels = mnist.y[:DIGIT_COUNT]
    clean_correct_count = (model.predict(digits) == labels).sum()
    assert clean_correct_count > 0.85 * DIGIT_COUNT
    page_correct_count = (predict_pages(model, render_pages(digits, DISTORTION_CASES[name])) == labels).sum()
    # The tolerance is the documented 2 percentage points, plus the sampling error of so few digits.
    assert page_correct_count >= clean_correct_count - 0.04 * DIGIT_COUNT


def apply_illumination(image, get_gain):
    """Multiply the pixel at (x, y) by `get_gain(x, y)`."""
    y, x = np.indices((image.height, image.width))
    return Image.fromarray((np.asarray(image) * get_gain(x, y)).astype(np.uint8))


def add_noise(image):
    noise = np.random.default_rng(0).normal(0, 8, (image.height, image.width))
    return Image.fromarray((0.8 * np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def paste_on_large_page(image):
    large_page = Image.new("L", (4000, 3000), 245)
    large_page.paste(image, (2500, 700))
    return large_page


PERTURBATIONS = {
    "shadow edge": lambda image: apply_illumination(image, lambda x, y: np.where(x + y / 2 > 140, 0.55, 1)),
    "vignetting": lambda image: apply_illumination(image, lambda x, y: 1 - ((x - 100) ** 2 + (y - 80) ** 2) / 30_000),
    "low contrast": lambda image: apply_illumination(
        image.point(lambda value: 170 + value // 4), lambda x, y: 1 - x / 500
    ),
    "noise": add_noise,
    "inverted": ImageOps.invert,
    "no margin": lambda image: image.crop(Image.fromarray(np.asarray(image) < 128).getbbox()),
    "high resolution": lambda image: image.resize((4000, 3200)),
    "small on large page": paste_on_large_page,
}


@pytest.mark.parametrize("perturbation", PERTURBATIONS)
def test_normalized_digit_is_invariant_to_perturbation(digits, perturbation):
    for image in render_pages(digits[:3], PageDistortions(has_thin_strokes=True)):
        assert compute_correlation(preprocess_image(PERTURBATIONS[perturbation](image)), preprocess_image(image)) > 0.9


def test_detached_stroke_is_preserved_and_speckle_is_removed():
    image = Image.new("L", (300, 300), "white")
    draw = ImageDraw.Draw(image)
    draw.line([(120, 100), (115, 145), (160, 150), (165, 190), (110, 200)], width=3, fill="black")
    without_bar = preprocess_image(image)
    draw.line([(135, 92), (185, 85)], width=3, fill="black")
    with_bar = preprocess_image(image)
    draw.ellipse((30, 250, 38, 258), fill="black")
    assert with_bar[:9, 17:].max() > 200
    assert without_bar[:9, 17:].max() == 0
    assert np.array_equal(preprocess_image(image), with_bar)


@pytest.mark.parametrize("stroke_width", [25, 40, 100])
def test_thick_strokes_and_filled_shapes_are_not_dilated(stroke_width):
    image = Image.new("L", (300, 300), "white")
    ImageDraw.Draw(image).ellipse((50, 50, 249, 249), outline="black", width=stroke_width)
    expected_area = np.pi * (10**2 - (10 - stroke_width / 10) ** 2)
    assert preprocess_image(image).sum() / 255 == pytest.approx(expected_area, rel=0.05)


def test_filled_shape_preserves_texture():
    pixels = np.zeros((300, 300), np.uint8)
    pixels[50:250, 50:150] = 255
    pixels[50:250, 150:250] = 160
    pixels[50:250:4, 50:250] = 70
    normalized = preprocess_image(Image.fromarray(pixels))
    assert normalized[14, 9] > normalized[14, 19] + 50


def test_thin_and_detached_parts_are_preserved_if_drawing_size_leaves_no_margin():
    """The straps of FashionMNIST's sandals, for example, are thin and detached."""
    image = Image.new("L", (280, 280), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((20, 100, 259, 105), fill="black")
    draw.rectangle((130, 170, 145, 185), fill="black")
    ink_row_indices = np.flatnonzero(preprocess_image(image, drawing_size=28).max(1) > 100)
    assert np.diff(ink_row_indices).max() > 5
    assert len(ink_row_indices) <= 3


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 1), (200, 200)])
@pytest.mark.parametrize("gray_value", [0, 128, 255])
def test_blank_page_gives_all_zeros(size, gray_value):
    assert not preprocess_image(Image.new("L", size, gray_value)).any()
