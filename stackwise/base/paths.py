"""Paths: the one way to name a layer inside a model, and to select layers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from stackwise.base.layer import Layer


class Place(NamedTuple):
    """A layer, the sublayer indices that lead to it, and those indices with names as labels."""

    layer: Layer
    indices: tuple[int, ...]
    path: str


def label(layer: Layer) -> str:
    """Returns the layer's name, or its class's if it has none."""
    return layer.name or type(layer).__name__


def walk(model: Layer) -> Iterator[Place]:
    """Yields each layer once, parents first; a shared layer comes at its first use."""
    seen: set[int] = set()
    pending = [Place(model, (), label(model))]
    while pending:
        place = pending.pop()
        if id(place.layer) not in seen:
            seen.add(id(place.layer))
            yield place
            if place.layer._is_transparent:
                pending.append(Place(place.layer.sublayers[0], place.indices, place.path))
                continue
            pending += [
                Place(sublayer, (*place.indices, i), f"{place.path}/{i}.{label(sublayer)}")
                for i, sublayer in reversed(list(enumerate(place.layer.sublayers)))
            ]


def matches(pattern: str, path: str) -> bool:
    """Tells whether a whole path fits a pattern in which `*` matches anything."""
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), path) is not None


def find_layers(
    model: Layer, selector: str | type | Callable[[str, Layer], bool] = "*"
) -> dict[str, Layer]:
    """Returns the layers of `model` that `selector` picks, by path.

    Args:
        model: The root of the paths.
        selector: A pattern for the whole path, in which `*` matches anything; a layer class; or
            a function of the path and the layer.

    >>> from stackwise import layers as tl
    >>> find_layers(tl.Serial(tl.Dense(8), tl.Serial(tl.Dense(2))), "*Dense_*")
    {'Serial/0.Dense_8': Dense_8, 'Serial/1.Serial/0.Dense_2': Dense_2}
    """

    def is_selected(path: str, layer: Layer) -> bool:
        if isinstance(selector, str):
            return matches(selector, path)
        return isinstance(layer, selector) if isinstance(selector, type) else selector(path, layer)

    return {path: layer for layer, _, path in walk(model) if is_selected(path, layer)}
