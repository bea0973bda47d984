"""Losses that measure how far apart numbers or vectors are."""

from collections.abc import Sequence
from functools import partial

from stackwise.base import Fn, PureLayer
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.layers.metrics.sums import from_sums
from stackwise.layers.metrics.weighting import aligned, aligned_weights, ratio, weighted_mean

# A variance below this share of the mean square keeps under three digits in sums of float32.
_LEAST_VARIANCE = 1e-4


@configurable("trax.layers")
def L2Loss() -> PureLayer:
    """Maps `(outputs, targets, weights)` to the weighted mean of `(outputs - targets)**2`."""
    return Fn("L2Loss", _l2_loss, traits=STOCK)


def _l2_loss(outputs: Array, targets: Array, weights: Array) -> Array:
    return weighted_mean((outputs - aligned(targets, outputs.shape)) ** 2, weights)


@configurable("trax.layers")
def SmoothL1Loss() -> PureLayer:
    """Like `L2Loss`, with `d**2 / 2` for a distance `d` below 1, and `d - 1/2` from there on."""
    return Fn("SmoothL1Loss", _smooth_l1_loss, traits=STOCK)


def _smooth_l1_loss(outputs: Array, targets: Array, weights: Array) -> Array:
    distance = np.abs(outputs - aligned(targets, outputs.shape))
    return weighted_mean(np.where(distance < 1, 0.5 * distance**2, distance - 0.5), weights)


@configurable("trax.layers")
def RSquared(*, center: float = 0.0) -> PureLayer:
    """Maps `(outputs, targets, weights)` to `1 - mean squared error / variance of the targets`.

    Both are weighted, and an evaluation takes them over all its batches. For outputs `[..., n]` it
    is the mean of the `n` scores.

    It is NaN if the targets deviate by under 1% of their distance from `center`, as rounding would
    then decide it. For such targets, years say, pass a number near their mean.
    """
    return Fn("RSquared", partial(_r_squared, center=center), traits=STOCK)


def _r_squared(outputs: Array, targets: Array, weights: Array, center: float) -> Array:
    targets = aligned(targets, outputs.shape).astype(np.float32)
    weights = aligned_weights(weights, outputs.shape)
    terms = 1.0, targets - center, (targets - center) ** 2, (outputs - targets) ** 2
    axes = tuple(range(max(1, len(outputs.shape) - 1)))
    sums = [np.sum(weights * np.where(weights == 0, 0.0, x), axes) for x in terms]
    return from_sums(_r_squared_of_sums, sums)


def _r_squared_of_sums(sums: Sequence[Array]) -> Array:
    mean, mean_square, error = (ratio(x, sums[0]) for x in sums[1:])
    variance = mean_square - mean**2
    is_known = variance > _LEAST_VARIANCE * mean_square
    return np.mean(np.where(is_known, 1 - ratio(error, variance), np.nan))


@configurable("trax.layers")
def TripletLoss(margin: float = 0.25) -> PureLayer:
    """Maps two batches of embeddings, `[batch, depth]` each, to a loss that pairs them up by row.

    In each row of the scores `v1 @ v2.T`, the diagonal entry is the positive and the others are
    negatives. The loss is the mean over rows of
    `max(0, margin - positive + hardest negative) + max(0, margin - positive + mean negative)`.
    Put `L2Normalize` before it to score by cosine.
    """
    return Fn("TripletLoss", partial(_triplet_loss, margin=margin), traits=STOCK)


def _triplet_loss(v1: Array, v2: Array, margin: float) -> Array:
    if len(v1.shape) != 2 or v1.shape != v2.shape:
        raise ValueError(f"Both inputs must be [batch, depth]; got {v1.shape} and {v2.shape}.")
    batch = v1.shape[0]
    if batch < 2:
        raise ValueError("The negatives are the other rows, so the batch size must be at least 2.")
    scores = np.matmul(v1, np.transpose(v2))
    is_positive = np.eye(batch, dtype=bool)
    hardest = np.max(np.where(is_positive, -np.inf, scores), axis=1)
    mean = np.sum(np.where(is_positive, 0.0, scores), axis=1) / (batch - 1)
    shortfall = margin - np.diagonal(scores)
    return np.mean(np.maximum(0.0, shortfall + hardest) + np.maximum(0.0, shortfall + mean))
