"""Lets a reverse pass repeat the discrete choices of the forward pass, such as hash buckets.

Recomputed inputs differ from the real ones by rounding, which can tip a choice, and then the
reversal is wrong by far more than rounding. So a layer leaves a record of its choice in its state,
and the reverse pass reads that from `new_state`.

A record's shape follows the inputs, but state that changed its shape would make `jit` compile
again, and could not pass through `Cond` or `Scan`. Hence a record of another shape lasts only until
the outermost reversible layer has saved it for its gradient.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from stackwise import fastmath
from stackwise.base import Layer, nesting
from stackwise.base.paths import walk
from stackwise.base.variables import Variable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends import active
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Array, Tree

# The trace in which a reversible layer is running its sublayers. Nothing equals the default.
_recording_trace: ContextVar[object] = ContextVar("recording_trace", default=NotImplemented)
_records: ContextVar[dict[Variable, Tree] | None] = ContextVar("records", default=None)


class ChoosingLayer(Layer):
    """A layer whose state records its choices.

    With `_chosen`, that state is `(choices [rows, n], the key of their call [rows, 2])`.
    """

    @property
    def _state_is_a_record(self) -> bool:
        """Whether the state is to keep its shapes, which a cache need not."""
        return vars(self).get("mode") != "predict"

    def _earlier_state(self) -> Tree:
        """In a reverse pass, returns the state that the forward pass left; otherwise `()`."""
        return (_records.get() or {}).get(self.own_state, ())

    def _chosen(self, choices: Array) -> Array:
        """Records and returns `choices`; in a reverse pass, returns those of the forward pass."""
        keys = np.broadcast_to(self.rng, (choices.shape[0], 2))
        earlier = self._earlier_state()
        if _shapes(earlier) == _shapes((choices, keys)):
            # Of a layer that runs several times, only the last use has left its record.
            choices = np.where(np.all(earlier[1] == keys), earlier[0], choices)
        if _is_recording() or _shapes(self.state) == _shapes((choices, keys)):
            self.state = (choices, keys)
        return choices


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Lets the layers called inside leave records of any shape, unless they are transformed."""
    token = _recording_trace.set(active().current_trace())
    try:
        yield
    finally:
        _recording_trace.reset(token)


@contextlib.contextmanager
def replaying(layer: Layer, new_state: Tree) -> Iterator[None]:
    """Makes the layers inside `layer` repeat the choices that `new_state` records."""
    token = _records.set(None if is_empty(new_state) else nesting.scatter_state(layer, new_state))
    try:
        yield
    finally:
        _records.reset(token)


@contextlib.contextmanager
def keeping_state_shapes(layer: Layer) -> Iterator[None]:
    """Afterwards drops the records in `layer` that changed shape, unless they are still needed."""
    inside = [] if _is_recording() else [place.layer for place in walk(layer)]
    before = [
        (inner, inner.state)
        for inner in inside
        if isinstance(inner, ChoosingLayer) and inner._state_is_a_record
    ]
    yield
    for inner, state in before:
        if _shapes(inner.state) != _shapes(state):
            inner.state = state


def _is_recording() -> bool:
    return _recording_trace.get() == active().current_trace()


def _shapes(tree: Tree) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape) for leaf in fastmath.tree_leaves(tree)]
