"""A small convolutional network that learns from scratch in minutes on a CPU."""

from collections.abc import Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.config import configurable

__all__ = ["ImageClassifier", "ImageFeatures"]


@configurable("trax.models")
def ImageFeatures(
    *,
    widths: Sequence[int] = (32, 64, 128),
    shift: int = 2,
    flip: bool = False,
    mode: Mode = "train",
) -> tl.Serial:
    """Maps images `[batch, height, width, channels]` of any size to vectors `[batch, widths[-1]]`."""

    def convolution(width: int) -> tl.Layer:
        return tl.Conv(width, (3, 3), padding="SAME", use_bias=False)

    def activation() -> list[tl.Layer]:
        return [tl.BatchNorm(momentum=0.9, mode=mode), tl.Relu()]

    def stage(width: int) -> list[tl.Layer]:
        return [convolution(width), tl.MaxPool((2, 2), (2, 2), "SAME"), *activation()]

    return tl.Serial([stage(width) for width in widths], tl.Mean(axis=(1, 2)))


@configurable("trax.models")
def ImageClassifier(n_classes: int, *, mode: Mode = "train") -> tl.Serial:
    """Maps images `[batch, height, width, channels]` to logits `[batch, n_classes]`."""
    return tl.Serial(ImageFeatures(mode=mode), tl.Dense(n_classes))
