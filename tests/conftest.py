import jax
import pytest

from stackwise import fastmath

# Several devices for the tests of collectives; everything else runs on the first.
jax.config.update("jax_num_cpu_devices", 4)
# The references are computed in float32 or better, which a GPU does not do by default.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(params=["jax", "numpy"])
def backend(request):
    """Runs a test once on each backend."""
    with fastmath.use_backend(request.param):
        yield request.param
