"""`generate`: a decoding loop that is compiled whole."""

import contextlib
import math
import numbers
import random
from collections.abc import Iterator

import numpy

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.paths import predicts_next_token
from stackwise.decoding import loop
from stackwise.decoding.checks import require_incremental
from stackwise.decoding.job import Job
from stackwise.decoding.loop import Request
from stackwise.decoding.prompt_cache import PromptCache
from stackwise.errors import LayerError
from stackwise.fastmath.types import Array

_NO_ID = -1


def generate(
    model: Layer,
    prompt: Array,
    *,
    max_new_tokens: int,
    temperature: float = 1.0,
    seed: int | None = None,
    eos_id: int | None = None,
    start_id: int = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    cache: PromptCache | None = None,
) -> numpy.ndarray:
    """Returns the int32 ids `[batch, n]` with which `model` continues `prompt`.

    The whole loop is compiled. For a Transformer language model, that happens once for each batch
    size and size class: the power of two that holds the prompt and `max_new_tokens`. For other
    models it happens once for each length of both. The weights are free to change.

    Args:
        model: A language model or an encoder-decoder, in any mode, whose first output is logits or
            log-probabilities. It is not changed.
        prompt: Ids `[batch, length]`, or lists of ids of any lengths, 0 included. A model that
            takes two inputs gets them as its source, padded with zeros.
        max_new_tokens: The greatest `n`.
        temperature: Ids are drawn from `softmax(logits / temperature)`; 0 takes the likeliest.
        seed: Makes the draws repeatable. By default it comes from Python's `random`.
        eos_id: Ends a row. That id is kept, and zeros follow it until every row has ended.
        start_id: The id that comes before every sequence. `GPT2` and `Llama` take none.
        top_k: Draws only among so many of the likeliest ids.
        top_p: Draws only among the fewest likeliest ids whose chances add up to this.
        cache: Keeps what has been read for the next call. Only models with size classes use it.

    Raises:
        LayerError: If the model has too few positions for the prompt and `max_new_tokens`.
        ValueError: If the model gives NaN, or cannot predict step by step.
    """
    request = _request(
        model, prompt, max_new_tokens, temperature, seed, eos_id, start_id, top_k, top_p
    )
    if max_new_tokens == 0:
        return request.later_ids[:, :0]  # type: ignore[no-any-return]
    job = Job(model, request, top_k, cache)
    with _checking(model, request):
        end = job.report(job.compile(loop.decode)(job.first_state()))
    columns = request.n_given[:, None] + numpy.arange(max_new_tokens)
    ids = numpy.take_along_axis(end.later_ids, columns, axis=1)
    is_eos = ids == request.eos_id
    return ids[:, : is_eos.argmax(axis=1).max() + 1] if is_eos.any(axis=1).all() else ids


def generate_stream(
    model: Layer,
    prompt: Array,
    *,
    max_new_tokens: int,
    temperature: float = 1.0,
    seed: int | None = None,
    eos_id: int | None = None,
    start_id: int = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    cache: PromptCache | None = None,
) -> Iterator[numpy.ndarray]:
    """Yields the columns `[batch]` of what `generate` returns, each as soon as it is drawn.

    The prompts must be of one length.
    """
    request = _request(
        model, prompt, max_new_tokens, temperature, seed, eos_id, start_id, top_k, top_p
    )
    if request.n_given.any():
        raise ValueError("A stream needs prompts of one length. Use `generate`.")
    if max_new_tokens == 0:
        return iter(())
    job = Job(model, request, top_k, cache)
    start, step = job.compile(loop.start), job.compile(loop.step)

    def columns() -> Iterator[numpy.ndarray]:
        with _checking(model, request):
            job.report(now := start(job.first_state()))
        for i in range(max_new_tokens):
            now = now if now.n_steps > i else step(job.reclaimed(now))
            yield (on_host := job.report(now)).later_ids[:, i]
            if on_host.has_ended.all():
                return

    return columns()


def _request(
    model: Layer,
    prompt: Array,
    max_new_tokens: int,
    temperature: float,
    seed: int | None,
    eos_id: int | None,
    start_id: int,
    top_k: int | None,
    top_p: float | None,
) -> Request:
    prompt, lengths = _checked_prompt(model, prompt)
    _require_whole_number("max_new_tokens", max_new_tokens)
    _require_whole_number("start_id", start_id)
    _require_whole_number("eos_id", 0 if eos_id is None else eos_id)
    seed = random.getrandbits(31) if seed is None else seed
    _require_whole_number("seed", seed, n_bits=32)
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and at least 0; got {temperature}.")
    if top_k is not None and not (isinstance(top_k, numbers.Integral) and top_k > 0):
        raise ValueError(f"top_k must be a positive integer or None; got {top_k!r}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, or None; got {top_p}.")
    source = None
    if model.n_in == 2:
        source, lengths = prompt, numpy.zeros_like(lengths)
        prompt = numpy.zeros((len(prompt), 0), numpy.int32)
    if not predicts_next_token(model):
        prompt, lengths = numpy.pad(prompt, [(0, 0), (1, 0)], constant_values=start_id), lengths + 1
    elif not lengths.all():
        raise ValueError("This model needs an id in each prompt, such as that which starts a text.")
    return Request(
        source,
        prompt[:, : lengths.min()],
        numpy.int32(lengths.min()),
        numpy.int32(0),
        numpy.pad(prompt[:, lengths.min() :], [(0, 0), (0, max_new_tokens)]),
        lengths - lengths.min(),
        numpy.int32(max_new_tokens),
        fastmath.random.get_prng(int(seed)),
        numpy.float32(temperature),
        None if top_p in (None, 1) else numpy.float32(top_p),
        numpy.int32(_NO_ID if eos_id is None else eos_id),
    )


@contextlib.contextmanager
def _checking(model: Layer, request: Request) -> Iterator[None]:
    """Tries the model on a few ids, and adds the request's size to errors."""
    batch_size, n_common = request.common_ids.shape
    n_positions = n_common - 1 + request.later_ids.shape[1]
    try:
        require_incremental(model, request.source, batch_size, n_positions)
        yield
    except LayerError as error:
        error.add_note(
            f"  request: {n_positions} positions, of which max_new_tokens={request.n_new} are new"
        )
        raise


def _checked_prompt(model: Layer, prompt: Array) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Returns the prompts, padded with zeros, and their lengths."""
    if model.n_in not in (1, 2):
        raise ValueError(f"The model must take ids, or a source and ids; it takes {model.n_in}.")
    lengths = []
    if isinstance(prompt, (list, tuple)) and all(numpy.ndim(row) == 1 for row in prompt):
        lengths = [len(row) for row in prompt]
        prompt = [
            [*numpy.asarray(row).tolist(), *[0] * (max(lengths) - len(row))] for row in prompt
        ]
    array = numpy.asarray(prompt)
    if model.n_in == 2 and array.ndim > 2:  # A source may as well be vectors.
        return array, numpy.zeros(len(array), numpy.int32)
    are_ids = array.size == 0 or (array.dtype.kind in "iu" and array.min() >= 0)
    if array.ndim != 2 or not len(array) or not are_ids:
        raise ValueError(
            f"prompt must be ids [batch, length], integers from 0; got {array.dtype}"
            f"{list(array.shape)}. Write one prompt as `[ids]`, and an empty one as `[[]]`."
        )
    if model.n_in == 2 and array.size == 0:
        raise ValueError("The model takes two inputs, so prompt is its source and cannot be empty.")
    return array.astype(numpy.int32), numpy.array(
        lengths or [array.shape[1]] * len(array), numpy.int32
    )


def _require_whole_number(name: str, value: int, n_bits: int = 31) -> None:
    if not isinstance(value, numbers.Integral) or not 0 <= value < 2**n_bits:
        raise ValueError(f"{name} must be an integer from 0 to 2**{n_bits} - 1; got {value!r}.")
