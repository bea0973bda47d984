"""The network of "Residual Shuffle-Exchange Networks for Fast Processing of Long Sequences".

It mixes neighbouring positions and shuffles them, again and again, so that each position hears from
all others in `O(length * log(length))` steps. The length must be a power of two.
"""

import math
from functools import partial

from stackwise import fastmath, shapes
from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK, declare
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.layers.research.resamplers import JoinPositions, SplitPositions
from stackwise.models.parts import whole_sequence_mode

__all__ = [
    "BenesBlock",
    "ResidualShuffleExchange",
    "ResidualSwitchUnit",
    "ReverseShuffleLayer",
    "ShuffleLayer",
]


@configurable("trax.models")
def ResidualShuffleExchange(
    vocab_size: int,
    d_model: int,
    input_dropout: float,
    dropout: float,
    mode: Mode = "train",
    n_blocks: int = 2,
) -> tl.Layer:
    """Maps ids `[batch, length]` to log-probabilities `[batch, length, vocab_size]`.

    It is not causal, and does not shift its input.

    Args:
        vocab_size: The number of ids.
        d_model: The depth of each position's vector.
        input_dropout: The rate of dropout on the embeddings.
        dropout: That after each `ResidualSwitchUnit`.
        mode: 'train' or 'eval'.
        n_blocks: The number of `BenesBlock`s.
    """
    model = tl.Serial(
        tl.Embedding(vocab_size, d_model),
        tl.Dropout(input_dropout, mode=mode),
        [BenesBlock(d_model, dropout, mode) for _ in range(n_blocks)],
        ResidualSwitchUnit(d_model, dropout, mode),
        tl.Dense(vocab_size),
        tl.LogSoftmax(),
    )
    return tl.AssertFunction("bl->blv", model)


def BenesBlock(d_model: int, dropout: float, mode: Mode) -> tl.Layer:
    """Mixes all positions of `[batch, 2**n, d_model]`.

    It applies one `ResidualSwitchUnit` and the shuffle `n` times, and then a second unit and the
    reverse shuffle `n` times.
    """

    def repeated(shuffle: tl.Layer) -> tl.Layer:  # On the stack (rounds, vectors).
        step = tl.Parallel([], [ResidualSwitchUnit(d_model, dropout, mode), shuffle])
        checked = tl.AssertFunction(",bld->,bld", step)
        return tl.Scan(checked, axis=0, n_carry=1, mode=whole_sequence_mode(mode))

    block = tl.Serial(
        tl.Dup(),
        tl.Fn("Rounds", _rounds, traits=STOCK),
        repeated(ShuffleLayer()),
        repeated(ReverseShuffleLayer()),
        tl.Drop(),
    )
    # In a predict view, a `Scan` would otherwise go on from the last call's vectors.
    return declare(
        tl.AssertFunction("bld->bld", block), title="BenesBlock", sees_whole_sequences=True
    )


def _rounds(x: Array) -> Array:
    return np.arange(_log2_of_length(x), dtype=np.int32)


def _log2_of_length(x: Array) -> int:
    length: int = x.shape[1]
    if length.bit_count() != 1:
        raise ValueError(f"The length must be a power of two; got {length}. Pad the input.")
    return length.bit_length() - 1


def ResidualSwitchUnit(
    d_model: int, dropout: float = 0.1, mode: Mode = "train", residual_weight: float = 0.9
) -> tl.Layer:
    """Mixes the positions `2i` and `2i + 1` of `[batch, length, d_model]`.

    With `z` for such a pair side by side, and `r` for `residual_weight`, it computes
    `sigmoid(s) * z + 0.25 * sqrt(1 - r**2) * feed_forward(z)`, and then applies dropout. The vector
    `s` is learnt, and `sigmoid(s)` starts at `r`.
    """
    if not 0 < residual_weight < 1:
        raise ArgumentError(f"residual_weight must lie between 0 and 1; got {residual_weight}.")
    scale = partial(_scaled, factor=0.25 * math.sqrt(1 - residual_weight**2))
    unit = tl.Serial(
        JoinPositions(2),
        tl.Residual(
            tl.Dense(4 * d_model, use_bias=False),
            tl.LayerNorm(),
            tl.Gelu(),
            tl.Dense(2 * d_model),
            tl.Fn("Scale", scale, traits=STOCK),
            shortcut=_SigmoidScale(residual_weight),
        ),
        SplitPositions(2),
        tl.Dropout(dropout, mode=mode),
    )
    return declare(tl.AssertFunction("bld->bld", unit), title="ResidualSwitchUnit")


def _scaled(x: Array, factor: float) -> Array:
    return x * factor


class _SigmoidScale(tl.Layer):
    """Computes `sigmoid(s) * x` for a learnt vector `s`, whose sigmoid starts at `first_scale`."""

    traits = STOCK
    weight_names = ("logits",)

    def __init__(self, first_scale: float) -> None:
        super().__init__(name="SigmoidScale")
        self._first_logit = math.log(first_scale / (1 - first_scale))

    def forward(self, x: Array) -> Array:
        return fastmath.sigmoid(self.weights) * x

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.weights = np.full(input_signature.shape[-1:], self._first_logit, np.float32)


def ShuffleLayer() -> tl.Layer:
    """Reorders `[batch, 2**n, ...]`, so that the even positions come before the odd ones."""
    return _shuffle_layer("Shuffle", is_reversed=False)


def ReverseShuffleLayer() -> tl.Layer:
    """Undoes `ShuffleLayer`: interleaves the two halves of the sequence."""
    return _shuffle_layer("ReverseShuffle", is_reversed=True)


def _shuffle_layer(name: str, is_reversed: bool) -> tl.Layer:
    shuffle = tl.Fn(name, partial(_shuffled, is_reversed=is_reversed), traits=STOCK)
    return tl.AssertFunction("bl...->bl...", shuffle)


def _shuffled(x: Array, is_reversed: bool) -> Array:
    if _log2_of_length(x) == 0:
        return x
    batch, length, *rest = x.shape
    grid = (2, length // 2) if is_reversed else (length // 2, 2)
    return np.reshape(np.swapaxes(np.reshape(x, (batch, *grid, *rest)), 1, 2), x.shape)
