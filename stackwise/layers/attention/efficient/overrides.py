"""Tells the library's own methods from a user's, which a faster path must not pass over."""

from typing import TypeVar

from stackwise.base import Layer
from stackwise.fastmath.types import Function

Method = TypeVar("Method", bound=Function)

_BUILT_IN: set[Function] = set()


def built_in(method: Method) -> Method:
    """Marks a method as the library's own."""
    _BUILT_IN.add(method)
    return method


def overridden(layer: Layer, *names: str) -> list[str]:
    """Returns those of the methods that were replaced, in a subclass or by an assignment."""
    return [x for x in names if getattr(getattr(layer, x), "__func__", None) not in _BUILT_IN]
