"""Finds out whether a model can predict step by step, by trying it on a few ids.

Nothing else tells: any layer may look at earlier positions without having a cache for them.
"""

import contextlib
import math
from collections.abc import Callable

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.distributed import to_host
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.supervised.compiled import compiled
from stackwise.supervised.stepping import Stepper

_MOST_WORK_FOR_NUMPY = 5e9  # Weights times positions. Beyond this, compiling is sooner done.


def trial_ids(batch_size: int, n_positions: int) -> numpy.ndarray:
    """Returns a few ids, starting with 0, for a model that has at least so many positions."""
    ids = numpy.array([0, 1, 2, 2, 1, 1, 1, 2, 1, 2, 2, 2, 1, 1, 2, 1], numpy.int32)
    return numpy.tile(ids[:n_positions], (batch_size, 1))


def run_check(check: Callable[[], object], model: Layer, n_ids: int) -> None:
    """Runs a check that feeds `n_ids` to the model, and that raises if it fails.

    A small model first gets its chance on the NumPy backend, which saves seconds of compilation.
    """
    n_weights = sum(math.prod(numpy.shape(w)) for w in fastmath.tree_leaves(model.weights))
    if n_weights * n_ids <= _MOST_WORK_FOR_NUMPY:
        # A user's layer need not work there, so only success counts.
        with (
            contextlib.suppress(Exception),
            fastmath.use_backend("numpy"),
            numpy.errstate(all="ignore"),
        ):
            check()
            return
    check()


def arrays_of(model: Layer) -> tuple[Tree, Tree, Key]:
    """Returns the model's weights, state and key, as arrays of the backend in use."""
    weights, state, rng = fastmath.nested_map(np.asarray, (model.weights, model.state, model.rng))
    return weights, state, rng


def stepwise_logits(model: Layer, source: Array, ids: Array, tolerance: float) -> numpy.ndarray:
    """Returns the logits after two or more ids, of which the last is fed on its own.

    Raises:
        ValueError: If they differ from those for the ids in one piece, or if no loop can be
            compiled from that step.
    """
    view = model.with_mode("predict")
    results = compiled(_both_ways, view)(*arrays_of(view), source, ids)
    at_once, apart, keeps_shapes = to_host(results)
    if not keeps_shapes:
        raise ValueError(
            "The model's state changes shape from step to step, so the loop cannot be compiled. "
            "Give its caches a fixed size, or use `autoregressive_sample`."
        )
    if differ(at_once, apart, tolerance):
        raise ValueError(
            "The model cannot predict step by step: it gives other logits for ids that come one "
            "by one than for the same ids at once. A layer that looks at positions needs a public "
            "`mode`, and a cache in predict mode. Or decode an eval view with "
            "`autoregressive_sample(..., eval_mode=True)`."
        )
    return numpy.asarray(apart)


def _both_ways(
    view: Layer, weights: Tree, state: Tree, rng: Key, source: Array, ids: Array
) -> Tree:
    stepper = Stepper(view, weights, state, rng, source, ids.shape)
    at_once, _ = stepper.feed(ids, stepper.empty_state)
    _, before = stepper.feed(ids[:, :-1], stepper.empty_state)
    apart, after = stepper.feed(ids[:, -1:], before)
    sizes = [[x.shape for x in fastmath.tree_leaves(shapes.signature(s))] for s in (before, after)]
    return at_once, apart, sizes[0] == sizes[1]


def differ(logits: numpy.ndarray, others: numpy.ndarray, tolerance: float) -> bool:
    """Tells whether `|logits - others| > tolerance * |logits|`, over the ids that have a chance."""
    matters = numpy.isfinite(logits) & (logits > logits.max(axis=-1, keepdims=True) - 30)
    ours, theirs = logits[matters].astype(float), others[matters].astype(float)
    return not numpy.linalg.norm(ours - theirs) <= tolerance * numpy.linalg.norm(ours)  # Or NaN.
