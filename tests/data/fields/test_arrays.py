import numpy as np
import pytest
from data.helpers import fitted_and_encoded
from numpy.testing import assert_allclose

from stackwise.data.fields import ArrayField

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 4, 5), np.uint8)


@pytest.mark.parametrize(
    ("cells", "dtype", "expected"),
    [
        ([[0.5, 2], [1, 3.5]], np.float32, [[0.5, 2], [1, 3.5]]),
        ([[1, 2], [3, 4]], np.int32, [[1, 2], [3, 4]]),
        (["1", 2], np.float32, [[1], [2]]),
        (IMAGES, np.float32, IMAGES[..., None] / 255),
    ],
    ids=["floats", "ids", "single numbers", "images"],
)
def test_arrays_come_back(cells, dtype, expected):
    field = ArrayField("x")
    batch = fitted_and_encoded(field, cells)
    assert (batch.dtype, batch.shape) == (dtype, np.shape(expected))
    assert_allclose([x["prediction"] for x in field.decode(batch)], expected, rtol=1e-6)


def test_a_whole_array_is_not_copied():
    assert np.shares_memory(ArrayField("x").parse_array(IMAGES, "x.npy")[1], IMAGES)


def test_another_shape_is_refused_with_its_row():
    with pytest.raises(ValueError, match="row 1: the inputs' shapes differ"):
        fitted_and_encoded(ArrayField("x"), [[1], [1, 2]])
