"""Layers that draw random numbers."""

from collections.abc import Sequence

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.collectives import same_on_all_devices
from stackwise.fastmath.types import Array, DType, Tree
from stackwise.validation import require_dropout_rate


@configurable("trax.layers")
class Dropout(Layer):
    """In training, zeroes each element with probability `rate`, and divides the rest by `1 - rate`.

    Along `shared_axes` the same elements are zeroed. The state is the rate, only so that
    checkpoints match Trax's.
    """

    traits = STOCK.replace(state="fixed")

    def __init__(
        self, rate: float = 0.0, shared_axes: Sequence[int] | None = None, mode: Mode = "train"
    ) -> None:
        super().__init__()
        is_unused_one = mode != "train" and rate == 1  # Then `forward` refuses it in train mode.
        self._rate = rate if is_unused_one else require_dropout_rate("rate", rate)
        self._shared_axes = tuple(shared_axes or ())
        self.mode = checked_mode(mode)

    def forward(self, x: Array) -> Array:
        if self.mode != "train" or self._rate == 0:
            return x
        return kernels.dropout(
            x, require_dropout_rate("rate", self._rate), self.rng, self._shared_axes
        )

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.state = np.asarray(self._rate, np.float32)


@configurable("trax.layers")
class RandomUniform(Layer):
    """Takes no input, and puts an array drawn uniformly from `[min_val, max_val)` on the stack.

    With `sync`, devices that bind the axis 'batch' all draw the same array.
    """

    traits = STOCK

    def __init__(
        self,
        min_val: float = 0.0,
        max_val: float = 1.0,
        shape: Sequence[int] = (),
        dtype: DType = numpy.float32,
        sync: bool = False,
    ) -> None:
        super().__init__(n_in=0)
        self._range = (min_val, max_val)
        self._shape, self._dtype, self._sync = shape, dtype, sync

    def forward(self, inputs: Tree) -> Array:
        key = same_on_all_devices(self.rng) if self._sync else self.rng
        return fastmath.random.uniform(key, self._shape, self._dtype, *self._range)
