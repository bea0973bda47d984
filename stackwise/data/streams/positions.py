"""Streams that know their position, and ways to write a stage that passes it on.

Such a stream is an iterator with `get_state()` and `set_state(position)`, as Grain's are. A stage's
position is that of its sources plus its own state, such as the examples in its queue. So a position
does not grow as the stream is read, and restoring one reads no example again.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from types import ModuleType
from typing import Any, Protocol, Self, TypeAlias, TypeGuard

import numpy as np

Example: TypeAlias = Any
Stream: TypeAlias = Iterable[Example]
StageState: TypeAlias = dict[str, Any]
Position: TypeAlias = Any  # Plain data and arrays, which a checkpoint can hold.
RandomGenerator: TypeAlias = np.random.RandomState | ModuleType  # The module is `np.random`.


class Resumable(Protocol):
    """An iterator that can say where it is, and go back there."""

    def __iter__(self) -> Self: ...
    def __next__(self) -> Example: ...
    def get_state(self) -> Position: ...
    def set_state(self, position: Position, /) -> None: ...


def has_position(iterator: object) -> TypeGuard[Resumable]:
    """Tells whether an iterator is `Resumable`."""
    return hasattr(iterator, "get_state") and hasattr(iterator, "set_state")


class _RestartingStream:
    """Yields from `start()`, a generator that is replaced whenever it cannot go on."""

    def __init__(self, start: Callable[[], Iterator[Example]]) -> None:
        self._start = start
        self._examples = start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Example:
        try:
            return next(self._examples)
        except StopIteration:
            raise
        except BaseException:
            self._restart()  # The error has ended the generator, but the reader may try again.
            raise

    def _restart(self) -> None:
        self._examples = self._start()


class _StatelessStream(_RestartingStream):
    """The output of a stage that remembers nothing, so that its position is its source's."""

    def __init__(self, source: Resumable, run: Callable[[Resumable], Iterator[Example]]) -> None:
        super().__init__(functools.partial(run, source))
        self._source = source

    def get_state(self) -> Position:
        return self._source.get_state()

    def set_state(self, state: Position) -> None:
        self._source.set_state(state)
        self._restart()


class StatefulStream(_RestartingStream):
    """The output of a stage that remembers something between examples.

    Args:
        kind: Describes the stage, so that no other accepts its position. Checkpoints store it.
        sources: The streams that `run` reads.
        run: A generator function of `state`. Whenever it yields, all that it must remember is in
            `state`, so that a new call goes on from there.
        state: The stage's variables, by name. Checkpoints store them under "held".
    """

    def __init__(
        self,
        kind: str,
        sources: Sequence[Resumable],
        run: Callable[[StageState], Iterator[Example]],
        state: StageState,
    ) -> None:
        super().__init__(functools.partial(run, state))
        self._kind, self._sources, self._state = kind, sources, state

    def get_state(self) -> Position:
        """Returns the position."""
        # The stage comes first, since its snapshot waits for threads that are reading the sources.
        own = {name: _snapshot(value) for name, value in self._state.items()}
        sources = [source.get_state() for source in self._sources]
        return {"kind": self._kind, "held": own, "sources": sources}

    def set_state(self, state: Position) -> None:
        """Goes to a position that `get_state` of an equal stream returned."""
        kind = state.get("kind") if isinstance(state, dict) else None
        if kind != self._kind:
            raise ValueError(f"it was saved from {kind or 'another stream'}, not {self._kind}")
        _snapshot(list(self._state.values()))  # Waits for threads that are reading the sources.
        for source, position in zip(self._sources, state["sources"], strict=True):
            source.set_state(position)
        for name, value in state["held"].items():
            if isinstance(self._state[name], np.random.RandomState):
                self._state[name].set_state(value)
            else:
                self._state[name] = _snapshot(value)
        self._restart()


def _snapshot(value: Any) -> Any:
    """Returns a stage's variable as plain data, which does not change as the stage goes on."""
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, Future):
        return value.result()
    return [_snapshot(item) for item in value] if type(value) is list else value


def run_stateless(
    run: Callable[[Iterator[Example]], Iterator[Example]], stream: Stream
) -> Iterator[Example]:
    """Returns `run(iter(stream))`, with a position if the stream has one.

    Whenever `run` yields, it must have no example in hand, since none is saved.
    """
    source = iter(stream)
    return _StatelessStream(source, run) if has_position(source) else run(source)


def run_stateful(
    run: Callable[[Iterator[Example], StageState], Iterator[Example]],
    stream: Stream,
    *,
    kind: str,
    state: StageState,
) -> Iterator[Example]:
    """Returns `run(iter(stream), state)`, as a `StatefulStream` if the stream has a position."""
    source = iter(stream)
    if not has_position(source):
        return run(source, state)
    return StatefulStream(kind, [source], functools.partial(run, source), state)


def mapped(f: Callable[[Example], Example], stream: Stream) -> Iterator[Example]:
    """Like `map`, but keeps the position."""
    return run_stateless(lambda source: (f(x) for x in source), stream)


def filtered(is_kept: Callable[[Example], object], stream: Stream) -> Iterator[Example]:
    """Like `filter`, but keeps the position."""
    return run_stateless(lambda source: (x for x in source if is_kept(x)), stream)


def grouped(stream: Stream, size: int) -> Iterator[tuple[Example, ...]]:
    """Yields tuples of `size` consecutive examples, and keeps the position. It drops leftovers."""
    return run_stateless(lambda source: zip(*[source] * size, strict=False), stream)


def flat_mapped(f: Callable[[Example], Stream], stream: Stream) -> Iterator[Example]:
    """Yields from `f(example)` for each example, and keeps the position."""

    def run(source: Iterator[Example], state: StageState) -> Iterator[Example]:
        while True:
            while state["rest"]:
                yield state["rest"].pop()
            try:
                state["rest"] = list(f(next(source)))[::-1]
            except StopIteration:
                return

    return run_stateful(run, stream, kind="parts of examples", state={"rest": []})


def random_generator_for(source: Iterator[Example]) -> RandomGenerator:
    """Returns the generator from which a stage on `source` draws its random numbers.

    That is NumPy's global one, as in Trax. But a position must include the generator's state, so
    if the source has one, the stage gets a generator of its own, seeded from the global one.
    """
    if not has_position(source):
        return np.random
    return np.random.RandomState(np.random.PCG64(np.random.randint(2**31)))
