"""A small text classifier that averages the embeddings of the tokens."""

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array

__all__ = ["BagOfTokens"]


@configurable("trax.models")
def BagOfTokens(
    vocab_size: int,
    n_classes: int,
    *,
    d_model: int = 64,
    dropout: float = 0.2,
    mode: Mode = "train",
) -> tl.Serial:
    """Maps ids `[batch, length]` to logits `[batch, n_classes]`, by the mean of their embeddings.

    The order of the tokens does not count, and nor does the padding id 0.
    """
    table = tl.Embedding(vocab_size, d_model, kernel_initializer=tl.RandomNormalInitializer(0.01))
    return tl.Serial(
        tl.Branch([table, tl.Dropout(dropout, shared_axes=[-1], mode=mode)], []),  # vectors, ids
        tl.Fn("MeanOverTokens", _mean_over_tokens, traits=STOCK),
        tl.Dense(n_classes),
    )


def _mean_over_tokens(vectors: Array, ids: Array) -> Array:
    mask = (ids != 0).astype(np.float32)[..., None]
    return np.sum(vectors * mask, axis=1) / np.maximum(np.sum(mask, axis=1), 1.0)
