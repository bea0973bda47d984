"""`Trainer`: Trax's older interface to training, in epochs, on top of `Loop`."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.data import Inputs
from stackwise.data.streams.positions import has_position
from stackwise.data.streams.sources import cycled
from stackwise.distributed.meshes import n_batch_parts
from stackwise.fastmath.types import Tree
from stackwise.inert_text import printable
from stackwise.optimizers import Optimizer
from stackwise.runs import saved_config
from stackwise.runs.folder import RunFolder
from stackwise.runs.history import History
from stackwise.runs.reporting import SummaryWriter
from stackwise.runs.seeds import use_seed
from stackwise.storage import as_path
from stackwise.supervised import building
from stackwise.supervised.lr_schedules import Schedule
from stackwise.supervised.training import Loop
from stackwise.supervised.training.evaluation import Evaluator
from stackwise.supervised.training.tasks import EvalTask, TrainTask


class OptState(NamedTuple):
    """The weights of the model and of the loss, and the optimizer's slots and numbers."""

    weights: Tree
    slots: Tree
    opt_params: Tree


class TrainerState(NamedTuple):
    """Where a `Trainer` stands. `model_state` is the state of the model and of the loss."""

    step: int
    opt_state: OptState
    history: History
    model_state: Tree


class Trainer:
    """Trains in epochs of any length; each ends with an evaluation and a checkpoint.

    New code is better served by `Loop`. The first five arguments, and `metrics` and those after it,
    are as for `train`.

    Args:
        output_dir: The folder for checkpoints and logs; a run there goes on.
        random_seed: As for `Loop`.
        n_devices: As for `Loop`.
        checkpoints_at: The steps whose checkpoints are kept for good.
        should_save_checkpoints: If false, only `save_state` writes checkpoints.
        should_write_summaries: Whether to write `metrics.jsonl` and TensorBoard's events.
    """

    def __init__(
        self,
        model: Layer | Callable[..., Layer],
        loss_fn: Layer | Callable[[], Layer],
        optimizer: Optimizer | Callable[[], Optimizer],
        lr_schedule: Schedule | None,
        inputs: Inputs | Callable[[], Inputs],
        output_dir: str | os.PathLike[str] | None = None,
        random_seed: int | None = None,
        n_devices: int | None = None,
        checkpoints_at: Sequence[int] | None = None,
        should_save_checkpoints: bool = True,
        should_write_summaries: bool = True,
        metrics: Mapping[str, Layer | Callable[[], Layer]] | None = None,
        checkpoint_highest: str | None = None,
        checkpoint_lowest: str | None = None,
        init_checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        self._seed = use_seed(random_seed)
        self._makers = model, loss_fn, optimizer, lr_schedule, metrics
        self._inputs = building.build("inputs", inputs, Inputs)
        self._options: dict[str, Any] = {
            "n_devices": n_devices,
            "permanent_checkpoint_at": set(checkpoints_at or ()).__contains__,
            "checkpoint_high_metric": checkpoint_highest,
            "checkpoint_low_metric": checkpoint_lowest,
        }
        self._saves, self._logs = should_save_checkpoints, should_write_summaries
        self.reset(output_dir, init_checkpoint)

    def reset(
        self,
        output_dir: str | os.PathLike[str] | None,
        init_checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        """Goes on from the run in `output_dir`, or else starts a new one there."""
        model, loss, optimizer, schedule, metrics = self._makers
        n_parts = n_batch_parts(self._options["n_devices"], None)
        self._batches = _batches_of(self._inputs.train_stream(n_parts))
        self._task = _TaskFromStepZero(
            self._batches,
            building.build_measure("loss_fn", loss),
            building.build("optimizer", optimizer, Optimizer),
            schedule,
        )
        sample = self._task.sample_batch
        self._batches.first.append(sample)  # Unlike `Loop`, it trains on the first batch too.
        train_model = building.initial_model(model, sample, init_checkpoint)
        layers = building.metric_layers(metrics, train_model, sample)
        folder = None
        if output_dir is not None:
            writes = self._saves or self._logs
            folder = RunFolder(output_dir, takes_the_lock=writes, keeps_logs=self._logs)
        self._loop = _EpochLoop(
            train_model,
            self._task,
            building.separate_eval_model(model),
            [
                EvalTask(stream(n_parts), list(layers.values()), list(layers), sample_batch=sample)
                for stream in (self._inputs.eval_stream, self._inputs.train_eval_stream)
            ],
            saves=self._saves,
            output_dir=folder,
            random_seed=self._seed,
            **self._options,
        )

    def train_epoch(self, n_steps: int, n_eval_steps: int | None) -> None:
        """Takes `n_steps` steps, evaluates as `evaluate` does, and saves."""
        self._loop.n_eval_batches, self._loop.epoch_end = n_eval_steps, self.step + n_steps
        self._loop.run(n_steps)

    def train_step(self, batch: Tree) -> None:
        """Takes one step on `batch`, and neither evaluates nor saves."""
        self._batches.first.appendleft(batch)
        self._loop.step_only()

    def evaluate(self, n_eval_steps: int) -> None:
        """Logs the metrics on `n_eval_steps` held-out batches, and on as many of training data."""
        self._loop.n_eval_batches = n_eval_steps
        self._loop.run_evals()

    def save_state(self, keep: bool, prefix: str = "model") -> None:
        """Writes the checkpoint `prefix`, and with `keep` also `<prefix>_<step>`."""
        Loop.save_checkpoint(self._loop, prefix)
        if keep:
            Loop.save_checkpoint(self._loop, f"{prefix}_{self.step}")

    def save_gin(self) -> None:
        """Writes `config.gin`, as every checkpoint does too."""
        if (folder := self._loop.output_dir) is not None:
            saved_config.write_config(as_path(folder), saved_config.config_text(self._seed))

    def evaluation_round(
        self, inputs_stream: Any, weights: Tree, state: Tree, rng: Any
    ) -> NoReturn:
        """Is not supported, since its arguments are those of Trax's own compiled function."""
        raise NotImplementedError("evaluation_round is not supported. Use `evaluate`.")

    def save_computation_graphs(self) -> NoReturn:
        """Is not supported."""
        raise NotImplementedError("save_computation_graphs is not supported. Use JAX's `lower`.")

    def log_step(self, step_message: str) -> None:
        """Prints a message after the step's number."""
        print(printable(f"step {self.step:>6}  {step_message}"), flush=True)

    def log_metrics(
        self, metrics: Mapping[str, Any], summ_writer: SummaryWriter | None, log_prefix: str
    ) -> None:
        """Adds `metrics` to the history in the mode `log_prefix`; see `Loop.log_summary`."""
        self._loop.log_summary(metrics, summ_writer, "metrics/", log_prefix)

    def print_n_weights(self) -> None:
        """Prints how many numbers the model learns."""
        n_weights = sum(np.size(w) for w in fastmath.tree_leaves(self.model_weights))
        self.log_step(f"Total number of trainable weights: {n_weights}")

    def close(self) -> None:
        """Does nothing, since the logs are closed after every evaluation."""

    @property
    def step(self) -> int:
        """The number of steps taken."""
        return self._loop.step

    @property
    def n_devices(self) -> int:
        """The number of devices in use."""
        return self._loop.n_devices

    @property
    def learning_rate(self) -> Tree:
        """The schedule's value at `step`."""
        return self._task.learning_rate(self.step)

    @property
    def model_weights(self) -> Tree:
        """The model's weights."""
        return self._loop.model.weights

    @model_weights.setter
    def model_weights(self, weights: Tree) -> None:
        self._loop.update_weights_and_state(weights=weights)

    @property
    def model_state(self) -> Tree:
        """The model's state."""
        return self._loop.model.state

    @model_state.setter
    def model_state(self, state: Tree) -> None:
        self._loop.update_weights_and_state(state=state)

    @property
    def state(self) -> TrainerState:
        """Everything that training has made so far."""
        trainer = self._loop.trainers[0]
        joined = trainer.model_with_loss
        opt_state = OptState(joined.weights, trainer.slots, trainer.optimizer.opt_params)
        return TrainerState(self.step, opt_state, self._loop.history, joined.state)


def train_in_epochs(trainer: Trainer, steps: int, period: int, eval_steps: int | None) -> None:
    """Trains up to step `steps`, in epochs that end at step 1 and at the multiples of `period`."""
    period = period or steps
    lengths = itertools.chain([1, period - 1], itertools.repeat(period))
    for n_steps in epochs(steps, trainer.step, lengths):
        trainer.train_epoch(n_steps, eval_steps)


def epochs(total_steps: int, steps_to_skip: int, epoch_steps: Iterable[int]) -> Iterator[int]:
    """Yields what lies between the steps `steps_to_skip` and `total_steps` of each epoch's length.

    >>> list(epochs(10, 3, [2, 3, 4, 5]))
    [2, 4, 1]
    """
    start = steps_to_skip
    for end in itertools.accumulate(epoch_steps):
        if start >= total_steps:
            return
        if end > start:
            yield min(end, total_steps) - start
            start = end


class _TaskFromStepZero(TrainTask):
    first_step_number = 0  # As Trax's `Trainer` counts.


class _EpochLoop(Loop):
    """Evaluates at `epoch_end`, on held-out data and then on training data."""

    def __init__(
        self,
        model: Layer,
        task: TrainTask,
        eval_model: Layer | None,
        eval_tasks: list[EvalTask],
        saves: bool,
        **options: Any,
    ) -> None:
        self.epoch_end, self._saves = 0, saves
        self.n_eval_batches: int | None = 1
        held_out, on_training_data = eval_tasks
        super().__init__(
            model,
            task,
            eval_model,
            held_out,
            checkpoint_at=lambda _: False,  # The end of `run` saves.
            eval_at=lambda step: step == self.epoch_end,
            **options,
        )
        self._on_training_data = Evaluator(
            self.eval_model,
            on_training_data,
            task.loss_layer,
            "",
            self.new_rng(),
            self.trainers[0].layout,
            self.say,
        )
        self._both_eval_tasks = eval_tasks

    def step_only(self) -> None:
        """Takes one step, and neither evaluates nor saves."""
        self._take_step()

    def save_checkpoint(self, basename: str = "model") -> None:
        if self._saves:
            super().save_checkpoint(basename)

    def _evaluate(self) -> dict[str, float]:
        if self.n_eval_batches == 0:
            return {}
        for task in self._both_eval_tasks:
            task.n_eval_batches = self.n_eval_batches
        metrics = super()._evaluate()
        self._on_training_data.follow(self.eval_model)
        on_training_data = self._on_training_data.evaluate()
        # `train/loss` is the mean over the epoch's steps, so this one goes to the history alone.
        if "loss" in on_training_data:
            self.history.append("train", "metrics/loss", self.step, on_training_data.pop("loss"))
        return {f"train/{name}": x for name, x in on_training_data.items()} | metrics


class _Batches:
    """A stream, before which single batches can be put."""

    def __init__(self, rest: Any) -> None:
        self.first: collections.deque[Tree] = collections.deque()
        self._rest = rest

    def __iter__(self) -> Iterator[Tree]:
        return self

    def __next__(self) -> Tree:
        return self.first.popleft() if self.first else next(self._rest)


class _ResumableBatches(_Batches):
    def get_state(self) -> dict[str, Any]:
        return {"first": list(self.first), "rest": self._rest.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        self._rest.set_state(state["rest"])
        self.first = collections.deque(state["first"])


def _batches_of(stream: Iterable[Tree]) -> _Batches:
    if not isinstance(stream, Iterator):
        stream = cycled(stream) if isinstance(stream, Sequence) else itertools.cycle(stream)
    return _ResumableBatches(stream) if has_position(stream) else _Batches(stream)
