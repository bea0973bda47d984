"""Losses and metrics, which are layers or plain functions of arrays."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeGuard

from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.stack import as_items
from stackwise.config import registry
from stackwise.fastmath.types import Array, Tree

# A function gets the model's outputs, and then the rest of the batch, as separate arguments.
Measure: TypeAlias = Layer | Callable[..., Array]


def takes_arrays(given: object) -> TypeGuard[Callable[..., Array]]:
    """Tells a function of arrays from what makes a layer, which needs no arguments but gin's."""
    inner = _without_options(given)
    if not callable(given) or isinstance(given, Layer) or inspect.isclass(inner):
        return False
    parameters = inspect.signature(given).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return bool(required) and not registry.gets_its_arguments_from_gin(inner, required[0].name)


def as_layer(measure: Measure, role: str, example: str) -> Layer:
    """Returns a layer as it is, and wraps a function. `role` and `example` are for the error."""
    if isinstance(measure, Layer):
        return measure
    if not takes_arrays(measure):
        raise TypeError(
            f"{role} must be an instance of Layer, as in {example}, or a function such as "
            f"`f(outputs, targets)`; got {getattr(measure, '__name__', repr(measure))}."
        )
    return layer_of(measure)


def layer_of(function: Callable[..., Array]) -> Layer:
    """Returns a layer with the function's name, which takes one item per positional parameter."""
    inner = _without_options(function)
    name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.POSITIONAL_OR_KEYWORD and each.default is not each.empty:
            raise ValueError(
                f"The function {name} has `{each}`, which could be an option or an item of the "
                f"batch. Make it keyword-only, as in `*, {each}`, or remove its default."
            )
    return PureLayer(functools.partial(_measure, function), Fn(name, function).n_in, name=name)


def _measure(function: Callable[..., Array], inputs: Tree) -> Array:
    if isinstance(value := function(*as_items(inputs)), Layer):
        raise TypeError(
            "The function got the batch's arrays, but made a layer, not a number. Call it with its "
            "arguments, and pass that layer."
        )
    return value


def _without_options(function: Any) -> Any:
    """Looks through gin's wrappers and `functools.partial`."""
    function = inspect.unwrap(function)
    return _without_options(function.func) if isinstance(function, functools.partial) else function
