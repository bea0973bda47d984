"""Everything that a run needs to go on, to and from the `Record` of a checkpoint."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from stackwise import fastmath, shapes
from stackwise.base import Layer, saving
from stackwise.base.binding import write
from stackwise.base.variables import Frozen, Variable
from stackwise.checkpoints.averages import with_missing_offsets
from stackwise.checkpoints.files import naming_damage
from stackwise.checkpoints.fitting import cannot_resume, leaf_shapes, nested_like
from stackwise.checkpoints.pinned import Base
from stackwise.checkpoints.record import Record, slots_name
from stackwise.data.legacy import counting
from stackwise.errors import Diverged
from stackwise.fastmath.backends.jax.sharding import is_spread
from stackwise.fastmath.trees import leaves_with_positions
from stackwise.fastmath.types import Tree
from stackwise.optimizers import Trainer
from stackwise.runs.history import History
from stackwise.supervised.training import data_positions
from stackwise.supervised.training.tasks import EvalTask, TrainTask
from stackwise.supervised.training.train_metrics import Tally, TrainMetrics


class RunState:
    """A `Resumable` run of a model on tasks, each of which has a trainer and its metrics.

    Attributes:
        base: The pretrained weights that its checkpoints leave out while they are unchanged.
        step: The number of the current or last step.
        seed: What all the run's random keys come from.
        history: The metrics of every evaluation so far.
        lost_positions: After `restore`, the reasons why any task's data is not where it was.
    """

    def __init__(
        self,
        model: Layer,
        tasks: Sequence[TrainTask],
        trainers: Sequence[Trainer],
        metrics: Sequence[TrainMetrics],
        eval_tasks: Sequence[EvalTask],
        seed: int,
    ) -> None:
        self._model, self._tasks, self._eval_tasks = model, tasks, eval_tasks
        self._trainers, self._metrics = trainers, metrics
        self._slot_names = [self._names_of_slots(i) for i in range(len(tasks))]
        self._variables = {
            name: variable
            for kind in get_args(saving.Kind)
            for name, (_, variable) in saving.named_variables(model, kind).items()
        }
        self._were_frozen = self._frozen()
        self.step, self.seed, self.history = 0, seed, History()
        self.lost_positions: list[str] = []
        self.base = Base()

    def template(self) -> Record:
        """Returns the arrays of the model, the losses and the optimizers, with the header."""
        record, tasks = saving.model_record(self._model), []
        for i, (task, trainer) in enumerate(zip(self._tasks, self._trainers, strict=True)):
            record.trees.update(saving.model_record(task.loss_layer, prefix=f"task{i}/").trees)
            record.trees.update(zip(self._slot_names[i], trainer.slots, strict=True))
            self._metrics[i].collect()
            tally = dataclasses.asdict(self._metrics[i].tally)
            name = type(task.optimizer).__name__
            tasks.append({"optimizer": name, "rules": trainer.rules(), "tally": tally})
        record.header.update(
            step=self.step,
            seed=self.seed,
            history=self.history.to_dict(),
            tasks=tasks,
            frozen={name: _as_json(x) for name, x in self._frozen_on_the_way().items()},
            data_counters=counting.get_data_counters(),
        )
        return record

    def to_record(self) -> Record:
        """Adds the data's positions to that. Every process must call it."""
        record = self.template()
        self._refuse_broken_weights()
        record.base = self.base
        record.trees.update(data_positions.position_trees(self._tasks, self._eval_tasks))
        return record

    def restore(self, record: Record, path: Path) -> None:
        """Loads a checkpoint whole, or changes nothing.

        What the saved run froze or unfroze on its way, as in a callback, is so again.
        """
        before = self._frozen()
        try:
            with naming_damage(path):
                saved = {name: _from_json(x) for name, x in record.header.get("frozen", {}).items()}
            self._freeze(saved)
            self._restore_arrays_and_progress(record, path)
        except BaseException:
            self._freeze(before)
            raise

    def _frozen(self) -> dict[str, Frozen]:
        return {name: variable.frozen for name, variable in self._variables.items()}

    def _frozen_on_the_way(self) -> dict[str, Frozen]:
        """Returns the flags that have changed. An optax optimizer has refused any such change."""
        optimizers = [x for task in self._tasks for x in task.optimizer.nested_optimizers()]
        if any(each.traits.has_joint_slots for each in optimizers):
            return {}
        return {name: x for name, x in self._frozen().items() if x != self._were_frozen[name]}

    def _freeze(self, flags: dict[str, Frozen]) -> None:
        for name, variable in self._variables.items():
            if flags.get(name, variable.frozen) != variable.frozen:
                variable.set_frozen(flags[name])
        for trainer in self._trainers:
            trainer.follow_changes()

    def _restore_arrays_and_progress(self, record: Record, path: Path) -> None:
        header = record.header
        with naming_damage(path):
            if len(header["tasks"]) != len(self._tasks):
                raise cannot_resume(path, f"it was trained on {len(header['tasks'])} task(s)")
            values = saving.fitted_values(self._model, record, path)
            for i, task in enumerate(self._tasks):
                values |= saving.fitted_values(task.loss_layer, record, path, prefix=f"task{i}/")
            all_slots = [self._fitted_slots(i, record, path) for i in range(len(self._tasks))]
            tallies = [Tally(**task["tally"]) for task in header["tasks"]]
            positions = data_positions.positions_in(record)
            progress = header["step"], header["seed"], History.from_dict(header["history"])
            if (counters := header["data_counters"]) is None:
                counters = counting.read_data_counters(path.parent)

        saving.warn_about_changed_assumptions(self._model, record, path)
        # Inputs with another tokenizer or other labels refuse their position.
        self.lost_positions = data_positions.seek(positions, self._tasks, self._eval_tasks)
        write(values)
        self.step, self.seed, self.history = progress
        self.base = record.base if record.base.digests else self.base
        for trainer, slots in zip(self._trainers, all_slots, strict=True):
            trainer.slots = slots
        for metrics, tally in zip(self._metrics, tallies, strict=True):
            metrics.restart_from(tally)
        if counters:  # `CountAndSkip` finds its way back by itself.
            counting.set_data_counters(counters)
            self.lost_positions = []

    def _refuse_broken_weights(self) -> None:
        """The last step's update can break them, before any loss shows it."""
        refuses_infinity = any(metrics.weights_were_finite for metrics in self._metrics)
        for w in fastmath.tree_leaves(self._model.weights):
            library = fastmath.numpy if is_spread(w) else np  # NumPy has nothing to compile.
            if library.isnan(w).any():
                raise Diverged(f"The weights hold nan after step {self.step}.")
            if refuses_infinity and library.isinf(w).any():
                raise Diverged(f"The weights hold inf after step {self.step}.")

    def _fitted_slots(self, i: int, record: Record, path: Path) -> Tree:
        """Returns the saved slots for task `i`, or says why they are not its optimizer's."""
        name, current = type(self._tasks[i].optimizer).__name__, self._trainers[i].slots
        header = record.header["tasks"][i]  # Earlier releases saved no rules, and Trax no name.
        rules = zip(header.get("rules", ()), self._trainers[i].rules(), strict=False)
        for old, new in [(header["optimizer"], name), *rules]:
            if old and new and old != new:
                raise cannot_resume(path, f"it was trained with {old}, not {new}")
        refrozen = [slots_name(i, "model", each, ()) for each in record.header.get("frozen", {})]
        slots = []
        for slot_name, ours in zip(self._slot_names[i], current, strict=True):
            # They leave the record, so that each is freed once it is on its device.
            theirs = with_missing_offsets(record.trees.pop(slot_name, ()), ours)
            if leaf_shapes(theirs) == leaf_shapes(ours):
                slots.append(nested_like(ours, theirs))
            elif leaf_shapes(theirs) and leaf_shapes(ours):
                found = f"{shapes.describe(theirs)}, not {shapes.describe(ours)}"
                raise cannot_resume(
                    path, f"its optimizer was not this {name}: it has slots of {found}"
                )
            elif slot_name.partition(":")[0] in refrozen:  # After the last step that was saved.
                slots.append(ours)
            else:
                raise cannot_resume(path, "it trained other weights, or had other layers frozen")
        return tuple(slots)

    def _names_of_slots(self, i: int) -> list[str]:
        """Names the optimizer's slots after their weights, in the order that it keeps them."""
        owners: dict[Literal["model", "loss"], Layer]
        owners = {"model": self._model, "loss": self._tasks[i].loss_layer}
        names: dict[Variable, list[str]] = {}  # A layer that both have is named once.
        for owner, layer in owners.items():
            for entry, (_, variable) in saving.named_variables(layer, "weights").items():
                leaves = leaves_with_positions(variable.value)
                own = [slots_name(i, owner, entry, at) for at, x in leaves if x is not None]
                names.setdefault(variable, own)
        return [name for own in names.values() for name in own]


def _as_json(frozen: Frozen) -> bool | list[list[object]]:
    return frozen if isinstance(frozen, bool) else sorted(map(list, frozen), key=str)


def _from_json(frozen: bool | list[list[object]]) -> Frozen:
    return frozen if isinstance(frozen, bool) else frozenset(map(tuple, frozen))
