"""Positional encodings for long sequences, which need no table with a row for each position."""

import math
from collections.abc import Sequence

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import kernels, random
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.layers.attention.limits import enforce_limit, require_sequences
from stackwise.layers.attention.positions import advance_position, random_start
from stackwise.layers.initializers import Initializer, RandomNormalInitializer, draw
from stackwise.validation import require_dropout_rate, require_size, require_sizes

_STANDARD_NORMAL = RandomNormalInitializer(1.0)


@configurable("trax.layers")
class AxialPositionalEncoding(Layer):
    """Adds to `[batch, length, depth]` a learnt vector for each position's place in a grid.

    Positions fill the grid in C order. Each axis has a table with one vector per coordinate, and a
    position gets the concatenation of those of its coordinates. In predict mode each call
    continues the sequence, and the state is the next position.

    Args:
        shape: The grid. Going beyond its positions is an error.
        d_embs: The depth of each axis's vectors; they add up to `depth`.
        kernel_initializer: Draws the tables.
        dropout: The rate of dropout on the vectors, in training.
        dropout_broadcast_dims: The axes of `[batch, *shape, depth]` that share a dropout mask.
        mode: 'train', 'eval' or 'predict'.
    """

    traits = STOCK.replace(state="cache")

    def __init__(
        self,
        shape: Sequence[int] = (64, 64, 3),
        d_embs: Sequence[int] = (384, 384, 256),
        kernel_initializer: Initializer = _STANDARD_NORMAL,
        dropout: float = 0.0,
        dropout_broadcast_dims: Sequence[int] = (),
        mode: Mode = "train",
    ) -> None:
        super().__init__()
        self._grid, self._depths = require_sizes("shape", shape), require_sizes("d_embs", d_embs)
        if not shape or len(shape) != len(d_embs):
            raise ArgumentError(
                f"shape and d_embs need one entry per axis; got {shape} and {d_embs}."
            )
        self._kernel_initializer = kernel_initializer
        self._dropout = require_dropout_rate("dropout", dropout)
        self._dropout_shared_axes = tuple(dropout_broadcast_dims)
        self.mode = checked_mode(mode)

    @property
    def weight_names(self) -> Sequence[str]:  # type: ignore[override]
        return [f"axis{i}/positions" for i in range(len(self._grid))]

    def forward(self, x: Array) -> Array:
        require_sequences(x)
        batch, length, depth = x.shape
        n_positions = math.prod(self._grid)
        if depth != sum(self._depths):
            raise ValueError(f"d_embs {self._depths} must add up to the inputs' depth, {depth}.")
        start = advance_position(self, length) if self.mode == "predict" else 0
        problem = f"The sequence goes beyond the {n_positions} positions of shape={self._grid}."
        x = enforce_limit(start, n_positions - length, x, f"{problem} Make the grid larger.")

        parts = [np.broadcast_to(w, (1, *self._grid, w.shape[-1])) for w in self.weights]
        grid = np.concatenate(parts, axis=-1)
        if self.mode == "train" and self._dropout:
            grid = np.broadcast_to(grid, (batch, *self._grid, depth))
            grid = kernels.dropout(grid, self._dropout, self.rng, self._dropout_shared_axes)
        vectors = np.reshape(grid, (-1, n_positions, depth))
        return x + fastmath.dynamic_slice_in_dim(vectors, start, length, 1)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        tables = []
        for axis, key in enumerate(random.split(self.rng, len(self._grid))):
            sizes = [size if i == axis else 1 for i, size in enumerate(self._grid)]
            tables.append(draw(self._kernel_initializer, (1, *sizes, self._depths[axis]), key))
        self.weights = tuple(tables)
        if self.mode == "predict":
            self.state = np.zeros((), np.int32)


@configurable("trax.layers")
class SinCosPositionalEncoding(Layer):
    """Adds fixed vectors `[sin(a), cos(a)]` to `[batch, length, depth]`, for any length.

    Here `a[i] = position / 10000**(2i / depth)`. In predict mode each call continues the sequence,
    and the state is the next position.

    Args:
        add_offset: In training, a call starts at a random position below this.
        dropout: The rate of dropout on the vectors, in training.
        dropout_broadcast_dims: The axes along which that dropout is the same.
        start_from_zero_one_in: On average, one in this many training calls starts at position 0.
        mode: 'train', 'eval' or 'predict'.
    """

    traits = STOCK.replace(state="cache")

    def __init__(
        self,
        add_offset: int = 2048,
        dropout: float = 0.0,
        dropout_broadcast_dims: Sequence[int] = (-2,),
        start_from_zero_one_in: int = 2,
        mode: Mode = "train",
    ) -> None:
        super().__init__()
        self._max_offset = add_offset
        self._dropout = require_dropout_rate("dropout", dropout)
        self._dropout_shared_axes = tuple(dropout_broadcast_dims)
        self._zero_share = 1 / require_size("start_from_zero_one_in", start_from_zero_one_in)
        self.mode = checked_mode(mode)

    def forward(self, x: Array) -> Array:
        require_sequences(x)
        _, length, depth = x.shape
        start = advance_position(self, length) if self.mode == "predict" else 0
        if self.mode == "train" and self._max_offset:
            start = random_start(self._max_offset, self._zero_share, random.fold_in(self.rng, 1))
        angles = _angles(start + np.arange(length), depth)
        vectors = np.concatenate([np.sin(angles), np.cos(angles)], axis=-1)[None, :, :depth]
        if self.mode == "train" and self._dropout:
            key = random.fold_in(self.rng, 0)
            vectors = kernels.dropout(vectors, self._dropout, key, self._dropout_shared_axes)
        return x + vectors

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        if self.mode == "predict":
            self.state = np.zeros((), np.int32)


def rotate(x: Array) -> Array:
    """Gives `[batch, length, depth]` rotary positions, counted from 0.

    Features `i` and `i + depth / 2` turn as a pair, by `position / 10000**(2i / depth)`. The dot
    product of two rotated vectors then depends on their distance, and not on their positions.
    """
    require_sequences(x)
    _, length, depth = x.shape
    if depth % 2:
        raise ValueError(f"Features rotate in pairs, so the depth must be even; got {depth}.")
    angles = _angles(np.arange(length), depth)
    a, b = np.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


@configurable("trax.layers")
def Rotate() -> PureLayer:
    """Applies `rotate`. Every call starts at position 0, in predict mode too."""
    return Fn("Rotate", rotate, traits=STOCK)


def _angles(positions: Array, depth: int) -> Array:
    frequencies = (10000.0 ** -(numpy.arange(0, depth, 2) / depth)).astype(numpy.float32)
    return positions.astype(np.float32)[:, None] * frequencies
