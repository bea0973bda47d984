"""How the library reaches the old spellings: the one part of `compat` that it imports."""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from stackwise.compat import lookup, moved, spellings, unsupported

Function = TypeVar("Function", bound=Callable[..., Any])


def serve_old_paths() -> None:
    """Makes the module paths of Trax and of earlier releases importable under `stackwise`."""
    # First in line, or `models.research.rezero` would be found as a file and be run a second time.
    sys.meta_path.insert(0, lookup.Finder("stackwise"))


def serve_old_names(*packages: str) -> None:
    """Lets imported packages, given by their full names, and their modules answer to old names."""
    tables = spellings.BORROWED_NAMES, spellings.CONSTANTS, spellings.NAMES, unsupported.NAMES
    parents = {lookup.our_path(old.rpartition(".")[0]) for old in lookup.OLD_MODULES}
    for path in {*parents, *moved.NAMES, *itertools.chain(*tables)}:
        if f"stackwise.{path.partition('.')[0]}".rstrip(".") in packages:
            members = vars(lookup.module_at(path))
            members["__getattr__"] = functools.partial(_look_up, path, members.get("__getattr__"))


def _look_up(path: str, own_getattr: Callable[[str], Any] | None, name: str) -> Any:
    if own_getattr is None:
        return lookup.attribute(path, name)
    try:
        return own_getattr(name)
    except AttributeError:
        with contextlib.suppress(AttributeError):
            return lookup.attribute(path, name)
        raise  # The module's own error says more.


def accepting_old_keywords(function: Function) -> Function:
    """Lets a function, or a class's `__init__`, take the old keywords that are listed for it."""
    owner = function.__qualname__.removesuffix(".__init__")
    translations = spellings.KEYWORDS.get(owner)
    if translations is None or not function.__module__.startswith("stackwise."):
        return function

    @functools.wraps(function)
    def translating(*args: Any, **kwargs: Any) -> Any:
        for old in translations.keys() & kwargs.keys():
            new, value = translations[old], kwargs.pop(old)
            for name, item in ({new: value} if isinstance(new, str) else new(value)).items():
                if kwargs.setdefault(name, item) != item:
                    raise TypeError(f"{owner} got both {name} and its old form {old}. Keep {name}.")
        return function(*args, **kwargs)

    # Gin binds only what the innermost function's signature has.
    signature = inspect.signature(function)
    old = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=...)
        for name in translations
    ]
    vars(translating)["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values(), *old]
    )
    del translating.__wrapped__
    return cast(Function, translating)


class PrivateMode:
    """A layer's `_mode`: Trax's name for `mode`, or an ordinary attribute where that is absent."""

    def __get__(self, layer: object, owner: type) -> Any:
        members = {} if layer is None else vars(layer)
        if members.keys().isdisjoint(("_mode", "mode")):
            raise AttributeError(f"{owner.__name__!r} object has no attribute '_mode'")
        return members.get("_mode", members.get("mode"))

    def __set__(self, layer: object, mode: Any) -> None:
        members = vars(layer)
        has_mode = str(members.get("mode")) in ("train", "eval", "predict", "viz")
        members["mode" if has_mode and "_mode" not in members else "_mode"] = mode


def refuse_ignored_overrides(subclass: type) -> None:
    """Refuses a class that overrides a method which only Trax's base class would call."""
    for base in subclass.__mro__[1:]:
        is_ours = base.__module__.startswith("stackwise.")
        for name in unsupported.METHODS.get(base.__name__, ()) if is_ours else ():
            if name in vars(subclass):
                remedy = "Override `forward` and `init_weights_and_state`."
                raise NotImplementedError(unsupported.message(f"{base.__name__}.{name}", remedy))


def unsupported_message(name: str) -> str | None:
    """Returns what to tell of `name` if Trax has it and Stackwise does not."""
    return unsupported.message(name) if unsupported.is_listed(name) else None
