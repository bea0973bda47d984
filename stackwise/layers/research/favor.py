"""FAVOR (Choromanski et al., 2020): attention whose time and memory are linear in the length.

Query `i` gives key `j` a weight proportional to `phi(q[i]) @ phi(k[j])`, where `phi(x)` is
`relu(x) + numerical_stabilizer`. So the sum over the keys can be taken once, for all queries.
"""

from stackwise.base import Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK, declare
from stackwise.config import configurable
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.activation_fns import relu
from stackwise.layers.attention.heads import require_whole_heads
from stackwise.layers.attention.multi_head import ConfigurableAttention
from stackwise.layers.core import Dense
from stackwise.layers.research.sparse_dense import require_same_batch

_CHUNK_LENGTH = 64


def _features(queries: Array, keys: Array, values: Array, stabilizer: float) -> Tree:
    """Applies `phi`, and gives the values a last column of ones, which adds up the weights."""
    values = np.concatenate([values, np.ones_like(values[..., :1])], axis=-1)
    return relu(queries) + stabilizer, relu(keys) + stabilizer, values


def _normalized(sums: Array) -> Array:
    """Divides by the last column. A query that sees no key gets zeros."""
    totals = sums[..., -1:]
    return sums[..., :-1] / np.where(totals == 0, 1.0, totals)


def _transposed(x: Array) -> Array:
    return np.swapaxes(x, -1, -2)


@configurable("trax.layers", denylist=["mode"])
class FavorAttention(Layer):
    """Linear attention, from `(queries, keys, values, mask)` to `(result, mask)`.

    The arrays are `[batch * n_heads, length, depth]`. The mask is `[batch, length]`, or that of
    `PaddingMask`. All modes compute the same. The approximate softmax is not supported, so only
    `n_heads` and `numerical_stabilizer` have an effect.
    """

    traits = STOCK.replace(state="fixed")

    def __init__(
        self,
        d_feature: int = 4,
        n_heads: int = 1,
        n_random_features: int = 256,
        numerical_stabilizer: float = 0.001,
        use_approximate_softmax: bool = False,
        scale_by_norm: bool = True,
        normalize_data: bool = False,
        epsilon: float = 0.0001,
        mode: Mode = "train",
    ) -> None:
        if use_approximate_softmax:
            raise NotImplementedError(
                "Favor's use_approximate_softmax=True is not supported in Stackwise. Leave it out "
                "to get ReLU features, or use `Attention` for the exact softmax."
            )
        super().__init__(n_in=4, n_out=2)
        self._n_heads, self._stabilizer = n_heads, numerical_stabilizer
        self.mode = checked_mode(mode)

    def forward(self, inputs: Tree) -> Tree:
        queries, keys, values, mask = inputs
        n_rows, length, _ = keys.shape
        if mask.size * self._n_heads != n_rows * length:
            raise ValueError(
                f"With n_heads={self._n_heads}, keys of the shape {keys.shape} need a mask with "
                f"one entry for each example and position; got {mask.shape}. Use `PaddingMask`."
            )
        is_seen = np.repeat(np.reshape(mask != 0, (-1, length, 1)), self._n_heads, axis=0)
        queries, keys, values = _features(queries, keys, values, self._stabilizer)
        sums = kernels.matmul(_transposed(np.where(is_seen, keys, 0.0)), values)
        return _normalized(kernels.matmul(queries, sums)), mask


@configurable("trax.layers", denylist=["mode"])
class CausalFavorAttention(Layer):
    """Linear attention in which a position sees itself and earlier ones.

    It maps `(queries, keys, values)`, each `[batch, length, depth]`, to the values' shape. In
    predict mode each call continues the sequence, which may have any length. The state is then the
    sum so far of `outer(phi(key), [*value, 1])`.
    """

    traits = STOCK.replace(state="cache")

    def __init__(self, numerical_stabilizer: float = 0.001, mode: Mode = "train") -> None:
        super().__init__(n_in=3)
        self._stabilizer, self.mode = numerical_stabilizer, checked_mode(mode)

    def forward(self, inputs: Tree) -> Array:
        """Takes running sums from chunk to chunk, and compares all pairs only within a chunk."""
        queries, keys, values = inputs
        n_rows, length, depth = values.shape
        q, k, v = map(_in_chunks, _features(queries, keys, values, self._stabilizer))
        of_chunks = kernels.matmul(_transposed(k), v)
        running = np.cumsum(np.concatenate([self._past(of_chunks), of_chunks], axis=1), axis=1)
        if self.mode == "predict":
            self.state = running[:, -1]
        positions = np.arange(q.shape[2])
        weights = np.where(positions[:, None] >= positions, kernels.matmul(q, _transposed(k)), 0.0)
        sums = kernels.matmul(q, running[:, :-1]) + kernels.matmul(weights, v)
        return _normalized(np.reshape(sums, (n_rows, -1, depth + 1))[:, :length])

    def _past(self, of_chunks: Array) -> Array:
        """Returns the sums of earlier calls, in the shape of one chunk's."""
        if self.mode != "predict" or is_empty(self.state):
            return np.zeros_like(of_chunks[:, :1])
        require_same_batch(self.state, of_chunks)
        return self.state[:, None]


def _in_chunks(x: Array) -> Array:
    """Maps `[rows, length, depth]` to `[rows, n_chunks, size, depth]`, filled up with zeros."""
    n_rows, length, depth = x.shape
    size = min(length, _CHUNK_LENGTH)
    return np.reshape(np.pad(x, [(0, 0), (0, -length % size), (0, 0)]), (n_rows, -1, size, depth))


@configurable("trax.layers", denylist=["mode"])
def Favor(
    d_feature: int,
    n_heads: int = 1,
    n_random_features: int = 256,
    dropout: float = 0.0,
    numerical_stabilizer: float = 0.001,
    use_approximate_softmax: bool = False,
    scale_by_norm: int = 0,
    normalize_data: bool = False,
    epsilon: float = 0.0001,
    mode: Mode = "train",
) -> Layer:
    """Like `Attention`, but with `FavorAttention` between the projections, and no dropout."""
    core = FavorAttention(
        d_feature,
        n_heads,
        n_random_features,
        numerical_stabilizer,
        use_approximate_softmax,
        bool(scale_by_norm),
        normalize_data,
        epsilon,
        mode,
    )
    return _with_projections("Favor", core, d_feature, n_heads)


@configurable("trax.layers", denylist=["mode"])
def CausalFavor(
    d_feature: int,
    n_heads: int = 1,
    dropout: float = 0.0,
    numerical_stabilizer: float = 0.001,
    mode: Mode = "train",
) -> Layer:
    """Like `CausalAttention`, but around `CausalFavorAttention`, and with no dropout."""
    core = CausalFavorAttention(numerical_stabilizer, mode)
    return _with_projections("CausalFavor", core, d_feature, n_heads)


def _with_projections(title: str, core: Layer, d_feature: int, n_heads: int) -> Layer:
    require_whole_heads(d_feature, n_heads)
    queries, keys, values, output = (Dense(d_feature) for _ in range(4))
    return declare(ConfigurableAttention(queries, keys, values, output, core, n_heads), title=title)
