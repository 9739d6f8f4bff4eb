"""A torchrun program that trains twice: with identical ranks, and with a rank 1 that computes different values.

Each rank saves both sets of weights as `<rank>.pt` in the directory that the first argument names.
"""

import sys
from pathlib import Path

import torch

from torch_softmax.data.arrays.convert import from_arrays
from torch_softmax.training import search
from torch_softmax.training.callbacks import Callback
from torch_softmax.training.distributed import init_distributed
from torch_softmax.training.settings import TrainingSettings
from torch_softmax.training.solve import solve_task
from torch_softmax.training.solvers import lbfgs
from torch_softmax.training.solvers.gradient import LossEvaluator
from torch_softmax.training.task import TrainingTask

SETTINGS = [TrainingSettings(C=[0.1, 10.0]), TrainingSettings(lr=[0.1], epochs=3, batch_size=16)]


class CorruptedLossEvaluator(LossEvaluator):
    def evaluate_dataset(self, *arguments):
        result = super().evaluate_dataset(*arguments)
        return result._replace(loss=result.loss + torch.rand(()), dw=-result.dw)


def fit_weights(data, distributed):
    tasks = [TrainingTask(data, settings, distributed=distributed) for settings in SETTINGS]
    return [solve_task(task, Callback()).head.weight for task in tasks]


def main(output_directory):
    torch.manual_seed(0)
    x = torch.randn(201, 6)
    data = from_arrays("data", x, (x[:, :3] + torch.randn(201, 3)).argmax(1))
    with init_distributed(torch.device("cpu")) as distributed:
        identical = fit_weights(data, distributed)
        if not distributed.is_main_process:
            search.Preconditioner = None  # raises if this rank builds a preconditioner
            lbfgs.LossEvaluator = CorruptedLossEvaluator
            torch.randperm = lambda row_count, **_: torch.arange(row_count)
        mismatched = fit_weights(data, distributed)
    torch.save({"identical": identical, "mismatched": mismatched}, output_directory / f"{distributed.rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
