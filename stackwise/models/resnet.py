"""Residual networks, from images `[batch, height, width, channels]` to logits."""

from collections.abc import Callable, Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.config import configurable

__all__ = [
    "ConvBlock",
    "IdentityBlock",
    "Resnet50",
    "WideResnet",
    "WideResnetBlock",
    "WideResnetGroup",
]

MakeLayer = Callable[..., tl.Layer]


def ConvBlock(
    kernel_size: int,
    filters: Sequence[int],
    strides: Sequence[int],
    norm: MakeLayer,
    non_linearity: MakeLayer,
    mode: Mode = "train",
) -> list[tl.Layer]:
    """A bottleneck block whose shortcut is a convolution. `filters` has its three widths."""
    main = _bottleneck(kernel_size, filters, strides, norm, non_linearity, mode)
    shortcut = [tl.Conv(filters[2], (1, 1), strides), norm(mode=mode)]
    return [tl.Residual(main, shortcut=shortcut), non_linearity()]


def IdentityBlock(
    kernel_size: int,
    filters: Sequence[int],
    norm: MakeLayer,
    non_linearity: MakeLayer,
    mode: Mode = "train",
) -> list[tl.Layer]:
    """A bottleneck block that keeps the shape, and whose shortcut is its input."""
    main = _bottleneck(kernel_size, filters, (1, 1), norm, non_linearity, mode)
    return [tl.Residual(main), non_linearity()]


def _bottleneck(
    size: int,
    filters: Sequence[int],
    strides: Sequence[int],
    norm: MakeLayer,
    activation: MakeLayer,
    mode: Mode,
) -> list[tl.Layer]:
    narrow, middle, wide = filters
    return [
        tl.Conv(narrow, (1, 1), strides),
        norm(mode=mode),
        activation(),
        tl.Conv(middle, (size, size), padding="SAME"),
        norm(mode=mode),
        activation(),
        tl.Conv(wide, (1, 1)),
        norm(mode=mode),
    ]


@configurable("trax.models")
def Resnet50(
    d_hidden: int = 64,
    n_output_classes: int = 1001,
    mode: Mode = "train",
    norm: MakeLayer = tl.BatchNorm,
    non_linearity: MakeLayer = tl.Relu,
) -> tl.Serial:
    """ResNet-50, for images of 224 by 224. `d_hidden` is the first layer's number of filters."""

    def stage(n_blocks: int, width: int, stride: int) -> list[list[tl.Layer]]:
        filters = [width, width, 4 * width]
        first = ConvBlock(3, filters, (stride, stride), norm, non_linearity, mode)
        rest = (IdentityBlock(3, filters, norm, non_linearity, mode) for _ in range(n_blocks - 1))
        return [first, *rest]

    return tl.Serial(
        tl.ToFloat(),
        tl.Conv(d_hidden, (7, 7), (2, 2), "SAME"),
        norm(mode=mode),
        non_linearity(),
        tl.MaxPool((3, 3), (2, 2)),
        stage(3, d_hidden, 1),
        stage(4, 2 * d_hidden, 2),
        stage(6, 4 * d_hidden, 2),
        stage(3, 8 * d_hidden, 2),
        tl.AvgPool((7, 7)),
        tl.Flatten(1),
        tl.Dense(n_output_classes),
    )


def WideResnetBlock(
    channels: int, strides: Sequence[int] = (1, 1), bn_momentum: float = 0.9, mode: Mode = "train"
) -> list[tl.Layer]:
    """Two 3 by 3 convolutions, each after a `BatchNorm` and a `Relu`; the first has `strides`."""
    return [
        tl.BatchNorm(momentum=bn_momentum, mode=mode),
        tl.Relu(),
        tl.Conv(channels, (3, 3), strides, "SAME"),
        tl.BatchNorm(momentum=bn_momentum, mode=mode),
        tl.Relu(),
        tl.Conv(channels, (3, 3), (1, 1), "SAME"),
    ]


def WideResnetGroup(
    n: int,
    channels: int,
    strides: Sequence[int] = (1, 1),
    bn_momentum: float = 0.9,
    mode: Mode = "train",
) -> list[tl.Layer]:
    """`n` blocks: the first with a convolution as its shortcut, and the rest in one `Residual`."""
    first = WideResnetBlock(channels, strides, bn_momentum, mode)
    rest = [WideResnetBlock(channels, (1, 1), bn_momentum, mode) for _ in range(n - 1)]
    return [
        tl.Residual(first, shortcut=[tl.Conv(channels, (3, 3), strides, "SAME")]),
        tl.Residual(rest),
    ]


@configurable("trax.models")
def WideResnet(
    n_blocks: int = 3,
    widen_factor: int = 1,
    n_output_classes: int = 10,
    bn_momentum: float = 0.9,
    mode: Mode = "train",
) -> tl.Serial:
    """A wide residual network of three groups of `n_blocks`, for images of 32 by 32."""
    return tl.Serial(
        tl.ToFloat(),
        tl.Conv(16, (3, 3), padding="SAME"),
        [
            WideResnetGroup(n_blocks, width * widen_factor, (stride, stride), bn_momentum, mode)
            for width, stride in [(16, 1), (32, 2), (64, 2)]
        ],
        tl.BatchNorm(momentum=bn_momentum, mode=mode),
        tl.Relu(),
        tl.AvgPool((8, 8)),
        tl.Flatten(1),
        tl.Dense(n_output_classes),
    )
