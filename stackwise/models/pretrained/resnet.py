"""ResNet as PyTorch's libraries lay it out. Trax's `Resnet50` pads and strides otherwise."""

from collections.abc import Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.models.pretrained.image_heads import ImageHead, head_layers

__all__ = ["ResNet"]


@configurable("trax.models")
def ResNet(
    n_classes: int = 1000,
    *,
    head: ImageHead = "classifier",
    d_stem: int = 64,
    widths: Sequence[int] = (256, 512, 1024, 2048),
    depths: Sequence[int] = (3, 4, 6, 3),
    bottleneck: bool = True,
    first_stride: int = 1,
    strides_early: bool = False,
    dropout: float = 0.0,
    mode: Mode = "train",
) -> tl.Serial:
    """Maps normalised images `[batch, height, width, channels]` to logits, or what `head` names.

    The defaults are ResNet-50. The parts are named `Stem`, `Stage`, `Block` and `Head`.

    Args:
        n_classes: The number of classes.
        head: 'none' gives the last feature map `[batch, rows, columns, widths[-1]]`, 'embedding'
            its mean `[batch, widths[-1]]`, and 'classifier' logits `[batch, n_classes]`.
        d_stem: The channels of the first convolution.
        widths: The channels of each stage.
        depths: The number of blocks in each stage.
        bottleneck: Whether a block has one 3 by 3 convolution at a quarter of its width, between
            two of 1 by 1; or else two of 3 by 3.
        first_stride: That of the first stage. Each of the others halves the image.
        strides_early: Whether a bottleneck strides in its first convolution, not in its second.
        dropout: The dropout rate of the last feature map.
        mode: 'train' or 'eval'.
    """
    if len(widths) != len(depths):
        raise ArgumentError(
            f"widths {widths} and depths {depths} must each have one entry per stage."
        )

    def conv(filters: int, size: int, stride: int = 1) -> tl.Layer:
        padding = [(size // 2, size // 2)] * 2
        return tl.Serial(
            tl.Conv(filters, (size, size), (stride, stride), padding, use_bias=False),
            tl.BatchNorm(epsilon=1e-5, momentum=0.9, mode=mode),
            name="ConvNorm",
        )

    def main_path(width: int, stride: int) -> list[tl.Layer]:
        if not bottleneck:
            return [conv(width, 3, stride), tl.Relu(), conv(width, 3)]
        first, second = (stride, 1) if strides_early else (1, stride)
        narrow = [conv(width // 4, 1, first), tl.Relu(), conv(width // 4, 3, second), tl.Relu()]
        return [*narrow, conv(width, 1)]

    def block(d_input: int, width: int, stride: int) -> tl.Layer:
        shortcut = None if (d_input, stride) == (width, 1) else conv(width, 1, stride)
        residual = tl.Residual(main_path(width, stride), shortcut=shortcut)
        return tl.Serial(residual, tl.Relu(), name="Block")

    def stage(i: int) -> tl.Layer:
        d_input, stride = (d_stem, first_stride) if i == 0 else (widths[i - 1], 2)
        others = [block(widths[i], widths[i], 1) for _ in range(depths[i] - 1)]
        return tl.Serial(block(d_input, widths[i], stride), others, name="Stage")

    halve = tl.MaxPool((3, 3), (2, 2), ((1, 1), (1, 1)))
    return tl.Serial(
        tl.Serial(conv(d_stem, 7, 2), tl.Relu(), halve, name="Stem"),
        [stage(i) for i in range(len(widths))],
        tl.Dropout(dropout, mode=mode),
        head_layers(head, tl.Mean(axis=(1, 2), keepdims=False), n_classes),
        name="ResNet",
    )
