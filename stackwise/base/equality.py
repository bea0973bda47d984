"""Structural equality: which layers would compute the same, given the same weights and state.

Only layers that declare `is_pure` are compared, since other code may depend on anything.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from stackwise.base.binding import read
from stackwise.base.compiled.attributes import settings_of
from stackwise.base.copying import is_layer
from stackwise.base.traits import Traits, portable_functions
from stackwise.base.variables import Variable
from stackwise.fastmath.settings import optimizations_are_on
from stackwise.fastmath.trees import leaves_with_positions

if TYPE_CHECKING:
    from stackwise.base.layer import Layer

_COMPARED_BY_VALUE = (type(None), bool, int, float, str, np.number, np.dtype, Traits)


class StructureIds:
    """Gives equal layers the same number. It remembers each layer, so ask only after `init`."""

    def __init__(self) -> None:
        self._ids: dict[object, int] = {}
        self._known: dict[int, tuple[Layer, int | None]] = {}  # Holding one keeps its `id` unique.

    def of(self, layer: Layer) -> int | None:
        """Returns the layer's number, or None if it cannot be compared with any other."""
        if id(layer) not in self._known:
            self._known[id(layer)] = layer, None  # Also the answer if the layer refers to itself.
            settings = self._key(settings_of(layer)) if layer.traits.is_pure else None
            if settings is not None:
                key = type(layer), settings, _shapes(layer.own_weights), _shapes(layer.own_state)
                self._known[id(layer)] = layer, self._ids.setdefault(key, len(self._ids))
        return self._known[id(layer)][1]

    def forget(self, layer: Layer) -> None:
        """Prepares for the layer to get new weights."""
        self._known.pop(id(layer), None)

    def _key(self, value: Any) -> object:
        """Returns a key that only equal attribute values have, or None if there is no telling."""
        if isinstance(value, _COMPARED_BY_VALUE):
            return type(value), value
        if isinstance(value, (tuple, list)):
            keys = tuple(map(self._key, value))
            return None if None in keys else keys
        if isinstance(value, dict):
            return self._key(list(value.items()))
        if isinstance(value, functools.partial):
            return self._key((value.func, value.args, value.keywords))
        if is_layer(value):
            return self.of(value)
        return ("function", id(value)) if callable(value) else None


def _shapes(variable: Variable) -> object:
    return variable.frozen, tuple(
        (position, getattr(leaf, "shape", None), getattr(leaf, "dtype", type(leaf)))
        for position, leaf in leaves_with_positions(read(variable))
    )


class SignatureMemo:
    """The output signatures of layers, by their inputs. Equal layers share entries."""

    def __init__(self) -> None:
        self._structures = StructureIds()
        self._entries: dict[object, dict[object, Any]] = {}

    def of(self, layer: Layer) -> dict[object, Any]:
        """Returns the layer's entries, to read and to add to."""
        structure = self._structures.of(layer) if optimizations_are_on() else None
        return self._entries.setdefault(layer.own_state if structure is None else structure, {})

    def forget(self, layer: Layer) -> None:
        """Prepares for the layer to get new weights."""
        self._entries.pop(layer.own_state, None)
        self._structures.forget(layer)


def runs_on_any_backend(layer: Layer) -> bool:
    """Tells whether a layer is portable, with the layers and the initializers that it holds."""
    return layer.traits.is_portable and all(
        _is_portable(value, layer._has_init()) for value in settings_of(layer).values()
    )


def _is_portable(value: Any, may_be_an_initializer: bool) -> bool:
    if isinstance(value, (tuple, list)):
        return all(_is_portable(item, may_be_an_initializer) for item in value)
    if is_layer(value):
        return runs_on_any_backend(value)
    if may_be_an_initializer and callable(value) and not isinstance(value, type):
        function = value.func if isinstance(value, functools.partial) else value
        return any(function is known for known in portable_functions)
    return True
