"""Runs a model's last layers and its loss in chunks, so that the logits never exist all at once."""

import functools
import math

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.compiled import problems
from stackwise.base.stack import as_items
from stackwise.combinators import Serial
from stackwise.combinators.serial import apply_on_stack, runs_in_order
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Function, Shape, Tree
from stackwise.layers.metrics.weighting import denominator, ratio, weighted_sum

MIN_LOGITS = 2**23  # Fewer take too little memory to matter.
_N_CHUNKS = 8  # Each chunk reads the weights and adds to their gradient, so more would cost time.


def head_size(model: Layer, loss: Layer) -> int:
    """Returns how many of a model's last layers can run in chunks with its loss; 0 for none.

    They are the last layer that has weights, such as a `Dense`, and those that follow it, such as
    a `LogSoftmax`. All must declare `is_positionwise`, and the loss its `loss_per_position`.
    """
    if loss.traits.loss_per_position is None or not runs_in_order(model):
        return 0
    for size, layer in enumerate(reversed(model.sublayers[1:]), start=1):
        if not layer.traits.is_positionwise or (layer.n_in, layer.n_out) != (1, 1):
            break
        if fastmath.tree_leaves(layer.weights):
            return size
    return 0


class FusedLoss(Serial):
    """Computes `Serial(model, loss)`, with the model's last `head_size` layers in chunks.

    A chunk has at most `chunk_size` positions. With 0, only large logits are cut, into 8 chunks.
    """

    def __init__(self, model: Layer, loss: Layer, head_size: int, chunk_size: int = 0) -> None:
        super().__init__(model, loss, name=None)
        self._chunk_size = chunk_size
        self._body = Serial(list(model.sublayers[:-head_size]), name=None)
        self._head = Serial(list(model.sublayers[-head_size:]), name=None)

    def forward(self, xs: Tree) -> Tree:
        loss = self.sublayers[1]
        stack = apply_on_stack(self._body, xs, self._body, "forward")
        if len(as_items(stack)) == loss.n_in and (logits := self._large_logits(*stack)):
            if loss.traits.cross_entropy_of:
                problems.count_wrong_targets(loss, logits, *stack[1:])
            return self._in_chunks(*stack)
        for layer in (self._head, loss):
            stack = apply_on_stack(layer, stack, layer, "forward")
        return stack

    def _large_logits(self, x: Array, *targets_and_weights: Array) -> Shape | None:
        """Returns the shape of the logits, if chunks suit the inputs and would save memory."""
        if any(np.shape(each) != x.shape[:-1] for each in targets_and_weights):
            return None
        logits = self._head.output_signature(shapes.signature(x))
        return logits.shape if self._chunk_size or math.prod(logits.shape) >= MIN_LOGITS else None

    def _in_chunks(self, x: Array, targets: Array, weights: Array = None) -> Array:
        loss_per_position = self.sublayers[1].traits.loss_per_position
        assert loss_per_position is not None

        def loss_of_chunk(head_weights: Tree, x: Array, weights: Array, targets: Array) -> Array:
            return weighted_sum(loss_per_position(self._head(x, head_weights), targets), weights)

        weights = np.ones(np.shape(targets)) if weights is None else weights
        weights = np.asarray(weights).astype(np.float32)
        # Rows that fill up the chunks have no weight. They are copies, since a layer may give NaN
        # for zeros, and no weight would hide that from the gradient.
        n_row_axes = len(x.shape) - 1
        arrays = (x, "edge"), (weights, "constant"), (targets, "edge")
        n_chunks = math.ceil(np.size(weights) / self._chunk_size) if self._chunk_size else _N_CHUNKS
        chunks = (_chunked(array, n_row_axes, n_chunks, padding) for array, padding in arrays)
        total = _summed_over_chunks(loss_of_chunk, self._head.weights, *chunks)
        return ratio(total, denominator(np.sum(weights)))


def _chunked(array: Array, n_row_axes: int, n_chunks: int, padding: str) -> Array:
    """Returns `[n_chunks, rows per chunk, ...]`. `padding` is a mode of `np.pad`."""
    n_rows = math.prod(array.shape[:n_row_axes])
    rows = np.reshape(array, (n_rows, *array.shape[n_row_axes:]))
    rows = np.pad(rows, [(0, -n_rows % n_chunks)] + [(0, 0)] * (len(rows.shape) - 1), padding)
    # Rows are dealt out in turn, so that each chunk has some of every device's.
    return np.swapaxes(np.reshape(rows, (-1, n_chunks, *rows.shape[1:])), 0, 1)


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
