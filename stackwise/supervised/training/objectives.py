"""A model joined to its loss, or to its metrics."""

import functools
from collections.abc import Sequence

import numpy as np

from stackwise import shapes
from stackwise.base import Layer, Traits
from stackwise.base.initialising import initialise, initialising
from stackwise.base.stack import as_items, inputs_from_stack
from stackwise.combinators import Serial
from stackwise.combinators.serial import apply_on_stack, init_on_stack
from stackwise.distributed.layout import Layout, n_rows
from stackwise.fastmath.backends import active
from stackwise.fastmath.trees import nested_map
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.metrics.weighting import noting_denominators


class WithLoss(Serial):
    """Maps a batch to its loss."""

    traits = Traits(is_in_paths=False)

    def __init__(self, model: Layer, loss: Layer) -> None:
        super().__init__(model, loss, name="ModelWithLoss")


class WithMetrics(Layer):
    """Maps a batch to each metric's value and its weight among batches.

    That weight is the denominator of the mean that the metric takes, or else the number of rows. It
    serves where `totals.Tracker` finds no formula. A metric may ignore the batch's end.
    """

    traits = Traits(is_in_paths=False)

    def __init__(self, model: Layer, metrics: Sequence[Layer]) -> None:
        super().__init__(name="ModelWithMetrics")
        self._sublayers = [model, *metrics]

    def forward(self, batch: Tree) -> list[tuple[Array, Array]]:
        model, *metrics = self.sublayers
        stack, results = apply_on_stack(model, batch, model, "forward"), []
        for metric in metrics:
            with noting_denominators() as noted:
                value = as_items(apply_on_stack(metric, stack, metric, "forward"))[0]
            results.append((value, noted[0] if len(noted) == 1 else n_rows(batch) or 1))
        return results

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        model, *metrics = self.sublayers
        stack = init_on_stack(model, input_signature)
        for metric in metrics:
            init_on_stack(metric, stack)


def init_what_is_missing(
    joined: WithLoss | WithMetrics, batch: Tree, rng: Key, layout: Layout, only_shapes: bool = False
) -> None:
    """Initialises the layers that have no weights yet, and checks that the batch suits them all.

    With `only_shapes` their weights may be zeros, shared by all arrays of a shape, which the caller
    must replace.
    """
    signature, model = shapes.signature(batch), joined.sublayers[0]
    with layout.tracing(batch) as rows, initialising(joined, rng, keep_weights=True) as binding:
        assert binding.init is not None
        binding.init.needs_only_shapes = only_shapes
        if layout.has_rules:
            binding.init.place = layout.placed_weights
        elif only_shapes:
            zeros = functools.cache(lambda x: active().from_host(np.zeros(x.shape, x.dtype)))
            binding.init.place = lambda _, weights: nested_map(zeros, shapes.signature(weights))
        initialise(joined, shapes.signature(rows), binding)
    if model.init_signature is None:
        model.init_signature = inputs_from_stack(signature, model.n_in)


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
