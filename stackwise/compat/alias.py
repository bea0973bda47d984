"""Makes `import trax` give Stackwise."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stackwise.compat import lookup, spellings
from stackwise.extras import LAZY_PARTS


def install() -> None:
    """From now on, in this process, `trax` and its submodules are Stackwise's own modules.

    `Loop` then writes `model.pkl.gz`, as Trax's does, and some bad arguments of layers are refused
    only by `init`. Call it before anything imports Trax; calling it again does nothing.
    """
    from stackwise import validation
    from stackwise.checkpoints import formats, trax_format

    alias_imports()
    formats.default_suffix = trax_format.SUFFIX
    validation.waits_for_init = True


def alias_imports() -> None:
    """Does the part of `install` that concerns imports."""
    import stackwise

    if (imported := sys.modules.get("trax", stackwise)) is not stackwise:
        raise RuntimeError(
            f"Trax is imported already ({imported!r}), and its layers cannot mix with Stackwise's. "
            "Call `stackwise.compat.install()` before `import trax`, in a new process."
        )
    if not any(isinstance(finder, _TraxFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _TraxFinder("trax"))


class _TraxFinder(lookup.Finder):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if module.__name__ == "trax":
            _load_everything()


def _load_everything() -> None:
    """As `import trax` does, registers every name with gin."""
    from stackwise.config import registry

    registry.register_built_ins()
    registry.register_lazy_parts()
    registry.adapt_plain_gin()
    for package, part in LAZY_PARTS.items():  # For `from trax.layers import *`.
        sys.modules[package].__all__.extend(sys.modules[part].__all__)
    members = vars(lookup.module_at("fastmath.numpy"))
    for name, keywords in spellings.NUMPY_KEYWORDS.items():
        members[name] = functools.partial(_call_by_position, members["__getattr__"], name, keywords)
    # Python makes a newly imported module an attribute of its parent, where `assert_shape` the
    # module would replace `assert_shape` the function. It leaves alone those that it finds here.
    for name, module in list(sys.modules.items()):
        if name.startswith("stackwise."):
            sys.modules.setdefault("trax" + name.removeprefix("stackwise"), module)


def _call_by_position(
    find: Callable[[str], Any], name: str, keywords: list[str], /, *args: Any, **kwargs: Any
) -> Any:
    """Passes the arguments that have old keywords by position, on which the backends agree."""
    if not kwargs.keys().isdisjoint(keywords):
        args += tuple(kwargs.pop(keyword, None) for keyword in keywords[len(args) :])
    return find(name)(*args, **kwargs)
