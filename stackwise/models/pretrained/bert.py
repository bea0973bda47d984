"""BERT, whose architecture DistilBERT, RoBERTa and XLM-RoBERTa share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeAlias, get_args

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK
from stackwise.combinators.serial import Layers
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.layers.attention.token_pooling import Pooling

__all__ = ["BERTEncoder"]

EncoderHead: TypeAlias = Literal["none", "embedding", "classifier", "token_classifier", "masked_lm"]


@configurable("trax.models")
def BERTEncoder(
    vocab_size: int,
    *,
    head: EncoderHead = "none",
    n_classes: int = 2,
    d_model: int = 768,
    d_ff: int = 3072,
    n_layers: int = 12,
    n_heads: int = 12,
    max_len: int = 512,
    n_positions: int | None = None,
    n_token_types: int = 2,
    pad_id: int = 0,
    positions_follow_pad_id: bool = False,
    pooling: Sequence[Pooling] = ("mean",),
    normalize: bool = False,
    tie_embeddings: bool = True,
    dropout: float = 0.0,
    epsilon: float = 1e-12,
    ff_activation: Callable[[], tl.Layer] = tl.Gelu,
    head_activation: Callable[[], tl.Layer] | None = None,
    mode: Mode = "train",
) -> tl.Serial:
    """Encodes ids `[batch, length]`, or ids stacked with their token types, `[batch, 2, length]`.

    Its parts are named `Embeddings` (with `Words`, `Positions` and `Types`), `Block` (with
    `Queries`, `Keys`, `Values`, `Output` and `FeedForward`) and `Head`.

    Args:
        vocab_size: The number of ids.
        head: 'none' gives `[batch, length, d_model]`, and 'embedding' one vector for each text. The
            others give logits: 'classifier' `[batch, n_classes]`, from the first token;
            'token_classifier' `[batch, length, n_classes]`; 'masked_lm'
            `[batch, length, vocab_size]`.
        n_classes: That of the two classifiers.
        d_model: The depth of each token's vector.
        d_ff: The depth inside the feed-forward layers.
        n_layers: The number of blocks.
        n_heads: The number of attention heads.
        max_len: Longer inputs are an error.
        n_positions: The size of the table of positions; by default just enough for `max_len`.
        n_token_types: Types tell the texts of a pair apart. 0 ignores them, as DistilBERT does.
        pad_id: The id that no position attends to, and that pooling leaves out.
        positions_follow_pad_id: As in RoBERTa, padding has the position `pad_id`, and tokens count
            on from there.
        pooling: For 'embedding', the methods of `TokenPooling` whose results are concatenated.
        normalize: Whether 'embedding' gives vectors of length 1.
        tie_embeddings: Whether 'masked_lm' uses the table of words.
        dropout: The rate on embeddings, on attention weights, after each half of a block, and
            before a classifier's last layer.
        epsilon: That of each `LayerNorm`.
        ff_activation: Makes the activation of the feed-forward layers.
        head_activation: Makes that of 'classifier', by default `Tanh`; or of 'masked_lm', by
            default `ff_activation`.
        mode: 'train' or 'eval'.
    """
    if head not in get_args(EncoderHead):
        raise ArgumentError(f"head must be one of {list(get_args(EncoderHead))}; got {head!r}.")
    if isinstance(pooling, str) or not pooling:
        raise ArgumentError(
            f"pooling must be a list of methods, such as ['mean']; got {pooling!r}."
        )
    n_needed = max_len + (pad_id + 1 if positions_follow_pad_id else 0)
    if n_positions is not None and n_positions < n_needed:
        raise ArgumentError(f"max_len={max_len} needs {n_needed} positions; got {n_positions}.")

    norm = partial(tl.LayerNorm, center=True, epsilon=epsilon)
    drop = partial(tl.Dropout, dropout, mode=mode)
    table = partial(
        tl.Embedding, d_feature=d_model, kernel_initializer=tl.RandomNormalInitializer(0.02)
    )
    words = table(vocab_size)

    def embeddings() -> tl.Layer:  # From (ids, types) to vectors.
        count = partial(_positions_after, pad_id=pad_id) if positions_follow_pad_id else _positions
        numbers = tl.Fn("Count", count, traits=STOCK)
        positions = tl.Serial(numbers, table(n_positions or n_needed), name="Positions")
        return tl.Serial(
            tl.Branch(tl.Serial(words, name="Words"), positions),
            tl.Add(),
            [tl.Swap(), tl.Serial(table(n_token_types), name="Types"), tl.Add()]
            if n_token_types
            else tl.Select([0], n_in=2),
            norm(),
            drop(),
            name="Embeddings",
        )

    def block() -> tl.Layer:  # From (vectors, mask) to the same.
        queries, keys, values, output = (
            tl.Serial(tl.Dense(d_model), name=name)
            for name in ("Queries", "Keys", "Values", "Output")
        )
        attention = tl.Serial(
            tl.Branch(queries, keys, values),
            tl.PureAttention(n_heads, dropout, mode),
            output,
            name="Attention",
        )
        feed_forward = tl.Serial(
            tl.Dense(d_ff), ff_activation(), tl.Dense(d_model), name="FeedForward"
        )
        halves = [[tl.Residual(half, drop()), norm()] for half in (attention, feed_forward)]
        return tl.Serial(halves, name="Block")

    def head_layers() -> Layers:  # From (vectors, mask) to the result.
        without_mask = tl.Select([0], n_in=2)
        match head:
            case "none":
                return without_mask
            case "embedding":
                pools = tl.Branch(*map(tl.TokenPooling, pooling))
                joined: Layers = tl.Concatenate(len(pooling)) if len(pooling) > 1 else []
                return [pools, joined, tl.L2Normalize() if normalize else []]
            case "classifier":
                hidden = [tl.Dense(d_model), (head_activation or tl.Tanh)()]
                return [tl.TokenPooling("first"), hidden, drop(), tl.Dense(n_classes)]
            case "token_classifier":
                return [without_mask, drop(), tl.Dense(n_classes)]
            case "masked_lm":
                hidden = [tl.Dense(d_model), (head_activation or ff_activation)(), norm()]
                bias = tl.Weights(tl.RandomNormalInitializer(1e-6), (vocab_size,))
                tied = [tl.TiedLogits(words), bias, tl.Add()]
                return [without_mask, hidden, tied if tie_embeddings else tl.Dense(vocab_size)]

    return tl.Serial(
        _IdsAndTypes(max_len),
        tl.Branch(embeddings(), tl.PaddingMask(pad_id)),
        [block() for _ in range(n_layers)],
        tl.Serial(head_layers(), name="Head"),
        name="BERT",
    )


class _IdsAndTypes(tl.Layer):
    """Checks a model's input, and splits it into ids and token types, which are 0 by default."""

    traits = STOCK

    def __init__(self, max_len: int) -> None:
        super().__init__(n_out=2, name="IdsAndTypes")
        self.max_positions = max_len

    def forward(self, x: Array) -> tuple[Array, Array]:
        has_types = len(x.shape) == 3 and x.shape[1] == 2
        if not has_types and len(x.shape) != 2:
            raise ValueError(
                "The input must be ids [batch, length], or ids stacked with their token types, "
                f"[batch, 2, length]; got {x.shape}."
            )
        if x.shape[-1] > self.max_positions:
            raise ValueError(
                f"The model takes at most {self.max_positions} tokens; got {x.shape[-1]}. "
                "Truncate or split the texts."
            )
        return (x[:, 0], x[:, 1]) if has_types else (x, np.zeros((1, 1), np.int32))


def _positions(ids: Array) -> Array:
    return np.arange(ids.shape[1], dtype=np.int32)[None]


def _positions_after(ids: Array, pad_id: int) -> Array:
    is_token = (ids != pad_id).astype(np.int32)
    return pad_id + is_token * np.cumsum(is_token, axis=1)
