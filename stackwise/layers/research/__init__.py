"""The layers of Trax's papers, which `layers` imports when one of them is first used."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.layers.research.relative_attention import (
    CreateAttentionMaskLayer,
    PositionalEmbeddings,
    RelativeAttention,
    RelativeAttentionLayer,
    RelativeAttentionLMLayer,
    RelativeAttentionWrapper,
    ShiftRightCls,
    calc_funnel_ratio,
    get_rel_att_inputs,
)
from stackwise.layers.research.resamplers import (
    AttentionResampling,
    AveragePooling,
    FeedForwardBlock,
    LinearPooling,
    LinearUpsampling,
    NaiveUpsampling,
    NoUpsampling,
)

__all__ = []
__all__ = [
    "AttentionResampling",
    "AveragePooling",
    "CreateAttentionMaskLayer",
    "FeedForwardBlock",
    "LinearPooling",
    "LinearUpsampling",
    "NaiveUpsampling",
    "NoUpsampling",
    "PositionalEmbeddings",
    "RelativeAttention",
    "RelativeAttentionLMLayer",
    "RelativeAttentionLayer",
    "RelativeAttentionWrapper",
    "ShiftRightCls",
    "calc_funnel_ratio",
    "get_rel_att_inputs",
]

_serve_old_names(__name__)
