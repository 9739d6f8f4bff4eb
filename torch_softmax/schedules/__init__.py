"""The schedules of each backend. A schedule is one way to compute the loss and its gradients; see `base.Schedule`.

To add one, write a subclass of `Schedule` in a new file of this directory, and add a line to `SCHEDULES`.
"""

import functools
import importlib

from ..runtime import fork_safety
from ..runtime.records import LossInputs, LossSpec
from .base import Schedule

# Each backend's schedules as "module.Class", in order of preference. The entries are strings, which are imported on
# first use, because importing Numba or Triton takes a second.
SCHEDULES = {
    "numba": [
        "cpu_few_classes.CpuFewClasses",
        "cpu_few_rows.CpuFewRows",
        "cpu_single_chunk.CpuSingleChunk",
        "class_blocks.ClassBlocks",
        "row_chunks.RowChunks",
    ],
    "triton": [
        "gpu_few_classes.GpuFewClasses",
        "gpu_flash.GpuFlash",
        "gpu_exp_epilogue.GpuExpEpilogue",
        "gpu_recompute.GpuRecompute",
        "gpu_single_chunk.GpuSingleChunk",
        "class_blocks.ClassBlocks",
        "row_chunks.RowChunks",
    ],
    "torch": [
        "class_blocks.ClassBlocks",
        "row_chunks.RowChunks",
    ],
}


def select_schedule(inputs: LossInputs, spec: LossSpec, backend_name: str) -> type[Schedule]:
    """Return the backend's first schedule that supports the call and is preferred for its sizes."""
    schedules = map(load_schedule, SCHEDULES[backend_name])
    return next(
        schedule for schedule in schedules if schedule.supports(inputs, spec) and schedule.is_preferred(inputs, spec)
    )


@functools.cache
def load_schedule(path: str) -> type[Schedule]:
    """Import and return the class that an entry of `SCHEDULES` names."""
    module_name, class_name = path.split(".")
    with fork_safety.block_forks():
        return getattr(importlib.import_module(f".{module_name}", __name__), class_name)
