"""Streams that know their position, and stages that pass it on.

Such a stream is an iterator with `get_state()` and `set_state(state)`, as Grain's are. A stage's
state is its sources' plus the examples that it holds, so its size does not grow as it is read.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeAlias

import numpy as np

Example: TypeAlias = Any
Stream: TypeAlias = Iterable[Example]
Held: TypeAlias = dict[str, Any]


def has_position(iterator: object) -> bool:
    """Tells whether an iterator can say where it is, and go back there."""
    return hasattr(iterator, "get_state") and hasattr(iterator, "set_state")


class Tracked:
    """Yields from `run(held)`, which reads `sources` and keeps all that it remembers in `held`.

    So a new `run(held)` goes on from wherever the last one yielded. `kind` describes the stage, so
    that no other takes its state. One that holds nothing needs none, and has its source's state.
    """

    def __init__(
        self,
        kind: str,
        sources: Sequence[Any],
        run: Callable[[Held], Iterator[Example]],
        held: Held,
    ) -> None:
        self._kind, self._sources, self._run, self._held = kind, sources, run, held
        self._examples = run(held)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Example:
        try:
            return next(self._examples)
        except BaseException as error:
            if not isinstance(error, StopIteration):  # It has ended the generator.
                self._examples = self._run(self._held)
            raise

    def get_state(self) -> Any:
        """Returns the position, as plain data and arrays."""
        held = {name: _snapshot(value) for name, value in self._held.items()}
        sources = [source.get_state() for source in self._sources]
        return {"kind": self._kind, "held": held, "sources": sources} if self._kind else sources[0]

    def set_state(self, state: Any) -> None:
        """Goes to a position that `get_state` of an equal stream returned."""
        if not self._kind:
            state = {"kind": "", "held": {}, "sources": [state]}
        if (kind := state.get("kind") if isinstance(state, dict) else None) != self._kind:
            raise ValueError(f"it was saved from {kind or 'another stream'}, not {self._kind}")
        _snapshot(list(self._held.values()))  # Waits for threads that are reading the sources.
        for source, source_state in zip(self._sources, state["sources"], strict=True):
            source.set_state(source_state)
        for name, value in state["held"].items():
            if isinstance(self._held[name], np.random.RandomState):
                self._held[name].set_state(value)
            else:
                self._held[name] = _snapshot(value)
        self._examples = self._run(self._held)


def _snapshot(value: Any) -> Any:
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, Future):
        return value.result()
    return [_snapshot(item) for item in value] if type(value) is list else value


def staged(
    kind: str,
    stream: Stream,
    run: Callable[[Iterator[Example], Held], Iterator[Example]],
    **held: Any,
) -> Iterator[Example]:
    """Returns `run(iter(stream), held)`, with a position if the stream has one; see `Tracked`."""
    source = iter(stream)
    if not has_position(source):
        return run(source, held)
    return Tracked(kind, [source], lambda held: run(source, held), held)


def mapped(f: Callable[[Example], Example], stream: Stream) -> Iterator[Example]:
    """Is `map`, and keeps the position."""
    return staged("", stream, lambda source, _: (f(x) for x in source))


def filtered(is_kept: Callable[[Example], Any], stream: Stream) -> Iterator[Example]:
    """Is `filter`, and keeps the position."""
    return staged("", stream, lambda source, _: (x for x in source if is_kept(x)))


def flat_mapped(f: Callable[[Example], Stream], stream: Stream) -> Iterator[Example]:
    """Yields from `f(example)` for each example, and keeps the position."""

    def run(source: Iterator[Example], held: Held) -> Iterator[Example]:
        while True:
            while held["rest"]:
                yield held["rest"].pop()
            try:
                held["rest"] = list(f(next(source)))[::-1]
            except StopIteration:
                return

    return staged("parts of examples", stream, run, rest=[])


def generator_for(source: Iterator[Example]) -> Any:
    """Returns NumPy's global generator, as in Trax, or for a position one that it seeds."""
    if not has_position(source):
        return np.random
    return np.random.RandomState(np.random.PCG64(np.random.randint(2**31)))


class Drawn:
    """The endless results of `draw`, whose position is the state of the global generators."""

    def __init__(self, draw: Callable[[], Example]) -> None:
        self._draw = draw

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Example:
        return self._draw()

    def get_state(self) -> dict[str, Any]:
        """Returns the state of NumPy's and Python's generators."""
        return {"numpy": np.random.get_state(legacy=False), "python": random.getstate()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores both."""
        np.random.set_state(state["numpy"])
        random.setstate(state["python"])
