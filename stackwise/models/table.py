"""An ensemble of small multilayer perceptrons, for the features of a table."""

from collections.abc import Sequence
from functools import partial

from stackwise import layers as tl
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.combinators.serial import Layers
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.models.image_classifier import ImageFeatures

__all__ = ["TableModel"]


@configurable("trax.models")
def TableModel(
    n_outputs: int,
    *,
    widths: Sequence[int] = (128, 128),
    n_members: int = 8,
    dropout: float = 0.1,
    n_images: int = 0,
    mode: Mode = "train",
) -> tl.Serial:
    """Maps features `[batch, n]`, and any images, to logits or numbers `[batch, n_outputs]`.

    The result is the mean of the members'. In train mode it is each member's own, `[batch,
    n_members, n_outputs]`, so that they learn apart; `task_loss` takes both.

    Args:
        n_outputs: The number of labels, or of numbers to predict.
        widths: The units in each hidden layer of a member. All members share the last layer.
        n_members: Their number. Averaging them makes up for much of the noise in a small table.
        dropout: The rate after each hidden layer.
        n_images: The number of inputs after the first, each of which gets its `ImageFeatures`.
        mode: 'train' or 'eval'.
    """
    towers: list[Layers] = [[], *(ImageFeatures(mode=mode) for _ in range(n_images))]
    return tl.Serial(
        [tl.Parallel(*towers), tl.Concatenate(len(towers), axis=-1)] if n_images else [],
        tl.Ensemble(partial(_hidden_layers, widths, dropout, mode), n_members),
        tl.Dense(n_outputs),
        MeanOfMembers(mode),
    )


def _hidden_layers(widths: Sequence[int], dropout: float, mode: Mode) -> list[list[tl.Layer]]:
    return [[tl.Dense(width), tl.Relu(), tl.Dropout(dropout, (), mode)] for width in widths]


class MeanOfMembers(tl.Layer):
    """Outside of training, maps `[batch, n_members, n]` to its mean `[batch, n]`."""

    traits = STOCK.replace(state="fixed")

    def __init__(self, mode: Mode) -> None:
        super().__init__()
        self.mode = checked_mode(mode)

    def forward(self, outputs: Array) -> Array:
        return outputs if self.mode == "train" else np.mean(outputs, axis=1)
