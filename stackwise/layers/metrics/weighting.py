"""Lines up targets and weights with a model's outputs, and averages over them.

NumPy's broadcasting would turn `[batch, 1]` against `[batch]` into a square, and the metric into a
wrong number. So shapes must agree here, apart from last axes of size 1.

Every mean passes its total weight through `denominator`. Evaluation and gradient accumulation hook
into that function, to combine the means of several batches into the exact mean of them all.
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
from stackwise.layers.metrics.sums import from_sums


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

    With it, the means of several batches combine into the mean of them all. Blocks nest.
    """
    noted: list[Array] = []
    outer = _hook.get()

    def note(total: Array) -> Array:
        noted.append(total)
        return _replaced(outer, total)

    with _hooked(note, 1):
        yield noted


def as_part_of_a_batch(n_parts: int, denominators: list[Array]) -> AbstractContextManager[None]:
    """Rescales a loss on one of `n_parts` parts, so that the parts' plain mean is the batch's loss.

    `denominators` are the means, over the parts, of those that `noting_denominators` gives.
    """
    rest = iter(denominators)
    return _hooked(lambda _: next(rest), n_parts)


def denominator(total: Array) -> Array:
    """Returns what a mean with the total weight `total` divides by: that, unless a hook is set."""
    return _replaced(_hook.get(), total)


def _replaced(hook: _DenominatorHook | None, total: Array) -> Array:
    # The hook skips means inside an inner transformation, whose tracers must not leak out of it.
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
    """Computes `numerator / total`, with 1 in place of a zero `total`, so that 0 / 0 gives 0."""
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
    denominator(math.prod(values.shape))  # Only reports the count; equal parts need no rescaling.
    return np.mean(values)


@configurable("trax.layers")
def WeightedSum() -> PureLayer:
    """Maps `(values, weights)` to `sum(weights * values)`, in an evaluation over all batches."""
    return Fn("WeightedSum", _sum_of_one_batch, traits=STOCK)


def _sum_of_one_batch(values: Array, weights: Array) -> Array:
    hook = _hook.get()
    n_parts = hook.n_parts if hook else 1  # The parts' losses are averaged, but a sum must add up.
    return from_sums(lambda total: total * n_parts, weighted_sum(values, weights))


def weighted_mean_layer() -> PureLayer:
    """Maps `(values, weights)` to their `weighted_mean`."""
    return Fn("_WeightedMean", weighted_mean, traits=STOCK)


def metric(name: str, *steps: Layer, **traits: Any) -> Layer:
    """Returns a `Serial` that prints as one layer, with the given traits."""
    return declare(Serial(steps, name=name, sublayers_to_print=[]), **traits)
