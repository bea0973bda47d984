"""The embeddings and positions of the configurable Transformers and the Reformers."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.config.keywords import old_keywords
from stackwise.errors import ArgumentError
from stackwise.models.parts import whole_sequence_mode

__all__ = ["EmbeddingAndPositionalEncodings", "PositionalEncoder"]

PosType: TypeAlias = Literal["sin-cos", "fixed-base", "axial", "no"]

_UNSUPPORTED_POSITIONS = ("infinite", "infinite-affine", "time-bin")


def PositionalEncoder(
    mode: Mode,
    dropout: float | None = None,
    max_len: int | None = None,
    pos_type: PosType | None = None,
    pos_axial_shape: Sequence[int] | None = None,
    pos_d_axial_embs: Sequence[int] | None = None,
    pos_start_from_zero_prob: float = 1.0,
    pos_max_offset_to_add: int = 0,
    use_bfloat16: bool = False,
) -> tl.Serial:
    """Adds positions to `[batch, length, depth]`, in the way that `pos_type` names.

    - None: a `PositionalEncoding` of `max_len` positions, which also gets the last three arguments.
    - 'sin-cos': a `SinCosPositionalEncoding`.
    - 'fixed-base': a `FixedBasePositionalEncoding`.
    - 'no': nothing.
    - 'axial', or any other name: an `AxialPositionalEncoding(pos_axial_shape, pos_d_axial_embs)`.

    'infinite', 'infinite-affine' and 'time-bin' are not supported.
    """
    layer: tl.Layer
    if not pos_type:
        layer = tl.PositionalEncoding(
            max_len=max_len or 2048,
            dropout=dropout or 0.0,
            use_bfloat16=use_bfloat16,
            start_from_zero_prob=pos_start_from_zero_prob,
            max_offset_to_add=pos_max_offset_to_add,
            mode=mode,
        )
    elif pos_type == "sin-cos":
        layer = tl.SinCosPositionalEncoding(mode=mode)
    elif pos_type == "fixed-base":
        layer = tl.FixedBasePositionalEncoding(mode=mode)
    elif pos_type == "no":
        layer = tl.Serial([])
    elif pos_type in _UNSUPPORTED_POSITIONS:
        raise NotImplementedError(
            f"pos_type={pos_type!r} is not supported. Use None, 'sin-cos', 'fixed-base', 'axial' "
            "or 'no'."
        )
    elif pos_axial_shape and pos_d_axial_embs:
        layer = tl.AxialPositionalEncoding(
            shape=pos_axial_shape,
            d_embs=pos_d_axial_embs,
            dropout=dropout or 0.0,
            dropout_broadcast_dims=tuple(range(1, len(pos_axial_shape) + 1)),
            mode=mode,
        )
    else:
        raise ArgumentError(
            f"pos_type={pos_type!r} means axial positions, which need pos_axial_shape and "
            "pos_d_axial_embs. The other types are None, 'sin-cos', 'fixed-base' and 'no'."
        )
    return tl.AssertFunction("...d->...d", layer)


def EmbeddingAndPositionalEncodings(
    input_vocab_size: int | None,
    d_model: int,
    mode: Mode,
    embedding_dropout: float,
    dropout_shared_axes: Sequence[int] | None,
    max_len: int,
    output_vocab_size: int | None = None,
    pos_type: PosType | None = None,
    pos_axial_shape: Sequence[int] | None = None,
    pos_d_axial_embs: Sequence[int] | None = None,
    pos_start_from_zero_prob: float = 1.0,
    pos_max_offset_to_add: int = 0,
    use_bfloat16: bool = False,
) -> tuple[tl.Serial, tl.Serial, int]:
    """Returns layers that embed the source and the target, and the target's vocabulary size.

    Without `output_vocab_size`, both have one vocabulary and one embedding. Each has its own
    positions. Without `input_vocab_size`, the source is vectors, which a `Dense` projects.
    """
    n_logits = output_vocab_size or input_vocab_size
    if n_logits is None:
        raise ArgumentError("Without input_vocab_size, the target needs an output_vocab_size.")

    def embedding(vocab_size: int | None) -> list[tl.Layer]:
        layer: tl.Layer
        if vocab_size is None:
            layer = tl.Dense(d_model, use_bfloat16=use_bfloat16)
        else:
            layer = tl.Embedding(vocab_size, d_model, use_bfloat16=use_bfloat16)
        dropout = tl.Dropout(embedding_dropout, dropout_shared_axes, whole_sequence_mode(mode))
        return [layer, dropout]

    def with_positions(embedding: list[tl.Layer], mode: Mode) -> tl.Serial:
        positions = PositionalEncoder(
            mode,
            embedding_dropout,
            max_len,
            pos_type,
            pos_axial_shape,
            pos_d_axial_embs,
            pos_start_from_zero_prob,
            pos_max_offset_to_add,
            use_bfloat16,
        )
        return tl.Serial(tl.AssertShape("..."), embedding, positions, tl.AssertShape("...d"))

    source = embedding(input_vocab_size)
    target = source if output_vocab_size is None else embedding(output_vocab_size)
    return with_positions(source, whole_sequence_mode(mode)), with_positions(target, mode), n_logits


def _axial_pos_shape(value: str | Sequence[int] | None) -> dict[str, object]:
    """Translates the keyword of Trax before 1.4.1, which held either a shape or a `pos_type`."""
    if isinstance(value, str):
        return {"pos_type": value}
    return {"pos_type": "axial", "pos_axial_shape": value} if value else {}


old_position_keywords = old_keywords(
    axial_pos_shape=_axial_pos_shape, d_axial_pos_embs="pos_d_axial_embs"
)
