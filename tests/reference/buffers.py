"""A dispatch mode that detects whether a model materialises its logits."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_MATMUL_OPERATORS = {"addmm", "mm", "bmm", "linear", "matmul"}


class LogitsRecorder(TorchDispatchMode):
    """Appends to `shapes` the result shape of each forward-pass matmul that allocates `class_count` columns.

    The fused loss passes its buffers as `out`, so its matmuls are not recorded.
    """

    def __init__(self, class_count):
        super().__init__()
        self.class_count = class_count
        self.shapes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        is_forward = torch._C._current_graph_task_id() == -1
        is_allocating_matmul = operator.overloadpacket.__name__ in _MATMUL_OPERATORS and "out" not in kwargs
        if is_forward and is_allocating_matmul and result.shape[-1] == self.class_count:
            self.shapes.append(tuple(result.shape))
        return result
