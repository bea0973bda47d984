"""Combinators that change how one layer is called."""

import math
from collections.abc import Sequence

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.binding import current_binding, read, write_state
from stackwise.base.carrying import StateCarrier
from stackwise.base.compiled import problems
from stackwise.base.initialising import init_sublayer
from stackwise.base.nesting import check_length
from stackwise.base.traits import STOCK
from stackwise.combinators.serial import Layers, as_one_layer, require_layer
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Tree


class Wrapper(Layer):
    """A combinator around one layer, with that layer's inputs and outputs."""

    def __init__(self, layer: Layer) -> None:
        layer = require_layer(layer)
        super().__init__(layer.n_in, layer.n_out)
        self._sublayers = [layer]

    @property
    def sublayer(self) -> Layer:
        """The wrapped layer."""
        return self.sublayers[0]


@configurable("trax.layers")
class Cache(Wrapper):
    """Runs `layer` on the first call, and returns those outputs again on every later call.

    Its state is `(outputs, the layer's state)`, with `()` for the outputs until the first call.
    """

    traits = STOCK.replace(state="cache")

    def forward(self, inputs: Tree) -> Tree:
        if is_empty(read(self.own_state)):
            write_state({self.own_state: self.sublayer(inputs)})
        return read(self.own_state)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        init_sublayer(self.sublayer, input_signature)

    def nest_state(self, sublayer_states: tuple[Tree, ...]) -> Tree:
        return read(self.own_state), sublayer_states[0]

    def unnest_state(self, state: Tree) -> tuple[Tree, Sequence[Tree]]:
        check_length(self, "state", state, 2)
        return state[0], state[1:]


@configurable("trax.layers")
class Remat(Wrapper):
    """Rematerialises: stores only the inputs of `layer`, and runs it again for the gradients.

    That costs about a third more time, and saves memory. Weights, state, random draws and
    checkpoints are those of the layer alone. A list stands for a `Serial`.
    """

    traits = STOCK.replace(is_transparent=True)

    def __init__(self, layer: Layers) -> None:
        super().__init__(as_one_layer(layer))

    def forward(self, inputs: Tree) -> Tree:
        carrier = StateCarrier(self.sublayer)
        _uncount_this_call()
        run = problems.counted(lambda x, states: carrier.call(self.sublayer, x, states, None))
        (outputs, states), counts = fastmath.remat(run)(inputs, carrier.read())
        problems.add(counts)
        carrier.write(states)
        return outputs

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        _uncount_this_call()
        init_sublayer(self.sublayer, input_signature)


def _uncount_this_call() -> None:
    """Leaves the wrapper's call out of the count of calls, from which layers' keys are derived.

    Wrapping a layer then changes no random draw, in that layer or in later ones.
    """
    if binding := current_binding():
        binding.keys.n_calls -= 1


@configurable("trax.layers")
class BatchLeadingAxes(Wrapper):
    """Lets a layer that wants one batch axis take several.

    All but the last `n_last_axes_to_keep` axes of the inputs are merged into one before the
    layer, and that axis of its outputs is unfolded again.
    """

    traits = STOCK

    def __init__(self, layer: Layer, n_last_axes_to_keep: int = 1) -> None:
        super().__init__(layer)
        self._n_kept = n_last_axes_to_keep

    def forward(self, inputs: Tree) -> Tree:
        first = fastmath.tree_leaves(inputs)[0]
        leading = first.shape[: self._n_leading(first.shape)]
        merged = fastmath.nested_map(lambda x: np.reshape(x, self._merged_shape(x.shape)), inputs)
        outputs = self.sublayer(merged)
        return fastmath.nested_map(lambda y: np.reshape(y, (*leading, *y.shape[1:])), outputs)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        merged = fastmath.nested_map(
            lambda item: item.replace(shape=self._merged_shape(item.shape)), input_signature
        )
        init_sublayer(self.sublayer, merged)

    def _n_leading(self, shape: tuple[int, ...]) -> int:
        if len(shape) < self._n_kept:
            raise ValueError(f"Cannot keep {self._n_kept} axes of an input with shape {shape}.")
        return len(shape) - self._n_kept

    def _merged_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        n_leading = self._n_leading(shape)
        return (math.prod(shape[:n_leading]), *shape[n_leading:])
