"""Chooses the tiles and the splits of a launch. matmul_tiles.py describes how a launch divides the logits.

A wave is as many programs as the GPU runs at once.
"""

import functools
from typing import NamedTuple

from torch import Tensor

from ...runtime.integers import ceil_div
from ...runtime.records import LossOptions
from . import tuning
from .tuning import Tiles

MIN_TILE_SIZE = 16  # the smallest dimension that `tl.dot` accepts, and the rows that one warp multiplies at once
PROGRAMS_PER_MULTIPROCESSOR = 2  # in one wave
MAX_WAVE_COUNT = 6  # of a launch that has several splits; this bounds the memory of the partial results
PROGRAM_OVERHEAD_TILES = 8  # the time to start a program and to merge its partial result, in iterations of its loop


class LaunchPlan(NamedTuple):
    tiles: Tiles
    block_count: int
    split_count: int
    split_size: int

    def for_row_blocks(self, row_count: int, block_rows: int) -> "LaunchPlan":
        """Return the plan of a small kernel that has one program for each block of rows. It keeps `split_size`."""
        tiles = self.tiles._replace(rows=block_rows, warps=4, stages=2)
        return self._replace(tiles=tiles, block_count=ceil_div(row_count, block_rows), split_count=1)


def plan_launch(
    kernel: str, x: Tensor, class_count: int, options: LossOptions, *, extra_pressure: int = 0
) -> LaunchPlan:
    """Return the plan of a kernel that loops over the rows if `kernel` is "dw", and otherwise over the classes.

    The register pressure is the number of features beyond the plain loss that each need registers in the loop.
    `extra_pressure` counts those that `options` does not show, such as the statistics.
    """
    register_pressure = extra_pressure + (options.softcap is not None) + (options.label_smoothing > 0)
    tiles = select_tiles(kernel, x, class_count, register_pressure)
    row_tile_count, class_tile_count = ceil_div(len(x), tiles.rows), ceil_div(class_count, tiles.classes)
    block_count, loop_tile_count, loop_tile_size = row_tile_count, class_tile_count, tiles.classes
    if kernel == "dw":
        block_count, loop_tile_count, loop_tile_size = class_tile_count, row_tile_count, tiles.rows
    loop_tile_count = max(1, loop_tile_count)
    wave_size = PROGRAMS_PER_MULTIPROCESSOR * tuning.get_gpu_properties(x.device).multiprocessor_count
    tiles_per_split = ceil_div(loop_tile_count, select_split_count(block_count, loop_tile_count, wave_size))
    return LaunchPlan(tiles, block_count, ceil_div(loop_tile_count, tiles_per_split), tiles_per_split * loop_tile_size)


def select_tiles(kernel: str, x: Tensor, class_count: int, register_pressure: int) -> Tiles:
    """Return the tiles from `tuning`, reduced so that they fit in the registers at `register_pressure`."""
    feature_count = x.shape[1]
    key = tuning.find_tile_key(kernel, x.itemsize, feature_count, x.device)
    assert key is not None
    tiles = tuning.get_tuning(x.device).tiles[key]
    tiles = tiles._replace(features=max(MIN_TILE_SIZE, min(tiles.features, 1 << (feature_count - 1).bit_length())))
    loop_dimension, block_size = ("rows", tiles.classes) if kernel == "dw" else ("classes", tiles.rows)
    # Each step halves the number of logits that a thread holds. The first makes room for two features.
    for step in range(register_pressure - 1 if register_pressure > 1 else register_pressure):
        if step > 0 and block_size >= 2 * MIN_TILE_SIZE * tiles.warps:  # this also halves its per-row values
            tiles = tiles._replace(warps=2 * tiles.warps)
        else:
            tiles = tiles._replace(**{loop_dimension: max(MIN_TILE_SIZE, getattr(tiles, loop_dimension) // 2)})
    return tiles


@functools.lru_cache(maxsize=1024)
def select_split_count(block_count: int, loop_tile_count: int, wave_size: int) -> int:
    """Return the number of splits with the lowest estimated time, if the GPU runs `wave_size` programs at once."""

    def estimate_time(split_count: int) -> int:
        wave_count = ceil_div(block_count * split_count, wave_size)
        return wave_count * (ceil_div(loop_tile_count, split_count) + PROGRAM_OVERHEAD_TILES)

    # For each number of waves, only the most splits that fit in them can be the fastest.
    split_counts = [wave_count * wave_size // max(1, block_count) for wave_count in range(1, MAX_WAVE_COUNT + 1)]
    return min((max(1, min(count, loop_tile_count)) for count in split_counts), key=estimate_time)
