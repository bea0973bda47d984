"""Takes compiled training steps, and keeps the model in line with them."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.compiled.attributes import Snapshot
from stackwise.combinators import Serial
from stackwise.distributed.feeding import TrainingFeed
from stackwise.distributed.layout import Layout
from stackwise.distributed.meshes import requested_mesh
from stackwise.errors import LayerError
from stackwise.fastmath.backends import active
from stackwise.fastmath.settings import Precision, checked_precision, optimizations_are_on
from stackwise.fastmath.trees import ordered_like
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.acceleration import Accelerate
from stackwise.layers.metrics.auxiliary import refuse_losses_without_gradients
from stackwise.optimizers.arrays import WeightArrays
from stackwise.optimizers.base import Optimizer
from stackwise.optimizers.trainer.diagnosis import first_culprit
from stackwise.optimizers.trainer.problem_log import ProblemLog
from stackwise.optimizers.trainer.queue import MAX_STEPS, BatchShapes, StepQueue, queueable_shapes
from stackwise.optimizers.trainer.resident import ResidentState
from stackwise.optimizers.trainer.step import (
    PROBLEMS,
    CompiledStep,
    Metrics,
    StepInputs,
    StepOptions,
    TrainState,
)
from stackwise.optimizers.trainer.trainable import TrainableMask, warn_about_moving_statistics
from stackwise.optimizers.wrappers.base import AnyOptimizer, as_optimizer
from stackwise.rewriting import joined
from stackwise.rewriting.fallback import with_fallback
from stackwise.validation import require_size

Result = TypeVar("Result")


class StepResults(NamedTuple):
    """The numbers of steps that went to the device together, and each metric's value in each."""

    steps: list[int]
    metrics: dict[str, list[float]]


class Trainer:
    """Trains a layer that maps a batch to its loss, with one compiled function per step.

    `one_step` returns a step's metrics. `submit` is faster for small models, and `collect` gives
    its metrics later. Both return at once, while the device works. The model's weights and state
    can be read or replaced between steps, and arrays that were read stay valid. If a layer's mode
    or another attribute changes, the next step is compiled again.

    Args:
        model_with_loss: An initialised layer whose only output is a scalar. The loss can be fused
            with the model's last layers only if this is `Serial(model, loss)`.
        optimizer: Its slots are used if it has any, and made otherwise. It may be optax's.
        n_devices: How many devices divide each batch; by default one. `Loop` has more options.
        adasum: Must be false.
        precision: 'float32' or 'bfloat16'; see `fastmath.use_precision`.
        skip_non_finite: Whether a step whose loss or gradients are not finite changes nothing.
        layout: In place of `n_devices`, the devices and the sharding of a `Loop`.
        say: Gets a line of text for each compilation, and on how processes share batches.
        augmentation: Changes each batch inside the step; see `TrainTask`.
        loss_chunk_size: The most positions whose logits exist at once; see `Loop`.
    """

    def __init__(
        self,
        model_with_loss: Layer,
        optimizer: AnyOptimizer,
        n_devices: int | None = None,
        adasum: bool = False,
        *,
        precision: Precision = "float32",
        skip_non_finite: bool = False,
        layout: Layout | None = None,
        say: Callable[[str], None] = lambda line: None,
        augmentation: Layer | None = None,
        loss_chunk_size: int = 0,
    ) -> None:
        if loss_chunk_size:
            require_size("loss_chunk_size", loss_chunk_size)
        if adasum:
            raise NotImplementedError(
                "Trax's adasum is not supported. Leave it out, to average the gradients."
            )
        self._model, self._optimizer, self._say = model_with_loss, as_optimizer(optimizer), say
        refuse_losses_without_gradients(model_with_loss)
        self._accelerated = Accelerate(model_with_loss)
        self._chooses_its_layout = layout is None
        layout = layout or Layout(model_with_loss, requested_mesh(n_devices, None))
        layout.place_model(model_with_loss)
        self._feed = TrainingFeed(layout, say)

        self._traced_layers = Serial(model_with_loss, augmentation or [])
        self._attributes = Snapshot(self._traced_layers)
        self._moving_statistics = warn_about_moving_statistics(model_with_loss, set())
        bound, trainable = self._choose_weights()
        options = StepOptions(
            model_with_loss,
            bound,
            trainable,
            layout,
            checked_precision(precision),
            skip_non_finite,
            self._on_trace,
            augmentation,
            loss_chunk_size,
        )
        if self._optimizer.slots is None:
            self._optimizer.slots = _new_slots(options)
        self._resident = ResidentState(model_with_loss, self._optimizer, self.flush)
        self._step = CompiledStep(options)

        self._may_queue = optimizations_are_on() and fastmath.is_backend("jax")
        self._queue: StepQueue | None = None
        self._gains_from_a_queue: dict[BatchShapes, bool] = {}
        self._uncollected: collections.deque[tuple[list[int], Metrics]] = collections.deque()
        self._problems = ProblemLog()
        self._uncounted: collections.deque[tuple[list[int], Tree]] = collections.deque()
        self._was_traced = False
        # The optimizer's own learning rate, and its copy on the host.
        self._own_rate: Tree = None
        self._own_rate_on_host: Tree = None
        self._last_traced_shapes: str | None = None

    # Taking steps

    def one_step(
        self, batch: Tree, rng: Key, step: int = 0, learning_rate: Tree = None
    ) -> tuple[Array, dict[str, Array]]:
        """Updates weights, state and slots from one batch; if that fails, nothing changes.

        It first warns of the problems of earlier steps that are done; see `warn_about_problems`.

        Args:
            batch: The inputs of `model_with_loss`.
            rng: A key, from which this step's key is derived by folding in `step`.
            step: The step's number, for the optimizer and the key; pass a new one each time.
            learning_rate: Replaces the optimizer's own for this step.

        Returns:
            The loss, and a dict with `loss`, `gradients_l2` and `weights_l2`.
        """
        self.warn_about_problems(wait=False)
        metrics = self._send(batch, rng, step, self._prepare(learning_rate, step))
        return metrics["loss"], metrics

    def submit(self, batch: Tree, rng: Key, step: int, learning_rate: Tree = None) -> None:
        """Like `one_step`, but may queue the step, to dispatch it together with later ones.

        Steps share a queue if the model is small and on one device, their batches are small tuples
        of NumPy's arrays, and `rng` is the same object. The queue is flushed when it is full, and
        when anything reads or writes the model's weights or state, or the slots. The step's metrics
        are kept until `collect` takes them.
        """
        rate, params = self._prepare(learning_rate, step), self._optimizer.opt_params
        may_queue = self._may_queue and self._step.options.layout.mesh is None
        batch_shapes = queueable_shapes(batch, rate) if may_queue else None
        with self._resident.lock:
            is_new = batch_shapes is not None and batch_shapes not in self._gains_from_a_queue
            if batch_shapes is not None:
                batch = tuple(batch)
                if is_new:
                    self._gains_from_a_queue[batch_shapes] = self._would_gain(batch, rng, rate)
            if batch_shapes is None or not self._gains_from_a_queue[batch_shapes]:
                self._uncollected.append(([step], self._send(batch, rng, step, rate)))
                return
            if self._queue is None or not self._queue.accepts(batch_shapes, params, rng):
                _require_key(rng)
                self.flush()
                self._resident.check_out(self._step)  # So that any use of the model flushes.
                self._queue = StepQueue(batch_shapes, params, rng)
            self._queue.add(batch, step, rate)
            # A new shape is compiled at once, so that its errors come from this call.
            if is_new or len(self._queue.steps) == MAX_STEPS:
                self.flush()

    def flush(self) -> None:
        """Sends the queued steps to the device, and does not wait for them."""
        with self._resident.lock:
            if (queue := self._queue) is not None:
                self._queue = None
                arguments = queue.inputs, numpy.int32(len(queue.steps)), queue.params, queue.rng
                metrics = self._run(lambda program, old: program.run_queue(old, *arguments))
                self._uncounted.append((queue.steps, metrics.pop(PROBLEMS)))
                self._uncollected.append((queue.steps, metrics))

    def collect(self, *, wait: bool = True) -> list[StepResults]:
        """Returns the metrics of submitted steps, oldest first, and each only once.

        Without `wait`, it leaves those that are queued, or that the device is still working on.
        """
        if wait:
            self.flush()
        results = []
        while self._uncollected and (wait or active().is_ready(self._uncollected[0][1]["loss"])):
            steps, metrics = self._uncollected.popleft()
            values = {name: _as_list(x)[: len(steps)] for name, x in metrics.items()}
            results.append(StepResults(steps, values))
        self._count_problems(wait)
        return results

    def warn_about_problems(self, *, wait: bool = True) -> None:
        """Warns, once of each, of what has kept steps from learning.

        That is ids or targets out of range, a learning rate of 0, and updates that are lost in
        rounding. Without `wait`, it covers only the steps that the device is done with.
        """
        if wait:
            self.flush()
        self._count_problems(wait)
        self._problems.warn()

    def _count_problems(self, wait: bool) -> None:
        while self._uncounted:
            steps, counts = self._uncounted[0]
            if not (wait or all(map(active().is_ready, counts.values()))):
                break
            self._problems.add(steps, {k: _as_list(x)[: len(steps)] for k, x in counts.items()})
            self._uncounted.popleft()

    def _prepare(self, learning_rate: Tree, step: int) -> Tree:
        """Brings the compiled step up to date with the model; returns the learning rate."""
        self.follow_changes()
        rate = self._learning_rate(learning_rate, step)
        self._problems.note_learning_rate(step, rate)
        return rate

    def _send(self, batch: Tree, rng: Key, step: int, rate: Tree) -> Metrics:
        """Dispatches one step by itself, after any that are queued."""
        _require_key(rng)
        arguments = self._inputs(batch, step, rate), self._optimizer.opt_params, rng
        try:
            with self._resident.lock:
                self.flush()
                metrics: Metrics = self._run(
                    lambda step, _: self._resident.run_one(step, *arguments)
                )
        except LayerError as error:
            if not (self._chooses_its_layout and self.layout.lacks_per_device_mode(error)):
                raise
            layout = self.layout.per_device()
            self._feed = TrainingFeed(layout, self._say)
            self._step = CompiledStep(dataclasses.replace(self._step.options, layout=layout))
            return self._send(batch, rng, step, rate)
        self._uncounted.append(([step], metrics.pop(PROBLEMS)))
        return metrics

    def _run(self, call: Callable[[CompiledStep, TrainState], tuple[TrainState, Result]]) -> Result:
        """Replaces the train state with the first result of `call`, and returns the second."""

        def attempt(compiled: CompiledStep) -> tuple[TrainState, Result]:
            with self._resident.in_use(compiled) as train_state:
                return call(compiled, train_state)

        self._was_traced = False
        self._step, outcome = with_fallback(attempt, self._step)
        train_state, result = outcome
        self._resident.replace(train_state)
        if self._was_traced:  # A layer may count its calls in an attribute, which is no change.
            self._attributes = Snapshot(self._traced_layers)
        return result

    def _would_gain(self, batch: Tree, rng: Key, rate: Tree) -> bool:
        """Traces the step, to tell whether batches like this one are worth a queue."""
        _require_key(rng)
        self.flush()
        arguments = StepInputs(batch, numpy.int32(0), rate), self._optimizer.opt_params, rng
        try:
            return self._run(lambda step, old: (old, step.gains_from_a_queue(old, *arguments)))
        except LayerError as error:
            if self._chooses_its_layout and self.layout.lacks_per_device_mode(error):
                return False  # `_send` switches to that mode.
            raise

    # Looking inside

    def lower(self, batch: Tree) -> Any:
        """Returns JAX's `Lowered` form of the step, which shows its program and its memory."""
        inputs = self._inputs(batch, 0, self._learning_rate(None, 1))
        arguments = inputs, self._optimizer.opt_params, fastmath.random.get_prng(0)
        return self._step.run_one.lower(joined(self._step.packed(self.slots)), *arguments)  # type: ignore[attr-defined]

    def diagnose(self, batch: Tree, rng: Key, step: int) -> str:
        """Repeats a step that was skipped; says in which layer inf or NaN first arose."""
        plain, inputs = self._step.plain(), self._inputs(batch, step, self._learning_rate(None, 1))
        arguments = plain.packed(self.slots), inputs, self._optimizer.opt_params, rng
        return first_culprit(self._model, lambda: plain.run_one(*arguments))

    @property
    def model_with_loss(self) -> Layer:
        """The layer being trained."""
        return self._model

    @property
    def accelerated_model_with_loss(self) -> Accelerate:
        """The layer being trained, compiled; it always has the current weights."""
        return self._accelerated

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer."""
        return self._optimizer

    @property
    def slots(self) -> Tree:
        """The optimizer's slots, one entry per array of weights."""
        return self._resident.slots_variable.value

    @slots.setter
    def slots(self, slots: Tree) -> None:
        self._resident.slots_variable.value = self._optimizer.slots = slots

    @property
    def layout(self) -> Layout:
        """Where the arrays live."""
        return self._step.options.layout

    @property
    def are_trained(self) -> list[bool]:
        """For each array of weights, in flat order, whether the optimizer changes it."""
        return list(self._step.options.trainable.flags)

    def rules(self) -> list[str | None]:
        """Names, for each array of weights in flat order, what makes its slots; None if frozen."""
        return self._step.options.rules()

    # Details

    def _inputs(self, batch: Tree, step: int, learning_rate: Tree) -> StepInputs:
        return StepInputs(self._feed(batch), numpy.int32(step), learning_rate)

    def _learning_rate(self, given: Tree, step: int) -> Tree:
        """Returns the step's rate in float32, so that a schedule's `0` and `0.1` compile once."""
        own = self._optimizer.opt_params["learning_rate"]
        rate = self._optimizer.learning_rate_at(step, None if given is own else given)
        if rate is None:
            if self._own_rate is not own:  # Reading it each time would be slow.
                self._own_rate, self._own_rate_on_host = own, fastmath.nested_map(_on_host, own)
            return self._own_rate_on_host
        if isinstance(rate, (int, float)):
            return numpy.float32(rate)
        return fastmath.nested_map(
            lambda x: numpy.float32(x) if isinstance(x, (int, float)) else x, rate
        )

    def _choose_weights(self) -> tuple[Optimizer, TrainableMask]:
        """Returns the optimizer, bound to the arrays that it trains now, and which those are."""
        arrays = WeightArrays(self._model)
        trainable = TrainableMask.among(arrays, self._optimizer.trained_arrays(arrays))
        return self._optimizer.bound_to(arrays.at(trainable.select(range(len(arrays))))), trainable

    def follow_changes(self) -> None:
        """Makes a new compiled step if a layer's attributes have changed, or what is frozen.

        Weights that have been frozen lose their slots, and the unfrozen get new ones.
        """
        if not self._attributes.is_outdated():
            return
        with self._resident.lock:
            self._resident.check_in()  # Queued steps still run as they were submitted.
            now, old = Snapshot(self._traced_layers), self._step.options
            self._moving_statistics = warn_about_moving_statistics(
                self._model, self._moving_statistics
            )
            bound, trainable = self._choose_weights()
            new = dataclasses.replace(old, optimizer=bound, trainable=trainable)
            if trainable.flags != old.trainable.flags:
                self.slots = _slots_after_freezing(self.slots, old, new)
            self._say(f"{self._attributes.first_difference(now)} has changed.")
            self._attributes, self._step = now, CompiledStep(new)
            self._gains_from_a_queue, self._last_traced_shapes = {}, None

    def _on_trace(self, batch: Tree) -> None:
        self._was_traced = True
        # One compilation may take several traces, and a change of state makes one for old shapes.
        if self._last_traced_shapes != (described := shapes.describe(batch)):
            self._last_traced_shapes = described
            self._say(f"Compiling the training step for {described}.")


def _new_slots(options: StepOptions) -> Tree:
    """Returns the optimizer's first slots, each sharded like its weights."""
    layout, trainable, weights = options.layout, options.trainable, options.model.weights

    def slots(same_weights: Tree) -> Tree:
        trained = trainable.without_frozen(ordered_like(weights, same_weights))
        return trainable.expand(options.optimizer.tree_init(trained)[0])

    if layout.mesh is None:
        return slots(weights)
    placements = layout.placements_of(weights)
    return fastmath.jit(lambda traced: layout.placed_like(placements, slots(traced)))(weights)


def _slots_after_freezing(slots: Tree, old: StepOptions, new: StepOptions) -> Tree:
    """Returns the slots for `new`. The weights that both train keep theirs."""
    if any(each.traits.has_joint_slots for each in new.optimizer.nested_optimizers()):
        raise ValueError(
            "Weights were frozen or unfrozen, which the state of an optax optimizer cannot "
            "follow. Undo that, or train on with a new `Loop` in a new folder."
        )
    each = zip(old.trainable.flags, new.trainable.flags, slots, _new_slots(new), strict=True)
    return tuple(kept if was and still else made for was, still, kept, made in each)


def _require_key(rng: Key) -> None:
    if not hasattr(rng, "dtype"):
        raise TypeError(f"rng must be a key, such as `fastmath.random.get_prng(0)`; got {rng!r}.")


def _as_list(values: Array) -> list[float]:
    return list(numpy.ravel(numpy.asarray(values, numpy.float64)).tolist())


def _on_host(rate: Array) -> Array:
    return numpy.asarray(rate, numpy.float32)[()]
