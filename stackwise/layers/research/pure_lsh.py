"""LSH attention without projections of its own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.stack import as_items
from stackwise.base.traits import Traits
from stackwise.config import configurable
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.attention.efficient.gradients import outputs_and_gradients, run_apart
from stackwise.layers.attention.efficient.headwise import PER_HEAD_METHODS
from stackwise.layers.attention.efficient.overrides import built_in, overridden
from stackwise.layers.attention.heads import heads_as_rows, rows_as_heads
from stackwise.layers.attention.lsh import HashedAttention
from stackwise.layers.attention.memory import Memory
from stackwise.layers.attention.projections import Heads
from stackwise.layers.attention.self_attention import Window
from stackwise.layers.reversible.choices import ChoosingLayer, replaying
from stackwise.validation import require_size


class _Core(Layer):
    """Attention without weights, between projections that other layers hold."""

    repeats_itself = False  # A reverse pass calls it like any layer.

    @built_in
    def forward_and_or_backward(
        self,
        inputs: Tree,
        state: Tree,
        rng: Key | None,
        output_grad: Array = None,
        compute_output: bool = True,
        update_state: bool = True,
    ) -> tuple[Array, Tree, Tree]:
        """Is that of `EfficientAttentionBase`, without the weights and their gradient."""
        apply = partial(
            run_apart, self, self.forward, state=state, rng=rng, update_state=update_state
        )
        return outputs_and_gradients(apply, inputs, (), output_grad, compute_output, update_state)[
            :3
        ]

    def _refuse_overrides(self, *names: str) -> None:
        if replaced := overridden(self, "forward_and_or_backward", *names):
            raise NotImplementedError(
                f"{type(self).__name__} overrides `{replaced[0]}`, which this layer never calls. "
                "Override `forward`, or subclass `LSHSelfAttention`."
            )


@configurable("trax.layers", denylist=["mode"])
class PureLSHSelfAttention(_Core, HashedAttention):  # type: ignore[misc]
    """`LSHSelfAttention` between its projections, from `(qk, v)` or `(qk, v, mask)` to `v`'s shape.

    `qk` and `v` are `[batch * n_heads, length, depth]`, as `SplitIntoHeads` gives them, and the
    mask is `[batch, length]`. It has no weights. The arguments and the state are those of
    `LSHSelfAttention`, but `d_qk`, `d_v`, `bias` and `output_dropout` have no effect. A subclass
    may override `hash_vectors`.
    """

    _n_unmasked_inputs = 2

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
        heads = Heads(1, 1, 1, n_parallel_heads, share_qk=True)  # Each row is one head already.
        dropouts, loops = (attention_dropout, 0.0), (use_python_loop, use_reference_code)
        super().__init__(2, heads, masked, *dropouts, mode, *loops)
        self._n_heads, self._d_qk, self._d_v = require_size("n_heads", n_heads), d_qk, d_v
        window = Window(chunk_len, n_chunks_before, n_chunks_after)
        lengths = max_length_for_buckets, predict_mem_len, predict_drop_len
        self._set_hashing(causal, window, n_hashes, n_buckets, *lengths)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.state = self._first_state(input_signature)

    @built_in
    def forward(self, inputs: Tree) -> Array:
        self._check_call(*as_items(inputs))
        qk, v, *mask = inputs
        return self._in_heads(qk, v, *(np.repeat(x, self._n_heads, axis=0) for x in mask))

    @property
    def has_backward(self) -> bool:
        return False

    def _first_state(self, input_signature: shapes.Signature) -> Tree:
        self._check_call(*as_items(input_signature))
        qk, v, *mask = input_signature
        return self._blank_state((qk, v, *(x.replace(shape=qk.shape[:2]) for x in mask)))

    def _check_call(self, *inputs: Array) -> None:
        self._refuse_overrides("create_weights_unbatched", *PER_HEAD_METHODS)
        sizes = [tuple(x.shape) for x in inputs]
        fits = len(sizes) == self.n_in and all(len(size) == 3 for size in sizes[:2])
        if fits:
            n_rows, length, _ = sizes[0]
            mask_fits = all(size == (n_rows / self._n_heads, length) for size in sizes[2:])
            fits = mask_fits and sizes[1][:2] == (n_rows, length)
        if not fits:
            raise ValueError(
                f"Expected qk and v of [batch * {self._n_heads} heads, length, depth], and if "
                f"`masked` a mask [batch, length]; got {shapes.describe(inputs)}. "
                "`PureLSHSelfAttentionWrapper` makes them from [batch, length, depth]."
            )

    def _check_shapes(self, *inputs: Array) -> None:
        """Leaves it to `_check_call`, which sees the mask before each head has got a copy."""

    def _projected(self, x: Array, source: Array, *others: Array) -> Tree:
        values, *mask = others
        return x, source, values, self._heads.key_positions(source, *mask)


@configurable("trax.layers", denylist=["mode"])
class MixedLSHSelfAttention(_Core, ChoosingLayer):
    """Plain attention for short sequences, and `PureLSHSelfAttention` for long ones.

    It has the latter's inputs and no weights. Plain attention is `softmax(qk @ qk.T / sqrt(depth))
    @ v`: its keys are not normalized, and a position sees itself. The state is `(that of the LSH
    layer, ((), in predict mode the length so far))`.

    In predict mode the length of the whole sequence so far decides. What earlier calls gave is not
    revised, so a sequence that grows beyond `std_length` starts otherwise than in one pass.

    Args:
        std_length: The greatest length that gets plain attention; None for none.
        force_no_dropout: Whether to ignore the rates of dropout.
        **pure_lsh_implementation_kwargs: Passed to `PureLSHSelfAttention`, as the others are.
    """

    traits = Traits(state="cache", has_sized_cache=True)

    def __init__(
        self,
        n_heads: int = 1,
        d_qk: int = 64,
        d_v: int = 64,
        causal: bool = False,
        masked: bool = False,
        std_length: int | None = None,
        mode: Mode = "train",
        output_dropout: float = 0.0,
        attention_dropout: float = 0.0,
        force_no_dropout: bool = False,
        **pure_lsh_implementation_kwargs: Any,
    ) -> None:
        super().__init__(3 if masked else 2)
        self.mode, self._std_length = checked_mode(mode), std_length or 0
        # It is no sublayer, which would add an entry to the weights; this layer holds its state.
        self._lsh = lsh = PureLSHSelfAttention(
            n_heads=n_heads,
            d_qk=d_qk,
            d_v=d_v,
            causal=causal,
            masked=masked,
            mode=mode,
            output_dropout=0.0 if force_no_dropout else output_dropout,
            attention_dropout=0.0 if force_no_dropout else attention_dropout,
            **pure_lsh_implementation_kwargs,
        )
        if self._std_length > lsh._memory.size:  # Both kinds of attention read its memory.
            lsh._set_memory(Memory(self._std_length, lsh._memory.n_to_drop))

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        n_seen = np.zeros((), np.int32) if self._lsh._is_incremental else ()
        self.state = self._lsh._first_state(input_signature), ((), n_seen)

    def fit_cache_to(self, n_positions: int) -> None:
        """Sizes the next cache for a sequence of that length."""
        self._lsh.fit_cache_to(n_positions)

    def forward(self, inputs: Tree) -> Array:
        self._refuse_overrides()
        self._lsh._check_call(*as_items(inputs))
        lsh, qk, length = self._lsh, inputs[0], inputs[0].shape[1]
        if length <= self._std_length and not lsh._is_incremental:
            qk, v, *mask = inputs
            return self._attend_plainly(qk, qk, v, *mask, start=0 if lsh._causal else None)

        lsh_state, (_, n_seen) = self.state or ((), ((), ()))
        with replaying(lsh, (self._earlier_state() or [()])[0]):
            results, lsh_state = lsh.pure_fn(inputs, (), lsh_state, self.rng)
        if not lsh._is_incremental:
            self.state = lsh_state, ((), ())
            return results

        start = np.zeros((), np.int32) if is_empty(n_seen) else n_seen
        self.state = lsh_state, ((), start + length)
        if length > self._std_length:
            return results
        keys, values, *mask = (x[:, : self._std_length] for x in lsh_state[1])
        mask = [x[:: lsh._n_heads] for x in mask]
        plain = self._attend_plainly(qk, keys, values, *mask, start=start)
        # NaN says that the memory is full, or that the batch size has changed.
        return np.where((start + length > self._std_length) | np.isnan(results), results, plain)

    def _attend_plainly(
        self, q: Array, k: Array, v: Array, mask: Array = None, *, start: Array
    ) -> Array:
        # Without a mask, the rows need not be whole examples.
        n_heads, rate = (1 if mask is None else self._lsh._n_heads), self._lsh._attention_dropout
        q, k, v = (rows_as_heads(x, n_heads) for x in (q, k, v))
        mask = None if mask is None else mask[:, None, None, :] != 0
        results = kernels.attention(q, k, v, mask, start, rate, self.rng if rate else None)
        return heads_as_rows(np.swapaxes(results, 1, 2))
