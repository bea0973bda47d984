import threading

import gin
import jax
import numpy as np
import pytest
from helpers import run_python
from numpy.testing import assert_allclose, assert_array_equal

import stackwise.fastmath.numpy as fnp
from stackwise import fastmath, shapes
from stackwise.fastmath import random


def test_numpy_follows_the_backend(backend):
    assert fastmath.backend_name() == backend
    assert fastmath.is_backend(fastmath.Backend(backend))
    assert type(fnp.ones(2)).__module__.startswith(backend.removesuffix("-numpy"))


def test_use_backend_holds_for_one_thread_and_ends_with_an_exception():
    seen = []

    def fail_on_numpy():
        with fastmath.use_backend("numpy"):
            thread = threading.Thread(target=lambda: seen.append(fastmath.backend_name()))
            thread.start()
            thread.join()
            raise KeyError

    with pytest.raises(KeyError):
        fail_on_numpy()
    assert [*seen, fastmath.backend_name()] == ["jax", "jax"]


def test_set_backend_beats_gin_which_beats_the_default():
    gin.parse_config("backend.name = 'numpy'")
    assert fastmath.backend_name() == "numpy"
    fastmath.set_backend("jax")
    try:
        assert fastmath.backend_name() == "jax"
    finally:
        fastmath.set_backend(None)
    with pytest.raises(ValueError, match="'jax' or 'tensorflow-numpy' or 'numpy'"):
        fastmath.set_backend("torch")


@pytest.mark.parametrize(
    "use",
    [lambda: fastmath.grad(abs), lambda: fastmath.vjp(abs, 1.0), lambda: fastmath.psum(1, "i")],
)
def test_numpy_says_what_it_cannot_do(use):
    with fastmath.use_backend("numpy"), pytest.raises(NotImplementedError, match="'numpy' backend"):
        use()


def test_control_flow(backend):
    assert fastmath.cond(False, lambda x: x + 1, lambda x: x - 1, 5) == 4
    assert fastmath.fori_loop(1, 5, lambda i, product: i * product, 1) == 24
    xs = fnp.arange(1.0, 5.0)
    for reverse, sums in [(False, [1, 3, 6, 10]), (True, [10, 9, 7, 4])]:
        total, ys = fastmath.scan(lambda c, x: (c + x, {"y": c + x}), 0.0, xs, reverse=reverse)
        assert (total, ys["y"].tolist()) == (10, sums)
    assert_array_equal(fastmath.map(fastmath.remat(fastmath.jit(lambda x: 2 * x)), xs), 2 * xs)


def test_vmap(backend):
    a, b = np.arange(6.0).reshape(2, 3), np.array([1.0, 2.0])
    scaled = fastmath.vmap(lambda column, b: column * b, in_axes=(1, None), out_axes=1)(a, b)
    assert_array_equal(scaled, a * b[:, None])


def test_gradients(differentiating_backend):
    def f(x, y):
        return x**2 * y, "extra"

    assert fastmath.grad(fun=f, argnums=(0, 1), has_aux=True)(3.0, 2.0) == ((12, 9), "extra")
    value, backward = fastmath.vjp(lambda x: x**3, 2.0)
    assert (value, backward(1.0)) == (8, (12,))
    assert fastmath.grad(lambda x: x * fastmath.stop_gradient(x))(3.0) == 3
    doubled = fastmath.custom_vjp(lambda x: x, lambda x: (x, None), lambda _, g: (2 * g,))
    assert fastmath.grad(doubled)(1.0) == 2


def test_custom_grad_uses_the_rule_and_not_the_function(differentiating_backend):
    f = fastmath.custom_grad(lambda x, y: (x * y, lambda g: (7 * g, x * g)), lambda x, y: x * y)
    assert fastmath.value_and_grad(f, (0, 1))(2.0, 3.0) == (6, (7, 2))


def test_a_backward_rule_covers_the_nondiff_arguments_too(differentiating_backend):
    rules = (lambda a, x: (a * x, a)), (lambda a, g: (None, 9 * a * g))
    f = fastmath.custom_vjp(lambda a, x: a * x, *rules, nondiff_argnums=(0,))
    assert fastmath.grad(f, (0, 1))(2.0, 3.0) == (0, 18)


def test_every_form_of_cond(backend):
    up, down = (lambda x: x + 1), (lambda x: x - 1)
    assert fastmath.cond(True, 10, up, 20, down) == 11
    assert fastmath.cond(False, (1, 2), sum, 20, down) == 19
    named = {"true_operand": 10, "true_fun": up, "false_operand": 20, "false_fun": down}
    assert fastmath.cond(pred=False, **named) == 19
    assert fastmath.cond(True, true_fun=up, false_fun=down, operand=3) == 4
    assert fastmath.cond(False, lambda _: 1, lambda _: 2, operand=None) == 2


def test_abstract_eval_takes_signatures_by_keyword(backend):
    x, y = shapes.ShapeDtype((2,)), shapes.ShapeDtype((3, 1))
    assert fastmath.abstract_eval(lambda x, y: x + y)(x, y=y) == shapes.ShapeDtype((3, 2))


def test_a_backend_is_also_a_table():
    on_jax = fastmath.backend()
    with fastmath.use_backend("numpy"):
        assert (fastmath.backend()["name"], fastmath.backend()["np"]) == ("numpy", np)
        assert isinstance(on_jax["random_get_prng"](0), jax.Array)
        assert isinstance(on_jax["expit"](0.0), jax.Array)
    with pytest.raises(KeyError, match="nothing"):
        on_jax["nothing"]


def test_ops_has_every_name_of_fastmath():
    assert all(getattr(fastmath.ops, name) is getattr(fastmath, name) for name in fastmath.__all__)


def test_without_tensorflow_its_backend_names_the_extra():
    code = (
        "import sys; sys.modules['tensorflow'] = None\n"
        "from stackwise import fastmath; fastmath.set_backend('tensorflow-numpy')"
    )
    result = run_python("-c", code, status=1)
    assert 'pip install ".[tensorflow]"' in result.stderr


def test_pmap():
    n = fastmath.local_device_count()
    shares = fastmath.pmap(lambda x: x / fastmath.psum(x, "i"), axis_name="i")(np.ones(n))
    assert_allclose(shares, [1 / n] * n)


def test_psum():
    sums = fastmath.vmap(lambda x: fastmath.psum(x, "batch"), axis_name="batch")(np.arange(4))
    assert_array_equal(sums, [6] * 4)


def test_transformations_never_replay_a_stale_closure(backend):
    weight = {}

    def scaled(x, *_):
        return x * weight["value"]

    def step(carry, _):
        return scaled(carry), None

    def body(_, x):
        return scaled(x)

    rematerialised = fastmath.remat(scaled)
    for value in (2.0, 3.0):
        weight["value"] = value
        assert rematerialised(1.0) == value
        assert fastmath.cond(True, scaled, scaled, 1.0) == value
        assert fastmath.scan(step, 1.0, length=1)[0] == value
        assert fastmath.fori_loop(0, 1, body, 1.0) == value


def test_indexing(backend):
    x = fnp.arange(5.0)
    assert fastmath.index_add(x, np.array([1, 1]), 2.0).tolist() == [0, 5, 2, 3, 4]
    assert fastmath.index_update(x, 0, 9.0).tolist() == [9, 1, 2, 3, 4]
    assert fastmath.index_min(x, slice(None), 2.0).tolist() == [0, 1, 2, 2, 2]
    assert fastmath.index_max(x, slice(None), 2.0).tolist() == [2, 2, 2, 3, 4]
    assert fastmath.dynamic_slice_in_dim(x, 4, 2).tolist() == [3, 4]
    assert fastmath.dynamic_slice_in_dim(x, -3, 2).tolist() == [2, 3]
    assert fastmath.dynamic_update_slice_in_dim(x, -x[1:3], 9, 0).tolist() == [0, 1, 2, -1, -2]
    assert x.tolist() == [0, 1, 2, 3, 4]


def test_sorting(backend):
    x = fnp.array([1, 7, 3, 7])
    assert [a.tolist() for a in fastmath.top_k(x, 3)] == [[7, 7, 3], [1, 3, 2]]
    keys, values = fastmath.sort_key_val(x, fnp.arange(4))
    assert (keys.tolist(), values.tolist()) == ([1, 3, 7, 7], [0, 2, 1, 3])


def test_keys_are_raw_and_all_differ(backend):
    key = random.get_prng(seed=3)
    keys = [key, *random.split(key, 3), random.fold_in(key, 100), random.get_prng(4)]
    assert {shapes.describe(key) for key in keys} == {"uint32[2]"}
    assert len({tuple(key.tolist()) for key in keys}) == 6
    assert_array_equal(random.normal(key=key, shape=(3,)), random.normal(key, (3,)))


def test_typed_keys_are_accepted():
    assert_array_equal(random.split(jax.random.key(3)), random.split(random.get_prng(3)))


def test_distributions(backend):
    key, shape = random.get_prng(0), (50_000,)
    uniform = random.uniform(key, shape, minval=1.0, maxval=3.0)
    assert_allclose([uniform.min(), uniform.mean(), uniform.max()], [1, 2, 3], atol=0.01)
    normal = random.normal(key, shape)
    assert_allclose([normal.mean(), normal.std()], [0, 1], atol=0.02)
    assert_allclose(random.bernoulli(key, 0.3, shape).mean(), 0.3, atol=0.01)
    assert set(random.randint(key, shape, 2, 5).tolist()) == {2, 3, 4}
    assert_allclose(abs(random.truncated_normal(key, -2, 2, shape)).max(), 2, atol=0.01)
