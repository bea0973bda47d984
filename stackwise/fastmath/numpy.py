"""NumPy's API on the backend in use: `jax.numpy`, TensorFlow's, or NumPy itself."""

from typing import Any as _Any

from stackwise.fastmath.backends import active as _active


def __getattr__(name: str) -> _Any:
    if name.startswith("__"):  # The import system probes for `__path__` and the like.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_active().numpy, name)


def __dir__() -> list[str]:
    return dir(_active().numpy)
