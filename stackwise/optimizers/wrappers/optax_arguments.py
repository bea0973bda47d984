"""Gives an optax transformation the keyword arguments that it needs, such as the loss."""

from collections.abc import Sequence
from typing import Any

from stackwise.fastmath import kernels
from stackwise.fastmath.backends.jax.lazy import jax, jnp
from stackwise.fastmath.types import Array, Function
from stackwise.optimizers.objective import Objective

# Optax has no way to ask a transformation for its keywords: `chain` and the like take any. Some
# also refuse those that they do not use. So these sets are tried in turn, while the step is traced.
_CHOICES = (
    ("value",),  # As for `polyak_sgd` and `reduce_on_plateau`. Most others ignore it.
    (),
    ("value", "grad", "value_fn"),  # Line searches, as in `lbfgs`.
    ("value", "obj_fn"),  # `sophia`.
    ("grad_fn",),  # `sam`, in its opaque mode.
    ("value", "grad", "value_fn", "obj_fn", "grad_fn"),
)


def call_update(
    update: Function, grads: list[Array], state: Any, weights: Any, offered: dict[str, Any]
) -> tuple[Any, Any]:
    """Returns a transformation's updates and its new state, or says why it cannot run."""
    errors: list[Exception] = []
    for names in _CHOICES if offered else [()]:
        try:
            updates, new_state = update(grads, state, weights, **{k: offered[k] for k in names})
        except (TypeError, ValueError, KeyError) as error:
            errors.append(error)
        else:
            return updates, new_state
    causes = dict.fromkeys(f"\n  {type(x).__name__}: {x}" for x in errors)
    offer = (
        f"Besides gradients and weights, it can have {', '.join(offered)}; fix any other argument "
        "in a transformation of your own."
        if offered
        else "If it needs the loss, use it in a `Loop` or a `Trainer`."
    )
    problem = f"The optax transformation cannot take a step. {offer} It raised:{''.join(causes)}"
    raise ValueError(problem) from errors[0]


def offered_arguments(
    objective: Objective | None, grads: list[Array], path_with_own_gradient: str | None
) -> dict[str, Any]:
    """Returns all that a step can offer, under optax's names."""
    if objective is None:
        return {}

    # Its derivative is the step's own gradient, so `Accumulate` still holds one part at a time.
    @jax.custom_jvp
    def loss(weights: Sequence[Array]) -> Array:
        return objective.at(weights)[0]

    @loss.defjvp
    def loss_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Array, Array]:
        with kernels.under("tangent"):  # A Hessian differentiates this again.
            value, slopes = objective.at(primals[0])
        changes = (jnp.vdot(g, t) for g, t in zip(slopes, tangents[0], strict=True))
        return value, jnp.asarray(sum(changes), value.dtype)

    def twice_differentiable(weights: Sequence[Array]) -> Array:
        if path_with_own_gradient is not None:
            raise NotImplementedError(
                f"The optax optimizer takes second derivatives, but {path_with_own_gradient} has a "
                "gradient of its own, as reversible layers do. Use an optimizer of first order."
            )
        return loss(weights)

    return {
        "value": objective.loss,
        "grad": grads,
        "value_fn": lambda weights: loss(weights),  # Optax reads its signature.
        "obj_fn": twice_differentiable,
        "grad_fn": lambda weights, _: objective.at(weights)[1],
    }
