"""Makes every test, doctests included, start from the same global state and compile quickly."""

import gc
import random
from unittest import mock

import gin
import jax
import numpy as np
import pytest

from stackwise import fastmath, process

collect_ignore = [  # These need extras.
    "stackwise/fastmath/backends/tensorflow",
    "stackwise/interop/as_keras.py",
    "tests/interop/keras_program.py",
]


def pytest_collection_finish():
    """Spares the garbage collector, which would take a tenth of the time on what is imported."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def pytest_configure():
    """Leaves the tests' long call stacks out of compiled programs, which then lower faster."""
    jax.config.update("jax_traceback_in_locations_limit", 0)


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


@pytest.fixture(autouse=True, scope="session")
def _compilation_cache(tmp_path_factory):
    """Compiles equal programs once. Each worker has a folder, as JAX's writes are not atomic."""
    process.cache_compilations(tmp_path_factory.mktemp("compiled"))


@pytest.fixture(autouse=True)
def _quick_compilation(request, monkeypatch):
    """Has XLA spend less on machine code: tiny models take far longer to compile than to run."""
    is_quick = not any(map(request.node.get_closest_marker, ["full_compilation", "slow"]))
    jax.config.update("jax_disable_most_optimizations", is_quick)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_quick))  # For child processes.
    if is_quick and jax.__version_info__ < (0, 11):
        # These releases still have an older code generator for CPUs, which takes half the time.
        # `XLA_FLAGS` would choose it for all tests, and TensorFlow reads that variable too.
        from jax._src import compiler

        def get_compile_options(*args, get=compiler.get_compile_options, **options):
            given = options.pop("env_options_overrides", None) or {}
            quick = {
                "xla_cpu_use_fusion_emitters": False,
                "xla_cpu_parallel_codegen_split_count": 1,
            }
            overrides = quick | given
            return get(*args, env_options_overrides=overrides, **options)

        monkeypatch.setattr(compiler, "get_compile_options", get_compile_options)
