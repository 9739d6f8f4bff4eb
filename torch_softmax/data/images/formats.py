"""The supported image formats, and the detection and opening of image files with Pillow."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageFile

from ..dataset import DataError

# Pillow decodes these formats in-process. EPS would run Ghostscript, and IPTC may wrap any other format. HEIF is
# available only if the user has registered a plugin.
ALLOWED_FORMATS = "PNG JPEG BMP GIF WEBP TIFF PPM AVIF HEIF JPEG2000 QOI PCX SGI SUN PSD DDS ICO FITS XBM XPM".split()
# A file with one of these suffixes raises `DataError` if it is not a valid image. The exception is a suffix for which
# Pillow has no decoder: a directory scan skips such a file.
IMAGE_SUFFIXES = """.png .apng .jpg .jpeg .jpe .jfif .bmp .gif .webp .tif .tiff .pbm .pgm .ppm .pnm .pfm .avif .heic
.heif .jp2 .jxl .qoi .pcx .tga""".split()
DECODING_ERRORS = (
    EOFError,
    IndexError,
    KeyError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    Image.DecompressionBombError,
    struct.error,
)


def should_read_as_image(path: Path) -> bool:
    """Return whether `path` has an image suffix for which Pillow has a decoder, or else decodes as an image."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES and not _is_decoder_missing(suffix):
        return True
    if not path.is_file():  # reading from a pipe would consume its data
        return False
    try:
        with open_image_file(path) as file:
            file.draft(file.mode, (1, 1))  # a JPEG is then decoded at an eighth of its size
            file.load()  # the header is not enough: a table that starts with "P1" has a valid PBM header
    except DataError:
        return False
    return True


@contextmanager
def open_image_file(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Open `path` and read only its header.

    A decoding error, whether on opening or within the `with` block, is raised as a `DataError` that names `path`.
    """
    suffix = path.suffix.lower()
    Image.init()
    formats = [name for name in ALLOWED_FORMATS if name in Image.OPEN]
    if suffix == ".tga":  # TGA has no signature, so other files could be mistaken for it
        formats.append("TGA")
    try:
        with Image.open(path, formats=formats) as file:
            yield file
    except DECODING_ERRORS as error:
        cause = str(error)
        if isinstance(error, Image.UnidentifiedImageError) and _is_decoder_missing(suffix):
            cause = f"the installed Pillow has no decoder for {suffix}; convert the file to PNG or JPEG"
        raise DataError(f"{path}: cannot be read as an image ({cause})") from error


def _is_decoder_missing(suffix: str) -> bool:
    return suffix in IMAGE_SUFFIXES and Image.registered_extensions().get(suffix) not in (*ALLOWED_FORMATS, "TGA")
