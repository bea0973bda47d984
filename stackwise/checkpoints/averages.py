"""Finds the moving average of an array of weights among its optimizer's slots."""

from typing import Any

from stackwise.checkpoints.record import Record, slots_name
from stackwise.fastmath.trees import leaves_with_positions, tree_unflatten
from stackwise.fastmath.types import Array, Tree

# The keys under which `MovingAverage` and `Prune` keep their arrays, however they are nested.
AVERAGE, MASK = "weight_average", "pruning_mask"


def average_in(slots: Tree) -> Array:
    """Returns the average, with zeros where the weights are pruned; or None if there is none."""
    found = {at[-1]: x for at, x in leaves_with_positions(slots) if at}
    if AVERAGE in found and MASK in found:
        return found[AVERAGE] * found[MASK]
    return found.get(AVERAGE)


def has_average_or_mask(slots: Tree) -> bool:
    """Tells whether the slots hold a moving average or a pruning mask."""
    return any(at[-1] in (AVERAGE, MASK) for at, _ in leaves_with_positions(slots) if at)


def with_averaged_weights(record: Record) -> Record:
    """Replaces each array of weights with its average in the first task that kept one, if any."""
    n_tasks = len(record.header.get("tasks", ()))

    def averaged(name: str, position: tuple[Any, ...], weights: Array) -> Array:
        for task in range(n_tasks):
            average = average_in(record.trees.get(slots_name(task, "model", name, position)))
            if average is not None:
                return average
        return weights

    trees = dict(record.trees)
    for name, tree in record.trees.items():
        if name.startswith("weights/"):
            leaves = [averaged(name, position, w) for position, w in leaves_with_positions(tree)]
            trees[name], _ = tree_unflatten(leaves, tree)
    return Record(trees, record.header)
