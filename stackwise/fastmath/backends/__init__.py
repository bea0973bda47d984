"""Chooses the backend. Each is imported only when it is first used."""

import contextlib
import enum
import functools
from collections.abc import Iterator
from contextvars import ContextVar

from stackwise.config import configurable
from stackwise.config.registry import has_bindings
from stackwise.extras import require_extra
from stackwise.fastmath.backends.protocol import Operations
from stackwise.fastmath.types import BackendName


class Backend(enum.Enum):
    """The names of the backends."""

    JAX = "jax"
    TFNP = "tensorflow-numpy"
    NUMPY = "numpy"


# The choices of `use_backend`, for one thread, and of `set_backend`.
_in_context: ContextVar[Operations | None] = ContextVar("backend", default=None)
_in_process: Operations | None = None


@functools.cache
def _load(name: Backend | str) -> Operations:
    if name in (Backend.JAX, "jax"):
        from stackwise.fastmath.backends.jax.backend import JaxBackend

        return JaxBackend()
    if name in (Backend.NUMPY, "numpy"):
        from stackwise.fastmath.backends.numpy.backend import NumpyBackend

        return NumpyBackend()
    if name in (Backend.TFNP, "tensorflow-numpy"):
        require_extra("tensorflow", "tensorflow")
        from stackwise.fastmath.backends.tensorflow.backend import TensorFlowBackend

        return TensorFlowBackend()
    names = " or ".join(repr(known.value) for known in Backend)
    raise ValueError(f"There is no backend with the name {name!r}. Choose {names}.")


@configurable("trax.fastmath.ops")
def backend(name: Backend | str = "jax") -> Operations:
    """Returns the backend of `use_backend`, else that of `set_backend`, else the named one."""
    return _in_context.get() or _in_process or _load(name)


def active() -> Operations:
    """Returns `backend()`. Every array operation calls this, so it avoids gin where it can."""
    if chosen := _in_context.get() or _in_process:
        return chosen
    return backend() if has_bindings("trax.fastmath.ops.backend") else _load("jax")


def set_backend(name: Backend | str | None) -> None:
    """Chooses the backend for the whole process; None restores the default."""
    global _in_process
    _in_process = None if name is None else _load(name)


@contextlib.contextmanager
def use_backend(name: Backend | str) -> Iterator[None]:
    """Chooses the backend inside a `with` block, for this thread only."""
    token = _in_context.set(_load(name))
    try:
        yield
    finally:
        _in_context.reset(token)


def backend_name() -> BackendName:
    """Returns the name of the backend in use."""
    return active().name


def is_backend(backend_: Backend | str) -> bool:
    """Tells whether the given backend is in use."""
    return backend_name() == Backend(backend_).value
