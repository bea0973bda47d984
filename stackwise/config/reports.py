"""Reports on a configuration: which bindings went unused, and which one caused an error."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any, cast

import gin.config

from stackwise.config import registry
from stackwise.config.locations import LocatedReference, line_of
from stackwise.errors import LayerError

# Gin appends this to an exception for each configurable that it passes through, innermost first.
_GIN_TRAILER = re.compile(r"\n  In call to configurable '(\w+)' \(.*\)(?: in scope '(.*)')?")
_GIN_MISSING = re.compile(r"Required bindings for `([\w.]+)` not provided in config: \[(.*)\]")
_GIN_UNSUPPLIED = re.compile(r"No values supplied by Gin or caller for arguments: \[(.*)\]")
_EXPLANATION = "_gin_explanation"


def warn_about_unused_bindings() -> None:
    """Warns of each binding that no call has used. Call it once everything has been built."""
    for key, value in list(registry.bindings()):
        is_usual_mode = key.parameter == "mode" and value == "train"  # Trax's files bind it.
        if not (registry.was_used(key) or is_usual_mode):
            line = line_of(key, value)
            warnings.warn(
                f"{line + ': ' if line else ''}{key} had no effect: nothing uses it, or its "
                "caller passes a value of its own.",
                stacklevel=2,
            )


def macro_is_referenced(name: str) -> bool:
    """Tells whether any binding has `%name` in its value."""
    return any(reference.config_key == (name, registry.MACRO) for reference in _references())


class SeparateBindings:
    """Bindings that stay apart from the process's own, such as those of a saved run."""

    def __init__(self) -> None:
        self._tables = registry.empty_tables()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes gin use only these bindings inside a `with` block."""
        with registry.using_tables(self._tables):
            try:
                yield
            except Exception as error:
                # `explain` needs these bindings, which are gone by the time the error is caught.
                vars(error)[_EXPLANATION] = explain(error)
                raise


def explain(error: Exception) -> tuple[str | None, str]:
    """Returns the `file:line` most likely behind an error (or None), and a plain message.

    Gin tells only in an error's text which calls it has passed through, so this reads that text.
    """
    if _EXPLANATION in vars(error):
        return cast("tuple[str | None, str]", vars(error)[_EXPLANATION])
    text = str(error)
    calls = [(scope, name) for name, scope in _GIN_TRAILER.findall(text)]
    message = _GIN_TRAILER.sub("", text)
    if missing := _GIN_MISSING.search(message):
        selector, parameters = missing.groups()
        scope = calls[0][0] if calls else ""
        calls.insert(0, (scope, selector.rpartition(".")[2]))
        message = _ask_for(selector, parameters)
    elif calls and (unsupplied := _GIN_UNSUPPLIED.search(message)):
        scope, name = calls[0]
        message = _ask_for(f"{scope}/{name}" if scope else name, unsupplied[1])
    if isinstance(error, LayerError) and error.made_at:
        return error.made_at, message.replace(f"\n  made at: {error.made_at}", "")
    if named := re.match(r"(\w+)\.\w+ ", message):  # As in "train.steps must be...".
        calls.insert(0, ("", named[1]))
    lines = (line for scope, name in calls for line in _suspect_lines(scope, name, message))
    return next(lines, None), message


def _ask_for(name: str, quoted_parameters: str) -> str:
    parameters = re.findall(r"\w+", quoted_parameters)
    example = f"{name}.{parameters[0]} = ..."
    return f"{name} needs a value for {', '.join(parameters)}. Add `{example}` to the config."


def _suspect_lines(scope: str, name: str, message: str) -> Iterator[str]:
    """Yields the `file:line`s that may have made a call of `name` fail, the likeliest first.

    First come the call's bindings whose parameters `message` mentions, and then the `@name`s.
    """
    named = []
    for key, value in registry.bindings():
        if key.selector.endswith(f".{name}") and registry.is_within(scope, key.scope):
            mention = re.search(rf"\b{key.parameter}\b", message)
            if mention and (line := line_of(key, value)):
                named.append((mention.start(), line))
    yield from (line for _, line in sorted(named))
    for reference in _references():
        is_called_here = reference.config_key[0] in ("", scope)
        is_located = isinstance(reference, LocatedReference)
        if is_located and is_called_here and reference.configurable.name == name:
            yield reference.line


def _references() -> Iterator[Any]:
    yield from gin.config.iterate_references([value for _, value in registry.bindings()])
