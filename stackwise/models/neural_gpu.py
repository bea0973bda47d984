"""The Neural GPU: one convolutional GRU cell, applied again and again."""

from collections.abc import Sequence
from functools import partial

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array

__all__ = ["ConvDiagonalGRU", "DiagonalGate", "NeuralGPU", "SaturationCost"]


def SaturationCost(x: Array, limit: float = 0.9) -> Array:
    """Computes `min(0, abs(x) - limit)`."""
    return np.minimum(0.0, np.abs(x) - limit)


def DiagonalGate() -> tl.Layer:
    """Moves a third of the channels one step right and a third one step left, along axis 2."""
    return tl.Fn("DiagonalGate", _shift_thirds, traits=STOCK)


def _shift_thirds(x: Array) -> Array:
    if x.shape[-1] % 3:
        raise ValueError(f"The number of channels must be a multiple of 3; got {x.shape[-1]}.")
    first, second, third = np.split(np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)]), 3, axis=-1)
    return np.concatenate([first[:, :, :-2], second[:, :, 1:-1], third[:, :, 2:]], axis=-1)


def ConvDiagonalGRU(
    units: int, kernel_size: Sequence[int] = (3, 3), *, mode: Mode = "train"
) -> tl.Serial:
    """A `ConvGRUCell` with hard nonlinearities, whose memory passes through a `DiagonalGate`."""
    convolution = partial(tl.Conv, units, kernel_size, padding="SAME")
    return tl.GeneralGRUCell(convolution, DiagonalGate, tl.HardSigmoid, tl.HardTanh, mode=mode)


@configurable("trax.models")
def NeuralGPU(
    d_feature: int = 96, steps: int = 16, vocab_size: int = 2, mode: Mode = "train"
) -> tl.Serial:
    """Maps ids `[batch, height, width]` to logits for each, in `steps` uses of one shared cell."""
    cell = ConvDiagonalGRU(d_feature, mode=mode)
    return tl.Serial(tl.Embedding(vocab_size, d_feature), [cell] * steps, tl.Dense(vocab_size))
