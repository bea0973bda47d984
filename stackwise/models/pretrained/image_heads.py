"""The last layers of the models that take images."""

from typing import Literal, TypeAlias, get_args

from stackwise import layers as tl
from stackwise.base.traits import declare

ImageHead: TypeAlias = Literal["none", "embedding", "classifier"]


def head_layers(head: ImageHead, pooling: tl.Layer, n_classes: int) -> list[tl.Layer]:
    """Returns the layers after the hidden states, which `pooling` maps to `[batch, depth]`."""
    if head not in get_args(ImageHead):
        raise ValueError(f"head must be one of {list(get_args(ImageHead))}; got {head!r}.")
    if head == "classifier":
        return [pooling, declare(tl.Dense(n_classes), title="Head")]
    return [pooling] if head == "embedding" else []
