"""What the native kernels cannot do runs on the plain definitions, without being declared."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, make_loop, with_random_weights

from stackwise import fastmath
from stackwise import layers as tl
from stackwise.fastmath import kernels
from stackwise.fastmath.kernels import native
from stackwise.fastmath.kernels.native import library
from stackwise.fastmath.settings import without_optimizations

pytestmark = pytest.mark.usefixtures("native_kernels")

X = np.random.default_rng(0).standard_normal((4, 5, 4), np.float32)
TARGETS = np.arange(20, dtype=np.int32).reshape(4, 5) % 3


def loss_function():
    """Returns a function of `X` that calls every native kernel which has a gradient."""
    images = tl.Fn("Images", lambda x: x[..., None]), tl.Conv(1, (2, 2), padding="SAME")
    attention = tl.LayerNorm(), tl.CausalAttention(4, 2), tl.Gelu()
    model = tl.Serial(images, tl.Flatten(2), attention, tl.LSTM(3))
    with_random_weights(model, X, scale=0.5)

    def loss(x):
        return kernels.cross_entropy(model(x), TARGETS[: len(x)], 0.1).sum()

    return loss


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()), "batch")


def sharded_by_jit(f):
    return jax.jit(jax.grad(f), in_shardings=jax.NamedSharding(mesh(), jax.P("batch")))


def on_each_device(f):
    rows = jax.P("batch")
    return jax.shard_map(jax.grad(f), mesh=mesh(), in_specs=rows, out_specs=rows, check_vma=False)


def exported(f):
    program = jax.export.export(jax.jit(jax.grad(f)), platforms=("cpu", "cuda"))(X)
    assert "@stackwise_" not in program.mlir_module()
    return program.call


TRANSFORMATIONS = {
    "gradient": jax.grad,
    "forward mode": lambda f: lambda x: jax.jvp(jax.jit(f), [x], [jnp.cos(x)]),
    "forward over reverse": lambda f: lambda x: jax.jvp(jax.grad(f), [x], [jnp.cos(x)]),
    "reverse over reverse": lambda f: jax.grad(lambda x: jnp.sum(jax.grad(f)(x) ** 2)),
    "reverse over forward": lambda f: jax.grad(lambda x: jax.jvp(jax.jit(f), [x], [x])[1]),
    "vmap of gradient": lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, -x])),
    "vmap of the way back": lambda f: lambda x: jax.vmap(jax.vjp(f, x)[1])(jnp.arange(2.0)),
    "gradient of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.stack([x, -x])).sum()),
    "remat": lambda f: jax.grad(jax.checkpoint(f)),
    "sharded by jit": sharded_by_jit,
    "shard_map": on_each_device,
    "export": exported,
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_transformation_gives_what_it_does_on_the_definitions(name):
    def result():
        return jax.jit(TRANSFORMATIONS[name](loss_function()))(X)

    with without_optimizations():
        expected = result()
    assert_trees_close(result(), expected, rtol=1e-4, atol=1e-5)


def test_a_gradient_is_native_on_a_cpu_and_plain_on_a_gpu():
    traced = jax.jit(jax.grad(loss_function())).trace(X)
    text = traced.lower().as_text()
    for name in ("attention", "convolution", "dense", "layer_norm", "lstm"):
        assert f"stackwise_{name}_gradients" in text
    assert "stackwise_cross_entropy_gradient" in text
    assert "stackwise_gelu_gradient" in text
    assert "stackwise_" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_product_can_be_transposed():
    w, dy = X[0].T, X[1, :, :1] * X[2, :, 0]
    (dx,) = jax.linear_transpose(lambda x: kernels.dense(x, w), X[3])(dy)
    np.testing.assert_allclose(dx, dy @ w.T, atol=1e-5)


def test_the_kernels_run_without_jit():
    with jax.disable_jit():
        np.testing.assert_allclose(kernels.dense(X[0], X[1].T), X[0] @ X[1].T, atol=1e-5)


def test_stock_attention_transposes_nothing():
    layer, x = tl.CausalAttention(32, 4), np.ones((2, 24, 32), np.float32)
    with_random_weights(layer, x)
    text = jax.jit(jax.grad(lambda x: layer(x).sum())).lower(x).compile().as_text()
    assert " transpose(" not in text
    assert " copy(" not in text


@pytest.fixture
def loading_again(native_kernels):
    library._load.cache_clear()
    yield
    library._load.cache_clear()


@pytest.mark.usefixtures("loading_again")
@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        (mock.patch.dict("os.environ", STACKWISE_KERNELS="xla"), "STACKWISE_KERNELS is xla"),
        (mock.patch.object(library, "_built", return_value=None), "with a C++ compiler"),
        (mock.patch("jax.ffi.register_ffi_target", side_effect=RuntimeError("too old")), "too old"),
    ],
)
def test_without_the_kernels_a_run_says_why_and_trains_on_xla(obstacle, cause, capsys):
    with obstacle:
        loop = make_loop()
        loop.run(2)
        assert "stackwise_" not in jax.jit(lambda x: kernels.gelu(x)).lower(X).as_text()
    first_line = capsys.readouterr().out.splitlines()[0]
    assert first_line.startswith("Using 1 device (cpu), with XLA's kernels")
    assert cause in first_line


def test_a_run_says_which_kernels_it_uses(capsys):
    make_loop()
    assert capsys.readouterr().out.startswith("Using 1 device (cpu), with native kernels for ")
    fastmath.set_optimizations(False)
    assert native.describe() == "XLA's kernels (optimizations are off)"


@pytest.mark.usefixtures("loading_again")
def test_an_unknown_choice_of_kernels_is_refused(monkeypatch):
    monkeypatch.setenv("STACKWISE_KERNELS", "sse")
    with pytest.raises(ValueError, match=r"STACKWISE_KERNELS must be one of \['xla', .*got 'sse'"):
        native.describe()
