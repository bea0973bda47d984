"""Max pooling, and a form for JAX on CPUs with a faster gradient."""

import functools
import itertools
import math

from stackwise.fastmath.backends import active
from stackwise.fastmath.backends.jax.lazy import custom_jvp, jnp
from stackwise.fastmath.kernels.registry import faster_form, kernel
from stackwise.fastmath.types import Array, Pairs, Shape


@kernel
def max_pool(x: Array, window: Shape, strides: Shape, padding: Pairs) -> Array:
    """Takes the maximum of each window of `[batch, ..., channels]`."""
    return active().pool("max", x, window, strides, padding)


def _has_small_tiles(x: Array, window: Shape, strides: Shape, padding: Pairs) -> bool:
    """Tells whether `x` holds images of floats, which small windows cover without overlap."""
    is_tiled = window == strides and all(pair == (0, 0) for pair in padding)
    are_images = x.ndim == 4 and jnp.issubdtype(x.dtype, jnp.floating)
    return is_tiled and are_images and math.prod(window) <= 16


@faster_form(
    max_pool,
    backend="jax",
    device="cpu",
    applies=_has_small_tiles,
    supports={"gradient", "tangent", "vmap", "sharding"},
)
def tiled_max_pool(x: Array, window: Shape, strides: Shape, padding: Pairs) -> Array:
    """Reshapes images into tiles, which avoids XLA's slow gradient for general windows."""
    (batch, height, width, channels), (tile_height, tile_width) = x.shape, window
    n_down, n_across = height // tile_height, width // tile_width
    x = x[:, : n_down * tile_height, : n_across * tile_width]
    tiles = jnp.reshape(x, (batch, n_down, tile_height, n_across, tile_width, channels))
    return _tile_maxima(tiles)


@custom_jvp
def _tile_maxima(tiles: Array) -> Array:
    return functools.reduce(jnp.maximum, _tile_elements(tiles))


@_tile_maxima.defjvp
def _tile_maxima_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Takes the tangent at each tile's first maximum, which breaks ties as XLA does."""
    (tiles,), (d_tiles,) = primals, tangents
    maxima = _tile_maxima(tiles)
    argmax = jnp.zeros(maxima.shape, jnp.int8)
    for i, element in reversed(list(enumerate(_tile_elements(tiles)))):
        argmax = jnp.where(element == maxima, i, argmax)
    height, width = tiles.shape[2], tiles.shape[4]
    indices = jnp.reshape(jnp.arange(height * width, dtype=jnp.int8), (height, 1, width, 1))
    is_argmax = argmax[:, :, None, :, None] == indices
    return maxima, jnp.sum(jnp.where(is_argmax, d_tiles, 0), axis=(2, 4))


def _tile_elements(tiles: Array) -> list[Array]:
    """Returns one array per position in a tile, row by row, with that element of every tile."""
    positions = itertools.product(range(tiles.shape[2]), range(tiles.shape[4]))
    return [tiles[:, :, i, :, j] for i, j in positions]
