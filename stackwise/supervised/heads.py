"""A model joined to its loss or its metrics."""

from collections.abc import Callable, Sequence

import numpy as np

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.initialising import initialise, initialising
from stackwise.base.stack import as_items, inputs_from_stack
from stackwise.combinators import Serial
from stackwise.combinators.serial import apply_on_stack, init_on_stack
from stackwise.fastmath.types import Key, Tree


class WithLoss(Serial):
    """Maps a batch to its loss."""

    _is_part_of_paths = False

    def __init__(self, model: Layer, loss: Layer) -> None:
        super().__init__(model, loss, name="ModelWithLoss")


class WithMetrics(Layer):
    """Maps a batch to a list with each metric's value. A metric may ignore the batch's end."""

    _is_part_of_paths = False

    def __init__(self, model: Layer, metrics: Sequence[Layer]) -> None:
        super().__init__(name="ModelWithMetrics")
        self._sublayers = [model, *metrics]

    def forward(self, batch: Tree) -> list[Tree]:
        return self._measure(batch, lambda layer, xs: apply_on_stack(layer, xs, layer, "forward"))

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self._measure(input_signature, init_on_stack)

    def _measure(self, batch: Tree, apply: Callable[[Layer, Tree], Tree]) -> list[Tree]:
        model, *metrics = self.sublayers
        stack = apply(model, batch)
        return [as_items(apply(metric, stack))[0] for metric in metrics]


def init_what_is_missing(joined: WithLoss | WithMetrics, batch: Tree, rng: Key) -> None:
    """Initialises the layers that have no weights yet, and checks that the batch suits them all."""
    signature, model = shapes.signature(batch), joined.sublayers[0]
    with initialising(joined, rng, keep_weights=True) as binding:
        initialise(joined, signature, binding)
    if model._input_signature is None:
        model._input_signature = inputs_from_stack(signature, model.n_in)


def loss_inputs(model: Layer, batch: Tree) -> tuple[shapes.Signature, ...]:
    """Returns the signature of each item that the model leaves for its loss."""
    return as_items(WithLoss(model, Serial([])).output_signature(batch))


def are_categories(scores: shapes.Signature, targets: shapes.Signature) -> bool:
    """Tells whether the signatures are those of scores per category, and of category ids."""
    return (
        isinstance(scores, shapes.ShapeDtype)
        and isinstance(targets, shapes.ShapeDtype)
        and np.issubdtype(targets.dtype, np.integer)
        and len(scores.shape) > 0
        and targets.shape == scores.shape[:-1]
    )
