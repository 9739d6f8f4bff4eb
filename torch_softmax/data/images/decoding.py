"""Decoding of one image from a file or from memory, and its conversion to an opaque 8-bit image."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ..dataset import DataError
from . import bit_depth, formats

EXTERNALLY_DECODED_FORMATS = ("EPS", "IPTC", "WMF")  # decoding these may run another program


class DecodedImage(NamedTuple):
    """An image with its EXIF orientation applied, and otherwise as it was stored."""

    image: Image.Image
    high_bit_depth_values: np.ndarray | None  # (height, width) or (height, width, 3); None if the values are uint8


def is_high_bit_depth_file(path: Path) -> bool:
    with formats.open_image_file(path) as file:
        return bit_depth.has_high_bit_depth(file)


def decode_file(path: Path) -> DecodedImage:
    with formats.open_image_file(path) as file:
        has_high_bit_depth = bit_depth.has_high_bit_depth(file)
        has_16_bit_color = bit_depth.has_16_bit_color(file)
        ImageOps.exif_transpose(file, in_place=True)  # this also loads the pixels
    if has_16_bit_color:
        with formats.open_image_file(path) as reopened_file:
            low_bytes = bit_depth.read_low_bytes(reopened_file)
        high_bytes = np.asarray(file)[..., :3]
        return DecodedImage(file, high_bytes.astype(np.uint16) * 256 + low_bytes)
    return DecodedImage(file, bit_depth.get_pixel_values(file, original=file) if has_high_bit_depth else None)


def decode_pil_image(name: str, image: Image.Image) -> DecodedImage:
    """Return a decoded copy of `image`, which is not modified. `name` identifies it in error messages."""
    if not isinstance(image, Image.Image):
        raise DataError(f"{name}: is a {type(image).__name__}, not a PIL image")
    if image.format in EXTERNALLY_DECODED_FORMATS and getattr(image, "tile", None):
        raise DataError(
            f"{name}: is an {image.format} file, whose decoding may run another program; call its load() first"
        )
    if 0 in image.size:
        raise DataError(f"{name}: has no pixels")
    try:
        oriented = ImageOps.exif_transpose(image)
    except (AssertionError, AttributeError) as error:  # Pillow raises these if the image's file is closed
        raise DataError(f"{name}: its file was closed before its pixels were loaded") from error
    except formats.DECODING_ERRORS as error:
        raise DataError(f"{name}: cannot be read as an image ({error})") from error
    values = bit_depth.get_pixel_values(oriented, original=image) if bit_depth.has_high_bit_depth(image) else None
    return DecodedImage(oriented, values)


def convert_to_8_bit(decoded: DecodedImage, levels: list[float] | None) -> Image.Image:
    """Return an opaque 8-bit greyscale or RGB image.

    `levels` holds the high-bit-depth values that map to black and to white, or is None for the default range.
    """
    image = decoded.image
    if decoded.high_bit_depth_values is not None:
        image = Image.fromarray(bit_depth.quantize_to_uint8(decoded.high_bit_depth_values, levels))
        if decoded.image.mode == "RGBA":
            image.putalpha(decoded.image.getchannel("A"))
    if image.mode == "La":  # premultiplied alpha, which Pillow can convert only to "LA"
        image = image.convert("LA")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:  # composite a light image on black, and any other on white
        image = image.convert("RGBA")
        gray = np.asarray(image.convert("L"))
        alpha = np.asarray(image.getchannel("A"))
        background = "black" if alpha.any() and np.average(gray, weights=alpha) > 200 else "white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return image if image.mode == mode else image.convert(mode)
