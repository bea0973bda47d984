"""A source of examples that can be indexed."""

from collections.abc import Iterator, Sequence

import numpy as np

from stackwise import fastmath
from stackwise.config import configurable
from stackwise.data.positions import Example, Held, Tracked
from stackwise.data.streams import Stage


@configurable("trax.data")
def FromSequence(
    examples: Sequence[Example],
    *,
    shuffle: bool = True,
    seed: int | None = None,
    per_process: bool = False,
) -> Stage:
    """Returns a source that repeats `examples` for ever, and that a checkpoint can resume.

    Args:
        examples: Anything with a length and indices, such as a list or a memory-mapped array.
        shuffle: Whether each pass has a new random order.
        seed: Decides the orders; by default it comes from NumPy's global generator.
        per_process: Whether process `i` of `n` reads only the examples `i, i + n, i + 2n...`.

    >>> stream = FromSequence("abc", shuffle=False)()
    >>> [next(stream) for _ in range(4)]
    ['a', 'b', 'c', 'a']
    """
    first, stride = (fastmath.process_index(), fastmath.process_count()) if per_process else (0, 1)
    if len(examples) < stride:
        raise ValueError(f"FromSequence needs at least {stride} example(s); got {len(examples)}.")

    def source(_: object = None) -> Iterator[Example]:
        own_seed = (np.random.randint(2**31) if seed is None else int(seed)) if shuffle else None
        return cycled(examples, own_seed, first, stride)

    return source


def cycled(
    examples: Sequence[Example], seed: int | None = None, first: int = 0, stride: int = 1
) -> Iterator[Example]:
    """Repeats `examples[first::stride]`, each time in a new order if there is a seed."""

    def run(held: Held) -> Iterator[Example]:
        while order := range(first, len(examples), stride):
            is_shuffled = held["seed"] is not None
            if is_shuffled:
                places = np.random.default_rng([held["seed"], held["pass"]]).permutation(len(order))
            for i in range(held["index"], len(order)):
                example = examples[order[places[i] if is_shuffled else i]]
                held["index"] = i + 1
                yield example
            held.update({"pass": held["pass"] + 1, "index": 0})

    kind = (
        f"a sequence of {len(examples)}{'' if seed is None else ', shuffled'}, in {stride} part(s)"
    )
    return Tracked(kind, [], run, {"seed": seed, "pass": 0, "index": 0})
