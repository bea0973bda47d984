"""Trains a model on one `TrainTask`, and keeps what is needed to report on it."""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.paths import walk
from stackwise.checkpoints.averages import has_average_or_mask
from stackwise.distributed.feeding import TrainingFeed
from stackwise.distributed.layout import Layout
from stackwise.errors import Diverged
from stackwise.fastmath.backends import active
from stackwise.fastmath.host import copied_from_numpy
from stackwise.fastmath.settings import Precision
from stackwise.fastmath.types import Array, Key
from stackwise.layers import SummaryScalar
from stackwise.optimizers import Trainer
from stackwise.supervised.first_batch import (
    warn_about_ids,
    warn_about_logits,
    warn_about_unknown_labels,
)
from stackwise.supervised.heads import WithLoss
from stackwise.supervised.tasks import TrainTask

_MAX_UNREAD = 1000
_REACTIONS = ("stop", "skip", "debug")

# Steps that went to the device together, and their metrics: scalars, or vectors that may be longer.
Dispatch = tuple[list[int], dict[str, Array]]


@dataclasses.dataclass
class Tally:
    """The sums of the metrics since the last evaluation, over the steps that were not skipped."""

    totals: dict[str, float] = dataclasses.field(default_factory=dict)
    n_steps: int = 0
    n_skipped: int = 0


class Learner:
    """A task with its `Trainer`. `prefix` starts the name of each metric; the rest is `Loop`'s."""

    def __init__(
        self,
        model: Layer,
        task: TrainTask,
        prefix: str,
        layout: Layout,
        say: Callable[[str], None],
        *,
        chose_devices: bool,
        precision: Precision,
        on_non_finite: str,
    ) -> None:
        if on_non_finite not in _REACTIONS:
            raise ValueError(f"on_non_finite must be one of {_REACTIONS}; got {on_non_finite!r}.")
        joined = WithLoss(model, task.loss_layer)
        with layout.tracing(task.sample_batch) as rows:
            warn_about_unknown_labels(model, rows, task.loss_layer)
        warn_about_ids(model, task.sample_batch)
        if not (layout.is_per_device or layout.spans_processes):
            warn_about_logits(model, task.sample_batch, task.loss_layer)
        self.task, self.prefix, self._on_non_finite, self._say = task, prefix, on_non_finite, say
        self._feed = None if layout.mesh is None else TrainingFeed(layout, chose_devices, say)
        task.optimizer.slots = None
        self.trainer = Trainer(
            joined,
            task.optimizer,
            precision=precision,
            skip_non_finite=on_non_finite != "stop",
            _layout=layout,
        )
        self.trainer._on_compile = lambda shapes: say(f"Compiling the training step for {shapes}.")
        self.trainer._on_dispatch = self._note_dispatch
        self.recent_loss: float | None = None  # That of the last step that has been read.
        self._probes = [p.layer for p in walk(joined) if isinstance(p.layer, SummaryScalar)]
        self._last: Dispatch | None = None
        self._last_rate: Array = None
        self._unread: collections.deque[Dispatch] = collections.deque()
        self._tally = Tally()
        # Whether the last step that has been read went well with weights that are infinite.
        self.tolerates_infinity = True
        self._divergence: str | None = None

    def take_step(self, step: int, rng: Key) -> None:
        """Starts one step on the device, or lines it up, and does not wait for it."""
        rate, batch = self.task.learning_rate(step), self.task.next_batch()
        if self._feed is not None:
            batch = self._feed(copied_from_numpy(batch))
        self.trainer._step_soon(batch, rng, step, rate)
        self._last_rate = rate
        if self._on_non_finite == "debug":
            self._read_all()
            if divergence := self._divergence:
                self._divergence = None
                raise Diverged(f"{divergence} {self.trainer._culprit(batch, rng, step)}")

    @property
    def tally(self) -> Tally:
        """What the next averages are made of so far. Reading it waits for the device."""
        self._read_all()
        return self._tally

    @tally.setter
    def tally(self, tally: Tally) -> None:
        self._read_all()
        self._tally, self._divergence, self.tolerates_infinity = tally, None, True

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
        tally, self._tally = self.tally, Tally()
        if not tally.n_steps + tally.n_skipped:
            return {}
        means = {self.prefix + name: total / tally.n_steps for name, total in tally.totals.items()}
        if self._on_non_finite == "skip":
            means[f"{self.prefix}skipped_steps"] = tally.n_skipped
        return {**self.last_metrics(), **means}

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
        losses, norms, tally = metrics["loss"], metrics["gradients_l2"], self._tally
        self.recent_loss = losses[-1]
        self.tolerates_infinity = math.isinf(metrics.get("weights_l2", [math.inf])[-1])
        is_bad_norm = math.isnan if self._on_non_finite == "stop" else _is_not_finite
        bad = [i for i, loss in enumerate(losses) if _is_not_finite(loss) or is_bad_norm(norms[i])]
        for i in bad:
            what = (
                f"loss became {losses[i]}"
                if _is_not_finite(losses[i])
                else f"gradients became {norms[i]}"
            )
            if self._on_non_finite != "skip":
                self._divergence = self._divergence or f"The {what} at step {steps[i]}."
            elif not tally.n_skipped and i == bad[0]:
                self._say(f"Skipped step {steps[i]}, where the {what}.")
        tally.n_steps += len(steps) - len(bad)
        tally.n_skipped += len(bad)
        for name, values in metrics.items() if len(bad) < len(steps) else ():
            kept = [x for i, x in enumerate(values) if i not in bad] if bad else values
            # One by one, so that the sum does not depend on how the steps were dispatched.
            tally.totals[name] = functools.reduce(operator.add, kept, tally.totals.get(name, 0.0))


def refuse_clashes(learners: Sequence[Learner]) -> None:
    """Refuses a task that changes weights behind the back of another's average or mask."""
    for one, other in itertools.permutations(learners, 2):
        n_arrays = len(fastmath.tree_leaves(one.trainer.model_with_loss.sublayers[0].weights))
        pairs = zip(one.trainer.slots[:n_arrays], other.trainer._trainable.flags, strict=False)
        if any(is_trained and has_average_or_mask(slots) for slots, is_trained in pairs):
            raise ValueError(
                "One task averages or prunes weights that another trains. Give each task its own "
                "weights with `Partition`, or mix the batches in one task."
            )


def _is_not_finite(x: float) -> bool:
    return not math.isfinite(x)


def _by_step(dispatch: Dispatch) -> dict[str, list[float]]:
    steps, metrics = dispatch
    return {
        name: np.ravel(np.asarray(x, np.float64))[: len(steps)].tolist()
        for name, x in metrics.items()
    }
