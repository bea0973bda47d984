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

    The inputs may nest, in tuples and dicts. The statistics are per feature, which is the last axis
    of all but vectors. They are those of all that training has shown it on all devices, this batch
    included, and get no gradient. The state is `(counts, means, variances)`, each nested alike.
    """

    traits = STOCK.replace(state="fixed")

    def __init__(self, n_in: int = 1, *, epsilon: float = 1e-6, mode: Mode = "train") -> None:
        super().__init__(n_in, n_in)
        self._epsilon, self.mode = epsilon, checked_mode(mode)

    def forward(self, inputs: Tree) -> Tree:
        each = fastmath.nested_map_multiarg
        if self.mode == "train":
            merged = each(_merged, inputs, *self.state)
            self.state = tuple(each(lambda _, new, i=i: new[i], inputs, merged) for i in range(3))
        _, means, variances = self.state
        return each(lambda x, m, v: (x - m) / np.sqrt(v + self._epsilon), inputs, means, variances)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        def filled(value: float, n_axes: int) -> Tree:
            return fastmath.nested_map(
                lambda x: np.full(x.shape[1:][-1:][:n_axes], value, np.float32), input_signature
            )

        self.state = filled(0, 0), filled(0, 1), filled(1, 1)


def _merged(x: Array, count: Array, mean: Array, variance: Array) -> tuple[Array, Array, Array]:
    """Joins two sets' statistics as Chan et al. do, which a large mean does not upset."""
    x = fastmath.stop_gradient(np.asarray(x).astype(np.float32))
    axes = tuple(range(len(x.shape) - len(mean.shape)))
    n = summed_over_devices(np.asarray(math.prod(x.shape[: len(axes)]), np.float32))
    new_mean = summed_over_devices(np.sum(x, axes)) / n
    new_variance = summed_over_devices(np.sum((x - new_mean) ** 2, axes)) / n
    share, shift = n / (count + n), new_mean - mean
    variance = (1 - share) * (variance + share * shift**2) + share * new_variance
    return count + n, mean + share * shift, variance
