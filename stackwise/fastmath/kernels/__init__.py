"""The plain definitions of the computations that dominate training.

A backend may have a faster form of one, which is tested against it.
"""

import functools
import math
from typing import Any, TypeVar, cast

import numpy

from stackwise.fastmath import numpy as np
from stackwise.fastmath import random
from stackwise.fastmath.backends import active
from stackwise.fastmath.ops import logsumexp
from stackwise.fastmath.settings import in_compute_dtype, optimizations_are_on
from stackwise.fastmath.transforms import stop_gradient
from stackwise.fastmath.types import Array, Function, Key, Shape

Kernel = TypeVar("Kernel", bound=Function)


def _unless_the_backend_is_faster(plain: Kernel) -> Kernel:
    @functools.wraps(plain)
    def kernel(*args: Any) -> Array:
        faster = active().kernels.get(plain.__name__.lstrip("_"))
        result = faster(*args) if faster and optimizations_are_on() else None
        return plain(*args) if result is None else result

    return cast(Kernel, kernel)


def matmul(a: Array, b: Array) -> Array:
    """Computes `a @ b`, in the precision that `use_precision` asks for."""
    return in_compute_dtype(_matmul, a, b)


@_unless_the_backend_is_faster
def _matmul(a: Array, b: Array) -> Array:
    return np.matmul(a, b)


def softmax(x: Array, axis: int = -1) -> Array:
    """Computes `exp(x) / sum(exp(x))` along an axis, without overflow."""
    exponentials = np.exp(x - stop_gradient(np.max(x, axis=axis, keepdims=True)))
    return exponentials / np.sum(exponentials, axis=axis, keepdims=True)


def dropout(x: Array, rate: float, key: Key, shared_axes: tuple[int, ...] = ()) -> Array:
    """Zeroes elements with probability `rate`, alike along `shared_axes`; scales up the rest."""
    mask_shape = list(x.shape)
    for axis in shared_axes:
        mask_shape[axis] = 1
    if optimizations_are_on() and math.prod(mask_shape) < 2**32:
        is_kept = _hashed_bits(key, tuple(mask_shape)) >= numpy.uint32(int(rate * 2**32))
    else:
        is_kept = random.bernoulli(key, 1.0 - rate, mask_shape)
    return np.where(is_kept, x / (1.0 - rate), np.zeros_like(x))


def _hashed_bits(key: Key, shape: Shape) -> Array:
    """Returns random uint32s for a tenth of the default generator's work: enough for masks.

    Each is its own index, mixed by the shifts and multipliers of Chris Wellons's `triple32`. The
    key's second word enters halfway, or two keys would give the same bits at an offset.
    """
    word, (first, second) = numpy.uint32, active().raw_key(key)
    x = np.arange(math.prod(shape), dtype=word) + first
    x = (x ^ x >> word(17)) * word(0xED5AD4BB) + second
    x = (x ^ x >> word(11)) * word(0xAC4C1B51)
    x = (x ^ x >> word(15)) * word(0x31848BAB)
    return np.reshape(x, shape)


@_unless_the_backend_is_faster
def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float, center: bool) -> Array:
    """Computes `(x - mean) / sqrt(variance + epsilon) * scale + bias` over the last axis.

    Without `center`, both the mean and the bias are taken to be 0.
    """
    if center:
        x = x - np.mean(x, axis=-1, keepdims=True)
    variance = np.mean(x * x, axis=-1, keepdims=True)
    scaled = x / np.sqrt(variance + epsilon) * scale
    return scaled + bias if center else scaled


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


@_unless_the_backend_is_faster
def causal_attention(queries: Array, keys: Array, values: Array) -> Array:
    """Attends within `[batch, length, depth]`, where a position sees itself and earlier ones."""
    return matmul(attention_weights(queries, keys, causal_mask(queries, keys, 0)), values)


def pick(values: Array, labels: Array) -> Array:
    """Returns `values[..., label]` for each label, and 0 for a label that names no category.

    That equals `sum(values * one_hot(labels), -1)`, but builds no one-hot array.
    """
    indices = np.clip(np.asarray(labels).astype(np.int32), 0, values.shape[-1] - 1)
    picked = np.take_along_axis(values, indices[..., None], axis=-1)[..., 0]
    return np.where(indices == labels, picked, 0.0)


def cross_entropy(logits: Array, labels: Array, label_smoothing: float) -> Array:
    """Computes `-sum(q * log_softmax(logits))`, from `[..., n]` and `[...]` to `[...]`.

    Here `q = (1 - label_smoothing) * one_hot(labels) + label_smoothing / n`.
    """
    log_probs = logits - logsumexp(logits, axis=-1, keepdims=True)
    loss = -pick(log_probs, labels)
    if label_smoothing:
        loss = (1.0 - label_smoothing) * loss - label_smoothing * np.mean(log_probs, axis=-1)
    return loss
