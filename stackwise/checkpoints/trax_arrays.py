"""Gives names to the arrays of a checkpoint that Trax wrote, which has only their order."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from stackwise import shapes
from stackwise.checkpoints.fitting import cannot_resume, misfit
from stackwise.checkpoints.record import Record
from stackwise.fastmath.trees import tree_flatten, tree_leaves, tree_unflatten
from stackwise.fastmath.types import Tree


@dataclasses.dataclass
class FlatCheckpoint:
    """A file that Trax wrote. `step` is None unless it comes from a training run."""

    path: Path
    weights: list[np.ndarray]
    state: list[np.ndarray] | None
    input_signature: shapes.Signature
    step: int | None
    history: dict[str, Any]
    # Returns each task's slots. Their side files are needed only to go on training.
    read_slots: Callable[[], list[list[np.ndarray]]]

    def named_like(self, template: Record) -> Record:
        """Deals the arrays out to the trees of `template`, in order.

        If both are of a run, the result is too. What Trax does not save, such as the seed, is then
        the template's.
        """
        has_state = self.state is not None and template.header["has_state"]
        record = Record(self._named("weights", self.weights, template), {"has_state": has_state})
        if self.state is not None and has_state:
            record.trees |= self._named("state", self.state, template)
        if self.step is not None and template.step is not None:
            self._add_the_run(record, template)
        return record

    def _named(self, kind: str, leaves: list[Any], template: Record) -> dict[str, Tree]:
        trees = _trees_under(f"{kind}/", template)
        wanted = [(template.labels[name], x) for name in trees for x in tree_flatten(trees[name])]
        leaves = _in_current_layout(leaves, [like for _, like in wanted])
        difference = _first_difference(leaves, wanted)
        if len(leaves) != len(wanted):
            advice = ", so pass `weights_only=True`" if kind == "state" else ""
            counts = f"{len(leaves)} arrays of {kind}, not {len(wanted)}"
            raise misfit(self.path, f"it has {counts}; {difference}{advice}")
        if difference and kind == "weights":  # State may have grown, as caches do.
            raise misfit(self.path, difference)
        return dict(tree_unflatten(leaves, trees)[0])

    def _add_the_run(self, record: Record, template: Record) -> None:
        slots_per_task = self.read_slots()
        pairs = zip(slots_per_task, template.header["tasks"], strict=False)
        for i, (leaves, task) in enumerate(pairs):
            trees = _trees_under(f"task{i}/slots/", template)
            wanted = tree_leaves(trees)
            if len(leaves) != len(wanted):
                ours = f"this {task['optimizer']} keeps {len(wanted)}"
                reason = f"its optimizer kept {len(leaves)} arrays of slots, and {ours}"
                raise cannot_resume(self.path, reason)
            # Trax keeps the slots of bfloat16 weights in bfloat16.
            leaves = [
                np.asarray(x, np.asarray(like).dtype)
                for x, like in zip(_in_current_layout(leaves, wanted), wanted, strict=True)
            ]
            record.trees |= _trees_under(f"task{i}/", template)  # With the loss's own arrays.
            record.trees |= tree_unflatten(leaves, trees, [None])[0]
        history = {
            mode: {name: [(int(s), float(x)) for s, x in pairs] for name, pairs in metrics.items()}
            for mode, metrics in self.history["_values"].items()
        }
        record.header.update(
            step=self.step,
            seed=template.header["seed"],
            history={"_values": history},
            tasks=[{"optimizer": None, "tally": {}}] * len(slots_per_task),
            data_counters=None,  # They are in a file of their own.
            config=None,
        )


def _trees_under(prefix: str, record: Record) -> dict[str, Tree]:
    return {name: tree for name, tree in record.trees.items() if name.startswith(prefix)}


def _in_current_layout(leaves: list[Any], templates: list[Any]) -> list[Any]:
    """Drops the first axis of what Trax, before 1.4, kept as `[1, max_len, depth]`."""
    return [
        leaf[0] if np.ndim(like) and np.shape(leaf) == (1, *np.shape(like)) else leaf
        for leaf, like in zip(leaves, templates, strict=False)
    ] + leaves[len(templates) :]


def _first_difference(leaves: list[Any], wanted: list[tuple[str, Any]]) -> str | None:
    for i, (label, like) in enumerate(wanted):
        if i == len(leaves) or np.shape(leaves[i]) != np.shape(like):
            found = "nothing" if i == len(leaves) else shapes.describe(leaves[i])
            return f"for {label} it has {found}, not {shapes.describe(like)}"
    if len(leaves) > len(wanted):
        return f"no layer takes its {shapes.describe(leaves[len(wanted)])}"
    return None
