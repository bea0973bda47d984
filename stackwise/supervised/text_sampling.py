"""Samples text from a byte-level language model."""

import codecs
import contextlib
import re
import warnings
from collections.abc import Iterator

import numpy as np

from stackwise import shapes
from stackwise.base import Layer, LayerError
from stackwise.distributed import to_host
from stackwise.supervised.compiled import compiled
from stackwise.supervised.generation import generate
from stackwise.supervised.trials import arrays_of, differ, run_check, stepwise_logits, trial_ids

_N_BYTE_VALUES = 256
_ROUNDING = 1e-3  # Strict, as a model that fails the trial is only sampled more slowly.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # These would upset a terminal.


def sample_text(
    model: Layer, prompt: str, n_bytes: int, temperature: float, seed: int | None
) -> Iterator[str]:
    """Returns the pieces of text, as they come, with which a model in eval mode continues `prompt`.

    The model never sees more positions than it was trained on, so the text can be of any length.
    """
    length = _context_length(model)
    generator = np.random.default_rng(seed)
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    ids = list(prompt.encode(errors="surrogateescape"))
    end = len(ids) + n_bytes

    def fill_window() -> list[int]:
        """Continues to the window's end. A full one starts again from its last three quarters."""
        seen = ids if len(ids) < length else ids[len(ids) - length * 3 // 4 :]
        # Even if fewer are missing, since each number would be compiled.
        n_new, seed = min(length - len(seen), n_bytes), int(generator.integers(2**31))
        with _without_mode_warnings():
            new = generate(model, [seen], max_new_tokens=n_new, temperature=temperature, seed=seed)
        return list(new[0].tolist())

    def slide_window() -> list[int]:
        """Draws one id from a whole forward pass, which needs no caches."""
        logits = _logits_after(model, ids[max(0, len(ids) - length + 1) :], length)
        if np.isnan(logits).any():
            raise ValueError("The model gives NaN. Train it again with a lower learning rate.")
        return [int(np.argmax(logits + temperature * generator.gumbel(size=logits.shape)))]

    def pieces() -> Iterator[str]:
        more_ids = fill_window if length > 1 and _can_predict(model, length) else slide_window
        while len(ids) < end:
            new_ids = more_ids()[: end - len(ids)]
            ids.extend(new_ids)
            text = decoder.decode(bytes(new_ids), final=len(ids) == end)
            yield _CONTROL_CHARACTER.sub("\ufffd", text)

    return pieces()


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


def _context_length(model: Layer) -> int:
    inputs = model._input_signature
    outputs = model.output_signature(inputs)
    are_ids = isinstance(inputs, shapes.ShapeDtype) and np.issubdtype(inputs.dtype, np.integer)
    if not are_ids or getattr(outputs, "shape", None) != (*inputs.shape[:2], _N_BYTE_VALUES):
        raise ValueError(
            "Sampling text takes a byte-level language model, from ids [batch, length] to logits "
            f"[batch, length, {_N_BYTE_VALUES}]. This model maps {shapes.describe(inputs)} to "
            f"{shapes.describe(outputs)}."
        )
    return int(inputs.shape[1])
