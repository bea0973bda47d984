"""Reversible layers with no weights, which only move data."""

from collections.abc import Sequence

from stackwise import fastmath
from stackwise.base.stack import as_items, as_stack
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.core.probes import print_shapes
from stackwise.layers.reversible.layer import ReversibleLayer


class _Rearranging(ReversibleLayer):
    """A reversible layer whose inputs follow from its outputs alone. Subclasses write `_undo`."""

    def reverse(
        self,
        output: Tree,
        weights: Tree = (),
        state: Tree = (),
        new_state: Tree = (),
        rng: Key | None = None,
    ) -> Tree:
        return self._undo(output)

    def _undo(self, output: Tree) -> Tree:
        raise NotImplementedError


@configurable("trax.layers")
class ReversibleSelect(_Rearranging):
    """A `Select` that keeps each of its inputs at least once."""

    traits = STOCK

    def __init__(
        self, indices: Sequence[int], n_in: int | None = None, name: str | None = None
    ) -> None:
        n_in = max(indices) + 1 if n_in is None else n_in
        if set(indices) != set(range(n_in)):
            raise ArgumentError(
                f"indices must name each of the {n_in} inputs; got {list(indices)}."
            )
        name = f"ReversibleSelect[{','.join(map(str, indices))}]" if name is None else name
        super().__init__(n_in, len(indices), name)
        self._indices = tuple(indices)

    def forward(self, inputs: Tree) -> Tree:
        return as_stack([as_items(inputs)[index] for index in self._indices])

    def _undo(self, output: Tree) -> Tree:
        return as_stack([as_items(output)[self._indices.index(i)] for i in range(self.n_in)])


@configurable("trax.layers")
def ReversibleSwap() -> ReversibleSelect:
    """Maps `(a, b)` to `(b, a)`."""
    return ReversibleSelect([1, 0], 2, "ReversibleSwap")


@configurable("trax.layers")
class ReversibleConcatenatePair(_Rearranging):
    """Maps two arrays of one shape to two copies of their concatenation along the last axis."""

    traits = STOCK

    def __init__(self) -> None:
        super().__init__(n_in=2, n_out=2)

    def forward(self, inputs: Tree) -> Tree:
        a, b = inputs
        if a.shape != b.shape:  # The reverse cuts in the middle.
            raise ValueError(f"Both inputs need the same shape; got {a.shape} and {b.shape}.")
        joined = np.concatenate([a, b], axis=-1)
        return joined, joined

    def _undo(self, output: Tree) -> Tree:
        return tuple(np.split(output[0], 2, axis=-1))


@configurable("trax.layers")
class ReversibleReshape(_Rearranging):
    """Reshapes the first axes of `n_in` arrays from `shape1` to `shape2`."""

    traits = STOCK

    def __init__(self, shape1: Sequence[int], shape2: Sequence[int], n_in: int = 1) -> None:
        super().__init__(n_in, n_in, f"ReversibleReshape_{shape1}_{shape2}")
        self._shapes = tuple(shape1), tuple(shape2)

    def forward(self, inputs: Tree) -> Tree:
        return fastmath.nested_map(lambda x: _reshape(x, *self._shapes), inputs)

    def _undo(self, output: Tree) -> Tree:
        return fastmath.nested_map(lambda y: _reshape(y, *reversed(self._shapes)), output)


def _reshape(x: Array, old: tuple[int, ...], new: tuple[int, ...]) -> Array:
    return np.reshape(x, new + x.shape[len(old) :])


@configurable("trax.layers")
class ReversiblePrintShape(_Rearranging):
    """A `PrintShape` that may stand in a `ReversibleSerial`."""

    traits = STOCK

    def __init__(self, n_in: int = 1, msg: str = "") -> None:
        super().__init__(n_in, n_in)
        self._message = msg

    def forward(self, xs: Tree) -> Tree:
        return print_shapes(self._message, xs)

    def _undo(self, output: Tree) -> Tree:
        return output
