"""Samples text from a language model, whose tokens are bytes or those of a tokenizer."""

import codecs
import contextlib
import itertools
import logging
import re
import warnings
from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.paths import position_limit, predicts_next_token
from stackwise.data.bpe import Tokenizer
from stackwise.decoding.checks import logits_after, why_predict_mode_differs
from stackwise.decoding.generation import generate, generate_stream
from stackwise.errors import LayerError, ModeWarning
from stackwise.fastmath.sampling import draw_ids
from stackwise.models.next_token import config_of, sampling_of, start_id_of, stop_ids_of

_N_BYTE_VALUES = 256
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # These would upset a terminal.


class Sampling(TypedDict):
    """How tokens are drawn; see `generate`."""

    temperature: float
    top_k: int | None
    top_p: float | None


def sampling_for(
    model: Layer, temperature: float | None, top_k: int | None, top_p: float | None
) -> Sampling:
    """Returns the options, with the model's own recommendation for each that is None."""
    own = sampling_of(model)
    return Sampling(
        temperature=own.get("temperature", 0.8) if temperature is None else temperature,
        top_k=own.get("top_k") if top_k is None else top_k,
        top_p=own.get("top_p") if top_p is None else top_p,
    )


def sample_text(
    model: Layer,
    prompt: str,
    n_tokens: int,
    temperature: float | None,
    seed: int | None,
    *,
    tokenizer: Tokenizer | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Iterator[str]:
    """Returns the pieces of text, as they come, with which an eval model continues `prompt`.

    For a `temperature`, `top_k` or `top_p` of None, it takes what a pretrained model's
    `generation_config.json` recommends; or else 0.8, and no limits.
    """
    if n_tokens < 0:
        raise ValueError(f"The number of tokens must be at least 0; got {n_tokens}.")
    options = sampling_for(model, temperature, top_k, top_p)
    if tokenizer is None:
        ids = list(prompt.encode(errors="surrogateescape"))
    else:
        ids = tokenizer.encode(prompt).ids
    if predicts_next_token(model):
        first, limit = ids or [start_id_of(model)], position_limit(model)
        is_pretrained = bool(config_of(model))  # Its texts have a start and an end.
        if is_pretrained or limit is None or len(first) + n_tokens - 1 <= limit:
            new_ids = _until_the_end(model, first, n_tokens, seed, options)
        else:
            new_ids = _in_windows(model, first[:], n_tokens, limit + 1, seed, options)
    else:
        length = _context_length(model, tokenizer.get_vocab_size() if tokenizer else None)
        new_ids = _in_windows(model, ids[:], n_tokens, length, seed, options)
    if tokenizer is None:
        pieces: Iterator[str] = codecs.iterdecode(map(bytes, new_ids), "utf-8", errors="replace")
    else:
        pieces = decoded_pieces(tokenizer, ids, new_ids)
    return (_CONTROL_CHARACTER.sub("\ufffd", piece) for piece in pieces)


def decoded_pieces(
    tokenizer: Tokenizer, ids: list[int], new_ids: Iterator[list[int]]
) -> Iterator[str]:
    """Decodes all the ids each time, since a token's text may depend on its neighbours."""
    text = tokenizer.decode(ids)
    n_shown = len(text)
    for more in new_ids:
        text = tokenizer.decode(ids := ids + more)
        whole_characters = text.rstrip("\ufffd")
        yield whole_characters[n_shown:]
        n_shown = max(n_shown, len(whole_characters))
    yield text[n_shown:]


def _until_the_end(
    model: Layer, ids: list[int], n_tokens: int, seed: int | None, options: Sampling
) -> Iterator[list[int]]:
    """Stops at the ids that end a pretrained model's texts."""
    ends = stop_ids_of(model)
    stream = generate_stream(model, [ids], max_new_tokens=n_tokens, seed=seed, **options)
    return itertools.takewhile(lambda new: new[0] not in ends, (new.tolist() for new in stream))


def _in_windows(
    model: Layer,
    ids: list[int],
    n_tokens: int,
    length: int,
    seed: int | None,
    options: Sampling,
) -> Iterator[list[int]]:
    """The model never sees more positions than it was trained on, so the text can be any length."""
    generator, end = np.random.default_rng(seed), len(ids) + n_tokens

    def fill_window() -> list[int]:
        """Continues to the window's end. A full one starts again from its last three quarters."""
        context = ids if len(ids) < length else ids[len(ids) - length * 3 // 4 :]
        # Even if fewer are missing, since each number would be compiled.
        n_new, seed = min(length - len(context), n_tokens), int(generator.integers(2**31))
        with _without_mode_warnings():
            new = generate(model, [context], max_new_tokens=n_new, seed=seed, **options)
        return list(new[0].tolist())

    def slide_window() -> list[int]:
        """Draws one id from a whole forward pass, which needs no caches."""
        logits = logits_after(model, ids[max(0, len(ids) - length + 1) :], length)
        if np.isnan(logits).any():
            raise ValueError("The model gives NaN. Train it again with a lower learning rate.")
        if not options["temperature"]:
            return [int(np.argmax(logits))]
        with fastmath.use_backend("numpy"):
            return [int(draw_ids(logits, 1 - generator.random(len(logits)), **options))]

    can_fill = predicts_next_token(model) or (length > 1 and _can_predict(model, length))
    more_ids = fill_window if can_fill else slide_window
    while len(ids) < end:
        new_ids = more_ids()[: end - len(ids)]
        ids.extend(new_ids)
        yield new_ids


def _can_predict(model: Layer, length: int) -> bool:
    """Tells whether the model gives the same logits step by step as in a whole forward pass."""
    try:
        with _without_mode_warnings():
            problem = why_predict_mode_differs(model, length)
    except (LayerError, ValueError) as error:  # Some layers work only on windows of one length.
        problem = str(error)
    if problem:
        logging.getLogger("stackwise").info("Each token takes a whole forward pass. %s", problem)
    return problem is None


@contextlib.contextmanager
def _without_mode_warnings() -> Iterator[None]:
    """Hides what `with_mode` suspects, since `_can_predict` finds out."""
    with warnings.catch_warnings(action="ignore", category=ModeWarning):
        yield


def _context_length(model: Layer, n_ids: int | None) -> int:
    inputs = model.init_signature
    outputs = model.output_signature(inputs)
    are_ids = isinstance(inputs, shapes.ShapeDtype) and np.issubdtype(inputs.dtype, np.integer)
    *leading, n_logits = getattr(outputs, "shape", None) or [0]
    # A small text gives a tokenizer fewer ids than were asked for.
    has_the_ids = n_logits >= n_ids if n_ids else n_logits == _N_BYTE_VALUES
    if not (are_ids and has_the_ids and leading == list(inputs.shape[:2])):
        raise ValueError(
            f"Sampling text takes a {'' if n_ids else 'byte-level '}language model, from ids "
            f"[batch, length] to logits [batch, length, {n_ids or _N_BYTE_VALUES}]. This model "
            f"maps {shapes.describe(inputs)} to {shapes.describe(outputs)}."
        )
    return int(inputs.shape[1])
