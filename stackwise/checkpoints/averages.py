"""Finds, among an optimizer's slots, the weights to evaluate in place of the trained ones."""

from typing import Any

from stackwise.checkpoints.record import Record, slots_name
from stackwise.fastmath.trees import leaves_with_positions, tree_unflatten
from stackwise.fastmath.types import Array, Tree

# The keys under which `MovingAverage` and `Prune` keep their arrays, however they are nested.
AVERAGE, MASK = "weight_average", "pruning_mask"
# That for what evaluation adds to the weights of a schedule-free or lookahead optimizer.
OFFSET = "evaluation_offset"


def _by_key(slots: Tree) -> dict[Any, Array]:
    return {at[-1]: x for at, x in leaves_with_positions(slots) if at}


def average_in(slots: Tree, weights: Array) -> Array:
    """Returns the weights to evaluate, with zeros where they are pruned; None for `weights`."""
    found = _by_key(slots)
    if AVERAGE not in found and OFFSET not in found:
        return None
    average = found[AVERAGE] if AVERAGE in found else weights + found[OFFSET]
    return average * found[MASK] if MASK in found else average


def changes_evaluation(slots: Tree) -> bool:
    """Tells whether the slots say to evaluate other weights than the trained ones."""
    return not {AVERAGE, OFFSET}.isdisjoint(_by_key(slots))


def has_average_or_mask(slots: Tree) -> bool:
    """Tells whether the slots hold other weights to evaluate, or a pruning mask."""
    return changes_evaluation(slots) or MASK in _by_key(slots)


def with_missing_offsets(saved: Tree, current: Tree) -> Tree:
    """Adds the offsets of `current` to slots of release 11cc20f. The next step sets them."""
    if isinstance(saved, dict) and isinstance(current, dict):
        return {key: with_missing_offsets(x, current.get(key)) for key, x in saved.items()}
    if not isinstance(saved, (list, tuple)) or not isinstance(current, (list, tuple)):
        return saved
    if len(saved) == len(current):
        return type(saved)(map(with_missing_offsets, saved, current))
    lacks_offset = len(saved) + 1 == len(current) and list(_by_key(current[-1])) == [OFFSET]
    return [*saved, current[-1]] if lacks_offset else saved


def with_averaged_weights(record: Record) -> Record:
    """Replaces each array of weights with its average in the first task that kept one, if any."""
    n_tasks = len(record.header.get("tasks", ()))

    def averaged(name: str, position: tuple[Any, ...], weights: Array) -> Array:
        for task in range(n_tasks):
            slots = record.trees.get(slots_name(task, "model", name, position))
            if (average := average_in(slots, weights)) is not None:
                return average
        return weights

    trees = dict(record.trees)
    for name, tree in record.trees.items():
        if name.startswith("weights/"):
            leaves = [averaged(name, position, w) for position, w in leaves_with_positions(tree)]
            trees[name], _ = tree_unflatten(leaves, tree)
    return Record(trees, record.header)
