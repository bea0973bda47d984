"""The data stack. Its top is item 0; a stack of one item is that item, not a tuple."""

from collections.abc import Sequence

from stackwise.fastmath.types import Tree


def as_items(stack: Tree) -> tuple[Tree, ...]:
    """Returns the items of a stack."""
    return tuple(stack) if isinstance(stack, (tuple, list)) else (stack,)


def as_stack(items: Sequence[Tree]) -> Tree:
    """Undoes `as_items`."""
    return items[0] if len(items) == 1 else tuple(items)


def inputs_from_stack(stack: Tree, n: int) -> Tree:
    """Returns the top `n` items, as a layer takes them."""
    return as_stack(as_items(stack)[:n])


def outputs_onto_stack(outputs: Tree, stack: Tree, n: int) -> Tree:
    """Returns the stack with its top `n` items replaced by `outputs`."""
    return as_stack(as_items(outputs) + as_items(stack)[n:])
