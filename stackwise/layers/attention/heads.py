"""Splitting features into attention heads, and merging them again."""

from functools import partial

from stackwise.base import Fn, Layer
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.layers.assert_shape import AssertFunction


def require_whole_heads(d_feature: int, n_heads: int) -> None:
    """Raises a `ValueError` unless the features divide evenly among the heads."""
    if n_heads < 1 or d_feature % n_heads:
        raise ArgumentError(
            f"n_heads ({n_heads}) must divide the number of features ({d_feature})."
        )


def in_heads(x: Array, n_heads: int) -> Array:
    """Maps `[batch, length, n_heads * d]` to `[batch, length, n_heads, d]`."""
    batch, length, depth = x.shape
    require_whole_heads(depth, n_heads)
    return np.reshape(x, (batch, length, n_heads, depth // n_heads))


def rows_as_heads(x: Array, n_heads: int) -> Array:
    """Maps `[batch * n_heads, length, d]` to `[batch, length, n_heads, d]`."""
    if n_heads == 1:  # Any number of batch axes will do then.
        return np.expand_dims(x, -2)
    return np.swapaxes(np.reshape(x, (x.shape[0] // n_heads, n_heads, *x.shape[1:])), 1, 2)


def heads_as_rows(x: Array) -> Array:
    """Maps `[batch, n_heads, a, b]` to `[batch * n_heads, a, b]`."""
    if x.shape[-3] == 1:
        return np.squeeze(x, -3)
    return np.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def split_heads(x: Array, n_heads: int, merge_with_batch: bool = False) -> Array:
    """Maps `[batch, length, n_heads * d]` to `[batch, n_heads, length, d]`."""
    x = np.swapaxes(in_heads(x, n_heads), 1, 2)
    return heads_as_rows(x) if merge_with_batch else x


def merge_heads(x: Array, n_heads: int) -> Array:
    """Undoes `split_heads`, whether or not that merged the heads with the batch."""
    length, d_head = x.shape[-2:]
    x = np.swapaxes(np.reshape(x, (-1, n_heads, length, d_head)), 1, 2)
    return np.reshape(x, (x.shape[0], length, n_heads * d_head))


@configurable("trax.layers")
def SplitIntoHeads(n_heads: int, merged_batch_and_head: bool = True) -> Layer:
    """Maps `[batch, length, n_heads * d]` to `[batch * n_heads, length, d]`.

    Without `merged_batch_and_head`, the result is `[batch, n_heads, length, d]`.
    """
    split = partial(split_heads, n_heads=n_heads, merge_with_batch=merged_batch_and_head)
    spec = "bld->xlh" if merged_batch_and_head else "bld->bnlh"
    traits = STOCK.replace(weights_assume=f"n_heads = {n_heads}")
    return AssertFunction(spec, Fn("SplitIntoHeads", split, traits=traits))


@configurable("trax.layers")
def MergeHeads(n_heads: int, merged_batch_and_head: bool = True) -> Layer:
    """Undoes `SplitIntoHeads`."""
    spec = "xlh->bld" if merged_batch_and_head else "bnlh->bld"
    return AssertFunction(
        spec, Fn("MergeHeads", partial(merge_heads, n_heads=n_heads), traits=STOCK)
    )
