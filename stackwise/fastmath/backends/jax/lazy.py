"""JAX's modules, imported on first use: a script may set their environment variables until then."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["jax", "jnp", "multihost_utils"]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    from jax.experimental import multihost_utils
else:
    jax, jnp = _LazyModule("jax"), _LazyModule("jax.numpy")
    multihost_utils = _LazyModule("jax.experimental.multihost_utils")
