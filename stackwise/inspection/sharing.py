"""Finds the layers that a model uses in several places, with the same weights."""

import collections

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.paths import walk
from stackwise.base.variables import Variable
from stackwise.inspection.tracing import Trace


class Sharing:
    """Numbers the shared layers from 1. Their sublayers get no numbers just for being inside."""

    def __init__(self, model: Layer, trace: Trace | None) -> None:
        self._weights = trace.weights if trace and not trace.error else {}
        self._n_uses = _uses_within(model)
        self._numbers: dict[Variable, int] = {}
        for layer, _, _ in walk(model):
            is_reused = self._n_uses[layer.own_weights] > 1
            if is_reused and any(self._has_own_weights(place.layer) for place in walk(layer)):
                self._numbers.setdefault(layer.own_weights, len(self._numbers) + 1)

    def of(self, layer: Layer) -> tuple[int, ...]:
        """Returns the layer's number, if it has one."""
        return (self._numbers[layer.own_weights],) if layer.own_weights in self._numbers else ()

    def of_closed(self, layer: Layer) -> tuple[int, ...]:
        """Returns that, and the numbers of the layers inside it that are also used outside."""
        inside = [x for x, n in _uses_within(layer).items() if n < self._n_uses[x]]
        return self.of(layer) + tuple(self._numbers[x] for x in inside if x in self._numbers)

    def _has_own_weights(self, layer: Layer) -> bool:
        variable = layer.own_weights
        if variable in self._weights or variable.is_initialised:
            return bool(fastmath.tree_leaves(self._weights.get(variable, variable.value)))
        # Without shapes, it only shows whether the layer makes something: weights, or state.
        has_init = type(layer).init_weights_and_state is not Layer.init_weights_and_state
        return has_init and not layer.sublayers


def _uses_within(model: Layer) -> collections.Counter[Variable]:
    """Counts how often each layer is listed as a sublayer. A shared holder lists its own once."""
    holders = {place.layer.own_weights: place.layer for place in walk(model)}
    return collections.Counter(x.own_weights for each in holders.values() for x in each.sublayers)
