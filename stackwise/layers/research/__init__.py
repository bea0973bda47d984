"""The layers of Trax's papers, which `layers` imports when one of them is first used."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.layers.research.experts import BlockSparseFF, SwitchSparseFF
from stackwise.layers.research.favor import CausalFavor, CausalFavorAttention, Favor, FavorAttention
from stackwise.layers.research.fixed_base import FixedBasePositionalEncoding
from stackwise.layers.research.lsh_wrapper import PureLSHSelfAttentionWrapper
from stackwise.layers.research.permutations import permute_via_gather, permute_via_sort
from stackwise.layers.research.pure_lsh import MixedLSHSelfAttention, PureLSHSelfAttention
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
from stackwise.layers.research.sparse_attention import (
    ConvCausalAttention,
    LowRankCausalAttention,
    ModularCausalAttention,
    MultiplicativeCausalAttention,
    MultiplicativeConvCausalAttention,
    MultiplicativeModularCausalAttention,
)
from stackwise.layers.research.sparse_dense import (
    EinsumDense,
    FactoredDense,
    LocallyConnectedDense,
    LocallyConvDense,
    LowRankDense,
    MergeLastTwoAxes,
    MultiplicativeModularSparseDense,
    RandomLayer,
    SparseDenseWithOptions,
    SplitLastAxis,
)
from stackwise.layers.research.sparse_ff import SparseFF

__all__ = [
    "AttentionResampling",
    "AveragePooling",
    "BlockSparseFF",
    "CausalFavor",
    "CausalFavorAttention",
    "ConvCausalAttention",
    "CreateAttentionMaskLayer",
    "EinsumDense",
    "FactoredDense",
    "Favor",
    "FavorAttention",
    "FeedForwardBlock",
    "FixedBasePositionalEncoding",
    "LinearPooling",
    "LinearUpsampling",
    "LocallyConnectedDense",
    "LocallyConvDense",
    "LowRankCausalAttention",
    "LowRankDense",
    "MergeLastTwoAxes",
    "MixedLSHSelfAttention",
    "ModularCausalAttention",
    "MultiplicativeCausalAttention",
    "MultiplicativeConvCausalAttention",
    "MultiplicativeModularCausalAttention",
    "MultiplicativeModularSparseDense",
    "NaiveUpsampling",
    "NoUpsampling",
    "PositionalEmbeddings",
    "PureLSHSelfAttention",
    "PureLSHSelfAttentionWrapper",
    "RandomLayer",
    "RelativeAttention",
    "RelativeAttentionLMLayer",
    "RelativeAttentionLayer",
    "RelativeAttentionWrapper",
    "ShiftRightCls",
    "SparseDenseWithOptions",
    "SparseFF",
    "SplitLastAxis",
    "SwitchSparseFF",
    "calc_funnel_ratio",
    "get_rel_att_inputs",
    "permute_via_gather",
    "permute_via_sort",
]

_serve_old_names(__name__)
