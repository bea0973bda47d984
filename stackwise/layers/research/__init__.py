"""The layers of Trax's papers, which `layers` imports when one of them is first used."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.layers.research.experts import BlockSparseFF, SwitchSparseFF
from stackwise.layers.research.favor import CausalFavor, CausalFavorAttention, Favor, FavorAttention
from stackwise.layers.research.fixed_base import FixedBasePositionalEncoding
from stackwise.layers.research.lsh_wrapper import PureLSHSelfAttentionWrapper
from stackwise.layers.research.permutations import permute_via_gather, permute_via_sort
from stackwise.layers.research.pure_lsh import MixedLSHSelfAttention, PureLSHSelfAttention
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
    "BlockSparseFF",
    "CausalFavor",
    "CausalFavorAttention",
    "ConvCausalAttention",
    "EinsumDense",
    "FactoredDense",
    "Favor",
    "FavorAttention",
    "FixedBasePositionalEncoding",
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
    "PureLSHSelfAttention",
    "PureLSHSelfAttentionWrapper",
    "RandomLayer",
    "SparseDenseWithOptions",
    "SparseFF",
    "SplitLastAxis",
    "SwitchSparseFF",
    "permute_via_gather",
    "permute_via_sort",
]

_serve_old_names(__name__)
