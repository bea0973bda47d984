"""The training loop. It only orders things: steps, callbacks, evaluations and checkpoints."""

import contextlib
import functools
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, get_args

from stackwise import fastmath
from stackwise.base import Layer, saving
from stackwise.base.initialising import undoing_init_on_error
from stackwise.checkpoints import formats
from stackwise.checkpoints.pinned import Base
from stackwise.compat.hooks import explain_missing_members
from stackwise.config.keywords import old_keywords
from stackwise.distributed import processes
from stackwise.distributed.layout import Sharding
from stackwise.distributed.meshes import MeshOrSizes
from stackwise.errors import Diverged, OutOfData
from stackwise.fastmath.host import computed_on_host
from stackwise.fastmath.settings import Precision
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.optimizers import Trainer
from stackwise.runs import saved_config
from stackwise.runs.checkpoint import resume_run
from stackwise.runs.folder import RunFolder
from stackwise.runs.history import History, history_key
from stackwise.runs.interrupts import deferring_interrupts
from stackwise.runs.progress import Display
from stackwise.runs.reporting import Reporter, SummaryWriter, add_summary
from stackwise.runs.retention import Retention, StepPredicate, at_first_and_every
from stackwise.runs.seeds import use_seed
from stackwise.storage import as_path
from stackwise.supervised.callbacks import TrainingStepCallback
from stackwise.supervised.training import data_positions
from stackwise.supervised.training.eval_model import EvalModel
from stackwise.supervised.training.evaluation import Evaluator
from stackwise.supervised.training.first_batch import check_first_batch
from stackwise.supervised.training.objectives import WithLoss
from stackwise.supervised.training.placement import Parallelism, place_on_devices
from stackwise.supervised.training.run_state import RunState
from stackwise.supervised.training.tasks import EvalTask, TrainTask, event_folders, metric_prefix
from stackwise.supervised.training.train_metrics import OnNonFinite, TrainMetrics

Callback: TypeAlias = "TrainingStepCallback | Callable[[Loop], TrainingStepCallback]"

# What a key is for; each purpose has its own stream, derived from the seed.
_INIT, _TRAINING, _EVALUATION, _CALLERS = range(4)
_COLLECT_EVERY = 1000  # Steps; so that their metrics do not pile up between evaluations.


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
        output_dir: The folder for checkpoints and logs, which may be in `gs://` or `s3://`.
            Without one nothing is written.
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
        loss_chunk_size: A training step runs the model's last `Dense` and the loss on at most this
            many positions at a time. With 0, it cuts only large logits, into 8 chunks.
        use_memory_efficient_trainer: Makes no difference: reversible layers never keep their
            activations. To divide the weights among devices, use `sharding`.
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

    @old_keywords(eval_task="eval_tasks", task="tasks")
    def __init__(
        self,
        model: Layer,
        tasks: TrainTask | Sequence[TrainTask],
        eval_model: Layer | None = None,
        eval_tasks: EvalTask | Sequence[EvalTask] | None = None,
        output_dir: str | os.PathLike[str] | RunFolder | None = None,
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
        parallelism: Parallelism = "auto",
        on_non_finite: OnNonFinite = "stop",
    ) -> None:
        if on_non_finite not in (choices := get_args(OnNonFinite)):
            raise ValueError(f"on_non_finite must be one of {choices}; got {on_non_finite!r}.")
        self._model, self._precision, self._on_non_finite = model, precision, on_non_finite
        self._loss_chunk_size, self._adasum = loss_chunk_size, adasum
        self._tasks, self._eval_tasks = _as_list(tasks), _as_list(eval_tasks)
        if not self._tasks:
            raise ValueError("Loop needs at least one TrainTask.")
        self._display = Display(is_silent=not self.is_chief)

        self._which_task = which_task or (lambda step: (step - 1) % len(self._tasks))
        self._last_task, self._n_keys_given = 0, 0

        # Weights that a checkpoint will replace start as zeros, which must not outlive an error.
        self._folder = None if output_dir is None else RunFolder.of(output_dir)
        will_resume = self._folder is not None and self._folder.has_only_own_checkpoint()
        layers = [model, *(task.loss_layer for task in self._tasks)]
        with undoing_init_on_error(layers if will_resume else []):
            base = saving.frozen_base(model) if self._folder else Base()  # Placing copies them.
            seed = use_seed(random_seed)
            keys = [_key(seed, _INIT, i) for i in range(len(self._tasks))]
            devices = n_devices, mesh, sharding, parallelism
            self._layout = place_on_devices(
                model, self._tasks, keys, *devices, self._display.say, only_shapes=will_resume
            )
            self._make_parts(eval_model, seed)
            if self._folder is not None:
                self._run_state.base = base
                self._open(self._folder, must_resume=will_resume)

        # What happens between steps.
        self._evaluators = [self._make_evaluator(x, i) for i, x in enumerate(self._eval_tasks)]
        self._last_evaluation: dict[str, float] = {}
        self._unreported: dict[str, float] = {}  # Training metrics that await their evaluation.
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

    # Training

    def run(self, n_steps: int = 1) -> None:
        """Takes `n_steps` more steps, or fewer if `stop` is called.

        However it ends, also by Ctrl-C or an exception, the finished steps are saved. A loss that
        is not finite raises `errors.Diverged` at the next evaluation or checkpoint instead,
        and leaves the last checkpoint as it is; so does any exception in one of several processes.
        """
        self._is_stopping, may_save = False, True
        first_step, saved_step, last_step = self.step, self.step, self.step + n_steps
        self._timer = (self.step, time.perf_counter())
        lock = self._folder.writing() if self._folder else contextlib.nullcontext()
        with deferring_interrupts() as is_interrupted, lock:
            try:
                with self._display.showing_progress(self.step, last_step):
                    while self.step < last_step and not self._is_stopping:
                        self._take_step()
                        if self._eval_at(self.step):
                            self._evaluate_and_report()
                        for basename in self._retention.basenames_due(self.step, self.history):
                            self.save_checkpoint(basename)
                            saved_step = self.step if basename == "model" else saved_step
                        if is_interrupted():
                            break
                if n_steps < 1:  # The weights may have been replaced since the last checkpoint.
                    self.save_checkpoint("model")
            except BaseException as error:
                # Diverged weights must not replace a good checkpoint. And saving takes all the
                # processes, but the others know nothing of this error.
                may_save = not (isinstance(error, Diverged) or self._layout.spans_processes)
                raise
            finally:
                for trainer in self._trainers:
                    trainer.flush()
                self._reporter.close_logs()
                self._eval_model.update()
                if may_save and self.step != saved_step:
                    self.save_checkpoint("model")
        self._report_the_end(first_step)
        for callback in self._callbacks:
            callback.on_run_end(self.step)

    def _take_step(self) -> None:
        """Submits the next step to its task's trainer, between the callbacks' hooks."""
        step = self._run_state.step = self.step + 1
        try:
            callbacks = [callback for callback in self._callbacks if callback.call_at(step)]
            for callback in callbacks:
                callback.on_step_begin(step)
            self._last_task = self._which_task(step)
            self._submit(self._last_task, step)
        except BaseException:
            self._run_state.step = step - 1
            raise
        for callback in callbacks:
            callback.on_step_end(step)
        if self._display.is_due or step % _COLLECT_EVERY == 0:
            for metrics in self._train_metrics:
                metrics.collect(wait=False)
            self._display.redraw(step, self._train_metrics[self._last_task].recent_loss)

    def _submit(self, index: int, step: int) -> None:
        task, trainer, metrics = (
            self._tasks[index],
            self._trainers[index],
            self._train_metrics[index],
        )
        optimizer_step = task.first_step_number + step - 1  # Trax's older `Trainer` counts from 0.
        rate = task.learning_rate(optimizer_step)
        try:
            batch = task.next_batch()
        except OutOfData as error:
            error.args = (f"Step {step} (task {index}, with loss {task.loss_name}): {error}",)
            raise
        trainer.submit(batch, self._training_key, optimizer_step, rate)
        metrics.learning_rate = rate
        if self._on_non_finite == "debug":
            metrics.raise_if_diverged(
                lambda: trainer.diagnose(batch, self._training_key, optimizer_step)
            )

    def stop(self, reason: str | None = None) -> None:
        """Makes `run` return after the current step, and shows the reason if there is one."""
        self._is_stopping = True
        if reason is not None:
            self._display.say(f"Stopping at step {self.step}: {reason}.")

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
        return _key(self._run_state.seed, _CALLERS, self.step, self._n_keys_given)

    # Evaluating and reporting

    def run_evals(
        self, summary_writers: Sequence[SummaryWriter | None] | None = None
    ) -> dict[str, float]:
        """Evaluates now; returns the metrics, and adds them to the history and the logs.

        `summary_writers`, one per evaluation task, also get them, through `scalar(tag, x, step)`.
        """
        training_metrics, self._unreported = self._unreported, {}
        try:
            metrics = {**training_metrics, **self._evaluate()}
            self._reporter.report(self.history, self.step, metrics)
        finally:
            if not training_metrics:  # Otherwise `run` has called, and will close them.
                self._reporter.close_logs()
        for writer, evaluator in zip(summary_writers or (), self._evaluators, strict=False):
            if writer is not None:
                for name in evaluator.names:
                    writer.scalar(history_key(name)[1], metrics[name], self.step)
        return metrics

    def _evaluate_and_report(self) -> None:
        """Reports the training metrics since the last evaluation, together with a new one."""
        self._raise_if_diverged()
        self._warn_about_problems()
        metrics = {k: v for each in self._train_metrics for k, v in each.take_averages().items()}
        first_step, start = self._timer
        metrics["train/steps_per_second"] = (self.step - first_step) / (time.perf_counter() - start)
        self._unreported = metrics
        self.run_evals([None] * len(self._evaluators))
        if self._unreported:  # A subclass has overridden `run_evals`, and not called this one.
            self._reporter.report(self.history, self.step, self._unreported)
        self._unreported, metrics = {}, {**metrics, **self._last_evaluation}
        for callback in self._callbacks:
            callback.on_evaluation(self.step, metrics)
        self._timer = (self.step, time.perf_counter())

    def _report_the_end(self, first_step: int) -> None:
        """Shows the last loss of a run that ends between evaluations, and gives any warnings."""
        reported_step, _ = self._timer
        if self.step > reported_step and self.step > first_step + 1:
            last = self._train_metrics[self._last_task].last_step()
            self._display.report(self.step, last)
        self._warn_about_problems()

    def _warn_about_problems(self) -> None:
        for trainer in self._trainers:
            trainer.warn_about_problems()

    def _evaluate(self) -> dict[str, float]:
        self._eval_model.update()
        for evaluator in self._evaluators:
            evaluator.follow(self.eval_model)
        with fastmath.use_precision(self._precision):
            results = [evaluator.evaluate() for evaluator in self._evaluators]
        self._last_evaluation = {name: x for result in results for name, x in result.items()}
        return self._last_evaluation

    def log_summary(
        self,
        values: Mapping[str, Array],
        summary_writer: SummaryWriter | None,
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

    def say(self, line: str) -> None:
        """Prints a line above the progress bar; of several processes, only in the first."""
        self._display.say(line)

    def _raise_if_diverged(self) -> None:
        for metrics in self._train_metrics:
            metrics.raise_if_diverged()

    # Checkpoints

    def save_checkpoint(self, basename: str = "model") -> None:
        """Writes `<basename>.safetensors` and `config.gin` in the output folder, if any."""
        if self._folder is not None:
            self._raise_if_diverged()
            self._folder.save(self._run_state, basename)

    def load_checkpoint(
        self, directory: str | os.PathLike[str] | None = None, filename: str | None = None
    ) -> None:
        """Goes on from a checkpoint, by default `model` in the output folder.

        `filename` needs no suffix. Only the default checkpoint may be absent, with a warning.
        """
        own_folder = self._folder.path if self._folder else None
        folder = own_folder if directory is None else as_path(directory)
        if folder is None:
            raise ValueError("This loop has no output_dir. Pass the checkpoint's `directory`.")
        path = formats.find_checkpoint(folder, filename or "model")
        if path is None and filename is None and folder == own_folder:
            warnings.warn(f"{folder} has no checkpoint yet, so nothing was loaded.", stacklevel=2)
            return
        with self._folder.reading() if self._folder else contextlib.nullcontext():
            self._resume(path or folder / (filename or formats.file_name("model")))

    def _open(self, folder: RunFolder, must_resume: bool) -> None:
        folder.create()
        saved_config.warn_about_unsaved_bindings()
        self._start_logs()
        with folder.reading():
            if (path := folder.latest_checkpoint()) or must_resume:
                self._resume(path or folder.path / f"model{formats.OWN_SUFFIX}")

    def _resume(self, path: Path) -> None:
        old_config = resume_run(self._run_state, path)
        self._training_key = _key(self._run_state.seed, _TRAINING)
        self._start_logs()
        self._display.say(f"Resuming from step {self.step} of {path}.")
        for reason in self._run_state.lost_positions:
            self._display.say(
                f"The data's position cannot be restored ({reason}); it goes on from where it is."
            )
        if old_config is not None:
            paths = data_positions.checked_paths(self._tasks)
            saved_config.warn_about_changes(old_config, self._run_state.seed, paths)

    def _start_logs(self) -> None:
        if self._folder is not None and self._folder.keeps_logs:
            self._reporter.start_logs(self._folder.path, self.step)

    # What a loop has

    @property
    def step(self) -> int:
        """The number of the current or last step; 0 before the first."""
        return self._run_state.step

    @property
    def metrics(self) -> dict[str, float]:
        """The last step's `train/...` metrics and the last evaluation's `eval/...` ones.

        Reading them waits for the device. The evaluation may be some steps old; see `run_evals`.
        """
        return {**self._train_metrics[self._last_task].last_step(), **self._last_evaluation}

    @property
    def history(self) -> History:
        """The metrics of every evaluation so far."""
        return self._run_state.history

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
        return None if self._folder is None else str(self._folder.path)

    @property
    def n_devices(self) -> int:
        """The number of devices in use, in all processes."""
        return self._layout.n_devices

    @property
    def is_chief(self) -> bool:
        """Whether this process writes the logs."""
        return processes.is_chief()

    # These two can be assigned, since a subclass may have attributes of the same names.

    @functools.cached_property
    def trainers(self) -> Sequence[Trainer]:
        """The `optimizers.Trainer` of each training task."""
        return tuple(self._trainers)

    @functools.cached_property
    def callbacks(self) -> Sequence[TrainingStepCallback]:
        """The callbacks."""
        return tuple(self._callbacks)

    # Making the parts

    def _make_parts(self, eval_model: Layer | None, seed: int) -> None:
        """Makes a trainer for each task, and the state of a run that has not begun."""
        self._trainers = [self._make_trainer(task) for task in self._tasks]
        prefixes = [metric_prefix("train", self._tasks, i) for i in range(len(self._tasks))]
        self._train_metrics = [
            TrainMetrics(trainer, prefix, self._on_non_finite, self._display.say)
            for trainer, prefix in zip(self._trainers, prefixes, strict=True)
        ]
        self._eval_model = EvalModel(self._model, eval_model, self._trainers)
        self._run_state = RunState(
            self._model, self._tasks, self._trainers, self._train_metrics, self._eval_tasks, seed
        )
        self._training_key = _key(seed, _TRAINING)
        self._reporter = self._make_reporter()

    def _make_trainer(self, task: TrainTask) -> Trainer:
        check_first_batch(self._model, task.sample_batch, task.loss_layer, self._layout)
        task.optimizer.slots = None  # Each run starts with new ones, or with its checkpoint's.
        return Trainer(
            WithLoss(self._model, task.loss_layer),
            task.optimizer,
            adasum=self._adasum,
            precision=self._precision,
            skip_non_finite=self._on_non_finite != "stop",
            layout=self._layout,
            say=self._display.say,
            augmentation=task.augmentation,
            loss_chunk_size=self._loss_chunk_size,
        )

    def _make_evaluator(self, task: EvalTask, index: int) -> Evaluator:
        is_paired = len(self._eval_tasks) == len(self._tasks)
        loss = self._tasks[index if is_paired else 0].loss_layer
        prefix = metric_prefix("eval", self._eval_tasks, index)
        rng = _key(self._run_state.seed, _EVALUATION, index)
        return Evaluator(self.eval_model, task, loss, prefix, rng, self._layout, self._display.say)

    def _make_reporter(self) -> Reporter:
        loss_names = {}  # Trax's history has each training loss under its layer's name too.
        for i, task in enumerate(self._tasks):
            prefix = metric_prefix("train", self._tasks, i)
            loss_names[f"{prefix}loss"] = prefix + task.loss_name
        folders = event_folders("train", self._tasks) | event_folders("eval", self._eval_tasks)
        return Reporter(self._display, loss_names, folders)

    def _attached(self, callback: Callback) -> TrainingStepCallback:
        if not isinstance(callback, TrainingStepCallback):
            return callback(self)
        callback.loop = self
        return callback


explain_missing_members(Loop)


def _key(seed: int, *purpose: int) -> Key:
    """Returns the seed's key, with each number folded in."""
    random = fastmath.random
    return computed_on_host(
        lambda: functools.reduce(random.fold_in, purpose, random.get_prng(seed))
    )


def _as_list(items: Any) -> list[Any]:
    if items is None:
        return []
    return list(items) if isinstance(items, (list, tuple)) else [items]
