"""How the library reaches the old spellings: the one part of `compat` that it imports."""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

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


def unsupported_message(name: str) -> str | None:
    """Returns what to tell of `name` if Trax has it and Stackwise does not."""
    return unsupported.message(name) if unsupported.is_listed(name) else None
