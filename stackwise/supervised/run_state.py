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
from stackwise.checkpoints.record import read_record, write_record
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
            record.trees.update(saving.model_record(task.loss_layer, prefix=f"task{i}/").trees)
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
            config=config,
        )
        write_record(path, record)

    def restore(self, path: Path) -> tuple[Position, bool, str]:
        """Loads a checkpoint whole, or changes nothing.

        Returns the position, whether the data went back to its own, and the saved gin config.
        """
        record = read_record(path)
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
        position = Position(header["step"], header["seed"], History.from_dict(header["history"]))
        return position, all(moved), header["config"]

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


def _fitted_slots(learner: Learner, saved: Any, optimizer_name: str, path: Path) -> Any:
    current, name = learner.trainer.slots, type(learner.task.optimizer).__name__
    if optimizer_name != name:
        raise _cannot_resume(path, f"it was trained with {optimizer_name}, not {name}")
    for theirs, ours in zip(saved, current, strict=True):
        if saving.leaf_shapes(theirs) != saving.leaf_shapes(ours):
            found = f"{shapes.describe(theirs)}, not {shapes.describe(ours)}"
            raise _cannot_resume(path, f"its {name} had other options, and slots of {found}")
    return saving.nested_like(current, saved)


def _cannot_resume(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot resume from {path}: {reason}. Use another output folder; to start there from "
        "these weights, call `model.init_from_file` or set `train.init_checkpoint`."
    )
