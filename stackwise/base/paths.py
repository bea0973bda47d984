"""Paths: the one way to name and to select layers. `named.py` extends them to arrays."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

if TYPE_CHECKING:
    from stackwise.base.layer import Layer
    from stackwise.base.variables import Variable

Selector: TypeAlias = str | type | Callable[[str, "Layer"], bool] | Sequence[str]


class Place(NamedTuple):
    """A layer, the sublayer indices that lead to it, and those indices with names as labels."""

    layer: Layer
    indices: tuple[int, ...]
    path: str


def label(layer: Layer) -> str:
    """Returns what paths call the layer."""
    return layer.traits.title or layer.name or type(layer).__name__


def walk(model: Layer) -> Iterator[Place]:
    """Yields each layer once, parents first; a shared layer comes at its first use."""
    seen: set[int] = set()
    pending = [Place(model, (), label(model))]
    while pending:
        place = pending.pop()
        if id(place.layer) not in seen:
            seen.add(id(place.layer))
            yield place
            if place.layer.traits.is_transparent:
                pending.append(Place(place.layer.sublayers[0], place.indices, place.path))
                continue
            pending += [
                Place(sublayer, (*place.indices, i), f"{place.path}/{i}.{label(sublayer)}")
                for i, sublayer in reversed(list(enumerate(place.layer.sublayers)))
            ]


def roots_of(model: Layer) -> Sequence[Layer]:
    """Returns where paths start: at the model, or at the parts that training has joined in it."""
    return [model] if model.traits.is_in_paths else model.sublayers


def predicts_next_token(model: Layer) -> bool:
    """Tells whether a model is built on one that does, with nothing that shifts its input."""
    traits = [place.layer.traits for place in walk(model)]
    return any(x.predicts_next_token for x in traits) and not any(x.shifts_input for x in traits)


def paths_of_leaves(model: Layer) -> dict[Variable, str]:
    """Returns, by their weights' variables, the paths of the layers that hold no others."""
    places = [place for root in reversed(roots_of(model)) for place in walk(root)]
    return {layer.own_weights: path for layer, _, path in places if not layer.sublayers}


def matches(pattern: str, path: str) -> bool:
    """Tells whether a whole path fits a pattern in which `*` matches anything."""
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), path) is not None


def find_layers(model: Layer, selector: Selector = "*") -> dict[str, Layer]:
    """Returns the layers of `model` that `selector` picks, by path.

    Args:
        model: The root of the paths.
        selector: A pattern for the whole path, in which `*` matches anything; the path's indices
            alone, such as '1.0'; a list of those; a layer class; or a function of path and layer.

    >>> from stackwise import layers as tl
    >>> find_layers(tl.Serial(tl.Dense(8), tl.Serial(tl.Dense(2))), "*Dense_*")
    {'Serial/0.Dense_8': Dense_8, 'Serial/1.Serial/0.Dense_2': Dense_2}
    """

    def is_selected(layer: Layer, indices: tuple[int, ...], path: str) -> bool:
        if callable(selector):
            return (
                isinstance(layer, selector) if isinstance(selector, type) else selector(path, layer)
            )
        patterns = [selector] if isinstance(selector, str) else selector
        return any(matches(x, path) or x == ".".join(map(str, indices)) for x in patterns)

    return {place.path: place.layer for place in walk(model) if is_selected(*place)}


def require_layers(model: Layer, selector: Selector) -> dict[str, Layer]:
    """Like `find_layers`, but refuses a selector, or one of its patterns, that picks nothing."""
    is_a_list = isinstance(selector, (list, tuple)) and len(selector) > 0
    for part in cast(Sequence[str], selector) if is_a_list else [selector]:
        if not find_layers(model, part):
            raise ValueError(
                f"{part!r} picks no layer. `layers.find_layers(model)` lists the paths, and in a "
                "pattern `*` matches anything, as in '*Dense*'."
            )
    return find_layers(model, selector)


def layers_within(model: Layer, selector: Selector) -> list[Layer]:
    """Returns the layers that `selector` picks, and those inside them."""
    layers: dict[int, Layer] = {}
    for layer in require_layers(model, selector).values():
        if id(layer) not in layers:
            layers.update((id(place.layer), place.layer) for place in walk(layer))
    return list(layers.values())
