"""How often a model's best guess is right."""

from collections.abc import Sequence
from functools import partial

from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.layers.core import ArgMax, one_hot
from stackwise.layers.metrics.sums import from_sums
from stackwise.layers.metrics.weighting import (
    aligned,
    aligned_weights,
    mean,
    metric,
    ratio,
    weighted_mean,
    weighted_mean_layer,
)


def _matches(predictions: Array, targets: Array) -> Array:
    return np.equal(predictions, aligned(targets, predictions.shape)).astype(np.float32)


def _argmax_matches(scores: Array, targets: Array) -> Array:
    return _matches(np.argmax(scores, axis=-1), targets)


@configurable("trax.layers")
def CategoryAccuracy() -> PureLayer:
    """Maps `(scores, targets)` to the share of positions whose highest score is the target's."""
    return Fn("CategoryAccuracy", _category_accuracy, traits=STOCK)


def _category_accuracy(scores: Array, targets: Array) -> Array:
    return mean(_argmax_matches(scores, targets))


@configurable("trax.layers")
def WeightedCategoryAccuracy() -> PureLayer:
    """Like `CategoryAccuracy`, as a weighted mean from `(scores, targets, weights)`."""
    return Fn("WeightedCategoryAccuracy", _weighted_category_accuracy, traits=STOCK)


def _weighted_category_accuracy(scores: Array, targets: Array, weights: Array) -> Array:
    return weighted_mean(_argmax_matches(scores, targets), weights)


@configurable("trax.layers")
def MaskedSequenceAccuracy() -> PureLayer:
    """Maps `(scores, targets, weights)` to the share of sequences with no unmasked mistake."""
    return Fn("MaskedSequenceAccuracy", _masked_sequence_accuracy, traits=STOCK)


def _masked_sequence_accuracy(scores: Array, targets: Array, weights: Array) -> Array:
    return _sequence_mean(_argmax_matches(scores, targets), np.not_equal(weights, 0))


@configurable("trax.layers")
def Accuracy(classifier: Layer | None = None) -> Layer:
    """Maps `(outputs, targets, weights)` to the weighted mean of `classifier(outputs) == targets`.

    The default classifier is `ArgMax`.
    """
    return metric(
        "Accuracy",
        classifier or ArgMax(-1),
        Fn("_Accuracy", _matches, traits=STOCK),
        weighted_mean_layer(),
    )


@configurable("trax.layers")
def SequenceAccuracy(classifier: Layer | None = None) -> Layer:
    """Like `Accuracy`, but the mean over sequences of `1 - min(1, weight of its mistakes)`."""
    average = Fn("_WeightedSequenceMean", _sequence_mean, traits=STOCK)
    return metric(
        "SequenceAccuracy",
        classifier or ArgMax(-1),
        Fn("_Accuracy", _matches, traits=STOCK),
        average,
    )


def _sequence_mean(matches: Array, weights: Array) -> Array:
    mistakes = (1.0 - matches) * aligned_weights(weights, matches.shape)
    return mean(1.0 - np.minimum(1.0, np.sum(mistakes, axis=-1)))


@configurable("trax.layers")
def MacroAveragedFScore(
    beta: float = 1.0, initial_category_index: int = 0, *, takes_weights: bool = False
) -> PureLayer:
    """Maps `(scores, targets)` to the mean F-score of the categories from the given index on.

    A category's score is `(1 + beta**2) * hits / (beta**2 * n_targets + n_predictions)`, or 0. An
    evaluation counts over all its batches. With `takes_weights`, a third input says how much each
    position counts, so that padding can have 0.
    """
    f = _f_score_with_weights if takes_weights else _f_score
    score = partial(f, beta=beta, first=initial_category_index, is_weighted=False)
    return Fn("MacroAveragedFScore", score, traits=STOCK)


@configurable("trax.layers")
def WeightedFScore(
    beta: float = 1.0, initial_category_index: int = 0, *, takes_weights: bool = False
) -> PureLayer:
    """Like `MacroAveragedFScore`, with each category weighted by its number of targets."""
    f = _f_score_with_weights if takes_weights else _f_score
    score = partial(f, beta=beta, first=initial_category_index, is_weighted=True)
    return Fn("WeightedFScore", score, traits=STOCK)


def _f_score(scores: Array, targets: Array, beta: float, first: int, is_weighted: bool) -> Array:
    return _f_score_with_weights(scores, targets, 1.0, beta, first, is_weighted)


def _f_score_with_weights(
    scores: Array, targets: Array, weights: Array, beta: float, first: int, is_weighted: bool
) -> Array:
    def result(counts: Sequence[Array]) -> Array:
        hits, n_targets, n_predictions = (x[first:] for x in counts)
        f_scores = ratio((1 + beta**2) * hits, beta**2 * n_targets + n_predictions)
        if is_weighted:
            return ratio(np.sum(n_targets * f_scores), np.sum(n_targets))
        return np.mean(f_scores)

    return from_sums(result, _category_counts(scores, targets, weights))


def _category_counts(scores: Array, targets: Array, weights: Array) -> list[Array]:
    """Returns each category's weighted numbers of hits, of targets and of predictions."""
    predictions = np.argmax(scores, axis=-1)
    predicted, wanted = (
        one_hot(np.reshape(ids, (-1,)), scores.shape[-1])
        for ids in (predictions, aligned(targets, predictions.shape))
    )
    weights = np.reshape(aligned_weights(weights, predictions.shape), (-1, 1))
    return [np.sum(weights * x, 0) for x in (predicted * wanted, wanted, predicted)]
