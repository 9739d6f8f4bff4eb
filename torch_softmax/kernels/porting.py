"""Compiles the functions of `formula.py` with a kernel compiler: Numba or Triton."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from .. import formula


def port_formula(compiler: Callable[[Any], Any], **replacements: Any) -> Any:
    """Return a copy of the module `formula` in which each function is decorated with `compiler`.

    `replacements` override the module's global names, such as `exp` and `where`, and are not decorated.
    """
    ported_module = ModuleType(formula.__name__)
    vars(ported_module).update(vars(formula), **replacements)
    for name, function in vars(formula).items():
        if isinstance(function, FunctionType) and name not in replacements:
            setattr(ported_module, name, compiler(FunctionType(function.__code__, vars(ported_module))))
    return ported_module
