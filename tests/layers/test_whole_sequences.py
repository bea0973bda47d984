"""A cell that runs over a whole sequence, against the same cell step by step."""

from unittest import mock

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, with_random_weights

from stackwise import fastmath, models
from stackwise import layers as tl


@pytest.mark.parametrize(
    "make", [lambda: tl.LSTM(3, return_state=True), lambda: models.RNNLM(5, 4, n_layers=2)]
)
def test_lstms_over_whole_sequences_give_the_gradients_of_single_steps(make):
    layer = make()
    x = (
        np.random.randn(2, 6, 4).astype("f")
        if layer.n_out == 2
        else np.arange(12).reshape(2, 6) % 5
    )
    weights, state = with_random_weights(layer, x).weights, layer.state

    def results():
        def loss(weights):
            outputs, _ = layer.with_mode("eval").pure_fn(x, weights, state, None)
            return sum(jax.numpy.sin(y).sum() for y in jax.tree.leaves(outputs))

        return jax.jit(jax.value_and_grad(loss))(weights)

    with mock.patch.object(tl.LSTMCell, "forward", side_effect=AssertionError):
        at_once = results()
    fastmath.set_optimizations(False)
    assert_trees_close(at_once, results(), rtol=1e-4, atol=1e-5)
