"""torchvision's classification datasets, which the user selects by name. They are downloaded to the cache directory."""

__lazy_modules__ = ["torchvision"]

import inspect
from typing import Any

import numpy as np
import torchvision

from ..dataset import DataError, Dataset, ImageSet, ReadOptions, summarize_error
from . import reader
from .feature_cache import get_cache_directory

DATASET_NAMES = """Caltech101 Caltech256 CIFAR10 CIFAR100 Country211 DTD EuroSAT FashionMNIST FGVCAircraft Flowers102
Food101 GTSRB Imagenette KMNIST OxfordIIITPet QMNIST RenderedSST2 SEMEION STL10 SUN397 SVHN USPS""".split()
_DATASET_NAMES_BY_LOWERCASE = {name.lower(): name for name in DATASET_NAMES}


def resolve_dataset_name(name: str) -> str | None:
    """Return the entry of `DATASET_NAMES` that equals `name` apart from case, "-" and "_"; None if there is none."""
    return _DATASET_NAMES_BY_LOWERCASE.get(name.lower().replace("-", "").replace("_", ""))


def read_torchvision_dataset(name: str, options: ReadOptions) -> Dataset:
    """Return the training split of the dataset `name`, with the test split as its `test` field.

    If `options.is_recipe_fitted`, return only the test split. A dataset that has no splits is read in full.
    """
    dataset_class = getattr(torchvision.datasets, name)
    parameters = inspect.signature(dataset_class).parameters
    train_kwargs: dict[str, Any]
    test_kwargs: dict[str, Any]
    if "split" in parameters:
        train_kwargs = {"split": parameters["split"].default}
        test_kwargs = {"split": "val" if name == "Imagenette" else "test"}
    elif "train" in parameters:
        train_kwargs = {"train": True}
        test_kwargs = {"train": False}
    else:
        return _read_split(name, dataset_class, {}, options)

    if options.is_recipe_fitted:
        return _read_split(name, dataset_class, test_kwargs, options)
    data = _read_split(name, dataset_class, train_kwargs, options)
    return data.replace(test=_read_split(name, dataset_class, test_kwargs, options.with_recipe(data.recipe)))


def _read_split(name: str, dataset_class: Any, split_kwargs: dict[str, Any], options: ReadOptions) -> Dataset:
    """Read the split that `dataset_class(**split_kwargs)` selects, and download it first if necessary."""
    try:
        dataset = dataset_class(str(get_cache_directory() / "datasets"), download=True, **split_kwargs)
    except (OSError, RuntimeError) as error:
        raise DataError(f"{name}: could not be downloaded ({summarize_error(error)})") from error

    def get_image(index: int) -> Any:
        image, _ = dataset[index]
        return image

    def get_target(index: int) -> Any:
        _, target = dataset[index]
        return target

    targets = getattr(dataset, "targets", None)
    if targets is None or name == "QMNIST":  # QMNIST's `targets` has other columns besides the class index
        targets = [get_target(index) for index in range(len(dataset))]
    y = np.asarray(targets)
    class_names = getattr(dataset, "classes", None)
    if class_names and all(isinstance(class_name, str) for class_name in class_names):
        y = np.array(class_names)[y]
    image_set = ImageSet(len(dataset), get_image, compute_fingerprint=lambda: f"{name} {split_kwargs}".encode())
    return reader.encode_images(name, image_set, options).replace(y=y)
