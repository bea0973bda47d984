"""Losses and metrics: layers from the model's outputs and the rest of the batch to a scalar."""

from stackwise.layers.metrics.accuracy import (
    Accuracy,
    CategoryAccuracy,
    MacroAveragedFScore,
    MaskedSequenceAccuracy,
    SequenceAccuracy,
    WeightedCategoryAccuracy,
    WeightedFScore,
)
from stackwise.layers.metrics.cross_entropy import (
    BinaryCrossEntropy,
    BinaryCrossEntropyLoss,
    BinaryCrossEntropySum,
    CategoryCrossEntropy,
    CrossEntropyLoss,
    CrossEntropyLossWithLogSoftmax,
    CrossEntropySum,
    WeightedBinaryCrossEntropy,
    WeightedCategoryCrossEntropy,
)
from stackwise.layers.metrics.distances import L2Loss, RSquared, SmoothL1Loss, TripletLoss
from stackwise.layers.metrics.sums import Metric
from stackwise.layers.metrics.weighting import WeightedSum

__all__ = [
    "Accuracy",
    "BinaryCrossEntropy",
    "BinaryCrossEntropyLoss",
    "BinaryCrossEntropySum",
    "CategoryAccuracy",
    "CategoryCrossEntropy",
    "CrossEntropyLoss",
    "CrossEntropyLossWithLogSoftmax",
    "CrossEntropySum",
    "L2Loss",
    "MacroAveragedFScore",
    "MaskedSequenceAccuracy",
    "Metric",
    "RSquared",
    "SequenceAccuracy",
    "SmoothL1Loss",
    "TripletLoss",
    "WeightedBinaryCrossEntropy",
    "WeightedCategoryAccuracy",
    "WeightedCategoryCrossEntropy",
    "WeightedFScore",
    "WeightedSum",
]
