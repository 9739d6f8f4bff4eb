"""Data-parallel training under torchrun: the process group and its collectives."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class DistributedContext(NamedTuple):
    """This process's rank in the default process group. With a `world_size` of 1, every collective is a no-op."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def get_local_slice(self, row_count: int) -> slice:
        """Return this rank's shard of `row_count` rows."""
        return slice(self.rank * row_count // self.world_size, (self.rank + 1) * row_count // self.world_size)

    def all_reduce(self, *tensors: Tensor) -> None:
        """Overwrite each tensor with its sum over all ranks."""
        if self.world_size > 1:
            for tensor in tensors:
                dist.all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with its value on rank 0."""
        if self.world_size > 1:
            dist.broadcast(tensor, src=0)

    def broadcast_object[Value](self, value: Value) -> Value:
        """Return the `value` that rank 0 passed."""
        if self.world_size == 1:
            return value
        objects = [value]
        dist.broadcast_object_list(objects)
        return objects.pop()


SINGLE_PROCESS = DistributedContext()


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Initialise torchrun's process group, yield this process's context, and destroy the group on exit.

    Without torchrun, or with `WORLD_SIZE` 1, yield `SINGLE_PROCESS` and create no group.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        yield SINGLE_PROCESS
        return
    if device.type == "cuda":
        _set_cuda_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(rank=dist.get_rank(), world_size=dist.get_world_size())
    finally:
        dist.destroy_process_group()


def _set_cuda_device(local_rank: int) -> None:
    gpu_count = torch.cuda.device_count()
    if local_rank >= gpu_count:
        raise ValueError(
            f"each process needs a separate GPU, but LOCAL_RANK is {local_rank} and torch.cuda.device_count() is "
            f"{gpu_count}: lower torchrun's --nproc-per-node to {gpu_count}, or pass --device cpu"
        )
    torch.cuda.set_device(local_rank)
