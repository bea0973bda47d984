"""Fixed-base positions, against their formula."""

import numpy as np
import pytest
from helpers import with_random_weights
from numpy.testing import assert_allclose

from stackwise import fastmath, shapes
from stackwise import layers as tl
from stackwise.errors import LayerError

BASES = (2, 3)
X = np.zeros((2, 7, 6), np.float32)


@pytest.fixture(autouse=True)
def on_numpy():
    with fastmath.use_backend("numpy"):
        yield


def encoding(mode, n_digits=3, **options):
    layer = tl.FixedBasePositionalEncoding(BASES, n_digits, mode=mode, **options)
    return with_random_weights(layer, np.zeros((1, 1, 2 * n_digits), np.float32))


def expected(layer, positions):
    w, start = layer.weights
    vectors = np.array(
        [
            np.concatenate(
                [
                    sum(t // b**i % b * w[j][i][0] for j, b in enumerate(BASES))
                    for i in range(len(w[0]))
                ]
            )
            for t in positions
        ]
    )
    vectors[0] += start[0, 0]
    return vectors


@pytest.mark.parametrize("n_digits", [3, 40])
def test_eval_mode_follows_the_formula(n_digits):
    layer = encoding("eval", n_digits)
    got = layer(np.ones((1, 7, 2 * n_digits), np.float32))[0]
    assert_allclose(got, 1 + expected(layer, range(7)), atol=1e-5)


def test_predict_mode_continues_the_sequence_up_to_its_limit():
    layer = encoding("predict")
    got = np.concatenate([layer(piece) for piece in np.split(X, [3, 4], axis=1)], axis=1)
    assert_allclose(got[1], expected(layer, range(7)), atol=1e-5)
    with pytest.raises(LayerError, match="Raise n_digits"):
        layer(X[:, :1])


def test_training_draws_an_offset_and_a_dropout_for_each_example():
    layer = encoding("train", start_from_zero_one_in=4, base_dropout_one_in=5)
    got = layer(np.zeros((4000, 5, 6), np.float32), rng=fastmath.random.get_prng(0))
    outcomes = [expected(layer, range(offset, offset + 5)) for offset in range(3)]
    outcomes.append(expected(layer, [0] * 5))
    shares = [np.mean(np.abs(got - x).max(axis=(1, 2)) < 1e-5) for x in outcomes]
    assert sum(shares) == pytest.approx(1)
    assert_allclose(shares, [0.4, 0.2, 0.2, 0.2], atol=0.03)


def test_every_base_starts_with_the_same_weights():
    (first, second), _ = tl.FixedBasePositionalEncoding(BASES, 3).init(shapes.signature(X))[0]
    assert_allclose(first, second)
    assert not np.array_equal(first[0], first[1])


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match="integers from 2"):
        tl.FixedBasePositionalEncoding([1, 3])
    with pytest.raises(LayerError, match="must divide the depth"):
        tl.FixedBasePositionalEncoding().init(shapes.signature(X))
