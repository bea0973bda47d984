"""The sliding memory from which self-attention continues a sequence in predict mode."""

import dataclasses

from stackwise import fastmath
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.attention.limits import enforce_limit
from stackwise.validation import require_size


@dataclasses.dataclass(frozen=True)
class Memory:
    """Room for `size` positions on axis 1 of an array, filled from the start.

    When a position arrives at a full memory, the oldest `n_to_drop` positions are dropped. If
    `n_to_drop` is None, that is an error. The arrays themselves are in the layer's state.
    """

    size: int
    n_to_drop: int | None

    def __post_init__(self) -> None:
        require_size("predict_mem_len", self.size)
        if self.n_to_drop is not None and not 0 < self.n_to_drop <= self.size:
            raise ArgumentError(
                f"predict_drop_len must lie between 1 and predict_mem_len ({self.size}); got "
                f"{self.n_to_drop}."
            )

    def empty(self, like: Array) -> Array:
        """Returns zeros like `like`, with `size` positions on axis 1."""
        return np.zeros((like.shape[0], self.size, *like.shape[2:]), np.result_type(like.dtype))

    def if_room_for(self, x: Array, n_filled: Array) -> Array:
        """Returns `x` if its positions can be added, and else fails as `enforce_limit` does."""
        if self.n_to_drop is not None:
            return x
        problem = (
            f"The memory holds predict_mem_len={self.size} positions and is full. Raise that, set "
            "predict_drop_len to forget the oldest, or call `init` to start a new sequence."
        )
        return enforce_limit(n_filled, self.size - x.shape[1], x, problem)

    def takes_at_once(self, length: int) -> bool:
        """Tells whether so many positions can be `appended`."""
        return self.n_to_drop is None or length <= min(self.n_to_drop, max(1, self.size - 1))

    def appended(self, contents: Tree, n_filled: Array, new: Tree) -> tuple[Array, Tree]:
        """Makes room for the `new` arrays; returns where they start, and the contents with them."""
        n_dropped = np.minimum(self.oldest_at(n_filled + new[0].shape[1] - 1), n_filled)
        extended = (self.extended(old, n_filled, x) for old, x in zip(contents, new, strict=True))
        kept = tuple(fastmath.dynamic_slice_in_dim(x, n_dropped, self.size, 1) for x in extended)
        return n_filled - n_dropped, kept

    def last(self, x: Array) -> Array:
        """Returns the content of an empty memory that gets all of `x` at once."""
        return fastmath.dynamic_update_slice_in_dim(self.empty(x), x[:, -self.size :], 0, 1)

    def extended(self, content: Array, n_filled: Array, new: Array) -> Array:
        """Writes `new` after the filled positions, in an array long enough to drop none."""
        n_extra = new.shape[1] + self.n_to_drop - 1 if self.n_to_drop else 0
        content = np.pad(content, [(0, 0), (0, n_extra)] + [(0, 0)] * (len(new.shape) - 2))
        return fastmath.dynamic_update_slice_in_dim(content, new.astype(content.dtype), n_filled, 1)

    def oldest_at(self, position: Array) -> Array:
        """Returns the oldest position that is left once `position` has arrived."""
        if self.n_to_drop is None:
            return np.zeros_like(position)
        overflow = np.maximum(position + 1 - self.size, 0)
        return (overflow + self.n_to_drop - 1) // self.n_to_drop * self.n_to_drop

    def content_at(self, position: Array, extended: Array) -> Array:
        """Returns the part of an extended array that is left once `position` has arrived."""
        return fastmath.dynamic_slice_in_dim(extended, self.oldest_at(position), self.size, 1)
