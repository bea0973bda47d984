"""How the library reaches the old spellings: the one part of `compat` that it imports."""

import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from stackwise.compat import lookup, moved, spellings, unsupported
from stackwise.extras import LAZY_PARTS


def serve_old_paths() -> None:
    """Makes the module paths of Trax and of earlier releases importable under `stackwise`."""
    # First in line, or `models.research.rezero` would be found as a file and be run a second time.
    sys.meta_path.insert(0, lookup.Finder("stackwise"))


def serve_old_names(*packages: str) -> None:
    """Lets imported packages, given by their full names, and their modules answer to old names."""
    tables = spellings.BORROWED_NAMES, spellings.CONSTANTS, spellings.NAMES, unsupported.NAMES
    parents = {lookup.our_path(old.rpartition(".")[0]) for old in lookup.OLD_MODULES}
    for path in {*parents, *moved.NAMES, *itertools.chain(*tables)}:
        if _package_that_imports(path) in packages:
            members = vars(lookup.module_at(path))
            members["__getattr__"] = functools.partial(_look_up, path, members.get("__getattr__"))


def _package_that_imports(path: str) -> str:
    for part in LAZY_PARTS.values():
        if f"stackwise.{path}.".startswith(f"{part}."):
            return part
    return f"stackwise.{path.partition('.')[0]}".rstrip(".")


def _look_up(path: str, own_getattr: Callable[[str], Any] | None, name: str) -> Any:
    if own_getattr is None:
        return lookup.attribute(path, name)
    try:
        return own_getattr(name)
    except AttributeError as own_error:
        try:
            return lookup.attribute(path, name)
        except AttributeError:
            raise own_error from None  # The module's own error says more.


def explain_missing_members(loop_class: type) -> None:
    """Makes the private members of Trax's `Loop` say that they are missing, and what to use."""
    remedy = "Use callbacks, such as `EarlyStopping(restore_best=True)`, and the public properties."
    for name in unsupported.LOOP_MEMBERS.split():
        problem = unsupported.message(f"Loop.{name}", remedy)
        setattr(loop_class, name, unsupported.MissingMember(problem))


def stand_in_for_gin(name: str) -> Callable[..., NoReturn] | None:
    """If Trax has `name` and Stackwise does not, returns a function that says so when called."""
    if not unsupported.is_listed(name) and name not in unsupported.GIN_NAMES.split():
        return None

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(unsupported.message(name))

    refuse.__name__ = refuse.__qualname__ = name
    return refuse


def gin_may_skip_import(module: str) -> bool:
    """Tells whether a module that Trax's gin files import is missing, and its names stand in."""
    root, _, path = module.partition(".")
    if root in ("stackwise", "trax"):
        return any(f"{path}.".startswith(f"{missing}.") for missing in unsupported.MODULES)
    return root in unsupported.OTHER_PACKAGES and importlib.util.find_spec(root) is None
