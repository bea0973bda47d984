"""Stackwise: build and train neural networks from layer combinators, on JAX.

Subpackages are imported on first use, so that `import stackwise` costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from stackwise.compat import hooks as _hooks
from stackwise.process import cache_compilations, tune_allocator

if TYPE_CHECKING:
    from stackwise.runs.comparison import compare
    from stackwise.trained import TrainedRun, load

__all__ = [
    "TrainedRun",
    "cache_compilations",
    "compare",
    "compat",
    "config",
    "data",
    "distributed",
    "errors",
    "fastmath",
    "inspection",
    "interop",
    "layers",
    "load",
    "models",
    "optimizers",
    "shapes",
    "supervised",
    "tune_allocator",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("TrainedRun", "load"):
        return getattr(importlib.import_module("stackwise.trained"), name)
    if name == "compare":
        return importlib.import_module("stackwise.runs.comparison").compare
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_hooks.serve_old_paths()
_hooks.serve_old_names(__name__)
