"""Decoding from autoregressive models: Trax's functions, step by step, and `generate`."""

import itertools
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.paths import walk
from stackwise.base.stack import as_items
from stackwise.fastmath.types import Array, Tree
from stackwise.layers import logsoftmax_sample
from stackwise.supervised.compiled import compiled
from stackwise.supervised.generation import generate, generate_stream

__all__ = [
    "autoregressive_sample",
    "autoregressive_sample_stream",
    "beam_search",
    "generate",
    "generate_stream",
]


def autoregressive_sample_stream(
    model: Layer,
    inputs: Array = None,
    batch_size: int = 1,
    temperature: float = 1.0,
    start_id: int = 0,
    accelerate: bool = True,
    eval_mode: bool = False,
    eval_min_length: int = 1,
) -> Iterator[np.ndarray]:
    """Yields the next ids `[batch_size]`, for ever, drawn with NumPy's global generator.

    Decoding starts from the model's state and does not change it, so it can be repeated.

    Args:
        model: A model in predict mode whose first output is logits or log-probabilities.
        inputs: Ids `[batch_size, length]`: the prompt, or the source if the model takes two inputs.
        batch_size: The number of sequences.
        temperature: 0 takes the likeliest id, and 1 samples from the model's distribution.
        start_id: The id that comes before every sequence.
        accelerate: Whether to compile the model.
        eval_mode: Whether the model is in eval mode instead. It then gets the whole sequence on
            every step, padded to a power of two.
        eval_min_length: The least length of that padded sequence.
    """
    decoder, state = _Decoder(model, inputs, batch_size, accelerate, eval_mode), model.state
    ids = decoder.prompt if eval_mode else decoder.first_ids(start_id)
    while True:
        if eval_mode:
            length = ids.shape[1]
            padded_length = max(eval_min_length, 1 << length.bit_length())
            padded = np.pad(ids, [(0, 0), (0, padded_length - length)])
            logits, _ = decoder.logits(padded, state, length)
        else:
            logits, state = decoder.logits(ids, state)
        sample = logsoftmax_sample(logits, temperature).astype(np.int32)
        yield sample
        ids = np.concatenate([ids, sample[:, None]], axis=1) if eval_mode else sample[:, None]


def autoregressive_sample(
    model: Layer,
    inputs: Array = None,
    batch_size: int = 1,
    temperature: float = 1.0,
    start_id: int = 0,
    eos_id: int = 1,
    max_length: int = 100,
    accelerate: bool = True,
    eval_mode: bool = False,
    eval_min_length: int = 1,
) -> np.ndarray:
    """Returns new ids `[batch_size, length]`; see `autoregressive_sample_stream`.

    It stops at `max_length`, or once every row has had an `eos_id`. That id is kept, and rows that
    had it early go on.
    """
    stream = autoregressive_sample_stream(
        model, inputs, batch_size, temperature, start_id, accelerate, eval_mode, eval_min_length
    )
    columns, has_ended = [], np.zeros(batch_size, bool)
    for sample in itertools.islice(stream, max_length):
        columns.append(sample)
        has_ended |= sample == eos_id
        if has_ended.all():
            break
    return np.array(columns, np.int32).reshape(-1, batch_size).T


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
    decoder = _Decoder(model, inputs, batch_size, accelerate)
    rows = np.arange(batch_size)[:, None]
    states, fed = [model.state], [decoder.first_ids(start_id)]
    ids = np.zeros((batch_size, 1, 0), np.int32)  # Like the next three, [batch, beam, ...].
    scores, lengths = np.zeros((batch_size, 1)), np.zeros((batch_size, 1), int)
    has_ended = np.zeros((batch_size, 1), bool)

    while ids.shape[-1] < max_length and not has_ended.all():
        logits, new_states = zip(*map(decoder.logits, fed, states), strict=True)
        log_probs = np.stack(logits, axis=1).astype(np.float64)
        log_probs -= np.logaddexp.reduce(log_probs, axis=-1, keepdims=True)
        # The one way for an ended sequence to go on is padding, at no cost.
        log_probs[has_ended] = np.where(np.arange(log_probs.shape[-1]) == 0, 0.0, -np.inf)
        candidates, lengths = scores[..., None] + log_probs, lengths + ~has_ended

        merits = (candidates / lengths[..., None] ** float(length_penalty)).reshape(batch_size, -1)
        n_kept = min(n_beams, np.isfinite(merits).sum(axis=1).max())
        best = np.argsort(-merits, axis=1, kind="stable")[:, :n_kept]
        parents, tokens = np.divmod(best, log_probs.shape[-1])

        ids = np.concatenate([ids[rows, parents], tokens[..., None]], axis=-1, dtype=np.int32)
        scores, lengths = candidates[rows, parents, tokens], lengths[rows, parents]
        has_ended = has_ended[rows, parents] | (tokens == eos_id)
        states = [_state_by_row(new_states, column) for column in parents.T]
        fed = [ids[:, beam, -1:] for beam in range(n_kept)]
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


class _Decoder:
    """Calls a model on ids, after the source if it takes one, and never changes its state."""

    def __init__(
        self,
        model: Layer,
        inputs: Array,
        batch_size: int,
        accelerate: bool,
        eval_mode: bool = False,
    ) -> None:
        if inputs is not None and (np.ndim(inputs) != 2 or len(inputs) != batch_size):
            raise ValueError(
                f"inputs must be [batch_size={batch_size}, length]; got {np.shape(inputs)}. Add a "
                "batch axis, or pass the matching `batch_size`."
            )
        modes = {vars(p.layer).get("mode") for p in walk(model) if p.layer._state_is_a_cache()}
        if not eval_mode and "predict" not in modes and modes & {"train", "eval"}:
            warnings.warn(
                "The model is not in predict mode, so it forgets each token at once. Decode with "
                "`model.with_mode('predict')`.",
                stacklevel=3,
            )
        self._source = inputs if model.n_in > 1 else None
        has_prompt = inputs is not None and self._source is None
        self.prompt = np.asarray(inputs if has_prompt else np.zeros((batch_size, 0)), np.int32)
        self._model, self._weights, self._rng = model, model.weights, model.rng
        self._forward = compiled(type(model).pure_fn, model) if accelerate else model.pure_fn

    def first_ids(self, start_id: int) -> np.ndarray:
        """Returns what a model in predict mode gets first: `start_id`, and then the prompt."""
        return np.pad(self.prompt, [(0, 0), (1, 0)], constant_values=start_id)

    def logits(self, ids: np.ndarray, state: Tree, position: int = -1) -> tuple[np.ndarray, Tree]:
        """Returns the outputs `[batch, n_ids]` at one position, and the new state."""
        inputs = ids if self._source is None else (self._source, ids)
        outputs, new_state = self._forward(inputs, self._weights, state, self._rng)
        logits = np.asarray(as_items(outputs)[0])[:, position]
        if np.isnan(logits).any():
            # Uncompiled, a layer can say what is wrong.
            self._model.pure_fn(inputs, self._weights, state, self._rng)
            raise ValueError("The model gives NaN, so there is nothing to decode.")
        return logits, new_state
