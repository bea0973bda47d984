"""Pipelines, and the stages that order examples.

A stage is a function from a stream of examples to another. An example is a tuple of arrays.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

from stackwise import fastmath
from stackwise.config import configurable
from stackwise.data.streams.positions import (
    Example,
    StageState,
    Stream,
    filtered,
    mapped,
    random_generator_for,
    run_stateful,
)

Stage: TypeAlias = Callable[..., Iterator[Example]]


def as_tuple(example: Example) -> tuple[Any, ...]:
    """Returns the arrays of an example, which may also be a list of them or a bare one."""
    return tuple(example) if isinstance(example, (tuple, list)) else (example,)


def Serial(*fns: Stage | Sequence[Stage]) -> Stage:
    """Chains stages. The first may be a source, which ignores its argument.

    >>> next(Serial(lambda _: iter([1]), lambda stream: (x + 1 for x in stream))())
    2
    """

    def pipeline(stream: Any = None) -> Any:
        for stage in fastmath.tree_flatten(fns):
            stream = stage(stream)
        return stream

    return pipeline


def shuffle(samples: Stream, queue_size: int) -> Iterator[Example]:
    """Shuffles within a moving window of `queue_size` examples. NumPy's global seed decides how."""
    if queue_size < 1:
        raise ValueError(f"queue_size must be at least 1; got {queue_size}.")

    def run(source: Iterator[Example], state: StageState) -> Iterator[Example]:
        queue, generator = state["queue"], state["generator"]
        for sample in source:
            queue.append(sample)
            if len(queue) > queue_size:
                i = generator.randint(queue_size)
                queue[i], queue[-1] = queue[-1], queue[i]
                yield queue.pop()
        if not state["is_emptying"]:  # The source has ended. Shuffle what is left, once.
            queue[:] = [queue[i] for i in generator.permutation(len(queue))[::-1]]
            state["is_emptying"] = True
        while queue:
            yield queue.pop()

    source = iter(samples)
    generator = random_generator_for(source)
    state: StageState = {"queue": [], "generator": generator, "is_emptying": False}
    return run_stateful(run, source, kind=f"a shuffle of {queue_size}", state=state)


@configurable("trax.data")
def Shuffle(queue_size: int = 1024) -> Stage:
    """The stage for `shuffle`."""
    return lambda stream: shuffle(stream, queue_size)


@configurable("trax.data")
def UniformlySeek(
    name: str | None = None,
    host_id: int | None = None,
    n_hosts: int | None = None,
    dataset_size: int | None = None,
) -> Stage:
    """Skips `dataset_size // n_hosts * host_id` examples, so that hosts start in different places.

    `name` is only a label.
    """
    n_to_skip = (dataset_size or 0) // (n_hosts or 1) * (host_id or 0)

    def run(source: Iterator[Example], state: StageState) -> Iterator[Example]:
        for example in source:
            if state["n_skipped"] < n_to_skip:
                state["n_skipped"] += 1
            else:
                yield example

    return lambda stream: run_stateful(run, stream, kind="a seek", state={"n_skipped": 0})


@configurable("trax.data")
def Prefetch(n_prefetch: int = 2) -> Stage:
    """Runs the earlier stages in a thread, `n_prefetch` examples ahead.

    Their errors reach the reader. If both they and the reader draw from a global random generator,
    a seed no longer fixes who gets which numbers.
    """
    if n_prefetch < 1:
        raise ValueError(f"n_prefetch must be at least 1; got {n_prefetch}.")

    def prefetch(stream: Stream) -> Iterator[Example]:
        worker = ThreadPoolExecutor(max_workers=1)  # Its thread ends once the stream is dropped.

        def run(source: Iterator[Example], state: StageState) -> Iterator[Example]:
            # Each entry is a list of one example, or a future of that. An empty list marks the end.
            ahead = state["ahead"]
            while True:
                while len(ahead) <= n_prefetch:
                    ahead.append(worker.submit(list, itertools.islice(source, 1)))
                entry = ahead.pop(0)
                if isinstance(entry, Future):
                    entry = entry.result()
                if not entry:
                    return
                yield entry[0]

        return run_stateful(run, stream, kind="a prefetch", state={"ahead": []})

    return prefetch


@configurable("trax.data")
def Map(f: Callable[[Example], Example]) -> Stage:
    """Replaces each example with `f(example)`. Unlike a generator, it keeps a stream's position."""
    return lambda stream: mapped(f, stream)


@configurable("trax.data")
def Filter(is_kept: Callable[[Example], bool]) -> Stage:
    """Keeps the examples for which `is_kept` is true, and the stream's position."""
    return lambda stream: filtered(is_kept, stream)
