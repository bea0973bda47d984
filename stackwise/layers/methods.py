"""Layers for training methods: ensembles, contrastive losses, clustering, retrieval and noise."""

from stackwise.layers.attention.retrieval import MemoryAttention
from stackwise.layers.clustering import KMeans
from stackwise.layers.contrastive import (
    CosineLoss,
    InfoNCELoss,
    MomentumEncoder,
    SupervisedContrastiveLoss,
    SymmetricContrastiveLoss,
)
from stackwise.layers.core.weight_noise import WeightNoise
from stackwise.layers.ensembles import Ensemble, EnsembleMean, PerMember
from stackwise.layers.metrics.auxiliary import AuxiliaryLoss
from stackwise.layers.running_statistics import RunningNormalize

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
    "SupervisedContrastiveLoss",
    "SymmetricContrastiveLoss",
    "WeightNoise",
]
