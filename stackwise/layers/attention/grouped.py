"""Causal attention as in Llama: rotary positions, and heads that share keys and values."""

from collections.abc import Callable, Sequence

import numpy

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK, declare
from stackwise.combinators import Branch, Serial
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.attention.dot_product import MultiHeadDotProduct
from stackwise.layers.attention.heads import MergeHeads, SplitIntoHeads, require_whole_heads
from stackwise.layers.attention.limits import enforce_limit, require_sequences
from stackwise.layers.attention.positions import advance_position
from stackwise.layers.core import Dense
from stackwise.layers.initializers import Initializer, kernel_option


@configurable("trax.layers", denylist=["mode"])
class RotaryPositions(Layer):
    """Rotates the features of `[batch, length, depth]` in pairs, by angles that grow with position.

    Features `i` and `i + depth / 2` rotate by `position * base**(-2i / depth) / slowdowns[i]`, as
    in Llama. The product of a query and a key then depends only on their distance. In predict mode
    each call continues the sequence, and the state is the next position.

    Args:
        base: The base of the frequencies; a larger one makes the slowest rotation slower.
        max_len: If given, going beyond so many positions is an error.
        slowdowns: Divisors of the angles, to stretch the context: one for each `i`, or for all.
        mode: 'train', 'eval' or 'predict'.
    """

    traits = STOCK.replace(state="cache", can_rewind=True)

    def __init__(
        self,
        base: float = 10000.0,
        *,
        max_len: int | None = None,
        slowdowns: Sequence[float] = (1.0,),
        mode: Mode = "train",
    ) -> None:
        super().__init__()
        self._base, self._max_len, self._slowdowns = base, max_len, tuple(slowdowns)
        declare(self, weights_assume=f"base = {base:g}")
        self.mode = checked_mode(mode)

    def forward(self, x: Array) -> Array:
        require_sequences(x)
        _, length, depth = x.shape
        if depth % 2:
            raise ValueError(f"Features turn in pairs, so their number must be even; got {depth}.")
        start = advance_position(self, length) if self.mode == "predict" else 0
        if self._max_len is not None:
            problem = f"The sequence goes beyond max_len={self._max_len} positions."
            x = enforce_limit(start, self._max_len - length, x, problem)
        rates = (rotary_rates(self._base, depth) / self._slowdowns).astype(numpy.float32)
        angles = (start + np.arange(length)).astype(np.float32)[:, None] * rates
        cos, sin = np.cos(angles), np.sin(angles)
        a, b = np.split(x, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        if self.mode == "predict":
            self.state = np.zeros((), np.int32)

    @property
    def max_positions(self) -> int | None:
        """The length of the longest sequence."""
        return self._max_len

    def rewound(self, state: Array, position: Array) -> Array:
        """Returns the state after `position` positions."""
        return position


def rotary_rates(base: float, depth: int) -> numpy.ndarray:
    """Returns the angle per position of each pair of features."""
    return numpy.asarray(base ** (-numpy.arange(0, depth, 2) / depth))


@configurable("trax.layers")
class ValueResidual(Layer):
    """Maps `(values, first)` to `(a * values + b * first, first)`, all of `[..., depth]`.

    It gives a block's attention the values of the first block as well. The weights are `(a, b)`,
    each of `[depth]`, and start as 0.5.
    """

    traits = STOCK
    weight_names = ("own_share", "first_share")

    def __init__(self) -> None:
        super().__init__(n_in=2, n_out=2)

    def forward(self, inputs: Tree) -> Tree:
        (values, first), (a, b) = inputs, self.weights
        return a * values + b * first, first

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        depth = input_signature[0].shape[-1]
        self.weights = np.full(depth, 0.5, np.float32), np.full(depth, 0.5, np.float32)


@configurable("trax.layers", denylist=["mode"])
def GroupedQueryAttention(
    d_feature: int,
    n_heads: int,
    n_kv_heads: int | None = None,
    *,
    d_head: int | None = None,
    positions: Callable[..., Layer] | None = None,
    head_norm: Callable[[], Layer] | None = None,
    after_values: Callable[[], Layer] | None = None,
    use_bias: bool = False,
    use_output_bias: bool | None = None,
    output_initializer: Initializer | None = None,
    dropout: float = 0.0,
    max_inference_length: int = 2048,
    mode: Mode = "train",
) -> Serial:
    """Causal self-attention on `[batch, length, d_feature]`, in which heads share keys and values.

    Its parts are named `Queries`, `Keys`, `Values` and `Output`.

    Args:
        d_feature: The depth of the result.
        n_heads: The number of heads of queries.
        n_kv_heads: The number of heads of keys and values. It divides `n_heads`, its default.
        d_head: The depth of a head; by default `d_feature / n_heads`.
        positions: Called with `mode=`, makes a layer that adds positions to each head's queries and
            keys, such as `RotaryPositions`.
        head_norm: Makes a layer that normalises each head's queries and keys before that, as
            `RMSNorm` does in Qwen3.
        after_values: Makes a layer that follows the projection of the values, such as
            `ValueResidual`. Its further inputs and outputs become those of the attention.
        use_bias: Whether the projections have biases.
        use_output_bias: Whether the output projection has a bias; by default `use_bias`.
        output_initializer: Draws the output projection, in place of `Dense`'s default.
        dropout: The rate of dropout on the attention weights.
        max_inference_length: The number of positions that predict mode can remember.
        mode: 'train', 'eval' or 'predict'.
    """
    n_kv_heads = n_heads if n_kv_heads is None else n_kv_heads
    if n_kv_heads < 1 or n_heads % n_kv_heads:
        raise ArgumentError(f"n_kv_heads ({n_kv_heads}) must divide n_heads ({n_heads}).")
    if d_head is None:
        require_whole_heads(d_feature, n_heads)
    depth = d_head or d_feature // n_heads
    if use_output_bias is None:
        use_output_bias = use_bias

    def heads(name: str, n: int, *, are_compared: bool) -> Layer:
        return Serial(
            Dense(n * depth, use_bias=use_bias),
            after_values() if after_values and not are_compared else None,
            SplitIntoHeads(n, merged_batch_and_head=True),
            head_norm() if head_norm and are_compared else None,
            positions(mode=mode) if positions and are_compared else None,
            name=name,
        )

    return Serial(
        Branch(
            heads("Queries", n_heads, are_compared=True),
            heads("Keys", n_kv_heads, are_compared=True),
            heads("Values", n_kv_heads, are_compared=False),
        ),
        MultiHeadDotProduct(n_heads, n_heads // n_kv_heads, dropout, max_inference_length, mode),
        Serial(
            MergeHeads(n_heads, merged_batch_and_head=True),
            Dense(d_feature, use_bias=use_output_bias, **kernel_option(output_initializer)),
            name="Output",
        ),
        name="GroupedQueryAttention",
    )
