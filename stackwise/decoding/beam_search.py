"""Beam search."""

from collections.abc import Sequence

import numpy as np

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.decoding.stepwise import StepwiseModel
from stackwise.fastmath.types import Array, Tree


def beam_search(
    model: Layer,
    inputs: Array = None,
    batch_size: int = 1,
    n_beams: int = 2,
    start_id: int = 0,
    eos_id: int = 1,
    max_length: int = 100,
    length_penalty: float = 1.0,
    accelerate: bool = True,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the `n_beams` best continuations, best first, each as `(ids, score)`.

    `ids` is `[batch_size, length]`, and `score`, `[batch_size]`, is the sum of log-probabilities.
    Each step keeps the sequences with the highest `score / length**length_penalty`. One that has
    had `eos_id` grows no further; that id counts towards its length, and zeros pad it to the
    longest in its batch. The other arguments are those of `autoregressive_sample_stream`.
    """
    if n_beams < 1:
        raise ValueError(f"n_beams must be at least 1; got {n_beams}.")
    decoder = StepwiseModel(model, inputs, batch_size, accelerate)
    rows = np.arange(batch_size)[:, None]
    states, next_inputs = [model.state], [decoder.first_ids(start_id)]
    ids = np.zeros((batch_size, 1, 0), np.int32)  # Like the next three, [batch, beam, ...].
    scores, lengths = np.zeros((batch_size, 1)), np.zeros((batch_size, 1), int)
    has_ended = np.zeros((batch_size, 1), bool)

    while ids.shape[-1] < max_length and not has_ended.all():
        logits, new_states = zip(*map(decoder.logits, next_inputs, states), strict=True)
        log_probs = np.stack(logits, axis=1).astype(np.float64)
        log_probs -= np.logaddexp.reduce(log_probs, axis=-1, keepdims=True)
        # The one way for an ended sequence to go on is padding, at no cost.
        log_probs[has_ended] = np.where(np.arange(log_probs.shape[-1]) == 0, 0.0, -np.inf)
        candidates, lengths = scores[..., None] + log_probs, lengths + ~has_ended

        ranked_scores = (candidates / lengths[..., None] ** float(length_penalty)).reshape(
            batch_size, -1
        )
        n_kept = min(n_beams, np.isfinite(ranked_scores).sum(axis=1).max())
        best = np.argsort(-ranked_scores, axis=1, kind="stable")[:, :n_kept]
        parents, tokens = np.divmod(best, log_probs.shape[-1])

        ids = np.concatenate([ids[rows, parents], tokens[..., None]], axis=-1, dtype=np.int32)
        scores, lengths = candidates[rows, parents, tokens], lengths[rows, parents]
        has_ended = has_ended[rows, parents] | (tokens == eos_id)
        states = [_state_by_row(new_states, column) for column in parents.T]
        next_inputs = [ids[:, beam, -1:] for beam in range(n_kept)]
    return [
        (ids[:, beam, : lengths[:, beam].max()], scores[:, beam].astype(np.float32))
        for beam in range(ids.shape[1])
    ]


def _state_by_row(states: Sequence[Tree], choices: np.ndarray) -> Tree:
    """Returns a state in which the caches of row `i` come from `states[choices[i]]`."""
    if (choices == choices[0]).all():
        return states[choices[0]]

    def choose(*leaves: Array) -> Array:
        shape = np.shape(leaves[0])
        if shape and shape[0] % len(choices) == 0:  # Heads may be merged into the batch axis.
            n = shape[0] // len(choices)
            parts = [leaves[beam][i * n : (i + 1) * n] for i, beam in enumerate(choices)]
            return fastmath.numpy.concatenate(parts)
        if not all(np.array_equal(leaves[0], leaf) for leaf in leaves[1:]):
            raise ValueError(
                f"The model has a cache of shape {shape}, whose first axis is not the batch. "
                "Search with batch_size=1."
            )
        return leaves[0]

    return fastmath.nested_map_multiarg(choose, *states)
