"""The weights of attention that keeps a set of matrices for each head."""

import dataclasses

from stackwise import fastmath
from stackwise.fastmath import numpy as np
from stackwise.fastmath.settings import in_compute_dtype
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.attention.chunks import length_normalized
from stackwise.layers.initializers import DEFAULT_KERNEL, draw
from stackwise.validation import require_size


@dataclasses.dataclass(frozen=True)
class Heads:
    """Projects `[batch, length, depth]` into heads, `[batch * n_heads, length, d]`, and back.

    The weights are `(w_q, w_k, w_v, w_o, b_q, b_k, b_v)`, each with the heads on its first axis.
    With `share_qk` there is no `w_k` or `b_k`, and without `bias` no `b_*`.
    """

    n_heads: int
    d_qk: int
    d_v: int
    n_parallel_heads: int | None
    share_qk: bool = False
    bias: bool = False

    def __post_init__(self) -> None:
        for name in ("n_heads", "d_qk", "d_v"):
            require_size(name, getattr(self, name))
        require_size("n_parallel_heads", self.n_parallel_heads or 1)

    def draw_weights(self, d_input: int, d_source: int, rng: Key) -> tuple[Array, ...]:
        """Returns weights for queries from vectors of depth `d_input`, and keys from `d_source`."""
        shapes = [(d_input, self.d_qk), (d_source, self.d_qk), (d_source, self.d_v)]
        if self.share_qk:
            del shapes[1]

        def matrices(depth: int, d_head: int, key: Key) -> Array:
            # Drawn as one matrix for all heads, so that the scale is that of a `Dense`.
            joined = draw(DEFAULT_KERNEL, (depth, self.n_heads * d_head), key)
            return np.swapaxes(np.reshape(joined, (depth, self.n_heads, d_head)), 0, 1)

        output_key, *keys = fastmath.random.split(rng, 1 + len(shapes))
        input_matrices = [matrices(*shape, key) for shape, key in zip(shapes, keys, strict=True)]
        w_o = np.swapaxes(matrices(d_input, self.d_v, output_key), 1, 2)
        biases = [np.zeros((self.n_heads, d_head), np.float32) for _, d_head in shapes]
        if self.bias:
            return (*input_matrices, w_o, *biases)
        return (*input_matrices, w_o)

    def project(self, weights: Tree, x: Array, source: Array) -> tuple[Array, Array, Array]:
        """Returns the queries for `x`, and the keys and values for `source`; see `as_keys`."""
        n_matrices = self._n_input_matrices

        def projected(vectors: Array, i: int) -> Array:
            y = _product("bld,hde->bhle", vectors, weights[i])
            if self.bias:
                biases = weights[n_matrices + 1 :]  # They follow `w_o`.
                y = y + biases[i][:, None, :]
            return np.reshape(y, (-1, *y.shape[2:]))

        keys = projected(source, 0 if self.share_qk else 1)
        return projected(x, 0), keys, projected(source, n_matrices - 1)

    def as_keys(self, keys: Array) -> Array:
        """Returns projected keys as the scores need them: normalized, if they are the queries."""
        return length_normalized(keys) if self.share_qk else keys

    def combine(self, weights: Tree, results: Array) -> Array:
        """Projects the result of each head by `w_o`, and adds up the heads."""
        results = np.reshape(results, (-1, self.n_heads, *results.shape[1:]))
        return _product("bhle,hed->bld", results, weights[self._n_input_matrices])

    def key_positions(self, source: Array, mask: Array = None) -> Array:
        """Returns each key's position, or -1 where `mask` is false: `[batch * n_heads, length]`."""
        batch, length, _ = source.shape
        positions = np.broadcast_to(np.arange(length, dtype=np.int32), (batch, length))
        if mask is not None:
            positions = np.where(mask != 0, positions, -1)
        return np.repeat(positions, self.n_heads, axis=0)

    @property
    def matrix_axes(self) -> tuple[str, ...]:
        """Makes one matrix of each projection's heads, as a `Dense` would hold it."""
        return ("oio",) * self._n_input_matrices + ("iio",)

    @property
    def _n_input_matrices(self) -> int:
        return 2 if self.share_qk else 3


def _product(axes: str, x: Array, w: Array) -> Array:
    return in_compute_dtype(lambda x, w: np.einsum(axes, x, w), x, w)
