"""Conversion of images of any size and colour mode to the pixel arrays that a model takes."""

import numpy as np
from PIL import Image

from ...runtime.integers import ceil_div
from ..dataset import ImageSet
from .drawings import normalize_drawing

MAX_DEFAULT_SIZE_PIXELS = 64  # larger images are resized to a square with this side, unless `image_size` is set
MAX_SAMPLED_IMAGES = 50


def infer_image_shape(images: ImageSet, image_size: int | None) -> list[int]:
    """Return [height, width], or [height, width, 3] for colour, from an evenly spaced sample of `images`.

    The shape is square if `image_size` sets its side, or if the images are large or differ in size.
    """
    sizes = set()
    modes = set()
    for index in range(0, images.image_count, ceil_div(images.image_count, MAX_SAMPLED_IMAGES)):
        image = images.open_image(index)
        sizes.add((image.height, image.width))
        modes.add(image.mode)
    max_side = max(max(size) for size in sizes)
    if image_size:
        height = width = image_size
    elif len(sizes) == 1 and max_side <= MAX_DEFAULT_SIZE_PIXELS:
        height, width = sizes.pop()
    else:
        height = width = min(max_side, MAX_DEFAULT_SIZE_PIXELS)
    return [height, width] if modes == {"L"} else [height, width, 3]


def convert_to_pixels(image: Image.Image, shape: list[int], drawing_size: int | None) -> np.ndarray:
    """Return `image` as a uint8 array of `shape`. If `drawing_size` is set, `normalize_drawing` is applied."""
    height, width, *channels = shape
    image = image.convert("RGB" if channels else "L")
    if drawing_size:
        return normalize_drawing(image, height, width, drawing_size)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image)
