"""Cross-entropy against integer labels."""

from stackwise.fastmath import numpy as np
from stackwise.fastmath.kernels.registry import kernel
from stackwise.fastmath.ops import logsumexp
from stackwise.fastmath.types import Array


@kernel
def cross_entropy(logits: Array, labels: Array, label_smoothing: float) -> Array:
    """Computes `-sum(q * log_softmax(logits))`, from `[..., n]` and `[...]` to `[...]`.

    Here `q = (1 - label_smoothing) * one_hot(labels) + label_smoothing / n`.
    """
    log_probs = logits - logsumexp(logits, axis=-1, keepdims=True)
    loss = -pick(log_probs, labels)
    if label_smoothing:
        loss = (1.0 - label_smoothing) * loss - label_smoothing * np.mean(log_probs, axis=-1)
    return loss


def pick(values: Array, labels: Array) -> Array:
    """Returns `values[..., label]` for each label, and 0 for a label that names no category.

    That equals `sum(values * one_hot(labels), -1)`, but builds no one-hot array.
    """
    indices = np.clip(np.asarray(labels).astype(np.int32), 0, values.shape[-1] - 1)
    picked = np.take_along_axis(values, indices[..., None], axis=-1)[..., 0]
    return np.where(indices == labels, picked, 0.0)
