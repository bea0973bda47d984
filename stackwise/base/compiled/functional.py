"""A model as a pure function and a tree of arrays, for JAX's transformations and for optax."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol, TypedDict

from stackwise import shapes
from stackwise.base import nesting
from stackwise.base.binding import read, refuse_traced_state, write
from stackwise.base.named import addresses
from stackwise.base.saving import named_variables, state_may_differ
from stackwise.checkpoints.fitting import leaf_shapes
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import nested_map, tree_unflatten
from stackwise.fastmath.types import Array, Key, Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer


class Variables(TypedDict):
    """A model's arrays: the weights to train and the frozen ones, both by name, and the state."""

    weights: dict[str, Array]
    frozen: dict[str, Array]
    state: Tree


class Apply(Protocol):
    """Returns a model's outputs and its new state."""

    def __call__(
        self, variables: Variables, x: Tree, rng: Key | None = None
    ) -> tuple[Tree, Tree]: ...


def as_function(model: Layer) -> tuple[Apply, Variables]:
    """Implements `Layer.as_function`."""
    arrays = dict(model.named_weights())
    variables = Variables(weights={}, frozen={}, state=model.state)
    for name, (layer, position, _) in addresses(model).items():
        is_frozen = layer.own_weights.is_frozen_at(position)
        (variables["frozen"] if is_frozen else variables["weights"])[name] = arrays[name]
    signatures = shapes.signature(arrays)
    nested_names, _ = tree_unflatten(list(arrays), model.weights, [None])

    def apply(variables: Variables, x: Tree, rng: Key | None = None) -> tuple[Tree, Tree]:
        weights = nested_map(_all_weights(variables, signatures).get, nested_names)
        return model.pure_fn(x, weights, variables["state"], rng)

    return apply, variables


def assign(model: Layer, variables: Variables) -> None:
    """Implements `Layer.assign_variables`."""
    named = model.named_weights()
    weights = _all_weights(variables, shapes.signature(dict(named)))
    state = nesting.scatter_state(model, variables["state"])
    refuse_traced_state(list(state.values()))
    for place, variable in named_variables(model, "state").values():
        old = read(variable)
        new = state.get(variable, old)
        if leaf_shapes(new) != leaf_shapes(old) and not state_may_differ(place.layer, new):
            raise ValueError(
                f"The state of {place.path} is {shapes.describe(old)}, so it cannot take "
                f"{shapes.describe(new)}. Nothing was changed."
            )
    named.update(weights)
    write(state)


def _all_weights(
    variables: Variables, signatures: Mapping[str, shapes.ShapeDtype]
) -> dict[str, Array]:
    """Joins the trained and the frozen weights, which must have exactly these names and shapes."""
    if not isinstance(variables, Mapping) or variables.keys() != {"weights", "frozen", "state"}:
        raise TypeError(
            "The variables must be a dict of 'weights', 'frozen' and 'state', as from "
            "`as_function`. For other weights, pass `variables | {'weights': weights}`."
        )
    trained, frozen = variables["weights"], variables["frozen"]
    weights = {**trained, **frozen}
    if odd := (weights.keys() ^ signatures.keys()) | (trained.keys() & frozen.keys()):
        raise ValueError(
            f"{min(odd)} is missing, unknown or given twice. 'weights' and 'frozen' together must "
            "have each name in `model.named_weights()` once."
        )
    for name, signature in signatures.items():
        if tuple(np.shape(weights[name])) != signature.shape:  # It might broadcast unnoticed.
            raise ValueError(
                f"{name} must be {shapes.describe(signature)}; got "
                f"{shapes.describe(weights[name])}."
            )
    return weights
