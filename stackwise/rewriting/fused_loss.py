"""A last `Dense` and its cross-entropy in chunks, so that the logits never exist all at once."""

import functools
import math
from collections.abc import Sequence

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.combinators import Serial
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Function, Tree
from stackwise.layers import Dense
from stackwise.layers.metrics.cross_entropy import position_losses
from stackwise.layers.metrics.weighting import denominator, ratio, weighted_sum

MIN_LOGITS = 2**23  # Fewer take too little memory to matter.
_N_CHUNKS = 8  # Each chunk reads the weights and adds to their gradient, so more would cost time.


class FusedLoss(Serial):
    """`Serial(dense, ..., loss)`, where `losses(logits, targets)` gives the loss per position."""

    def __init__(self, layers: Sequence[Layer], losses: Function) -> None:
        super().__init__(layers, name=None)
        self._losses = losses

    def forward(self, xs: Tree) -> Array:
        x, targets, *given = xs
        dense, weights = self.sublayers[0], given[0] if given else np.ones(np.shape(targets))
        assert isinstance(dense, Dense)
        n_rows = math.prod(x.shape[:-1])
        are_lined_up = np.shape(targets) == np.shape(weights) == x.shape[:-1]
        if n_rows * dense._n_units < MIN_LOGITS or not are_lined_up:
            return super().forward(xs)

        def loss_of_chunk(dense_weights: Tree, x: Array, weights: Array, targets: Array) -> Array:
            return weighted_sum(self._losses(dense(x, dense_weights), targets), weights)

        weights = np.asarray(weights).astype(np.float32)
        chunks = (_in_chunks(array, n_rows, len(x.shape) - 1) for array in (x, weights, targets))
        total = _summed_over_chunks(loss_of_chunk, dense.weights, *chunks)
        return ratio(total, denominator(np.sum(weights)))


def with_fused_loss(model: Layer, loss: Layer) -> list[Layer]:
    """Returns layers that compute `Serial(model, loss)`, if possible with a `FusedLoss` last."""
    if type(model) is not Serial:
        return [model, loss]
    layers = [*model.sublayers, loss]
    for n_tail in (2, 3):  # With or without a `LogSoftmax` in between.
        body, tail = layers[:-n_tail], layers[-n_tail:]
        if body and type(tail[0]) is Dense and (losses := position_losses(tail[1:])):
            return [Serial(body, name=None), FusedLoss(tail, losses)]
    return [model, loss]


def _in_chunks(array: Array, n_rows: int, n_row_axes: int) -> Array:
    """Returns `[n_chunks, rows per chunk, ...]`. Rows of zeros, with no weight, fill them up."""
    rows = np.reshape(array, (n_rows, *array.shape[n_row_axes:]))
    rows = np.pad(rows, [(0, -n_rows % _N_CHUNKS)] + [(0, 0)] * (len(rows.shape) - 1))
    # Rows are dealt out in turn, so that each chunk has some of every device's.
    return np.swapaxes(np.reshape(rows, (-1, _N_CHUNKS, *rows.shape[1:])), 0, 1)


def _summed_over_chunks(f: Function, shared: Tree, *chunks: Array) -> Array:
    """Sums `f(shared, x, weights, targets)` over chunks.

    The result is one number, so each chunk's gradients can be computed along with its value, and
    merely scaled later. Unlike with `remat`, nothing is computed twice.
    """

    def plain(shared: Tree, *chunks: Array) -> Array:
        return np.sum(fastmath.map(lambda chunk: f(shared, *chunk), chunks))

    def forward(shared: Tree, *chunks: Array) -> Tree:
        def step(total: Tree, chunk: Tree) -> Tree:
            value, (shared_grad, *grads) = fastmath.value_and_grad(f, (0, 1, 2))(shared, *chunk)
            return fastmath.nested_map_multiarg(np.add, total, shared_grad), (value, grads)

        zeros = fastmath.nested_map(np.zeros_like, shared)
        shared_grad, (values, grads) = fastmath.scan(step, zeros, chunks)
        return np.sum(values), (shared_grad, *grads)

    def backward(grads: Tree, factor: Array) -> Tree:
        return *fastmath.nested_map(functools.partial(_scaled, factor), grads), None

    return fastmath.custom_vjp(plain, forward, backward)(shared, *chunks)


def _scaled(factor: Array, grad: Array) -> Array:
    return (factor * grad).astype(grad.dtype)
