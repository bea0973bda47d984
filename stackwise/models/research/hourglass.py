"""The Hourglass Transformer of "Hierarchical Transformers Are More Efficient Language Models"."""

import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from stackwise import layers as tl
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK, declare
from stackwise.combinators.serial import Layers
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.layers.attention.limits import require_sequences
from stackwise.layers.research.relative_attention import (
    RelativeAttentionWrapper,
    get_rel_att_inputs,
    refuse_predict_mode,
)
from stackwise.layers.research.resamplers import (
    AttentionResampling,
    AveragePooling,
    LinearUpsampling,
)
from stackwise.models.configurable_blocks import ApplyAttentionLayer
from stackwise.models.parts import Parts

__all__ = ["HourglassLM"]


@configurable("trax.models")
def HourglassLM(
    vocab_size: int,
    d_model: int = 512,
    d_ff: int = 2048,
    vanilla_layers: Sequence[int] = (1, 1),
    hierarchy: str = "6@3",
    n_heads: int = 8,
    dropout: float = 0.1,
    dropout_shared_axes: Sequence[int] | None = None,
    mode: Mode = "train",
    ff_activation: Callable[[], tl.Layer] = tl.FastGelu,
    vanilla_attn_type: Callable[..., tl.Layer] = RelativeAttentionWrapper,
    middle_attn_type: Callable[..., tl.Layer] = RelativeAttentionWrapper,
    downsampling_fn: Callable[..., Layers] = AttentionResampling,
    upsampling_fn: Callable[..., Layers] = AttentionResampling,
    attention_downsampling_fn: Callable[..., Layers] = AveragePooling,
    attention_upsampling_fn: Callable[..., Layers] = LinearUpsampling,
) -> tl.Serial:
    """A language model whose middle blocks work on a shortened sequence.

    It maps ids `[batch, length]`, of any length, to logits `[batch, length, vocab_size]`. It has no
    predict mode; sample with `autoregressive_sample(..., eval_mode=True)`.

    Args:
        vocab_size: The number of ids.
        d_model: The depth of each position's vector.
        d_ff: The depth inside the feed-forward layers.
        vanilla_layers: The numbers of blocks at the full length, before and after `hierarchy`.
        hierarchy: The blocks in between, such as '2@2 4@6 2@2': 2 blocks at half the length, 4 at a
            sixth, and 2 at half again. It must be symmetric around one middle entry.
        n_heads: The number of attention heads.
        dropout: The rate of all dropout.
        dropout_shared_axes: The axes along which dropout on vectors is the same.
        mode: 'train' or 'eval'.
        ff_activation: Makes the activation of the feed-forward layers.
        vanilla_attn_type: Makes the attention at the full length. It is called like
            `RelativeAttentionWrapper` if it takes `context_bias_layer`, with biases that the whole
            model shares; and otherwise as by `ApplyAttentionLayer`.
        middle_attn_type: The same for the blocks of `hierarchy`.
        downsampling_fn: Makes what shortens the sequence. It is called like `AttentionResampling`.
        upsampling_fn: Likewise makes what lengthens it again.
        attention_downsampling_fn: The `resampling_fn` that `downsampling_fn` gets.
        attention_upsampling_fn: That of `upsampling_fn`.
    """
    refuse_predict_mode("HourglassLM", mode)
    if not isinstance(vanilla_layers, Sequence) or len(vanilla_layers) != 2:
        raise ArgumentError(
            f"vanilla_layers must be a pair, such as (1, 1); got {vanilla_layers!r}."
        )
    parts = Parts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)
    context_bias, location_bias = get_rel_att_inputs(d_model, n_heads)
    biases = {"context_bias_layer": context_bias, "location_bias_layer": location_bias}
    options = {"n_heads": n_heads, "dropout": dropout, "mode": mode, **biases}

    def attention(kind: Callable[..., tl.Layer], pooling: int) -> tl.Layer:
        if "context_bias_layer" in inspect.signature(kind).parameters:
            return kind(d_model, total_pooling=pooling, **options)
        return ApplyAttentionLayer(
            kind,
            d_model,
            n_heads,
            d_qk=d_model // n_heads,
            d_v=d_model // n_heads,
            causal=True,
            masked=False,
            attention_dropout=dropout,
            output_dropout=dropout,
            attention_chunk_size=0,
            mode=mode,
        )

    def stage(kind: Callable[..., tl.Layer], n_blocks: int, pooling: int) -> Layers:
        blocks = [
            [parts.residual(attention(kind, pooling)), parts.feed_forward()]
            for _ in range(n_blocks)
        ]
        return [blocks, tl.LayerNorm()]

    def nested(levels: Sequence[_Level], outer_pooling: int) -> Layers:
        (n_blocks, pooling), *inner = levels
        factor = pooling // outer_pooling
        level_stage = partial(stage, middle_attn_type, n_blocks, pooling)

        def resampling(make: Callable[..., Layers], **own_options: object) -> Layers:
            return make(
                factor,
                d_model,
                d_ff=d_ff,
                dropout_shared_axes=dropout_shared_axes,
                ff_activation=ff_activation,
                total_pooling=outer_pooling,
                **options,
                **own_options,
            )

        return [
            _EnterLevel(factor, mode),  # padded, padded, input
            # A group then ends at the first of the positions that get its result: none sees ahead.
            tl.ShiftRight(factor - 1, mode),
            resampling(
                downsampling_fn, is_upsampling=False, resampling_fn=attention_downsampling_fn
            ),
            level_stage(),
            [nested(inner, pooling), level_stage()] if inner else [],
            resampling(upsampling_fn, is_upsampling=True, resampling_fn=attention_upsampling_fn),
            tl.LayerNorm(),
            tl.Fn("LeaveLevel", _leave_level, traits=STOCK),
        ]

    return tl.Serial(
        tl.ShiftRight(1, mode),
        parts.embedding(vocab_size),
        stage(vanilla_attn_type, vanilla_layers[0], pooling=1),
        nested(_levels_in(hierarchy), outer_pooling=1),
        stage(vanilla_attn_type, vanilla_layers[1], pooling=1),
        tl.Dense(vocab_size),
    )


class _Level(NamedTuple):
    n_blocks: int
    pooling: int  # The number of tokens that a position stands for.


def _levels_in(hierarchy: str) -> list[_Level]:
    """Returns the levels from the outermost to the middle one."""

    def refusal(rule: str) -> ArgumentError:
        return ArgumentError(f"hierarchy must {rule}, as in '2@2 4@6 2@2'; got {hierarchy!r}.")

    entries = str(hierarchy).split()
    if not all(re.fullmatch(r"[0-9]+@[1-9][0-9]*", entry) for entry in entries):
        raise refusal("list numbers of blocks, each with its total shortening")
    levels = [_Level(*map(int, entry.split("@"))) for entry in entries]
    if len(levels) % 2 == 0 or levels != levels[::-1]:
        raise refusal("be symmetric around one middle entry")
    levels = levels[: len(levels) // 2 + 1]
    if any(inner.pooling % outer.pooling for outer, inner in itertools.pairwise(levels)):
        raise refusal("shorten by a multiple of the previous entry's factor, up to the middle")
    return levels


class _EnterLevel(tl.Layer):
    """Maps `x` to `(padded, padded, x)`, where the length of `padded` is a multiple of `factor`.

    The padding comes last, so it changes no result of a causal model.
    """

    traits = STOCK.replace(state="fixed")

    def __init__(self, factor: int, mode: Mode) -> None:
        super().__init__(n_out=3, name="EnterLevel")
        self._factor, self.mode = factor, checked_mode(mode)
        declare(self, weights_assume=f"shorten_factor = {factor}")

    def forward(self, x: Array) -> tuple[Array, Array, Array]:
        refuse_predict_mode("HourglassLM", self.mode)
        require_sequences(x)
        padded = np.pad(x, [(0, 0), (0, -x.shape[1] % self._factor), (0, 0)])
        return padded, padded, x


def _leave_level(result: Array, padded: Array, x: Array) -> Array:
    return (result + padded)[:, : x.shape[1]]
