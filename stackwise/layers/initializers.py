"""Initializers. Each function here returns one: a function `(shape, rng) -> float32 array`."""

import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy

from stackwise.base.initialising import needs_only_shapes
from stackwise.base.traits import portable, portable_functions
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath import random
from stackwise.fastmath.types import Array, DType, Function, Key
from stackwise.storage import local_path

__all__ = [
    "AtariConvInit",
    "GlorotNormalInitializer",
    "GlorotUniformInitializer",
    "InitializerFromFile",
    "KaimingNormalInitializer",
    "KaimingUniformInitializer",
    "LeCunNormalInitializer",
    "LeCunUniformInitializer",
    "OrthogonalInitializer",
    "RandomNormalInitializer",
    "RandomUniformInitializer",
    "ScaledInitializer",
]

Initializer: TypeAlias = Function
Fan: TypeAlias = Literal["fan_in", "fan_out", "fan_avg"]
Distribution: TypeAlias = Literal["uniform", "normal", "truncated_normal"]

_STDDEV_OF_NORMAL_CUT_AT_TWO = 0.87962566103423978


def draw(initializer: Initializer, shape: Sequence[int], rng: Key, bfloat16: bool = False) -> Array:
    """Calls an initializer, and returns its array on the backend.

    A stock initializer is not called for weights that a checkpoint is about to replace.
    """
    if needs_only_shapes() and getattr(initializer, "func", initializer) in portable_functions:
        values = np.zeros(tuple(shape), numpy.float32)
    else:
        values = np.asarray(initializer(tuple(shape), rng))
    return values.astype(ml_dtypes.bfloat16) if bfloat16 else values


def kernel_option(initializer: Initializer | None) -> dict[str, Any]:
    """Returns a layer's `kernel_initializer` as a keyword; for None nothing, so gin may bind it."""
    return {} if initializer is None else {"kernel_initializer": initializer}


@configurable("trax.layers")
def RandomNormalInitializer(stddev: float = 0.01) -> Initializer:
    """Draws from a normal distribution around 0."""
    return partial(_normal, stddev=stddev)


@portable
def _normal(shape: Sequence[int], rng: Key, *, stddev: float) -> Array:
    return stddev * random.normal(rng, shape)


@configurable("trax.layers")
def RandomUniformInitializer(lim: float = 1.0) -> Initializer:
    """Draws uniformly between `-lim` and `lim`."""
    return partial(_uniform, lim=lim)


@portable
def _uniform(shape: Sequence[int], rng: Key, *, lim: float) -> Array:
    return random.uniform(rng, shape, minval=-lim, maxval=lim)


@configurable("trax.layers")
def ScaledInitializer(
    out_dim: int, in_dim: int, scale: float, mode: Fan, distribution: Distribution
) -> Initializer:
    """Draws with mean 0 and variance `scale / fan`.

    `fan_in` is `shape[in_dim]` and `fan_out` is `shape[out_dim]`, each times the receptive field:
    the size of the other axes, except those that a caller names in `nonreceptive_dims=`. Both fans
    of a vector are its length.

    Args:
        out_dim: The axis of the outputs.
        in_dim: The axis of the inputs.
        scale: A positive factor.
        mode: Which fan: 'fan_in', 'fan_out' or their mean, 'fan_avg'.
        distribution: 'uniform', 'normal', or 'truncated_normal' (cut at two deviations).
    """
    if scale <= 0:
        raise ArgumentError(f"scale must be positive; got {scale}.")
    if mode not in ("fan_in", "fan_out", "fan_avg"):
        raise ArgumentError(f"mode must be 'fan_in', 'fan_out' or 'fan_avg'; got {mode!r}.")
    if distribution not in ("uniform", "normal", "truncated_normal"):
        raise ArgumentError(
            f"distribution must be 'uniform', 'normal' or 'truncated_normal'; got {distribution!r}."
        )
    return partial(_scaled, out_dim, in_dim, scale, mode, distribution)


@portable
def _scaled(
    out_dim: int,
    in_dim: int,
    scale: float,
    mode: Fan,
    distribution: Distribution,
    shape: Sequence[int],
    rng: Key,
    nonreceptive_dims: int | Sequence[int] | None = None,
) -> Array:
    if len(shape) < 2:
        fan_in = fan_out = math.prod(shape)
    else:
        extra = [] if nonreceptive_dims is None else numpy.ravel(nonreceptive_dims).tolist()
        nonreceptive = {axis % len(shape) for axis in (in_dim, out_dim, *extra)}
        field = math.prod(size for axis, size in enumerate(shape) if axis not in nonreceptive)
        fan_in, fan_out = shape[in_dim] * field, shape[out_dim] * field
    fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode]
    stddev = math.sqrt(scale / max(fan, 1))
    if distribution == "uniform":
        return _uniform(shape, rng, lim=math.sqrt(3) * stddev)
    if distribution == "normal":
        return _normal(shape, rng, stddev=stddev)
    return random.truncated_normal(rng, -2, 2, shape) * (stddev / _STDDEV_OF_NORMAL_CUT_AT_TWO)


@configurable("trax.layers")
def GlorotNormalInitializer(out_dim: int = -1, in_dim: int = -2, scale: float = 1.0) -> Initializer:
    """Draws from a normal distribution with variance `scale / fan_avg`."""
    return ScaledInitializer(out_dim, in_dim, scale, "fan_avg", "normal")


@configurable("trax.layers")
def GlorotUniformInitializer(
    out_dim: int = -1, in_dim: int = -2, scale: float = 1.0
) -> Initializer:
    """Draws uniformly, with variance `scale / fan_avg`."""
    return ScaledInitializer(out_dim, in_dim, scale, "fan_avg", "uniform")


@configurable("trax.layers")
def LeCunNormalInitializer(out_dim: int = -1, in_dim: int = -2, scale: float = 1.0) -> Initializer:
    """Draws from a normal distribution with variance `scale / fan_in`."""
    return ScaledInitializer(out_dim, in_dim, scale, "fan_in", "normal")


@configurable("trax.layers")
def LeCunUniformInitializer(out_dim: int = -1, in_dim: int = -2, scale: float = 1.0) -> Initializer:
    """Draws uniformly, with variance `scale / fan_in`."""
    return ScaledInitializer(out_dim, in_dim, scale, "fan_in", "uniform")


@configurable("trax.layers")
def KaimingNormalInitializer(
    out_dim: int = -1, in_dim: int = -2, param: float = 0.0
) -> Initializer:
    """Draws from a normal distribution with variance `2 / sqrt(1 + param**2) / fan_in`."""
    return ScaledInitializer(out_dim, in_dim, 2 / math.hypot(1, param), "fan_in", "normal")


@configurable("trax.layers")
def KaimingUniformInitializer(
    out_dim: int = -1, in_dim: int = -2, param: float = 0.0
) -> Initializer:
    """Draws uniformly, with variance `2 / sqrt(1 + param**2) / fan_in`."""
    return ScaledInitializer(out_dim, in_dim, 2 / math.hypot(1, param), "fan_in", "uniform")


@configurable("trax.layers")
def OrthogonalInitializer(stddev: float = 1.0) -> Initializer:
    """Draws a matrix whose rows or columns, whichever are fewer, are orthogonal with norm `stddev`.

    All axes but the last count as rows.
    """
    return partial(_orthogonal, gain=stddev)


@portable
def _orthogonal(shape: Sequence[int], rng: Key, *, gain: float) -> Array:
    n_rows, n_columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    q, r = np.linalg.qr(random.normal(rng, (max(n_rows, n_columns), min(n_rows, n_columns))))
    q = q * np.sign(np.diagonal(r))  # Makes every orthogonal matrix equally likely.
    return gain * np.reshape(np.transpose(q) if n_rows < n_columns else q, shape)


@configurable("trax.layers")
def InitializerFromFile(path: str | os.PathLike[str]) -> Initializer:
    """Loads the array from a `.npy` file, whose shape must be the one asked for."""
    return partial(_from_file, path=path)


@portable
def _from_file(shape: Sequence[int], rng: Key, *, path: str | os.PathLike[str]) -> Array:
    values = numpy.load(local_path(path, "An initializer's file"), allow_pickle=False)
    if values.shape != tuple(shape):
        raise ValueError(f"{path} has the shape {values.shape}, but the layer needs {shape}.")
    return np.asarray(values)


@portable
@configurable("trax.layers")
def AtariConvInit(kernel_shape: Sequence[int], rng: Key, dtype: DType = numpy.float32) -> Array:
    """Draws a kernel `[h, w, in, out]` uniformly between `-lim` and `lim = 1 / sqrt(h * w * in)`.

    Unlike the other functions here, this is the initializer itself: pass it without calling it.
    """
    lim = 1 / math.sqrt(math.prod(kernel_shape[:-1]))
    return random.uniform(rng, kernel_shape, dtype, -lim, lim)


DEFAULT_KERNEL = GlorotUniformInitializer()
DEFAULT_BIAS = RandomNormalInitializer(1e-6)
