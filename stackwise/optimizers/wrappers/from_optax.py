"""Any optax transformation as an optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

from stackwise.config import configurable
from stackwise.extras import import_extra
from stackwise.fastmath.backends.jax.lazy import jax, jnp
from stackwise.fastmath.types import Array, Tree
from stackwise.optimizers.base import OptimizerTraits, Params, l2_norm
from stackwise.optimizers.wrappers.base import OnAllWeights, OptaxTransformation, Update, is_optax


@configurable("trax.optimizers")
class FromOptax(OnAllWeights):
    """Runs an optax transformation. Whatever takes an optimizer wraps one in this automatically.

    The transformation sees the weights as a flat list. It has its own learning rate, and a task's
    schedule, if there is one, multiplies its updates.

    Args:
        transformation: The transformation, or for gin the name of the optax function that makes
            it, such as 'lion'.
        options: That function's arguments.
    """

    traits = OptimizerTraits(has_own_rates=True, has_joint_slots=True)

    def __init__(
        self, transformation: OptaxTransformation | str, options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(learning_rate=1.0)
        if isinstance(transformation, str):
            make = getattr(import_extra("optax", "optax"), transformation)
            transformation = make(**(options or {}))
        if not is_optax(transformation):
            raise TypeError(f"Expected something like optax.adam(0.001); got {transformation!r}.")
        self._transformation = transformation

    def _init(self, weights: list[Array]) -> Sequence[Tree]:
        return _as_slots(self._transformation.init(weights), weights)

    def _update(
        self, step: Array, grads: list[Array], weights: list[Array], slots: Tree, params: Params
    ) -> Update:
        template = jax.eval_shape(self._transformation.init, weights)
        unread = [iter(arrays) for arrays in slots]  # Undoes `_as_slots`, in the same order.

        def restored(path: Any, like: Any) -> Array:
            x = next(unread[_owner(path, like, weights)])
            return jax.random.wrap_key_data(x) if _is_key(like) else x

        state = jax.tree.map_with_path(restored, template)
        updates, state = self._transformation.update(grads, state, weights)
        new = [w + params["learning_rate"] * u for w, u in zip(weights, updates, strict=True)]
        norms = {"gradients_l2": l2_norm(grads), "weights_l2": l2_norm(weights)}
        return new, _as_slots(state, weights), norms


def _as_slots(state: Any, weights: list[Array]) -> list[list[Array]]:
    """Files each array of optax's state under its weight, with which it is sharded and saved."""
    slots: list[list[Array]] = [[] for _ in weights]
    for path, x in jax.tree.leaves_with_path(state):
        slots[_owner(path, x, weights)].append(jax.random.key_data(x) if _is_key(x) else x)
    return slots


def _owner(path: Any, x: Any, weights: list[Array]) -> int:
    """Returns the index of the weight that the state's array `x` belongs to.

    Arrays that belong to no single weight, such as the step count, go to weight 0.
    """
    i = getattr(path[-1], "idx", 0) if path else 0
    return i if i < len(weights) and getattr(x, "shape", ()) == weights[i].shape else 0


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
