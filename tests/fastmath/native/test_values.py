"""The native kernels against their plain definitions, on odd shapes and extreme values."""

import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise.fastmath import kernels
from stackwise.fastmath.kernels.dot_product import weighted_values
from stackwise.fastmath.kernels.noise import hashed_dropout
from stackwise.fastmath.settings import without_optimizations

pytestmark = pytest.mark.usefixtures("native_kernels")

KEY = np.uint32([3, 11])


def normal(*shape):
    return np.asarray(np.random.standard_normal(shape), np.float32)


def with_gradients(f):
    def both(*arrays):
        y, pull_back = jax.vjp(f, *arrays)
        return y, *pull_back(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    return both


def natively(f, *arrays):
    """Returns the results of `f`, which must have called native code."""
    lowered = jax.jit(lambda *arrays: f(*arrays)).lower(*arrays)
    assert "stackwise_" in lowered.as_text()
    return jax.device_get(jax.tree.leaves(lowered.compile()(*arrays)))


def plainly(f, *arrays):
    with without_optimizations():
        return jax.device_get(jax.tree.leaves(jax.jit(lambda *arrays: f(*arrays))(*arrays)))


def assert_agrees(f, *arrays, plain=None, tolerance=1e-5):
    """Compares the value and the gradients, relative to the largest entry of each."""
    expected = plainly(with_gradients(plain or f), *arrays)
    for ours, theirs in zip(natively(with_gradients(f), *arrays), expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
        size = np.max(np.abs(theirs), where=np.isfinite(theirs), initial=1.0)
        assert_allclose(ours, theirs, rtol=0, atol=tolerance * size)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 1, 1), (1, 300, 4500), (3, 77, 5), (4, 1, 33), (5, 3, 1), (67, 259, 131), (401, 30, 270)],
)
def test_dense(m, k, n, is_transposed):
    w = normal(n, k) if is_transposed else normal(k, n)
    assert_agrees(lambda x, w, b: kernels.dense(x, w, b, is_transposed), normal(m, k), w, normal(n))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("m", [2, 13])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.int8])
def test_dense_with_narrow_weights(dtype, m, is_transposed):
    w = np.clip(50 * normal(131, 131), -128, 127).astype(dtype)
    assert_agrees(lambda x: kernels.dense(x, w, None, is_transposed), normal(m, 131))


def test_the_gradient_of_bfloat16_weights_is_bfloat16():
    w, b = (x.astype(ml_dtypes.bfloat16) for x in (normal(9, 20), normal(20)))
    assert_agrees(kernels.dense, normal(7, 9), w, b, tolerance=1e-2)


@pytest.mark.parametrize("argnums", [(0,), (1,), (2,), (0, 2), (1, 2)])
def test_dense_computes_any_of_its_gradients(argnums):
    gradients = jax.grad(lambda *arrays: jnp.sum(jnp.sin(kernels.dense(*arrays))), argnums)
    arrays = normal(7, 9), normal(9, 5), normal(5)
    for ours, plain in zip(natively(gradients, *arrays), plainly(gradients, *arrays), strict=True):
        assert_allclose(ours, plain, atol=1e-5)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("shape", [(1,), (3, 2, 37), (700, 128), (2, 20_001)])
def test_layer_norm(shape, center):
    arrays = 3 + normal(*shape), normal(shape[-1]), normal(shape[-1])
    assert_agrees(lambda *arrays: kernels.layer_norm(*arrays, 1e-3, center), *arrays)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("shape", [(3,), (4, 1), (3, 50, 37), (9, 5000)])
def test_cross_entropy_even_of_labels_that_are_no_category(shape, smoothing):
    labels = np.random.randint(-1, shape[-1] + 1, shape[:-1], np.int32)
    assert_agrees(lambda x: kernels.cross_entropy(x, labels, smoothing), 5 * normal(*shape))


def test_gelu():
    assert_agrees(kernels.gelu, np.linspace(-8, 8, 40_001, dtype=np.float32), tolerance=1e-6)


@pytest.mark.parametrize(("batch", "length", "n"), [(1, 4, 1), (13, 9, 37), (3, 5, 70)])
def test_lstm(batch, length, n):
    inputs = normal(batch, length, 4 * n) * np.float32([[0.01], [3], [1], [30]] * 3)[:length]
    assert_agrees(kernels.lstm, inputs, normal(batch, 2 * n), normal(n, 4 * n) / n**0.5)


@pytest.mark.parametrize(
    ("image", "filters", "strides", "padding"),
    [
        ((1, 1, 1, 1), (1, 1, 1, 1), (1, 1), [(0, 0), (0, 0)]),
        ((11, 13, 9, 3), (3, 3, 3, 70), (1, 1), [(1, 1), (1, 1)]),
        ((2, 9, 40, 19), (2, 5, 19, 5), (3, 2), [(0, 4), (6, 1)]),
        ((3, 7, 7, 2), (4, 1, 2, 17), (1, 2), [(-1, 0), (0, -2)]),
    ],
)
def test_convolve(image, filters, strides, padding):
    def convolve(x, w):
        return kernels.convolve(x, w, strides, padding, (1, 1), (1, 1))

    x, w = normal(*image), normal(*filters)
    assert_agrees(convolve, x, w)
    assert_agrees(lambda x: convolve(x, w), x)
    assert_agrees(lambda w: convolve(x, w), w)


@pytest.mark.parametrize("scales_decay", [False, True])
@pytest.mark.parametrize("shape", [(), (3, 7), (50_001,)])
def test_adam(shape, scales_decay):
    def update(*arrays):
        rates = kernels.AdamRates(*np.float32([0.1, 0.9, 0.99, 1e-3, 0.05]))
        return kernels.adam(*arrays, np.int32(3), rates, scales_decay)

    arrays = [jnp.asarray(x) for x in (*normal(3, *shape), normal(*shape) ** 2)]
    expected = plainly(update, *arrays)
    assert_allclose(natively(update, *arrays), expected, rtol=1e-5, atol=1e-5)
    assert_array_equal(plainly(update, *arrays), expected)  # The inputs were not overwritten.


def test_sum_of_squares():
    arrays = [normal(), normal(3, 7), normal(200_001)]
    expected = sum(np.sum(x.astype(np.float64) ** 2) for x in arrays)
    assert_allclose(natively(kernels.sum_of_squares, *arrays), [expected], rtol=1e-6)


def attention_cases():
    """Yields seeded sizes and options, such that each pair of options occurs together."""
    rng = np.random.default_rng(0)
    masks = [None, "b11k", "b1qk", "bhqk", "111k", "b1q1"]
    for i, (mask, start) in enumerate(itertools.product(masks, [None, 0, 9])):
        n_queries = int(rng.integers(1, 5) if i % 4 == 0 else rng.integers(5, 150))
        n_keys, depth, value_depth = map(int, rng.integers(1, [150, 80, 80]))
        n_shared, n_sharing = map(int, rng.integers(1, 4, 2))
        sizes = n_queries, n_keys, n_shared, n_sharing, depth, value_depth
        yield sizes, mask, start, 0.3 if (i + i // 3) % 3 == 1 else 0.0


@pytest.mark.parametrize(("sizes", "mask_axes", "start", "rate"), list(attention_cases()), ids=str)
def test_attention(sizes, mask_axes, start, rate):
    n_queries, n_keys, n_shared, n_sharing, depth, value_depth = sizes
    axes = {"b": 2, "h": n_shared * n_sharing, "q": n_queries, "k": n_keys, "1": 1}
    mask = mask_axes and np.random.random([axes[axis] for axis in mask_axes]) < 0.6

    def plain(queries, keys, values):
        weights = kernels.attention_weights(queries, keys, mask, start)
        return weighted_values(hashed_dropout(weights, rate, KEY), values)

    assert_agrees(
        lambda *arrays: kernels.attention(*arrays, mask, start, rate, KEY),
        2 * normal(2, n_queries, axes["h"], depth),
        normal(2, n_keys, n_shared, depth),
        normal(2, n_keys, n_shared, value_depth),
        plain=plain,
    )


@pytest.mark.parametrize("n_queries", [1, 20])
def test_a_query_that_sees_no_key_gets_zeros_and_gives_no_gradient(n_queries):
    arrays = normal(2, n_queries, 1, 8), normal(2, 5, 1, 8), normal(2, 5, 1, 8)
    mask = np.array([False, True]).reshape(2, 1, 1, 1)
    for x in natively(with_gradients(lambda *arrays: kernels.attention(*arrays, mask)), *arrays):
        assert_array_equal(x[0], 0)
        assert np.any(x[1])


def test_attention_takes_memory_linear_in_the_length():
    def temporary_memory(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), np.float32)
        f = jax.jit(with_gradients(lambda *arrays: kernels.attention(*arrays, None, 0, 0.1, KEY)))
        return f.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_memory(4096) <= 4 * temporary_memory(1024) < 4096 * 4096


EXTREME_CASES = {
    "attention": (lambda *x: kernels.attention(*x), [(2, 9, 2, 5)] * 3),
    "few_queries": (lambda *x: kernels.attention(*x), [(2, 2, 2, 5), *[(2, 9, 2, 5)] * 2]),
    "cross_entropy": (lambda x: kernels.cross_entropy(x, np.int32([0, 1, 2]), 0.0), [(3, 21)]),
    "dense": (kernels.dense, [(7, 9), (9, 21), (21,)]),
    "thin_dense": (kernels.dense, [(2, 9), (9, 21), (21,)]),
    "convolve": (
        lambda x, w: kernels.convolve(x, w, (1, 1), [(0, 0), (0, 0)], (1, 1), (1, 1)),
        [(2, 4, 4, 3), (2, 2, 3, 5)],
    ),
    "lstm": (kernels.lstm, [(2, 4, 12), (2, 6), (3, 12)]),
    "gelu": (kernels.gelu, [(21,)]),
    "layer_norm": (lambda *x: kernels.layer_norm(*x, 1e-6, True), [(3, 21), (21,), (21,)]),
}


@pytest.mark.parametrize("name", EXTREME_CASES)
def test_nan_and_infinity_spoil_the_same_results_as_in_the_definition(name):
    kernel, shapes = EXTREME_CASES[name]
    ours = jax.jit(lambda *arrays: kernel(*arrays))
    with without_optimizations():
        plain = jax.jit(lambda *arrays: kernel(*arrays)).lower(*map(normal_like, shapes)).compile()
    for which, value in itertools.product(range(len(shapes)), [np.nan, np.inf, -np.inf]):
        arrays = [normal_like(shape) for shape in shapes]
        arrays[which].flat[-3] = value
        actual, expected = (np.asarray(f(*arrays)) for f in (ours, plain))
        is_finite = np.isfinite(expected)
        assert_array_equal(np.isfinite(actual), is_finite, f"{value} in input {which}")
        assert_allclose(actual[is_finite], expected[is_finite], atol=1e-5)


def normal_like(shape):
    return normal(*shape)


@pytest.mark.parametrize("scale", [1e-30, 1e3])
@pytest.mark.parametrize("name", EXTREME_CASES)
def test_tiny_and_huge_values(name, scale):
    kernel, shapes = EXTREME_CASES[name]
    first, *others = (normal(*shape) for shape in shapes)
    assert_agrees(kernel, scale * first, *others, tolerance=1e-3)
