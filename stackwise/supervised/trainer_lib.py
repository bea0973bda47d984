"""`train`, which builds a whole run from a gin file."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import gin
import numpy as np

from stackwise import config, fastmath
from stackwise import layers as tl
from stackwise.base.paths import walk
from stackwise.checkpoints.formats import find_checkpoint
from stackwise.data import FileInputs, Inputs, batcher
from stackwise.data.run_files import LABELS, TOKENIZER, RunFiles
from stackwise.distributed import meshes, processes
from stackwise.distributed.layout import Sharding
from stackwise.fastmath.settings import Precision
from stackwise.fastmath.types import Tree
from stackwise.optimizers import Adafactor, Optimizer
from stackwise.optimizers.arrays import WeightArrays
from stackwise.runs.folder import RunFolder
from stackwise.runs.history import full_metric_name, history_key
from stackwise.runs.progress import formatted
from stackwise.runs.retention import StepPredicate, at_first_and_every
from stackwise.runs.seeds import use_seed
from stackwise.storage import as_path
from stackwise.supervised import building, from_gin
from stackwise.supervised.building import Metrics
from stackwise.supervised.callbacks import EarlyStopping
from stackwise.supervised.legacy.trainer import (
    OptState,
    Trainer,
    TrainerState,
    epochs,
    train_in_epochs,
)
from stackwise.supervised.lr_schedules import Schedule, multifactor
from stackwise.supervised.training.loop import Callback, Loop
from stackwise.supervised.training.measures import Measure
from stackwise.supervised.training.placement import Parallelism
from stackwise.supervised.training.tasks import EvalTask, TrainTask
from stackwise.supervised.training.train_metrics import OnNonFinite

__all__ = [
    "NamedStream",
    "OptState",
    "Trainer",
    "TrainerState",
    "epochs",
    "named_stream",
    "num_devices",
    "train",
]


_MODULE = "trax.supervised.trainer_lib"


class NamedStream(NamedTuple):
    """Batches to evaluate on, and the name that their metrics get."""

    name: str
    stream: Iterable[Tree]


@config.configurable(_MODULE)
def named_stream(name: str = gin.REQUIRED, stream: Iterable[Tree] = gin.REQUIRED) -> NamedStream:
    """Makes a `NamedStream` from gin."""
    return NamedStream(name, stream)


@config.configurable(_MODULE, denylist=["output_dir"])
def train(
    output_dir: str | os.PathLike[str] | None,
    model: tl.Layer | Callable[..., tl.Layer] = gin.REQUIRED,
    loss_fn: Measure | Callable[[], Measure] = tl.WeightedCategoryCrossEntropy,
    inputs: Inputs | Callable[[], Inputs] = batcher,
    optimizer: Optimizer | Callable[[], Optimizer] = Adafactor,
    lr_schedule_fn: Callable[[], Schedule] | Schedule | None = multifactor,
    trainer_class: Callable[..., Trainer] = Trainer,
    steps: int | Callable[[], int] = 1000,
    checkpoints_at: Sequence[int] | None = None,
    permanent_checkpoints_at: Sequence[int] | None = None,
    eval_steps: int | None = 10,
    eval_frequency: int | Callable[[], int] = 100,
    permanent_checkpoint_frequency: int | None = None,
    random_seed: int | None = None,
    save_graphs: bool = True,
    metrics: Metrics | Callable[[], Metrics] | None = None,
    checkpoint_highest: str | None = None,
    checkpoint_lowest: str | None = None,
    use_loop: bool = True,
    loss_chunk_size: int = 0,
    use_memory_efficient_trainer: bool = False,
    adasum: bool = False,
    init_checkpoint: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] | None = None,
    n_weights_shards: int = 1,
    additional_train_tasks: Sequence[TrainTask] | None = None,
    additional_eval_tasks: Sequence[EvalTask] | None = None,
    additional_eval_streams: Sequence[NamedStream] | None = None,
    *,
    final_checkpoint: Literal["last", "best"] = "last",
    precision: Precision = "float32",
    mesh: meshes.MeshOrSizes | None = None,
    sharding: Sharding = None,
    parallelism: Parallelism = "auto",
    on_non_finite: OnNonFinite = "stop",
    augmentation: tl.Layer | Callable[[], tl.Layer] | None = None,
) -> Loop | TrainerState:
    """Trains until step `steps`, going on from a checkpoint in `output_dir`; returns the `Loop`.

    The model, loss, inputs, optimizer, schedule and metrics may each be the thing itself
    (`@name()` in gin) or a function that makes it (`@name`). So may `steps` and
    `eval_frequency`. The inputs are made first, so the others may use `@n_steps` and its like.

    Args:
        output_dir: The folder for checkpoints and logs.
        model: If it is a function with a `mode`, it is called for training and for evaluation.
        loss_fn: The loss, which is also reported as `eval/loss`. A function with required
            arguments that gin does not bind, as `f(outputs, targets)`, is the loss itself.
        inputs: The data.
        optimizer: The optimizer.
        lr_schedule_fn: The schedule; None uses the optimizer's own learning rate, as optax's and a
            `Partition` do by default.
        trainer_class: What trains if `use_loop` is false.
        steps: The total number of steps to reach.
        checkpoints_at: The steps at which to save, in place of every evaluation.
        permanent_checkpoints_at: The steps whose checkpoints are kept for good.
        eval_steps: The number of batches per evaluation; None for all of a finite stream.
        eval_frequency: How often to evaluate, besides on the first and the last step.
        permanent_checkpoint_frequency: How often to keep a checkpoint for good.
        random_seed: Seeds the run and its data. The saved config has the seed in any case.
        save_graphs: Makes no difference.
        metrics: By name, each given like the loss. By default, for weighted categories, Trax's.
        checkpoint_highest: Keeps the checkpoint with the highest value of this metric.
        checkpoint_lowest: Keeps the checkpoint with the lowest value of this metric.
        use_loop: If false, a `Trainer` does the work, and the result is its `state`. The options
            from `adasum` on, apart from `init_checkpoint`, then have to be left out, and
            `loss_chunk_size` has no effect.
        loss_chunk_size: As for `Loop`.
        use_memory_efficient_trainer: As for `Loop`.
        adasum: Must be false.
        init_checkpoint: A checkpoint whose weights a new run starts from.
        callbacks: As for `Loop`.
        n_weights_shards: Must be 1.
        additional_train_tasks: Tasks that take turns with the main one.
        additional_eval_tasks: Further evaluations.
        additional_eval_streams: Further data on which to measure `metrics`.
        final_checkpoint: The one that `stackwise.load` and the commands take by default. 'best'
            is that of `checkpoint_highest`, or else of `checkpoint_lowest`.
        precision: As for `Loop`.
        mesh: As for `Loop`.
        sharding: As for `Loop`.
        parallelism: As for `Loop`.
        on_non_finite: As for `Loop`.
        augmentation: As for `TrainTask`.
    """
    from_gin.warn_about_python_arguments(train, locals())
    if n_weights_shards != 1:
        raise NotImplementedError("n_weights_shards is not supported. Use `sharding=FullyShard()`.")
    has_a_best = checkpoint_highest or checkpoint_lowest
    if final_checkpoint != "last" and not (final_checkpoint == "best" and has_a_best):
        raise ValueError(
            "final_checkpoint must be 'last', or 'best' with checkpoint_highest or "
            f"checkpoint_lowest; got {final_checkpoint!r}."
        )
    seed = use_seed(use_seed(random_seed))  # Seeds the data even if the seed had to be drawn.

    data, files = _inputs_and_files(inputs, model, output_dir)
    with files.in_use():
        steps = building.build_count("steps", steps)
        eval_frequency = building.build_count("eval_frequency", eval_frequency)
        schedule = building.build_schedule(lr_schedule_fn)
        metrics = building.build_metrics(metrics)
    if not use_loop:
        extras = (
            additional_train_tasks,
            additional_eval_tasks,
            additional_eval_streams,
            augmentation,
        )
        are_usual = (precision, parallelism, on_non_finite) == ("float32", "auto", "stop")
        if adasum or callbacks or any(extras) or files.texts or mesh or sharding or not are_usual:
            raise ValueError(
                "adasum, callbacks, more tasks, inputs with labels or a tokenizer, and the options "
                "from `precision` on need `use_loop=True`."
            )
        with files.in_use():
            trainer = trainer_class(
                *(model, loss_fn, optimizer, schedule, data, output_dir, seed, num_devices()),
                checkpoints_at=checkpoints_at,
                metrics=metrics,
                checkpoint_highest=checkpoint_highest,
                checkpoint_lowest=checkpoint_lowest,
                init_checkpoint=init_checkpoint,
            )
        if output_dir is not None and trainer.step < steps:
            _save_files(files, RunFolder(output_dir, takes_the_lock=False))  # It is the trainer's.
        train_in_epochs(trainer, steps, eval_frequency, eval_steps)
        return trainer.state

    n_parts = meshes.n_batch_parts(num_devices(), mesh)
    optimizer = building.build("optimizer", optimizer, Optimizer)
    has_own_rates = any(each.traits.has_own_rates for each in optimizer.nested_optimizers())
    with files.in_use():
        loss = building.build_measure("loss_fn", loss_fn)
    task = TrainTask(
        data.train_stream(n_parts),
        loss,
        optimizer,
        None if has_own_rates and lr_schedule_fn is multifactor else schedule,
        n_steps_per_checkpoint=eval_frequency,
        n_steps_per_permanent_checkpoint=permanent_checkpoint_frequency,
        augmentation=augmentation and building.build("augmentation", augmentation, tl.Layer),
    )
    with files.in_use():
        # A sharded model takes its first weights once it is on its devices.
        first_weights = None if sharding else init_checkpoint
        train_model = building.initial_model(model, task.sample_batch, first_weights)
        eval_model = building.separate_eval_model(model)
    layers = building.metric_layers(metrics, train_model, task.sample_batch)
    streams = [NamedStream("", data.eval_stream(n_parts)), *(additional_eval_streams or ())]
    eval_tasks = [
        EvalTask(stream, list(layers.values()), list(layers), eval_steps, export_prefix=name)
        for name, stream in streams
    ]
    is_periodic = at_first_and_every(eval_frequency)
    folder = None if output_dir is None else RunFolder(output_dir)
    loop = Loop(
        train_model,
        [task, *(additional_train_tasks or ())],
        eval_model=eval_model,
        eval_tasks=[*eval_tasks, *(additional_eval_tasks or ())],
        output_dir=folder,
        checkpoint_at=_among(checkpoints_at),
        checkpoint_low_metric=checkpoint_lowest,
        checkpoint_high_metric=checkpoint_highest,
        permanent_checkpoint_at=_among(permanent_checkpoints_at),
        eval_at=lambda step: is_periodic(step) or step == steps,
        n_devices=num_devices(),
        random_seed=seed,
        loss_chunk_size=loss_chunk_size,
        use_memory_efficient_trainer=use_memory_efficient_trainer,
        adasum=adasum,
        callbacks=callbacks,
        precision=precision,
        mesh=mesh,
        sharding=sharding,
        parallelism=parallelism,
        on_non_finite=on_non_finite,
    )
    if folder is not None and (loop.step == 0 or loop.step < steps):
        _save_files(files, folder)
    if init_checkpoint is not None and loop.step == 0:
        _warn_of_other_files(files, as_path(init_checkpoint))
    if sharding and init_checkpoint is not None and loop.step == 0:
        train_model.init_from_file(init_checkpoint, weights_only=True)
    config.warn_about_unused_bindings()
    if lr_schedule_fn is not None:
        from_gin.warn_about_a_bound_learning_rate(task.optimizer)
    if loop.step == 0 and isinstance(data, FileInputs) and data.examples is not None:
        loop.say(data.examples.describe())
    with files.in_use():  # For callbacks.
        _run_up_to(steps, loop, output_dir)
    if final_checkpoint == "best" and folder is not None:
        _name_the_best(loop, checkpoint_highest, checkpoint_lowest)
    return loop


def _run_up_to(last_step: int, loop: Loop, output_dir: str | os.PathLike[str] | None) -> None:
    if reason := _reason_not_to_train(last_step, loop):
        loop.say(reason)
        for callback in loop.callbacks:
            callback.on_run_end(loop.step)
        return
    weights, are_frozen = (
        fastmath.tree_leaves(loop.model.weights),
        WeightArrays(loop.model).are_frozen(),
    )
    n_trained = sum(np.size(w) for w, frozen in zip(weights, are_frozen, strict=True) if not frozen)
    place = "" if output_dir is None else f", saving in {output_dir}"
    loop.say(f"Training {n_trained:,} weights up to step {last_step}{place}.")
    loop.run(last_step - loop.step)


def _reason_not_to_train(last_step: int, loop: Loop) -> str | None:
    if loop.step >= last_step:
        return f"Step {last_step} is reached already. Ask for more steps, or use another folder."
    for callback in loop.callbacks:
        if isinstance(callback, EarlyStopping) and (reason := callback.reason_to_stop()):
            return (
                f"The run has stopped at step {loop.step}: {reason}. To train on, raise "
                "EarlyStopping.patience."
            )
    return None


def _name_the_best(loop: Loop, highest: str | None, lowest: str | None) -> None:
    metric = full_metric_name(highest or lowest or "")
    if values := loop.history.get(*history_key(metric)):
        step, value = (max if highest else min)(values, key=lambda pair: pair[1])
        loop.say(f"The run's model is that of step {step}, with {metric} {formatted(value)}.")


@config.configurable(_MODULE)
def num_devices(value: int | None = None) -> int | None:
    """Returns `value`, so that gin can set the number of devices that `train` uses."""
    return value


def _inputs_and_files(
    inputs: Inputs | Callable[[], Inputs], model: object, output_dir: str | os.PathLike[str] | None
) -> tuple[Inputs, RunFiles]:
    """Makes the inputs. A run that goes on keeps its tokenizer, labels, split and commits."""
    folder = as_path(output_dir or "")
    goes_on = output_dir is not None and find_checkpoint(folder)
    saved = RunFiles.saved_in(folder) if goes_on else RunFiles()
    if isinstance(model, tl.Layer):
        _pin_pretrained_layers(model, saved)
    with saved.in_use():
        data = building.build("inputs", inputs, Inputs)
    if not isinstance(data, FileInputs) or data.files is saved:
        return data, saved
    if (fingerprint := saved.saved_fingerprint(0)) is not None:
        data.go_on_from(fingerprint)
    own = data.files
    if changed := [x for x in own.texts if saved.value(x) not in (None, own.value(x))]:
        raise ValueError(
            f"These inputs do not have the run's {folder / changed[0]}. Use another folder, or "
            "give `train` a function that makes them, so that they get it."
        )
    own.commits |= saved.commits
    return data, own


def _pin_pretrained_layers(model: tl.Layer, files: RunFiles) -> None:
    """Notes the commits of a model that was loaded before the run's own were in use."""
    origins = [json.loads(place.layer.traits.origin or "{}") for place in walk(model)]
    used = [(origin["name"], origin["revision"]) for origin in origins if "revision" in origin]
    for name, commit in used:
        own = files.commits.setdefault(name, commit)
        if (name, own) not in used:
            raise ValueError(
                f"The run in {files.folder} began with commit {own} of {name}, but this model is "
                f"from {commit}. Give `from_pretrained` revision={own!r}, or give `train` a "
                "function that makes the model (in gin, `@name` without parentheses)."
            )


def _save_files(files: RunFiles, folder: RunFolder) -> None:
    if processes.is_chief():
        with folder.writing():
            files.save_to(folder.path)


def _warn_of_other_files(files: RunFiles, checkpoint: Path) -> None:
    """Warns if a run's first weights come from one in which the ids meant something else."""
    folder = checkpoint if checkpoint.is_dir() else checkpoint.parent
    for name in (TOKENIZER, LABELS):
        if files.differs_from(folder / name):
            warnings.warn(
                f"init_checkpoint comes with {folder / name}, but this run has another. Its ids "
                "may mean something else here, and their weights must then be learned again.",
                stacklevel=2,
            )


def _among(steps: Sequence[int] | None) -> StepPredicate | None:
    return None if steps is None else set(steps).__contains__
