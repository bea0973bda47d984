"""Recurrent layers on a padded batch, against each sequence alone."""

import pickle

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, assert_trees_equal, with_random_weights
from numpy.testing import assert_allclose

from stackwise import errors, fastmath, shapes
from stackwise import layers as tl
from stackwise.base.stack import as_items

X = np.random.default_rng(0).standard_normal((5, 4, 3), np.float32)
CARRY = np.random.default_rng(1).standard_normal((5, 6), np.float32)
# Padding nowhere, on the right, on the left, in between and everywhere.
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 0, 1], [0, 0, 0, 0]], bool)


def both_ways_with_carries(**mask):
    merge = tl.Serial(tl.Select([0, 2, 1, 3]), tl.Concatenate())
    return tl.Bidirectional(tl.LSTM(3, return_state=True, **mask), merge_layer=merge)


LAYERS = {
    "LSTM": lambda **mask: tl.LSTM(3, return_state=True, initial_state=True, **mask),
    "GRU": lambda **mask: tl.GRU(2, **mask),
    "SRU": lambda **mask: tl.SRU(3, tl.Sigmoid(), **mask),
    "both ways": both_ways_with_carries,
    "SRU both ways": lambda **mask: tl.Bidirectional(tl.SRU(3, **mask)),
}


@pytest.fixture
def _on_numpy():
    with fastmath.use_backend("numpy"):
        yield


@pytest.mark.usefixtures("_on_numpy")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("mask", [MASK, 7 * MASK, MASK[:, None, None]], ids=["bool", "ids", "4d"])
def test_each_row_gets_what_it_gets_alone(name, mask):
    plain, masked = LAYERS[name](), pickle.loads(pickle.dumps(LAYERS[name](takes_mask=True)))
    inputs, key = (X, CARRY)[: plain.n_in], fastmath.random.get_prng(0)
    signature = shapes.signature(inputs if inputs[1:] else X)
    assert_trees_equal(
        masked.init(shapes.signature((*inputs, mask)), key), plain.init(signature, key)
    )
    masked.weights = with_random_weights(plain, signature).weights

    padded = np.where(MASK[..., None], X, np.float32("nan"))
    ys, *carries = as_items(masked((padded, *inputs[1:], mask)))
    assert not ys[~MASK].any()
    for i, is_real in enumerate(MASK[:-1]):
        row = X[i : i + 1, is_real]
        alone = plain((row, CARRY[i : i + 1]) if inputs[1:] else row)
        found = ys[i : i + 1, is_real], [carry[i : i + 1] for carry in carries]
        assert_trees_close(found, alone, atol=1e-5)
    for carry in carries:
        assert_allclose(carry[-1], CARRY[-1] if inputs[1:] else 0)


@pytest.mark.slow
def test_the_gradients_are_those_without_the_padding():
    plain, masked = (
        with_random_weights(both_ways_with_carries(), X),
        both_ways_with_carries(takes_mask=True),
    )

    def gradients(layer, inputs):
        def loss(weights):
            outputs, _ = layer.pure_fn(inputs, weights, plain.state, None)
            return sum(jax.numpy.sin(y).sum() for y in outputs)

        return jax.jit(jax.grad(loss))(plain.weights)

    alone = gradients(plain, X[3:4, MASK[3]])
    assert_trees_close(gradients(masked, (X[3:4], MASK[3:4])), alone, atol=1e-5)


@pytest.mark.usefixtures("_on_numpy")
def test_predict_mode_goes_on_from_the_last_real_position():
    layer = with_random_weights(tl.LSTM(3, takes_mask=True), (X, MASK))
    view = layer.with_mode("predict")
    pieces = [view((X[:, i : i + 2], MASK[:, i : i + 2])) for i in (0, 2)]
    assert_allclose(np.concatenate(pieces, axis=1), layer((X, MASK)), atol=1e-6)


@pytest.mark.usefixtures("_on_numpy")
def test_bidirectional_must_be_told_of_a_mask_that_a_serial_takes():
    stack = tl.Serial(tl.Select([0, 1, 1]), [tl.GRU(2, takes_mask=True) for _ in range(2)])
    with pytest.raises(ValueError, match="pass takes_mask=True"):
        tl.Bidirectional(stack)
    layer = with_random_weights(tl.Bidirectional(stack, takes_mask=True), (X, MASK))
    assert_allclose(layer((X, MASK))[1:2, :2], layer((X[1:2, :2], MASK[1:2, :2])), atol=1e-6)


def test_mistakes_with_masks_are_named():
    with pytest.raises(ValueError, match="LSTM_3 takes no mask"):
        tl.Bidirectional(tl.LSTM(3), takes_mask=True)
    with pytest.raises(ValueError, match="needs axis=1"):
        tl.Scan(tl.GRUCell(3), takes_mask=True)
    for make in (tl.GRU, tl.SRU):
        with pytest.raises(errors.LayerError, match=r"mask bool\[5,1\] does not fit"):
            make(3, takes_mask=True).init(shapes.signature((X, MASK[:, :1])))
