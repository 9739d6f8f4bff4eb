"""Converts DTensors to this process's local tensors, for a head that is sharded by class."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..runtime import checks, private_api
from ..runtime.integers import ceil_div
from ..runtime.records import LossInputs, get_accumulation_dtype


def to_local(inputs: LossInputs) -> tuple[LossInputs, "MeshClassShard | None"]:
    """Return plain tensors with all the rows and this rank's classes, and the shard (None for a replicated weight)."""
    weight, bias = inputs.weight, inputs.bias
    if not isinstance(weight, DTensor) or weight.placements not in ((Shard(0),), (Replicate(),)):
        description = f"has placements {weight.placements}" if isinstance(weight, DTensor) else "is not a DTensor"
        raise NotImplementedError(
            f"weight must be Shard(0) or Replicate() on a one-dimensional mesh, but it {description}"
        )
    if bias is not None and not isinstance(bias, DTensor):
        raise TypeError(f"bias must be a DTensor if weight is a DTensor, not {type(bias).__name__}")
    mesh = weight.device_mesh
    local_inputs = LossInputs(
        x=gather_dtensor(inputs.x),
        weight=weight.to_local(),
        bias=None if bias is None else bias.redistribute(mesh, weight.placements).to_local(),
        target=gather_dtensor(inputs.target),
        class_weight=gather_dtensor(inputs.class_weight),
        label_offset=gather_dtensor(inputs.label_offset),
        scales=inputs.scales,
        teacher_x=gather_dtensor(inputs.teacher_x),
        exclude=gather_dtensor(inputs.exclude),
        target_classes=inputs.target_classes,
    )
    if inputs.teacher_weight is not None:
        checks.check_teacher_head(inputs)  # check the global shapes, so that every rank raises the same error
        local_inputs = local_inputs._replace(
            teacher_weight=_shard_like(inputs.teacher_weight, weight),
            teacher_bias=None if inputs.teacher_bias is None else _shard_like(inputs.teacher_bias, weight),
        )
    if weight.placements == (Replicate(),):
        return local_inputs, None
    shard = MeshClassShard(mesh, class_count=weight.shape[0])
    shard.check_same_rows(local_inputs.x, local_inputs.target)
    replicated_inputs = {
        name: shard.attach_gradient_all_reduce(getattr(local_inputs, name))
        for name in ("x", "target", "label_offset", "scales")
    }
    return local_inputs._replace(**replicated_inputs), shard


def _shard_like(tensor: Tensor, weight: DTensor) -> Tensor:
    """Return the part of a teacher's weight or bias for this rank's classes. `tensor` may already be sharded."""
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, weight.device_mesh, [Replicate()])
    return _wait_for_collective(tensor.redistribute(weight.device_mesh, weight.placements).to_local())


def replicate_like_input(loss: Tensor, inputs: LossInputs) -> Tensor:
    """Return `loss` as a replicated DTensor if x is a DTensor, and otherwise unchanged."""
    if isinstance(inputs.x, DTensor) and isinstance(inputs.weight, DTensor):
        return DTensor.from_local(loss, inputs.weight.device_mesh)
    return loss


def gather_dtensor(tensor: Any) -> Any:
    return _wait_for_collective(tensor.full_tensor()) if isinstance(tensor, DTensor) else tensor


def _wait_for_collective(tensor: Tensor) -> Tensor:
    return tensor.wait() if hasattr(tensor, "wait") else tensor


class MeshClassShard:
    """A `ClassShard` on a one-dimensional device mesh."""

    def __init__(self, mesh: DeviceMesh, class_count: int) -> None:
        self.group = mesh.get_group()
        self.rank_count = mesh.size()
        self.class_count = class_count
        classes_per_shard = ceil_div(class_count, self.rank_count)  # as DTensor's `Shard` does
        if classes_per_shard * (self.rank_count - 1) >= class_count:
            raise NotImplementedError(
                f"sharding {class_count} classes over {self.rank_count} ranks gives an empty shard"
            )
        self.class_range = slice(
            mesh.get_local_rank() * classes_per_shard, (mesh.get_local_rank() + 1) * classes_per_shard
        )

    def all_gather(self, tensor: Tensor) -> Tensor:
        stacked = tensor.new_empty((self.rank_count, *tensor.shape))
        dist.all_gather(list(stacked), tensor.contiguous(), group=self.group)
        return stacked

    def attach_gradient_all_reduce(self, tensor: Any) -> Any:
        return _AllReduceGradient.apply(tensor, self.group) if getattr(tensor, "requires_grad", False) else tensor

    @torch.no_grad()
    def check_same_rows(self, x: Tensor, target: Tensor) -> None:
        """Raise unless checksums of `x` and `target` agree on every rank, within a tolerance.

        Outside its module's call, an FSDP2 weight looks like a class shard, but each rank then has different rows.
        """
        target = target.unsqueeze(-1) if target.ndim < x.ndim else target
        fingerprints = self.all_gather(
            torch.stack([_compute_fingerprint(x), _compute_fingerprint(target)])
        )  # (ranks, 2, 3)
        _row_count, _checksum, row_magnitude = fingerprints[0].split(1, dim=1)
        are_same = ((fingerprints - fingerprints[0]).abs() <= 0.05 * row_magnitude).all()
        message = (
            "a weight sharded by class needs the same x and target on every rank, but they differ; "
            "under FSDP2, call head(x, target) so that the weight is gathered first"
        )
        if not x.is_cpu:
            private_api.assert_on_device(are_same, message)
        elif not are_same:
            raise ValueError(message)


def _compute_fingerprint(tensor: Tensor) -> Tensor:
    """Return the row count, a checksum that depends on the rows' order, and the mean magnitude of a row's sum."""
    row_sums = tensor.sum(-1, dtype=torch.float32).flatten()
    row_coefficients = torch.arange(len(row_sums), device=tensor.device).cos()
    row_count = row_sums.new_full((), len(row_sums))
    return torch.stack([row_count, (row_sums * row_coefficients).nansum(), row_sums.abs().nanmean()]).nan_to_num()


class _AllReduceGradient(torch.autograd.Function):
    """The identity, whose backward sums the gradient contributions of the shards' classes."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        summed_gradient = gradient.to(
            get_accumulation_dtype(gradient.dtype), memory_format=torch.contiguous_format, copy=True
        )
        dist.all_reduce(summed_gradient, group=ctx.group)
        return summed_gradient, None
