"""Activations, core layers, normalisation and initializers, beyond the recorded cases."""

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import layers as tl
from stackwise import shapes

X = np.random.default_rng(0).standard_normal((8, 6), np.float32)
KEY = np.array([0, 1], np.uint32)


def applied(layer, x):
    layer.init(shapes.signature(x))
    return np.asarray(layer(x))


def test_glu(backend):
    assert_allclose(tl.Glu()(X), jax.nn.glu(X), rtol=1e-5)
    with pytest.raises(tl.LayerError, match="even"):
        tl.Glu()(X[:, :3])


@pytest.mark.parametrize("make", [tl.Elu, tl.Selu, tl.Softplus, tl.Sigmoid, tl.Swish, tl.Gelu])
def test_gradients_stay_finite_for_large_inputs(make):
    assert np.isfinite(jax.grad(lambda x: make()(x).sum())(np.array([-200.0, 0, 200]))).all()


def test_dropout_keeps_the_mean_and_shares_axes(backend):
    y = applied(tl.Dropout(0.25, shared_axes=[-2]), np.ones((100, 3, 200), np.float32))
    assert_allclose(np.unique(y), [0, 1 / 0.75])
    assert_allclose((y == 0).mean(), 0.25, atol=0.01)
    assert_array_equal(y[:, 0], y[:, 2])


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: tl.Dropout(1.0), "rate"),
        (lambda: tl.Dropout(-0.1), "rate"),
        (lambda: tl.Dense(0), "n_units"),
        (lambda: tl.Dense(2.5), "n_units"),
        (lambda: tl.Embedding("9", 2), "vocab_size"),
        (lambda: tl.CausalAttention(5, n_heads=2), "n_heads"),
        (lambda: tl.LocallyConnected1d(1, 2, padding="SAME"), "kernel_size"),
        (lambda: tl.ScaledInitializer(-1, -2, 1.0, "fan", "normal"), "mode"),
    ],
)
def test_bad_arguments_are_named(make, name):
    with pytest.raises(ValueError, match=f"^{name}"):
        make()


def test_embedding_refuses_float_ids():
    with pytest.raises(tl.LayerError, match="must be integers"):
        applied(tl.Embedding(3, 2), X)


def test_l2_normalize(backend):
    assert_allclose(tl.L2Normalize()(X), X / np.linalg.norm(X, axis=-1, keepdims=True), rtol=1e-5)
    assert_allclose(np.linalg.norm(tl.L2Normalize(axis=0)(X), axis=0), 1, rtol=1e-5)
    assert not tl.L2Normalize()(0 * X).any()


def test_l2_normalize_has_a_finite_gradient_at_zero():
    assert np.isfinite(jax.grad(lambda x: tl.L2Normalize()(x).sum())(0 * X)).all()


def test_random_uniform_can_agree_across_devices():
    def n_distinct(sync):
        layer = tl.RandomUniform(sync=sync)
        draws = jax.vmap(lambda key: layer((), rng=key), axis_name="batch")(
            jax.random.split(KEY, 4)
        )
        return len(set(draws.tolist()))

    assert (n_distinct(True), n_distinct(False)) == (1, 4)


@pytest.mark.parametrize("options", [{}, {"center": False}, {"scale": False}])
def test_batch_norm_with_an_integer_axis_and_without_some_weights(options, backend):
    y = applied(tl.BatchNorm(axis=0, **options), X)
    assert_allclose(y, scipy.stats.zscore(X), atol=1e-4)


def test_batch_norm_says_which_axes_to_name():
    with pytest.raises(tl.LayerError, match=r"axis=\(0,\)"):
        applied(tl.BatchNorm(), X)


def test_gaussian_densities_match_scipy(backend):
    x, mean, variances = X[:, :2], X[0, 2:4], np.array([2.0, 0.5])
    expected = scipy.stats.multivariate_normal(mean, variances).logpdf(x)
    assert_allclose(tl.log_gaussian_diag_pdf(x, mean, variances), expected, rtol=1e-5)
    assert_allclose(tl.log_gaussian_pdf(x, mean, np.diag(variances)), expected, rtol=1e-5)


def test_multigaussian_loss_is_the_mixtures_negative_log_likelihood(backend):
    preds, target = X[:1], np.array([[0.3]])
    logits, means, scales = preds.reshape(3, 2)
    densities = scipy.stats.norm(means, np.sqrt(scales**2 + 1e-6)).pdf(0.3)
    expected = -np.log(scipy.special.softmax(logits) @ densities)
    assert_allclose(tl.multigaussian_loss(preds, target, ngauss=2), [expected], rtol=1e-4)


def test_sampling_follows_the_tempered_distribution():
    logits = np.array([0.0, 1.0, 2.0])
    ids = tl.logsoftmax_sample(np.tile(logits, (20_000, 1)), temperature=2.0)
    assert_allclose(np.bincount(ids) / len(ids), scipy.special.softmax(logits / 2), atol=0.01)


@pytest.mark.parametrize("distribution", ["normal", "uniform", "truncated_normal"])
def test_scaled_initializers_count_the_receptive_field(distribution, backend):
    draw = tl.ScaledInitializer(-1, -2, 2.0, "fan_in", distribution)
    assert_allclose(draw((9, 50, 200), KEY).var(), 2 / (9 * 50), rtol=0.03)
    assert_allclose(draw((9, 50, 200), KEY, nonreceptive_dims=[0]).var(), 2 / 50, rtol=0.03)


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (2, 4, 3)])
def test_orthogonal_initializer(shape, backend):
    w = np.reshape(tl.OrthogonalInitializer(2.0)(shape, KEY), (-1, shape[-1]))
    assert_allclose(np.linalg.svd(w, compute_uv=False), 2, rtol=1e-5)


def test_atari_initializer_is_bounded_by_its_fan_in():
    assert_allclose(abs(tl.AtariConvInit((3, 3, 4, 500), KEY)).max(), 1 / 6, rtol=1e-3)


def test_initializer_from_file(tmp_path):
    np.save(tmp_path / "w.npy", X)
    initializer = tl.InitializerFromFile(tmp_path / "w.npy")
    assert_array_equal(applied(tl.Weights(initializer, X.shape), ()), X)
    with pytest.raises(ValueError, match=r"has the shape \(8, 6\)"):
        initializer((6, 8), KEY)
    with pytest.raises(ValueError, match="cannot be at a URL such as memory://bucket"):
        tl.InitializerFromFile("memory://bucket/w.npy")(X.shape, KEY)


@pytest.mark.parametrize(
    ("spec", "sizes", "problem"),
    [
        ("...a,2a", [(4, 5, 3), (2, 3)], None),
        ("a...b,", [(1, 2), ()], None),
        ("ab,b", [(2, 3), (2,)], r"'b' should be \[3\], not \[2\]"),
        ("...a,...a", [(4, 3), (5, 3)], r"'\.\.\.' should be \[4\]"),
        ("a1,a", [(2, 3), (2,)], r"'1' should be \[1\]"),
        ("ab...,a", [(2,), (2,)], "1 axes instead of 2 or more"),
    ],
)
def test_assert_shape(spec, sizes, problem):
    inputs = tuple(np.ones(size) for size in sizes)
    if problem is None:
        assert tl.AssertShape(spec)(inputs) is inputs
    else:
        with pytest.raises(tl.LayerError, match=problem):
            tl.AssertShape(spec)(inputs)


def test_assert_shape_relates_outputs_to_inputs():
    same_width = tl.assert_shape("ab->ab")(tl.Dense)
    assert applied(same_width(6), X).shape == X.shape
    with pytest.raises(tl.LayerError, match=r"'b' should be \[6\], not \[4\]"):
        applied(same_width(4), X)


def test_a_seed_samples_the_ids_that_it_does_in_trax():
    np.random.seed(0)
    assert tl.logsoftmax_sample(np.zeros((6, 5))).tolist() == [1, 3, 3, 4, 0, 2]
