"""Branches and loops. As in JAX, each function is traced once, even outside `jit`."""

from collections.abc import Hashable

import tensorflow as tf

from stackwise import shapes
from stackwise.fastmath.backends.mapped_axes import common_length, map_with_axes
from stackwise.fastmath.backends.tensorflow import numpy as np
from stackwise.fastmath.backends.tensorflow.conversion import (
    as_tensor,
    as_tensors,
    is_python_number,
    result_type,
)
from stackwise.fastmath.backends.tensorflow.tracing import Graph, from_leaves, not_recording
from stackwise.fastmath.trees import (
    leaves_with_positions,
    nested_map,
    nested_map_multiarg,
    ordered_like,
    tree_leaves,
)
from stackwise.fastmath.types import Array, Function, Tree


def cond(pred: Array, if_true: Function, if_false: Function, *operands: Tree) -> Tree:
    operands, pred = as_tensors(operands), as_tensor(pred, tf.bool)
    if pred.ndim:
        raise TypeError(f"The condition must be a scalar; got {shapes.describe(pred)}.")
    true_graph, false_graph = Graph(if_true, *operands), Graph(if_false, *operands)
    signature = true_graph.output_signature
    _require_same(signature, false_graph.output_signature, "The results of the two branches")
    leaves = tf.cond(
        pred,
        _as_body(lambda: tree_leaves(true_graph(*operands))),
        _as_body(lambda: tree_leaves(ordered_like(signature, false_graph(*operands)))),
    )
    return _with_shapes(signature, tf.nest.flatten(leaves))  # `tf.cond` unwraps a list of one.


def scan(
    f: Function, init: Tree, xs: Tree, length: int | None, reverse: bool, unroll: int
) -> tuple[Tree, Tree]:
    xs = as_tensors(xs)
    n_steps = common_length(xs, 0, length)
    one_slice = nested_map(lambda x: shapes.ShapeDtype(tuple(x.shape[1:]), x.dtype), xs)
    step, init = _traced_step(f, init, one_slice)
    y_signature = step.output_signature[1]
    ys_signature = nested_map(lambda y: y.replace(shape=(n_steps, *y.shape)), y_signature)
    if n_steps == 0:
        return init, nested_map(lambda ys: tf.zeros(ys.shape, ys.dtype), ys_signature)

    def new_buffer(item: shapes.ShapeDtype) -> tf.TensorArray:
        return tf.TensorArray(item.dtype, n_steps, element_shape=item.shape)

    slices = nested_map_multiarg(lambda item, x: new_buffer(item).unstack(x), one_slice, xs)

    def body(count: Array, carried: list[Array], buffers: list[tf.TensorArray]) -> Tree:
        i = n_steps - 1 - count if reverse else count
        carry, y = step(from_leaves(init, carried), nested_map(lambda x: x.read(i), slices))
        buffers = [ys.write(i, leaf) for ys, leaf in zip(buffers, tree_leaves(y), strict=True)]
        return count + 1, tree_leaves(ordered_like(init, carry)), buffers

    start = tf.constant(0), tree_leaves(init), [new_buffer(y) for y in tree_leaves(y_signature)]
    _, carried, buffers = tf.while_loop(lambda count, *_: count < n_steps, _as_body(body), start)
    return _with_shapes(init, carried), _with_shapes(ys_signature, [ys.stack() for ys in buffers])


def fori_loop(lower: Array, upper: Array, body: Function, init: Tree) -> Tree:
    lower, upper = as_tensor(lower, tf.int32), as_tensor(upper, tf.int32)
    step, init = _traced_step(lambda value, i: (body(i, value), None), init, lower)

    def advance(i: Array, carried: list[Array]) -> Tree:
        return i + 1, tree_leaves(ordered_like(init, step(from_leaves(init, carried), i)[0]))

    start = lower, tree_leaves(init)
    _, carried = tf.while_loop(lambda i, _: i < upper, _as_body(advance), start)
    return _with_shapes(init, carried)


def while_loop(condition: Function, body: Function, init: Tree) -> Tree:
    step, init = _traced_step(lambda value, _: (body(value), None), init, ())
    condition_graph = Graph(condition, init)

    def advance(carried: list[Array]) -> Tree:
        return [tree_leaves(ordered_like(init, step(from_leaves(init, carried), ())[0]))]

    [carried] = tf.while_loop(
        lambda carried: condition_graph(from_leaves(init, carried)),
        _as_body(advance),
        [tree_leaves(init)],
    )
    return _with_shapes(init, carried)


def vmap(f: Function, in_axes: Tree, out_axes: Tree, axis_name: Hashable) -> Function:
    """Maps with a loop, since `tf.vectorized_map` cannot batch a custom gradient."""

    def to_front(x: Array, axis: int | None) -> Array:
        return None if axis is None else np.moveaxis(x, axis, 0)

    def from_front(y: Array, axis: int | None) -> Array:
        return y[0] if axis is None else np.moveaxis(y, 0, axis)

    def mapped(*args: Tree, **kwargs: Tree) -> Tree:
        def step(carry: Tree, slices: Tree) -> Tree:
            positional, named = nested_map_multiarg(
                lambda whole, part: whole if part is None else part, (args, kwargs), slices
            )
            return carry, f(*positional, **named)

        xs = map_with_axes((args, kwargs), (in_axes, 0), to_front)
        _, ys = scan(step, (), xs, length=None, reverse=False, unroll=1)
        return map_with_axes(ys, out_axes, from_front)

    return mapped


def _as_body(f: Function) -> Function:
    """Hides a branch or a loop's body from the tapes, if they will record it as one operation.

    That is so in a graph. In eager mode, Python runs the body, and the tapes must see each step.
    """
    return f if tf.executing_eagerly() else not_recording()(f)


def _traced_step(f: Function, init: Tree, x: Tree) -> tuple[Graph, Tree]:
    """Traces `f(carry, x)`; returns the graph, and `init` as tensors that fit it."""
    carry = as_tensors(init)
    step = Graph(f, carry, x)
    if any(map(is_python_number, tree_leaves(init))):  # A sum of floats may well start from `0`.
        retyped = nested_map_multiarg(_initial_carry, init, step.output_signature[0])
        if shapes.signature(retyped) != shapes.signature(carry):
            carry, step = retyped, Graph(f, retyped, x)
    _require_same(
        shapes.signature(carry), step.output_signature[0], "A loop's first and next carry"
    )
    return step, carry


def _initial_carry(first: Array, later: shapes.ShapeDtype) -> Array:
    """Converts a leaf of the carry. A Python number adapts to the dtype that the step returns."""
    return as_tensor(first, result_type(first, later.dtype) if is_python_number(first) else None)


def _require_same(first: shapes.Signature, second: shapes.Signature, subject: str) -> None:
    if dict(leaves_with_positions(first)) != dict(leaves_with_positions(second)):
        raise TypeError(
            f"{subject} must have the same shapes and dtypes; got {shapes.describe(first)} and "
            f"{shapes.describe(second)}."
        )


def _with_shapes(template: Tree, leaves: list[Array]) -> Tree:
    """Nests `leaves` like `template`, and restores the static shapes that a graph forgets."""
    pairs = zip(leaves, tree_leaves(template), strict=True)
    return from_leaves(template, [tf.ensure_shape(leaf, like.shape) for leaf, like in pairs])
