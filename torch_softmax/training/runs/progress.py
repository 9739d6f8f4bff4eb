"""The callback that shows a progress bar for each stage, if standard error is a terminal."""

from typing import Any

from tqdm import tqdm

from ..callbacks import Callback, StageInfo, StepInfo, TrialRecord


class ProgressBarCallback(Callback):
    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def on_stage_begin(self, stage: StageInfo) -> None:
        self._bar = tqdm(
            desc=stage.title,
            total=stage.planned_step_count,
            initial=stage.completed_step_count,
            unit=stage.step_unit,
            leave=False,
            disable=None,  # None disables the bar unless standard error is a terminal
        )

    def on_step_end(self, step: StepInfo) -> None:
        assert self._bar is not None
        self._bar.set_postfix(loss=f"{step.scalars['loss/train']:.4f}", refresh=False)
        self._bar.update()

    def on_stage_end(self, trial: TrialRecord, hyperparameters: dict[str, Any]) -> None:
        self.close()

    def close(self) -> None:
        """Clear the bar, so that an error or an interruption is reported on a clean line."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None
