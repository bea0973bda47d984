"""Attention, and the masks and positions that go with it."""

from stackwise.layers.attention.dot_product import (
    DotProductAttention,
    DotProductCausalAttention,
    PureAttention,
)
from stackwise.layers.attention.heads import MergeHeads, SplitIntoHeads
from stackwise.layers.attention.masks import EncoderDecoderMask, PaddingMask
from stackwise.layers.attention.multi_head import (
    Attention,
    AttentionQKV,
    CausalAttention,
    ConfigurableAttention,
)
from stackwise.layers.attention.positions import PositionalEncoding, ShiftRight

__all__ = [
    "Attention",
    "AttentionQKV",
    "CausalAttention",
    "ConfigurableAttention",
    "DotProductAttention",
    "DotProductCausalAttention",
    "EncoderDecoderMask",
    "MergeHeads",
    "PaddingMask",
    "PositionalEncoding",
    "PureAttention",
    "ShiftRight",
    "SplitIntoHeads",
]
