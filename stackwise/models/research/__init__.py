"""The models of Trax's papers, which `models` imports when one of them is first used."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.models.research.bert import BERT, BERTClassifierHead, BERTRegressionHead
from stackwise.models.research.hourglass import HourglassLM
from stackwise.models.research.rse import ResidualShuffleExchange

__all__ = [
    "BERT",
    "BERTClassifierHead",
    "BERTRegressionHead",
    "HourglassLM",
    "ResidualShuffleExchange",
]

_serve_old_names(__name__)
