"""One compiled training step."""

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import leaves_with_positions, ordered_like
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.acceleration import Accelerate
from stackwise.optimizers.base import Optimizer, Params

__all__ = ["Trainer"]


class Trainer:
    """Trains a layer that maps a batch to its loss, with one compiled function per step.

    A step returns at once, while the device works; reading its results waits for them. Weights and
    state stay on the model, so they can be read or replaced between steps, and arrays that were
    read from it stay valid.

    Args:
        model_with_loss: An initialised layer whose only output is a scalar.
        optimizer: Its slots are used if it has any, and made otherwise.
        n_devices: None or 1; training runs on one device.
        adasum: Must be false.
    """

    def __init__(
        self,
        model_with_loss: Layer,
        optimizer: Optimizer,
        n_devices: int | None = None,
        adasum: bool = False,
    ) -> None:
        if n_devices not in (None, 1):
            raise NotImplementedError(f"Training runs on one device; got n_devices={n_devices}.")
        if adasum:
            raise NotImplementedError("adasum is not supported. Leave it out.")
        self._model_with_loss, self._optimizer = model_with_loss, optimizer
        weights = model_with_loss.weights
        # Slots follow the order of the leaves, and `jit` would sort the dicts among them.
        self._leaf_order = fastmath.nested_map(lambda _: 0, weights)
        positions = (position for position, _ in leaves_with_positions(weights))
        self._has_dicts = any(not isinstance(key, int) for keys in positions for key in keys)
        self._slots = (
            optimizer.tree_init(weights)[0] if optimizer.slots is None else optimizer.slots
        )
        self._accelerated = Accelerate(model_with_loss)
        self._compiled_step = fastmath.jit(self._step)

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
        return self._slots

    @slots.setter
    def slots(self, slots: Tree) -> None:
        self._slots = self._optimizer.slots = slots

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
        model, params = self._model_with_loss, self._optimizer.opt_params
        if learning_rate is not None:
            params = {**params, "learning_rate": fastmath.nested_map(_as_rate, learning_rate)}
        weights, state, slots, metrics = self._compiled_step(
            model.weights, model.state, self._slots, numpy.int32(step), params, batch, rng
        )
        if self._has_dicts:
            weights = ordered_like(self._leaf_order, weights)
        model.weights, model.state, self.slots = weights, state, slots
        return metrics["loss"], metrics

    def _step(
        self,
        weights: Tree,
        state: Tree,
        slots: Tree,
        step: Array,
        params: Params,
        batch: Tree,
        rng: Key,
    ) -> tuple[Tree, Tree, Tree, dict[str, Array]]:
        key = fastmath.random.fold_in(rng, step)

        def loss_and_state(weights: Tree) -> tuple[Array, Tree]:
            loss, new_state = self._model_with_loss.pure_fn(batch, weights, state, key)
            return _require_scalar(loss), new_state

        weights = ordered_like(self._leaf_order, weights)
        (loss, state), grads = fastmath.value_and_grad(loss_and_state, has_aux=True)(weights)
        weights, slots, metrics = self._optimizer.tree_update(
            step, grads, weights, slots, params, store_slots=False
        )
        return weights, state, slots, {**metrics, "loss": loss}


def _as_rate(rate: Array) -> Array:
    """Gives Python numbers one dtype, so that a schedule's `0` and `0.1` share a compilation."""
    return numpy.float32(rate) if isinstance(rate, (int, float)) else rate


def _require_scalar(loss: Tree) -> Array:
    if isinstance(loss, (tuple, list)):
        raise ValueError(
            f"The loss layer must leave only the loss on the stack, but it leaves "
            f"{shapes.describe(loss)}. The batch has items that nothing takes: use a loss that "
            "takes them (for loss weights, a weighted one), or leave them out of the batch."
        )
    if np.size(loss) != 1:
        raise ValueError(f"The loss must be one number; got {shapes.describe(loss)}. Average it.")
    return np.reshape(loss, ())
