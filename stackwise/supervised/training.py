"""The training loop."""

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, TypeAlias

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.checkpoints import formats
from stackwise.compat.hooks import accepting_old_keywords
from stackwise.distributed import processes
from stackwise.distributed.layout import Sharding
from stackwise.distributed.meshes import MeshOrSizes
from stackwise.errors import Diverged, OutOfData
from stackwise.fastmath.host import computed_on_host
from stackwise.fastmath.settings import Precision
from stackwise.fastmath.types import Key, Tree
from stackwise.supervised import saved_config
from stackwise.supervised.callbacks import TrainingStepCallback
from stackwise.supervised.eval_model import EvalModel
from stackwise.supervised.evaluation import Evaluator
from stackwise.supervised.history import History, history_key
from stackwise.supervised.interrupts import deferring_interrupts
from stackwise.supervised.learner import Learner, refuse_clashes
from stackwise.supervised.placement import place_on_devices
from stackwise.supervised.progress import Display
from stackwise.supervised.retention import Retention, StepPredicate, at_first_and_every
from stackwise.supervised.run_folder import common_checkpoint, lock_for
from stackwise.supervised.run_state import Position, RunState
from stackwise.supervised.seeds import use_seed
from stackwise.supervised.summaries import Summaries, add_summary, metric_prefix
from stackwise.supervised.tasks import EvalTask, TrainTask

__all__ = ["EvalTask", "Loop", "TrainTask"]

Callback: TypeAlias = "TrainingStepCallback | Callable[[Loop], TrainingStepCallback]"

# What a key is for; each purpose has its own stream, derived from the seed.
_INIT, _TRAINING, _EVALUATION, _CALLERS = range(4)


class Loop:
    """Trains a model, evaluates it, and saves checkpoints from which it resumes.

    Layers that have weights keep them, and the others are initialised. If `output_dir` holds a
    checkpoint, the run goes on from there, with that checkpoint's seed; Trax's folders will do.
    Under the `trax` alias, checkpoints end in `.pkl.gz` instead of `.safetensors`.

    Args:
        model: The model, in train mode.
        tasks: One `TrainTask`, or several, which share the model and have slots of their own.
        eval_model: The model to evaluate, which is given the training weights and state. By
            default it is `model.with_mode('eval')`.
        eval_tasks: One `EvalTask`, or several.
        output_dir: The folder for checkpoints and logs; without one nothing is written.
        checkpoint_at: Tells by step when to replace `model.safetensors`. By default that is step 1
            and every `n_steps_per_checkpoint` of the first task. The end of `run` always does.
        checkpoint_low_metric: Keeps `lowest_<metric>.safetensors` for this metric.
        checkpoint_high_metric: Keeps `highest_<metric>.safetensors` for this metric.
        permanent_checkpoint_at: Tells by step when to write `model_<step>.safetensors`.
        eval_at: Tells by step when to evaluate and log; by default as for checkpoints.
        which_task: Gives the index of the task for a step; by default they take turns.
        n_devices: How many devices divide each batch. By default all, or as many as divide it.
        random_seed: Decides the initial weights and every random key, and also seeds Python's and
            NumPy's global generators. By default it is drawn from Python's.
        loss_chunk_size: Must be 0.
        use_memory_efficient_trainer: Must be false.
        adasum: Must be false.
        callbacks: Instances of `TrainingStepCallback`, or functions from this loop to one.
        precision: With 'bfloat16', training and evaluation multiply matrices in 16 bits.
        mesh: In place of `n_devices`, a mesh or the sizes of its axes, such as `{'model': 2}`.
        sharding: Rules from `distributed` that divide weights and slots along the mesh's axes.
        parallelism: 'global' gives the results of one device. With 'per_device', each runs the
            model on its own rows, and binds the axis 'batch' for collectives. 'auto' chooses.
        on_non_finite: What a loss or gradients that are not finite do: 'stop' the run, 'skip' the
            step, or 'debug', which waits for every step, and stops with the name of the layer.
    """

    _step_offset = 0  # How much lower the steps are that the schedule and the optimizer get.
    _uses_its_folder = True

    @accepting_old_keywords
    def __init__(
        self,
        model: Layer,
        tasks: TrainTask | Sequence[TrainTask],
        eval_model: Layer | None = None,
        eval_tasks: EvalTask | Sequence[EvalTask] | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        checkpoint_at: StepPredicate | None = None,
        checkpoint_low_metric: str | None = None,
        checkpoint_high_metric: str | None = None,
        permanent_checkpoint_at: StepPredicate | None = None,
        eval_at: StepPredicate | None = None,
        which_task: Callable[[int], int] | None = None,
        n_devices: int | None = None,
        random_seed: int | None = None,
        loss_chunk_size: int = 0,
        use_memory_efficient_trainer: bool = False,
        adasum: bool = False,
        callbacks: Sequence[Callback] | None = None,
        *,
        precision: Precision = "float32",
        mesh: MeshOrSizes | None = None,
        sharding: Sharding = None,
        parallelism: str = "auto",
        on_non_finite: str = "stop",
    ) -> None:
        if loss_chunk_size or use_memory_efficient_trainer or adasum:
            raise NotImplementedError(
                "loss_chunk_size, use_memory_efficient_trainer and adasum are not supported. "
                "Leave them out."
            )
        self._model = model
        self._tasks, self._eval_tasks = _as_list(tasks), _as_list(eval_tasks)
        if not self._tasks:
            raise ValueError("Loop needs at least one TrainTask.")
        self._output_dir = None if output_dir is None else Path(output_dir).expanduser()
        self._position = Position(0, use_seed(random_seed), History())
        self._n_keys_given = 0
        self._display = Display(is_silent=not self.is_chief)
        self._summaries = Summaries(self._tasks, self._eval_tasks, self._display)
        self._lock = lock_for(self._output_dir if self._uses_its_folder else None)

        say, keys = self._display.say, [self._key(_INIT, i) for i in range(len(self._tasks))]
        self._layout = layout = place_on_devices(
            model, self._tasks, keys, n_devices, mesh, sharding, parallelism, say
        )
        self._precision = precision
        self._learners = [
            Learner(
                *(model, task, metric_prefix("train", self._tasks, i), layout, say),
                chose_devices=bool(n_devices or mesh),
                precision=precision,
                on_non_finite=on_non_finite,
            )
            for i, task in enumerate(self._tasks)
        ]
        refuse_clashes(self._learners)
        self._last_learner = self._learners[0]
        self._which_task = which_task or (lambda step: (step - 1) % len(self._tasks))
        self._run_state = RunState(model, self._learners, self._eval_tasks)
        self._eval_model = EvalModel(model, eval_model, self._learners)
        if self._output_dir is not None:
            self._open_folder(self._output_dir)

        self._evaluators = [self._evaluator(task, i) for i, task in enumerate(self._eval_tasks)]
        self._last_evaluation: dict[str, float] = {}
        self._unrecorded: dict[str, float] = {}  # Training metrics that await their evaluation.
        by_default = at_first_and_every(self._tasks[0].n_steps_per_checkpoint)
        self._eval_at = eval_at or by_default
        self._retention = Retention(
            checkpoint_at or by_default,
            permanent_checkpoint_at
            or at_first_and_every(self._tasks[0].n_steps_per_permanent_checkpoint),
            checkpoint_low_metric,
            checkpoint_high_metric,
            ["train/loss", *(name for each in self._evaluators for name in each.names)],
        )
        self._is_stopping = False
        self._callbacks = [self._attached(callback) for callback in _as_list(callbacks)]

    def run(self, n_steps: int = 1) -> None:
        """Takes `n_steps` more steps, or fewer if `stop` is called.

        However it ends, also by Ctrl-C or an exception, the finished steps are saved. A loss that
        is not finite raises a `FloatingPointError` at the next evaluation or checkpoint instead,
        and leaves the last checkpoint as it is; so does any exception in one of several processes.
        """
        self._is_stopping = False
        saved_step, last_step = self.step, self.step + n_steps
        rng, may_save = self._training_key(), True
        self._timer = (self.step, time.perf_counter())
        with deferring_interrupts() as is_interrupted, self._lock.writing():
            try:
                with self._display.showing_progress(self.step, last_step):
                    while self.step < last_step and not self._is_stopping:
                        self._take_step(rng)
                        if "model" in self._evaluate_and_save():
                            saved_step = self.step
                        if is_interrupted():
                            break
                if n_steps < 1:  # The weights may have been replaced since the last checkpoint.
                    self.save_checkpoint("model")
            except BaseException as error:
                # Such steps must not replace a good checkpoint, and other processes would not help.
                may_save = not (isinstance(error, Diverged) or self._layout.spans_processes)
                raise
            finally:
                for learner in self._learners:
                    learner.trainer._dispatch_waiting()
                self._summaries.close_logs()
                self._eval_model.update()
                if may_save and self.step != saved_step:
                    self.save_checkpoint("model")
        self._announce_end()

    def stop(self, reason: str | None = None) -> None:
        """Makes `run` return after the current step, and shows the reason if there is one."""
        self._is_stopping = True
        if reason is not None:
            self._display.say(f"Stopping at step {self.step}: {reason}.")

    def run_evals(self, summary_writers: Sequence[Any] | None = None) -> dict[str, float]:
        """Evaluates now; returns the metrics, and adds them to the history and the logs.

        `summary_writers`, one per evaluation task, also get them, through `scalar(tag, x, step)`.
        """
        training_metrics, self._unrecorded = self._unrecorded, {}
        try:
            metrics = self._record({**training_metrics, **self._evaluate()})
        finally:
            if not training_metrics:  # Otherwise `run` has called, and will close them.
                self._summaries.close_logs()
        for writer, evaluator in zip(summary_writers or (), self._evaluators, strict=False):
            for name in evaluator.names if writer is not None else ():
                writer.scalar(history_key(name)[1], metrics[name], self.step)
        return metrics

    def log_summary(
        self,
        values: Mapping[str, Any],
        summary_writer: Any,
        value_prefix: str,
        log_prefix: str,
        stdout: bool = True,
    ) -> None:
        """Adds the scalars among `values` to the history, in the mode `log_prefix`.

        Their names there start with `value_prefix`. A `summary_writer` other than None gets them
        through `scalar(tag, x, step)`, and the other values through `image`.
        """
        scalars = add_summary(
            self.history, self.step, values, summary_writer, value_prefix, log_prefix
        )
        if stdout and scalars:
            self._display.report(self.step, {f"{log_prefix}/{k}": x for k, x in scalars.items()})

    def save_checkpoint(self, basename: str = "model") -> None:
        """Writes `<basename>.safetensors` and `config.gin` in the output folder, if any."""
        if self._output_dir is not None:
            self._raise_if_diverged()
            config = saved_config.config_text(self._position.seed)
            path = self._output_dir / (basename + formats.run_suffix)
            with self._lock.writing():
                self._run_state.save(path, self._position, config)
                if self.is_chief:
                    saved_config.write_config(self._output_dir, config)
            processes.all_agree("saved")  # Makes the others wait until the file is there.

    def load_checkpoint(
        self, directory: str | os.PathLike[str] | None = None, filename: str | None = None
    ) -> None:
        """Goes on from a checkpoint, by default `model` in the output folder.

        `filename` needs no suffix. Only the default checkpoint may be absent, with a warning.
        """
        folder = self._output_dir if directory is None else Path(directory).expanduser()
        if folder is None:
            raise ValueError("This loop has no output_dir. Pass the checkpoint's `directory`.")
        path = formats.find_checkpoint(folder, filename or "model")
        if path is None and filename is None and folder == self._output_dir:
            warnings.warn(f"{folder} has no checkpoint yet, so nothing was loaded.", stacklevel=2)
        else:
            with self._lock.reading():
                self._resume(path or folder / (filename or f"model{formats.run_suffix}"))

    def update_weights_and_state(self, weights: Tree = None, state: Tree = None) -> None:
        """Replaces the model's weights, its state, or both."""
        if weights is not None:
            self._model.weights = weights
        if state is not None:
            self._model.state = state
        self._eval_model.update()

    def new_rng(self) -> Key:
        """Returns a new random key, without affecting those that training uses."""
        self._n_keys_given += 1
        return self._key(_CALLERS, self.step, self._n_keys_given)

    @property
    def step(self) -> int:
        """The number of the current or last step; 0 before the first."""
        return self._position.step

    @property
    def metrics(self) -> dict[str, float]:
        """The last step's `train/...` metrics and the last evaluation's `eval/...` ones.

        Reading them waits for the device. The evaluation may be some steps old; see `run_evals`.
        """
        return {**self._last_learner.last_metrics(), **self._last_evaluation}

    @property
    def history(self) -> History:
        """The metrics of every evaluation so far."""
        return self._position.history

    @property
    def model(self) -> Layer:
        """The model being trained."""
        return self._model

    @property
    def eval_model(self) -> Layer:
        """The model in eval mode, with the current weights or their `MovingAverage`."""
        return self._eval_model.get()

    @property
    def tasks(self) -> list[TrainTask]:
        """The training tasks."""
        return self._tasks

    @property
    def eval_tasks(self) -> list[EvalTask]:
        """The evaluation tasks."""
        return self._eval_tasks

    @property
    def output_dir(self) -> str | None:
        """The folder for checkpoints and logs."""
        return None if self._output_dir is None else str(self._output_dir)

    @property
    def n_devices(self) -> int:
        """The number of devices in use, in all processes."""
        return self._layout.n_devices

    @property
    def is_chief(self) -> bool:
        """Whether this process writes the logs."""
        return processes.is_chief()

    def _raise_if_diverged(self) -> None:
        for learner in self._learners:
            learner.raise_if_diverged()

    def _announce_end(self) -> None:
        for callback in self._callbacks:
            callback.on_run_end(self.step)

    def _open_folder(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        saved_config.warn_about_unsaved_bindings()
        self._start_logs()
        with self._lock.reading():
            if path := common_checkpoint(folder):
                self._resume(path)

    def _start_logs(self) -> None:
        if self._output_dir is not None and self.is_chief:
            self._summaries.start_logs(self._output_dir, self.step)

    def _resume(self, path: Path) -> None:
        self._position, failures, config = self._run_state.restore(path, self._position.seed)
        self._start_logs()
        self._display.say(f"Resuming from step {self.step} of {path}.")
        for failure in failures:
            self._display.say(
                f"The data's position cannot be restored ({failure}); it goes on from where it is."
            )
        if config is not None:
            saved_config.warn_about_changes(config, saved_config.config_text(self._position.seed))

    def _take_step(self, rng: Key) -> None:
        step = self._position.step = self.step + 1
        try:
            callbacks = [callback for callback in self._callbacks if callback.call_at(step)]
            for callback in callbacks:
                callback.on_step_begin(step)
            learner = self._last_learner = self._learners[self._which_task(step)]
            learner.take_step(step - self._step_offset, rng)
        except BaseException as error:
            self._position.step = step - 1
            if isinstance(error, OutOfData):
                task = f"task {self._which_task(step)}, with loss {learner.task.loss_name}"
                error.args = (f"Step {step} ({task}): {error}",)
            raise
        for callback in callbacks:
            callback.on_step_end(step)
        if self._display.is_due:
            learner.read_finished_steps()
            self._display.redraw(step, learner.recent_loss)

    def _evaluate_and_save(self) -> list[str]:
        """Does what is due after a step; returns the names of the checkpoints that it wrote."""
        if self._eval_at(self.step):
            self._raise_if_diverged()
            metrics = {k: v for each in self._learners for k, v in each.take_averages().items()}
            first_step, start = self._timer
            speed = (self.step - first_step) / (time.perf_counter() - start)
            metrics = self._unrecorded = {**metrics, "train/steps_per_second": speed}
            self.run_evals([None] * len(self._evaluators))  # Subclasses written for Trax extend it.
            if self._unrecorded:
                self._record(self._unrecorded)
            self._unrecorded, metrics = {}, {**metrics, **self._last_evaluation}
            for callback in self._callbacks:
                callback.on_evaluation(self.step, metrics)
            self._timer = (self.step, time.perf_counter())
        basenames = self._retention.basenames_due(self.step, self.history)
        for basename in basenames:
            self.save_checkpoint(basename)
        return basenames

    def _evaluate(self) -> dict[str, float]:
        self._eval_model.update()
        with fastmath.use_precision(self._precision):
            results = [evaluator.evaluate() for evaluator in self._evaluators]
        self._last_evaluation = {name: x for result in results for name, x in result.items()}
        return self._last_evaluation

    def _record(self, metrics: dict[str, float]) -> dict[str, float]:
        self._summaries.add(self.history, self.step, metrics)
        return dict(metrics)

    def _evaluator(self, task: EvalTask, index: int) -> Evaluator:
        is_paired = len(self._eval_tasks) == len(self._tasks)
        loss = self._tasks[index if is_paired else 0].loss_layer
        prefix, rng = metric_prefix("eval", self._eval_tasks, index), self._key(_EVALUATION, index)
        return Evaluator(self.eval_model, task, loss, prefix, rng, self._layout, self._display.say)

    def _attached(self, callback: Callback) -> TrainingStepCallback:
        if not isinstance(callback, TrainingStepCallback):
            return callback(self)
        callback.loop = self
        return callback

    def _training_key(self) -> Key:
        return self._key(_TRAINING)

    def _key(self, *purpose: int) -> Key:
        random, seed = fastmath.random, self._position.seed
        return computed_on_host(lambda: reduce(random.fold_in, purpose, random.get_prng(seed)))


def _as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, (list, tuple)) else [] if items is None else [items]
