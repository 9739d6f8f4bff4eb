"""Runs a callback once torch has been imported, without importing torch."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _TorchImportHook:
    """A meta path finder that finds torch as the other finders do, and runs `callback` after torch's `__init__`."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._is_searching = False  # prevents recursion; needs no lock, since finders run under the import lock

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            self._patch_loader(spec.loader)
        return spec

    def _patch_loader(self, loader: Any) -> None:
        """Make `loader` run the callback after it executes torch, unless `_is_importing_submodule()`.

        Each spec has its own loader, so patching the loader of a spec that is only inspected has no effect.
        """
        execute_module = loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            loader.exec_module = execute_module
            execute_module(module)
            # Assign a new list, since an import on another thread may be iterating over `sys.meta_path`.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            if not _is_importing_submodule():
                self._callback()

        loader.exec_module = execute_and_call_back


def _is_importing_submodule() -> bool:
    """Return whether a module of this package is still being imported, so the callback's imports could be circular."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("torch_softmax.")]
    return any(getattr(getattr(module, "__spec__", None), "_initializing", False) for module in modules)


def call_after_torch_import(callback: Callable[[], None]) -> None:
    """Run `callback` now if torch is already imported, and otherwise just after torch is imported.

    `callback` never runs if a submodule of this package is the first to import torch.
    """
    if "torch" in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _TorchImportHook(callback))
