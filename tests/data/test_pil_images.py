"""PIL images in memory are read as their files are."""

import numpy as np
import pytest
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import SAMPLEFORMAT

from torch_softmax.data.dataset import DataError, ReadOptions
from torch_softmax.data.images import reader


def make_noise_image(*shape, dtype="u1"):
    return Image.fromarray((200 * np.random.default_rng(0).random(shape)).astype(dtype))


def make_rotation_kwargs():
    """Return the arguments of `Image.save` for an EXIF rotation by 90 degrees."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return {"exif": exif}


IMAGE_FILES = {
    "rotated.jpg": (make_noise_image(6, 9, 3), make_rotation_kwargs()),
    "rotated.tif": (make_noise_image(6, 9, dtype="u2"), make_rotation_kwargs()),
    "transparent.png": (make_noise_image(6, 9, 4), {}),
    "palette.gif": (make_noise_image(6, 9, 3).quantize(4), {"transparency": 1}),
    "floats.tif": (make_noise_image(6, 9, dtype="f4"), {}),
    "signed.tif": (make_noise_image(6, 9), {"tiffinfo": {SAMPLEFORMAT: 2}}),
}


@pytest.mark.parametrize("name", IMAGE_FILES)
def test_pil_image_matches_its_file_and_is_not_modified(tmp_path, name):
    image, save_kwargs = IMAGE_FILES[name]
    path = tmp_path / name
    image.save(path, **save_kwargs)
    expected = reader.read_image_files("files", [path, path], ReadOptions())
    with Image.open(path) as opened, Image.open(path) as reference:
        data = reader.read_pil_images("images", [opened, opened], ReadOptions())
        assert opened.tobytes() == reference.tobytes()
        assert (opened.size, opened.mode) == (reference.size, reference.mode)
        assert opened.getexif() == reference.getexif()
    assert data.recipe == expected.recipe
    assert data.recipe.image_shape[:2] == ([9, 6] if "rotated" in name else [6, 9])
    assert np.array_equal(data.x, expected.x)


def test_error_for_unreadable_image_includes_its_index_and_the_cause(tmp_path):
    valid_image = make_noise_image(6, 9)
    valid_image.save(tmp_path / "a.png")
    valid_image.save(tmp_path / "a.eps")
    with Image.open(tmp_path / "a.png") as closed:
        pass
    with Image.open(tmp_path / "a.eps") as postscript:
        invalid_images = {
            "closed": closed,
            "another program": postscript,
            "no pixels": Image.new("L", (0, 3)),
            "str": "a.png",
        }
        for expected_message, invalid_image in invalid_images.items():
            with pytest.raises(DataError, match=f"image 1: .*{expected_message}"):
                reader.read_pil_images("images", [valid_image, invalid_image], ReadOptions())
    with pytest.raises(DataError, match="no images"):
        reader.read_pil_images("images", [], ReadOptions())
