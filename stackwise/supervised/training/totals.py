"""Splits metrics into sums, which add up over batches, and formulas that are applied at the end.

A formula starts at a mean that the stock metrics take, or at a `Metric`. A layer whose inputs all
have formulas extends them. So `Serial(L2Loss(), Sqrt())` is the root of the mean over all batches.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.running import watching
from stackwise.errors import LayerError, TrainingWarning
from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends import active
from stackwise.fastmath.collectives import lacks_batch_axis
from stackwise.fastmath.types import Array, Function, Tree
from stackwise.layers.metrics.sums import listening_to_sums
from stackwise.layers.metrics.weighting import noting_denominators

Totals: TypeAlias = Sequence[numpy.ndarray]
Formula: TypeAlias = Callable[[Totals], Array]


class Tracker:
    """Follows the layers that run on one batch.

    Attributes:
        sums: This batch's part of the totals that the formulas take.
    """

    def __init__(self) -> None:
        self.sums: list[Array] = []
        self._trace = active().current_trace()
        self._denominators: list[Array] = []
        self._n_metrics_seen = 0
        # Both are by the `id` of a value, and hold the value, so that its `id` stays unique.
        self._formulas: dict[int, tuple[Array, Formula]] = {}
        self._hiding: dict[int, Array] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follows the layers that are called inside a `with` block."""
        with (
            noting_denominators() as self._denominators,
            listening_to_sums(self._note_sums),
            watching(self._watch),
        ):
            yield

    def formula_of(self, value: Array, weight: Array) -> Formula:
        """Returns a metric's formula; failing that, the mean in which this batch has `weight`."""
        mean = self._mean(np.mean(value), weight)
        if id(value) not in self._formulas:
            return mean
        return functools.partial(_unless_collective, self._formulas[id(value)][1], mean)

    def hides_sums(self, value: Array) -> bool:
        """Tells whether a value has no formula, although a `Metric` took part in it."""
        return id(value) in self._hiding

    def _note_sums(self, value: Array, sums: Tree, result: Function) -> None:
        self._n_metrics_seen += 1
        if active().current_trace() == self._trace:  # No tracer may leave an inner transformation.
            indices = fastmath.nested_map(self._add, sums)
            self._formulas[id(value)] = value, functools.partial(_result, result, indices)

    def _watch(self, layer: Layer, inputs: Tree) -> tuple[Tree, Callable[[Tree], None]]:
        n_denominators, n_metrics = len(self._denominators), self._n_metrics_seen
        ids = [id(x) for x in fastmath.tree_leaves(inputs)]

        def note(outputs: Tree) -> None:
            leaves, means = fastmath.tree_leaves(outputs), self._denominators[n_denominators:]
            for i, y in enumerate(leaves):
                if id(y) in self._formulas or id(y) in ids:
                    continue
                if ids and all(each in self._formulas for each in ids):
                    given = fastmath.nested_map(lambda x: self._formulas[id(x)][1], inputs)
                    self._formulas[id(y)] = y, functools.partial(_output, layer, given, i)
                elif self._n_metrics_seen > n_metrics:
                    self._hiding[id(y)] = y
                elif len(means) == len(leaves) == 1 and not np.shape(y):
                    self._formulas[id(y)] = y, self._mean(y, means[0])

        return inputs, note if active().current_trace() == self._trace else lambda outputs: None

    def _mean(self, value: Array, weight: Array) -> Formula:
        value, weight = (np.asarray(x, np.float32) for x in (value, weight))
        return functools.partial(_ratio, self._add(np.stack([value * weight, weight])))

    def _add(self, x: Array) -> int:
        """Returns the index that `x` gets. Narrow dtypes are widened, for the sum over devices."""
        x = np.asarray(x)
        is_narrow = numpy.dtype(np.result_type(x)).itemsize < 4
        self.sums.append(x.astype(np.float32) if is_narrow else x)
        return len(self.sums) - 1


# The formulas. They outlive the trace, so they hold indices of totals, and no arrays.


def _ratio(index: int, totals: Totals) -> Array:
    weighted_sum, weight = totals[index]
    if not weight:
        warnings.warn(
            "In evaluation: all the weights of a mean were 0, so its value of 0 means nothing. "
            "Check the loss weights of the evaluation data.",
            TrainingWarning,
            stacklevel=1,
        )
    return weighted_sum / (weight or 1)


def _result(result: Function, indices: Tree, totals: Totals) -> Array:
    with fastmath.use_backend("numpy"):  # It keeps float64, in which large counts stay exact.
        return result(fastmath.nested_map(totals.__getitem__, indices))


def _output(layer: Layer, formulas: Tree, index: int, totals: Totals) -> Array:
    inputs = fastmath.nested_map(lambda formula: np.asarray(formula(totals)), formulas)
    outputs, _ = layer.pure_fn(inputs, layer.weights, layer.state, None)
    return fastmath.tree_leaves(outputs)[index]


def _unless_collective(formula: Formula, mean: Formula, totals: Totals) -> Array:
    """A layer that combines the devices' values can only run on the devices, batch by batch."""
    try:
        return formula(totals)
    except LayerError as error:
        if not lacks_batch_axis(error):
            raise
    return mean(totals)
