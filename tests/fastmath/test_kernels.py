"""Each faster form against its kernel's plain definition."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from unittest import mock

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
from stackwise.fastmath.backends import active
from stackwise.fastmath.kernels import cudnn
from stackwise.fastmath.kernels.registry import FORMS
from stackwise.fastmath.settings import without_optimizations
from stackwise.fastmath.types import TRANSFORMATIONS


def normal(*shape):
    return np.random.standard_normal(shape).astype(np.float32)


@dataclasses.dataclass
class Example:
    """Arguments to which a form applies: float arrays, of which the first has a batch axis."""

    arrays: list[np.ndarray]
    options: tuple = ()  # The arguments after the arrays.
    atol: float = 0.0
    rtol: float = 1e-4
    setting: Callable = contextlib.nullcontext  # What else the form needs in order to apply.


def on_old_jax():
    return mock.patch.object(jax, "__version_info__", (0, 10, 0))


@contextlib.contextmanager
def in_bfloat16_with_cudnn():
    """Without a GPU, XLA's implementation stands in, which checks all but cuDNN itself."""
    implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"
    with (
        mock.patch.object(cudnn, "_IMPLEMENTATION", implementation),
        fastmath.use_precision("bfloat16"),
    ):
        yield
    cudnn._cudnn_takes.cache_clear()


# By the name of the form.
EXAMPLES = {
    "cudnn_attention": lambda: [
        Example(
            list(normal(3, 4, 16, 2, 8)),
            (None, 0),
            atol=0.06,
            rtol=0,
            setting=in_bfloat16_with_cudnn,
        )
    ],
    "hashed_dropout": lambda: [
        Example([3 + normal(*shape)], (0.25, np.uint32([0, 7]), shared_axes), atol=0.02, rtol=0.02)
        for shape, shared_axes in [((256, 512), ()), ((256, 2, 512), (1,))]
    ],
    "layer_norm_of_rows": lambda: [
        Example([3 + normal(4, 3, 8), normal(8), normal(8)], (1e-6, center), atol=1e-4)
        for center in (False, True)
    ],
    # tests/fastmath/native has many more cases for these.
    "native_adam": lambda: [
        Example(list(1 + normal(4, 9) ** 2), (np.int32(2), kernels.AdamRates(*[0.5] * 5), True))
    ],
    "native_attention": lambda: [Example(list(normal(3, 4, 9, 2, 8)), (None, 0), atol=1e-5)],
    "native_convolve": lambda: [
        Example(
            [normal(4, 5, 5, 2), normal(2, 2, 2, 3)], ((1, 1), [(1, 0)] * 2, (1, 1), (1, 1)), 1e-4
        )
    ],
    "native_cross_entropy": lambda: [Example([normal(4, 9)], (np.int32([0, 8, 1, 1]), 0.1), 1e-6)],
    "native_dense": lambda: [Example([normal(8, 5), normal(5, 3), normal(3)], atol=1e-5)],
    "native_gelu": lambda: [Example([normal(4, 9)], atol=1e-6)],
    "native_layer_norm": lambda: EXAMPLES["layer_norm_of_rows"](),
    "native_lstm": lambda: [Example([normal(4, 5, 8), normal(4, 4), normal(2, 8)], atol=1e-5)],
    "native_sum_of_squares": lambda: [Example([normal(4, 9), normal(3)])],
    "product_with_explicit_transpose": lambda: [
        Example([normal(256, n_in), normal(n_in, n_out) / 16], atol=1e-2, setting=on_old_jax)
        for n_in, n_out in [(64, 256), (256, 64)]
    ],
    "tiled_max_pool": lambda: [
        Example([normal(4, 7, 5, 3)], (window, window, [(0, 0), (0, 0)]))
        for window in [(2, 2), (3, 2)]
    ],
}


# Each of these computes `f(*arrays)` under the transformation of its name.


def untransformed(f, arrays):
    return f(*map(fastmath.numpy.asarray, arrays))


def gradient(f, arrays):
    y, pull_back = jax.vjp(f, *arrays)
    return y, pull_back(jax.tree.map(jnp.cos, y))


def tangent(f, arrays):
    """Returns the value, a tangent, a gradient, and a product of second derivatives."""
    tangents = [jnp.cos(x) for x in arrays]
    return jax.jvp(lambda *arrays: gradient(f, arrays), arrays, tangents)


def vmap(f, arrays):
    return jax.vmap(f)(*(jnp.stack([x, x[::-1]]) for x in arrays))


def sharding(f, arrays):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "batch")
    first = jax.lax.with_sharding_constraint(arrays[0], jax.NamedSharding(mesh, jax.P("batch")))
    return f(first, *arrays[1:])


def export(f, arrays):
    first, *others = arrays
    shape = jax.export.symbolic_shape("batch, ...", like=first.shape)
    exporter = jax.export.export(jax.jit(f), platforms=("cpu", "cuda", "rocm", "tpu"))
    return exporter(jax.ShapeDtypeStruct(shape, first.dtype), *others).call(*arrays)


TRANSFORMS = {f.__name__: f for f in (gradient, tangent, vmap, sharding, export)}


def run(kernel, example, transformation):
    def f(*arrays):
        return kernel(*arrays, *example.options)

    if transformation is None:
        return [np.asarray(untransformed(f, example.arrays))]
    with kernels.under(transformation):
        results = jax.jit(lambda arrays: TRANSFORMS[transformation](f, arrays))(example.arrays)
    return jax.device_get(jax.tree.leaves(results))


def declared_cases():
    """Yields each form on each backend that it declares, and on JAX under each transformation."""
    for kernel, forms in FORMS.items():
        for form in forms:
            names = [form.backend] if form.backend else [x.value for x in fastmath.Backend]
            cases = [(name, None) for name in names]
            if "jax" in names:
                cases += [("jax", x) for x in sorted(TRANSFORMATIONS - form.unsupported)]
            for backend, transformation in cases:
                name = f"{form.compute.__name__}-{backend}-{transformation}"
                yield pytest.param(kernel, form, backend, transformation, id=name)


@pytest.mark.full_compilation
@pytest.mark.parametrize(
    ("kernel", "form", "backend", "transformation"), list(declared_cases()), indirect=["backend"]
)
def test_a_form_is_chosen_and_matches_its_definition(
    kernel, form, backend, transformation, monkeypatch, request
):
    name = form.compute.__name__
    assert name in EXAMPLES, f"Add inputs for {name} to EXAMPLES."
    examples = EXAMPLES[name]()
    assert examples, f"{name} needs at least one example."
    if name.startswith("native_"):
        request.getfixturevalue("native_kernels")
    for later in FORMS[kernel][FORMS[kernel].index(form) + 1 :]:  # It would be chosen instead.
        monkeypatch.setattr(later, "applies", lambda *args, **kwargs: False)
    if form.device:
        monkeypatch.setattr(active(), "default_device", lambda: form.device)

    for example in examples:
        with without_optimizations():
            expected = run(kernel, example, transformation)
        with example.setting(), mock.patch.object(form, "compute", wraps=form.compute) as spy:
            actual = run(kernel, example, transformation)
        assert spy.called

        for ours, plain in zip(actual, expected, strict=True):
            assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype)
            if form.draws_other_bits:
                assert not np.allclose(ours, plain)
                ours, plain = ([x.mean(), x.std()] for x in (ours, plain))
            assert_allclose(ours, plain, rtol=example.rtol, atol=example.atol)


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


@pytest.mark.parametrize("window", [(2, 2), (3, 2)])
def test_tiled_max_pooling_has_xlas_values_and_gradients_even_at_ties(window):
    x = np.random.default_rng(0).integers(0, 3, (2, 7, 5, 3)).astype(np.float32)

    def results(is_optimized):
        fastmath.set_optimizations(is_optimized)
        y, pull_back = jax.vjp(lambda x: fastmath.max_pool(x, window, window, "VALID"), x)
        return jax.device_get((y, pull_back(np.arange(y.size, dtype=np.float32).reshape(y.shape))))

    np.testing.assert_equal(results(True), results(False))
