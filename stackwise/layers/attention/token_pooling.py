"""One vector for each padded sequence."""

from functools import partial
from typing import Literal, TypeAlias, get_args

from stackwise.base import Fn, PureLayer
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array

Pooling: TypeAlias = Literal["mean", "first", "last", "max", "sum_over_root", "weighted_mean"]


@configurable("trax.layers")
def TokenPooling(method: Pooling = "mean") -> PureLayer:
    """Maps `[batch, length, depth]` and its `PaddingMask` to `[batch, depth]`.

    Only tokens count, so 'first' and 'last' skip the padding, and a row without tokens gives zeros.
    'sum_over_root' is `sum(x) / sqrt(n_tokens)`; 'weighted_mean' gives the k-th token weight k.
    """
    if method not in get_args(Pooling):
        raise ArgumentError(f"method must be one of {list(get_args(Pooling))}; got {method!r}.")
    return Fn(f"TokenPooling({method})", partial(_pool, method=method), traits=STOCK)


def _pool(x: Array, mask: Array, method: Pooling) -> Array:
    if len(x.shape) != 3 or tuple(mask.shape) != (x.shape[0], 1, 1, x.shape[1]):
        raise ValueError(
            f"Expected [batch, length, depth] and a mask [batch, 1, 1, length]; got {x.shape} and "
            f"{mask.shape}. `PaddingMask` makes the mask from token ids."
        )
    is_token = mask[:, 0, 0, :, None] != 0
    weights = is_token.astype(np.float32)
    n_tokens, ranks = np.sum(weights, axis=1), np.cumsum(weights, axis=1)
    if method == "max":
        return np.where(n_tokens > 0, np.max(np.where(is_token, x, -np.inf), axis=1), 0.0)
    if method in ("first", "last"):
        wanted = 1.0 if method == "first" else n_tokens[:, None]
        weights = np.where(ranks == wanted, weights, 0.0)
    elif method == "weighted_mean":
        weights = weights * ranks
    total = np.maximum(np.sum(weights, axis=1), 1.0)
    return np.sum(x * weights, axis=1) / (np.sqrt(total) if method == "sum_over_root" else total)
