"""Saves and restores everything that a run needs to go on."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stackwise import fastmath, shapes
from stackwise.base import Layer, saving
from stackwise.base.binding import write
from stackwise.checkpoints import CheckpointError
from stackwise.checkpoints.formats import read_checkpoint, write_checkpoint
from stackwise.checkpoints.record import Record
from stackwise.checkpoints.trax_format import FlatCheckpoint
from stackwise.data import counting
from stackwise.fastmath.trees import leaves_with_positions
from stackwise.supervised.history import History
from stackwise.supervised.learner import Diverged, Learner


@dataclasses.dataclass
class Position:
    """How far a run has come."""

    step: int
    seed: int
    history: History


class RunState:
    """The model and the tasks of a run, as one checkpoint. Make it right after the learners."""

    def __init__(self, model: Layer, learners: Sequence[Learner]) -> None:
        self._model, self._learners = model, learners
        self._slot_names = [self._names_of_slots(i) for i in range(len(learners))]

    def save(self, path: Path, position: Position, config: str) -> None:
        """Writes the checkpoint atomically."""
        record, tasks = saving.model_record(self._model), []
        for i, learner in enumerate(self._learners):
            task = learner.task
            record.trees.update(self._loss_trees(i))
            record.trees.update(zip(self._slot_names[i], learner.trainer.slots, strict=True))
            tasks.append(
                {"optimizer": type(task.optimizer).__name__, "data": task._data_position()}
            )
        if any(np.isnan(w).any() for w in fastmath.tree_leaves(self._model.weights)):
            raise Diverged(f"The weights hold nan after step {position.step}.")
        record.header.update(
            step=position.step,
            seed=position.seed,
            history=position.history.to_dict(),
            tasks=tasks,
            data_counters=counting.get_data_counters(),
            config=config,
        )
        write_checkpoint(path, record)

    def restore(self, path: Path, seed: int) -> tuple[Position, bool, str | None]:
        """Loads a checkpoint whole, or changes nothing.

        Returns the position, whether the data went back to its own, and the saved gin config.
        Trax saves neither a config in the file nor a seed, so `seed` serves for its runs.
        """
        record = read_checkpoint(path)
        if isinstance(record, FlatCheckpoint):
            record = self._record_from_trax(record, seed)
        header = record.header
        if "step" not in header:
            raise _cannot_resume(path, "it holds a model, but no training run")
        if len(header["tasks"]) != len(self._learners):
            raise _cannot_resume(path, f"it was trained on {len(header['tasks'])} task(s)")
        values, all_slots = saving.fitted_values(self._model, record, path), []
        for i, learner in enumerate(self._learners):
            values |= saving.fitted_values(
                learner.task.loss_layer, record, path, prefix=f"task{i}/"
            )
            saved = tuple(record.trees.get(name, ()) for name in self._slot_names[i])
            all_slots.append(_fitted_slots(learner, saved, header["tasks"][i]["optimizer"], path))

        write(values)
        moved = []
        for learner, slots, task in zip(self._learners, all_slots, header["tasks"], strict=True):
            learner.trainer.slots = slots
            moved.append(learner.task._seek(task["data"]))
        if counters := header["data_counters"]:
            counting.set_data_counters(counters)
        position = Position(header["step"], header["seed"], History.from_dict(header["history"]))
        return position, all(moved) or bool(counters), header["config"]

    def _record_from_trax(self, saved: FlatCheckpoint, seed: int) -> Record:
        """Returns what `save` would have written, with what Trax leaves out as it is now."""
        record = saving.named_like(self._model, saved)
        if saved.step is None:
            return record
        saving.fitted_values(self._model, record, saved.path)  # Says more than the slots' misfit.
        slots_per_task = saved.read_slots()
        tasks = [{"optimizer": None, "data": None}] * len(slots_per_task)
        for i, (learner, leaves) in enumerate(zip(self._learners, slots_per_task, strict=False)):
            current = learner.trainer.slots
            wanted = fastmath.tree_leaves(current)
            if len(leaves) != len(wanted):
                name = type(learner.task.optimizer).__name__
                found = f"{len(leaves)} arrays of slots, and this {name} keeps {len(wanted)}"
                raise _cannot_resume(saved.path, f"its optimizer kept {found}")
            leaves = saving.in_current_layout(leaves, wanted)
            # Trax keeps the slots of bfloat16 weights in bfloat16.
            leaves = [
                np.asarray(x, np.asarray(w).dtype) for x, w in zip(leaves, wanted, strict=True)
            ]
            slots, _ = fastmath.tree_unflatten(leaves, current, [None])
            record.trees.update(zip(self._slot_names[i], slots, strict=True))
            record.trees.update(self._loss_trees(i))
        history = History.from_dict(saved.history).to_dict()
        record.header.update(step=saved.step, seed=seed, history=history, tasks=tasks, config=None)
        record.header["data_counters"] = counting.read_data_counters(saved.path.parent)
        return record

    def _loss_trees(self, i: int) -> dict[str, Any]:
        return saving.model_record(self._learners[i].task.loss_layer, prefix=f"task{i}/").trees

    def _names_of_slots(self, i: int) -> list[str]:
        """Names the optimizer's slots after their weights, in the order that it keeps them."""
        owners = {"model": self._model, "loss": self._learners[i].task.loss_layer}
        names: dict[object, list[str]] = {}
        for owner, layer in owners.items():
            for entry, (_, slot) in saving.entries(layer, "weights").items():
                start = f"task{i}/slots/{owner}/{entry.removeprefix('weights/')}"
                leaves = leaves_with_positions(slot.value)
                own = [":".join(map(str, [start, *at])) for at, leaf in leaves if leaf is not None]
                names.setdefault(slot, own)
        return [name for own in names.values() for name in own]


def _fitted_slots(learner: Learner, saved: Any, optimizer_name: str | None, path: Path) -> Any:
    current, name = learner.trainer.slots, type(learner.task.optimizer).__name__
    if optimizer_name not in (name, None):
        raise _cannot_resume(path, f"it was trained with {optimizer_name}, not {name}")
    for theirs, ours in zip(saved, current, strict=True):
        if saving.leaf_shapes(theirs) != saving.leaf_shapes(ours):
            found = f"{shapes.describe(theirs)}, not {shapes.describe(ours)}"
            raise _cannot_resume(
                path, f"its optimizer was not this {name}: it has slots of {found}"
            )
    return saving.nested_like(current, saved)


def _cannot_resume(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot resume from {path}: {reason}. Use another output folder; to start there from "
        "these weights, call `model.init_from_file` or set `train.init_checkpoint`."
    )
