"""A dispatch mode that measures the arithmetic and the allocations of a call."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorRecorder(TorchDispatchMode):
    """Records each new tensor's element count, and the operand shapes and scalar multiplication count of `addmm`."""

    def __init__(self):
        super().__init__()
        self.multiplication_count = 0
        self.matmul_shapes = set()
        self.allocated_element_counts = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.overloadpacket is torch.ops.aten.addmm:
            _, a, b = args
            self.multiplication_count += a.numel() * b.shape[1]
            self.matmul_shapes.add((a.shape, b.shape))
        is_alias = any(output.alias_info for output in operator._schema.returns)
        is_pooled_buffer = operator.overloadpacket is torch.ops.aten.resize_  # see `memory.allocate_buffer`
        if torch.is_tensor(result) and (is_pooled_buffer or not is_alias):
            self.allocated_element_counts.append(result.numel())
        return result
