"""Finds the moving average of an array of weights among its optimizer's slots."""

from stackwise.fastmath.trees import leaves_with_positions
from stackwise.fastmath.types import Array, Tree

# The keys under which `MovingAverage` and `Prune` keep their arrays, however they are nested.
AVERAGE, MASK = "weight_average", "pruning_mask"


def average_in(slots: Tree) -> Array:
    """Returns the average, with zeros where the weights are pruned; or None if there is none."""
    found = {at[-1]: x for at, x in leaves_with_positions(slots) if at}
    return found[AVERAGE] * found[MASK] if {AVERAGE, MASK} <= found.keys() else found.get(AVERAGE)


def has_average_or_mask(slots: Tree) -> bool:
    """Tells whether the slots hold either."""
    return any(at[-1] in (AVERAGE, MASK) for at, _ in leaves_with_positions(slots) if at)
