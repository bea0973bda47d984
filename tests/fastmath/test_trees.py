import collections

import numpy as np
import pytest

from stackwise import fastmath


def test_leaves_come_in_insertion_order():
    tree = (1, [2, None], {"b": 3, "a": 4}, ())
    assert fastmath.tree_flatten(tree) == [1, 2, None, 3, 4]
    assert fastmath.tree_leaves(tree) == [1, 2, 3, 4]


def test_unflatten_returns_the_rest_and_can_keep_subtrees():
    assert fastmath.tree_unflatten([1, 2, 3], (0, [0])) == ((1, [2]), [3])
    assert fastmath.tree_unflatten([1], (None, np.ones(2)), [None]) == ((None, 1), [])
    with pytest.raises(ValueError, match="more leaves"):
        fastmath.tree_unflatten([1], (0, 0))


def test_nested_map_at_a_level_and_on_named_tuples():
    assert fastmath.nested_map(len, (((1, 2), (3,)), ((1,),)), level=1) == ((2, 1), (1,))
    pair = collections.namedtuple("pair", "a b")
    assert fastmath.nested_map(abs, pair(-1, -2)).b == 2


def test_several_trees_are_matched_by_key():
    assert fastmath.nested_zip([{"a": 1, "b": 2}, {"b": 4, "a": 3}]) == {"a": (1, 3), "b": (2, 4)}
    assert fastmath.nested_zip([(1, (2,)), (3, (4,))]) == [(1, 3), [(2, 4)]]
    assert fastmath.nested_stack([(1, 2), (3, 4)])[1].tolist() == [2, 4]
    with pytest.raises(ValueError, match="nest differently"):
        fastmath.nested_map_multiarg(max, (1, 2), (1,))
