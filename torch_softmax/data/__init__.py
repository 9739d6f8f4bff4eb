"""Readers that turn any supported input into a `Dataset`."""

from .arrays.idx import mnist
from .reading import read_dataset

__all__ = ["mnist", "read_dataset"]
