"""The multilayer perceptron."""

from collections.abc import Callable, Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.config import configurable
from stackwise.errors import ArgumentError

__all__ = ["MLP"]


@configurable("trax.models")
def MLP(
    layer_widths: Sequence[int] = (128, 64),
    activation_fn: Callable[[], tl.Layer] = tl.Relu,
    out_activation: bool = False,
    flatten: bool = True,
    mode: Mode = "train",
) -> tl.Serial:
    """`Dense` layers with activations between them, from `[batch, ...]` to the last width.

    Args:
        layer_widths: The number of units in each layer, the output layer included.
        activation_fn: Makes an activation layer.
        out_activation: Whether the last layer has an activation too.
        flatten: Whether each example is first flattened to a vector.
        mode: Makes no difference to this model.
    """
    if len(layer_widths) == 0:
        raise ArgumentError("layer_widths needs at least one entry, the width of the output.")
    layers = [layer for width in layer_widths for layer in (tl.Dense(width), activation_fn())]
    if not out_activation:
        layers.pop()
    return tl.Serial(tl.Flatten(1) if flatten else [], layers)
