"""Measures a model on one `EvalTask`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.stack import as_stack
from stackwise.distributed.feeding import evaluation_batches
from stackwise.distributed.layout import Layout
from stackwise.errors import LayerError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.metrics.weighting import ratio
from stackwise.rewriting import Rewritten
from stackwise.rewriting.fallback import with_fallback
from stackwise.supervised.training.objectives import WithMetrics, init_what_is_missing, loss_inputs
from stackwise.supervised.training.tasks import EvalTask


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
            if "loss" not in metrics and _suits(loss, loss_inputs(model, rows), prefix, say):
                metrics = {"loss": loss, **metrics}
        self.names = [prefix + name for name in metrics]
        self._task, self._rng, self._layout = task, rng, layout
        joined = WithMetrics(model, [layer.with_mode("eval") for layer in metrics.values()])
        init_what_is_missing(joined, task.sample_batch, rng, layout)
        self._program = _CompiledMetrics(Rewritten(joined), layout, say)

    def evaluate(self) -> dict[str, float]:
        """Returns each metric's weighted mean over the batches of one evaluation."""
        variables = functools.cache(lambda program: program.model.packed())

        def measure(batch: Tree, index: int, program: _CompiledMetrics) -> Array:
            return program.measure(*variables(program), batch, self._rng, numpy.int32(index))

        rows = []
        for i, batch in enumerate(evaluation_batches(self._task._batches(), self._layout)):
            self._program, row = with_fallback(functools.partial(measure, batch, i), self._program)
            rows.append(row)
        values, weights = numpy.moveaxis(numpy.asarray(rows, numpy.float64), 1, 0)
        weights[:, weights.sum(axis=0) == 0] = 1
        with numpy.errstate(invalid="ignore"):
            means = numpy.average(values, axis=0, weights=weights)
        return dict(zip(self.names, means.tolist(), strict=True))


@dataclasses.dataclass(eq=False)
class _CompiledMetrics:
    """`measure` gives `[2, n_metrics]`: each metric's value on a batch, and its weight."""

    model: Rewritten
    layout: Layout
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self.measure = fastmath.jit(self._measure)

    def _measure(self, weights: Tree, state: Tree, batch: Tree, rng: Key, index: Array) -> Array:
        self.say(f"Compiling the evaluation for {shapes.describe(batch)}.")
        layout = self.layout

        def on_rows(variables: Tree, batch: Tree, key: Key) -> Array:
            results, _ = self.model.pure_fn(batch, variables[0], variables[1], key)
            values = np.asarray([np.mean(value) for value, _ in results], np.float32)
            shares = np.asarray([np.asarray(x, np.float32) for _, x in results], np.float32)
            return np.stack([values * shares if layout.is_per_device else values, shares])

        result = layout.call(on_rows, (weights, state), batch, fastmath.random.fold_in(rng, index))
        if layout.is_per_device:  # It has the devices' means of both products and weights.
            n_parts = layout.n_batch_parts if layout.divides(batch) else 1
            result = np.stack([ratio(result[0], result[1]), result[1] * n_parts])
        return result if layout.mesh is None else layout.replicated(result)

    @property
    def is_rewritten(self) -> bool:
        return self.model.is_rewritten

    def plain(self) -> Self:
        return dataclasses.replace(self, model=Rewritten(self.model.original, plainly=True))


def _suits(
    loss: Layer, stack: tuple[shapes.Signature, ...], prefix: str, say: Callable[[str], None]
) -> bool:
    """Tells whether a loss makes one array of what the model leaves on an evaluation's stack."""
    if len(stack) != loss.n_in:
        return False
    try:
        return isinstance(loss.output_signature(as_stack(stack)), shapes.ShapeDtype)
    except LayerError as error:  # The task may well have other kinds of targets than training has.
        cause = str(error).partition("\n")[0]
        say(f"{prefix}loss is not measured, since {loss.name} does not suit its batches. {cause}")
        return False
