"""Permutations whose gradient is the inverse permutation, which is cheaper than a scatter."""

from stackwise import fastmath
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Function


def permute_via_gather(
    val: Array, permutation: Array, inverse_permutation: Array, axis: int = 0
) -> Array:
    """Takes `val` at `permutation` along the axis. Only the gradient uses the inverse.

    >>> permute_via_gather(np.array([5, 6, 7]), np.array([2, 0, 1]), np.array([1, 2, 0])).tolist()
    [7, 5, 6]
    """
    return _permuted(lambda x, at: np.take(x, at, axis=axis), val, permutation, inverse_permutation)


def permute_via_sort(val: Array, keys: Array, inverse_keys: Array, axis: int = 0) -> Array:
    """Orders `val` along the axis by ascending `keys`, which have its shape.

    Ordering the result by `inverse_keys` must give `val` again. Only the gradient uses those.
    """
    return _permuted(lambda x, by: fastmath.sort_key_val(by, x, axis)[1], val, keys, inverse_keys)


def _permuted(permute: Function, x: Array, order: Array, inverse: Array) -> Array:
    return fastmath.custom_vjp(
        lambda x, order, inverse: permute(x, order),
        lambda x, order, inverse: (permute(x, order), inverse),
        lambda inverse, gradient: (permute(gradient, inverse), None, None),
    )(x, order, inverse)
