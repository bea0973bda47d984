"""Layers that deal with positions in a sequence."""

from collections.abc import Sequence
from functools import partial

import ml_dtypes
import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer, PureLayer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.config.keywords import old_keywords
from stackwise.fastmath import kernels, random
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Array, Key
from stackwise.layers.assert_shape import AssertFunction
from stackwise.layers.attention.limits import enforce_limit, require_sequences
from stackwise.layers.initializers import DEFAULT_KERNEL, draw
from stackwise.validation import require_dropout_rate, require_size


@configurable("trax.layers")
@old_keywords(n_shifts="n_positions")
def ShiftRight(n_positions: int = 1, mode: Mode = "train") -> Layer:
    """Moves `[batch, length, ...]` later by `n_positions`, filling the start with zeros.

    A language model thus predicts each token from the earlier ones. In predict mode it does
    nothing, because the decoder feeds the previous token itself.
    """
    return AssertFunction("bl...->bl...", _ShiftRight(n_positions, mode))


class _ShiftRight(PureLayer):
    traits = STOCK.replace(shifts_input=True)

    def __init__(self, n_positions: int, mode: Mode) -> None:
        super().__init__(partial(_shift, n=n_positions), name=f"ShiftRight({n_positions})")
        self.mode = checked_mode(mode)

    def forward(self, x: Array) -> Array:
        return x if self.mode == "predict" else super().forward(x)


def _shift(x: Array, n: int) -> Array:
    return np.pad(x, [(0, 0), (n, 0)] + [(0, 0)] * (len(x.shape) - 2))[:, : x.shape[1]]


@configurable("trax.layers", denylist=["mode"])
class PositionalEncoding(Layer):
    """Adds a vector for each position to `[batch, length, depth]`.

    The vectors are a trainable `[max_len, depth]` table, whose column `2i` starts as
    `sin(position / 10000**(2i / depth))` and column `2i + 1` as the cosine. In predict mode each
    call continues the sequence, and the state is the next position.

    Args:
        max_len: The number of positions; going beyond them is an error.
        dropout: The rate of dropout on the vectors, in training.
        dropout_broadcast_dims: The axes along which that dropout is the same.
        use_bfloat16: Whether the table is stored in bfloat16.
        start_from_zero_prob: The share of training calls that start at position 0.
        max_offset_to_add: The other calls start at a random position below this, or at the latest
            one that leaves room for the sequence.
        d_feature: If given, the table has this depth, and the weights are `(table, projection)`.
        mode: 'train', 'eval' or 'predict'.
    """

    traits = STOCK.replace(state="cache", can_rewind=True)
    weight_names = ("positions", "kernel")

    def __init__(
        self,
        max_len: int = 2048,
        dropout: float = 0.0,
        dropout_broadcast_dims: Sequence[int] = (-2,),
        use_bfloat16: bool = False,
        start_from_zero_prob: float = 1.0,
        max_offset_to_add: int = 0,
        d_feature: int | None = None,
        mode: Mode = "train",
    ) -> None:
        super().__init__()
        self._max_len = require_size("max_len", max_len)
        self._dropout = require_dropout_rate("dropout", dropout)
        self._dropout_shared_axes = tuple(dropout_broadcast_dims or ())
        self._dtype = ml_dtypes.bfloat16 if use_bfloat16 else numpy.float32
        self._start_from_zero_prob = start_from_zero_prob
        self._max_offset = max_offset_to_add if start_from_zero_prob < 1 else 0
        self._d_feature = d_feature
        self.mode = checked_mode(mode)

    def forward(self, x: Array) -> Array:
        if self._d_feature is None:
            table, projection = self.weights, None
        else:
            table, projection = self.weights
        require_sequences(x)  # The table would broadcast against the wrong axes.
        length = x.shape[1]
        problem = f"The sequence goes beyond max_len={len(table)} positions. Raise max_len."
        start = advance_position(self, length) if self.mode == "predict" else 0
        x = enforce_limit(start, len(table) - length, x, problem)
        if self.mode == "train" and self._max_offset:
            key = random.fold_in(self.rng, 1)
            start = random_start(self._max_offset, self._start_from_zero_prob, key)
            start = np.minimum(start, len(table) - length)

        vectors = fastmath.dynamic_slice_in_dim(table, start, length)[None]
        if projection is not None:
            vectors = np.matmul(vectors, projection)
        if self.mode == "train" and self._dropout:
            key = random.fold_in(self.rng, 0)
            vectors = kernels.dropout(vectors, self._dropout, key, self._dropout_shared_axes)
        return x + vectors

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        depth = input_signature.shape[-1]
        table = np.asarray(_sinusoids(self._max_len, self._d_feature or depth).astype(self._dtype))
        if self._d_feature is None:
            self.weights = table
        else:
            self.weights = (table, draw(DEFAULT_KERNEL, (self._d_feature, depth), self.rng))
        if self.mode == "predict":
            self.state = np.zeros((), np.int32)

    @property
    def max_positions(self) -> int:
        """The length of the longest sequence."""
        return len(self.weights if self._d_feature is None else self.weights[0])

    def rewound(self, state: Array, position: Array) -> Array:
        """Returns the state after `position` positions."""
        return position


def advance_position(layer: Layer, length: int) -> Array:
    """Returns the position that the layer's state holds, and adds `length` to the state."""
    start = np.zeros((), np.int32) if is_empty(layer.state) else layer.state
    layer.state = start + length
    return start


def random_start(limit: int, zero_probability: float, key: Key) -> Array:
    """Returns 0 with the given probability, and otherwise any position below `limit`."""
    offset_key, choice_key = random.split(key)
    offset = random.randint(offset_key, (), 0, limit)
    return np.where(random.bernoulli(choice_key, zero_probability), 0, offset)


def _sinusoids(n_positions: int, depth: int) -> numpy.ndarray:
    columns = numpy.arange(depth)
    angles = numpy.arange(n_positions)[:, None] / 10000.0 ** (columns // 2 * 2 / depth)
    return numpy.where(columns % 2 == 0, numpy.sin(angles), numpy.cos(angles))
