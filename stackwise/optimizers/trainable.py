"""Tells which layer each array of weights belongs to, and whether a step changes it."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.binding import Slot
from stackwise.base.paths import Selector, find_layers, layers_within, roots_of, walk
from stackwise.fastmath.types import Tree


class Arrays:
    """Knows the layer of each of some arrays of weights, in flat order."""

    def __init__(self, model: Layer, slots: Sequence[Slot] | None = None) -> None:
        if slots is None:
            distinct = dict.fromkeys(place.layer._weights_slot for place in walk(model))
            slots = [slot for slot in distinct for _ in fastmath.tree_leaves(slot.value)]
        self._model, self.slots = model, slots

    def __len__(self) -> int:
        return len(self.slots)

    def at(self, indices: Iterable[int]) -> "Arrays":
        """Returns some of them."""
        return Arrays(self._model, [self.slots[i] for i in indices])

    def n_member_axes(self) -> list[int]:
        """Returns, for each array, how many of its first axes count the members of ensembles."""
        known = {
            place.layer._weights_slot: place.layer._n_member_axes for place in walk(self._model)
        }
        return [known[slot] for slot in self.slots]

    def first_to_pick(self, selectors: Sequence[Selector]) -> list[int | None]:
        """Returns, for each array, the index of the first selector that picks a layer around it."""
        # Paths start at the model, or at the loss if only that has such a layer.
        roots = roots_of(self._model)
        owners: dict[Slot, int] = {}
        for i, selector in reversed(list(enumerate(selectors))):
            fitting = [root for root in roots if find_layers(root, selector)] or roots
            for root in fitting if selector == "*" else fitting[:1]:
                owners.update((layer._weights_slot, i) for layer in layers_within(root, selector))
        return [owners.get(slot) for slot in self.slots]


class Trainable:
    """Says of each array of weights, in flat order, whether it is trained."""

    def __init__(self, flags: Sequence[bool]) -> None:
        self.flags = list(flags)

    @classmethod
    def among(cls, arrays: Arrays, are_wanted: Sequence[bool]) -> "Trainable":
        """Returns the flags of those that an optimizer wants, and that are not frozen now."""
        flags = [x and not slot.is_frozen for x, slot in zip(are_wanted, arrays.slots, strict=True)]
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
