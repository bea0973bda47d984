"""Attention from a decoder to an encoder, with weights per head."""

import math
import warnings

from stackwise import fastmath
from stackwise.base.modes import Mode
from stackwise.config import configurable
from stackwise.fastmath import kernels, random
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.attention.efficient.headwise import HeadwiseAttention
from stackwise.layers.attention.efficient.overrides import built_in
from stackwise.layers.attention.limits import require_sequences
from stackwise.layers.attention.projections import Heads


@configurable("trax.layers", denylist=["mode"])
class EncDecAttention(HeadwiseAttention):
    """Attention from a decoder to an encoder, mapping `(x, source, mask)` to the shape of `x`.

    `x` is `[batch, length, depth]`; `source` may have another length and depth.
    `layers.attention.efficient` describes the arguments.

    **Pass `exact=True` for new models.** In Trax 1.4.1, a mask subtracts 1e9 from every score, so
    that rounding erases the scores: each key that is not padding gets the weight 1, and the result
    is the sum of the values, whatever the query. Weights trained in Trax depend on that, so
    `exact=False` computes the same. So does the default, which warns when built for training.
    """

    def __init__(
        self,
        n_heads: int = 2,
        d_qk: int = 64,
        d_v: int = 64,
        masked: bool = True,
        mode: Mode = "train",
        attention_dropout: float = 0.0,
        output_dropout: float = 0.0,
        n_parallel_heads: int | None = None,
        use_python_loop: bool = False,
        use_reference_code: bool = False,
        *,
        exact: bool | None = None,
    ) -> None:
        heads = Heads(n_heads, d_qk, d_v, n_parallel_heads)
        dropouts, loops = (attention_dropout, output_dropout), (use_python_loop, use_reference_code)
        super().__init__(2, heads, masked, *dropouts, mode, *loops)
        self._is_exact = exact or not masked
        if masked and exact is None and mode == "train":
            warnings.warn(
                "Like Trax 1.4.1's, this EncDecAttention adds up the source's values instead of "
                "attending to them. For a new model pass `exact=True` (to `Reformer`, "
                "`exact_cross_attention=True`); for weights trained in Trax 1.4.1, pass False.",
                stacklevel=3,
            )

    @built_in
    def forward_unbatched(  # type: ignore[override]
        self,
        q_antecedent: Array,
        kv_antecedent: Array,
        mask: Array = None,
        *,
        weights: Tree,
        state: Tree,
        rng: Key,
        update_state: bool,
    ) -> tuple[Array, Tree]:
        """Returns one head's output for one example's `x` and `source`, and `state`."""
        with self._one_head(weights, rng, q_antecedent, kv_antecedent, mask) as (arrays, output_of):
            return output_of(self._attend_to_source(*arrays)), state

    def _drawn_weights(self, inputs: Tree, rng: Key) -> Tree:
        return self._heads.draw_weights(inputs[0].shape[-1], inputs[1].shape[-1], rng)

    def _in_heads(self, *inputs: Array) -> Array:
        x, source, *mask = inputs
        require_sequences(x)
        require_sequences(source, *mask)
        return self._in_groups(
            self._attend_to_source,
            *self._heads.project(self.weights, x, source),
            self._heads.key_positions(source, *mask),
        )

    def _attend_to_source(self, q: Array, k: Array, v: Array, positions: Array) -> Array:
        if not self._is_exact:
            return self._attend_as_trax(q, k, v, positions)
        return self._attend_fn(causal=False)(q, k, v, kv_info=positions)[0]

    def _attend_as_trax(self, q: Array, k: Array, v: Array, positions: Array) -> Array:
        """Reproduces the rounding that the class's docstring describes."""
        is_real = positions[:, None, :] >= 0
        dots = np.matmul(q, np.swapaxes(k, 1, 2)) / math.sqrt(q.shape[-1])
        dots = dots.astype(np.float32) - np.where(is_real, 1e9, 2e9).astype(np.float32)
        weights = np.exp(dots - fastmath.logsumexp(dots, axis=-1, keepdims=True))
        if self._attention_dropout:
            key = random.fold_in(self.rng, 1)
            weights = kernels.dropout(weights, self._attention_dropout, key, (0,))
        return np.matmul(np.where(is_real, weights, np.zeros_like(weights)), v)
