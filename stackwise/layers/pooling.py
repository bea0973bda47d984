"""Pooling over windows of `[batch, ..., channels]`, with one `pool_size` entry per spatial axis.

As in Trax, the default stride is 1, not the pool size. `padding` is as for `Conv`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal, TypeAlias

from stackwise import fastmath
from stackwise.base import Fn, PureLayer
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath.types import Function
from stackwise.validation import require_sizes

__all__ = ["AvgPool", "MaxPool", "SumPool"]

PoolPadding: TypeAlias = Literal["VALID", "SAME"] | Sequence[Sequence[int]]


@configurable("trax.layers")
def MaxPool(
    pool_size: Sequence[int] = (2, 2),
    strides: Sequence[int] | None = None,
    padding: PoolPadding = "VALID",
) -> PureLayer:
    """Takes the maximum of each window."""
    return _pooling("MaxPool", fastmath.max_pool, pool_size, strides, padding)


@configurable("trax.layers")
def SumPool(
    pool_size: Sequence[int] = (2, 2),
    strides: Sequence[int] | None = None,
    padding: PoolPadding = "VALID",
) -> PureLayer:
    """Sums each window."""
    return _pooling("SumPool", fastmath.sum_pool, pool_size, strides, padding)


@configurable("trax.layers")
def AvgPool(
    pool_size: Sequence[int] = (2, 2),
    strides: Sequence[int] | None = None,
    padding: PoolPadding = "VALID",
) -> PureLayer:
    """Averages each window, not counting padding."""
    return _pooling("AvgPool", fastmath.avg_pool, pool_size, strides, padding)


def _pooling(
    name: str,
    pool: Function,
    size: Sequence[int],
    strides: Sequence[int] | None,
    padding: PoolPadding,
) -> PureLayer:
    name = f"{name}{require_sizes('pool_size', size)}".replace(" ", "")
    return Fn(name, partial(pool, pool_size=size, strides=strides, padding=padding), traits=STOCK)
