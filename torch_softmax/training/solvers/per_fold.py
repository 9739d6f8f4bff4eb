"""Cross-validation with SGD: one solver for each fold, behind the interface of a single solver."""

from torch import Tensor

from ..parameters import join_models
from .sgd import SGDSolver


class PerFoldSolver:
    """A `Solver` whose step is one epoch of each fold's solver."""

    step_unit = "epoch"

    def __init__(self, fold_solvers: list[SGDSolver], class_count: int) -> None:
        self.fold_solvers = fold_solvers
        self.class_count = class_count
        self.step_count = 0
        self.max_steps = fold_solvers[0].max_steps
        self.updates_per_step = fold_solvers[0].updates_per_step
        self.status = "running"
        self.theta = self.get_solution()

    def step(self) -> dict[str, float]:
        """Run one epoch in every fold, and return the mean of each metric over the folds."""
        fold_metrics = [solver.step() for solver in self.fold_solvers]
        self.step_count += 1
        self.theta = join_models([solver.theta for solver in self.fold_solvers], self.class_count)
        statuses = [solver.status for solver in self.fold_solvers]
        self.status = "diverged" if "diverged" in statuses else statuses[0]
        return {name: sum(metrics[name] for metrics in fold_metrics) / len(fold_metrics) for name in fold_metrics[0]}

    def get_solution(self) -> Tensor:
        return join_models([solver.get_solution() for solver in self.fold_solvers], self.class_count)

    def state_dict(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for fold, solver in enumerate(self.fold_solvers):
            state |= {f"{name}{fold}": tensor for name, tensor in solver.state_dict().items()}
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for fold, solver in enumerate(self.fold_solvers):
            solver.step_count = self.step_count
            solver.load_state_dict({name: state[f"{name}{fold}"] for name in solver.state_dict()})
