"""Gives names to the arrays of a checkpoint that Trax wrote, which has only their order."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stackwise import shapes
from stackwise.checkpoints.fitting import cannot_resume, misfit
from stackwise.checkpoints.record import Record
from stackwise.fastmath.trees import tree_flatten, tree_leaves, tree_unflatten
from stackwise.fastmath.types import Array, Tree


@dataclasses.dataclass
class FlatCheckpoint:
    """A file that Trax wrote. `step` is None unless it comes from a training run."""

    path: Path
    weights: list[np.ndarray]
    state: list[np.ndarray] | None
    input_signature: shapes.Signature
    step: int | None
    history: dict[str, Any]
    # Returns each task's optimizer slots. They are read on demand, since only resuming needs them.
    read_slots: Callable[[], list[list[np.ndarray]]]

    def named_like(self, template: Record) -> Record:
        """Returns a record with these arrays, in order, in the trees of `template`.

        If both this file and the template come from training runs, the record also has the slots,
        the step and the history. What Trax does not save, such as the seed, is the template's.
        """
        has_state = self.state is not None and template.header["has_state"]
        record = Record(self._named("weights", self.weights, template), {"has_state": has_state})
        if self.state is not None and has_state:
            record.trees |= self._named("state", self.state, template)
        if self.step is not None and template.step is not None:
            self._add_training_state(record, template)
        return record

    def _named(
        self, kind: Literal["weights", "state"], leaves: list[np.ndarray], template: Record
    ) -> dict[str, Tree]:
        """Nests `leaves` like the template's trees of that kind, and refuses a mismatch."""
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

    def _add_training_state(self, record: Record, template: Record) -> None:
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
            data_counters=None,  # Trax keeps them in a separate file.
            config=None,
        )


def _trees_under(prefix: str, record: Record) -> dict[str, Tree]:
    return {name: tree for name, tree in record.trees.items() if name.startswith(prefix)}


def _in_current_layout(leaves: list[Array], templates: list[Array]) -> list[Array]:
    """Drops the first axis of position tables, which Trax before 1.4 kept as `[1, max_len, d]`."""
    return [
        leaf[0] if np.ndim(like) and np.shape(leaf) == (1, *np.shape(like)) else leaf
        for leaf, like in zip(leaves, templates, strict=False)
    ] + leaves[len(templates) :]


def _first_difference(leaves: list[Array], wanted: list[tuple[str, Array]]) -> str | None:
    """Describes the first array whose shape is not that of its `(label, array)` in `wanted`."""
    for i, (label, like) in enumerate(wanted):
        if i == len(leaves) or np.shape(leaves[i]) != np.shape(like):
            found = "nothing" if i == len(leaves) else shapes.describe(leaves[i])
            return f"for {label} it has {found}, not {shapes.describe(like)}"
    if len(leaves) > len(wanted):
        return f"no layer takes its {shapes.describe(leaves[len(wanted)])}"
    return None
