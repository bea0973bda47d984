"""A Reformer language model whose blocks work on a shortened sequence."""

from collections.abc import Callable, Sequence
from functools import partial

from stackwise import layers as tl
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.models.configurable_blocks import FFSparsity
from stackwise.models.configurable_positions import (
    PositionalEncoder,
    PosType,
    old_position_keywords,
)
from stackwise.models.reformer_blocks import ALONG_POSITIONS, AttentionTypes, DecoderBlock, in_turn
from stackwise.validation import require_size

_NO_PREDICT_MODE = (
    "ReformerShortenLM has no predict mode. Decode it in eval mode, with "
    "`autoregressive_sample(..., eval_mode=True)`."
)


@configurable("trax.models")
@old_position_keywords
def ReformerShortenLM(
    vocab_size: int,
    shorten_factor: int = 1,
    d_embedding: int = 256,
    d_model: int = 512,
    d_ff: int = 2048,
    d_attention_key: int = 64,
    d_attention_value: int = 64,
    n_layers: int = 6,
    n_heads: int = 8,
    dropout: float = 0.1,
    max_len: int = 2048,
    attention_type: AttentionTypes = tl.SelfAttention,
    pos_type: PosType | None = None,
    pos_axial_shape: Sequence[int] | None = (),
    pos_d_axial_embs: Sequence[int] | None = None,
    ff_activation: Callable[[], tl.Layer] = tl.FastGelu,
    ff_use_sru: int | Sequence[int] = 0,
    ff_chunk_size: int = 0,
    ff_sparsity: FFSparsity = 0,
    attention_chunk_size: int = 0,
    mode: Mode = "train",
) -> tl.Serial:
    """A `ReformerLM` whose blocks get one vector for every `shorten_factor` ids.

    Their results are cut into vectors of `d_embedding` again. A causal convolution and an `SRU`
    then combine those with the ids' own embeddings. It has no predict mode.
    """
    if mode == "predict":
        raise ArgumentError(_NO_PREDICT_MODE)
    factor = require_size("shorten_factor", shorten_factor)
    blocks = [
        DecoderBlock(
            d_model,
            d_ff,
            d_attention_key,
            d_attention_value,
            n_heads,
            attention_type=kind,
            dropout=dropout,
            ff_activation=ff_activation,
            ff_dropout=dropout,
            ff_use_sru=ff_use_sru,
            ff_chunk_size=ff_chunk_size,
            ff_sparsity=ff_sparsity,
            attention_chunk_size=attention_chunk_size,
            mode=mode,
        )
        for kind in in_turn(attention_type, n_layers)
    ]
    return tl.Serial(
        tl.ShiftRight(mode=mode),
        tl.Embedding(vocab_size, d_embedding),
        tl.Dropout(dropout, ALONG_POSITIONS, mode),
        PositionalEncoder(mode, dropout, max_len, pos_type, pos_axial_shape, pos_d_axial_embs),
        _PadToGroups(factor, mode),  # vectors, embeddings
        tl.ShiftRight(factor - 1, mode),  # So that a group holds nothing after its first position.
        tl.Fn("Shorten", partial(_with_depth, depth=factor * d_embedding), traits=STOCK),
        tl.Dense(d_model),
        tl.Dup(),
        tl.ReversibleSerial(blocks),
        tl.Select([0], n_in=2),
        tl.LayerNorm(),
        tl.Dropout(dropout, ALONG_POSITIONS, mode),
        tl.Dense(factor * d_embedding),
        tl.Fn("Lengthen", partial(_with_depth, depth=d_embedding), traits=STOCK),
        tl.Fn("AppendEmbeddings", _with_embeddings, traits=STOCK),
        tl.CausalConv(d_embedding, mode=mode),
        tl.Relu(),
        tl.SRU(d_embedding, mode=mode),
        tl.Dense(vocab_size),
    )


class _PadToGroups(tl.Layer):
    """Maps `x` to `(x padded to a whole number of groups, x)`. It refuses a predict view."""

    traits = STOCK.replace(state="fixed")

    def __init__(self, group_size: int, mode: Mode) -> None:
        super().__init__(n_out=2, name="PadToGroups")
        self._group_size, self.mode = group_size, checked_mode(mode)

    def forward(self, x: Array) -> Tree:
        if self.mode == "predict":
            raise ValueError(_NO_PREDICT_MODE)
        return np.pad(x, [(0, 0), (0, -x.shape[1] % self._group_size), (0, 0)]), x


def _with_depth(x: Array, depth: int) -> Array:
    return np.reshape(x, (x.shape[0], -1, depth))


def _with_embeddings(x: Array, embeddings: Array) -> Array:
    return np.concatenate([x[:, : embeddings.shape[1]], embeddings], axis=-1)
