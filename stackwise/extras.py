"""Imports the libraries that are optional, and says how to install them."""

import importlib
import importlib.util
from typing import Any


def install_advice(extra: str) -> str:
    """Returns the sentence that tells how to install an extra. Stackwise is not on PyPI."""
    return f'In your clone of Stackwise, run `pip install ".[{extra}]"`.'


def require_extra(module: str, extra: str) -> None:
    """Raises an error that names the extra, unless a top-level module is installed."""
    if importlib.util.find_spec(module) is None:
        problem = f"This needs {module}, which is optional. {install_advice(extra)}"
        raise ModuleNotFoundError(problem, name=module)


def import_extra(module: str, extra: str) -> Any:
    """Returns a top-level module, or raises an error that names the extra that installs it."""
    require_extra(module, extra)
    return importlib.import_module(module)
