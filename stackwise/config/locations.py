"""Where in a gin file each binding and reference stands, so that errors can point there."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import gin.config

from stackwise.config.registry import BindingKey
from stackwise.errors import ConfigError

# The `file:line` and the value of each binding that the loader made.
loaded_bindings: dict[BindingKey, tuple[str, Any]] = {}

# The references that are being called now, outermost first, each with the scope it was called in.
_calls: ContextVar[tuple[tuple["LocatedReference", str], ...]] = ContextVar("calls", default=())


class LocatedReference(gin.config.ConfigurableReference):  # type: ignore[misc]
    """An `@name` that knows its `file:line`, so that the layers that it builds can record it."""

    def __init__(self, scoped_selector: str, evaluate: bool, line: str) -> None:
        super().__init__(scoped_selector, evaluate)
        self.line = line

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Resolves the reference: gin does so by deep-copying the value that holds it."""
        target = self.scoped_configurable_fn
        if self.evaluate:
            return self._call(target)
        if inspect.isclass(target):
            return target
        return functools.update_wrapper(functools.partial(self._call, target), target)

    def _call(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        calls, scope = _calls.get(), gin.current_scope_str()
        if self.evaluate and any(other is self and within == scope for other, within in calls):
            name = self.configurable.name
            raise ConfigError(
                f"{self.line}: @{name}() is built from a binding that contains it. Give each use "
                f"a scope of its own, as in `@inner/{name}()` and `inner/{name}.sublayers = ...`."
            )
        token = _calls.set((*calls, (self, scope)))
        try:
            return target(*args, **kwargs)
        finally:
            _calls.reset(token)

    def __eq__(self, other: object) -> bool:
        # Gin saves a value only if it equals the plain reference that its text parses to.
        return isinstance(other, gin.config.ConfigurableReference) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


def calling_line() -> str | None:
    """Returns the `file:line` of the innermost reference that is being called now."""
    calls = _calls.get()
    return calls[-1][0].line if calls else None


def line_of(key: BindingKey, value: Any) -> str | None:
    """Returns the `file:line` that bound `value` to `key`, or None if Python code bound it."""
    line, loaded_value = loaded_bindings.get(key, (None, None))
    return line if loaded_value is value else None
