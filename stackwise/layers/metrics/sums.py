"""Metrics that are functions of sums, which an evaluation adds up over its batches and devices."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

from stackwise.base import Fn, Layer
from stackwise.base.stack import as_items
from stackwise.fastmath.types import Array, Function, Tree

# Gets a metric's value on one batch, its sums, and the function from the sums to the value.
Listener: TypeAlias = Callable[[Array, Tree, Function], None]
_listener: ContextVar[Listener | None] = ContextVar("sums", default=None)


class Metric(Layer):
    """The base class of metrics that are no mean, such as a precision or an R².

    A subclass writes `statistics` and `result`. An evaluation adds up the statistics of all its
    batches and devices, and calls `result` once. A plain call gives the result for one batch.

    >>> from stackwise.fastmath import numpy as np
    >>> class Recall(Metric):
    ...     def statistics(self, scores, targets):
    ...         return {"found": np.sum((scores > 0) * targets), "wanted": np.sum(targets)}
    ...
    ...     def result(self, totals):
    ...         return totals["found"] / totals["wanted"]
    >>> float(Recall()((np.array([2.0, -1.0, 3.0]), np.array([1, 1, 0]))))
    0.5
    """

    def __init__(self, *, name: str | None = None) -> None:
        is_written = type(self).statistics is not Metric.statistics
        n_in = Fn(type(self).__name__, self.statistics).n_in if is_written else 1
        super().__init__(n_in, 1, name)

    def statistics(self, *inputs: Any, **_: Any) -> Tree:
        """Returns sums over a batch's rows. Give it one named parameter per input of the layer.

        The sums are an array, or tuples, lists and dicts of them, with one shape for all batches.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `statistics`.")

    def result(self, totals: Tree) -> Array:
        """Returns the metric, given the summed statistics.

        An evaluation runs it on the `numpy` backend, with float64 arrays.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `result`.")

    def forward(self, inputs: Tree) -> Array:
        return from_sums(self.result, self.statistics(*as_items(inputs)))


def from_sums(result: Function, sums: Tree) -> Array:
    """Returns `result(sums)`, and tells an evaluation that is listening how that value arose."""
    value = result(sums)
    if listener := _listener.get():
        listener(value, sums, result)
    return value


@contextlib.contextmanager
def listening_to_sums(listener: Listener) -> Iterator[None]:
    """Shows `listener` every call of `from_sums` inside a `with` block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
