"""Imports the examples in scripts/, which is not a package, so that benchmarks can time their code."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

SCRIPTS_DIRECTORY = str(Path(__file__).resolve().parents[1] / "scripts")


def import_example_script(name: str) -> ModuleType:
    if SCRIPTS_DIRECTORY not in sys.path:
        sys.path.append(SCRIPTS_DIRECTORY)
    return importlib.import_module(name)
