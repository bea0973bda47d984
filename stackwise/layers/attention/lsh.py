"""Self-attention among the positions that hash alike, as in the Reformer (Kitaev et al., 2020)."""

import math
from collections.abc import Sequence

from stackwise import fastmath, shapes
from stackwise.base.modes import Mode
from stackwise.base.stack import as_items
from stackwise.config import configurable
from stackwise.fastmath import kernels, random
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Function, Tree
from stackwise.layers.attention.hashing import bucket_factors, default_bucket_factors, hash_vecs
from stackwise.layers.attention.memory import Memory
from stackwise.layers.attention.projections import Heads
from stackwise.layers.attention.self_attention import (
    DEFAULT_MEMORY_SIZE,
    SparseSelfAttention,
    Window,
)
from stackwise.layers.reversible.choices import ChoosingLayer
from stackwise.layers.validation import require_size


@configurable("trax.layers", denylist=["mode"])
class LSHSelfAttention(SparseSelfAttention, ChoosingLayer):
    """Self-attention among similar positions, from `x` or `(x, mask)` to `[batch, length, depth]`.

    The keys are the queries, `length_normalized`, and a position sees itself only if it may see
    nothing else. Each of `n_hashes` rounds sorts the positions by bucket and attends within chunks
    of that order; a round's weight is its share of the softmax's denominator. Training draws new
    hash functions from each call's key, and the other modes always use the same ones.

    The state is `(buckets, key)`, with a row for each head of each example. It keeps the shapes
    that `init` gave it, so it records the last call whose inputs had those sizes.

    Predict mode cannot sort, because the later positions are unknown. There a position sees up to
    `n_hashes * chunk_len * (1 + n_chunks_before)` earlier ones: first those that share one of its
    buckets, then the latest. That agrees with the other modes if the sequence fits the memory and
    each round shows every position equally often: when the sequence is one chunk, or is
    `1 + n_chunks_before` chunks with one round and no `n_chunks_after`.

    `layers.attention.efficient` describes the weights and the other arguments.

    Args:
        share_qk: No effect.
        causal: Whether later positions are hidden. Only then does predict mode remember.
        chunk_len: The number of positions in a chunk. The length need not be a multiple.
        n_chunks_before: How many chunks before its own a position sees, wrapping around.
        n_chunks_after: How many after its own.
        n_hashes: The number of rounds. More rounds miss fewer keys.
        n_buckets: See `hash_vecs`; by default about two for each chunk.
        predict_mem_len: The number of positions that predict mode remembers.
        predict_drop_len: How many of the oldest it forgets when full.
        max_length_for_buckets: If given, the state has room for the buckets of this length.
        bias: Whether the queries and values have biases.
    """

    def __init__(
        self,
        n_heads: int = 2,
        d_qk: int = 64,
        d_v: int = 64,
        share_qk: object = "unused",
        causal: bool = False,
        masked: bool = False,
        chunk_len: int = 128,
        n_chunks_before: int = 1,
        n_chunks_after: int = 0,
        n_hashes: int = 1,
        n_buckets: int | Sequence[int] | None = None,
        mode: Mode = "train",
        predict_mem_len: int | None = 2048,
        predict_drop_len: int | None = 256,
        attention_dropout: float = 0.0,
        output_dropout: float = 0.0,
        max_length_for_buckets: int | None = None,
        bias: bool = False,
        n_parallel_heads: int | None = 1,
        use_python_loop: bool = False,
        use_reference_code: bool = False,
    ) -> None:
        heads = Heads(n_heads, d_qk, d_v, n_parallel_heads, share_qk=True, bias=bias)
        super().__init__(2 if masked else 1, heads, attention_dropout, output_dropout, mode)
        self._causal = causal
        self._chunk_len = require_size("chunk_len", chunk_len)
        self._window = Window(chunk_len, n_chunks_before, n_chunks_after).checked()
        self._n_hashes = require_size("n_hashes", n_hashes)
        self._factors = None if n_buckets is None else bucket_factors(n_buckets)
        self._max_length = max_length_for_buckets
        size = predict_mem_len or DEFAULT_MEMORY_SIZE
        self._memory = Memory(size, predict_drop_len and min(predict_drop_len, size))
        self._predict_length = size  # Sets the number of buckets, even if the memory is resized.

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        super().init_weights_and_state(input_signature)
        if not self._is_predicting:
            batch_size, length, _ = as_items(input_signature)[0].shape
            self.state = self._blank_record(batch_size, self._max_length or length)

    def _attend_to_sequence(
        self, queries: Array, keys: Array, values: Array, positions: Array
    ) -> Array:
        n_rows, length, _ = queries.shape
        buckets = np.reshape(self._buckets(queries, length, positions), (n_rows, -1))
        # The state records the buckets, padded to `max_length_for_buckets`, for a reverse pass.
        n_spare = self._n_hashes * max(0, (self._max_length or 0) - length)
        recorded = self._chosen(np.pad(buckets, [(0, 0), (0, n_spare)]))
        buckets = recorded[:, : buckets.shape[1]]
        attend = self._attend_fn(self._causal)
        return self._heads.map(
            lambda *arrays: self._attend_by_bucket(attend, *arrays),
            queries,
            values,
            positions,
            buckets,
        )

    def _attend_by_bucket(
        self, attend: Function, queries: Array, values: Array, positions: Array, buckets: Array
    ) -> Array:
        """Sorts the positions by bucket, attends within chunks, and combines the rounds.

        All rounds run as one sequence: `buckets` is `[rows, n_hashes * length]`.
        """
        n_rows, length, _ = queries.shape
        indices = np.broadcast_to(np.arange(buckets.shape[1], dtype=np.int32), buckets.shape)
        _, order = fastmath.sort_key_val(buckets, indices)
        _, original_order = fastmath.sort_key_val(order, indices)
        sorted_positions = order % length
        results, log_totals = attend(
            _rows_at(queries, sorted_positions),
            v=_rows_at(values, sorted_positions),
            q_info=sorted_positions,
            kv_info=np.take_along_axis(positions, sorted_positions, 1),
            **self._window.options(length),
        )

        def by_round(x: Array) -> Array:
            return np.reshape(_rows_at(x, original_order), (n_rows, self._n_hashes, length, -1))

        shares = kernels.softmax(by_round(log_totals[..., None]), axis=1)
        return np.sum(shares * by_round(results), axis=1)

    def _buckets(self, vectors: Array, typical_length: int, positions: Array = None) -> Array:
        """Returns the buckets, `[rows, n_hashes, length]`.

        Each round has higher numbers than the one before, so that sorting keeps the rounds apart.
        `typical_length` sets the default number of buckets.
        """
        factors = self._factors or default_bucket_factors(typical_length, self._chunk_len)
        key = random.fold_in(self.rng, 2) if self.mode == "train" else random.get_prng(0)
        buckets = self._heads.map(lambda x: hash_vecs(x, factors, self._n_hashes, key)[0], vectors)
        n_buckets = math.prod(factors)
        if self.n_in == 2:  # Padding gets a last bucket of its own, to keep it out of the chunks.
            if positions is not None:
                buckets = np.where(positions[:, None] < 0, n_buckets, buckets)
            n_buckets += 1
        return buckets + n_buckets * np.arange(self._n_hashes, dtype=np.int32)[:, None]

    def _visibility_fn(self, keys: Array) -> Function:
        memory = self._memory
        n_to_see = self._n_hashes * self._chunk_len * (1 + self._window.n_chunks_before)
        if n_to_see >= memory.size:
            return lambda position, positions: positions >= 0
        buckets = np.swapaxes(self._buckets(keys, self._predict_length), 1, 2)

        def is_among_the_best(position: Array, positions: Array) -> Array:
            query_buckets = fastmath.dynamic_slice_in_dim(buckets, position, 1, 1)
            is_similar = np.any(memory.content_at(position, buckets) == query_buckets, axis=-1)
            # Keys that share a bucket with the query rank first; after that, later keys do.
            rank = np.where(is_similar, positions + keys.shape[1], positions)
            rank = np.where((positions >= 0) & (positions <= position), rank, -1)
            return rank >= fastmath.top_k(rank, n_to_see)[0][:, -1:]

        return is_among_the_best

    def _extra_state(self, batch_size: int, n_filled: Array, keys: Array = None) -> Tree:
        """Returns the remembered keys' buckets, the number of those keys, and blank random keys."""
        buckets, hash_keys = self._blank_record(batch_size, self._memory.size)
        if keys is not None:
            is_filled = np.arange(self._memory.size) < n_filled
            by_round = np.where(is_filled, self._buckets(keys, self._predict_length), 0)
            buckets = np.reshape(by_round, buckets.shape)
        return buckets, np.broadcast_to(n_filled, buckets.shape[:1]), hash_keys

    def _blank_record(self, batch_size: int, length: int) -> tuple[Array, Array]:
        """Returns zeros in the shapes of the state `(buckets, key)`."""
        n_rows = batch_size * self._heads.n_heads
        buckets = np.zeros((n_rows, self._n_hashes * length), np.int32)
        return buckets, np.zeros((n_rows, 2), np.uint32)


def _rows_at(x: Array, indices: Array) -> Array:
    """Maps `[rows, length, depth]` and `[rows, n]` to `[rows, n, depth]`."""
    n_rows, length, depth = x.shape
    offsets = length * np.arange(n_rows, dtype=np.int32)[:, None]
    return np.take(np.reshape(x, (-1, depth)), indices + offsets, axis=0, mode="clip")
