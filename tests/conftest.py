import hypothesis
import jax
import pytest
from helpers import fitting

from stackwise import fastmath
from stackwise.fastmath.kernels import native

# Several devices for the tests of collectives; everything else runs on the first.
jax.config.update("jax_num_cpu_devices", 4)
# The references are computed in float32 or better, which a GPU does not do by default.
jax.config.update("jax_default_matmul_precision", "highest")
# The same examples on every run, however long they take.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=["too_slow"]
)
hypothesis.settings.load_profile("seeded")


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
def on_numpy():
    """Runs a test on the `numpy` backend, which compiles nothing."""
    yield from _using("numpy")


@pytest.fixture
def on_tensorflow():
    """Runs a test on the `tensorflow-numpy` backend."""
    yield from _using("tensorflow-numpy")


@pytest.fixture
def all_devices(monkeypatch):
    """Lets a `Loop` use all four devices by default, as it does outside the tests."""
    if jax.device_count() != 4:
        pytest.skip("needs the four CPU devices")
    monkeypatch.setattr("stackwise.distributed.meshes.default_device_count", jax.device_count)


LAYOUTS = {"1": {"n_devices": 1}, "4": {"n_devices": 4}}


@pytest.fixture(params=LAYOUTS)
def devices(request):
    """Options for a `Loop` on one device and on four."""
    return fitting(LAYOUTS[request.param])


@pytest.fixture(params=[*LAYOUTS, "4-per-device"])
def any_layout(request):
    """Those, and options with which each of four devices sees only its own rows."""
    return fitting(LAYOUTS.get(request.param, {"n_devices": 4, "parallelism": "per_device"}))


@pytest.fixture
def native_kernels():
    """Skips a test where the native kernels are not in use. `.ci/run` checks that they are."""
    if jax.default_backend() != "cpu" or not native.describe().startswith("native"):
        pytest.skip("needs the native kernels")
