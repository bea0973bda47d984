"""Runs a model on one sequence piece by piece, inside a compiled function."""

import functools
from collections.abc import Hashable

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.binding import Binding
from stackwise.base.nesting import scatter_state, scatter_weights
from stackwise.base.paths import walk
from stackwise.base.stack import as_items
from stackwise.base.variables import ShadowVariable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Array, Function, Key, Tree


class IncrementalModel:
    """A model in predict mode, with caches that fit one request.

    Args:
        view: A predict view that nothing else uses, as its layers get changed.
        weights: Its weights.
        state: Its state, in which only what is no cache matters.
        rng: The key of every call.
        source: What comes before the ids if the model takes two inputs, and else None.
        shape: `[batch, length]` of all the ids that will be fed.

    Attributes:
        empty_state: The state before the first id.
    """

    def __init__(
        self,
        view: Layer,
        weights: Tree,
        state: Tree,
        rng: Key,
        source: Array,
        shape: tuple[int, int],
    ) -> None:
        self._view, self._weights, self._rng, self._source = view, weights, rng, source
        layers = [place.layer for place in walk(view)]
        n_positions = shape[1]
        if source is not None and any(layer.traits.prepends_source for layer in layers):
            n_positions += source.shape[1]
        for layer in layers:
            if layer.traits.has_sized_cache:
                layer.fit_cache_to(n_positions)  # type: ignore[attr-defined]
        with Binding(view, rng) as binding:
            values = scatter_weights(view, weights) | scatter_state(view, state)
            for variable, value in values.items():
                # `init` reads the original behind a shadow, whose value must not be compiled in.
                holder = variable.original if isinstance(variable, ShadowVariable) else variable
                binding.values[holder] = value
            # With the whole length, a layer that has too few positions says so now.
            _, self.empty_state = view.init(self._inputs(shapes.ShapeDtype(shape, numpy.int32)))
        if source is not None:
            memo = _SourceMemo(source)
            for layer in layers:
                vars(layer)["forward"] = functools.partial(memo.call, id(layer), layer.forward)

    def feed(self, ids: Array, state: Tree) -> tuple[Array, Tree]:
        """Returns the float32 logits `[batch, n_ids]` for what follows `ids`, and the new state."""
        outputs, state = self._view.pure_fn(self._inputs(ids), self._weights, state, self._rng)
        logits = as_items(outputs)[0]
        if len(logits.shape) != 3 or tuple(logits.shape[:2]) != tuple(ids.shape):
            raise ValueError(
                "The model's first output must be logits [batch, length, n_ids], but it maps "
                f"{shapes.describe(ids)} to {shapes.describe(logits)}."
            )
        return logits[:, -1].astype(np.float32), state

    def rewound(self, state: Tree, position: Array) -> Tree:
        """Returns the state as it was after `position` ids, for a model that can rewind."""
        with Binding(self._view) as binding:
            binding.values.update(scatter_state(self._view, state))
            for layer, _, _ in walk(self._view):
                if layer.traits.can_rewind:
                    layer.state = layer.rewound(layer.state, position)  # type: ignore[attr-defined]
            return self._view.state

    def _inputs(self, ids: Tree) -> Tree:
        return ids if self._source is None else (self._source, ids)


class _SourceMemo:
    """Runs a layer only once on inputs that stem from the source alone.

    Those are the encoder, and the projections of its result to keys and values. Compilers do not
    reliably move that work out of a loop.
    """

    def __init__(self, source: Array) -> None:
        self._trace = active().current_trace()
        self._from_source = {id(source): source}  # Holding the arrays keeps their ids unique.
        self._outputs: dict[Hashable, Tree] = {}

    def call(self, layer_id: int, forward: Function, inputs: Tree) -> Tree:
        input_ids = tuple(id(x) for x in fastmath.tree_leaves(inputs))
        if (layer_id, input_ids) in self._outputs:
            return self._outputs[layer_id, input_ids]
        outputs = forward(inputs)
        is_from_source = input_ids and all(i in self._from_source for i in input_ids)
        if is_from_source and active().current_trace() == self._trace:
            self._outputs[layer_id, input_ids] = outputs
            self._from_source.update({id(y): y for y in fastmath.tree_leaves(outputs)})
        return outputs
