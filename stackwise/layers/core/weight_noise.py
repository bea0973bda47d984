"""Noise on weights."""

import itertools

from stackwise import fastmath, shapes
from stackwise.base.initialising import init_sublayer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.combinators.serial import Layers, as_one_layer
from stackwise.combinators.wrappers import Wrapper
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath.collectives import same_on_all_devices
from stackwise.fastmath.types import Array, Tree


@configurable("trax.layers")
class WeightNoise(Wrapper):
    """In training, runs `layer` with new Gaussian noise of `stddev` added to each of its weights.

    The gradient updates the stored weights, which stay free of noise. Checkpoints are those of the
    layer alone.
    """

    traits = STOCK.replace(state="fixed", is_transparent=True)

    def __init__(self, layer: Layers, stddev: float, *, mode: Mode = "train") -> None:
        super().__init__(as_one_layer(layer))
        if not stddev >= 0:
            raise ArgumentError(f"stddev must be at least 0; got {stddev}.")
        self._stddev, self.mode = stddev, checked_mode(mode)

    def forward(self, inputs: Tree) -> Tree:
        if self.mode != "train":
            return self.sublayer(inputs)
        key, numbers = same_on_all_devices(self.rng), itertools.count()

        def noisy(w: Array) -> Array:
            noise = fastmath.random.normal(fastmath.random.fold_in(key, next(numbers)), w.shape)
            return (w + self._stddev * noise).astype(w.dtype)

        return self.sublayer(inputs, weights=fastmath.nested_map(noisy, self.sublayer.weights))

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        init_sublayer(self.sublayer, input_signature)
