"""Recurrent models."""

from collections.abc import Callable

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK, declare
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.models.parts import whole_sequence_mode

__all__ = ["GRULM", "RNNLM", "LSTMSeq2SeqAttn"]


@configurable("trax.models")
def RNNLM(
    vocab_size: int,
    d_model: int = 512,
    n_layers: int = 2,
    rnn_cell: Callable[..., tl.Layer] = tl.LSTMCell,
    rnn_cell_d_state_multiplier: int = 2,
    dropout: float = 0.1,
    mode: Mode = "train",
) -> tl.Serial:
    """A language model of stacked cells, from ids `[batch, length]` to logits for those same ids.

    `rnn_cell(n_units=d_model)` makes a cell, whose carry is `rnn_cell_d_state_multiplier * d_model`
    wide. Dropout applies to the embeddings.
    """
    cells = _StackedCells([rnn_cell(n_units=d_model) for _ in range(n_layers)])
    return tl.Serial(
        tl.ShiftRight(mode=mode),
        tl.Embedding(vocab_size, d_model),
        tl.Dropout(dropout, mode=mode),
        tl.Branch([], tl.MakeZeroState(n_layers * rnn_cell_d_state_multiplier)),
        tl.Scan(cells, axis=1, n_carry=1, mode=mode),
        tl.Select([0], n_in=2),
        tl.Dense(vocab_size),
    )


class _StackedCells(tl.Serial):
    """One cell made of several, each of which feeds the next. Their carries lie side by side."""

    traits = tl.Serial.traits.replace(scans_itself=True)

    def __init__(self, cells: list[tl.Layer]) -> None:
        super().__init__(
            tl.Parallel([], tl.Split(len(cells), -1)),  # x, then each cell's carry
            tl.SerialWithSideOutputs(cells, n_side_outputs=1),
            tl.Parallel([], tl.Concatenate(len(cells), -1)),  # y, carry
            name="Serial",
        )
        self._cells = cells

    def scan(self, xs: Array, carry: Array) -> tuple[Array, Array] | None:
        """Takes the whole sequence through one cell after the other, if all can do that."""
        if not all(cell.traits.scans_itself for cell in self._cells):
            return None
        carries = []
        for cell, first in zip(self._cells, np.split(carry, len(self._cells), -1), strict=True):
            if (results := cell.scan(xs, first)) is None:  # type: ignore[attr-defined]
                return None
            xs, last = results
            carries.append(last)
        return xs, np.concatenate(carries, -1)


@configurable("trax.models")
def GRULM(
    vocab_size: int = 256, d_model: int = 512, n_layers: int = 1, mode: Mode = "train"
) -> tl.Serial:
    """A language model of GRUs, from ids `[batch, length]` to logits for those same ids."""
    return tl.Serial(
        tl.ShiftRight(mode=mode),
        tl.Embedding(vocab_size, d_model),
        [tl.GRU(d_model, mode) for _ in range(n_layers)],
        tl.Dense(vocab_size),
    )


@configurable("trax.models")
def LSTMSeq2SeqAttn(
    input_vocab_size: int = 256,
    target_vocab_size: int = 256,
    d_model: int = 512,
    n_encoder_layers: int = 2,
    n_decoder_layers: int = 2,
    n_attention_heads: int = 1,
    attention_dropout: float = 0.0,
    mode: Mode = "train",
) -> tl.Serial:
    """LSTMs joined by attention, from `(source ids, target ids)` to `(log-probabilities, targets)`.

    The source's padding id is 0. Train it with `CrossEntropyLoss`.
    """
    encoder = tl.Serial(
        tl.Embedding(input_vocab_size, d_model),
        [tl.LSTM(d_model, whole_sequence_mode(mode)) for _ in range(n_encoder_layers)],
    )
    declare(encoder, sees_whole_sequences=True)
    before_attention = tl.Serial(
        tl.ShiftRight(mode=mode), tl.Embedding(target_vocab_size, d_model), tl.LSTM(d_model, mode)
    )
    return tl.Serial(
        tl.Select([0, 1, 0, 1]),
        tl.Parallel(encoder, before_attention),  # encoded, queries, source, ...
        tl.Fn("PrepareAttentionInputs", _attention_inputs, n_out=4, traits=STOCK),
        tl.Residual(tl.AttentionQKV(d_model, n_attention_heads, attention_dropout, mode)),
        tl.Select([0, 2]),  # vectors, target
        [tl.LSTM(d_model, mode) for _ in range(n_decoder_layers)],
        tl.Dense(target_vocab_size),
        tl.LogSoftmax(-1),
    )


def _attention_inputs(encoded: Array, queries: Array, source: Array) -> Tree:
    return queries, encoded, encoded, (source != 0)[:, None, None, :]
