"""Pipelines, and the stages that order examples.

A stage is a function from a stream of examples to another. An example is a tuple of arrays.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from stackwise import fastmath
from stackwise.config import configurable

Example: TypeAlias = Any
Stream: TypeAlias = Iterable[Example]
Stage: TypeAlias = Callable[..., Iterator[Example]]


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
    """Shuffles within a moving window of `queue_size` examples, with NumPy's global generator."""
    if queue_size < 1:
        raise ValueError(f"queue_size must be at least 1; got {queue_size}.")
    samples = iter(samples)
    queue = list(itertools.islice(samples, queue_size))
    for sample in samples:
        i = np.random.randint(queue_size)
        yield queue[i]
        queue[i] = sample
    yield from (queue[i] for i in np.random.permutation(len(queue)))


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
    n_skipped = (dataset_size or 0) // (n_hosts or 1) * (host_id or 0)
    return lambda stream: itertools.islice(stream, n_skipped, None)


@configurable("trax.data")
def Prefetch(n_prefetch: int = 2) -> Stage:
    """Runs the earlier stages in a thread, `n_prefetch` examples ahead.

    Their errors reach the reader. If both they and the reader draw from a global random generator,
    a seed no longer fixes who gets which numbers.
    """
    if n_prefetch < 1:
        raise ValueError(f"n_prefetch must be at least 1; got {n_prefetch}.")

    def prefetch(stream: Stream) -> Iterator[Example]:
        examples, end = iter(stream), object()
        worker = ThreadPoolExecutor(max_workers=1)
        try:
            pending = collections.deque(
                worker.submit(next, examples, end) for _ in range(n_prefetch)
            )
            while (example := pending.popleft().result()) is not end:
                pending.append(worker.submit(next, examples, end))
                yield example
        finally:
            worker.shutdown(wait=False, cancel_futures=True)

    return prefetch
