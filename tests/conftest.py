import jax
import pytest

from stackwise import fastmath

# Several devices for the tests of collectives; everything else runs on the first.
jax.config.update("jax_num_cpu_devices", 4)
# The references are computed in float32 or better, which a GPU does not do by default.
jax.config.update("jax_default_matmul_precision", "highest")


def _using(name):
    if name == "tensorflow-numpy":
        pytest.importorskip("tensorflow")
    with fastmath.use_backend(name):
        yield name


@pytest.fixture(params=["jax", "numpy", "tensorflow-numpy"])
def backend(request):
    """Runs a test once on each backend."""
    yield from _using(request.param)


@pytest.fixture(params=["jax", "tensorflow-numpy"])
def differentiating_backend(request):
    """Runs a test once on each backend that has gradients."""
    yield from _using(request.param)


@pytest.fixture
def on_tensorflow():
    """Runs a test on the `tensorflow-numpy` backend."""
    yield from _using("tensorflow-numpy")
