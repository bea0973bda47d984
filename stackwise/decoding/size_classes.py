"""Rounds the size of a request up, so that one compiled program serves many.

That works for a model that can rewind. It reads a prompt of any length in chunks of one length,
since it can take back what the last chunk has too much of.
"""

from stackwise.base import Layer, PureLayer
from stackwise.base.modes import state_is_a_cache
from stackwise.base.paths import walk
from stackwise.fastmath.settings import optimizations_are_on

_MIN_POSITIONS = 512  # In all rows together.
_MIN_CHUNK = 8
_CHUNKS_PER_CAPACITY = 16


def capacity_for(view: Layer, batch_size: int, n_positions: int) -> int | None:
    """Returns the size class of a request, or None if the model must be compiled for its own size.

    The classes are the powers of two, and the number of positions that the model has.
    """
    layers = [place.layer for place in walk(view)]
    if view.n_in != 1 or not optimizations_are_on() or not all(map(_can_rewind, layers)):
        return None
    wanted = max(n_positions, _MIN_POSITIONS // batch_size, _MIN_CHUNK)
    limits = [each.max_positions for each in layers if each.traits.can_rewind]  # type: ignore[attr-defined]
    capacity: int = min([1 << (wanted - 1).bit_length(), *filter(None, limits)])
    return capacity if capacity >= n_positions else None  # The layer will say what it lacks.


def chunk_length(capacity: int) -> int:
    """Returns how many ids of a prompt are read at once."""
    return min(capacity, max(_MIN_CHUNK, capacity // _CHUNKS_PER_CAPACITY))


def _can_rewind(layer: Layer) -> bool:
    """Tells whether a layer says so, or remembers nothing."""
    if layer.traits.can_rewind:
        return True
    return isinstance(layer, PureLayer) or (layer.traits.is_pure and not state_is_a_cache(layer))
