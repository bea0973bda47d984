"""Traces functions of trees into graphs, and keeps track of the open gradient tapes."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from stackwise import shapes
from stackwise.fastmath.backends.tensorflow.conversion import as_tensors, narrowed
from stackwise.fastmath.trees import nested_map, tree_leaves, tree_unflatten
from stackwise.fastmath.types import Array, Function, Tree

# The gradient tapes that are recording, with the innermost last.
_tapes: ContextVar[tuple[tf.GradientTape, ...]] = ContextVar("tapes", default=())


def current_trace() -> object:
    """Returns the open tapes and the graph that is being built, or None if there are neither."""
    if not tf.executing_eagerly():
        return _tapes.get(), tf.compat.v1.get_default_graph()
    return _tapes.get() or None


@contextlib.contextmanager
def recording(sources: Sequence[Array]) -> Iterator[tf.GradientTape]:
    """Opens a gradient tape that watches `sources`, and that counts as a trace."""
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(list(sources))
        token = _tapes.set((*_tapes.get(), tape))
        try:
            yield tape
        finally:
            _tapes.reset(token)


@contextlib.contextmanager
def not_recording(only_innermost: bool = False) -> Iterator[None]:
    """Pauses the open tapes, for code that they will record as a single operation.

    A tape that also recorded that code's own operations would keep every intermediate value. It
    would also make TensorFlow build higher derivatives of each graph, which fails for nested loops.
    """
    tapes = _tapes.get()
    n_recording = len(tapes[:-1]) if only_innermost else 0
    with contextlib.ExitStack() as stack:
        for tape in tapes[n_recording:]:
            stack.enter_context(tape.stop_recording())
        token = _tapes.set(tapes[:n_recording])
        stack.callback(_tapes.reset, token)
        yield


def from_leaves(template: Tree, leaves: Iterable[Any]) -> Tree:
    """Nests `leaves` like `template`, which undoes `tree_leaves`."""
    return tree_unflatten(list(leaves), template, [None])[0]


class Graph:
    """A function that has been traced once, for arguments with the given signatures.

    Attributes:
        output_signature: The signature of its result.
        function: Maps the leaves of the arguments to those of the result.
    """

    def __init__(self, f: Function, *signatures: Tree) -> None:
        def on_leaves(*leaves: Array) -> list[Array]:
            outputs = as_tensors(f(*from_leaves(signatures, leaves)))
            self.output_signature = shapes.signature(outputs)
            return tree_leaves(outputs)

        specs = [tf.TensorSpec(x.shape, narrowed(x.dtype)) for x in tree_leaves(signatures)]
        with not_recording():
            self.function = tf.function(on_leaves, autograph=False).get_concrete_function(*specs)

    def __call__(self, *args: Tree) -> Tree:
        return from_leaves(self.output_signature, self.function(*tree_leaves(args)))


def abstract_eval(f: Function, *signatures: Tree) -> Tree:
    return Graph(f, *signatures).output_signature


def jit(
    f: Function,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: object = None,  # Permits the reuse of buffers, so it is safe to ignore.
    donate_argnames: object = None,
) -> Function:
    """Traces `f` once for each set of shapes, dtypes and static values, as `jax.jit` does."""
    static_keys = _static_keys(f, static_argnums, static_argnames)
    graphs: dict[object, Graph] = {}

    @functools.wraps(f, updated=())
    def compiled(*args: Tree, **kwargs: Tree) -> Tree:
        given: dict[Any, Tree] = dict(enumerate(args)) | kwargs  # By position or by name.
        static = {key: x for key, x in given.items() if _is_static(key, len(args), static_keys)}
        arrays = as_tensors({key: x for key, x in given.items() if key not in static})

        def on_arrays(arrays: Tree) -> Tree:
            merged = arrays | static
            return f(*(merged[i] for i in range(len(args))), **{k: merged[k] for k in kwargs})

        if not tf.executing_eagerly():  # A cached graph would keep tensors of the enclosing one.
            return as_tensors(on_arrays(arrays))
        signature = repr(nested_map(lambda x: (*x.shape, x.dtype.name), arrays)), *static.items()
        if signature not in graphs:
            graphs[signature] = Graph(on_arrays, arrays)
        return graphs[signature](arrays)

    return compiled


def _is_static(key: int | str, n_positional: int, static_keys: set[int | str]) -> bool:
    """Looks up an argument's name or position. A static position may count from the end."""
    return key in static_keys or (isinstance(key, int) and key - n_positional in static_keys)


def _static_keys(
    f: Function, numbers: int | Sequence[int], names: str | Sequence[str]
) -> set[int | str]:
    """Returns both the position and the name of each static argument, as a call may use either."""
    keys: set[int | str] = {numbers} if isinstance(numbers, int) else {*numbers}
    keys |= {names} if isinstance(names, str) else {*names}
    if not keys:
        return keys  # Some callables have no signature to inspect.
    for i, parameter in enumerate(inspect.signature(f).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and {i, parameter.name} & keys:
            keys |= {i, parameter.name}
    return keys
