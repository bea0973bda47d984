"""Keeps what a model has read from one call of `generate` to the next."""

from collections.abc import Hashable
from typing import NamedTuple, Self

import numpy

from stackwise.fastmath.types import Array, Tree


class Entry(NamedTuple):
    """A model's state in predict mode, and all that it depends on."""

    setting: Hashable
    arrays: list[Array]  # The model's weights and state.
    ids: numpy.ndarray  # [batch, length], which have been read.
    state: Tree

    def n_in_common_with(self, other: Self) -> int:
        """Returns the number of positions up to which the two states are the same."""
        has_same_arrays = list(map(id, self.arrays)) == list(map(id, other.arrays))
        if self.setting != other.setting or not has_same_arrays:
            return 0
        length = min(self.ids.shape[1], other.ids.shape[1])
        is_same = (self.ids[:, :length] == other.ids[:, :length]).all(axis=0)
        return int(is_same.cumprod().sum())


class PromptCache:
    """Lets `generate` skip the start of a prompt that it has seen, as in a conversation.

    Pass one cache to each call. It remembers the last prompt and the ids that followed it. A later
    call reads only from the first id that differs, and gives what it would without the cache, up to
    rounding. It reads all again if the model has changed, or the request needs a larger size class.

    Attributes:
        n_reused: How many positions the last call did not have to read.
    """

    def __init__(self) -> None:
        self.n_reused = 0
        self._entry: Entry | None = None
