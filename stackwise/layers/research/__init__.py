"""The layers of Trax's papers, which `layers` imports when one of them is first used."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.layers.research.lsh_wrapper import PureLSHSelfAttentionWrapper
from stackwise.layers.research.permutations import permute_via_gather, permute_via_sort
from stackwise.layers.research.pure_lsh import MixedLSHSelfAttention, PureLSHSelfAttention

__all__ = [
    "MixedLSHSelfAttention",
    "PureLSHSelfAttention",
    "PureLSHSelfAttentionWrapper",
    "permute_via_gather",
    "permute_via_sort",
]

_serve_old_names(__name__)
