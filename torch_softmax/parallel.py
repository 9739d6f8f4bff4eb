"""Shards a head by class over the ranks of a device mesh. The ranks exchange a few values per row, never logits."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor


def shard_classes(head: nn.Linear, mesh: DeviceMesh) -> nn.Linear:
    """Shard the weight and bias of `head` by class over a one-dimensional `mesh`, in place, and return `head`."""
    for name, parameter in list(head.named_parameters(recurse=False)):
        if name not in ("weight", "bias"):  # a trainable `logit_scale` stays replicated
            continue
        sharded = distribute_tensor(parameter.detach(), mesh, [Shard(0)])
        head.register_parameter(name, nn.Parameter(sharded, requires_grad=parameter.requires_grad))
    return head
