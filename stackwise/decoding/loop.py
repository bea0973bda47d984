"""The compiled part of `generate`: one pass over the prompt, and a loop that draws id after id."""

from typing import NamedTuple

import numpy

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.compiled import problems
from stackwise.decoding.incremental import IncrementalModel
from stackwise.fastmath import numpy as np
from stackwise.fastmath.sampling import draw_ids
from stackwise.fastmath.transforms import while_loop
from stackwise.fastmath.types import Array, Key, Tree


class Request(NamedTuple):
    """What to decode. These are arrays, so that other values need no compilation.

    Prompts of unequal lengths all start after the shortest. A longer one is given its next ids in
    place of drawing them, so no model needs a mask for padding.
    """

    source: Array
    common_ids: Array  # [batch, the length of the shortest]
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


def decode(view: Layer, arrays: Tree, request: Request, *, top_k: int | None) -> Progress:
    """Decodes to the end, given the view's weights, state and key. The result has no state."""
    decoder = _Decoder(view, arrays, request, top_k)
    return while_loop(_goes_on, decoder.step, decoder.start())._replace(state=())  # type: ignore[no-any-return]


def start(view: Layer, arrays: Tree, request: Request, *, top_k: int | None) -> Progress:
    """Reads the prompt."""
    return _Decoder(view, arrays, request, top_k).start()


def step(
    view: Layer, arrays: Tree, request: Request, now: Progress, *, top_k: int | None
) -> Progress:
    """Draws one id for each row."""
    return _Decoder(view, arrays, request, top_k).step(now)


def _goes_on(now: Progress) -> Array:
    return ~np.all(now.has_ended) & ~now.has_failed


class _Decoder:
    def __init__(self, view: Layer, arrays: Tree, request: Request, top_k: int | None) -> None:
        batch_size, n_common = request.common_ids.shape
        shape = batch_size, n_common - 1 + request.later_ids.shape[1]
        weights, state, rng = arrays
        self._model = IncrementalModel(view, weights, state, rng, request.source, shape)
        self._request, self._top_k = request, top_k

    def start(self) -> Progress:
        ids, state = self._request.common_ids, self._model.empty_state
        now = Progress(
            state,
            last_ids=ids[:, -1:],
            later_ids=self._request.later_ids,
            n_steps=np.zeros((), np.int32),
            has_ended=np.zeros(ids.shape[0], bool),
            has_failed=np.zeros((), bool),
            counts={},
        )
        # Some layers make their caches on their first call, so that one comes before the loop.
        if ids.shape[1] == 1:
            return self.step(now)
        # No logits of this pass are read, so the compiler leaves them all out.
        (_, state), counts = problems.counted(self._model.feed)(ids[:, :-1], state)
        return now._replace(state=state, counts=counts)

    def step(self, now: Progress) -> Progress:
        request, i = self._request, now.n_steps
        (logits, state), counts = problems.counted(self._model.feed)(now.last_ids, now.state)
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
            now.counts | {key: now.counts.get(key, 0.0) + n for key, n in counts.items()},
        )

    def _draw(self, logits: Array, i: Array) -> Array:
        request = self._request

        def at_random() -> Array:
            key, above_0 = fastmath.random.fold_in(request.key, i), numpy.finfo(numpy.float32).tiny
            uniform = fastmath.random.uniform(key, logits.shape, minval=above_0)
            return draw_ids(logits, uniform, request.temperature, self._top_k, request.top_p)

        return fastmath.cond(request.temperature > 0, at_random, lambda: np.argmax(logits, axis=-1))
