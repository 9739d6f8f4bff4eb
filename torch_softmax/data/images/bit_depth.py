"""The mapping of high-bit-depth images to 8 bits.

"High bit depth" covers every image whose values are not uint8: 16-bit, 32-bit, floating-point and signed 8-bit. The
"levels" are the pair of values that map to black and to white. All images of a model share one pair, since brightness
may be what distinguishes its classes.
"""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

SIGNED_SAMPLE_FORMAT = (2,)  # the value of TIFF's SAMPLEFORMAT tag for signed integers
UINT16_LEVELS = [0.0, 65535.0]
STANDARD_LEVELS = ([0.0, 1.0], [0.0, 255.0], UINT16_LEVELS)
# Pillow decodes only the high byte of 16-bit colour. Given the opposite byte order, it decodes the low byte.
OPPOSITE_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


class ValueRange(NamedTuple):
    """The range of an image's finite values.

    A robust bound must be reached by two horizontally adjacent pixels, so it excludes an isolated dead or hot pixel.
    """

    low: float
    high: float
    robust_low: float
    robust_high: float
    is_float: bool


def has_high_bit_depth(image: Image.Image) -> bool:
    """Return whether the values of `image` are not uint8. This needs only the file's header."""
    return image.mode.startswith(("I", "F")) or _has_signed_bytes(image) or has_16_bit_color(image)


def get_pixel_values(image: Image.Image, original: Image.Image) -> np.ndarray:
    """Return the values of a high-bit-depth `image`, signed or unsigned as in its file.

    `original` is the image as it was opened, which has the file's TIFF tags.
    """
    values = np.asarray(image)
    tags = getattr(original, "tag_v2", {})
    if _has_signed_bytes(original):
        return values.view(np.int8)
    if values.dtype == np.int32 and tags.get(BITSPERSAMPLE) == (32,) and tags.get(SAMPLEFORMAT) != SIGNED_SAMPLE_FORMAT:
        return values.view(np.uint32)
    return values


def _has_signed_bytes(image: Image.Image) -> bool:
    return image.mode == "L" and getattr(image, "tag_v2", {}).get(SAMPLEFORMAT) == SIGNED_SAMPLE_FORMAT


def has_16_bit_color(image: Image.Image) -> bool:
    """Return whether `image` is a 16-bit colour file that is not loaded yet. Loading discards the low bytes."""
    if image.format not in ("PNG", "TIFF") or not getattr(image, "tile", None):
        return False
    decoder_args = image.tile[0].args  # type: ignore[attr-defined]
    channels, _, byte_order = _get_raw_mode(decoder_args).partition(";")
    return channels in ("RGB", "RGBA", "RGBX") and byte_order in OPPOSITE_BYTE_ORDER


def read_low_bytes(file: ImageFile.ImageFile) -> np.ndarray:
    """Return the (height, width, 3) low bytes of a 16-bit colour `file` that is not loaded yet, in EXIF orientation."""
    original_tiles: list[Any] = file.tile
    swapped_tiles: list[Any] = []
    for tile in original_tiles:
        channels, _, byte_order = _get_raw_mode(tile.args).partition(";")
        swapped_mode = f"{channels};{OPPOSITE_BYTE_ORDER[byte_order]}"
        decoder_args = swapped_mode if isinstance(tile.args, str) else (swapped_mode, *tile.args[1:])
        swapped_tiles.append(tile._replace(args=decoder_args))
    file.tile = swapped_tiles
    ImageOps.exif_transpose(file, in_place=True)
    return np.asarray(file)[..., :3]


def _get_raw_mode(decoder_args: Any) -> str:
    return decoder_args if isinstance(decoder_args, str) else decoder_args[0]


def compute_value_range(values: np.ndarray) -> ValueRange | None:
    """Return the range of the finite `values`, or None if there are none."""
    is_float = values.dtype.kind == "f"
    if is_float:
        values = np.where(np.isfinite(values), values, np.nan)
        if np.isnan(values).all():
            return None
    left = values[:, :-1] if values.shape[1] > 1 else values
    right = values[:, 1:] if values.shape[1] > 1 else values
    return ValueRange(
        low=float(np.nanmin(values)),
        high=float(np.nanmax(values)),
        robust_low=float(np.nanmin(np.fmax(left, right))),
        robust_high=float(np.nanmax(np.fmin(left, right))),
        is_float=is_float,
    )


def select_levels(value_ranges: Iterable[ValueRange | None]) -> list[float] | None:
    """Return the [black, white] levels for images with these `value_ranges`, or None to use `get_default_levels`."""
    finite_ranges = [value_range for value_range in value_ranges if value_range]
    if not finite_ranges:
        return None
    low = min(value_range.low for value_range in finite_ranges)
    high = max(value_range.high for value_range in finite_ranges)
    robust_low = min(value_range.robust_low for value_range in finite_ranges)
    robust_high = max(value_range.robust_high for value_range in finite_ranges)
    if 0 < robust_high - robust_low < (high - low) / 4:  # outlier pixels would use up most of the 8-bit range
        low, high = robust_low, robust_high
    has_floats = any(value_range.is_float for value_range in finite_ranges)
    for black, white in STANDARD_LEVELS:
        if black <= low and high <= white and high - low >= (white - black) / 2:
            return None if [black, white] == UINT16_LEVELS and not has_floats else [black, white]
    return [low, high] if low < high else [low, low + max(1, abs(low))]


def quantize_to_uint8(values: np.ndarray, levels: list[float] | None) -> np.ndarray:
    """Map `values` linearly from `levels`, or from the default levels, to 0..255, with clipping. NaN becomes 0."""
    black, white = levels or get_default_levels(values)
    scaled = (values.astype(np.float64) - black) * 255 / (white - black)
    if levels or white == 1:
        scaled = scaled.round()
    elif values.ndim == 3:  # use the high byte, as Pillow does when it loads 16-bit colour
        scaled = values >> 8
    return np.nan_to_num(scaled).clip(0, 255).astype(np.uint8)


def get_default_levels(values: np.ndarray) -> list[float]:
    """Return the 16-bit range for integers. For floats, as in pixel arrays, use 0..255, or 0..1 if none exceeds 1."""
    if values.dtype.kind != "f":
        return UINT16_LEVELS
    return [0.0, 255.0] if (np.isfinite(values) & (values > 1)).any() else [0.0, 1.0]


def is_clipped_or_blank(values: np.ndarray, quantized: np.ndarray, levels: list[float] | None) -> bool:
    """Return whether most `values` lie far outside `levels`, or `quantized` is constant although `values` is not."""
    black, white = levels or get_default_levels(values)
    margin = (white - black) / 4
    finite_values = values[np.isfinite(values)].astype(np.float64)
    if finite_values.size == 0:
        return False
    is_out_of_range = (finite_values < black - margin) | (finite_values > white + margin)
    return bool(is_out_of_range.mean() > 0.5 or (np.ptp(quantized) == 0 and np.ptp(finite_values) > 0))
