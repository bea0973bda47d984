"""Samples text from a language model, whose tokens are bytes or those of a tokenizer."""

import codecs
import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from stackwise import shapes
from stackwise.base import Layer
from stackwise.distributed import to_host
from stackwise.errors import LayerError
from stackwise.models.next_token import config_of, predicts_next_token
from stackwise.supervised.compiled import compiled
from stackwise.supervised.decoding_loop import likeliest
from stackwise.supervised.generation import generate, generate_stream
from stackwise.supervised.trials import arrays_of, differ, run_check, stepwise_logits, trial_ids

_N_BYTE_VALUES = 256
_ROUNDING = 1e-3  # Strict, as a model that fails the trial is only sampled more slowly.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # These would upset a terminal.


def sample_text(
    model: Layer,
    prompt: str,
    n_tokens: int,
    temperature: float,
    seed: int | None,
    *,
    tokenizer: Any = None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Iterator[str]:
    """Returns the pieces of text, as they come, with which an eval model continues `prompt`."""
    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    if tokenizer is None:
        ids = list(prompt.encode(errors="surrogateescape"))
    else:
        ids = tokenizer.encode(prompt).ids
    if predicts_next_token(model):
        new_ids = _until_the_end(model, ids, n_tokens, seed, options)
    else:
        length = _context_length(model, tokenizer.get_vocab_size() if tokenizer else None)
        new_ids = _in_windows(model, ids[:], n_tokens, length, seed, options)
    if tokenizer is None:
        pieces: Iterator[str] = codecs.iterdecode(map(bytes, new_ids), "utf-8", errors="replace")
    else:
        pieces = _decoded(tokenizer, ids, new_ids)
    return (_CONTROL_CHARACTER.sub("\ufffd", piece) for piece in pieces)


def _decoded(tokenizer: Any, ids: list[int], new_ids: Iterator[list[int]]) -> Iterator[str]:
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
    model: Layer, ids: list[int], n_tokens: int, seed: int | None, options: dict[str, Any]
) -> Iterator[list[int]]:
    """Stops at the ids that end a pretrained model's texts."""
    config = config_of(model)
    ends = np.ravel(config.get("eos_token_id", [])).tolist()
    prompt = [ids or [config.get("bos_token_id") or 0]]
    stream = generate_stream(model, prompt, max_new_tokens=n_tokens, seed=seed, **options)
    return itertools.takewhile(lambda new: new[0] not in ends, (new.tolist() for new in stream))


def _in_windows(
    model: Layer,
    ids: list[int],
    n_tokens: int,
    length: int,
    seed: int | None,
    options: dict[str, Any],
) -> Iterator[list[int]]:
    """The model never sees more positions than it was trained on, so the text can be any length."""
    generator, end = np.random.default_rng(seed), len(ids) + n_tokens

    def fill_window() -> list[int]:
        """Continues to the window's end. A full one starts again from its last three quarters."""
        seen = ids if len(ids) < length else ids[len(ids) - length * 3 // 4 :]
        # Even if fewer are missing, since each number would be compiled.
        n_new, seed = min(length - len(seen), n_tokens), int(generator.integers(2**31))
        with _without_mode_warnings():
            new = generate(model, [seen], max_new_tokens=n_new, seed=seed, **options)
        return list(new[0].tolist())

    def slide_window() -> list[int]:
        """Draws one id from a whole forward pass, which needs no caches."""
        logits = _logits_after(model, ids[max(0, len(ids) - length + 1) :], length)
        if np.isnan(logits).any():
            raise ValueError("The model gives NaN. Train it again with a lower learning rate.")
        if options["temperature"]:
            logits = np.asarray(likeliest(logits, **options))
        return [
            int(np.argmax(logits + options["temperature"] * generator.gumbel(size=len(logits))))
        ]

    more_ids = fill_window if length > 1 and _can_predict(model, length) else slide_window
    while len(ids) < end:
        new_ids = more_ids()[: end - len(ids)]
        ids.extend(new_ids)
        yield new_ids


def _logits_after(model: Layer, ids: list[int], length: int) -> np.ndarray:
    window = np.zeros((1, length), np.int32)
    window[0, : len(ids)] = ids
    logits, _ = compiled(type(model).pure_fn, model)(window, *arrays_of(model))
    return np.array(to_host(logits)[0, len(ids)], np.float64)


def _can_predict(model: Layer, length: int) -> bool:
    """Tells whether the model gives the same logits step by step as in a whole forward pass."""
    ids = trial_ids(1, length)

    def check() -> None:
        expected = _logits_after(model, ids[0, 1:].tolist(), length)[None]
        if differ(expected, stepwise_logits(model, None, ids, _ROUNDING), _ROUNDING):
            raise ValueError("Predict mode and eval mode disagree.")

    try:
        with _without_mode_warnings():
            run_check(check, model, length)
    except (LayerError, ValueError):  # Some layers work only on windows of the one length.
        return False
    return True


@contextlib.contextmanager
def _without_mode_warnings() -> Iterator[None]:
    """Hides what `with_mode` suspects, since `_can_predict` finds out."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* cannot switch to predict mode")
        yield


def _context_length(model: Layer, n_ids: int | None) -> int:
    inputs = model._input_signature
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
