"""Readers of image files, image directories and PIL images, which return pixels or a backbone's features.

`levels` is the [black, white] pair of pixel values that map to 0 and 255 when a 16-bit, 32-bit, floating-point or
signed image is converted to 8 bits. None selects `bit_depth.get_default_levels`.
"""

__lazy_modules__ = ["torch_softmax.data.images.backbone"]  # importing torchvision takes a second

import dataclasses
import hashlib
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ..checks import check_size
from ..dataset import DataError, Dataset, ImageSet, ReadOptions
from ..recipe import Recipe
from ..tables.cells import format_count
from . import bit_depth, formats
from .backbone import extract_features
from .decoding import DecodedImage, convert_to_8_bit, decode_file, decode_pil_image, is_high_bit_depth_file
from .directories import (
    TEST_DIRECTORY_NAMES,
    TRAIN_DIRECTORY_NAMES,
    SkippedPaths,
    collect_image_files,
    find_subdirectory,
    format_first_names,
    list_entries,
    list_subdirectories,
)
from .pixels import convert_to_pixels, infer_image_shape

IMAGES_PER_TASK = 64  # the number of images that each task of the thread pool decodes


class RawImageSet(NamedTuple):
    """The counterpart of `ImageSet` for images that have not been converted to 8 bits."""

    names: Sequence[str]  # identify the images in messages
    decode_image: Callable[[int], DecodedImage]
    has_high_bit_depth: Callable[[int], bool]  # does not decode the image
    compute_fingerprint: Callable[[], bytes]  # the result changes whenever the images do


def is_image_file(path: Path) -> bool:
    """Return whether `path` is an image file.

    A file with an image suffix counts even if Pillow has no decoder for it, so reading it raises a "no decoder" error.
    """
    return not path.is_dir() and (path.suffix.lower() in formats.IMAGE_SUFFIXES or formats.should_read_as_image(path))


def find_image_files(directory: Path) -> list[Path]:
    """Return the image files at any depth below `directory`."""
    return collect_image_files(directory, SkippedPaths())


def open_image(path: Path, levels: list[float] | None) -> Image.Image:
    """Return the image in `path` as opaque 8-bit greyscale or RGB, with its EXIF orientation applied."""
    return convert_to_8_bit(decode_file(path), levels)


def read_image_directory(directory: Path, options: ReadOptions) -> Dataset:
    """Read a `directory` with a subdirectory for each class, either directly or in `train` and `test` (or `val`)."""
    skipped = SkippedPaths()
    data = _read_splits(directory, options, skipped)
    skipped.emit_warnings(directory)
    return data


def _read_splits(directory: Path, options: ReadOptions, skipped: SkippedPaths) -> Dataset:
    """Read the training split and any test split. With a fitted recipe, read one split: the test split if it exists."""
    train_directory = find_subdirectory(directory, TRAIN_DIRECTORY_NAMES)
    if not (train_directory and list_subdirectories(train_directory)):
        return _read_class_directories(directory, options, skipped)
    test_directory = find_subdirectory(directory, TEST_DIRECTORY_NAMES)
    other_paths = [path for path in list_entries(directory) if path not in (train_directory, test_directory)]
    skipped.outside_splits += [path for path in other_paths if path.is_dir() or is_image_file(path)]
    if test_directory and options.requires_labels and not list_subdirectories(test_directory):
        warnings.warn(f"{test_directory}: has no class directories, and is skipped", stacklevel=2)
        test_directory = None
    if options.is_recipe_fitted:
        return _read_splits(test_directory or train_directory, options, skipped)
    data = _read_splits(train_directory, options, skipped)
    if not test_directory:
        return data
    return data.replace(test=_read_splits(test_directory, options.with_recipe(data.recipe), skipped))


def _read_class_directories(directory: Path, options: ReadOptions, skipped: SkippedPaths) -> Dataset:
    """Read one split. If `options.requires_labels`, each image's label is the name of its top-level subdirectory."""
    skipped_in_split = SkippedPaths()
    paths = collect_image_files(directory, skipped_in_split)
    if not paths:
        detail = f", only {skipped_in_split.describe_non_image_files()}" if skipped_in_split.non_image_files else ""
        raise DataError(f"{directory}: contains no images, IDX files or x.npy{detail}")
    skipped.non_image_files += skipped_in_split.non_image_files
    if not options.requires_labels:
        return read_image_files(str(directory), paths, options)
    for path in paths:
        if path.parent == directory:
            raise DataError(f"{path}: is not inside a class directory, so it has no label")
    labels = [path.relative_to(directory).parts[0] for path in paths]
    class_names = set(labels)
    skipped.empty_class_directories += [path for path in list_subdirectories(directory) if path.name not in class_names]
    return read_image_files(str(directory), paths, options).replace(y=np.array(labels))


def read_image_files(source: str, paths: Sequence[Path], options: ReadOptions) -> Dataset:
    """Return an unlabelled dataset with one row for each of `paths`. `source` names the dataset in messages."""

    def compute_fingerprint() -> bytes:
        return repr([(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]).encode()

    for path in paths:
        if not path.exists():
            raise DataError(f"{path}: no such file")
    names = [str(path) for path in paths]
    raw_images = RawImageSet(
        names,
        decode_image=lambda index: decode_file(paths[index]),
        has_high_bit_depth=lambda index: is_high_bit_depth_file(paths[index]),
        compute_fingerprint=compute_fingerprint,
    )
    return _read_raw_images(source, raw_images, options).replace(image_paths=names)


def read_pil_images(source: str, images: Sequence[Image.Image], options: ReadOptions) -> Dataset:
    """Return an unlabelled dataset of PIL `images`, which are read as their files would be and are not modified."""
    if len(images) == 0:
        raise DataError(f"{source}: contains no images")
    names = [f"image {index}" for index in range(len(images))]
    # Decode sequentially, since Pillow loads lazily and an image may be in the list twice.
    decoded_images = [decode_pil_image(f"{source}, {name}", image) for name, image in zip(names, images)]

    def compute_fingerprint() -> bytes:
        digest = hashlib.sha256()
        for decoded in decoded_images:
            values = decoded.high_bit_depth_values
            if values is None:
                values = np.asarray(convert_to_8_bit(decoded, levels=None))
            digest.update(f"{values.shape} {values.dtype}".encode() + values.tobytes())
        return digest.digest()

    raw_images = RawImageSet(
        names,
        decode_image=lambda index: decoded_images[index],
        has_high_bit_depth=lambda index: decoded_images[index].high_bit_depth_values is not None,
        compute_fingerprint=compute_fingerprint,
    )
    return _read_raw_images(source, raw_images, options)


def _read_raw_images(source: str, raw_images: RawImageSet, options: ReadOptions) -> Dataset:
    """Convert `raw_images` to 8 bits and encode them, with one warning for each kind of conversion issue."""
    levels = options.recipe.levels if options.is_recipe_fitted else _infer_levels(raw_images)
    indices_by_issue: dict[str, set[int]] = defaultdict(set)

    def load_image(index: int) -> Image.Image:
        decoded = raw_images.decode_image(index)
        converted = convert_to_8_bit(decoded, levels)
        for issue in _describe_conversion_issues(decoded, converted, levels):
            indices_by_issue[issue].add(index)
        return converted

    def compute_fingerprint() -> bytes:
        return f"{levels} ".encode() + raw_images.compute_fingerprint()

    data = encode_images(source, ImageSet(len(raw_images.names), load_image, compute_fingerprint), options)
    for issue, indices in sorted(indices_by_issue.items()):
        names = [raw_images.names[index] for index in sorted(indices)]
        warnings.warn(
            f"{source}: {format_count(len(indices), 'image')} {issue}: {format_first_names(names)}", stacklevel=2
        )
    return data.replace(recipe=dataclasses.replace(data.recipe, levels=levels))


def _infer_levels(raw_images: RawImageSet) -> list[float] | None:
    """Return the [black, white] levels for the high-bit-depth images among `raw_images`, or None for the default."""

    def compute_image_range(index: int) -> bit_depth.ValueRange | None:
        values = raw_images.decode_image(index).high_bit_depth_values
        assert values is not None
        return bit_depth.compute_value_range(values)

    high_bit_depth_indices = [index for index in range(len(raw_images.names)) if raw_images.has_high_bit_depth(index)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return bit_depth.select_levels(pool.map(compute_image_range, high_bit_depth_indices))


def _describe_conversion_issues(decoded: DecodedImage, converted: Image.Image, levels: list[float] | None) -> list[str]:
    """Return the issues in an image's conversion to 8 bits, as phrases that follow "3 images" in a warning."""
    values = decoded.high_bit_depth_values
    if values is None:
        if levels is None or levels == [0, 255]:
            return []
        return [
            f"with 8-bit pixels, used without rescaling, although the model's pixel range is {_format_levels(levels)}"
        ]
    issues = []
    if np.isnan(values).any():
        issues.append("with NaN pixels, which are treated as black")
    if bit_depth.is_clipped_or_blank(values, np.asarray(converted), levels):
        effective_levels = levels or bit_depth.get_default_levels(values)
        issues.append(f"blank or mostly clipped to the model's pixel range, {_format_levels(effective_levels)}")
    return issues


def _format_levels(levels: list[float]) -> str:
    black, white = levels
    return f"{black:g} to {white:g}"


def encode_images(source: str, images: ImageSet, options: ReadOptions) -> Dataset:
    """Return an unlabelled dataset of 8-bit `images`: features if the recipe has a backbone, and otherwise pixels."""
    recipe = options.recipe
    if recipe.backbone:
        return extract_features(source, images, options)
    if not options.is_recipe_fitted:
        recipe = Recipe(pixels=True, image_shape=infer_image_shape(images, options.image_size))
    shape = recipe.image_shape
    if not (recipe.pixels and shape):
        raise DataError(f"{source}: this model was not trained on 8-bit images")
    feature_count = math.prod(shape)
    check_size(source, byte_count=images.image_count * feature_count)
    x = np.empty((images.image_count, feature_count), np.uint8)

    def fill_rows(start: int) -> None:
        for index in range(start, min(start + IMAGES_PER_TASK, images.image_count)):
            x[index] = convert_to_pixels(images.open_image(index), shape, drawing_size=recipe.ink_box).ravel()

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill_rows, range(0, images.image_count, IMAGES_PER_TASK)))
    return Dataset(source, x, y=None, recipe=recipe, feature_scale=1 / 255)
