"""The base class of optimizers that are built on others, or on all the weights at once."""

import copy
from collections.abc import Sequence
from typing import Protocol, Self, TypeAlias, TypeGuard

from stackwise import fastmath
from stackwise.fastmath.types import Array, Function, Key, Tree
from stackwise.optimizers.arrays import WeightArrays
from stackwise.optimizers.base import Optimizer, Params, flat_arrays
from stackwise.optimizers.rounding import in_full_precision, rounded_like

Update = tuple[list[Array], Sequence[Tree], dict[str, Array]]  # Weights, slots and metrics.


class OptaxTransformation(Protocol):
    """What optax's functions, such as `optax.adam`, return."""

    @property
    def init(self) -> Function: ...
    @property
    def update(self) -> Function: ...


AnyOptimizer: TypeAlias = Optimizer | OptaxTransformation


def is_optax(value: object) -> TypeGuard[OptaxTransformation]:
    """Tells whether a value is optax's pair of functions, or an object like its `MultiSteps`."""
    is_candidate = isinstance(value, tuple) or hasattr(value, "gradient_transformation")
    has_both = hasattr(value, "init") and hasattr(value, "update")
    return is_candidate and has_both and not isinstance(value, type)


class OnAllWeights(Optimizer):
    """An optimizer that updates all the weights at once, instead of array by array.

    Subclasses write `_init` and `_update`, which get flat lists of arrays. 16-bit floats come as
    float32, and are rounded back afterwards.
    """

    def _init(self, weights: list[Array]) -> Sequence[Tree]:
        """Returns the first slots of each array of weights."""
        raise NotImplementedError

    def _update(
        self, step: Array, grads: list[Array], weights: list[Array], slots: Tree, params: Params
    ) -> Update:
        """Returns the new weights, the new slots and the step's metrics."""
        raise NotImplementedError

    def tree_init(self, weight_tree: Tree) -> tuple[Tree, Params]:
        slots = tuple(self._init([in_full_precision(w) for w in fastmath.tree_leaves(weight_tree)]))
        self._keep(slots)
        return slots, self.opt_params

    def update_arrays(
        self,
        step: Array,
        grad_tree: Tree,
        weight_tree: Tree,
        slots: Sequence[Tree],
        opt_params: Params,
        are_stacked: Sequence[bool] | None = None,
    ) -> tuple[Tree, Tree, dict[str, Array]]:
        grads, old = flat_arrays(grad_tree, weight_tree, slots)
        grads, weights = fastmath.nested_map(in_full_precision, (grads, old))
        weights, slots, metrics = self._update(step, grads, weights, slots, opt_params)
        weights = [rounded_like(like, w) for like, w in zip(old, weights, strict=True)]
        return fastmath.tree_unflatten(weights, weight_tree, [None])[0], tuple(slots), metrics


class Wrapper(OnAllWeights):
    """An optimizer around an inner one, to which it passes every hook that it does not override."""

    def __init__(self, optimizer: AnyOptimizer) -> None:
        super().__init__()
        self._inner = as_optimizer(optimizer)
        self._opt_params = self._inner.opt_params

    def nested_optimizers(self) -> list[Optimizer]:
        return [self, *self._inner.nested_optimizers()]

    def trained_arrays(self, arrays: WeightArrays) -> list[bool]:
        return self._inner.trained_arrays(arrays)

    def bound_to(self, arrays: WeightArrays) -> Self:
        bound = copy.copy(self)
        bound._inner = self._inner.bound_to(arrays)
        return bound

    def rules_for(self, weights: Sequence[Array]) -> list[str]:
        return [f"{type(self).__name__}({rule})" for rule in self._inner.rules_for(weights)]

    def learning_rate_at(self, step: int, given: Tree) -> Tree:
        return self._inner.learning_rate_at(step, given)

    def knows_its_learning_rate(self) -> bool:
        return self._inner.knows_its_learning_rate()

    def compute_gradients(
        self, objective: Function, weights: Tree, state: Tree, batch: Tree, key: Key
    ) -> Tree:
        return self._inner.compute_gradients(objective, weights, state, batch, key)


def as_optimizer(optimizer: AnyOptimizer) -> Optimizer:
    """Returns an optimizer as it is, and wraps an optax transformation in `FromOptax`."""
    from stackwise.optimizers.wrappers.from_optax import FromOptax  # It imports this file.

    if is_optax(optimizer):
        return FromOptax(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must be an instance of Optimizer, as in optimizers.Adam(0.001), or an optax "
            f"transformation; got {getattr(optimizer, '__name__', repr(optimizer))}."
        )
    return optimizer


def inner_update(
    optimizer: Optimizer, step: Array, grads: Tree, weights: Tree, slots: Tree, params: Params
) -> tuple[Tree, Tree, dict[str, Array]]:
    """Takes a step of an inner optimizer, without storing its slots: the outer one holds them."""
    store_slots = False  # Passed by position, since a user's `tree_update` may take only `*args`.
    return optimizer.tree_update(step, grads, weights, slots, params, store_slots)


def prefixed(prefix: str, params: Params) -> Params:
    """Returns `params` with `<prefix>/` before each name, to keep inner optimizers' names apart."""
    return {f"{prefix}/{name}": value for name, value in params.items()}


def unprefixed(prefix: str, params: Params) -> Params:
    """Returns the entries that `prefixed` gave this prefix, under their original names."""
    start = f"{prefix}/"
    return {name.removeprefix(start): x for name, x in params.items() if name.startswith(start)}
