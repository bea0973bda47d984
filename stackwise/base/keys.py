"""The random keys of the layers in one call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stackwise.fastmath import random
from stackwise.fastmath.types import Array, Key

if TYPE_CHECKING:
    from stackwise.base.layer import Layer


class Keys:
    """Gives every layer call under one root call its own random key.

    Calls are numbered in the order they start, which tells apart both places in the model and
    uses of a shared layer. The root call has the root key. A key is derived only when it is read.
    """

    def __init__(self, root: Layer, root_key: Key | None, outer: Keys | None) -> None:
        self._root, self._root_key, self._outer = root, root_key, outer
        self._first_number: Array = 0
        self.n_calls = 0
        self._running: dict[int, int | Key] = {}  # By layer id: the call's number, or a given key.

    @property
    def position(self) -> Array:
        """The number of the next call."""
        return self._first_number + self.n_calls

    def continued(self, position: Array) -> Keys:
        """Returns keys for the calls from `position` on, which may be traced."""
        keys = Keys(self._root, self._root_key, self)
        keys._first_number = position
        return keys

    def start_call(self, layer: Layer) -> None:
        self._running.setdefault(id(layer), self.n_calls)
        self.n_calls += 1

    def end_call(self, layer: Layer) -> None:
        self._running.pop(id(layer), None)

    def assign(self, layer: Layer, key: Key) -> None:
        """Makes `key` the layer's key until its current, or else its next, call ends."""
        self._running[id(layer)] = key

    def key_of(self, layer: Layer) -> Key:
        entry = self._running.get(id(layer))
        if entry is None:
            return layer._default_rng() if self._outer is None else self._outer.key_of(layer)
        if not isinstance(entry, int):
            return entry
        key = self._root._default_rng() if self._root_key is None else self._root_key
        # In JAX, `split(key)[n]` equals `fold_in(key, n)`. Stay clear of the root's own splits.
        is_root = entry == 0 and isinstance(self._first_number, int) and self._first_number == 0
        return key if is_root else random.fold_in(key, self._first_number + (2**30 + entry))
