"""Compiling a layer."""

import weakref

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.binding import current_binding
from stackwise.base.initialising import init_sublayer
from stackwise.combinators.wrappers import Wrapper
from stackwise.config import configurable
from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Function, Tree

__all__ = ["Accelerate"]

# Kept outside the layers, so that they pickle, and so that a copy compiles its own sublayer.
_compiled: weakref.WeakKeyDictionary[Layer, dict[str, Function]] = weakref.WeakKeyDictionary()


@configurable("trax.layers")
class Accelerate(Wrapper):
    """Runs `layer` compiled, on one device. Its weights, state and checkpoints are the layer's."""

    _is_transparent = True

    def __init__(self, layer: Layer, n_devices: int | None = None) -> None:
        if n_devices not in (None, 1):
            raise NotImplementedError(f"Layers run on one device; got n_devices={n_devices}.")
        super().__init__(layer)

    def forward(self, inputs: Tree) -> Tree:
        layer, binding = self.sublayer, current_binding()
        # While shapes are inferred, layers may return zeros, which must not get into the cache.
        if active().current_trace() is not None or (binding and binding.signatures is not None):
            return layer(inputs, rng=self.rng)
        by_backend = _compiled.setdefault(self, {})
        if active().name not in by_backend:
            by_backend[active().name] = fastmath.jit(layer.pure_fn)
        outputs, layer.state = by_backend[active().name](
            inputs, layer.weights, layer.state, self.rng
        )
        return outputs

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        init_sublayer(self.sublayer, input_signature)

    def replicate_weights(self, weights: Tree) -> None:
        """Assigns the weights."""
        self.weights = weights

    def replicate_state(self, state: Tree) -> None:
        """Assigns the state."""
        self.state = state
