"""Sources of examples: what can be indexed, and any iterable."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stackwise import fastmath
from stackwise.config import configurable
from stackwise.data.stages.pipelines import Stage
from stackwise.data.streams.orders import permutation, seed_or_random
from stackwise.data.streams.positions import (
    Example,
    StageState,
    StatefulStream,
    has_position,
    mapped,
)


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
    first, stride = 0, 1
    if per_process:
        first, stride = fastmath.process_index(), fastmath.process_count()
    if len(examples) < stride:
        raise ValueError(f"FromSequence needs at least {stride} example(s); got {len(examples)}.")

    def source(_: object = None) -> Iterator[Example]:
        return cycled(examples, int(seed_or_random(seed)) if shuffle else None, first, stride)

    return source


@configurable("trax.data")
def FromIterable(items: Iterable[Any], columns: Sequence[str] | None = None) -> Stage:
    """Returns a source that repeats examples or batches for ever, as tuples of NumPy's arrays.

    So it takes PyTorch's loaders, Hugging Face's data sets and Grain's. It reads them as it goes.
    An iterator with `get_state` and `set_state` keeps its position, and must repeat by itself.
    Where a loader, its samplers or its data set have `set_epoch`, they are told of each pass; see
    `in_epochs`.

    Args:
        items: Tuples, lists or dicts. Strings in them stay as they are.
        columns: The keys to take from dicts; by default all.

    >>> next(FromIterable([{"x": [1, 2], "id": 7, "y": "cat"}], ["x", "y"])())
    (array([1, 2]), 'cat')
    """

    def as_example(item: Any) -> Example:
        if isinstance(item, Mapping):
            if missing := [name for name in columns or () if name not in item]:
                raise ValueError(f"There is no column {missing[0]!r} among {list(item)}.")
            item = [item[name] for name in columns or item]
        if isinstance(item, (tuple, list)):
            return tuple(map(_as_array, item))
        return _as_array(item)

    def repeated(iterator: Iterator[Any]) -> Iterator[Any]:
        # An empty pass ends the stream: `items` is empty, or can be read only once.
        while first := list(itertools.islice(iterator, 1)):
            yield from itertools.chain(first, iterator)
            iterator = iter(items)

    def source(_: object = None) -> Iterator[Example]:
        if takes_epochs(items):
            return mapped(as_example, in_epochs(items))
        iterator = iter(items)
        return mapped(as_example, iterator if has_position(iterator) else repeated(iterator))

    return source


def takes_epochs(loader: object) -> bool:
    """Tells whether a loader or a part of it has `set_epoch`, and it has no position of its own."""
    return not has_position(loader) and bool(_parts_with_epochs(loader))


def in_epochs(loader: Iterable[Example]) -> Iterator[Example]:
    """Repeats a loader, and calls `set_epoch` before each pass, with 0 for the first.

    Its position is the epoch and the place in it. Going there reads that epoch's start again.
    """

    def run(state: StageState) -> Iterator[Example]:
        while True:
            for part in _parts_with_epochs(loader):
                part.set_epoch(state["epoch"])
            for item in itertools.islice(loader, state["index"], None):
                state["index"] += 1
                yield item
            if not state["index"]:  # The loader is empty, or can be read only once.
                return
            state.update(epoch=state["epoch"] + 1, index=0)

    kind = f"epochs of {operator.length_hint(loader) or 'unknown length'}"
    return StatefulStream(kind, [], run, {"epoch": 0, "index": 0})


def _parts_with_epochs(loader: object) -> list[Any]:
    """Follows the attributes in which PyTorch's loaders and wrappers keep their parts."""
    parts = [loader]
    for part in parts:
        for name in ("sampler", "batch_sampler", "dataset"):
            inner = getattr(part, name, None)
            if inner is not None and not any(inner is known for known in parts):
                parts.append(inner)
    return [part for part in parts if callable(getattr(part, "set_epoch", None))]


def _as_array(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_array(x) for key, x in value.items()}
    if isinstance(value, (tuple, list)) and any(hasattr(x, "numpy") for x in value):
        raise ValueError(
            "An item holds a list of tensors, whose batch axis is unclear; PyTorch's loaders make "
            "those of lists. Let the data set give arrays or tensors instead."
        )
    return value if isinstance(value, str) else np.asarray(value)


def cycled(
    examples: Sequence[Example], seed: int | None = None, first: int = 0, stride: int = 1
) -> Iterator[Example]:
    """Repeats `examples[first::stride]`, each time in a new order if there is a seed."""

    def run(state: StageState) -> Iterator[Example]:
        while indices := range(first, len(examples), stride):
            order: Sequence[int] = range(len(indices))
            if state["seed"] is not None:
                order = permutation(len(indices), state["seed"], state["pass"])
            for i in range(state["index"], len(indices)):
                example = examples[indices[order[i]]]
                state["index"] = i + 1
                yield example
            state.update({"pass": state["pass"] + 1, "index": 0})

    shuffled = "" if seed is None else ", shuffled"
    kind = f"a sequence of {len(examples)}{shuffled}, in {stride} part(s)"
    return StatefulStream(kind, [], run, {"seed": seed, "pass": 0, "index": 0})
