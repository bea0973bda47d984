"""`Parallel`, which mixes the examples of several sources in a fixed order."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence

from stackwise.data.stages.pipelines import Stage
from stackwise.data.streams.positions import (
    Example,
    StageState,
    StatefulStream,
    Stream,
    has_position,
)
from stackwise.errors import ArgumentError


def Parallel(
    fns: Sequence[Stage] | None = None,
    counters: Sequence[int] | None = None,
    reweight_by_minimum: bool = False,
    gradually_reweight: bool = False,
    use_remainders: bool = False,
) -> Stage:
    """Takes examples from several sources, round after round, until one of them ends.

    With the counters `(2, 4, 9)`, the first round takes from the sources a, b and c in this order:

        by default             abcabcbcbcccccc
        reweight_by_minimum    abcbccc
        gradually_reweight     abccbcc
        and use_remainders     abccbccabbccccc

    Args:
        fns: The sources.
        counters: How many examples each source gives per round; by default one.
        reweight_by_minimum: Whether to divide the counters by the smallest, rounding down.
        gradually_reweight: Whether to spread the sources evenly. A round has one example of the
            rarest source, and each example is followed by `larger // smaller` rounds of the
            sources with larger counters.
        use_remainders: Whether such a round ends with all that the counters still allow.
    """
    sources = list(fns or ())
    if counters is None or len(counters) == 0:
        counters = [1] * len(sources)
    quotas = _quotas(list(counters), len(sources), reweight_by_minimum)

    def run(streams: Sequence[Iterator[Example]], state: StageState) -> Iterator[Example]:
        while True:
            if gradually_reweight:
                order = _gradual_round(quotas, use_remainders)
            else:
                order = _round_in_turns(quotas, state["first"])
            for i in itertools.islice(order, state["n_taken"], None):
                try:
                    example = next(streams[i])
                except StopIteration:
                    return
                state.update(n_taken=state["n_taken"] + 1, last=i)
                yield example
            state.update(n_taken=0, first=state["last"] + 1)

    def mix(stream: Stream | None = None) -> Iterator[Example]:
        streams = [iter(_start(source, stream)) for source in sources]
        # The source that opens this round, the round's examples so far, and the latest source.
        state = {"first": 0, "n_taken": 0, "last": 0}
        resumable = [x for x in streams if has_position(x)]
        if len(resumable) < len(streams):
            return run(streams, state)
        kind = f"a mix of {quotas}"
        return StatefulStream(kind, resumable, functools.partial(run, streams), state)

    return mix


def _quotas(counters: list[int], n_sources: int, reweight_by_minimum: bool) -> dict[int, int]:
    """Returns the examples per round of each source that gives any, by the source's index."""
    if len(counters) != n_sources or not any(counters) or min(counters) < 0:
        raise ArgumentError(
            f"Parallel needs sources, and a positive counter for each; got {n_sources} "
            f"source(s) and the counters {counters}."
        )
    if not reweight_by_minimum and any(counter % 1 for counter in counters):
        raise ValueError(f"Give whole counters, or reweight_by_minimum=True; got {counters}.")
    unit = min(filter(None, counters)) if reweight_by_minimum else 1
    return {i: int(counter / unit) for i, counter in enumerate(counters) if counter}


def _start(source: Stage, stream: Stream | None) -> Stream:
    """Calls a source, which may be `lambda: ...` or `lambda _: ...` if there is no stream."""
    if stream is None and not _needs_an_argument(source):
        return source()
    return source(stream)


def _needs_an_argument(source: Stage) -> bool:
    return any(
        p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        for p in inspect.signature(source).parameters.values()
    )


# A round is a sequence of sources' indices. A counter may be the size of a data set, so rounds are
# generated and never listed.


def _round_in_turns(quotas: dict[int, int], first: int) -> Iterator[int]:
    turns = sorted(quotas, key=lambda i: (i < first, i))
    return (i for n in range(max(quotas.values())) for i in turns if n < quotas[i])


def _gradual_round(quotas: dict[int, int], use_remainders: bool) -> Iterator[int]:
    def spread(rarest: int, *others: int) -> Iterator[int]:
        yield rarest
        if others:
            for _ in range(quotas[others[0]] // quotas[rarest]):
                yield from spread(*others)

    rarest_first = sorted(quotas, key=quotas.__getitem__)
    remaining = dict(quotas)
    for i in spread(*rarest_first):
        yield i
        remaining[i] -= 1
    if use_remainders:
        for i in rarest_first:
            yield from itertools.repeat(i, remaining[i])
