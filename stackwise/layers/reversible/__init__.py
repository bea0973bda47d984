"""Reversible layers, which recompute their inputs for gradients instead of storing them."""

from stackwise.layers.reversible.blocks import ReversibleHalfResidual, ReversibleSerial
from stackwise.layers.reversible.layer import ReversibleLayer
from stackwise.layers.reversible.routing import (
    ReversibleConcatenatePair,
    ReversiblePrintShape,
    ReversibleReshape,
    ReversibleSelect,
    ReversibleSwap,
)

__all__ = [
    "ReversibleConcatenatePair",
    "ReversibleHalfResidual",
    "ReversibleLayer",
    "ReversiblePrintShape",
    "ReversibleReshape",
    "ReversibleSelect",
    "ReversibleSerial",
    "ReversibleSwap",
]
