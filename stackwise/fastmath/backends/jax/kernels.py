"""Faster forms, for JAX, of functions in `kernels`. Each returns None where it does not apply."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from stackwise.fastmath.settings import current_precision
from stackwise.fastmath.types import Array, Function, Shape


def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float, center: bool) -> Array:
    # Reductions over the rows of a matrix, as the gradients need, beat those over two axes.
    rows = _normalised(jnp.reshape(x, (-1, x.shape[-1])), epsilon, center) * scale
    return jnp.reshape(rows + bias if center else rows, x.shape)


def _row_mean(x: Array) -> Array:
    return jnp.mean(x, axis=-1, keepdims=True)


def _normalised_and_factor(x: Array, epsilon: float, center: bool) -> tuple[Array, Array]:
    x = x - _row_mean(x) if center else x
    factor = jax.lax.rsqrt(_row_mean(x * x) + epsilon)
    return x * factor, factor


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _normalised(x: Array, epsilon: float, center: bool) -> Array:
    return _normalised_and_factor(x, epsilon, center)[0]


@_normalised.defjvp
def _normalised_jvp(epsilon: float, center: bool, x: Array, dx: Array) -> tuple[Array, Array]:
    """A rule for tangents serves every kind of derivative: JAX transposes it for gradients."""
    (x,), (dx,) = x, dx
    y, factor = _normalised_and_factor(x, epsilon, center)
    change = dx - y * _row_mean(y * dx)
    return y, factor * (change - _row_mean(dx) if center else change)


def matmul(x: Array, w: Array) -> Array:
    # Before JAX 0.12, the CPU's fast routine refuses the transposed `x` in the gradient for `w`.
    has_slow_gradient = jax.__version_info__ < (0, 12) and jax.default_backend() == "cpu"
    is_large = x.ndim == w.ndim == 2 and x.size * w.shape[1] >= 2**22
    are_floats = x.dtype == w.dtype == jnp.float32
    return _matmul(x, w) if has_slow_gradient and is_large and are_floats else None


@jax.custom_jvp
def _matmul(x: Array, w: Array) -> Array:
    return jnp.matmul(x, w)


def _matmul_jvp_of_w(dw: Array, _: Array, x: Array, w: Array) -> Array:
    """Is `x @ dw`. Its gradient transposes the narrower of `x` and the result's gradient, first."""
    barrier: Function = jax.lax.optimization_barrier  # Or XLA would fold that into the product.
    if w.shape[0] <= w.shape[1]:
        return jnp.einsum("km,kn->mn", barrier(x.T), dw)
    return barrier(jnp.einsum("nk,mk->nm", barrier(dw.T), x)).T


_matmul.defjvps(lambda dx, _, x, w: jnp.matmul(dx, w), _matmul_jvp_of_w)


def max_pool(x: Array, window: Shape, strides: Shape, padding: Sequence[tuple[int, int]]) -> Array:
    """Pools images whose windows tile them, without XLA's slow general gradient."""
    is_tiled = tuple(window) == tuple(strides) and not any(map(any, padding)) and x.ndim == 4
    is_small = math.prod(window) <= 16 and jnp.issubdtype(x.dtype, jnp.floating)
    if not (is_tiled and is_small and jax.default_backend() == "cpu"):
        return None
    (batch, height, width, depth), (a, b) = x.shape, window
    x = x[:, : height // a * a, : width // b * b]
    return _tile_maxima(jnp.reshape(x, (batch, height // a, a, width // b, b, depth)))


def _tile_elements(tiles: Array) -> list[Array]:
    places = itertools.product(range(tiles.shape[2]), range(tiles.shape[4]))
    return [tiles[:, :, i, :, j] for i, j in places]


@jax.custom_jvp
def _tile_maxima(tiles: Array) -> Array:
    return functools.reduce(jnp.maximum, _tile_elements(tiles))


@_tile_maxima.defjvp
def _tile_maxima_jvp(tiles: Array, tangents: Array) -> tuple[Array, Array]:
    """Of equal maxima the first counts, as it does for XLA."""
    (tiles,), (tangents,) = tiles, tangents
    maxima, (_, _, a, _, b, _) = _tile_maxima(tiles), tiles.shape
    first = jnp.zeros(maxima.shape, jnp.int8)
    for i, element in reversed(list(enumerate(_tile_elements(tiles)))):
        first = jnp.where(element == maxima, i, first)
    places = jnp.reshape(jnp.arange(a * b, dtype=jnp.int8), (a, 1, b, 1))
    is_chosen = first[:, :, None, :, None] == places
    return maxima, jnp.sum(jnp.where(is_chosen, tangents, 0), axis=(2, 4))


def causal_attention(queries: Array, keys: Array, values: Array) -> Array:
    """Uses cuDNN's fused attention, which stores no scores, and which takes only 16 bits."""
    is_square = queries.ndim == 3 and queries.shape == keys.shape == values.shape
    if current_precision() == "bfloat16" and is_square and _cudnn_takes(queries.shape):
        return _fused_attention(queries, keys, values).astype(queries.dtype)
    return None


_ATTENTION_LIBRARY: Literal["cudnn", "xla"] = "cudnn"


def _fused_attention(*arrays: Array) -> Array:
    q, k, v = (jnp.asarray(x, jnp.bfloat16)[:, :, None, :] for x in arrays)  # One head.
    y = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=_ATTENTION_LIBRARY)
    return y[:, :, 0, :]


@functools.cache
def _cudnn_takes(shape: tuple[int, ...]) -> bool:
    """Tries it, since the limits depend on the GPU and on the releases of cuDNN and JAX."""
    if jax.default_backend() != "gpu":
        return False
    gradient = jax.grad(lambda *arrays: jnp.sum(_fused_attention(*arrays)), (0, 1, 2))
    try:
        jax.jit(gradient).lower(*[jax.ShapeDtypeStruct(shape, jnp.float32)] * 3).compile()
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True


KERNELS: dict[str, Function] = {
    f.__name__: f for f in (causal_attention, layer_norm, matmul, max_pool)
}
