"""A small convolutional network, which learns from scratch in minutes on a CPU."""

from collections.abc import Callable, Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.config import configurable
from stackwise.errors import ArgumentError

__all__ = ["ImageClassifier", "ImageFeatures"]


@configurable("trax.models")
def ImageFeatures(
    *,
    stages: Sequence[Sequence[int]] = ((32,), (64, 64), (128, 128)),
    shift: int = 2,
    flip: bool = False,
    mode: Mode = "train",
) -> tl.Serial:
    """Maps images `[batch, height, width, channels]` of any size to vectors `[batch, depth]`.

    Each 3 by 3 convolution has a `BatchNorm` and a `Relu`. The vector is the last one's mean over
    the image.

    Args:
        stages: The widths of each stage's convolutions; the very last is `depth`. Max pooling
            halves the image between stages.
        shift: By how many pixels training moves an image, at most.
        flip: Whether training mirrors images. That suits photographs, but not letters or signs.
        mode: 'train' or 'eval'.
    """
    if not stages or not all(isinstance(widths, Sequence) and widths for widths in stages):
        raise ArgumentError(
            f"stages must be lists of widths, as in [[32], [64, 64]]; got {stages!r}."
        )
    return tl.Serial(
        tl.RandomFlip(mode=mode) if flip else [],
        tl.RandomCrop(shift, mode=mode) if shift else [],
        [_stage(widths, mode, halves=True) for widths in stages[:-1]],
        _stage(stages[-1], mode, halves=False),
        tl.Mean(axis=(1, 2)),
        name="ImageFeatures",
    )


@configurable("trax.models")
def ImageClassifier(
    n_classes: int,
    *,
    features: Callable[..., tl.Layer] = ImageFeatures,
    dropout: float = 0.0,
    mode: Mode = "train",
) -> tl.Serial:
    """Maps images `[batch, height, width, channels]` to logits `[batch, n_classes]`.

    Args:
        n_classes: The number of classes.
        features: Takes `mode`, and makes the layer from images to vectors.
        dropout: The dropout rate of those vectors.
        mode: 'train' or 'eval'.
    """
    return tl.Serial(
        features(mode=mode),
        tl.Dropout(dropout, mode=mode),
        tl.Dense(n_classes),
    )


def _stage(widths: Sequence[int], mode: Mode, *, halves: bool) -> list[list[tl.Layer]]:
    blocks: list[list[tl.Layer]] = [
        [
            tl.Conv(width, (3, 3), padding="SAME", use_bias=False),
            tl.BatchNorm(momentum=0.9, mode=mode),
            tl.Relu(),
        ]
        for width in widths
    ]
    if halves:  # Right after the convolution, which leaves a quarter of the pixels to normalise.
        blocks[-1].insert(1, tl.MaxPool((2, 2), (2, 2), "SAME"))
    return blocks
