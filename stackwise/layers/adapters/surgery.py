"""Changes a model for fine-tuning: freezes, replaces or adapts the layers that a selector picks.

Selectors are those of `find_layers`. The `with_` functions return a new model and leave theirs be.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy

from stackwise import fastmath, shapes
from stackwise.base import Layer, find_layers
from stackwise.base.binding import Slot
from stackwise.base.initialising import initialise, initialising
from stackwise.base.modes import map_layers
from stackwise.base.paths import Selector, layers_within, require_layers, walk
from stackwise.combinators.serial import Layers, as_one_layer
from stackwise.config import configurable
from stackwise.layers.blocks import LoRA
from stackwise.layers.core import Dense

__all__ = ["freeze", "unfreeze", "with_lora", "with_lora_merged", "with_replaced"]


@configurable("trax.layers")
def freeze(model: Layer, selector: Selector = "*") -> Layer:
    """Makes training leave the weights in the picked layers as they are; returns `model`.

    Those weights get no gradients and no slots. State, such as `BatchNorm`'s, still changes.
    """
    return _set_frozen(model, selector, True)


@configurable("trax.layers")
def unfreeze(model: Layer, selector: Selector = "*") -> Layer:
    """Undoes `freeze`, also in the middle of a run; returns `model`."""
    return _set_frozen(model, selector, False)


def _set_frozen(model: Layer, selector: Selector, is_frozen: bool) -> Layer:
    for layer in layers_within(model, selector):
        layer._weights_slot.set_frozen(is_frozen)
    return model


@configurable("trax.layers")
def with_replaced(model: Layer, selector: Selector, make_layer: Callable[[], Layers]) -> Layer:
    """Returns a copy that has `make_layer()` for each picked layer, and the other layers' weights.

    The new layers are initialised if the model was. Calling `init` would start all afresh.
    """
    picked = {id(layer) for layer in require_layers(model, selector).values()}

    def replacement(old: Layer) -> Layer | None:
        if id(old) not in picked:
            return None
        new = as_one_layer(make_layer())
        if (new.n_in, new.n_out) != (old.n_in, old.n_out):
            raise ValueError(
                f"{old.name} has {old.n_in} input(s) and {old.n_out} output(s), but its "
                f"replacement has {new.n_in} and {new.n_out}. Make them the same."
            )
        return new

    return _changed(model, replacement)


@configurable("trax.layers")
def with_lora(
    model: Layer, selector: Selector = "*", *, rank: int = 8, alpha: float = 16.0
) -> Layer:
    """Returns a copy with `LoRA` around each `Dense` in the picked layers, and all else frozen."""
    if find_layers(model, LoRA):
        raise ValueError("The model has adapters already. Call `with_lora_merged` first.")
    picked = {id(layer) for layer in layers_within(model, selector) if isinstance(layer, Dense)}
    if not picked:
        raise ValueError(f"There is no `Dense` in the layers that {selector!r} picks.")

    def adapted(old: Any) -> Layer | None:
        if id(old) not in picked:
            return None
        new = LoRA(copy.copy(old), rank, alpha=alpha)
        if weights := fastmath.tree_leaves(old.weights):
            _init_the_rest(new, shapes.ShapeDtype((1, weights[0].shape[0])))
        return new

    return unfreeze(freeze(_changed(model, adapted), "*"), "*LoRA/1.Adapter")


def with_lora_merged(model: Layer) -> Layer:
    """Returns a copy with each `LoRA` added into its `Dense`, and frozen as a new model is."""

    def merged(old: Layer) -> Layer | None:
        if not isinstance(old, LoRA):
            return None
        dense = copy.copy(old.sublayers[0])
        w, *rest, down, up = fastmath.tree_leaves(old.weights)
        new_w = (w + old._scale * fastmath.numpy.matmul(down, up)).astype(w.dtype)
        dense.weights = (new_w, *rest) if rest else new_w
        return dense

    result = _changed(model, merged)
    for layer, _, _ in walk(result):
        layer._weights_slot.set_frozen(layer._is_frozen_at_first)
    return result


def copy_of(model: Layer) -> Layer:
    """Returns a copy whose weights start as the same arrays, and then go their own way."""
    return _rebuilt(model, lambda _: None, {})


def _changed(model: Layer, replacement: Callable[[Layer], Layer | None]) -> Layer:
    """Returns a copy with replacements, and initialises what that lacks if the model was."""
    result = _rebuilt(model, replacement, {})
    signature = model._input_signature
    if signature is None and model._predicts_next_token and model._weights_slot.is_initialised:
        signature = shapes.ShapeDtype((1, 1), numpy.int32)
    if signature is not None:
        _init_the_rest(result, signature)
    return result


def _rebuilt(
    value: Layer, replacement: Callable[[Layer], Layer | None], made: dict[int, Layer]
) -> Layer:
    """Returns a layer's replacement, or its copy with rebuilt layers; `made` has those by id."""
    if id(value) not in made:
        if (new := replacement(value)) is not None:
            made[id(value)] = new
            return new
        new = made[id(value)] = copy.copy(value)
        vars(new).update(map_layers(lambda x: _rebuilt(x, replacement, made), vars(new)))
        is_outdated = new._state_copies_sublayers and str(new) != str(value)
        if is_outdated:
            new._state_slot = Slot()
        if is_outdated or not all(layer._weights_slot.is_initialised for layer in new.sublayers):
            new._weights_slot = Slot(new._weights_slot.value)
    return made[id(value)]


def _init_the_rest(model: Layer, signature: shapes.Signature) -> None:
    with initialising(model, keep_weights=True) as binding:
        initialise(model, signature, binding)
