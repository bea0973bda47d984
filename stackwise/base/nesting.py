"""Converts between variables and Trax's nested trees of weights and state.

A combinator's tree has one entry per sublayer. A shared layer has its entry at its first use,
and a marker at the later ones.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stackwise.base.binding import read
from stackwise.base.variables import Variable
from stackwise.errors import ArgumentError
from stackwise.fastmath.trees import is_empty, tree_flatten, tree_unflatten
from stackwise.fastmath.types import Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer

EMPTY_WEIGHTS = ()
EMPTY_STATE = ()
GET_WEIGHTS_FROM_CACHE = {"__marker_for_cached_weights_": ()}
GET_STATE_FROM_CACHE = {"__marker_for_cached_state_": ()}


def _is_marker(tree: Tree, marker: dict[str, Any]) -> bool:
    # By value, because transformations and pickles make copies.
    return isinstance(tree, dict) and tree.keys() == marker.keys()


def _unwrapped(layer: Layer) -> Layer:
    return _unwrapped(layer.sublayers[0]) if layer.traits.is_transparent else layer


def gather_weights(layer: Layer, seen: set[Variable]) -> Tree:
    """Returns the layer's weights, with a marker for each layer whose variable is in `seen`."""
    layer = _unwrapped(layer)
    if layer.own_weights in seen:
        return GET_WEIGHTS_FROM_CACHE
    seen.add(layer.own_weights)
    if not layer.sublayers:
        return read(layer.own_weights)
    return tuple([gather_weights(sublayer, seen) for sublayer in layer.sublayers])


def gather_state(layer: Layer, seen: set[Variable]) -> Tree:
    """Returns the layer's state, with a marker for each layer whose variable is in `seen`."""
    layer = _unwrapped(layer)
    if layer.own_state in seen:
        return GET_STATE_FROM_CACHE
    seen.add(layer.own_state)
    if not layer.sublayers:
        return read(layer.own_state)
    return layer.nest_state(tuple([gather_state(sublayer, seen) for sublayer in layer.sublayers]))


def scatter_weights(
    layer: Layer, weights: Tree, marked: list[Layer] | None = None
) -> dict[Variable, Tree]:
    """Returns the value that `weights` gives each variable; variables behind a marker are left out.

    Appends to `marked` the layers that had only a marker.
    """
    values: dict[Variable, Tree] = {}

    def visit(layer: Layer, weights: Tree) -> None:
        layer = _unwrapped(layer)
        if _is_marker(weights, GET_WEIGHTS_FROM_CACHE):
            if marked is not None and layer.own_weights not in values:
                marked.append(layer)
        elif not layer.sublayers:
            values[layer.own_weights] = weights
        elif not (is_empty(weights) and not tree_flatten(layer.weights)):
            values[layer.own_weights] = ()
            check_length(layer, "weights", weights, len(layer.sublayers))
            for sublayer, entry in zip(layer.sublayers, weights, strict=True):
                visit(sublayer, entry)

    visit(layer, weights)
    return values


def assigned_weights(layer: Layer, weights: Tree) -> dict[Variable, Tree]:
    """Like `scatter_weights`, but `()` does not stand for a combinator's weights before `init`."""
    if is_empty(weights) and (n_entries := len(_unwrapped(layer).sublayers)):
        check_length(layer, "weights", weights, n_entries)
    return scatter_weights(layer, weights)


def scatter_state(
    layer: Layer, state: Tree, marked: list[Layer] | None = None
) -> dict[Variable, Tree]:
    """Like `scatter_weights`, for state."""
    values: dict[Variable, Tree] = {}

    def visit(layer: Layer, state: Tree) -> None:
        layer = _unwrapped(layer)
        if _is_marker(state, GET_STATE_FROM_CACHE):
            if marked is not None and layer.own_state not in values:
                marked.append(layer)
        elif not layer.sublayers:
            values[layer.own_state] = state
        elif not (is_empty(state) and not tree_flatten(layer.state)):
            values[layer.own_state], entries = layer.unnest_state(state)
            check_length(layer, "state", entries, len(layer.sublayers))
            for sublayer, entry in zip(layer.sublayers, entries, strict=True):
                visit(sublayer, entry)

    visit(layer, state)
    return values


def check_length(layer: Layer, kind: str, tree: Tree, length: int) -> None:
    """Raises a `ValueError` unless `tree` is a tuple or list of the given length."""
    is_sequence = isinstance(tree, (tuple, list))
    if not is_sequence or len(tree) != length:
        found = f"{len(tree)} entries" if is_sequence else f"a {type(tree).__name__}"
        raise ArgumentError(
            f"The {kind} of {layer.name} must be a tuple of {length} entries; got {found}. "
            f"Nest them like `layer.{kind}`."
        )


def flatten_weights_and_state(weights: Tree, state: Tree) -> tuple[list[Any], list[Any]]:
    """Returns the leaves of both trees, depth first."""
    return tree_flatten(weights), tree_flatten(state)


def unflatten_weights_and_state(
    flat_weights: list[Any],
    flat_state: list[Any],
    weights_and_state_signature: tuple[Tree, Tree],
    weights_only: bool = False,
) -> tuple[Tree, Tree]:
    """Undoes `flatten_weights_and_state`. With `weights_only`, the state is None."""
    weights_template, state_template = weights_and_state_signature
    weights, _ = tree_unflatten(flat_weights, weights_template)
    return weights, None if weights_only else tree_unflatten(flat_state, state_template)[0]
