"""Recognises the layers that summaries and diagrams show differently from how they are built."""

from stackwise import layers as tl
from stackwise.base.paths import label


def is_serial(layer: tl.Layer) -> bool:
    """Tells whether the layer runs its sublayers in order, and does not hide them when printed."""
    is_in_order = isinstance(layer, tl.ReversibleSerial) or type(layer).forward is tl.Serial.forward
    return is_in_order and layer._sublayers_to_print != []


def is_anonymous(layer: tl.Layer) -> bool:
    """Tells whether the layer is an unnamed `Serial`, whose sublayers are shown in its place."""
    return type(layer) is tl.Serial and is_serial(layer) and label(layer) == "Serial"


def is_invisible(layer: tl.Layer) -> bool:
    """Tells whether the layer is left out: a hidden shape check, or an empty unnamed `Serial`."""
    is_check = isinstance(layer, tl.AssertShape) and not layer.name
    return is_check or (is_anonymous(layer) and not layer.sublayers)


def is_branch(layer: tl.Layer) -> bool:
    """Tells whether the layer is a `Select` and a `Parallel`, as `Branch` makes them."""
    return layer.traits.is_branch and type(layer) is tl.Serial


def is_residual(layer: tl.Layer) -> bool:
    """Tells whether the layer is a `Branch` and an `Add`, as `Residual` makes them."""
    return layer.traits.is_residual and type(layer) is tl.Serial and is_branch(layer.sublayers[0])
