"""The one cache of compiled functions of a model. Its entries are freed with the model."""

import weakref
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any

from stackwise import fastmath
from stackwise.base.compiled.attributes import Snapshot
from stackwise.base.layer import Layer
from stackwise.base.variables import Variable
from stackwise.fastmath.settings import current_precision, optimizations_are_on
from stackwise.fastmath.types import Function, Key, Tree

# Kept outside the layers, so that they pickle, and by the variable that a model shares with its
# views. A function that held its model would keep its own entry alive, so it gets the model from
# the call that traces it.
_caches: weakref.WeakKeyDictionary[Variable, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
_calling_model: ContextVar[Layer] = ContextVar("model")


def cache_of(model: Layer) -> dict[Hashable, Any]:
    """Returns the dict in which a model and its views keep what is slow to find out again."""
    return _caches.setdefault(model.own_weights, {})


def compiled(
    function: Function, model: Layer, donated: tuple[int, ...] = (), **options: Hashable
) -> Function:
    """Returns `partial(function, model, **options)`, compiled unless that was done before.

    Views of a model in one mode share the result. As the model's weights and state may change,
    `function` must take them as arguments. The arguments at the `donated` places are used up.
    """
    cache, key = cache_of(model), _key(function, model, options)
    if key not in cache:
        cache[key] = _jit(function, donated, options)
    jitted = cache[key]

    def call(*arrays: Tree) -> Tree:
        token = _calling_model.set(model)
        try:
            return jitted(*arrays)
        finally:
            _calling_model.reset(token)

    return call


def compiled_call(model: Layer, x: Tree, weights: Tree, state: Tree, rng: Key) -> tuple[Tree, Tree]:
    """Like `model.pure_fn`, compiled."""
    results: tuple[Tree, Tree] = compiled(type(model).pure_fn, model)(x, weights, state, rng)
    return results


def _jit(function: Function, donated: tuple[int, ...], options: dict[str, Hashable]) -> Function:
    def traced(*arrays: Tree) -> Tree:
        model = _calling_model.get()
        cache = cache_of(model)
        jitted = cache.get(_key(function, model, options))
        results = function(model, *arrays, **options)
        # A layer may count its calls in an attribute. That must not make each call compile again.
        if jitted is not None:
            cache.setdefault(_key(function, model, options), jitted)
        return results

    return fastmath.jit(traced, donate_argnums=donated)


def _key(function: Function, model: Layer, options: dict[str, Hashable]) -> Hashable:
    return function, *options.items(), fixed_by_compiling(model)


def fixed_by_compiling(model: Layer) -> Hashable:
    """Returns all that a model's compiled code fixes, such as its layers' modes and rates."""
    return fastmath.backend_name(), optimizations_are_on(), current_precision(), Snapshot(model).key
