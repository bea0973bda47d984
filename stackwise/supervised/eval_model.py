"""The model that a run evaluates."""

from collections.abc import Sequence

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.checkpoints.averages import average_in
from stackwise.layers.adapters.surgery import copy_of
from stackwise.optimizers import MovingAverage
from stackwise.supervised.learner import Learner


class EvalModel:
    """A view of the trained model; or, if one is given or weights are averaged, a second model."""

    def __init__(self, model: Layer, given: Layer | None, learners: Sequence[Learner]) -> None:
        self._model, self._layer, self._is_separate = model, given, given is not None
        self._averagers = [
            learner.trainer
            for learner in learners
            if any(isinstance(x, MovingAverage) for x in learner.task.optimizer._nested())
        ]

    def get(self) -> Layer:
        """Returns it, with the current weights and state."""
        if self._layer is None:
            self._is_separate = bool(self._averagers)
            self._layer = (copy_of(self._model) if self._averagers else self._model).with_mode(
                "eval"
            )
        self.update()
        return self._layer

    def update(self) -> None:
        """Gives a second model the current weights and state."""
        if self._layer is None or not self._is_separate:
            return
        weights = fastmath.tree_leaves(self._model.weights)
        for trainer in reversed(self._averagers):
            # The model's arrays come before those of the loss.
            for i, average in enumerate(map(average_in, trainer.slots[: len(weights)])):
                weights[i] = weights[i] if average is None else average.astype(weights[i].dtype)
        self._layer.weights = fastmath.tree_unflatten(weights, self._model.weights, [None])[0]
        self._layer.state = self._model.state
        self._layer._input_signature = self._model._input_signature
