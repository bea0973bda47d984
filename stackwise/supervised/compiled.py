"""Compiles functions of a model once, and forgets them together with the model."""

import weakref
from collections.abc import Hashable
from contextvars import ContextVar

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.binding import Slot
from stackwise.base.paths import walk
from stackwise.fastmath.settings import current_precision, optimizations_are_on
from stackwise.fastmath.types import Function, Tree

# By the slot that a model shares with its views. A function that held its model would keep its own
# entry alive, so it gets the model from the call that traces it.
_functions: weakref.WeakKeyDictionary[Slot, dict[Hashable, Function]] = weakref.WeakKeyDictionary()
_calling_model: ContextVar[Layer] = ContextVar("model")


def compiled(function: Function, model: Layer, **options: Hashable) -> Function:
    """Returns `partial(function, model, **options)`, compiled unless that was done before.

    Views of a model in one mode share the result. As the model's weights and state may change,
    `function` must take them as arguments.
    """
    known = _functions.setdefault(model._weights_slot, {})
    context = (fastmath.backend_name(), optimizations_are_on(), current_precision())
    key = (function, *options.items(), context, _settings(model))
    if key not in known:
        known[key] = _jit(function, options)
    jitted = known[key]

    def call(*arrays: Tree) -> Tree:
        token = _calling_model.set(model)
        try:
            return jitted(*arrays)
        finally:
            _calling_model.reset(token)

    return call


def _jit(function: Function, options: dict[str, Hashable]) -> Function:
    return fastmath.jit(lambda *arrays: function(_calling_model.get(), *arrays, **options))


def _settings(model: Layer) -> Hashable:
    """Returns the layers' plain attributes, such as modes and rates, which compiled code fixes."""
    return tuple(
        (name, value)
        for place in walk(model)
        for name, value in vars(place.layer).items()
        if isinstance(value, (str, int, float))
    )
