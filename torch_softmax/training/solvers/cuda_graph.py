"""SGD updates replayed as a CUDA graph. Small updates are bound by launch overhead, and a replay is one launch."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...runtime.integers import ceil_div

MAX_UPDATES_PER_GRAPH = 128  # capturing an update costs as much host time as running it twice

UpdateFunction = Callable[[Tensor, Tensor], object]  # takes a batch's row indices and its learning rate


class CudaGraphRunner:
    """Captures one group of updates, and replays it for each group of an epoch.

    Update i of the group reads `batch_indices[i]` and `learning_rates[i]`. These static buffers are refilled before
    each replay. A graph has fixed shapes, so no group includes the epoch's last batch, which may have fewer rows, or
    the batches before it that do not fill a group. The caller runs those updates.
    """

    def __init__(self, row_count: int, batch_size: int, theta: Tensor) -> None:
        leading_batch_count = (row_count - 1) // batch_size  # without the last batch
        self.group_count = ceil_div(leading_batch_count, MAX_UPDATES_PER_GRAPH)
        self.group_size = leading_batch_count // self.group_count
        self.learning_rates = theta.new_empty(self.group_size)
        self.batch_indices = theta.new_empty((self.group_size, batch_size), dtype=torch.int64)
        self.replay_graph: Callable[[], None] | None = None

    def run_updates(self, update: UpdateFunction, permutation: Tensor, learning_rates: Tensor) -> int:
        """Run the leading updates of an epoch, and return how many were run.

        Args:
            update: the same function in every call. It is not stored, because that would create a reference cycle with
                the solver. The data and the graph would then be freed only by the garbage collector, which may run
                during another capture and make that capture fail.
            permutation: the order of the rows in this epoch.
            learning_rates: the learning rate of each update in this epoch.
        """

        def update_group() -> None:
            for row_indices, learning_rate in zip(self.batch_indices, self.learning_rates):
                update(row_indices, learning_rate)

        device = self.learning_rates.device
        update_count = self.group_count * self.group_size
        grouped_row_count = self.group_count * self.batch_indices.numel()
        grouped_indices = permutation[:grouped_row_count].view(self.group_count, *self.batch_indices.shape)
        grouped_rates = learning_rates[:update_count].to(device).view(self.group_count, self.group_size)
        for group_index in range(self.group_count):
            self.batch_indices.copy_(grouped_indices[group_index])
            self.learning_rates.copy_(grouped_rates[group_index])
            if self.replay_graph is None:
                self.replay_graph = capture_graph(update_group, device)  # its warm-up run performs these updates
            else:
                self.replay_graph()
        return update_count


def capture_graph(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Run `function` once, then capture it, and return a function that replays the graph.

    The warm-up run lets Triton and cuBLAS initialise outside the graph.
    """
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()
        torch.cuda.current_stream().wait_stream(stream)
        # In the default mode, "global", a CUDA call by another thread, such as a data loader's, fails the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            function()
    return graph.replay
