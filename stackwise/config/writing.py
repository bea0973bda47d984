"""Writes gin's bindings as a text that reads back as the same values.

`gin.config_str` alone would sort dicts, whose order may matter, leave out infinity, paths and
NumPy's numbers, name constants that another process lacks, and write macros that cannot be parsed.
"""

import math
import os
from typing import Any

import gin.config
import numpy as np

from stackwise.config import registry
from stackwise.config.registry import BindingKey


def bindings_text() -> str:
    """Returns all the bindings that a gin file can express."""
    return registry.text_of(_literal_bindings().items())


def unwritable_bindings() -> list[BindingKey]:
    """Returns the others: those of Python's objects, and those that use a macro for one."""
    literals = _literal_bindings()
    return [key for key, _ in registry.bindings() if key not in literals]


def _literal_bindings() -> dict[BindingKey, Any]:
    literals = ((key, _literal(value)) for key, value in registry.bindings())
    return {key: value for key, value in literals if value is not _NO_LITERAL}


_NO_LITERAL = object()


class _DictInOrder(dict[Any, Any]):
    def __repr__(self) -> str:  # `pprint` sorts only the dicts that have no `repr` of their own.
        return repr(dict(self))


class _Infinity(float):
    def __repr__(self) -> str:
        return "1e999" if self > 0 else "-1e999"


def _literal(value: Any, macros: tuple[str, ...] = ()) -> Any:
    """Returns an equal value whose `repr` gin can parse, or else `_NO_LITERAL`.

    `macros` are those whose values are being looked at.
    """
    if isinstance(value, gin.config.ConfigurableReference):
        return _literal_reference(value, macros)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, (np.number, np.bool_, np.str_)):
        value = value.item()
    if type(value) is float and not math.isfinite(value):
        return _NO_LITERAL if math.isnan(value) else _Infinity(value)
    if type(value) is dict:
        pairs = _literal(list(value.items()), macros)
        return pairs if pairs is _NO_LITERAL else _DictInOrder(pairs)
    if type(value) in (list, tuple):
        items = [_literal(item, macros) for item in value]
        return _NO_LITERAL if any(x is _NO_LITERAL for x in items) else type(value)(items)
    return value if value is None or type(value) in (bool, int, float, str, bytes) else _NO_LITERAL


def _literal_reference(reference: Any, macros: tuple[str, ...]) -> Any:
    name, selector = reference.config_key
    if name in macros or (meant := registry.without_macro(reference)) is reference:
        return reference
    literal = _literal(meant, (*macros, name))
    if selector == registry.CONSTANT:  # An object stays a name, which an import may define.
        return reference if literal is _NO_LITERAL else literal
    return literal if literal is _NO_LITERAL else reference
