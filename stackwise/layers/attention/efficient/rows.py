"""Applies a function to the rows of arrays, a few at a time, to bound the memory that it takes."""

from stackwise import fastmath
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import stack_leaves
from stackwise.fastmath.types import Function, Tree


def in_groups(function: Function, n_at_once: int | None, *trees: Tree) -> Tree:
    """Computes `function(*trees)` from at most `n_at_once` rows at a time; None takes all."""
    if not n_at_once or n_at_once >= (n_rows := _n_rows(trees)):  # An export has no number of rows.
        return function(*trees)
    size = max(n for n in range(1, n_at_once + 1) if n_rows % n == 0)
    groups = fastmath.nested_map(lambda x: np.reshape(x, (-1, size, *x.shape[1:])), trees)
    # Without `remat`, gradients would store the scores of every group after all.
    results = fastmath.map(fastmath.remat(lambda group: function(*group)), groups)
    return fastmath.nested_map(lambda y: np.reshape(y, (n_rows, *y.shape[2:])), results)


def one_by_one(function: Function, *trees: Tree) -> Tree:
    """Calls `function` on each row in a Python loop, and stacks the results."""
    return as_rows([function(*row_of(trees, i)) for i in range(_n_rows(trees))])


def as_rows(trees: list[Tree]) -> Tree:
    """Stacks the trees' arrays along a new first axis."""
    return stack_leaves(trees, lambda leaves: np.stack([np.asarray(x) for x in leaves]))


def row_of(tree: Tree, index: int) -> Tree:
    """Returns one row of each array."""
    return fastmath.nested_map(lambda x: x[index], tree)


def as_one_row(tree: Tree) -> Tree:
    """Gives each array a first axis of size 1."""
    return fastmath.nested_map(lambda x: x[None], tree)


def _n_rows(tree: Tree) -> int:
    return int(fastmath.tree_leaves(tree)[0].shape[0])
