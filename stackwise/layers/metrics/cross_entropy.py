"""Cross-entropy losses, in nats.

For categories, the model gives `[..., n_categories]` and the targets are ids `[...]`. An id that
names no category, such as -1 for padding, is like a one-hot vector of zeros. Give it weight 0.
"""

from collections.abc import Sequence
from functools import partial

from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Function
from stackwise.layers.core import LogSoftmax
from stackwise.layers.metrics.weighting import (
    WeightedSum,
    aligned,
    mean,
    metric,
    weighted_mean,
    weighted_mean_layer,
)


@configurable("trax.layers")
def CategoryCrossEntropy(label_smoothing: float | None = None, *, cutoff: float = 0.0) -> PureLayer:
    """Maps `(logits, targets)` to the mean cross-entropy; see `WeightedCategoryCrossEntropy`."""
    options = _checked_options(label_smoothing, cutoff)
    return _FromLogits("CategoryCrossEntropy", mean, 2, options)


@configurable("trax.layers")
def WeightedCategoryCrossEntropy(
    label_smoothing: float | None = None, cutoff: float = 0.0
) -> PureLayer:
    """Maps `(logits, targets, weights)` to the weighted mean of `-sum(q * log_softmax(logits))`.

    Args:
        label_smoothing: A number `s` from 0 to 1; `q = (1 - s) * one_hot(target) + s / n`.
        cutoff: Each position's loss becomes `max(loss, cutoff) - cutoff`, so that positions which
            are good enough already give no gradient.
    """
    options = _checked_options(label_smoothing, cutoff)
    return _FromLogits("WeightedCategoryCrossEntropy", weighted_mean, 3, options)


def _checked_options(label_smoothing: float | None, cutoff: float) -> dict[str, float]:
    if label_smoothing is not None and not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must lie between 0 and 1; got {label_smoothing}.")
    return {"smoothing": label_smoothing or 0.0, "cutoff": cutoff}


def _from_logits(logits: Array, targets: Array, smoothing: float, cutoff: float) -> Array:
    logits = np.asarray(logits).astype(np.promote_types(np.result_type(logits), np.float32))
    losses = kernels.cross_entropy(logits, aligned(targets, logits.shape[:-1]), smoothing)
    return np.maximum(losses, cutoff) - cutoff if cutoff else losses


class _FromLogits(PureLayer):
    """A loss that applies `average`, a plain or weighted mean, to the positions' cross-entropy."""

    def __init__(self, name: str, average: Function, n_in: int, options: dict[str, float]) -> None:
        losses = partial(_from_logits, **options)
        traits = STOCK.replace(cross_entropy_of="logits", loss_per_position=losses)
        super().__init__(partial(_averaged, losses, average), n_in, 1, name, traits=traits)


def _averaged(losses: Function, average: Function, inputs: Sequence[Array]) -> Array:
    logits, targets, *weights = inputs
    return average(losses(logits, targets), *weights)


@configurable("trax.layers")
def CrossEntropyLoss() -> Layer:
    """Maps `(log_probs, targets, weights)` to the weighted mean of `-log_probs[target]`.

    The model must end in `LogSoftmax`. For logits, use `WeightedCategoryCrossEntropy`.
    """
    return metric(
        "CrossEntropyLoss",
        _cross_entropy(),
        weighted_mean_layer(),
        cross_entropy_of="log_probs",
        loss_per_position=_from_log_probs,
    )


@configurable("trax.layers")
def CrossEntropyLossWithLogSoftmax() -> Layer:
    """Like `CrossEntropyLoss`, for logits."""
    return metric(
        "CrossEntropyLossWithLogSoftmax",
        LogSoftmax(-1),
        _cross_entropy(),
        weighted_mean_layer(),
        cross_entropy_of="logits",
        loss_per_position=partial(_from_logits, smoothing=0.0, cutoff=0.0),
    )


@configurable("trax.layers")
def CrossEntropySum() -> Layer:
    """Like `CrossEntropyLoss`, with the weighted sum instead of the mean."""
    return metric("CrossEntropySum", _cross_entropy(), WeightedSum(), cross_entropy_of="log_probs")


def _cross_entropy() -> PureLayer:
    return Fn("_CrossEntropy", _from_log_probs, traits=STOCK)


def _from_log_probs(log_probs: Array, targets: Array) -> Array:
    return -kernels.pick(log_probs, aligned(targets, log_probs.shape[:-1]))


@configurable("trax.layers")
def BinaryCrossEntropy() -> PureLayer:
    """Maps `(logits, targets)` to the mean of `-t * log(p) - (1 - t) * log(1 - p)`.

    Here `p = sigmoid(logits)`, and each target `t` lies between 0 and 1.
    """
    traits = STOCK.replace(cross_entropy_of="binary")
    return Fn("BinaryCrossEntropy", _binary_from_logits, traits=traits)


def _binary_from_logits(logits: Array, targets: Array) -> Array:
    return mean(_binary_losses(logits, targets))


@configurable("trax.layers")
def WeightedBinaryCrossEntropy() -> PureLayer:
    """Like `BinaryCrossEntropy`, as a weighted mean from `(logits, targets, weights)`.

    With logits `[batch, n_labels]`, an example may have any number of the labels.
    """
    traits = STOCK.replace(cross_entropy_of="binary")
    return Fn("WeightedBinaryCrossEntropy", _weighted_binary_from_logits, traits=traits)


def _weighted_binary_from_logits(logits: Array, targets: Array, weights: Array) -> Array:
    return weighted_mean(_binary_losses(logits, targets), weights)


def _binary_losses(logits: Array, targets: Array) -> Array:
    t = aligned(targets, logits.shape).astype(np.float32)
    return t * np.logaddexp(0.0, -logits) + (1.0 - t) * np.logaddexp(0.0, logits)


@configurable("trax.layers")
def BinaryCrossEntropyLoss() -> Layer:
    """Maps `(p, targets, weights)` to the weighted mean of `-t * log(p) - (1 - t) * log(1 - p)`.

    The model gives probabilities `p`. Each logarithm is at least `log(1e-30)`, so that a
    probability that has rounded to 0 or 1 gives a finite loss.
    """
    steps = _binary_cross_entropy(), weighted_mean_layer()
    return metric("BinaryCrossEntropyLoss", *steps, cross_entropy_of="binary")


@configurable("trax.layers")
def BinaryCrossEntropySum() -> Layer:
    """Like `BinaryCrossEntropyLoss`, with the weighted sum instead of the mean."""
    steps = _binary_cross_entropy(), WeightedSum()
    return metric("BinaryCrossEntropySum", *steps, cross_entropy_of="binary")


def _binary_cross_entropy() -> PureLayer:
    return Fn("_BinaryCrossEntropy", _binary_from_probabilities, traits=STOCK)


def _binary_from_probabilities(p: Array, targets: Array) -> Array:
    t = aligned(targets, p.shape).astype(np.float32)
    log_p, log_not_p = (np.log(np.where((q >= 0) & (q < 1e-30), 1e-30, q)) for q in (p, 1.0 - p))
    return -t * log_p - (1.0 - t) * log_not_p
