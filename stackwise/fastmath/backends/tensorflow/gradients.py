"""Differentiation. As in JAX, every gradient is a dense tensor, with zeros in place of None."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from stackwise import shapes
from stackwise.fastmath.backends.tensorflow.conversion import as_tensor, as_tensors, is_inexact
from stackwise.fastmath.backends.tensorflow.tracing import (
    Graph,
    from_leaves,
    not_recording,
    recording,
)
from stackwise.fastmath.trees import nested_map, tree_leaves
from stackwise.fastmath.types import Array, Function, Tree


def vjp(f: Function, *primals: Tree, has_aux: bool) -> tuple[Any, ...]:
    # Copies, so that a tensor that is passed twice, or also closed over, counts once in each role.
    primals = nested_map(tf.identity, as_tensors(primals))
    with recording(_floats(primals)) as tape:
        outputs, *aux = f(*primals) if has_aux else (f(*primals),)
        outputs = nested_map(tf.identity, as_tensors(outputs))

    def backward(output_gradient: Tree) -> Tree:
        targets, sources = _floats(outputs), _floats(primals)
        output_gradients = _float_gradients(outputs, output_gradient)
        if not (targets and sources):
            return _gradient_tree(primals, [None] * len(sources))
        return _gradient_tree(primals, tape.gradient(targets, sources, output_gradients))

    return outputs, backward, *aux


def value_and_grad(
    f: Function, argnums: int | Sequence[int], has_aux: bool, allow_int: bool
) -> Function:
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(f, updated=())
    def with_gradient(*args: Tree, **kwargs: Tree) -> Tree:
        def of_chosen(*chosen: Tree) -> Tree:
            merged = list(args)
            for position, value in zip(positions, chosen, strict=True):
                merged[position] = value
            return f(*merged, **kwargs)

        chosen = as_tensors([args[position] for position in positions])
        if not allow_int and not all(map(is_inexact, tree_leaves(chosen))):
            raise TypeError(
                f"Only floats have a gradient; got {shapes.describe(chosen)}. Convert the others, "
                "or pass `allow_int=True`."
            )
        value, backward, *aux = vjp(of_chosen, *chosen, has_aux=has_aux)
        if not tf.is_tensor(value) or value.ndim or not is_inexact(value):
            raise TypeError(f"A gradient is that of one float; got {shapes.describe(value)}.")
        gradients = backward(tf.ones_like(value))
        gradient = gradients[0] if isinstance(argnums, int) else gradients
        return (value, *aux) if has_aux else value, gradient

    return with_gradient


def custom_vjp(f: Function, forward: Function, backward: Function) -> Function:
    """Always runs `forward`, since TensorFlow decides only later whether it wants a gradient."""

    @functools.wraps(f, updated=())
    def with_rule(*args: Tree) -> Tree:
        args = as_tensors(args)
        outputs: Tree = None

        def on_floats(*floats: Array) -> Tree:
            nonlocal outputs
            # Outer tapes go on recording, since higher derivatives pass through `saved`.
            with not_recording(only_innermost=True):
                outputs, saved = forward(*_with_floats(args, floats))
                outputs = as_tensors(outputs)

            def rule(*output_gradients: Array) -> list[Array]:
                gradients = backward(saved, _gradient_tree(outputs, output_gradients))
                return _float_gradients(args, gradients)

            return _floats(outputs), rule

        floats = tf.custom_gradient(on_floats)(*_floats(args))
        return _with_floats(outputs, floats)

    return with_rule


def remat(f: Function, **options: Any) -> Function:
    """Unlike `tf.recompute_grad`, keeps the gradients of the weights that `f` closes over."""
    if options:
        raise TypeError(f"On 'tensorflow-numpy', remat has no options; got {', '.join(options)}.")

    @functools.wraps(f, updated=())
    def rematerialised(*args: Tree, **kwargs: Tree) -> Tree:
        args, kwargs = as_tensors((args, kwargs))
        graph = Graph(lambda args, kwargs: f(*args, **kwargs), args, kwargs)
        captured = list(graph.function.captured_inputs)

        def run(arguments: Tree, floats: list[Array]) -> Tree:
            """Calls `f`, with the floats that it closes over as an explicit argument."""
            graph.function.set_external_captures(_with_floats(captured, floats))
            return graph(*arguments)

        def recompute(inputs: Tree, output_gradient: Tree) -> Tree:
            # Without the dependency, the graph optimiser would merge this run with the first.
            with tf.control_dependencies(_floats(output_gradient)):
                inputs = nested_map(tf.identity, inputs)
            return vjp(run, *inputs, has_aux=False)[1](output_gradient)

        function = custom_vjp(run, lambda *inputs: (run(*inputs), inputs), recompute)
        return function((args, kwargs), _floats(captured))

    return rematerialised


def stop_gradient(x: Tree) -> Tree:
    return nested_map(tf.stop_gradient, as_tensors(x))


def _floats(tree: Tree) -> list[Array]:
    return [leaf for leaf in tree_leaves(tree) if is_inexact(leaf)]


def _with_floats(tree: Tree, floats: Sequence[Array]) -> Tree:
    """Replaces the leaves that `_floats` returns, and keeps the integers and booleans."""
    remaining = iter(floats)
    return from_leaves(tree, [next(remaining) if is_inexact(x) else x for x in tree_leaves(tree)])


def _gradient_tree(values: Tree, float_gradients: Sequence[Array]) -> Tree:
    """Nests the gradients of `_floats(values)` like `values`, with zeros for all that lack one."""
    remaining = iter(float_gradients)
    return nested_map(lambda x: _dense(x, next(remaining) if is_inexact(x) else None), values)


def _float_gradients(values: Tree, gradient: Tree) -> list[Array]:
    """Undoes `_gradient_tree`. A None may stand for the zeros of a whole subtree."""
    if gradient is None or not _floats(values):
        return [_dense(x, None) for x in _floats(values)]
    if tf.is_tensor(values):
        return [_dense(values, gradient)]
    if not isinstance(gradient, (tuple, list, dict)) or len(gradient) != len(values):
        raise TypeError(f"Expected gradients nested like {shapes.describe(values)}.")
    keys = values if isinstance(values, dict) else range(len(values))
    return [leaf for key in keys for leaf in _float_gradients(values[key], gradient[key])]


def _dense(x: Array, gradient: Array) -> Array:
    """Turns the gradient for `x`, which may be sparse or None, into a tensor like `x`."""
    if gradient is None:
        return tf.zeros(x.shape, x.dtype)
    return tf.ensure_shape(as_tensor(gradient, x.dtype), x.shape)
