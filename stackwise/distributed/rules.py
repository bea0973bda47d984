"""Sharding rules: which axis of which weights is divided along which axis of the mesh.

Rules apply in order, and each takes only axes that those before it left free.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from stackwise import layers as tl
from stackwise.base.paths import Selector, find_layers, layers_within, walk
from stackwise.config import configurable
from stackwise.fastmath.collectives import BATCH
from stackwise.fastmath.types import Shape

# For each axis of an array, the mesh axis that divides it, or None.
Spec: TypeAlias = tuple[str | None, ...]
# From an array's shape, its spec so far and the mesh's sizes, to its new spec.
Splitter: TypeAlias = Callable[[Shape, Spec, Mapping[str, int]], Spec]


class Rule:
    """The base class of sharding rules. `mesh_axes` names the mesh axes that a rule needs."""

    mesh_axes: tuple[str, ...]

    def splitters(self, model: tl.Layer) -> Iterator[tuple[tl.Layer, Splitter]]:
        """Yields each layer whose own weights this rule divides, with its `Splitter`."""
        raise NotImplementedError


@configurable("trax.distributed")
class Shard(Rule):
    """Divides the weights in the layers that `selector` picks; see `layers.find_layers`.

    `axes` gives a mesh axis, or None, for each of an array's last axes. So for a `Dense`,
    `(None, 'model')` divides the columns and the bias, and `('model', None)` the rows alone.
    """

    def __init__(self, selector: Selector, axes: Sequence[str | None]) -> None:
        self.mesh_axes = tuple(axis for axis in axes if axis is not None)
        if isinstance(axes, str) or len(set(self.mesh_axes)) < len(self.mesh_axes):
            raise ValueError(f"axes must be like (None, 'model'), with no repeats; got {axes!r}.")
        self._selector, self._axes = selector, tuple(axes)

    def splitters(self, model: tl.Layer) -> Iterator[tuple[tl.Layer, Splitter]]:
        split = _last_axes_splitter(self._axes, must_divide=True)
        return ((layer, split) for layer in layers_within(model, self._selector))


@configurable("trax.distributed")
class FullyShard(Rule):
    """Divides each array of weights, and so its optimizer slots, along the mesh's `axis` (FSDP).

    It takes the array's longest axis that divides evenly. An array that has none stays whole.
    """

    def __init__(self, selector: Selector = "*", *, axis: str = BATCH) -> None:
        self._selector, self.mesh_axes = selector, (axis,)

    def splitters(self, model: tl.Layer) -> Iterator[tuple[tl.Layer, Splitter]]:
        return ((layer, self._split) for layer in layers_within(model, self._selector))

    def _split(self, shape: Shape, spec: Spec, sizes: Mapping[str, int]) -> Spec:
        (axis,) = self.mesh_axes
        free = [i for i, n in enumerate(shape) if spec[i] is None and n % sizes[axis] == 0]
        if not free or axis in spec:
            return spec
        longest = max(free, key=shape.__getitem__)
        return (*spec[:longest], axis, *spec[longest + 1 :])


@configurable("trax.distributed")
class ShardFirstAxis(Rule):
    """Divides the picked layers' weights along their first axis, such as an ensemble's members."""

    def __init__(self, selector: Selector, *, axis: str = "model") -> None:
        self._selector, self.mesh_axes = selector, (axis,)

    def splitters(self, model: tl.Layer) -> Iterator[tuple[tl.Layer, Splitter]]:
        return ((layer, self._split) for layer in layers_within(model, self._selector))

    def _split(self, shape: Shape, spec: Spec, sizes: Mapping[str, int]) -> Spec:
        axes = self.mesh_axes + (None,) * (len(shape) - 1)
        return _last_axes_splitter(axes, must_divide=True)(shape, spec, sizes)


@configurable("trax.distributed")
class TensorParallel(Rule):
    """Divides a Transformer's matrices along the mesh's `axis`, as Megatron-LM does.

    In each residual block, the last `Dense` is divided by rows and the others by columns, so that
    the block needs one sum across devices. Attention with weights per head is divided by heads,
    embeddings by ids, and any other `Dense` by columns. What does not divide evenly stays whole.
    """

    def __init__(self, *, axis: str = "model") -> None:
        self.mesh_axes = (axis,)

    def splitters(self, model: tl.Layer) -> Iterator[tuple[tl.Layer, Splitter]]:
        (axis,) = self.mesh_axes
        layers = [place.layer for place in walk(model)]
        blocks = [list(find_layers(x, tl.Dense).values()) for x in layers if x.traits.is_residual]
        last_in_a_block = {id(denses[-1]) for denses in blocks if len(denses) > 1}
        for layer in layers:
            if isinstance(layer, tl.Embedding) or id(layer) in last_in_a_block:
                yield layer, _last_axes_splitter((axis, None), must_divide=False)
            elif isinstance(layer, tl.Dense):
                yield layer, _last_axes_splitter((None, axis), must_divide=False)
            elif isinstance(layer, (tl.SelfAttention, tl.LSHSelfAttention, tl.EncDecAttention)):
                yield layer, _last_axes_splitter((axis, None, None), must_divide=False)


def _last_axes_splitter(axes: Spec, must_divide: bool) -> Splitter:
    """Returns a splitter that divides an array's last axes along the mesh axes in `axes`.

    An axis that does not divide evenly stays whole, or with `must_divide` is an error.
    """

    def split(shape: Shape, spec: Spec, sizes: Mapping[str, int]) -> Spec:
        new = list(spec)
        for i, axis in zip(reversed(range(len(shape))), reversed(axes), strict=False):
            if axis is None or new[i] is not None or axis in new:
                continue
            if shape[i] % sizes[axis] == 0:
                new[i] = axis
            elif must_divide:
                raise ValueError(
                    f"axis {i} of {list(shape)} does not divide among the {sizes[axis]} devices "
                    f"along '{axis}'. Change the layer's size, the mesh or the rule."
                )
        return tuple(new)

    return split
