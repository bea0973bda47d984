"""Attention, and the masks and positions that go with it."""

from stackwise.layers.attention.chunks import (
    apply_broadcasted_dropout,
    attend,
    length_normalized,
    look_adjacent,
    mask_self_attention,
)
from stackwise.layers.attention.dot_product import (
    DotProductAttention,
    DotProductCausalAttention,
    PureAttention,
)
from stackwise.layers.attention.efficient import EfficientAttentionBase, EncDecAttention
from stackwise.layers.attention.grouped import GroupedQueryAttention, RotaryPositions, ValueResidual
from stackwise.layers.attention.hashing import hash_vecs
from stackwise.layers.attention.heads import MergeHeads, SplitIntoHeads
from stackwise.layers.attention.long_positions import (
    AxialPositionalEncoding,
    Rotate,
    SinCosPositionalEncoding,
    rotate,
)
from stackwise.layers.attention.lsh import LSHSelfAttention
from stackwise.layers.attention.masks import EncoderDecoderMask, PaddingMask
from stackwise.layers.attention.multi_head import (
    Attention,
    AttentionQKV,
    CausalAttention,
    ConfigurableAttention,
)
from stackwise.layers.attention.patches import PatchSequence
from stackwise.layers.attention.positions import PositionalEncoding, ShiftRight
from stackwise.layers.attention.relative import DistanceAttention, DistanceBiases
from stackwise.layers.attention.self_attention import SelfAttention
from stackwise.layers.attention.token_pooling import TokenPooling

__all__ = [
    "Attention",
    "AttentionQKV",
    "AxialPositionalEncoding",
    "CausalAttention",
    "ConfigurableAttention",
    "DistanceAttention",
    "DistanceBiases",
    "DotProductAttention",
    "DotProductCausalAttention",
    "EfficientAttentionBase",
    "EncDecAttention",
    "EncoderDecoderMask",
    "GroupedQueryAttention",
    "LSHSelfAttention",
    "MergeHeads",
    "PaddingMask",
    "PatchSequence",
    "PositionalEncoding",
    "PureAttention",
    "RotaryPositions",
    "Rotate",
    "SelfAttention",
    "ShiftRight",
    "SinCosPositionalEncoding",
    "SplitIntoHeads",
    "TokenPooling",
    "ValueResidual",
    "apply_broadcasted_dropout",
    "attend",
    "hash_vecs",
    "length_normalized",
    "look_adjacent",
    "mask_self_attention",
    "rotate",
]
