"""Lets `pickle` find the classes and functions that earlier releases referred to by another module or name.

`import torch_softmax` imports this module and must not import torch. So the module that now defines a moved name is
imported only when that name is looked up.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "torch_softmax"

# Maps each (module, name) that a released pickle may hold to the current one, both relative to the package.
MOVED_NAMES = {
    # Version 0.1.0
    ("problem", "Stats"): ("runtime.records", "Stats"),
    ("private", "_replicate"): ("runtime.private_api", "_replicate"),
    ("hf", "FusedHead"): ("migrations.fused_models", "FusedHead"),
    ("hf", "_bind"): ("migrations.fused_models", "unbind_forward"),
    ("hf", "_loss"): ("migrations.fused_models", "compute_causal_lm_loss"),
    # Commit 1fdfb87
    ("engine.records", "Stats"): ("runtime.records", "Stats"),
    ("engine.records", "LogProbs"): ("runtime.records", "LogProbs"),
    ("engine.private", "_replicate"): ("runtime.private_api", "_replicate"),
    ("fusing.heads", "FusedHead"): ("migrations.fused_models", "FusedHead"),
    ("fusing.heads", "_check_that_a_head_ran"): ("fusing.head_patching", "check_head_was_called"),
    ("fusing.heads", "_rebind"): ("fusing.head_patching", "rebind_head"),
    ("fusing.heads", "_watched"): ("fusing.head_patching", "run_head_forward"),
    ("fusing.origin", "Fusion"): ("fusing.context", "FusionState"),
    ("fusing.wrapping", "_blank"): ("fusing.wrapping", "create_wrapped_instance"),
    ("hf", "_Settings"): ("hf", "_FuseSettings"),
    ("hf", "_forward"): ("hf", "_run_fused_forward"),
}
# The old modules that still exist, and so need no alias. Each one that occurs in a key of `MOVED_NAMES` sets
# `__getattr__ = make_module_getattr(__name__)`.
_EXISTING_MODULES = {"fusing", "fusing.wrapping", "hf"}


def make_module_getattr(module_name: str) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` that resolves the names that have moved out of the module `module_name`."""
    old_module = module_name.removeprefix(f"{_PACKAGE}.")

    def get_moved_attribute(name: str) -> Any:
        if (old_module, name) not in MOVED_NAMES:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        new_module, new_name = MOVED_NAMES[old_module, name]
        return getattr(importlib.import_module(f"{_PACKAGE}.{new_module}"), new_name)

    return get_moved_attribute


def _register_module_aliases() -> None:
    """Add a module to `sys.modules` for each old module that no longer exists, and for its parent package.

    These aliases define only `__getattr__` and have no file, so tools that scan `sys.modules` trigger no import.
    """
    old_modules = {module for module, _ in MOVED_NAMES}
    parent_packages = {module.rpartition(".")[0] for module in old_modules if "." in module}
    for module in sorted((old_modules | parent_packages) - _EXISTING_MODULES):
        alias = ModuleType(f"{_PACKAGE}.{module}")
        vars(alias).update(__spec__=ModuleSpec(alias.__name__, None), __getattr__=make_module_getattr(alias.__name__))
        sys.modules.setdefault(alias.__name__, alias)


_register_module_aliases()
