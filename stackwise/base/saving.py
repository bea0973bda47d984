"""Moves a model's weights and state to and from checkpoints, layer by layer."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy

from stackwise import shapes
from stackwise.base.binding import Slot, read, write
from stackwise.base.initialising import initialise, initialising
from stackwise.base.paths import Place, walk
from stackwise.checkpoints.averages import average_in
from stackwise.checkpoints.files import naming_damage
from stackwise.checkpoints.formats import find_checkpoint, read_checkpoint, write_checkpoint
from stackwise.checkpoints.record import Record, signature_in, signature_to_json
from stackwise.checkpoints.trax_format import SUFFIX, FlatCheckpoint
from stackwise.errors import CheckpointError
from stackwise.fastmath import numpy as np
from stackwise.fastmath import trees
from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer

Kind = Literal["weights", "state"]


def entries(model: Layer, kind: Kind, prefix: str = "") -> dict[str, tuple[Place, Slot]]:
    """Returns every slot of one kind in the model, under its name in a checkpoint."""
    found: dict[Slot, Place] = {}
    for place in walk(model):
        slot = place.layer._weights_slot if kind == "weights" else place.layer._state_slot
        found.setdefault(slot, place)
    return {
        f"{prefix}{kind}/{'.'.join(map(str, place.indices)) or 'root'}": (place, slot)
        for slot, place in found.items()
    }


def model_record(model: Layer, weights_only: bool = False, prefix: str = "") -> Record:
    """Returns what a checkpoint holds of `model`."""
    kinds: list[Kind] = ["weights"] if weights_only else ["weights", "state"]
    slots = {name: s for kind in kinds for name, (_, s) in entries(model, kind, prefix).items()}
    values = {name: read(slot) for name, slot in slots.items() if not trees.is_empty(read(slot))}
    signature = signature_to_json(model._input_signature)
    return Record(values, {"has_state": not weights_only, "input_signature": signature})


def save(model: Layer, path: Path, weights_only: bool, signature: shapes.Signature) -> None:
    """Implements `Layer.save_to_file`."""
    record = model_record(model, weights_only)
    if not record.trees and not model._weights_slot.is_initialised:
        raise ValueError(f"{model.name} has no weights to save yet. Call `init` first.")
    if signature is not None:
        record.header["input_signature"] = signature_to_json(shapes.signature(signature))
    write_checkpoint(path, record)


def load(
    model: Layer, path: Path, weights_only: bool, signature: shapes.Signature, averaged: bool
) -> None:
    """Implements `Layer.init_from_file`."""
    if path.is_dir():
        path = find_checkpoint(path) or path / "model.safetensors"
    elif path.name.endswith(SUFFIX) and not path.exists():  # Trax's name for what `Loop` wrote.
        path = find_checkpoint(path.parent, path.name.removesuffix(SUFFIX)) or path
    saved = read_checkpoint(path)
    with naming_damage(path):
        saved_signature = (
            signature_in(saved) if isinstance(saved, Record) else saved.input_signature
        )

    if signature is None and not model._weights_slot.is_initialised:
        signature = _inputs_for(model, saved_signature, path)
    if signature is None and any(vars(p.layer).get("mode") == "predict" for p in walk(model)):
        signature = model._input_signature  # Its caches hold what the old weights computed.
    with initialising(model) as binding:
        if signature is not None:  # Shows the shapes to expect, and makes state that is not loaded.
            initialise(model, shapes.signature(signature), binding)
        with naming_damage(path):
            if isinstance(saved, FlatCheckpoint):
                saved = named_like(model, saved, weights_only)
            write(fitted_values(model, _averaged(saved) if averaged else saved, path, weights_only))
    if signature is not None:
        model._input_signature = shapes.signature(signature)
    elif model._input_signature is None and saved_signature is not None:
        model._input_signature = _inputs_for(model, saved_signature, path)


def slots_name(start: str, entry: str, position: tuple[Any, ...]) -> str:
    """Returns the name of the slots for one array in an entry of weights."""
    return ":".join(map(str, [f"{start}/{entry.removeprefix('weights/')}", *position]))


def _averaged(record: Record) -> Record:
    """Replaces each array of weights with the average that the first such task kept, if any."""
    starts = [f"task{i}/slots/model" for i in range(len(record.header.get("tasks", ())))]

    def average(entry: str, position: tuple[Any, ...], w: Any) -> Any:
        found = (average_in(record.trees.get(slots_name(x, entry, position))) for x in starts)
        return next((x for x in found if x is not None), w)

    averages = {
        name: trees.tree_unflatten(
            [average(name, *x) for x in trees.leaves_with_positions(tree)], tree
        )[0]
        for name, tree in record.trees.items()
        if name.startswith("weights/")
    }
    return Record(record.trees | averages, record.header)


def _inputs_for(model: Layer, saved: shapes.Signature, path: Path) -> shapes.Signature:
    """Returns the model's part of a saved signature, which may describe a whole batch."""
    if saved is None:
        raise CheckpointError(
            f"{path} does not say what the model's inputs are. Pass `input_signature=`, or call "
            "`init` first."
        )
    return shapes.splice_signatures(saved[: model.n_in]) if isinstance(saved, tuple) else saved


def fitted_values(
    model: Layer, record: Record, path: Path, weights_only: bool = False, prefix: str = ""
) -> dict[Slot, Tree]:
    """Returns the saved value for each slot of an initialised model, or says why they differ."""
    has_state = record.header.get("has_state") and not weights_only
    kinds: list[Kind] = ["weights", "state"] if has_state else ["weights"]
    values = {}
    for kind in kinds:
        expected = entries(model, kind, prefix)
        for name, (place, slot) in expected.items():
            saved, current = record.trees.get(name, ()), read(slot)
            if leaf_shapes(saved) == leaf_shapes(current):
                values[slot] = nested_like(current, saved, cast=kind == "weights")
            elif kind == "weights" or not _may_differ(place.layer, saved):
                found, wanted = shapes.describe(saved), shapes.describe(current)
                raise _misfit(path, f"for the {kind} of {place.path} it has {found}, not {wanted}")
            elif not trees.is_empty(saved):
                values[slot] = trees.nested_map(np.asarray, saved)
        for name in record.trees:
            if name.startswith(f"{prefix}{kind}/") and name not in expected:
                raise _misfit(path, f"it has {name}, where the model has no layer of its own")
    return values


def _may_differ(layer: Layer, saved_state: Tree) -> bool:
    """Tells whether saved state can be right though its shapes are not those that `init` gave."""
    if layer._state_is_a_cache():
        return True
    # Some layers build up their state as they run, but none loses it.
    return not trees.is_empty(saved_state) and not layer._state_has_fixed_shapes


def leaf_shapes(tree: Tree) -> dict[tuple[Any, ...], tuple[int, ...] | None]:
    """Returns the shape of each leaf, by its position in the tree."""
    leaves = trees.leaves_with_positions(tree)
    return {position: None if leaf is None else numpy.shape(leaf) for position, leaf in leaves}


def nested_like(template: Tree, saved: Tree, cast: bool = False) -> Tree:
    """Returns saved arrays on the backend, in the containers of `template`.

    With `cast`, floats also take the precision of the template's. Nothing else is ever converted:
    state that starts as the integer 0 may well have become a fraction.
    """

    def converted(like: Any, array: Any) -> Any:
        dtype = np.asarray(like).dtype
        are_floats = "float" in str(dtype) and "float" in str(array.dtype)
        return active().placed_like(like, array, dtype if cast and are_floats else None)

    if not trees.tree_leaves(template):
        return template
    return trees.nested_map_multiarg(converted, template, saved)


def _misfit(path: Path, reason: str) -> CheckpointError:
    config = path.with_name("config.gin")
    source = f"; the settings of that run are in {config}" if config.is_file() else ""
    return CheckpointError(
        f"{path} does not fit the model: {reason}. Build the model as it was when saved{source}."
    )


def named_like(model: Layer, saved: FlatCheckpoint, weights_only: bool = False) -> Record:
    """Names the leaves of a file that Trax wrote, by dealing them out in the model's order."""
    flat: dict[Kind, list[Any]] = {"weights": saved.weights}
    if saved.state is not None and not weights_only:
        flat["state"] = saved.state
    values = {}
    for kind, leaves in flat.items():
        places = entries(model, kind)
        templates = {name: read(slot) for name, (_, slot) in places.items()}
        wanted = [
            (place.path, like)
            for name, (place, _) in places.items()
            for like in trees.tree_flatten(templates[name])
        ]
        leaves = in_current_layout(leaves, [like for _, like in wanted])
        if len(leaves) != len(wanted):
            advice = ", so pass `weights_only=True`" if kind == "state" else ""
            counts = f"{len(leaves)} arrays of {kind}, not {len(wanted)}"
            raise _misfit(saved.path, f"it has {counts}{_first_difference(leaves, wanted)}{advice}")
        values.update(trees.tree_unflatten(leaves, templates)[0])
    return Record(values, {"has_state": "state" in flat})


def in_current_layout(leaves: list[Any], templates: list[Any]) -> list[Any]:
    """Drops the first axis of what Trax, before 1.4, kept as `[1, max_len, depth]`."""
    return [
        leaf[0] if numpy.ndim(like) and numpy.shape(leaf) == (1, *numpy.shape(like)) else leaf
        for leaf, like in zip(leaves, templates, strict=False)
    ] + leaves[len(templates) :]


def _first_difference(leaves: list[Any], wanted: list[tuple[str, Any]]) -> str:
    for i, (path, like) in enumerate(wanted):
        if i == len(leaves) or numpy.shape(leaves[i]) != numpy.shape(like):
            found = "nothing" if i == len(leaves) else shapes.describe(leaves[i])
            return f"; for {path} it has {found}, not {shapes.describe(like)}"
    return f"; no layer takes its {shapes.describe(leaves[len(wanted)])}"
