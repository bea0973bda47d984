"""`generate`: a decoding loop that is compiled whole."""

import math
import numbers
import random
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import numpy

from stackwise import fastmath
from stackwise.base import Layer, LayerError
from stackwise.base.binding import Slot
from stackwise.distributed import to_host
from stackwise.fastmath import numpy as np
from stackwise.fastmath.loops import while_loop
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.supervised.compiled import compiled
from stackwise.supervised.stepping import Stepper
from stackwise.supervised.trials import run_check, stepwise_logits, trial_ids

_NO_ID = -1
_ROUNDING = 0.05  # Leaves room for models that compute in bfloat16.

# For each model and shape of trial, the identity of the weights that last passed it.
_passed: weakref.WeakKeyDictionary[Slot, dict[Hashable, Hashable]] = weakref.WeakKeyDictionary()


def generate(
    model: Layer,
    prompt: Array,
    *,
    max_new_tokens: int,
    temperature: float = 1.0,
    seed: int | None = None,
    eos_id: int | None = None,
    start_id: int = 0,
) -> numpy.ndarray:
    """Returns the int32 ids `[batch, n]` with which `model` continues `prompt`.

    The whole loop is compiled, with caches that fit the request. That happens once for each shape
    of prompt and `max_new_tokens`; the other arguments and the weights are free to change.

    Args:
        model: A language model or an encoder-decoder, in any mode, whose first output is logits or
            log-probabilities. It is not changed.
        prompt: Ids `[batch, length]`, where the length may be 0. A model that takes two inputs gets
            them as its source.
        max_new_tokens: The greatest `n`.
        temperature: Ids are drawn from `softmax(logits / temperature)`; 0 takes the likeliest.
        seed: Makes the draws repeatable. By default it comes from Python's `random`.
        eos_id: Ends a row. That id is kept, and zeros follow it until every row has ended.
        start_id: The id that comes before every sequence.

    Raises:
        LayerError: If the model has too few positions for the prompt and `max_new_tokens`.
        ValueError: If the model gives NaN, or cannot predict step by step.
    """
    prompt = _checked_prompt(model, prompt)
    _require_whole_number("max_new_tokens", max_new_tokens)
    _require_whole_number("start_id", start_id)
    _require_whole_number("eos_id", 0 if eos_id is None else eos_id)
    seed = random.getrandbits(31) if seed is None else seed
    _require_whole_number("seed", seed, n_bits=32)
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and at least 0; got {temperature}.")
    if max_new_tokens == 0:
        return numpy.zeros((len(prompt), 0), numpy.int32)

    source, prompt = (prompt, prompt[:, :0]) if model.n_in == 2 else (None, prompt)
    known_ids = numpy.pad(prompt, [(0, 0), (1, 0)], constant_values=start_id)
    n_positions = prompt.shape[1] + max_new_tokens
    sampling = _Sampling(
        fastmath.random.get_prng(int(seed)),
        numpy.float32(temperature),
        numpy.int32(_NO_ID if eos_id is None else eos_id),
    )
    view = model.with_mode("predict")
    try:
        _require_stepping(model, source, trial_ids(len(prompt), n_positions))
        results = compiled(_decode, view, max_new_tokens=int(max_new_tokens))(
            view.weights, view.state, model.rng, source, known_ids, sampling
        )
    except LayerError as error:
        error.add_note(
            f"  request: {n_positions} positions, of which max_new_tokens={max_new_tokens} are new"
        )
        raise
    ids, n_new, has_failed = map(numpy.array, to_host(results))
    if has_failed:
        raise ValueError(
            f"The model gives NaN or infinite logits for new token {n_new}. If its weights hold "
            "such values, train it again with a lower learning rate."
        )
    return ids[:, :n_new]


class _Sampling(NamedTuple):
    """How to choose ids. These are arrays, so that other values need no compilation."""

    key: Key
    temperature: Array
    eos_id: Array


class _Progress(NamedTuple):
    """What the loop carries."""

    state: Tree
    last_ids: Array  # [batch, 1], not yet fed.
    new_ids: Array  # [batch, max_new_tokens]
    n_new: Array
    has_ended: Array  # [batch]
    has_failed: Array


def _decode(
    view: Layer,
    weights: Tree,
    state: Tree,
    rng: Key,
    source: Array,
    known_ids: Array,
    sampling: _Sampling,
    *,
    max_new_tokens: int,
) -> tuple[Array, Array, Array]:
    """Continues `known_ids`; returns the final `new_ids`, `n_new` and `has_failed`."""
    batch_size, n_known = known_ids.shape
    stepper = Stepper(view, weights, state, rng, source, (batch_size, n_known - 1 + max_new_tokens))

    def step(now: _Progress) -> _Progress:
        logits, state = stepper.feed(now.last_ids, now.state)
        ids = np.where(now.has_ended, 0, _draw(logits, sampling, now.n_new)).astype(np.int32)
        is_sound = ~np.any(np.isnan(logits), axis=-1) & np.isfinite(np.max(logits, axis=-1))
        return _Progress(
            state,
            ids[:, None],
            fastmath.dynamic_update_slice_in_dim(now.new_ids, ids[:, None], now.n_new, 1),
            now.n_new + 1,
            now.has_ended | (ids == sampling.eos_id),
            ~np.all(is_sound | now.has_ended),
        )

    def goes_on(now: _Progress) -> Array:
        return (now.n_new < max_new_tokens) & ~np.all(now.has_ended) & ~now.has_failed

    start = _Progress(
        stepper.empty_state,
        known_ids[:, -1:],
        np.zeros((batch_size, max_new_tokens), np.int32),
        np.zeros((), np.int32),
        np.zeros(batch_size, bool),
        np.zeros((), bool),
    )
    # Some layers make their caches on their first call, so that one comes before the loop.
    if n_known == 1:
        start = step(start)
    else:  # No logits of this pass are read, so the compiler leaves them all out.
        start = start._replace(state=stepper.feed(known_ids[:, :-1], start.state)[1])
    end = while_loop(goes_on, step, start)
    return end.new_ids, end.n_new, end.has_failed


def _draw(logits: Array, sampling: _Sampling, step: Array) -> Array:
    """Draws an id for each row, as the argmax of the logits with Gumbel noise."""

    def with_noise() -> Array:
        key, above_0 = fastmath.random.fold_in(sampling.key, step), numpy.finfo(numpy.float32).tiny
        uniform = fastmath.random.uniform(key, logits.shape, minval=above_0)
        return logits - sampling.temperature * np.log(-np.log(uniform))

    return np.argmax(fastmath.cond(sampling.temperature > 0, with_noise, lambda: logits), axis=-1)


def _require_stepping(model: Layer, source: Array, ids: Array) -> None:
    """Refuses a model that would silently give wrong ids. Each set of weights is tried once."""
    passed = _passed.setdefault(model._weights_slot, {})
    trial, weights = (ids.shape, numpy.shape(source)), fastmath.tree_leaves(model.weights)
    identity = tuple(map(id, weights))
    if ids.shape[1] > 1 and passed.get(trial) != identity:
        n_ids = ids.size + (0 if source is None else math.prod(source.shape[:2]))
        run_check(lambda: stepwise_logits(model, source, ids, _ROUNDING), model, n_ids)
        passed[trial] = identity


def _checked_prompt(model: Layer, prompt: Array) -> numpy.ndarray:
    if model.n_in not in (1, 2):
        raise ValueError(f"The model must take ids, or a source and ids; it takes {model.n_in}.")
    array = numpy.asarray(prompt)
    if model.n_in == 2 and array.ndim > 2:  # A source may as well be vectors.
        return array
    are_ids = array.size == 0 or (array.dtype.kind in "iu" and array.min() >= 0)
    if array.ndim != 2 or not len(array) or not are_ids:
        raise ValueError(
            f"prompt must be ids [batch, length], integers from 0; got {array.dtype}"
            f"{list(array.shape)}. Write one prompt as `[ids]`, and an empty one as `[[]]`."
        )
    if model.n_in == 2 and array.size == 0:
        raise ValueError("The model takes two inputs, so prompt is its source and cannot be empty.")
    return array.astype(numpy.int32)


def _require_whole_number(name: str, value: int, n_bits: int = 31) -> None:
    if not isinstance(value, numbers.Integral) or not 0 <= value < 2**n_bits:
        raise ValueError(f"{name} must be an integer from 0 to 2**{n_bits} - 1; got {value!r}.")
