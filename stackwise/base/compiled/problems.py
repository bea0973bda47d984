"""Counts, on the device, the values in a call that make its result wrong without an error.

An id beyond an embedding is one: compiled code cannot raise, so the layer clips it. The layer also
calls `add`. Training and decoding wrap their calls in `counted`, and warn on the host.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Array, Function, Shape, Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer

# By the text of each warning, how often its cause occurred. Averaging may scale a count.
Counts: TypeAlias = dict[str, Array]


class _Counter(NamedTuple):
    trace: object
    counts: Counts


_counter: ContextVar[_Counter | None] = ContextVar("problems", default=None)


def counted(function: Function) -> Callable[..., tuple[Tree, Counts]]:
    """Makes a function return `(its result, the counts of its call)`.

    A layer that transforms a call wraps it in this too, and passes the counts on to `add`. Without
    that they are not taken, since no traced value may leave its transformation.
    """

    def call(*arguments: Tree) -> tuple[Tree, Counts]:
        token = _counter.set(counter := _Counter(active().current_trace(), {}))
        try:
            return function(*arguments), counter.counts
        finally:
            _counter.reset(token)

    return call


def are_counted() -> bool:
    """Tells whether `add` would have any effect here."""
    counter = _counter.get()
    return counter is not None and counter.trace == active().current_trace()


def add(counts: Counts) -> None:
    """Adds the sum of each array, of counts or of booleans, to the count for its warning."""
    if are_counted() and (counter := _counter.get()):
        for warning, values in counts.items():
            total = np.sum(np.asarray(values).astype(np.float32))
            counter.counts[warning] = counter.counts.get(warning, 0.0) + total


def warn(counts: Counts, given: set[str], category: type[Warning] = UserWarning) -> None:
    """Warns of each problem that has occurred, unless it is among those `given`; adds it there."""
    for warning, count in counts.items():
        if warning not in given and count:
            given.add(warning)
            warnings.warn(warning, category, stacklevel=3)


def count_wrong_targets(
    loss: Layer, scores: Shape, targets: Array, weights: Array = None, *others: Array
) -> None:
    """Counts the targets that a cross-entropy cannot score, unless their weight is 0.

    `scores` is the shape of the loss's first input, and the other arguments are its other inputs.
    """
    is_binary = loss.traits.cross_entropy_of == "binary"
    shape = tuple(scores if is_binary else scores[:-1])
    if not (is_binary or scores) or math.prod(np.shape(targets)) != math.prod(shape):
        return  # They are not one target per prediction, which is for the loss to judge.
    targets = np.reshape(targets, shape).astype(np.float32)
    if is_binary:
        is_right = (targets >= 0) & (targets <= 1)
        warning = (
            f"{loss.name} got targets outside 0 to 1, so the loss is meaningless. Make them 0 and "
            "1, or use `L2Loss` for other numbers."
        )
    else:
        is_right = (targets >= 0) & (targets < scores[-1]) & (targets == np.floor(targets))
        warning = (
            f"{loss.name} got targets other than the model's categories, 0 to {scores[-1] - 1}, so "
            "the loss is too low. Widen the model's last layer, renumber the targets, or give "
            "such targets the weight 0."
        )
    add({warning: ~is_right & _has_weight(weights, shape)})


def _has_weight(weights: Array, shape: Shape) -> Array:
    """Lines up loss weights with targets of `shape`, by their first axes."""
    sizes = (*np.shape(weights), *[1] * len(shape)) if weights is not None else None
    if sizes is None or math.prod(sizes[len(shape) :]) != 1:
        return True
    fits = all(size in (1, wanted) for size, wanted in zip(sizes, shape, strict=False))
    return np.reshape(weights, sizes[: len(shape)]) != 0 if fits else True
