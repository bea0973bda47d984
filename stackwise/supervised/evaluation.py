"""Measures a model on one `EvalTask`."""

import contextlib
import functools
from collections.abc import Callable

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.distributed.feeding import evaluation_batches
from stackwise.distributed.layout import Layout
from stackwise.errors import LayerError
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.metrics.weighting import ratio
from stackwise.rewriting import Rewritten
from stackwise.supervised.heads import WithLoss, WithMetrics, init_what_is_missing
from stackwise.supervised.tasks import EvalTask


class Evaluator:
    """Measures a task's metrics as if its batches were one, and leaves the model's state as it was.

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
        layout: Layout,
        say: Callable[[str], None],
    ) -> None:
        metrics = dict(zip(task.metric_names, task.metrics, strict=True))
        with layout.tracing(task.sample_batch) as rows:
            if "loss" not in metrics and _gives_one_number(WithLoss(model, loss), rows):
                metrics = {"loss": loss, **metrics}
        self.names = [prefix + name for name in metrics]
        self._task, self._rng, self._layout, self._say = task, rng, layout, say
        self._joined = WithMetrics(model, [layer.with_mode("eval") for layer in metrics.values()])
        init_what_is_missing(self._joined, task.sample_batch, rng, layout)
        self._compile(Rewritten(self._joined))

    def evaluate(self) -> dict[str, float]:
        """Returns each metric's weighted mean over the batches of one evaluation."""
        rows, variables = [], self._model.packed()
        for i, batch in enumerate(evaluation_batches(self._task._batches(), self._layout)):
            arguments = batch, self._rng, numpy.int32(i)
            if self._model.layer is not self._joined:
                with contextlib.suppress(Exception):
                    rows.append(self._compiled_measure(*variables, *arguments))
                    continue
                # That works, or it says why not.
                self._compile(Rewritten(self._joined, plainly=True))
                variables = self._model.packed()
            rows.append(self._compiled_measure(*variables, *arguments))
        values, weights = numpy.moveaxis(numpy.asarray(rows, numpy.float64), 1, 0)
        weights[:, weights.sum(axis=0) == 0] = 1
        with numpy.errstate(invalid="ignore"):
            means = numpy.average(values, axis=0, weights=weights)
        return dict(zip(self.names, means.tolist(), strict=True))

    def _compile(self, model: Rewritten) -> None:
        self._model = model
        self._compiled_measure = fastmath.jit(functools.partial(self._measure, model))

    def _measure(
        self, model: Rewritten, weights: Tree, state: Tree, batch: Tree, rng: Key, index: int
    ) -> Tree:
        self._say(f"Compiling the evaluation for {shapes.describe(batch)}.")
        layout, np = self._layout, fastmath.numpy

        def measured(variables: Tree, batch: Tree, key: Key) -> Array:
            results, _ = model.pure_fn(batch, variables[0], variables[1], key)
            values = np.asarray([np.mean(value) for value, _ in results], np.float32)
            shares = np.asarray([np.asarray(x, np.float32) for _, x in results], np.float32)
            return np.stack([values * shares if layout.is_per_device else values, shares])

        result = layout.call(measured, (weights, state), batch, fastmath.random.fold_in(rng, index))
        if layout.is_per_device:  # It has the devices' means of both products and weights.
            n_parts = layout.n_batch_parts if layout.divides(batch) else 1
            result = np.stack([ratio(result[0], result[1]), result[1] * n_parts])
        return result if layout.mesh is None else layout.whole(result)


def _gives_one_number(layer: Layer, batch: Tree) -> bool:
    with contextlib.suppress(LayerError):
        return isinstance(layer.output_signature(batch), shapes.ShapeDtype)
    return False
