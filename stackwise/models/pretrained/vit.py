"""The vision Transformers ViT and DINOv2, on normalised images `[batch, height, width, channels]`.

| `head` | Output |
| --- | --- |
| 'none' | `[batch, 1 + n_patches, d_model]`: the class token, and then the patches, row by row |
| 'embedding' | The vector that the classifier gets |
| 'classifier' | Logits `[batch, n_classes]` |

Their blocks are named `Block`, and the classifier `Head`. They take `GPT2`'s arguments, and:

- `image_size`: the height and the width for which positions are learnt. For images of another
  size, those are interpolated.
- `patch_size`: the height and the width of a patch. Pixels beyond the last whole one are left out.
- `qkv_bias`: whether the queries, keys and values have biases.
"""

from collections.abc import Callable, Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.models.pretrained.image_heads import ImageHead, head_layers

__all__ = ["DINOv2", "ViT"]


@configurable("trax.models")
def ViT(
    n_classes: int = 1000,
    *,
    head: ImageHead = "classifier",
    image_size: Sequence[int] = (224, 224),
    patch_size: Sequence[int] = (16, 16),
    d_model: int = 768,
    d_ff: int = 3072,
    n_layers: int = 12,
    n_heads: int = 12,
    qkv_bias: bool = True,
    dropout: float = 0.0,
    epsilon: float = 1e-12,
    ff_activation: Callable[[], tl.Layer] = tl.Gelu,
    mode: Mode = "train",
) -> tl.Serial:
    """Maps images `[batch, height, width, channels]` to logits, or to what `head` names.

    The embedding is the class token's vector, `[batch, d_model]`.
    """

    def residual(half: tl.Layer) -> tl.Layer:
        return tl.Residual(_norm(epsilon), half, tl.Dropout(dropout, mode=mode))

    def block() -> tl.Layer:
        attention = _attention(d_model, n_heads, qkv_bias, dropout, mode)
        feed_forward = _feed_forward(d_model, d_ff, ff_activation)
        return tl.Serial(residual(attention), residual(feed_forward), name="Block")

    return tl.Serial(
        _patches(image_size, patch_size, d_model),
        tl.Dropout(dropout, mode=mode),
        [block() for _ in range(n_layers)],
        _norm(epsilon),
        head_layers(head, tl.Fn("ClassToken", _class_token, traits=STOCK), n_classes),
        name="ViT",
    )


@configurable("trax.models")
def DINOv2(
    n_classes: int = 1000,
    *,
    head: ImageHead = "classifier",
    image_size: Sequence[int] = (518, 518),
    patch_size: Sequence[int] = (14, 14),
    d_model: int = 384,
    d_ff: int = 1536,
    n_layers: int = 12,
    n_heads: int = 6,
    qkv_bias: bool = True,
    dropout: float = 0.0,
    epsilon: float = 1e-6,
    ff_activation: Callable[[], tl.Layer] = tl.Gelu,
    is_gated: bool = False,
    mode: Mode = "train",
) -> tl.Serial:
    """A `ViT` with a `LayerScale` after each half of a block, and perhaps a `GatedFeedForward`.

    The embedding is the class token's vector and then the patches' mean, `[batch, 2 * d_model]`.
    """

    def residual(half: tl.Layer) -> tl.Layer:
        return tl.Residual(_norm(epsilon), half, tl.LayerScale(), tl.Dropout(dropout, mode=mode))

    def block() -> tl.Layer:
        attention = _attention(d_model, n_heads, qkv_bias, dropout, mode)
        feed_forward = (
            tl.GatedFeedForward(d_model, d_ff, activation=ff_activation, use_bias=True)
            if is_gated
            else _feed_forward(d_model, d_ff, ff_activation)
        )
        return tl.Serial(residual(attention), residual(feed_forward), name="Block")

    pooling = tl.Fn("ClassTokenAndMean", _class_token_and_mean, traits=STOCK)
    return tl.Serial(
        _patches(image_size, patch_size, d_model),
        tl.Dropout(dropout, mode=mode),
        [block() for _ in range(n_layers)],
        _norm(epsilon),
        head_layers(head, pooling, n_classes),
        name="DINOv2",
    )


def _patches(image_size: Sequence[int], patch_size: Sequence[int], d_model: int) -> list[tl.Layer]:
    grid = [image // patch for image, patch in zip(image_size, patch_size, strict=True)]
    return [tl.Conv(d_model, patch_size, patch_size, "VALID"), tl.PatchSequence(grid)]


def _attention(d_model: int, n_heads: int, qkv_bias: bool, dropout: float, mode: Mode) -> tl.Layer:
    projections = [
        tl.Serial(tl.Dense(d_model, use_bias=qkv_bias), name=name)
        for name in ("Queries", "Keys", "Values")
    ]
    return tl.Serial(
        tl.Branch(*projections, tl.Fn("FullMask", _full_mask, traits=STOCK)),
        tl.PureAttention(n_heads, dropout, mode),
        tl.Select([0], n_in=2),  # Drops the mask.
        tl.Serial(tl.Dense(d_model), name="Output"),
        name="Attention",
    )


def _feed_forward(d_model: int, d_ff: int, activation: Callable[[], tl.Layer]) -> tl.Layer:
    return tl.Serial(tl.Dense(d_ff), activation(), tl.Dense(d_model), name="FeedForward")


def _norm(epsilon: float) -> tl.Layer:
    return tl.LayerNorm(center=True, epsilon=epsilon)


def _full_mask(x: Array) -> Array:
    return np.ones((x.shape[0], 1, 1, x.shape[1]), bool)


def _class_token(x: Array) -> Array:
    return x[:, 0]


def _class_token_and_mean(x: Array) -> Array:
    return np.concatenate([x[:, 0], np.mean(x[:, 1:], axis=1)], axis=-1)
