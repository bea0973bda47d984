"""Measures a model on one `EvalTask`."""

import contextlib

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer, LayerError
from stackwise.fastmath.types import Key, Tree
from stackwise.supervised.heads import WithLoss, WithMetrics, init_what_is_missing
from stackwise.supervised.tasks import EvalTask


class Evaluator:
    """Averages a task's metrics over its batches, and leaves the model's state as it was.

    The training loss is measured too, as `loss`, if it suits the batches and no metric has that
    name. `prefix` starts the name of each result.
    """

    def __init__(self, model: Layer, task: EvalTask, loss: Layer, prefix: str, rng: Key) -> None:
        metrics = dict(zip(task.metric_names, task.metrics, strict=True))
        if "loss" not in metrics and _gives_one_number(WithLoss(model, loss), task.sample_batch):
            metrics = {"loss": loss, **metrics}
        self.names = [prefix + name for name in metrics]
        self._task, self._rng = task, rng
        self._joined = WithMetrics(model, [layer.with_mode("eval") for layer in metrics.values()])
        init_what_is_missing(self._joined, task.sample_batch, rng)
        self._compiled_measure = fastmath.jit(self._measure)

    def evaluate(self) -> dict[str, float]:
        """Returns the mean of each metric over the batches of one evaluation."""
        weights, state = self._joined.weights, self._joined.state
        rows = [
            self._compiled_measure(batch, weights, state, self._rng, numpy.int32(i))
            for i, batch in enumerate(self._task._batches())
        ]
        means = numpy.mean(numpy.asarray(rows, numpy.float64), axis=0)
        return dict(zip(self.names, means.tolist(), strict=True))

    def _measure(self, batch: Tree, weights: Tree, state: Tree, rng: Key, index: int) -> Tree:
        values, _ = self._joined.pure_fn(batch, weights, state, fastmath.random.fold_in(rng, index))
        return fastmath.numpy.asarray([fastmath.numpy.mean(value) for value in values])


def _gives_one_number(layer: Layer, batch: Tree) -> bool:
    with contextlib.suppress(LayerError):
        return isinstance(layer.output_signature(batch), shapes.ShapeDtype)
    return False
