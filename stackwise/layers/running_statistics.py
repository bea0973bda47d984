"""Normalisation by the statistics of all the data so far."""

import math

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.collectives import summed_over_devices
from stackwise.fastmath.types import Array, Tree


@configurable("trax.layers")
class RunningNormalize(Layer):
    """Computes `(x - mean) / sqrt(variance + epsilon)` on each array of its `n_in` inputs.

    The inputs may nest, in tuples and dicts. Each feature on the last axis has its own statistics,
    and an array `[batch]` is a single feature. The statistics cover all training batches so far, on
    all devices and including the current one, and get no gradient. The state is
    `(counts, means, variances)`, each nested like the inputs.
    """

    traits = STOCK.replace(state="fixed", has_running_statistics=True)

    def __init__(self, n_in: int = 1, *, epsilon: float = 1e-6, mode: Mode = "train") -> None:
        super().__init__(n_in, n_in)
        self._epsilon, self.mode = epsilon, checked_mode(mode)

    def forward(self, inputs: Tree) -> Tree:
        if self.mode == "train" and not self.own_state.is_frozen:
            self._update_statistics(inputs)
        _, means, variances = self.state

        def normalised(x: Array, mean: Array, variance: Array) -> Array:
            return (x - mean) / np.sqrt(variance + self._epsilon)

        return fastmath.nested_map_multiarg(normalised, inputs, means, variances)

    def _update_statistics(self, inputs: Tree) -> None:
        triples = fastmath.nested_map_multiarg(_merged, inputs, *self.state)

        def tree_of(index: int) -> Tree:
            return fastmath.nested_map_multiarg(lambda _, triple: triple[index], inputs, triples)

        self.state = tree_of(0), tree_of(1), tree_of(2)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        def per_feature(x: shapes.ShapeDtype, value: float) -> Array:
            return np.full(x.shape[-1:] if len(x.shape) > 1 else (), value, np.float32)

        counts = fastmath.nested_map(lambda _: np.full((), 0, np.float32), input_signature)
        means = fastmath.nested_map(lambda x: per_feature(x, 0), input_signature)
        variances = fastmath.nested_map(lambda x: per_feature(x, 1), input_signature)
        self.state = counts, means, variances


def _merged(x: Array, count: Array, mean: Array, variance: Array) -> tuple[Array, Array, Array]:
    """Returns the count, mean and variance with the batch `x` added.

    This is the parallel algorithm of Chan et al., which stays accurate when the mean is large.
    """
    x = fastmath.stop_gradient(np.asarray(x).astype(np.float32))
    axes = tuple(range(len(x.shape) - len(mean.shape)))
    n = summed_over_devices(np.asarray(math.prod(x.shape[: len(axes)]), np.float32))
    new_mean = summed_over_devices(np.sum(x, axes)) / n
    new_variance = summed_over_devices(np.sum((x - new_mean) ** 2, axes)) / n
    share, shift = n / (count + n), new_mean - mean
    variance = (1 - share) * (variance + share * shift**2) + share * new_variance
    return count + n, mean + share * shift, variance
