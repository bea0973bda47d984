"""Lines up targets and weights with a model's outputs, and averages over them.

NumPy's broadcasting would turn `[batch, 1]` against `[batch]` into a square, and the metric into a
wrong number. So shapes must agree here, apart from last axes of size 1.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.traits import STOCK, declare
from stackwise.combinators import Serial
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Array, Shape


class _DenominatorHook(NamedTuple):
    """Replaces the denominator of each mean that is taken under one trace."""

    trace: object
    replace: Callable[[Array], Array]
    n_parts: int


_hook: ContextVar[_DenominatorHook | None] = ContextVar("denominators", default=None)


@contextlib.contextmanager
def _hooked(replace: Callable[[Array], Array], n_parts: int) -> Iterator[None]:
    token = _hook.set(_DenominatorHook(active().current_trace(), replace, n_parts))
    try:
        yield
    finally:
        _hook.reset(token)


@contextlib.contextmanager
def noting_denominators() -> Iterator[list[Array]]:
    """Yields a list that gets the total weight of each mean that a metric takes in the block.

    With it, the means of several batches combine into the mean of them all.
    """
    noted: list[Array] = []

    def note(total: Array) -> Array:
        noted.append(total)
        return total

    with _hooked(note, 1):
        yield noted


def as_part_of_a_batch(n_parts: int, denominators: list[Array]) -> AbstractContextManager[None]:
    """Makes the plain mean of the parts' losses that of the whole batch.

    `denominators` are the means, over the parts, of those that `noting_denominators` gives.
    """
    rest = iter(denominators)
    return _hooked(lambda _: next(rest), n_parts)


def denominator(total: Array) -> Array:
    """Returns what a mean whose weights add up to `total` divides by."""
    hook = _hook.get()
    # A value from inside another transformation could not get out of it.
    return hook.replace(total) if hook and hook.trace == active().current_trace() else total


def aligned(targets: Array, shape: Shape) -> Array:
    """Returns `targets` in `shape`, that of the model's predictions."""
    given = np.shape(targets)
    if _without_last_ones(given) != _without_last_ones(shape):
        raise ValueError(
            f"The targets have the shape {given}, but the model's predictions have {shape}. "
            "Give one target per prediction; categories are integer ids, not one-hot vectors."
        )
    return np.reshape(targets, shape)


def aligned_weights(weights: Array, shape: Shape) -> Array:
    """Returns float32 weights in `shape`. Missing last axes, and axes of size 1, are repeated."""
    given = _without_last_ones(np.shape(weights))
    padded = given + (1,) * (len(shape) - len(given))
    if len(given) > len(shape) or any(w not in (1, s) for w, s in zip(padded, shape, strict=True)):
        raise ValueError(
            f"The loss weights have the shape {np.shape(weights)}, but the targets have {shape}. "
            "Give one weight per target, or per example."
        )
    return np.broadcast_to(np.reshape(weights, padded).astype(np.float32), shape)


def _without_last_ones(shape: Shape) -> Shape:
    shape = tuple(shape)
    while shape[-1:] == (1,):
        shape = shape[:-1]
    return shape


def ratio(numerator: Array, total: Array) -> Array:
    """Divides, where a zero denominator goes with a zero numerator and gives 0."""
    return numerator / np.where(total == 0, 1.0, total)


def weighted_sum(values: Array, weights: Array) -> Array:
    """Computes `sum(weights * values)`, in which a weight of 0 hides even an infinite value."""
    weights = aligned_weights(weights, values.shape)
    return np.sum(weights * np.where((weights == 0) & ~np.isfinite(values), 0.0, values))


def weighted_mean(values: Array, weights: Array) -> Array:
    """Computes `sum(weights * values) / sum(weights)`, or 0 if every weight is 0."""
    weights = aligned_weights(weights, values.shape)
    return ratio(weighted_sum(values, weights), denominator(np.sum(weights)))


def mean(values: Array) -> Array:
    """Computes the mean of all the values."""
    denominator(math.prod(values.shape))
    return np.mean(values)


@configurable("trax.layers")
def WeightedSum() -> PureLayer:
    """Maps `(values, weights)` to `sum(weights * values)`."""
    return Fn("WeightedSum", _sum_of_one_batch, traits=STOCK)


def _sum_of_one_batch(values: Array, weights: Array) -> Array:
    denominator(1)
    return weighted_sum(values, weights) * (hook.n_parts if (hook := _hook.get()) else 1)


def weighted_mean_layer() -> PureLayer:
    """Maps `(values, weights)` to their `weighted_mean`."""
    return Fn("_WeightedMean", weighted_mean, traits=STOCK)


def metric(name: str, *steps: Layer, **traits: Any) -> Layer:
    """Returns a `Serial` that prints as one layer, with the given traits."""
    return declare(Serial(steps, name=name, sublayers_to_print=[]), **traits)
