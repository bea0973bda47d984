import jax
import numpy as np
import pytest
from helpers import initialised
from numpy.testing import assert_allclose

from stackwise import fastmath
from stackwise import layers as tl

X = np.random.default_rng(0).standard_normal((2, 5, 6, 3), np.float32)
AXES = ("NHWC", "HWIO", "NHWC")


@pytest.mark.parametrize("axes", [AXES, ("NCHW", "OIHW", "NCHW"), ("HWNC", "WHOI", "CNWH")])
@pytest.mark.parametrize("padding", ["VALID", "SAME", ((1, 0), (0, 2))])
def test_conv_matches_lax(axes, padding, backend):
    x = np.transpose(X, ["NHWC".index(axis) for axis in axes[0]])
    w = np.random.randn(*({"H": 2, "W": 3, "I": 3, "O": 4}[axis] for axis in axes[1])).astype("f")
    expected = jax.lax.conv_general_dilated(x, w, (2, 1), padding, None, (1, 2), axes)
    assert_allclose(fastmath.conv(x, w, (2, 1), padding, axes, (1, 2)), expected, atol=1e-5)


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize(
    ("size", "strides"), [((1, 2), (2, 3)), ((3, 4), (2, 1)), ((2, 3), (2, 3))]
)
def test_conv_transpose_matches_lax(size, strides, padding, backend):
    layer = initialised(tl.ConvTranspose(2, size, strides, padding, rhs_dilation=(1, 2)), X)
    w, b = map(np.asarray, layer.weights)
    assert_allclose(layer(X), jax.lax.conv_transpose(X, w, strides, padding, (1, 2)) + b, atol=1e-5)


def test_conv_keeps_the_variance_of_its_input():
    x = np.random.randn(4, 12, 12, 32).astype(np.float32)
    assert_allclose(initialised(tl.Conv(32, (5, 5)), x)(x).var(), 1, atol=0.1)


def test_causal_conv_continues_a_sequence(backend):
    layer = initialised(tl.CausalConv(4), X[0])
    view = layer.with_mode("predict")
    steps = [view(part) for part in np.split(X[0], [1, 2], axis=1)]
    assert_allclose(np.concatenate(steps, axis=1), layer(X[0]), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "expected"),
    [(tl.MaxPool, [0, 2, 1]), (tl.SumPool, [1, 2, 2]), (tl.AvgPool, [0.5, 1, 1.5])],
)
def test_pooling_has_gradients_under_jit(make, expected):
    layer, x = make((2,), padding="SAME"), np.array([[[1.0], [3.0], [2.0]]])
    assert_allclose(jax.jit(jax.grad(lambda x: layer(x).sum()))(x).ravel(), expected)


def test_padding_never_wins_a_max_pool_of_integers(backend):
    assert tl.MaxPool((2,), padding="SAME")(np.array([[[-3], [-5]]])).ravel().tolist() == [-3, -5]


@pytest.mark.parametrize(
    ("layer", "x", "reason"),
    [
        (tl.Conv(2, (2, 2)), X[0], r"x\[..., None\]"),
        (tl.Conv(2, (6, 6)), X, "larger than the input"),
        (tl.Conv(2, (2, 2), padding="FULL"), X, "'FULL'"),
        (tl.MaxPool(), X[0], "2 spatial axes"),
    ],
)
def test_inputs_that_do_not_fit_are_explained(layer, x, reason):
    with pytest.raises(tl.LayerError, match=reason):
        initialised(layer, x)(x)


@pytest.mark.parametrize("make", [lambda: tl.Conv(2, 3), lambda: tl.MaxPool(2)])
def test_a_bare_window_size_is_explained(make):
    with pytest.raises(ValueError, match="one entry per axis"):
        make()
