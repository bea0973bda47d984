"""The dispatch, on a kernel that each test defines. Its forms record that they ran."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stackwise import fastmath, optimizers, shapes
from stackwise import layers as tl
from stackwise.fastmath import kernels
from stackwise.fastmath.kernels.registry import FORMS
from stackwise.fastmath.settings import without_optimizations
from stackwise.fastmath.types import TRANSFORMATIONS

X = np.arange(8, dtype=np.float32)


@pytest.fixture
def double():
    @kernels.kernel
    def double(x):
        return 2 * x

    yield double
    del FORMS[double]


def add_form(kernel, backend="jax", supports=TRANSFORMATIONS, **declarations):
    """Registers a form; returns a list to which each of its calls adds an entry."""
    calls = []

    @kernels.faster_form(kernel, backend=backend, supports=supports, **declarations)
    def by_addition(x):
        calls.append(x.shape)
        return x + x

    return calls


def test_a_new_kernel_runs_its_form_where_that_applies(double):
    calls = add_form(double, applies=lambda x: x.size > 4)
    assert double(X[:2]).tolist() == [0, 2]
    assert double(X).tolist() == double(x=X).tolist() == (2 * X).tolist()
    assert calls == [(8,), (8,)]


def test_the_last_registered_form_that_fits_runs(double):
    general, special = add_form(double), add_form(double, applies=lambda x: x.size == 2)
    double(X), double(X[:2])
    assert (general, special) == ([(8,)], [(2,)])


def test_no_form_runs_without_optimizations(double):
    calls = add_form(double)
    with without_optimizations():
        double(X)
    fastmath.set_optimizations(False)
    double(X)
    assert calls == []


def test_a_form_runs_only_on_its_backend(double, backend):
    calls = add_form(double, backend="numpy")
    double(X)
    assert bool(calls) == (backend == "numpy")


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_form_runs_only_on_its_device(double, device):
    calls = add_form(double, device=device)
    double(X)
    assert bool(calls) == (device == jax.default_backend())


@pytest.mark.parametrize("unsupported", sorted(TRANSFORMATIONS))
def test_a_form_runs_only_under_the_transformations_that_it_supports(double, unsupported):
    calls = add_form(double, supports=TRANSFORMATIONS - {unsupported})
    for other in TRANSFORMATIONS - {unsupported}:
        with kernels.under(unsupported), kernels.under(other):
            double(X[:2])
        with kernels.under(other):
            double(X)
    assert calls == [(8,)] * 4


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()), "batch")


def sharded(x):
    return jax.device_put(x, jax.NamedSharding(mesh(), jax.P("batch")))


def export_for_any_size(f):
    jax.export.export(jax.jit(f))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), X.dtype))


def run_ensemble(f):
    model = tl.Ensemble(lambda: tl.Fn("Double", f), 2)
    with without_optimizations():
        model.init(shapes.signature(X))
    model(X)


def train_on_all_devices(f):
    model = tl.Serial(tl.Dense(2), tl.Fn("Double", f), tl.Fn("Loss", lambda x: jnp.sum(x)))
    batch = X.reshape(4, 2)
    with without_optimizations():
        model.init(shapes.signature(batch))
    optimizers.Trainer(model, optimizers.SGD(0.1), n_devices=jax.device_count()).lower(batch)


@pytest.mark.parametrize("is_supported", [False, True])
@pytest.mark.parametrize(
    ("transformation", "apply"),
    [
        ("gradient", lambda f: fastmath.grad(lambda x: jnp.sum(f(x)))(X)),
        ("gradient", lambda f: fastmath.vjp(fastmath.remat(f), X)),
        ("tangent", lambda f: jax.jvp(f, [X], [X])),
        ("vmap", lambda f: fastmath.vmap(f)(X)),
        ("vmap", run_ensemble),
        ("sharding", lambda f: f(sharded(X))),
        ("sharding", lambda f: jax.jit(lambda x: f(jnp.sin(x)))(sharded(X))),
        ("sharding", train_on_all_devices),
        ("export", export_for_any_size),
    ],
)
def test_transformations_that_the_caller_need_not_declare(
    double, transformation, apply, is_supported
):
    if transformation == "sharding" and jax.device_count() == 1:
        pytest.skip("needs several devices")
    supports = TRANSFORMATIONS if is_supported else TRANSFORMATIONS - {transformation}
    calls = add_form(double, supports=supports)
    apply(double)
    assert bool(calls) == is_supported


@pytest.mark.parametrize(
    "apply",
    [
        lambda f: jax.jit(f)(X),
        lambda f: jax.jit(jax.grad(lambda x: jnp.sum(f(x))))(X),
        lambda f: jax.shard_map(f, mesh=mesh(), in_specs=jax.P("batch"), out_specs=jax.P("batch"))(
            sharded(X)
        ),
    ],
    ids=["jit", "grad", "shard_map"],
)
def test_a_form_with_only_a_gradient_is_not_refused_by_mistake(double, apply):
    calls = add_form(double, supports={"gradient"})
    apply(double)
    assert calls


def test_only_a_kernel_takes_forms():
    with pytest.raises(TypeError, match="attention_weights is not a kernel"):
        add_form(kernels.attention_weights)


def test_kernels_pickle_by_name():
    assert pickle.loads(pickle.dumps(kernels.softmax)) is kernels.softmax
    assert pickle.loads(b"cstackwise.fastmath.kernels\nsoftmax\n.") is kernels.softmax
