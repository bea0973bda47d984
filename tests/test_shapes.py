import numpy as np
import pytest

from stackwise import shapes
from stackwise.shapes import ShapeDtype


def test_equal_signatures_hash_alike_however_the_dtype_is_spelt():
    same = {
        ShapeDtype([2, 3]),
        ShapeDtype((2, 3), "float32"),
        shapes.signature(np.ones((2, 3), "f")),
    }
    assert len(same) == 1
    assert ShapeDtype((2, 3), np.int32) not in same


def test_signature_keeps_the_nesting():
    x, item = np.ones(2, np.float32), ShapeDtype((2,))
    assert shapes.signature([x, (x, None), {"a": item}]) == [item, (item, None), {"a": item}]
    with pytest.raises(TypeError, match="got a str"):
        shapes.signature("text")


def test_splice_signatures():
    a, b = ShapeDtype((1,)), ShapeDtype((2,))
    assert shapes.splice_signatures(a, (), (b, a)) == (a, b, a)
    assert shapes.splice_signatures((), a) == a


def test_assert_same_shape():
    shapes.assert_same_shape(np.ones(2), np.zeros(2))
    with pytest.raises(AssertionError, match=r"\(2,\); expected \(3,\)"):
        shapes.assert_same_shape(np.ones(2), np.ones(3))
