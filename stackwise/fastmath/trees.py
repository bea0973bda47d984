"""Trees of arrays: tuples, lists and dicts, nested to any depth.

Leaves are ordered depth first, and dicts in insertion order as in Trax (JAX sorts their keys).
"""

from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from stackwise.fastmath.types import Function, Tree


def is_empty(tree: Tree) -> bool:
    """Tells whether `tree` is an empty tuple or list."""
    return isinstance(tree, (tuple, list)) and not tree


def _is_container(tree: Tree) -> bool:
    return isinstance(tree, (tuple, list, dict))


def _keys(container: Tree) -> Iterable[Any]:
    return container.keys() if isinstance(container, dict) else range(len(container))


def _rebuild(container: Tree, children: list[Tree]) -> Tree:
    if isinstance(container, dict):
        return dict(zip(container, children, strict=True))
    if hasattr(container, "_fields"):
        return type(container)(*children)
    return children if isinstance(container, list) else tuple(children)


def nested_map(f: Function, obj: Tree, level: int = 0, ignore_nones: bool = True) -> Tree:
    """Applies `f` to each leaf, or to each subtree that lies `level` steps above its leaves.

    >>> nested_map(lambda x: x + 1, (1, [2, None], {"a": 3}))
    (2, [3, None], {'a': 4})
    """
    if _is_at_level(obj, level):
        return None if ignore_nones and obj is None else f(obj)
    if not _is_container(obj):
        raise ValueError(f"A leaf lies less than {level} levels deep; use a lower `level`.")
    return _rebuild(obj, [nested_map(f, obj[key], level, ignore_nones) for key in _keys(obj)])


def _is_at_level(tree: Tree, level: int) -> bool:
    if not _is_container(tree):
        return level == 0
    return level > 0 and bool(tree) and all(_is_at_level(tree[k], level - 1) for k in _keys(tree))


def nested_map_multiarg(f: Function, *objs: Tree, ignore_nones: bool = True) -> Tree:
    """Applies `f` to corresponding leaves of several trees; the result nests like the first."""
    first = objs[0]
    if not _is_container(first):
        return None if ignore_nones and all(obj is None for obj in objs) else f(*objs)
    if not all(_is_container(obj) and set(_keys(obj)) == set(_keys(first)) for obj in objs):
        raise ValueError("The trees nest differently; they need the same lengths and keys.")
    children = [
        nested_map_multiarg(f, *(obj[key] for obj in objs), ignore_nones=ignore_nones)
        for key in _keys(first)
    ]
    return _rebuild(first, children)


def nested_zip(objs: Sequence[Tree]) -> Tree:
    """Turns a sequence of trees into one tree of lists and dicts, whose leaves are tuples."""
    return nested_map_multiarg(
        lambda *leaves: leaves, _with_lists(objs[0]), *objs[1:], ignore_nones=False
    )


def nested_stack(objs: Sequence[Tree], axis: int = 0, np_module: ModuleType = np) -> Tree:
    """Stacks corresponding leaves along a new axis. As in Trax, tuples become lists."""
    return stack_leaves(
        [_with_lists(objs[0]), *objs[1:]], lambda xs: np_module.stack(xs, axis=axis)
    )


def stack_leaves(trees: Sequence[Tree], stack: Function = np.stack) -> Tree:
    """Stacks corresponding leaves of several trees; the result nests like the first."""
    return nested_map_multiarg(lambda *leaves: stack(leaves), *trees)


def _with_lists(tree: Tree) -> Tree:
    """Replaces every tuple in `tree` with a list."""
    if not _is_container(tree):
        return tree
    children = [_with_lists(tree[key]) for key in _keys(tree)]
    return _rebuild(tree, children) if isinstance(tree, dict) else children


def leaves_with_positions(tree: Tree) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields `(position, leaf)`, where the position is the indices and keys that lead to it."""
    if not _is_container(tree):
        yield (), tree
        return
    for key in _keys(tree):
        for position, leaf in leaves_with_positions(tree[key]):
            yield (key, *position), leaf


def tree_flatten(tree: Tree) -> list[Any]:
    """Returns the leaves in order, `None` included."""
    if not _is_container(tree):
        return [tree]
    return [leaf for key in _keys(tree) for leaf in tree_flatten(tree[key])]


def tree_leaves(tree: Tree, ignore_nones: bool = True) -> list[Any]:
    """Returns the leaves in order, by default without `None`."""
    return [leaf for leaf in tree_flatten(tree) if leaf is not None or not ignore_nones]


def tree_unflatten(
    flat: Sequence[Any], tree: Tree, copy_from_tree: Sequence[Tree] | None = None
) -> tuple[Tree, list[Any]]:
    """Nests the first items of `flat` like `tree`; returns the result and the items left over.

    Subtrees that equal one in `copy_from_tree` are kept as they are, and use up no item.
    """
    items = list(reversed(flat))
    kept_subtrees = copy_from_tree or ()

    def fill(subtree: Tree) -> Tree:
        if any(_is_same(subtree, kept) for kept in kept_subtrees):
            return subtree
        if _is_container(subtree):
            return _rebuild(subtree, [fill(subtree[key]) for key in _keys(subtree)])
        if not items:
            raise ValueError(f"The tree has more leaves than the {len(flat)} items given.")
        return items.pop()

    return fill(tree), items[::-1]


def _is_same(tree: Tree, other: Tree) -> bool:
    """Compares by value, except that an array equals only itself."""
    if _is_container(tree) and type(tree) is type(other):
        keys = list(_keys(tree))
        return keys == list(_keys(other)) and all(_is_same(tree[k], other[k]) for k in keys)
    if hasattr(tree, "shape") or hasattr(other, "shape"):
        return tree is other
    return bool(tree == other)


def ordered_like(template: Tree, tree: Tree) -> Tree:
    """Returns `tree` with the containers and dict order of `template`; JAX sorts dicts' keys."""
    return nested_map_multiarg(lambda _, leaf: leaf, template, tree)
