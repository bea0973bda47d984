"""Ensembles, whose members run as one vectorised computation."""

import functools
import math
from collections.abc import Callable, Sequence

from stackwise import fastmath, shapes
from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.binding import Binding, read
from stackwise.base.compiled import problems
from stackwise.base.initialising import initialise, initialising
from stackwise.base.named import addresses
from stackwise.base.nesting import scatter_weights
from stackwise.base.paths import walk
from stackwise.base.stack import as_items, as_stack
from stackwise.base.traits import STOCK, declare
from stackwise.combinators import Serial
from stackwise.combinators.serial import Layers, as_one_layer
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import ordered_like, stack_leaves
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.metrics.auxiliary import with_new_losses_scaled
from stackwise.validation import require_size


@configurable("trax.layers")
class Ensemble(Layer):
    """Runs `n` members on the same inputs; each output `[batch, ...]` becomes `[batch, n, ...]`.

    The members have the layers of `make_layer()`, and their own initial weights and random draws.
    The weights and state nest like a member's, with a first axis of `n`. For a shared trunk, put
    layers before the ensemble. `distributed.ShardFirstAxis(Ensemble)` spreads the members over
    devices. Selectors see no layers inside an ensemble, but they can pick its arrays, as '*/bias'
    does. Its auxiliary losses are the means over the members.
    """

    traits = STOCK.replace(state="fixed")

    def __init__(self, make_layer: Callable[[], Layers], n: int) -> None:
        if isinstance(make_layer, Layer) or not callable(make_layer):
            raise TypeError("Ensemble takes a function that makes a member: `lambda: Dense(2)`.")
        member = as_one_layer(make_layer())
        super().__init__(member.n_in, member.n_out, f"Ensemble_{n}", sublayers_to_print=[member])
        self._member, self._n = member, require_size("n", n)
        n_inner_axes = max(place.layer.traits.n_ensemble_axes for place in walk(member))
        declare(self, n_ensemble_axes=1 + n_inner_axes)

    @property
    def weight_names(self) -> Sequence[str]:  # type: ignore[override]
        """The names that one member's arrays would have."""
        with Binding(self._member) as binding:
            binding.values.update(scatter_weights(self._member, self.weights))
            return list(addresses(self._member))

    @property
    def member(self) -> Layer:
        """The layers that each member runs. They hold no weights themselves."""
        return self._member

    def forward(self, inputs: Tree) -> Tree:
        run = fastmath.vmap(problems.counted(functools.partial(self._member.pure_fn, inputs)))
        keys = fastmath.random.split(self.rng, self._n)
        (outputs, state), counts = run(self.weights, self.state, keys)
        problems.add(counts)
        self.state = with_new_losses_scaled(
            self.state, ordered_like(self.state, state), 1 / self._n
        )
        return fastmath.nested_map(
            lambda y: np.swapaxes(y, 0, 1) if len(y.shape) > 1 else y, outputs
        )

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        members = []
        for key in fastmath.random.split(self.rng, self._n):
            with initialising(self._member, key, store=False) as binding:
                initialise(self._member, input_signature, binding)
                members.append((self._member.weights, self._member.state))
                has_frozen_weights = any(
                    place.layer.own_weights.frozen
                    for place in walk(self._member)
                    if fastmath.tree_leaves(read(place.layer.own_weights))
                )
        if has_frozen_weights:
            raise ValueError(
                "A member has frozen weights, but an Ensemble is frozen only as a whole, or by the "
                "names of its arrays. Put those layers before it, or unfreeze them."
            )
        self.weights, self.state = stack_leaves(members, np.stack)


@configurable("trax.layers")
def PerMember(layer: Layer) -> Serial:
    """Applies a loss or a metric to each member of an `Ensemble`, as if they were more rows.

    It merges the members of the first input, `[batch, n, ...]`, into the batch axis, and repeats
    the other inputs to match. A mean then covers all members, and each member learns independently.
    """
    rows = PureLayer(_members_as_rows, layer.n_in, layer.n_in, "MembersAsRows", traits=STOCK)
    return Serial(rows, layer, name=f"PerMember_{layer.name}")


def _members_as_rows(inputs: Tree) -> Tree:
    outputs, *rest = as_items(inputs)
    batch, n, *shape = outputs.shape
    return as_stack([np.reshape(outputs, (batch * n, *shape)), *(np.repeat(x, n, 0) for x in rest)])


@configurable("trax.layers")
def EnsembleMean() -> PureLayer:
    """Maps members' logits `[batch, n, ..., classes]` to the log of their mean probabilities."""
    return Fn("EnsembleMean", _log_mean_probabilities, traits=STOCK)


def _log_mean_probabilities(logits: Array) -> Array:
    log_probs = logits - fastmath.logsumexp(logits, axis=-1, keepdims=True)
    return fastmath.logsumexp(log_probs, axis=1) - math.log(logits.shape[1])
