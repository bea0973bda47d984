"""Stages that turn sequences of ids into examples for language models."""

import numpy as np

from stackwise.config import configurable
from stackwise.data.stages.pipelines import Stage, as_tuple
from stackwise.data.streams.positions import Example, Stream, flat_mapped, mapped


@configurable("trax.data")
def ConcatenateToLMInput(pad_to_length: int | None = None) -> Stage:
    """Turns `(prompt, answer)` into `(ids, ids, weights)`, with weight 1 on the answer only.

    A single array becomes `(ids, ids)`. With `pad_to_length`, the arrays are padded with zeros.
    """

    def padded(ids: np.ndarray) -> np.ndarray:
        if pad_to_length is None:
            return ids
        if len(ids) > pad_to_length:
            raise ValueError(
                f"An example of {len(ids)} ids is longer than pad_to_length={pad_to_length}. "
                "Use `FilterByLength` first."
            )
        return np.pad(ids, (0, pad_to_length - len(ids)))

    def concatenate(example: Example) -> Example:
        parts = as_tuple(example)
        if len(parts) > 2:
            raise ValueError(f"Examples must be (prompt, answer); got {len(parts)} arrays.")
        ids = padded(np.concatenate(parts))
        if len(parts) == 1:
            return ids, ids
        return ids, ids, padded(np.concatenate([np.zeros_like(parts[0]), np.ones_like(parts[1])]))

    return lambda stream: mapped(concatenate, stream)


@configurable("trax.data")
def PrefixLM(input_length: int = 128, output_length: int = 512) -> Stage:
    """Cuts each sequence into consecutive `(inputs, targets)` pairs of the given lengths.

    The last pair may have shorter targets. A remainder that leaves none is dropped.
    """
    total = input_length + output_length

    def pairs(ids: np.ndarray) -> Stream:
        for start in range(0, len(ids) - input_length, total):
            yield ids[start : start + input_length], ids[start + input_length : start + total]

    return lambda stream: flat_mapped(pairs, stream)


@configurable("trax.data")
def generate_sequential_chunks(max_length: int | None = None) -> Stage:
    """Cuts each sequence into consecutive chunks of at most `max_length` ids."""
    if not max_length or max_length < 1:
        raise ValueError(f"max_length must be at least 1; got {max_length}.")

    def chunks(ids: np.ndarray) -> Stream:
        return (ids[start : start + max_length] for start in range(0, len(ids), max_length))

    return lambda stream: flat_mapped(chunks, stream)
