"""Evaluates array expressions with `jax.numpy` and on TensorFlow, and compares the two."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy
import pytest
from numpy.testing import assert_allclose

from stackwise import fastmath, shapes

tf = pytest.importorskip("tensorflow")

_draw = numpy.random.default_rng(0).standard_normal
ARRAYS = {
    "x": _draw((2, 3, 4), numpy.float32),
    "m": _draw((4, 4), numpy.float32),
    "v": numpy.array([0.0, 1.0, -2.0, 1.0], numpy.float32),
    "h": _draw((3, 4)).astype(jnp.bfloat16),
    "i": numpy.array([[2, 0, -1], [1, 1, 0]]),
    "b": numpy.array([True, False, True, True]),
    "u": numpy.array([1, 200, 3, 255], numpy.uint8),
}

EXPRESSIONS = """
x * (x > 0); b * 2; b * b; b + b; b * 0.5; 1 - b; i * 0.5; i + x[..., 0]; 2.0**i; x**2; u + 1; ~b
h * 2.0; h + v; h * i[0, 0]; i // 2; i % 2; i << 2; i > 0.5; i == 1.0; b & (v > 0); +x; abs(i)
x * numpy.float64(2); numpy.ones(4) * x; u - numpy.full(4, 9); x / i[0, 0]; v / b.sum(); u / 256; b / 2
x @ m; v @ m; m @ v; v @ v; numpy.ones((2, 4)) @ m; i @ x; h @ m
x[0]; x[:, None, -1]; x[..., ::-2]; x[i[0, 1]]; m[i]; m[:, i]; x[0, :, i]; x[:, i, i]; i[i + 9]
x[..., None, i]; x[i[1], :, i[0]]; m[numpy.array([3, 0]), 1:]; x[:, [0, 2]]; x[:, numpy.eye(3, 4) > 0]
v[numpy.arange(4) > 1]; x[..., numpy.arange(4) > 1, None]; x.repeat(2, 1); np.nan_to_num(np.where(b, v, np.nan))
m.at[1].set(0.0); m.at[i].add(1.0); m.at[:, 1:3].max(v[:2]); m.at[i + 3, 0].add(v[1]); b.at[1].set(True)
x.sum(); x.mean(axis=(0, 1), keepdims=True); x.max(-1); x.std(1); x.argmax(-1); b.any(); x.T
x.reshape(6, -1); x.reshape((-1,)); x.transpose(1, 0, 2); x.transpose(); x.swapaxes(0, -1); x.flatten()
x.astype(int); i.astype(x.dtype); x[:1].squeeze(0); x * x.size / len(x) / x.ndim; [*m]; x.clip(0, 1)
np.reshape(x, x.shape[:1] + (-1, 2)); np.reshape(x, (-1,) + x.shape[2:]); np.reshape(v, 4)
np.zeros(3); np.ones((2, 1), int); np.zeros(x.shape, x.dtype); np.ones(2, h.dtype); np.zeros((), bool)
np.full((2,), 1.5); np.full(2, 1); np.full((2, 4), v); np.full_like(i, 2); np.zeros_like(h); np.ones_like(b)
np.eye(3); np.eye(2, 3, 1, dtype=bool); np.tri(3); np.tril(x); np.triu(m, 1); np.tril(np.ones((1, 3, 3), bool))
np.arange(4); np.arange(1, 2, 0.25); np.arange(5, 0, -2); np.arange(3, dtype=np.float32); np.linspace(0, 1, 5)
np.array([1, 2.0]); np.array([v, v]); np.array([[v[0], 1]]); np.asarray(3); np.asarray(x, float)
np.float32(i); np.int32(x); np.bfloat16(v); np.sum(b, dtype=np.float32); np.zeros(2, np.bool_); np.linalg.det(m)
x * (x.dtype == np.float32); x * np.issubdtype(h.dtype, np.floating); x * np.finfo(x.dtype).eps; i + np.iinfo(u.dtype).max
np.exp(i); np.exp(h); np.log(2.0); np.sqrt(u); np.tanh(x); np.log1p(x * x); np.expm1(x); np.sin(x); np.square(i)
np.abs(v); np.sign(x); np.floor(x); np.round(x); np.isnan(x); np.isfinite(h); np.negative(i); np.logical_not(v)
np.maximum(v, 0); np.minimum(v, 1); np.maximum(i, 0.5); np.maximum(h, 0.0); np.clip(v, 0, 1); np.clip(i, 0, None)
np.add(h, 1); np.divide(i, 2); np.power(v, 2); np.mod(i, 2); np.logaddexp(v, 0.0); np.logaddexp(v * 200, 1)
np.equal(i, 1); np.not_equal(v, 0); np.less(i, 0.5); np.logical_and(b, v); np.multiply(b, v); np.isclose(v, 1)
np.where(b, v, 0); np.where(b, 1.0, 0); np.where(b, h, -1e9); np.where(v, 1, 2); np.where(b, 0, x)
np.sum(b); np.sum(i, 0); np.sum(h, -1); np.mean(b); np.mean(h); np.mean(i, axis=1); np.prod(x, (0, 1)); np.sum(3.0)
np.var(x, (0, 1), keepdims=True); np.var(v, ddof=1); np.std(x); np.max(v); np.min(i, axis=0); np.amax(b)
np.any(b, axis=-1, keepdims=True); np.all(v); np.argmax(v); np.argmin(x, 1); np.argmax(x, -1, keepdims=True)
np.cumsum(x, 1); np.cumsum(b); np.cumprod(m, -1); np.sort(x, 1); np.argsort(v); np.argsort(i, axis=0, stable=True)
np.dot(x, m); np.dot(x, v); np.dot(m, x.swapaxes(1, 2)); np.dot(2, v); np.dot(i, x[0]); np.outer(v, v); np.vdot(m, m)
np.matmul(x, m); np.matmul(x, x.swapaxes(1, 2)); np.matmul(v, m); np.matmul(x[:, None], m[None]); np.tensordot(x, m, 1)
np.einsum('abc,cd->abd', x, m); np.einsum('...i, ...i -> ...', x, x); np.einsum('ab,abc', i, x); np.trace(m)
np.concatenate([x, x], -1); np.concatenate((i, x[..., 0])); np.concatenate(x); np.stack([v, b], 1); np.hstack([v, v])
np.split(x, 2, -1); np.split(m, [1, 3]); np.split(m, numpy.array([2]), axis=1); np.split(m, [0, 4])
np.transpose(x, (2, 0, 1)); np.swapaxes(x, -1, 0); np.moveaxis(x, 0, -1); np.moveaxis(x, (0, 1), (2, 0))
np.expand_dims(v, -1); np.expand_dims(v, (0, 2)); np.squeeze(x[:1]); np.atleast_1d(v[0]); np.ravel(x)
np.broadcast_to(v, x.shape); np.tile(v, (2, 2)); np.tile(m, 2); np.repeat(x, 2, 1); np.repeat(v, 2)
np.flip(x, 1); np.flip(m); np.roll(x, 1, -1); np.roll(m, -1); np.diag(v); np.diagonal(x, 0, -2, -1); np.diff(m)
np.pad(m, 1); np.pad(i, [(0, 0), (1, 0)], constant_values=7); np.pad(b, (1, 2)); np.pad(m, 1, mode='edge')
np.take(m, i, axis=0); np.take(m, i + 3, 1, mode='clip'); np.take(m, i, 0, mode='clip'); np.take(x, i)
np.take(m, i * 5, 0, mode='wrap'); np.take(v, i + 3); np.take(m, 1, -1)
np.take_along_axis(x, i[..., None], -1); np.take_along_axis(x, i[:1, :, None], axis=1)
np.linalg.norm(x, axis=-1); np.linalg.norm(m, 1); np.linalg.solve(m, v); np.linalg.slogdet(m)[1]; np.linalg.inv(m)
fastmath.logsumexp(x, -1, keepdims=True); fastmath.logsumexp(x, (0, 2), b); fastmath.erf(x); fastmath.expit(v * 99)
fastmath.top_k(v, 3); fastmath.sort_key_val(v, m[0]); fastmath.index_min(m, (1, i), 0.0); fastmath.lt(v, 1)
fastmath.dynamic_slice(m, (i[0, 0], i[0, 2]), (3, 2)); fastmath.dynamic_update_slice_in_dim(m, x[0], i[0, 0], 0)
""".strip().splitlines()  # noqa: E501


def values_and_gradients(line, arrays):
    """Returns, for each expression, its results and the gradients of a weighted sum of them."""
    np = fastmath.numpy
    names = {"np": np, "numpy": numpy, "fastmath": fastmath} | arrays

    def total(floats, expression):
        results = fastmath.tree_leaves(eval(expression, names | floats))
        terms = (np.sum(y * numpy.cos(1 + numpy.arange(y.size)).reshape(y.shape)) for y in results)
        return sum(terms), results

    differentiate, floats = fastmath.grad(total, has_aux=True), {k: arrays[k] for k in "mvx"}
    return {expression: differentiate(floats, expression) for expression in line.split("; ")}


@pytest.mark.slow
@pytest.mark.parametrize("line", EXPRESSIONS, ids=lambda line: line.partition(";")[0])
def test_values_dtypes_gradients_and_static_shapes(line):
    compute = functools.partial(values_and_gradients, line)
    expected = fastmath.jit(compute)(ARRAYS)
    with fastmath.use_backend("tensorflow-numpy"):
        eager = compute(fastmath.nested_map(fastmath.numpy.asarray, ARRAYS))
        assert fastmath.abstract_eval(compute)(ARRAYS) == shapes.signature(expected)
    assert shapes.signature(eager) == shapes.signature(expected)
    for expression, results in expected.items():
        tolerance = 2e-2 if re.search(r"\b(h|bfloat16)\b", expression) else 1e-5
        for ours, theirs in zip(*map(jax.tree.leaves, (eager[expression], results)), strict=True):
            assert isinstance(ours, tf.Tensor)
            ours, theirs = numpy.asarray(ours, float), numpy.asarray(theirs, float)
            assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=expression)
