"""Linear attention, against the quadratic formula."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from stackwise import fastmath
from stackwise import layers as tl
from stackwise.errors import LayerError

LENGTH = 150  # More than two chunks.
Q, K, V = np.random.default_rng(0).standard_normal((3, 4, LENGTH, 3), np.float32)


def quadratic(is_seen):
    weights = (np.maximum(Q, 0) + 0.001) @ (np.maximum(K, 0) + 0.001).swapaxes(1, 2) * is_seen
    return weights @ V / np.maximum(weights.sum(-1, keepdims=True), 1e-30)


def test_masked_keys_are_left_out_and_an_empty_row_gives_zeros():
    mask = np.arange(LENGTH) < np.array([[100], [0]])
    with fastmath.use_backend("numpy"):
        found, _ = tl.FavorAttention(n_heads=2)((Q, K, V, mask[:, None, None]))
        with pytest.raises(LayerError, match="one entry for each example"):
            tl.FavorAttention(n_heads=1)((Q, K, V, mask))
    assert_allclose(found, quadratic(np.repeat(mask, 2, axis=0)[:, None]), atol=1e-5)


@pytest.mark.parametrize(("mode", "cuts"), [("eval", []), ("predict", [1, 71, 72])])
def test_causal_sums_run_across_chunks_and_calls(mode, cuts):
    layer, pieces = tl.CausalFavorAttention(mode=mode), (np.split(x, cuts, 1) for x in (Q, K, V))
    with fastmath.use_backend("numpy"):
        found = np.concatenate([layer(piece) for piece in zip(*pieces, strict=True)], axis=1)
    assert_allclose(found, quadratic(np.tri(LENGTH)), atol=1e-5)


def test_the_gradient_holds_nothing_of_quadratic_size():
    layer = tl.CausalFavorAttention()

    def n_elements(length):
        x = jax.ShapeDtypeStruct((1, length, 8), np.float32)
        traced = jax.make_jaxpr(jax.grad(lambda x: layer((x, x, x)).sum()))(x)
        return sum(y.aval.size for step in traced.eqns for y in step.outvars)

    assert n_elements(8192) < 8.1 * n_elements(1024)


def test_the_approximate_softmax_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="use_approximate_softmax"):
        tl.Favor(4, use_approximate_softmax=True)
