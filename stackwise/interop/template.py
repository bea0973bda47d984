"""Addresses a model's arrays by layer path, and fills a model with arrays without `init`.

The arrays are the weights, and the state that training learns, such as `BatchNorm`'s statistics.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.binding import read, write
from stackwise.base.modes import state_is_a_cache
from stackwise.base.nesting import scatter_state, scatter_weights
from stackwise.base.paths import find_layers, walk
from stackwise.base.variables import Variable
from stackwise.fastmath.trees import leaves_with_positions, tree_unflatten
from stackwise.fastmath.types import Array, Tree
from stackwise.layers import Dropout

Kind = Literal["weights", "state"]


class Address(NamedTuple):
    """Where an array is: its layer's path, and its indices or keys in that layer's own tree."""

    path: str
    kind: Kind
    position: tuple[int | str, ...]

    @property
    def within_layer(self) -> str:
        """The array as an attribute of its layer, such as 'weights[1]'."""
        return self.kind + "".join(f"[{key!r}]" for key in self.position)

    def __str__(self) -> str:
        return f"{self.within_layer} of {self.path}"


class Template:
    """A model without weights, and the signatures of the arrays that it needs.

    Only shapes are computed, so no memory is spent on weights that a file will replace.

    Attributes:
        signatures: The shape and dtype of each array, by its address.
    """

    def __init__(self, model: Layer, input_signature: shapes.Signature) -> None:
        weights, state = model.weights_and_state_signature(input_signature)
        self._model, self._layers = model, {path: layer for layer, _, path in walk(model)}
        self._trees = scatter_weights(model, weights) | scatter_state(model, state)
        self.signatures: dict[Address, shapes.ShapeDtype] = _by_address(model, self._tree_of)

    def fill(self, arrays: Mapping[Address, Array]) -> Layer:
        """Gives the model its arrays, marks it as initialised, and returns it."""
        for path, kind, variable in _variables(self._model):
            tree = self._tree_of(variable)
            leaves = [
                None if signature is None else arrays[Address(path, kind, position)]
                for position, signature in leaves_with_positions(tree)
            ]
            write({variable: tree_unflatten(leaves, tree)[0]})
        for layer, _, _ in walk(self._model):
            layer.own_weights.is_initialised = layer.own_state.is_initialised = True
        return self._model

    def layer_at(self, address: Address) -> Layer:
        """Returns the layer that an array belongs to."""
        return self._layers[address.path]

    def fits(self, other: Layer) -> bool:
        """Tells whether another model has the same layer paths, and arrays of the same shapes."""
        if list(find_layers(other)) != list(find_layers(self._model)):
            return False
        return _shapes(arrays_of(other)) == _shapes(self.signatures)

    def _tree_of(self, variable: Variable) -> Tree:
        return self._trees.get(variable, ())


def arrays_of(model: Layer) -> dict[Address, Array]:
    """Returns the arrays of an initialised model."""
    return _by_address(model, read)


def _variables(model: Layer) -> Iterator[tuple[str, Kind, Variable]]:
    for layer, _, path in walk(model):
        yield path, "weights", layer.own_weights
        if _has_learnt_state(layer):
            yield path, "state", layer.own_state


def _has_learnt_state(layer: Layer) -> bool:
    """Rules out caches, and the state of `Dropout`: a copy of its rate, which it never reads."""
    return not (state_is_a_cache(layer) or isinstance(layer, Dropout))


def _by_address(model: Layer, tree_of: Callable[[Variable], Tree]) -> dict[Address, Array]:
    return {
        Address(path, kind, position): leaf
        for path, kind, variable in _variables(model)
        for position, leaf in leaves_with_positions(tree_of(variable))
        if leaf is not None
    }


def _shapes(arrays: Mapping[Address, Array]) -> dict[Address, tuple[int, ...]]:
    return {address: tuple(array.shape) for address, array in arrays.items()}
