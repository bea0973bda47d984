"""Layers made from plain functions."""

import functools
import inspect
from typing import Any

from stackwise import fastmath
from stackwise.base.errors import layer_error, wrong_input_count
from stackwise.base.layer import Layer
from stackwise.base.stack import as_items
from stackwise.base.traits import Traits
from stackwise.config import configurable
from stackwise.fastmath.types import Function, Tree

__all__ = ["Fn", "PureLayer", "to_list"]


class PureLayer(Layer):
    """A layer with no weights and no state, which applies `forward_fn` to its inputs.

    The function gets one input bare, and several as one tuple. `Fn` is usually more convenient.
    """

    def __init__(
        self,
        forward_fn: Function,
        n_in: int = 1,
        n_out: int = 1,
        name: str = "PureLayer",
        *,
        traits: Traits | None = None,
    ) -> None:
        super().__init__(n_in, n_out, name)
        self._forward_fn = forward_fn
        if traits is not None:
            self.traits = traits

    def forward(self, inputs: Tree) -> Tree:
        n_given = len(as_items(inputs))
        if n_given != self.n_in:
            raise layer_error(self, "forward", inputs, wrong_input_count(self, n_given))
        outputs = self._forward_fn(inputs)
        if outputs is None and self.n_out:
            raise ValueError("The layer's function returned None. Return the outputs.")
        return () if outputs is None else outputs

    def _captured_mode(self) -> object:
        function = self._forward_fn
        if isinstance(function, functools.partial) and function.func is _call_with_items:
            function = function.args[0]
        if inspect.isfunction(function) and "mode" in function.__code__.co_freevars:
            return inspect.getclosurevars(function).nonlocals["mode"]
        return None


@configurable("trax.layers")
def Fn(name: str, f: Function, n_out: int = 1, *, traits: Traits | None = None) -> PureLayer:
    """Returns a layer that applies `f`, and takes one stack item per positional parameter of `f`.

    To keep a model picklable, use a module-level function, and fix its options by keyword with
    `functools.partial`. `traits` says what the library may assume of `f`.

    >>> Fn("SumAndDifference", lambda a, b: (a + b, a - b), n_out=2)((5, 3))
    (8, 2)
    """
    n_in = 0
    for parameter in inspect.signature(f).parameters.values():
        is_option = parameter.kind is parameter.KEYWORD_ONLY
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_variadic or is_option != (parameter.default is not parameter.empty):
            raise ValueError(
                f"Fn({name!r}) cannot tell how many inputs its function takes, because of the "
                f"parameter `{parameter}`. Wrap the function in one that takes only the inputs."
            )
        n_in += not is_option
    return PureLayer(functools.partial(_call_with_items, f), n_in, n_out, name, traits=traits)


def _call_with_items(f: Function, inputs: Tree) -> Tree:
    return f(*as_items(inputs))


def to_list(outputs: Tree) -> Any:
    """Converts a layer's outputs to nested Python lists, which are easy to compare."""
    lists = fastmath.nested_map(lambda array: array.tolist(), outputs)
    return list(lists) if isinstance(lists, tuple) else lists
