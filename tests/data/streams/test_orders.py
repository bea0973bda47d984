import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stackwise import data
from stackwise.data.streams.orders import permutation


@pytest.mark.parametrize("n", [50, 70_001])
def test_orders_hold_each_example_once_and_are_unrelated(n):
    first, second = (np.array(list(permutation(n, seed))) for seed in (0, 1))
    assert_array_equal(np.sort(first), range(n))
    assert (
        np.abs(np.corrcoef([range(n), first, second, np.roll(first, 1)]) - np.eye(4)).max()
        < 4 / n**0.5
    )
    training, held_out = data.split(range(n), 0.2)
    assert (sorted([*training, *held_out]), len(held_out)) == (list(range(n)), round(n / 5))
