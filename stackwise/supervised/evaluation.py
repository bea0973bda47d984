"""Measures a model on one `EvalTask`."""

import contextlib
import functools
from collections.abc import Callable

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer, LayerError
from stackwise.fastmath.host import copied_from_numpy
from stackwise.fastmath.types import Key, Tree
from stackwise.rewriting import Rewritten
from stackwise.supervised.heads import WithLoss, WithMetrics, init_what_is_missing
from stackwise.supervised.tasks import EvalTask


class Evaluator:
    """Averages a task's metrics over its batches, and leaves the model's state as it was.

    The training loss is measured too, as `loss`, if it suits the batches and no metric has that
    name. `prefix` starts the name of each result.
    """

    def __init__(
        self,
        model: Layer,
        task: EvalTask,
        loss: Layer,
        prefix: str,
        rng: Key,
        say: Callable[[str], None],
    ) -> None:
        metrics = dict(zip(task.metric_names, task.metrics, strict=True))
        if "loss" not in metrics and _gives_one_number(WithLoss(model, loss), task.sample_batch):
            metrics = {"loss": loss, **metrics}
        self.names = [prefix + name for name in metrics]
        self._task, self._rng, self._say = task, rng, say
        self._joined = WithMetrics(model, [layer.with_mode("eval") for layer in metrics.values()])
        init_what_is_missing(self._joined, task.sample_batch, rng)
        self._compile(Rewritten(self._joined))

    def evaluate(self) -> dict[str, float]:
        """Returns the mean of each metric over the batches of one evaluation."""
        rows, variables = [], self._model.packed()
        for i, batch in enumerate(self._task._batches()):
            arguments = copied_from_numpy(batch), self._rng, numpy.int32(i)
            if self._model.layer is not self._joined:
                with contextlib.suppress(Exception):
                    rows.append(self._compiled_measure(*variables, *arguments))
                    continue
                self._compile(
                    Rewritten(self._joined, plainly=True)
                )  # It works, or it says why not.
                variables = self._model.packed()
            rows.append(self._compiled_measure(*variables, *arguments))
        means = numpy.mean(numpy.asarray(rows, numpy.float64), axis=0)
        return dict(zip(self.names, means.tolist(), strict=True))

    def _compile(self, model: Rewritten) -> None:
        self._model = model
        self._compiled_measure = fastmath.jit(functools.partial(self._measure, model))

    def _measure(
        self, model: Rewritten, weights: Tree, state: Tree, batch: Tree, rng: Key, index: int
    ) -> Tree:
        self._say(f"Compiling the evaluation for {shapes.describe(batch)}.")
        values, _ = model.pure_fn(batch, weights, state, fastmath.random.fold_in(rng, index))
        return fastmath.numpy.asarray([fastmath.numpy.mean(value) for value in values])


def _gives_one_number(layer: Layer, batch: Tree) -> bool:
    with contextlib.suppress(LayerError):
        return isinstance(layer.output_signature(batch), shapes.ShapeDtype)
    return False
