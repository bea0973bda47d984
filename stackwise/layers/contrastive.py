"""Learning from pairs: MoCo, BYOL, two towers as in CLIP, and items that have the same id.

The losses first scale each embedding to length 1. Unless ids say what belongs together, they take
two batches `[batch, depth]`, where row `i` of one is paired with row `i` of the other.
"""

import math
from collections.abc import Sequence

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.binding import read, write, write_state
from stackwise.base.errors import layer_error, wrong_input_count
from stackwise.base.initialising import init_sublayer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.nesting import check_length
from stackwise.base.stack import as_items
from stackwise.base.traits import STOCK
from stackwise.combinators.wrappers import Wrapper
from stackwise.config import configurable
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.collectives import first_own_row, rows_of_all_devices
from stackwise.fastmath.trees import ordered_like
from stackwise.fastmath.types import Array, Shape, Tree
from stackwise.layers.metrics.auxiliary import without_auxiliary_losses
from stackwise.layers.metrics.weighting import denominator, mean, ratio
from stackwise.validation import require_size

_NEVER = -1e30  # A logit of probability 0. Unlike -inf, it keeps a row without candidates finite.


@configurable("trax.layers")
class MomentumEncoder(Wrapper):
    """Runs `encoder` with a moving average of its weights, and passes no gradient back.

    Use the same `encoder` elsewhere to train it: `Parallel(encoder, MomentumEncoder(encoder))`.
    Each call in training first sets `average = momentum * average + (1 - momentum) * weights`;
    the first call copies the weights. This layer's state holds the average, and a separate copy of
    the encoder's state.
    """

    traits = STOCK.replace(state="fixed", state_copies_sublayers=True)

    def __init__(self, encoder: Layer, momentum: float = 0.999, *, mode: Mode = "train") -> None:
        super().__init__(encoder)
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum must lie between 0 and 1; got {momentum}.")
        self._momentum, self.mode = momentum, checked_mode(mode)

    def forward(self, inputs: Tree) -> Tree:
        average, state, has_begun = read(self.own_state)
        momentum = self._momentum if self.mode == "train" else 1.0
        momentum = np.where(has_begun, momentum, 0.0)
        average = fastmath.nested_map_multiarg(
            lambda a, w: momentum * a + (1 - momentum) * fastmath.stop_gradient(w),
            average,
            self.sublayer.weights,
        )
        inputs = fastmath.nested_map(fastmath.stop_gradient, inputs)
        outputs, new_state = self.sublayer.pure_fn(inputs, average, state, self.rng)
        if self.mode == "train":
            new_state = without_auxiliary_losses(ordered_like(state, new_state))
            write_state({self.own_state: (average, new_state, np.ones((), bool))})
        return outputs

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        init_sublayer(self.sublayer, input_signature)
        zeros = fastmath.nested_map(lambda w: np.zeros(w.shape, np.float32), self.sublayer.weights)
        write({self.own_state: (zeros, self.sublayer.state, np.zeros((), bool))})

    def nest_state(self, sublayer_states: tuple[Tree, ...]) -> Tree:
        return read(self.own_state), sublayer_states[0]

    def unnest_state(self, state: Tree) -> tuple[Tree, Sequence[Tree]]:
        check_length(self, "state", state, 2)
        return state[0], state[1:]


@configurable("trax.layers")
class InfoNCELoss(Layer):
    """MoCo's loss: maps `(queries, keys)` to the cross-entropy of picking each query's own key.

    The logits are `q . k / temperature`, for the query's own key and for the `queue_size` latest
    keys before this batch, from all devices. That queue is the state, newest first; it starts
    random, and changes only in training. Keys get no gradient.
    """

    traits = STOCK.replace(state="fixed")

    def __init__(
        self, queue_size: int = 4096, temperature: float = 0.2, *, mode: Mode = "train"
    ) -> None:
        super().__init__(n_in=2)
        self._queue_size = require_size("queue_size", queue_size)
        self._temperature, self.mode = _checked_temperature(temperature), checked_mode(mode)

    def forward(self, inputs: Tree) -> Array:
        queries, keys = _unit_pairs(*inputs)
        keys, queue = fastmath.stop_gradient(keys), self.state
        positives = np.sum(queries * keys, axis=-1, keepdims=True)
        negatives = np.matmul(queries, np.transpose(queue))
        logits = np.concatenate([positives, negatives], -1) / self._temperature
        if self.mode == "train":
            self.state = np.concatenate([rows_of_all_devices(keys), queue])[: self._queue_size]
        return mean(fastmath.logsumexp(logits, axis=-1) - logits[:, 0])

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        shape = self._queue_size, input_signature[1].shape[-1]
        self.state = _unit(fastmath.random.normal(self.rng, shape))


@configurable("trax.layers")
class SymmetricContrastiveLoss(Layer):
    """CLIP's loss: the mean cross-entropy of finding each row's partner, both ways.

    The logits are `a . b / temperature`, against the rows of all devices. With `learns_temperature`
    the weight is `-log(temperature)`, and the temperature stays at least 0.01.
    """

    traits = STOCK
    weight_names = ("log_scale",)

    def __init__(self, temperature: float = 0.07, *, learns_temperature: bool = False) -> None:
        super().__init__(n_in=2)
        self._temperature, self._learns = _checked_temperature(temperature), learns_temperature

    def forward(self, inputs: Tree) -> Array:
        a, b = _unit_pairs(*inputs)
        if self._learns:
            scale = np.exp(np.minimum(self.weights, math.log(100)))
        else:
            scale = 1 / self._temperature
        partners = first_own_row(a.shape[0]) + np.arange(a.shape[0])

        def one_way(own: Array, other: Array) -> Array:
            logits = scale * np.matmul(own, np.transpose(rows_of_all_devices(other)))
            return kernels.cross_entropy(logits, partners, 0.0)

        return mean((one_way(a, b) + one_way(b, a)) / 2)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        if self._learns:
            self.weights = np.asarray(-math.log(self._temperature), np.float32)


@configurable("trax.layers")
class SupervisedContrastiveLoss(Layer):
    """Maps `(embeddings, ids)` to the cross-entropy of finding the items that have the same id.

    The embeddings are `[batch, ..., depth]`, with one integer in `ids` for each. Id 0 is padding,
    so number classes from 1. An item's candidates are the other items of all devices, and its
    positives are the candidates with its id. With `z` for the embeddings at length 1:

        p[i] = softmax(z[i] . z[j] / temperature, over the candidates j of i)
        loss[i] = mean(-log(p[i, j]), over the positives j of i)

    The result is the mean over the items that have a positive, or 0 if none has.

    Args:
        temperature: What the cosines are divided by.
        takes_groups: Whether a third input has an integer for each item, or for each row, such as
            the passage that it comes from. Items of the same group are not each other's candidates.
            All devices must number the groups alike; 0 is a group like any other.
    """

    traits = STOCK

    def __init__(self, temperature: float = 0.1, *, takes_groups: bool = False) -> None:
        super().__init__(n_in=3 if takes_groups else 2)
        self._temperature = _checked_temperature(temperature)

    def forward(self, inputs: Tree) -> Array:
        z, ids, groups = self._items(inputs)
        all_z, all_ids, all_groups = map(rows_of_all_devices, (z, ids, groups))
        are_candidates = (groups[:, None] != all_groups) & (ids[:, None] != 0) & (all_ids != 0)
        are_positives = (are_candidates & (ids[:, None] == all_ids)).astype(np.float32)

        logits = np.matmul(z, np.transpose(all_z)) / self._temperature
        logits = np.where(are_candidates, logits, _NEVER)
        log_probs = logits - fastmath.logsumexp(logits, axis=-1, keepdims=True)
        n_positives = np.sum(are_positives, axis=-1)
        losses = ratio(-np.sum(are_positives * log_probs, axis=-1), n_positives)

        # The devices' results are averaged, so each divides by their mean number of such items.
        n_counted = np.sum((n_positives > 0).astype(np.float32))
        return ratio(np.sum(losses), denominator(np.mean(rows_of_all_devices(n_counted[None]))))

    def _items(self, inputs: Tree) -> tuple[Array, Array, Array]:
        """Returns unit embeddings `[n, depth]`, and their ids and groups `[n]`."""
        if len(items := as_items(inputs)) != self.n_in:
            raise layer_error(self, "forward", inputs, wrong_input_count(self, len(items)))
        embeddings, ids, *given_groups = items
        shape = tuple(embeddings.shape[:-1])
        if not shape:
            raise ValueError(f"The embeddings must be [batch, ..., depth]; got {embeddings.shape}.")
        ids = _per_item("ids", ids, shape, [shape])
        if given_groups:
            groups = _per_item("groups", given_groups[0], shape, [shape, shape[:1]])
        else:  # Each item is a group, and so is only kept from being its own candidate.
            groups = first_own_row(ids.shape[0]) + np.arange(ids.shape[0])
        z = np.reshape(embeddings, (-1, embeddings.shape[-1])).astype(np.float32)
        return _unit(np.where(ids[:, None] != 0, z, 0.0)), ids, groups


def _per_item(name: str, values: Array, shape: Shape, allowed: Sequence[Shape]) -> Array:
    """Returns one integer for each embedding, flat. One for a whole row is repeated."""
    given = shapes.signature(values)
    if given.shape not in allowed or not numpy.issubdtype(given.dtype, numpy.integer):
        raise ValueError(
            f"The {name} must be integers of the shape {list(shape)}, one for each embedding; got "
            f"{shapes.describe(values)}. This loss takes no loss weights: give padding the id 0."
        )
    values = np.reshape(values, given.shape + (1,) * (len(shape) - len(given.shape)))
    return np.reshape(np.broadcast_to(values, shape), (-1,))


@configurable("trax.layers")
def CosineLoss() -> PureLayer:
    """BYOL's loss: maps `(predictions, targets)` to the mean of `2 - 2 * cos(their angle)`."""
    return Fn("CosineLoss", _cosine_loss, traits=STOCK)


def _cosine_loss(predictions: Array, targets: Array) -> Array:
    a, b = _unit_pairs(predictions, targets)
    return mean(2 - 2 * np.sum(a * b, axis=-1))


def _checked_temperature(temperature: float) -> float:
    if not temperature > 0:
        raise ValueError(f"temperature must be positive; got {temperature}.")
    return temperature


def _unit_pairs(a: Array, b: Array) -> tuple[Array, Array]:
    if len(a.shape) != 2 or a.shape != b.shape:
        raise ValueError(f"Both inputs must be [batch, depth]; got {a.shape} and {b.shape}.")
    return _unit(a), _unit(b)


def _unit(x: Array) -> Array:
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-12)
