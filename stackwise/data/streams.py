"""Pipelines, and the stages that order and mix examples.

A stage is a function from a stream of examples to another. An example is a tuple of arrays.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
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


def Parallel(
    fns: Sequence[Stage] | None = None,
    counters: Sequence[int] | None = None,
    reweight_by_minimum: bool = False,
) -> Stage:
    """Takes examples from several sources in turn, until one of them ends.

    Args:
        fns: The sources.
        counters: How many examples each source gives per round; by default one.
        reweight_by_minimum: Whether to divide the counters by the smallest, rounding down.
    """
    sources = list(fns or ())
    quotas = [1] * len(sources) if counters is None else list(counters)
    if not sources or len(quotas) != len(sources) or min(quotas) < 1:
        raise ValueError(
            f"Parallel needs sources, and a positive counter for each; got {len(sources)} "
            f"source(s) and the counters {quotas}."
        )
    if reweight_by_minimum:
        quotas = [quota // min(quotas) for quota in quotas]

    def mix(stream: Stream | None = None) -> Iterator[Example]:
        streams, remaining = [iter(source(stream)) for source in sources], list(quotas)
        for i in itertools.cycle(range(len(streams))):
            if remaining[i]:
                try:
                    yield next(streams[i])
                except StopIteration:
                    return
                remaining[i] -= 1
                remaining = remaining if any(remaining) else list(quotas)

    return mix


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
