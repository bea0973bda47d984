"""Between NumPy's arrays on the host and those of the backend."""

from collections.abc import Callable

import numpy as np

from stackwise.fastmath.backends import active, use_backend
from stackwise.fastmath.settings import optimizations_are_on
from stackwise.fastmath.trees import nested_map
from stackwise.fastmath.types import Tree


def computed_on_host(compute: Callable[[], Tree], *, stays_there: bool = False) -> Tree:
    """Returns `compute()` as the backend's arrays, using the `numpy` backend where that helps.

    JAX would first compile a program for each shape, which takes far longer than making an array.
    `compute` must give the same on every backend, so it may not be a user's code. With
    `stays_there`, the caller moves the result to the devices.
    """
    backend = active()
    if not (optimizations_are_on() and backend.may_use_host()):
        return compute()
    with use_backend("numpy"):
        values = compute()
    return values if stays_there else nested_map(lambda x: backend.from_host(np.asarray(x)), values)


def copied_from_numpy(batch: Tree) -> Tree:
    """Copies NumPy's arrays: JAX may read them after a call, when a generator has refilled them."""
    return nested_map(lambda x: x.copy() if type(x) is np.ndarray else x, batch)
