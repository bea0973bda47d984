"""Copies a tree of layers. Views, surgery and rewriting all do so through `copy_tree`."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from stackwise.base.variables import Variable

if TYPE_CHECKING:
    from stackwise.base.layer import Layer

Copier: TypeAlias = Callable[["Layer"], "Layer"]


def copy_tree(
    model: Layer, visit: Callable[[Layer, Copier], Layer] = lambda layer, copy: copy(layer)
) -> Layer:
    """Returns a copy of a model, whose weights and state start as the same arrays.

    `visit(layer, copy)` returns what takes each layer's place. It may call `copy(layer)`, which
    copies that layer and visits the layers in its attributes. A shared layer is visited once, and
    stays shared.
    """
    visited: dict[int, tuple[Layer, Layer]] = {}  # Holding the original keeps its `id` unique.

    def replacement(layer: Layer) -> Layer:
        if id(layer) not in visited:
            visited[id(layer)] = layer, visit(layer, copy_and_descend)
        return visited[id(layer)][1]

    def copy_and_descend(layer: Layer) -> Layer:
        new = copy.copy(layer)
        visited[id(layer)] = layer, new  # An attribute may lead back to this layer.
        vars(new).update(_with_layers_replaced(vars(new), replacement))
        return new

    return replacement(model)


def _with_layers_replaced(value: Any, replacement: Copier) -> Any:
    """Replaces each layer that an attribute's value holds, or whose method it is."""
    if type(value) in (list, tuple):
        return type(value)(_with_layers_replaced(item, replacement) for item in value)
    if type(value) is dict:
        return {key: _with_layers_replaced(item, replacement) for key, item in value.items()}
    if isinstance(value, types.MethodType) and is_layer(value.__self__):
        return types.MethodType(value.__func__, replacement(value.__self__))
    return replacement(value) if is_layer(value) else value


def is_layer(value: object) -> TypeGuard[Layer]:
    """Tells whether a value is a layer, for the files that `layer.py` imports."""
    return isinstance(getattr(value, "own_weights", None), Variable)
