"""The `in_axes` and `out_axes` of `vmap`, for backends that map with a loop."""

import numpy as np

from stackwise.fastmath.trees import nested_map, tree_leaves
from stackwise.fastmath.types import Array, Function, Tree


def map_with_axes(tree: Tree, axes: Tree, f: Function) -> Tree:
    """Applies `f(leaf, axis)`, where one entry of `axes` may stand for a whole subtree."""
    if isinstance(axes, dict):
        return {key: map_with_axes(tree[key], axes[key], f) for key in tree}
    if isinstance(axes, (tuple, list)):
        return tuple(map_with_axes(item, axis, f) for item, axis in zip(tree, axes, strict=True))
    return nested_map(lambda leaf: f(leaf, axes), tree)


def common_length(tree: Tree, axes: Tree, length: int | None = None) -> int:
    """Returns the size of the mapped axes, which must all be equal, and be `length` if given."""

    def length_of(x: Array, axis: int | None) -> int | None:
        return None if axis is None else np.shape(x)[axis]

    lengths = map_with_axes(tree, axes, length_of)
    distinct: set[int] = set(tree_leaves((lengths, length)))
    if len(distinct) != 1:
        raise ValueError(f"The mapped axes need one common length; got {sorted(distinct)}.")
    return distinct.pop()
