"""Losses that measure how far apart numbers or vectors are."""

from functools import partial

from stackwise.base import Fn, PureLayer
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.layers.metrics.weighting import aligned, weighted_mean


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
