"""Makes every test, doctests included, start from the same global state."""

import random
from unittest import mock

import gin
import numpy as np
import pytest

from stackwise import fastmath

collect_ignore = ["stackwise/fastmath/backends/tensorflow"]  # It needs an extra.


@pytest.fixture(autouse=True)
def _fresh_globals(monkeypatch, tmp_path_factory):
    # The command changes these for its whole process.
    monkeypatch.setattr("stackwise.tune_allocator", mock.Mock(return_value=False))
    monkeypatch.setattr("stackwise.cache_compilations", mock.Mock())
    # The tests have four devices, and those that want a `Loop` to use them say so.
    monkeypatch.setattr("stackwise.distributed.meshes.default_device_count", lambda: 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    random.seed(0)
    np.random.seed(0)
    yield
    gin.clear_config()
    fastmath.set_optimizations(True)
