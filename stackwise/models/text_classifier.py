"""Text classifiers: a small one that averages embeddings, and a head for a pretrained encoder."""

from functools import partial

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array

__all__ = ["BagOfTokens", "EmbeddingClassifier"]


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


@configurable("trax.models")
def EmbeddingClassifier(embedder: tl.Layer, n_outputs: int, *, scale: float = 100.0) -> tl.Serial:
    """Adds a head `[batch, n_outputs]` to a model that gives vectors, and keeps its weights.

    The head's weights start at zero, and its inputs are scaled to the length `scale`. So it learns
    much faster than the embedder at one learning rate, and does not upset that while it is new.
    """
    zeros = tl.RandomNormalInitializer(0.0)
    return tl.Serial(
        embedder,
        tl.L2Normalize(),
        tl.Fn("Scale", partial(_scaled, scale=scale), traits=STOCK),
        tl.Dense(n_outputs, kernel_initializer=zeros, bias_initializer=zeros),
    )


def _scaled(vectors: Array, scale: float) -> Array:
    return scale * vectors
