"""JAX's modules, imported on first use: a script may set their environment variables until then."""

import functools
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stackwise.fastmath.types import Function

__all__ = ["custom_jvp", "jax", "jnp", "multihost_utils"]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._module, attribute)

    @functools.cached_property
    def _module(self) -> ModuleType:
        return importlib.import_module(self._name)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    from jax.experimental import multihost_utils
else:
    jax, jnp = _LazyModule("jax"), _LazyModule("jax.numpy")
    multihost_utils = _LazyModule("jax.experimental.multihost_utils")


class custom_jvp:
    """Like `jax.custom_jvp`, but imports JAX on the first call, so it can decorate at import."""

    def __init__(self, function: Function, nondiff_argnums: tuple[int, ...] = ()) -> None:
        self._function, self._nondiff_argnums = function, nondiff_argnums

    def defjvp(self, rule: Function) -> Function:
        self._rule = rule
        return rule

    def __call__(self, *args: Any) -> Any:
        return self._with_rule(*args)

    @functools.cached_property
    def _with_rule(self) -> Function:
        function = jax.custom_jvp(self._function, self._nondiff_argnums)
        function.defjvp(self._rule)
        return function
