"""Which arrays of weights a step changes."""

import itertools
import warnings
from collections.abc import Sequence
from typing import TypeVar

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.modes import mode_of
from stackwise.base.paths import roots_of, walk
from stackwise.errors import TrainingWarning
from stackwise.fastmath.types import Tree
from stackwise.optimizers.arrays import WeightArrays

Entry = TypeVar("Entry")


class TrainableMask:
    """Says of each array of weights, in flat order, whether it is trained."""

    def __init__(self, flags: Sequence[bool]) -> None:
        self.flags = list(flags)

    @classmethod
    def among(cls, arrays: WeightArrays, are_wanted: Sequence[bool]) -> "TrainableMask":
        """Returns the mask of those that an optimizer wants, and that are not frozen now."""
        pairs = zip(are_wanted, arrays.are_frozen(), strict=True)
        flags = [is_wanted and not is_frozen for is_wanted, is_frozen in pairs]
        if flags and not any(flags):
            raise ValueError("All the weights are frozen. Unfreeze some, or add layers to train.")
        if path := arrays.at(i for i, flag in enumerate(flags) if flag).path_of_quantized():
            raise ValueError(
                f"{path} has int8 weights, which cannot be trained. Freeze it, and add adapters "
                "with `with_lora`; or train the model before you quantize it."
            )
        return cls(flags)

    def without_frozen(self, weights: Tree) -> Tree:
        """Returns the tree with None for each frozen array."""
        if all(self.flags):
            return weights
        flags = iter(self.flags)
        return fastmath.nested_map(lambda w: w if next(flags) else None, weights)

    def with_frozen(self, trained: Tree, weights: Tree) -> Tree:
        """Undoes `without_frozen`, with the frozen arrays of `weights`."""
        if all(self.flags):
            return trained
        return fastmath.nested_map_multiarg(
            lambda old, new: old if new is None else new, weights, trained
        )

    def select(self, entries: Sequence[Entry]) -> tuple[Entry, ...]:
        """Returns the entries of the trained arrays, given one for each array."""
        return tuple(entries if all(self.flags) else itertools.compress(entries, self.flags))

    def expand(self, slots: Sequence[Tree]) -> tuple[Tree, ...]:
        """Undoes `select`, with `()` for the frozen arrays."""
        rest = iter(slots)
        return tuple(slots if all(self.flags) else (next(rest) if x else () for x in self.flags))


def warn_about_moving_statistics(model: Layer, known: set[str]) -> set[str]:
    """Returns the paths of frozen layers whose statistics still move, and warns of new ones."""
    paths = [
        path
        for root in roots_of(model)
        for layer, _, path in walk(root)
        if layer.traits.has_running_statistics
        and mode_of(layer) == "train"
        and layer.own_weights.is_frozen
        and not layer.own_state.is_frozen
    ]
    if new := [path for path in paths if path not in known]:
        more = f", like {len(new) - 1} more" if new[1:] else ""
        warnings.warn(
            f"{new[0]} is frozen{more}, but training still moves its running statistics, and so "
            "its outputs. To keep them, use `freeze(model, selector, statistics=True)`; to have "
            "them move, `unfreeze` that layer.",
            TrainingWarning,
            stacklevel=4,
        )
    return set(paths)
