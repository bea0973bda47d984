"""Computes and copies arrays on the host, with NumPy."""

from collections.abc import Callable

import numpy as np

from stackwise.fastmath.backends import active, use_backend
from stackwise.fastmath.settings import optimizations_are_on
from stackwise.fastmath.trees import nested_map
from stackwise.fastmath.types import Tree


def computed_on_host(compute: Callable[[], Tree], *, stays_there: bool = False) -> Tree:
    """Returns `compute()` as the backend's arrays, using the `numpy` backend where that helps.

    JAX would first compile a program for each shape, which takes far longer than making an array.

    Args:
        compute: It must give the same result on every backend, so it may not be a user's code.
        stays_there: Whether to return NumPy's arrays as they are, for the caller to place.
    """
    backend = active()
    if not (optimizations_are_on() and backend.can_compute_on_host()):
        return compute()
    with use_backend("numpy"):
        values = compute()
    if stays_there:
        return values
    return nested_map(lambda x: backend.from_host(np.asarray(x)), values)


def copied_from_numpy(batch: Tree) -> Tree:
    """Copies NumPy's arrays, since JAX reads them asynchronously and a generator may reuse them."""
    return nested_map(lambda x: x.copy() if type(x) is np.ndarray else x, batch)
