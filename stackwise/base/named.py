"""Weights by name. An array's name is its layer's path, a slash, and its name in that layer."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy

from stackwise import shapes
from stackwise.base.binding import current_binding, read, write
from stackwise.base.paths import Selector, find_layers, layers_within, matches, walk
from stackwise.base.variables import ArrayId, Position, Variable, arrays_in
from stackwise.fastmath.backends import active
from stackwise.fastmath.transforms import is_traced
from stackwise.fastmath.trees import tree_unflatten
from stackwise.fastmath.types import Array, Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer


class Address(NamedTuple):
    """Where an array of weights is. `short_name` has indices for a path, as in '1.0/kernel'."""

    layer: Layer
    position: Position
    short_name: str

    @property
    def array_id(self) -> ArrayId:
        return self.layer.own_weights, self.position

    def read(self) -> Array:
        """Returns the array as it is now."""
        return arrays_in(read(self.layer.own_weights))[self.position]


def addresses(model: Layer) -> dict[str, Address]:
    """Returns the address of each array by its name, in the flat order of `model.weights`."""
    found: dict[str, Address] = {}
    seen: set[Variable] = set()
    for layer, indices, path in walk(model):
        if layer.own_weights not in seen:
            seen.add(layer.own_weights)
            for name, position in _own_positions(layer).items():
                short_name = f"{'.'.join(map(str, indices))}/{name}".removeprefix("/")
                found[f"{path}/{name}"] = Address(layer, position, short_name)
    return found


def _own_positions(layer: Layer) -> dict[str, Position]:
    """Returns the position of each of a layer's own arrays, by its name in the layer."""
    positions = list(arrays_in(read(layer.own_weights)))
    declared = layer.weight_names if positions else ()
    defaults = ["/".join(map(str, position)) or "weights" for position in positions]
    names = [*declared, *defaults[len(declared) :]]
    if isinstance(declared, str) or len(set(names)) < len(names):
        raise ValueError(
            f"The weight_names of {layer.name} must be a tuple of different names, such as "
            f"('kernel', 'bias'); got {declared!r}."
        )
    return dict(zip(names, positions, strict=False))


def _fitting(pattern: str, arrays: Mapping[str, Address]) -> list[str]:
    """Returns the names that fit a pattern, or whose short form it is."""
    if pattern in arrays:
        return [pattern]
    return [name for name, x in arrays.items() if pattern == x.short_name or matches(pattern, name)]


def select(model: Layer, selector: Selector) -> tuple[list[Layer], list[Address]]:
    """Returns the layers that a selector picks, with those inside them, and the single arrays.

    A pattern that fits no layer's path is for the names of arrays. Each must pick something.
    """
    layers: list[Layer] = []
    arrays: list[Address] = []
    named: dict[str, Address] = {}
    for part in _parts(selector):
        if not isinstance(part, str) or (part not in named and find_layers(model, part)):
            layers += layers_within(model, part)
            continue
        named = named or addresses(model)
        if not (names := _fitting(part, named)) or _lacks_weights(model):
            raise ValueError(_picks_nothing(model, part))
        arrays += [named[name] for name in names]
    return layers, arrays


def picked_arrays(model: Layer, selector: Selector) -> set[ArrayId]:
    """Returns the arrays that a selector picks, by their names or by their layers."""
    layers, arrays = select(model, selector)
    variables = [layer.own_weights for layer in layers]
    within = {(each, position) for each in variables for position in arrays_in(read(each))}
    return within | {x.array_id for x in arrays}


def picks_an_array(model: Layer, selector: Selector) -> bool:
    """Tells whether one of a selector's patterns fits the name of an array."""
    named = addresses(model)
    return any(isinstance(part, str) and _fitting(part, named) for part in _parts(selector))


def _parts(selector: Selector) -> list[Selector]:
    return list(selector) if isinstance(selector, (list, tuple)) and selector else [selector]


def _lacks_weights(model: Layer) -> bool:
    """Tells whether `init` has yet to make some of a model's arrays."""
    return not model.own_weights.is_initialised and any(
        layer._has_init() and not (layer.own_weights.is_initialised or layer.sublayers)
        for layer, _, _ in walk(model)
        if not arrays_in(read(layer.own_weights))
    )


def _picks_nothing(model: Layer, pattern: str) -> str:
    if _lacks_weights(model):
        problem = "picks no layer, and it can pick arrays only after `init`"
    else:
        problem = "picks no layer and no array"
    return (
        f"{pattern!r} {problem}. `layers.find_layers(model)` lists the paths, and "
        "`model.named_weights()` the arrays. `*` matches anything, as in '*Dense*' or '*/bias'."
    )


class NamedWeights(Mapping[str, Array]):
    """A model's current arrays of weights by name, to read and to assign; see `named_weights`.

    A key may also be a pattern that fits one name, such as '*Dense_8/bias', or have indices for a
    path, as in '1.0/bias'. `dict(weights)` keeps the present arrays.
    """

    def __init__(self, model: Layer, selector: Selector = "*") -> None:
        if _lacks_weights(model):
            raise ValueError(f"{model.name} does not have all its weights yet. Call `init` first.")
        picked = picked_arrays(model, selector)
        everything = addresses(model).items()
        self._addresses = {name: x for name, x in everything if x.array_id in picked}

    def __getitem__(self, name: str) -> Array:
        return self._address_of(name).read()

    def __iter__(self) -> Iterator[str]:
        return iter(self._addresses)

    def __len__(self) -> int:
        return len(self._addresses)

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:{width}}  {shapes.describe(x)}" for name, x in self.items())

    def __setitem__(self, name: str, array: Array) -> None:
        self.update({name: array})

    def update(self, arrays: Mapping[str, Array]) -> None:
        """Assigns all these arrays; or none, if a name is unknown or a shape differs.

        Each takes the dtype and the devices of the array that it replaces.
        """
        trees: dict[Variable, dict[Position, Array]] = {}
        for name, array in arrays.items():
            layer, position, _ = self._address_of(name)
            own = trees.setdefault(layer.own_weights, arrays_in(read(layer.own_weights)))
            own[position] = _in_place_of(own[position], array, name)
        for variable, own in trees.items():
            write({variable: tree_unflatten(list(own.values()), read(variable), [None])[0]})

    def _address_of(self, key: str) -> Address:
        names = _fitting(str(key), self._addresses)
        if len(names) > 1:
            raise KeyError(f"{key} fits {len(names)} arrays, such as {names[0]} and {names[1]}.")
        if not names:
            nearest = difflib.get_close_matches(str(key), self._addresses, n=1, cutoff=0.3)
            advice = f"The nearest name is {nearest[0]}." if nearest else "Print the names."
            raise KeyError(f"No array is called {key}. {advice}")
        return self._addresses[names[0]]


def _in_place_of(old: Array, new: Tree, name: str) -> Array:
    """Returns `new` with the dtype and the devices of `old`, or says why it cannot replace that."""
    if is_traced(new) and current_binding() is None:
        raise ValueError(
            f"{name} cannot be assigned under jit, grad or vmap. Use `model.as_function()` there, "
            "and assign the results afterwards."
        )
    if isinstance(new, numpy.ndarray) or not hasattr(new, "dtype"):
        new = numpy.array(new)  # A copy, since the caller may go on to edit it.
    wanted, given = shapes.signature(old), shapes.signature(new)
    takes_any_number = "float" in str(wanted.dtype) and numpy.dtype(given.dtype).kind in "biufV"
    if given.shape != wanted.shape or not (takes_any_number or given.dtype == wanted.dtype):
        raise ValueError(
            f"{name} is {shapes.describe(old)}, so it cannot take {shapes.describe(new)}. "
            "No weights were changed."
        )
    return active().placed_like(old, new, wanted.dtype)
