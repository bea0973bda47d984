"""Tells which layer each array of weights belongs to."""

import copy
from collections.abc import Iterable, Sequence

import numpy

from stackwise.base import Layer
from stackwise.base.named import picked_arrays, picks_an_array
from stackwise.base.paths import Selector, find_layers, roots_of, walk
from stackwise.base.variables import ArrayId, Variable, arrays_in
from stackwise.fastmath import numpy as np
from stackwise.optimizers.matrices import Matrix, matrices_of


class WeightArrays:
    """Stands for a model's arrays of weights, or some of them, in flat order.

    An optimizer's hooks get it, so that they can treat arrays by the layers that hold them.
    """

    def __init__(self, model: Layer, holders: Sequence[Variable] | None = None) -> None:
        if holders is None:
            holders = [place.layer.own_weights for place in walk(model)]
        self._model = model
        self._arrays = [(x, at) for x in dict.fromkeys(holders) for at in arrays_in(x.value)]

    def __len__(self) -> int:
        return len(self._arrays)

    def at(self, indices: Iterable[int]) -> "WeightArrays":
        """Returns some of them."""
        some = copy.copy(self)
        some._arrays = [self._arrays[i] for i in indices]
        return some

    def are_frozen(self) -> list[bool]:
        """Tells, for each array, whether it is frozen."""
        return [holder.is_frozen_at(position) for holder, position in self._arrays]

    def n_ensemble_axes(self) -> list[int]:
        """Returns, for each array, how many of its first axes count the members of ensembles."""
        layers = {place.layer.own_weights: place.layer for place in walk(self._model)}
        return [layers[holder].traits.n_ensemble_axes for holder, _ in self._arrays]

    def matrices(self) -> list[Matrix | None]:
        """Tells, for each array, how it is a matrix; None for vectors and scalars."""
        everything = WeightArrays(self._model)._arrays
        matrices = dict(zip(everything, matrices_of(self._model), strict=True))
        return [matrices[array] for array in self._arrays]

    def path_with_own_gradient(self) -> str | None:
        """Returns the path of the model's first layer that has its own `backward`, if any."""
        return next((place.path for place in walk(self._model) if place.layer.has_backward), None)

    def path_of_quantized(self) -> str | None:
        """Returns the path of the first layer that has one of them in int8, if any."""
        paths = {place.layer.own_weights: place.path for place in walk(self._model)}
        for holder, position in self._arrays:
            if np.result_type(arrays_in(holder.value)[position]) == numpy.int8:
                return paths[holder]
        return None

    def first_to_pick(self, selectors: Sequence[Selector]) -> list[int | None]:
        """Returns, for each array, the index of the first selector that picks it or its layer."""
        owners: dict[ArrayId, int] = {}
        for i, selector in enumerate(selectors):
            for root in self._roots_for(selector):
                owners = dict.fromkeys(picked_arrays(root, selector), i) | owners
        return [owners.get(array) for array in self._arrays]

    def _roots_for(self, selector: Selector) -> Sequence[Layer]:
        """Paths start at the model, or at the loss if only that has a match. '*' takes both."""
        roots = roots_of(self._model)
        if selector == "*":
            return roots
        tests = find_layers, picks_an_array
        return [next((x for picks in tests for x in roots if picks(x, selector)), roots[0])]
