"""Tells which layers are alike: they would compute the same, given the same weights and state.

Only layers made wholly of Stackwise's own code count. A user's code may depend on anything.
"""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from stackwise.base.binding import Slot, read
from stackwise.fastmath.settings import optimizations_are_on
from stackwise.fastmath.trees import leaves_with_positions

if TYPE_CHECKING:
    from stackwise.base.layer import Layer

# Attributes that say where a layer came from, or that hold its values.
_IRRELEVANT = frozenset([
    "_input_signature", "_made_at", "_rng", "_rng_seed", "_state_slot", "_sublayers_to_print",
    "_viewer", "_weights_slot",
])  # fmt: skip
_PLAIN_TYPES = (type(None), bool, int, float, str, np.number, np.dtype)


class _Foreign(Exception):
    """A value is neither plain data nor Stackwise's own."""


class Likeness:
    """Numbers kinds of layers. It remembers each layer, so ask only once that is initialised."""

    def __init__(self) -> None:
        self._kinds: dict[object, int] = {}
        self._known: dict[int, tuple[Layer, int | None]] = {}  # Holding one keeps its id unique.

    def kind_of(self, layer: Layer) -> int | None:
        """Returns a number that only alike layers have, or None if the layer has a user's code."""
        if id(layer) not in self._known:
            try:
                description = (self._settings(layer), *map(_layout, _slots_of(layer)))
                kind = self._kinds.setdefault(description, len(self._kinds))
            except _Foreign:
                kind = None
            self._known[id(layer)] = layer, kind
        return self._known[id(layer)][1]

    def _settings(self, layer: Layer) -> object:
        members = [(name, value) for name, value in vars(layer).items() if name not in _IRRELEVANT]
        return self._describe(type(layer)), *((name, self._describe(x)) for name, x in members)

    def _describe(self, value: Any) -> object:
        if isinstance(value, _PLAIN_TYPES):
            return type(value), value
        if isinstance(value, (tuple, list)):
            return tuple(map(self._describe, value))
        if isinstance(value, functools.partial):
            return self._describe((value.func, value.args, *value.keywords.items()))
        if isinstance(value, (type, types.FunctionType)):
            if str(value.__module__).partition(".")[0] in ("stackwise", "numpy", "ml_dtypes"):
                return value
        elif hasattr(value, "_weights_slot") and (kind := self.kind_of(value)) is not None:
            return kind
        raise _Foreign


class SignatureMemo:
    """The output signatures of layers, by their inputs. Layers that are alike share entries."""

    def __init__(self) -> None:
        self._likeness = Likeness()
        self._entries: dict[object, dict[Any, Any]] = {}

    def of(self, layer: Layer) -> dict[Any, Any]:
        """Returns the layer's entries, to read and to add to."""
        kind = self._likeness.kind_of(layer) if optimizations_are_on() else None
        return self._entries.setdefault(layer._state_slot if kind is None else kind, {})

    def forget(self, layer: Layer) -> None:
        """Prepares for the layer to get new weights."""
        self._entries.pop(layer._state_slot, None)
        self._likeness._known.pop(id(layer), None)


def is_our_code(function: object) -> bool:
    """Tells whether Stackwise defines a function or a method."""
    return str(getattr(function, "__module__", None)).startswith("stackwise.")


def is_built_in(layer: Layer) -> bool:
    """Tells whether the layer and all that it holds are Stackwise's own code, or plain data."""
    return Likeness().kind_of(layer) is not None


def _slots_of(layer: Layer) -> tuple[Slot, Slot]:
    return layer._weights_slot, layer._state_slot


def _layout(slot: Slot) -> object:
    return slot.is_frozen, tuple(
        (position, getattr(leaf, "shape", None), getattr(leaf, "dtype", type(leaf)))
        for position, leaf in leaves_with_positions(read(slot))
    )
