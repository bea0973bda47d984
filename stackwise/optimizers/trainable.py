"""Tells apart the weights that a step changes from those that are frozen."""

import itertools
from collections.abc import Sequence
from typing import Any

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.paths import walk
from stackwise.fastmath.types import Tree


class Trainable:
    """Says of each array of weights, in flat order, whether it is trained."""

    def __init__(self, flags: Sequence[bool]) -> None:
        self.flags = list(flags)

    @classmethod
    def of(cls, model: Layer) -> "Trainable":
        """Returns the model's flags as they are now."""
        slots = dict.fromkeys(place.layer._weights_slot for place in walk(model))
        flags = [not slot.is_frozen for slot in slots for _ in fastmath.tree_leaves(slot.value)]
        if flags and not any(flags):
            raise ValueError("All the weights are frozen. Unfreeze some, or add layers to train.")
        return cls(flags)

    def part(self, weights: Tree) -> Tree:
        """Returns the tree with None for each frozen array."""
        flags = iter(self.flags)
        return (
            weights
            if all(self.flags)
            else fastmath.nested_map(lambda w: w if next(flags) else None, weights)
        )

    def whole(self, part: Tree, weights: Tree) -> Tree:
        """Undoes `part`, with the frozen arrays of `weights`."""
        if all(self.flags):
            return part
        return fastmath.nested_map_multiarg(
            lambda old, new: old if new is None else new, weights, part
        )

    def picked(self, entries: Sequence[Any]) -> tuple[Any, ...]:
        """Returns those of the trained arrays, given an entry for each array."""
        return tuple(entries if all(self.flags) else itertools.compress(entries, self.flags))

    def spread(self, entries: Sequence[Any]) -> tuple[Any, ...]:
        """Undoes `picked`, with `()` for the frozen arrays."""
        rest = iter(entries)
        return tuple(entries if all(self.flags) else (next(rest) if x else () for x in self.flags))
