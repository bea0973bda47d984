"""Layers that put a target directly after its source, and that take it out again.

The source is `[batch, L1]`, with its padding at the end; the target is `[batch, L2]`. In a row
whose source has `n` ids, the joined sequence of `L1 + L2` places has the target from place `n` on.
In predict mode only the first call has the source in front, since the decoder then remembers it.
"""

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.binding import read
from stackwise.base.modes import Mode, checked_mode, has_own_caches
from stackwise.base.traits import STOCK, declare
from stackwise.combinators import Serial
from stackwise.combinators.serial import Layers
from stackwise.fastmath import numpy as np
from stackwise.fastmath.transforms import is_traced
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers import ReversibleLayer
from stackwise.layers.attention.multi_head import PredictionCache


class _Joint(Layer):
    """A layer that acts only on the first call in predict mode.

    As in Trax, its state is a zero of shape `()`, which gains an axis when the layer is called.
    """

    def __init__(self, n_in: int, n_out: int, mode: Mode) -> None:
        super().__init__(n_in, n_out)
        self.mode = checked_mode(mode)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.start_anew()

    def start_anew(self) -> None:
        """Makes the next call the first."""
        self.state = np.zeros((), np.int32)

    def _note_call(self, inputs: Tree) -> bool:
        """Records this call in the state, and tells whether it continues a sequence."""
        if self.mode != "predict":
            if not is_traced(inputs):  # A new shape would make a training step compile twice.
                self.state = np.zeros((1,), np.int32)
            return False
        # A new view shows its original's state, which may have one axis already.
        shape = (1, 1) if has_own_caches(self) else (1,)
        was_called = tuple(np.shape(self.state)) == shape
        self.state = np.zeros(shape, np.int32)
        return was_called


class _Concat(_Joint, ReversibleLayer):
    """Joins the same target to each of `n_streams` encodings of the source."""

    def __init__(self, n_streams: int, mode: Mode) -> None:
        super().__init__(n_streams + 4, n_streams + 2, mode)

    @property
    def has_backward(self) -> bool:
        return False  # The gradient needs only the lengths, so reversing would save nothing.

    def forward(self, inputs: Tree) -> Tree:
        *streams, vectors, mask, source, target = inputs
        if self._note_call(inputs):
            return (*[vectors] * len(streams), source, target)
        return (*[_joined(x, vectors, n_unpadded(mask)) for x in streams], source, target)

    def reverse(
        self,
        output: Tree,
        weights: Tree = (),
        state: Tree = (),
        new_state: Tree = (),
        rng: Key | None = None,
    ) -> Tree:
        """Returns the inputs, but with zeros for the vectors of the source's padding."""
        if self.mode == "predict":
            raise ValueError(f"{self.name} cannot be reversed in predict mode. Use eval mode.")
        *streams, source, target = output
        mask = source != 0
        encoded = [np.where(mask[..., None], x[:, : mask.shape[1]], 0) for x in streams]
        return (*encoded, _stripped(streams[0], source, target), mask, source, target)


class ConcatWithPadding(_Concat):
    """Maps `(encoded, target vectors, mask, source, target)` to `(joined, source, target)`.

    `encoded` is `[batch, L1, d]`, and the mask `[batch, L1]` is false at its padding. A row of
    `joined` is `encoded` and then `L2` zero vectors, with the target vectors written over the
    places after the source's last id. In predict mode, later calls give the target vectors alone.
    """

    traits = STOCK.replace(state="cache", prepends_source=True)

    def __init__(self, mode: Mode = "train") -> None:
        super().__init__(1, mode)


class ConcatWithPadding2(_Concat):
    """A `ConcatWithPadding` for the two streams of a reversible encoder; it has two results."""

    traits = ConcatWithPadding.traits

    def __init__(self, mode: Mode = "train") -> None:
        super().__init__(2, mode)


class StripFromConcatenateWithPadding(_Joint):
    """Maps `(joined, source, target)` to the target's places in `joined`, `[batch, L2, d]`."""

    traits = STOCK.replace(state="cache")

    def __init__(self, mode: Mode = "train") -> None:
        super().__init__(3, 1, mode)

    def forward(self, inputs: Tree) -> Array:
        return inputs[0] if self._note_call(inputs) else _stripped(*inputs)


def n_unpadded(ids: Array) -> Array:
    """Maps ids or a mask, `[batch, length]`, to the number in each row that are not 0."""
    return np.sum((ids != 0).astype(np.int32), axis=1, dtype=np.int32)


def _joined(encoded: Array, vectors: Array, starts: Array) -> Array:
    length = vectors.shape[1]
    padded = np.pad(encoded, [(0, 0), (0, length), (0, 0)])
    indices = np.arange(padded.shape[1], dtype=np.int32) - starts[:, None]
    is_target = (indices >= 0) & (indices < length)
    return np.where(is_target[..., None], _at(vectors, np.clip(indices, 0, length - 1)), padded)


def _stripped(joined: Array, source: Array, target: Array) -> Array:
    if joined.shape[1] != source.shape[1] + target.shape[1]:
        raise ValueError(
            f"The joined sequence must be as long as the source ({source.shape[1]}) and the target "
            f"({target.shape[1]}) together; got {joined.shape[1]}. `ConcatWithPadding` makes it."
        )
    return _at(joined, n_unpadded(source)[:, None] + np.arange(target.shape[1], dtype=np.int32))


def _at(x: Array, indices: Array) -> Array:
    """Maps `[batch, length, d]` and `[batch, n]` to `[batch, n, d]`."""
    return np.take_along_axis(x, indices[..., None], axis=1)


def encoder_for(joints: list[_Joint], layers: Layers, mode: Mode) -> Layer:
    """Is `parts.as_encoder`, for an encoder whose result goes through these `joints`."""
    encoder = declare(Serial(layers), sees_whole_sequences=True)
    return _SourceCache(encoder, joints) if mode == "predict" else encoder


class _SourceCache(PredictionCache):
    """Starts the joints anew with each source. Their state may stem from a checkpoint."""

    traits = PredictionCache.traits

    def __init__(self, encoder: Layer, joints: list[_Joint]) -> None:
        super().__init__(encoder)
        self._joints = joints

    def forward(self, inputs: Tree) -> Tree:
        if self.mode == "predict" and is_empty(read(self.own_state)):
            for joint in self._joints:
                joint.start_anew()
        return super().forward(inputs)
