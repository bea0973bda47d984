"""The models of Trax's papers, which `models` imports when one of them is first used."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.models.research.reformer_shorten import ReformerShortenLM
from stackwise.models.research.terraformer import ConfigurableTerraformer, Reformer2
from stackwise.models.research.transformer2 import Transformer2

__all__ = [
    "ConfigurableTerraformer",
    "Reformer2",
    "ReformerShortenLM",
    "Transformer2",
]

_serve_old_names(__name__)
