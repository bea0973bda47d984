"""Imports what few programs need: optional libraries, and our own rarely used packages."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

# Package: the part of it that is imported when one of that part's names is first used.
LAZY_PARTS = {
    "stackwise.data": "stackwise.data.legacy.corpora",
    "stackwise.layers": "stackwise.layers.research",
    "stackwise.models": "stackwise.models.research",
}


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


def names_on_first_use(package: str) -> Callable[[str], Any]:
    """Returns a `__getattr__` with which a package offers the names of its lazy part."""

    def find(name: str) -> Any:
        if not name.startswith("_"):
            part = importlib.import_module(LAZY_PARTS[package])
            if part.__name__ == f"{package}.{name}":
                return part
            if name in vars(part).get("__all__", ()):  # It has none while it is being imported.
                return getattr(part, name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
