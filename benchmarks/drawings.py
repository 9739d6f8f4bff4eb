"""Accuracy of `torch-softmax train mnist` on digits distorted to simulate drawings and photographs."""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

import torch_softmax as ts
from torch_softmax import cli
from torch_softmax.data import mnist
from torch_softmax.data.images.pixels import convert_to_pixels

ENLARGED_SIZE_PIXELS = 112  # side of the enlarged image, whose digit spans 80 pixels with strokes about 10 wide
PAGE_HEIGHT_PIXELS = 160
PAGE_WIDTH_PIXELS = 200
# The bit of each of a pixel's 8 neighbours in a `neighbor_mask`, clockwise from north.
NEIGHBOR_BITS = np.array([[128, 1, 2], [64, 0, 4], [32, 16, 8]], np.uint8)


class PageDistortions(NamedTuple):
    has_thin_strokes: bool = False  # thin the strokes to 3 pixels
    has_speck: bool = False  # add a spot of ink at a random position
    has_shading: bool = False  # add uneven lighting and sensor noise


DISTORTION_CASES = {
    "enlarged": PageDistortions(),
    "enlarged, thin pen": PageDistortions(has_thin_strokes=True),
    "enlarged, speck": PageDistortions(has_speck=True),
    "enlarged, shaded page": PageDistortions(has_shading=True),
    "all together": PageDistortions(has_thin_strokes=True, has_speck=True, has_shading=True),
}


def is_pixel_removable(neighbor_mask: int, *, from_south_east: bool) -> bool:
    """Return whether Zhang-Suen thinning removes a pixel whose foreground neighbours are set in `neighbor_mask`.

    The algorithm alternates two passes. `from_south_east` selects the first, which erodes the south and east edges.
    """
    neighbors = [bool(neighbor_mask >> bit & 1) for bit in range(8)]
    north, east, south, west = neighbors[::2]
    # The number of runs of consecutive foreground neighbours around the pixel.
    run_count = sum(neighbors[bit] and not neighbors[bit - 1] for bit in range(8))
    if not from_south_east:
        north, east, south, west = south, west, north, east
    is_inside = east and south and (north or west)
    return run_count == 1 and 2 <= sum(neighbors) <= 6 and not is_inside


# One lookup table per pass, which maps a `neighbor_mask` to whether the pixel is removed.
THINNING_TABLES = [
    np.array([is_pixel_removable(neighbor_mask, from_south_east=is_first_pass) for neighbor_mask in range(256)])
    for is_first_pass in (True, False)
]


def thin_strokes(ink: np.ndarray) -> np.ndarray:
    """Return the skeleton of the strokes in `ink`, an image with 1 for ink and 0 for paper, redrawn 3 pixels wide."""
    skeleton = (ink > 0.4).astype(np.uint8)
    previous_pixel_count = None
    while skeleton.sum() != previous_pixel_count:
        previous_pixel_count = skeleton.sum()
        for table in THINNING_TABLES:
            skeleton[table[ndimage.correlate(skeleton, NEIGHBOR_BITS, mode="constant")]] = 0
    return np.clip(2 - ndimage.distance_transform_edt(skeleton == 0), 0, 1)


def render_page(digit: np.ndarray, distortions: PageDistortions, rng: np.random.Generator) -> Image.Image:
    """Return a page with `digit`, a (28, 28) array of values from 0 to 1, in dark ink at a random position."""
    size = ENLARGED_SIZE_PIXELS
    enlarged = np.asarray(Image.fromarray(digit).resize((size, size), Image.Resampling.BICUBIC)).clip(0, 1)
    top = rng.integers(PAGE_HEIGHT_PIXELS - size)
    left = rng.integers(PAGE_WIDTH_PIXELS - size)
    ink = np.zeros((PAGE_HEIGHT_PIXELS, PAGE_WIDTH_PIXELS))
    ink[top : top + size, left : left + size] = thin_strokes(enlarged) if distortions.has_thin_strokes else enlarged
    y, x = np.indices(ink.shape)
    if distortions.has_speck:  # the speck may overlap the digit
        distance = np.hypot(y - rng.uniform(0, PAGE_HEIGHT_PIXELS), x - rng.uniform(0, PAGE_WIDTH_PIXELS))
        ink = np.maximum(ink, np.clip(rng.uniform(2, 4) - distance, 0, 1))
    gray = 245 * (1 - 0.85 * ink)
    if distortions.has_shading:  # the brightness falls by 30 to 60% across the page
        angle = rng.uniform(0, 2 * np.pi)
        projection = x * np.cos(angle) + y * np.sin(angle)
        gray *= 1 - rng.uniform(0.3, 0.6) * (projection - projection.min()) / np.ptp(projection)
        gray += rng.normal(0, 2, gray.shape)
    return Image.fromarray(gray.clip(0, 255).round().astype(np.uint8))


def predict_pages(result: ts.Result, pages: list[Image.Image]) -> np.ndarray:
    """Return the class of each page, with the same preprocessing as the `predict` command."""
    recipe = result.recipe
    # `ink_box` is the side, in pixels, of the square that a drawing is scaled to fill.
    return result.predict(np.stack([convert_to_pixels(image, recipe.image_shape, recipe.ink_box) for image in pages]))


def train_mnist_model() -> ts.Result:
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        run_directory = Path(directory, "run")
        if cli.main(["train", "mnist", "--device", "cpu", "--out", str(run_directory)]):
            raise SystemExit("training failed")
        return ts.load(run_directory)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", help="a run directory of `torch-softmax train mnist` (default: train one)")
    parser.add_argument("--split", choices=["train", "test"], default="test", help="use only train for tuning")
    parser.add_argument("--digits", type=int, default=10_000, help="number of digits to use from the split")
    args = parser.parse_args(argv)
    result = ts.load(args.run) if args.run else train_mnist_model()
    x_train, y_train, x_test, y_test = mnist()
    x, y = (x_test, y_test) if args.split == "test" else (x_train, y_train)
    digits = x[: args.digits].view(-1, 28, 28).numpy()
    labels = y[: args.digits].numpy()

    print(f"| {len(digits)} {args.split} digits | accuracy | ms per page |\n|---|---|---|")
    print(f"| clean | {np.mean(result.predict(digits) == labels):.2%} | |")
    for name, distortions in DISTORTION_CASES.items():
        rng = np.random.default_rng(0)
        pages = [render_page(digit, distortions, rng) for digit in digits]
        start = time.perf_counter()
        accuracy = np.mean(predict_pages(result, pages) == labels)
        milliseconds = 1000 * (time.perf_counter() - start) / len(pages)
        print(f"| {name} | {accuracy:.2%} | {milliseconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
