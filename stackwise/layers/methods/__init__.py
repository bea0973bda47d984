"""Layers for methods of training: ensembles, contrast, clustering, retrieval and noise."""

from stackwise.layers.methods.auxiliary import AuxiliaryLoss
from stackwise.layers.methods.clustering import KMeans
from stackwise.layers.methods.contrast import (
    CosineLoss,
    InfoNCELoss,
    MomentumEncoder,
    SymmetricContrastiveLoss,
)
from stackwise.layers.methods.ensembles import Ensemble, EnsembleMean, PerMember
from stackwise.layers.methods.retrieval import MemoryAttention
from stackwise.layers.methods.statistics import RunningNormalize
from stackwise.layers.methods.weight_noise import WeightNoise

__all__ = [
    "AuxiliaryLoss",
    "CosineLoss",
    "Ensemble",
    "EnsembleMean",
    "InfoNCELoss",
    "KMeans",
    "MemoryAttention",
    "MomentumEncoder",
    "PerMember",
    "RunningNormalize",
    "SymmetricContrastiveLoss",
    "WeightNoise",
]
