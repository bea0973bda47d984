"""Finds out whether a model can predict step by step, by trying it on a few ids.

No trait could tell: any layer may look at earlier positions without having a cache for them.
"""

import math
from collections.abc import Callable

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.compiled.attributes import Snapshot
from stackwise.base.compiled.cache import cache_of, compiled, compiled_call
from stackwise.base.equality import runs_on_any_backend
from stackwise.decoding.incremental import IncrementalModel
from stackwise.distributed import to_host
from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends.jax.sharding import is_spread
from stackwise.fastmath.types import Array, Key, Tree

_MOST_WORK_FOR_NUMPY = 5e9  # Weights times positions. Beyond this, compiling is sooner done.
_BFLOAT16_ROUNDING = 0.05
_FLOAT32_ROUNDING = 1e-3


def require_incremental(model: Layer, source: Array, batch_size: int, n_positions: int) -> None:
    """Refuses a model that would silently give wrong ids. Each set of weights is tried once."""
    ids = _trial_ids(batch_size, n_positions)
    key = require_incremental, ids.shape, numpy.shape(source), Snapshot(model).key
    weights = tuple(map(id, fastmath.tree_leaves(model.weights)))
    if ids.shape[1] < 2 or cache_of(model).get(key) == weights:
        return
    n_ids = ids.size + (0 if source is None else math.prod(source.shape[:2]))
    if problem := _quickly(
        lambda: _try_in_steps(model, source, ids, _BFLOAT16_ROUNDING)[1], model, n_ids
    ):
        raise ValueError(problem)
    cache_of(model)[key] = weights


def why_predict_mode_differs(model: Layer, length: int) -> str | None:
    """Says why a language model's predict mode cannot stand in for windows of `length`, if so.

    It is strict, since such a model is only sampled more slowly.
    """
    ids = _trial_ids(1, length)

    def find_problem() -> str | None:
        expected = logits_after(model, ids[0, 1:].tolist(), length)[None]
        logits, problem = _try_in_steps(model, None, ids, _FLOAT32_ROUNDING)
        if problem is None and _differ(expected, logits, _FLOAT32_ROUNDING):
            return "Predict mode and eval mode disagree."
        return problem

    return _quickly(find_problem, model, length)


def logits_after(model: Layer, ids: list[int], length: int) -> numpy.ndarray:
    """Returns the logits for the id after `ids`, from a whole pass over a window of `length`."""
    window = numpy.zeros((1, length), numpy.int32)
    window[0, : len(ids)] = ids
    logits, _ = compiled_call(model, window, *_arrays_of(model))
    return numpy.array(to_host(logits)[0, len(ids)], numpy.float64)


def _trial_ids(batch_size: int, n_positions: int) -> numpy.ndarray:
    """Returns a few ids, starting with 0, for a model that has at least so many positions."""
    ids = numpy.array([0, 1, 2, 2, 1, 1, 1, 2, 1, 2, 2, 2, 1, 1, 2, 1], numpy.int32)
    return numpy.tile(ids[:n_positions], (batch_size, 1))


def _quickly(find_problem: Callable[[], str | None], model: Layer, n_ids: int) -> str | None:
    """Runs a trial. A small portable model may pass it with NumPy, which saves a compilation."""
    weights = fastmath.tree_leaves(model.weights)
    is_small = sum(math.prod(numpy.shape(w)) for w in weights) * n_ids <= _MOST_WORK_FOR_NUMPY
    if is_small and runs_on_any_backend(model) and not any(map(is_spread, weights)):
        with fastmath.use_backend("numpy"), numpy.errstate(all="ignore"):
            if find_problem() is None:
                return None
    return find_problem()


def _arrays_of(model: Layer) -> tuple[Tree, Tree, Key]:
    """Returns the model's weights, state and key, as arrays of the backend in use."""
    weights, state, rng = fastmath.nested_map(np.asarray, (model.weights, model.state, model.rng))
    return weights, state, rng


def _try_in_steps(
    model: Layer, source: Array, ids: Array, tolerance: float
) -> tuple[numpy.ndarray, str | None]:
    """Feeds the last of `ids` on its own; returns the logits, and what is wrong, if anything."""
    view = model.with_mode("predict")
    results = compiled(_both_ways, view)(*_arrays_of(view), source, ids)
    at_once, apart, keeps_shapes = to_host(results)
    problem = None
    if not keeps_shapes:
        problem = (
            "The model's state changes shape from step to step, so the loop cannot be compiled. "
            "Give its caches a fixed size, or use `autoregressive_sample`."
        )
    elif _differ(at_once, apart, tolerance):
        problem = (
            "The model cannot predict step by step: it gives other logits for ids that come one "
            "by one than for the same ids at once. A layer that looks at positions needs a public "
            "`mode`, and a cache in predict mode. Or decode an eval view with "
            "`autoregressive_sample(..., eval_mode=True)`."
        )
    return numpy.asarray(apart), problem


def _both_ways(
    view: Layer, weights: Tree, state: Tree, rng: Key, source: Array, ids: Array
) -> Tree:
    model = IncrementalModel(view, weights, state, rng, source, ids.shape)
    at_once, _ = model.feed(ids, model.empty_state)
    _, before = model.feed(ids[:, :-1], model.empty_state)
    apart, after = model.feed(ids[:, -1:], before)
    sizes = [[x.shape for x in fastmath.tree_leaves(shapes.signature(s))] for s in (before, after)]
    return at_once, apart, sizes[0] == sizes[1]


def _differ(logits: numpy.ndarray, others: numpy.ndarray, tolerance: float) -> bool:
    """Tells whether `|logits - others| > tolerance * |logits|`, over the ids that have a chance."""
    matters = numpy.isfinite(logits) & (logits > logits.max(axis=-1, keepdims=True) - 30)
    ours, theirs = logits[matters].astype(float), others[matters].astype(float)
    return not numpy.linalg.norm(ours - theirs) <= tolerance * numpy.linalg.norm(ours)  # Or NaN.
