"""Finds modules and attributes by their names in Trax or in earlier releases."""

import functools
import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from stackwise.compat import moved, spellings, unsupported
from stackwise.errors import UnsupportedModuleError

OLD_MODULES = spellings.MODULES | moved.MODULES


def our_path(path: str) -> str:
    """Returns the module path, without a root, that an old one stands for."""
    if path in unsupported.MODULES:
        problem = unsupported.message(f"module trax.{path}", unsupported.MODULES[path])
        raise UnsupportedModuleError(problem)
    if path in OLD_MODULES:
        return OLD_MODULES[path]
    parent, _, child = path.rpartition(".")
    return f"{our_path(parent)}.{child}" if parent else child


def module_at(path: str) -> ModuleType:
    """Imports one of our modules by its path without a root."""
    return importlib.import_module(f"stackwise.{path}".rstrip("."))


def attribute(path: str, name: str) -> Any:
    """Returns what `name` used to be in our module `path`, or raises an `AttributeError`."""
    children = _old_submodules(path)
    if name in children:
        return module_at(children[name])
    if name == "__path__" and children:  # Python imports submodules only from packages.
        return []
    if location := (spellings.NAMES.get(path, {}) | moved.NAMES.get(path, {})).get(name):
        other, _, new_name = location.rpartition(".")
        return getattr(module_at(other), new_name)
    if name in spellings.CONSTANTS.get(path, {}):
        return spellings.CONSTANTS[path][name]
    if name in unsupported.NAMES.get(path, "").split():
        return unsupported.stand_in(name)
    if f"{path}.{name}".lstrip(".") in unsupported.MODULES:
        return _UnsupportedModule(f"{path}.{name}".lstrip("."))
    for other in spellings.BORROWED_NAMES.get(path, ()):
        if not name.startswith("_") and hasattr(module_at(other), name):
            return getattr(module_at(other), name)
    raise AttributeError(f"module {module_at(path).__name__!r} has no attribute {name!r}")


@functools.cache
def _old_submodules(path: str) -> dict[str, str]:
    return {
        old.rpartition(".")[2]: new
        for old, new in OLD_MODULES.items()
        if our_path(old.rpartition(".")[0]) == path
    }


class _UnsupportedModule(ModuleType):
    """What `trax.rl` gives without an import; `hasattr(trax, 'rl')` must not fail."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            our_path(self.__name__)
        raise AttributeError(name)


class Finder(importlib.abc.Loader):
    """Answers imports under the package name `root` with our modules themselves."""

    def __init__(self, root: str) -> None:
        self.root = root

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        root, _, rest = name.partition(".")
        if root != self.root:
            return None
        ours = f"stackwise.{our_path(rest)}".rstrip(".")
        if ours == name:  # The usual finders are for this.
            return None
        if ours not in sys.modules and importlib.util.find_spec(ours) is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return ModuleSpec(name, self, loader_state=ours)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        # The import system hands out whatever it then finds in `sys.modules`.
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)
