import numpy as np
import pytest
from data.helpers import only

from stackwise import data
from stackwise.data.stages.batching import pad_to_max_dims


def test_bare_arrays_are_batched_along_the_first_axis():
    (batch,) = data.Batch(2)(np.arange(9).reshape(3, 3))
    assert batch.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_one_boundary_per_axis_pads_to_its_multiples():
    arrays = [np.ones((2, 3)), np.ones((5, 1))]
    assert pad_to_max_dims(arrays, [4, 12]).shape == (2, 8, 12)
    assert pad_to_max_dims(arrays, [None, 12]).shape == (2, 5, 12)
    with pytest.raises(ValueError, match="each of the 2 axes"):
        pad_to_max_dims(arrays, [4])


def test_buckets_drop_leftovers_and_pad_short_batches_to_a_power_of_two():
    batches = data.BucketByLength([32], [2, 1])(np.ones(n) for n in (3, 5, 16, 2, 7))
    assert [batch.shape for batch in batches] == [(2, 8), (2, 32)]


def test_an_example_too_long_for_every_bucket_is_not_dropped_silently():
    with pytest.raises(ValueError, match="length 9"):
        only(data.BucketByLength([4], [1]), (np.ones(9), np.int32(1)))
