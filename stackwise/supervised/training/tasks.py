"""What to train on, and what to measure."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from stackwise.base import Layer
from stackwise.config import configurable
from stackwise.data.streams.sources import cycled, in_epochs, takes_epochs
from stackwise.errors import OutOfData
from stackwise.fastmath.types import Tree
from stackwise.optimizers import Optimizer
from stackwise.optimizers.wrappers.base import AnyOptimizer, as_optimizer
from stackwise.supervised.lr_schedules import Schedule
from stackwise.supervised.training.measures import Measure, as_layer

_END = object()


class _Task:
    """A stream of batches, with one batch that shows their shapes."""

    def __init__(
        self, labeled_data: Iterable[Tree], sample_batch: Tree, export_prefix: str | None
    ) -> None:
        if not hasattr(labeled_data, "__next__") and not isinstance(labeled_data, Iterable):
            advice = "Call it to get them." if callable(labeled_data) else "Pass a generator."
            raise TypeError(f"labeled_data must yield batches; got {labeled_data!r}. {advice}")
        if isinstance(labeled_data, tuple) and all(hasattr(x, "shape") for x in labeled_data):
            raise TypeError("labeled_data must yield batches, but is one batch. Pass `[batch]`.")
        self._labeled_data = labeled_data
        self._can_repeat = not hasattr(labeled_data, "__next__")
        self._iterator: Any = self._started() if self._can_repeat else labeled_data
        self._sample_batch = self.next_batch() if sample_batch is None else sample_batch
        self._export_prefix = export_prefix

    @property
    def labeled_data(self) -> Iterable[Tree]:
        """The batches, as they were given."""
        return self._labeled_data

    @property
    def sample_batch(self) -> Tree:
        """The batch whose shapes the model is initialised for."""
        return self._sample_batch

    @property
    def export_prefix(self) -> str | None:
        """What sets this task's metrics apart from those of other tasks."""
        return self._export_prefix

    def next_batch(self) -> Tree:
        """Returns the next batch. A list, or other data that can be read again, starts over."""
        batch = next(self._iterator, _END)
        if batch is _END and self._can_repeat:
            self._iterator = self._started()
            batch = next(self._iterator, _END)
        if batch is _END:
            raise OutOfData(
                f"The data of the {type(self).__name__} ran out. To repeat it, pass a list or "
                "`itertools.cycle(batches)`, or put `while True:` in your generator."
            )
        return batch

    def _started(self) -> Iterator[Tree]:
        batches = self._labeled_data
        return cycled(batches) if isinstance(batches, Sequence) else iter(batches)


@configurable("trax.supervised.training")
class TrainTask(_Task):
    """Data, a loss to lower on it, and the way to do so.

    Args:
        labeled_data: Batches, each a tuple of the model's inputs and then what the loss takes after
            the model's outputs: usually `(inputs, targets, weights)`. Checkpoints hold the position
            in a list, in a loader that takes `set_epoch`, or in an iterator that has `get_state`
            and `set_state`.
        loss_layer: Maps the model's outputs and the rest of the batch to a scalar. It is a layer,
            or a function such as `f(outputs, targets)` that computes with `fastmath` or JAX.
        optimizer: Updates the weights. It may be an optax transformation, or a function without
            arguments that makes an optimizer, as Trax's memory-efficient trainer wanted.
        lr_schedule: Maps the step to a learning rate, in place of the optimizer's own.
        n_steps_per_checkpoint: How often `Loop` evaluates and saves, unless it is told otherwise.
        n_steps_per_permanent_checkpoint: How often it saves a checkpoint that is never replaced.
        loss_name: The loss's name in the history; by default the layer's or the function's.
        sample_batch: Shows the shapes. By default it is the first batch, which is not trained on.
        export_prefix: Sets this task's metrics apart from those of other tasks.
        augmentation: A layer such as `MixUp`, which changes the first items of each batch before
            the model gets it, inside the compiled step. It keeps their shapes, and has no weights
            or state. Evaluation and checkpoints know nothing of it.
    """

    # The number that the schedule and the optimizer get for the first step of a run.
    first_step_number = 1

    def __init__(
        self,
        labeled_data: Iterable[Tree],
        loss_layer: Measure,
        optimizer: AnyOptimizer | Callable[[], Optimizer],
        lr_schedule: Schedule | None = None,
        n_steps_per_checkpoint: int = 100,
        n_steps_per_permanent_checkpoint: int | None = None,
        loss_name: str | None = None,
        sample_batch: Tree = None,
        export_prefix: str | None = None,
        *,
        augmentation: Layer | None = None,
    ) -> None:
        loss_layer = as_layer(loss_layer, "loss_layer", "tl.CrossEntropyLoss()")
        if augmentation is not None:
            _require_instance("augmentation", augmentation, Layer, "tl.MixUp()")
        optimizer = as_optimizer(optimizer() if callable(optimizer) else optimizer)
        if lr_schedule is not None and not callable(lr_schedule):
            raise TypeError(f"lr_schedule must be a function, such as `constant({lr_schedule})`.")
        super().__init__(labeled_data, sample_batch, export_prefix)
        self._loss_layer, self._optimizer, self._lr_schedule = loss_layer, optimizer, lr_schedule
        self._n_steps_per_checkpoint = n_steps_per_checkpoint
        self._n_steps_per_permanent_checkpoint = n_steps_per_permanent_checkpoint
        self._loss_name = loss_name or loss_layer.name
        self._augmentation = augmentation

    @property
    def loss_layer(self) -> Layer:
        """The loss."""
        return self._loss_layer

    @property
    def loss_name(self) -> str:
        """The loss's name in the history."""
        return self._loss_name

    @property
    def augmentation(self) -> Layer | None:
        """What changes each batch inside the step, if anything."""
        return self._augmentation

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer."""
        return self._optimizer

    @property
    def n_steps_per_checkpoint(self) -> int:
        """How often `Loop` evaluates and saves by default."""
        return self._n_steps_per_checkpoint

    @property
    def n_steps_per_permanent_checkpoint(self) -> int | None:
        """How often `Loop` saves a checkpoint that is never replaced."""
        return self._n_steps_per_permanent_checkpoint

    def learning_rate(self, step: int) -> Tree:
        """Returns the learning rate for a step."""
        if self._lr_schedule is None:
            return self._optimizer.opt_params["learning_rate"]
        return self._lr_schedule(step)

    def _started(self) -> Iterator[Tree]:
        batches = self._labeled_data
        return in_epochs(batches) if takes_epochs(batches) else super()._started()


@configurable("trax.supervised.training")
class EvalTask(_Task):
    """Data, and the metrics to measure on it.

    Args:
        labeled_data: Batches, as for `TrainTask`.
        metrics: Layers or functions that give a scalar, and take what a loss does.
        metric_names: Their names; by default the layers' or the functions'.
        n_eval_batches: The number of batches to measure on. Data that can be read again, such as
            a list, is read from its start each time, and None means all of it.
        sample_batch: Shows the shapes; by default the first batch.
        export_prefix: Sets this task's metrics apart from those of other tasks.
    """

    def __init__(
        self,
        labeled_data: Iterable[Tree],
        metrics: Sequence[Measure],
        metric_names: Sequence[str] | None = None,
        n_eval_batches: int | None = 1,
        sample_batch: Tree = None,
        export_prefix: str | None = None,
    ) -> None:
        given = [metrics] if callable(metrics) else metrics
        self._metrics = [as_layer(x, "Each of the metrics", "tl.Accuracy()") for x in given]
        names = metric_names or [metric.name for metric in self._metrics]
        if len(names) != len(self._metrics):
            raise ValueError(
                f"There are {len(names)} metric_names for {len(self._metrics)} metrics."
            )
        self._metric_names = [
            f"{name}_{list(names[:i]).count(name) + 1}" if name in names[:i] else name
            for i, name in enumerate(names)
        ]
        super().__init__(labeled_data, sample_batch, export_prefix)
        self.n_eval_batches = n_eval_batches

    @property
    def metrics(self) -> list[Layer]:
        """The metrics."""
        return self._metrics

    @property
    def metric_names(self) -> list[str]:
        """The metrics' names; one that occurs again gets a number."""
        return self._metric_names

    @property
    def n_eval_batches(self) -> int | None:
        """The number of batches in one evaluation, or None for all."""
        return self._n_eval_batches

    @n_eval_batches.setter
    def n_eval_batches(self, n_eval_batches: int | None) -> None:
        if n_eval_batches is None and not self._can_repeat:
            raise ValueError("A generator cannot be read whole at each evaluation. Pass a list.")
        if n_eval_batches is not None and n_eval_batches < 1:
            raise ValueError(f"n_eval_batches must be at least 1, or None; got {n_eval_batches}.")
        self._n_eval_batches = n_eval_batches

    def _batches(self) -> Iterator[Tree]:
        """Yields the batches of one evaluation."""
        if self._n_eval_batches is None:
            return iter(self._labeled_data)
        if self._can_repeat:  # The same batches every time make evaluations comparable.
            self._iterator = iter(self._labeled_data)
        return (self.next_batch() for _ in range(self._n_eval_batches))


def metric_prefix(mode: Literal["train", "eval"], tasks: Sequence[_Task], index: int) -> str:
    """Returns what the names of a task's metrics start with, such as `eval/` or `eval/1/`."""
    label = tasks[index].export_prefix or index
    return f"{mode}/{label}/" if label and len(tasks) > 1 else f"{mode}/"


def event_folders(mode: Literal["train", "eval"], tasks: Sequence[_Task]) -> dict[str, str]:
    """Returns the subfolder for each task's TensorBoard events, by the prefix of its metrics."""
    if len(tasks) == 1:
        return {f"{mode}/": mode}
    return {
        metric_prefix(mode, tasks, i): f"{task.export_prefix or i}/{mode}"
        for i, task in enumerate(tasks)
    }


def _require_instance(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        found = getattr(value, "__name__", repr(value))
        raise TypeError(
            f"{name} must be an instance of {kind.__name__}, as in {example}; got {found}."
        )
