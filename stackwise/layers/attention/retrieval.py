"""Attention over the nearest rows of a large table."""

import math
import os
from typing import TypeAlias

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.binding import current_binding
from stackwise.base.initialising import init_sublayer
from stackwise.base.traits import STOCK, Traits
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.core import Dense
from stackwise.storage import local_path
from stackwise.validation import require_size

ArrayOrFile: TypeAlias = Array | str | os.PathLike[str]


@configurable("trax.layers")
class MemoryAttention(Layer):
    """Lets chosen positions read a table: `(x, positions[, documents])` to `(y, ids, weights)`.

    The vectors of `x`, `[batch, length, d_feature]`, at `positions`, `[batch, n]`, pass through a
    `Dense` and become queries. Each query takes the `k` rows with the greatest `query . key`, and
    sums their values, weighted by the softmax of `query . key / sqrt(d_key)`. The sums pass through
    another `Dense`, and are added to `x` at those positions to give `y`. A position outside `x`,
    such as -1, is padding.

    `ids` and `weights` are `[batch, n, k]`, best first, with -1 and 0 where there is no row.

    The table is the weights of the sublayer `MemoryTable`. They are frozen; see `unfreeze`. Divide
    them among devices with `distributed.ShardFirstAxis('*MemoryTable')`, so that each device scores
    only its own rows. The search is fastest if `n_rows` is a multiple of a large power of two.

    Args:
        d_feature: The depth of `x`.
        keys: `[n_rows, d_key]`, or a .npy file of that.
        values: `[n_rows, d_value]`, likewise.
        k: The number of rows that a query takes.
        documents: The document of each row, `[n_rows]` integers. If given, a third input `[batch]`
            names each example's document, and the example cannot take that document's rows.
    """

    traits = STOCK

    def __init__(
        self,
        d_feature: int,
        keys: ArrayOrFile,
        values: ArrayOrFile,
        k: int = 32,
        *,
        documents: ArrayOrFile = None,
    ) -> None:
        super().__init__(2 if documents is None else 3, 3)
        table = _MemoryTable(_loaded(keys), _loaded(values), _loaded(documents), k)
        d_key = table.arrays[0].shape[1]
        self._sublayers = [Dense(d_key), table, Dense(d_feature, use_bias=False)]

    def forward(self, inputs: Tree) -> Tree:
        x, positions, *documents = inputs
        if len(x.shape) != 3 or len(positions.shape) != 2 or "int" not in str(positions.dtype):
            raise ValueError(
                "Expected x [batch, length, d_feature] and integer positions [batch, n]; got "
                f"{shapes.describe((x, positions))}."
            )
        to_queries, table, to_features = self.sublayers
        one_hot_positions = (positions[..., None] == np.arange(x.shape[1])).astype(x.dtype)
        clipped = np.clip(positions, 0, x.shape[1] - 1)
        queries = to_queries(np.take_along_axis(x, clipped[..., None], axis=1))
        is_query = clipped == positions  # False at padding.
        results, ids, weights = table((queries, is_query, *documents))
        return x + np.einsum("bnl,bnd->bld", one_hot_positions, to_features(results)), ids, weights

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        x, positions, *documents = input_signature
        to_queries, table, to_features = self.sublayers
        queries = init_sublayer(to_queries, x.replace(shape=(*positions.shape, x.shape[-1])))
        results, _, _ = init_sublayer(table, (queries, positions.replace(dtype=bool), *documents))
        init_sublayer(to_features, results)


def _loaded(array: ArrayOrFile) -> Array:
    if isinstance(array, (str, os.PathLike)):
        return numpy.load(local_path(array, "A memory table"), mmap_mode="r")
    return array


class _MemoryTable(Layer):
    """Maps `(queries, is_query[, documents])` to `(results, ids, weights)`."""

    traits = Traits(state="fixed", starts_frozen=True)
    weight_names = ("keys", "values")

    def __init__(self, keys: Array, values: Array, documents: Array, k: int) -> None:
        super().__init__(2 if documents is None else 3, 3, "MemoryTable")
        sizes = [numpy.shape(x) for x in (keys, values, documents) if x is not None]
        ranks, expected_ranks = [len(shape) for shape in sizes], [2, 2, 1][: len(sizes)]
        if ranks != expected_ranks or len({shape[0] for shape in sizes}) > 1:
            raise ArgumentError(f"keys, values and documents need the same rows; got {sizes}.")
        if require_size("k", k) > len(keys):
            raise ArgumentError(f"k={k} is more than the table's {len(keys)} rows. Lower it.")
        self.arrays, self._documents, self._k = (keys, values), documents, k
        self.own_weights.is_frozen = True

    def forward(self, inputs: Tree) -> Tree:
        queries, is_query, *documents = inputs
        keys, values = self.weights
        scores = fastmath.stop_gradient(np.einsum("bnd,rd->bnr", queries, keys))
        if documents:
            scores = np.where(np.reshape(documents[0], (-1, 1, 1)) == self.state, -np.inf, scores)
        best, ids = self._top_k(scores)
        is_found = (best != -np.inf) & is_query[..., None]
        found_keys, found_values = (np.take(x, ids, axis=0, mode="clip") for x in (keys, values))
        logits = np.einsum("bnd,bnkd->bnk", queries, found_keys) / math.sqrt(keys.shape[1])
        weights = np.where(is_found, kernels.softmax(np.where(is_found, logits, -1e30)), 0.0)
        return (
            np.einsum("bnk,bnkd->bnd", weights, found_values),
            np.where(is_found, ids, -1),
            weights,
        )

    def _top_k(self, scores: Array) -> tuple[Array, Array]:
        """Returns the `k` best scores of each query, and their rows.

        It searches only the `k` blocks with the greatest maxima, which must hold the best `k` rows.
        XLA would gather the whole input of `top_k` on one device, but it computes maxima per shard.
        """
        batch, n, n_rows = scores.shape
        size = math.gcd(n_rows, 2 ** int(math.log2(n_rows / self._k) / 2))
        blocks = np.reshape(scores, (batch, n, n_rows // size, size))
        _, chosen = fastmath.top_k(np.max(blocks, axis=-1), self._k)
        candidates = np.take_along_axis(blocks, chosen[..., None], axis=2)
        best, places = fastmath.top_k(np.reshape(candidates, (batch, n, self._k * size)), self._k)
        return best, np.take_along_axis(chosen, places // size, axis=-1) * size + places % size

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        binding = current_binding()
        is_placed_later = binding and binding.init and binding.init.place
        # A table that will be sharded stays on the host until then, never whole on one device.
        library = numpy if is_placed_later else np
        self.weights = tuple(library.asarray(x, numpy.float32) for x in self.arrays)
        if self._documents is not None:
            self.state = np.asarray(self._documents, np.int32)
