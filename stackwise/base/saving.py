"""Moves a model's weights and state to and from checkpoints, layer by layer."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy

from stackwise import shapes
from stackwise.base.binding import Slot, read, write
from stackwise.base.initialising import initialise, initialising
from stackwise.base.paths import Place, walk
from stackwise.checkpoints import CheckpointError, trax_pickle
from stackwise.checkpoints.record import Record, from_json, read_record, to_json, write_record
from stackwise.fastmath import numpy as np
from stackwise.fastmath import trees
from stackwise.fastmath.types import Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer

Kind = Literal["weights", "state"]
RUN_CHECKPOINT = "model.safetensors"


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
    signature = _signature_to_json(model._input_signature)
    return Record(values, {"has_state": not weights_only, "input_signature": signature})


def save(model: Layer, path: Path, weights_only: bool, signature: shapes.Signature) -> None:
    """Implements `Layer.save_to_file`."""
    if path.name.endswith(trax_pickle.SUFFIX):
        raise ValueError(
            f"Cannot write {path}: Stackwise reads Trax's format but does not write it. Use a "
            "name that ends in .safetensors."
        )
    record = model_record(model, weights_only)
    if not record.trees and not model._weights_slot.is_initialised:
        raise ValueError(f"{model.name} has no weights to save yet. Call `init` first.")
    if signature is not None:
        record.header["input_signature"] = _signature_to_json(shapes.signature(signature))
    write_record(path, record)


def load(model: Layer, path: Path, weights_only: bool, signature: shapes.Signature) -> None:
    """Implements `Layer.init_from_file`."""
    path = path / RUN_CHECKPOINT if path.is_dir() else path
    if not path.exists():
        run = path.with_name(RUN_CHECKPOINT)
        advice = f" Did you mean {run}?" if run.exists() else ""
        raise FileNotFoundError(f"There is no checkpoint file at {path}.{advice}")
    saved: Record | trax_pickle.FlatCheckpoint
    if path.name.endswith(trax_pickle.SUFFIX):
        saved = trax_pickle.read_trax_checkpoint(path)
        saved_signature = saved.input_signature
    else:
        saved = read_record(path)
        saved_signature = signature_in(saved)

    if signature is None and not model._weights_slot.is_initialised:
        signature = _inputs_for(model, saved_signature, path)
    if signature is None and any(vars(p.layer).get("mode") == "predict" for p in walk(model)):
        signature = model._input_signature  # Its caches hold what the old weights computed.
    with initialising(model) as binding:
        if signature is not None:  # Shows the shapes to expect, and makes state that is not loaded.
            initialise(model, shapes.signature(signature), binding)
        if isinstance(saved, trax_pickle.FlatCheckpoint):
            saved = _as_record(model, saved, weights_only, path)
        write(fitted_values(model, saved, path, weights_only))
    if signature is not None:
        model._input_signature = shapes.signature(signature)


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
        return np.asarray(array, dtype if cast and are_floats else None)

    if not trees.tree_leaves(template):
        return template
    return trees.nested_map_multiarg(converted, template, saved)


def _misfit(path: Path, reason: str) -> CheckpointError:
    config = path.with_name("config.gin")
    source = f"; the settings of that run are in {config}" if config.is_file() else ""
    return CheckpointError(
        f"{path} does not fit the model: {reason}. Build the model as it was when saved{source}."
    )


def _as_record(
    model: Layer, saved: trax_pickle.FlatCheckpoint, weights_only: bool, path: Path
) -> Record:
    """Names the leaves of a Trax checkpoint, by dealing them out in the model's order."""
    flat: dict[Kind, list[Any]] = {"weights": saved.weights}
    if saved.state is not None and not weights_only:
        flat["state"] = saved.state
    values = {}
    for kind, leaves in flat.items():
        templates = {name: read(slot) for name, (_, slot) in entries(model, kind).items()}
        wanted = trees.tree_flatten(templates)
        if len(leaves) != len(wanted):
            advice = ", so pass `weights_only=True`" if kind == "state" else ""
            raise _misfit(path, f"its {kind} has {len(leaves)} arrays, not {len(wanted)}{advice}")
        # Before version 1.4, Trax kept the positional table as [1, max_len, depth].
        leaves = [
            leaf[0] if numpy.ndim(like) == 2 and numpy.shape(leaf) == (1, *like.shape) else leaf
            for leaf, like in zip(leaves, wanted, strict=True)
        ]
        values.update(trees.tree_unflatten(leaves, templates)[0])
    return Record(values, {"has_state": "state" in flat})


def _signature_to_json(signature: shapes.Signature) -> Any:
    return to_json(signature, lambda item, _: shapes.describe(item))


def signature_in(record: Record) -> shapes.Signature:
    """Returns the signature that the saved model was initialised with, or None."""

    def parse(text: str) -> shapes.ShapeDtype:
        dtype, bracket, sizes = text.partition("[")
        return shapes.ShapeDtype(json.loads(bracket + sizes), numpy.dtype(dtype))

    return from_json(record.header.get("input_signature"), parse)
