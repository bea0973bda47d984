import itertools
import pickle

import numpy as np
import pytest
from helpers import losses_of, make_loop, with_random_weights
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, models, shapes
from stackwise import layers as tl
from stackwise.models.research import rse

IDS = np.random.default_rng(0).integers(1, 5, (2, 8), np.int32)


def small(mode="train"):
    return models.ResidualShuffleExchange(5, 4, 0.1, 0.1, mode, n_blocks=1)


@pytest.mark.parametrize("n_bits", [1, 2, 4])
def test_the_shuffles_rotate_the_bits_of_each_position(n_bits):
    digits = [format(i, f"0{n_bits}b") for i in range(2**n_bits)]
    x = np.arange(2**n_bits)[None, :, None]
    with fastmath.use_backend("numpy"):
        assert rse.ShuffleLayer()(x).ravel().tolist() == [int(d[1:] + d[0], 2) for d in digits]
        assert_array_equal(rse.ReverseShuffleLayer()(rse.ShuffleLayer()(x)), x)


def test_a_unit_starts_with_the_residual_weight():
    unit = rse.ResidualSwitchUnit(2, residual_weight=0.8)
    weights, _ = unit.init(shapes.ShapeDtype((1, 2, 2)))
    assert_allclose(fastmath.tree_leaves(weights)[0], np.log([0.8 / 0.2] * 4), rtol=1e-6)


def test_a_length_that_is_no_power_of_two_is_refused():
    with pytest.raises(tl.LayerError, match="power of two; got 6"):
        with_random_weights(small(), IDS[:, :6])


def test_predict_mode_remembers_nothing():
    with fastmath.use_backend("numpy"):
        model = pickle.loads(pickle.dumps(with_random_weights(small(), IDS)))
        expected = model.with_mode("eval")(IDS)
        for predicting in model.with_mode("predict"), with_random_weights(small("predict"), IDS):
            predicting(IDS[::-1])
            assert_array_equal(predicting(IDS), expected)


def test_it_trains():
    batches = itertools.repeat((IDS, IDS[:, ::-1].copy(), np.ones(IDS.shape, np.float32)))
    losses = losses_of(make_loop(small(), batches), 20)
    assert losses[-1] < 0.8 * losses[0]
