"""Matrix products, and a form for JAX on CPUs with a faster gradient."""

from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends.jax.lazy import custom_jvp, jax, jnp
from stackwise.fastmath.kernels.registry import faster_form, kernel
from stackwise.fastmath.settings import in_compute_dtype
from stackwise.fastmath.types import Array, Function


def matmul(a: Array, b: Array) -> Array:
    """Computes `a @ b`, in the precision that `use_precision` asks for."""
    return in_compute_dtype(product, a, b)


@kernel
def dense(x: Array, w: Array, bias: Array = None, is_transposed: bool = False) -> Array:
    """Computes `x @ w + bias` for a matrix `w`, or with `is_transposed`, `x @ w.T + bias`."""
    y = in_compute_dtype(_times_transposed, x, w) if is_transposed else matmul(x, w)
    return y if bias is None else y + bias


def _times_transposed(x: Array, w: Array) -> Array:
    return np.einsum("...k,nk->...n", x, w)


@kernel
def product(x: Array, w: Array) -> Array:
    """Computes `x @ w`, in the dtype of the arguments."""
    return np.matmul(x, w)


def _has_slow_gradient(x: Array, w: Array) -> bool:
    """Before JAX 0.12, XLA's fast routine refuses the transposed `x` in the gradient for `w`."""
    is_large = x.ndim == w.ndim == 2 and x.size * w.shape[1] >= 2**22
    return bool(is_large and x.dtype == w.dtype == jnp.float32 and jax.__version_info__ < (0, 12))


@faster_form(
    product,
    backend="jax",
    device="cpu",
    applies=_has_slow_gradient,
    supports={"gradient", "tangent", "vmap", "sharding"},
)
def product_with_explicit_transpose(x: Array, w: Array) -> Array:
    """Makes the gradient for `w` transpose an operand first, so that XLA uses its fast routine."""
    return _product(x, w)


@custom_jvp
def _product(x: Array, w: Array) -> Array:
    return jnp.matmul(x, w)


@_product.defjvp
def _product_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (x, w), (dx, dw) = primals, tangents
    return _product(x, w), jnp.matmul(dx, w) + _tangent_from_w(x, dw)


def _tangent_from_w(x: Array, dw: Array) -> Array:
    """Computes `x @ dw`, such that the gradient transposes the narrower of its two operands."""
    # Without a barrier, XLA would fold the transposition back into the product.
    barrier: Function = jax.lax.optimization_barrier
    if dw.shape[0] <= dw.shape[1]:
        return jnp.einsum("km,kn->mn", barrier(x.T), dw)
    return barrier(jnp.einsum("nk,mk->nm", barrier(dw.T), x)).T
