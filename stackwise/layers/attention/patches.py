"""Turns a grid of image patches into the sequence that a vision Transformer reads."""

from collections.abc import Sequence

import numpy

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.layers.initializers import RandomNormalInitializer, draw
from stackwise.validation import require_sizes


@configurable("trax.layers")
class PatchSequence(Layer):
    """Maps patches `[batch, rows, columns, depth]` to `[batch, 1 + rows * columns, depth]`.

    It puts a learnt class token first, and adds a learnt vector for each position. The weights are
    that token, `[depth]`, and those vectors, `[1 + grid[0] * grid[1], depth]`. For patches in
    another grid, the vectors are resized as by PyTorch's bicubic `interpolate`.

    Args:
        grid: The numbers of rows and of columns that have vectors.
    """

    traits = STOCK
    weight_names = ("class_token", "positions")

    def __init__(self, grid: Sequence[int]) -> None:
        super().__init__()
        self._n_rows, self._n_columns = require_sizes("grid", grid)

    def forward(self, patches: Array) -> Array:
        if len(patches.shape) != 4:
            raise ValueError(f"Expected [batch, rows, columns, depth]; got {patches.shape}.")
        batch, n_rows, n_columns, depth = patches.shape
        token, positions = self.weights
        grid = np.reshape(positions[1:], (self._n_rows, self._n_columns, depth))
        if (n_rows, n_columns) != (self._n_rows, self._n_columns):
            grid = np.einsum("ri,ijd->rjd", _bicubic(self._n_rows, n_rows), grid)
            grid = np.einsum("cj,rjd->rcd", _bicubic(self._n_columns, n_columns), grid)
        first = np.broadcast_to(token + positions[0], (batch, 1, depth))
        others = np.reshape(patches + grid, (batch, n_rows * n_columns, depth))
        return np.concatenate([first, others], axis=1)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        length, depth = 1 + self._n_rows * self._n_columns, input_signature.shape[-1]
        positions = draw(RandomNormalInitializer(0.02), (length, depth), self.rng)
        self.weights = (np.zeros(depth, np.float32), positions)


def _bicubic(n_old: int, n_new: int) -> numpy.ndarray:
    """Returns the matrix `[n_new, n_old]` that resizes an axis by Keys' cubic convolution.

    Each new cell mixes the four old ones nearest to its centre. Beyond the ends, the last repeats.
    """
    a = -0.75  # The kernel's slope at distance 1. Pillow and JAX have -0.5.
    centres = (numpy.arange(n_new)[:, None] + 0.5) * n_old / n_new - 0.5
    nearest = numpy.floor(centres).astype(int) + numpy.arange(-1, 3)
    d = abs(nearest - centres)
    shares = numpy.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2)
    one_hot = numpy.eye(n_old)[nearest.clip(0, n_old - 1)]
    return numpy.asarray(numpy.einsum("nk,nko->no", shares, one_hot), numpy.float32)
