"""Trax's functions for sampling, which call the model once for each position."""

import functools
import itertools
import warnings
from collections.abc import Iterator

import numpy as np

from stackwise.base import Layer
from stackwise.base.compiled import problems
from stackwise.base.compiled.cache import compiled
from stackwise.base.modes import mode_of, state_is_a_cache
from stackwise.base.paths import walk
from stackwise.base.stack import as_items
from stackwise.fastmath.types import Array, Tree
from stackwise.layers import logsoftmax_sample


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
    decoder, state = StepwiseModel(model, inputs, batch_size, accelerate, eval_mode), model.state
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


class StepwiseModel:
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
        modes = {mode_of(p.layer) for p in walk(model) if state_is_a_cache(p.layer)}
        if not eval_mode and "predict" not in modes and modes & {"train", "eval"}:
            warnings.warn(
                "The model is not in predict mode, so it forgets each token at once. Decode with "
                "`model.with_mode('predict')`, or pass `eval_mode=True` if it has no such mode.",
                stacklevel=3,
            )
        self._source = inputs if model.n_in > 1 else None
        has_prompt = inputs is not None and self._source is None
        self.prompt = np.asarray(inputs if has_prompt else np.zeros((batch_size, 0)), np.int32)
        self._model, self._weights, self._rng = model, model.weights, model.rng
        self._forward = compiled(_call, model) if accelerate else functools.partial(_call, model)
        self._warned: set[str] = set()

    def first_ids(self, start_id: int) -> np.ndarray:
        """Returns what a model in predict mode gets first: `start_id`, and then the prompt."""
        return np.pad(self.prompt, [(0, 0), (1, 0)], constant_values=start_id)

    def logits(self, ids: np.ndarray, state: Tree, position: int = -1) -> tuple[np.ndarray, Tree]:
        """Returns the outputs `[batch, n_ids]` at one position, and the new state."""
        inputs = ids if self._source is None else (self._source, ids)
        (outputs, new_state), counts = self._forward(inputs, self._weights, state, self._rng)
        problems.warn(counts, self._warned)
        logits = np.asarray(as_items(outputs)[0])[:, position]
        if np.isnan(logits).any():
            # Uncompiled, a layer can say what is wrong.
            self._model.pure_fn(inputs, self._weights, state, self._rng)
            raise ValueError("The model gives NaN, so there is nothing to decode.")
        return logits, new_state


def _call(model: Layer, *arguments: Tree) -> tuple[Tree, problems.Counts]:
    return problems.counted(model.pure_fn)(*arguments)
