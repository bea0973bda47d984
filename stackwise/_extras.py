"""Imports the libraries that are optional."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """Returns a module, or raises an error that names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(
            f"This needs {module}, which is optional. Run `pip install 'stackwise[{extra}]'`.",
            name=module,
        ) from error
