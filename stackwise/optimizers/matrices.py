"""Tells which arrays of a model's weights are matrices, and which of those are hidden."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.nesting import scatter_weights
from stackwise.base.paths import roots_of, walk
from stackwise.base.variables import Variable
from stackwise.combinators import Serial
from stackwise.fastmath.types import Tree
from stackwise.layers import Ensemble


class Matrix(NamedTuple):
    """How an array is a matrix.

    Attributes:
        axes: A letter for each axis: 'i' for inputs, 'o' for outputs, 'm' for ensembles' members.
        is_hidden: Whether its layer multiplies by it, and is not a head.
    """

    axes: str
    is_hidden: bool


def matrices_of(model: Layer) -> list[Matrix | None]:
    """Returns an entry for each array of weights in flat order; None for vectors and scalars."""
    values = {place.layer.own_weights: place.layer.own_weights.value for place in walk(model)}
    heads = {head for root in roots_of(model) for head in _heads(root, values)}
    return list(_matrices(model, values, heads, n_member_axes=0))


def _matrices(
    model: Layer, values: dict[Variable, Tree], heads: set[Variable], n_member_axes: int
) -> Iterator[Matrix | None]:
    layers = {place.layer.own_weights: place for place in walk(model)}
    for holder, (layer, _, path) in layers.items():
        if isinstance(layer, Ensemble):
            inner = scatter_weights(layer.member, values[holder])
            inner_heads = set(_heads(layer.member, inner)) if holder in heads else set()
            yield from _matrices(layer.member, inner, inner_heads, n_member_axes + 1)
            continue
        declared = dict(enumerate(layer.matrix_axes))
        for i, array in enumerate(fastmath.tree_leaves(values.get(holder, ()))):
            axes, rank = declared.get(i), numpy.ndim(array) - n_member_axes
            if axes is not None and (len(axes) != rank or set(axes) != {"i", "o"}):
                raise ValueError(
                    f"The matrix_axes of {path} give {axes!r} for an array of {rank} axes. Write "
                    "'i' for each axis of inputs and 'o' for each of outputs, or None."
                )
            letters = "m" * n_member_axes + (axes or "i" * (rank - 1) + "o")
            yield Matrix(letters, axes is not None and holder not in heads) if rank > 1 else None


def _heads(layer: Layer, values: dict[Variable, Tree]) -> Iterator[Variable]:
    """Yields the holders of the last weights before each of the layer's outputs."""
    if not layer.sublayers:
        yield layer.own_weights
    elif not layer.traits.is_residual:  # Such a block only corrects what comes before it.
        weighted = [each for each in layer.sublayers if _has_weights(each, values)]
        for sublayer in weighted[-1:] if isinstance(layer, Serial) else weighted:
            yield from _heads(sublayer, values)


def _has_weights(layer: Layer, values: dict[Variable, Tree]) -> bool:
    return any(fastmath.tree_leaves(values.get(x.layer.own_weights, ())) for x in walk(layer))
