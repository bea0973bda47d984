"""The model that a run evaluates."""

import itertools
from collections.abc import Sequence

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.compiled.attributes import Snapshot
from stackwise.base.copying import copy_tree
from stackwise.checkpoints.averages import average_in, changes_evaluation, has_average_or_mask
from stackwise.optimizers import MovingAverage, Trainer


class EvalModel:
    """A view of the trained model; or, if one is given or weights are averaged, a second model."""

    def __init__(self, model: Layer, given: Layer | None, trainers: Sequence[Trainer]) -> None:
        _refuse_averages_of_shared_weights(model, trainers)
        self._model, self._layer = model, given
        self._copied: Snapshot | None = None  # The model's attributes when it was last copied.
        self._averagers = [
            trainer
            for trainer in trainers
            if any(isinstance(x, MovingAverage) for x in trainer.optimizer.nested_optimizers())
            or changes_evaluation(trainer.slots)
        ]
        self._is_separate = given is not None or bool(self._averagers)

    def get(self) -> Layer:
        """Returns it, with the current weights, state and attributes."""
        if self._layer is None or (self._copied and self._copied.is_outdated()):
            self._copied = Snapshot(self._model)
            source = copy_tree(self._model) if self._is_separate else self._model
            self._layer = source.with_mode("eval")
        self.update()
        return self._layer

    def update(self) -> None:
        """Gives a second model the current weights and state."""
        if self._layer is None or not self._is_separate:
            return
        trained = fastmath.tree_leaves(self._model.weights)
        weights = list(trained)
        for trainer in reversed(self._averagers):
            # The model's arrays come before those of the loss.
            for i, average in enumerate(map(average_in, trainer.slots, trained)):
                weights[i] = weights[i] if average is None else average.astype(weights[i].dtype)
        self._layer.weights = fastmath.tree_unflatten(weights, self._model.weights, [None])[0]
        self._layer.state = self._model.state
        self._layer.init_signature = self._model.init_signature


def _refuse_averages_of_shared_weights(model: Layer, trainers: Sequence[Trainer]) -> None:
    """One task's average or mask would miss the changes that another task makes."""
    for one, other in itertools.permutations(trainers, 2):
        n_arrays = len(fastmath.tree_leaves(model.weights))
        pairs = zip(one.slots[:n_arrays], other.are_trained, strict=False)
        if any(is_trained and has_average_or_mask(slots) for slots, is_trained in pairs):
            raise ValueError(
                "One task averages or prunes weights that another trains; schedule-free and "
                "lookahead optimizers average too. Give each task its own weights with "
                "`Partition`, or mix the batches in one task."
            )
