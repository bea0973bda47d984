"""Layers that reorder, copy and drop stack items without computing anything."""

import functools
from collections.abc import Sequence

from stackwise import fastmath
from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.stack import as_items, as_stack
from stackwise.base.traits import STOCK
from stackwise.combinators.serial import Serial
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath.types import Tree


@configurable("trax.layers")
def Select(indices: Sequence[int], n_in: int | None = None, name: str | None = None) -> PureLayer:
    """Replaces the top `n_in` items with those at `indices`, where 0 is the top.

    `n_in` defaults to `max(indices) + 1`.

    >>> Select([1, 0, 1])(("a", "b"))
    ('b', 'a', 'b')
    """
    indices = tuple(indices)
    if n_in is None:
        if not indices:
            raise ArgumentError("Select needs `n_in` when its `indices` are empty.")
        n_in = max(indices) + 1
    if not all(-n_in <= index < n_in for index in indices):
        raise ArgumentError(f"Select's indices {list(indices)} must lie below n_in={n_in}.")
    name = f"Select[{','.join(map(str, indices))}]" if name is None else name
    return PureLayer(functools.partial(_select, indices), n_in, len(indices), name, traits=STOCK)


def selected_indices(layer: Layer) -> tuple[int, ...] | None:
    """Returns the indices of a layer that `Select` made, and None for any other."""
    function = getattr(layer, "_forward_fn", None)
    if isinstance(function, functools.partial) and function.func is _select:
        return tuple(function.args[0])
    return None


def _select(indices: Sequence[int], stack: Tree) -> Tree:
    items = as_items(stack)
    return as_stack([items[index] for index in indices])


@configurable("trax.layers")
def Drop() -> PureLayer:
    """Drops the top item."""
    return Select([], 1, "Drop")


@configurable("trax.layers")
def Dup() -> PureLayer:
    """Copies the top item: `a` to `(a, a)`."""
    return Select([0, 0], 1, "Dup")


@configurable("trax.layers")
def Swap() -> PureLayer:
    """Swaps the top two items: `(a, b)` to `(b, a)`."""
    return Select([1, 0], 2, "Swap")


@configurable("trax.layers")
def FlattenList() -> PureLayer:
    """Turns one item of nested tuples into a flat tuple."""
    return Fn("FlattenList", _flatten, traits=STOCK)


def _flatten(item: Tree) -> Tree:
    return tuple(fastmath.tree_flatten(item))


@configurable("trax.layers")
def SerialWithSideOutputs(
    layers: Sequence[Layer], n_side_outputs: int | Sequence[int] = 1
) -> Serial:
    """Like `Serial`, but moves each layer's last outputs to the bottom, out of later layers' way.

    With `F` and `G` each giving a main and a side output, the stack goes
    `x -> (f, f_side) -> (g, f_side, g_side)`. `n_side_outputs` is one number, or one per layer.
    """
    counts = [n_side_outputs] * len(layers) if isinstance(n_side_outputs, int) else n_side_outputs
    if len(counts) != len(layers):
        raise ArgumentError(f"n_side_outputs has {len(counts)} entries for {len(layers)} layers.")
    # Side outputs must go below every input that a layer will take, so count those inputs first.
    depth = n_available = 0
    for layer, n_side in zip(layers, counts, strict=True):
        depth += max(0, layer.n_in - n_available)
        n_available = max(0, n_available - layer.n_in) + layer.n_out - n_side
    steps: list[Layer] = []
    for layer, n_side in zip(layers, counts, strict=True):
        depth += layer.n_out - layer.n_in
        n_main = layer.n_out - n_side
        main, side, below = range(n_main), range(n_main, layer.n_out), range(layer.n_out, depth)
        steps += [layer, Select([*main, *below, *side], depth)]
    return Serial(steps)
