"""The attributes of a model's layers, which compiled code fixes and so has to follow.

They are followed into lists, tuples, sets, dicts, partial functions, NumPy's arrays, and the public
attributes of other objects. What a function reads from its closure or from globals is out of sight,
as it is for `jax.jit`.
"""

from __future__ import annotations

import functools
import itertools
import operator
import types
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from stackwise.base.copying import is_layer
from stackwise.base.traits import Traits
from stackwise.base.variables import Variable

if TYPE_CHECKING:
    from stackwise.base.layer import Layer

# Attributes that say where a layer came from, or that hold its values.
_NOT_SETTINGS = frozenset([
    "_made_at", "_rng", "_rng_seed", "_sublayers_to_print", "_view", "init_signature", "own_state",
    "own_weights",
])  # fmt: skip
_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
_MAX_OBJECT_DEPTH = 2  # Enough for nested options, and too little to wander through a program.


def settings_of(layer: Layer) -> dict[str, Any]:
    """Returns the attributes that may decide what a layer computes."""
    return {name: value for name, value in vars(layer).items() if name not in _NOT_SETTINGS}


class Snapshot:
    """A model's attributes at one moment.

    Attributes:
        key: Equal for two snapshots if the attributes are, as they are for two views in one mode.
    """

    def __init__(self, model: Layer) -> None:
        self._layers, self._numbers = [model], {id(model): 0}
        # All that can change in place: live views of containers, and arrays with their checksums.
        self._containers: list[Iterable[object]] = []
        self._arrays: list[tuple[np.ndarray, int]] = []
        self._open: set[int] = set()  # The containers around the current value.
        # The list of layers grows during this loop, as attributes lead to further ones.
        self.key = tuple(self._key_of_layer(layer) for layer in self._layers)
        self._contents = list(itertools.chain.from_iterable(self._containers))
        self._n_freezes = Variable.n_freezes

    def is_outdated(self) -> bool:
        """Tells whether an attribute has another value now. It is quick if none was touched."""
        if self._is_untouched():
            return False
        now = Snapshot(self._layers[0])
        if now.key != self.key:
            return True
        vars(self).update(vars(now))
        return False

    def first_difference(self, later: Snapshot) -> str:
        """Names an attribute that differs in a later snapshot of the model."""
        for layer, ours, theirs in zip(self._layers, self.key, later.key, strict=False):
            if names := {name for name, _ in ours ^ theirs}:
                return f"`{min(names)}` of {layer.name}"
        return "the model"

    def _is_untouched(self) -> bool:
        contents = list(itertools.chain.from_iterable(self._containers))
        return (
            self._n_freezes == Variable.n_freezes
            and len(contents) == len(self._contents)
            and all(map(operator.is_, contents, self._contents))
            and all(checksum(array) == known for array, known in self._arrays)
        )

    def _key_of_layer(self, layer: Layer) -> frozenset[tuple[str, Hashable]]:
        self._containers.append(vars(layer).values())
        is_frozen = layer.own_weights.frozen, layer.own_state.frozen
        settings = [(name, self._key(value, 0)) for name, value in settings_of(layer).items()]
        kind: type = type(layer)
        return frozenset([("type", kind), ("is_frozen", is_frozen), *settings])

    def _key(self, value: Any, depth: int) -> Hashable:
        """Returns a key for a value that lies inside `depth` objects, not counting containers."""
        if isinstance(value, _SCALARS):
            kind: type = type(value)
            return kind, value if value == value else "nan"
        if is_layer(value):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self._layers)
                self._layers.append(value)
            return self._numbers[id(value)]
        if isinstance(value, np.ndarray):
            self._arrays.append((value, known := checksum(value)))
            return value.shape, value.dtype, known
        if id(value) in self._open:
            return "itself"
        self._open.add(id(value))
        key = self._key_of_contents(value, depth)
        self._open.remove(id(value))
        return key

    def _key_of_contents(self, value: Any, depth: int) -> Hashable:
        parts: Iterable[object]
        if isinstance(value, dict):
            self._containers += [value.keys(), value.values()]
            parts = [*value.keys(), *value.values()]
        elif isinstance(value, (list, set)):
            self._containers.append(parts := value)
        elif isinstance(value, (tuple, frozenset)):
            parts = value
        elif isinstance(value, functools.partial):
            parts = value.func, value.args, value.keywords
        elif isinstance(value, types.MethodType):
            parts = value.__func__, value.__self__
        else:
            return _Identity(value), *self._keys_of_public_attributes(value, depth)
        return type(value), *[self._key(part, depth) for part in parts]

    def _keys_of_public_attributes(self, value: object, depth: int) -> list[Hashable]:
        is_fixed = isinstance(value, (type, types.ModuleType, types.FunctionType, Traits))
        if is_fixed or depth == _MAX_OBJECT_DEPTH or not hasattr(value, "__dict__"):
            return []
        self._containers.append(vars(value).values())
        public = [(name, x) for name, x in vars(value).items() if not name.startswith("_")]
        return [(name, self._key(x, depth + 1)) for name, x in public]


class _Identity:
    """Stands for one object in a key. It keeps none alive, since that may hold the model."""

    def __init__(self, value: object) -> None:
        self._id = id(value)
        is_weak = type(value).__weakrefoffset__
        self._get: Callable[[], object] = weakref.ref(value) if is_weak else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._get() is other._get() is not None


def checksum(array: np.ndarray) -> int:
    """Returns a number that shows whether an array has been edited in place."""
    return zlib.crc32(array.tobytes())
