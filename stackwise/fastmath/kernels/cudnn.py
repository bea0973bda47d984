"""A form of attention for NVIDIA's GPUs, which stores no scores and computes in 16 bits."""

import functools
import logging
import math
from typing import Literal

from stackwise.fastmath.backends.jax.lazy import jax, jnp
from stackwise.fastmath.backends.jax.sharding import is_partitioned
from stackwise.fastmath.collectives import BATCH
from stackwise.fastmath.kernels.dot_product import attention, combined_mask
from stackwise.fastmath.kernels.registry import faster_form
from stackwise.fastmath.settings import current_precision, declared_transformations
from stackwise.fastmath.types import Array, Function, Key, Shape

_IMPLEMENTATION: Literal["cudnn", "xla"] = "cudnn"  # Tests without a GPU use XLA's.


def _suits_cudnn(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array = None,
    start: Array = None,
    rate: float = 0.0,
    key: Key = None,
) -> bool:
    """JAX's call of cuDNN takes no key for dropout, and knows no sequence that goes on."""
    if current_precision() != "bfloat16" or rate or not (start is None or _is_zero(start)):
        return False
    if queries.ndim != 4 or keys.shape != values.shape or keys.shape[0] != queries.shape[0]:
        return False
    if mask is not None and (mask.ndim != 4 or mask.shape[0] not in (1, queries.shape[0])):
        return False
    # Dividing the arrays takes their mesh, which they do not show if only `jit` was told of it.
    lacks_mesh = "sharding" in declared_transformations() and not is_partitioned(queries)
    mask_heads = None if mask is None else mask.shape[1]
    return not lacks_mesh and _cudnn_takes(queries.shape, keys.shape, mask_heads, start is not None)


def _is_zero(start: Array) -> bool:
    return isinstance(start, int) and start == 0


@faster_form(
    attention,
    backend="jax",
    device="gpu",
    applies=_suits_cudnn,
    supports={"gradient", "vmap", "sharding"},
)
def cudnn_attention(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array = None,
    start: Array = None,
    rate: float = 0.0,
    key: Key = None,
) -> Array:
    """Calls cuDNN, on each device for its own rows and heads.

    JAX can shard that call only alike for all its arrays, and XLA would choose other shardings.
    """
    fused = functools.partial(_fused, is_causal=start is not None)
    if mask is not None:
        mask = jnp.broadcast_to(mask, (queries.shape[0], *mask.shape[1:]))
    if not is_partitioned(queries):
        return fused(queries, keys, values, mask)
    mesh = jax.typeof(queries).sharding.mesh
    free = {name: n for name, n in mesh.shape.items() if name not in mesh.manual_axes}
    heads = _dividing(keys.shape[2], {name: n for name, n in free.items() if name != BATCH})
    rows = _dividing(queries.shape[0], {name: n for name, n in free.items() if name not in heads})
    spec = jax.P(rows, None, heads)
    mask_spec = jax.P(rows, heads if mask is not None and mask.shape[1] > 1 else None)
    on_devices: Function = jax.shard_map(
        fused,
        mesh=mesh,
        in_specs=(spec, spec, spec, mask_spec),
        out_specs=spec,
        axis_names={*free},
        check_vma=False,
    )
    return on_devices(queries, keys, values, mask)


def _dividing(size: int, axes: dict[str, int]) -> tuple[str, ...]:
    """Returns those axes of a mesh among which `size` items can be divided evenly."""
    chosen: list[str] = []
    for name in sorted(axes, key=lambda name: name != BATCH):  # Rows stay where they are.
        if size % math.prod(axes[each] for each in (*chosen, name)) == 0:
            chosen.append(name)
    return tuple(chosen)


def _fused(queries: Array, keys: Array, values: Array, mask: Array, is_causal: bool) -> Array:
    q, k, v = (jnp.asarray(x, jnp.bfloat16) for x in (queries, keys, values))
    attend = functools.partial(jax.nn.dot_product_attention, implementation=_IMPLEMENTATION)
    if mask is None:
        return attend(q, k, v, is_causal=is_causal).astype(queries.dtype)
    mask = combined_mask(q, k, mask, 0 if is_causal else None)
    mask = jnp.broadcast_to(mask, (*mask.shape[:2], q.shape[1], k.shape[1]))
    # A query that sees no key is shown all, so that its softmax is finite, and then gets zeros.
    sees_a_key = jnp.any(mask, axis=-1, keepdims=True)
    y = attend(q, k, v, mask=mask | ~sees_a_key)
    return jnp.where(jnp.swapaxes(sees_a_key, 1, 2), y, 0).astype(queries.dtype)


@functools.cache
def _cudnn_takes(queries: Shape, keys: Shape, mask_heads: int | None, is_causal: bool) -> bool:
    """Compiles a gradient to find out: the limits depend on the GPU, on cuDNN and on JAX."""
    gradient = jax.grad(lambda q, k, v, mask: jnp.sum(_fused(q, k, v, mask, is_causal)), (0, 1, 2))
    q, k = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (queries, keys))
    mask = mask_heads and jax.ShapeDtypeStruct((queries[0], mask_heads, 1, keys[1]), bool)
    try:
        jax.jit(gradient).lower(q, k, k, mask).compile()
    except (NotImplementedError, RuntimeError, ValueError) as error:
        logging.getLogger("stackwise").warning(
            "Attention on queries of shape %s runs without cuDNN, so it is slower and takes more "
            "memory. The cause: %r",
            queries,
            error,
        )
        return False
    return True
