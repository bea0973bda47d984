"""Compares transformations and random numbers on TensorFlow with those of JAX."""

import jax
import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, shapes
from stackwise import layers as tl
from stackwise.fastmath import numpy as np
from stackwise.fastmath import random

tf = pytest.importorskip("tensorflow")

X = numpy.random.default_rng(0).standard_normal((3, 4), numpy.float32)


def assert_same_as_jax(compute, tolerance=1e-5):
    with fastmath.use_backend("jax"):
        expected = jax.jit(compute)()  # Quicker than one compilation per operation.
    with fastmath.use_backend("tensorflow-numpy"):
        actual = compute()
    assert shapes.signature(actual) == shapes.signature(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(ours, tf.Tensor)
        ours, theirs = numpy.asarray(ours, float), numpy.asarray(theirs, float)
        assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


# Each of these maps `[3, 4]` to a tree, and closes over its argument.


def branches(x):
    def choose(pred):
        return fastmath.cond(
            pred, lambda y: {"a": y * x, "b": x[0]}, lambda y: {"b": y[1], "a": np.sin(y)}, x
        )

    return [choose(x[0, 0] > 0), choose(x[0, 0] < 0), fastmath.cond(1, lambda: x, lambda: -x)]


def scans(x):
    def step(carry, row):
        total, count = carry
        return (np.tanh(total + row @ x[0]), count + 1), (row * total, row > 0, None)

    nothing = fastmath.scan(step, (1.0, 0), x[:0])
    return fastmath.scan(step, (0, 0), x, reverse=True), nothing


def loops(x):
    return fastmath.fori_loop(0, 3, lambda i, y: np.sin(y) * x[i] + x[np.array([i, 0])][0], x[0])


def nested_loops(x):
    def inner(y, row):
        return fastmath.cond(row[0] > 0, lambda: y * row, lambda: y + x[0]), ()

    def outer(y, _):
        return np.tanh(fastmath.scan(inner, y, x)[0]), y

    return fastmath.scan(fastmath.remat(outer), x[1], length=2)


def maps(x):
    def f(column, pair):
        return {"y": column * pair[0][:3] * x[0, 0], "z": pair[1]}

    return fastmath.vmap(f, (1, (None, 0)), {"y": 1, "z": 0})(x, (x[0], x[1]))


def rematerialised(x):
    return fastmath.remat(lambda y, i: (np.sin(y * x) * x, i + 1))(x, np.arange(2))


def custom_rules(x):
    def backward(saved, gradients):
        return {"y": 3 * saved * gradients[0], "unused": None}, None

    def f(tree, i):
        return np.sin(tree["y"]), i

    rule = fastmath.custom_vjp(f, lambda tree, i: (f(tree, i), np.cos(tree["y"])), backward)
    return fastmath.map(lambda row: rule({"y": row, "unused": x}, 1), x), rule(
        {"y": x, "unused": x}, np.arange(2)
    )


def inner_gradients(x):
    rule = fastmath.custom_vjp(np.sin, lambda y: (np.sin(y), np.cos(y)), lambda c, g: (c * g,))
    return fastmath.grad(lambda y: np.sum(rule(y) * y**2 * x))(x)


def compiled_inside(x):
    return fastmath.jit(lambda y, n: np.tile(y * x, n), static_argnums=1)(x, n=2)


def windows(x):
    image, filters = np.round(x).reshape(1, 3, 4, 1), x[:2].reshape(2, 2, 1, 2)
    axes, padding = ("NHWC", "HWIO", "NHWC"), [(2, -1), (1, 1)]
    y = fastmath.conv(
        image * x[0, 0], filters, (2, 1), padding, axes, (1, 2), input_dilation=(2, 3)
    )
    tied = image + (x - fastmath.stop_gradient(x)).reshape(image.shape)
    return (
        y,
        fastmath.max_pool(tied, (2, 3), (1, 2), "SAME"),
        fastmath.avg_pool(y, (2, 2), None, "SAME"),
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize(
    "f",
    [
        *(branches, scans, loops, nested_loops, maps, rematerialised, custom_rules),
        *(inner_gradients, compiled_inside, windows),
    ],
)
def test_values_and_gradients(f, is_compiled):
    def total(x):
        results = f(x)
        return sum(np.sum(np.sin(y * 1.0)) for y in fastmath.tree_leaves(results)), results

    def compute():
        differentiated = fastmath.value_and_grad(total, has_aux=True)
        return (fastmath.jit(differentiated) if is_compiled else differentiated)(X)

    assert_same_as_jax(compute)


@pytest.mark.slow
@pytest.mark.parametrize("f", [custom_rules, rematerialised])
def test_a_function_that_was_compiled_first_keeps_its_gradient_rules(f):
    def compute():
        compiled = fastmath.jit(lambda x: sum(np.sum(y) for y in fastmath.tree_leaves(f(x))))
        return compiled(X), fastmath.grad(compiled)(X)

    assert_same_as_jax(compute)


def test_vjp_runs_backward_twice_and_gives_zeros_for_what_is_unused():
    def compute():
        x = np.asarray(X)
        _, backward = fastmath.vjp(lambda a, b, c: (a, a, a * b, np.ones(2)), x, x, x)
        return [backward((n * X, X, X, np.ones(2))) for n in (1, 2)]

    assert_same_as_jax(compute)


@pytest.mark.parametrize("seed", [2**31 + 5, pytest.param(-3, marks=pytest.mark.slow)])
def test_keys_and_uniform_draws_have_the_bits_of_jax(seed):
    def compute():
        key = random.get_prng(seed)
        keys = [key, random.split(key, 3), random.fold_in(key, 2**31 + 7)]
        spans = [(-3, 9), (0, 2**31 - 1), (-(2**31), 2**31 - 1), (5, 5), (0, np.arange(1, 4))]
        return (
            keys,
            fastmath.jit(lambda key, i: [*random.split(random.fold_in(key, i))])(key, 4),
            [random.uniform(key, (5, 3), dtype) for dtype in (np.float32, np.float16, np.bfloat16)],
            [random.randint(key, (5, 3), *span) for span in spans],
            random.randint(key, (9,), 0, 256, np.uint8),
            random.bernoulli(key, 0.3, (99,)),
        )

    assert_same_as_jax(compute, tolerance=0)


def test_normal_draws_are_those_of_jax():
    def compute():
        key = random.get_prng(1)
        return random.normal(key, (100, 100)), random.truncated_normal(key, -2, 1, (100, 100))

    assert_same_as_jax(compute)


def test_jit_traces_once_per_signature(on_tensorflow):
    traces = []

    def double(x):
        traces.append(fastmath.transforms.is_traced(x))
        return 2 * x

    compiled = fastmath.jit(double)
    for x in (X, X + 1, X.astype(float), np.asarray(X), X[0], 1.0, 2.0):
        assert_array_equal(compiled(x), 2 * x)
    assert traces == [True] * 3


def test_remat_really_computes_twice(on_tensorflow):
    runs = []

    def counted(x):
        tf.numpy_function(lambda: runs.append(1), [], [])
        return np.sum(np.exp(x))

    for transform, n_runs in [(lambda f: f, 1), (fastmath.remat, 2)]:
        runs.clear()
        assert_allclose(fastmath.jit(fastmath.grad(transform(counted)))(X), numpy.exp(X), rtol=1e-6)
        assert len(runs) == n_runs


def test_traced_state_is_not_stored(on_tensorflow):
    layer = tl.BatchNorm(axis=0)
    layer.init(shapes.signature(X))
    with pytest.raises(tl.LayerError, match="pure_fn"):
        fastmath.jit(layer)(X)
    assert layer.state[2] == 0


def test_a_tensor_does_not_change_with_the_array_that_it_came_from(on_tensorflow):
    buffer = numpy.zeros(4096, numpy.float32)
    tensor = np.asarray(buffer)
    buffer += 1
    assert not tensor.any()


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: fastmath.grad(np.sin)(X), TypeError, r"one float; got float32\[3,4\]"),
        (lambda: fastmath.grad(np.sin)(1), TypeError, "allow_int"),
        (lambda: fastmath.cond(True, lambda: 1, lambda: 1.0), TypeError, "two branches"),
        (lambda: fastmath.cond(X > 0, lambda: 1, lambda: 1), TypeError, "must be a scalar"),
        (lambda: fastmath.scan(lambda c, x: (c + x, x), 0.0, X), TypeError, "next carry"),
        (lambda: fastmath.map(sum, (X, X.T)), ValueError, "one common length"),
        (lambda: fastmath.dynamic_slice(X, (0, 0), (4, 4)), ValueError, "does not fit"),
        (lambda: fastmath.jit(lambda x: x[:, x[0] > 0])(X), IndexError, "use `where`"),
        (lambda: np.ones(4)[X[:, 0] > 0], IndexError, r"mask of shape \(3,\) does not fit"),
        (lambda: random.normal(7), TypeError, "get_prng"),
        (lambda: np.unique, AttributeError, "'tensorflow-numpy' backend has no `numpy.unique`"),
        (lambda: fastmath.pmap(abs), NotImplementedError, "no pmap. Use the 'jax'"),
        (lambda: fastmath.psum(X, "batch"), NotImplementedError, "no psum. Use the 'jax'"),
    ],
)
def test_errors_say_what_is_wrong(use, error, message, on_tensorflow):
    with pytest.raises(error, match=message):
        use()
