"""Measures a model on one `EvalTask`."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Self

import numpy

from stackwise import fastmath, rewriting, shapes
from stackwise.base import Layer
from stackwise.base.compiled import problems
from stackwise.base.compiled.attributes import Snapshot
from stackwise.base.stack import as_stack
from stackwise.distributed.feeding import evaluation_batches
from stackwise.distributed.layout import Layout
from stackwise.errors import LayerError, OutOfData, TrainingWarning
from stackwise.fastmath.collectives import BATCH
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.rewriting import Rewritten
from stackwise.rewriting.fallback import with_fallback
from stackwise.supervised.training.objectives import WithMetrics, init_what_is_missing, loss_inputs
from stackwise.supervised.training.tasks import EvalTask
from stackwise.supervised.training.totals import Formula, Totals, Tracker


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
        self._task, self._rng, self._layout, self._say = task, rng, layout, say
        self._metrics = list(metrics.values())
        self._warned_of: set[str] = set()
        self._prepare(model)

    def follow(self, model: Layer) -> None:
        """Measures `model` from now on. If it or a metric has changed, that compiles again."""
        if model is not self._model or any(each.is_outdated() for each in self._snapshots):
            self._prepare(model)

    def _prepare(self, model: Layer) -> None:
        joined = WithMetrics(model, [layer.with_mode("eval") for layer in self._metrics])
        init_what_is_missing(joined, self._task.sample_batch, self._rng, self._layout)
        self._model = model
        self._program = _CompiledMetrics(Rewritten(joined), self._layout, self._say)
        self._note_attributes()

    def _note_attributes(self) -> None:
        self._snapshots = [Snapshot(layer) for layer in (self._model, *self._metrics)]

    def evaluate(self) -> dict[str, float]:
        """Returns each metric's value on the batches of one evaluation."""
        variables = functools.cache(lambda program: rewriting.joined(program.model.packed()))

        def measure(batch: Tree, index: int, program: _CompiledMetrics) -> Tree:
            return program.measure(*variables(program), batch, self._rng, numpy.int32(index))

        sums_by_batch, counts_by_batch = [], []
        for i, batch in enumerate(evaluation_batches(self._task._batches(), self._layout)):
            run = functools.partial(measure, batch, i)
            self._program, (sums, counts) = with_fallback(run, self._program)
            sums_by_batch.append(sums)
            counts_by_batch.append(counts)
        self._note_attributes()  # A layer may count its calls in one, which is no change.
        for counts in counts_by_batch:
            labelled = {f"In evaluation: {warning}": n for warning, n in counts.items()}
            problems.warn(labelled, self._warned_of, TrainingWarning)
        if not sums_by_batch:
            raise OutOfData("The data of the EvalTask gave no batch. Pass a list of batches.")
        if len(sums_by_batch) > 1 or self._layout.is_per_device:
            self._warn_about_hidden_sums()
        with numpy.errstate(invalid="ignore", divide="ignore"):
            totals = _totals(sums_by_batch)
            values = [float(numpy.mean(formula(totals))) for formula in self._program.formulas]
        return dict(zip(self.names, values, strict=True))

    def _warn_about_hidden_sums(self) -> None:
        for name in itertools.compress(self.names, self._program.hide_sums):
            if name not in self._warned_of:
                self._warned_of.add(name)
                warnings.warn(
                    f"{name} is the mean of its values on the batches, so it depends on the "
                    "batching. It holds a metric that adds up over batches, but transforms that, "
                    "or mixes it with other data. Write it as one subclass of `layers.Metric`.",
                    stacklevel=2,
                )


def _totals(sums_by_batch: list[list[Array]]) -> Totals:
    """Adds up the batches' sums on the host, in float64."""
    arrays = [[numpy.asarray(x, numpy.float64) for x in sums] for sums in sums_by_batch]
    for sums in arrays:
        for first, other in itertools.zip_longest(arrays[0], sums):
            if first is None or other is None or first.shape != other.shape:
                raise ValueError(
                    f"A metric's statistics are {shapes.describe(first)} for one batch, and "
                    f"{shapes.describe(other)} for another. Sum them over the rows and positions."
                )
    return [numpy.sum(each, axis=0) for each in zip(*arrays, strict=True)]


@dataclasses.dataclass(eq=False)
class _CompiledMetrics:
    """`measure` gives a batch's sums, over all devices, and the counts of its problems.

    Attributes:
        formulas: For each metric, the function from the totals of those sums to its value.
        hide_sums: For each metric, what `Tracker.hides_sums` says. Tracing `measure` sets both.
    """

    model: Rewritten
    layout: Layout
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self.measure = fastmath.jit(self._measure)
        self.formulas: list[Formula] = []
        self.hide_sums: list[bool] = []

    def _measure(self, weights: Tree, state: Tree, batch: Tree, rng: Key, index: Array) -> Tree:
        self.say(f"Compiling the evaluation for {shapes.describe(batch)}.")
        layout = self.layout
        # If the rows do not divide, every device has them all, and they must count only once.
        is_divided = layout.is_per_device and layout.divides(batch)

        def on_rows(variables: Tree, batch: Tree, key: Key) -> Tree:
            tracker = Tracker()
            with tracker.following():
                (results, _), counts = problems.counted(self.model.pure_fn)(batch, *variables, key)
            self.formulas = [tracker.formula_of(value, weight) for value, weight in results]
            self.hide_sums = [tracker.hides_sums(value) for value, _ in results]
            return fastmath.psum(tracker.sums, BATCH) if is_divided else tracker.sums, counts

        sums = layout.call(on_rows, (weights, state), batch, fastmath.random.fold_in(rng, index))
        return sums if layout.mesh is None else layout.replicated(sums)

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
