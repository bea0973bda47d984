"""Any optax transformation as an optimizer."""

import copy
import difflib
from collections.abc import Mapping, Sequence
from typing import Any, Self

from stackwise.base.compiled import problems
from stackwise.checkpoints.averages import OFFSET
from stackwise.config import configurable
from stackwise.extras import import_extra
from stackwise.fastmath.backends.jax.lazy import jax, jnp
from stackwise.fastmath.types import Array, Function, Tree
from stackwise.optimizers.arrays import WeightArrays
from stackwise.optimizers.base import OptimizerTraits, Params, l2_norm
from stackwise.optimizers.objective import OBJECTIVE
from stackwise.optimizers.wrappers.base import OnAllWeights, OptaxTransformation, Update, is_optax
from stackwise.optimizers.wrappers.optax_arguments import call_update, offered_arguments

NO_UPDATES = (
    "The updates of an optax optimizer were all 0, so nothing was learnt. If its schedule has "
    "ended, give it more steps."
)


@configurable("trax.optimizers")
class FromOptax(OnAllWeights):
    """Runs an optax transformation. Whatever takes an optimizer wraps one in this automatically.

    The transformation sees the weights as a flat list. If it needs them, it gets the step's loss
    as `value`, and that loss's function as `value_fn`, `obj_fn` or `grad_fn`. It has its own
    learning rate, which is not logged; a task's schedule, if there is one, multiplies its updates.
    Schedule-free ones are evaluated at their evaluation weights, and `lookahead` at its slow ones.

    Args:
        transformation: The transformation, or for gin the name of the optax function that makes
            it, such as 'lion' or 'contrib.muon'.
        options: That function's arguments. A `FromOptax` among them stands for its transformation.
    """

    traits = OptimizerTraits(has_own_rates=True, has_joint_slots=True, reads_the_loss=True)

    def __init__(
        self, transformation: OptaxTransformation | str, options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(learning_rate=1.0)
        if isinstance(transformation, str):
            arguments = {
                name: x._transformation if isinstance(x, FromOptax) else x
                for name, x in (options or {}).items()
            }
            transformation = _named(transformation)(**arguments)
        if not is_optax(transformation):
            raise TypeError(f"Expected something like optax.adam(0.001); got {transformation!r}.")
        self._transformation: OptaxTransformation = transformation
        self._path_with_own_gradient: str | None = None  # Set by `bound_to`.

    def bound_to(self, arrays: WeightArrays) -> Self:
        bound = copy.copy(self)
        bound._path_with_own_gradient = arrays.path_with_own_gradient()
        return bound

    def knows_its_learning_rate(self) -> bool:
        return False

    def rules_for(self, weights: Sequence[Array]) -> list[str]:
        """A transformation has no name, but the classes of its state do."""
        state = jax.eval_shape(self._transformation.init, list(weights))
        return [f"optax({', '.join(_classes_with_arrays(state))})"] * len(weights)

    def _init(self, weights: list[Array]) -> Sequence[Tree]:
        state, optax = self._transformation.init(weights), _optax()
        if _states_of(optax.contrib.DifferentiallyPrivateAggregateState, state):
            raise ValueError(
                "optax's dpsgd and differentially_private_aggregate need a gradient per example, "
                "and a step has only their mean. Use them in a training loop of your own."
            )
        if not _states_of((optax.contrib.ScheduleFreeState, optax.LookaheadState), state):
            return _as_slots(state, weights)
        return _with_offsets(_as_slots(state, weights), [jnp.zeros_like(w) for w in weights])

    def _update(
        self, step: Array, grads: list[Array], weights: list[Array], slots: Tree, params: Params
    ) -> Update:
        state, optax = self._state_in(slots, weights), _optax()
        offered = offered_arguments(params.get(OBJECTIVE), grads, self._path_with_own_gradient)

        def update(given: Any) -> tuple[Any, Any]:
            return call_update(self._transformation.update, grads, state, given, offered)

        def moved(start: list[Array], updates: list[Array]) -> list[Array]:
            _require_shapes_of(start, updates)
            return [w + params["learning_rate"] * u for w, u in zip(start, updates, strict=True)]

        evaluated: list[Array] | None
        if _states_of(optax.LookaheadState, state):
            slow = [w + each[-1][OFFSET] for w, each in zip(weights, slots, strict=True)]
            updates, state = update(optax.LookaheadParams(weights, slow))
            new, evaluated = moved(weights, updates.fast), moved(slow, updates.slow)
        else:
            updates, state = update(weights)
            new = moved(weights, updates)
            _count_missing_updates(state, grads, updates)
            evaluated = _schedule_free_weights(state, new)
        new_slots = _as_slots(state, weights)
        if evaluated is not None:
            offsets = [x - w for x, w in zip(evaluated, new, strict=True)]
            new_slots = _with_offsets(new_slots, offsets)
        return new, new_slots, {"gradients_l2": l2_norm(grads), "weights_l2": l2_norm(weights)}

    def _state_in(self, slots: Tree, weights: list[Array]) -> Any:
        """Undoes `_as_slots`, in the same order."""
        unread = [iter(arrays) for arrays in slots]

        def restored(path: Any, like: Any) -> Array:
            x = next(unread[_owner(path, like, weights)])
            return jax.random.wrap_key_data(x) if _is_key(like) else x

        fresh = self._transformation.init(weights)  # The compiler drops what is not used of it.
        return _with_hyperparameters_of(fresh, jax.tree.map_with_path(restored, fresh))


def _optax() -> Any:
    return import_extra("optax", "optax")


def _named(name: str) -> Function:
    """Returns a function of optax or of `optax.contrib`."""
    optax = _optax()
    contrib = {f"contrib.{key}": x for key, x in vars(optax.contrib).items()}
    members = vars(optax.contrib) | vars(optax) | contrib
    if (key := name.removeprefix("optax.")) not in members or not callable(members[key]):
        close = difflib.get_close_matches(name, members, 1) or ["adamw"]
        raise ValueError(f"optax has no function {name!r}. Name one such as {close[0]!r}.")
    function: Function = members[key]
    return function


def _count_missing_updates(state: Any, grads: list[Array], updates: list[Array]) -> None:
    """Notices a learning rate of 0, which optax does not show, unless it skips steps on purpose."""
    skips_steps = _states_of((_optax().MultiStepsState, _optax().ApplyEvery), state)
    if problems.are_counted() and not skips_steps:
        has_updates = jnp.stack([jnp.any(u) for u in updates]).any()
        problems.add({NO_UPDATES: ~has_updates & (l2_norm(grads) > 0)})


def _require_shapes_of(weights: list[Array], updates: list[Array]) -> None:
    for w, u in zip(weights, updates, strict=True):
        if jnp.ndim(u) and jnp.shape(u) != w.shape:
            raise ValueError(
                f"The optax transformation gave an update of shape {jnp.shape(u)} for weights of "
                f"shape {w.shape}. If it needs a gradient per example, use it in a training loop "
                "of your own: a step has only their mean."
            )


# Optimizers that are evaluated at other weights than they train.


def _states_of(kind: Any, state: Any) -> list[Any]:
    """Returns the outermost states of a kind, wherever they are in a transformation's state."""
    parts = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kind))
    return [x for x in parts if isinstance(x, kind)]


def _schedule_free_weights(state: Any, weights: list[Array]) -> list[Array] | None:
    """Returns the weights to evaluate, or None if nothing in the state is schedule-free."""
    optax = _optax()
    if not (found := _states_of(optax.contrib.ScheduleFreeState, state)):
        return None
    evaluated = list(weights)
    for each in found:
        if not isinstance(each.z, list):
            raise ValueError(
                "The evaluation weights of a schedule-free optimizer cannot be found when the "
                "weights are rearranged around it, as by `optax.flatten`. Put it outside that."
            )
        for i, z in enumerate(each.z):
            if not isinstance(z, optax.MaskedNode):
                own = each._replace(z=z.astype(weights[i].dtype))
                evaluated[i] = optax.contrib.schedule_free_eval_params(own, weights[i])
    return evaluated


def _with_offsets(slots: list[list[Tree]], offsets: list[Array]) -> list[list[Tree]]:
    return [[*each, {OFFSET: x}] for each, x in zip(slots, offsets, strict=True)]


# Between optax's state and slots.


def _as_slots(state: Any, weights: list[Array]) -> list[list[Tree]]:
    """Files each array of optax's state under its weight, with which it is sharded and saved."""
    slots: list[list[Array]] = [[] for _ in weights]
    for path, x in jax.tree.leaves_with_path(state):
        slots[_owner(path, x, weights)].append(jax.random.key_data(x) if _is_key(x) else x)
    return slots


def _with_hyperparameters_of(fresh: Any, state: Any) -> Any:
    """Lets a resumed run have new hyperparameters, where `inject_hyperparams` has saved the old."""
    kinds = _optax().InjectHyperparamsState, _optax().InjectStatefulHyperparamsState

    def merged(new: Any, saved: Any) -> Any:
        if not isinstance(saved, kinds):
            return saved
        inner = _with_hyperparameters_of(new.inner_state, saved.inner_state)
        return saved._replace(hyperparams=new.hyperparams, inner_state=inner)

    return jax.tree.map(merged, fresh, state, is_leaf=lambda x: isinstance(x, kinds))


def _classes_with_arrays(state: Any) -> list[str]:
    """Returns the names of the named tuples in a state that hold arrays, outermost first."""
    parts = state.values() if isinstance(state, dict) else state
    if not isinstance(state, (tuple, list, dict)) or not jax.tree.leaves(state):
        return []
    own = [type(state).__name__] if hasattr(state, "_fields") else []
    return own + [name for part in parts for name in _classes_with_arrays(part)]


def _owner(path: Any, x: Any, weights: list[Array]) -> int:
    """Returns the index of the weight that the state's array `x` belongs to.

    Arrays that belong to no single weight, such as the step count, go to weight 0.
    """
    i = getattr(path[-1], "idx", 0) if path else 0
    return i if i < len(weights) and getattr(x, "shape", ()) == weights[i].shape else 0


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
