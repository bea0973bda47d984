"""The base class of optimizers, and plain gradient descent."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from stackwise import fastmath, shapes
from stackwise.base.traits import has_code_beyond_its_traits
from stackwise.base.variables import Variable
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.host import computed_on_host
from stackwise.fastmath.transforms import is_traced
from stackwise.fastmath.trees import ordered_like
from stackwise.fastmath.types import Array, Function, Key, Tree
from stackwise.optimizers.arrays import WeightArrays
from stackwise.optimizers.rounding import in_full_precision, rounded_like

__all__ = ["SGD", "Optimizer", "OptimizerTraits", "clip_grads", "l2_norm"]

Params = dict[str, Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerTraits:
    """What a `Trainer` may assume of an optimizer; set it as `traits` on the class.

    The first two are promises about its code: a subclass that adds or overrides a method other than
    `__init__` loses them, unless it declares them again.

    Attributes:
        is_per_array: It only writes `init` and `update`, and those are pure functions of their
            arguments. It can then update the stacked weights of scanned blocks; without this, the
            model's blocks are not scanned.
        is_portable: `init` depends only on the shape and dtype of the weights, and gives the same
            on every backend of `fastmath`. It then runs once per shape, with NumPy.
        has_own_rates: It has learning rates of its own, so `train` gives it no default schedule.
        splits_batches: It computes gradients on parts of each batch.
        needs_the_final_weights: Its slots are right only if nothing changes its results afterwards.
        has_joint_slots: Its slots span all arrays, so none can join or leave during a run.
        reads_the_loss: A `Trainer` adds the step's `Objective` to its `opt_params`.
    """

    is_per_array: bool = False
    is_portable: bool = False
    has_own_rates: bool = False
    splits_batches: bool = False
    needs_the_final_weights: bool = False
    has_joint_slots: bool = False
    reads_the_loss: bool = False


PER_ARRAY = OptimizerTraits(is_per_array=True, is_portable=True)  # As all the stock rules are.


class Optimizer:
    """A rule that moves weights against their gradients.

    Subclasses write `init` and `update` for one array of weights. What they remember about that
    array between steps, such as its momentum, is called its slots.

    Args:
        learning_rate: The size of a step, unless a schedule sets it.
        clip_grad_norm: If given, gradients are scaled down to at most this overall norm.
        init_opt_params: Further numbers, which `update` gets in `opt_params`.
    """

    traits = OptimizerTraits()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not isinstance(cls.traits, (OptimizerTraits, property)):
            example = "OptimizerTraits(is_per_array=True)"
            raise TypeError(f"{cls.__name__}.traits must be like `{example}`.")
        if has_code_beyond_its_traits(cls) and isinstance(cls.traits, OptimizerTraits):
            cls.traits = dataclasses.replace(cls.traits, is_per_array=False, is_portable=False)

    def __init__(
        self,
        learning_rate: float = 0.01,
        clip_grad_norm: float | None = None,
        **init_opt_params: Any,
    ) -> None:
        self._opt_params: Params = {}
        for name, value in {**init_opt_params, "learning_rate": learning_rate}.items():
            if value is None or isinstance(value, str) or callable(value):
                advice = " Give a schedule to `TrainTask` as `lr_schedule=`."
                problem = f"{name} must be a number; got {value!r}."
                raise ArgumentError(problem + advice if callable(value) else problem)
            self._opt_params[name] = np.asarray(value, np.float32 if type(value) is float else None)
        if clip_grad_norm is not None and clip_grad_norm <= 0:
            raise ValueError(f"clip_grad_norm must be positive or None; got {clip_grad_norm}.")
        self._clip_grad_norm = clip_grad_norm
        self._kept_slots = Variable(None)

    def init(self, weights: Array) -> Tree:
        """Returns the first slots for one array of weights."""
        raise NotImplementedError(f"{type(self).__name__} must define `init`.")

    def update(
        self, step: Array, grads: Array, weights: Array, slots: Tree, opt_params: Params
    ) -> tuple[Array, Tree]:
        """Returns the new weights and slots for one array of weights."""
        raise NotImplementedError(f"{type(self).__name__} must define `update`.")

    @property
    def slots(self) -> Tree:
        """A tuple with the slots of each array of weights, in flat order; None at first."""
        return self._kept_slots.value

    @slots.setter
    def slots(self, slots: Tree) -> None:
        self._kept_slots.value = slots

    @property
    def slots_variable(self) -> Variable:
        """The holder of `slots`, which a `Trainer` checks out between its steps."""
        return self._kept_slots

    @property
    def opt_params(self) -> Params:
        """The learning rate and the other numbers, which can change without a new compilation."""
        return self._opt_params

    @opt_params.setter
    def opt_params(self, opt_params: Params) -> None:
        self._opt_params = opt_params

    def tree_init(self, weight_tree: Tree) -> tuple[Tree, Params]:
        """Makes and keeps the slots for a tree of weights; returns them and `opt_params`."""
        weights = fastmath.tree_leaves(weight_tree)
        if self.traits.is_portable:
            examples = {shapes.signature(w): w for w in weights}
            made = computed_on_host(
                lambda: {k: self.init(in_full_precision(w)) for k, w in examples.items()}
            )
            slots = tuple(made[shapes.signature(w)] for w in weights)
        else:
            slots = tuple(self.init(in_full_precision(w)) for w in weights)
        self._keep(slots)
        return slots, self.opt_params

    def tree_update(
        self,
        step: Array,
        grad_tree: Tree,
        weight_tree: Tree,
        slots: Sequence[Tree],
        opt_params: Params,
        store_slots: bool = True,
    ) -> tuple[Tree, Tree, dict[str, Array]]:
        """Takes one step; returns the new weights, the new slots and two norms.

        The norms are `gradients_l2`, before clipping, and `weights_l2`, before the step. Weights in
        16 bits are updated in float32 and rounded back. Slots are never stored from under `jit`.
        """
        weights, slots, norms = self.update_arrays(step, grad_tree, weight_tree, slots, opt_params)
        if store_slots:
            self._keep(slots)
        return weights, slots, norms

    def update_arrays(
        self,
        step: Array,
        grad_tree: Tree,
        weight_tree: Tree,
        slots: Sequence[Tree],
        opt_params: Params,
        are_stacked: Sequence[bool] | None = None,
    ) -> tuple[Tree, Tree, dict[str, Array]]:
        """Clips the gradients, and calls `update` for each array; returns as `tree_update` does.

        Each slice of an array that `are_stacked` marks is updated separately.
        """
        grads, weights = flat_arrays(grad_tree, weight_tree, slots)
        norms = {"gradients_l2": l2_norm(grads), "weights_l2": l2_norm(weights)}
        if self._clip_grad_norm is not None:
            grads = clip_grads(grads, self._clip_grad_norm)
        if is_traced(weights) and "learning_rate" in opt_params:
            opt_params = _after(norms["weights_l2"], opt_params)

        def update(g: Array, w: Array, s: Tree, step: Array, params: Params) -> tuple[Array, Tree]:
            result = self.update(step, in_full_precision(g), in_full_precision(w), s, params)
            is_pair = isinstance(result, (tuple, list)) and len(result) == 2
            if not is_pair or not hasattr(result[0], "shape"):
                raise TypeError(
                    f"{type(self).__name__}.update must return `(new weights, new slots)`, in that "
                    "order. Without slots, return None for them."
                )
            return result

        updates: list[Function] = [update] * len(weights)
        if are_stacked is not None:  # Under `jit`, weights of one shape share one trace.
            plain = fastmath.jit(update)
            per_slice = fastmath.jit(fastmath.vmap(update, (0, 0, 0, None, None)))
            updates = [per_slice if is_stacked else plain for is_stacked in are_stacked]
        params = self._params_by_array(weights, opt_params)
        each = zip(updates, grads, weights, slots, params, strict=True)
        new = [f(g, w, s, step, p) for f, g, w, s, p in each]
        rounded = [rounded_like(old, w) for old, (w, _) in zip(weights, new, strict=True)]
        new_weights = fastmath.tree_unflatten(rounded, weight_tree, [None])[0]
        return new_weights, tuple(s for _, s in new), norms

    # The hooks that a `Trainer` calls. Optimizers that are built on others override them.

    def nested_optimizers(self) -> list["Optimizer"]:
        """Returns itself, and all the optimizers inside it."""
        return [self]

    def trained_arrays(self, arrays: WeightArrays) -> list[bool]:
        """Tells, for each array of weights, whether it changes that one."""
        return [True] * len(arrays)

    def bound_to(self, arrays: WeightArrays) -> Self:
        """Returns itself, or a copy that knows which layers the arrays that it trains belong to."""
        return self

    def rules_for(self, weights: Sequence[Array]) -> list[str]:
        """Names what makes each array's slots, so that no other rule resumes from them."""
        return [type(self).__name__] * len(weights)

    def learning_rate_at(self, step: int, given: Tree) -> Tree:
        """Returns the step's learning rate, given the schedule's. None stands for its own."""
        return given

    def knows_its_learning_rate(self) -> bool:
        """Tells whether `learning_rate` is the true rate, and so worth logging."""
        return True

    def compute_gradients(
        self, objective: Function, weights: Tree, state: Tree, batch: Tree, key: Key
    ) -> Tree:
        """Returns the objective's `(loss, (state, metrics))`, and its gradients for `weights`."""
        return fastmath.value_and_grad(objective, has_aux=True)(weights, state, batch, key)

    def _params_by_array(self, weights: Sequence[Array], opt_params: Params) -> list[Params]:
        """Returns the `opt_params` that `update` gets for each array."""
        return [opt_params] * len(weights)

    def _keep(self, slots: Tree) -> None:
        if not is_traced(slots):
            self._kept_slots.value = slots


@configurable("trax.optimizers")
class SGD(Optimizer):
    """Gradient descent: `w -= learning_rate * g`."""

    traits = PER_ARRAY

    def init(self, weights: Array) -> None:
        return None

    def update(
        self, step: Array, grads: Array, weights: Array, slots: Tree, opt_params: Params
    ) -> tuple[Array, None]:
        return weights - opt_params["learning_rate"] * grads, None


def _after(norm: Array, opt_params: Params) -> Params:
    """Returns the same numbers, but makes the update wait for the norm of the weights.

    XLA could otherwise run the two at once, and would copy the weights before it overwrites them.
    """
    rate = fastmath.nested_map(lambda x: np.where(norm == -1, 0, x), opt_params["learning_rate"])
    return {**opt_params, "learning_rate": rate}


def flat_arrays(
    grad_tree: Tree, weight_tree: Tree, slots: Sequence[Tree]
) -> tuple[list[Array], list[Array]]:
    """Returns the gradients and the weights in the order of the slots, which must be theirs."""
    weights = fastmath.tree_leaves(weight_tree)
    grads = fastmath.tree_leaves(ordered_like(weight_tree, grad_tree))
    if slots is None or len(slots) != len(weights):
        raise ValueError("The slots are not those of these weights. Call `tree_init` first.")
    return grads, weights


def l2_norm(tree: Tree) -> Array:
    """Returns the Euclidean norm of all the numbers in a tree."""
    return np.sqrt(kernels.sum_of_squares(*map(in_full_precision, fastmath.tree_leaves(tree))))


def clip_grads(grad_tree: Tree, max_norm: float) -> Tree:
    """Scales a tree down so that its `l2_norm` is at most `max_norm`."""
    factor = max_norm / np.maximum(l2_norm(grad_tree), max_norm)
    return fastmath.nested_map(lambda g: g * factor, grad_tree)
