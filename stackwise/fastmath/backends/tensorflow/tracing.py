"""Turns functions of trees into graphs."""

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

_tapes: ContextVar[tuple[Any, ...]] = ContextVar("tapes", default=())  # The innermost is last.


def current_trace() -> object:
    if not tf.executing_eagerly():
        return _tapes.get(), tf.compat.v1.get_default_graph()
    return _tapes.get() or None


@contextlib.contextmanager
def recording(sources: Sequence[Array]) -> Iterator[Any]:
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

    A tape that saw inside as well would keep every intermediate value, and would have TensorFlow
    build higher derivatives of each graph that is called, which fails for nested loops.
    """
    tapes = _tapes.get()
    n_kept = len(tapes[:-1]) if only_innermost else 0
    with contextlib.ExitStack() as stack:
        for tape in tapes[n_kept:]:
            stack.enter_context(tape.stop_recording())
        stack.callback(_tapes.reset, _tapes.set(tapes[:n_kept]))
        yield


def refilled(template: Tree, leaves: Iterable[Any]) -> Tree:
    """Undoes `tree_leaves`."""
    return tree_unflatten(list(leaves), template, [None])[0]


class Graph:
    """A function that has been traced once, for arguments with the given signatures.

    Attributes:
        output_signature: The signature of its result.
        function: Maps the leaves of the arguments to those of the result.
    """

    def __init__(self, f: Function, *signatures: Tree) -> None:
        def on_leaves(*leaves: Array) -> list[Array]:
            outputs = as_tensors(f(*refilled(signatures, leaves)))
            self.output_signature = shapes.signature(outputs)
            return tree_leaves(outputs)

        specs = [tf.TensorSpec(x.shape, narrowed(x.dtype)) for x in tree_leaves(signatures)]
        with not_recording():
            self.function = tf.function(on_leaves, autograph=False).get_concrete_function(*specs)

    def __call__(self, *args: Tree) -> Tree:
        return refilled(self.output_signature, self.function(*tree_leaves(args)))


def abstract_eval(f: Function, *signatures: Tree) -> Tree:
    return Graph(f, *signatures).output_signature


def jit(
    f: Function,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: object = None,  # Permits the reuse of buffers, so it is safe to ignore.
    donate_argnames: object = None,
) -> Function:
    static = _static_places(f, static_argnums, static_argnames)
    graphs: dict[object, Graph] = {}

    @functools.wraps(f, updated=())
    def compiled(*args: Tree, **kwargs: Tree) -> Tree:
        given: dict[Any, Tree] = dict(enumerate(args)) | kwargs
        fixed = {place: x for place, x in given.items() if {place, _from_end(place, args)} & static}
        arrays = as_tensors({place: x for place, x in given.items() if place not in fixed})

        def on_arrays(arrays: Tree) -> Tree:
            merged = arrays | fixed
            return f(*(merged[i] for i in range(len(args))), **{k: merged[k] for k in kwargs})

        if not tf.executing_eagerly():  # A cached graph would keep tensors of the enclosing one.
            return as_tensors(on_arrays(arrays))
        key = repr(nested_map(lambda x: (*x.shape, x.dtype.name), arrays)), *fixed.items()
        if key not in graphs:
            graphs[key] = Graph(on_arrays, arrays)
        return graphs[key](arrays)

    return compiled


def _from_end(place: int | str, args: Sequence[Tree]) -> int | str:
    return place - len(args) if isinstance(place, int) else place


def _static_places(
    f: Function, numbers: int | Sequence[int], names: str | Sequence[str]
) -> set[int | str]:
    """Returns both the position and the name of each static argument, as it may come by either."""
    places: set[int | str] = {numbers} if isinstance(numbers, int) else {*numbers}
    places |= {names} if isinstance(names, str) else {*names}
    for i, parameter in enumerate(inspect.signature(f).parameters.values() if places else ()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and {i, parameter.name} & places:
            places |= {i, parameter.name}
    return places
