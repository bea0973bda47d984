import numpy as np
import pytest
from data.helpers import only
from numpy.testing import assert_array_equal

from stackwise import data


def test_padding_to_a_multiple_and_with_the_default_value():
    assert only(data.PadToLength({0: 4}, multiple=True), np.ones(5)).tolist() == [1] * 5 + [0] * 3
    assert len(only(data.PadToLength({0: 4}, multiple=True), np.ones(8))) == 8


def test_pad_to_length_pads_only_the_first_axis_and_needs_lengths():
    (padded,) = data.PadToLength({0: 3}, {0: 7})([np.ones((2, 2))])
    assert_array_equal(padded, [[1, 1], [1, 1], [7, 7]])
    with pytest.raises(ValueError, match="needs len_map"):
        data.PadToLength()


def test_truncating_a_matrix_keeps_its_corner():
    (corner,) = only(data.TruncateToLength({0: (2, 2)}), np.arange(9).reshape(3, 3))
    assert corner.tolist() == [[0, 1], [3, 4]]
