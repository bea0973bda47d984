"""Attention that holds its own projections, and can work on a few heads at a time.

The layers share these arguments:

- `n_heads`, `d_qk`, `d_v`: the number of heads, and the depth of each one's queries and values.
- `masked`: whether the last input is a mask `[batch, n_keys]`, false at padding. A query that may
  see no key gets zeros.
- `attention_dropout`, `output_dropout`: the rates of dropout on the attention weights and on the
  features of the result. Each has one mask for all examples and heads.
- `n_parallel_heads`: how many of the `batch * n_heads` heads are computed at once; None for all.
  Fewer take less memory, and give the same result.
- `use_python_loop`, `use_reference_code`: no effect, as there is one implementation.

The weights are `(w_q, w_k, w_v, w_o)`, with the heads on the first axis. `share_qk` leaves out
`w_k`, and `bias` adds a bias for each matrix but `w_o`.
"""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.stack import as_items
from stackwise.base.traits import Traits
from stackwise.compat.hooks import refuse_ignored_overrides
from stackwise.config import configurable
from stackwise.fastmath import kernels, random
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Function, Tree
from stackwise.layers.attention.chunks import (
    apply_broadcasted_dropout,
    attend,
    mask_self_attention,
)
from stackwise.layers.attention.limits import require_sequences
from stackwise.layers.attention.projections import Heads
from stackwise.layers.validation import require_dropout_rate


class HeadwiseAttention(Layer):
    """The base of attention layers with weights per head. Subclasses write `_in_heads`."""

    traits = Traits(state="cache")

    def __init__(
        self, n_in: int, heads: Heads, attention_dropout: float, output_dropout: float, mode: Mode
    ) -> None:
        super().__init__(n_in)
        self._heads = heads
        self._attention_dropout = require_dropout_rate("attention_dropout", attention_dropout)
        self._output_dropout = require_dropout_rate("output_dropout", output_dropout)
        self.mode = checked_mode(mode)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        refuse_ignored_overrides(cls, cls.__mro__[1].__name__)

    @property
    def weight_names(self) -> Sequence[str]:  # type: ignore[override]
        inputs = ["query", "value"] if self._heads.share_qk else ["query", "key", "value"]
        return [f"{x}/kernel" for x in [*inputs, "output"]] + [f"{x}/bias" for x in inputs]

    def forward(self, inputs: Tree) -> Array:
        y = self._heads.combine(self.weights, self._in_heads(*as_items(inputs)))
        if self.mode != "train":
            return y
        return apply_broadcasted_dropout(y, self._output_dropout, random.fold_in(self.rng, 0))

    @property
    def matrix_axes(self) -> tuple[str | None, ...]:
        return self._heads.matrix_axes

    def _in_heads(self, *inputs: Array) -> Array:
        """Maps the layer's inputs to the results of the heads, `[batch * n_heads, length, d_v]`."""
        raise NotImplementedError

    def _attend_fn(self, causal: bool) -> Function:
        """Returns `attend` with this call's dropout, and a mask for negative key positions."""
        mask = partial(
            mask_self_attention, causal=causal, exclude_self=self._heads.share_qk, masked=True
        )
        if self.mode != "train":
            return partial(attend, mask_fn=mask)
        key = random.fold_in(self.rng, 1)
        return partial(attend, mask_fn=mask, dropout=self._attention_dropout, rng=key)


@configurable("trax.layers", denylist=["mode"])
class EncDecAttention(HeadwiseAttention):
    """Attention from a decoder to an encoder, mapping `(x, source, mask)` to the shape of `x`.

    `x` is `[batch, length, depth]`; `source` may have another length and depth. The module's
    docstring describes the arguments.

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
        super().__init__(3 if masked else 2, heads, attention_dropout, output_dropout, mode)
        self._is_exact = exact or not masked
        if masked and exact is None and mode == "train":
            warnings.warn(
                "Like Trax 1.4.1's, this EncDecAttention adds up the source's values instead of "
                "attending to them. For a new model pass `exact=True` (to `Reformer`, "
                "`exact_cross_attention=True`); for weights trained in Trax 1.4.1, pass False.",
                stacklevel=3,
            )

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        x, source, *_ = input_signature
        self.weights = self._heads.draw_weights(x.shape[-1], source.shape[-1], self.rng)

    def _in_heads(self, *inputs: Array) -> Array:
        x, source, *mask = inputs
        require_sequences(x)
        require_sequences(source, *mask)
        return self._heads.map(
            self._attend_exactly if self._is_exact else self._attend_as_trax,
            *self._heads.project(self.weights, x, source),
            self._heads.key_positions(source, *mask),
        )

    def _attend_exactly(self, q: Array, k: Array, v: Array, positions: Array) -> Array:
        return self._attend_fn(causal=False)(q, k, v, kv_info=positions)[0]

    def _attend_as_trax(self, q: Array, k: Array, v: Array, positions: Array) -> Array:
        """Reproduces the rounding that the class's docstring describes."""
        is_real = positions[:, None, :] >= 0
        dots = np.matmul(q, np.swapaxes(k, 1, 2)) / math.sqrt(q.shape[-1])
        dots = dots.astype(np.float32) - np.where(is_real, 1e9, 2e9).astype(np.float32)
        weights = np.exp(dots - fastmath.logsumexp(dots, axis=-1, keepdims=True))
        if self.mode == "train" and self._attention_dropout:
            key = random.fold_in(self.rng, 1)
            weights = kernels.dropout(weights, self._attention_dropout, key, (0,))
        return np.matmul(np.where(is_real, weights, np.zeros_like(weights)), v)
