"""Averages the metrics of one task's training steps, and notices when they are not finite."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Literal, TypeAlias

from stackwise import fastmath
from stackwise.base.paths import walk
from stackwise.errors import Diverged
from stackwise.fastmath.types import Tree
from stackwise.layers import SummaryScalar
from stackwise.optimizers import StepResults, Trainer

OnNonFinite: TypeAlias = Literal["stop", "skip", "debug"]


@dataclasses.dataclass
class Tally:
    """The sums of the metrics since the last evaluation, over the steps that were not skipped."""

    totals: dict[str, float] = dataclasses.field(default_factory=dict)
    n_steps: int = 0
    n_skipped: int = 0


class TrainMetrics:
    """Collects the results of a trainer's steps. `prefix` starts the name of each metric.

    Attributes:
        tally: The sums of what has been collected.
        learning_rate: That of the last step, which the loop sets.
        recent_loss: That of the last step that has been collected.
        weights_were_finite: Whether the weights were finite before that step. Some models have
            infinite weights on purpose, as masks.
    """

    def __init__(
        self, trainer: Trainer, prefix: str, on_non_finite: OnNonFinite, say: Callable[[str], None]
    ) -> None:
        self._trainer, self._prefix, self._on_non_finite = trainer, prefix, on_non_finite
        self._say = say
        layers = [place.layer for place in walk(trainer.model_with_loss)]
        self._probes = [layer for layer in layers if isinstance(layer, SummaryScalar)]
        self._last: StepResults | None = None
        self._divergence: str | None = None
        self.tally = Tally()
        self.learning_rate: Tree = None
        self.recent_loss: float | None = None
        self.weights_were_finite = False

    def collect(self, *, wait: bool = True) -> None:
        """Takes in the steps so far; without `wait`, only those that the device is done with."""
        for results in self._trainer.collect(wait=wait):
            self._add(results)

    def last_step(self) -> dict[str, float]:
        """Waits for the last step, and returns those of its metrics that are single numbers."""
        self.collect()
        if self._last is None:
            return {}
        values: dict[str, Tree] = {name: x[-1] for name, x in self._last.metrics.items()}
        if self._trainer.optimizer.knows_its_learning_rate():
            values["learning_rate"] = self.learning_rate
        for probe in self._probes:
            values.update(probe.state)
        scalars = {name: x for name, x in values.items() if fastmath.tree_flatten(x)[0] is x}
        return {self._prefix + name: float(value) for name, value in scalars.items()}

    def take_averages(self) -> dict[str, float]:
        """Waits for the device, and returns the means over the steps since the last call."""
        self.collect()
        tally, self.tally = self.tally, Tally()
        if not tally.n_steps + tally.n_skipped:
            return {}
        means = {self._prefix + name: total / tally.n_steps for name, total in tally.totals.items()}
        if self._on_non_finite == "skip":
            means[f"{self._prefix}skipped_steps"] = tally.n_skipped
        return {**self.last_step(), **means}

    def raise_if_diverged(self, diagnose: Callable[[], str] | None = None) -> None:
        """Waits for the device, and reports, once, the first step whose loss was not finite."""
        self.collect()
        if divergence := self._divergence:
            self._divergence = None
            raise Diverged(divergence, diagnose()) if diagnose else Diverged(divergence)

    def restart_from(self, tally: Tally) -> None:
        """Forgets the steps so far, for a run that has gone back to a checkpoint."""
        self.collect()
        self.tally, self._divergence, self.weights_were_finite = tally, None, False

    def _add(self, results: StepResults) -> None:
        (steps, metrics), tally = results, self.tally
        self._last, self.recent_loss = results, metrics["loss"][-1]
        self.weights_were_finite = not math.isinf(metrics.get("weights_l2", [math.inf])[-1])
        faults = list(map(self._fault, metrics["loss"], metrics["gradients_l2"]))
        for step, fault in zip(steps, faults, strict=True):
            if fault is None:
                tally.n_steps += 1
                continue
            if self._on_non_finite != "skip":
                self._divergence = self._divergence or f"The {fault} at step {step}."
            elif not tally.n_skipped:
                self._say(f"Skipped step {step}, where the {fault}.")
            tally.n_skipped += 1
        for name, values in metrics.items():
            if kept := [x for x, fault in zip(values, faults, strict=True) if fault is None]:
                # One by one, so that the sum does not depend on how the steps were dispatched.
                tally.totals[name] = functools.reduce(
                    operator.add, kept, tally.totals.get(name, 0.0)
                )

    def _fault(self, loss: float, gradient_norm: float) -> str | None:
        """Says what is wrong with a step, if anything."""
        if not math.isfinite(loss):
            return f"loss became {loss}"
        # The norm of finite gradients may overflow. Such a step counts, unless it was skipped.
        was_skipped = math.isinf(gradient_norm) and self._on_non_finite != "stop"
        if math.isnan(gradient_norm) or was_skipped:
            return f"gradients became {gradient_norm}"
        return None
