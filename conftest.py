"""Makes every test, doctests included, start from the same global state."""

import random

import gin
import numpy as np
import pytest

collect_ignore = ["stackwise/fastmath/tensorflow_backend"]  # It needs an extra.


@pytest.fixture(autouse=True)
def _fresh_globals():
    random.seed(0)
    np.random.seed(0)
    yield
    gin.clear_config()
