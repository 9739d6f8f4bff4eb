"""The size limits and tile sizes of the kernels that compute their own matmuls, by compute capability.

`benchmarks/tune_gpu.py` times the candidates on a GPU and prints that GPU's entry. No entry has been timed yet: the
limits come from a roofline model, and the tiles are large ones that compile without register spills.
"""

import functools
from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    rows: int
    classes: int
    features: int
    warps: int
    stages: int  # the depth of the software pipeline of loads


class TileKey(NamedTuple):
    kernel: str  # "softmax" for the kernels that loop over the classes, or "dw" for the one that loops over the rows
    itemsize: int  # of x and W
    max_features: int  # the entry with the lowest limit that covers D applies


class GpuTuning(NamedTuple):
    min_logits: int  # N·K; in a smaller call, the additional launches take longer than the logits' memory traffic
    min_classes: int
    max_flash_features: int
    max_float32_features: int  # a float32 matmul takes six bfloat16 ones
    max_features: int
    tiles: dict[tuple[str, int, int], Tiles]  # by `TileKey`


TUNING_BY_CAPABILITY = {
    (8, 0): GpuTuning(
        min_logits=2**27, min_classes=1024, max_flash_features=128, max_float32_features=128, max_features=768,
        tiles={
            ("softmax", 2, 64): Tiles(128, 64, 64, 4, 3),
            ("softmax", 2, 128): Tiles(128, 64, 128, 8, 3),
            ("softmax", 2, 256): Tiles(128, 128, 64, 8, 3),
            ("softmax", 2, 2048): Tiles(128, 128, 64, 8, 3),
            ("softmax", 4, 64): Tiles(64, 32, 64, 4, 2),
            ("softmax", 4, 128): Tiles(32, 32, 128, 4, 2),
            ("dw", 2, 64): Tiles(64, 128, 64, 4, 3),
            ("dw", 2, 128): Tiles(64, 128, 128, 8, 3),
            ("dw", 4, 64): Tiles(32, 64, 64, 4, 2),
            ("dw", 4, 128): Tiles(16, 32, 128, 4, 2),
        },
    ),
    (8, 6): GpuTuning(
        min_logits=2**27, min_classes=1024, max_flash_features=128, max_float32_features=64, max_features=768,
        tiles={
            ("softmax", 2, 64): Tiles(128, 64, 64, 4, 3),
            ("softmax", 2, 128): Tiles(128, 64, 128, 8, 3),
            ("softmax", 2, 256): Tiles(128, 128, 64, 8, 3),
            ("softmax", 2, 2048): Tiles(128, 128, 64, 8, 3),
            ("softmax", 4, 64): Tiles(64, 32, 64, 4, 2),
            ("softmax", 4, 128): Tiles(32, 32, 128, 4, 2),
            ("dw", 2, 64): Tiles(64, 128, 64, 4, 3),
            ("dw", 2, 128): Tiles(64, 128, 128, 8, 3),
            ("dw", 4, 64): Tiles(32, 64, 64, 4, 2),
            ("dw", 4, 128): Tiles(16, 32, 128, 4, 2),
        },
    ),
    (9, 0): GpuTuning(
        min_logits=2**27, min_classes=1024, max_flash_features=128, max_float32_features=128, max_features=768,
        tiles={
            ("softmax", 2, 64): Tiles(128, 64, 64, 4, 3),
            ("softmax", 2, 128): Tiles(128, 128, 128, 8, 3),
            ("softmax", 2, 256): Tiles(128, 128, 64, 4, 3),
            ("softmax", 2, 2048): Tiles(128, 128, 64, 4, 3),
            ("softmax", 4, 64): Tiles(64, 64, 64, 4, 2),
            ("softmax", 4, 128): Tiles(64, 32, 128, 8, 2),
            ("dw", 2, 64): Tiles(64, 128, 64, 4, 3),
            ("dw", 2, 128): Tiles(64, 128, 128, 8, 3),
            ("dw", 4, 64): Tiles(64, 64, 64, 4, 2),
            ("dw", 4, 128): Tiles(64, 64, 128, 8, 2),
        },
    ),
    (10, 0): GpuTuning(
        min_logits=2**27, min_classes=1024, max_flash_features=128, max_float32_features=128, max_features=768,
        tiles={
            ("softmax", 2, 64): Tiles(128, 64, 64, 4, 3),
            ("softmax", 2, 128): Tiles(128, 64, 128, 8, 3),
            ("softmax", 2, 256): Tiles(128, 128, 64, 8, 3),
            ("softmax", 2, 2048): Tiles(128, 128, 64, 8, 3),
            ("softmax", 4, 64): Tiles(64, 32, 64, 4, 2),
            ("softmax", 4, 128): Tiles(64, 32, 128, 4, 2),
            ("dw", 2, 64): Tiles(64, 128, 64, 4, 3),
            ("dw", 2, 128): Tiles(64, 128, 128, 8, 3),
            ("dw", 4, 64): Tiles(32, 64, 64, 4, 2),
            ("dw", 4, 128): Tiles(32, 64, 128, 4, 2),
        },
    ),
}  # fmt: skip
DEFAULT_CAPABILITY = 8, 6  # for 8.9 and every other capability without an entry, as it needs the least shared memory


class GpuProperties(NamedTuple):
    capability: tuple[int, int]
    multiprocessor_count: int


@functools.cache
def get_gpu_properties(device: torch.device) -> GpuProperties:
    if device.type != "cuda":  # Triton's interpreter
        return GpuProperties(capability=(9, 0), multiprocessor_count=1)
    properties = torch.cuda.get_device_properties(device)
    return GpuProperties((properties.major, properties.minor), properties.multi_processor_count)


def get_tuning(device: torch.device) -> GpuTuning:
    return TUNING_BY_CAPABILITY.get(get_gpu_properties(device).capability, TUNING_BY_CAPABILITY[DEFAULT_CAPABILITY])


def find_tile_key(kernel: str, itemsize: int, feature_count: int, device: torch.device) -> TileKey | None:
    """Return the key of the tiles for `feature_count` features, or None if the GPU's entry has none."""
    keys = map(TileKey._make, sorted(get_tuning(device).tiles))
    return next((key for key in keys if key[:2] == (kernel, itemsize) and feature_count <= key.max_features), None)
