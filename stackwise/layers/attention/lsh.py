"""Self-attention among the positions that hash alike, as in the Reformer (Kitaev et al., 2020)."""

from collections.abc import Sequence
from functools import partial
from typing import cast

from stackwise import fastmath, shapes
from stackwise.base.modes import Mode
from stackwise.base.stack import as_items
from stackwise.config import configurable
from stackwise.fastmath import kernels, random
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Function, Key, Tree
from stackwise.layers.attention.efficient.overrides import built_in, overridden
from stackwise.layers.attention.hashing import bucket_factors, default_bucket_factors, hash_vecs
from stackwise.layers.attention.memory import Memory
from stackwise.layers.attention.projections import Heads
from stackwise.layers.attention.self_attention import (
    DEFAULT_MEMORY_SIZE,
    SparseSelfAttention,
    Window,
)
from stackwise.validation import require_size


class HashedAttention(SparseSelfAttention):
    """Attention among the positions that share a bucket, however its queries and values are made.

    `LSHSelfAttention` describes it.
    """

    _n_unmasked_inputs = 1

    def _set_hashing(
        self,
        causal: bool,
        window: Window,
        n_hashes: int,
        n_buckets: int | Sequence[int] | None,
        max_length: int | None,
        memory_size: int | None,
        n_to_drop: int | None,
    ) -> None:
        require_size("chunk_len", cast(int, window.chunk_len))
        size = memory_size or DEFAULT_MEMORY_SIZE
        self._set_pattern(
            causal, window.checked(), Memory(size, n_to_drop and min(n_to_drop, size))
        )
        self._n_hashes, self._n_buckets = require_size("n_hashes", n_hashes), n_buckets
        self._factors = None if n_buckets is None else bucket_factors(n_buckets)
        self._max_length = self._max_length_for_buckets = max_length
        self._predict_length = size  # Sets the number of buckets, even if the memory is resized.

    @built_in
    def hash_vectors(self, vecs: Array, rng: Key, mask: Array = None) -> Array:
        """Maps one head's queries, `[length, d_qk]`, to their buckets, `[n_hashes * length]`.

        Round `r` adds `r` times the number of buckets, so that sorting keeps the rounds apart. With
        a mask, padding has one more bucket, the last, which keeps it out of the others' chunks.
        """
        return np.reshape(self._hashed(vecs, rng, mask), (-1,))

    def _hashed(self, vectors: Array, key: Key, mask: Array = None) -> Array:
        """Is `hash_vectors` with any leading axes; returns `[..., n_hashes, length]`."""
        length = self._predict_length if self._is_incremental else vectors.shape[-2]
        factors = self._factors or default_bucket_factors(length, cast(int, self._chunk_len))
        buckets, n_buckets = hash_vecs(vectors, factors, self._n_hashes, key)
        if mask is not None:
            buckets = np.where(mask[..., None, :] != 0, buckets, n_buckets)
            n_buckets += 1
        return buckets + n_buckets * np.arange(self._n_hashes, dtype=np.int32)[:, None]

    def _buckets(self, vectors: Array, is_real: Array = None, key: Key | None = None) -> Array:
        """Returns the buckets of each row, `[rows, n_hashes, length]`; by default for this call."""
        if key is None:
            key = random.fold_in(self.rng, 2) if self.mode == "train" else random.get_prng(0)
        arrays = [vectors]
        if self.n_in > self._n_unmasked_inputs:
            arrays.append(np.ones(vectors.shape[:2], bool) if is_real is None else is_real)
        if not overridden(self, "hash_vectors"):
            return self._in_groups(lambda x, *mask: self._hashed(x, key, *mask), *arrays)

        def of_row(x: Array, *mask: Array) -> Array:
            buckets = self.hash_vectors(x, key, *mask)
            return np.reshape(buckets, (self._n_hashes, x.shape[0])).astype(np.int32)

        return self._map_rows(of_row, self._heads.n_parallel_heads, *arrays)

    def _blank_state(self, inputs: Tree) -> Tree:
        if self._is_incremental:
            return super()._blank_state(inputs)
        batch_size, length, _ = inputs[0].shape
        return self._blank_record(batch_size, self._max_length or length)

    def _attend_to_sequence(
        self, queries: Array, keys: Array, values: Array, positions: Array
    ) -> Array:
        record = self._chosen(self._as_record(self._buckets(queries, positions >= 0)))
        return self._attend_as_recorded(record, queries, values, positions)

    def _as_record(self, buckets: Array) -> Array:
        """Returns the buckets as the state has them, padded to `max_length_for_buckets`."""
        n_rows, _, length = buckets.shape
        n_spare = self._n_hashes * max(0, (self._max_length or 0) - length)
        return np.pad(np.reshape(buckets, (n_rows, -1)), [(0, 0), (0, n_spare)])

    def _attend_as_recorded(
        self, record: Array, queries: Array, values: Array, positions: Array
    ) -> Array:
        attend = partial(self._attend_by_bucket, self._attend_fn(self._causal))
        buckets = record[:, : self._n_hashes * queries.shape[1]]
        return self._in_groups(attend, queries, values, positions, buckets)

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

    def _visibility_fn(self, keys: Array, hash_key: Key | None = None) -> Function:
        memory = self._memory
        n_to_see = self._n_hashes * cast(int, self._chunk_len) * (1 + self._window.n_chunks_before)
        if n_to_see >= memory.size:
            return lambda position, positions: positions >= 0
        buckets = np.swapaxes(self._buckets(keys, key=hash_key), 1, 2)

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
            by_round = np.where(is_filled, self._buckets(keys), 0)
            buckets = np.reshape(by_round, buckets.shape)
        return buckets, np.broadcast_to(n_filled, buckets.shape[:1]), hash_keys

    def _blank_record(self, batch_size: int, length: int) -> tuple[Array, Array]:
        """Returns zeros in the shapes of the state `(buckets, key)`."""
        n_rows = batch_size * self._heads.n_heads
        buckets = np.zeros((n_rows, self._n_hashes * length), np.int32)
        return buckets, np.zeros((n_rows, 2), np.uint32)


@configurable("trax.layers", denylist=["mode"])
class LSHSelfAttention(HashedAttention):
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

    `layers.attention.efficient` describes the weights and the other arguments. A subclass may
    also override `hash_vectors`. One that overrides `forward_unbatched` can predict only if it
    overrides `_incremental_forward_unbatched` too.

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
        dropouts, loops = (attention_dropout, output_dropout), (use_python_loop, use_reference_code)
        super().__init__(1, heads, masked, *dropouts, mode, *loops)
        window = Window(chunk_len, n_chunks_before, n_chunks_after)
        lengths = max_length_for_buckets, predict_mem_len, predict_drop_len
        self._set_hashing(causal, window, n_hashes, n_buckets, *lengths)

    @built_in
    def create_state_unbatched(self, input_signature: shapes.Signature, rng: Key) -> Tree:
        """Returns `(buckets, key)`, and in predict mode `(buckets, their number, key)`."""
        if self._is_incremental:
            buckets = np.zeros(self._n_hashes * self._memory.size, np.int32)
            return buckets, np.zeros((), np.int32), rng
        length = self._max_length or as_items(input_signature)[0].shape[0]
        return np.zeros(self._n_hashes * length, np.int32), rng

    @built_in
    def forward_unbatched(  # type: ignore[override]
        self,
        x: Array,
        mask: Array = None,
        *,
        weights: Tree,
        state: Tree,
        rng: Key,
        update_state: bool,
    ) -> tuple[Array, Tree]:
        """Returns one head's output for one example, `[length, depth]`, and its new state.

        Without `update_state`, the buckets are those in `state`.
        """
        (record, key), hash_key = state, None
        with self._one_head(weights, rng, x, x, mask) as (arrays, output_of):
            queries, _, values, positions = arrays
            if update_state:
                if overridden(self, "create_state_unbatched"):  # Its key is meant to count.
                    key, hash_key = random.split(key)
                record = self._as_record(self._buckets(queries, positions >= 0, hash_key))[0]
            results = self._attend_as_recorded(record[None], queries, values, positions)
            return output_of(results), (record, key)

    @built_in
    def _incremental_forward_unbatched(  # type: ignore[override]
        self,
        x: Array,
        mask: Array = None,
        *,
        q_start: Array,
        q_len: int,
        weights: Tree,
        state: Tree,
        rng: Key,
        update_state: bool,
    ) -> tuple[Array, Tree]:
        """Hashes the whole memory again, and so leaves the state as it is."""
        key = state[-1] if overridden(self, "create_state_unbatched") else None
        visibility_fn = partial(self._visibility_fn, hash_key=key)
        return self._continue_one_head(x, mask, q_start, q_len, weights, rng, visibility_fn), state


def _rows_at(x: Array, indices: Array) -> Array:
    """Maps `[rows, length, depth]` and `[rows, n]` to `[rows, n, depth]`."""
    n_rows, length, depth = x.shape
    offsets = length * np.arange(n_rows, dtype=np.int32)[:, None]
    return np.take(np.reshape(x, (-1, depth)), indices + offsets, axis=0, mode="clip")
