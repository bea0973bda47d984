"""Registers kernels and their faster forms, and chooses among them on each call.

A kernel is a function whose body is its plain definition, which runs everywhere. A form computes
the same thing faster, but only in some cases, which it declares. While optimizations are on, a call
runs the last registered form that fits it, or else the definition.

A form does not fit under a transformation that it does not support. The dispatch learns of a
transformation in two ways:

- It is declared with `under`. The `vmap`, `grad`, `value_and_grad` and `vjp` of fastmath do that.
- An argument shows it: a tracer of `jax.jvp` ('tangent'), an array on a mesh that XLA partitions
  ('sharding'), or an axis of symbolic size ('export').

JAX's public API shows no more, so whoever applies one of these must declare it:

- JAX's own `vmap`, `grad`, `vjp` and `linearize`, and any second derivative.
- `jax.jvp` with another transformation between it and the kernel, even `jit` or `scan`.
- Sharding that is given only as the `in_shardings` of `jit`, and export with fixed shapes.

The choice is made when a function is traced, so a compiled function keeps its first choice even if
it is transformed later.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, ParamSpec

from stackwise.fastmath.backends import active
from stackwise.fastmath.settings import declared_transformations, optimizations_are_on
from stackwise.fastmath.types import (
    TRANSFORMATIONS,
    Array,
    BackendName,
    Device,
    Function,
    Transformation,
)

P = ParamSpec("P")


@dataclasses.dataclass
class Form:
    """A faster way to compute a kernel, with the declarations that `faster_form` describes."""

    compute: Function
    backend: BackendName | None
    device: Device | None
    applies: Callable[..., bool] | None
    unsupported: frozenset[Transformation]
    draws_other_bits: bool

    def fits(self, *args: Any, **kwargs: Any) -> bool:
        """Tells whether this form may compute a call of its kernel, here and now."""
        backend = active()
        if self.backend and self.backend != backend.name:
            return False
        if self.device and self.device != backend.default_device():
            return False
        declared, arguments = declared_transformations(), (*args, *kwargs.values())
        for transformation in self.unsupported:
            if transformation in declared or backend.detects(transformation, arguments):
                return False
        # This comes last, since it may compare sizes, which are symbolic during export.
        return self.applies is None or self.applies(*args, **kwargs)


FORMS: dict[Function, list[Form]] = {}  # The forms of each kernel, in the order of registration.


def kernel(definition: Callable[P, Array]) -> Callable[P, Array]:
    """Makes a function a kernel, on which faster forms can register."""
    forms: list[Form] = []

    @functools.wraps(definition)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> Array:
        if optimizations_are_on():
            for form in reversed(forms):
                if form.fits(*args, **kwargs):
                    return form.compute(*args, **kwargs)
        return definition(*args, **kwargs)

    FORMS[dispatch] = forms
    return dispatch


def faster_form(
    of: Callable[P, Array],
    *,
    backend: BackendName | None,
    device: Device | None = None,
    applies: Callable[P, bool] | None = None,
    supports: Collection[Transformation],
    draws_other_bits: bool = False,
) -> Callable[[Callable[P, Array]], Callable[P, Array]]:
    """Returns a decorator that registers a function, with a kernel's parameters, as its form.

    Args:
        of: The kernel.
        backend: The backend that the form needs, or None if it runs on all.
        device: The kind of device that the form is for; by default any.
        applies: Takes the kernel's arguments, and tells whether the form suits their shapes and
            dtypes; by default it suits all.
        supports: The transformations under which the form works; see `under`.
        draws_other_bits: Whether its random numbers match the definition's only in distribution.
            Such a form should support 'gradient': a reversible layer calls it once without and
            once with, and needs the same numbers from both calls.
    """
    if of not in FORMS:
        raise TypeError(f"{of.__name__} is not a kernel. Decorate it with `kernel`.")
    unsupported = TRANSFORMATIONS.difference(supports)

    def register(compute: Callable[P, Array]) -> Callable[P, Array]:
        FORMS[of].append(Form(compute, backend, device, applies, unsupported, draws_other_bits))
        return compute

    return register
