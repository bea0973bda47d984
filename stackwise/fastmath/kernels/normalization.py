"""Layer normalisation, and a form for JAX with a shorter derivative."""

import functools

from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends.jax.lazy import custom_jvp, jax, jnp
from stackwise.fastmath.kernels.registry import faster_form, kernel
from stackwise.fastmath.types import TRANSFORMATIONS, Array


@kernel
def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float, center: bool) -> Array:
    """Computes `(x - mean) / sqrt(variance + epsilon) * scale + bias` over the last axis.

    Without `center`, both the mean and the bias are taken to be 0.
    """
    if center:
        x = x - np.mean(x, axis=-1, keepdims=True)
    variance = np.mean(x * x, axis=-1, keepdims=True)
    scaled = x / np.sqrt(variance + epsilon) * scale
    return scaled + bias if center else scaled


@faster_form(layer_norm, backend="jax", supports=TRANSFORMATIONS)
def layer_norm_of_rows(x: Array, scale: Array, bias: Array, epsilon: float, center: bool) -> Array:
    """Treats `x` as a matrix: the gradients then sum over one axis, which is faster than two."""
    rows = _normalize(jnp.reshape(x, (-1, x.shape[-1])), epsilon, center) * scale
    return jnp.reshape(rows + bias if center else rows, x.shape)


@functools.partial(custom_jvp, nondiff_argnums=(1, 2))
def _normalize(x: Array, epsilon: float, center: bool) -> Array:
    return _normalized_and_inverse_std(x, epsilon, center)[0]


@_normalize.defjvp
def _normalize_jvp(
    epsilon: float, center: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Gives the tangent in closed form. JAX transposes this rule to get the gradient."""
    (x,), (dx,) = primals, tangents
    y, inverse_std = _normalized_and_inverse_std(x, epsilon, center)
    dy = dx - y * _row_mean(y * dx)
    if center:
        dy = dy - _row_mean(dx)
    return y, inverse_std * dy


def _normalized_and_inverse_std(x: Array, epsilon: float, center: bool) -> tuple[Array, Array]:
    if center:
        x = x - _row_mean(x)
    inverse_std = jax.lax.rsqrt(_row_mean(x * x) + epsilon)
    return x * inverse_std, inverse_std


def _row_mean(x: Array) -> Array:
    return jnp.mean(x, axis=-1, keepdims=True)
