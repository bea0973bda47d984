"""Trains a model on one `TrainTask`, and keeps what is needed to report on it."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.paths import walk
from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Array, Key
from stackwise.layers import SummaryScalar
from stackwise.optimizers import Trainer
from stackwise.supervised.first_batch import warn_about_logits, warn_about_unknown_labels
from stackwise.supervised.heads import WithLoss, init_what_is_missing
from stackwise.supervised.tasks import TrainTask

_MAX_UNREAD = 1000

# Steps that went to the device together, and their metrics: scalars, or vectors that may be longer.
Dispatch = tuple[list[int], dict[str, Array]]


class Diverged(FloatingPointError):
    """Training has produced numbers that are not finite."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} No checkpoint was replaced since. Lower the learning rate, or check "
            "the data; a new run in the same folder goes on from the last checkpoint."
        )


class Learner:
    """A task with its `Trainer`. `prefix` starts the name of each metric; `options` are its own."""

    def __init__(
        self,
        model: Layer,
        task: TrainTask,
        prefix: str,
        rng: Key,
        say: Callable[[str], None],
        **options: Any,
    ) -> None:
        joined = WithLoss(model, task.loss_layer)
        init_what_is_missing(joined, task.sample_batch, rng)
        warn_about_unknown_labels(model, task.sample_batch, task.loss_layer)
        warn_about_logits(model, task.sample_batch, task.loss_layer)
        task.optimizer.tree_init(joined.weights)
        self.task, self.prefix = task, prefix
        self.trainer = Trainer(joined, task.optimizer, **options)
        self.trainer._on_compile = lambda shapes: say(f"Compiling the training step for {shapes}.")
        self.trainer._on_dispatch = self._note_dispatch
        self.recent_loss: float | None = None  # That of the last step that has been read.
        self._probes = [p.layer for p in walk(joined) if isinstance(p.layer, SummaryScalar)]
        self._last: Dispatch | None = None
        self._last_rate: Array = None
        self._unread: collections.deque[Dispatch] = collections.deque()
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._n_read = 0
        self._divergence: str | None = None

    def take_step(self, step: int, rng: Key) -> None:
        """Starts one step on the device, or lines it up, and does not wait for it."""
        rate = self.task.learning_rate(step)
        self.trainer._step_soon(self.task.next_batch(), rng, step, rate)
        self._last_rate = rate

    def _note_dispatch(self, steps: list[int], metrics: dict[str, Array]) -> None:
        self._last = steps, metrics
        self._unread.append(self._last)
        if len(self._unread) > _MAX_UNREAD:
            self.read_finished_steps()

    def read_finished_steps(self) -> None:
        """Takes in the metrics of those steps that the device is done with."""
        while self._unread and active().is_ready(self._unread[0][1]["loss"]):
            self._read_one()

    def last_metrics(self) -> dict[str, float]:
        """Waits for the last step, and returns its metrics."""
        self.trainer._dispatch_waiting()
        if self._last is None:
            return {}
        values = {name: x[-1] for name, x in _by_step(self._last).items()}
        values["learning_rate"] = self._last_rate
        for probe in self._probes:
            values.update(probe.state)
        scalars = {name: x for name, x in values.items() if fastmath.tree_flatten(x)[0] is x}
        return {self.prefix + name: float(value) for name, value in scalars.items()}

    def take_averages(self) -> dict[str, float]:
        """Waits for the device, and returns the means over the steps since the last call."""
        self._read_all()
        means = {self.prefix + name: total / self._n_read for name, total in self._totals.items()}
        self._totals.clear()
        self._n_read = 0
        return {**self.last_metrics(), **means} if means else {}

    def raise_if_diverged(self) -> None:
        """Waits for the device, and reports, once, the first step whose loss was not finite."""
        self._read_all()
        if divergence := self._divergence:
            self._divergence = None
            raise Diverged(divergence)

    def _read_all(self) -> None:
        self.trainer._dispatch_waiting()
        while self._unread:
            self._read_one()

    def _read_one(self) -> None:
        steps, _ = dispatch = self._unread.popleft()
        metrics = _by_step(dispatch)
        for step, loss, norm in zip(steps, metrics["loss"], metrics["gradients_l2"], strict=True):
            if self._divergence is None and not math.isfinite(loss):
                self._divergence = f"The loss became {loss} at step {step}."
            elif self._divergence is None and math.isnan(norm):
                self._divergence = f"The gradients became nan at step {step}."
        for name, values in metrics.items():
            self._totals[name] = sum(values, self._totals[name])
        self._n_read += len(steps)
        self.recent_loss = metrics["loss"][-1]


def _by_step(dispatch: Dispatch) -> dict[str, list[float]]:
    steps, metrics = dispatch
    return {
        name: np.ravel(np.asarray(x, np.float64))[: len(steps)].tolist()
        for name, x in metrics.items()
    }
