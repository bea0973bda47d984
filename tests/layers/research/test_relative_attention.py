"""Relative attention and resampling, against their formulas in plain NumPy."""

import pickle

import numpy as np
import pytest
from helpers import with_random_weights
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from stackwise import fastmath
from stackwise import layers as tl

DEPTH, N_HEADS, POOLING = 6, 2, 5
LENGTHS = [(1, 1), (4, 4), (1, 3), (2, 6), (3, 1), (6, 2)]

pytestmark = pytest.mark.usefixtures("on_numpy")


def vectors(*lengths):
    rng = np.random.default_rng(0)
    return tuple(rng.standard_normal((2, n, DEPTH), np.float32) for n in lengths)


def made(kind, separate_cls=False, **options):
    biases = tl.get_rel_att_inputs(DEPTH, N_HEADS)
    return kind(DEPTH, *biases, POOLING, separate_cls, N_HEADS, **options)


def by_the_formula(layer, queries, keys, values, mask, separate_cls=False):
    *projections, u, w, w_out, b_out = fastmath.tree_flatten(layer.weights)

    def heads(x, i):
        return (x @ projections[2 * i] + projections[2 * i + 1]).reshape(*x.shape[:-1], N_HEADS, -1)

    n_queries, n_keys = queries.shape[1], keys.shape[1]
    i, j = np.indices((n_queries, n_keys))
    if n_queries > n_keys:
        distances = n_queries // n_keys * j - i
    else:
        distances = (j - n_keys // n_queries * i) * POOLING
    angles = distances[..., None] * 10000.0 ** (-np.arange(0, DEPTH, 2) / DEPTH)
    p = heads(np.concatenate([np.sin(angles), np.cos(angles)], -1), 0)
    q, k, v = heads(queries, 1), heads(keys, 2), heads(values, 3)
    by_location = np.einsum("bihd,ijhd->bhij", q + w[0, :, 0], p)
    if separate_cls:
        by_location *= (i > 0) & (j > 0)
    scores = (np.einsum("bihd,bjhd->bhij", q + u[0, :, 0], k) + by_location) / np.sqrt(q.shape[-1])
    weights = softmax(np.where(mask, scores, -np.inf), axis=-1)
    return np.einsum("bhij,bjhd->bihd", weights, v).reshape(queries.shape) @ w_out + b_out


@pytest.mark.parametrize(("n_queries", "n_keys"), LENGTHS)
def test_causal_attention_follows_the_formula(n_queries, n_keys):
    inputs = vectors(n_queries, n_keys, n_keys)
    layer = with_random_weights(made(tl.RelativeAttentionLMLayer), inputs, 0.5)
    i, j = np.indices((n_queries, n_keys))
    shorter = min(n_queries, n_keys)
    mask = j * shorter // n_keys <= i * shorter // n_queries
    assert_allclose(layer(inputs), by_the_formula(layer, *inputs, mask), atol=1e-4)


@pytest.mark.parametrize(
    ("n_queries", "n_keys", "separate_cls"), [(4, 4, True), *((*pair, False) for pair in LENGTHS)]
)
def test_later_keys_get_their_own_distances(n_queries, n_keys, separate_cls):
    mask = np.ones((2, 1, 1, n_keys), bool)
    mask[1, ..., 3:] = False
    inputs = (*vectors(n_queries, n_keys, n_keys), mask)
    layer = with_random_weights(made(tl.RelativeAttentionLayer, separate_cls), inputs, 0.5)
    assert_allclose(layer(inputs)[0], by_the_formula(layer, *inputs, separate_cls), atol=1e-4)


def test_the_core_refuses_later_keys_that_have_no_distance():
    (x,), bias = vectors(3), np.zeros((1, 1, 1, DEPTH), np.float32)
    with pytest.raises(tl.LayerError, match="shows later keys"):
        tl.RelativeAttention(False)((bias, bias, x[0], x, x, x, np.ones((2, 1, 1, 3), bool)))


def test_the_wrapper_works_with_its_defaults_and_shows_its_weights():
    (x,) = vectors(4)
    layer = with_random_weights(tl.RelativeAttentionWrapper(DEPTH, mode="viz"), x)
    layer(x)
    (weights,) = fastmath.tree_leaves(layer.state)
    assert weights.shape == (2, 1, 4, 4)
    assert_array_equal(np.triu(weights, 1), 0)
    assert_allclose(weights.sum(-1), 1, rtol=1e-5)


def test_dropout_acts_only_in_training():
    (x,) = vectors(4)
    layer = with_random_weights(tl.RelativeAttentionWrapper(DEPTH, dropout=0.5), x)
    plain = with_random_weights(tl.RelativeAttentionWrapper(DEPTH), x)
    assert_array_equal(layer.with_mode("eval")(x), plain(x))
    assert not np.allclose(layer(x, rng=fastmath.random.get_prng(0)), plain(x))


def test_what_cannot_work_is_refused():
    (x,) = vectors(4)
    with pytest.raises(tl.LayerError, match=r"no cache.*eval_mode=True"):
        with_random_weights(tl.RelativeAttentionWrapper(DEPTH), x).with_mode("predict")(x)
    with pytest.raises(tl.LayerError, match="2 queries and 3 keys"):
        with_random_weights(made(tl.RelativeAttentionLMLayer), vectors(2, 3, 3))
    with pytest.raises(tl.LayerError, match="separate_cls needs as many"):
        with_random_weights(made(tl.RelativeAttentionLMLayer, True), vectors(2, 4, 4))
    with pytest.raises(tl.LayerError, match="multiple of 3; got 4"):
        with_random_weights(tl.LinearPooling(3, DEPTH), x)
    with pytest.raises(ValueError, match="must be even"):
        tl.RelativeAttentionWrapper(3)


def test_the_layers_pickle():
    kinds = tl.AveragePooling, tl.LinearPooling, tl.LinearUpsampling, tl.NaiveUpsampling
    layers = [kind(2, DEPTH) for kind in (*kinds, tl.NoUpsampling)]
    model = tl.Serial(layers, tl.ShiftRightCls(1), made(tl.RelativeAttentionLayer))
    assert str(pickle.loads(pickle.dumps(model))) == str(model)
