import numpy as np
import pytest

from stackwise.data.readers.meanings import is_missing, items_in, truth_in


def test_missing_cells():
    assert all(map(is_missing, [None, float("nan"), "", " N/A ", "?", "NULL", "\\N"]))
    assert not any(map(is_missing, [0, False, "0", "no", [], np.zeros(2)]))


def test_truth_values():
    cells = [True, " Yes", 1.0, "F", 0, 2, "maybe"]
    assert list(map(truth_in, cells)) == [True] * 3 + [False] * 2 + [None] * 2


@pytest.mark.parametrize(
    ("cell", "items"),
    [
        ("a; b c,d|", ["a", "b c", "d"]),
        (str(["it's", "a, b"]), ["it's", "a, b"]),
        (str(np.array(["a", "b"])), ["a", "b"]),
        ('["a", 1]', ["a", "1"]),
        ("[Men's, Women's]", ["Men's", "Women's"]),
        (np.array([1, 2]), [1, 2]),
        ("[]", []),
        (None, []),
    ],
)
def test_items(cell, items):
    assert items_in(cell) == items
