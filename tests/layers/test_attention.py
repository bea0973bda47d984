import jax
import numpy as np
import pytest
from helpers import initialised
from numpy.testing import assert_allclose

from stackwise import layers as tl

Q, K, V = np.random.default_rng(0).standard_normal((3, 2, 5, 4), np.float32)


def test_causal_attention_matches_jax(backend):
    expected = jax.nn.dot_product_attention(*(x[:, :, None] for x in (Q, K, V)), is_causal=True)
    assert_allclose(tl.DotProductCausalAttention()((Q, K, V)), expected[:, :, 0], atol=1e-5)


def test_a_query_that_may_see_nothing_gets_zeros(backend):
    mask = np.ones((2, 5, 5), bool)
    mask[0, 1] = False
    y = np.asarray(tl.DotProductAttention()((Q, K, V, mask)))
    assert (np.abs(y).sum(-1) > 0).tolist() == mask.any(-1).tolist()


def test_a_mask_of_the_wrong_rank_is_refused():
    with pytest.raises(tl.LayerError, match="PaddingMask"):
        tl.PureAttention(2)((Q, K, V, np.ones((2, 5, 5), bool)))


def test_attention_dropout_acts_only_in_training():
    train, plain = tl.DotProductCausalAttention(0.5), tl.DotProductCausalAttention(0.0)
    assert not np.allclose(train((Q, K, V)), plain((Q, K, V)))
    assert_allclose(train.with_mode("eval")((Q, K, V)), plain((Q, K, V)))


@pytest.mark.parametrize("use_dconv", [False, True])
def test_predict_mode_matches_the_whole_sequence(use_dconv, backend):
    layer = initialised(tl.CausalAttention(4, 2, max_inference_length=5, use_dconv=use_dconv), Q)
    view = layer.with_mode("predict")
    steps = [view(part) for part in np.split(Q, [1, 4], axis=1)]
    assert_allclose(np.concatenate(steps, axis=1), layer(Q), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tl.CausalAttention(4, max_inference_length=5, mode="predict"), "is full"),
        (lambda: tl.PositionalEncoding(max_len=5, mode="predict"), "beyond max_len=5"),
    ],
)
def test_going_past_the_end_is_an_error_or_nan_when_compiled(make, reason):
    layer = initialised(make(), Q[:, :1])
    assert np.isfinite(layer(Q)).all()
    with pytest.raises(tl.LayerError, match=reason):
        layer(Q[:, :1])
    y, _ = jax.jit(layer.pure_fn)(Q[:, :1], layer.weights, layer.state, layer.rng)
    assert np.isnan(y).all()


def test_only_an_unused_cache_adapts_to_another_batch_size():
    layer = initialised(tl.CausalAttention(4, mode="predict"), Q)
    assert_allclose(layer(Q[:1]), layer.with_mode("eval")(Q[:1]), atol=1e-5)
    with pytest.raises(tl.LayerError, match="batch size changed"):
        layer(Q)


def test_positions_beyond_max_len_are_refused():
    with pytest.raises(tl.LayerError, match="max_len=4"):
        initialised(tl.PositionalEncoding(max_len=4), Q)(Q)


def test_positions_start_at_random_offsets_in_training():
    zeros = np.zeros((1, 2, 3), np.float32)
    layer = initialised(
        tl.PositionalEncoding(8, start_from_zero_prob=0.5, max_offset_to_add=4), zeros
    )
    first = jax.vmap(lambda key: layer(zeros, rng=key)[0, 0, 0])(jax.random.split(layer.rng, 4000))
    shares = [np.isclose(first, np.sin(start)).mean() for start in range(4)]
    assert_allclose(shares, [0.625, 0.125, 0.125, 0.125], atol=0.025)


def test_positional_dropout_is_shared_along_the_sequence():
    layer = initialised(tl.PositionalEncoding(8, dropout=0.5), np.zeros((1, 5, 32), np.float32))
    layer.weights = np.ones_like(layer.weights)
    y = np.asarray(layer(np.zeros((1, 5, 32), np.float32)))
    assert set(y.ravel()) == {0, 2}
    assert (y == y[:, :1]).all()
