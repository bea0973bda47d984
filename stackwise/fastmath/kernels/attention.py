"""Dot-product attention, and a form of causal attention that calls cuDNN."""

import functools
import logging
import math
from typing import Literal

from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends.jax.lazy import jax, jnp
from stackwise.fastmath.backends.jax.sharding import is_partitioned
from stackwise.fastmath.collectives import BATCH
from stackwise.fastmath.kernels.activations import softmax
from stackwise.fastmath.kernels.products import matmul
from stackwise.fastmath.kernels.registry import faster_form, kernel
from stackwise.fastmath.settings import current_precision, declared_transformations
from stackwise.fastmath.types import Array, Function, Shape

_IMPLEMENTATION: Literal["cudnn", "xla"] = "cudnn"  # Tests without a GPU use XLA's.


def attention_weights(queries: Array, keys: Array, mask: Array) -> Array:
    """Computes `softmax(queries @ keys.T / sqrt(depth))` over the keys that `mask` allows.

    Args:
        queries: `[..., n_queries, depth]`.
        keys: `[..., n_keys, depth]`.
        mask: Booleans that broadcast to `[..., n_queries, n_keys]`.

    Returns:
        `[..., n_queries, n_keys]`. A query that may see no key gets zeros.
    """
    scores = matmul(queries, np.swapaxes(keys, -1, -2)) / math.sqrt(queries.shape[-1])
    weights = softmax(np.where(mask, scores, -1e9))
    return np.where(np.any(mask, axis=-1, keepdims=True), weights, 0.0)


def causal_mask(queries: Array, keys: Array, start: Array) -> Array:
    """Returns `[n_queries, n_keys]` booleans, for queries whose first position is `start`."""
    return start + np.arange(queries.shape[-2])[:, None] >= np.arange(keys.shape[-2])


@kernel
def causal_attention(queries: Array, keys: Array, values: Array) -> Array:
    """Attends within `[batch, length, depth]`, where a position sees itself and earlier ones."""
    return matmul(attention_weights(queries, keys, causal_mask(queries, keys, 0)), values)


def _suits_cudnn(queries: Array, keys: Array, values: Array) -> bool:
    have_one_shape = queries.ndim == 3 and queries.shape == keys.shape == values.shape
    if current_precision() != "bfloat16" or not have_one_shape:
        return False
    # Dividing the arrays takes their mesh, which they do not show if only `jit` was told of it.
    lacks_mesh = "sharding" in declared_transformations() and not is_partitioned(queries)
    return not lacks_mesh and _cudnn_takes(queries.shape)


@faster_form(
    causal_attention,
    backend="jax",
    device="gpu",
    applies=_suits_cudnn,
    supports={"gradient", "vmap", "sharding"},
)
def cudnn_attention(queries: Array, keys: Array, values: Array) -> Array:
    """Calls cuDNN's fused attention, which stores no scores and computes in 16 bits.

    JAX can map it only over the first axis of all three arrays, and shard it only along that
    axis, and alike for all. XLA would choose other shardings, so each device gets its rows here.
    """
    if not is_partitioned(queries):
        return _fused(queries, keys, values)
    mesh = jax.typeof(queries).sharding.mesh
    free_axes = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
    axes: list[str] = []
    n_rows = queries.shape[0]
    for axis in sorted(free_axes, key=lambda axis: axis != BATCH):  # Rows stay where they are.
        if n_rows % mesh.shape[axis] == 0:
            axes, n_rows = [*axes, axis], n_rows // mesh.shape[axis]
    rows = jax.P(tuple(axes))
    on_devices: Function = jax.shard_map(
        _fused, mesh=mesh, in_specs=rows, out_specs=rows, axis_names={*free_axes}, check_vma=False
    )
    return on_devices(queries, keys, values)


def _fused(queries: Array, keys: Array, values: Array) -> Array:
    q, k, v = (jnp.asarray(x, jnp.bfloat16)[:, :, None, :] for x in (queries, keys, values))
    y = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=_IMPLEMENTATION)
    return y[:, :, 0, :].astype(queries.dtype)  # Without the axis of the one head.


@functools.cache
def _cudnn_takes(shape: Shape) -> bool:
    """Compiles a gradient to find out: the limits depend on the GPU, on cuDNN and on JAX."""
    gradient = jax.grad(lambda *arrays: jnp.sum(_fused(*arrays)), (0, 1, 2))
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    try:
        jax.jit(gradient).lower(x, x, x).compile()
    except (NotImplementedError, RuntimeError, ValueError) as error:
        logging.getLogger("stackwise").warning(
            "Attention on arrays of shape %s runs without cuDNN, so it is slower and takes more "
            "memory. The cause: %r",
            shape,
            error,
        )
        return False
    return True
