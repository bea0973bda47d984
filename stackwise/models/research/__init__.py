"""The models of Trax's papers, which `models` imports when one of them is first used."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.models.research.bert import BERT, BERTClassifierHead, BERTRegressionHead
from stackwise.models.research.hourglass import HourglassLM
from stackwise.models.research.reformer_shorten import ReformerShortenLM
from stackwise.models.research.rse import ResidualShuffleExchange
from stackwise.models.research.terraformer import ConfigurableTerraformer, Reformer2
from stackwise.models.research.transformer2 import Transformer2

__all__ = [
    "BERT",
    "BERTClassifierHead",
    "BERTRegressionHead",
    "ConfigurableTerraformer",
    "HourglassLM",
    "Reformer2",
    "ReformerShortenLM",
    "ResidualShuffleExchange",
    "Transformer2",
]

_serve_old_names(__name__)
