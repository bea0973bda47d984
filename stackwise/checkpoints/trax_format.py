"""Trax's `.pkl.gz` checkpoints, read and written with no Trax installed.

Trax stores leaves in depth-first order, with no names and no nesting. Weights and optimizer slots
may be in side files, `.npy.gz` files beside the checkpoint. A file that Stackwise writes has one
more entry, which Trax ignores, with the rest of the `Record`.
"""

import collections
import gzip
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from stackwise.checkpoints.array_streams import np_from_file, writing_gzip
from stackwise.checkpoints.files import naming_damage
from stackwise.checkpoints.limits import refuse_a_bomb
from stackwise.checkpoints.pickles import PickledHistory, dump_pickle, load_pickle
from stackwise.checkpoints.record import (
    Record,
    decode,
    encode,
    from_json,
    is_scattered,
)
from stackwise.checkpoints.trax_arrays import FlatCheckpoint
from stackwise.errors import CheckpointError
from stackwise.fastmath.trees import tree_flatten, tree_leaves
from stackwise.fastmath.types import Tree
from stackwise.storage import is_file

SUFFIX = ".pkl.gz"
_OWN_ENTRY = "stackwise"


def read_trax_checkpoint(path: Path, *, copy: Path | None = None) -> FlatCheckpoint | Record:
    """Reads a file of Trax's `Loop`, `Trainer` or `save_to_file`, or of `write_trax_checkpoint`.

    `copy` is the `local_copy` of a file in a bucket.
    """
    file = copy or path
    with naming_damage(path):
        refuse_a_bomb(file)
        content = load_pickle(gzip.decompress(file.read_bytes()), path)
        if _OWN_ENTRY in content:
            own = content[_OWN_ENTRY]
            arrays = dict(own["other_arrays"])
            for kind, names in own["names"].items():
                arrays.update(zip(names, content[f"flat_{kind}"], strict=True))
            return decode(path, own["metadata"], {k: x for k, x in arrays.items() if k is not None})

        weights, history = content["flat_weights"], content.get("history") or {"_values": {}}
        return FlatCheckpoint(
            path,
            # A number in place of arrays says that they are in a side file.
            _read_side_file(path, "weights") if isinstance(weights, int) else list(weights),
            content.get("flat_state"),
            content.get("input_signature"),
            int(content["step"]) if "step" in content else None,
            vars(history) if isinstance(history, PickledHistory) else history,
            lambda: _read_slots(path, content.get("slots_per_task", [content.get("slots")])),
        )


def write_trax_checkpoint(path: Path, record: Record) -> None:
    """Writes `record` as one file with no side files, so that replacing it is atomic."""
    if is_scattered(record):
        raise CheckpointError(
            f"Cannot write {path}: Trax's format does not take weights that are sharded across "
            "processes. End the name in .safetensors."
        )
    arrays, metadata = encode(record)
    nesting = json.loads(metadata["nesting"])

    def trees(prefix: str, leaf_for_name: Callable[[str], Any]) -> tuple[Tree, ...]:
        nodes = [node for name, node in nesting.items() if name.startswith(prefix)]
        return tuple(from_json(node, leaf_for_name) for node in nodes)

    names = {kind: tree_flatten(trees(f"{kind}/", str)) for kind in ("weights", "state")}
    content: dict[str, Any] = {
        f"flat_{kind}": [arrays.get(name) for name in names[kind]] for kind in names
    }
    content["input_signature"] = record.input_signature
    if "step" in record.header:
        tasks, history = range(len(record.header["tasks"])), record.header["history"]["_values"]
        content.update(
            step=record.header["step"],
            flat_eval_state=content["flat_state"],
            slots_per_task=[trees(f"task{i}/slots/", arrays.get) for i in tasks],
            history={"_values": {k: collections.defaultdict(list, v) for k, v in history.items()}},
            version_timestamp="Mar-10-2021",
        )
    listed = {*names["weights"], *names["state"]}
    others = {name: array for name, array in arrays.items() if name not in listed}
    content[_OWN_ENTRY] = {"metadata": metadata, "names": names, "other_arrays": others}

    with writing_gzip(path, level=0) as file:  # Trained weights hardly compress.
        dump_pickle(content, file)
    # The side files of the checkpoint that was just replaced would be taken for this one's.
    n_tasks = len(content.get("slots_per_task", ()))
    for part in ["weights", *(f"opt_slots{i}" for i in range(n_tasks))]:
        _side_file(path, part).unlink(missing_ok=True)


def _read_slots(path: Path, slots_per_task: int | list[Any]) -> list[list[np.ndarray]]:
    """Returns each task's slots as a flat list. A number says that they are in side files."""
    if not isinstance(slots_per_task, int):
        return [tree_leaves(slots) for slots in slots_per_task]
    slots = [_read_side_file(path, "opt_slots0")]
    while is_file(_side_file(path, f"opt_slots{len(slots)}")):
        slots.append(_read_side_file(path, f"opt_slots{len(slots)}"))
    return slots


def _side_file(path: Path, part: str) -> Path:
    return path.with_name(f"{path.name.removesuffix(SUFFIX)}.{part}.npy.gz")


def _read_side_file(path: Path, part: str) -> list[np.ndarray]:
    side_file = _side_file(path, part)
    if not is_file(side_file):
        raise CheckpointError(
            f"{path} keeps its arrays in {side_file.name}, which is missing. Put it there."
        )
    arrays = np_from_file(side_file)
    return [x.view(ml_dtypes.bfloat16) if x.dtype == np.uint16 else x for x in arrays]
