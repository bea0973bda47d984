"""Layers with no weights that reshape, reduce or convert an array."""

import math
from functools import partial

from stackwise import fastmath
from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Axes
from stackwise.layers.activation_fns import elementwise
from stackwise.layers.core.probability import log_softmax


@configurable("trax.layers")
def Flatten(n_axes_to_keep: int = 1) -> PureLayer:
    """Merges all axes after the first `n_axes_to_keep` into one."""
    return Fn(
        f"Flatten_keep{n_axes_to_keep}", partial(_flatten, n_kept=n_axes_to_keep), traits=STOCK
    )


def _flatten(x: Array, n_kept: int) -> Array:
    if len(x.shape) <= n_kept:
        raise ValueError(f"The input needs more than {n_kept} axes; it has {len(x.shape)}.")
    return np.reshape(x, (*x.shape[:n_kept], math.prod(x.shape[n_kept:])))


@configurable("trax.layers")
def LogSoftmax(axis: int = -1) -> PureLayer:
    """Computes `x - log(sum(exp(x)))` along `axis`: logits become log-probabilities."""
    traits = STOCK.replace(gives_log_probs=axis == -1, is_positionwise=axis == -1)
    return Fn("LogSoftmax", partial(log_softmax, axis=axis), traits=traits)


@configurable("trax.layers")
def Softmax(axis: int = -1) -> PureLayer:
    """Computes `exp(x) / sum(exp(x))` along `axis`: logits become probabilities."""
    return Fn("Softmax", partial(kernels.softmax, axis=axis), traits=STOCK)


@configurable("trax.layers")
def LogSumExp(axis: int = -1) -> PureLayer:
    """Computes `log(sum(exp(x)))` along `axis`, which stays with size 1."""
    return Fn(
        "LogSumExp", partial(fastmath.logsumexp, axis=axis, b=None, keepdims=True), traits=STOCK
    )


@configurable("trax.layers")
def Mean(axis: Axes = -1, keepdims: bool = False) -> PureLayer:
    """Averages along `axis`."""
    return _reduction("Mean", axis, keepdims)


@configurable("trax.layers")
def Min(axis: Axes = -1, keepdims: bool = False) -> PureLayer:
    """Takes the minimum along `axis`."""
    return _reduction("Min", axis, keepdims)


@configurable("trax.layers")
def Max(axis: Axes = -1, keepdims: bool = False) -> PureLayer:
    """Takes the maximum along `axis`."""
    return _reduction("Max", axis, keepdims)


@configurable("trax.layers")
def Sum(axis: Axes = None, keepdims: bool = False) -> PureLayer:
    """Sums along `axis`, by default over everything."""
    return _reduction("Sum", axis, keepdims)


def _reduction(name: str, axis: Axes, keepdims: bool) -> PureLayer:
    axis = tuple(axis) if isinstance(axis, list) else axis
    return Fn(
        name, partial(_reduce, function=name.lower(), axis=axis, keepdims=keepdims), traits=STOCK
    )


def _reduce(x: Array, function: str, axis: Axes, keepdims: bool) -> Array:
    return getattr(np, function)(x, axis=axis, keepdims=keepdims)


@configurable("trax.layers")
def ArgMax(axis: int = -1) -> PureLayer:
    """Returns the int32 index of the first largest value along `axis`."""
    return Fn("ArgMax", partial(_argmax, axis=axis), traits=STOCK)


def _argmax(x: Array, axis: int) -> Array:
    return np.argmax(x, axis=axis).astype(np.int32)


@configurable("trax.layers")
def ThresholdToBinary(threshold: float = 0.5) -> PureLayer:
    """Returns int32 ones where `x > threshold`, and zeros elsewhere."""
    return Fn("ThresholdToBinary", partial(_exceeds, threshold=threshold), traits=STOCK)


def _exceeds(x: Array, threshold: float) -> Array:
    return np.greater(x, threshold).astype(np.int32)


@configurable("trax.layers")
def ToFloat() -> PureLayer:
    """Converts to float32."""
    return Fn("ToFloat", _to_float, traits=STOCK)


def _to_float(x: Array) -> Array:
    return np.asarray(x).astype(np.float32)


@configurable("trax.layers")
def Negate() -> Layer:
    """Computes `-x`."""
    return elementwise("Negate", _negate)


def _negate(x: Array) -> Array:
    return -x


@configurable("trax.layers")
def StopGradient() -> Layer:
    """Returns `x` unchanged, and blocks its gradient."""
    return elementwise("StopGradient", fastmath.stop_gradient)


@configurable("trax.layers")
def L2Normalize(axis: int = -1, epsilon: float = 1e-12) -> PureLayer:
    """Computes `x / sqrt(max(sum(x**2), epsilon))` along `axis`: length 1, and zero stays zero."""
    return Fn("L2Normalize", partial(_l2_normalize, axis=axis, epsilon=epsilon), traits=STOCK)


def _l2_normalize(x: Array, axis: int, epsilon: float) -> Array:
    return x / np.sqrt(np.maximum(np.sum(x * x, axis=axis, keepdims=True), epsilon))
