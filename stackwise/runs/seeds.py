"""The seed of a run."""

import numbers
import random

import numpy as np

from stackwise.distributed.processes import from_chief


def use_seed(seed: int | None) -> int:
    """Seeds Python's and NumPy's global generators with a given seed, or else draws one.

    Several processes all get the first one's seed, since they must draw the same keys.
    """
    if seed is None:
        return from_chief(random.getrandbits(31))
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**32:
        raise ValueError(f"random_seed must be an integer from 0 to 2**32 - 1; got {seed!r}.")
    random.seed(int(seed))
    np.random.seed(seed)
    return from_chief(int(seed))
