"""What is registered with gin and what is bound: the only reader of gin's private tables."""

import contextlib
import difflib
import importlib
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gin.config
from gin import resource_reader
from gin.selector_map import SelectorMap

from stackwise.compat.hooks import gin_may_skip_import, stand_in_for_gin
from stackwise.extras import LAZY_PARTS

MACRO = "gin.macro"
CONSTANT = "gin.constant"
_STAND_INS = "trax.unsupported"
_GINS_OWN_IMPORT = gin.config.ParseContext.process_import
_tables_lock = threading.RLock()


class BindingKey(NamedTuple):
    """Names one bound parameter. A macro is the `value` of `gin.macro`, scoped by its name."""

    scope: str
    selector: str
    parameter: str

    def __str__(self) -> str:
        if self.selector == MACRO:
            return self.scope
        name = f"{short_name(self.selector)}.{self.parameter}"
        return f"{self.scope}/{name}" if self.scope else name


def register_built_ins() -> None:
    """Imports the packages that register Stackwise's own names."""
    for package in ("layers", "models", "optimizers", "data", "supervised", "interop"):
        importlib.import_module(f"stackwise.{package}")


def register_lazy_parts() -> None:
    """Imports the rarely used packages too, such as `layers.research`."""
    for part in LAZY_PARTS.values():
        importlib.import_module(part)


def adapt_plain_gin() -> None:
    """Makes gin's own parser treat ambiguous names, and what Stackwise lacks, as the loader does.

    Stackwise registers more than Trax did, which would make names in old configs ambiguous.
    """
    gin.config._REGISTRY.__class__ = _RankingRegistry
    gin.config.ParseContext.process_import = _import_unless_unsupported


class _RankingRegistry(SelectorMap):  # type: ignore[misc]
    def get_match(self, partial_selector: str, default: Any = None) -> Any:
        matches = _best_matches(partial_selector) or _stand_ins(partial_selector)
        return super().get_match(matches[0] if len(matches) == 1 else partial_selector, default)


def _import_unless_unsupported(context: Any, statement: Any) -> None:
    if not gin_may_skip_import(statement.module):
        _GINS_OWN_IMPORT(context, statement)


@contextlib.contextmanager
def redefining() -> Iterator[None]:
    """Lets a name be registered again. Gin's own context would end a user's interactive mode."""
    was_interactive = gin.config._INTERACTIVE_MODE
    gin.enter_interactive_mode()
    try:
        yield
    finally:
        gin.config._INTERACTIVE_MODE = was_interactive


def full_selector(name: str) -> str:
    """Returns the registered selector that `name` means, or raises a helpful `LookupError`.

    `stackwise.` stands for `trax.`. An ambiguous name means the user's own configurable first,
    then a data stage (Trax registered `data.Dup` but not the layer), and gin's own last.
    A name of Trax that Stackwise lacks means a stand-in, which fails when it is called.
    """
    if not (matches := _best_matches(name)):
        register_lazy_parts()
        matches = _best_matches(name) or _stand_ins(name)
    if not matches:
        last_part = name.rpartition(".")[2]
        known = {short_name(selector) for selector, _ in gin.config._REGISTRY.items()}
        advice = suggestion(last_part, known)
        advice = advice or " If it is your own, register it with gin and `import` its module."
        raise LookupError(f"nothing called '{name}' is configurable.{advice}")
    if len(matches) > 1:
        raise LookupError(f"'{name}' is ambiguous. Write {' or '.join(sorted(matches))}.")
    return matches[0]


def _best_matches(name: str) -> list[str]:
    """Returns the selectors that `name` could mean and that have the lowest `_rank`."""
    selector = "trax" + name.removeprefix("stackwise") if name.startswith("stackwise.") else name
    matches: list[str] = gin.config._REGISTRY.matching_selectors(selector)
    return [match for match in matches if _rank(match) == min(map(_rank, matches))]


def _stand_ins(name: str) -> list[str]:
    """Returns the selector of a stand-in, if Trax has `name` and Stackwise does not."""
    last_part = name.rpartition(".")[2]
    if (stand_in := stand_in_for_gin(last_part)) is None:
        return []
    if (selector := f"{_STAND_INS}.{last_part}") not in gin.config._REGISTRY:
        with gin.unlock_config():
            gin.external_configurable(stand_in, module=_STAND_INS)
    return [selector]


def _rank(selector: str) -> int:
    """Returns a selector's place in the order of preference, in which the user's own are 0."""
    for rank, prefix in enumerate(("trax.data.", "trax.", "gin."), start=1):
        if selector.startswith(prefix):
            return rank
    return 0


def short_name(selector: str) -> str:
    """Returns the shortest name that can only mean `selector`."""
    return str(gin.config._REGISTRY.minimal_selector(selector))


def check_parameter(key: BindingKey) -> None:
    """Raises a helpful `LookupError` unless gin can bind `key`."""
    try:
        gin.config.ParsedBindingKey.parse(tuple(key))
    except ValueError as error:
        entry = gin.config._REGISTRY[key.selector]
        declared = inspect.signature(entry.wrapper).parameters.values()
        names = [p.name for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        name = short_name(key.selector)
        if key.parameter in names:
            problem = f"{name} gets '{key.parameter}' from its caller. Remove this binding."
        else:
            advice = suggestion(key.parameter, names) or f" It has: {', '.join(names) or 'none'}."
            problem = f"{name} has no parameter '{key.parameter}'.{advice}"
        raise LookupError(problem) from error


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns ` Did you mean ...?` if a known name is close to `name`, and otherwise nothing."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.7)
    return f" Did you mean '{by_lower_case[close[0]]}'?" if close else ""


def is_constant(name: str) -> bool:
    """Tells whether `%name` is a constant that Python code defined."""
    return bool(gin.config._CONSTANTS.matching_selectors(name))


def has_bindings(selector: str) -> bool:
    """Tells, far faster than a call through gin, whether `selector` has unscoped bindings."""
    return ("", selector) in gin.config._CONFIG


def gets_its_arguments_from_gin(
    function: Callable[..., object], parameter: str | None = None
) -> bool:
    """Tells whether a function is a configurable of Stackwise's, or has any or this one bound."""
    original = inspect.unwrap(function)
    selectors = {
        selector
        for selector, entry in gin.config._REGISTRY.items()
        if inspect.unwrap(entry.wrapped) is original
    }
    bound = {key.selector for key, _ in bindings() if parameter in (None, key.parameter)}
    return any(selector in bound or selector.startswith("trax.") for selector in selectors)


def bindings() -> Iterator[tuple[BindingKey, Any]]:
    """Yields every binding with its value, whose references are not evaluated."""
    for (scope, selector), values in gin.config._CONFIG.items():
        for parameter, value in values.items():
            yield BindingKey(scope, selector, parameter), value


def empty_tables() -> dict[str, Any]:
    """Returns gin's tables of bindings, by name, as they are in a new process."""
    return {
        "_CONFIG": {},
        "_CONFIG_IS_LOCKED": False,
        "_IMPORTS": set(),
        "_OPERATIVE_CONFIG": {},
        "_SINGLETONS": {},
    }


@contextlib.contextmanager
def using_tables(tables: dict[str, Any]) -> Iterator[None]:
    """Makes gin use other tables of bindings inside a `with` block.

    Gin has one set for all threads, so a thread waits here while another is inside such a block.
    """
    with _tables_lock:
        outer = {name: getattr(gin.config, name) for name in tables}
        vars(gin.config).update(tables)
        try:
            yield
        finally:
            vars(gin.config).update(outer)


def was_used(key: BindingKey) -> bool:
    """Tells whether any call so far took the parameter from gin, in or under the key's scope."""
    return any(
        selector == key.selector and is_within(scope, key.scope) and key.parameter in values
        for (scope, selector), values in gin.config._OPERATIVE_CONFIG.items()
    )


def is_within(scope: str, outer_scope: str) -> bool:
    """Tells whether bindings in `outer_scope` apply to a call in `scope`."""
    return not outer_scope or f"{scope}/".startswith(f"{outer_scope}/")


def is_in_use() -> bool:
    """Tells whether anything is bound."""
    return bool(gin.config._CONFIG)


def without_macro(value: Any) -> Any:
    """Returns what a `%name` stands for, unevaluated; and any other value as it is."""
    seen = set()
    while isinstance(value, gin.config.ConfigurableReference) and value.config_key not in seen:
        seen.add(value.config_key)
        name, selector = value.config_key
        if selector == CONSTANT:
            return gin.config._CONSTANTS[name]
        if selector == MACRO:
            value = gin.config._CONFIG.get(value.config_key, {}).get("value", value)
    return value


def text_of(values: Iterable[tuple[BindingKey, Any]]) -> str:
    """Returns what `gin.config_str` would, if these were the bindings."""
    table: dict[tuple[str, str], dict[str, Any]] = {}
    for key, value in values:
        table.setdefault((key.scope, key.selector), {})[key.parameter] = value
    return str(gin.config._config_str(table, max_line_length=100))


def replace_wrapper(function: Callable[..., object], wrapper: Callable[..., object]) -> None:
    """Makes `@name` stand for `wrapper`, in place of gin's own wrapper of a function."""
    entry = gin.config._INVERSE_REGISTRY[function]._replace(wrapper=wrapper)
    gin.config._REGISTRY[entry.selector] = gin.config._INVERSE_REGISTRY[function] = entry


def find_as_gin_does(name: str, in_packages: bool) -> Path | tuple[str, str | bytes] | None:
    """Looks for a file with each of gin's search paths and file readers, in gin's order.

    Returns its path; or if a reader that was registered has it, its full name and its content.
    Looking `in_packages` imports those above the one that the name says.
    """
    for prefix in [""] if Path(name).is_absolute() else gin.config._LOCATION_PREFIXES:
        full_name = os.path.join(prefix, name)  # noqa: PTH118  (`Path` would garble a URL.)
        for reader, exists in gin.config._FILE_READERS:
            if reader is resource_reader.system_path_reader:
                if in_packages and (path := _file_in_package(full_name)):
                    return path
            elif exists(full_name):
                if reader is open:
                    return Path(full_name)
                with reader(full_name) as file:
                    return full_name, file.read()
    return None


def _file_in_package(name: str) -> Path | None:
    """Does what gin's own check does, which logs an error for each name that is in no package."""
    try:
        path = Path(resource_reader._parse_config_path(name))
    except (ImportError, TypeError, ValueError):  # A plain folder gives the `TypeError`.
        return None
    return path if path.is_file() else None
