"""Samples text from a byte-level language model."""

import codecs
import re
from collections.abc import Iterator

import numpy as np

from stackwise import fastmath, shapes
from stackwise.base import Layer

_N_BYTE_VALUES = 256
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # These would upset a terminal.


def sample_text(
    model: Layer, prompt: str, n_bytes: int, temperature: float, seed: int | None
) -> Iterator[str]:
    """Returns the pieces of text, as they come, with which a model in eval mode continues `prompt`.

    The model sees a window as long as those it was trained on, so the text can be of any length.
    """
    window = np.zeros((1, _context_length(model)), np.int32)
    weights, state, rng = model.weights, model.state, model.rng
    forward = fastmath.jit(lambda ids, weights, state: model.pure_fn(ids, weights, state, rng)[0])
    generator = np.random.default_rng(seed)
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    ids = list(prompt.encode(errors="surrogateescape"))

    def pieces() -> Iterator[str]:
        for i in range(n_bytes):
            n_seen = min(len(ids), window.shape[1] - 1)  # The next place is the one to predict.
            window[0, :n_seen] = ids[len(ids) - n_seen :]
            logits = np.asarray(forward(window, weights, state))[0, n_seen].astype(np.float64)
            if np.isnan(logits).any():
                raise ValueError("The model gives NaN. Train it again with a lower learning rate.")
            ids.append(int(np.argmax(logits + temperature * generator.gumbel(size=logits.shape))))
            text = decoder.decode(bytes(ids[-1:]), final=i == n_bytes - 1)
            yield _CONTROL_CHARACTER.sub("\ufffd", text)

    return pieces()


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
