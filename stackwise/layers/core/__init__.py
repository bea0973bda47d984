"""The basic layers and functions."""

from stackwise.layers.core.functions import (
    ArgMax,
    Flatten,
    L2Normalize,
    LogSoftmax,
    LogSumExp,
    Max,
    Mean,
    Min,
    Negate,
    Softmax,
    StopGradient,
    Sum,
    ThresholdToBinary,
    ToFloat,
)
from stackwise.layers.core.noise import Dropout, RandomUniform
from stackwise.layers.core.probability import (
    log_gaussian_diag_pdf,
    log_gaussian_pdf,
    log_softmax,
    logsoftmax_sample,
    multigaussian_loss,
    one_hot,
)
from stackwise.layers.core.probes import PrintShape, SummaryImage, SummaryScalar
from stackwise.layers.core.weighted import Dense, Embedding, LocallyConnected1d, Weights

__all__ = [
    "ArgMax",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "L2Normalize",
    "LocallyConnected1d",
    "LogSoftmax",
    "LogSumExp",
    "Max",
    "Mean",
    "Min",
    "Negate",
    "PrintShape",
    "RandomUniform",
    "Softmax",
    "StopGradient",
    "Sum",
    "SummaryImage",
    "SummaryScalar",
    "ThresholdToBinary",
    "ToFloat",
    "Weights",
    "log_gaussian_diag_pdf",
    "log_gaussian_pdf",
    "log_softmax",
    "logsoftmax_sample",
    "multigaussian_loss",
    "one_hot",
]
