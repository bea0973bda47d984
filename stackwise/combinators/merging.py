"""Layers that merge several stack items into one, or split one into several."""

from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.stack import as_items, as_stack
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree


@configurable("trax.layers")
class Concatenate(Layer):
    """Joins the top `n_items` arrays along `axis`."""

    traits = STOCK

    def __init__(self, n_items: int = 2, axis: int = -1) -> None:
        name = "Concatenate" if axis == -1 else f"Concatenate_axis{axis}"
        super().__init__(n_in=n_items, name=name)
        self._axis = axis

    def forward(self, xs: Tree) -> Array:
        return np.concatenate(as_items(xs), axis=self._axis)


@configurable("trax.layers")
class Split(Layer):
    """Cuts an array into `n_items` equal parts along `axis`."""

    traits = STOCK

    def __init__(self, n_items: int = 2, axis: int = -1) -> None:
        super().__init__(n_out=n_items)
        self._axis = axis

    def forward(self, x: Array) -> Tree:
        return as_stack(np.split(x, self.n_out, axis=self._axis))


@configurable("trax.layers")
def Add() -> PureLayer:
    """Maps `(a, b)` to `a + b`."""
    return Fn("Add", _add, traits=STOCK)


def _add(a: Array, b: Array) -> Array:
    return a + b


@configurable("trax.layers")
def SubtractTop() -> PureLayer:
    """Maps `(a, b)` to `b - a`."""
    return Fn("SubtractTop", _subtract_top, traits=STOCK)


def _subtract_top(a: Array, b: Array) -> Array:
    return b - a


@configurable("trax.layers")
def Multiply() -> PureLayer:
    """Maps `(a, b)` to `a * b`."""
    return Fn("Multiply", _multiply, traits=STOCK)


def _multiply(a: Array, b: Array) -> Array:
    return a * b


@configurable("trax.layers")
def Gate() -> PureLayer:
    """Maps `(memory, gate, candidate)` to `gate * memory + (1 - gate) * candidate`."""
    return Fn("Gate", _gate, traits=STOCK)


def _gate(memory: Array, gate: Array, candidate: Array) -> Array:
    return gate * memory + (1.0 - gate) * candidate
