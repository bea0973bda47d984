"""The one sampler: draws ids from logits, given uniform noise from any source."""

from stackwise.fastmath import kernels, ops
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array


def draw_ids(
    logits: Array, uniform: Array, temperature: Array, top_k: int | None = None, top_p: Array = None
) -> Array:
    """Draws ids `[...]` from `softmax(logits / temperature)`, as an argmax with Gumbel noise.

    Args:
        logits: `[..., n_ids]`, or log-probabilities.
        uniform: Random numbers between 0 and 1, one for each logit.
        temperature: At least 0, which takes the likeliest id; above 0 if there is a `top_p`.
        top_k: Draws only among so many of the likeliest ids.
        top_p: Draws only among the fewest of those whose chances add up to this.
    """
    if top_k is not None or top_p is not None:
        ranked, _ = ops.top_k(logits, min(top_k or logits.shape[-1], logits.shape[-1]))
        if top_p is not None:
            chances = kernels.softmax(ranked / temperature)
            ranked = np.where(np.cumsum(chances, axis=-1) - chances < top_p, ranked, np.inf)
        logits = np.where(logits >= np.min(ranked, axis=-1, keepdims=True), logits, -np.inf)
    return np.argmax(logits - temperature * np.log(-np.log(uniform)), axis=-1)
