"""The compiled part of `generate`: reading the prompt, and a loop that draws id after id."""

from typing import NamedTuple

import numpy

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.compiled import problems
from stackwise.decoding.incremental import IncrementalModel
from stackwise.decoding.size_classes import chunk_length
from stackwise.fastmath import numpy as np
from stackwise.fastmath.sampling import draw_ids
from stackwise.fastmath.transforms import while_loop
from stackwise.fastmath.types import Array, Key, Tree


class Request(NamedTuple):
    """What to decode. These are arrays, so that other values need no compilation.

    Prompts of unequal lengths all start after the shortest. A longer one is given its next ids in
    place of drawing them, so no model needs a mask for padding. In a size class, zeros fill up both
    arrays of ids to the capacity.
    """

    source: Array
    common_ids: Array  # [batch, the length of the shortest]
    n_common: Array  # That length.
    n_known: Array  # How many of those ids the first state has read.
    later_ids: Array  # [batch, n_steps], where the rest of each prompt is followed by zeros.
    n_given: Array  # [batch], the length of that rest.
    n_new: Array
    key: Key
    temperature: Array
    top_p: Array  # Or None.
    eos_id: Array


class Progress(NamedTuple):
    """What the loop carries."""

    state: Tree
    last_ids: Array  # [batch, 1], not yet fed.
    later_ids: Array
    n_steps: Array
    has_ended: Array  # [batch]
    has_failed: Array
    counts: problems.Counts  # Of ids that the model does not have.


class Options(NamedTuple):
    """What a compiled program fixes."""

    top_k: int | None
    capacity: int | None  # The size class, if there is one.


# These four are compiled. `arrays` are the view's weights, state and key.


def empty_state(view: Layer, arrays: Tree, request: Request, *, options: Options) -> Tree:
    """Returns the state before the first id."""
    return _Decoder(view, arrays, request, options).model.empty_state


def start(
    view: Layer, arrays: Tree, request: Request, state: Tree, *, options: Options
) -> Progress:
    """Reads the prompt. None stands for the empty state."""
    return _Decoder(view, arrays, request, options).start(state)


def step(
    view: Layer, arrays: Tree, request: Request, now: Progress, *, options: Options
) -> Progress:
    """Draws one id for each row."""
    return _Decoder(view, arrays, request, options).step(now)


def decode(
    view: Layer, arrays: Tree, request: Request, state: Tree, *, options: Options
) -> Progress:
    """Is `start`, and then `step` until all rows have ended."""
    decoder = _Decoder(view, arrays, request, options)
    end: Progress = while_loop(_goes_on, decoder.step, decoder.start(state))
    return end


def _goes_on(now: Progress) -> Array:
    return ~np.all(now.has_ended) & ~now.has_failed


def _added(counts: problems.Counts, more: problems.Counts) -> problems.Counts:
    return counts | {key: counts.get(key, 0.0) + n for key, n in more.items()}


class _Decoder:
    def __init__(self, view: Layer, arrays: Tree, request: Request, options: Options) -> None:
        batch_size, n_common = request.common_ids.shape
        shape = batch_size, options.capacity or n_common - 1 + request.later_ids.shape[1]
        weights, state, rng = arrays
        self.model = IncrementalModel(view, weights, state, rng, request.source, shape)
        self._request, self._options = request, options

    def start(self, state: Tree) -> Progress:
        ids, n_common = self._request.common_ids, self._request.n_common
        now = Progress(
            self.model.empty_state if state is None else state,
            last_ids=fastmath.dynamic_slice_in_dim(ids, n_common - 1, 1, 1),
            later_ids=self._request.later_ids,
            n_steps=np.zeros((), np.int32),
            has_ended=np.zeros(ids.shape[0], bool),
            has_failed=np.zeros((), bool),
            counts={},
        )
        if self._options.capacity:
            state, counts = self._read_in_chunks(now.state, chunk_length(self._options.capacity))
        elif ids.shape[1] > 1:
            state, counts = self._read(ids[:, :-1], now.state)
        else:  # Some layers make their caches on their first call, so it comes before the loop.
            return self.step(now)
        return now._replace(state=state, counts=counts)

    def _read(self, ids: Array, state: Tree) -> tuple[Tree, problems.Counts]:
        """Drops the logits, so the compiler leaves them all out."""
        (_, state), counts = problems.counted(self.model.feed)(ids, state)
        return state, counts

    def _read_in_chunks(self, state: Tree, length: int) -> tuple[Tree, problems.Counts]:
        """Reads the common ids but the last. A chunk starts early enough to fit the cache."""
        ids, end = self._request.common_ids, self._request.n_common - 1
        read = fastmath.jit(self._read)  # So that one trace serves both calls.
        _, names = fastmath.abstract_eval(read)(ids[:, :length], state)

        def read_chunk(carry: Tree) -> Tree:
            position, state, counts = carry
            position = np.minimum(position, ids.shape[1] - length)
            chunk = fastmath.dynamic_slice_in_dim(ids, position, length, 1)
            state, more = read(chunk, self.model.rewound(state, position))
            return position + length, state, _added(counts, more)

        first = self._request.n_known, state, dict.fromkeys(names, np.zeros((), np.float32))
        _, state, counts = while_loop(lambda carry: carry[0] < end, read_chunk, first)
        return self.model.rewound(state, end), counts

    def step(self, now: Progress) -> Progress:
        request, i = self._request, now.n_steps
        (logits, state), counts = problems.counted(self.model.feed)(now.last_ids, now.state)
        is_drawn = (i >= request.n_given) & ~now.has_ended
        given = fastmath.dynamic_slice_in_dim(now.later_ids, i, 1, 1)[:, 0]
        ids = np.where(is_drawn, self._draw(logits, i), given).astype(np.int32)
        is_last = (ids == request.eos_id) | (i + 1 >= request.n_given + request.n_new)
        is_valid = ~np.any(np.isnan(logits), axis=-1) & np.isfinite(np.max(logits, axis=-1))
        return Progress(
            state,
            ids[:, None],
            fastmath.dynamic_update_slice_in_dim(now.later_ids, ids[:, None], i, 1),
            i + 1,
            now.has_ended | (is_drawn & is_last),
            np.any(is_drawn & ~is_valid),
            _added(now.counts, counts),
        )

    def _draw(self, logits: Array, i: Array) -> Array:
        request = self._request

        def at_random() -> Array:
            key, above_0 = fastmath.random.fold_in(request.key, i), numpy.finfo(numpy.float32).tiny
            uniform = fastmath.random.uniform(key, logits.shape, minval=above_0)
            return draw_ids(
                logits, uniform, request.temperature, self._options.top_k, request.top_p
            )

        return fastmath.cond(request.temperature > 0, at_random, lambda: np.argmax(logits, axis=-1))
