"""Takes compiled training steps, and keeps the model in line with them."""

from collections.abc import Callable
from typing import Any

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.binding import Slot
from stackwise.distributed.layout import Layout, n_rows
from stackwise.distributed.meshes import requested_mesh
from stackwise.errors import LayerError
from stackwise.fastmath.collectives import lacks_batch_axis
from stackwise.fastmath.host import copied_from_numpy
from stackwise.fastmath.settings import Precision, checked_precision, optimizations_are_on
from stackwise.fastmath.trees import ordered_like
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.acceleration import Accelerate
from stackwise.layers.metrics.auxiliary import refuse_losses_without_gradients
from stackwise.optimizers import waiting
from stackwise.optimizers.base import Optimizer
from stackwise.optimizers.borrowed import Borrowed, Result
from stackwise.optimizers.diagnosis import first_culprit
from stackwise.optimizers.step import Batch, Metrics, Step, Variables
from stackwise.optimizers.trainable import Arrays, Trainable
from stackwise.optimizers.wrappers import as_optimizer

__all__ = ["Trainer"]


class Trainer:
    """Trains a layer that maps a batch to its loss, with one compiled function per step.

    A step returns at once, while the device works; reading its results waits for them. The model's
    weights and state can be read or replaced between steps, and arrays that were read stay valid.

    Args:
        model_with_loss: An initialised layer whose only output is a scalar.
        optimizer: Its slots are used if it has any, and made otherwise. It may be optax's.
        n_devices: How many devices divide each batch; by default one. `Loop` has more options.
        adasum: Must be false.
        precision: 'float32' or 'bfloat16'; see `fastmath.use_precision`.
        skip_non_finite: Whether a step whose loss or gradients are not finite changes nothing.
    """

    def __init__(
        self,
        model_with_loss: Layer,
        optimizer: Optimizer | Any,
        n_devices: int | None = None,
        adasum: bool = False,
        *,
        precision: Precision = "float32",
        skip_non_finite: bool = False,
        _layout: Layout | None = None,
    ) -> None:
        if adasum:
            raise NotImplementedError("adasum is not supported. Leave it out.")
        optimizer = as_optimizer(optimizer)
        refuse_losses_without_gradients(model_with_loss)
        self._model_with_loss, self._optimizer = model_with_loss, optimizer
        self._accelerated = Accelerate(model_with_loss)
        self._layout = _layout or Layout(model_with_loss, requested_mesh(n_devices, None))
        self._has_own_layout = _layout is None  # Otherwise the caller places the batches.
        self._step_options = checked_precision(precision), skip_non_finite
        self._layout.place_model(model_with_loss)
        self._choose_weights()
        if optimizer.slots is None:
            optimizer.slots = self._new_slots()
        self._variables = Borrowed(
            model_with_loss, optimizer, optimizer.slots, self._dispatch_waiting
        )
        self._step = self._make_step()

        is_plain_jax = fastmath.is_backend("jax") and self._layout.mesh is None
        self._may_wait = optimizations_are_on() and is_plain_jax
        self._waiting: waiting.WaitingSteps | None = None
        self._forms_that_wait: dict[waiting.Form | None, bool] = {None: False}
        self._own_rate: tuple[Tree, Tree] = None, None
        self._traced: str | None = None
        # For `Loop`: these get the shapes of a batch that is compiled for, and the steps of each
        # dispatch with their metrics.
        self._on_compile: Callable[[str], None] = lambda shapes: None
        self._on_dispatch: Callable[[list[int], Metrics], None] = lambda steps, metrics: None

    @property
    def model_with_loss(self) -> Layer:
        """The layer being trained."""
        return self._model_with_loss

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
        return self._variables.slots.value

    @slots.setter
    def slots(self, slots: Tree) -> None:
        self._variables.slots.value = self._optimizer.slots = slots

    def one_step(
        self, batch: Tree, rng: Key, step: int = 0, learning_rate: Tree = None
    ) -> tuple[Array, dict[str, Array]]:
        """Updates weights, state and slots from one batch; if that fails, nothing changes.

        Args:
            batch: The inputs of `model_with_loss`.
            rng: A key, from which this step's key is derived by folding in `step`.
            step: The step's number, for the optimizer.
            learning_rate: Replaces the optimizer's own for this step.

        Returns:
            The loss, and a dict with `loss`, `gradients_l2` and `weights_l2`.
        """
        batch = copied_from_numpy(batch)
        if not self._has_own_layout:
            return self._one_step(batch, rng, step, learning_rate)
        self._layout.require_division(n_rows(batch))
        data = self._layout.placed_batch(batch)
        try:
            return self._one_step(data, rng, step, learning_rate)
        except LayerError as error:
            if self._layout.is_per_device or not lacks_batch_axis(error):
                raise
        self._layout = self._layout.per_device()
        self._step = self._make_step()
        return self.one_step(batch, rng, step, learning_rate)

    def _one_step(
        self, batch: Tree, rng: Key, step: int, learning_rate: Tree
    ) -> tuple[Array, Metrics]:
        self._heed_freezing()
        arguments = (
            Batch(batch, numpy.int32(step), self._rate(learning_rate, step)),
            self._optimizer.opt_params,
            rng,
        )
        with self._variables.lock:
            self._dispatch_waiting()
            metrics = self._run(lambda compiled, variables: compiled.once(variables, *arguments))
        self._on_dispatch([step], metrics)
        return metrics["loss"], metrics

    def lower(self, batch: Tree) -> Any:
        """Returns JAX's `Lowered` form of the step, which shows its program and its memory."""
        data = self._layout.placed_batch(batch)
        arguments = Batch(data, numpy.int32(0), self._rate(None, 1)), self._optimizer.opt_params
        variables = self._step.packed(self.slots)
        return self._step.once.lower(variables, *arguments, fastmath.random.get_prng(0))  # type: ignore[attr-defined]

    def _choose_weights(self) -> None:
        arrays = Arrays(self._model_with_loss)
        self._trainable = Trainable.among(arrays, self._optimizer._trains(arrays))
        trained = arrays.at(self._trainable.picked(range(len(arrays))))
        self._bound, self._n_freezings = self._optimizer._bound_to(trained), Slot.n_freezings

    def _new_slots(self) -> Tree:
        layout, trainable, weights = self._layout, self._trainable, self._model_with_loss.weights

        def slots(same_weights: Tree) -> Tree:
            part = trainable.part(ordered_like(weights, same_weights))
            return trainable.spread(self._bound.tree_init(part)[0])

        if layout.mesh is None:
            return slots(weights)
        forms = layout.forms_of(weights)
        return fastmath.jit(lambda traced: layout.like(forms, slots(traced)))(weights)

    def _heed_freezing(self) -> None:
        """Drops the slots of weights that have been frozen, and makes those of the unfrozen."""
        if self._n_freezings == Slot.n_freezings:
            return
        before, bound = self._trainable, self._bound
        self._choose_weights()
        if before.flags != self._trainable.flags:
            if any(each._has_joint_slots for each in bound._nested()):
                self._trainable, self._bound, self._n_freezings = before, bound, -1
                raise ValueError(
                    "Weights were frozen or unfrozen, which the state of an optax optimizer cannot "
                    "follow. Undo that, or train on with a new `Loop` in a new folder."
                )
            each = zip(
                before.flags, self._trainable.flags, self.slots, self._new_slots(), strict=True
            )
            self.slots = tuple(old if was and still else new for was, still, old, new in each)
            self._step = self._make_step()

    def _make_step(self, plainly: bool = False) -> Step:
        parts = self._model_with_loss, self._bound, self._trainable, self._layout
        return Step(*parts, *self._step_options, self._note_trace, plainly)

    def _culprit(self, batch: Tree, rng: Key, step: int) -> str:
        """Repeats a step that was skipped, and says where it went wrong."""
        plain = self._make_step(plainly=True)
        arguments = Batch(batch, numpy.int32(step), self._rate(None, 1)), self._optimizer.opt_params
        variables = plain.packed(self.slots)
        return first_culprit(self._model_with_loss, lambda: plain.once(variables, *arguments, rng))

    def _step_soon(self, batch: Tree, rng: Key, step: int, learning_rate: Tree) -> None:
        """Is `one_step`, but may wait for more steps, until anything looks at the results."""
        self._heed_freezing()
        rate, params = self._rate(learning_rate, step), self._optimizer.opt_params
        form = waiting.form_of(batch, rate) if self._may_wait else None
        is_new = form not in self._forms_that_wait
        with self._variables.lock:
            if is_new:
                self._dispatch_waiting()
                arguments = Batch(tuple(batch), numpy.int32(step), rate), params, rng
                self._forms_that_wait[form] = self._run(
                    lambda compiled, values: (
                        values,
                        compiled.gains_from_a_loop(values, *arguments),
                    )
                )
            if form is None or not self._forms_that_wait[form]:
                self.one_step(tuple(batch) if form else batch, rng, step, rate)
                return
            if self._waiting is None or not self._waiting.can_take(form, params, rng):
                self._dispatch_waiting()
                self._variables.borrow(self._step)
                self._waiting = waiting.WaitingSteps(form, params, rng)
            self._waiting.add(batch, step, rate)
            if is_new or len(self._waiting.steps) == waiting.MAX_STEPS:
                self._dispatch_waiting()

    def _dispatch_waiting(self) -> None:
        with self._variables.lock:
            if (queue := self._waiting) is not None:
                self._waiting = None
                arguments = queue.batches, numpy.int32(len(queue.steps)), queue.params, queue.rng
                metrics = self._run(lambda step, values: step.several_times(values, *arguments))
                self._on_dispatch(queue.steps, metrics)

    def _run(self, call: Callable[[Step, Variables], tuple[Variables, Result]]) -> Result:
        """Runs a compiled function. What fails once rewritten is left to the model as it was."""
        try:
            return self._variables.update(self._step, call)
        except Exception:
            if not self._step.is_rewritten:
                raise
        plain = self._make_step(plainly=True)
        try:
            result = self._variables.update(plain, call)
        except BaseException:
            self._variables.give_back()
            raise
        self._step = plain
        return result

    def _note_trace(self, batch: Tree) -> None:
        # One compilation may take several traces, and a change of state makes one for old shapes.
        if self._traced != (described := shapes.describe(batch)):
            self._traced = described
            self._on_compile(described)

    def _rate(self, rate: Tree, step: int) -> Tree:
        """Gives numbers one dtype, so that a schedule's `0` and `0.1` share a compilation."""
        own = self._optimizer.opt_params["learning_rate"]
        if (rate := self._optimizer._rates(step, None if rate is own else rate)) is None:
            if self._own_rate[0] is not own:  # Reading it from the device each time would be slow.
                self._own_rate = own, fastmath.nested_map(_on_host, own)
            return self._own_rate[1]
        if isinstance(rate, (int, float)):
            return numpy.float32(rate)
        return fastmath.nested_map(
            lambda x: numpy.float32(x) if isinstance(x, (int, float)) else x, rate
        )


def _on_host(rate: Array) -> Array:
    return numpy.asarray(rate, numpy.float32)[()]
