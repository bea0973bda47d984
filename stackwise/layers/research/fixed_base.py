"""Positions that are encoded by their digits in several bases."""

from collections.abc import Sequence

import numpy

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath import random
from stackwise.fastmath.types import Array
from stackwise.layers.attention.limits import enforce_limit, require_sequences
from stackwise.layers.attention.positions import advance_position
from stackwise.layers.initializers import Initializer, RandomUniformInitializer, draw
from stackwise.validation import require_size, require_sizes

_TINY_UNIFORM = RandomUniformInitializer(1e-4)


@configurable("trax.layers")
class FixedBasePositionalEncoding(Layer):
    """Adds to `[batch, length, depth]` learnt vectors, scaled by the digits of each position.

    The depth is cut into `n_digits` slices. At position `t`, slice `i` gets the sum over the bases
    `b` of `(t // b**i % b) * w[b][i]`. The sequence's first place also gets the vector `start`. The
    weights are `(w, start)`. In predict mode each call continues the sequence, and the state is the
    next position.

    Args:
        bases: The bases. A sequence must be shorter than `min(bases) ** n_digits`.
        n_digits: The number of digits, which divides `depth`.
        start_from_zero_one_in: On average, one in this many training examples starts at position 0.
            The others start at a random one.
        base_dropout_one_in: On average, one in this many training examples gets only `start`.
        mode: 'train', 'eval' or 'predict'.
        initializer: Draws the weights, which start the same for every base.
    """

    traits = STOCK.replace(state="cache", can_rewind=True)

    def __init__(
        self,
        bases: Sequence[int] = (11, 13, 14, 15),
        n_digits: int = 8,
        start_from_zero_one_in: int = 2,
        base_dropout_one_in: int = 100,
        mode: Mode = "train",
        initializer: Initializer = _TINY_UNIFORM,
    ) -> None:
        super().__init__()
        if min(bases, default=0) < 2:
            raise ArgumentError(f"bases must be one or more integers from 2; got {bases}.")
        self._bases = require_sizes("bases", bases)
        self._n_digits = require_size("n_digits", n_digits)
        self._zero_share = 1 / require_size("start_from_zero_one_in", start_from_zero_one_in)
        self._dropout = 1 / require_size("base_dropout_one_in", base_dropout_one_in)
        self._initializer = initializer
        self.max_positions = min(int(min(bases)) ** n_digits, numpy.iinfo(numpy.int32).max) - 1
        self.mode = checked_mode(mode)

    @property
    def weight_names(self) -> Sequence[str]:  # type: ignore[override]
        bases, digits = range(len(self._bases)), range(self._n_digits)
        return [*(f"base{i}/digit{j}" for i in bases for j in digits), "start"]

    def forward(self, x: Array) -> Array:
        require_sequences(x)
        batch, length, _ = x.shape
        first = advance_position(self, length) if self.mode == "predict" else 0
        problem = (
            f"The sequence goes beyond the {self.max_positions} positions that {self._n_digits} "
            f"digits in base {min(self._bases)} allow. Raise n_digits or the bases."
        )
        x = enforce_limit(first, self.max_positions - length, x, problem)
        positions = first + np.arange(length, dtype=np.int32)[None]
        if self.mode == "train":
            offset_key, zero_key, dropout_key = random.split(self.rng, 3)
            offsets = random.randint(offset_key, (batch, 1), 0, self.max_positions + 1 - length)
            offsets = np.where(random.bernoulli(zero_key, self._zero_share, (batch, 1)), 0, offsets)
            is_dropped = random.bernoulli(dropout_key, self._dropout, (batch, 1, 1))
            vectors = np.where(is_dropped, 0.0, self._digit_vectors(positions + offsets))
        else:
            vectors = self._digit_vectors(positions)
        return x + vectors + np.where(positions[..., None] == 0, self.weights[1], 0.0)

    def _digit_vectors(self, positions: Array) -> Array:
        """Maps `[rows, length]` to `[rows, length, depth]`."""
        total = 0.0
        for base, w in zip(self._bases, self.weights[0], strict=True):
            # No position reaches the cap, so it changes no digit; and it fits in 32 bits.
            powers = [min(int(base) ** i, self.max_positions + 1) for i in range(self._n_digits)]
            digits = positions[..., None] // np.asarray(powers, np.int32) % base
            total += digits[..., None].astype(np.float32) * np.concatenate(w, axis=0)
        return np.reshape(total, (*positions.shape, -1))

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        depth = input_signature.shape[-1]
        if depth % self._n_digits:
            raise ValueError(
                f"n_digits ({self._n_digits}) must divide the depth ({depth}). Change the depth, "
                "or give the model another pos_type."
            )
        start_key, *keys = random.split(self.rng, 1 + self._n_digits)
        shape = (1, depth // self._n_digits)
        w = [[draw(self._initializer, shape, key) for key in keys] for _ in self._bases]
        self.weights = (w, draw(self._initializer, (1, 1, depth), start_key))
        if self.mode == "predict":
            self.state = np.zeros((), np.int32)

    def rewound(self, state: Array, position: Array) -> Array:
        """Returns the state after `position` positions."""
        return position
