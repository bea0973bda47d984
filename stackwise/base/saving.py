"""Moves a model's weights and state to and from checkpoints, layer by layer."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from stackwise import shapes
from stackwise.base.binding import read, write
from stackwise.base.initialising import initialise, initialising
from stackwise.base.modes import mode_of, state_is_a_cache
from stackwise.base.paths import Place, walk
from stackwise.base.variables import Variable
from stackwise.checkpoints.averages import with_averaged_weights
from stackwise.checkpoints.files import naming_damage
from stackwise.checkpoints.fitting import leaf_shapes, misfit, nested_like
from stackwise.checkpoints.formats import checkpoint_meant_by, read_checkpoint, write_checkpoint
from stackwise.checkpoints.pinned import Base
from stackwise.checkpoints.record import Record, signature_to_json
from stackwise.errors import CheckpointError
from stackwise.fastmath import numpy as np
from stackwise.fastmath import trees
from stackwise.fastmath.types import Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer

Kind = Literal["weights", "state"]


def named_variables(
    model: Layer, kind: Kind, prefix: str = ""
) -> dict[str, tuple[Place, Variable]]:
    """Returns every variable of one kind in the model, under its name in a checkpoint."""
    found: dict[Variable, Place] = {}
    for place in walk(model):
        variable = place.layer.own_weights if kind == "weights" else place.layer.own_state
        found.setdefault(variable, place)
    return {_name(prefix, kind, place.indices): (place, x) for x, place in found.items()}


def _name(prefix: str, kind: Kind, indices: Iterable[int]) -> str:
    return f"{prefix}{kind}/{'.'.join(map(str, indices)) or 'root'}"


def model_record(model: Layer, weights_only: bool = False, prefix: str = "") -> Record:
    """Returns what a checkpoint holds of `model`."""
    signature = signature_to_json(model.init_signature)
    record = Record({}, {"has_state": not weights_only, "input_signature": signature})
    if assumptions := _assumptions(model):
        record.header["weights_assume"] = {at: text for at, (_, text) in assumptions.items()}
    for kind in _kinds(has_state=not weights_only):
        for name, (place, variable) in named_variables(model, kind, prefix).items():
            if not trees.is_empty(value := read(variable)):
                record.trees[name], record.labels[name] = value, place.path
    return record


def frozen_base(model: Layer) -> Base:
    """Returns the frozen weights that are still the arrays of a pinned pretrained model."""
    variables = named_variables(model, "weights").items()
    return Base.among(
        {name: read(variable) for name, (_, variable) in variables if variable.is_frozen}
    )


def _assumptions(model: Layer) -> dict[str, tuple[str, str]]:
    """Returns, by the indices of each layer that has any, its path and its `weights_assume`."""
    return {
        ".".join(map(str, indices)): (path, text)
        for layer, indices, path in walk(model)
        if (text := layer.traits.weights_assume)
    }


def warn_about_changed_assumptions(model: Layer, record: Record, path: Path) -> None:
    """Names a setting, such as LoRA's scale, under which the saved weights mean something else."""
    saved = record.header.get("weights_assume", {})
    changed = [
        (layer_path, saved[at], text)
        for at, (layer_path, text) in _assumptions(model).items()
        if saved.get(at, text) != text
    ]
    if changed:
        layer_path, old, new = changed[0]
        more = f", and {len(changed) - 1} more layer(s) differ" if changed[1:] else ""
        warnings.warn(
            f"The weights in {path} are for {old}, but {layer_path} has {new}{more}. So the model "
            "gives other outputs than it did. Unless you mean that, build it as it was when saved.",
            stacklevel=4,
        )


def _kinds(has_state: bool) -> list[Kind]:
    return ["weights", "state"] if has_state else ["weights"]


def save(model: Layer, path: Path, weights_only: bool, signature: shapes.Signature) -> None:
    """Implements `Layer.save_to_file`."""
    record = model_record(model, weights_only)
    if not record.trees and not model.own_weights.is_initialised:
        raise ValueError(f"{model.name} has no weights to save yet. Call `init` first.")
    if signature is not None:
        record.header["input_signature"] = signature_to_json(shapes.signature(signature))
    write_checkpoint(path, record)


def load(
    model: Layer, path: Path, weights_only: bool, signature: shapes.Signature, averaged: bool
) -> Record:
    """Implements `Layer.init_from_file`; returns what the file holds."""
    path = checkpoint_meant_by(path)
    saved = read_checkpoint(path)
    with naming_damage(path):
        saved_signature = saved.input_signature
        if isinstance(saved, Record) and saved.base.digests:  # Before they are drawn anew, below.
            saved = saved.completed_from(model_record(model, weights_only=True), path)

    if signature is None and not model.own_weights.is_initialised:
        signature = _inputs_for(model, saved_signature, path)
    if signature is None and any(mode_of(place.layer) == "predict" for place in walk(model)):
        signature = model.init_signature  # Its caches hold what the old weights computed.
    with initialising(model) as binding:
        if signature is not None:  # Shows the shapes to expect, and makes state that is not loaded.
            initialise(model, shapes.signature(signature), binding)
        with naming_damage(path):
            record = saved.named_like(model_record(model, weights_only))
            if averaged:
                record = with_averaged_weights(record)
            _move_into_predict_wrappers(record, model)
            write(fitted_values(model, record, path, weights_only))
        warn_about_changed_assumptions(model, record, path)
    if signature is not None:
        model.init_signature = shapes.signature(signature)
    elif model.init_signature is None and saved_signature is not None:
        model.init_signature = _inputs_for(model, saved_signature, path)
    return record


def _move_into_predict_wrappers(record: Record, model: Layer) -> None:
    """Renames the record's trees, if it lacks the wrappers that the model has for predict mode.

    An encoder-decoder that is built in that mode has its encoder in a `Cache`, one level deeper.
    """
    wrappers = {place.indices for place in walk(model) if place.layer.traits.wraps_for_predicting}
    if not wrappers:
        return
    own_names = {}
    for kind in _kinds(has_state=True):
        for name, (place, _) in named_variables(model, kind).items():
            unwrapped = [
                x for i, x in enumerate(place.indices) if place.indices[:i] not in wrappers
            ]
            if place.indices not in wrappers:
                own_names[_name("", kind, unwrapped)] = name
    expected = model_record(model, weights_only=True).trees
    if not expected.keys() <= record.trees.keys():
        record.trees = {own_names.get(name, name): tree for name, tree in record.trees.items()}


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
) -> dict[Variable, Tree]:
    """Returns the saved value for each variable of an initialised model, or says what differs.

    Each also replaces its original in `record`, which frees that.
    """
    values = {}
    for kind in _kinds(has_state=bool(record.header.get("has_state")) and not weights_only):
        expected = named_variables(model, kind, prefix)
        for name, (place, variable) in expected.items():
            saved, current = record.trees.get(name, ()), read(variable)
            if leaf_shapes(saved) == leaf_shapes(current):
                values[variable] = nested_like(current, saved, cast=kind == "weights")
                if name in record.trees:
                    record.trees[name] = values[variable]
            elif kind == "weights" or not state_may_differ(place.layer, saved):
                found, wanted = shapes.describe(saved), shapes.describe(current)
                raise misfit(path, f"for the {kind} of {place.path} it has {found}, not {wanted}")
            elif not trees.is_empty(saved):
                values[variable] = trees.nested_map(np.asarray, saved)
        for name in record.trees:
            if name.startswith(f"{prefix}{kind}/") and name not in expected:
                raise misfit(path, f"it has {name}, where the model has no layer of its own")
    return values


def state_may_differ(layer: Layer, saved_state: Tree) -> bool:
    """Tells whether saved state can be right though its shapes are not those that `init` gave."""
    if state_is_a_cache(layer):
        return True
    # Some layers build up their state as they run, but none loses it.
    return not trees.is_empty(saved_state) and layer.traits.state != "fixed"
