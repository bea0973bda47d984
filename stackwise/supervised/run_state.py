"""Saves and restores everything that a run needs to go on."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stackwise import fastmath, shapes
from stackwise.base import Layer, saving
from stackwise.base.binding import Slot, write
from stackwise.checkpoints.files import naming_damage
from stackwise.checkpoints.formats import read_checkpoint, write_checkpoint
from stackwise.checkpoints.record import Record, is_scattered
from stackwise.checkpoints.trax_format import SUFFIX, FlatCheckpoint
from stackwise.data.legacy import counting
from stackwise.distributed import processes
from stackwise.errors import CheckpointError, Diverged
from stackwise.fastmath.backends.jax.sharding import is_spread
from stackwise.fastmath.trees import leaves_with_positions
from stackwise.fastmath.types import Tree
from stackwise.supervised import data_positions
from stackwise.supervised.history import History
from stackwise.supervised.learner import Learner, Tally
from stackwise.supervised.tasks import EvalTask


@dataclasses.dataclass
class Position:
    """How far a run has come."""

    step: int
    seed: int
    history: History


class RunState:
    """The model and the tasks of a run, as one checkpoint. Make it right after the learners."""

    def __init__(
        self, model: Layer, learners: Sequence[Learner], eval_tasks: Sequence[EvalTask]
    ) -> None:
        self._model, self._learners = model, learners
        self._all_tasks = [learner.task for learner in learners], eval_tasks
        self._slot_names = [self._names_of_slots(i) for i in range(len(learners))]

    def save(self, path: Path, position: Position, config: str) -> None:
        """Writes the checkpoint atomically. Every process must call it."""
        record = self._arrays()
        self._refuse_broken_weights(position.step)
        record.trees.update(data_positions.position_trees(*self._all_tasks))
        record.header.update(
            step=position.step,
            seed=position.seed,
            history=position.history.to_dict(),
            tasks=[
                {"optimizer": type(x.task.optimizer).__name__, "tally": dataclasses.asdict(x.tally)}
                for x in self._learners
            ],
            data_counters=counting.get_data_counters(),
            config=config,
        )
        if is_scattered(record):  # Trax's format cannot hold it.
            write_checkpoint(path.with_name(path.name.replace(SUFFIX, ".safetensors")), record)
        elif processes.is_chief():
            write_checkpoint(path, record)

    def restore(self, path: Path, seed: int) -> tuple[Position, list[str], str | None]:
        """Loads a checkpoint whole, or changes nothing.

        Returns the position, the reasons why any data is not back at its own, and the saved gin
        config. Trax saves neither a config in the file nor a seed, so `seed` serves for its runs.
        """
        record = read_checkpoint(path, like=self._arrays())
        with naming_damage(path):
            if isinstance(record, FlatCheckpoint):
                record = self._record_from_trax(record, seed)
            header = record.header
            values, all_slots = self._fitted(record, path)
            tallies = [Tally(**task["tally"]) for task in header["tasks"]]
            positions = data_positions.positions_in(record)
            history = History.from_dict(header["history"])
            position = Position(header["step"], header["seed"], history)

        write(values)
        for learner, slots, tally in zip(self._learners, all_slots, tallies, strict=True):
            learner.trainer.slots, learner.tally = slots, tally
        failures = data_positions.seek(positions, *self._all_tasks)
        if counters := header["data_counters"]:
            counting.set_data_counters(counters)
        return position, [] if counters else failures, header["config"]

    def _arrays(self) -> Record:
        record = saving.model_record(self._model)
        for i, learner in enumerate(self._learners):
            record.trees.update(self._loss_trees(i))
            record.trees.update(zip(self._slot_names[i], learner.trainer.slots, strict=True))
        return record

    def _refuse_broken_weights(self, step: int) -> None:
        """The last step's update can break them, before any loss shows it."""
        tolerates_infinity = all(learner.tolerates_infinity for learner in self._learners)
        for w in fastmath.tree_leaves(self._model.weights):
            library = fastmath.numpy if is_spread(w) else np  # NumPy has nothing to compile.
            if library.isnan(w).any() if tolerates_infinity else not library.isfinite(w).all():
                kind = "nan" if library.isnan(w).any() else "inf"
                raise Diverged(f"The weights hold {kind} after step {step}.")

    def _fitted(self, record: Record, path: Path) -> tuple[dict[Slot, Tree], list[Tree]]:
        """Returns the values for the layers' slots, and each optimizer's slots."""
        if "step" not in record.header:
            raise _cannot_resume(path, "it holds a model, but no training run")
        if len(tasks := record.header["tasks"]) != len(self._learners):
            raise _cannot_resume(path, f"it was trained on {len(tasks)} task(s)")
        values, all_slots = saving.fitted_values(self._model, record, path), []
        for i, learner in enumerate(self._learners):
            values |= saving.fitted_values(
                learner.task.loss_layer, record, path, prefix=f"task{i}/"
            )
            saved = tuple(record.trees.get(name, ()) for name in self._slot_names[i])
            all_slots.append(_fitted_slots(learner, saved, tasks[i]["optimizer"], path))
        return values, all_slots

    def _record_from_trax(self, saved: FlatCheckpoint, seed: int) -> Record:
        """Returns what `save` would have written, with what Trax leaves out as it is now."""
        record = saving.named_like(self._model, saved)
        if saved.step is None:
            return record
        saving.fitted_values(self._model, record, saved.path)  # Says more than the slots' misfit.
        slots_per_task = saved.read_slots()
        tasks: list[Any] = [{"optimizer": None, "tally": {}}] * len(slots_per_task)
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
                start, leaves = f"task{i}/slots/{owner}", leaves_with_positions(slot.value)
                own = [saving.slots_name(start, entry, at) for at, x in leaves if x is not None]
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
