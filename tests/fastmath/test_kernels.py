"""Each fast kernel against its plain definition."""

import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, shapes
from stackwise import layers as tl
from stackwise.fastmath import kernels
from stackwise.fastmath.backends.jax import kernels as jax_kernels


def normal(*shape):
    return np.random.standard_normal(shape).astype(np.float32)


def derivatives(f, *args):
    """Returns the value, a gradient, a tangent, and a product of second derivatives."""
    gradient = jax.grad(lambda *args: jnp.sum(jnp.sin(f(*args))), range(len(args)))
    tangents = tuple(jnp.cos(x) for x in args)
    return jax.jvp(f, args, tangents), jax.jvp(gradient, args, tangents)


def assert_same_both_ways(f, *args, atol):
    fast = jax.jit(lambda *args: derivatives(f, *args))(*args)
    fastmath.set_optimizations(False)
    plain = jax.jit(lambda *args: derivatives(f, *args))(*args)
    for a, b in zip(jax.tree.leaves(fast), jax.tree.leaves(plain), strict=True):
        assert_allclose(a, b, rtol=1e-4, atol=atol)


@pytest.mark.parametrize("center", [False, True])
def test_layer_norm(center):
    def f(x, scale, bias):
        return kernels.layer_norm(x, scale, bias, 1e-6, center)

    assert_same_both_ways(f, 3 + normal(2, 3, 8), normal(8), normal(8), atol=1e-4)


@pytest.mark.parametrize("shape", [(64, 256), (256, 64)])
def test_matmul(shape):
    assert_same_both_ways(kernels.matmul, normal(256, shape[0]), normal(*shape) / 16, atol=1e-2)


def masks(keys, rate=0.5, shape=(256, 512)):
    return np.array([np.asarray(kernels.dropout(np.ones(shape), rate, key)) != 0 for key in keys])


def z_of_correlation(a, b):
    return np.corrcoef(a.ravel(), b.ravel())[0, 1] * np.sqrt(a.size)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_dropout_has_its_rate_overall_and_in_every_row_and_column(rate):
    kept = masks(fastmath.random.split(fastmath.random.get_prng(0), 16), rate)
    assert scipy.stats.binomtest(int(kept.sum()), kept.size, 1 - rate).pvalue > 1e-3
    for axes in [(0, 1), (0, 2)]:
        counts = kept.sum(axes)
        n = kept.size / counts.size
        chi_square = np.sum((counts - n * (1 - rate)) ** 2 / (n * rate * (1 - rate)))
        assert 1e-3 < scipy.stats.chi2.cdf(chi_square, counts.size) < 1 - 1e-3


def test_dropout_is_uncorrelated_between_neighbours():
    kept = masks([fastmath.random.get_prng(0)], shape=(2**20,))[0]
    for gap in [*range(1, 9), *(2**i for i in range(4, 19)), 3 * 128, 768]:
        assert abs(z_of_correlation(kept[:-gap], kept[gap:])) < 4, gap


def test_dropout_is_uncorrelated_between_layers_and_steps():
    model, x = tl.Branch([tl.Dropout(0.5)], [tl.Dropout(0.5)]), np.ones((256, 512), np.float32)
    keys = [fastmath.random.fold_in(fastmath.random.get_prng(0), step) for step in range(4)]
    kept = [np.asarray(y) != 0 for key in keys for y in model(x, rng=key)]
    assert max(abs(z_of_correlation(a, b)) for a, b in itertools.combinations(kept, 2)) < 4


def test_the_masks_of_consecutive_seeds_are_unrelated():
    a, b = masks([fastmath.random.get_prng(seed) for seed in (1, 2)], shape=(2**18,))
    assert max(abs(z_of_correlation(a, np.roll(b, shift))) for shift in (-1, 0, 1)) < 4


@pytest.mark.parametrize("is_optimized", [False, True])
def test_every_backend_draws_the_masks_of_jax(backend, is_optimized):
    fastmath.set_optimizations(is_optimized)
    ours = masks([fastmath.random.get_prng(3)], shape=(5, 9))
    with fastmath.use_backend("jax"):
        assert_array_equal(ours, masks([fastmath.random.get_prng(3)], shape=(5, 9)))


@pytest.mark.parametrize(
    ("make_layer", "reference"),
    [
        (lambda: tl.Dense(3, use_bias=False), lambda x, w: x @ w),
        (lambda: tl.Conv1d(3, 1, use_bias=False), lambda x, w: x @ w[0]),
    ],
)
def test_in_bfloat16_the_factors_and_the_product_are_rounded(make_layer, reference):
    def rounded(x):
        return np.asarray(x).astype(ml_dtypes.bfloat16).astype(np.float32)

    layer, x = make_layer(), normal(2, 5, 4)
    w, _ = layer.init(shapes.signature(x))
    with fastmath.use_precision("bfloat16"):
        y = layer(x)
    assert y.dtype == np.float32
    assert_array_equal(y, rounded(reference(rounded(x), rounded(w))))
    assert_allclose(layer(x), reference(x, np.asarray(w)), atol=1e-6)


@pytest.mark.slow
def test_fused_attention(monkeypatch):
    if jax.default_backend() != "gpu":  # XLA's own form then checks all but cuDNN itself.
        monkeypatch.setattr(jax_kernels, "_cudnn_takes", lambda shape: True)
        monkeypatch.setattr(jax_kernels, "_ATTENTION_LIBRARY", "xla")
    arrays = [normal(3, 16, 8) for _ in range(3)]

    def value_and_gradients():
        y, pull_back = jax.vjp(kernels.causal_attention, *arrays)
        return y, *pull_back(jnp.cos(y))

    plain = value_and_gradients()
    with fastmath.use_precision("bfloat16"):
        assert_allclose(value_and_gradients(), plain, atol=0.06)


@pytest.mark.parametrize("window", [(2, 2), (3, 2)])
def test_tiled_max_pooling_has_xlas_values_and_gradients_even_at_ties(window):
    x = np.random.default_rng(0).integers(0, 3, (2, 7, 5, 3)).astype(np.float32)

    def results(is_optimized):
        fastmath.set_optimizations(is_optimized)
        y, pull_back = jax.vjp(lambda x: fastmath.max_pool(x, window, window, "VALID"), x)
        return jax.device_get((y, pull_back(np.arange(y.size, dtype=np.float32).reshape(y.shape))))

    np.testing.assert_equal(results(True), results(False))
