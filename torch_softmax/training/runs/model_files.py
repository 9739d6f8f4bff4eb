"""The callback that writes the model files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ..callbacks import Callback, ScoredSplit
from ..model import Result
from ..saving import BACKBONE_FILENAME, write_model, write_tensors


class SaveModelCallback(Callback):
    """Saves the model, and its backbone if it has one, at the end of the fit.

    This callback must precede the others, so that the files are written even if another callback's `on_fit_end` raises.
    """

    def __init__(self, directory: Path, backbone: nn.Module | None) -> None:
        self._directory = directory
        self._backbone = backbone

    def on_fit_end(self, result: Result, hyperparameters: dict[str, Any], splits: Sequence[ScoredSplit]) -> None:
        if self._backbone is not None:
            write_tensors(self._directory / BACKBONE_FILENAME, self._backbone.state_dict(), metadata={})
        write_model(self._directory, result.to_saved_model())
