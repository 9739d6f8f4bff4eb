"""A fused softmax classification head for PyTorch.

The public names are imported on first use, so that `torch-softmax --help` does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .migrations import pickles  # noqa: F401 (it registers the module names that old pickles use)
from .runtime import fork_safety  # noqa: F401 (it registers the fork handlers)
from .runtime.import_hook import call_after_torch_import

if TYPE_CHECKING:
    from .estimator import SoftmaxRegression as SoftmaxRegression
    from .functional import (
        cross_entropy,
        linear_cross_entropy,
        linear_cross_entropy_with_stats,
        linear_divergence,
        linear_log_probs,
        linear_topk,
    )
    from .fusing import fuse, lazy_linear
    from .module import SoftmaxLinear
    from .runtime.records import LogProbs, Stats
    from .training.api import fit
    from .training.model import Result, load

__version__ = "0.1.0"
__all__ = [
    "LogProbs",
    "Result",
    "SoftmaxLinear",
    "Stats",
    "cross_entropy",
    "fit",
    "fuse",
    "lazy_linear",
    "linear_cross_entropy",
    "linear_cross_entropy_with_stats",
    "linear_divergence",
    "linear_log_probs",
    "linear_topk",
    "load",
]
_DEFINING_MODULES = {
    "Result": "training.model",
    "load": "training.model",
    "fit": "training.api",
    "SoftmaxLinear": "module",
    "fuse": "fusing",
    "lazy_linear": "fusing",
    "SoftmaxRegression": "estimator",  # not in __all__, since `import *` must work without scikit-learn
}


def __getattr__(name: str) -> Any:
    if name not in __all__ and name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f".{_DEFINING_MODULES.get(name, 'functional')}", __name__), name)
    globals()[name] = value
    return value


def _import_loss_modules() -> None:
    """Import functional.py and module.py, which register the operators that `torch.export.load` needs.

    This also binds their public names, since `torch.compile` cannot trace an import.
    """
    for name in __all__:
        if _DEFINING_MODULES.get(name) in (None, "module"):
            __getattr__(name)


call_after_torch_import(_import_loss_modules)
