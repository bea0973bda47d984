"""Compares saved arrays with those that they are to replace, and converts them."""

from pathlib import Path
from typing import Any

import numpy

from stackwise.errors import CheckpointError
from stackwise.fastmath import numpy as np
from stackwise.fastmath import trees
from stackwise.fastmath.backends import active
from stackwise.fastmath.heap import release_freed_memory
from stackwise.fastmath.types import Array, Tree


def leaf_shapes(tree: Tree) -> dict[tuple[Any, ...], tuple[int, ...] | None]:
    """Returns the shape of each leaf, by its position in the tree."""
    leaves = trees.leaves_with_positions(tree)
    return {position: None if leaf is None else numpy.shape(leaf) for position, leaf in leaves}


def nested_like(template: Tree, saved: Tree, cast: bool = False) -> Tree:
    """Returns the saved arrays on the backend, nested and placed like those of `template`.

    With `cast`, floats also take the precision of the template's floats. No other dtype is ever
    converted, because state that starts as the integer 0 may have become a fraction.
    """

    def converted(like: Array, array: Array) -> Array:
        release_freed_memory(getattr(array, "nbytes", 0))
        dtype = np.asarray(like).dtype
        are_floats = "float" in str(dtype) and "float" in str(array.dtype)
        return active().placed_like(like, array, dtype if cast and are_floats else None)

    if not trees.tree_leaves(template):
        return template
    return trees.nested_map_multiarg(converted, template, saved)


def misfit(path: Path, reason: str) -> CheckpointError:
    """Returns the error for a checkpoint that does not fit the model."""
    config = path.with_name("config.gin")
    source = f"; the settings of that run are in {config}" if config.is_file() else ""
    return CheckpointError(
        f"{path} does not fit the model: {reason}. Build the model as it was when saved{source}."
    )


def cannot_resume(path: Path, reason: str) -> CheckpointError:
    """Returns the error for a checkpoint that fits the model, but not the rest of the run."""
    return CheckpointError(
        f"Cannot resume from {path}: {reason}. Use another output folder; to start there from "
        "these weights, call `model.init_from_file` or set `train.init_checkpoint`."
    )
