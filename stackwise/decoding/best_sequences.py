"""Beam search for an encoder-decoder, as one compiled loop over all rows and beams.

It finds what `beam_search` does with `length_penalty=0`. Scores then only fall, so a row is settled
as soon as its best sequence has ended.
"""

from typing import NamedTuple

import numpy

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.compiled.cache import compiled
from stackwise.decoding.incremental import IncrementalModel
from stackwise.fastmath import numpy as np
from stackwise.fastmath.transforms import while_loop
from stackwise.fastmath.types import Array, Tree

_SHORTEST_CACHE = 32


class _Beams(NamedTuple):
    """What the loop carries. In each row the beams are sorted, the best first."""

    state: Tree
    ids: Array  # [batch, n_beams, 1 + length], which start with 0.
    scores: Array  # [batch, n_beams]
    has_ended: Array  # [batch, n_beams]
    n_steps: Array


def best_sequences(
    model: Layer, source: numpy.ndarray, n_beams: int, max_length: int, eos_id: int
) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Returns each row's likeliest ids `[batch, length]`, padded with 0, and their log-probability.

    Each step copies the caches, so they start short, and double if a row needs more.
    """
    length = min(_SHORTEST_CACHE, max_length)
    while True:
        view = model.with_mode("predict")
        search = compiled(_search, view, n_beams=n_beams, length=length, eos_id=eos_id)
        ids, scores = map(numpy.asarray, search((view.weights, view.state, model.rng), source))
        if not numpy.isfinite(scores).all():
            raise ValueError("The model gives NaN, so there is nothing to decode.")
        if length == max_length or (ids == eos_id).any(axis=1).all():
            return ids, scores
        length = min(2 * length, max_length)


def _search(
    view: Layer, arrays: Tree, source: Array, *, n_beams: int, length: int, eos_id: int
) -> tuple[Array, Array]:
    batch = source.shape[0]
    weights, state, rng = arrays
    sources, n_rows = np.repeat(source, n_beams, axis=0), batch * n_beams
    model = IncrementalModel(view, weights, state, rng, sources, (n_rows, length))
    rows = np.arange(batch)[:, None]

    def step(now: _Beams) -> _Beams:
        last_ids = fastmath.dynamic_slice_in_dim(now.ids, now.n_steps, 1, 2)
        logits, state = model.feed(np.reshape(last_ids, (n_rows, 1)), now.state)
        logits = np.reshape(logits, (batch, n_beams, -1))
        n_ids = logits.shape[-1]
        log_probs = logits - fastmath.logsumexp(logits, axis=-1, keepdims=True)
        padding = np.where(np.arange(n_ids) == 0, 0.0, -np.inf)  # All that can follow the end.
        candidates = now.scores[..., None] + np.where(now.has_ended[..., None], padding, log_probs)
        scores, best = fastmath.top_k(np.reshape(candidates, (batch, -1)), n_beams)
        parents, new_ids = best // n_ids, (best % n_ids).astype(np.int32)
        ids = fastmath.dynamic_update_slice_in_dim(
            now.ids[rows, parents], new_ids[..., None], now.n_steps + 1, 2
        )
        order = np.reshape(rows * n_beams + parents, (n_rows,))
        state = fastmath.nested_map(lambda x: _reordered(x, order), state)
        has_ended = now.has_ended[rows, parents] | (new_ids == eos_id)
        return _Beams(state, ids, scores, has_ended, now.n_steps + 1)

    first = _Beams(
        model.empty_state,
        np.zeros((batch, n_beams, 1 + length), np.int32),
        np.broadcast_to(np.where(np.arange(n_beams) == 0, 0.0, -np.inf), (batch, n_beams)),
        np.zeros((batch, n_beams), bool),
        np.zeros((), np.int32),
    )
    # Some layers make their caches on their first call, so that comes before the loop.
    end = while_loop(lambda x: (x.n_steps < length) & ~np.all(x.has_ended[:, 0]), step, step(first))
    return end.ids[:, 0, 1:], end.scores[:, 0]


def _reordered(cache: Array, order: Array) -> Array:
    """Gives each beam its parent's part of a cache, in which heads may be merged into the batch."""
    if not np.shape(cache) or cache.shape[0] % len(order):
        return cache
    return np.reshape(np.reshape(cache, (len(order), -1))[order], cache.shape)
