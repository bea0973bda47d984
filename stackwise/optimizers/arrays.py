"""Tells which layer each array of weights belongs to."""

from collections.abc import Iterable, Sequence

import numpy

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.paths import Selector, find_layers, layers_within, roots_of, walk
from stackwise.base.variables import Variable
from stackwise.fastmath import numpy as np
from stackwise.optimizers.matrices import Matrix, matrices_of


class WeightArrays:
    """Stands for a model's arrays of weights, or some of them, in flat order.

    An optimizer's hooks get it, so that they can treat arrays by the layers that hold them.
    """

    def __init__(self, model: Layer, holders: Sequence[Variable] | None = None) -> None:
        if holders is None:
            distinct = dict.fromkeys(place.layer.own_weights for place in walk(model))
            holders = [each for each in distinct for _ in fastmath.tree_leaves(each.value)]
        self._model, self._holders = model, holders
        self._indices = list(range(len(holders)))  # Among all the model's arrays.

    def __len__(self) -> int:
        return len(self._holders)

    def at(self, indices: Iterable[int]) -> "WeightArrays":
        """Returns some of them."""
        indices = list(indices)
        some = WeightArrays(self._model, [self._holders[i] for i in indices])
        some._indices = [self._indices[i] for i in indices]
        return some

    def are_frozen(self) -> list[bool]:
        """Tells, for each array, whether it is frozen."""
        return [holder.is_frozen for holder in self._holders]

    def n_ensemble_axes(self) -> list[int]:
        """Returns, for each array, how many of its first axes count the members of ensembles."""
        layers = {place.layer.own_weights: place.layer for place in walk(self._model)}
        return [layers[holder].traits.n_ensemble_axes for holder in self._holders]

    def matrices(self) -> list[Matrix | None]:
        """Tells, for each array, how it is a matrix; None for vectors and scalars."""
        matrices = matrices_of(self._model)
        return [matrices[i] for i in self._indices]

    def path_with_own_gradient(self) -> str | None:
        """Returns the path of the model's first layer that has its own `backward`, if any."""
        return next((place.path for place in walk(self._model) if place.layer.has_backward), None)

    def path_of_quantized(self) -> str | None:
        """Returns the path of the first layer that has one of them in int8, if any."""
        paths = {place.layer.own_weights: place.path for place in walk(self._model)}
        for holder in dict.fromkeys(self._holders):
            if any(np.result_type(x) == numpy.int8 for x in fastmath.tree_leaves(holder.value)):
                return paths[holder]
        return None

    def first_to_pick(self, selectors: Sequence[Selector]) -> list[int | None]:
        """Returns, for each array, the index of the first selector that picks a layer around it."""
        owners: dict[Variable, int] = {}
        for i, selector in enumerate(selectors):
            for root in self._roots_for(selector):
                for layer in layers_within(root, selector):
                    owners.setdefault(layer.own_weights, i)
        return [owners.get(holder) for holder in self._holders]

    def _roots_for(self, selector: Selector) -> Sequence[Layer]:
        """Paths start at the model, or at the loss if only that has a match. '*' takes both."""
        roots = roots_of(self._model)
        if selector == "*":
            return roots
        return [next((root for root in roots if find_layers(root, selector)), roots[0])]
