"""`Parallel`, which mixes the examples of several sources in a fixed order."""

import inspect
import itertools
from collections.abc import Iterator, Sequence

from stackwise.data.stages.pipelines import Stage
from stackwise.data.streams.positions import Example, Held, Stream, Tracked, has_position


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
    given = [1] * len(sources) if counters is None or not len(counters) else list(counters)
    if len(given) != len(sources) or not any(given) or min(given) < 0:
        raise ValueError(
            f"Parallel needs sources, and a positive counter for each; got {len(sources)} "
            f"source(s) and the counters {given}."
        )
    unit = min(filter(None, given)) if reweight_by_minimum else 1
    if not reweight_by_minimum and any(counter % 1 for counter in given):
        raise ValueError(f"Give whole counters, or reweight_by_minimum=True; got {given}.")
    quotas = {i: int(counter / unit) for i, counter in enumerate(given) if counter}

    def run(streams: list[Iterator[Example]], held: Held) -> Iterator[Example]:
        while True:
            first = held["first"]
            order = (
                _gradual(quotas, use_remainders) if gradually_reweight else _in_turn(quotas, first)
            )
            for i in itertools.islice(order, held["n_taken"], None):
                try:
                    example = next(streams[i])
                except StopIteration:
                    return
                held.update(n_taken=held["n_taken"] + 1, last=i)
                yield example
            held.update(n_taken=0, first=held["last"] + 1)

    def mix(stream: Stream | None = None) -> Iterator[Example]:
        streams = [iter(_started(source, stream)) for source in sources]
        held = {"first": 0, "n_taken": 0, "last": 0}
        if not all(map(has_position, streams)):
            return run(streams, held)
        return Tracked(f"a mix of {quotas}", streams, lambda held: run(streams, held), held)

    return mix


def _started(source: Stage, stream: Stream | None) -> Stream:
    """Calls a source, which may be `lambda: ...` or `lambda _: ...` if there is no stream."""
    if stream is not None:
        return source(stream)
    try:
        inspect.signature(source).bind()
    except TypeError:
        return source(None)
    return source()


# A counter may be the size of a data set, so rounds are generated and never listed.


def _in_turn(quotas: dict[int, int], first: int) -> Iterator[int]:
    turns = sorted(quotas, key=lambda i: (i < first, i))
    return (i for n in range(max(quotas.values())) for i in turns if n < quotas[i])


def _gradual(quotas: dict[int, int], use_remainders: bool) -> Iterator[int]:
    def spread(rarest: int, *others: int) -> Iterator[int]:
        yield rarest
        for _ in range(quotas[others[0]] // quotas[rarest] if others else 0):
            yield from spread(*others)

    rarest_first = sorted(quotas, key=quotas.__getitem__)
    remaining = dict(quotas)
    for i in spread(*rarest_first):
        yield i
        remaining[i] -= 1
    for i in rarest_first if use_remainders else ():
        yield from itertools.repeat(i, remaining[i])
