"""Saves where each task's data stands, in each process, and moves it back there."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from stackwise import fastmath
from stackwise.checkpoints.packing import pack, unpack
from stackwise.checkpoints.record import Record
from stackwise.data.file_inputs import FingerprintedStream
from stackwise.data.streams.positions import has_position
from stackwise.distributed import processes
from stackwise.errors import CheckpointError
from stackwise.supervised.training.tasks import EvalTask, TrainTask


def position_trees(
    tasks: Sequence[TrainTask], eval_tasks: Sequence[EvalTask]
) -> dict[str, list[np.ndarray]]:
    """Returns a checkpoint's trees: per task, one position for all processes, or one for each."""
    trees = {}
    for name, task in _by_name(tasks, eval_tasks).items():
        own = _packed_position(task)
        positions = [own] if processes.all_agree(own) else processes.gather(own)
        if all(positions):
            trees[name] = [np.frombuffer(position, np.uint8) for position in positions]
    return trees


def _packed_position(task: TrainTask | EvalTask) -> bytes:
    try:
        return pack(task._iterator.get_state()) if has_position(task._iterator) else b""
    except Exception as error:  # A user's iterator may raise anything; the weights matter more.
        warnings.warn(f"The checkpoint will lack the data's position: {error}.", stacklevel=2)
        return b""


def positions_in(record: Record) -> dict[str, list[Any]]:
    """Returns the positions that a checkpoint holds."""
    return {
        name: [unpack(array.tobytes()) for array in arrays]
        for name, arrays in record.trees.items()
        if name.startswith("data/")
    }


def seek(
    positions: dict[str, list[Any]], tasks: Sequence[TrainTask], eval_tasks: Sequence[EvalTask]
) -> list[str]:
    """Moves the tasks' data; returns why that failed, for each training task where it did.

    Raises:
        CheckpointError: If the data has another tokenizer, or other labels, than the run.
    """
    failures = []
    for name, task in _by_name(tasks, eval_tasks).items():
        failure = _seek(task, positions.get(name, []))
        if failure and isinstance(task, TrainTask):
            failures.append(failure)
    return failures


def _seek(task: TrainTask | EvalTask, positions: list[Any]) -> str | None:
    if not has_position(task._iterator):
        return "its iterator has no `get_state` and `set_state`"
    if not positions:
        return "the checkpoint has none"
    if len(positions) not in (1, fastmath.process_count()):
        return f"{len(positions)} processes each had their own"
    try:
        task._iterator.set_state(positions[fastmath.process_index() % len(positions)])
    except CheckpointError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        return f"the stream has changed: {error}"
    return None


def checked_paths(tasks: Sequence[TrainTask]) -> list[str]:
    """Returns the paths whose data `seek` has compared with the run's, so that they may differ."""
    streams = [task._iterator for task in tasks]
    return [path for x in streams if isinstance(x, FingerprintedStream) for path in x.checked_paths]


def _by_name(
    tasks: Sequence[TrainTask], eval_tasks: Sequence[EvalTask]
) -> dict[str, TrainTask | EvalTask]:
    named: dict[str, TrainTask | EvalTask] = {f"data/train{i}": x for i, x in enumerate(tasks)}
    # Evaluation data that can be read again starts over each time.
    return named | {f"data/eval{i}": x for i, x in enumerate(eval_tasks) if not x._can_repeat}
