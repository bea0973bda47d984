"""Sampling from autoregressive models, one token at a time."""

import itertools
import warnings
from collections.abc import Iterator

import numpy as np

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.paths import walk
from stackwise.base.stack import as_items
from stackwise.fastmath.types import Array, Tree
from stackwise.layers import logsoftmax_sample

__all__ = ["autoregressive_sample", "autoregressive_sample_stream"]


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
            stacklevel=2,
        )
    has_source = inputs is not None and model.n_in > 1
    ids = np.full((batch_size, 0 if eval_mode else 1), start_id, np.int32)
    if inputs is not None and not has_source:
        ids = np.concatenate([ids, np.asarray(inputs, np.int32)], axis=1)

    weights, state, rng = model.weights, model.state, model.rng
    forward = fastmath.jit(model.pure_fn) if accelerate else model.pure_fn

    def logits_at(position: int, ids: np.ndarray) -> tuple[np.ndarray, Tree]:
        arguments = ((inputs, ids) if has_source else ids, weights, state, rng)
        outputs, new_state = forward(*arguments)
        logits = np.asarray(as_items(outputs)[0])[:, position]
        if np.isnan(logits).any():
            model.pure_fn(*arguments)  # Uncompiled, a layer can say what is wrong.
            raise ValueError("The model gives NaN, so there is nothing to sample from.")
        return logits, new_state

    while True:
        if eval_mode:
            length = ids.shape[1]
            padded_length = max(eval_min_length, 1 << length.bit_length())
            logits, _ = logits_at(length, np.pad(ids, [(0, 0), (0, padded_length - length)]))
        else:
            logits, state = logits_at(-1, ids)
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
